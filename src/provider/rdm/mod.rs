//! The protocols of fabric `efa`: ordered messages of any length, tags and atomics, on a queue pair that has
//! only unordered sends of limited length, and RDMA.
//!
//! `send` starts operations and ends them. At the receiver, `ordering` puts each sender's packets back in order,
//! `incoming` acts on each, and `recv` matches the messages that they make. This file hands them a poll's events.

mod chains;
mod emulated;
mod gaps;
mod incoming;
mod matching;
mod ordering;
mod pings;
mod recv;
mod send;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::abi::structs::fi_cq_tagged_entry;
use super::completion::Reporter;
use super::options::Options;
use super::wr_id::WrId;
use crate::efa::{Addr, Message, Pd, Placement, Qp, Route, Status, Stream, Wc};
pub use emulated::Transfer;
use incoming::{Incoming, envelope, malformed};
use ordering::Ordering;
pub use pings::{Handshake, Pings, is_greeting};
use recv::Receiver;
pub use recv::Receiving;
pub use send::Sender;
pub use wire::MAX_EAGER;
use wire::{Header, kind};

pub struct Rdm {
    pub sender: Sender,
    pub receiver: Receiver,
    pub pings: Pings,
    ordering: Ordering,
    pd: Arc<Pd>,
    /// As in `Incoming`, kept to reuse its allocation.
    fetched: Vec<u8>,
}

impl Rdm {
    pub fn new(pd: Arc<Pd>, pings: Pings) -> Self {
        Self {
            sender: Sender::default(),
            receiver: Receiver::default(),
            pings,
            ordering: Ordering::default(),
            pd,
            fetched: Vec::new(),
        }
    }

    /// Call before `Qp::linger`, which delivers what this posts.
    pub fn close(&mut self, qp: &mut Qp) {
        self.sender.close(&mut qp.send_queue());
    }

    /// Whether it holds as many unexpected messages as it may.
    pub fn is_full(&self) -> bool {
        self.receiver.is_full()
    }

    /// Call after a poll or a receive, to post what they gave rise to.
    #[inline(always)]
    pub fn finish(&mut self, qp: &mut Qp, reporter: &mut Reporter, options: &Options) {
        if self.pings.is_unfinished() {
            self.finish_pings(qp, reporter, options);
        }
        if self.receiver.is_unfinished() {
            self.receiver.finish(qp, &mut self.pings);
        }
        if self.sender.is_unfinished {
            self.sender.finish(&mut qp.send_queue(), reporter);
        }
    }

    #[inline(never)]
    fn finish_pings(&mut self, qp: &mut Qp, reporter: &mut Reporter, options: &Options) {
        self.pings.answer(&mut qp.send_queue());
        for (index, status) in std::mem::take(&mut self.pings.cleared) {
            self.incoming(reporter, options).1.receiving.cleared(index, status);
        }
    }

    #[inline(always)]
    fn incoming<'a, 'r>(
        &'a mut self,
        reporter: &'a mut Reporter<'r>,
        options: &'a Options,
    ) -> (&'a mut Ordering, Incoming<'a, 'r>) {
        (
            &mut self.ordering,
            Incoming {
                receiving: Receiving { receiver: &mut self.receiver, reporter, options },
                pd: &self.pd,
                fetched: &mut self.fetched,
            },
        )
    }

    pub fn work_done(&mut self, id: WrId, route: Route, wc: &Wc, reporter: &mut Reporter, options: &Options) {
        match id {
            WrId::Rendezvous { receive } => {
                self.message_placed(receive as usize, wc.status, reporter, options)
            }
            WrId::Ping { serial } => self.pings.end(serial, Err(wc.status)),
            _ => self.sender.work_done(id, route, wc, reporter),
        }
    }

    /// The common case by itself: a whole message, in its turn, for the oldest receive. The rest is as for `Receiver::try_oldest`.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        packet: Message,
        accept: impl FnOnce(),
    ) -> Option<(fi_cq_tagged_entry, bool)> {
        let (header @ Header { kind: kind::EAGER, .. }, body) = packet.data.split()? else { return None };
        self.ordering.try_next(
            packet.stream,
            header.psn,
            #[inline(always)]
            || self.receiver.try_oldest(envelope(header, &packet, body.len()), body, accept),
        )
    }

    /// False refuses the packet, which then comes again.
    #[inline(always)]
    pub fn packet_arrived(&mut self, packet: Message, reporter: &mut Reporter, options: &Options) -> bool {
        if let Some((entry, is_wanted)) = self.try_receive(packet, || ()) {
            reporter.received(entry, is_wanted, Some(packet.src), None);
            return true;
        }
        let Message { stream, src: Addr { gid, qpn, qkey }, imm, data, refusable } = packet;
        // Built anew, so that the common case need not keep it in memory.
        self.other_packet_arrived(
            &Message { stream, src: Addr { gid, qpn, qkey }, imm, data, refusable },
            reporter,
            options,
        )
    }

    #[inline(never)]
    fn other_packet_arrived(&mut self, packet: &Message, reporter: &mut Reporter, options: &Options) -> bool {
        let Some((header, body)) = packet.data.split::<Header>() else { return malformed(packet) };
        let executed = match header.kind {
            kind::REPLY => {
                body.split().map(|(reply, data)| self.sender.reply_arrived(packet.src, reply, data, reporter))
            }
            kind::PING | kind::PONG => {
                self.pings.arrived(packet.src, header);
                Some(())
            }
            kind::READ | kind::WRITE => self.incoming(reporter, options).1.rma(header, body, packet),
            _ => {
                let (ordering, mut incoming) = self.incoming(reporter, options);
                return ordering.arrived(header, body, packet, &mut incoming);
            }
        };
        executed.is_some() || malformed(packet)
    }

    pub fn route_failed(&mut self, route: Route, status: Status, reporter: &mut Reporter) {
        self.pings.route_failed(route, status);
        self.sender.route_failed(route, status, reporter);
    }

    /// Matches a message as it starts to arrive, if its turn has come.
    pub fn message_begun(
        &mut self,
        start: &Message,
        total: usize,
        reporter: &mut Reporter,
        options: &Options,
    ) -> Option<Placement> {
        let ((ordering, mut incoming), (header, body)) =
            (self.incoming(reporter, options), start.data.split::<Header>()?);
        let placement = ordering
            .is_next(start.stream, header.psn)
            .then(|| incoming.place(header, body, start, total))??;
        ordering.move_on(start, &mut incoming);
        Some(placement)
    }

    /// A placement has been filled, or a read of a long message has ended.
    pub fn message_placed(&mut self, id: usize, status: Status, reporter: &mut Reporter, options: &Options) {
        self.incoming(reporter, options).1.receiving.filled(id, status);
    }

    /// A message's sender failed in the middle of it. Fails the receive that matches it, and lets later
    /// messages go on.
    pub fn message_aborted(&mut self, start: &Message, reporter: &mut Reporter, options: &Options) {
        let stand_in = match start.data.split::<Header>() {
            Some((header @ Header { kind: kind::EAGER | kind::AWAITED, .. }, _)) => {
                Header { kind: kind::ABORTED, ..header }
            }
            Some((header @ Header { kind: kind::ATOMIC, .. }, _)) => {
                Header { kind: kind::GAP, tag: 1, ..header }
            }
            _ => return,
        };
        self.other_packet_arrived(&Message { data: stand_in.as_bytes().into(), ..*start }, reporter, options);
    }

    pub fn stream_closed(&mut self, stream: Stream, reporter: &mut Reporter, options: &Options) {
        let (ordering, mut incoming) = self.incoming(reporter, options);
        ordering.close(stream, &mut incoming);
    }
}
