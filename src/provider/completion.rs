//! Where an endpoint's completions go.

use std::ffi::CString;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use slab::Slab;

use super::abi::constants::{
    FI_ADDR_NOTAVAIL, FI_MSG, FI_MULTI_RECV, FI_READ, FI_RECV, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_RMA,
    FI_SEND, FI_WRITE,
};
use super::abi::structs::fi_cq_tagged_entry;
use super::av::Av;
use super::aws::entries;
use super::check::Tracker;
use super::cntr::Cntr;
use super::cq::{Completion, Entry, Failure, Report};
use super::info::Flavor;
use super::request::{Tx, UserOp, with_data};
use crate::efa::{Addr, Cq, Wc};

/// The flags that a counter can be bound for, in the order of `Bindings::cntrs`.
pub const COUNTED: [u64; 6] = [FI_READ, FI_WRITE, FI_RECV, FI_SEND, FI_REMOTE_READ, FI_REMOTE_WRITE];

/// A CQ. It grows as needed, so a small one loses nothing.
pub struct BoundCq {
    pub queue: Cq<Entry>,
    /// The endpoints that reading it advances.
    pub eps: Vec<usize>,
    /// Its format, while AWS's provider would have the program read the device's own CQ.
    pub bypass: Option<u32>,
    /// What the last error entry's `err_data` points at, if the program gave no buffer.
    pub err_data: CString,
}

pub struct BoundCntr {
    pub cntr: Arc<Cntr>,
    /// Strict endpoints that were enabled before it was bound. As on EFA, reading it does not run them. A wait makes them `eps`.
    pub late_eps: Vec<usize>,
    pub eps: Vec<usize>,
}

/// Among an operation's completion flags: its context is the number of a `Record`.
pub const RECORDED: u64 = 1 << 31;

/// The entry of a transmission that ends in several parts, or has more fields than the protocols keep.
pub struct Record {
    entry: fi_cq_tagged_entry,
    pub parts: usize,
    failure: Option<Failure>,
    pub qpn: u16,
}

/// A domain's objects that endpoints bind to.
#[derive(Default)]
pub struct Objects {
    pub avs: Slab<Av>,
    pub cqs: Slab<BoundCq>,
    pub cntrs: Slab<BoundCntr>,
    /// Some has been registered in the domain.
    pub has_device_memory: bool,
    pub records: Slab<Record>,
    /// The keys of MRs that peers may read only by RDMA.
    pub send_buffers: FxHashSet<u32>,
    /// There is one if misuse is checked for, or operations are traced.
    pub tracker: Option<Box<Tracker>>,
}

#[derive(Clone, Copy, Default)]
pub struct Bindings {
    pub av: Option<usize>,
    pub tx_cq: Option<usize>,
    pub rx_cq: Option<usize>,
    pub cntrs: [Option<usize>; COUNTED.len()],
    /// `FI_SOURCE`: completions name the sender.
    pub sources: bool,
    pub is_rx_selective: bool,
    /// The completion flags of the operations that a counter or the tracker must hear of.
    pub watched: u64,
    /// Set for a strict endpoint.
    pub strict: Option<Flavor>,
    pub qpn: u16,
}

/// One endpoint's way to its CQs and counters.
pub struct Reporter<'a> {
    pub objects: &'a mut Objects,
    pub bindings: &'a Bindings,
}

impl Objects {
    /// Has a transmission end with this entry, unless it has a record already.
    pub fn record(&mut self, entry: fi_cq_tagged_entry, qpn: u16, tx: &mut Tx) -> &mut Record {
        if tx.kind & RECORDED == 0 {
            (tx.kind, tx.context) =
                (tx.kind | RECORDED, self.records.insert(Record { entry, parts: 1, failure: None, qpn }));
        }
        &mut self.records[tx.context]
    }

    /// `report` names a CQ even if it is not to go there.
    #[inline(never)]
    #[cold]
    fn end(&mut self, mut report: Report, is_wanted: bool, strict: Option<Flavor>) {
        if report.completion.entry.flags & RECORDED != 0 {
            let index = report.completion.entry.op_context;
            let record = &mut self.records[index];
            (record.parts, record.failure) = (record.parts - 1, record.failure.or(report.failure));
            if record.parts > 0 {
                return;
            }
            Record { entry: report.completion.entry, failure: report.failure, .. } =
                self.records.remove(index);
        }
        report.completion.entry.buf = crate::os::gpu::as_given(report.completion.entry.buf);
        match strict {
            Some(Flavor::Rdm) => entries::shape(&mut report),
            Some(_) => {
                let format = report.cq.and_then(|cq| self.cqs[cq].bypass);
                entries::shape_direct(&mut report, is_wanted, format);
            }
            None => {}
        }
        self.deliver(Report { cq: report.cq.filter(|_| is_wanted || report.failure.is_some()), ..report });
    }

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
        if user_op.kind & (self.bindings.watched | RECORDED) != 0 {
            self.report_watched(completion, failure, self.bindings.tx_cq, user_op.wanted);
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
            self.report_watched(completion, failure, self.bindings.rx_cq, wanted);
        } else if is_reported {
            self.report(entry, src, failure);
        }
    }

    #[inline(always)]
    fn report_watched(
        &mut self,
        completion: Completion,
        failure: Option<Failure>,
        cq: Option<usize>,
        is_wanted: bool,
    ) {
        let (qpn, cntr) = (self.bindings.qpn, self.bindings.cntr(completion.entry.flags));
        self.objects.end(Report { completion, failure, qpn, cq, cntr }, is_wanted, self.bindings.strict);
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

    /// The end of a message, which may have been the last for a multi-receive buffer. AWS's provider gives the buffer
    /// back in an entry of its own.
    #[inline(always)]
    pub fn filled(
        &mut self,
        user_op: UserOp,
        entry: fi_cq_tagged_entry,
        src: Addr,
        failure: Option<Failure>,
        is_last: bool,
    ) {
        let is_apart = is_last && self.bindings.strict.is_some();
        let flags = entry.flags | if is_last && !is_apart { FI_MULTI_RECV } else { 0 };
        self.received(
            fi_cq_tagged_entry { flags, ..entry },
            user_op.wanted || flags != entry.flags,
            Some(src),
            failure,
        );
        if is_apart {
            let kind = user_op.kind & !(FI_MSG | FI_RECV) | FI_MULTI_RECV;
            self.received(UserOp { kind, ..user_op }.entry(0), true, None, None);
        }
    }

    /// A peer's write with CQ data has landed, and may have used a receive.
    pub fn written(&mut self, used: Option<UserOp>, wc: &Wc) {
        let (context, ticket) = used.map_or((0, 0), |used| (used.context, used.kind & !(FI_MSG | FI_RECV)));
        let context =
            if self.bindings.strict.is_none() || used.is_some_and(|used| used.wanted) { context } else { 0 };
        let entry = UserOp { context, kind: ticket | FI_RMA | FI_REMOTE_WRITE, wanted: true }.entry(wc.len);
        self.received(with_data(entry, wc.imm.map(u64::from)), true, Some(wc.peer), None);
    }
}
