//! A queue pair's UDP port: its transport, joined to a socket, the clock and the responder.

use std::net::SocketAddrV4;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll;

use super::inflow::LAZY_DELAY;
use super::network::wall_clock;
use super::outbox::Wire;
use super::seal::Reject;
use super::wire::{MAD_SIZE, VERSION};
use super::{Buffers, Network, Target, Transport};
use crate::error::{Context, Result};
use crate::os::fork::Fd;
use crate::os::{Span, View, sys, udp};
use crate::sim::counters::{Counter, Counters};
use crate::sim::engine::Token;

use crate::sim::piece::{Origin, Piece, PieceFlags};
use crate::sim::responder::{Grant, Responder};
use crate::sim::roster::Record;
use crate::sim::*;

/// After so many sweeps without a packet, polls stop asking the socket, and epoll watches it.
const WARM_SWEEPS: u8 = 16;
/// Receive calls in one poll, and in one sweep.
const BATCH: [usize; 2] = [4, 128];
/// After a datagram shorter than this, a poll returns, since the program may be waiting for it.
const BULKY: usize = 1200;
/// How far ahead of a piece its MR is checked for being still mapped.
const CHECK_AHEAD: usize = 128 << 10;

pub struct Line {
    socket: udp::Socket,
    counters: Counters,
    offload: bool,
    /// The socket may have errors queued.
    troubled: bool,
}

impl Wire for Line {
    /// What cannot be sent is as good as lost on the way.
    fn send(&mut self, to: SocketAddrV4, bytes: &[u8], segment: usize) {
        let send = |bytes, troubled: &mut bool| {
            // An error that another destination earned fails one call.
            self.socket.send(to, bytes, segment).or_else(|_| {
                *troubled = true;
                self.socket.send(to, bytes, segment)
            })
        };
        if self.offload && bytes.len() > segment {
            match send(bytes, &mut self.troubled).map_err(|error| error.raw_os_error()) {
                // The kernel or the interface cannot segment.
                Err(Some(libc::EIO | libc::ENOPROTOOPT)) => self.offload = false,
                // The path's MTU has shrunk, and only single packets are fragmented.
                Err(Some(libc::EINVAL | libc::EMSGSIZE)) => {}
                _ => return,
            }
        }
        bytes.chunks(segment).for_each(|packet| drop(send(packet, &mut self.troubled)));
    }

    fn mtu(&mut self, to: SocketAddrV4) -> usize {
        self.socket.mtu(to)
    }

    fn count(&mut self, counter: Counter, amount: usize) {
        self.counters.add(counter, amount);
    }
}

pub struct Port {
    pub transport: Transport<Line>,
    pub number: u16,
    poller: Arc<Fd>,
    buffer: Box<[u8]>,
    /// Sweeps left before it goes cold. While it is warm epoll ignores the socket, so that packets
    /// do not wake the service thread.
    warmth: u8,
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
        poller: Arc<Fd>,
    ) -> Result<Box<Self>> {
        let at = network.socket_of(addr.gid, addr.qpn);
        let socket = udp::Socket::bind(at).context(format_args!("cannot open UDP port {at}"))?;
        epoll::add(&*poller, &socket, Token::Port.pack(), Self::INTEREST).context("cannot watch a socket")?;
        let (capacity, line) = (socket.capacity(), Line { socket, counters, offload: true, troubled: false });
        let transport =
            Transport::new(network.clone(), addr, kind, line, capacity, (Instant::now(), wall_clock()));
        let buffer = vec![0; 1 << 16].into();
        Ok(Box::new(Self {
            transport,
            number: at.port(),
            poller,
            buffer,
            warmth: 0,
            watched: true,
            complained: false,
        }))
    }

    const INTEREST: epoll::EventFlags = epoll::EventFlags::IN.union(epoll::EventFlags::ONESHOT);

    #[inline(always)]
    pub fn is_warm(&self) -> bool {
        self.warmth > 0
    }

    pub fn warm_up(&mut self) {
        self.warmth = WARM_SWEEPS;
    }

    pub fn socket_ready(&mut self) {
        self.watched = false;
        self.transport.outbox.wire.troubled = true;
        self.warm_up();
    }

    /// Leaves the socket to epoll. A packet that is already there makes it fire.
    pub fn watch(&mut self) {
        if !std::mem::replace(&mut self.watched, true) {
            let socket = self.transport.outbox.wire.socket.as_fd();
            let _ = epoll::modify(&*self.poller, socket, Token::Port.pack(), Self::INTEREST);
        }
    }

    /// Takes what has arrived, and acknowledges. True if there was anything.
    pub fn poll<S: Sink>(
        &mut self,
        target: &mut Executor<S>,
        buffers: &mut impl Buffers,
        sweeping: bool,
    ) -> bool {
        let (mut now, mut worked) = (Instant::now(), false);
        for _ in 0..if self.is_warm() { BATCH[usize::from(sweeping)] } else { 0 } {
            let line = &mut self.transport.outbox.wire;
            let found = match line.socket.receive(&mut self.buffer) {
                Ok(found) => found,
                Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => break,
                Err(_) => {
                    line.troubled = true;
                    continue;
                }
            };
            (now, worked) = (if worked { Instant::now() } else { now }, true);
            // An empty datagram is one packet too.
            for start in (0..found.len.max(1)).step_by(found.segment.max(1)) {
                let packet = &mut self.buffer[start..found.len.min(start + found.segment)];
                if let Err(why) = self.transport.receive(found.peer, packet, now, target, buffers) {
                    self.complain(found.peer, why);
                }
            }
            if !sweeping && found.len < BULKY {
                break;
            }
            self.transport.acknowledge(now, now);
        }
        if worked {
            self.warm_up();
        } else if std::mem::take(&mut self.transport.outbox.wire.troubled) {
            // Only now, so that a peer's last packets count before the news that it is gone.
            while let Ok(found) = self.transport.outbox.wire.socket.receive_error(&mut self.buffer) {
                self.transport.bounced(found.peer, &self.buffer[..found.len], found.error, target);
                worked = true;
            }
        }
        // With the program away, no reply will come for an acknowledgement to ride on.
        self.transport.acknowledge(now, if target.sink.is_some() { now } else { now + LAZY_DELAY });
        if sweeping && !worked {
            self.transport.tidy(now, target);
            self.warmth = self.warmth.saturating_sub(1);
            if !self.is_warm() {
                self.watch();
            }
        }
        worked
    }

    /// Once, so that a flood cannot fill the log.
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
        self.transport.leave(Instant::now());
        engine::unwatch(self.poller.as_fd(), &self.transport.outbox.wire.socket);
    }
}

/// The responder, for the length of one poll. With no `sink`, the program is away.
pub struct Executor<'a, S> {
    pub responder: &'a mut Responder,
    pub events: &'a mut Events,
    pub sink: Option<&'a mut S>,
    pub record: &'a Record,
    pub device: &'a Device,
    /// Addresses that were found mapped during this poll, and whether for writing.
    pub mapped: (std::ops::Range<u64>, bool),
}

impl<S> Executor<'_, S> {
    /// Opens a piece's memory, unless the program has unmapped it.
    fn open(&mut self, from: &Origin, piece: &Piece) -> Result<(Span<'static>, Grant), Status> {
        let ahead = (piece.total - piece.offset).min(CHECK_AHEAD.max(piece.len));
        let grant = self.responder.open(from, &Piece { len: ahead, ..*piece })?;
        let (span, writes) = (grant.span.slice(0, piece.len), piece.op != Op::Read);
        let (known, known_writable) = &self.mapped;
        let checked = known.start <= span.addr()
            && span.addr() + span.len() as u64 <= known.end
            && *known_writable == writes;

        if !checked && !span.is_empty() && !piece.is_for_a_window() {
            sys::populate(grant.span, writes).map_err(|_| Status::BadAddress)?;
            self.mapped = (span.addr()..span.addr() + ahead as u64, writes);
        }
        Ok((span, grant))
    }

    /// While the program is away it runs beside us, and may unmap an MR that `open` has just checked.
    fn copy(&self, piece: &Piece, into: Span, from: View) -> Result<(), Status> {
        if self.sink.is_none() && !piece.is_for_a_window() {
            return sys::copy_warily(into, from).map_err(|_| Status::BadAddress);
        }
        into.write(from);
        Ok(())
    }
}

impl<S: Sink> Target for Executor<'_, S> {
    fn addr(&self) -> Addr {
        self.responder.addr
    }

    fn opened(&mut self, from: &Origin) {
        log::info!("flow from {}, over UDP", from.src);
        self.record.add_peer(from.src);
    }

    fn closed(&mut self, stream: Stream) {
        self.events.push(Event::Closed(stream));
    }

    fn execute(&mut self, from: &Origin, piece: &Piece, data: View) -> Status {
        if piece.op == Op::Send {
            return self.responder.send(
                from,
                piece.flags,
                piece.imm,
                data,
                self.events,
                self.sink.as_deref_mut(),
            );
        }
        let written = self.open(from, piece).and_then(|(span, _grant)| {
            if !piece.flags.contains(PieceFlags::IN_ORDER) {
                return self.copy(piece, span, data);
            }
            span.write_in_order(data);
            Ok(())
        });
        written.err().unwrap_or_else(|| self.responder.finish(from, piece, self.events))
    }

    fn read(&mut self, from: &Origin, piece: &Piece, into: Span, again: bool) -> Status {
        match self.open(from, piece).and_then(|(span, _grant)| self.copy(piece, into, span.view())) {
            Ok(()) if again => Status::Ok,
            Ok(()) => self.responder.finish(from, piece, self.events),
            Err(status) => status,
        }
    }

    fn manage(&mut self, request: &[u8; MAD_SIZE]) -> Option<[u8; MAD_SIZE]> {
        mad::answer(self.device, request)
    }
}
