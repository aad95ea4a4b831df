//! What goes into a queue pair, and what comes out.

use super::{Access, Addr, Sgl, Status, limits};
use crate::os::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpType {
    Srd,
    Ud,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QpState {
    #[default]
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Err,
}

impl QpState {
    pub const ALL: [Self; 7] =
        [Self::Reset, Self::Init, Self::Rtr, Self::Rts, Self::Sqd, Self::Sqe, Self::Err];

    pub fn receives(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Err)
    }
}

impl std::fmt::Display for QpState {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Send,
    Write,
    Read,
    /// Checks that a write of this length would be allowed, and moves nothing.
    Probe,
}

impl Op {
    /// The right that its local buffers need.
    pub(super) fn needs(self) -> Access {
        if self == Op::Read { Access::LOCAL_WRITE } else { Access::empty() }
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct WrFlags: u8 {
        /// Success is reported. Failure always is.
        const SIGNALED = 1;
        /// The buffers are free again when the post returns.
        const INLINE = 1 << 1;
        /// Each aligned 128 bytes land in order, and once.
        const IN_ORDER = 1 << 2;
        /// The peers have met, so RDMA needs no address handle at the target.
        const INTRODUCED = 1 << 3;
        /// Upkeep of a protocol above: it outwaits receiver-not-ready, whatever the retry count, and
        /// does not count among the program's operations.
        const CONTROL = 1 << 4;
        /// It belongs to the same operation as the request before it.
        const FOLLOWS = 1 << 5;
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Remote {
    pub addr: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
pub struct SendWr<'a> {
    pub wr_id: u64,
    pub op: Op,
    pub flags: WrFlags,
    pub imm: Option<u32>,
    /// For a send: bytes that go before `local`, copied at once.
    pub head: &'a [u8],
    pub local: &'a Sgl,
    pub remote: Remote,
}

impl<'a> SendWr<'a> {
    #[inline]
    pub fn new(wr_id: u64, op: Op, flags: WrFlags, local: &'a Sgl) -> Self {
        Self { wr_id, op, flags, imm: None, head: &[], local, remote: Remote::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WcKind {
    Sent(Op, super::Route),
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

/// Names what one route sends us. Numbers are small, even for lanes and odd for UDP, and are reused
/// after [`Event::Closed`].
pub type Stream = usize;

/// A send, lent where it lies.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub stream: Stream,
    pub src: Addr,
    pub imm: Option<u32>,
    pub data: View<'a>,
    /// False once it has been acknowledged, or its sender is gone.
    pub refusable: bool,
}

/// Where a send that is still on its way should go.
pub struct Landing {
    /// The sink's name for it.
    pub id: usize,
    /// So many of its first bytes are left out. What `sgl` cannot hold of the rest is dropped.
    pub skip: usize,
    pub sgl: Sgl,
}

#[derive(Debug)]
pub enum Event {
    Done(Wc),
    /// A send that came while the program was away.
    Held {
        stream: Stream,
        src: Addr,
        imm: Option<u32>,
        bytes: std::ops::Range<usize>,
    },
    /// A send that will never be whole, and had no landing.
    Broken {
        stream: Stream,
        src: Addr,
        imm: Option<u32>,
        start: Box<[u8]>,
    },
    /// The sink has its landing back, filled unless the sender failed.
    Landed(usize, Status),
    /// Nothing more comes on this stream.
    Closed(Stream),
    /// The route's work has all completed, and what its peer sent before going has been delivered.
    Lost(super::Route, Status),
}

/// Takes what a poll finds.
pub trait Sink {
    fn done(&mut self, wc: Wc);

    /// Only on a queue pair that lends. False refuses it, as receiver-not-ready.
    fn message(&mut self, _: Message) -> bool {
        true
    }

    /// The start of a send of `total` bytes. If it gets a landing, it comes as no message.
    fn landing(&mut self, _start: Message, _total: usize) -> Option<Landing> {
        None
    }

    fn landed(&mut self, _id: usize, _: Status) {}

    /// The start of a send that had no landing, and whose sender failed.
    fn broken(&mut self, _start: Message) {}

    fn closed(&mut self, _: Stream) {}

    fn lost(&mut self, _: super::Route, _: Status) {}
}

impl Sink for Vec<Wc> {
    fn done(&mut self, wc: Wc) {
        self.push(wc);
    }
}

/// Events that wait for the program, in order.
#[derive(Default)]
pub struct Events {
    queue: std::collections::VecDeque<Event>,
    held: usize,
    /// Those of the held messages, end to end.
    bytes: Vec<u8>,
}

impl Events {
    /// Held bytes take one of two sizes of buffer. The allocator gives the larger its own mapping,
    /// which goes back to the system when freed; the service thread's heap would not.
    const ROOM: [usize; 2] = [256 << 10, 64 << 20];

    #[inline]
    pub fn push(&mut self, event: Event) {
        self.queue.push_back(event);
    }

    /// Keeps a copy of a message.
    pub fn hold(&mut self, stream: Stream, src: Addr, imm: Option<u32>, data: View) {
        let room = Self::ROOM[usize::from(self.bytes.len() + data.len() > Self::ROOM[0])];
        self.bytes.reserve(room.saturating_sub(self.bytes.len()));
        let bytes = self.bytes.len()..self.bytes.len() + data.len();
        data.append_to(&mut self.bytes);
        self.held += limits::packets(data.len());
        self.push(Event::Held { stream, src, imm, bytes });
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// How many packets the held messages would make.
    pub fn held(&self) -> usize {
        self.held
    }

    #[inline]
    pub fn deliver(&mut self, sink: &mut impl Sink) -> bool {
        let any = !self.is_empty();
        if any {
            self.deliver_all(sink);
        }
        any
    }

    fn deliver_all(&mut self, sink: &mut impl Sink) {
        while let Some(event) = self.queue.pop_front() {
            match event {
                Event::Done(wc) => sink.done(wc),
                Event::Held { stream, src, imm, bytes } => {
                    let data = self.bytes[bytes].into();
                    sink.message(Message { stream, src, imm, data, refusable: false });
                }
                Event::Broken { stream, src, imm, start } => {
                    sink.broken(Message { stream, src, imm, data: (*start).into(), refusable: false })
                }
                Event::Landed(id, status) => sink.landed(id, status),
                Event::Closed(stream) => sink.closed(stream),
                Event::Lost(route, status) => sink.lost(route, status),
            }
        }
        self.held = 0;
        self.bytes.clear();
        if self.bytes.capacity() > Self::ROOM[0] {
            self.bytes = Vec::new();
        }
    }
}
