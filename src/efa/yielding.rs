//! Letting others run while a program polls in vain.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Gives up the core after a run of empty polls: a long run while nobody else wants the core, and a
/// short one once a yield has shown that somebody does.
pub struct Yielding {
    left: Cell<u32>,
    polls: Cell<u32>,
}

impl Default for Yielding {
    fn default() -> Self {
        Self::new()
    }
}

impl Yielding {
    const MOST: u32 = 2048;
    /// A yield that took longer than this ran another thread.
    const HANDED_OVER: Duration = Duration::from_micros(3);

    pub const fn new() -> Self {
        Self { left: Cell::new(Self::MOST), polls: Cell::new(Self::MOST) }
    }

    /// True if it is time to `yield_core`.
    #[inline(always)]
    pub fn note(&self, worked: bool) -> bool {
        let left = if worked { self.polls.get() } else { self.left.get().saturating_sub(1) };
        self.left.set(left);
        self.is_due()
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.left.get() == 0
    }

    /// Call with no lock held, and pass the result to `learn`.
    #[cold]
    pub fn yield_core() -> bool {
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
