//! The two directions of an endpoint, and the flags that each takes.

use crate::efa::Sgl;
use crate::error::Result;
use crate::provider::abi::constants::{
    FI_CLAIM, FI_COMPLETION, FI_DELIVERY_COMPLETE, FI_DISCARD, FI_INJECT, FI_MORE, FI_PEEK,
};
use crate::provider::aws::survives;
use crate::provider::request::{Form, QUIET};

pub const TX_FLAGS: u64 = FI_COMPLETION | FI_INJECT | FI_DELIVERY_COMPLETE | FI_MORE;
pub const RX_FLAGS: u64 = FI_COMPLETION | FI_MORE;

/// One direction of an endpoint.
pub struct Queue {
    pub op_flags: u64,
    /// What `FI_GETOPSFLAG` gives.
    pub given_op_flags: u64,
    /// `FI_COMPLETION`, unless the CQ is bound selectively.
    pub forced: u64,
    /// The flags that mean anything. EFA ignores the rest.
    pub allowed: u64,
    pub size: usize,
    pub iov_limit: usize,
    /// Progress is manual, so room may come only from a poll.
    pub needs_polling: bool,
}

impl Queue {
    /// AWS's provider only gives new defaults back, and goes on with the old ones.
    pub fn set_op_flags(&mut self, flags: u64, is_strict: bool) {
        self.given_op_flags = flags;
        if !is_strict {
            self.op_flags = flags & self.allowed & !(FI_PEEK | FI_CLAIM | FI_DISCARD);
        }
    }

    #[inline(always)]
    pub fn check(&self, sgl: &Sgl) -> Result<()> {
        survives!(sgl.count() <= self.iov_limit, libc::EINVAL, "more than {} iovs", self.iov_limit);
        Ok(())
    }

    /// The flags in effect for a call. Apart from `check`, so that whether it is `QUIET` is known when compiling.
    #[inline(always)]
    pub fn flags(&self, form: Form) -> u64 {
        match form {
            Form::Defaults => (self.op_flags | self.forced) & !QUIET,
            Form::Inject => FI_INJECT | QUIET,
            Form::Msg(flags) => (flags & self.allowed | self.forced) & !QUIET,
        }
    }
}
