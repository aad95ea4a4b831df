//! What a poll of a queue pair finds.

use super::addr::Addr;
use super::request::{Op, Route};
use super::sgl::Sgl;
use super::status::Status;
use crate::os::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WcKind {
    Sent(Op, Route),
    Recv,
    /// A write with immediate data, which used up a receive.
    RecvWrite,
    /// A write with immediate data, which did not. It has no `wr_id`.
    UnsolicitedWrite,
}

/// A work completion.
#[derive(Clone, Copy, Debug)]
pub struct Wc {
    pub wr_id: u64,
    pub kind: WcKind,
    pub status: Status,
    pub len: usize,
    pub imm: Option<u32>,
    pub peer: Addr,
}

impl Wc {
    /// The `wr_id` of an unsignalled send that failed after it left.
    pub const ANONYMOUS: u64 = u64::MAX;
}

/// The receiver's name for one route of a sender. It is small, and reused after `Sink::stream_closed`.
pub type Stream = usize;

/// A send that has arrived, in the link's own buffer.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub stream: Stream,
    pub src: Addr,
    pub imm: Option<u32>,
    pub data: View<'a>,
    /// False once it has been acknowledged, or its sender is gone.
    pub refusable: bool,
}

/// Where a large send that is still arriving should go.
pub struct Placement {
    /// The sink's name for it.
    pub id: usize,
    /// So many of its first bytes are left out. What `sgl` cannot hold of the rest is dropped.
    pub skip: usize,
    pub sgl: Sgl,
}

/// Takes what a poll finds. Only a queue pair with `QpConfig::offloads` needs more than `done`.
pub trait Sink {
    fn done(&mut self, wc: Wc);

    /// False refuses the send, as receiver-not-ready.
    fn message(&mut self, _: Message) -> bool {
        true
    }

    /// The start of a large send of `total` bytes. With a placement, `placed` follows in place of `message`.
    fn place(&mut self, _start: Message, _total: usize) -> Option<Placement> {
        None
    }

    /// The buffers of a placement are free again, and filled unless the sender failed.
    fn placed(&mut self, _id: usize, _: Status) {}

    /// The start of a large send that had no placement, and whose sender failed.
    fn aborted(&mut self, _start: Message) {}

    fn stream_closed(&mut self, _: Stream) {}

    /// The route's work has all completed, and what its peer sent before going has been delivered.
    fn route_failed(&mut self, _: Route, _: Status) {}
}

/// Takes the commonest things that a poll finds, in far fewer steps than a `Sink`. What it declines, by giving false,
/// is left as it was for a poll with a `Sink`.
pub trait FastSink {
    /// A signalled work request has succeeded.
    fn sent(&mut self, wr_id: u64) -> bool;
    /// Whether `message` may be called.
    fn takes_messages(&self) -> bool;
    /// As `takes_messages`, once that has held.
    fn takes_more(&self) -> bool;
    /// If it takes the send, it calls `accept` first, before it reads the payload.
    fn message(&mut self, message: Message, accept: impl FnOnce()) -> bool;
}

impl Sink for Vec<Wc> {
    fn done(&mut self, wc: Wc) {
        self.push(wc);
    }
}
