//! The verbs front: EFA as rdma-core's libibverbs and libefa show it, for AWS's provider, UCX and perftest.
//!
//! `shim` is the source of the two libraries, which only pass calls on. `ffi` holds every entry point and all raw
//! pointers. The rest is safe code on the driver's shared objects.

mod abi;
mod channel;
mod check;
mod cq;
mod device;
mod direct;
#[allow(unsafe_code)]
mod ffi;
mod pd;
mod qp;
