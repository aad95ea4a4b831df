//! Raw memory, threads and system calls, behind safe types.

pub mod abi;
#[allow(unsafe_code)]
pub mod attach;
#[allow(unsafe_code)]
pub mod biased;
pub mod clock;
pub mod fence;
#[allow(unsafe_code)]
pub mod fork;
#[allow(unsafe_code)]
pub mod gpu;
#[allow(unsafe_code)]
pub mod libfabric;
pub mod mapping;
#[allow(unsafe_code)]
pub mod memory;
#[cfg(test)]
pub mod model_sync;
#[cfg(test)]
pub mod models;
#[allow(unsafe_code)]
pub mod pages;
#[allow(unsafe_code)]
pub mod poison;
#[allow(unsafe_code)]
pub mod process;
#[allow(unsafe_code)]
mod racy;
pub mod rank;
#[allow(unsafe_code)]
pub mod rseq;
pub mod signal;
#[allow(unsafe_code)]
pub mod stack;
pub mod sync;
#[allow(unsafe_code)]
pub mod sys;
pub mod thread;
#[allow(unsafe_code)]
pub mod tsan;
#[allow(unsafe_code)]
pub mod udp;
#[allow(unsafe_code)]
pub mod valgrind;

pub use memory::{Buffer, Mmap, Span, Stores, View, overlap, prefetch_for_write};
pub use racy::timed_load;
pub use signal::{Signal, Timer};
