//! The link between processes on one host: a ring in shared memory for each direction of each pair.
//!
//! The producer appends records, and the consumer executes them in order and publishes how far it
//! has come. Answers travel in place: a read's data goes into room that its record reserved, and a
//! refusal overwrites the record's stamp. Whatever the peer wrote is input, copied once and checked.

mod batch;
mod bulk;
mod consumer;
mod meet;
#[cfg(test)]
mod models;
mod producer;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use static_assertions::{const_assert, const_assert_eq};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use consumer::Consumer;
pub use meet::{Door, Socket};
pub use producer::{GROWTH_BUDGET, Producer, WORTH_CLAIMING};

use super::piece::{Piece, PieceFlags};
use super::{Op, Remote, limits};
use crate::os::{Mmap, Span, fence};

const LINE: usize = 64;
/// A lap of positions. Only a lane under load uses all of it; others wrap early, to touch less.
const RING: usize = 512 << 10;
const SMALLEST_RING: usize = 32 << 10;
/// The consumer publishes its cursor at least this often.
const PUBLISH_EVERY: u64 = 8 << 10;
const_assert!(2 * (limits::MAX_SEND + 2 * LINE) + PUBLISH_EVERY as usize <= SMALLEST_RING);

// The words before the ring. Those with different writers lie two lines apart, beyond prefetching.
/// u64, by the consumer: records before this position are done.
const CURSOR: usize = 0;
/// u64, by the consumer: how many records it has refused.
const REFUSALS: usize = 8;
/// u32: set by a side going to sleep, and cleared by the one that wakes it.
const CONSUMER_ASLEEP: usize = 128;
const PRODUCER_ASLEEP: usize = 256;
/// u64, by the consumer: where it mapped the lane, once it knows that cross-memory attach works.
const CONSUMER_MAP: usize = 384;
/// u64, by the producer: the salt, which each side reads from the other to try that.
const SALT: usize = 392;
const RING_START: usize = 512;
const LANE_BYTES: usize = RING_START + RING;

/// Follows the 8-byte stamp, which is stored last and equals the lane's salt plus the record's
/// position. Positions never repeat and the salt is random, so old bytes cannot pass for a stamp.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    kind: u8,
    /// `PieceFlags`, and `ANSWER`.
    flags: u8,
    /// Of what follows this header.
    len: u16,
    imm: u32,
}

const BODY: usize = 8 + size_of::<Header>();
/// The producer is waiting: publish the cursor without delay.
const ANSWER: u8 = 1 << 7;

mod kind {
    /// The next record is at the start of the ring.
    pub const WRAP: u8 = 1;
    pub const SEND: u8 = 2;
    pub const WRITE: u8 = 3;
    pub const READ: u8 = 4;
    pub const PROBE: u8 = 5;
    /// Part of a send, which the key numbers.
    pub const FRAGMENT: u8 = 6;
    /// Added to `WRITE`, `READ` or `FRAGMENT`: the bytes go by cross-memory attach.
    pub const BULK: u8 = 8;
}

/// The start of the body of every record but a whole send.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Rdma {
    addr: u64,
    total: u64,
    offset: u64,
    len: u32,
    rkey: u32,
}

const RDMA_DATA: usize = BODY + size_of::<Rdma>();
const_assert_eq!(RDMA_DATA, 48);

/// A refusal, beside EFA's statuses: send it again without cross-memory attach.
const NO_CMA: u64 = 0x100;

const fn record_size(body: usize) -> usize {
    (BODY + body + LINE - 1) & !(LINE - 1)
}

fn next_lap(pos: u64) -> u64 {
    (pos + 1).next_multiple_of(RING as u64)
}

fn offset(pos: u64) -> usize {
    pos as usize % RING / LINE * LINE
}

/// What both ends hold.
struct Lane {
    map: Mmap<LANE_BYTES>,
    salt: u64,
    socket: Socket,
}

impl Lane {
    #[inline(always)]
    fn word(&self, at: usize) -> &AtomicU64 {
        self.map.span().atomic(at)
    }

    /// From a record's stamp to the end of the ring.
    #[inline(always)]
    fn record(&self, pos: u64) -> Span<'_> {
        self.map.span().skip(RING_START + offset(pos))
    }

    #[inline(always)]
    fn stamp(&self, pos: u64) -> u64 {
        self.salt.wrapping_add(pos)
    }

    /// Acquire: "the record is whole".
    #[inline(always)]
    fn is_stamped(&self, pos: u64) -> bool {
        self.word(RING_START + offset(pos)).load(Ordering::Acquire) == self.stamp(pos)
    }

    /// For any record but a whole send or a wrap. `None` if it makes no sense.
    fn parse(&self, pos: u64, header: Header) -> Option<Piece> {
        let record = self.record(pos);
        let Rdma { addr, total, offset, len, rkey } = record.view().read(BODY);
        let (len, is_bulk) = (len as usize, header.kind & kind::BULK != 0);
        if is_bulk {
            record.claim_line(LINE);
        }
        let op = match header.kind & !kind::BULK {
            kind::WRITE => Op::Write,
            kind::READ => Op::Read,
            kind::PROBE if len == 0 => Op::Probe,
            kind::FRAGMENT if total <= limits::MAX_TRAIN as u64 => Op::Send,
            _ => return None,
        };
        let body = if is_bulk { bulk::BODY_LEN } else { size_of::<Rdma>() + len };
        let sound = usize::from(header.len) == body
            && record_size(body) < record.len()
            && (!is_bulk || (1..=bulk::LARGEST).contains(&len))
            && offset.checked_add(len as u64)? <= total;
        let (flags, remote) = (PieceFlags::from_bits_truncate(header.flags), Remote { addr, rkey });
        sound.then_some(Piece {
            op,
            flags,
            imm: header.imm,
            remote,
            total: total as usize,
            offset: offset as usize,
            len,
        })
    }

    #[inline(always)]
    fn flag(&self, sleeper: usize) -> &AtomicU32 {
        self.map.span().atomic(sleeper)
    }

    /// Call after storing what the sleeper waits for. Pairs with the heavy fence after `doze`.
    #[inline(always)]
    fn wake(&self, sleeper: usize) {
        fence::light();
        if self.flag(sleeper).load(Ordering::Relaxed) != 0 {
            self.ring(sleeper);
        }
    }

    #[cold]
    fn ring(&self, sleeper: usize) {
        if self.flag(sleeper).swap(0, Ordering::Relaxed) != 0 {
            self.socket.ring();
        }
    }

    /// Asks to be woken, or not. True if that is news, which needs a heavy fence and a last look.
    fn doze(&self, sleeper: usize, asleep: bool) -> bool {
        let changed = self.flag(sleeper).load(Ordering::Relaxed) != u32::from(asleep);
        if changed {
            self.flag(sleeper).store(asleep.into(), Ordering::Relaxed);
        }
        changed
    }

    /// Whether we can read the peer's memory, given where it says it mapped this lane.
    fn can_attach(&self, their_map: u64) -> bool {
        let mut salt = [0; 8];
        let at = their_map.wrapping_add(SALT as u64);
        let read = self.socket.copy(salt.as_mut_slice().into(), crate::os::sys::Flow::In, at);
        read.is_ok() && u64::from_ne_bytes(salt) == self.salt
    }
}
