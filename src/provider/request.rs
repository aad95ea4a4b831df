//! Data transfer calls, with their many forms folded into one each.

use super::abi::constants::{FI_COMPLETION, FI_REMOTE_CQ_DATA};
use super::abi::structs::fi_cq_tagged_entry;
use super::atomic::Atomic;
use crate::efa::{Remote, Sgl};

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
    /// Only 32 bits travel, as on EFA.
    pub data: Option<u64>,
    pub remote: Remote,
}

impl Tx {
    #[inline(always)]
    pub fn new(kind: u64, form: Form, sgl: Sgl, dest: u64, context: usize) -> Self {
        Self { kind, form, sgl, dest, context, tag: 0, data: None, remote: Remote::default() }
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

pub struct AtomicTx {
    /// Its `sgl` holds the operands.
    pub tx: Tx,
    pub atomic: Atomic,
    /// The length of the target's range.
    pub len: usize,
    pub compare: Sgl,
    pub result: Sgl,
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
pub fn with_data(entry: fi_cq_tagged_entry, imm: Option<u32>) -> fi_cq_tagged_entry {
    imm.map_or(entry, |imm| fi_cq_tagged_entry {
        flags: entry.flags | FI_REMOTE_CQ_DATA,
        data: imm.into(),
        ..entry
    })
}
