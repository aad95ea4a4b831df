//! A lock that costs its owner no atomic read-modify-write.
//!
//! The owner enters with a store and a load. A guest pays for both: it takes the bias away with a
//! heavy fence, and keeps it until the owner comes back for it.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::sync::{AtomicU8, AtomicU64, Mutex, MutexGuard, fence, yield_now};
use crate::os::sys::this_thread;

/// A lock's states.
const LENT: u8 = 0;
const OWNED: u8 = 1;
/// A guest's heavy fence would not reach the owner, which so needs a full one. As a state, it costs the usual case no second test.
const OWNED_UNREGISTERED: u8 = 2;

fn owned() -> u8 {
    if fence::is_registered() { OWNED } else { OWNED_UNREGISTERED }
}

pub struct Lock<T: ?Sized> {
    /// The `this_thread` of the owner while it is inside, and otherwise 0.
    owner_inside: AtomicU64,
    /// While `LENT`, `value` belongs to whoever holds `turn`. Changed only under `turn`.
    state: AtomicU8,
    turn: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: the protocol below lets one thread at a time reach `value`.
unsafe impl<T: ?Sized + Send> Sync for Lock<T> {}

/// The one owner of a lock.
pub struct Owner<T>(Arc<Lock<T>>);
/// A guest's guard holds `turn`. The marker keeps threads from sharing it unless they may share a `T`.
pub struct Guard<'a, T>(&'a Lock<T>, Option<MutexGuard<'a, ()>>, PhantomData<&'a mut T>);

impl<T> Owner<T> {
    /// Gives the guests' handle too.
    pub fn new(value: T) -> (Self, Arc<Lock<T>>) {
        let lock = Arc::new(Lock::new(value));
        (Self(lock.clone()), lock)
    }

    /// `reclaimed` runs first if the value was lent.
    #[inline(always)]
    pub fn lock(&mut self, reclaimed: impl FnOnce(&mut T)) -> Guard<'_, T> {
        // SAFETY: there is one `Owner`, and the guard borrows it.
        unsafe { self.0.own(reclaimed) }
    }

    /// As `lock`, unless the value is lent.
    #[inline(always)]
    pub fn try_lock(&mut self) -> Option<Guard<'_, T>> {
        // SAFETY: as in `lock`.
        unsafe { self.0.try_own() }
    }

    /// Gives up the bias now, so that the next guest needs no fence.
    pub fn lend(&mut self) {
        // The owner is not inside: its guard would borrow `self`.
        let _turn = self.0.turn.lock();
        self.0.state.store(LENT, Ordering::SeqCst);
    }
}

impl<T> Lock<T> {
    /// The value starts out lent.
    pub fn new(value: T) -> Self {
        let (owner_inside, state) = (AtomicU64::new(0), AtomicU8::new(LENT));
        Self { owner_inside, state, turn: Mutex::new(()), value: UnsafeCell::new(value) }
    }

    /// # Safety
    /// No other guard of this lock may exist meanwhile.
    #[inline(always)]
    pub unsafe fn own(&self, reclaimed: impl FnOnce(&mut T)) -> Guard<'_, T> {
        // SAFETY: the caller's promise.
        unsafe { self.try_own() }.unwrap_or_else(|| {
            self.reclaim();
            let mut guard = Guard(self, None, PhantomData);
            reclaimed(&mut guard);
            guard
        })
    }

    /// As `own`, unless the value is lent.
    ///
    /// # Safety
    /// As for `own`.
    #[inline(always)]
    pub unsafe fn try_own(&self) -> Option<Guard<'_, T>> {
        self.owner_inside.store(this_thread(), Ordering::Relaxed);
        fence::light_if_registered();
        Some(Guard(self, None, PhantomData))
            .filter(|_| self.state.load(Ordering::Relaxed) == OWNED || self.is_owned_after_fence())
    }

    #[cold]
    fn is_owned_after_fence(&self) -> bool {
        fence::full();
        self.state.load(Ordering::Relaxed) != LENT
    }

    #[cold]
    fn reclaim(&self) {
        let _turn = self.turn.lock();
        self.state.store(owned(), Ordering::SeqCst);
        self.owner_inside.store(this_thread(), Ordering::Relaxed);
    }

    /// Enters as a guest, once the owner is out.
    #[inline(always)]
    pub fn enter(&self) -> Guard<'_, T> {
        let turn = self.turn.lock();
        self.borrow(true);
        Guard(self, Some(turn), PhantomData)
    }
}

impl<T: ?Sized> Lock<T> {
    pub fn is_lent(&self) -> bool {
        self.state.load(Ordering::SeqCst) == LENT
    }

    /// Whether this thread is inside as the owner, as it may be when a signal handler asks.
    pub fn is_owner_this_thread(&self) -> bool {
        self.owner_inside.load(Ordering::Relaxed) == this_thread()
    }

    /// Whether a guest is inside, or the owner is taking the value back.
    pub fn has_guest(&self) -> bool {
        self.turn.is_locked()
    }

    /// Under `turn`: takes the bias. False if the owner is inside and we will not wait.
    #[inline(always)]
    fn borrow(&self, waits: bool) -> bool {
        if self.state.load(Ordering::Relaxed) == LENT {
            return true;
        }
        self.state.store(LENT, Ordering::SeqCst);
        fence::heavy();
        // Acquire: "the owner leaves".
        while self.owner_inside.load(Ordering::Acquire) != 0 {
            if !waits {
                self.state.store(owned(), Ordering::SeqCst);
                return false;
            }
            yield_now();
        }
        true
    }

    /// Runs `visit` as a guest, unless the owner is inside.
    pub fn try_visit<R>(&self, visit: impl FnOnce(&mut T) -> R) -> Option<R> {
        let turn = self.turn.lock();
        // SAFETY: the owner is out, and sees `LENT` when it returns, so it waits for `turn`.
        let result = self.borrow(false).then(|| visit(unsafe { &mut *self.value.get() }));
        // A guest that visits in a loop must not starve the owner.
        MutexGuard::unlock_fair(turn);
        result
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the owner's guard keeps guests out by `owner_inside`, and a guest's keeps all out by `turn`.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`, and there is one guard.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.1.is_none() {
            // Release: "the owner leaves".
            self.0.owner_inside.store(0, Ordering::Release);
        }
    }
}
