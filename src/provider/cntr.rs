//! Completion counters.

use std::sync::Arc;

use super::wait::Wake;

pub struct Cntr {
    pub value: u64,
    pub errors: u64,
    /// It has changed since the program last looked.
    news: bool,
    pub wake: Arc<Wake>,
    pub eps: Vec<usize>,
}

impl Cntr {
    pub fn new(wake: Arc<Wake>) -> Self {
        Self { value: 0, errors: 0, news: false, wake, eps: Vec::new() }
    }

    pub fn change(&mut self, errors: bool, to: impl FnOnce(u64) -> u64) {
        let count = if errors { &mut self.errors } else { &mut self.value };
        *count = to(*count);
        self.news = true;
        self.wake.ring();
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.news)
    }
}
