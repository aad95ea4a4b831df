//! Queue pairs.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::notify::Notifier;
use super::pd::Pd;
use super::qp_state::QpAttr;
use crate::error::Result;
use crate::os::{Span, Stores};
use crate::sim::{
    self, Access, Addr, Delivery, Events, FastSink, Kinds, Listener, Op, Posted, Posting, Profile, QpConfig,
    QpState, QpType, RNR_FOREVER, Route, SendWr, Sgl, Sink, Status, Taken, WrFlags,
};

/// The sizes of the work queues.
#[derive(Clone, Copy)]
pub struct Caps {
    pub send_wr: usize,
    pub recv_wr: usize,
    pub send_sge: usize,
    pub recv_sge: usize,
}

impl Caps {
    /// The sizes that the device really gives when asked for these.
    pub fn actual(self, profile: &Profile) -> Result<Self> {
        let (send_sge, recv_sge) = (self.send_sge.max(1), self.recv_sge.max(1));
        for (name, asked, most) in [
            ("max_send_wr", self.send_wr, profile.max_sq_wr),
            ("max_send_sge", send_sge, profile.max_send_sge),
            ("max_recv_sge", recv_sge, profile.max_recv_sge),
            ("max_recv_wr", self.recv_wr, profile.max_rq_descriptors / recv_sge),
        ] {
            ensure!(asked <= most, libc::EINVAL, "{name} is {most} at most, not {asked}");
        }
        Ok(Self { send_wr: self.send_wr.next_power_of_two(), send_sge, recv_sge, ..self })
    }

    /// As `actual`, with the receive queue as rdma-core makes it: a power of two of descriptors, one for each SGE.
    pub fn of_verbs(self, profile: &Profile) -> Result<Self> {
        let caps = self.actual(profile)?;
        Ok(Self { recv_wr: (caps.recv_wr * caps.recv_sge).next_power_of_two() / caps.recv_sge, ..caps })
    }
}

/// The slots of a send or receive queue.
pub struct WorkQueue {
    pub size: usize,
    /// Each slot holds a reference.
    slots: Arc<()>,
}

/// A request's slot in its queue. The caller keeps it from the post until it has polled the completion.
pub struct Slot {
    _queue: Arc<()>,
}

impl WorkQueue {
    #[inline(always)]
    pub fn used(&self) -> usize {
        Arc::strong_count(&self.slots) - 1
    }

    pub fn has_room(&self, count: usize) -> bool {
        self.used() + count <= self.size
    }

    pub fn take(&self) -> Slot {
        Slot { _queue: self.slots.clone() }
    }
}

/// Fires the notifiers of a program that is not polling, so that it comes and polls.
#[derive(Default)]
pub struct Notifiers(Mutex<Vec<Arc<Notifier>>>);

impl Notifiers {
    pub fn add(&self, notifier: &Arc<Notifier>) {
        self.0.lock().push(notifier.clone());
    }

    /// Wakes the threads that sleep on any of them. False if none does.
    pub fn interrupt(&self) -> bool {
        self.0.lock().iter().fold(false, |any, notifier| notifier.channel.interrupt() | any)
    }
}

impl Listener for Notifiers {
    fn notify(&self, _: &mut Events) {
        self.0.lock().iter().for_each(|notifier| notifier.notify());
    }
}

pub struct Qp {
    adapter: sim::Qp,
    pub config: QpConfig,
    pub sq: WorkQueue,
    pub rq: WorkQueue,
    addr: Addr,
    state: QpState,
    rnr_retry: u8,
    pub pd: Arc<Pd>,
}

impl Qp {
    /// `notifiers` fire when a poll would find something, and the program is not polling.
    pub fn create(pd: &Arc<Pd>, config: QpConfig, caps: Caps, notifiers: Arc<Notifiers>) -> Result<Self> {
        Self::with_listener(pd, config, caps, notifiers)
    }

    pub(super) fn with_listener(
        pd: &Arc<Pd>,
        config: QpConfig,
        caps: Caps,
        listener: Arc<dyn Listener>,
    ) -> Result<Self> {
        let mut adapter = sim::Qp::create(&pd.context.device, &pd.keys, config, listener)?;
        let (addr, [sq, rq]) = (
            adapter.addr(),
            [caps.send_wr, caps.recv_wr].map(|size| WorkQueue { size, slots: Arc::default() }),
        );
        log::info!("created {:?} QP {} on {}", config.kind, addr.qpn, pd.context.name());
        Ok(Self {
            adapter,
            config,
            sq,
            rq,
            addr,
            state: QpState::Reset,
            rnr_retry: RNR_FOREVER,
            pd: pd.clone(),
        })
    }

    pub fn addr(&self) -> Addr {
        self.addr
    }

    pub fn state(&self) -> QpState {
        self.state
    }

    pub fn rnr_retry(&self) -> u8 {
        self.rnr_retry
    }

    /// Changes nothing on failure. After a move to RESET or ERR, call `flush`.
    pub fn modify(&mut self, attr: &QpAttr) -> Result<()> {
        let to = self.state.check(self.config.kind, attr)?;
        self.addr.qkey = attr.qkey.unwrap_or(self.addr.qkey);
        self.rnr_retry = attr.rnr_retry.unwrap_or(self.rnr_retry);
        self.force(to);
        Ok(())
    }

    /// Moves as the device does on an error, whatever the table of moves says.
    pub(super) fn force(&mut self, state: QpState) {
        self.state = state;
        if state == QpState::Reset {
            (self.addr.qkey, self.rnr_retry) = (0, RNR_FOREVER);
        }
        self.adapter.configure(self.addr.qkey, self.rnr_retry, self.state);
    }

    /// Ends all work as flushed. False while a peer is in the middle of a copy to or from our memory: call it again.
    pub fn flush(&mut self) -> bool {
        self.adapter.flush()
    }

    /// From RESET to RTS.
    pub fn start(&mut self, qkey: u32, rnr_retry: u8) -> Result<()> {
        let to = |state| QpAttr { state: Some(state), ..QpAttr::default() };
        self.modify(&QpAttr { pkey_index: Some(0), port: Some(1), qkey: Some(qkey), ..to(QpState::Init) })?;
        self.modify(&to(QpState::Rtr))?;
        self.modify(&QpAttr {
            sq_psn: Some(0),
            rnr_retry: (self.config.kind == QpType::Srd).then_some(rnr_retry),
            ..to(QpState::Rts)
        })
    }

    #[inline(always)]
    pub fn send_queue(&mut self) -> SendQueue<'_> {
        SendQueue {
            adapter: self.adapter.posting(),
            slots: &self.sq,
            pd: &self.pd,
            offloads: self.config.offloads,
        }
    }

    /// As `send_queue`, if that takes no wait.
    #[inline(always)]
    pub fn try_send_queue(&mut self) -> Option<SendQueue<'_>> {
        let (slots, pd, offloads) = (&self.sq, &self.pd, self.config.offloads);
        Some(SendQueue { adapter: self.adapter.try_posting()?, slots, pd, offloads })
    }

    /// Call before posting a receive. It may wait, or give one of the `offered` kinds for the caller to carry out.
    pub fn explore_receive(&mut self, offered: Kinds, posted: &Posted) -> Option<(Kinds, Duration)> {
        self.adapter.explore_receive(offered, posted)
    }

    pub fn post_recv(&mut self, wr_id: u64, sgl: &Sgl) {
        self.adapter.post_recv(wr_id, sgl);
    }

    /// Under `QpConfig::offloads`: whether sends that come while the program is away are kept for it, or refused.
    pub fn hold_sends(&mut self, holds: bool) {
        self.adapter.hold_sends(holds);
    }

    /// Runs the queue pair once, and hands over what it finds. True if anything happened.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.adapter.poll(sink)
    }

    /// The common case of `poll`. False if that has to follow.
    #[inline(always)]
    pub fn try_poll(&mut self, sink: &mut impl FastSink) -> bool {
        self.adapter.try_poll(sink)
    }

    /// As `poll`, but slow, and sure to find what a new peer on this host has sent.
    pub fn poll_thoroughly(&mut self, sink: &mut impl Sink) -> bool {
        self.adapter.look_everywhere();
        self.poll(sink)
    }

    /// Call before blocking: from here the notifiers hear of every event, waiting ones too.
    pub fn park(&mut self) {
        self.adapter.park();
    }

    /// Call before dropping, to give peers a bounded time to take what was posted.
    pub fn linger(&mut self) {
        self.adapter.hold_sends(true);
        self.adapter.linger(Delivery::Taken);
    }

    /// Call before dropping, so that what hardware would have sent by now still leaves.
    pub fn finish_sending(&mut self) {
        self.adapter.linger(Delivery::Sent);
    }
}

/// A queue pair's send queue, for the length of one or more posts. No route ends while it lasts.
pub struct SendQueue<'a> {
    adapter: Posting<'a>,
    pub slots: &'a WorkQueue,
    pub pd: &'a Arc<Pd>,
    offloads: bool,
}

impl SendQueue<'_> {
    /// A request holds its slot until the adapter has ended it or, if the front has taken one of `slots`, until it is polled.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.adapter.outstanding().max(self.slots.used()) < self.slots.size
    }

    /// Gives `EAGAIN` if the queue is full, or if fault injection says so. If room `needs_polling`, an
    /// injected refusal may last until a poll.
    #[inline(always)]
    pub fn check_room(&mut self, needs_polling: bool) -> Result<()> {
        ensure!(self.has_room(), libc::EAGAIN, "the send queue is full");
        ensure!(!self.adapter.feigns_full(needs_polling), libc::EAGAIN, "the adapter is busy");
        Ok(())
    }

    /// Finds or opens the way to a peer.
    #[inline(always)]
    pub fn route(&mut self, dest: Addr) -> Route {
        self.adapter.route(dest)
    }

    /// Whether a route found earlier is still good.
    pub fn is_open(&self, route: Route) -> bool {
        self.adapter.is_open(route)
    }

    /// Whether the keys in a list cover its buffers, for reading.
    pub fn check_keys(&mut self, sgl: &Sgl) -> bool {
        self.adapter.check_keys(sgl, Access::empty())
    }

    /// Not an EFA feature: sends one packet of `len` bytes, which `fill` writes in place. False if it cannot
    /// go at once, the route has ended, or faults are on. It is for a front that takes none of `slots`.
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
        self.adapter.outstanding() < self.slots.size
            && self.adapter.try_send(route, wr_id, flags, imm, len, fill)
    }

    /// As `try_send`, for a read or a write on a queue pair with offloads.
    #[inline(always)]
    pub fn try_rdma(&mut self, route: Route, wr: &SendWr) -> Taken {
        if self.adapter.outstanding() < self.slots.size {
            self.adapter.try_rdma(route, wr)
        } else {
            Taken::No
        }
    }

    /// As in verbs, a request past the device's size limit completes with an error.
    #[inline(always)]
    pub fn post(&mut self, dest: Addr, wr: &SendWr) {
        let Profile { mtu, max_rdma, .. } = self.pd.context.profile;
        if !self.offloads && wr.local.len() > if wr.op == Op::Send { mtu } else { max_rdma } {
            return self.reject(dest, wr, Status::LocalBadLength);
        }
        let route = self.route(dest);
        self.adapter.post(route, wr);
    }

    /// As `post`, for a thread of ours, whose posts the program cannot keep apart from its closing of an MR.
    pub fn post_pinned(&mut self, dest: Addr, wr: &SendWr) {
        let _pins = self.adapter.pin_keys(wr.local);
        self.post(dest, wr);
    }

    /// For a protocol that numbers its packets on each route, and so has to know which one a packet takes.
    #[inline(always)]
    pub fn post_on(&mut self, route: Route, wr: &SendWr) {
        debug_assert!(self.offloads);
        self.adapter.post(route, wr);
    }

    /// Completes a work request with an error, without starting it.
    pub fn reject(&mut self, dest: Addr, wr: &SendWr, status: Status) {
        self.adapter.reject(dest, wr, status);
    }
}
