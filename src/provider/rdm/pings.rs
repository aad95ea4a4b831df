//! Round trips that end only once both sides have polled. Strict endpoints wait for them where AWS's protocol waits for a
//! handshake or a clear-to-send. Every endpoint answers them.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use super::wire::{GREETING, Header, kind};
use crate::efa::{Addr, Ah, Message, Op, Route, SendQueue, SendWr, Sgl, Status, WrFlags};
use crate::provider::aws::transfers::Features;
use crate::provider::wr_id::WrId;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Handshake,
    /// The reads of this long message may start.
    Read(usize),
}

#[derive(Clone, Copy)]
pub enum Handshake {
    Begun,
    Done(Features),
    Failed(Status),
}

struct Ping {
    dest: Addr,
    route: Route,
    purpose: Purpose,
}

pub struct Pings {
    pub features: Features,
    /// It answers a greeting with its own, and keeps an AH for the peer.
    greets_back: bool,
    pub handshakes: FxHashMap<Addr, Handshake>,
    ahs: FxHashMap<Addr, Arc<Ah>>,
    /// Those that are under way, by serial number.
    unanswered: FxHashMap<u32, Ping>,
    serial: u32,
    /// Those that have come in the middle of a poll.
    to_answer: Vec<(Addr, Header)>,
    /// The long messages whose pings have ended.
    pub cleared: Vec<(usize, Status)>,
}

impl Pings {
    pub fn new(features: Features, greets_back: bool) -> Self {
        let (handshakes, ahs, unanswered, serial, to_answer, cleared) = Default::default();
        Self { features, greets_back, handshakes, ahs, unanswered, serial, to_answer, cleared }
    }

    /// Begins the handshake, unless that has been done. One that has failed begins again.
    pub fn greet(&mut self, sq: &mut SendQueue, dest: Addr) {
        if matches!(self.handshakes.get(&dest), None | Some(Handshake::Failed(_))) {
            self.handshakes.insert(dest, Handshake::Begun);
            self.send(sq, dest, Purpose::Handshake);
        }
    }

    pub fn send(&mut self, sq: &mut SendQueue, dest: Addr, purpose: Purpose) {
        self.serial = self.serial.wrapping_add(1);
        let (route, psn, flags) =
            (sq.route(dest), self.serial, if purpose == Purpose::Handshake { GREETING } else { 0 });
        self.unanswered.insert(psn, Ping { dest, route, purpose });
        let wr = SendWr::new(WrId::Ping { serial: psn }.pack(), Op::Send, WrFlags::CONTROL, Sgl::NONE);
        sq.post_on(route, &SendWr { head: Header { tag: 0, psn, kind: kind::PING, flags }.as_bytes(), ..wr });
    }

    /// A ping, or an answer, whose tag holds its sender's features.
    pub fn arrived(&mut self, src: Addr, header: Header) {
        if header.kind == kind::PING {
            self.to_answer.push((src, header));
        } else if self.unanswered.get(&header.psn).is_some_and(|ping| ping.dest == src) {
            self.end(header.psn, Ok(Features::from_bits_truncate(header.tag as u8)));
        }
    }

    pub fn end(&mut self, serial: u32, outcome: Result<Features, Status>) {
        match self.unanswered.remove(&serial) {
            Some(Ping { purpose: Purpose::Read(index), .. }) => {
                self.cleared.push((index, outcome.err().unwrap_or(Status::Ok)))
            }
            Some(Ping { dest, .. }) => {
                _ = self.handshakes.insert(dest, outcome.map_or_else(Handshake::Failed, Handshake::Done))
            }
            None => {}
        }
    }

    pub fn route_failed(&mut self, route: Route, status: Status) {
        let lost = Vec::from_iter(
            self.unanswered.iter().filter(|(_, ping)| ping.route == route).map(|(serial, _)| *serial),
        );
        lost.into_iter().for_each(|serial| self.end(serial, Err(status)));
    }

    #[inline(always)]
    pub fn is_unfinished(&self) -> bool {
        !self.to_answer.is_empty() || !self.cleared.is_empty()
    }

    /// Does what could not be done in the middle of a poll.
    pub fn answer(&mut self, sq: &mut SendQueue) {
        for (src, ping) in std::mem::take(&mut self.to_answer) {
            let greets = self.greets_back && ping.flags & GREETING != 0;
            if greets {
                self.ahs.extend(sq.pd.create_ah(src.gid).map(|ah| (src, ah)));
            }
            let answer = Header { tag: self.features.bits().into(), kind: kind::PONG, ..ping };
            let wr =
                SendWr::new(WrId::Reply.pack(), Op::Send, WrFlags::CONTROL | WrFlags::PERSISTENT, Sgl::NONE);
            sq.post(src, &SendWr { head: answer.as_bytes(), ..wr });
            if greets {
                self.greet(sq, src);
            }
        }
    }
}

pub fn is_greeting(packet: &Message) -> bool {
    matches!(packet.data.split(), Some((Header { kind: kind::PING, flags: GREETING, .. }, _)))
}
