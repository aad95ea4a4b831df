//! The initiator's half of a queue pair: it sends work requests on their way and completes them.
//!
//! A request is first handed whole to the link of its route (its connection to one peer). If the link takes
//! it and it succeeds, that is all. Any other becomes a WQE (`wqe`), which waits in its route's `backlog`,
//! and under faults in its `delays`.

mod backlog;
mod delays;
mod peer;
mod shared;
#[cfg(test)]
mod tests;
mod wqe;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::events::{Event, Events};
use super::responder::{FastResponding, RecvQueue};
use crate::os::stack::CallSite;
use crate::os::{Span, Stores, clock, prefetch_for_write};
use crate::sim::choice::Kinds;
use crate::sim::device::Device;
use crate::sim::faults::{Condition, Injector};
use crate::sim::host::{Counters, QpRecord};
use crate::sim::keys::{KeyCache, Pd, Pins};
use crate::sim::link::{
    Fragment, FragmentFlags, Link, Moment, News, NextSend, Outcome, Payload, Ports, Request, Sent, WqeRange,
};
use crate::sim::posted::Posted;
use crate::sim::work::{
    Access, Addr, Delivery, FastSink, Gid, MAX_PACKET, Op, QpConfig, QpType, RNR_FOREVER, Route, SendWr, Sgl,
    Sink, Status, Taken, Wc, WcKind, WrFlags,
};
use peer::Peer;
use shared::Shared;
use wqe::{Wqe, WqeBuffers, Wqes};

/// Injected delays run their course for this long once a queue pair is closing, so that they still reorder.
const CLOSING_DELAY: Duration = Duration::from_millis(200);

pub struct Requester {
    /// Whether requests may be handed whole to links: it is an SRD queue pair, with no faults and no trace.
    is_plain: bool,
    /// A send has been handed to a link since the last poll.
    has_sent: bool,
    /// Since the last full poll, `try_poll` has spared the program one that was due.
    has_put_off: bool,
    /// As in `FastResponding`.
    next_send: NextSend,
    peers: Slab<Peer>,
    by_dest: FxHashMap<Addr, u32>,
    last_used: u32,
    next_serial: u32,
    /// The routes that every poll looks at.
    busy: Vec<u32>,
    shared: Shared,
    /// Dropped last, since that frees the QP number for other processes.
    ports: Ports,
}

impl Requester {
    pub fn new(
        device: Arc<Device>,
        pd: Arc<Pd>,
        config: QpConfig,
        record: Arc<QpRecord>,
        counters: Counters,
        ports: Ports,
    ) -> Self {
        let injector =
            Injector::new(device.faults.clone(), device.profile, counters.qpn, device.trace.is_some());
        let shared = Shared {
            config,
            rnr_retry: RNR_FOREVER,
            wqes: Wqes::new(counters, device.trace.clone()),
            keys: KeyCache::new(pd),
            events: Events::default(),
            delays_end: None,
            injector: Box::new(injector),
            device,
            record,
        };
        let (peers, by_dest, busy) = Default::default();
        Self {
            is_plain: false,
            has_sent: false,
            has_put_off: false,
            next_send: NextSend::default(),
            peers,
            by_dest,
            last_used: 0,
            next_serial: 0,
            busy,
            shared,
            ports,
        }
    }

    pub fn configure(&mut self, qkey: u32, rnr_retry: u8) {
        self.shared.rnr_retry = rnr_retry;
        self.ports.set_qkey(qkey);
    }

    /// What the responder's side of a poll needs. Data that reads have fetched arrives there too.
    #[inline(always)]
    pub fn for_responder<'a>(
        &'a mut self,
    ) -> (&'a mut Ports, &'a mut Events, impl FnOnce() -> WqeBuffers<'a>) {
        let Shared { events, wqes, keys, .. } = &mut self.shared;
        (&mut self.ports, events, || WqeBuffers::new(wqes, keys))
    }

    #[inline(always)]
    pub fn events(&mut self) -> &mut Events {
        &mut self.shared.events
    }

    #[inline(always)]
    pub fn route(&mut self, dest: Addr) -> Route {
        match self.peers.get(self.last_used as usize) {
            Some(peer)
                if peer.dest == dest && peer.failure.is_none() && !peer.link.has_lapsed(&self.ports) =>
            {
                Route { index: self.last_used, ..peer.route }
            }
            _ => self.find_route(dest.gid, dest.qpn, dest.qkey),
        }
    }

    /// Takes the address apart, so that the caller's can stay in registers.
    #[inline(never)]
    fn find_route(&mut self, gid: Gid, qpn: u16, qkey: u32) -> Route {
        let dest = Addr { gid, qpn, qkey };
        if let Some(peer) = self.by_dest.get(&dest).map(|index| &mut self.peers[*index as usize])
            && peer.link.has_lapsed(&self.ports)
        {
            peer.failure.get_or_insert(Status::Unresponsive);
            mark_busy(peer, &mut self.busy);
        }
        self.last_used = match self.by_dest.get(&dest) {
            Some(index) if self.peers[*index as usize].failure.is_none() => *index,
            _ => {
                self.next_serial = self.next_serial.wrapping_add(1).max(1);
                let route = Route { index: self.peers.vacant_key() as u32, serial: self.next_serial };
                let peer =
                    self.peers.vacant_entry().insert(Peer::new(route, dest, &self.shared, &mut self.ports));
                mark_busy(peer, &mut self.busy);
                self.by_dest.insert(dest, route.index);
                self.shared.record.add_peer(dest);
                route.index
            }
        };
        self.peers[self.last_used as usize].route
    }

    pub fn is_open(&self, route: Route) -> bool {
        self.peers.get(route.index as usize).is_some_and(|peer| peer.route == route && peer.failure.is_none())
    }

    pub fn pin_keys(&mut self, sgl: &Sgl) -> Option<Pins> {
        self.shared.keys.pin(sgl, Access::empty()).ok()
    }

    pub fn check_keys(&mut self, sgl: &Sgl, needs: Access) -> bool {
        self.shared.keys.check(sgl, needs)
    }

    #[inline(always)]
    pub fn outstanding(&self) -> usize {
        self.shared.wqes.slab.len() + self.shared.wqes.in_links
    }

    /// Tries to hand a send of one packet to the link of a route, which may have ended. False if nothing was done.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        route: Route,
        request: Request,
        imm: Option<u32>,
        len: usize,
        fill: impl FnOnce(Span, Stores),
    ) -> bool {
        let peer = open_peer(&mut self.peers, route);
        let (Some(peer), Shared { wqes, rnr_retry, .. }) = (peer, &mut self.shared) else { return false };
        // A send that may fail for want of a receive is not forgotten, since its owner has to be told which it was.
        let is_forgettable = request.flags.contains(WrFlags::FORGETTABLE);
        let suits = self.is_plain
            && len <= wqes.counters.profile.mtu
            && (!is_forgettable || *rnr_retry == RNR_FOREVER);
        // A send does not overtake RDMA. On EFA it may, but here only fault injection reorders them.
        if !(suits
            && peer.failure.is_none()
            && (!peer.busy || (peer.backlog.is_clear() && peer.link.has_landed_all())))
        {
            return false;
        }
        let send = Fragment::send(FragmentFlags::new(request.flags, imm.is_some()), imm.unwrap_or(0), len);
        let mut has_work = false;
        let is_taken = peer.link.try_send(
            request,
            send,
            self.has_sent,
            #[inline(always)]
            |into, stores, sent: Sent| {
                // First, so that none of this has to be kept across the copy.
                (self.has_sent, self.next_send, has_work) = (true, sent.next_send, sent.has_work);
                wqes.in_links += usize::from(!is_forgettable);
                wqes.counters.posted_sends(1, len);
                fill(into, stores);
            },
        );
        if has_work {
            mark_busy(peer, &mut self.busy);
        }
        is_taken
    }

    /// As `try_send`, for a read or a write of one buffer. It gives `Done` only if it `may_be_done`.
    #[inline(always)]
    pub fn try_rdma(&mut self, route: Route, wr: &SendWr, may_be_done: bool) -> Taken {
        let peer = open_peer(&mut self.peers, route);
        let (Some(peer), Shared { wqes, keys, events, .. }) = (peer, &mut self.shared) else {
            return Taken::No;
        };
        let is_simple = self.is_plain
            && peer.failure.is_none()
            && wr.imm.is_none()
            && !wr.flags.contains(WrFlags::INLINE);
        let Some(local) = wr.local.single() else { return Taken::No };
        if !(is_simple && keys.check_one(local, wr.op.local_right())) {
            return Taken::No;
        }
        let rdma = Fragment {
            op: wr.op,
            remote: wr.remote,
            ..Fragment::send(FragmentFlags::new(wr.flags, false), 0, local.0.len())
        };
        let request = Request { wr_id: wr.wr_id, flags: wr.flags };
        // Completions that wait for the program come first.
        let may_be_done = may_be_done && events.is_empty();
        let taken = peer.link.try_rdma(&mut self.ports, keys, request, rdma, local, may_be_done);
        match taken {
            Taken::No => return taken,
            Taken::Started => {
                wqes.in_links += 1;
                mark_busy(peer, &mut self.busy);
            }
            Taken::Done => peer.backlog.note_success(),
        }
        wqes.counters.posted(wr.op, rdma.len);
        taken
    }

    #[inline]
    pub fn post(&mut self, route: Route, wr: &SendWr) {
        if !self.shared.keys.check(wr.local, wr.op.local_right()) {
            return self.reject(self.peers[route.index as usize].dest, wr, Status::InvalidLkey);
        }
        let (request, payload) =
            (Request { wr_id: wr.wr_id, flags: wr.flags }, Payload { copied: wr.head, local: wr.local });
        let is_taken = match wr.op {
            Op::Send => {
                self.peers[route.index as usize].link.make_room(payload.len())
                    && self.try_send(route, request, wr.imm, payload.len(), |into, stores| {
                        payload.gather_with(stores, 0, into)
                    })
            }
            Op::Read | Op::Write => self.try_rdma(route, wr, false) == Taken::Started,
        };
        if !is_taken {
            self.post_wqe(route, wr, payload);
        }
    }

    #[inline(never)]
    fn post_wqe(&mut self, route: Route, wr: &SendWr, payload: Payload) {
        if !self.is_plain && self.shared.injector.explorer.is_on() {
            self.shared.injector.explore(wr);
            if self.could_be_plain() {
                // What the explorer has not chosen goes at full speed.
                self.is_plain = true;
                self.post(route, wr);
                return self.is_plain = false;
            }
        }
        let (peer, shared, ports) =
            (&mut self.peers[route.index as usize], &mut self.shared, &mut self.ports);
        let send = Fragment::send(
            FragmentFlags::new(wr.flags, wr.imm.is_some()),
            wr.imm.unwrap_or(0),
            payload.len(),
        );
        let may_start = self.is_plain
            && wr.op == Op::Send
            && send.len <= MAX_PACKET
            && peer.failure.is_none()
            && peer.backlog.is_clear();
        let has_started = may_start
            && peer.link.start_early(
                ports,
                send,
                shared.wqes.slab.vacant_key(),
                payload,
                wr.flags.contains(WrFlags::SIGNALED),
            );
        let mut wqe = Wqe::new(wr, route, peer.dest, peer.link.position());
        shared.wqes.counters.posted(wr.op, wqe.total);
        if shared.config.kind == QpType::Ud {
            // A datagram is done once the adapter has it, and is dropped if it cannot be kept.
            shared.wqes.report(&wqe, &mut shared.events);
            (wqe.flags, wqe.silent) = ((wqe.flags - WrFlags::SIGNALED) | WrFlags::INLINE, true);
            if shared.wqes.slab.len() >= shared.device.profile.max_sq_wr {
                return;
            }
        }
        wqe.keep(payload);
        if shared.reports_stuck_sends() {
            wqe.site = Some(Posted::current().map_or_else(CallSite::here, |posted| posted.site));
        }
        let len = wqe.total;
        let mut range = Some(WqeRange { wqe: shared.wqes.insert(wqe), offset: 0, len });
        mark_busy(peer, &mut self.busy);
        if has_started {
            return;
        }
        if shared.injector.is_active() {
            range = range.and_then(|range| peer.backlog.delays.get_or_insert_default().admit(range, shared));
        }
        range.inspect(|range| peer.enqueue(*range, shared, ports));
        if range.is_some() && peer.backlog.ready.is_empty() {
            peer.link.progress(ports, &mut WqeBuffers::new(&shared.wqes, &mut shared.keys), Moment::Post);
        } else {
            // Taking the link's outcomes frees room in it.
            advance(peer, shared, ports, Moment::Poll, None::<&mut Vec<Wc>>);
        }
    }

    /// Completes a work request that may not even start.
    pub fn reject(&mut self, dest: Addr, wr: &SendWr, status: Status) {
        let wqe = Wqe { status, ..Wqe::new(wr, Route::default(), dest, 0) };
        self.shared.wqes.counters.posted(wr.op, wqe.total);
        self.shared.wqes.report(&wqe, &mut self.shared.events);
    }

    /// Advances the routes that have work in hand. True if any moved.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        if !self.is_plain {
            self.shared.injector.note_poll(false);
        }
        (self.has_sent, self.has_put_off) = (false, false);
        !self.busy.is_empty() && self.advance_busy(false, Some(sink))
    }

    /// The common case of a poll of the whole queue pair. False if a full one has to follow.
    #[inline(always)]
    pub fn try_poll(&mut self, queue: &RecvQueue, sink: &mut impl FastSink) -> bool {
        let Self { peers, busy, shared, ports, next_send, .. } = self;
        if !(self.is_plain && shared.events.is_empty()) {
            return false;
        }
        let mut responder = FastResponding { queue, sink, next_send, late: None };
        let mut is_done = ports.try_poll(&mut responder);
        responder.late.inspect(|line| prefetch_for_write(*line));
        self.has_sent = false;
        let mut at = 0;
        while let Some(index) = busy.get(at) {
            let Some(peer) = peers.get_mut(*index as usize) else { return false };
            match peer.try_poll(
                &mut shared.wqes,
                #[inline(always)]
                |wr_id| {
                    // A program that hears of this may post the receive which a message lacks. Between full polls it gets one such chance.
                    is_done = is_done || !std::mem::replace(&mut self.has_put_off, true);
                    sink.sent(wr_id).then(|| sink.takes_more())
                },
            ) {
                Some(true) => at += 1,
                Some(false) => {
                    peer.busy = false;
                    busy.swap_remove(at);
                }
                None => return false,
            }
        }
        is_done
    }

    /// True if a peer has hung up.
    pub fn take_news(&mut self, news: &News) -> bool {
        self.peers
            .iter_mut()
            .fold(false, |any, (_, peer)| peer.link.take_news(&self.ports, peer.route, news) | any)
    }

    /// Advances every route, and ends those that have failed.
    pub fn sweep<S: Sink>(&mut self, sink: Option<&mut S>) -> bool {
        self.peers.iter_mut().for_each(|(_, peer)| mark_busy(peer, &mut self.busy));
        self.advance_busy(true, sink)
    }

    fn advance_busy<S: Sink>(&mut self, sweeping: bool, mut sink: Option<&mut S>) -> bool {
        let Self { peers, shared, ports, .. } = self;
        let moment = if sink.is_some() { Moment::Poll } else { Moment::Away };
        let (mut worked, mut has_failure) = (false, false);
        self.busy.retain(|index| {
            let peer = &mut peers[*index as usize];
            worked |= advance(peer, shared, ports, moment, sink.as_deref_mut());
            has_failure |= peer.failure.is_some();
            peer.busy = peer.failure.is_some() || peer.link.has_work(ports) || !peer.backlog.is_empty();
            peer.busy
        });
        (has_failure && self.end_failed(sweeping)) | worked
    }

    /// True if any route has ended.
    #[cold]
    fn end_failed(&mut self, sweeping: bool) -> bool {
        let Self { peers, by_dest, busy, shared, ports, .. } = self;
        let (mut again, mut ended) = (Vec::new(), false);
        busy.retain(|index| {
            let peer = &mut peers[*index as usize];
            // A peer's last sends lie in its own lane, which only a sweep is sure to have read to the end.
            if (sweeping || matches!(peer.link, Link::Unconnected)) && peer.try_end(shared, ports, &mut again)
            {
                if by_dest.get(&peer.dest) == Some(index) {
                    by_dest.remove(&peer.dest);
                }
                peers.remove(*index as usize);
                ended = true;
                return false;
            }
            peer.busy = peer.link.has_work(ports) || !peer.backlog.is_empty();
            peer.busy
        });
        for Wqe { wr_id, flags, imm, dest, copied, .. } in again {
            let route = self.route(dest);
            self.post(
                route,
                &SendWr { imm, head: &copied, ..SendWr::new(wr_id, Op::Send, flags, Sgl::NONE) },
            );
        }
        ended
    }

    /// Gives the device's condition, if the faults have changed.
    pub fn follow_faults(&mut self) -> Option<Condition> {
        let condition = self.shared.injector.follow(self.shared.record.faults());
        self.is_plain = self.could_be_plain() && !self.shared.injector.explorer.is_on();
        condition
    }

    fn could_be_plain(&self) -> bool {
        self.shared.config.kind == QpType::Srd
            && !self.shared.injector.is_active()
            && !self.shared.reports_stuck_sends()
    }

    pub fn explore_receive(&mut self, mut offered: Kinds, posted: &Posted) -> Option<(Kinds, Duration)> {
        let Shared { config, rnr_retry, injector, .. } = &mut self.shared;
        offered.set(Kinds::RNR, config.kind == QpType::Srd && !config.offloads && *rnr_retry != RNR_FOREVER);
        injector.explorer.is_on().then(|| injector.explorer.receive(offered, posted))?
    }

    #[inline(always)]
    pub fn feigns_full(&mut self, needs_polling: bool) -> bool {
        let Shared { injector, device, wqes, .. } = &mut self.shared;
        !self.is_plain && injector.feigns_full(needs_polling, &device.checker, wqes.counters.qpn)
    }

    /// The program is about to block, which counts as polling until it polls again.
    pub fn note_blocking(&mut self) {
        self.shared.injector.note_poll(true);
    }

    /// From the next `follow_faults` on, it is as if the device had had a fatal error.
    pub fn kill(&mut self) {
        self.shared.injector.kill();
    }

    /// Fails every route. Sweeps end them, each once its peer is out of our buffers.
    pub fn flush(&mut self) {
        for (_, peer) in &mut self.peers {
            peer.failure.get_or_insert(Status::Flushed);
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.peers.is_empty() && !self.ports.is_being_written()
    }

    /// For a queue pair that is closing. `None` once what was posted has come as far as `goal`; until then, a figure
    /// that rises as it does.
    pub fn delivering(&mut self, goal: Delivery) -> Option<u64> {
        self.shared.delays_end.get_or_insert_with(|| clock::now() + CLOSING_DELAY);
        let Self { peers, ports, shared, .. } = self;
        let is_unfinished = match goal {
            Delivery::Taken => {
                peers.iter().for_each(|(_, peer)| peer.link.announce_closing(ports));
                peers.iter().any(|(_, peer)| !(peer.backlog.is_empty() && peer.link.is_delivered(ports)))
            }
            Delivery::Sent => peers.iter().any(|(_, peer)| peer.has_unsent(shared, ports)),
        };
        (ports.confirm() || is_unfinished).then_some(shared.wqes.ended)
    }

    /// Asks every peer to wake us when it has something for us, or to stop doing so. True if that is news to any.
    pub fn request_wakeups(&self, wanted: bool) -> bool {
        let changed = self.ports.request_wakeups(wanted);
        self.peers.iter().fold(changed, |changed, (_, peer)| peer.link.request_wakeups(wanted) | changed)
    }

    /// Says when the queue pair has to be run again, should no descriptor have news before.
    pub fn prepare_to_sleep(&mut self) -> Option<Instant> {
        let routes = self.busy.iter().filter_map(|index| self.peers[*index as usize].deadline());
        routes.chain(self.ports.prepare_to_sleep()).chain(self.shared.injector.next_change).min()
    }
}

/// `None` if the route has ended.
#[inline(always)]
fn open_peer(peers: &mut Slab<Peer>, route: Route) -> Option<&mut Peer> {
    peers.get_mut(route.index as usize).filter(|peer| peer.route.serial == route.serial)
}

#[inline(always)]
fn mark_busy(peer: &mut Peer, busy: &mut Vec<u32>) {
    if !std::mem::replace(&mut peer.busy, true) {
        busy.push(peer.route.index);
    }
}

/// Takes a route's outcomes, and starts what it can. True if anything moved.
#[inline(always)]
fn advance<S: Sink>(
    peer: &mut Peer,
    shared: &mut Shared,
    ports: &mut Ports,
    moment: Moment,
    mut sink: Option<&mut S>,
) -> bool {
    let mut worked = false;
    // Twice, since `progress` may have outcomes at once.
    for is_first_look in [true, false] {
        let Peer { route, dest, link, backlog, .. } = peer;
        let failure = link.take_outcomes(
            ports,
            #[inline(always)]
            |outcome, others| {
                worked = true;
                let Outcome::Completed { request: Request { wr_id, flags }, op, len } = outcome else {
                    return peer::settle(outcome, others, *route, *dest, backlog, shared);
                };
                let Shared { wqes, events, .. } = shared;
                wqes.end_in_link();
                backlog.note_success();
                let wc = Wc {
                    wr_id,
                    kind: WcKind::Sent(op, *route),
                    status: Status::Ok,
                    len,
                    imm: None,
                    peer: *dest,
                };
                match &mut sink {
                    _ if !flags.contains(WrFlags::SIGNALED) => {}
                    Some(sink) if events.is_empty() => sink.done(wc),
                    _ => events.push(Event::Done(wc)),
                }
            },
        );
        peer.failure = peer.failure.or(failure);
        if !is_first_look || peer.failure.is_some() {
            break;
        }
        if !peer.backlog.is_empty() {
            worked |= peer.start_due(shared, ports);
        }
        if !peer.link.progress(ports, &mut WqeBuffers::new(&shared.wqes, &mut shared.keys), moment) {
            break;
        }
        worked = true;
    }
    worked
}
