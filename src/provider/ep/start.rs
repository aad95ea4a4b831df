//! Transmissions that are not on the fast path: atomics, protocols, `efa-direct`, and all that is strict or tracked.

use super::{Enabled, Endpoint, direct, not_enabled};
use crate::efa::{Addr, Op, Remote, SendWr, Sgl, WrFlags};
use crate::error::Result;
use crate::provider::abi::constants::{FI_ATOMIC, FI_INJECT, FI_READ, FI_RMA, FI_SEND};
use crate::provider::abi::structs::fi_rma_iov;
use crate::provider::aws::{survives, transfers};
use crate::provider::completion::{Objects, Reporter};
use crate::provider::hmem;
use crate::provider::info::Flavor;
use crate::provider::rdm::{Sender, Transfer};
use crate::provider::request::{AtomicArgs, Call, Form, QUIET, Tx, device_op};
use crate::provider::wr_id::WrId;

impl Endpoint {
    pub fn check_atomics(&self) -> Result<()> {
        self.check_cap(FI_ATOMIC, "FI_ATOMIC")
    }

    #[inline(always)]
    pub fn atomic(
        &mut self,
        objects: &mut Objects,
        request: impl Fn() -> Result<(Tx, AtomicArgs)>,
    ) -> Result<()> {
        self.check_atomics()?;
        let (mut tx, atomic) = request()?;
        if atomic.lacks_result_descs {
            self.aws.no_result_descs()?;
        }
        if !self.is_plain || tx.ranges.is_some() {
            return self.transmit(objects, tx, Some(atomic));
        }
        let (flags, dest) = self.admit_plain(objects, &mut tx)?;
        let Some(Enabled { qp, rdm: Some(rdm), .. }) = &mut self.enabled else { return not_enabled() };
        rdm.sender.atomic(&mut qp.send_queue(), &tx, &atomic, flags, dest);
        Ok(())
    }

    /// Every transmission that is not on the fast path.
    #[inline(never)]
    pub(super) fn transmit(
        &mut self,
        objects: &mut Objects,
        mut tx: Tx,
        atomic: Option<AtomicArgs>,
    ) -> Result<()> {
        if self.is_plain && tx.ranges.is_none() {
            let (flags, dest) = self.admit_plain(objects, &mut tx)?;
            return self.start(objects, Call { tx, atomic, flags, dest, rendezvous: None, posted: None });
        }
        hmem::to_views(&mut tx.sgl, matches!(tx.form, Form::Inject))?;
        if tx.kind & FI_SEND != 0 {
            self.strip_prefix(&mut tx.sgl)?;
        }
        if objects.tracker.is_some() && self.flavor == Flavor::Rdm {
            self.aws.check_transmit(&tx, self.tx_flags(&tx), self.options.inject_size(tx.kind));
        }
        if self.strict.is_some() {
            tx.form = transfers::form(self.flavor, &tx, self.tx.op_flags);
        }
        let mut post = self.describe(objects, &tx);
        if let (Some(post), Some(atomic)) = (&mut post, &atomic)
            && atomic.result.overlaps(&tx.sgl)
        {
            // Its own result will change its operands, so the checker must not watch them.
            post.flags |= FI_INJECT;
        }
        self.track(objects, post, |ep, objects, ticket| {
            tx.kind |= ticket;
            let (flags, dest) = (ep.with_context(ep.tx_flags(&tx), tx.context), ep.admit(objects, &tx)?);
            let Some(Enabled { qp, rdm, .. }) = &mut ep.enabled else { return not_enabled() };
            if rdm.is_none() {
                // The device knows only the first remote iov, and not its length.
                tx.ranges = None;
                direct::check_write(device_op(&tx), &tx.sgl, flags)?;
                ep.strict.iter().for_each(|strict| strict.fill_context(tx.context, flags, tx.kind, tx.dest));
                direct::check_transmit(device_op(&tx), &mut tx.sgl, flags, &qp.pd.context.profile, &ep.aws)?;
                if ep.history.has_failed_send && ep.flavor == Flavor::Dgram {
                    ep.aws.datagram_after_failure()?;
                }
            } else if let Some(ranges) = &tx.ranges {
                let (len, room) =
                    (tx.sgl.len(), ranges.iter().fold(0, |sum, range| range.len.saturating_add(sum)));
                survives!(
                    room >= len || tx.kind & FI_READ != 0,
                    libc::EINVAL,
                    "the remote iovs are shorter than the local ones"
                );
                tx.sgl = tx.sgl.range(0, room);
            }
            qp.send_queue().check_room(ep.tx.needs_polling)?;
            // Nothing waits for this one. It lets a target that never polls tell the checker.
            let needs_handshake = tx.kind & FI_RMA != 0 && !ep.options.homogeneous_peers && dest != qp.addr();
            if let (Some(rdm), None, true) = (rdm, &ep.strict, needs_handshake && qp.pd.context.is_checking())
            {
                rdm.pings.greet(&mut qp.send_queue(), dest);
            }
            let call = Call { tx, atomic, flags, dest, rendezvous: None, posted: None };
            if ep.strict.is_some() { ep.pace(objects, call) } else { ep.start(objects, call) }
        })
    }

    pub(super) fn start(&mut self, objects: &mut Objects, call: Call) -> Result<()> {
        if call.tx.ranges.is_some() {
            return self.start_in_parts(objects, call);
        }
        let Call { mut tx, atomic, flags, dest, rendezvous, .. } = call;
        let Some(Enabled { qp, rdm: Some(rdm), .. }) = &mut self.enabled else {
            return self.start_direct(objects, tx, flags, dest);
        };
        if flags & FI_INJECT != 0 {
            tx.sgl.forget_keys();
        }
        if tx.kind & FI_RMA != 0 {
            return self.start_rma(&tx, flags, dest);
        }
        if let Some(atomic) = atomic {
            rdm.sender.atomic(&mut qp.send_queue(), &tx, &atomic, flags, dest);
        } else if rendezvous.is_some() || !Sender::is_eager(&tx, flags) {
            rdm.sender.send_awaited(&mut qp.send_queue(), tx, flags, dest, rendezvous)?;
        } else {
            return self.start_eager(objects, &tx, flags, dest);
        }
        Ok(())
    }

    /// An RMA or an atomic with several remote iovs. EFA takes those, though its `rma_iov_limit` is 1.
    fn start_in_parts(
        &mut self,
        objects: &mut Objects,
        Call { mut tx, atomic, flags, dest, .. }: Call,
    ) -> Result<()> {
        let len = atomic.as_ref().map_or(tx.sgl.len(), |atomic| atomic.len);
        let (ranges, mut offset) = (tx.take_ranges(len), 0);
        if let (Some(Enabled { qp, rdm: Some(rdm), .. }), Some(_), None) =
            (&mut self.enabled, tx.data, &atomic)
        {
            // Only then does the data follow all of them.
            rdm.sender.emulate(&mut qp.send_queue(), &tx, flags, dest, Transfer::new(&tx, flags, ranges));
            return Ok(());
        }
        objects.record(tx.user_op(flags).entry(len), self.bindings.qpn, &mut tx).parts = ranges.len();
        for fi_rma_iov { addr, len, key } in ranges {
            let [sgl, compare, result] = [
                Some(&tx.sgl),
                atomic.as_ref().map(|all| &all.compare),
                atomic.as_ref().map(|all| &all.result),
            ]
            .map(|whole| whole.map_or(Sgl::EMPTY, |whole| whole.range(offset, len)));
            let part = Tx {
                remote: Remote { addr, rkey: key as u32 },
                ..Tx::new(tx.kind, tx.form, sgl, tx.dest, tx.context)
            };
            let atomic = atomic.as_ref().map(|all| AtomicArgs { len, compare, result, ..*all });
            self.start(objects, Call { tx: part, atomic, flags, dest, rendezvous: None, posted: None })?;
            offset += len;
        }
        Ok(())
    }

    /// A send or an RMA on `efa-direct`, or a datagram.
    fn start_direct(&mut self, objects: &mut Objects, tx: Tx, flags: u64, dest: Addr) -> Result<()> {
        let Some(Enabled { qp, pending, .. }) = &mut self.enabled else { return not_enabled() };
        let (op, user_op, len) = (device_op(&tx), tx.user_op(flags), tx.sgl.len());
        let mut wr_flags = direct::wr_flags(op, &tx.sgl, &self.options, &qp.pd.context.profile);
        let mut sq = qp.send_queue();
        let id = if op == Op::Send && flags & QUIET != 0 {
            Reporter { objects, bindings: &self.bindings }.count(tx.kind);
            WrId::Anonymous
        } else {
            wr_flags |= WrFlags::SIGNALED;
            WrId::Whole { index: pending.insert_with(user_op, len, sq.slots.take()) }
        };
        sq.post(
            dest,
            &SendWr { imm: tx.imm(), remote: tx.remote, ..SendWr::new(id.pack(), op, wr_flags, &tx.sgl) },
        );
        Ok(())
    }
}
