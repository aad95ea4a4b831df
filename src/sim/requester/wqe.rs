//! Work requests that the adapter holds, from post to completion.

use std::sync::Arc;

use slab::Slab;

use super::Route;
use super::detour::Mark;
use crate::sim::counters::{Counter, Counters};
use crate::sim::piece::{Part, Payload, Piece, PieceFlags};
use crate::sim::*;

#[inline(always)]
pub fn piece_flags(flags: WrFlags, has_imm: bool) -> PieceFlags {
    let mut piece = PieceFlags::empty();
    piece.set(PieceFlags::IMM, has_imm);
    piece.set(PieceFlags::IN_ORDER, flags.contains(WrFlags::IN_ORDER));
    piece.set(PieceFlags::INTRODUCED, flags.contains(WrFlags::INTRODUCED));
    piece
}

pub struct Wqe {
    pub wr_id: u64,
    pub op: Op,
    pub flags: WrFlags,
    pub imm: Option<u32>,
    pub remote: Remote,
    pub total: usize,
    /// With `local`, the payload. Both are empty for a send that left at once.
    pub copied: Vec<u8>,
    pub local: Sgl,
    pub route: Route,
    pub dest: Addr,
    /// Sorts a path's requests as they were posted: the link's place then, and a serial number.
    pub order: (u64, u64),
    pub status: Status,
    /// Parts that are waiting or in flight.
    pub parts: u32,
    /// The target has yet to get a write's immediate data.
    pub owes_imm: bool,
    pub rnr_tries: u8,
    /// Not even failure is reported.
    pub silent: bool,
    /// Only under faults or tracing.
    pub mark: Option<Box<Mark>>,
}

impl Wqe {
    #[inline]
    pub fn new(wr: &SendWr, route: Route, dest: Addr, place: u64) -> Self {
        Self {
            wr_id: wr.wr_id,
            op: wr.op,
            flags: wr.flags,
            imm: wr.imm,
            remote: wr.remote,
            total: wr.head.len() + wr.local.len(),
            copied: Vec::new(),
            local: Sgl::EMPTY,
            route,
            dest,
            order: (place, 0),
            status: Status::Ok,
            parts: 1,
            owes_imm: wr.op == Op::Write && wr.imm.is_some(),
            rnr_tries: 0,
            silent: false,
            mark: None,
        }
    }

    /// Holds on to the payload: by copy if the caller may reuse it, and else by reference.
    pub fn keep(&mut self, payload: Payload) {
        self.copied = payload.copied.to_vec();
        match self.op {
            Op::Probe => {}
            Op::Send | Op::Write if self.flags.contains(WrFlags::INLINE) => {
                payload.local.append_to(&mut self.copied)
            }
            _ => self.local = payload.local.clone(),
        }
    }

    pub fn payload(&self) -> Payload<'_> {
        Payload { copied: &self.copied, local: &self.local }
    }

    /// The part that has no bytes, and gives the target a write's immediate data after they landed.
    pub fn notice(&self, index: usize) -> Part {
        Part { wqe: index, offset: self.total, len: 0 }
    }

    pub fn carries_imm(&self, len: usize) -> bool {
        self.imm.is_some() && (self.op == Op::Send || len == self.total || len == 0)
    }

    pub fn piece(&self, part: Part) -> Piece {
        Piece {
            op: self.op,
            flags: piece_flags(self.flags, self.carries_imm(part.len)),
            imm: self.imm.unwrap_or(0),
            // A send's serial number tells its fragments from another's.
            remote: if self.op == Op::Send {
                Remote { addr: 0, rkey: self.order.1 as u32 }
            } else {
                self.remote
            },
            total: self.total,
            offset: part.offset,
            len: part.len,
        }
    }
}

pub struct Wqes {
    pub slab: Slab<Wqe>,
    pub counters: Counters,
    pub timeline: Option<Arc<Timeline>>,
    inserted: u64,
    pub ended: u64,
}

impl Wqes {
    pub fn new(counters: Counters, timeline: Option<Arc<Timeline>>) -> Self {
        Self { slab: Slab::new(), counters, timeline, inserted: 0, ended: 0 }
    }

    #[inline]
    pub fn insert(&mut self, mut wqe: Wqe) -> usize {
        self.inserted += 1;
        wqe.order.1 = self.inserted;
        self.slab.insert(wqe)
    }

    #[inline]
    pub fn count_posted(&self, wqe: &Wqe) {
        match wqe.op {
            Op::Send => self.counters.add_send(Counter::SendWrs, Counter::SendBytes, wqe.total),
            Op::Write => self.counters.add(Counter::WriteWrs, 1),
            Op::Read => self.counters.add(Counter::ReadWrs, 1),
            Op::Probe => {}
        }
    }

    pub fn reject(&mut self, mut wqe: Wqe, status: Status, events: &mut Events) {
        wqe.status = status;
        self.report(&wqe, events);
    }

    #[inline]
    pub fn end(&mut self, index: usize, events: &mut Events) {
        self.ended += 1;
        if self.slab[index].mark.is_some() {
            self.trace_end(index);
        }
        self.report(&self.slab[index], events);
        self.slab.remove(index);
    }

    #[inline]
    pub fn report(&self, wqe: &Wqe, events: &mut Events) {
        match (wqe.op, wqe.status.is_ok()) {
            (Op::Write, true) => self.counters.add_rdma(Counter::WriteBytes, Counter::RdmaTxPkts, wqe.total),
            (Op::Read, true) => self.counters.add_rdma(Counter::ReadBytes, Counter::RdmaRxPkts, wqe.total),
            (Op::Write, false) => self.counters.add(Counter::WriteWrErr, 1),
            (Op::Read, false) => self.counters.add(Counter::ReadWrErr, 1),
            _ => {}
        }
        if wqe.flags.contains(WrFlags::SIGNALED) || !(wqe.status.is_ok() || wqe.silent) {
            let Wqe { wr_id, status, total: len, dest: peer, .. } = *wqe;
            events.push(Event::Done(Wc {
                wr_id,
                kind: WcKind::Sent(wqe.op, wqe.route),
                status,
                len,
                imm: None,
                peer,
            }));
        }
    }
}
