//! Data transfer calls, with their many forms folded into one each.

use std::mem::ManuallyDrop;

use super::abi::constants::{FI_COMPLETION, FI_READ, FI_REMOTE_CQ_DATA, FI_RMA};
use super::abi::structs::{fi_cq_tagged_entry, fi_rma_iov};
use super::atomic::Atomic;
use crate::efa::{Addr, Op, Posted, Remote, Sgl};

/// Where a call's flags come from.
#[derive(Clone, Copy)]
pub enum Form {
    /// The endpoint's default flags.
    Defaults,
    /// The flags given.
    Msg(u64),
    /// None: `FI_INJECT`, and no completion.
    Inject,
}

/// The effective flag of an inject call, whose success is never reported.
pub const QUIET: u64 = 1 << 63;

/// A send, an RMA or an atomic.
pub struct Tx {
    /// The completion's flags, such as `FI_TAGGED | FI_SEND`, with the misuse tracker's ticket in the upper
    /// half.
    pub kind: u64,
    pub form: Form,
    pub sgl: Sgl,
    pub dest: u64,
    pub context: usize,
    pub tag: u64,
    /// All of it travels in a packet of fabric `efa`. The device's immediate data has 32 bits.
    pub data: Option<u64>,
    /// The call's `data`, even where its flags or its form leave some or all of it out.
    pub given_data: u64,
    pub remote: Remote,
    /// The remote iovs, unless there is just one that is long enough.
    pub ranges: Option<Box<[fi_rma_iov]>>,
}

impl Tx {
    #[inline(always)]
    pub fn new(kind: u64, form: Form, sgl: Sgl, dest: u64, context: usize) -> Self {
        Self {
            kind,
            form,
            sgl,
            dest,
            context,
            tag: 0,
            data: None,
            given_data: 0,
            remote: Remote::default(),
            ranges: None,
        }
    }

    /// Itself, if it has one buffer and one range. It then owns nothing, and with no drop to run it stays in registers.
    #[inline(always)]
    pub fn if_simple(self) -> Option<ManuallyDrop<Self>> {
        (self.sgl.single().is_some() && self.ranges.is_none()).then(|| ManuallyDrop::new(self))
    }

    /// The ranges of the target that `len` bytes reach, in order.
    pub fn take_ranges(&mut self, mut len: usize) -> Vec<fi_rma_iov> {
        let Remote { addr, rkey } = self.remote;
        let mut ranges =
            self.ranges.take().map_or_else(|| vec![fi_rma_iov { addr, len, key: rkey.into() }], Vec::from);
        for range in &mut ranges {
            range.len = range.len.min(len);
            len -= range.len;
        }
        ranges
    }

    #[inline(always)]
    pub fn imm(&self) -> Option<u32> {
        self.data.map(|data| data as u32)
    }

    #[inline(always)]
    pub fn user_op(&self, flags: u64) -> UserOp {
        UserOp { context: self.context, kind: self.kind, wanted: flags & FI_COMPLETION != 0 }
    }
}

/// What an atomic has beside its `Tx`, whose `sgl` holds the operands.
pub struct AtomicArgs {
    pub atomic: Atomic,
    /// The length of the target's range.
    pub len: usize,
    /// The address of its first operand, even if it is a read and has none.
    pub buf: u64,
    pub compare: Sgl,
    pub result: Sgl,
    pub lacks_result_descs: bool,
}

/// A transmission that has passed every check.
pub struct Call {
    pub tx: Tx,
    pub atomic: Option<AtomicArgs>,
    /// Those in effect.
    pub flags: u64,
    pub dest: Addr,
    /// As for `Sender::send_awaited`.
    pub rendezvous: Option<bool>,
    /// Set while it waits, and may be started by another call.
    pub posted: Option<Posted>,
}

#[inline(always)]
pub fn device_op(tx: &Tx) -> Op {
    match tx.kind & (FI_RMA | FI_READ) {
        FI_RMA => Op::Write,
        0 | FI_READ => Op::Send,
        _ => Op::Read,
    }
}

pub struct Rx {
    /// `FI_MSG` or `FI_TAGGED`, with `FI_RECV`.
    pub kind: u64,
    pub form: Form,
    pub sgl: Sgl,
    pub src: u64,
    pub context: usize,
    pub tag: u64,
    pub ignore: u64,
}

impl Rx {
    #[inline(always)]
    pub fn user_op(&self, flags: u64) -> UserOp {
        UserOp { context: self.context, kind: self.kind, wanted: flags & FI_COMPLETION != 0 }
    }
}

/// What is kept of an operation to report its end.
#[derive(Clone, Copy, Debug)]
pub struct UserOp {
    pub context: usize,
    pub kind: u64,
    /// Whether success gets a CQ entry. Failure always does.
    pub wanted: bool,
}

impl UserOp {
    #[inline(always)]
    pub fn entry(self, len: usize) -> fi_cq_tagged_entry {
        fi_cq_tagged_entry { op_context: self.context, flags: self.kind, len, buf: 0, data: 0, tag: 0 }
    }
}

/// Adds a peer's CQ data to an entry.
#[inline(always)]
pub fn with_data(entry: fi_cq_tagged_entry, data: Option<u64>) -> fi_cq_tagged_entry {
    data.map_or(entry, |data| fi_cq_tagged_entry { flags: entry.flags | FI_REMOTE_CQ_DATA, data, ..entry })
}
