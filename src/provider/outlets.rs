//! Where an endpoint's completions go.

use slab::Slab;

use super::abi::*;
use super::av::Av;
use super::cntr::Cntr;
use super::cq::{Completion, Cq, Failure};
use super::request::{Receipt, with_data};
use crate::efa::{Addr, Wc};

/// The flags that a counter can be bound for, in the order of `Bindings::cntrs`.
pub const COUNTED: [u64; 6] = [FI_READ, FI_WRITE, FI_RECV, FI_SEND, FI_REMOTE_READ, FI_REMOTE_WRITE];

/// A domain's objects that endpoints bind to.
#[derive(Default)]
pub struct Bindable {
    pub avs: Slab<Av>,
    pub cqs: Slab<Cq>,
    pub cntrs: Slab<Cntr>,
}

#[derive(Default)]
pub struct Bindings {
    pub av: Option<usize>,
    pub tx_cq: Option<usize>,
    pub rx_cq: Option<usize>,
    pub cntrs: [Option<usize>; COUNTED.len()],
    /// `FI_SOURCE`: completions name the sender.
    pub sources: bool,
}

pub struct Outlets<'a> {
    pub objects: &'a mut Bindable,
    pub bindings: &'a Bindings,
}

impl Outlets<'_> {
    /// Bumps the counter for an operation with these completion flags.
    #[inline(always)]
    pub fn count(&mut self, kind: u64, failed: bool) {
        // The six flags are neighbouring bits.
        let slot = (kind >> FI_READ.trailing_zeros()).trailing_zeros() as usize;
        if let Some(Some(cntr)) = self.bindings.cntrs.get(slot) {
            self.objects.cntrs[*cntr].change(failed, |count| count.wrapping_add(1));
        }
    }

    #[inline(always)]
    pub fn sent(&mut self, receipt: Receipt, len: usize, failure: Option<Failure>) {
        self.count(receipt.kind, failure.is_some());
        if let (true, Some(cq)) = (receipt.wanted || failure.is_some(), self.bindings.tx_cq) {
            self.objects.cqs[cq]
                .push(Completion { entry: receipt.entry(len), src: FI_ADDR_NOTAVAIL }, failure);
        }
    }

    #[inline(always)]
    pub fn received(
        &mut self,
        entry: fi_cq_tagged_entry,
        wanted: bool,
        src: Option<Addr>,
        failure: Option<Failure>,
    ) {
        self.count(entry.flags, failure.is_some());
        if wanted || failure.is_some() {
            self.report(entry, src, failure);
        }
    }

    /// An entry in the receive CQ, which no counter counts.
    #[inline(always)]
    pub fn report(&mut self, entry: fi_cq_tagged_entry, src: Option<Addr>, failure: Option<Failure>) {
        let Some(cq) = self.bindings.rx_cq else { return };
        let src = match (self.bindings.sources, self.bindings.av, src) {
            (true, Some(av), Some(src)) => self.objects.avs[av].find(src),
            _ => FI_ADDR_NOTAVAIL,
        };
        self.objects.cqs[cq].push(Completion { entry, src }, failure);
    }

    /// A peer's write with CQ data has landed. `context` is that of the receive it used, or 0.
    pub fn written(&mut self, context: usize, wc: &Wc) {
        let entry = Receipt { context, kind: FI_RMA | FI_REMOTE_WRITE, wanted: true }.entry(wc.len);
        self.received(with_data(entry, wc.imm), true, Some(wc.peer), None);
    }
}
