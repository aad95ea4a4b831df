//! A queue pair's port on its own host: the socket that peers connect to, and the lanes (rings in shared
//! memory) through which they send.

use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::consumer::Consumer;
use super::lane::LANE_BYTES;
use super::local::LocalEnd;
use super::producer::growth_budget;
use super::socket::{Listener, Socket};
use crate::error::{Error, Result};
use crate::os::clock;
use crate::sim::host::{Counters, HostId};
use crate::sim::keys::KeyTable;
use crate::sim::link::interface::{FastRecipient, Responder};
use crate::sim::link::poller::{Poller, Source};
use crate::sim::work::{Addr, Gid, QpType};

/// Bytes of one lane executed in one poll, and in one sweep. The latter is more than a lane holds.
const POLL_BATCH: usize = 32 << 10;
const SWEEP_BATCH: usize = 4 << 20;
const ACCEPT_INTERVAL: Duration = Duration::from_millis(100);
/// How often the service thread looks whether a sender that was helping with a copy has stopped.
const COPY_INTERVAL: Duration = Duration::from_millis(1);

struct Inbound {
    lane: Consumer,
    /// The lane has had work since the last sweep.
    used: bool,
}

pub struct Port {
    pub local: LocalEnd,
    lanes: Slab<Inbound>,
    /// Lanes with recent traffic. Each poll checks all of them.
    active_lanes: Vec<usize>,
    /// Lanes with no recent traffic. Each poll checks one of them.
    idle_lanes: Vec<usize>,
    next_idle: usize,
    /// Accepted connections whose lane has not arrived yet.
    pending: Slab<Socket>,
    /// Set after running out of descriptors.
    accept_again: Option<Instant>,
    listener: Listener,
}

impl Port {
    /// Takes the lowest free QP number from `first` on.
    pub fn open(
        host: HostId,
        gid: Gid,
        kind: QpType,
        first: u16,
        counters: &Counters,
        keys: Arc<KeyTable>,
        poller: Arc<Poller>,
    ) -> Result<Self> {
        let listener = Listener::open(&host.device_name(gid.device()), first, counters.profile.max_qp)?;
        poller.watch(&listener, Source::Listener)?;
        let (addr, deferral) = (Addr { gid, qpn: listener.qpn, qkey: 0 }, Default::default());
        Ok(Self {
            local: LocalEnd {
                addr,
                kind,
                host,
                counters: Counters { qpn: addr.qpn, ..counters.clone() },
                keys,
                poller,
                growth_budget: growth_budget(),
                polls: 0,
                deferral,
            },
            lanes: Slab::new(),
            active_lanes: Vec::new(),
            idle_lanes: Vec::new(),
            next_idle: 0,
            pending: Slab::new(),
            accept_again: None,
            listener,
        })
    }

    /// True if anything had arrived.
    #[inline(always)]
    pub fn poll(&mut self, responder: &mut impl Responder) -> bool {
        self.local.note_poll();
        if self.is_idle_lane_used() {
            self.active_lanes.push(self.idle_lanes.swap_remove(self.next_idle));
        }
        let mut worked = false;
        for index in &self.active_lanes {
            let inbound = &mut self.lanes[*index];
            if inbound.lane.has_work() {
                inbound.used = true;
                worked |= inbound.lane.poll(&self.local, responder, POLL_BATCH);
            }
        }
        worked
    }

    /// The common case of `poll`. False if that has to follow.
    #[inline(always)]
    pub fn try_poll(&mut self, recipient: &mut impl FastRecipient) -> bool {
        self.local.note_poll();
        if self.is_idle_lane_used() {
            return false;
        }
        for index in &self.active_lanes {
            let Some(inbound) = self.lanes.get_mut(*index) else { return false };
            if inbound.lane.has_work() {
                inbound.used = true;
                if !inbound.lane.take_sends(recipient, POLL_BATCH) {
                    return false;
                }
            }
        }
        true
    }

    /// Whether the idle lane at `next_idle` has work. If not, it is the next one's turn.
    #[inline(always)]
    fn is_idle_lane_used(&mut self) -> bool {
        if self.idle_lanes.is_empty() {
            return false;
        }
        if self.next_idle >= self.idle_lanes.len() {
            self.next_idle = 0;
        }
        let is_used =
            self.lanes.get(self.idle_lanes[self.next_idle]).is_some_and(|idle| idle.lane.has_work());
        self.next_idle += usize::from(!is_used);
        is_used
    }

    /// Looks at every lane, ends those that are finished, and sorts the active from the idle.
    pub fn sweep(&mut self, responder: &mut impl Responder) -> bool {
        if let Some(due) = self.accept_again.filter(|at| *at <= clock::now()) {
            // Connections that are accepted already come first for the descriptors that are free.
            let waiting = Vec::from_iter(self.pending.iter().map(|(index, _)| index));
            waiting.into_iter().for_each(|index| self.take_lane(index, responder));
            self.accept(responder);
            self.accept_again.take_if(|at| *at == due);
        }
        let mut worked = false;
        self.local.polls += 1;
        self.active_lanes.clear();
        self.idle_lanes.clear();
        self.lanes.retain(|index, Inbound { lane, used }| {
            let moved = lane.poll(&self.local, responder, SWEEP_BATCH);
            worked |= moved;
            if end_if_finished(lane, &self.local, responder) {
                return false;
            }
            lane.publish();
            if std::mem::take(used) || moved { &mut self.active_lanes } else { &mut self.idle_lanes }
                .push(index);
            true
        });
        worked
    }

    /// Takes each lane as its connection is accepted, so that no more sockets are open than have to be.
    pub fn accept(&mut self, responder: &mut impl Responder) {
        let mut accept_all = || {
            while let Some(socket) = self.listener.accept()? {
                self.local.poller.watch(&socket, Source::Pending(self.pending.vacant_key()))?;
                let pending = self.pending.insert(socket);
                self.take_lane(pending, responder);
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = accept_all() {
            self.accept_later(&error);
        }
    }

    fn accept_later(&mut self, error: &Error) {
        if self.accept_again.replace(clock::now() + ACCEPT_INTERVAL).is_none() {
            log::error!("{error}; trying again until it works");
        }
    }

    /// Takes the lane of a pending connection, if it has arrived.
    pub fn take_lane(&mut self, pending: usize, responder: &mut impl Responder) {
        let Some(hello) = self.pending.get(pending).map(|socket| socket.receive_hello(LANE_BYTES)) else {
            return;
        };
        match &hello {
            Err(error) if error.errno == libc::EAGAIN => return,
            Err(error) if error.errno == libc::EMFILE => return self.accept_later(error),
            _ => {}
        }
        let (socket, index) = (self.pending.remove(pending), self.lanes.vacant_key());
        self.local.poller.unwatch(&socket);
        match hello.and_then(|(hello, file)| Consumer::new(&self.local, socket, hello, file, index)) {
            Ok(lane) => {
                let (src, index) = (lane.origin.src, self.lanes.insert(Inbound { lane, used: true }));
                self.end_older_lanes(src, index, responder);
                responder.stream_opened(&self.lanes[index].lane.origin);
            }

            Err(error) if error.errno == libc::ECONNRESET => {}
            Err(error) => log::error!("turned a peer away: {error}"),
        }
    }

    /// A sender has one lane to us at a time. What the last one brought must come before anything of the `newest`.
    fn end_older_lanes(&mut self, src: Addr, newest: usize, responder: &mut impl Responder) {
        let dest_qkey = self.lanes[newest].lane.origin.dest_qkey;
        self.lanes.retain(|index, Inbound { lane, .. }| {
            if index == newest || (lane.origin.src, lane.origin.dest_qkey) != (src, dest_qkey) {
                return true;
            }
            lane.origin.gone = true;
            lane.poll(&self.local, responder, SWEEP_BATCH);
            !end_if_finished(lane, &self.local, responder)
        });
    }

    pub fn lane_ready(&mut self, index: usize) {
        if let Some(Inbound { lane, .. }) = self.lanes.get_mut(index) {
            lane.lane.socket_ready(&self.local.poller);
            lane.note_hang_up();
        }
    }

    /// As `Lane::look_for_hang_up`, on every lane.
    pub fn look_for_hang_ups(&mut self, after_exit: bool) {
        for (_, Inbound { lane, .. }) in &mut self.lanes {
            lane.lane.look_for_hang_up(after_exit);
            lane.note_hang_up();
        }
    }

    pub fn request_wakeups(&self, wanted: bool) -> bool {
        self.lanes.iter().fold(false, |changed, (_, inbound)| inbound.lane.request_wakeups(wanted) | changed)
    }

    pub fn has_stream_from(&self, src: Addr) -> bool {
        self.lanes.iter().any(|(_, inbound)| inbound.lane.origin.src == src)
    }

    pub fn is_being_written(&self) -> bool {
        self.lanes.iter().any(|(_, inbound)| inbound.lane.is_copying())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.is_being_written().then(|| clock::now() + COPY_INTERVAL).or(self.accept_again)
    }
}

/// True if the lane is to be dropped.
fn end_if_finished(lane: &mut Consumer, local: &LocalEnd, responder: &mut impl Responder) -> bool {
    let is_finished = lane.is_finished();
    if is_finished {
        lane.abandon(responder);
        responder.stream_closed(lane.origin.stream);
        lane.lane.unwatch(&local.poller);
    }
    is_finished
}
