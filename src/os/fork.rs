//! Surviving `fork`.
//!
//! A child has none of our threads and may inherit held locks. So it gets fresh globals, inherited
//! objects refuse to work, and the descriptors that tell peers "the parent lives" are closed.

use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::error::Result;

static GENERATION: AtomicU32 = AtomicU32::new(0);
// Not parking_lot's: its unlock may take a global lock that the fork caught held.
static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static HELD_OVER_FORK: std::cell::Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> =
        const { std::cell::Cell::new(None) };
}

fn open() -> MutexGuard<'static, BTreeSet<RawFd>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD_OVER_FORK.set(Some(open()));
}

extern "C" fn in_parent() {
    HELD_OVER_FORK.take();
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    for fd in HELD_OVER_FORK.take().map(|mut open| std::mem::take(&mut *open)).unwrap_or_default() {
        // SAFETY: its `Fd` belongs to the parent's generation, so it is not used or closed again.
        unsafe { rustix::io::close(fd) };
    }
}

/// The process that made an object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            // SAFETY: the handlers stay loaded, since the library is linked with nodelete.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(GENERATION.load(Ordering::Relaxed))
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn check(self) -> Result<()> {
        ensure!(self.is_current(), libc::EBADF, "this object belongs to the parent process");
        Ok(())
    }
}

/// A descriptor that is closed in a forked child.
pub struct Fd {
    fd: ManuallyDrop<OwnedFd>,
    made_by: Process,
}

impl Fd {
    /// No fork comes between the opening and our noting it.
    pub fn open<E>(opener: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let made_by = Process::current();
        let mut open = open();
        let fd = opener()?;
        open.insert(fd.as_raw_fd());
        Ok(Self { fd: ManuallyDrop::new(fd), made_by })
    }

    /// Whether descriptors were plentiful when it was opened. One that only adds speed is kept only then.
    pub fn is_affordable(&self) -> bool {
        (self.fd.as_raw_fd() as usize) < descriptor_limit() / 4
    }
}

pub fn descriptor_limit() -> usize {
    rustix::process::getrlimit(rustix::process::Resource::Nofile)
        .current
        .map_or(usize::MAX, |most| most as usize)
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.made_by.is_current() {
            let mut open = open();
            open.remove(&self.fd.as_raw_fd());
            // SAFETY: closed once, here. Dropping it would call libc's `close`, a cancellation point.
            unsafe { rustix::io::close(self.fd.as_raw_fd()) }
        }
    }
}

/// A global that starts again from its default in a forked child. The parent's value is never
/// dropped there, and keeping its address tells leak checkers that this is meant.
pub struct PerProcess<T>(AtomicPtr<(Process, T, usize)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self) -> &T {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: null, or a box that is never freed.
            if let Some((_, value, _)) = unsafe { seen.as_ref() }.filter(|(made_by, ..)| made_by.is_current())
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Process::current(), T::default(), seen.addr())));
            if self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: no one else has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
