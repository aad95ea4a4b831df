//! A flag and a timer that can be waited for with `poll`.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::fork::Fd;
use crate::error::{Context, Result};

pub struct Signal {
    fd: Fd,
    /// Mirrors the descriptor, to spare system calls.
    raised: Mutex<bool>,
}

impl Signal {
    pub fn new() -> Result<Self> {
        let fd = Fd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        Ok(Self { fd: fd.context("cannot make an eventfd")?, raised: Mutex::new(false) })
    }

    pub fn raise(&self) {
        let mut raised = self.raised.lock();
        if !std::mem::replace(&mut *raised, true) {
            let _ = rustix::io::write(&self.fd, &1u64.to_ne_bytes());
        }
    }

    pub fn clear(&self) {
        let mut raised = self.raised.lock();
        if std::mem::take(&mut *raised) {
            let _ = rustix::io::read(&self.fd, &mut [0; 8]);
        }
    }

    /// Returns when raised, at the deadline, or early if a signal handler ran.
    pub fn wait(&self, deadline: Option<Instant>) {
        wait_readable(self.as_fd(), deadline);
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

pub fn wait_readable(fd: BorrowedFd, deadline: Option<Instant>) -> bool {
    let left = deadline.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], left.as_ref()).is_ok_and(|ready| ready > 0)
}

/// A descriptor that becomes readable at a set time.
pub struct Timer(Fd);

impl Timer {
    /// `None` if descriptors are scarce.
    pub fn new() -> Option<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Fd::open(|| timerfd_create(TimerfdClockId::Monotonic, flags)).ok().filter(Fd::is_affordable).map(Self)
    }

    /// Replaces the time that was set. Zero sets none.
    pub fn set(&self, after: Duration) {
        let time =
            Itimerspec { it_interval: Timespec::default(), it_value: after.try_into().unwrap_or_default() };
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &time);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
