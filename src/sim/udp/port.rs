//! A queue pair's UDP port: its transport, joined to a socket, the clock and the responder.

use std::net::SocketAddrV4;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use super::inflow::LAZY_DELAY;
use super::line::Line;
use super::network::wall_clock;
use super::outbox::Room;
use super::seal::Reject;
use super::wire::{MAD_SIZE, VERSION};
use super::{Buffers, Network, Target, Transport};
use crate::error::{Context, Result};
use crate::os::fork::Fd;
use crate::os::{Span, View, sys, udp};
use crate::sim::assembly::Recipient;
use crate::sim::counters::Counters;
use crate::sim::engine::Token;
use crate::sim::piece::{Origin, Piece, PieceFlags};
use crate::sim::responder::{Grant, Inbox};
use crate::sim::roster::Record;
use crate::sim::*;

/// After so many sweeps without a packet, polls stop asking the socket, and epoll watches it.
const WARM_SWEEPS: u8 = 16;
/// Receive calls in one poll, and in one sweep.
const BATCH: [usize; 2] = [4, 64];
/// After a datagram shorter than this, or the last of a burst, a poll returns: the program may be waiting for it.
const BULKY: usize = 1200;
/// How far ahead of a piece its MR is checked for being still mapped.
const CHECK_AHEAD: usize = 62 << 10;

pub struct Port {
    pub transport: Transport<Line>,
    pub number: u16,
    /// When the last poll looked. It serves for the rest of that poll.
    pub now: Instant,
    poller: Arc<Fd>,
    buffer: Box<[u8]>,
    /// Sweeps left before it goes cold. While it is warm epoll ignores the socket, so that packets
    /// do not wake the service thread.
    warmth: u8,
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
        poller: Arc<Fd>,
    ) -> Result<Box<Self>> {
        let at = network.socket_of(addr.gid, addr.qpn);
        let socket = udp::Socket::bind(at).context(format_args!("cannot open UDP port {at}"))?;
        engine::watch(poller.as_fd(), &socket, Token::Port)?;
        let (capacity, line) = (socket.capacity(), Line::new(socket, network.ip, counters));
        let transport =
            Transport::new(network.clone(), addr, kind, line, capacity, (Instant::now(), wall_clock()));
        let buffer = vec![0; 1 << 16].into();
        Ok(Box::new(Self {
            transport,
            number: at.port(),
            now: Instant::now(),
            poller,
            buffer,
            warmth: 0,
            deferred: false,
            watched: true,
            complained: false,
        }))
    }

    #[inline(always)]
    pub fn is_warm(&self) -> bool {
        self.warmth > 0
    }

    /// Call after a poll that found packets. Whether our own work can wait until the next poll, so that the
    /// program sees them sooner. It never waits twice running.
    #[inline(always)]
    pub fn puts_program_first(&mut self) -> bool {
        self.deferred = !(std::mem::take(&mut self.transport.has_news) | self.deferred);
        self.deferred
    }

    pub fn warm_up(&mut self) {
        self.warmth = WARM_SWEEPS;
    }

    pub fn socket_ready(&mut self) {
        if std::mem::take(&mut self.watched) {
            // Even a disarmed watch would cost every packet a callback.
            engine::unwatch(self.poller.as_fd(), &self.transport.outbox.wire.socket);
        }
        self.transport.outbox.wire.troubled = true;
        self.warm_up();
    }

    /// Leaves the socket to epoll. A packet that is already there makes it fire.
    pub fn watch(&mut self) {
        let socket = &self.transport.outbox.wire.socket;
        self.watched = self.watched || engine::watch(self.poller.as_fd(), socket, Token::Port).is_ok();
    }

    /// Takes what has arrived, and acknowledges. True if there was anything.
    #[inline(always)]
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
            if !sweeping && (found.len < BULKY || self.transport.is_pressed()) {
                break;
            }
            self.transport.acknowledge(now, now);
        }
        if let Some(to) = self.transport.outbox.wire.shrunk.take() {
            self.transport.refit(to);
        }
        self.now = now;
        self.deferred &= worked;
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
        self.transport.acknowledge(now, if target.inbox.sink.is_some() { now } else { now + LAZY_DELAY });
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
        self.transport.leave(Instant::now());
        engine::unwatch(self.poller.as_fd(), &self.transport.outbox.wire.socket);
    }
}

/// The responder, for the length of one poll of a port.
pub struct Executor<'a, S> {
    pub inbox: Inbox<'a, S>,
    pub record: &'a Record,
    pub device: &'a Device,
    pub opened: Opened,
}

/// The memory of the requests met in one poll, which stays open until its packets have left.
#[derive(Default)]
pub struct Opened {
    grants: Vec<Grant>,
    /// What the last of them is for, and the part of it that was found mapped.
    request: Option<(Stream, Op, u64, u32, usize)>,
    mapped: Range<usize>,
}

impl<S> Executor<'_, S> {
    /// Opens a piece's memory, unless the program has unmapped it.
    fn open(&mut self, from: &Origin, piece: &Piece) -> Result<Span<'static>, Status> {
        let Opened { grants, request, mapped } = &mut self.opened;
        let this = Some((from.stream, piece.op, piece.remote.addr, piece.remote.rkey, piece.total));
        if *request != this {
            grants.push(self.inbox.responder.open(from, &Piece { offset: 0, len: piece.total, ..*piece })?);
            (*request, *mapped) = (this, if piece.is_for_a_window() { 0..piece.total } else { 0..0 });
        }
        let whole = grants.last().map_or(Span::EMPTY, |grant| grant.span);
        if piece.len > 0 && (piece.offset < mapped.start || piece.offset + piece.len > mapped.end) {
            let (rest, writes) = (whole.skip(piece.offset), piece.op != Op::Read);
            let mut len = sys::plainly_mapped(rest, writes);
            if len < piece.len {
                len = rest.len().min(CHECK_AHEAD);
                sys::populate(rest.slice(0, len), writes).map_err(|_| Status::BadAddress)?;
            }
            *mapped = piece.offset..piece.offset + len;
        }
        whole.stir_after(piece.offset, piece.len);
        Ok(whole.slice(piece.offset, piece.len))
    }

    /// While the program is away it runs beside us, and may unmap an MR that `open` has just checked.
    fn copy(&self, piece: &Piece, into: Span, from: View) -> Result<(), Status> {
        if self.inbox.sink.is_none() && !piece.is_for_a_window() {
            return sys::copy_warily(into, from).map_err(|_| Status::BadAddress);
        }
        into.write(from);
        Ok(())
    }
}

impl<S: Sink> Recipient for Executor<'_, S> {
    fn send(&mut self, from: &Origin, piece: &Piece, data: View) -> Status {
        self.inbox.send(from, piece, data)
    }

    fn landing(&mut self, from: &Origin, piece: &Piece, data: View) -> Option<Landing> {
        self.inbox.landing(from, piece, data)
    }

    fn broken(&mut self, from: &Origin, piece: &Piece, start: View) {
        self.inbox.broken(from, piece, start);
    }

    fn landed(&mut self, landing: Landing, total: usize, status: Status) {
        self.inbox.landed(landing, total, status);
    }
}

impl<S: Sink> Target for Executor<'_, S> {
    fn addr(&self) -> Addr {
        self.inbox.responder.addr
    }

    fn opened(&mut self, from: &Origin) {
        log::info!("flow from {}, over UDP", from.src);
        self.record.add_peer(from.src);
    }

    fn closed(&mut self, stream: Stream) {
        self.inbox.events.push(Event::Closed(stream));
    }

    fn write(&mut self, from: &Origin, piece: &Piece, data: View) -> Status {
        let written = self.open(from, piece).and_then(|span| {
            if !piece.flags.contains(PieceFlags::IN_ORDER) {
                return self.copy(piece, span, data);
            }
            span.write_in_order(data);
            Ok(())
        });
        written.err().unwrap_or_else(|| self.inbox.responder.finish(from, piece, self.inbox.events))
    }

    fn read(&mut self, from: &Origin, piece: &Piece, room: Room, again: bool) -> Status {
        let served = self.open(from, piece).and_then(|span| {
            if !room.would_borrow(span.len()) {
                return self.copy(piece, room.span, span.view());
            }
            room.lend(span);
            Ok(())
        });
        match served {
            Ok(()) if again => Status::Ok,
            Ok(()) => self.inbox.responder.finish(from, piece, self.inbox.events),
            Err(status) => status,
        }
    }

    fn manage(&mut self, request: &[u8; MAD_SIZE]) -> Option<[u8; MAD_SIZE]> {
        mad::answer(self.device, request)
    }
}
