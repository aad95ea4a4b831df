//! What follows from a device pinning pages, where softefa only notes addresses: the pages are counted, and stay
//! the same when the program maps others in their place.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::context::Context;
use crate::error::Result;
use crate::os::{Span, pages};
use crate::sim::Misuse;

const HUGE_PAGE: usize = 2 << 20;
/// Below this, an MR's page size is not worth finding out.
const LARGE: usize = 8 * HUGE_PAGE;

/// An MR's share of the device's page entries.
pub struct PageEntries(Arc<Context>, usize);

impl PageEntries {
    /// `None` if neither the checker nor strictness asks for a count.
    pub fn take(context: &Arc<Context>, span: Span, is_device: bool) -> Result<Option<Self>> {
        if !(context.is_checking() || context.is_strict) {
            return Ok(None);
        }
        let is_huge = is_device || (span.len() >= LARGE && pages::may_be_huge(span));
        let page = if is_huge { HUGE_PAGE } else { rustix::param::page_size() };
        let count = (span.addr() as usize % page + span.len()).div_ceil(page);
        let (total, entries) =
            (context.pages.fetch_add(count, Ordering::Relaxed) + count, Self(context.clone(), count));
        if total > context.profile.max_pages {
            let error = err!(
                libc::ENOMEM,
                "a registration of {} bytes, which makes {total} pages in all",
                span.len()
            );
            context.grave_misuse(Misuse {
                operation: &error,
                qpn: None,
                posted: None,
                rule: "the device has about 24 million page entries for all its memory regions, and they are used up",
                remedy: "register each buffer once, close regions that are not needed, or use huge pages",
            });
            if context.is_strict {
                return Err(error);
            }
        }
        Ok(Some(entries))
    }
}

impl Drop for PageEntries {
    fn drop(&mut self) {
        self.0.pages.fetch_sub(self.1, Ordering::Relaxed);
    }
}

/// The mappings that lay under an MR when it was registered.
#[derive(Clone, Copy)]
pub struct PinnedPages(Option<usize>);

impl PinnedPages {
    pub const STALE: &str = "its buffer has been unmapped and mapped anew since its registration, so the device would use the old pages";
    pub const REMEDY: &str =
        "close the region when its memory is freed or unmapped, and register the new memory";

    pub fn of(span: Span) -> Self {
        Self(pages::generation(span))
    }

    /// Whether a buffer within the MR is known to lie in a newer mapping.
    pub fn are_stale(self, buffer: Span) -> bool {
        self.0.is_some_and(|then| pages::generation(buffer).is_some_and(|now| now > then))
    }
}
