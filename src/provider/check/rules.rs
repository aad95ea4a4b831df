//! The rules, each with its remedy. The adapter has two more, about retries that never end.

use crate::efa::PinnedPages;

pub struct Rule {
    pub broken: &'static str,
    pub remedy: &'static str,
}

macro_rules! rules {
    ($($name:ident: $broken:expr, $remedy:expr;)+) => {
        $(pub const $name: &Rule = &Rule { broken: $broken, remedy: $remedy };)+
    };
}

rules! {
    SOURCE_CHANGED: "its source buffer was changed or freed before its completion was read",
        "leave the buffer be until this operation's own completion, or send it with FI_INJECT";
    CONTEXT_IN_USE: "its context is in use by an operation in flight, and under FI_CONTEXT2 the provider writes there",
        "give each operation a struct fi_context2 of its own, until its completion is read";
    RECEIVES_OVERLAP: "its buffer overlaps that of a receive in flight",
        "give each receive a buffer of its own, and post it again only after reading its completion";
    DESCRIPTOR_MISSING: "it has no descriptor, which FI_MR_LOCAL requires",
        "register the buffer, and pass fi_mr_desc of the region";
    DESCRIPTOR_STALE: "its descriptor is not that of an open memory region of this domain",
        "pass fi_mr_desc of a region that is open, and forget descriptors when their regions close";
    DESCRIPTOR_SHORT: "its descriptor's memory region does not cover the buffer",
        "register the whole buffer, and again when it grows or moves";
    DESCRIPTOR_READ_ONLY: "its descriptor's memory region lacks the right to be written",
        "register the buffer with FI_RECV for a receive, or FI_READ for a read";
    STALE_PAGES: PinnedPages::STALE, PinnedPages::REMEDY;
    MR_CLOSED: "its memory region was closed while it was in flight",
        "read the operation's completion, or close the endpoint, before closing the region";
    REMOTE_KEY: "the target has no open memory region with that key, range and right",
        "use the target's virtual address and its fi_mr_key, of a region that has FI_REMOTE_READ or FI_REMOTE_WRITE, is of the domain of the endpoint that is addressed, and stays open";
    WIDE_DATA: "its CQ data is wider than the 32 bits that EFA carries",
        "keep to domain_attr->cq_data_size, and put the rest in the payload";
    BATCH_OPEN: "it has FI_MORE, and no post without that flag followed, so the device would never start it",
        "leave FI_MORE off the last post before a wait or a close";
    NOT_INSERTED: "the target of this RDMA has not inserted the initiator's address",
        "have the target call fi_av_insert for the initiator before it gives out its key";
    CQ_OVERFLOW: "the device's CQ would overflow",
        "open the CQ with room for all that can complete between reads, or read it more often";
    THREADS: "another thread is in such a call on the same domain, which is FI_THREAD_DOMAIN and so has no lock",
        "ask fi_getinfo for FI_THREAD_SAFE, or hold one lock of your own around all of a domain's calls";
    LEAK: "objects that were opened from it are still open",
        "close endpoints first, then regions, CQs, counters and AVs, then the domain, then the fabric";
}
