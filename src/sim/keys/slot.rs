//! How a peer announces a copy to or from our memory, and how we cancel it.
//!
//! The copier takes a slot, says there what the copy is for, and only then checks that it is allowed.
//! The owner forbids it, and only then looks at the slots. So either the copier sees that it is
//! forbidden, or the owner sees the copier and spoils the guard that its system call will read.

use std::sync::atomic::Ordering;

use super::sync::{AtomicU8, AtomicU64, fence};
use crate::os::attach::GuardedList;

pub struct CopySlot<'a> {
    /// The copying thread, or 0 while the slot is free.
    pub holder: &'a AtomicU64,
    pub scope: &'a AtomicU64,
    /// The byte that spoils the guard of the slot's `GuardedList`.
    pub cancel_byte: &'a AtomicU8,
}

impl CopySlot<'_> {
    /// False if the slot is taken. After true, check that the copy is allowed, copy, and `release`.
    #[inline]
    pub fn try_take(&self, thread: u64, scope: u64) -> bool {
        let taken = self.holder.compare_exchange(0, thread, Ordering::Acquire, Ordering::Relaxed).is_ok();
        if taken {
            self.cancel_byte.store(0, Ordering::Relaxed);
            // Release: an owner that sees the scope cancels after the store above.
            self.scope.store(scope, Ordering::Release);
            fence::full();
        }
        taken
    }

    #[inline]
    pub fn release(&self) {
        // Release: "the copy is over".
        self.holder.store(0, Ordering::Release);
    }

    pub fn holder(&self) -> Option<u64> {
        // Acquire: "the copy is over".
        Some(self.holder.load(Ordering::Acquire)).filter(|holder| *holder != 0)
    }

    /// Call after forbidding some copies. Cancels the slot's if it is one of them, and then gives its thread,
    /// which may be inside the system call already.
    pub fn cancel_if(&self, is_forbidden: impl Fn(u64) -> bool) -> Option<u64> {
        fence::full();
        let holder = self.holder().filter(|_| is_forbidden(self.scope.load(Ordering::Acquire)))?;
        self.cancel_byte.store(GuardedList::CANCELLED, Ordering::SeqCst);
        Some(holder)
    }

    pub fn take_from_the_dead(&self, holder: u64) {
        let _ = self.holder.compare_exchange(holder, 0, Ordering::Relaxed, Ordering::Relaxed);
    }
}
