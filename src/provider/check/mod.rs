//! The misuse checker, and the tracking of operations that it shares with the trace.
//!
//! It judges by what the program can know: an operation is in flight from its post until the
//! program has read its completion, or a counter that counts it. One that gets no entry in a CQ is
//! in flight until the adapter ends it.
//!
//! A tracked operation's ticket travels in the upper half of its completion flags, through the protocols and
//! the CQ, and is taken off as the program reads it. So neither needs a field for it.

mod batch;
mod flight;
mod holds;
mod late;
mod regions;
mod rules;
mod ticket;
mod trace;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use serde_json::json;

use super::abi::constants::{
    FI_ATOMIC, FI_DISCARD, FI_MORE, FI_MULTI_RECV, FI_PEEK, FI_READ, FI_RECV, FI_RMA, FI_WRITE,
};
use super::cq::{Completion, Entry, Report};
use super::info::RX_SIZE;
use super::request::QUIET;
use crate::efa::{Access, Context, Cq, Misuse, PinnedPages, Posted, Status, findings};
use crate::os::Span;
use crate::os::stack::CallSite;
use batch::Batch;
pub use flight::Post;
use flight::{Flight, Flights};
pub use late::Hold;
use rules::Rule;
use ticket::ticket_of;
pub use ticket::{Ticket, stamp};

/// Follows the operations of one domain.
pub struct Tracker {
    context: Arc<Context>,
    is_direct: bool,
    flights: Flights,
    regions: FxHashMap<u32, (Span<'static>, Access, PinnedPages)>,
    /// For a QP, a posted receive whose memory region has been closed.
    orphans: FxHashMap<u16, Ticket>,
    /// The open `FI_MORE` batches, by QP and by whether they are of receives.
    batches: FxHashMap<(u16, bool), Batch>,
    /// An unfinished batch has been reported, so completions are no longer held back to find another.
    spares_batches: bool,
    /// Operations posted since the last poll whose success no CQ or counter will show.
    unpolled: Vec<Ticket>,
    /// For a CQ, the entries that the device has been given cause to write since the last poll.
    due: FxHashMap<usize, usize>,
    /// The ends of receives that the explorer has chosen, and when each is due.
    held: Vec<(Instant, Report)>,
}

fn report_misuse(
    context: &Context,
    operation: &dyn Display,
    qpn: Option<u16>,
    posted: Option<CallSite>,
    rule: &Rule,
) {
    context.misuse(Misuse { operation, qpn, posted, rule: rule.broken, remedy: rule.remedy });
}

/// `fi_close` has found an object's children open.
pub fn report_leak(context: &Context, object: &str, children: &str) {
    report_misuse(context, &format_args!("fi_close of {object} with {children}"), None, None, rules::LEAK);
}

/// A call has begun while another thread was in one.
pub fn report_overlap(context: &Context) {
    report_misuse(context, &"a data transfer call or a read of a CQ or counter", None, None, rules::THREADS);
}

impl Tracker {
    pub fn is_needed(context: &Context) -> bool {
        context.is_checking() || context.is_tracing() || context.explores()
    }

    pub fn new(context: Arc<Context>, is_direct: bool) -> Self {
        Self {
            context,
            is_direct,
            flights: Flights::default(),
            regions: FxHashMap::default(),
            orphans: FxHashMap::default(),
            batches: FxHashMap::default(),
            spares_batches: false,
            unpolled: Vec::new(),
            due: FxHashMap::default(),
            held: Vec::new(),
        }
    }

    fn report(&self, operation: &dyn Display, qpn: Option<u16>, rule: &Rule) {
        report_misuse(&self.context, operation, qpn, None, rule);
    }

    fn blame(&self, post: &Post, rule: &Rule) {
        self.blame_with(post, &"", rule);
    }

    fn blame_with(&self, post: &Post, detail: &dyn Display, rule: &Rule) {
        report_misuse(&self.context, &format_args!("{post}{detail}"), Some(post.qpn), Some(post.site), rule);
    }

    /// Call before a post, which may end the operation at once, and call `posted` after it.
    pub fn posting(&mut self, post: &Post) -> Ticket {
        let is_checking = self.context.is_checking();
        if is_checking {
            self.check_descriptors(post);
            if let Some(data) = post.data.filter(|data| *data > u32::MAX.into()) {
                self.blame_with(post, &format_args!(", data {data:#x}"), rules::WIDE_DATA);
            }
        }
        // Injects and probes leave nothing of the program's in our hands.
        let holds_nothing = post.flags & (QUIET | FI_PEEK | FI_DISCARD) != 0;
        if holds_nothing
            || !(is_checking || post.hold.is_some() || (post.is_receive() && self.context.is_tracing()))
        {
            return 0;
        }
        self.flights.add(post.clone(), is_checking)
    }

    /// Gives the reports that were held back for the batch that this post ends.
    pub fn posted(&mut self, post: Post, ticket: Ticket, is_accepted: bool) -> Vec<Report> {
        if is_accepted {
            self.trace(ticket, None);
        } else {
            self.flights.remove(ticket);
        }
        if !self.context.is_checking() {
            return Vec::new();
        }
        if self.flights.all.contains_key(&ticket) {
            self.claim(&post, ticket);
        }
        let key = (post.qpn, post.is_receive());
        let batch = self.batches.remove(&key);
        // A refused post ends a batch too, and fabric efa queues receives in software.
        let waits = is_accepted && post.flags & FI_MORE != 0 && (post.is_direct || !post.is_receive());
        if !waits
            || self.spares_batches
            || batch.as_ref().is_some_and(|batch| batch.is_full(self.context.profile.max_sq_wr))
        {
            return batch.map(|batch| batch.held).unwrap_or_default();
        }
        self.batches.insert(key, Batch::extend(batch, post, ticket));
        Vec::new()
    }

    /// Marks an accepted operation's context and buffers as in use, and reports any that were already.
    fn claim(&mut self, post: &Post, ticket: Ticket) {
        // The device may have filled a silent receive since we last looked.
        let holds_buffers = post.is_receive() && !(post.is_direct && post.is_silent());
        let holds_context = post.is_direct && post.is_reported();
        let clashes = [
            (holds_context.then(|| self.flights.claim_context(ticket)), rules::CONTEXT_IN_USE),
            (holds_buffers.then(|| self.flights.claim_buffers(ticket)), rules::RECEIVES_OVERLAP),
        ];
        for (holder, rule) in clashes {
            if let Some(holder) = holder.flatten() {
                let other = &self.flights.all[&holder].post;
                self.blame_with(post, &format_args!(" (the other is {other})"), rule);
            }
        }
        if post.is_receive() {
            return;
        }
        if post.is_silent() {
            self.unpolled.push(ticket);
        }
        if let (true, Some(cq)) = (post.is_direct, post.cq) {
            *self.due.entry(cq).or_default() += 1;
        }
    }

    /// The adapter has ended an operation. Gives the report back, unless its batch is still open.
    pub fn ended(&mut self, report: Report) -> Option<Report> {
        let Report { completion: Completion { entry, .. }, failure, qpn, .. } = report;
        let (ticket, status) = (ticket_of(entry.flags), failure.map_or(Status::Ok, |failure| failure.status));
        let batch = self.batches.get_mut(&(qpn, entry.flags & FI_RECV != 0));
        if let Some(batch) = batch.filter(|batch| batch.has(ticket)) {
            batch.held.push(report);
            return None;
        }
        if self.hold(&report) {
            return None;
        }
        if let (FI_RMA, false, Some(cq)) =
            (entry.flags & (FI_RMA | FI_READ | FI_WRITE), self.is_direct, report.cq)
        {
            *self.due.entry(cq).or_default() += 1;
        }
        self.check_status(&report, status);
        self.tell_failure(&report);
        let Some(Flight { post, is_orphan, .. }) = self.flights.all.get(&ticket) else { return Some(report) };
        let err = failure.map_or(0, |failure| failure.err);
        let is_cancelled = err == libc::ECANCELED;
        if *is_orphan && !is_cancelled && (!post.is_silent() || status == Status::InvalidLkey) {
            self.blame(post, rules::MR_CLOSED);
        }
        if !is_last(post, entry.flags) {
            return Some(report);
        }
        let (is_silent, is_receive) = (post.is_silent(), post.is_receive());
        self.trace(ticket, Some(json!({"received": entry.len, "status": status as u8, "err": err})));
        let mut filled = if is_receive { entry.len } else { usize::MAX };
        self.flights.all.entry(ticket).and_modify(|flight| {
            flight.has_ended = true;
            flight.poison.iter_mut().for_each(|buffer| filled -= buffer.fill(filled));
        });
        if is_cancelled || is_silent {
            self.flights.remove(ticket);
        } else if report.cq.is_none() {
            self.retire(ticket);
        } else if let Some(cntr) = report.cntr {
            self.flights.count(cntr, ticket);
        }
        Some(report)
    }

    fn tell_failure(&self, Report { completion: Completion { entry, .. }, failure, qpn, .. }: &Report) {
        let Some(failure) = failure.filter(|failure| !matches!(failure.err, libc::ECANCELED | libc::ENOMSG))
        else {
            return;
        };
        let post = self.flights.all.get(&ticket_of(entry.flags)).map(|flight| &flight.post);
        let noun = flight::noun(entry.flags);
        let what: &dyn Display = match post {
            Some(post) => post,
            // The checker keeps every other kind.
            None if self.context.is_checking() => {
                &format_args!("{noun} with no completion, such as an inject")
            }
            None => &noun,
        };
        let why = format_args!("libfabric's error {}", failure.err);
        findings::failed(*qpn, (what, post.map(|post| post.site)), failure.status, why);
    }

    /// Reports the mistakes that only the target can see, and that come back as a status.
    fn check_status(&self, report: &Report, status: Status) {
        let rule = match status {
            Status::UnknownPeer => rules::NOT_INSERTED,
            Status::BadAddress => rules::REMOTE_KEY,
            _ => return,
        };
        let entry = &report.completion.entry;
        let was_injected = self.context.faults().status == Some(status);
        if was_injected || entry.flags & (FI_RMA | FI_ATOMIC) == 0 {
            return;
        }
        match self.flights.all.get(&ticket_of(entry.flags)) {
            Some(flight) => self.blame(&flight.post, rule),
            None => {
                let what = format_args!("{} of {} bytes", flight::noun(entry.flags), entry.len);
                self.report(&what, Some(report.qpn), rule);
            }
        }
    }

    fn check_source(&self, Flight { post, sample, .. }: &Flight) {
        if let Some(at) = sample.first_change() {
            self.blame_with(post, &format_args!(" (at byte {at})"), rules::SOURCE_CHANGED);
        }
    }

    /// Ends an operation, and reports if its source buffer changed while it was in flight.
    fn retire(&mut self, ticket: Ticket) {
        self.flights.remove(ticket).inspect(|flight| self.check_source(flight));
    }

    /// The program reads an entry. Gives it as the program is to see it.
    pub fn reading(&mut self, mut completion: Completion) -> Completion {
        let flags = &mut completion.entry.flags;
        let ticket = ticket_of(*flags);
        *flags ^= stamp(ticket);
        if self.flights.all.get(&ticket).is_some_and(|flight| is_last(&flight.post, *flags)) {
            self.retire(ticket);
        }
        completion
    }

    pub fn reading_cntr(&mut self, cntr: usize) {
        self.due.clear();
        self.flights.take_counted(cntr).into_iter().for_each(|ticket| self.retire(ticket));
    }

    /// `qpn` is that of an endpoint that is bound to the CQ.
    pub fn reading_cq(&mut self, index: usize, cq: &Cq<Entry>, qpn: Option<u16>) {
        let due = self.due.remove(&index).unwrap_or(0);
        // Fabric `efa` gives the device a CQ of at least this size, and empties it at every poll.
        let least = self.context.profile.max_sq_wr + RX_SIZE;
        let (entries, size) =
            if self.is_direct { (due.max(cq.len()), cq.size) } else { (due, cq.size.max(least)) };
        if entries > size.next_power_of_two() {
            let what = format_args!("a read of a CQ of {size} entries, with {entries} due");
            self.report(&what, qpn, rules::CQ_OVERFLOW);
        }
    }

    /// Call after progress. Gives the reports that are no longer held, as are those of a batch that never ends.
    pub fn polled(&mut self) -> Vec<Report> {
        // Check now: once a silent operation has ended, a change to its buffer may be a lawful one.
        for ticket in std::mem::take(&mut self.unpolled) {
            self.flights.all.get(&ticket).inspect(|flight| self.check_source(flight));
        }
        let stuck: Vec<_> =
            self.batches.extract_if(|_, batch| batch.poll()).map(|(_, batch)| batch).collect();
        for batch in &stuck {
            self.blame(&batch.last, rules::BATCH_OPEN);
            self.spares_batches = true;
        }
        stuck.into_iter().flat_map(|batch| batch.held).chain(self.release()).collect()
    }

    /// Whether a blocking call must go on polling, for a batch to be judged or a hold to end.
    pub fn forbids_sleep(&self) -> bool {
        !self.held.is_empty()
            || self.batches.values().any(|batch| !batch.last.is_receive() || !batch.held.is_empty())
    }

    /// Closing an endpoint gives back all that its operations hold.
    pub fn ep_closed(&mut self, qpn: u16) {
        self.batches.remove(&(qpn, true));
        self.batches.remove(&(qpn, false)).inspect(|batch| self.blame(&batch.last, rules::BATCH_OPEN));
        let tickets = self.flights.all.iter().filter(|(_, flight)| flight.post.qpn == qpn);
        for ticket in tickets.map(|(ticket, _)| *ticket).collect::<Vec<_>>() {
            self.trace(ticket, Some(json!({"status": Status::Flushed as u8})));
            self.flights.remove(ticket);
        }
    }

    /// The operations that the adapter has not ended, each with its queue pair.
    pub fn pending(&self) -> Vec<(u16, Posted)> {
        let pending = self.flights.all.values().filter(|flight| !flight.has_ended);
        pending.map(|flight| (flight.post.qpn, flight.post.posted())).collect()
    }

    pub fn open_regions(&self) -> usize {
        self.regions.len()
    }
}

/// Whether an entry with these flags is an operation's last. A multi-receive has many.
fn is_last(post: &Post, flags: u64) -> bool {
    post.flags & FI_MULTI_RECV == 0 || post.is_tagged() || flags & FI_MULTI_RECV != 0
}
