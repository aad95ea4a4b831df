//! Where an endpoint's completions go.

use slab::Slab;

use super::abi::*;
use super::av::Av;
use super::check::Tracker;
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
    /// There is one if misuse is checked for, or operations are traced.
    pub tracker: Option<Box<Tracker>>,
}

#[derive(Default)]
pub struct Bindings {
    pub av: Option<usize>,
    pub tx_cq: Option<usize>,
    pub rx_cq: Option<usize>,
    pub cntrs: [Option<usize>; COUNTED.len()],
    /// `FI_SOURCE`: completions name the sender.
    pub sources: bool,
    /// The completion flags of the operations that a counter or the tracker must hear of.
    pub heeded: u64,
    pub qpn: u16,
}

pub struct Outlets<'a> {
    pub objects: &'a mut Bindable,
    pub bindings: &'a Bindings,
}

/// The end of an operation, on its way to a CQ and a counter.
#[derive(Clone, Copy)]
pub struct Ending {
    pub completion: Completion,
    pub failure: Option<Failure>,
    pub qpn: u16,
    pub cq: Option<usize>,
    pub cntr: Option<usize>,
}

impl Bindable {
    #[inline(never)]
    pub fn deliver(&mut self, ending: Ending) {
        let ending = match &mut self.tracker {
            Some(tracker) => tracker.ended(ending),
            None => Some(ending),
        };
        let Some(Ending { completion, failure, cq, cntr, .. }) = ending else { return };
        cntr.inspect(|cntr| self.cntrs[*cntr].change(failure.is_some(), |count| count.wrapping_add(1)));
        cq.inspect(|cq| self.cqs[*cq].push(completion, failure));
    }
}

impl Bindings {
    /// The counter for an operation with these completion flags.
    #[inline(always)]
    pub fn cntr(&self, kind: u64) -> Option<usize> {
        // The six flags are neighbouring bits.
        *self.cntrs.get((kind >> FI_READ.trailing_zeros()).trailing_zeros() as usize)?
    }
}

impl Outlets<'_> {
    /// Counts an inject.
    #[inline(always)]
    pub fn count(&mut self, kind: u64) {
        if let Some(cntr) = self.bindings.cntr(kind) {
            self.objects.cntrs[cntr].change(false, |count| count.wrapping_add(1));
        }
    }

    #[inline(always)]
    pub fn sent(&mut self, receipt: Receipt, len: usize, failure: Option<Failure>) {
        let completion = Completion { entry: receipt.entry(len), src: FI_ADDR_NOTAVAIL };
        let is_reported = receipt.wanted || failure.is_some();
        if receipt.kind & self.bindings.heeded != 0 {
            self.heed(completion, failure, self.bindings.tx_cq.filter(|_| is_reported));
        } else if let (true, Some(cq)) = (is_reported, self.bindings.tx_cq) {
            self.objects.cqs[cq].push(completion, failure);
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
        let is_reported = wanted || failure.is_some();
        if entry.flags & self.bindings.heeded != 0 {
            let completion = Completion { entry, src: self.source(src) };
            self.heed(completion, failure, self.bindings.rx_cq.filter(|_| is_reported));
        } else if is_reported {
            self.report(entry, src, failure);
        }
    }

    #[inline(always)]
    fn heed(&mut self, completion: Completion, failure: Option<Failure>, cq: Option<usize>) {
        std::hint::cold_path();
        let (qpn, cntr) = (self.bindings.qpn, self.bindings.cntr(completion.entry.flags));
        self.objects.deliver(Ending { completion, failure, qpn, cq, cntr });
    }

    #[inline(always)]
    fn source(&self, src: Option<Addr>) -> u64 {
        match (self.bindings.sources, self.bindings.av, src) {
            (true, Some(av), Some(src)) => self.objects.avs[av].find(src),
            _ => FI_ADDR_NOTAVAIL,
        }
    }

    /// An entry in the receive CQ, which no counter counts.
    #[inline(always)]
    pub fn report(&mut self, entry: fi_cq_tagged_entry, src: Option<Addr>, failure: Option<Failure>) {
        let Some(cq) = self.bindings.rx_cq else { return };
        let src = self.source(src);
        self.objects.cqs[cq].push(Completion { entry, src }, failure);
    }

    /// A peer's write with CQ data has landed, and may have used a receive.
    pub fn written(&mut self, used: Option<Receipt>, wc: &Wc) {
        let (context, stamp) = used.map_or((0, 0), |used| (used.context, used.kind & !(FI_MSG | FI_RECV)));
        let entry = Receipt { context, kind: stamp | FI_RMA | FI_REMOTE_WRITE, wanted: true }.entry(wc.len);
        self.received(with_data(entry, wc.imm), true, Some(wc.peer), None);
    }
}
