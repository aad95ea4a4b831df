//! Sends, RMA and atomics at their initiator.

use slab::Slab;
use zerocopy::IntoBytes;

use super::wire::*;
use super::{Call, Chore, INJECT_SIZE, Rdm};
use crate::efa::*;
use crate::os::{Span, View};
use crate::provider::abi::*;
use crate::provider::atomic::Family;
use crate::provider::cq::Failure;
use crate::provider::options::Options;
use crate::provider::outlets::Outlets;
use crate::provider::request::{AtomicTx, QUIET, Receipt, Tx};

/// It ends when its work requests have, and the peer's reply, if it needs one, has come.
struct Operation {
    receipt: Receipt,
    len: usize,
    dest: Addr,
    route: Route,
    serial: u32,
    work: u32,
    awaits_reply: bool,
    status: Status,
    /// Keys under which the peer may read a long message, or zeros.
    windows: [u32; Sgl::MAX],
    /// Where fetched values go.
    result: Sgl,
}

#[derive(Default)]
pub struct Sender {
    ops: Slab<Operation>,
    next_serial: u32,
}

impl Sender {
    #[inline(always)]
    fn begin(
        &mut self,
        tx: &Tx,
        flags: u64,
        dest: Addr,
        route: Route,
        awaits_reply: bool,
    ) -> (Token, &mut Operation) {
        self.next_serial = self.next_serial.wrapping_add(1);
        let token = Token { index: self.ops.vacant_key() as u32, serial: self.next_serial };
        let op = self.ops.vacant_entry().insert(Operation {
            receipt: tx.receipt(flags),
            len: tx.sgl.len(),
            dest,
            route,
            serial: token.serial,
            work: 1,
            awaits_reply,
            status: Status::Ok,
            windows: [0; Sgl::MAX],
            result: Sgl::EMPTY,
        });
        (token, op)
    }
}

impl Tx {
    #[inline(always)]
    fn header_flags(&self) -> u16 {
        if self.kind & FI_TAGGED != 0 { TAGGED } else { 0 }
    }
}

fn wr_flags(flags: u64) -> WrFlags {
    if flags & FI_INJECT != 0 { WrFlags::SIGNALED | WrFlags::INLINE } else { WrFlags::SIGNALED }
}

/// Writes a whole message in place.
#[inline(always)]
fn write_eager(into: Span, psn: u32, tag: u64, flags: u16, data: View) {
    into.put(0, Header { tag, psn, kind: kind::EAGER, flags });
    into.skip(size_of::<Header>()).write(data);
}

/// Posts one packet of an operation.
#[inline(always)]
fn post_packet(engine: &mut Engine, route: Route, token: Token, psn: u32, wr: SendWr) {
    engine.post(route, &SendWr { wr_id: WrId::Packet { op: token.index, psn }.pack(), ..wr });
}

impl Rdm {
    /// False if it cannot go at once, and must be left to `send`.
    #[inline(always)]
    pub fn try_inject(engine: &mut Engine, tx: &Tx, dest: Addr) -> bool {
        let Some(data) = tx.sgl.clone_if_single().map(|sgl| sgl.first()) else { return false };
        let (tag, flags, imm, Addr { gid, qpn, qkey }) = (tx.tag, tx.header_flags(), tx.imm(), dest);
        engine.try_inject_again(dest, imm, size_of::<Header>() + data.len(), #[inline(always)] move |psn, into| write_eager(into, psn, tag, flags, data.view()))
    // Built anew, so that the common case need not keep them in memory.
    || Self::try_inject_elsewhere(engine, &(Addr { gid, qpn, qkey }, tag, flags, imm, data.view()))
    }

    #[inline(never)]
    fn try_inject_elsewhere(
        engine: &mut Engine,
        &(dest, tag, flags, imm, data): &(Addr, u64, u16, Option<u32>, View),
    ) -> bool {
        let id = |psn| WrId::Inject { tagged: flags == TAGGED, psn }.pack();
        engine.try_inject(dest, imm, size_of::<Header>() + data.len(), id, |psn, into| {
            write_eager(into, psn, tag, flags, data)
        })
    }

    pub fn send(&mut self, engine: &mut Engine, mut outlets: Outlets, tx: &mut Tx, flags: u64, dest: Addr) {
        let route = engine.route(dest);
        let mut header = Header { tag: tx.tag, psn: 0, kind: kind::EAGER, flags: tx.header_flags() };
        if flags & QUIET != 0 {
            header.psn = engine.next_psn(route);
            let id = WrId::Inject { tagged: header.flags == TAGGED, psn: header.psn };
            let wr = SendWr::new(id.pack(), Op::Send, WrFlags::INLINE, &tx.sgl);
            engine.post(route, &SendWr { imm: tx.imm(), head: header.as_bytes(), ..wr });
            return outlets.count(tx.kind);
        }
        let len = tx.sgl.len();
        let awaits_reply = len > MAX_MEDIUM || flags & FI_DELIVERY_COMPLETE != 0;
        let (token, op) = self.sender.begin(tx, flags, dest, route, awaits_reply);
        // EFA copies short messages without a look at their descriptors.
        if len > INJECT_SIZE && !engine.check_keys(&tx.sgl, Access::empty()) {
            let wr = SendWr::new(WrId::Rdma { op: token.index }.pack(), Op::Send, WrFlags::SIGNALED, &tx.sgl);
            return engine.reject(dest, &wr, Status::InvalidLkey);
        }
        tx.sgl.forget_keys();
        let wr = SendWr { imm: tx.imm(), ..SendWr::new(0, Op::Send, wr_flags(flags), &tx.sgl) };
        header.psn = engine.next_psn(route);
        if !awaits_reply {
            return post_packet(engine, route, token, header.psn, SendWr { head: header.as_bytes(), ..wr });
        }
        header.flags |= WANTS_REPLY;
        header.kind = if len > MAX_MEDIUM { kind::OFFER } else { kind::AWAITED };
        let mut head = [header.as_bytes(), Intro { len: len as u64, token }.as_bytes()].concat();
        let mut local = &tx.sgl;
        if len > MAX_MEDIUM {
            for (key, (span, _)) in op.windows.iter_mut().zip(tx.sgl.entries()) {
                *key = engine.expose(dest, span).rkey;
                head.extend(Window { len: span.len() as u64, rkey: *key, pad: 0 }.as_bytes());
            }
            local = Sgl::NONE;
        }
        post_packet(engine, route, token, header.psn, SendWr { head: &head, local, ..wr });
    }

    /// RDMA completes when the bytes are in place, which meets every completion level.
    pub fn rma(&mut self, engine: &mut Engine, options: &Options, tx: &Tx, flags: u64, dest: Addr) {
        let route = engine.route(dest);
        let (token, _) = self.sender.begin(tx, flags, dest, route, false);
        let op = if tx.kind & FI_READ != 0 { Op::Read } else { Op::Write };
        let mut local = tx.sgl.clone();
        if flags & FI_INJECT != 0 {
            local.forget_keys();
        }
        let mut wr = SendWr::new(WrId::Rdma { op: token.index }.pack(), op, wr_flags(flags), &local);
        (wr.imm, wr.remote) = (tx.imm().filter(|_| op == Op::Write), tx.remote);
        wr.flags.set(WrFlags::IN_ORDER, options.writes_in_order && op == Op::Write);
        // The real provider shakes hands first, unless it is told that all peers are alike. What
        // it emulates needs no introduction.
        let introduced = !options.homogeneous_peers || options.emulates(op, self.pd.context.rights());
        wr.flags.set(WrFlags::INTRODUCED, introduced);
        engine.post(route, &wr);
    }

    pub fn atomic(&mut self, engine: &mut Engine, request: &AtomicTx, flags: u64, dest: Addr) {
        let (route, atomic, tx) = (engine.route(dest), request.atomic, &request.tx);
        let awaits_reply = atomic.family != Family::Plain || flags & FI_DELIVERY_COMPLETE != 0;
        let (token, op) = self.sender.begin(tx, flags, dest, route, awaits_reply);
        (op.len, op.result) = (request.len, request.result.clone());
        let flags = if awaits_reply { WANTS_REPLY } else { 0 };
        let header = Header { tag: 0, psn: engine.next_psn(route), kind: kind::ATOMIC, flags };
        let Remote { addr, rkey } = tx.remote;
        let (family, datatype) = (atomic.family as u8, atomic.datatype as u8);
        let what = AtomicHeader { addr, rkey, family, op: atomic.op as u8, datatype, pad: 0 };
        let mut head =
            [header.as_bytes(), Intro { len: request.len as u64, token }.as_bytes(), what.as_bytes()]
                .concat();
        tx.sgl.append_to(&mut head);
        request.compare.append_to(&mut head);
        let wr =
            SendWr { head: &head, imm: tx.imm(), ..SendWr::new(0, Op::Send, WrFlags::SIGNALED, Sgl::NONE) };
        post_packet(engine, route, token, header.psn, wr);
        if !awaits_reply {
            // It must complete without the target polling, yet a bad key must be heard of.
            op.work += 1;
            let wr = SendWr::new(
                WrId::Rdma { op: token.index }.pack(),
                Op::Probe,
                WrFlags::SIGNALED | WrFlags::INTRODUCED | WrFlags::FOLLOWS,
                &tx.sgl,
            );
            engine.post(route, &SendWr { remote: tx.remote, ..wr });
        }
    }
}

impl Call<'_> {
    #[inline]
    pub(super) fn work_done(&mut self, id: WrId, route: Route, wc: &Wc) {
        if let (WrId::Packet { psn, .. } | WrId::Inject { psn, .. }, false) = (id, wc.status.is_ok()) {
            self.rdm.skips.add(route, psn);
            self.rdm.chores.push(Chore::Skips);
        }
        match id {
            WrId::Packet { op: index, .. } | WrId::Rdma { op: index } => {
                let op = &mut self.rdm.sender.ops[index as usize];
                op.work -= 1;
                op.status.note(wc.status);
                op.awaits_reply &= wc.status.is_ok();
                self.end_if_over(index as usize);
            }
            WrId::Inject { .. } | WrId::Anonymous => {
                let kind = if matches!(id, WrId::Inject { tagged: true, .. }) { FI_TAGGED } else { FI_MSG };
                let receipt = Receipt { context: 0, kind: kind | FI_SEND, wanted: false };
                self.outlets.sent(
                    receipt,
                    wc.len.saturating_sub(size_of::<Header>()),
                    Failure::of(wc.status, wc.peer),
                );
            }
            WrId::Skip => {
                self.rdm.skips.ended(route);
                self.rdm.chores.push(Chore::Skips);
            }
            WrId::Reply | WrId::Pull { .. } => {
                log::debug!("a reply to {} was lost: {}", wc.peer, wc.status)
            }
        }
    }

    pub(super) fn reply_arrived(&mut self, src: Addr, reply: Reply, fetched: View) {
        let Token { index, serial } = reply.token;
        let op = self.rdm.sender.ops.get_mut(index as usize);
        let Some(op) = op.filter(|op| op.serial == serial && op.dest == src && op.awaits_reply) else {
            return;
        };
        op.awaits_reply = false;
        op.status.note(Status::from_number(reply.status).unwrap_or(Status::BadResponse));
        op.result.scatter(0, fetched);
        self.end_if_over(index as usize);
    }

    pub(super) fn route_lost(&mut self, route: Route, status: Status) {
        let waiting = self.rdm.sender.ops.iter().filter(|(_, op)| op.route == route && op.awaits_reply);
        for index in waiting.map(|(index, _)| index).collect::<Vec<_>>() {
            let op = &mut self.rdm.sender.ops[index];
            op.awaits_reply = false;
            op.status.note(status);
            self.end_if_over(index);
        }
    }

    #[inline]
    fn end_if_over(&mut self, index: usize) {
        let op = &self.rdm.sender.ops[index];
        if op.work > 0 || op.awaits_reply {
            return;
        }
        if op.windows[0] != 0 {
            return self.rdm.chores.push(Chore::Conceal(index));
        }
        self.outlets.sent(op.receipt, op.len, Failure::of(op.status, op.dest));
        self.rdm.sender.ops.remove(index);
    }

    /// The program gets its buffers back only once the peer is out of them.
    pub(super) fn conceal(&mut self, engine: &mut Engine, index: usize) {
        let windows = &mut self.rdm.sender.ops[index].windows;
        if windows.iter().all(|key| engine.conceal(*key)) {
            *windows = [0; Sgl::MAX];
        }
        self.end_if_over(index);
    }
}
