//! The way to one peer: its link, from connecting to failing.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::wqe::piece_flags;
use super::{Memory, Route, Shared};
use crate::logging::error_once;
use crate::os::Span;
use crate::sim::engine::{self, Token};
use crate::sim::lane::Producer;
use crate::sim::piece::{Outcome, Part, Payload, Piece};
use crate::sim::udp::Settled;
use crate::sim::*;

const CONNECT_INTERVAL: Duration = Duration::from_millis(5);

enum Link {
    /// Not connected yet. The kernel's queue for the peer was full, so try again then.
    Waiting(Instant),
    Lane(Producer),
    /// An outflow of the queue pair's port.
    Udp(usize),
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
    pub fn new(route: Route, dest: Addr, shared: &mut Shared) -> Self {
        let link = Link::Waiting(Instant::now());
        let mut path =
            Self { route, dest, psn: 0, busy: false, fate: None, link, backlog: Backlog::default() };
        path.connect(shared);
        path
    }

    fn connect(&mut self, shared: &mut Shared) {
        let dest = self.dest;
        if !shared.device.is_local(dest.gid) {
            match (shared.device.network_to(dest.gid), &mut shared.port) {
                (Ok(_), Some(port)) => {
                    port.warm_up();
                    self.link = Link::Udp(port.transport.open(dest, Instant::now()));
                }
                (way, _) => {
                    way.err().inspect(|why| error_once!("{why}"));
                    self.fate = Some(Status::Unreachable);
                }
            }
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
                // Nobody would hear of a reply that failed, and its peer would wait for ever.
                libc::EMFILE | libc::ENFILE if !self.has_own_work_only(shared) => {
                    error_once!("cannot reach {dest} yet: {error}");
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

    /// Whether it has work, and all of it is the program's.
    fn has_own_work_only(&self, shared: &Shared) -> bool {
        let is_own = |part: &Part| !shared.wqes.slab[part.wqe].flags.contains(WrFlags::CONTROL);
        !self.backlog.is_empty() && self.backlog.ready.iter().all(is_own)
    }

    #[inline(always)]
    pub fn leads_to(&self, dest: Addr) -> bool {
        self.dest == dest && self.fate.is_none()
    }

    #[inline(always)]
    pub fn is_remote(&self) -> bool {
        matches!(self.link, Link::Udp(_))
    }

    pub fn never_connected(&self) -> bool {
        matches!(self.link, Link::Waiting(_))
    }

    pub fn place(&self) -> u64 {
        match &self.link {
            Link::Lane(lane) => lane.place(),
            _ => 0,
        }
    }

    #[inline]
    pub fn has_work(&self, shared: &Shared) -> bool {
        match &self.link {
            Link::Lane(lane) => lane.awaits_outcomes() || !self.backlog.is_empty(),
            _ => !self.is_idle(shared),
        }
    }

    pub fn is_idle(&self, shared: &Shared) -> bool {
        self.backlog.is_empty()
            && match (&self.link, &shared.port) {
                (Link::Lane(lane), _) => lane.is_idle(),
                (Link::Udp(flow), Some(port)) => port.transport.outflows[*flow].is_idle(),
                _ => true,
            }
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
        self.backlog.is_clear()
            && lane.send(piece_flags(flags, imm.is_some()), imm.unwrap_or(0), len, part, fill)
    }

    /// As `try_send`, for a small read or write. Its bytes move before the post returns, so it needs no pin.
    #[inline(always)]
    pub fn try_rdma(&mut self, wr: &SendWr, part: Part) -> bool {
        let (Link::Lane(lane), None, Op::Read | Op::Write) = (&mut self.link, self.fate, wr.op) else {
            return false;
        };
        let whole = Piece::send(piece_flags(wr.flags, wr.imm.is_some()), wr.imm.unwrap_or(0), part.len);
        let (piece, payload) =
            (Piece { op: wr.op, remote: wr.remote, ..whole }, Payload { copied: wr.head, local: wr.local });
        self.backlog.is_clear() && lane.start_small(piece, part.wqe, payload)
    }

    /// As `try_send`, over UDP. The request has to be kept all the same.
    #[inline(always)]
    pub fn try_send_remote(
        &mut self,
        piece: Piece,
        awaited: bool,
        shared: &mut Shared,
        fill: impl FnOnce(Span),
    ) -> bool {
        let (Link::Udp(flow), Some(port), None) = (&self.link, &mut shared.port, self.fate) else {
            return false;
        };
        port.warm_up();
        self.backlog.is_clear()
            && port.transport.send_at_once(
                *flow,
                piece,
                shared.wqes.slab.vacant_key(),
                awaited,
                fill,
                Instant::now(),
            )
    }

    /// Sends a request by way of the faults.
    #[cold]
    pub fn detour(&mut self, part: Part, shared: &mut Shared, events: &mut Events) {
        let part = self.backlog.detours.get_or_insert_default().admit(part, shared);
        match part {
            Some(part) => self.enqueue(part, shared, events),
            None => drop(self.advance(shared, events)),
        }
    }

    pub fn enqueue(&mut self, part: Part, shared: &mut Shared, events: &mut Events) {
        self.backlog.ready.push_back(part);
        self.start(shared, events);
        if !self.backlog.ready.is_empty() {
            self.advance(shared, events);
        } else if let Link::Udp(flow) = self.link {
            pump(flow, shared, true);
        }
    }

    /// Takes outcomes and starts what it can. True if anything moved.
    pub fn advance(&mut self, shared: &mut Shared, events: &mut Events) -> bool {
        if matches!(self.link, Link::Waiting(at) if self.fate.is_none() && at <= Instant::now()) {
            self.connect(shared);
        }
        let mut worked = self.take_outcomes(shared, events);
        if self.fate.is_some() {
            return worked;
        }
        self.backlog.release_due();
        if self.backlog.detours.is_some() {
            worked |= self.backlog.end_detours(self.dest, shared, events);
        }
        self.fate = self.backlog.failure;
        if !self.backlog.ready.is_empty() {
            worked |= self.start(shared, events);
        }
        match &mut self.link {
            Link::Lane(lane) => {
                if !self.backlog.ready.is_empty() && lane.grow(&mut shared.growth_budget) {
                    return self.start(shared, events) | worked;
                }
                lane.prepare();
                lane.help() | worked
            }
            Link::Udp(flow) => {
                pump(*flow, shared, false);
                self.take_outcomes(shared, events) | worked
            }
            Link::Waiting(_) => worked,
        }
    }

    #[inline(always)]
    fn take_outcomes(&mut self, shared: &mut Shared, events: &mut Events) -> bool {
        let (mut worked, mut failure) = (false, None);
        match &mut self.link {
            Link::Lane(lane) => {
                lane.refresh();
                while let Some(outcome) = lane.next_outcome() {
                    self.backlog.settle(outcome, self.route, self.dest, shared, events);
                    worked = true;
                }
                failure = lane.failure();
            }
            Link::Udp(flow) => {
                while let Some(outflow) = shared.port.as_mut().map(|port| &mut port.transport.outflows[*flow])
                {
                    failure = outflow.failure;
                    let Some(Settled { part, status, others }) = outflow.outcomes.pop_front() else { break };
                    shared.wqes.slab[part.wqe].parts -= others;
                    self.backlog.settle(
                        Outcome::Done { part, status, data: None },
                        self.route,
                        self.dest,
                        shared,
                        events,
                    );
                    worked = true;
                }
            }
            Link::Waiting(_) => {}
        }
        self.fate = self.fate.or(failure);
        worked
    }

    fn start(&mut self, shared: &mut Shared, events: &mut Events) -> bool {
        if self.fate.is_some() {
            return false;
        }
        let mut started = false;
        while let Some(part) = self.backlog.ready.front_mut() {
            let (index, wqe) = (part.wqe, &mut shared.wqes.slab[part.wqe]);
            let len = match (&mut self.link, &mut shared.port) {
                _ if !wqe.status.is_ok() => {
                    self.backlog.ready.pop_front();
                    self.backlog.part_ended(index, shared, events);
                    continue;
                }
                (Link::Lane(lane), _) => match shared.keys.pin(&wqe.local, wqe.op.needs()) {
                    Ok(pins) => lane.start(&wqe.piece(*part), index, wqe.payload(), pins),
                    Err(status) => {
                        wqe.status = status;
                        continue;
                    }
                },
                // A flow checks the keys when it comes for the bytes.
                (Link::Udp(flow), Some(port)) => {
                    let awaited = wqe.flags.contains(WrFlags::SIGNALED);
                    let (len, parts) =
                        port.transport.outflows[*flow].start(&wqe.piece(*part), index, awaited);
                    wqe.parts += parts.saturating_sub(1);
                    (parts > 0).then_some(len)
                }
                _ => None,
            };
            let Some(len) = len else { break };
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
        if let (Link::Udp(flow), Some(port)) = (&self.link, &mut shared.port) {
            port.transport.close(*flow);
            if status == Status::Unreachable {
                log::error!("{}: {status}", self.dest);
            }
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
            let wqe = &mut shared.wqes.slab[index];
            if !wqe.mark.as_ref().is_some_and(|mark| mark.has_landed) {
                wqe.status.note(status);
            }
            shared.wqes.end(index, events);
        }
        events.push(Event::Lost(self.route, status));
        true
    }

    pub fn evict(&mut self) {
        if let Link::Lane(lane) = &mut self.link {
            lane.evict();
        }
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
            _ => self.backlog.deadline(),
        }
    }
}

/// Sends what a flow has been given. Just after a post, it may wait for more.
#[inline(never)]
fn pump(flow: usize, shared: &mut Shared, after_post: bool) {
    let Some(port) = &mut shared.port else { return };
    let now = if after_post || !port.is_warm() { Instant::now() } else { port.now };
    let outflow = &mut port.transport.outflows[flow];
    let (goes, is_idle) =
        (if after_post { outflow.posted(now) } else { outflow.polled(now) }, outflow.is_idle());
    if !is_idle {
        port.warm_up();
    }
    if goes {
        port.transport.pump(flow, now, &mut Memory::new(&shared.wqes, &mut shared.keys));
    }
}
