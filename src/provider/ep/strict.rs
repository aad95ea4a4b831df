//! What only a strict endpoint keeps. `pacing` acts on it.

use crate::provider::abi::constants::FI_COMPLETION;
use crate::provider::request::{Call, Rx};

/// Writes to the start of a `struct fi_context2`.
pub type FillContext = fn(usize, [u64; 2]);

pub struct Strict {
    fill_context: FillContext,
    pub may_meet_bare_messages: bool,

    /// Packets whose completions no poll has taken.
    pub unreaped: usize,
    pub before_handshake: Vec<Call>,
    /// What was posted with `FI_MORE`.
    pub batch: Vec<Call>,
    pub receive_batch: Vec<(Rx, u64)>,
}

impl Strict {
    pub fn new(fill_context: FillContext, may_meet_bare_messages: bool) -> Self {
        let (unreaped, before_handshake, batch, receive_batch) = Default::default();
        Self { fill_context, may_meet_bare_messages, unreaped, before_handshake, batch, receive_batch }
    }

    /// Under `FI_CONTEXT2` the provider keeps an operation's flags and address in its context.
    pub fn fill_context(&self, context: usize, flags: u64, kind: u64, addr: u64) {
        if flags & FI_COMPLETION != 0 {
            (self.fill_context)(context, [kind & u64::from(u32::MAX), addr]);
        }
    }
}
