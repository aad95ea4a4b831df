//! Sends and atomics at their initiator: numbering their packets, and waiting for replies.

use slab::Slab;
use zerocopy::{IntoBytes, transmute};

use super::emulated::{Chunk, Transfer};
use super::gaps::Gaps;
use super::wire::{
    AtomicHeader, COMPARES, Details, FETCHES, HAS_DATA, Header, MAX_EAGER, OpId, PACED, RemoteBuffer, Reply,
    TAGGED, WANTS_REPLY, kind,
};
use crate::efa::{Addr, Mr, Op, Remote, Route, SendQueue, SendWr, Sgl, Status, Wc, WrFlags, WriteCheck};
use crate::error::Result;
use crate::os::{Span, Stores, View};
use crate::provider::abi::constants::{FI_DELIVERY_COMPLETE, FI_INJECT, FI_MSG, FI_SEND, FI_TAGGED};
use crate::provider::atomic::Family;
use crate::provider::completion::Reporter;
use crate::provider::cq::Failure;
use crate::provider::info::RDM_INJECT_SIZE;
use crate::provider::request::{AtomicArgs, Tx, UserOp};
use crate::provider::wr_id::WrId;

/// A send or an atomic that ends once its work request has, and any reply that it needs has come.
struct Operation {
    user_op: UserOp,
    len: usize,
    dest: Addr,
    route: Route,
    serial: u32,
    /// That of its packet, if it has one.
    psn: Option<u32>,
    is_sending: bool,
    awaits_reply: bool,
    status: Status,
    /// The MRs through which the peer reads a long message.
    mrs: Vec<Mr>,
    /// Where fetched values go.
    result: Sgl,
    transfer: Option<Box<Transfer>>,
}

impl Operation {
    fn goes_on(&self) -> bool {
        self.status.is_ok() && self.transfer.as_ref().is_some_and(|transfer| !transfer.is_over())
    }
}

#[derive(Default)]
pub struct Sender {
    /// By a route's index: its serial number, and the packet sequence number (PSN) that comes next on it.
    psns: Vec<(u32, u32)>,
    /// By `fi_addr_t`: the route that `find_route` last gave, which may have ended since.
    routes: Vec<Route>,
    ops: Slab<Operation>,
    next_serial: u32,
    gaps: Gaps,
    /// The last atomic's, kept to reuse its allocation.
    packet: Vec<u8>,
    /// Operations that must go on, or close their MRs, which cannot be done in the middle of a poll.
    unfinished: Vec<usize>,
    /// `finish` has something to do.
    pub is_unfinished: bool,
}

#[inline(always)]
fn header_flags(tx: &Tx) -> u16 {
    if tx.kind & FI_TAGGED != 0 { TAGGED } else { 0 }
}

/// For a packet that has `Details`.
fn detailed_flags(tx: &Tx, wants_reply: bool) -> u16 {
    header_flags(tx)
        | if wants_reply { WANTS_REPLY } else { 0 }
        | if tx.data.is_some() { HAS_DATA } else { 0 }
}

#[inline(always)]
fn wr_flags(flags: u64) -> WrFlags {
    if flags & FI_INJECT != 0 { WrFlags::SIGNALED | WrFlags::INLINE } else { WrFlags::SIGNALED }
}

/// The header and the work request of a message that is one send.
#[inline(always)]
fn eager(tx: &Tx, flags: u64, psn: u32, index: Option<u32>) -> (Header, WrId, WrFlags) {
    let header = Header { tag: tx.tag, psn, kind: kind::EAGER, flags: header_flags(tx) };
    match index {
        Some(index) => (header, WrId::Message { index, psn }, wr_flags(flags)),
        None => (
            header,
            WrId::Inject { tagged: header.flags == TAGGED, psn },
            WrFlags::INLINE | WrFlags::FORGETTABLE,
        ),
    }
}

/// EFA copies short messages without a look at their descriptors. If a longer one's are wrong, this fails it as `id`.
#[inline(always)]
fn rejects_keys(sq: &mut SendQueue, sgl: &Sgl, dest: Addr, id: WrId) -> bool {
    let is_wrong = sgl.len() > RDM_INJECT_SIZE && !sq.check_keys(sgl);
    if is_wrong {
        sq.reject(dest, &SendWr::new(id.pack(), Op::Send, WrFlags::SIGNALED, sgl), Status::InvalidLkey);
    }
    is_wrong
}

impl Sender {
    /// The PSN that comes next on a route. Each counts from 0, since its peer sees it as a new stream.
    fn next_psn(&mut self, route: Route) -> &mut u32 {
        let (serial, next) = entry(&mut self.psns, route.index as usize);
        if std::mem::replace(serial, route.serial) != route.serial {
            *next = 0;
        }
        next
    }

    fn take_psn(&mut self, route: Route) -> u32 {
        let next = self.next_psn(route);
        std::mem::replace(next, next.wrapping_add(1))
    }

    /// Finds or opens the route to `dest`, which the AV has at `fi_addr`, and keeps it for `route_to`.
    #[inline(always)]
    pub fn find_route(&mut self, sq: &mut SendQueue, fi_addr: u64, dest: Addr) -> Route {
        let route = sq.route(dest);
        if self.route_to(fi_addr) != Some(route) {
            self.next_psn(route);
            *entry(&mut self.routes, fi_addr as usize) = route;
        }
        route
    }

    /// It may have ended, or be the default, which never existed.
    #[inline(always)]
    pub fn route_to(&self, fi_addr: u64) -> Option<Route> {
        self.routes.get(fi_addr as usize).copied()
    }

    /// Whether a send is over once the peer's adapter has it.
    #[inline(always)]
    pub fn is_eager(tx: &Tx, flags: u64) -> bool {
        tx.sgl.len() <= MAX_EAGER
            && flags & FI_DELIVERY_COMPLETE == 0
            && tx.data.is_none_or(|data| data >> 32 == 0)
    }

    /// Writes a message of one buffer straight into its link. False if it has to go by `send_eager`.
    /// `index` is the endpoint's for the operation, which an inject lacks.
    #[inline(always)]
    pub fn try_send(&mut self, mut sq: SendQueue, tx: &Tx, flags: u64, index: Option<u32>) -> bool {
        let Some(route) = self.route_to(tx.dest) else { return false };
        // If the route is still open, this is its own.
        let next = self.psns.get_mut(route.index as usize);
        let (Some((_, psn)), Some((data, lkey))) = (next, tx.sgl.single()) else { return false };
        let (header, id, flags) = eager(tx, flags, *psn, index);
        // A list of its own is checked, so that `tx` can stay in registers.
        (data.len() <= RDM_INJECT_SIZE || (index.is_some() && sq.check_keys(&Sgl::one(data, lkey))))
            && sq.try_send(
                route,
                id.pack(),
                flags,
                tx.imm(),
                size_of::<Header>() + data.len(),
                #[inline(always)]
                move |into: Span, stores| {
                    *psn = header.psn.wrapping_add(1);
                    into.put(0, header);
                    into.skip(size_of::<Header>()).write_with(stores, data.view());
                },
            )
    }

    /// Posts a message as one send. `index` is as for `try_send`.
    #[inline(always)]
    pub fn send_eager(&mut self, sq: &mut SendQueue, tx: &Tx, flags: u64, dest: Addr, index: Option<u32>) {
        let route = self.find_route(sq, tx.dest, dest);
        if !index.is_some_and(|index| rejects_keys(sq, &tx.sgl, dest, WrId::Whole { index })) {
            let (header, id, flags) = eager(tx, flags, self.take_psn(route), index);
            post_packet(sq, route, id, flags, tx.imm(), header.as_bytes(), tx.sgl.clone());
        }
    }

    /// Call when an address leaves the AV.
    pub fn forget(&mut self, fi_addr: u64) {
        self.routes.get_mut(fi_addr as usize).map(std::mem::take);
    }

    /// The one that `begin` will give.
    fn next_op_id(&self) -> OpId {
        OpId { index: self.ops.vacant_key() as u32, serial: self.next_serial.wrapping_add(1) }
    }

    fn begin(
        &mut self,
        tx: &Tx,
        flags: u64,
        dest: Addr,
        route: Route,
        awaits_reply: bool,
    ) -> (OpId, &mut Operation) {
        let op_id = self.next_op_id();
        self.next_serial = op_id.serial;
        let op = self.ops.vacant_entry().insert(Operation {
            user_op: tx.user_op(flags),
            len: tx.sgl.len(),
            dest,
            route,
            serial: op_id.serial,
            psn: None,
            is_sending: true,
            awaits_reply,
            status: Status::Ok,
            mrs: Vec::new(),
            result: Sgl::EMPTY,
            transfer: None,
        });
        (op_id, op)
    }

    /// A send that may be over only when a receive has taken it. A long one stays here, and the receiver reads it. `rendezvous`
    /// makes any one long, and says whether it is `PACED`.
    pub fn send_awaited(
        &mut self,
        sq: &mut SendQueue,
        tx: Tx,
        flags: u64,
        dest: Addr,
        rendezvous: Option<bool>,
    ) -> Result<()> {
        let (route, len) = (sq.route(dest), tx.sgl.len());
        let is_long = len > MAX_EAGER || rendezvous.is_some();
        let mrs: Vec<_> = (tx.sgl.entries().filter(|_| is_long))
            .map(|(span, _)| sq.pd.reg_send_buffer(span))
            .collect::<Result<_>>()
            .map_err(|why| err!(libc::EAGAIN, "{why}"))?;
        let awaits_reply = is_long || flags & FI_DELIVERY_COMPLETE != 0;
        let (op_id, _) = self.begin(&tx, flags, dest, route, awaits_reply);
        if rejects_keys(sq, &tx.sgl, dest, WrId::Unordered { op: op_id.index }) {
            return Ok(());
        }
        let mut details = Details { len: len as u64, op_id, data: tx.data.unwrap_or(0) }.as_bytes().to_vec();
        for (mr, (span, _)) in mrs.iter().zip(tx.sgl.entries()) {
            details.extend(RemoteBuffer { len: span.len() as u64, rkey: mr.key(), pad: 0 }.as_bytes());
        }
        let (psn, kind) = (self.take_psn(route), if is_long { kind::RENDEZVOUS } else { kind::AWAITED });
        let op = &mut self.ops[op_id.index as usize];
        (op.mrs, op.psn) = (mrs, Some(psn));
        let paced = if rendezvous == Some(true) { PACED } else { 0 };
        let header = Header { tag: tx.tag, psn, kind, flags: detailed_flags(&tx, awaits_reply) | paced };
        let (id, payload) =
            (WrId::Packet { op: op_id.index, psn }, if is_long { Sgl::EMPTY } else { tx.sgl });
        post_packet(sq, route, id, wr_flags(flags), None, &[header.as_bytes(), &details].concat(), payload);
        Ok(())
    }

    pub fn emulate(&mut self, sq: &mut SendQueue, tx: &Tx, flags: u64, dest: Addr, transfer: Transfer) {
        let (op_id, op) = self.begin(tx, flags, dest, sq.route(dest), false);
        op.transfer = Some(Box::new(transfer));
        self.post_chunk(sq, op_id.index as usize);
    }

    fn post_chunk(&mut self, sq: &mut SendQueue, index: usize) {
        let op = &mut self.ops[index];
        let Some(transfer) = &mut op.transfer else { return };
        // A reply may come twice, and must not pass for the next chunk's.
        self.next_serial = self.next_serial.wrapping_add(1);
        let Chunk { head, local, awaits_reply } =
            transfer.next(OpId { index: index as u32, serial: self.next_serial });
        (op.serial, op.route, op.is_sending, op.awaits_reply) =
            (self.next_serial, sq.route(op.dest), true, awaits_reply);
        let payload;
        (op.result, payload) = if transfer.is_read { (local, Sgl::EMPTY) } else { (Sgl::EMPTY, local) };
        post_packet(
            sq,
            op.route,
            WrId::Unordered { op: index as u32 },
            wr_flags(FI_INJECT),
            None,
            &head,
            payload,
        );
    }

    pub fn atomic(&mut self, sq: &mut SendQueue, tx: &Tx, request: &AtomicArgs, flags: u64, dest: Addr) {
        let (route, atomic) = (sq.route(dest), request.atomic);
        let awaits_reply = atomic.family != Family::Plain || flags & FI_DELIVERY_COMPLETE != 0;
        let (psn, op_id, Remote { addr, rkey }) = (self.take_psn(route), self.next_op_id(), tx.remote);
        let family = match atomic.family {
            Family::Plain => 0,
            Family::Fetch => FETCHES,
            Family::Compare => FETCHES | COMPARES,
        };
        let reply = if awaits_reply { WANTS_REPLY } else { 0 };
        let header = Header { tag: transmute!(op_id), psn, kind: kind::ATOMIC, flags: family | reply };
        let what = AtomicHeader {
            addr,
            rkey,
            len: request.len as u16,
            op: atomic.op as u8,
            datatype: atomic.datatype as u8,
        };
        let (start, operands) = (size_of::<(Header, AtomicHeader)>(), tx.sgl.len());
        let (id, len) = (WrId::Packet { op: op_id.index, psn }, start + operands + request.compare.len());
        let fill = |into: Span, stores| {
            into.put(0, header);
            into.put(size_of::<Header>(), what);
            tx.sgl.gather(stores, 0, into.slice(start, operands));
            request.compare.gather(stores, 0, into.skip(start + operands));
        };
        // Its reply will show that it has arrived, so it is not signalled.
        let has_left = awaits_reply && sq.try_send(route, id.pack(), WrFlags::empty(), tx.imm(), len, fill);
        let (_, op) = self.begin(tx, flags, dest, route, awaits_reply);
        (op.len, op.result, op.psn, op.is_sending) =
            (request.len, request.result.clone(), Some(psn), !has_left);
        if has_left {
            return;
        }
        let (head, mut wr_flags) = (&mut self.packet, WrFlags::SIGNALED);
        head.resize(len, 0);
        fill(head.as_mut_slice().into(), Stores::Cached);
        if !awaits_reply {
            // It must complete without the target polling, yet a bad key must be heard of.
            head.extend(WriteCheck { addr, rkey, len: request.len as u32 }.as_bytes());
            wr_flags |= WrFlags::CHECKED;
        }
        post_packet(sq, route, id, wr_flags, tx.imm(), head, Sgl::EMPTY);
    }

    /// A work request has ended. For one that is a whole operation, the endpoint has reported that.
    pub fn work_done(&mut self, id: WrId, route: Route, wc: &Wc, reporter: &mut Reporter) {
        if let (WrId::Message { psn, .. } | WrId::Inject { psn, .. } | WrId::Packet { psn, .. }, false) =
            (id, wc.status.is_ok())
        {
            self.gaps.add(route, psn);
            self.is_unfinished = true;
        }
        match id {
            // An unsignalled packet may fail with its route after its reply has ended the operation.
            WrId::Packet { op, psn }
                if !self.ops.get(op as usize).is_some_and(|op| (op.route, op.psn) == (route, Some(psn))) => {}
            WrId::Packet { op: index, .. } | WrId::Unordered { op: index } => {
                let op = &mut self.ops[index as usize];
                op.is_sending = false;
                op.status.note(wc.status);
                op.awaits_reply &= wc.status.is_ok();
                self.end_if_over(index as usize, reporter);
            }
            WrId::Inject { .. } | WrId::Anonymous => {
                let kind = if matches!(id, WrId::Inject { tagged: true, .. }) { FI_TAGGED } else { FI_MSG };
                let user_op = UserOp { context: 0, kind: kind | FI_SEND, wanted: false };
                reporter.sent(
                    user_op,
                    wc.len.saturating_sub(size_of::<Header>()),
                    Failure::of(wc.status, wc.peer),
                );
            }
            WrId::Gap => {
                self.gaps.ended(route);
                self.is_unfinished = true;
            }
            WrId::Reply => log::debug!("a reply to {} was lost: {}", wc.peer, wc.status),
            WrId::Whole { .. } | WrId::Message { .. } | WrId::Rendezvous { .. } | WrId::Ping { .. } => {}
        }
    }

    pub fn reply_arrived(&mut self, src: Addr, reply: Reply, fetched: View, reporter: &mut Reporter) {
        let OpId { index, serial } = reply.op_id;
        let op = self.ops.get_mut(index as usize);
        let Some(op) = op.filter(|op| op.serial == serial && op.dest == src && op.awaits_reply) else {
            return;
        };
        op.awaits_reply = false;
        op.status.note(Status::from_number(reply.status).unwrap_or(Status::BadResponse));
        op.result.scatter(0, fetched);
        self.end_if_over(index as usize, reporter);
    }

    pub fn route_failed(&mut self, route: Route, status: Status, reporter: &mut Reporter) {
        let waiting = self.ops.iter().filter(|(_, op)| op.route == route && op.awaits_reply);
        for index in Vec::from_iter(waiting.map(|(index, _)| index)) {
            let op = &mut self.ops[index];
            op.awaits_reply = false;
            op.status.note(status);
            self.end_if_over(index, reporter);
        }
    }

    fn end_if_over(&mut self, index: usize, reporter: &mut Reporter) {
        let op = &self.ops[index];
        if op.is_sending || op.awaits_reply {
            return;
        }
        if op.mrs.is_empty() && !op.goes_on() {
            reporter.sent(op.user_op, op.len, Failure::of(op.status, op.dest));
            self.ops.remove(index);
        } else {
            self.unfinished.push(index);
            self.is_unfinished = true;
        }
    }

    /// Does what could not be done in the middle of a poll.
    pub fn finish(&mut self, sq: &mut SendQueue, reporter: &mut Reporter) {
        self.is_unfinished = false;
        self.gaps.post(sq, false);
        for index in std::mem::take(&mut self.unfinished) {
            if self.ops[index].goes_on() {
                self.post_chunk(sq, index);
                continue;
            }
            // The program gets its buffers back only once the peer can no longer read them.
            self.ops[index].mrs.clear();
            self.end_if_over(index, reporter);
        }
    }

    pub fn close(&mut self, sq: &mut SendQueue) {
        self.gaps.post(sq, true);
    }
}

/// Grows a table as far as it has to.
fn entry<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if index >= table.len() {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}

/// The keys of `payload` have been checked, if they are to be.
#[inline(always)]
fn post_packet(
    sq: &mut SendQueue,
    route: Route,
    id: WrId,
    flags: WrFlags,
    imm: Option<u32>,
    head: &[u8],
    mut payload: Sgl,
) {
    payload.forget_keys();
    sq.post_on(route, &SendWr { imm, head, ..SendWr::new(id.pack(), Op::Send, flags, &payload) });
}
