//! Batches of posts with `FI_MORE`, which the device does not start until one comes without it.
//!
//! Our adapter starts them at once. So their completions are held back instead, and a program that
//! waits for one is seen to wait.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::flight::Post;
use super::ticket::Ticket;
use crate::provider::cq::Report;

/// A program is stuck once it has polled this long and this often with no post. Either alone could
/// be the doing of a fast machine, or of a busy one.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const POLLS: u32 = 200;

pub struct Batch {
    pub last: Post,
    tickets: FxHashSet<Ticket>,
    posts: usize,
    pub held: Vec<Report>,
    polled_since: Option<Instant>,
    polls: u32,
}

impl Batch {
    /// A new batch, or a longer one.
    pub fn extend(before: Option<Self>, last: Post, ticket: Ticket) -> Self {
        let (mut tickets, posts, held) =
            before.map(|batch| (batch.tickets, batch.posts, batch.held)).unwrap_or_default();
        tickets.insert(ticket);
        Self { last, tickets, posts: posts + 1, held, polled_since: None, polls: 0 }
    }

    /// Whether the device's queue would refuse the next post, which would start the batch.
    pub fn is_full(&self, queue_size: usize) -> bool {
        self.posts >= queue_size
    }

    pub fn has(&self, ticket: Ticket) -> bool {
        ticket != 0 && self.tickets.contains(&ticket)
    }

    /// Notes a poll, and says whether the program is stuck.
    pub fn poll(&mut self) -> bool {
        // On the device, receives that are not started do no harm until a message needs one.
        if self.last.is_receive() && self.held.is_empty() {
            return false;
        }
        self.polls = self.polls.saturating_add(1);
        self.polled_since.get_or_insert_with(Instant::now).elapsed() > STUCK_AFTER && self.polls > POLLS
    }
}
