//! A long copy by cross-memory attach, which both processes work on.
//!
//! A record in the lane holds its `Claims`. The leader can finish alone: it takes back a chunk from a helper
//! that has stopped or died, and that helper's copy is then cancelled.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::claims::{Claims, Role};
use super::lane::{DATA, LINE, Lane};
use super::ring::Published;
use crate::os::Span;
use crate::os::attach::RemoteRange;
use crate::os::sys::Flow;
use crate::sim::keys::{CopyError, KeyTable, PeerProcess, Scope};
use crate::sim::link::fragment::{BLOCK, Fragment};

/// A shorter copy is one chunk, as a second system call would cost more than it gains.
pub const SMALLEST_SHARED: usize = 24 << 10;
pub const LARGEST_CHUNK: usize = 256 << 10;
/// Chunks copied in one go, so that a long transfer does not hold up the queue pair's other work.
pub const TURN: usize = 8;
/// A helper that takes longer over a chunk is asked for it back.
const HELPER_TIMEOUT: Duration = Duration::from_micros(200);

// Offsets in the record. Each end gives the address of its buffer, the producer before it publishes the
// record.
pub const PRODUCER_ADDR: usize = DATA;
pub const CONSUMER_ADDR: usize = LINE;
const CLAIMS: usize = LINE + 8;
const HELPED: usize = LINE + 16;

/// One side's view of the copy.
pub struct SharedCopy<'a> {
    record: Span<'a>,
    stamp: u64,
    len: usize,
    chunk_size: usize,
    /// How far the copy starts into one of the target's blocks, which chunks keep whole.
    skew: usize,
}

impl<'a> SharedCopy<'a> {
    pub fn new(lane: &'a Lane, pos: u64, fragment: &Fragment) -> Self {
        let len = fragment.len;
        let chunk_size = if len < SMALLEST_SHARED {
            len
        } else {
            len.div_ceil(2).next_multiple_of(4096).min(LARGEST_CHUNK)
        };
        let skew = fragment.remote.addr.wrapping_add(fragment.offset as u64) as usize % BLOCK;
        Self { record: lane.record(pos), stamp: lane.stamp(pos), len, chunk_size, skew }
    }

    /// `PRODUCER_ADDR` or `CONSUMER_ADDR`. It is 0 until that end has said.
    pub fn address(&self, which: usize) -> Published<'a> {
        Published(self.record.atomic(which))
    }

    fn claims(&self) -> Claims<'a> {
        Claims {
            word: self.record.atomic(CLAIMS),
            helped: self.record.atomic(HELPED),
            chunks: self.len.div_ceil(self.chunk_size),
        }
    }

    fn chunk(&self, index: usize) -> Range<usize> {
        let edge = |index: usize| match index * self.chunk_size {
            edge if edge >= self.len => self.len,
            edge => edge.saturating_sub(self.skew),
        };
        edge(index)..edge(index + 1)
    }

    /// Copies a chunk between `ours` and the buffer of the process that has the role `theirs`, unless it has withdrawn.
    pub fn copy_chunk(
        &self,
        peer: &PeerProcess,
        theirs: (Role, u64),
        flow: Flow,
        ours: Span,
        chunk: Range<usize>,
    ) -> Result<(), CopyError> {
        let remote = RemoteRange { addr: theirs.1.wrapping_add(chunk.start as u64), len: chunk.len() };
        let is_allowed = || !self.claims().has_withdrawn(theirs.0);
        peer.copy(
            Scope::Record(self.stamp),
            flow,
            &[ours.slice(chunk.start, chunk.len())],
            &[remote],
            is_allowed,
        )
    }

    /// Copies the helper's share for one turn. Gives how many chunks that was: `TURN` if there may be more.
    pub fn help(
        &self,
        peer: &PeerProcess,
        leader_addr: u64,
        flow: Flow,
        ours: Span,
    ) -> Result<usize, CopyError> {
        for turn in 0..TURN {
            let Some(index) = self.claims().claim(Role::Helper) else { return Ok(turn) };
            let copied = self.copy_chunk(peer, (Role::Leader, leader_addr), flow, ours, self.chunk(index));
            self.claims().report(copied.is_ok());
            copied?;
        }
        Ok(TURN)
    }

    pub fn has_withdrawn(&self, role: Role) -> bool {
        self.claims().has_withdrawn(role)
    }

    /// Takes our buffer out of the other process's reach. False while that is in the middle of a chunk: ask again.
    pub fn withdraw(&self, role: Role, keys: &KeyTable) -> bool {
        self.claims().withdraw(role);
        keys.cancel_record(self.stamp)
    }
}

#[derive(PartialEq)]
pub enum Progress {
    /// There is more to copy.
    Copying,
    /// Only the helper's last chunk is left.
    Waiting,
    /// The helper is out of our buffer for good.
    Ended(Result<(), CopyError>),
}

/// The leader's own state.
#[derive(Default)]
pub struct Leader {
    /// A chunk that is ours, and not copied yet.
    owed: Option<usize>,
    has_taken_back: bool,
    waiting_since: Option<Instant>,
    failure: Option<CopyError>,
}

impl Leader {
    /// Ends the copy as soon as the helper is out.
    pub fn fail(&mut self, error: CopyError) {
        self.failure.get_or_insert(error);
    }

    /// Copies for one turn. A chunk that `copy_chunk` finds cancelled is tried again at the next.
    pub fn advance(
        &mut self,
        copy: &SharedCopy,
        keys: &KeyTable,
        mut copy_chunk: impl FnMut(Range<usize>) -> Result<(), CopyError>,
    ) -> Progress {
        let claims = copy.claims();
        for _ in 0..TURN {
            if let Some(error) = self.failure {
                return if copy.withdraw(Role::Leader, keys) {
                    Progress::Ended(Err(error))
                } else {
                    Progress::Waiting
                };
            }
            if let Some(index) = self.owed.or_else(|| claims.claim(Role::Leader)) {
                let copied = copy_chunk(copy.chunk(index));
                self.owed = Some(index).filter(|_| copied.is_err());
                self.failure = copied.err().filter(|error| *error != CopyError::Cancelled);
                continue;
            }
            if self.has_taken_back || claims.unfinished().is_none() {
                return Progress::Ended(Ok(()));
            }
            let is_late = self.waiting_since.get_or_insert_with(Instant::now).elapsed() > HELPER_TIMEOUT;
            if !((is_late || claims.helper_gave_up()) && copy.withdraw(Role::Leader, keys)) {
                return Progress::Waiting;
            }
            (self.owed, self.has_taken_back) = (claims.unfinished(), true);
        }
        Progress::Copying
    }

    /// Whether waiting for the helper is still better done by spinning.
    pub fn expects_helper_soon(&self) -> bool {
        self.failure.is_none() && self.waiting_since.is_some_and(|since| since.elapsed() < 2 * HELPER_TIMEOUT)
    }
}
