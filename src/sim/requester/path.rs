//! The work on its way to one peer: queueing, retrying and failing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::wqe::{Wqe, piece_flags};
use super::{Route, Shared};
use crate::os::Span;
use crate::sim::engine::{self, Token};
use crate::sim::lane::Producer;
use crate::sim::piece::{Outcome, Part, PieceFlags};
use crate::sim::*;

/// Between counted retries after receiver-not-ready.
const RNR_INTERVAL: Duration = Duration::from_micros(100);
/// Endless retries back off from the first of these to the second.
const STALL_BACKOFF: [Duration; 2] = [Duration::from_micros(10), Duration::from_millis(4)];
const CONNECT_INTERVAL: Duration = Duration::from_millis(5);

enum Link {
    /// Not connected yet. The kernel's queue for the peer was full, so try again then.
    Waiting(Instant),
    Lane(Producer),
}

/// Parts that have yet to start, or to start again.
#[derive(Default)]
struct Backlog {
    ready: VecDeque<Part>,
    timed: BTreeSet<(Instant, Part)>,
    /// Refused for want of a receive, and retried for ever. One probes, oldest first, and each
    /// success lets two more go, so that a long queue costs little while the peer is not ready.
    stalled: BTreeMap<(u64, u64), Part>,
    probe_at: Option<Instant>,
    backoff: Duration,
}

pub struct Path {
    pub route: Route,
    pub dest: Addr,
    pub psn: u32,
    pub busy: bool,
    /// Once set, nothing more starts, and what is left ends with this status.
    pub fate: Option<Status>,
    link: Link,
    backlog: Backlog,
}

impl Path {
    pub fn new(route: Route, dest: Addr, shared: &Shared) -> Self {
        let link = Link::Waiting(Instant::now());
        let mut path =
            Self { route, dest, psn: 0, busy: false, fate: None, link, backlog: Backlog::default() };
        path.connect(shared);
        path
    }

    fn connect(&mut self, shared: &Shared) {
        let dest = self.dest;
        if dest.gid.host() != shared.src.gid.host() {
            log::warn!("{dest} is on another host, or in another network namespace");
            self.fate = Some(Status::Unreachable);
            return;
        }
        let connected = Producer::connect(shared.src, shared.kind, dest, shared.device.settings.cma)
            .and_then(|mut lane| {
                engine::watch(shared.poller(), lane.socket(), Token::Route(self.route.index as usize))
                    .map(|()| lane)
            });
        match connected {
            Ok(lane) => self.link = Link::Lane(lane),
            Err(error) => match error.errno {
                libc::EAGAIN | libc::ETOOMANYREFS => {
                    self.link = Link::Waiting(Instant::now() + CONNECT_INTERVAL)
                }
                libc::ECONNREFUSED | libc::ECONNRESET | libc::EPIPE | libc::EACCES => {
                    log::warn!("no queue pair at {dest}: {error}");
                    self.fate = Some(Status::BadDestQpn);
                }
                _ => {
                    log::error!("cannot reach {dest}: {error}");
                    self.fate = Some(Status::QpInternalError);
                }
            },
        }
    }

    pub fn never_connected(&self) -> bool {
        matches!(self.link, Link::Waiting(_))
    }

    pub fn place(&self) -> u64 {
        match &self.link {
            Link::Lane(lane) => lane.place(),
            Link::Waiting(_) => 0,
        }
    }

    pub fn has_work(&self) -> bool {
        !self.backlog.is_empty() || matches!(&self.link, Link::Lane(lane) if lane.awaits_outcomes())
    }

    pub fn is_idle(&self) -> bool {
        self.backlog.is_empty() && !matches!(&self.link, Link::Lane(lane) if !lane.is_idle())
    }

    /// Starts a send at once, if nothing is queued before it and the link has room.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        flags: WrFlags,
        imm: Option<u32>,
        len: usize,
        part: Option<Part>,
        fill: impl FnOnce(Span),
    ) -> bool {
        let Link::Lane(lane) = &mut self.link else { return false };
        self.backlog.ready.is_empty()
            && lane.send(piece_flags(flags, imm.is_some()), imm.unwrap_or(0), len, part, fill)
    }

    pub fn enqueue(&mut self, part: Part, shared: &mut Shared, events: &mut Events) {
        self.backlog.ready.push_back(part);
        self.start(shared, events);
        if !self.backlog.ready.is_empty() {
            self.advance(shared, events);
        }
    }

    /// Takes outcomes and starts what it can. True if anything moved.
    pub fn advance(&mut self, shared: &mut Shared, events: &mut Events) -> bool {
        if matches!(self.link, Link::Waiting(at) if self.fate.is_none() && at <= Instant::now()) {
            self.connect(shared);
        }
        let Link::Lane(lane) = &mut self.link else { return false };
        let mut worked = false;
        lane.refresh();
        while let Some(outcome) = lane.next_outcome() {
            self.backlog.settle(outcome, self.route, self.dest, shared, events);
            worked = true;
        }
        self.fate = self.fate.or(lane.failure());
        if self.fate.is_some() {
            return worked;
        }
        self.backlog.release_due();
        if !self.backlog.ready.is_empty() {
            worked |= self.start(shared, events);
        }
        let Link::Lane(lane) = &mut self.link else { return worked };
        if !self.backlog.ready.is_empty() && lane.grow(&mut shared.growth_budget) {
            return self.start(shared, events) | worked;
        }
        lane.help() | worked
    }

    fn start(&mut self, shared: &mut Shared, events: &mut Events) -> bool {
        let (Link::Lane(lane), None) = (&mut self.link, self.fate) else { return false };
        let mut started = false;
        while let Some(part) = self.backlog.ready.front_mut() {
            let (index, wqe) = (part.wqe, &mut shared.wqes.slab[part.wqe]);
            let pins =
                shared.keys.pin(&wqe.local, wqe.needs()).inspect_err(|status| wqe.status.note(*status));
            let (Ok(pins), Status::Ok) = (pins, wqe.status) else {
                self.backlog.ready.pop_front();
                self.backlog.part_ended(index, shared, events);
                continue;
            };
            let Some(len) = lane.start(&wqe.piece(*part), index, wqe.payload(), pins) else { break };
            if len == part.len {
                self.backlog.ready.pop_front();
            } else {
                (part.offset, part.len, wqe.parts) = (part.offset + len, part.len - len, wqe.parts + 1);
            }
            started = true;
        }
        started
    }

    /// Fails what is left on a doomed path, once the peer is out of our buffers. True if it did.
    pub fn try_end(&mut self, shared: &mut Shared, events: &mut Events) -> bool {
        let Some(status) = self.fate else { return false };
        if let Link::Lane(lane) = &mut self.link {
            if !lane.revoke() {
                return false;
            }
            shared.growth_budget += lane.growth();
            engine::unwatch(shared.poller(), lane.socket());
        }
        let mut left: Vec<_> = shared
            .wqes
            .slab
            .iter()
            .filter(|(_, wqe)| wqe.route == self.route)
            .map(|(i, wqe)| (wqe.order, i))
            .collect();
        left.sort_unstable();
        for (_, index) in left {
            shared.wqes.slab[index].status.note(status);
            shared.wqes.end(index, events);
        }
        events.push(Event::Lost(self.route, status));
        true
    }

    pub fn socket_ready(&mut self, poller: BorrowedFd) {
        if let Link::Lane(lane) = &mut self.link {
            lane.socket().drain();
            if lane.socket().hung_up {
                engine::unwatch(poller, lane.socket());
            }
        }
    }

    pub fn doze(&self, asleep: bool) -> bool {
        matches!(&self.link, Link::Lane(lane) if lane.doze(asleep))
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.link {
            _ if self.fate.is_some() => None,
            Link::Waiting(at) => Some(at),
            Link::Lane(_) => {
                self.backlog.timed.first().map(|(at, _)| *at).into_iter().chain(self.backlog.probe_at).min()
            }
        }
    }
}

impl Backlog {
    #[inline]
    fn is_empty(&self) -> bool {
        self.ready.is_empty() && self.timed.is_empty() && self.stalled.is_empty()
    }

    #[inline]
    fn release_due(&mut self) {
        if self.timed.is_empty() && self.probe_at.is_none() {
            return;
        }
        let now = Instant::now();
        while self.timed.first().is_some_and(|(at, _)| *at <= now) {
            self.ready.extend(self.timed.pop_first().map(|(_, part)| part));
        }
        if self.probe_at.is_some_and(|at| at <= now) {
            self.backoff = (self.backoff * 2).min(STALL_BACKOFF[1]);
            self.unstall();
            // Should the probe meet another fate than success or refusal, the rest still go.
            self.probe_at = (!self.stalled.is_empty()).then(|| now + self.backoff);
        }
    }

    fn unstall(&mut self) {
        self.ready.extend(self.stalled.pop_first().map(|(_, part)| part));
    }

    #[inline]
    fn settle(
        &mut self,
        outcome: Outcome,
        route: Route,
        dest: Addr,
        shared: &mut Shared,
        events: &mut Events,
    ) {
        let (part, status, data) = match outcome {
            Outcome::Done { part, status, data } => (part, status, data),
            Outcome::Again(part) => return self.ready.push_back(part),
            Outcome::Refused { piece, status, data, place } => {
                let mut wr = SendWr {
                    imm: piece.imm(),
                    ..SendWr::new(Wc::ANONYMOUS, Op::Send, WrFlags::empty(), Sgl::NONE)
                };
                wr.flags.set(WrFlags::IN_ORDER, piece.flags.contains(PieceFlags::IN_ORDER));
                let wqe = shared.wqes.insert(Wqe { total: piece.len, ..Wqe::new(&wr, route, dest, place) });
                (Part { wqe, offset: 0, len: piece.len }, status, Some(data))
            }
        };
        let wqe = &mut shared.wqes.slab[part.wqe];
        match (status, wqe.op, data) {
            (Status::Ok, Op::Read, Some(data)) => match shared.keys.pin(&wqe.local, wqe.needs()) {
                Ok(_pins) => wqe.local.scatter(part.offset, data),
                Err(status) => wqe.status.note(status),
            },
            (Status::Ok, ..) => {
                wqe.owes_imm &= !wqe.carries_imm(part.len);
                if wqe.rnr_tries > 0 && !self.stalled.is_empty() {
                    (self.backoff, self.probe_at) =
                        (STALL_BACKOFF[0], Some(Instant::now() + STALL_BACKOFF[0]));
                    (0..2).for_each(|_| self.unstall());
                }
            }
            (Status::Rnr, Op::Send, Some(data)) => {
                if wqe.payload().len() != wqe.total {
                    wqe.copied = data.to_vec();
                    wqe.copied.resize(wqe.total, 0);
                }
                return self.not_ready(part, shared, events);
            }
            (Status::Rnr, Op::Write, _) => return self.not_ready(wqe.notice(part.wqe), shared, events),
            _ => wqe.status.note(status),
        }
        self.part_ended(part.wqe, shared, events);
    }

    #[cold]
    fn not_ready(&mut self, part: Part, shared: &mut Shared, events: &mut Events) {
        let wqe = &mut shared.wqes.slab[part.wqe];
        wqe.rnr_tries = wqe.rnr_tries.saturating_add(1);
        if shared.rnr_retry == limits::RNR_FOREVER || wqe.flags.contains(WrFlags::CONTROL) {
            if self.stalled.is_empty() && wqe.rnr_tries == 1 {
                self.backoff = STALL_BACKOFF[0];
            }
            self.stalled.insert(wqe.order, part);
            self.probe_at.get_or_insert_with(|| Instant::now() + self.backoff);
        } else if wqe.rnr_tries <= shared.rnr_retry {
            self.timed.insert((Instant::now() + RNR_INTERVAL, part));
        } else {
            wqe.status.note(Status::Rnr);
            self.part_ended(part.wqe, shared, events);
        }
    }

    #[inline]
    fn part_ended(&mut self, index: usize, shared: &mut Shared, events: &mut Events) {
        let wqe = &mut shared.wqes.slab[index];
        if wqe.parts > 1 {
            wqe.parts -= 1;
        } else if wqe.owes_imm && wqe.status.is_ok() {
            self.ready.push_back(wqe.notice(index));
        } else {
            shared.wqes.end(index, events);
        }
    }
}
