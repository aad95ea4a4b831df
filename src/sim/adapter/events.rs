//! Completions and messages that came up while the program was not polling, kept for its next poll.

use std::collections::VecDeque;
use std::ops::Range;

use crate::os::View;
use crate::sim::work::{Addr, Message, Route, Sink, Status, Stream, Wc};

/// A call of a `Sink`, put off.
#[derive(Debug)]
pub enum Event {
    Done(Wc),
    Message { stream: Stream, src: Addr, imm: Option<u32>, bytes: Range<usize> },
    Aborted { stream: Stream, src: Addr, imm: Option<u32>, start: Box<[u8]> },
    Placed(usize, Status),
    StreamClosed(Stream),
    RouteFailed(Route, Status),
}

/// Events that wait for the program, in order.
#[derive(Default)]
pub struct Events {
    queue: VecDeque<Event>,
    held_packets: usize,
    /// The payloads of the held messages, end to end.
    bytes: Vec<u8>,
}

impl Events {
    /// Held bytes take one of two sizes of buffer. The allocator gives the larger its own mapping,
    /// which goes back to the system when freed; the service thread's heap would not.
    const ROOM: [usize; 2] = [256 << 10, 64 << 20];

    #[inline]
    pub(super) fn push(&mut self, event: Event) {
        self.queue.push_back(event);
    }

    /// Keeps a copy of a message, and counts the packets that hardware would have needed for it.
    pub(super) fn hold(&mut self, stream: Stream, src: Addr, imm: Option<u32>, data: View, packets: usize) {
        let room = Self::ROOM[usize::from(self.bytes.len() + data.len() > Self::ROOM[0])];
        self.bytes.reserve(room.saturating_sub(self.bytes.len()));
        let bytes = self.bytes.len()..self.bytes.len() + data.len();
        data.append_to(&mut self.bytes);
        self.held_packets += packets;
        self.push(Event::Message { stream, src, imm, bytes });
    }

    pub(super) fn len(&self) -> usize {
        self.queue.len()
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn held_packets(&self) -> usize {
        self.held_packets
    }

    /// Hands the events to `sink`. True if there were any.
    #[inline(always)]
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
                Event::Message { stream, src, imm, bytes } => {
                    sink.message(Message {
                        stream,
                        src,
                        imm,
                        data: self.bytes[bytes].into(),
                        refusable: false,
                    });
                }
                Event::Aborted { stream, src, imm, start } => {
                    sink.aborted(Message { stream, src, imm, data: (*start).into(), refusable: false })
                }
                Event::Placed(id, status) => sink.placed(id, status),
                Event::StreamClosed(stream) => sink.stream_closed(stream),
                Event::RouteFailed(route, status) => sink.route_failed(route, status),
            }
        }
        self.held_packets = 0;
        self.bytes.clear();
        if self.bytes.capacity() > Self::ROOM[0] {
            self.bytes = Vec::new();
        }
    }
}
