//! The slow path for calls, taken when the endpoint has a message prefix, its domain a misuse tracker, or the
//! program ThreadSanitizer.

use super::Endpoint;
use crate::efa::{Posted, Sgl};
use crate::error::Result;
use crate::os::stack::CallSite;
use crate::os::tsan;
use crate::provider::abi::constants::{FI_INJECT, FI_READ, FI_RECV, FI_RMA};
use crate::provider::check::{self, Post};
use crate::provider::completion::Objects;
use crate::provider::info::Flavor;
use crate::provider::request::Tx;

impl Endpoint {
    #[cold]
    pub(super) fn strip_prefix(&self, sgl: &mut Sgl) -> Result<()> {
        if self.prefix != 0 {
            let holds_it = sgl.first().len() >= self.prefix;
            ensure!(
                holds_it,
                libc::EINVAL,
                "the first buffer must start with the {}-byte prefix",
                self.prefix
            );
            *sgl = sgl.range(self.prefix, usize::MAX);
        }
        Ok(())
    }

    /// A call in either direction as the tracker sees it, if there is one and the call gets that far.
    /// ThreadSanitizer is told of its buffers.
    #[inline(always)]
    pub(super) fn describe(&self, objects: &Objects, tx: &Tx) -> Option<Post> {
        if tsan::is_on() {
            let is_written = tx.kind & FI_RECV != 0 || tx.kind == FI_RMA | FI_READ;
            tx.sgl.entries().for_each(|(buffer, _)| tsan::post(buffer, is_written));
        }
        objects.tracker.as_ref().filter(|_| self.is_enabled())?;
        let queue = if tx.kind & FI_RECV != 0 { &self.rx } else { &self.tx };
        let flags = self.with_context(queue.flags(tx.form), tx.context);
        Some(Post {
            qpn: self.bindings.qpn,
            kind: tx.kind,
            flags: if tx.kind == FI_RMA | FI_READ { flags & !FI_INJECT } else { flags },
            sgl: tx.sgl.clone(),
            context: tx.context,
            tag: tx.tag,
            data: tx.data.map(|data| data.max(tx.given_data)),
            cq: if tx.kind & FI_RECV != 0 { self.bindings.rx_cq } else { self.bindings.tx_cq },
            cntr: self.bindings.cntr(tx.kind),
            is_direct: self.flavor != Flavor::Rdm,
            site: CallSite::here(),
            hold: None,
        })
    }

    /// Makes a post that the tracker follows. `start` is given the stamp for its completion flags.
    #[inline(always)]
    pub(super) fn track(
        &mut self,
        objects: &mut Objects,
        post: Option<Post>,
        start: impl FnOnce(&mut Self, &mut Objects, u64) -> Result<()>,
    ) -> Result<()> {
        let ticket =
            post.as_ref().zip(objects.tracker.as_mut()).map_or(0, |(post, tracker)| tracker.posting(post));
        let result =
            Posted::during(post.as_ref().map(Post::posted), || start(self, objects, check::stamp(ticket)));
        if let (Some(post), Some(tracker)) = (post, &mut objects.tracker) {
            tracker
                .posted(post, ticket, result.is_ok())
                .into_iter()
                .for_each(|report| objects.deliver(report));
        }
        result
    }
}
