//! Posting receives, and taking them back.

use super::{Enabled, Endpoint, direct, not_enabled};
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
        if self.is_plain && self.try_recv(objects, rx()?) { Ok(()) } else { self.recv_otherwise(objects, rx) }
    }

    /// False unless the receive has one buffer, and has only to be queued.
    #[inline(always)]
    fn try_recv(&mut self, objects: &Objects, rx: Rx) -> bool {
        let (flags, av) = (self.rx.flags(rx.form), self.av_of_source(&rx));
        let Some(Enabled { rdm: Some(rdm), .. }) = &mut self.enabled else { return false };
        match av.map(|av| objects.avs[av].addr(rx.src)) {
            // Apart, or the `None` would go by way of the stack, where loading it stalls.
            None => rdm.receiver.try_queue(rx, flags, None),
            Some(Some(src)) => rdm.receiver.try_queue(rx, flags, Some(src)),
            Some(None) => false,
        }
    }

    /// `None` for a receive from any peer.
    #[inline(always)]
    fn av_of_source(&self, rx: &Rx) -> Option<usize> {
        if rx.src != FI_ADDR_UNSPEC && self.caps & FI_DIRECTED_RECV != 0 { self.bindings.av } else { None }
    }

    #[inline(never)]
    fn recv_otherwise(&mut self, objects: &mut Objects, rx: impl Fn() -> Result<Rx>) -> Result<()> {
        if self.is_plain { self.post_recv(objects, rx()?) } else { self.track_recv(objects, rx()?) }
    }

    fn track_recv(&mut self, objects: &mut Objects, mut rx: Rx) -> Result<()> {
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

    /// A receive on fabric `efa`, which may match an unexpected message.
    fn post_recv(&mut self, objects: &mut Objects, rx: Rx) -> Result<()> {
        self.rx.check(&rx.sgl)?;
        if !self.is_enabled() {
            return not_enabled();
        }
        let flags = self.rx.flags(rx.form);
        let src = self.av_of_source(&rx).map(|av| objects.avs[av].get(rx.src)).transpose()?;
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
            let index = pending.insert_with(rx.user_op(flags), rx.sgl.len(), qp.rq.take());
            qp.post_recv(index.into(), &rx.sgl);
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
