//! How the program and the service thread tell each other that a queue pair needs running.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::biased::Lock;
use super::sync::AtomicU8;

/// One of the queue pair's descriptors is ready.
pub const SOCKETS: u8 = 1;
/// All its links should be looked at.
pub const SWEEP: u8 = 1 << 1;
/// The service thread has asked whether the program is polling. A poll clears it.
pub const UNANSWERED: u8 = 1 << 2;

/// Reasons for whoever runs a queue pair next to do more than a plain poll.
pub struct Attention(AtomicU8);

impl Attention {
    pub fn new() -> Self {
        Self(AtomicU8::new(0))
    }

    /// Gives the reasons that were raised before.
    pub fn raise(&self, reasons: u8) -> u8 {
        self.0.fetch_or(reasons, SeqCst)
    }

    #[inline(always)]
    pub fn is_raised(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    pub fn take(&self) -> u8 {
        self.0.swap(0, SeqCst)
    }

    /// Call when the program has taken the queue pair back from the service thread. It asks for a sweep, so
    /// that a program that seldom polls sees all its links each time.
    pub fn resume(&self) {
        self.raise(SWEEP);
        self.0.fetch_and(!UNANSWERED, SeqCst);
    }

    /// For the service thread: runs `serve` if the thread has taken the queue pair over and it needs running,
    /// or if at a `tick` the program has not polled since the last. True if the program may have the queue
    /// pair, so that ticks must go on.
    pub fn visit<T: ?Sized>(
        &self,
        lock: &Lock<T>,
        is_due: bool,
        tick: bool,
        serve: impl FnOnce(&mut T),
    ) -> bool {
        let was_lent = lock.is_lent();
        let is_wanted = match was_lent {
            true => is_due || self.0.load(SeqCst) != 0,
            false => tick && self.raise(UNANSWERED) & UNANSWERED != 0,
        };
        if is_wanted {
            lock.try_visit(serve);
        }
        // One that was lent only just now may have missed a reason raised meanwhile, so it needs a tick too.
        !(was_lent && lock.is_lent())
    }
}
