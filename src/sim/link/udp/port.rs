//! A queue pair's UDP port: its transport, joined to a socket, the clock and the responder.

use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Instant;

use super::executor::Execution;
use super::inflow::LAZY_DELAY;
use super::network::{Network, wall_clock};
use super::receiver::Receiver;
use super::seal::Reject;
use super::sender::Sender;
use super::transport::Transport;
use super::wire::VERSION;
use crate::error::{Context, Result};
use crate::os::clock;
use crate::os::{Span, udp};
use crate::sim::host::Counters;
use crate::sim::link::fragment::Fragment;
use crate::sim::link::interface::{Buffers, Moment, Responder};
use crate::sim::link::poller::{Poller, Source};
use crate::sim::work::{Addr, QpType};

/// After this many sweeps without a packet the port is no longer *warm*: polls stop reading the socket, and
/// epoll watches it.
const WARM_SWEEPS: u8 = 16;
/// The most receive calls in one poll, and in one sweep.
const BATCH: [usize; 2] = [4, 64];

pub struct Port {
    pub transport: Transport<Sender>,
    pub number: u16,
    /// The time of the last poll, kept to save reading the clock again during it.
    now: Instant,
    poller: Arc<Poller>,
    receiver: Receiver,
    buffer: Box<[u8]>,
    /// Sweeps left before it goes cold. While it is warm epoll ignores the socket, so that packets
    /// do not wake the service thread.
    warmth: u8,
    found_packets: bool,
    /// `puts_program_first` gave true last time.
    deferred: bool,
    watched: bool,
    complained: bool,
}

impl Port {
    /// Gives `EADDRINUSE` if another program has that queue pair's port.
    pub fn open(
        network: &Network,
        addr: Addr,
        kind: QpType,
        counters: Counters,
        poller: Arc<Poller>,
    ) -> Result<Box<Self>> {
        let at = network.socket_of(addr.gid, addr.qpn);
        let socket = udp::Socket::bind(at).context(format_args!("cannot open UDP port {at}"))?;
        poller.watch(&socket, Source::Udp)?;
        let (capacity, sender) = (socket.capacity(), Sender::new(socket, network.ip, counters));
        let transport =
            Transport::new(network.clone(), addr, kind, sender, capacity, (clock::now(), wall_clock()));
        let buffer = vec![0; 1 << 16].into();
        Ok(Box::new(Self {
            transport,
            number: at.port(),
            now: clock::now(),
            poller,
            receiver: Receiver::new(at),
            buffer,
            warmth: 0,
            found_packets: false,
            deferred: false,
            watched: true,
            complained: false,
        }))
    }

    #[inline(always)]
    pub fn is_warm(&self) -> bool {
        self.warmth > 0
    }

    /// Whether the last poll found packets that the program should see before we send anything. Never true
    /// twice in a row, so that sending cannot starve.
    #[inline(always)]
    pub fn puts_program_first(&mut self) -> bool {
        if !std::mem::take(&mut self.found_packets) {
            return false;
        }
        self.deferred = !(std::mem::take(&mut self.transport.has_news) | self.deferred);
        self.deferred
    }

    /// Gives the new flow. `dest` must have an IP address.
    pub fn connect(&mut self, dest: Addr) -> usize {
        self.warm_up();
        self.transport.open(dest, clock::now())
    }

    #[inline(never)]
    pub fn has_lapsed(&self, flow: usize) -> bool {
        self.transport.outflows[flow].has_lapsed(clock::now)
    }

    /// As `Transport::send_at_once`.
    #[inline]
    pub fn send_at_once(
        &mut self,
        flow: usize,
        send: Fragment,
        wqe: usize,
        awaited: bool,
        fill: impl FnOnce(Span),
    ) -> bool {
        self.warm_up();
        self.transport.send_at_once(flow, send, wqe, awaited, fill, (self.now, clock::now))
    }

    /// Sends what a flow has been given. Just after a post, it may wait for more. True if the flow has outcomes, or has failed.
    #[inline(never)]
    pub fn pump(&mut self, flow: usize, buffers: &mut impl Buffers, moment: Moment) -> bool {
        let now = if moment == Moment::Post || !self.is_warm() { clock::now() } else { self.now };
        let outflow = &mut self.transport.outflows[flow];
        let goes = if moment == Moment::Post { outflow.posted(now) } else { outflow.polled(now) };
        if !outflow.is_idle() {
            self.warm_up();
        }
        if goes {
            self.transport.pump(flow, now, buffers);
        }
        let outflow = &self.transport.outflows[flow];
        !outflow.outcomes.is_empty() || outflow.failure.is_some()
    }

    fn warm_up(&mut self) {
        self.warmth = WARM_SWEEPS;
    }

    pub fn socket_ready(&mut self) {
        if std::mem::take(&mut self.watched) {
            // Even a disarmed watch would cost every packet a callback.
            self.poller.unwatch(&self.transport.outbox.wire.socket);
        }
        self.receiver.unwatch(&self.poller);
        self.transport.outbox.wire.has_errors = true;
        self.warm_up();
    }

    /// Leaves the socket to epoll. A packet that is already there makes it fire.
    pub fn watch(&mut self) {
        let socket = &self.transport.outbox.wire.socket;
        self.watched = self.watched || self.poller.watch(socket, Source::Udp).is_ok();
        self.receiver.watch(&self.poller);
    }

    /// Takes what has arrived, and acknowledges. True if there was anything.
    #[inline(never)]
    pub fn poll(
        &mut self,
        responder: &mut impl Responder,
        buffers: &mut impl Buffers,
        sweeping: bool,
    ) -> bool {
        let is_polled = responder.is_polled();
        let executor = &mut Execution::new(responder);
        let (mut now, mut worked) = (clock::now(), false);
        for _ in 0..if self.is_warm() { BATCH[usize::from(sweeping)] } else { 0 } {
            let sender = &mut self.transport.outbox.wire;
            let found = match self.receiver.receive(
                &sender.socket,
                &mut self.buffer,
                sweeping || sender.has_errors,
            ) {
                Ok(found) => found,
                Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => break,
                Err(_) => {
                    sender.has_errors = true;
                    continue;
                }
            };
            (now, worked) = (if worked { clock::now() } else { now }, true);
            // An empty datagram is one packet too.
            for start in (0..found.len.max(1)).step_by(found.segment.max(1)) {
                let packet = &mut self.buffer[start..found.len.min(start + found.segment)];
                if let Err(why) = self.transport.receive(found.peer, packet, now, executor, buffers) {
                    self.complain(found.peer, why);
                }
            }
            // The program may be waiting for a short datagram, or for the last of a burst.
            if !sweeping && (found.len < udp::BULKY || self.transport.is_pressed()) {
                break;
            }
            self.transport.acknowledge(now, now);
        }
        if let Some(to) = self.transport.outbox.wire.shrunk.take() {
            self.transport.refit(to);
        }
        self.now = now;
        (self.found_packets, self.deferred) = (worked && !sweeping, self.deferred && worked);
        if worked {
            self.warm_up();
        } else if std::mem::take(&mut self.transport.outbox.wire.has_errors) {
            // Only now, so that a peer's last packets count before the news that it is gone.
            while let Ok(found) = self.transport.outbox.wire.socket.receive_error(&mut self.buffer) {
                self.transport.bounced(found.peer, &self.buffer[..found.len], found.error, executor);
                worked = true;
            }
        }
        // While the program is not polling, no reply will come for an ack to be piggybacked on.
        self.transport.acknowledge(now, if is_polled { now } else { now + LAZY_DELAY });
        if sweeping && !worked {
            self.transport.tidy(now, executor);
            self.warmth = self.warmth.saturating_sub(1);
            if !self.is_warm() {
                self.watch();
            }
        }
        worked
    }

    /// Logs a dropped packet, but only once, so that a flood cannot fill the log.
    #[cold]
    fn complain(&mut self, from: SocketAddrV4, why: Reject) {
        let cause = match why {
            _ if self.complained => return,
            Reject::Malformed | Reject::Stale => return,
            Reject::Version(theirs) => format!("its wire version is {theirs}, and ours is {VERSION}"),
            Reject::Key => "it does not match our key. Is FI_SOFTEFA_KEY the same on all hosts?".into(),
        };
        self.complained = true;
        log::error!("dropped a packet from {from}: {cause}");
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.transport.leave(clock::now());
        self.receiver.unwatch(&self.poller);
        self.poller.unwatch(&self.transport.outbox.wire.socket);
    }
}
