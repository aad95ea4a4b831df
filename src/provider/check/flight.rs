//! Operations in flight, and what each holds of the program's memory.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use rustc_hash::FxHashMap;

use super::late::Hold;
use super::ticket::Ticket;
use crate::efa::{Posted, Sample, Sgl};
use crate::os::poison::Poison;
use crate::os::stack::CallSite;
use crate::provider::abi::constants::{
    FI_ATOMIC, FI_COMPLETION, FI_DISCARD, FI_INJECT, FI_MULTI_RECV, FI_PEEK, FI_READ, FI_RECV, FI_TAGGED,
    FI_WRITE,
};

/// `sizeof(struct fi_context2)`
const CONTEXT_SIZE: usize = 64;
/// How much of a source buffer is copied to detect changes: much until a domain's samples fill their budget,
/// and little from there.
const LARGE_SAMPLE: usize = 4 << 20;
const SMALL_SAMPLE: usize = 4 << 10;
const SAMPLE_BUDGET: usize = 64 << 20;

/// A data transfer call.
#[derive(Clone)]
pub struct Post {
    pub qpn: u16,
    /// The completion's flags.
    pub kind: u64,
    /// The effective flags.
    pub flags: u64,
    pub sgl: Sgl,
    pub context: usize,
    pub tag: u64,
    pub data: Option<u64>,
    /// The CQ and the counter that could tell the program of its end.
    pub cq: Option<usize>,
    pub cntr: Option<usize>,
    /// It is one work request, on `efa-direct` or a datagram endpoint.
    pub is_direct: bool,
    pub site: CallSite,
    /// What the explorer has chosen for a receive, until that is carried out.
    pub hold: Option<Hold>,
}

impl Post {
    pub fn is_receive(&self) -> bool {
        self.kind & FI_RECV != 0
    }

    pub fn is_tagged(&self) -> bool {
        self.kind & FI_TAGGED != 0
    }

    pub fn is_reported(&self) -> bool {
        self.flags & FI_COMPLETION != 0 && self.cq.is_some()
    }

    /// Whether no CQ entry or counter will show its success, so that only a peer or the bytes themselves can.
    pub fn is_silent(&self) -> bool {
        !self.is_reported() && self.cntr.is_none()
    }

    /// Whether the adapter writes its buffers.
    pub fn fills(&self) -> bool {
        self.kind & (FI_RECV | FI_READ) != 0 && self.kind & FI_ATOMIC == 0
    }

    /// Whether one entry will end it, and tell the program that the adapter has filled its buffers.
    pub fn fills_once(&self) -> bool {
        self.fills() && !self.is_silent() && self.flags & (FI_MULTI_RECV | FI_PEEK | FI_DISCARD) == 0
    }

    pub fn posted(&self) -> Posted {
        Posted {
            site: self.site,
            noun: noun(self.kind),
            addr: self.sgl.first().addr(),
            len: self.sgl.len(),
            tag: self.is_tagged().then_some(self.tag),
            context: ("context", self.context as u64),
        }
    }

    /// The keys of the memory regions that it needs.
    pub fn keys(&self) -> impl Iterator<Item = u32> {
        let keys = self.sgl.entries().map(|(_, key)| key);
        keys.filter(|key| *key != Sgl::UNKEYED && self.flags & FI_INJECT == 0)
    }

    fn ranges(&self) -> impl Iterator<Item = (u64, u64)> {
        self.sgl.entries().map(|(span, _)| (span.addr(), span.addr().saturating_add(span.len() as u64)))
    }
}

/// An operation with these completion flags, in words.
pub fn noun(kind: u64) -> &'static str {
    match (kind & FI_TAGGED != 0, kind & FI_RECV != 0) {
        _ if kind & FI_ATOMIC != 0 => "an atomic",
        _ if kind & FI_READ != 0 => "a read",
        _ if kind & FI_WRITE != 0 => "a write",
        (true, true) => "a tagged receive",
        (true, false) => "a tagged send",
        (false, true) => "a receive",
        (false, false) => "a send",
    }
}

impl fmt::Display for Post {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.posted().fmt(f)
    }
}

pub struct Flight {
    pub post: Post,

    pub sample: Sample,
    /// Its buffers, under a sanitizer.
    pub poison: Vec<Poison>,
    /// The adapter is done with it, which the program may not know yet.
    pub has_ended: bool,
    /// Its post has been written to the trace.
    pub is_traced: bool,
    /// One of its memory regions has been closed.
    pub is_orphan: bool,
}

#[derive(Default)]
pub struct Flights {
    pub all: FxHashMap<Ticket, Flight>,
    last: Ticket,
    contexts: BTreeMap<usize, Ticket>,
    /// The buffers of receives: start, end and owner.
    buffers: BTreeSet<(u64, u64, Ticket)>,
    by_key: BTreeSet<(u32, Ticket)>,
    /// Operations that have ended, by the counter that shows it.
    counted: BTreeSet<(usize, Ticket)>,
    sampled: usize,
}

impl Flights {
    pub fn add(&mut self, post: Post, is_checking: bool) -> Ticket {
        let most = if self.sampled < SAMPLE_BUDGET { LARGE_SAMPLE } else { SMALL_SAMPLE };
        let lends_source = is_checking && !post.fills() && post.flags & FI_INJECT == 0;
        let sample = if lends_source { Sample::take(&post.sgl, most) } else { Sample::default() };
        let buffers = post.sgl.entries().filter(|_| is_checking && post.fills_once());
        let poison = buffers.filter_map(|(buffer, _)| Poison::new(buffer)).collect();
        self.sampled += sample.len();
        self.last = self.last.wrapping_add(1);
        while self.last == 0 || self.all.contains_key(&self.last) {
            self.last = self.last.wrapping_add(1);
        }
        self.by_key.extend(post.keys().map(|key| (key, self.last)));
        self.all.insert(
            self.last,
            Flight { post, sample, poison, has_ended: false, is_traced: false, is_orphan: false },
        );
        self.last
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<Flight> {
        let flight = self.all.remove(&ticket)?;
        let post = &flight.post;
        self.sampled -= flight.sample.len();
        if self.contexts.get(&post.context) == Some(&ticket) {
            self.contexts.remove(&post.context);
        }
        for (start, end) in post.ranges() {
            self.buffers.remove(&(start, end, ticket));
        }
        for key in post.keys() {
            self.by_key.remove(&(key, ticket));
        }
        post.cntr.map(|cntr| self.counted.remove(&(cntr, ticket)));
        Some(flight)
    }

    /// Marks an operation's `fi_context2` as in use. Gives another operation whose context overlaps it.
    pub fn claim_context(&mut self, ticket: Ticket) -> Option<Ticket> {
        let context = self.all[&ticket].post.context;
        let near = context.saturating_sub(CONTEXT_SIZE - 1)..context.saturating_add(CONTEXT_SIZE);
        let holder = self.contexts.range(near).next().map(|(_, holder)| *holder);
        self.contexts.insert(context, ticket);
        holder
    }

    /// Marks a receive's buffers as in use. Gives another receive whose buffers overlap them.
    pub fn claim_buffers(&mut self, ticket: Ticket) -> Option<Ticket> {
        let post = &self.all[&ticket].post;
        let holder = post.ranges().find_map(|(start, end)| {
            let (their_start, their_end, holder) = *self.buffers.range(..(end, 0, 0)).next_back()?;
            // MPI programs pour messages that nobody will read into one scratch buffer.
            let is_scratch = their_start == start && post.is_tagged() && self.all[&holder].post.is_tagged();
            (their_end > start && !is_scratch).then_some(holder)
        });
        self.buffers.extend(post.ranges().map(|(start, end)| (start, end, ticket)));
        holder
    }

    pub fn users_of(&self, key: u32) -> Vec<Ticket> {
        self.by_key.range((key, 0)..=(key, Ticket::MAX)).map(|(_, ticket)| *ticket).collect()
    }

    pub fn count(&mut self, cntr: usize, ticket: Ticket) {
        self.counted.insert((cntr, ticket));
    }

    pub fn take_counted(&mut self, cntr: usize) -> Vec<Ticket> {
        self.counted.extract_if((cntr, 0)..=(cntr, Ticket::MAX), |_| true).map(|(_, ticket)| ticket).collect()
    }
}
