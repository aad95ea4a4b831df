//! RDM endpoints of the `efa` fabric: ordered messages of any length, tags, RMA and atomics, on a
//! queue pair that offers only unordered sends of limited length, and RDMA.
//!
//! `send` starts operations and ends them. `stream` puts each sender's packets back in order, and
//! `recv` matches the messages that they make.

mod chains;
mod fifo;
mod matching;
mod recv;
mod send;
mod skips;
mod stream;
mod wire;

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::options::Options;
use super::outlets::Outlets;
use crate::efa::*;
use recv::Receiver;
use send::Sender;
use skips::Skips;
use stream::Streams;
use wire::{Header, Reply, Token, WrId, kind};

pub const INJECT_SIZE: usize = 4096;
/// For programs that offer `FI_MSG_PREFIX`. We never use the room.
pub const PREFIX_SIZE: usize = 176;

/// Work for the engine that came up while it was busy polling.
enum Chore {
    Reply {
        dest: Addr,
        token: Token,
        status: Status,
        data: Vec<u8>,
    },
    Skips,
    Pull(usize),
    /// End an operation whose buffers a peer was reading.
    Conceal(usize),
    Sated(bool),
}

pub struct Rdm {
    sender: Sender,
    receiver: Receiver,
    streams: Streams,
    skips: Skips,
    chores: Vec<Chore>,
    pd: Arc<Pd>,
}

/// An endpoint for the length of one call.
struct Call<'a> {
    rdm: &'a mut Rdm,
    outlets: Outlets<'a>,
    options: &'a Options,
}

impl Rdm {
    pub fn new(pd: Arc<Pd>) -> Self {
        Self {
            sender: Sender::default(),
            receiver: Receiver::default(),
            streams: Streams::default(),
            skips: Skips::default(),
            chores: Vec::new(),
            pd,
        }
    }

    /// Call before the queue pair lingers.
    pub fn close(&mut self, qp: &mut Qp) {
        self.skips.post(&mut qp.engine(), true);
    }

    #[inline(always)]
    pub fn progress(&mut self, qp: &mut Qp, outlets: Outlets, options: &Options) -> bool {
        let mut call = Call {
            rdm: self,
            outlets: Outlets { objects: outlets.objects, bindings: outlets.bindings },
            options,
        };
        let worked = qp.poll(&mut call);
        call.finish(qp);
        worked
    }
}

impl Call<'_> {
    #[inline(always)]
    fn finish(&mut self, qp: &mut Qp) {
        if !self.rdm.chores.is_empty() {
            self.do_chores(&mut qp.engine());
        }
    }

    #[inline(never)]
    fn do_chores(&mut self, engine: &mut Engine) {
        let mut chores = std::mem::take(&mut self.rdm.chores);
        for chore in chores.drain(..) {
            match chore {
                Chore::Reply { dest, token, status, data } => {
                    let (header, route) =
                        (Header { tag: 0, psn: 0, kind: kind::REPLY, flags: 0 }, engine.route(dest));
                    let head = [header.as_bytes(), Reply { token, status: status as u64 }.as_bytes(), &data]
                        .concat();
                    let wr = SendWr::new(WrId::Reply.pack(), Op::Send, WrFlags::CONTROL, Sgl::NONE);
                    engine.post(route, &SendWr { head: &head, ..wr });
                }
                Chore::Skips => self.rdm.skips.post(engine, false),
                Chore::Pull(pull) => self.rdm.receiver.start_pull(engine, pull),
                Chore::Conceal(op) => self.conceal(engine, op),
                Chore::Sated(sated) => engine.set_sated(sated),
            }
        }
        chores.append(&mut self.rdm.chores);
        self.rdm.chores = chores;
    }

    fn reply(&mut self, dest: Addr, token: Option<Token>, status: Status, data: Vec<u8>) {
        self.rdm.chores.extend(token.map(|token| Chore::Reply { dest, token, status, data }));
    }
}

impl Sink for Call<'_> {
    #[inline(always)]
    fn message(&mut self, message: Message) -> bool {
        self.packet_arrived(message)
    }

    #[inline]
    fn done(&mut self, wc: Wc) {
        match (wc.kind, WrId::unpack(wc.wr_id)) {
            (WcKind::Sent(..), WrId::Pull { pull }) => self.pulled(pull as usize, wc.status),
            (WcKind::Sent(_, route), id) => self.work_done(id, route, &wc),
            _ => self.outlets.written(None, &wc),
        }
    }

    fn landing(&mut self, start: Message, total: usize) -> Option<Landing> {
        self.message_begun(&start, total)
    }

    fn broken(&mut self, start: Message) {
        self.message_broke(&start);
    }

    fn landed(&mut self, id: usize, status: Status) {
        self.pulled(id, status);
    }

    fn closed(&mut self, stream: Stream) {
        self.stream_closed(stream);
    }

    fn lost(&mut self, route: Route, status: Status) {
        self.route_lost(route, status);
    }
}
