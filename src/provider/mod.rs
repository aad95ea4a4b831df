//! The libfabric provider: fi_* objects, and the protocols of the `efa` fabric.
//!
//! `ffi` holds every entry point and all raw pointers. The rest is safe code on what it hands over.

mod abi;
mod atomic;
mod av;
mod aws;
mod check;
mod cntr;
mod completion;
mod cq;
mod domain;
mod ep;
mod eq;
#[allow(unsafe_code)]
mod ffi;
mod hints;
mod hmem;
mod info;
#[cfg(test)]
mod model;
mod options;
mod rdm;
mod request;
mod wait;
mod wr_id;
