//! An endpoint's fast path: checking and posting a send or an RMA, and reporting the end of any operation.
//!
//! An operation that is one work request ends here, on either fabric. All that needs a protocol goes on to `rdm`.

use slab::Slab;

use super::history::History;
use super::{Enabled, Endpoint, Pending, not_enabled};
use crate::efa::{Addr, Message, Op, Placement, Route, SendWr, Sink, Status, Stream, Wc, WcKind, WrFlags};
use crate::error::Result;
use crate::provider::abi::constants::{FI_COMPLETION, FI_INJECT, FI_MSG, FI_RMA, FI_SEND};
use crate::provider::aws::crash;
use crate::provider::completion::{Objects, Reporter};
use crate::provider::cq::Failure;
use crate::provider::info::Flavor;
use crate::provider::options::Options;
use crate::provider::rdm::{MAX_EAGER, Rdm};
use crate::provider::request::{QUIET, Tx, UserOp, device_op, with_data};
use crate::provider::wr_id::WrId;

impl Endpoint {
    /// A send, tagged or not. The fast and slow paths each build the request, so that the fast one keeps it
    /// in registers.
    #[inline(always)]
    pub fn send(&mut self, objects: &mut Objects, tx: impl Fn() -> Result<Tx>) -> Result<()> {
        if self.is_plain
            && let Some(tx) = tx()?.if_simple()
            && self.try_send(objects, &tx)?
        {
            return Ok(());
        }
        self.build_and_transmit(objects, tx)
    }

    #[inline(never)]
    fn build_and_transmit(&mut self, objects: &mut Objects, tx: impl Fn() -> Result<Tx>) -> Result<()> {
        self.transmit(objects, tx()?, None)
    }

    /// False if the send is not one that its link can take at once.
    #[inline(always)]
    fn try_send(&mut self, objects: &mut Objects, tx: &Tx) -> Result<bool> {
        let (flags, dest) = (self.tx_flags(tx), self.admit(objects, tx)?);
        let Some(Enabled { qp, pending, rdm: Some(rdm) }) = &mut self.enabled else { return Ok(false) };
        let index = (flags & QUIET == 0).then(|| pending.vacant_key() as u32);
        let is_sent =
            rdm.sender.is_eager(tx, flags) && rdm.sender.try_send(qp.send_queue(), tx, flags, dest, index);
        match index {
            _ if !is_sent => {}
            Some(_) => keep(pending, tx.user_op(flags), tx.sgl.len()),
            None => Reporter { objects, bindings: &self.bindings }.count(tx.kind),
        }
        Ok(is_sent)
    }

    #[inline(always)]
    pub fn rma(&mut self, objects: &mut Objects, tx: impl Fn() -> Result<Tx>) -> Result<()> {
        self.check_cap(FI_RMA, "FI_RMA")?;
        if self.is_plain
            && let Some(mut tx) = tx()?.if_simple()
        {
            let (flags, dest) = (self.tx_flags(&tx), self.admit(objects, &tx)?);
            return self.start_rma(&mut tx, flags, dest, true);
        }
        self.build_and_transmit(objects, tx)
    }

    /// RDMA completes when the bytes are in place, which satisfies every completion level.
    #[inline(always)]
    pub(super) fn start_rma(&mut self, tx: &mut Tx, flags: u64, dest: Addr, checks_room: bool) -> Result<()> {
        let Some(Enabled { qp, pending, .. }) = &mut self.enabled else { return not_enabled() };
        let (mut sq, mut wr_flags, options, op) =
            (qp.send_queue(), WrFlags::SIGNALED, &self.options, device_op(tx));
        if checks_room {
            sq.check_room(self.tx.needs_polling)?;
        }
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
        keep(pending, tx.user_op(flags), tx.sgl.len());
        Ok(())
    }

    #[inline(always)]
    pub(super) fn check_cap(&self, cap: u64, name: &str) -> Result<()> {
        ensure!(self.caps & cap != 0, libc::EOPNOTSUPP, "the endpoint was opened without {}", { name });
        Ok(())
    }

    /// The flags in effect. A read has nothing to inject.
    #[inline(always)]
    pub(super) fn tx_flags(&self, tx: &Tx) -> u64 {
        self.tx.flags(tx.form) & !if device_op(tx) == Op::Read { FI_INJECT } else { 0 }
    }

    /// Where the device's entry would name the context, an operation that has none gets no entry.
    pub(super) fn with_context(&self, flags: u64, context: usize) -> u64 {
        if context == 0 && self.flavor != Flavor::Rdm { flags & !FI_COMPLETION } else { flags }
    }

    /// The checks that all transmissions share. Gives the destination.
    #[inline(always)]
    pub(super) fn admit(&self, objects: &Objects, tx: &Tx) -> Result<Addr> {
        let (Some(av), true) = (self.bindings.av, self.is_enabled()) else { return not_enabled() };
        self.tx.check(&tx.sgl)?;
        // The braces in the messages copy the values. A reference would force them out of registers even with no error.
        let (len, dest) = (tx.sgl.len(), tx.dest);
        let may_inject = len <= MAX_EAGER || self.flavor != Flavor::Rdm;
        ensure!(
            self.tx_flags(tx) & FI_INJECT == 0 || may_inject,
            libc::EMSGSIZE,
            "cannot inject {} bytes",
            { len }
        );
        objects.avs[av].addr(dest).ok_or_else(move || {
            crash(err!(libc::EINVAL, "fi_addr {} is not in the address vector", { dest }))
        })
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
            history: &mut self.history,
        };
        let worked = qp.poll(&mut poll);
        if let Some(rdm) = poll.rdm.filter(|_| worked) {
            rdm.finish(qp, &mut poll.reporter, poll.options);
        }
        if self.strict.is_some() {
            self.go_on(objects);
        }
        (self.history.has_polled, self.handovers_left) = (true, 0);
        worked
    }
}

/// Adds an operation at the vacant key. `Slab` would copy it there with wide loads, which wait for the stores that made it,
/// and so for all of the payload's copy before them. A blank one is copied instead, and then filled in.
#[inline(always)]
fn keep(pending: &mut Slab<Pending>, user_op: UserOp, len: usize) {
    // Being static, it is made with wide stores, padding and all.
    static BLANK: Pending =
        Pending { user_op: UserOp { context: 0, kind: 0, wanted: false }, len: 0, _slot: None };
    let kept = pending.vacant_entry().insert(Pending { _slot: None, ..BLANK });
    (kept.user_op, kept.len) = (user_op, len);
}

/// An endpoint, for the length of one poll of its queue pair.
struct Poll<'a> {
    pending: &'a mut Slab<Pending>,
    rdm: Option<&'a mut Rdm>,
    reporter: Reporter<'a>,
    options: &'a Options,
    history: &'a mut History,
}

impl Sink for Poll<'_> {
    #[inline(always)]
    fn done(&mut self, wc: Wc) {
        let (Self { pending, rdm, reporter, options, history }, failure) =
            (self, Failure::of(wc.status, wc.peer));
        let (route, id) = match wc.kind {
            WcKind::Sent(_, route) => (route, WrId::unpack(wc.wr_id)),
            WcKind::Recv => {
                history.spare_receives -= 1;
                let user_op = pending.remove(wc.wr_id as usize).user_op;
                return reporter.received(
                    with_data(user_op.entry(wc.len), wc.imm.map(u64::from)),
                    user_op.wanted,
                    Some(wc.peer),
                    failure,
                );
            }
            WcKind::RecvWrite => {
                history.spare_receives -= 1;
                return reporter.written(Some(pending.remove(wc.wr_id as usize).user_op), &wc);
            }
            WcKind::UnsolicitedWrite => {
                history.spare_receives -= 1;
                return reporter.written(None, &wc);
            }
        };
        if let WrId::Whole { index } | WrId::Message { index, .. } = id {
            let Pending { user_op, len, .. } = pending.remove(index as usize);
            reporter.sent(user_op, len, failure);
            if failure.is_none() {
                return;
            }
        }
        history.has_failed_send |= failure.is_some();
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
        self.rdm.iter_mut().for_each(|rdm| rdm.route_failed(route, status, &mut self.reporter));
    }
}
