//! Completion counters. They are atomic, so that `fi_cntr_add` need not take the domain's lock.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::wait::WaitObject;

pub struct Cntr {
    /// Successes, and errors.
    counts: [AtomicU64; 2],
    /// It has changed since the program last looked.
    news: AtomicBool,
    pub wait: WaitObject,
}

impl Cntr {
    pub fn new(wait: WaitObject) -> Self {
        Self { counts: Default::default(), news: AtomicBool::new(false), wait }
    }

    /// Successes, and errors.
    pub fn read(&self) -> (u64, u64) {
        (self.counts[0].load(Ordering::SeqCst), self.counts[1].load(Ordering::SeqCst))
    }

    pub fn add(&self, errors: bool, amount: u64) {
        self.counts[usize::from(errors)].fetch_add(amount, Ordering::SeqCst);
        self.announce();
    }

    pub fn set(&self, errors: bool, count: u64) {
        self.counts[usize::from(errors)].store(count, Ordering::SeqCst);
        self.announce();
    }

    fn announce(&self) {
        if !self.news.load(Ordering::SeqCst) {
            self.news.store(true, Ordering::SeqCst);
        }
        self.wait.notifier.notify();
    }

    pub fn take_news(&self) -> bool {
        self.news.load(Ordering::SeqCst) && self.news.swap(false, Ordering::SeqCst)
    }
}
