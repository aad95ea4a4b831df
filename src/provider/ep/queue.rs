//! The two directions of an endpoint, and the flags that each takes.

use crate::efa::Sgl;
use crate::error::Result;
use crate::provider::abi::constants::{
    FI_ATOMIC, FI_CLAIM, FI_COMPLETION, FI_DELIVERY_COMPLETE, FI_DISCARD, FI_EBADFLAGS, FI_EFA_WR_HIGH_PPS,
    FI_INJECT, FI_INJECT_COMPLETE, FI_MORE, FI_MSG, FI_PEEK, FI_READ, FI_RECV, FI_REMOTE_CQ_DATA, FI_RMA,
    FI_SEND, FI_TAGGED, FI_TRANSMIT_COMPLETE, FI_WRITE,
};
use crate::provider::request::{Form, QUIET};

pub const TX_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE
    | FI_REMOTE_CQ_DATA
    | FI_MORE
    | FI_EFA_WR_HIGH_PPS;
pub const RX_FLAGS: u64 = FI_COMPLETION | FI_MORE;
/// Programs pass these along with an operation's flags, and EFA ignores them.
const IDLE_FLAGS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV | FI_READ | FI_WRITE;

/// One direction of an endpoint.
pub struct Queue {
    pub op_flags: u64,
    /// `FI_COMPLETION`, unless the CQ is bound selectively.
    pub forced: u64,
    pub allowed: u64,
    pub size: usize,
    pub iov_limit: usize,
    /// Progress is manual, so room may come only from a poll.
    pub needs_polling: bool,
}

impl Queue {
    pub fn set_op_flags(&mut self, flags: u64) -> Result<()> {
        let unknown = flags & !(self.allowed & !(FI_PEEK | FI_CLAIM | FI_DISCARD));
        ensure!(unknown == 0, FI_EBADFLAGS, "{unknown:#x} cannot be default flags");
        self.op_flags = flags;
        Ok(())
    }

    #[inline(always)]
    pub fn check(&self, form: Form, sgl: &Sgl) -> Result<()> {
        ensure!(sgl.count() <= self.iov_limit, libc::EINVAL, "more than {} iovs", self.iov_limit);
        let unknown = if let Form::Msg(flags) = form { flags & !(self.allowed | IDLE_FLAGS) } else { 0 };
        ensure!(unknown == 0, FI_EBADFLAGS, "EFA does not support the flags {unknown:#x} here");
        Ok(())
    }

    /// The flags in effect for a call. Apart from `check`, so that an inject's are known when compiling.
    #[inline(always)]
    pub fn flags(&self, form: Form) -> u64 {
        match form {
            Form::Defaults => self.op_flags | self.forced,
            Form::Inject => FI_INJECT | QUIET,
            Form::Msg(flags) => flags | self.forced,
        }
    }
}
