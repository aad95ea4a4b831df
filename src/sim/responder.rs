//! The target's half of a queue pair: it checks and executes what peers ask.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::assembly::Recipient;
use super::counters::{Counter, Counters};
use super::pd::{Keys, WINDOW_KEY};
use super::piece::{Origin, Piece, PieceFlags};
use super::*;
use crate::os::{Span, View, sys};

/// Sends kept for a program that is not polling, as by the real provider's posted buffers.
const MAX_HELD: usize = 8192;
/// Unsolicited completions kept likewise. Past this, writers are told to wait.
const MAX_EVENTS: usize = 1 << 20;

/// Memory that a piece may touch, for as long as this lives.
pub struct Grant {
    pub span: Span<'static>,
    pin: Option<Pin>,
}

impl Grant {
    /// The memory of a read or write that follows one held here, from the same origin, if this grant can
    /// hold it too. A pin of its own would cost four atomic instructions.
    #[inline]
    pub fn extend(&self, held: &Piece, piece: &Piece) -> Option<Span<'static>> {
        let pin = self.pin.as_ref().filter(|_| piece.flags.contains(held.flags & PieceFlags::INTRODUCED))?;
        Some(pin.reach(piece.remote, piece.total, remote_right(piece.op))?.slice(piece.offset, piece.len))
    }
}

fn remote_right(op: Op) -> Access {
    if op == Op::Read { Access::REMOTE_READ } else { Access::REMOTE_WRITE }
}

/// The responder, for the length of one poll. With no `sink`, the program is away.
pub struct Inbox<'a, S> {
    pub responder: &'a mut Responder,
    pub events: &'a mut Events,
    pub sink: Option<&'a mut S>,
}

impl<S: Sink> Recipient for Inbox<'_, S> {
    #[inline]
    fn send(&mut self, from: &Origin, piece: &Piece, data: View) -> Status {
        self.responder.send(from, piece.flags, piece.imm, data, self.events, self.sink.as_deref_mut())
    }

    fn landing(&mut self, from: &Origin, piece: &Piece, data: View) -> Option<Landing> {
        let is_lent = self.responder.lends_from(from) && !from.gone;
        let sink = self.sink.as_deref_mut().filter(|_| is_lent)?;
        self.events.deliver(sink);
        let start = Message { stream: from.stream, src: from.src, imm: piece.imm(), data, refusable: true };
        sink.landing(start, piece.total)
    }

    fn broken(&mut self, from: &Origin, piece: &Piece, start: View) {
        if self.responder.lends_from(from) && self.events.len() < MAX_EVENTS {
            let start = start.slice(0, start.len().min(limits::MAX_HEAD)).to_vec().into();
            self.events.push(Event::Broken { stream: from.stream, src: from.src, imm: piece.imm(), start });
        }
    }

    fn landed(&mut self, landing: Landing, total: usize, status: Status) {
        if status.is_ok() {
            self.responder.counters.add_send(Counter::RecvWrs, Counter::RecvBytes, total);
        }
        self.events.push(Event::Landed(landing.id, status));
    }
}

pub struct Responder {
    pub addr: Addr,
    pub receiving: bool,
    /// An injected fault has taken the port down.
    pub deaf: bool,
    /// The program wants no more messages held for it.
    pub sated: bool,
    pub keys: Keys,
    config: QpConfig,
    posted: VecDeque<(u64, Sgl)>,
    /// Buffers that one peer may read, without the cost of an MR.
    windows: FxHashMap<u32, (Addr, Arc<Region>)>,
    next_window: u32,
    counters: Counters,
}

impl Responder {
    pub fn new(addr: Addr, config: QpConfig, pd: Arc<Pd>, counters: Counters) -> Self {
        Self {
            addr,
            receiving: false,
            deaf: false,
            sated: false,
            keys: Keys::new(pd),
            config,
            posted: VecDeque::new(),
            windows: FxHashMap::default(),
            next_window: 0,
            counters,
        }
    }

    pub fn post(&mut self, wr_id: u64, sgl: &Sgl) {
        self.posted.push_back((wr_id, sgl.clone()));
    }

    pub fn flush(&mut self, events: &mut Events) {
        self.receiving = false;
        for (wr_id, _) in self.posted.drain(..) {
            let (kind, status, peer) = (WcKind::Recv, Status::Flushed, Addr::default());
            events.push(Event::Done(Wc { wr_id, kind, status, len: 0, imm: None, peer }));
        }
    }

    pub fn expose(&mut self, peer: Addr, span: Span<'static>) -> Remote {
        loop {
            self.next_window = self.next_window.wrapping_add(1);
            let rkey = self.next_window | WINDOW_KEY;
            if let std::collections::hash_map::Entry::Vacant(slot) = self.windows.entry(rkey) {
                slot.insert((peer, Region::new(span, 0, Access::REMOTE_READ, rkey)));
                return Remote { addr: 0, rkey };
            }
        }
    }

    /// False, with the window left open, while its bytes are moving.
    pub fn conceal(&mut self, rkey: u32) -> bool {
        let busy = self.windows.get(&rkey).is_some_and(|(_, region)| region.is_pinned());
        if !busy {
            self.windows.remove(&rkey);
        }
        !busy
    }

    #[inline(always)]
    fn is_for_us(&self, from: &Origin) -> bool {
        self.receiving && !self.deaf && from.dest_qkey == self.addr.qkey && from.kind == self.config.kind
    }

    /// Whether sends from there go straight to the program, which must then `count_sends`.
    #[inline(always)]
    pub fn lends_from(&self, from: &Origin) -> bool {
        self.config.lends && self.is_for_us(from)
    }

    #[inline(always)]
    pub fn count_sends(&self, sends: usize, bytes: usize) {
        self.counters.add_packets((Counter::RecvWrs, sends), (Counter::RecvBytes, bytes));
    }

    /// For what is not for us. The requester takes `Unresponsive` as silence, and tries again.
    #[cold]
    fn refusal(&self) -> Status {
        if self.deaf { Status::Unresponsive } else { Status::BadDestQpn }
    }

    /// With no `sink`, the program is away.
    #[inline(always)]
    pub fn send<S: Sink>(
        &mut self,
        from: &Origin,
        flags: PieceFlags,
        imm: u32,
        data: View,
        events: &mut Events,
        sink: Option<&mut S>,
    ) -> Status {
        let (stream, src, imm) = (from.stream, from.src, flags.contains(PieceFlags::IMM).then_some(imm));
        let status = if !self.is_for_us(from) {
            self.refusal()
        } else if !self.config.lends {
            self.place(from, flags, imm, data, events)
        } else if let Some(sink) = sink {
            events.deliver(sink);
            let taken = sink.message(Message { stream, src, imm, data, refusable: !from.gone });
            if taken { Status::Ok } else { Status::Rnr }
        } else if (self.sated || events.held() >= MAX_HELD) && !from.gone {
            Status::Rnr
        } else {
            events.hold(stream, src, imm, data);
            Status::Ok
        };
        if status.is_ok() {
            self.counters.add_send(Counter::RecvWrs, Counter::RecvBytes, data.len());
        } else if from.kind == QpType::Ud {
            self.counters.add(Counter::RxDrops, 1);
            return Status::Ok;
        }
        status
    }

    /// Puts a send into the oldest posted receive.
    #[inline(never)]
    fn place(
        &mut self,
        from: &Origin,
        flags: PieceFlags,
        imm: Option<u32>,
        data: View,
        events: &mut Events,
    ) -> Status {
        let Some((wr_id, sgl)) = self.posted.front() else { return Status::Rnr };
        let prefix = if from.kind == QpType::Ud { limits::UD_PREFIX } else { 0 };
        let len = prefix + data.len();
        let status = match self.keys.pin(&sgl.range(0, len), Access::LOCAL_WRITE) {
            _ if len > sgl.len() && from.kind == QpType::Srd => return Status::RemoteBadLength,
            _ if len > sgl.len() => Status::LocalBadLength,
            Err(status) => status,
            Ok(_pins) if flags.contains(PieceFlags::IN_ORDER) => {
                sgl.each(prefix, data.len(), |span, _, at| span.write_in_order(data.slice(at, span.len())));
                Status::Ok
            }
            Ok(_pins) => {
                sgl.scatter(prefix, data);
                Status::Ok
            }
        };
        events.push(Event::Done(Wc { wr_id: *wr_id, kind: WcKind::Recv, status, len, imm, peer: from.src }));
        self.posted.pop_front();
        if status.is_ok() { Status::Ok } else { Status::RemoteAbort }
    }

    /// Checks an RDMA piece against the whole of its work request.
    pub fn open(&mut self, from: &Origin, piece: &Piece) -> Result<Grant, Status> {
        if !self.is_for_us(from) || from.kind != QpType::Srd {
            return Err(self.refusal());
        }
        if !piece.flags.contains(PieceFlags::INTRODUCED) && !self.keys.pd.has_ah(from.src.gid) {
            return Err(Status::UnknownPeer);
        }
        if piece.total == 0 {
            return Ok(Grant { span: Span::EMPTY, pin: None });
        }
        let (Remote { addr, rkey }, needs) = (piece.remote, remote_right(piece.op));
        let opened = match self.windows.get(&rkey) {
            Some((peer, region)) if *peer == from.src => region.open(addr, piece.total, needs),
            _ => self.keys.open(piece.remote, piece.total, needs),
        };
        let (whole, pin) = opened.ok_or(Status::BadAddress)?;
        if piece.op == Op::Probe {
            // It moves no byte, so no copy would find the hole.
            sys::populate(whole, true).map_err(|_| Status::BadAddress)?;
        }
        Ok(Grant { span: whole.slice(piece.offset, piece.len), pin: Some(pin) })
    }

    /// Call when an opened piece's bytes have moved.
    pub fn finish(&mut self, from: &Origin, piece: &Piece, events: &mut Events) -> Status {
        match piece.op {
            Op::Read => self.counters.add_rdma(Counter::ReadRespBytes, Counter::RdmaTxPkts, piece.len),
            Op::Write => self.counters.add_rdma(Counter::WriteRecvBytes, Counter::RdmaRxPkts, piece.len),
            Op::Send | Op::Probe => {}
        }
        if piece.op != Op::Write || piece.imm().is_none() {
            return Status::Ok;
        }
        let (wr_id, kind) = if !self.config.unsolicited_writes {
            let Some((wr_id, _)) = self.posted.pop_front() else { return Status::Rnr };
            (wr_id, WcKind::RecvWrite)
        } else if events.len() < MAX_EVENTS {
            (0, WcKind::UnsolicitedWrite)
        } else {
            return Status::Rnr;
        };
        events.push(Event::Done(Wc {
            wr_id,
            kind,
            status: Status::Ok,
            len: piece.total,
            imm: piece.imm(),
            peer: from.src,
        }));
        Status::Ok
    }
}
