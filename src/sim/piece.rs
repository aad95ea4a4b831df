//! What links carry: pieces of work requests, and their outcomes.
//!
//! A link cuts a request into as many pieces as it likes. Each piece of RDMA names the whole range,
//! so that a bad key or length moves no byte at all.

use super::{Addr, Op, QpType, Remote, Sgl, Status, Stream};
use crate::os::{Span, View};

/// Aligned blocks of this size are never cut, so that they can land in order.
pub const BLOCK: usize = 128;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct PieceFlags: u8 {
        /// `imm` is valid. On a write, this piece also tells the target that all has landed.
        const IMM = 1;
        const IN_ORDER = 1 << 1;
        const INTRODUCED = 1 << 2;
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub op: Op,
    pub flags: PieceFlags,
    pub imm: u32,
    /// The start and length of the whole work request.
    pub remote: Remote,
    pub total: usize,
    /// This piece's place in it.
    pub offset: usize,
    pub len: usize,
}

impl Piece {
    /// A whole send.
    #[inline(always)]
    pub fn send(flags: PieceFlags, imm: u32, len: usize) -> Self {
        Self { op: Op::Send, flags, imm, remote: Remote::default(), total: len, offset: 0, len }
    }

    pub fn imm(&self) -> Option<u32> {
        self.flags.contains(PieceFlags::IMM).then_some(self.imm)
    }

    /// A window is a buffer that the program has lent for a send, so unlike an MR it stays mapped.
    pub fn is_for_a_window(&self) -> bool {
        self.remote.rkey & super::pd::WINDOW_KEY != 0
    }

    /// The first `most` bytes or fewer. RDMA ends where a block of the target does.
    pub fn front(&self, most: usize) -> Self {
        if self.len <= most {
            return *self;
        }
        if self.op == Op::Send {
            return Self { len: most, ..*self };
        }
        let overhang = self.remote.addr.wrapping_add((self.offset + most) as u64) as usize % BLOCK;
        Self { len: most - overhang, flags: self.flags - PieceFlags::IMM, ..*self }
    }
}

/// The requester's side of a work request's bytes: its own copy first, then the program's buffers.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    pub copied: &'a [u8],
    pub local: &'a Sgl,
}

impl Payload<'_> {
    pub fn len(self) -> usize {
        self.copied.len() + self.local.len()
    }

    /// Fills `into` from `offset` on.
    pub fn gather(self, offset: usize, into: Span) {
        let copied = self.copied.get(offset..).unwrap_or_default();
        let copied = &copied[..copied.len().min(into.len())];
        into.write(copied.into());
        self.local.gather(offset.saturating_sub(self.copied.len()), into.skip(copied.len()));
    }
}

/// Who a piece comes from, and whom it was meant for.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub stream: Stream,
    pub src: Addr,
    pub kind: QpType,
    pub dest_qkey: u32,
    /// It can no longer be told to try again.
    pub gone: bool,
}

/// The requester's name for a range of a work request. Links hand it back with the outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part {
    pub wqe: usize,
    pub offset: usize,
    pub len: usize,
}

pub enum Outcome<'a> {
    /// `data` is what a read fetched, unless it is already in place, or what a refused send held.
    Done { part: Part, status: Status, data: Option<View<'a>> },
    /// The link could not carry it that way. Started again, it will go another.
    Again(Part),
    /// A send that had no [`Part`] was refused. `place` is the link's `place()` when it left.
    Refused { piece: Piece, status: Status, data: View<'a>, place: u64 },
}
