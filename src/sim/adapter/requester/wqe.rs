//! Work queue entries (WQEs): the requests that could not simply be handed to a link, from post to completion.

use std::sync::Arc;

use serde_json::{Value, json};
use slab::Slab;

use crate::os::View;
use crate::os::stack::CallSite;
use crate::sim::adapter::events::{Event, Events};
use crate::sim::faults::{FaultScript, OpIndex};
use crate::sim::host::Counters;
use crate::sim::keys::{KeyCache, Pin};
use crate::sim::link::{Buffers, Fragment, FragmentFlags, Payload, Room, WqeRange};
use crate::sim::trace::{TraceEvent, TraceFile};
use crate::sim::work::{Addr, Op, Remote, Route, SendWr, Sgl, Status, Wc, WcKind, WrFlags};

/// What a request carries under faults or tracing.
pub struct FaultState {
    pub index: OpIndex,
    pub script: FaultScript,
    /// Only its completion is still to come.
    pub has_landed: bool,
}

pub struct Wqe {
    pub wr_id: u64,
    pub op: Op,
    pub flags: WrFlags,
    pub imm: Option<u32>,
    pub remote: Remote,
    pub total: usize,
    /// The start of the payload, copied at the post. `local` holds the rest.
    pub copied: Vec<u8>,
    pub local: Sgl,
    pub route: Route,
    pub dest: Addr,
    /// Sorts a route's requests as they were posted: the link's position then, and a serial number.
    pub order: (u64, u64),
    pub status: Status,
    /// How many of its ranges are waiting or in flight.
    pub ranges: u32,
    /// The target has yet to get a write's immediate data.
    pub owes_imm: bool,
    pub rnr_tries: u8,
    /// Not even failure is reported.
    pub silent: bool,
    /// Where it was posted, if a report may have to say so.
    pub site: Option<CallSite>,
    pub faults: Option<Box<FaultState>>,
}

impl Wqe {
    #[inline]
    pub fn new(wr: &SendWr, route: Route, dest: Addr, position: u64) -> Self {
        Self {
            wr_id: wr.wr_id,
            op: wr.op,
            flags: wr.flags,
            imm: wr.imm,
            remote: wr.remote,
            total: wr.head.len() + wr.local.len(),
            copied: Vec::new(),
            local: Sgl::EMPTY,
            route,
            dest,
            order: (position, 0),
            status: Status::Ok,
            ranges: 1,
            owes_imm: wr.op == Op::Write && wr.imm.is_some(),
            rnr_tries: 0,
            silent: false,
            site: None,
            faults: None,
        }
    }

    /// Holds on to the payload: by copy if the caller may reuse it, and else by reference.
    pub fn keep(&mut self, payload: Payload) {
        self.copied = payload.copied.to_vec();
        match self.op {
            Op::Send | Op::Write if self.flags.contains(WrFlags::INLINE) => {
                payload.local.append_to(&mut self.copied)
            }
            _ => self.local = payload.local.clone(),
        }
    }

    pub fn name(&self) -> &'static str {
        match self.op {
            Op::Send => "send",
            Op::Write => "write",
            Op::Read => "read",
        }
    }

    pub fn has_landed(&self) -> bool {
        self.faults.as_ref().is_some_and(|faults| faults.has_landed)
    }

    pub fn payload(&self) -> Payload<'_> {
        Payload { copied: &self.copied, local: &self.local }
    }

    /// The range that has no bytes, and gives the target a write's immediate data after they landed.
    pub fn immediate(&self, index: usize) -> WqeRange {
        WqeRange { wqe: index, offset: self.total, len: 0 }
    }

    pub fn carries_imm(&self, len: usize) -> bool {
        self.imm.is_some() && (self.op == Op::Send || len == self.total || len == 0)
    }

    pub fn fragment(&self, range: WqeRange) -> Fragment {
        Fragment {
            op: self.op,
            flags: FragmentFlags::new(self.flags, self.carries_imm(range.len)),
            imm: self.imm.unwrap_or(0),
            // A send's serial number tells its fragments from another's.
            remote: if self.op == Op::Send {
                Remote { addr: 0, rkey: self.order.1 as u32 }
            } else {
                self.remote
            },
            total: self.total,
            offset: range.offset,
            len: range.len,
        }
    }
}

pub struct Wqes {
    pub slab: Slab<Wqe>,
    pub counters: Counters,
    pub trace: Option<Arc<TraceFile>>,
    inserted: u64,
    /// How many requests links hold whole, with no WQE, and will report an outcome for.
    pub in_links: usize,
    pub ended: u64,
}

impl Wqes {
    /// A request that its link took whole has succeeded.
    #[inline(always)]
    pub fn end_in_link(&mut self) {
        (self.in_links, self.ended) = (self.in_links - 1, self.ended + 1);
    }

    pub fn new(counters: Counters, trace: Option<Arc<TraceFile>>) -> Self {
        Self { slab: Slab::new(), counters, trace, inserted: 0, in_links: 0, ended: 0 }
    }

    #[inline]
    pub fn insert(&mut self, mut wqe: Wqe) -> usize {
        self.inserted += 1;
        wqe.order.1 = self.inserted;
        self.slab.insert(wqe)
    }

    #[inline]
    pub fn end(&mut self, index: usize, events: &mut Events) {
        self.ended += 1;
        if self.slab[index].faults.is_some() {
            self.trace(index, 'e', |wqe, _| json!({"status": wqe.status as u8}));
        }
        self.report(&self.slab[index], events);
        self.slab.remove(index);
    }

    /// Ends a WQE in the trace only, since its request is to be posted anew.
    pub fn take(&mut self, index: usize, status: Status) -> Wqe {
        self.trace(index, 'e', |_, _| json!({"status": status as u8}));
        self.slab.remove(index)
    }

    #[inline]
    pub fn report(&self, wqe: &Wqe, events: &mut Events) {
        self.counters.completed(wqe.op, self.counters.profile.packets(wqe.total), wqe.total, wqe.status);
        if wqe.flags.contains(WrFlags::SIGNALED) || !(wqe.status.is_ok() || wqe.silent) {
            let Wqe { wr_id, status, total: len, dest: peer, .. } = *wqe;
            events.push(Event::Done(Wc {
                wr_id,
                kind: WcKind::Sent(wqe.op, wqe.route),
                status,
                len,
                imm: None,
                peer,
            }));
        }
    }

    /// Adds an event about a WQE to the trace, if there is one.
    #[cold]
    pub fn trace(&self, wqe: usize, phase: char, args: impl FnOnce(&Wqe, OpIndex) -> Value) {
        let (wqe, qpn) = (&self.slab[wqe], self.counters.qpn);
        let (Some(trace), Some(FaultState { index, .. })) = (&self.trace, wqe.faults.as_deref()) else {
            return;
        };
        let (category, id) = match *index {
            OpIndex { is_control: true, n } => ("upkeep", format!("{qpn}.upkeep{n}")),
            OpIndex { n, .. } => ("op", format!("{qpn}.{n}")),
        };
        trace.write(TraceEvent { phase, category, name: wqe.name(), qpn, id, args: args(wqe, *index) });
    }
}

/// The buffers of the WQEs. The MRs of those that it touches stay pinned while it lives.
pub struct WqeBuffers<'a> {
    wqes: &'a Wqes,
    keys: &'a mut KeyCache,
    last_pinned: Option<usize>,
    pins: Vec<Pin>,
}

impl<'a> WqeBuffers<'a> {
    #[inline(always)]
    pub fn new(wqes: &'a Wqes, keys: &'a mut KeyCache) -> Self {
        Self { wqes, keys, last_pinned: None, pins: Vec::new() }
    }

    #[inline]
    fn open(&mut self, index: usize) -> Result<&'a Wqe, Status> {
        let wqe = &self.wqes.slab[index];
        if wqe.local.may_have_keys() && self.last_pinned != Some(index) {
            self.pins.extend(self.keys.pin(&wqe.local, wqe.op.local_right())?.into_iter().flatten());
            self.last_pinned = Some(index);
        }
        Ok(wqe)
    }
}

impl Buffers for WqeBuffers<'_> {
    #[inline]
    fn fetch(&mut self, WqeRange { wqe, offset, len }: WqeRange, room: Room) -> Status {
        let fetched = self.open(wqe).map(|wqe| {
            let copied = wqe.copied.len().saturating_sub(offset).min(len);
            let rest = wqe.local.first().get(offset.saturating_sub(wqe.copied.len()), len - copied);
            let gathered = rest.filter(|span| room.would_gather(span.len()));
            wqe.payload().gather(offset, room.span.slice(0, if gathered.is_some() { copied } else { len }));
            match gathered {
                Some(span) => room.gather(span),
                None => wqe.local.first().prefetch_after(offset, len),
            }
        });
        fetched.err().unwrap_or_default()
    }

    fn store(&mut self, WqeRange { wqe, offset, len }: WqeRange, data: View) -> Status {
        let stored = self.open(wqe).map(|wqe| {
            wqe.local.first().prefetch_after(offset, len);
            wqe.local.scatter(offset, data)
        });
        stored.err().unwrap_or_default()
    }
}
