//! Transfers by cross-memory attach, with both processes copying the large ones.
//!
//! The target checks the key, or finds the receive, and grants its address. It then claims chunks from the front, and the
//! initiator, if it happens to be polling, from the back; so either can finish alone, and repeated
//! transfers keep each half in one cache. Neither frees its buffer while the other has a chunk open.

use std::io;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::{BODY, LINE, NO_CMA, RDMA_DATA, Socket};
use crate::os::Span;
use crate::os::sys::Flow;
use crate::sim::Status;

/// Below this, two copies through the lane are quicker than the system calls.
pub const SMALLEST: usize = 2 << 10;
const SMALLEST_SHARED: usize = 24 << 10;
/// A stream of shorter sends is quicker through the lane, where the two copies overlap.
pub const SMALLEST_STREAMED: usize = 32 << 10;
pub const LARGEST: usize = 1 << 30;
pub const BODY_LEN: usize = 2 * LINE - BODY;
/// Chunks copied in one go, so that a long transfer does not hold up the engine's other work.
const TURN: usize = 8;

// The record's second line.
const GRANT: usize = LINE;
const CLAIMS: usize = LINE + 8;
const DONE: usize = LINE + 16;
const ERRNO: usize = LINE + 24;
/// In the claims word, above each side's 16-bit count.
const STOPPED: u64 = 1 << 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Target,
    Initiator,
}

/// One side's view of a transfer.
pub struct Bulk<'a> {
    pub record: Span<'a>,
    pub side: Side,
    pub mine: Span<'a>,
}

/// Whether the initiator may take a share. If not, the transfer is one chunk.
pub fn is_shared(len: usize) -> bool {
    len >= SMALLEST_SHARED
}

fn claimed(claims: u64, side: Side) -> usize {
    usize::from((claims >> (16 * side as u32)) as u16)
}

impl Bulk<'_> {
    fn claims(&self) -> &AtomicU64 {
        self.record.atomic(CLAIMS)
    }

    fn done(&self, side: Side) -> &AtomicU32 {
        self.record.atomic(DONE + 4 * side as usize)
    }

    /// The size and number of chunks.
    fn chunks(&self) -> (usize, usize) {
        let len = self.mine.len();
        let size = if is_shared(len) { len.div_ceil(2).next_multiple_of(4096).min(256 << 10) } else { len };
        (size, len.div_ceil(size))
    }

    fn is_spent(&self, claims: u64) -> bool {
        claims >= STOPPED
            || claimed(claims, Side::Target) + claimed(claims, Side::Initiator) >= self.chunks().1
    }

    /// Shows the other side our buffer. The initiator does so before it stamps the record.
    pub fn offer(&self) {
        match self.side {
            Side::Initiator => {
                self.record.put(RDMA_DATA, self.mine.addr());
                self.record.put(LINE, [0u8; LINE]);
            }
            Side::Target => self.record.atomic::<AtomicU64>(GRANT).store(self.mine.addr(), Ordering::Release),
        }
    }

    /// Where the other side's buffer is, or 0 if it has yet to say.
    pub fn theirs(&self) -> u64 {
        self.record
            .atomic::<AtomicU64>(if self.side == Side::Target { RDMA_DATA } else { GRANT })
            .load(Ordering::Acquire)
    }

    /// Opens our next chunk, if one is left, and says how many we had before.
    pub fn claim(&self) -> Option<usize> {
        let claim = |claims| (!self.is_spent(claims)).then(|| claims + (1 << (16 * self.side as u32)));
        let before = self.claims().fetch_update(Ordering::AcqRel, Ordering::Acquire, claim).ok()?;
        Some(claimed(before, self.side))
    }

    pub fn close(&self, nth: usize, copied: io::Result<()>) {
        if let Err(error) = copied {
            let errno = error.raw_os_error().unwrap_or(libc::EIO) as u32;
            self.record.atomic::<AtomicU32>(ERRNO).store(errno, Ordering::Relaxed);
            self.stop();
        }
        // Release: "the chunk is closed".
        self.done(self.side).store(nth as u32 + 1, Ordering::Release);
    }

    /// Copies for one turn. True if it took any chunk.
    pub fn work(&self, socket: &Socket, flow: Flow) -> bool {
        let theirs = self.theirs();
        if theirs == 0 && self.side == Side::Initiator {
            return false;
        }
        let (size, count) = self.chunks();
        for turn in 0..TURN {
            let Some(nth) = self.claim() else { return turn > 0 };
            let start = size * if self.side == Side::Target { nth } else { count - 1 - nth };
            let chunk = self.mine.slice(start, size.min(self.mine.len() - start));
            self.close(nth, socket.copy(chunk, flow, theirs.wrapping_add(start as u64)));
        }
        true
    }

    /// No chunk can be claimed after this.
    pub fn stop(&self) {
        self.claims().fetch_or(STOPPED, Ordering::AcqRel);
    }

    /// Whether the other side has finished with our buffer for good.
    pub fn is_over(&self) -> bool {
        let other = if self.side == Side::Target { Side::Initiator } else { Side::Target };
        let claims = self.claims().load(Ordering::Acquire);
        // Acquire: "the chunk is closed".
        self.is_spent(claims) && self.done(other).load(Ordering::Acquire) as usize == claimed(claims, other)
    }

    /// Once it is over: 0, or the refusal.
    pub fn verdict(&self) -> u64 {
        match self.record.atomic::<AtomicU32>(ERRNO).load(Ordering::Relaxed) as i32 {
            0 if self.claims().load(Ordering::Relaxed) < STOPPED => 0,
            0 => Status::RemoteAbort as u64,
            libc::EFAULT => Status::BadAddress as u64,
            // ESRCH too, which a living process gives once its main thread has exited.
            _ => NO_CMA,
        }
    }
}
