//! The words by which the two ends of a lane hand records over, and wake each other.

use std::sync::atomic::Ordering;

use super::sync::{AtomicU32, AtomicU64, fence};

/// A word that one end stores after the bytes that it vouches for: a record's stamp, or the consumer's cursor.
pub struct Published<'a>(pub &'a AtomicU64);

impl Published<'_> {
    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::Release);
    }

    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

/// Set by an end that is going to sleep, and cleared by the one that wakes it.
pub struct WakeupFlag<'a>(pub &'a AtomicU32);

impl WakeupFlag<'_> {
    #[inline(always)]
    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0
    }

    /// True if that changes it. A sleeper then needs `fence::heavy_for_host`, and a last look for work.
    pub fn set(&self, wanted: bool) -> bool {
        let changes = self.is_set() != wanted;
        if changes {
            self.0.store(wanted.into(), Ordering::Relaxed);
        }
        changes
    }

    /// Call after publishing what the other end waits for. True if it has to be woken.
    #[inline(always)]
    pub fn take(&self) -> bool {
        fence::light();
        self.is_set() && self.0.swap(0, Ordering::Relaxed) != 0
    }
}
