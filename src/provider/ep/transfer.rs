//! An endpoint's data path: checking and posting each call, and reporting its end.
//!
//! An operation that is one work request is posted and ended here, on either fabric. All that needs a protocol
//! goes on to `rdm`.

use slab::Slab;

use super::{Enabled, Endpoint, Pending, direct, not_enabled};
use crate::efa::{Addr, Message, Op, Placement, Route, SendWr, Sink, Status, Stream, Wc, WcKind, WrFlags};
use crate::error::Result;
use crate::provider::abi::constants::{
    FI_ADDR_UNSPEC, FI_ATOMIC, FI_DIRECTED_RECV, FI_DISCARD, FI_INJECT, FI_MSG, FI_MULTI_RECV, FI_PEEK,
    FI_READ, FI_RMA, FI_SEND, FI_TAGGED,
};
use crate::provider::completion::{Objects, Reporter};
use crate::provider::cq::Failure;
use crate::provider::info::Flavor;
use crate::provider::options::{self, Options};
use crate::provider::rdm::{Rdm, Receiving};
use crate::provider::request::{AtomicTx, QUIET, Rx, Tx, UserOp, with_data};
use crate::provider::wr_id::WrId;

impl Endpoint {
    /// A send, tagged or not. The fast and slow paths each build the request, so that the fast one keeps it
    /// in registers.
    #[inline(always)]
    pub fn send(&mut self, objects: &mut Objects, tx: impl Fn() -> Result<Tx>) -> Result<()> {
        if self.is_plain && self.try_send(objects, &tx()?)? {
            Ok(())
        } else {
            self.send_otherwise(objects, tx()?)
        }
    }

    /// False if the send is not one that its link can take at once.
    #[inline(always)]
    fn try_send(&mut self, objects: &mut Objects, tx: &Tx) -> Result<bool> {
        let (flags, dest) = (self.tx_flags(tx), self.admit(objects, tx, send_limits(tx))?);
        let Some(Enabled { qp, pending, rdm: Some(rdm) }) = &mut self.enabled else { return Ok(false) };
        let index = (flags & QUIET == 0).then(|| pending.vacant_key() as u32);
        let is_sent =
            rdm.sender.is_eager(tx, flags) && rdm.sender.try_send(qp.send_queue(), tx, flags, dest, index);
        match index {
            _ if !is_sent => {}
            Some(_) => {
                pending.insert(Pending { user_op: tx.user_op(flags), len: tx.sgl.len(), _slot: None });
            }
            None => Reporter { objects, bindings: &self.bindings }.count(tx.kind),
        }
        Ok(is_sent)
    }

    #[inline(never)]
    fn send_otherwise(&mut self, objects: &mut Objects, mut tx: Tx) -> Result<()> {
        self.strip_prefix(&mut tx.sgl)?;
        self.track(objects, self.describe(objects, &tx), |ep, objects, ticket| {
            match (ep.flavor, Tx { kind: tx.kind | ticket, ..tx }) {
                (Flavor::Rdm, tx) => ep.post_send(objects, tx),
                (_, tx) => ep.post_direct(objects, Op::Send, tx),
            }
        })
    }

    fn post_send(&mut self, objects: &mut Objects, tx: Tx) -> Result<()> {
        let (flags, dest) = (self.tx_flags(&tx), self.admit(objects, &tx, send_limits(&tx))?);
        let Some(Enabled { qp, pending, rdm: Some(rdm) }) = &mut self.enabled else { return not_enabled() };
        let mut sq = qp.send_queue();
        sq.check_room(self.tx.needs_polling)?;
        if flags & QUIET != 0 {
            Reporter { objects, bindings: &self.bindings }.count(tx.kind);
            rdm.sender.send_eager(&mut sq, tx, flags, dest, None);
        } else if rdm.sender.is_eager(&tx, flags) {
            let index =
                pending.insert(Pending { user_op: tx.user_op(flags), len: tx.sgl.len(), _slot: None });
            rdm.sender.send_eager(&mut sq, tx, flags, dest, Some(index as u32));
        } else {
            rdm.sender.send_awaited(&mut sq, tx, flags, dest)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn rma(&mut self, objects: &mut Objects, tx: impl Fn() -> Result<Tx>) -> Result<()> {
        if self.is_plain { self.post_rma(objects, tx()?) } else { self.rma_otherwise(objects, tx()?) }
    }

    #[inline(never)]
    fn rma_otherwise(&mut self, objects: &mut Objects, tx: Tx) -> Result<()> {
        self.check_cap(FI_RMA, "FI_RMA")?;
        self.track(objects, self.describe(objects, &tx), |ep, objects, ticket| {
            match (ep.flavor, Tx { kind: tx.kind | ticket, ..tx }) {
                (Flavor::Rdm, tx) => ep.post_rma(objects, tx),
                (_, tx) => ep.post_direct(objects, rma_op(&tx), tx),
            }
        })
    }

    /// RDMA completes when the bytes are in place, which satisfies every completion level.
    #[inline(always)]
    fn post_rma(&mut self, objects: &mut Objects, mut tx: Tx) -> Result<()> {
        self.check_cap(FI_RMA, "FI_RMA")?;
        let (flags, dest, op) = (self.tx_flags(&tx), self.admit(objects, &tx, options::RMA)?, rma_op(&tx));
        let Some(Enabled { qp, pending, .. }) = &mut self.enabled else { return not_enabled() };
        let (mut sq, mut wr_flags, options) = (qp.send_queue(), WrFlags::SIGNALED, &self.options);
        sq.check_room(self.tx.needs_polling)?;
        if flags & FI_INJECT != 0 {
            tx.sgl.forget_keys();
            wr_flags |= WrFlags::INLINE;
        }
        wr_flags.set(WrFlags::IN_ORDER, options.writes_in_order && op == Op::Write);
        // AWS's provider makes sure of the target's AH with a handshake, unless it is told that all peers are alike.
        // RMA that it emulates with sends needs none.
        wr_flags.set(
            WrFlags::NO_AH_CHECK,
            !options.homogeneous_peers || options.emulates(op, sq.pd.context.rights()),
        );
        let index = pending.vacant_key() as u32;
        let wr = SendWr::new(WrId::Whole { index }.pack(), op, wr_flags, &tx.sgl);
        sq.post(dest, &SendWr { imm: tx.imm().filter(|_| op == Op::Write), remote: tx.remote, ..wr });
        pending.insert(Pending { user_op: tx.user_op(flags), len: tx.sgl.len(), _slot: None });
        Ok(())
    }

    /// A send or an RMA on `efa-direct`, or a datagram.
    fn post_direct(&mut self, objects: &mut Objects, op: Op, mut tx: Tx) -> Result<()> {
        let limits = if op == Op::Send { options::MSG } else { options::RMA };
        let (flags, dest) = (self.tx_flags(&tx), self.admit(objects, &tx, limits)?);
        let Some(Enabled { qp, pending, .. }) = &mut self.enabled else { return not_enabled() };
        let user_op = tx.user_op(flags);
        let mut wr_flags =
            direct::check_transmit(op, &mut tx.sgl, user_op, &self.options, &qp.pd.context.profile)?;
        let mut sq = qp.send_queue();
        sq.check_room(self.tx.needs_polling)?;
        let id = if op == Op::Send && flags & QUIET != 0 {
            Reporter { objects, bindings: &self.bindings }.count(tx.kind);
            WrId::Anonymous
        } else {
            wr_flags |= WrFlags::SIGNALED;
            WrId::Whole {
                index: pending.insert(Pending { user_op, len: tx.sgl.len(), _slot: Some(sq.slots.take()) })
                    as u32,
            }
        };
        sq.post(
            dest,
            &SendWr { imm: tx.imm(), remote: tx.remote, ..SendWr::new(id.pack(), op, wr_flags, &tx.sgl) },
        );
        Ok(())
    }

    pub fn check_atomics(&self) -> Result<()> {
        self.check_cap(FI_ATOMIC, "FI_ATOMIC")
    }

    pub fn atomic(&mut self, objects: &mut Objects, request: impl Fn() -> Result<AtomicTx>) -> Result<()> {
        let mut request = request()?;
        self.check_atomics()?;
        self.track(objects, self.describe(objects, &request.tx), |ep, objects, ticket| {
            request.tx.kind |= ticket;
            let (flags, dest) = (ep.tx_flags(&request.tx), ep.admit(objects, &request.tx, options::ATOMIC)?);
            let Some(Enabled { qp, rdm: Some(rdm), .. }) = &mut ep.enabled else { return not_enabled() };
            let mut sq = qp.send_queue();
            sq.check_room(ep.tx.needs_polling).map(|()| rdm.sender.atomic(&mut sq, &request, flags, dest))
        })
    }

    fn check_cap(&self, cap: u64, name: &str) -> Result<()> {
        ensure!(self.caps & cap != 0, libc::EOPNOTSUPP, "the endpoint was opened without {name}");
        Ok(())
    }

    /// The flags in effect. A read has nothing to inject.
    #[inline(always)]
    fn tx_flags(&self, tx: &Tx) -> u64 {
        let is_read = tx.kind & (FI_RMA | FI_READ) == FI_RMA | FI_READ;
        self.tx.flags(tx.form) & !if is_read { FI_INJECT } else { 0 }
    }

    /// The checks that all transmissions share. `limits` says which of `Options::sizes` apply. Gives the destination.
    #[inline(always)]
    fn admit(&self, objects: &Objects, tx: &Tx, limits: usize) -> Result<Addr> {
        let (Some(av), true) = (self.bindings.av, self.is_enabled()) else { return not_enabled() };
        self.tx.check(tx.form, &tx.sgl)?;
        let flags = self.tx_flags(tx);
        // The braces in the messages copy the values. A reference would force them out of registers even with
        // no error.
        let (len, sizes) = (tx.sgl.len(), &self.options.sizes);
        let most = sizes.inject[limits];
        ensure!(
            flags & FI_INJECT == 0 || len <= most,
            libc::EMSGSIZE,
            "cannot inject {} bytes: the limit is {}",
            { len },
            { most }
        );
        // Past the device's own limits, efa-direct leaves the refusal to the device.
        let most = sizes.max[limits];
        ensure!(
            len <= most || self.flavor != Flavor::Rdm,
            libc::EMSGSIZE,
            "{} bytes are over the limit of {}",
            { len },
            { most }
        );
        objects.avs[av].get(tx.dest)
    }

    #[inline(always)]
    pub fn recv(&mut self, objects: &mut Objects, rx: impl Fn() -> Result<Rx>) -> Result<()> {
        if self.is_plain { self.post_recv(objects, rx()?) } else { self.recv_otherwise(objects, rx()?) }
    }

    #[inline(never)]
    fn recv_otherwise(&mut self, objects: &mut Objects, mut rx: Rx) -> Result<()> {
        self.rx.check(rx.form, &rx.sgl)?;
        let flags = self.rx.flags(rx.form);
        if self.flavor == Flavor::Rdm && flags & (FI_PEEK | FI_DISCARD | FI_MULTI_RECV) == 0 {
            self.strip_prefix(&mut rx.sgl)?;
        }
        let call = Tx { tag: rx.tag, ..Tx::new(rx.kind, rx.form, rx.sgl.clone(), rx.src, rx.context) };
        self.track(objects, self.describe(objects, &call), |ep, objects, ticket| {
            match (ep.flavor, Rx { kind: rx.kind | ticket, ..rx }) {
                (Flavor::Rdm, rx) => ep.post_recv(objects, rx),
                (_, rx) => ep.post_direct_recv(rx, flags),
            }
        })
    }

    #[inline(always)]
    fn post_recv(&mut self, objects: &mut Objects, rx: Rx) -> Result<()> {
        self.rx.check(rx.form, &rx.sgl)?;
        let flags = self.rx.flags(rx.form);
        let (Some(av), Some(Enabled { rdm: Some(rdm), .. })) = (self.bindings.av, &mut self.enabled) else {
            return not_enabled();
        };
        let directed = self.caps & FI_DIRECTED_RECV != 0 && rx.src != FI_ADDR_UNSPEC;
        let src = if directed { Some(objects.avs[av].get(rx.src)?) } else { None };
        if !rdm.receiver.only_queues(&rx, flags) {
            return self.match_recv(objects, rx, flags, src);
        }
        rdm.receiver.queue(rx, flags, src);
        Ok(())
    }

    /// A receive on fabric `efa` that may match an unexpected message.
    #[inline(never)]
    fn match_recv(&mut self, objects: &mut Objects, rx: Rx, flags: u64, src: Option<Addr>) -> Result<()> {
        if flags & FI_PEEK != 0 {
            self.progress(objects);
        }
        let Some(Enabled { qp, rdm: Some(rdm), .. }) = &mut self.enabled else { return not_enabled() };
        let mut reporter = Reporter { objects, bindings: &self.bindings };
        let result =
            Receiving { receiver: &mut rdm.receiver, reporter: &mut reporter, options: &self.options }
                .post(rx, flags, src);
        rdm.finish(qp, &mut reporter);
        result
    }

    fn post_direct_recv(&mut self, rx: Rx, flags: u64) -> Result<()> {
        let (Some(Enabled { qp, pending, .. }), prefix) = (&mut self.enabled, self.prefix) else {
            return not_enabled();
        };
        ensure!(rx.sgl.len() >= prefix, libc::EINVAL, "the buffer must start with the {prefix}-byte prefix");
        direct::check_keys(&rx.sgl).and_then(|()| direct::check_context(rx.user_op(flags)))?;
        ensure!(qp.rq.has_room(1), libc::EAGAIN, "the receive queue is full");
        let index = pending.insert(Pending {
            user_op: rx.user_op(flags),
            len: rx.sgl.len(),
            _slot: Some(qp.rq.take()),
        });
        qp.post_recv(index as u64, &rx.sgl);
        Ok(())
    }

    pub fn cancel(&mut self, objects: &mut Objects, context: usize) -> Result<()> {
        ensure!(self.flavor == Flavor::Rdm, libc::ENOSYS, "the device cannot take a receive back");
        let Some(Enabled { rdm: Some(rdm), .. }) = &mut self.enabled else { return not_enabled() };
        rdm.receiver.cancel(&mut Reporter { objects, bindings: &self.bindings }, context);
        Ok(())
    }

    /// Polls the queue pair, and reports what has ended. True if anything happened.
    #[inline(always)]
    pub fn progress(&mut self, objects: &mut Objects) -> bool {
        let Some(Enabled { qp, pending, rdm }) = &mut self.enabled else { return false };
        let mut poll = Poll {
            pending,
            rdm: rdm.as_deref_mut(),
            reporter: Reporter { objects, bindings: &self.bindings },
            options: &self.options,
        };
        let worked = qp.poll(&mut poll);
        if let Some(rdm) = poll.rdm.filter(|_| worked) {
            rdm.finish(qp, &mut poll.reporter);
        }
        worked
    }
}

#[inline(always)]
fn send_limits(tx: &Tx) -> usize {
    if tx.kind & FI_TAGGED != 0 { options::TAGGED } else { options::MSG }
}

#[inline(always)]
fn rma_op(tx: &Tx) -> Op {
    if tx.kind & FI_READ != 0 { Op::Read } else { Op::Write }
}

/// An endpoint, for the length of one poll of its queue pair.
struct Poll<'a> {
    pending: &'a mut Slab<Pending>,
    rdm: Option<&'a mut Rdm>,
    reporter: Reporter<'a>,
    options: &'a Options,
}

impl Sink for Poll<'_> {
    #[inline(always)]
    fn done(&mut self, wc: Wc) {
        let (Self { pending, rdm, reporter, options }, failure) = (self, Failure::of(wc.status, wc.peer));
        let (route, id) = match wc.kind {
            WcKind::Sent(_, route) => (route, WrId::unpack(wc.wr_id)),
            WcKind::Recv => {
                let user_op = pending.remove(wc.wr_id as usize).user_op;
                return reporter.received(
                    with_data(user_op.entry(wc.len), wc.imm),
                    user_op.wanted,
                    Some(wc.peer),
                    failure,
                );
            }
            WcKind::RecvWrite => {
                return reporter.written(Some(pending.remove(wc.wr_id as usize).user_op), &wc);
            }
            WcKind::UnsolicitedWrite => return reporter.written(None, &wc),
        };
        if let WrId::Whole { index } | WrId::Message { index, .. } = id {
            let Pending { user_op, len, .. } = pending.remove(index as usize);
            reporter.sent(user_op, len, failure);
            if failure.is_none() {
                return;
            }
        }
        // A message that failed goes on too, so that its peer is told not to wait for that sequence number.
        match rdm {
            Some(rdm) => rdm.work_done(id, route, &wc, reporter, options),
            None if id == WrId::Anonymous => {
                reporter.sent(UserOp { context: 0, kind: FI_MSG | FI_SEND, wanted: false }, wc.len, failure)
            }
            None => {}
        }
    }

    #[inline(always)]
    fn message(&mut self, message: Message) -> bool {
        let Some(rdm) = &mut self.rdm else { return true };
        rdm.packet_arrived(message, &mut self.reporter, self.options)
    }

    fn place(&mut self, start: Message, total: usize) -> Option<Placement> {
        self.rdm.as_mut()?.message_begun(&start, total, &mut self.reporter, self.options)
    }

    fn placed(&mut self, id: usize, status: Status) {
        self.rdm.iter_mut().for_each(|rdm| rdm.message_placed(id, status, &mut self.reporter, self.options));
    }

    fn aborted(&mut self, start: Message) {
        self.rdm.iter_mut().for_each(|rdm| rdm.message_aborted(&start, &mut self.reporter, self.options));
    }

    fn stream_closed(&mut self, stream: Stream) {
        self.rdm.iter_mut().for_each(|rdm| rdm.stream_closed(stream, &mut self.reporter, self.options));
    }

    fn route_failed(&mut self, route: Route, status: Status) {
        self.rdm.iter_mut().for_each(|rdm| rdm.sender.route_failed(route, status, &mut self.reporter));
    }
}
