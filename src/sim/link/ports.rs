//! Where a queue pair is reached: its socket for peers on this host, and its UDP port for the rest.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use super::fabric::Fabric;
use super::interface::{Buffers, FastRecipient, Responder};
use super::poller::{Poller, Source};
use super::{shm, udp};
use crate::error::Result;
use crate::os::clock;
use crate::sim::host::Counters;
use crate::sim::keys::KeyTable;
use crate::sim::work::{Addr, QpType};

/// What `Ports::serve_sockets` has heard that concerns the links to peers.
#[derive(Default)]
pub struct News {
    /// The indices of the routes whose sockets are ready.
    pub routes: Vec<usize>,
    /// Some peer's process has ended.
    pub has_exit: bool,
}

pub struct Ports {
    pub(super) udp: Option<Box<udp::Port>>,
    /// Dropped after `udp`, since it frees the QP number and so that UDP port for other processes.
    pub(super) shm: shm::Port,
    poller: Arc<Poller>,
}

impl Ports {
    /// Takes the lowest free QP number, and gives `counters` for it.
    pub fn open(
        fabric: &Fabric,
        kind: QpType,
        keys: &Arc<KeyTable>,
        counters: &mut Counters,
    ) -> Result<Self> {
        let (poller, mut first) = (Arc::new(Poller::new()?), 0);
        loop {
            let shm = shm::Port::open(
                fabric.host,
                fabric.gid,
                kind,
                first,
                counters,
                keys.clone(),
                poller.clone(),
            )?;
            counters.qpn = shm.local.addr.qpn;
            let open =
                |network| udp::Port::open(network, shm.local.addr, kind, counters.clone(), poller.clone());
            match fabric.network.as_ref().map(open).transpose() {
                // Another program has this number's UDP port.
                Err(error) if error.errno == libc::EADDRINUSE => first = counters.qpn + 1,
                udp => return Ok(Self { udp: udp?, shm, poller }),
            }
        }
    }

    pub fn addr(&self) -> Addr {
        self.shm.local.addr
    }

    pub fn udp_port(&self) -> Option<u16> {
        self.udp.as_ref().map(|port| port.number)
    }

    pub fn set_qkey(&mut self, qkey: u32) {
        self.shm.local.addr.qkey = qkey;
        self.udp.iter_mut().for_each(|port| port.transport.addr.qkey = qkey);
    }

    /// Readable when `serve_sockets` has something to do.
    pub fn descriptor(&self) -> Arc<impl AsFd + Send + Sync + use<>> {
        self.poller.clone()
    }

    /// Takes what the peers that have been active have sent. True if there was anything.
    #[inline(always)]
    pub fn poll<B: Buffers>(&mut self, responder: &mut impl Responder, buffers: impl FnOnce() -> B) -> bool {
        self.shm.poll(responder)
            | self
                .udp
                .as_mut()
                .is_some_and(|port| port.is_warm() && port.poll(responder, &mut buffers(), false))
    }

    /// The common case of `poll`. False if that has to follow.
    #[inline(always)]
    pub fn try_poll(&mut self, recipient: &mut impl FastRecipient) -> bool {
        self.shm.try_poll(recipient) && !self.udp.as_ref().is_some_and(|port| port.is_warm())
    }

    /// Call after a poll that found something. Whether the program should see that before anything is sent.
    #[inline(always)]
    pub fn puts_program_first(&mut self) -> bool {
        self.udp.as_mut().is_some_and(|port| port.puts_program_first())
    }

    /// Takes what every peer has sent, and ends the streams that are finished. True if there was anything.
    pub fn sweep(&mut self, responder: &mut impl Responder, buffers: &mut impl Buffers) -> bool {
        self.udp.as_mut().is_some_and(|port| port.poll(responder, buffers, true)) | self.shm.sweep(responder)
    }

    /// Sees to new peers, wake-ups and hang-ups. A sweep must follow.
    pub fn serve_sockets(&mut self, responder: &mut impl Responder) -> News {
        let mut news = News::default();
        loop {
            let ready = self.poller.ready();
            if ready.len() == 0 {
                return news;
            }
            for source in ready {
                match source {
                    Source::Listener => {
                        self.shm.accept(responder);
                        self.shm.look_for_hang_ups(false);
                    }
                    Source::Pending(index) => self.shm.take_lane(index, responder),
                    Source::Inbound(index) => self.shm.lane_ready(index),
                    Source::Outbound(index) => news.routes.push(index),
                    Source::Udp => self.udp.iter_mut().for_each(|port| port.socket_ready()),
                    Source::Timer => {}
                    Source::Exit => {
                        self.shm.look_for_hang_ups(true);
                        news.has_exit = true;
                    }
                }
            }
        }
    }

    /// Asks every sender to wake us when it sends, or to stop doing so. True if that is news to any.
    pub fn request_wakeups(&self, wanted: bool) -> bool {
        self.shm.request_wakeups(wanted)
    }

    /// Call before sleeping on `descriptor`. Says when to come again, if nothing arrives.
    pub fn prepare_to_sleep(&mut self) -> Option<Instant> {
        self.udp.iter_mut().for_each(|port| port.watch());
        self.udp.iter().filter_map(|port| port.transport.deadline()).chain(self.shm.deadline()).min()
    }

    pub fn has_stream_from(&self, src: Addr) -> bool {
        self.shm.has_stream_from(src) || self.udp.iter().any(|port| port.transport.has_stream_from(src))
    }

    /// Whether a sender may be copying into one of our receives.
    pub fn is_being_written(&self) -> bool {
        self.shm.is_being_written()
    }

    /// Before closing: asks senders to confirm that they know how their work ended. True while any has yet to.
    pub fn confirm(&mut self) -> bool {
        self.udp.as_mut().is_some_and(|port| port.transport.confirm(clock::now()))
    }
}
