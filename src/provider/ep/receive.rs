//! Posting receives, and taking them back.

use super::{Enabled, Endpoint, Pending, direct, not_enabled};
use crate::efa::Addr;
use crate::error::Result;
use crate::provider::abi::constants::{
    FI_ADDR_UNSPEC, FI_DIRECTED_RECV, FI_DISCARD, FI_MORE, FI_MULTI_RECV, FI_PEEK,
};
use crate::provider::aws::transfers;
use crate::provider::check::Hold;
use crate::provider::completion::{Objects, Reporter};
use crate::provider::hmem;
use crate::provider::info::Flavor;
use crate::provider::rdm::Receiving;
use crate::provider::request::{Rx, Tx};

impl Endpoint {
    #[inline(always)]
    pub fn recv(&mut self, objects: &mut Objects, rx: impl Fn() -> Result<Rx>) -> Result<()> {
        if self.is_plain { self.post_recv(objects, rx()?) } else { self.recv_otherwise(objects, rx()?) }
    }

    #[inline(never)]
    fn recv_otherwise(&mut self, objects: &mut Objects, mut rx: Rx) -> Result<()> {
        self.rx.check(&rx.sgl)?;
        hmem::to_views(&mut rx.sgl, false)?;
        if self.strict.is_some() && self.flavor == Flavor::Rdm {
            rx.form = transfers::receive_form(rx.form);
        }
        let flags = self.with_context(self.rx.flags(rx.form), rx.context);
        if self.flavor == Flavor::Rdm && flags & (FI_PEEK | FI_DISCARD | FI_MULTI_RECV) == 0 {
            self.strip_prefix(&mut rx.sgl)?;
        }
        let call = Tx { tag: rx.tag, ..Tx::new(rx.kind, rx.form, rx.sgl.clone(), rx.src, rx.context) };
        let mut post = self.describe(objects, &call);
        if let (Some(post), Some(Enabled { qp, .. })) = (&mut post, &mut self.enabled)
            && flags & FI_PEEK == 0
        {
            let chosen = qp.explore_receive(post.allowed(post.sgl.len()), &post.posted());
            post.hold = chosen.map(|chosen| Hold::new(chosen, &mut rx.sgl));
        }
        self.track(objects, post, |ep, objects, ticket| {
            match (ep.flavor, Rx { kind: rx.kind | ticket, ..rx }) {
                (Flavor::Rdm, rx) => ep.post_recv(objects, rx),
                (_, rx) => ep.post_direct_recv(rx, flags, objects.tracker.is_some()),
            }
        })
    }

    #[inline(always)]
    fn post_recv(&mut self, objects: &mut Objects, rx: Rx) -> Result<()> {
        self.rx.check(&rx.sgl)?;
        let flags = self.rx.flags(rx.form);
        let Some(Enabled { rdm: Some(rdm), .. }) = &mut self.enabled else { return not_enabled() };
        let av = self.bindings.av.filter(|_| self.caps & FI_DIRECTED_RECV != 0 && rx.src != FI_ADDR_UNSPEC);
        let src = av.map(|av| objects.avs[av].get(rx.src)).transpose()?;
        match src {
            _ if !rdm.receiver.only_queues(&rx, flags) => return self.match_recv(objects, rx, flags, src),
            // Apart, or the `None` would go by way of the stack, where loading it stalls.
            None => rdm.receiver.queue(rx, flags, None),
            Some(src) => rdm.receiver.queue(rx, flags, Some(src)),
        }
        Ok(())
    }

    /// A receive on fabric `efa` that may match an unexpected message.
    #[inline(never)]
    fn match_recv(&mut self, objects: &mut Objects, rx: Rx, flags: u64, src: Option<Addr>) -> Result<()> {
        // A peek makes no progress on EFA.
        if flags & FI_PEEK != 0 && self.strict.is_none() {
            self.progress(objects);
        }
        let Some(Enabled { qp, rdm: Some(rdm), .. }) = &mut self.enabled else { return not_enabled() };
        let mut reporter = Reporter { objects, bindings: &self.bindings };
        let result =
            Receiving { receiver: &mut rdm.receiver, reporter: &mut reporter, options: &self.options }
                .post(rx, flags, src);
        rdm.finish(qp, &mut reporter, &self.options);
        result
    }

    fn post_direct_recv(&mut self, rx: Rx, flags: u64, is_tracked: bool) -> Result<()> {
        let (Some(Enabled { qp, pending, .. }), prefix) = (&mut self.enabled, self.prefix) else {
            return not_enabled();
        };
        let mut batch =
            self.strict.as_mut().map(|strict| std::mem::take(&mut strict.receive_batch)).unwrap_or_default();
        let checked = direct::check_receive(&rx.sgl, prefix, qp.rq.has_room(batch.len() + 1), &self.aws);
        let mut post = |(rx, flags): (Rx, u64)| {
            let index = pending.insert(Pending {
                user_op: rx.user_op(flags),
                len: rx.sgl.len(),
                _slot: Some(qp.rq.take()),
            });
            qp.post_recv(index as u64, &rx.sgl);
            self.history.spare_receives += 1;
        };
        if let Some(strict) = &mut self.strict {
            if rx.sgl.first().len() >= prefix {
                strict.fill_context(rx.context, flags, rx.kind, rx.src);
            }
            if checked.is_ok() && flags & FI_MORE != 0 && !is_tracked {
                batch.push((rx, flags));
                strict.receive_batch = batch;
                return Ok(());
            }
        }
        batch.into_iter().for_each(&mut post);
        checked.map(|()| post((rx, flags)))
    }

    pub fn cancel(&mut self, objects: &mut Objects, context: usize) -> Result<()> {
        ensure!(self.flavor == Flavor::Rdm, libc::ENOSYS, "the device cannot take a receive back");
        let Some(Enabled { rdm: Some(rdm), .. }) = &mut self.enabled else { return not_enabled() };
        rdm.receiver.cancel(&mut Reporter { objects, bindings: &self.bindings }, context);
        Ok(())
    }
}
