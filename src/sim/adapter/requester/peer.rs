//! One route, from connecting to failing, and the WQEs that wait on it.

use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::shared::Shared;
use super::wqe::{Wqe, Wqes};
use crate::logging::error_once;
use crate::os::clock;
use crate::sim::adapter::events::Event;
use crate::sim::link::{Link, Outcome, Ports, Request, Started, WqeRange};
use crate::sim::work::{Addr, Op, Route, SendWr, Status, Wc, WrFlags};

const CONNECT_INTERVAL: Duration = Duration::from_millis(5);

pub struct Peer {
    pub route: Route,
    pub dest: Addr,
    /// It has work, so every poll looks at it.
    pub busy: bool,
    /// Once set, nothing more starts, and what is left ends with this status.
    pub failure: Option<Status>,
    pub link: Link,
    pub backlog: Backlog,
    /// Set while connecting has to be tried again.
    pub connect_at: Option<Instant>,
}

impl Peer {
    pub fn new(route: Route, dest: Addr, shared: &Shared, ports: &mut Ports) -> Self {
        let (link, backlog) = (Link::Unconnected, Backlog::default());
        let mut peer = Self { route, dest, busy: false, failure: None, link, backlog, connect_at: None };
        peer.connect(shared, ports);
        peer
    }

    fn connect(&mut self, shared: &Shared, ports: &mut Ports) {
        let (dest, again) = (self.dest, Some(clock::now() + CONNECT_INTERVAL));
        let error = match Link::connect(&shared.device.fabric, ports, self.route, dest) {
            Ok(link) => return (self.link, self.connect_at) = (link, None),
            Err(error) => error,
        };
        match error.errno {
            libc::EAGAIN | libc::ETOOMANYREFS => self.connect_at = again,
            // The program would not hear that a control message had failed, and the peer would wait for it
            // for ever.
            libc::EMFILE | libc::ENFILE if !self.has_own_work_only(shared) => {
                error_once!("cannot reach {dest} yet: {error}");
                self.connect_at = again;
            }
            libc::ECONNREFUSED | libc::ECONNRESET | libc::EPIPE | libc::EACCES => {
                log::warn!("no queue pair at {dest}: {error}");
                self.failure = Some(Status::BadDestQpn);
            }
            libc::EHOSTUNREACH => {
                error_once!("{error}");
                self.failure = Some(Status::Unreachable);
            }
            _ => {
                log::error!("cannot reach {dest}: {error}");
                self.failure = Some(Status::QpInternalError);
            }
        }
    }

    /// Whether it has work, and all of it is the program's.
    fn has_own_work_only(&self, shared: &Shared) -> bool {
        let is_own = |range: &WqeRange| !shared.wqes.slab[range.wqe].flags.contains(WrFlags::CONTROL);
        !self.backlog.is_empty() && self.backlog.ready.iter().all(is_own)
    }

    /// As `Link::try_poll`.
    #[inline(always)]
    pub fn try_poll(&mut self, wqes: &mut Wqes, mut take: impl FnMut(u64) -> Option<bool>) -> Option<bool> {
        (self.failure.is_none() && self.backlog.is_empty()).then_some(())?;
        self.link.try_poll(
            #[inline(always)]
            |Request { wr_id, flags }| {
                let takes_more = !flags.contains(WrFlags::SIGNALED) || take(wr_id)?;
                wqes.end_in_link();
                self.backlog.note_success();
                Some(takes_more)
            },
        )
    }

    /// Queues a WQE that has just been posted, and starts it if it can.
    pub fn enqueue(&mut self, range: WqeRange, shared: &mut Shared, ports: &mut Ports) {
        if self.link.is_one_sided(ports, &shared.wqes.slab[range.wqe].fragment(range)) {
            self.backlog.ready.push_front(range);
        } else {
            self.backlog.ready.push_back(range);
        }
        self.start(shared, ports);
    }

    /// Starts the WQEs whose waits are over. True if any moved.
    #[inline(never)]
    pub fn start_due(&mut self, shared: &mut Shared, ports: &mut Ports) -> bool {
        if self.connect_at.is_some_and(|at| at <= clock::now()) {
            self.connect(shared, ports);
        }
        self.backlog.release_due();
        let mut worked = self.backlog.end_delays(self.dest, shared);
        if self.backlog.has_timed_out {
            // "Unreachable" says that nothing has arrived, so it has to wait for the outcomes of what is in flight.
            let is_sure = !self.backlog.answered && self.link.is_delivered(ports);
            if is_sure || self.backlog.answered || shared.injector.blocks(self.dest) {
                self.failure.get_or_insert(if is_sure { Status::Unreachable } else { Status::Unresponsive });
            }
        }
        worked |= self.start(shared, ports);
        if !self.backlog.ready.is_empty() && self.link.grow(ports) {
            worked |= self.start(shared, ports);
        }
        worked
    }

    fn start(&mut self, shared: &mut Shared, ports: &mut Ports) -> bool {
        let mut started = false;
        while let Some(range) =
            self.backlog.ready.front_mut().filter(|_| self.failure.is_none() && !self.backlog.has_timed_out)
        {
            let (index, wqe) = (range.wqe, &mut shared.wqes.slab[range.wqe]);
            let pins = shared.keys.pin(&wqe.local, wqe.op.local_right());
            wqe.status.note(pins.as_ref().err().copied().unwrap_or_default());
            if !wqe.status.is_ok() {
                self.backlog.ready.pop_front();
                self.backlog.range_ended(index, shared);
                continue;
            }
            let (fragment, awaited) = (wqe.fragment(*range), wqe.flags.contains(WrFlags::SIGNALED));
            let Some(Started { len, outcomes }) =
                self.link.start(ports, &mut shared.keys, &fragment, index, wqe.payload(), awaited)
            else {
                break;
            };
            wqe.ranges += outcomes;
            if len == range.len {
                wqe.ranges -= 1;
                self.backlog.ready.pop_front();
            } else {
                (range.offset, range.len) = (range.offset + len, range.len - len);
            }
            started = true;
        }
        started
    }

    /// Fails what is left of a route that has failed, once the peer is out of our buffers. True if it did.
    /// What is to start again on a new route goes into `again`.
    pub fn try_end(&mut self, shared: &mut Shared, ports: &mut Ports, again: &mut Vec<Wqe>) -> bool {
        let Some(status) = self.failure else { return false };
        let (route, dest, backlog) = (self.route, self.dest, &mut self.backlog);
        let was_connected = !matches!(self.link, Link::Unconnected);
        if !self.link.try_close(ports, status, |outcome| settle(outcome, 0, route, dest, backlog, shared)) {
            return false;
        }
        if status == Status::Unreachable
            && was_connected
            && !shared.device.fabric.shares_memory_with(dest.gid)
        {
            log::error!("{dest}: {status}");
        }
        let left = shared.wqes.slab.iter().filter(|(_, wqe)| wqe.route == route);
        let mut left = Vec::from_iter(left.map(|(index, wqe)| (wqe.order, index)));
        left.sort_unstable();
        let persists = matches!(status, Status::Unresponsive | Status::Unreachable)
            && (was_connected || self.connect_at.is_some())
            && ports.has_stream_from(dest);
        for (_, index) in left {
            let wqe = &mut shared.wqes.slab[index];
            if persists && wqe.flags.contains(WrFlags::PERSISTENT) && !wqe.has_landed() {
                again.push(shared.wqes.take(index, status));
                continue;
            }
            if !wqe.has_landed() {
                wqe.status.note(status);
            }
            shared.wqes.end(index, &mut shared.events);
        }
        shared.events.push(Event::RouteFailed(route, status));
        true
    }

    /// Whether it has work that hardware would have sent by now. Retries, and work behind an outage, do not count.
    pub fn has_unsent(&self, shared: &Shared, ports: &Ports) -> bool {
        self.failure.is_none()
            && !shared.injector.blocks(self.dest)
            && (self.backlog.has_untried(shared) || !self.link.has_sent_all(ports))
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.failure {
            // A failed route cannot end while the peer is copying our memory, so look again soon.
            Some(_) => Some(clock::now() + CONNECT_INTERVAL),
            None => {
                [self.connect_at, self.backlog.deadline(), self.link.deadline()].into_iter().flatten().min()
            }
        }
    }
}

/// Acts on an outcome other than `Completed`. A request that the link gives back whole gets its WQE here.
/// `others` is as `Link::take_outcomes` gives it.
#[inline(never)]
pub fn settle(
    outcome: Outcome,
    others: u32,
    route: Route,
    dest: Addr,
    backlog: &mut Backlog,
    shared: &mut Shared,
) {
    let mut adopt = |request: Option<Request>, wr: SendWr, position| {
        shared.wqes.in_links -= usize::from(request.is_some());
        let Request { wr_id, flags } =
            request.unwrap_or(Request { wr_id: Wc::ANONYMOUS, flags: WrFlags::empty() });
        Wqe::new(&SendWr { wr_id, flags, ..wr }, route, dest, position)
    };
    let (wqe, status) = match outcome {
        Outcome::Ended { range, status, data } => {
            shared.wqes.slab[range.wqe].ranges -= others;
            return backlog.settle(range, status, data, shared);
        }
        Outcome::Completed { .. } => unreachable!("the requester takes these itself"),
        Outcome::Returned { request, fragment, status, data, local, position } => {
            let wr = SendWr {
                imm: fragment.imm(),
                remote: fragment.remote,
                ..SendWr::new(0, fragment.op, WrFlags::empty(), &local)
            };
            let copied = if fragment.op == Op::Send { data.to_vec() } else { Vec::new() };
            (
                Wqe { total: fragment.total, copied, local: local.clone(), ..adopt(request, wr, position) },
                status,
            )
        }
    };
    let (len, wqe) = (wqe.total, shared.wqes.insert(wqe));
    backlog.settle(WqeRange { wqe, offset: 0, len }, status, None, shared);
}
