//! A stand-in for the memory side of CUDA 12 and 13, and for gdrcopy. It runs no kernels.
//!
//! Streams do their work in the call. Device memory is the driver's `gpu::Memory`, so that the other fronts can register it.

mod abi;
#[allow(unsafe_code)]
mod ffi;
mod gpus;
mod state;
