//! The misuse checker's rules for verbs.
//!
//! Work is in flight until the program has polled its completion, or has had news that may tell of its arrival: AWS's
//! provider frees a source when the peer's receipt comes, which may be before the send completes.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::efa::findings::{self, Watched};
use crate::efa::shared::{Completion, Opcode, Request};
use crate::efa::{Context, Misuse, Mr, Op, PinnedPages, Posted, Sample, Sgl, Status};

/// A longer source is only sampled.
const LONGEST_COPY: usize = 16 << 10;

/// What is wrong, and the remedy.
type Rule = (&'static str, &'static str);

const SOURCE_CHANGED: Rule = (
    "its source buffer was changed or freed before its completion was polled",
    "leave the buffer be until this request's own completion, or send it inline",
);
const RECEIVES_OVERLAP: Rule =
    ("it overlaps a receive that is in flight", "give each receive bytes of its own");
const MR_GONE: Rule = (
    "its MR was deregistered before its completion was polled",
    "poll the completion, or destroy the QP, first",
);
const BAD_LKEY: Rule = (
    "its lkey is stale, or its MR does not cover the buffer or may not be written",
    "keep an MR of the same PD over the whole buffer, with IBV_ACCESS_LOCAL_WRITE for a receive or a read",
);
const BAD_RKEY: Rule = (
    "the target refused its rkey, range or access",
    "use the target's rkey, and an address within its MR; keep that MR, with the remote right, until the completion",
);
const NO_AH_AT_TARGET: Rule = (
    "the target has no AH for this device, which RDMA on EFA needs",
    "create it there before the first read or write",
);
const NO_AH: Rule = ("it names no AH that exists", "call ibv_wr_set_ud_addr for each request, RDMA too");
const OVERFLOW: Rule = (
    "it has overflowed",
    "give it room for all the work that its QPs can have, and for peers' unsolicited writes",
);
const UNACKED: Rule = (
    "it waits for events that were never acknowledged",
    "call ibv_ack_cq_events for each that ibv_get_cq_event gave",
);

struct Work {
    posted: Posted,
    qpn: u16,
    /// `None` for a receive.
    op: Option<Op>,
    sgl: Sgl,
    source: Sample,
}

#[derive(Default)]
struct InFlight {
    /// By the ticket that the adapter has in place of the `wr_id`.
    work: BTreeMap<u64, Work>,
    /// Where each receive's first buffer would end with no prefix, by its start and its ticket.
    receives: BTreeMap<(u64, u64), u64>,
    tickets: u64,
    /// Requests with a ticket up to this one were posted before the latest news from a peer.
    answered: u64,
}

impl InFlight {
    fn add(&mut self, work: Work) -> u64 {
        self.tickets += 1;
        self.work.insert(self.tickets, work);
        self.tickets
    }

    fn unanswered(&self) -> impl Iterator<Item = &Work> {
        self.work.range(self.answered + 1..).map(|(_, work)| work)
    }

    fn remove(&mut self, ticket: u64) -> Option<Work> {
        self.work.remove(&ticket).inspect(|work| _ = self.receives.remove(&(work.sgl.first().addr(), ticket)))
    }
}

pub struct Tracker {
    context: Arc<Context>,
    in_flight: Mutex<InFlight>,
    /// By the MR's key.
    pinned: Mutex<BTreeMap<u32, PinnedPages>>,
}

impl Watched for Tracker {
    fn pending(&self) -> Vec<(u16, Posted)> {
        self.in_flight.lock().work.values().map(|work| (work.qpn, work.posted)).collect()
    }
}

impl Tracker {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        let tracker = Arc::new(Self { context, in_flight: Mutex::default(), pinned: Mutex::default() });
        findings::watch(Arc::downgrade(&tracker) as _);
        tracker
    }

    fn report(&self, operation: &dyn fmt::Display, work: Option<&Work>, (rule, remedy): Rule) {
        let (qpn, posted) = work.map(|work| (work.qpn, work.posted.site)).unzip();
        self.context.misuse(Misuse { operation, qpn, posted, rule, remedy });
    }

    fn blame(&self, work: &Work, rule: Rule) {
        self.report(&work.posted, Some(work), rule);
    }

    /// Gives the ticket, which has replaced the request's `wr_id`.
    pub fn posting_send(&self, qpn: u16, request: &mut Request) -> u64 {
        let (posted, Request { op, local, .. }) = (request.describe(), &*request);
        let op = *op;
        let is_stale =
            |(buffer, key)| self.pinned.lock().get(&key).is_some_and(|pages| pages.are_stale(buffer));
        let source = if op == Op::Read { Sample::default() } else { Sample::take(local, LONGEST_COPY) };
        let work = Work { posted, qpn, op: Some(op), sgl: local.clone(), source };
        if local.entries().any(is_stale) {
            self.blame(&work, (PinnedPages::STALE, PinnedPages::REMEDY));
        }
        request.wr_id = self.in_flight.lock().add(work);
        request.wr_id
    }

    /// Receives that start at one address are allowed, as benchmarks throw their messages away so. The adapter writes
    /// nothing to the first `prefix` bytes.
    pub fn posting_recv(&self, qpn: u16, posted: Posted, sgl: &Sgl, prefix: usize) -> u64 {
        let (mut in_flight, first) = (self.in_flight.lock(), sgl.first());
        let (start, end) = (first.addr(), first.addr() + first.len().saturating_sub(prefix) as u64);
        let work = Work { posted, qpn, op: None, sgl: sgl.clone(), source: Sample::default() };
        let before =
            in_flight.receives.range(..(start, 0)).next_back().is_some_and(|(_, ends)| *ends > start);
        let after =
            in_flight.receives.range((start + 1, 0)..).next().is_some_and(|((starts, _), _)| *starts < end);
        if start < end && (before || after) {
            self.blame(&work, RECEIVES_OVERLAP);
        }
        let ticket = in_flight.add(work);
        in_flight.receives.extend((start < end).then_some(((start, ticket), end)));
        ticket
    }

    pub fn refused(&self, tickets: &[u64]) {
        let mut in_flight = self.in_flight.lock();
        tickets.iter().for_each(|ticket| _ = in_flight.remove(*ticket));
    }

    /// The queue pair's work will have no completions.
    pub fn forget(&self, qpn: u16) {
        let its = Vec::from_iter(
            self.in_flight.lock().work.iter().filter(|(_, work)| work.qpn == qpn).map(|(ticket, _)| *ticket),
        );
        self.refused(&its);
    }

    /// Puts the program's `wr_id` back.
    pub fn polled(&self, completion: &mut Completion) {
        let mut in_flight = self.in_flight.lock();
        if !matches!(completion.opcode, Opcode::Sent(Op::Send | Op::Write)) {
            in_flight.unanswered().for_each(|work| self.check_source(work));
            in_flight.answered = in_flight.tickets;
        }
        let (ticket, is_posted) =
            (completion.wr_id, completion.opcode != Opcode::Written { unsolicited: true });
        let Some(work) = is_posted.then(|| in_flight.remove(ticket)).flatten() else { return };
        completion.wr_id = work.posted.context.1;
        if !completion.status.is_ok() {
            findings::failed(work.qpn, (&work.posted, Some(work.posted.site)), completion.status, "");
        }
        match completion.status {
            Status::InvalidLkey => self.blame(&work, BAD_LKEY),
            Status::InvalidAh => self.blame(&work, NO_AH),
            Status::BadAddress => self.blame(&work, BAD_RKEY),
            Status::UnknownPeer => self.blame(&work, NO_AH_AT_TARGET),
            _ if ticket > in_flight.answered => self.check_source(&work),
            _ => {}
        }
    }

    fn check_source(&self, work: &Work) {
        if let Some(at) = work.source.first_change() {
            self.report(&format_args!("{} (at byte {at})", work.posted), Some(work), SOURCE_CHANGED);
        }
    }

    pub fn registered(&self, mr: &Mr) {
        self.pinned.lock().insert(mr.key(), PinnedPages::of(mr.span()));
    }

    /// A receive may lose its MR, as long as no message meets it.
    pub fn deregistering(&self, key: u32) {
        self.pinned.lock().remove(&key);
        let uses_it = |work: &&Work| work.op.is_some() && work.sgl.entries().any(|(_, its)| its == key);
        self.in_flight.lock().unanswered().find(uses_it).inspect(|work| self.blame(work, MR_GONE));
    }

    pub fn overflowed(&self, size: usize) {
        self.report(&format_args!("a CQ of {size} entries"), None, OVERFLOW);
    }

    pub fn awaits_acks(&self) {
        self.report(&"ibv_destroy_cq", None, UNACKED);
    }
}
