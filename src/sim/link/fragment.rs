//! What links carry: fragments of work requests, and their outcomes.
//!
//! A link cuts a request into as many fragments as it likes. Each fragment of RDMA names the whole range,
//! so that a bad key or length moves no byte at all.

use crate::os::{Span, Stores, View};
use crate::sim::work::{Addr, Op, QpType, Remote, Sgl, Status, Stream, WrFlags};

/// Aligned blocks of this size are never cut, so that they can land in order.
pub const BLOCK: usize = 128;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct FragmentFlags: u8 {
        /// `imm` is valid. On a write, this fragment also tells the target that all has landed.
        const IMM = 1;
        const IN_ORDER = 1 << 1;
        /// One bit, with the first meaning on RDMA and the second on a send.
        const NO_AH_CHECK = 1 << 2;
        const CHECKED = 1 << 2;
    }
}

impl FragmentFlags {
    #[inline(always)]
    pub fn new(flags: WrFlags, has_imm: bool) -> Self {
        let mut these = Self::empty();
        these.set(Self::IMM, has_imm);
        these.set(Self::IN_ORDER, flags.contains(WrFlags::IN_ORDER));
        these.set(
            Self::NO_AH_CHECK | Self::CHECKED,
            flags.intersects(WrFlags::NO_AH_CHECK | WrFlags::CHECKED),
        );
        these
    }
}

/// A range of a work request, or all of it.
#[derive(Clone, Copy, Debug)]
pub struct Fragment {
    pub op: Op,
    pub flags: FragmentFlags,
    pub imm: u32,
    /// The start and length of the whole work request.
    pub remote: Remote,
    pub total: usize,
    /// This fragment's offset in the work request.
    pub offset: usize,
    pub len: usize,
}

impl Fragment {
    /// A whole send.
    #[inline(always)]
    pub fn send(flags: FragmentFlags, imm: u32, len: usize) -> Self {
        Self { op: Op::Send, flags, imm, remote: Remote::default(), total: len, offset: 0, len }
    }

    pub fn imm(&self) -> Option<u32> {
        self.flags.contains(FragmentFlags::IMM).then_some(self.imm)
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
        Self { len: most - overhang, flags: self.flags - FragmentFlags::IMM, ..*self }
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
        self.gather_with(Stores::Cached, offset, into);
    }

    pub fn gather_with(self, stores: Stores, offset: usize, into: Span) {
        let copied = self.copied.get(offset..).unwrap_or_default();
        let copied = &copied[..copied.len().min(into.len())];
        into.write_with(if copied.len() < BLOCK { Stores::Cached } else { stores }, copied.into());
        self.local.gather(stores, offset.saturating_sub(self.copied.len()), into.skip(copied.len()));
    }
}

/// Who a fragment comes from, and whom it was meant for.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub stream: Stream,
    pub src: Addr,
    pub kind: QpType,
    pub dest_qkey: u32,
    /// The sender has hung up.
    pub gone: bool,
    /// The sender is closing or gone, so it cannot be told to try again later. Its send queue bounds what it has left.
    pub is_closing: bool,
}

/// A range of the work request that the requester keeps as WQE number `wqe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WqeRange {
    pub wqe: usize,
    pub offset: usize,
    pub len: usize,
}

/// All that is kept of a request which a link took whole. It needs no WQE, unless the link gives it back.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub wr_id: u64,
    pub flags: WrFlags,
}

/// Identifies work that the requester gives a link. It comes back with the outcome.
#[derive(Clone, Copy, Debug)]
pub enum Token {
    Whole(Request),
    Range(WqeRange),
}

pub enum Outcome<'a> {
    /// A whole request has succeeded. If it is RDMA, the link has counted it.
    Completed { request: Request, op: Op, len: usize },
    /// A whole request has not, so here is all of it again. A send that the link was told to forget has no `request`.
    Returned {
        request: Option<Request>,
        fragment: Fragment,
        status: Option<Status>,
        /// A send's bytes, and RDMA's buffer.
        data: View<'a>,
        local: Sgl,
        /// The link's `position` when it left.
        position: u64,
    },
    /// A range has ended. With no status, the link could not carry it that way, and will try another if it
    /// is started again. `data` is what a read fetched, unless that is in place already.
    Ended { range: WqeRange, status: Option<Status>, data: Option<View<'a>> },
}
