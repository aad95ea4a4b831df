//! Where an endpoint's completions go.

use std::ffi::CString;
use std::sync::Arc;

use slab::Slab;

use super::abi::constants::{
    FI_ADDR_NOTAVAIL, FI_MSG, FI_READ, FI_RECV, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_RMA, FI_SEND, FI_WRITE,
};
use super::abi::structs::fi_cq_tagged_entry;
use super::av::Av;
use super::check::Tracker;
use super::cntr::Cntr;
use super::cq::{Completion, Entry, Failure, Report};
use super::request::{UserOp, with_data};
use crate::efa::{Addr, Cq, Wc};

/// The flags that a counter can be bound for, in the order of `Bindings::cntrs`.
pub const COUNTED: [u64; 6] = [FI_READ, FI_WRITE, FI_RECV, FI_SEND, FI_REMOTE_READ, FI_REMOTE_WRITE];

/// A CQ. It grows as needed, so a small one loses nothing.
pub struct BoundCq {
    pub queue: Cq<Entry>,
    /// The endpoints that reading it advances.
    pub eps: Vec<usize>,
    /// What the last error entry's `err_data` points at, if the program gave no buffer.
    pub err_data: CString,
}

pub struct BoundCntr {
    pub cntr: Arc<Cntr>,
    pub eps: Vec<usize>,
}

/// A domain's objects that endpoints bind to.
#[derive(Default)]
pub struct Objects {
    pub avs: Slab<Av>,
    pub cqs: Slab<BoundCq>,
    pub cntrs: Slab<BoundCntr>,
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
    pub watched: u64,
    pub qpn: u16,
}

/// One endpoint's way to its CQs and counters.
pub struct Reporter<'a> {
    pub objects: &'a mut Objects,
    pub bindings: &'a Bindings,
}

impl Objects {
    #[inline(never)]
    pub fn deliver(&mut self, report: Report) {
        let report = match &mut self.tracker {
            Some(tracker) => tracker.ended(report),
            None => Some(report),
        };
        let Some(Report { completion, failure, cq, cntr, .. }) = report else { return };
        cntr.inspect(|cntr| self.cntrs[*cntr].cntr.add(failure.is_some(), 1));
        cq.inspect(|cq| self.cqs[*cq].queue.push((completion, failure.map(Box::new))));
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

impl Reporter<'_> {
    /// Counts an inject.
    #[inline(always)]
    pub fn count(&mut self, kind: u64) {
        if let Some(cntr) = self.bindings.cntr(kind) {
            self.objects.cntrs[cntr].cntr.add(false, 1);
        }
    }

    #[inline(always)]
    pub fn sent(&mut self, user_op: UserOp, len: usize, failure: Option<Failure>) {
        let completion = Completion { entry: user_op.entry(len), src: FI_ADDR_NOTAVAIL };
        let is_reported = user_op.wanted || failure.is_some();
        if user_op.kind & self.bindings.watched != 0 {
            self.report_watched(completion, failure, self.bindings.tx_cq.filter(|_| is_reported));
        } else if let (true, Some(cq)) = (is_reported, self.bindings.tx_cq) {
            self.objects.cqs[cq].queue.push((completion, failure.map(Box::new)));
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
        if entry.flags & self.bindings.watched != 0 {
            let completion = Completion { entry, src: self.source(src) };
            self.report_watched(completion, failure, self.bindings.rx_cq.filter(|_| is_reported));
        } else if is_reported {
            self.report(entry, src, failure);
        }
    }

    #[inline(always)]
    fn report_watched(&mut self, completion: Completion, failure: Option<Failure>, cq: Option<usize>) {
        std::hint::cold_path();
        let (qpn, cntr) = (self.bindings.qpn, self.bindings.cntr(completion.entry.flags));
        self.objects.deliver(Report { completion, failure, qpn, cq, cntr });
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
        self.objects.cqs[cq].queue.push((Completion { entry, src }, failure.map(Box::new)));
    }

    /// A peer's write with CQ data has landed, and may have used a receive.
    pub fn written(&mut self, used: Option<UserOp>, wc: &Wc) {
        let (context, ticket) = used.map_or((0, 0), |used| (used.context, used.kind & !(FI_MSG | FI_RECV)));
        let entry = UserOp { context, kind: ticket | FI_RMA | FI_REMOTE_WRITE, wanted: true }.entry(wc.len);
        self.received(with_data(entry, wc.imm), true, Some(wc.peer), None);
    }
}
