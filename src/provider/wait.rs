//! Waiting: asleep until something happens, or politely while spinning.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::abi::*;
use crate::efa::{Events, Listener};
use crate::error::Result;
use crate::os::Signal;

/// The wait object of a CQ, counter or EQ.
///
/// A waiter arms it, looks once more, and sleeps. Ringing it unarmed costs one load.
pub struct Wake {
    pub kind: u32,
    armed: AtomicBool,
    rings: Mutex<u64>,
    rung: Condvar,
    fd: Option<Signal>,
}

impl Wake {
    pub fn new(wait_obj: u32) -> Result<Arc<Self>> {
        let (kind, fd) = match wait_obj {
            FI_WAIT_NONE | FI_WAIT_YIELD => (wait_obj, None),
            FI_WAIT_UNSPEC | FI_WAIT_FD => (FI_WAIT_FD, Some(Signal::new()?)),
            _ => return Err(err!(libc::ENOSYS, "the wait objects are FI_WAIT_NONE, UNSPEC, FD and YIELD")),
        };
        Ok(Arc::new(Self {
            kind,
            armed: AtomicBool::new(fd.is_some()),
            rings: Mutex::new(0),
            rung: Condvar::new(),
            fd,
        }))
    }

    pub fn fd(&self) -> Result<RawFd> {
        self.fd
            .as_ref()
            .map(|fd| fd.as_fd().as_raw_fd())
            .ok_or_else(|| err!(libc::ENODATA, "it was opened without a wait descriptor"))
    }

    pub fn check_can_block(&self) -> Result<()> {
        ensure!(
            self.kind != FI_WAIT_NONE,
            libc::EINVAL,
            "it was opened with FI_WAIT_NONE, so it cannot be waited for"
        );
        Ok(())
    }

    /// Gives the ticket for `sleep`.
    pub fn arm(&self) -> u64 {
        let rings = self.rings.lock();
        self.fd.iter().for_each(Signal::clear);
        self.armed.store(true, Ordering::SeqCst);
        *rings
    }

    pub fn has_rung(&self, ticket: u64) -> bool {
        *self.rings.lock() != ticket
    }

    #[inline(always)]
    pub fn ring(&self) {
        if self.armed.load(Ordering::SeqCst) {
            self.ring_armed();
        }
    }

    #[cold]
    fn ring_armed(&self) {
        let mut rings = self.rings.lock();
        self.armed.store(false, Ordering::SeqCst);
        *rings += 1;
        self.fd.iter().for_each(Signal::raise);
        self.rung.notify_all();
    }

    /// Until it has rung since `arm` gave the ticket, or the deadline.
    pub fn sleep(&self, ticket: u64, deadline: Option<Instant>) {
        let mut rings = self.rings.lock();
        match deadline {
            Some(at) => drop(self.rung.wait_while_until(&mut rings, |rings| *rings == ticket, at)),
            None => self.rung.wait_while(&mut rings, |rings| *rings == ticket),
        }
    }
}

/// Wakes whoever waits on an endpoint's CQs and counters, to come and poll.
pub struct Wakes(pub Vec<Arc<Wake>>);

impl Listener for Wakes {
    fn notify(&self, _: &mut Events) {
        self.0.iter().for_each(|wake| wake.ring());
    }
}

/// From libfabric's milliseconds, where a negative number means for ever.
pub fn deadline(timeout: i32) -> Option<Instant> {
    u64::try_from(timeout).ok().map(|ms| Instant::now() + Duration::from_millis(ms))
}

pub fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|at| at <= Instant::now())
}

/// A blocking call polls for about as long as sleeping and waking would take, and then sleeps.
pub struct Spin(Instant);

impl Spin {
    pub fn new() -> Self {
        Self(Instant::now() + Duration::from_micros(30))
    }

    pub fn is_over(&self) -> bool {
        has_passed(Some(self.0))
    }
}

/// Gives up the core after a run of empty polls: a long run while nobody else wants the core, and a
/// short one once a yield has shown that somebody does.
pub struct Patience {
    left: Cell<u32>,
    polls: Cell<u32>,
}

impl Default for Patience {
    fn default() -> Self {
        Self { left: Cell::new(Self::MOST), polls: Cell::new(Self::MOST) }
    }
}

impl Patience {
    const MOST: u32 = 2048;
    /// A yield that took longer than this ran another thread.
    const HANDED_OVER: Duration = Duration::from_micros(3);

    /// True if it is time to `give_way`.
    #[inline(always)]
    pub fn note(&self, worked: bool) -> bool {
        let left = if worked { self.polls.get() } else { self.left.get().saturating_sub(1) };
        self.left.set(left);
        left == 0
    }

    /// Call with no lock held, and pass the result to `learn`.
    #[cold]
    pub fn give_way() -> bool {
        let started = Instant::now();
        std::thread::yield_now();
        started.elapsed() > Self::HANDED_OVER
    }

    pub fn learn(&self, handed_over: bool) {
        let polls = if handed_over { self.polls.get() / 8 } else { self.polls.get() * 2 };
        self.polls.set(polls.clamp(2, Self::MOST));
        self.left.set(self.polls.get());
    }
}
