//! The rules about memory regions and their descriptors.

use super::flight::Post;
use super::{Tracker, rules};
use crate::efa::{Access, PinnedPages, Sgl};
use crate::os::Span;
use crate::provider::abi::constants::{FI_INJECT, FI_SEND};

impl Tracker {
    pub fn mr_opened(&mut self, key: u32, span: Span<'static>, access: Access) {
        if self.context.is_checking() {
            self.regions.insert(key, (span, access, PinnedPages::of(span)));
        }
    }

    pub fn mr_closed(&mut self, key: u32) {
        self.regions.remove(&key);
        for ticket in self.flights.users_of(key) {
            self.flights.all.entry(ticket).and_modify(|flight| flight.is_orphan = true);
            let post = &self.flights.all[&ticket].post;
            // An operation with no completion may be over, and a program that is shutting down may leave
            // receives posted. Those are judged by what happens next.
            match (post.is_silent(), post.is_receive()) {
                (true, _) => {}
                (false, true) => drop(self.orphans.insert(post.qpn, ticket)),
                (false, false) => self.blame(post, rules::MR_CLOSED),
            }
        }
    }

    pub(super) fn check_descriptors(&mut self, post: &Post) {
        if let Some(orphan) = self.orphans.remove(&post.qpn).and_then(|ticket| self.flights.all.get(&ticket))
        {
            self.blame(&orphan.post, rules::MR_CLOSED);
        }
        if post.flags & FI_INJECT != 0 {
            return;
        }
        let is_inline = post.kind & FI_SEND != 0 && post.sgl.len() <= self.context.profile.max_inline;
        for (buffer, key) in post.sgl.entries() {
            let Some((region, access, pages)) = self.regions.get(&key) else {
                if key != Sgl::UNKEYED {
                    self.blame(post, rules::DESCRIPTOR_STALE);
                } else if post.is_direct && !is_inline {
                    self.blame(post, rules::DESCRIPTOR_MISSING);
                }
                continue;
            };
            if region.get(buffer.addr().wrapping_sub(region.addr()) as usize, buffer.len()).is_none() {
                let what = format_args!(
                    " (the region is {} bytes at {:#x})",
                    region.len(),
                    crate::os::gpu::as_given(region.addr())
                );
                self.blame_with(post, &what, rules::DESCRIPTOR_SHORT);
            } else if post.fills() && !access.contains(Access::LOCAL_WRITE) {
                self.blame(post, rules::DESCRIPTOR_READ_ONLY);
            } else if pages.are_stale(buffer) {
                self.blame(post, rules::STALE_PAGES);
            }
        }
    }
}
