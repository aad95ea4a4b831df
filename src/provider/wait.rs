//! Waiting: asleep until something happens, or spinning and now and then yielding the core.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::abi::constants::{FI_WAIT_FD, FI_WAIT_NONE, FI_WAIT_POLLFD, FI_WAIT_UNSPEC, FI_WAIT_YIELD};
use crate::efa::{Channel, Notifier, Owner};
use crate::error::Result;

/// The wait object of a CQ, counter or EQ: a notifier with a channel to itself.
#[derive(Clone)]
pub struct WaitObject {
    pub kind: u32,
    pub notifier: Arc<Notifier>,
}

impl WaitObject {
    pub fn new(wait_obj: u32) -> Result<Self> {
        let kind = match wait_obj {
            FI_WAIT_NONE | FI_WAIT_YIELD | FI_WAIT_POLLFD => wait_obj,
            FI_WAIT_UNSPEC | FI_WAIT_FD => FI_WAIT_FD,
            _ => return Err(err!(libc::EINVAL, "EFA has no wait object of kind {wait_obj}")),
        };
        let has_descriptor = matches!(kind, FI_WAIT_FD | FI_WAIT_POLLFD);
        let notifier = Notifier::new(Channel::new(has_descriptor)?, Owner::default());
        if has_descriptor {
            // A program may wait on the descriptor before its first `fi_trywait`.
            notifier.arm();
        }
        Ok(Self { kind, notifier })
    }

    pub fn fd(&self) -> Result<RawFd> {
        let fd = self.notifier.channel.descriptor().map(|fd| fd.as_raw_fd());
        fd.ok_or_else(|| err!(libc::ENODATA, "it was opened without a wait descriptor"))
    }

    pub fn check_can_block(&self, errno: i32) -> Result<()> {
        ensure!(
            self.kind != FI_WAIT_NONE,
            errno,
            "it was opened with FI_WAIT_NONE, so it cannot be waited for"
        );
        Ok(())
    }

    /// Gives the count of events so far, for `sleep`. Poll once more in between, or an event could be missed.
    pub fn arm(&self) -> u32 {
        self.notifier.withdraw();
        self.notifier.arm()
    }

    pub fn has_fired(&self, seen: u32) -> bool {
        self.notifier.channel.event_count() != seen
    }

    /// Sleeps until it has fired since `arm` gave `seen`, or until the deadline.
    /// False if a signal handler ran.
    pub fn sleep(&self, seen: u32, deadline: Option<Instant>) -> bool {
        self.notifier.channel.wait(seen, deadline)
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
#[derive(Default)]
pub struct Spin {
    until: Option<Instant>,
    polls: u32,
}

impl Spin {
    const LENGTH: Duration = Duration::from_micros(30);
    /// The thread that will cause the event may be waiting for this core.
    const YIELD_EVERY: u32 = 8;

    /// Call after each poll in vain. Once it has given true, the next spin begins.
    pub fn is_over(&mut self) -> bool {
        self.polls += 1;
        if !self.polls.is_multiple_of(Self::YIELD_EVERY) {
            return false;
        }
        std::thread::yield_now();
        let now = Instant::now();
        self.until.get_or_insert(now + Self::LENGTH);
        self.until.take_if(|until| *until <= now).is_some()
    }
}
