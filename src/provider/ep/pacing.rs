//! The waits of a strict endpoint: for room that only a poll frees, for a handshake, and for the end of a batch.

use super::{Enabled, Endpoint, not_enabled};
use crate::efa::{Op, Posted, Status};
use crate::error::Result;
use crate::provider::abi::constants::{FI_ATOMIC, FI_DELIVERY_COMPLETE, FI_INJECT, FI_MORE, FI_RMA, FI_SEND};
use crate::provider::aws::entries;
use crate::provider::aws::transfers::{self, Features, MAX_BEFORE_HANDSHAKE};
use crate::provider::completion::{Objects, Reporter};
use crate::provider::cq::Failure;
use crate::provider::info::{Flavor, PACKET_PAYLOAD};
use crate::provider::options::MSG;
use crate::provider::rdm::{Handshake, Transfer};
use crate::provider::request::{Call, QUIET, device_op};

impl Endpoint {
    /// Takes a transmission that has passed every check, unless AWS's provider would say "try again".
    pub(super) fn pace(&mut self, objects: &mut Objects, mut call: Call) -> Result<()> {
        let needs_handshake = self.needs_handshake(&call);
        let (Some(strict), Some(Enabled { qp, rdm, .. })) = (&mut self.strict, &mut self.enabled) else {
            return not_enabled();
        };
        // An inject is then counted as it completes, and holds its slot.
        if call.flags & QUIET != 0 {
            call.flags = FI_INJECT
                | (self.tx.op_flags & if call.tx.kind & FI_SEND == 0 { FI_DELIVERY_COMPLETE } else { 0 });
        }
        let Some(rdm) = rdm else {
            ensure!(qp.sq.has_room(strict.batch.len() + 1), libc::EAGAIN, "the send queue is full");
            return self.batch(objects, call);
        };
        ensure!(
            strict.unreaped < self.aws.packet_limits(self.tx.size).0,
            libc::EAGAIN,
            "only a poll frees the send queue"
        );
        if needs_handshake {
            rdm.pings.greet(&mut qp.send_queue(), call.dest);
            let may_wait = self.tx.flags(call.tx.form) & FI_INJECT == 0
                && strict.before_handshake.len() < MAX_BEFORE_HANDSHAKE;
            ensure!(may_wait, libc::EAGAIN, "the peer has yet to poll, and answer the handshake");
        }
        strict.unreaped += 1;
        objects.record(
            entries::of_transmission(&call.tx, call.atomic.as_ref()),
            self.bindings.qpn,
            &mut call.tx,
        );
        if !needs_handshake {
            return self.batch(objects, call);
        }
        strict.before_handshake.push(Call { posted: Posted::current(), ..call });
        Ok(())
    }

    /// What the peer is known to be able to do.
    fn features_of(&self, call: &Call) -> Option<Features> {
        let Enabled { qp, rdm: Some(rdm), .. } = self.enabled.as_ref()? else { return None };
        let ours = self.options.features(&self.aws);
        match rdm.pings.handshakes.get(&call.dest) {
            _ if self.options.homogeneous_peers => Some(ours),
            Some(Handshake::Done(features)) => Some(*features),
            _ => (call.dest == qp.addr()).then_some(ours - Features::UNSOLICITED_WRITES),
        }
    }

    fn has_handshake(&self, call: &Call) -> bool {
        let rdm = self.enabled.as_ref().and_then(|enabled| enabled.rdm.as_ref());
        matches!(rdm.and_then(|rdm| rdm.pings.handshakes.get(&call.dest)), Some(Handshake::Done(_)))
    }

    fn needs_handshake(&self, call: &Call) -> bool {
        let is_small = self.options.sizes.max[MSG] <= self.options.mtu - self.prefix;
        match call.tx.kind & (FI_RMA | FI_SEND) {
            FI_RMA => self.features_of(call).is_none(),
            FI_SEND => {
                is_small
                    && self.strict.as_ref().is_some_and(|strict| strict.may_meet_bare_messages)
                    && !self.has_handshake(call)
            }
            _ => false,
        }
    }

    /// The device starts a batch when it ends. The checker stands in for that, so that it can say what is wrong.
    /// An inject cannot wait, and so ends one.
    fn batch(&mut self, objects: &mut Objects, call: Call) -> Result<()> {
        let Some(strict) = &mut self.strict else { return Ok(()) };
        let is_one_packet = call.tx.kind & FI_ATOMIC == 0 && call.tx.sgl.len() <= PACKET_PAYLOAD;
        if call.flags & (FI_MORE | FI_INJECT) == FI_MORE
            && objects.tracker.is_none()
            && (is_one_packet || call.tx.kind & FI_RMA != 0 || self.flavor != Flavor::Rdm)
        {
            strict.batch.push(call);
            return Ok(());
        }
        for call in std::mem::take(&mut strict.batch).into_iter().chain([call]) {
            self.start_as_aws(objects, call);
        }
        Ok(())
    }

    fn start_as_aws(&mut self, objects: &mut Objects, mut call: Call) {
        let (ours, theirs, has_handshake) =
            (self.options.features(&self.aws), self.features_of(&call), self.has_handshake(&call));
        let Some(Enabled { qp, rdm: Some(rdm), .. }) = &mut self.enabled else {
            return self.start_or_fail(objects, call);
        };
        let Call { ref mut tx, flags, dest, .. } = call;
        let (op, mut sq) = (device_op(tx), qp.send_queue());
        let is_emulated =
            tx.kind & FI_RMA != 0 && transfers::is_emulated(op, tx, ours, theirs.unwrap_or(ours));
        if tx.kind & FI_RMA != 0 && !is_emulated {
            drop(sq);
            return self.start_or_fail(objects, call);
        }
        let is_seen = tx.kind & FI_ATOMIC == 0
            && op != Op::Read
            && transfers::uses_descriptors(tx, flags, has_handshake, sq.pd.context.profile.max_inline);
        if is_seen && !sq.check_keys(&tx.sgl) {
            return Reporter { objects, bindings: &self.bindings }.sent(
                tx.user_op(flags),
                0,
                Failure::of(Status::InvalidLkey, dest),
            );
        }
        tx.sgl.forget_keys();
        if is_emulated {
            let ranges = tx.take_ranges(tx.sgl.len());
            rdm.sender.emulate(&mut sq, tx, flags, dest, Transfer::new(tx, flags, ranges));
            drop(sq);
        } else {
            drop(sq);
            call.rendezvous = self
                .aws
                .rendezvous(tx.sgl.len(), theirs.map(|theirs| theirs & ours))
                .filter(|_| flags & FI_INJECT == 0 && tx.kind & FI_SEND != 0);
            self.start_or_fail(objects, call);
        }
        // Any packet makes its receiver shake hands.
        if let Some(Enabled { qp, rdm: Some(rdm), .. }) = &mut self.enabled {
            rdm.pings.greet(&mut qp.send_queue(), dest);
        }
    }

    fn start_or_fail(&mut self, objects: &mut Objects, call: Call) {
        let user_op = call.tx.user_op(call.flags);
        if let Err(error) = self.start(objects, call) {
            log::warn!("{error}");
            Reporter { objects, bindings: &self.bindings }.sent(
                user_op,
                0,
                Some(Failure::plain(libc::ENOMEM)),
            );
        }
    }

    /// Call after each poll.
    #[inline(never)]
    pub(super) fn go_on(&mut self, objects: &mut Objects) {
        let (Some(strict), Some(Enabled { qp, rdm: Some(rdm), .. })) = (&mut self.strict, &mut self.enabled)
        else {
            return;
        };
        // Until its first poll, fabric `efa` has given the device no buffers to receive in.
        if !self.history.has_polled {
            qp.hold_sends(true);
        }
        strict.unreaped = strict.unreaped.saturating_sub(self.aws.packet_limits(self.tx.size).1);
        let state = |call: &Call| rdm.pings.handshakes.get(&call.dest).copied();
        let ready =
            strict.before_handshake.extract_if(.., |call| !matches!(state(call), Some(Handshake::Begun)));
        for (state, call) in Vec::from_iter(ready.map(|call| (state(&call), call))) {
            match state {
                Some(Handshake::Failed(status)) => Reporter { objects, bindings: &self.bindings }.sent(
                    call.tx.user_op(call.flags),
                    0,
                    Failure::of(status, call.dest),
                ),
                _ => Posted::during(call.posted, || self.start_as_aws(objects, call)),
            }
        }
    }
}
