//! A queue pair's working parts, and the order in which they are run.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use slab::Slab;

use super::counters::Counters;
use super::lane::{Consumer, Door, Socket};
use super::requester::Requester;
use super::responder::{Inbox, Responder};
use super::roster::Record;
use super::udp::{Executor, Port};
use super::*;
use crate::error::{Context, Error, Result};
use crate::os::fork::Fd;
use crate::os::{Span, fence, sys};

/// Bytes of one lane executed in one poll, and in one sweep. The latter is more than a lane holds.
const POLL_BATCH: usize = 32 << 10;
const SWEEP_BATCH: usize = 4 << 20;
const ACCEPT_INTERVAL: Duration = Duration::from_millis(100);

/// Which socket is ready.
#[derive(Clone, Copy)]
pub enum Token {
    Door,
    Caller(usize),
    Stream(Stream),
    Route(usize),
    Port,
}

impl Token {
    fn pack(self) -> epoll::EventData {
        let (kind, index) = match self {
            Self::Door => (0, 0),
            Self::Caller(index) => (1, index),
            Self::Stream(index) => (2, index),
            Self::Route(index) => (3, index),
            Self::Port => (4, 0),
        };
        epoll::EventData::new_u64((index as u64) << 8 | kind)
    }

    fn unpack(data: u64) -> Self {
        let index = (data >> 8) as usize;
        match data as u8 {
            0 => Self::Door,
            1 => Self::Caller(index),
            2 => Self::Stream(index),
            3 => Self::Route(index),
            _ => Self::Port,
        }
    }
}

/// Edge-triggered, so that a socket we cannot serve yet does not spin the service thread.
pub fn watch(poller: BorrowedFd, socket: impl AsFd, token: Token) -> Result<()> {
    epoll::add(poller, socket, token.pack(), epoll::EventFlags::IN | epoll::EventFlags::ET)
        .context("cannot watch a socket")
}

/// Closing is not enough: a child between `vfork` and `exec` may hold the socket open.
pub fn unwatch(poller: BorrowedFd, socket: impl AsFd) {
    let _ = epoll::delete(poller, socket);
}

struct Inbound {
    lane: Consumer,
    /// It had work since the last sweep.
    used: bool,
}

pub struct Engine {
    requester: Requester,
    responder: Responder,
    events: Events,
    inbound: Slab<Inbound>,
    /// Polled every time. The cold ones take turns, one for each poll.
    hot: Vec<Stream>,
    cold: Vec<Stream>,
    next_cold: usize,
    /// Before the door, so that it ends while the number is still ours.
    record: Arc<Record>,
    door: Door,
    /// Connected, but not yet greeted by.
    callers: Slab<Socket>,
    accept_again: Option<Instant>,
    poller: Arc<Fd>,
    device: Arc<Device>,
}

impl Engine {
    pub(super) fn new(device: &Arc<Device>, pd: &Arc<Pd>, config: QpConfig) -> Result<Self> {
        let poller = Arc::new(
            Fd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC)).context("cannot make an epoll")?,
        );
        let mut first = 0;
        let (door, addr, counters, port) = loop {
            let door = Door::open(device.gid.device(), first)?;
            let addr = Addr { gid: device.gid, qpn: door.qpn, qkey: 0 };
            let counters = Counters { table: device.table.clone(), qpn: door.qpn };
            let open = |network| Port::open(network, addr, config.kind, counters.clone(), poller.clone());
            match device.network.as_ref().map(open).transpose() {
                // Another program has this number's UDP port.
                Err(error) if error.errno == libc::EADDRINUSE => first = door.qpn + 1,
                port => break (door, addr, counters, port?),
            }
        };
        watch(poller.as_fd(), &door, Token::Door)?;
        let record =
            Arc::new(Record::new(device.clone(), addr, config.kind, port.as_ref().map(|port| port.number)));
        let mut engine = Self {
            requester: Requester::new(config.kind, pd, &counters, poller.clone(), record.clone(), port),
            responder: Responder::new(addr, config, pd.clone(), counters),
            events: Events::default(),
            inbound: Slab::new(),
            hot: Vec::new(),
            cold: Vec::new(),
            next_cold: 0,
            record,
            door,
            callers: Slab::new(),
            accept_again: None,
            poller,
            device: device.clone(),
        };
        engine.follow_faults();
        Ok(engine)
    }

    pub fn addr(&self) -> Addr {
        self.responder.addr
    }

    pub fn configure(&mut self, qkey: u32, rnr_retry: u8, state: QpState) {
        self.record.set_state(state, qkey);
        (self.responder.addr.qkey, self.responder.receiving) = (qkey, state.receives());
        self.requester.configure(qkey, rnr_retry);
    }

    /// Finds or opens the way to a peer. It is good until the engine is let go or polled.
    #[inline(always)]
    pub fn route(&mut self, dest: Addr) -> Route {
        self.requester.route(dest)
    }

    /// Whether a route found earlier is still good.
    pub fn is_open(&self, route: Route) -> bool {
        self.requester.is_open(route)
    }

    /// Counts from 0 on each route, as its peer's stream starts afresh.
    #[inline(always)]
    pub fn next_psn(&mut self, route: Route) -> u32 {
        self.requester.next_psn(route)
    }

    /// The quickest send, with no completion: `fill` writes it in place. Both closures are given its PSN. False if it
    /// cannot go at once; `post` it then.
    #[inline(always)]
    pub fn try_inject(
        &mut self,
        dest: Addr,
        imm: Option<u32>,
        len: usize,
        wr_id: impl FnOnce(u32) -> u64,
        fill: impl Fn(u32, Span),
    ) -> bool {
        debug_assert!(len <= limits::MAX_SEND);
        self.requester.try_inject(dest, imm, len, wr_id, fill)
    }

    /// As `try_inject`, and quicker still, but only for the peer on this host that was sent to last.
    #[inline(always)]
    pub fn try_inject_again(
        &mut self,
        dest: Addr,
        imm: Option<u32>,
        len: usize,
        fill: impl FnOnce(u32, Span),
    ) -> bool {
        self.requester.try_inject_again(dest, imm, len, fill)
    }

    /// Always accepted: depth and size limits are the driver's to keep.
    #[inline(always)]
    pub fn post(&mut self, route: Route, wr: &SendWr) {
        debug_assert!(wr.op != Op::Send || wr.head.len() + wr.local.len() <= limits::MAX_TRAIN);
        self.requester.post(route, wr, &mut self.events);
    }

    /// Completes a work request with an error, without starting it.
    pub fn reject(&mut self, dest: Addr, wr: &SendWr, status: Status) {
        self.requester.reject(dest, wr, status, &mut self.events);
    }

    pub fn post_recv(&mut self, wr_id: u64, sgl: &Sgl) {
        self.responder.post(wr_id, sgl);
    }

    /// Work requests that have not completed, not counting unsignalled sends that have left.
    #[inline(always)]
    pub fn outstanding(&self) -> usize {
        self.requester.outstanding()
    }

    /// Whether chaos refuses the next post for now. If it `needs_polling`, that may last until a poll.
    #[inline(always)]
    pub fn feigns_full(&mut self, needs_polling: bool) -> bool {
        self.requester.feigns_full(needs_polling)
    }

    /// The program is about to block, which counts as polling until it polls again.
    pub(super) fn note_waiting(&mut self) {
        self.requester.note_waiting();
    }

    /// Whether the keys in a list cover its buffers.
    pub fn check_keys(&mut self, sgl: &Sgl, needs: Access) -> bool {
        self.responder.keys.check(sgl, needs)
    }

    /// Lets one peer read a buffer, until `conceal`.
    pub fn expose(&mut self, peer: Addr, span: Span<'static>) -> Remote {
        self.responder.expose(peer, span)
    }

    /// False while the peer is in the middle of reading: try again.
    pub fn conceal(&mut self, rkey: u32) -> bool {
        self.responder.conceal(rkey)
    }

    /// While set, sends that come when the program is away are refused rather than held.
    pub fn set_sated(&mut self, sated: bool) {
        self.responder.sated = sated;
    }

    pub(super) fn is_sated(&self) -> bool {
        self.responder.sated
    }

    /// Stops receiving, and ends all work as flushed. See `is_flushed`.
    pub fn flush(&mut self) {
        self.responder.flush(&mut self.events);
        self.requester.flush();
        self.sweep::<Vec<Wc>>(None);
    }

    /// After `flush`: whether every peer is out of our buffers.
    pub fn is_flushed(&self) -> bool {
        !self.requester.has_routes() && self.inbound.iter().all(|(_, inbound)| !inbound.lane.is_attached())
    }

    /// `None` once peers have taken all that was posted; until then, a figure that rises as they do.
    pub fn delivering(&mut self) -> Option<u64> {
        let unconfirmed = self.requester.port().is_some_and(|port| port.transport.confirm(Instant::now()));
        (unconfirmed || self.requester.is_delivering()).then(|| self.requester.progress())
    }

    pub(super) fn poller(&self) -> Arc<Fd> {
        self.poller.clone()
    }

    pub(super) fn events(&mut self) -> &mut Events {
        &mut self.events
    }

    /// The fast path: no system call, clock or allocation. True if anything happened.
    #[inline(always)]
    pub(super) fn poll<S: Sink>(&mut self, sink: &mut S) -> bool {
        let mut worked = false;
        if !self.cold.is_empty() {
            self.next_cold = if self.next_cold + 1 < self.cold.len() { self.next_cold + 1 } else { 0 };
            let inbound = &mut self.inbound[self.cold[self.next_cold]];
            if inbound.lane.has_work() {
                self.hot.push(self.cold.swap_remove(self.next_cold));
            }
        }
        for stream in &self.hot {
            let inbound = &mut self.inbound[*stream];
            if inbound.lane.has_work() {
                inbound.used = true;
                worked |= inbound.lane.poll_with(&mut self.responder, &mut self.events, sink, POLL_BATCH);
            }
        }
        if self.requester.port().is_some_and(|port| port.is_warm()) && self.poll_port(Some(sink), false) {
            worked = true;
            if self.requester.port().is_some_and(Port::puts_program_first) {
                return self.events.deliver(sink) | true;
            }
        }
        worked |= self.requester.poll(&mut self.events);
        self.events.deliver(sink) | worked
    }

    #[inline(never)]
    fn poll_port<S: Sink>(&mut self, sink: Option<&mut S>, sweeping: bool) -> bool {
        let Self { responder, events, record, device, .. } = self;
        let mut target =
            Executor { inbox: Inbox { responder, events, sink }, record, device, opened: Default::default() };
        self.requester.poll_port(&mut target, sweeping)
    }

    /// Takes up a change of faults, if there is one.
    pub(super) fn follow_faults(&mut self) {
        let Some(condition) = self.requester.follow_faults() else { return };
        self.responder.deaf = condition.port_down && !condition.fatal;
        if condition.fatal {
            self.responder.flush(&mut self.events);
            self.requester.flush();
        }
    }

    /// Looks at every link, ends those that are finished, and sorts the hot from the cold.
    #[inline(never)]
    pub(super) fn sweep<S: Sink>(&mut self, mut sink: Option<&mut S>) -> bool {
        if let Some(due) = self.accept_again.filter(|at| *at <= Instant::now()) {
            // Those that have a socket already come first for the descriptors that are free.
            let waiting: Vec<_> = self.callers.iter().map(|(caller, _)| caller).collect();
            waiting.into_iter().for_each(|caller| self.greet(caller));
            self.accept();
            self.accept_again.take_if(|at| *at == due);
        }
        self.follow_faults();
        let mut worked = self.poll_port(sink.as_deref_mut(), true);
        self.hot.clear();
        self.cold.clear();
        self.inbound.retain(|stream, inbound| {
            let moved =
                inbound.lane.poll(&mut self.responder, &mut self.events, sink.as_deref_mut(), SWEEP_BATCH);
            worked |= moved;
            if inbound.lane.is_finished() {
                inbound.lane.abandon(&mut Inbox::<S> {
                    responder: &mut self.responder,
                    events: &mut self.events,
                    sink: None,
                });
                self.events.push(Event::Closed(inbound.lane.origin.stream));
                unwatch(self.poller.as_fd(), &inbound.lane);
                return false;
            }
            inbound.lane.publish();
            let hot = std::mem::take(&mut inbound.used) || moved;
            if hot { &mut self.hot } else { &mut self.cold }.push(stream);
            true
        });
        self.requester.sweep(&mut self.events) | worked
    }

    /// Sees to new peers, doorbells and hang-ups. A sweep must follow.
    pub(super) fn serve_sockets(&mut self) {
        loop {
            let ready = sys::ready(self.poller.as_fd());
            if ready.len() == 0 {
                return;
            }
            for token in ready {
                match Token::unpack(token) {
                    Token::Door => self.accept(),
                    Token::Caller(index) => self.greet(index),
                    Token::Stream(stream) => {
                        self.inbound.get_mut(stream).into_iter().for_each(|i| i.lane.drain_socket())
                    }
                    Token::Route(index) => self.requester.socket_ready(index),
                    Token::Port => self.requester.port().into_iter().for_each(Port::socket_ready),
                }
            }
        }
    }

    fn accept(&mut self) {
        let mut accept_all = || {
            while let Some(socket) = self.door.accept()? {
                watch(self.poller.as_fd(), &socket, Token::Caller(self.callers.vacant_key()))?;
                self.callers.insert(socket);
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = accept_all() {
            self.accept_later(&error);
        }
    }

    fn accept_later(&mut self, error: &Error) {
        if self.accept_again.replace(Instant::now() + ACCEPT_INTERVAL).is_none() {
            log::error!("{error}; trying again until it works");
        }
    }

    fn greet(&mut self, caller: usize) {
        let Some(greeting) = self.callers.get(caller).map(Socket::greeting) else { return };
        match &greeting {
            Err(error) if error.errno == libc::EAGAIN => return,
            Err(error) if error.errno == libc::EMFILE => return self.accept_later(error),
            _ => {}
        }
        let (socket, stream) = (self.callers.remove(caller), self.inbound.vacant_key());
        unwatch(self.poller.as_fd(), &socket);
        let lane = greeting.and_then(|(greeting, file)| {
            let lane = Consumer::new(socket, greeting, file, 2 * stream, self.device.settings.cma)?;
            watch(self.poller.as_fd(), &lane, Token::Stream(stream)).map(|()| lane)
        });
        match lane {
            Ok(lane) => {
                self.record.add_peer(lane.origin.src);
                self.inbound.insert(Inbound { lane, used: true });
            }
            Err(error) if error.errno == libc::ECONNRESET => {}
            Err(error) => log::error!("turned a peer away: {error}"),
        }
    }

    /// Asks every peer to ring for us, or to stop. True if that is news to any.
    pub(super) fn doze(&self, asleep: bool) -> bool {
        self.inbound
            .iter()
            .fold(self.requester.doze(asleep), |changed, (_, inbound)| inbound.lane.doze(asleep) | changed)
    }

    /// Works for an absent program. Says when to come again, if before the next doorbell.
    pub(super) fn settle(&mut self) -> Option<Instant> {
        let mut worked = self.sweep::<Vec<Wc>>(None);
        if !worked && self.doze(true) {
            fence::heavy();
            worked = self.sweep::<Vec<Wc>>(None);
        }
        if worked {
            Some(Instant::now())
        } else {
            self.requester.port().into_iter().for_each(Port::watch);
            self.requester.deadline().into_iter().chain(self.accept_again).min()
        }
    }
}
