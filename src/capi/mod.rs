//! The C API, from which `include/softefa.h` is generated. Its conventions are in `cbindgen.toml`.
//!
//! Each entry point trusts its caller for one thing: that a non-NULL pointer points at what its
//! type and the given size say.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod boundary;
mod cq;
mod device;
mod event;
mod mad;
mod mapping;
mod pd;
mod post;
mod qp;
mod trace;
mod var;
