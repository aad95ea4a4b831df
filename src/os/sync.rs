//! What the lock-free protocols are built of. Each imports this as `super::sync`, so that its model
//! can compile the same file against `model_sync`, which is loom's.

pub use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
pub use std::thread::yield_now;

pub use parking_lot::{Mutex, MutexGuard};

pub mod fence {
    pub use crate::os::fence::{heavy, is_registered, light, light_if_registered};

    #[inline(always)]
    pub fn full() {
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    }
}
