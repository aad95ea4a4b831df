//! Event queues. Only the program writes to them: EFA has no connections to report on.

use std::collections::VecDeque;
use std::time::Instant;

use parking_lot::Mutex;

use super::wait::{self, WaitObject};
use crate::error::Result;

pub struct Eq {
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    pub wait: WaitObject,
}

impl Eq {
    pub fn new(wait: WaitObject) -> Self {
        Self { events: Mutex::default(), wait }
    }

    pub fn write(&self, event: u32, bytes: Vec<u8>) {
        self.events.lock().push_back((event, bytes));
        self.wait.notifier.notify();
    }

    /// Arms the wait object. `None` if an event is waiting.
    pub fn arm(&self) -> Option<u32> {
        Some(self.wait.arm()).filter(|_| self.events.lock().is_empty())
    }

    pub fn read(&self, room: usize, peek: bool, deadline: Option<Instant>) -> Result<(u32, Vec<u8>)> {
        loop {
            let mut events = self.events.lock();
            if let Some(mut event) = events.front().cloned() {
                // As on EFA, what does not fit is lost.
                event.1.truncate(room);
                events.pop_front_if(|_| !peek);
                return Ok(event);
            }
            drop(events);
            ensure!(!wait::has_passed(deadline), libc::EAGAIN, "no event is waiting");
            let was_interrupted = self.arm().is_some_and(|seen| !self.wait.sleep(seen, deadline));
            ensure!(!was_interrupted, libc::EAGAIN, "a signal ended the wait");
        }
    }
}
