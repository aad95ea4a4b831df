//! Checking and posting a send or an RMA that is one work request. Each `try_` function is a fast path.

use super::{Enabled, Endpoint, not_enabled};
use crate::efa::{Addr, Op, SendQueue, SendWr, Taken, WrFlags};
use crate::error::Result;
use crate::provider::abi::constants::{FI_COMPLETION, FI_INJECT, FI_RMA};
use crate::provider::aws::crash;
use crate::provider::completion::{Objects, Reporter};
use crate::provider::hmem;
use crate::provider::info::Flavor;
use crate::provider::options::Options;
use crate::provider::rdm::{MAX_EAGER, Sender};
use crate::provider::request::{Form, QUIET, Tx, device_op};
use crate::provider::wr_id::WrId;

/// A message of at most this length is copied with no call, and fills one cache line with its headers.
const SHORT: usize = 32;

impl Endpoint {
    /// A send, tagged or not. The fast and slow paths each build the request, so that the fast one keeps it
    /// in registers.
    #[inline(always)]
    pub fn send(&mut self, objects: &mut Objects, tx: impl Fn() -> Result<Tx>) -> Result<()> {
        if self.try_send_if(objects, &tx, |len| len <= SHORT)? {
            Ok(())
        } else {
            self.send_longer(objects, tx)
        }
    }

    /// Apart, so that a short send is compiled with no call and few branches.
    #[inline(never)]
    fn send_longer(&mut self, objects: &mut Objects, tx: impl Fn() -> Result<Tx>) -> Result<()> {
        if self.try_send_if(objects, &tx, |len| len > SHORT)? { Ok(()) } else { self.post_send(objects, tx) }
    }

    #[inline(always)]
    fn try_send_if(
        &mut self,
        objects: &mut Objects,
        tx: &impl Fn() -> Result<Tx>,
        takes_len: impl Fn(usize) -> bool,
    ) -> Result<bool> {
        if self.is_plain
            && let Some(tx) = tx()?.if_simple()
            && takes_len(tx.sgl.len())
        {
            return Ok(self.try_send(objects, &tx));
        }
        Ok(false)
    }

    /// A send that its link cannot take at once, as none between hosts can.
    #[inline(never)]
    fn post_send(&mut self, objects: &mut Objects, tx: impl Fn() -> Result<Tx>) -> Result<()> {
        if self.is_plain
            && let Some(mut tx) = tx()?.if_simple()
            && Sender::is_eager(&tx, self.tx_flags(&tx))
        {
            let (flags, dest) = self.admit_plain(objects, &mut tx)?;
            return self.start_eager(objects, &tx, flags, dest);
        }
        self.transmit(objects, tx()?, None)
    }

    /// False if the send is not one that its link can take at once. It needs no `admit`: a kept route shows that its
    /// address is in the AV, and the rest follows from what is tested here.
    #[inline(always)]
    fn try_send(&mut self, objects: &mut Objects, tx: &Tx) -> bool {
        let flags = self.tx_flags(tx);
        let Some(Enabled { qp, pending, rdm: Some(rdm) }) = &mut self.enabled else { return false };
        let Some(sq) = qp.try_send_queue() else { return false };
        let index = (flags & QUIET == 0).then(|| pending.vacant());
        let is_sent = Sender::is_eager(tx, flags) && rdm.sender.try_send(sq, tx, flags, index);
        match index {
            _ if !is_sent => {}
            Some(_) => drop(pending.insert(tx.user_op(flags), tx.sgl.len())),
            None => Reporter { objects, bindings: &self.bindings }.count(tx.kind),
        }
        is_sent
    }

    #[inline(always)]
    pub(super) fn start_eager(
        &mut self,
        objects: &mut Objects,
        tx: &Tx,
        flags: u64,
        dest: Addr,
    ) -> Result<()> {
        let Some(Enabled { qp, pending, rdm: Some(rdm) }) = &mut self.enabled else { return not_enabled() };
        let index = (flags & QUIET == 0).then(|| pending.insert(tx.user_op(flags), tx.sgl.len()));
        if index.is_none() {
            Reporter { objects, bindings: &self.bindings }.count(tx.kind);
        }
        rdm.sender.send_eager(&mut qp.send_queue(), tx, flags, dest, index);
        Ok(())
    }

    #[inline(always)]
    pub fn rma(&mut self, objects: &mut Objects, tx: impl Fn() -> Result<Tx>) -> Result<()> {
        self.check_cap(FI_RMA, "FI_RMA")?;
        if self.is_plain
            && let Some(tx) = tx()?.if_simple()
            && self.try_rma(objects, &tx)
        {
            return Ok(());
        }
        self.rma_otherwise(objects, tx)
    }

    #[inline(never)]
    fn rma_otherwise(&mut self, objects: &mut Objects, tx: impl Fn() -> Result<Tx>) -> Result<()> {
        if self.is_plain
            && let Some(mut tx) = tx()?.if_simple()
        {
            let (flags, dest) = self.admit_plain(objects, &mut tx)?;
            return self.start_rma(&tx, flags, dest);
        }
        self.transmit(objects, tx()?, None)
    }

    /// As `try_send`.
    #[inline(always)]
    fn try_rma(&mut self, objects: &mut Objects, tx: &Tx) -> bool {
        let flags = self.tx_flags(tx);
        let Some(Enabled { qp, pending, rdm: Some(rdm) }) = &mut self.enabled else { return false };
        let (Some(route), Some(mut sq)) = (rdm.sender.route_to(tx.dest), qp.try_send_queue()) else {
            return false;
        };
        match sq.try_rdma(route, &rdma(tx, flags, pending.vacant(), &self.options, &sq)) {
            Taken::No => return false,
            Taken::Started => drop(pending.insert(tx.user_op(flags), tx.sgl.len())),
            Taken::Done => {
                Reporter { objects, bindings: &self.bindings }.sent(tx.user_op(flags), tx.sgl.len(), None)
            }
        }
        true
    }

    #[inline(always)]
    pub(super) fn start_rma(&mut self, tx: &Tx, flags: u64, dest: Addr) -> Result<()> {
        let Some(Enabled { qp, pending, rdm: Some(rdm) }) = &mut self.enabled else { return not_enabled() };
        let mut sq = qp.send_queue();
        let route = rdm.sender.find_route(&mut sq, tx.dest, dest);
        sq.post_on(route, &rdma(tx, flags, pending.vacant(), &self.options, &sq));
        pending.insert(tx.user_op(flags), tx.sgl.len());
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

    /// All that a transmission needs on a plain endpoint before it starts. Gives the flags in effect, and the destination.
    #[inline(always)]
    pub(super) fn admit_plain(&mut self, objects: &Objects, tx: &mut Tx) -> Result<(u64, Addr)> {
        hmem::to_views(&mut tx.sgl, matches!(tx.form, Form::Inject))?;
        let (flags, dest) = (self.tx_flags(tx), self.admit(objects, tx)?);
        if flags & FI_INJECT != 0 {
            tx.sgl.forget_keys();
        }
        let Some(Enabled { qp, .. }) = &mut self.enabled else { return not_enabled() };
        qp.send_queue().check_room(self.tx.needs_polling).map(|()| (flags, dest))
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
}

/// The work request of an RMA that is pending at `index`. RDMA completes when the bytes are in place, which satisfies every
/// completion level.
#[inline(always)]
fn rdma<'a>(tx: &'a Tx, flags: u64, index: u32, options: &Options, sq: &SendQueue) -> SendWr<'a> {
    let (op, mut wr_flags) = (device_op(tx), WrFlags::SIGNALED);
    wr_flags.set(WrFlags::INLINE, flags & FI_INJECT != 0);
    wr_flags.set(WrFlags::IN_ORDER, options.writes_in_order && op == Op::Write);
    // AWS's provider makes sure of the target's AH with a handshake, unless it is told that all peers are alike.
    // RMA that it emulates with sends needs none.
    wr_flags.set(
        WrFlags::NO_AH_CHECK,
        !options.homogeneous_peers || options.emulates(op, sq.pd.context.rights()),
    );
    let wr = SendWr::new(WrId::Whole { index }.pack(), op, wr_flags, &tx.sgl);
    SendWr { imm: tx.imm().filter(|_| op == Op::Write), remote: tx.remote, ..wr }
}
