//! A queue pair: the program's handle on it, and the order in which its requester and responder are run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attention::{Attention, SOCKETS, SWEEP};
use super::events::Events;
use super::requester::Requester;
use super::responder::{RecvQueue, Responding};
use super::service::{self, Client, Served, Service};
use crate::error::Result;
use crate::os::biased::{Guard, Owner};
use crate::os::clock;
use crate::os::{Span, Stores, fence};
use crate::sim::choice::Kinds;
use crate::sim::device::Device;
use crate::sim::host::{Admin, Counters, QpRecord};
use crate::sim::keys::{Pd, Pins, wait_for_copies};
use crate::sim::link::{Ports, Request};
use crate::sim::posted::Posted;
use crate::sim::work::{
    Access, Addr, Delivery, FastSink, QpConfig, QpState, Route, SendWr, Sgl, Sink, Status, Taken, Wc, WrFlags,
};

/// Told, on the service thread, that events wait for a program that is not polling.
pub trait Listener: Send + Sync {
    /// It may take them, or leave them for the next poll.
    fn notify(&self, events: &mut Events);
}

/// Passed in place of a poll's sink when the service thread runs the queue pair.
const AWAY: Option<&mut Vec<Wc>> = None;

/// The state of a queue pair, used by one thread at a time: the program's or the service thread.
struct Engine {
    /// Dropped before `requester`, whose ports free the QP number for other processes.
    recv: RecvQueue,
    requester: Requester,
    listener: Arc<dyn Listener>,
}

pub struct Qp {
    engine: Owner<Engine>,
    attention: Arc<Attention>,
    service: Arc<Service>,
    client: usize,
}

/// A queue pair's send queue, locked against the service thread. No route ends while it lives.
pub struct Posting<'a>(Guard<'a, Engine>);

impl Qp {
    pub fn create(
        device: &Arc<Device>,
        pd: &Arc<Pd>,
        config: QpConfig,
        listener: Arc<dyn Listener>,
    ) -> Result<Self> {
        device.command(Admin::CreateQpErr, || {
            device.check_allowance(
                device.qps.own_count(),
                device.faults.plan().faults.max_qp,
                "queue pairs",
            )?;
            let service = Service::get()?;
            let mut counters = Counters { map: device.table.map.clone(), qpn: 0, profile: device.profile };
            let ports = Ports::open(&device.fabric, config.kind, &pd.table, &mut counters)?;
            device.table.reserve_qp(ports.addr().qpn)?;
            let record =
                Arc::new(QpRecord::new(device.qps.clone(), ports.addr(), config.kind, ports.udp_port()));
            let descriptor = ports.descriptor();
            let recv = RecvQueue::new(device.clone(), pd.clone(), config, record.clone(), counters.clone());
            let requester = Requester::new(device.clone(), pd.clone(), config, record, counters, ports);
            let mut engine = Engine { recv, requester, listener };
            engine.follow_faults();
            let ((engine, shared), attention) = (Owner::new(engine), Arc::new(Attention::new()));
            let client = service.add(Client::new(shared, attention.clone(), descriptor))?;
            Ok(Self { engine, attention, service, client })
        })
    }

    /// Locks the queue pair's state, taking it back from the service thread if that had it.
    #[inline(always)]
    fn engine(&mut self) -> (Guard<'_, Engine>, &Attention) {
        (self.engine.lock(|engine| engine.resume(&self.attention, &self.service)), &self.attention)
    }

    pub fn addr(&mut self) -> Addr {
        self.engine().0.recv.addr
    }

    pub fn configure(&mut self, qkey: u32, rnr_retry: u8, state: QpState) {
        let (mut engine, _) = self.engine();
        engine.recv.configure(qkey, state);
        engine.requester.configure(qkey, rnr_retry);
    }

    #[inline(always)]
    pub fn posting(&mut self) -> Posting<'_> {
        Posting(self.engine().0)
    }

    /// As `posting`, unless the service thread has taken over.
    #[inline(always)]
    pub fn try_posting(&mut self) -> Option<Posting<'_>> {
        self.engine.try_lock().map(Posting)
    }

    /// Call before posting a receive. It may wait, or give one of the `offered` kinds for the caller to carry out.
    pub fn explore_receive(&mut self, offered: Kinds, posted: &Posted) -> Option<(Kinds, Duration)> {
        let chosen = self.engine().0.requester.explore_receive(offered, posted)?;
        let (Kinds::RNR, hold) = chosen else { return Some(chosen) };
        // The service thread refuses sends meanwhile.
        self.park();
        clock::sleep(hold);
        None
    }

    pub fn post_recv(&mut self, wr_id: u64, sgl: &Sgl) {
        self.engine().0.recv.post(wr_id, sgl);
    }

    /// Under `QpConfig::offloads`: whether sends that come while the program is away are kept for it, or refused.
    pub fn hold_sends(&mut self, holds: bool) {
        self.engine().0.recv.holds_sends = holds;
    }

    /// Runs the queue pair once. On one host that needs a system call only for RDMA that was put off. True if anything happened.
    #[inline(always)]
    pub fn poll<S: Sink>(&mut self, sink: &mut S) -> bool {
        let (mut engine, attention) = self.engine();
        let mut worked = attention.is_raised() && engine.sweep(attention.take(), Some(sink));
        let Engine { recv, requester, .. } = &mut *engine;
        let (ports, events, buffers) = requester.for_responder();
        worked |= ports.poll(&mut Responding { queue: recv, events, sink: Some(sink) }, buffers);
        if !(worked && ports.puts_program_first()) {
            worked |= requester.poll(sink);
        }
        requester.events().deliver(sink) | worked
    }

    /// The common case of `poll`: a look at the peers on this host, with nothing amiss. False if `poll` has to follow.
    #[inline(always)]
    pub fn try_poll(&mut self, sink: &mut impl FastSink) -> bool {
        let Some(mut engine) = self.engine.try_lock() else { return false };
        let Engine { recv, requester, .. } = &mut *engine;
        !self.attention.is_raised() && requester.try_poll(recv, sink)
    }

    /// Has the next poll look at every socket and link, without waiting for the service thread to find them ready.
    pub fn look_everywhere(&self) {
        self.attention.raise(SOCKETS | SWEEP);
    }

    /// Hands over to the service thread at once, for a program that is about to block. The listener hears of what
    /// is waiting already, and of what comes later.
    pub fn park(&mut self) {
        let (mut engine, attention) = self.engine();
        engine.requester.note_blocking();
        let is_unfinished = engine.serve(attention).is_some();
        drop(engine);
        self.engine.lend();
        if is_unfinished {
            self.attention.raise(SWEEP);
            self.service.wake();
        }
    }

    /// Gives what was posted a bounded time to come as far as `goal`, serving peers meanwhile.
    pub fn linger(&mut self, goal: Delivery) {
        service::linger(|| {
            self.park();
            self.engine().0.requester.delivering(goal)
        });
    }

    /// Stops receiving, and ends all work as flushed. False while a peer is still in the middle of a copy to or from
    /// our memory: call it again.
    pub fn flush(&mut self) -> bool {
        self.engine().0.flush()
    }
}

impl Drop for Qp {
    /// Returns only when no peer can touch our buffers any more.
    fn drop(&mut self) {
        self.service.remove(self.client);
        let mut engine = self.engine.lock(|_| ());
        wait_for_copies(|| engine.flush());
    }
}

impl Posting<'_> {
    /// Finds or opens the way to a peer.
    #[inline(always)]
    pub fn route(&mut self, dest: Addr) -> Route {
        self.0.requester.route(dest)
    }

    /// Whether a route found earlier is still good.
    pub fn is_open(&self, route: Route) -> bool {
        self.0.requester.is_open(route)
    }

    /// Work requests that have not completed, not counting `WrFlags::FORGETTABLE` sends that have left.
    #[inline(always)]
    pub fn outstanding(&self) -> usize {
        self.0.requester.outstanding()
    }

    /// Whether fault injection refuses the next post for now. If it `needs_polling`, that may last until a
    /// poll.
    #[inline(always)]
    pub fn feigns_full(&mut self, needs_polling: bool) -> bool {
        self.0.requester.feigns_full(needs_polling)
    }

    /// Whether the keys in a list cover its buffers.
    pub fn check_keys(&mut self, sgl: &Sgl, needs: Access) -> bool {
        self.0.requester.check_keys(sgl, needs)
    }

    /// Keeps a list's MRs from closing, for as long as the result lives.
    pub fn pin_keys(&mut self, sgl: &Sgl) -> Option<Pins> {
        self.0.requester.pin_keys(sgl)
    }

    /// Sends one packet of `len` bytes, which `fill` writes in place. False if it cannot go at once: `post` it then.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        route: Route,
        wr_id: u64,
        flags: WrFlags,
        imm: Option<u32>,
        len: usize,
        fill: impl FnOnce(Span, Stores),
    ) -> bool {
        self.0.requester.try_send(route, Request { wr_id, flags }, imm, len, fill)
    }

    /// Starts a read or a write, unless its link cannot take it whole, or its key is wrong: `post` it then.
    #[inline(always)]
    pub fn try_rdma(&mut self, route: Route, wr: &SendWr) -> Taken {
        self.0.requester.try_rdma(route, wr, true)
    }

    /// Always accepted: depth and size limits are the driver's to keep.
    #[inline(always)]
    pub fn post(&mut self, route: Route, wr: &SendWr) {
        self.0.requester.post(route, wr);
    }

    /// Completes a work request with an error, without starting it.
    pub fn reject(&mut self, dest: Addr, wr: &SendWr, status: Status) {
        self.0.requester.reject(dest, wr, status);
    }
}

impl Engine {
    #[cold]
    fn resume(&mut self, attention: &Attention, service: &Service) {
        self.requester.request_wakeups(false);
        self.follow_faults();
        attention.resume();
        service.keep_ticking();
    }

    /// Applies a change of faults, if there is one.
    fn follow_faults(&mut self) {
        let Some(condition) = self.requester.follow_faults() else { return };
        self.recv.set_port_down(condition.port_down && !condition.fatal);
        if condition.fatal {
            self.recv.flush(self.requester.events());
            self.requester.flush();
        }
    }

    /// Looks at every link, and ends those that are finished. `reasons` are those of `Attention`.
    #[inline(never)]
    fn sweep<S: Sink>(&mut self, reasons: u8, mut sink: Option<&mut S>) -> bool {
        self.follow_faults();
        // A peer that has hung up may have connected just before, and its lane must be read before its route ends.
        let mut has_news = reasons & SOCKETS != 0;
        while has_news {
            let (ports, events, _) = self.requester.for_responder();
            let news = ports.serve_sockets(&mut Responding {
                queue: &mut self.recv,
                events,
                sink: sink.as_deref_mut(),
            });
            has_news = self.requester.take_news(&news);
        }
        let (ports, events, buffers) = self.requester.for_responder();
        let mut responder = Responding { queue: &mut self.recv, events, sink: sink.as_deref_mut() };
        let worked = ports.sweep(&mut responder, &mut buffers());
        self.requester.sweep(sink) | worked
    }

    fn flush(&mut self) -> bool {
        self.recv.flush(self.requester.events());
        self.requester.flush();
        self.sweep(0, AWAY);
        self.recv.cancel_rdma() && self.requester.is_flushed()
    }
}

impl Served for Engine {
    fn serve(&mut self, attention: &Attention) -> Option<Instant> {
        let mut worked = self.sweep(attention.take(), AWAY);
        if !worked && self.requester.request_wakeups(true) {
            fence::heavy_for_host();
            worked = self.sweep(0, AWAY);
        }
        if !self.requester.events().is_empty() {
            self.listener.notify(self.requester.events());
        }
        if worked { Some(clock::now()) } else { self.requester.prepare_to_sleep() }
    }

    fn delivering(&mut self) -> Option<u64> {
        self.requester.delivering(Delivery::Taken)
    }

    fn fail(&mut self) {
        self.requester.kill();
        self.follow_faults();
        self.sweep(0, AWAY);
        self.listener.notify(self.requester.events());
    }
}
