//! Raw memory, threads and system calls, behind safe types.

#[allow(unsafe_code)]
pub mod biased;
pub mod fence;
#[allow(unsafe_code)]
pub mod fork;
#[allow(unsafe_code)]
pub mod libfabric;
pub mod mapping;
#[allow(unsafe_code)]
pub mod memory;
#[cfg(test)]
mod models;
#[allow(unsafe_code)]
pub mod process;

pub mod signal;
#[allow(unsafe_code)]
pub mod sys;
#[allow(unsafe_code)]
pub mod udp;

/// What `biased` is built of. Its model puts loom's in their place.
mod sync {
    pub use std::sync::atomic::AtomicBool;
    pub use std::thread::yield_now;

    pub use parking_lot::{Mutex, MutexGuard};
}

pub use memory::{Mmap, Span, View};
pub use signal::Signal;
