//! Packs frames into packets, and packets into *runs*: series of equal size, which the kernel's segmentation
//! offload (GSO) sends in one call.

use std::net::SocketAddrV4;

use zerocopy::IntoBytes;

use super::seal::{Key, Reject, Secret, Seen, random_salt};
use super::wire::{Frames, Head, Header, IP_AND_UDP, PACKET_SIZES, Salt, TAG_SIZE, packet};
use crate::os::{Span, View, valgrind};
use crate::sim::host::Counter;
use crate::sim::link::interface::Room;

/// The kernel's limits on one call.
pub const MAX_RUN: usize = 65_535 - IP_AND_UDP;
const MAX_SEGMENTS: usize = 64;

/// Packets of `segment` bytes, though the last may be shorter. Their bytes are `slices`, end to end.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub slices: &'a [View<'a>],
    pub len: usize,
    pub segment: usize,
}

impl Run<'_> {
    pub fn is_one_packet(self) -> bool {
        self.len <= self.segment
    }

    pub fn each_packet(self, mut visit: impl FnMut(Run)) {
        let (mut slices, mut len) = (Vec::new(), 0);
        for mut slice in self.slices.iter().copied() {
            while len + slice.len() >= self.segment {
                slices.push(slice.slice(0, self.segment - len));
                visit(Run { slices: &slices, len: self.segment, ..self });
                (slice, len) = (slice.skip(self.segment - len), 0);
                slices.clear();
            }
            slices.push(slice);
            len += slice.len();
        }
        if len > 0 {
            visit(Run { slices: &slices, len, ..self });
        }
    }
}

/// All the I/O that a transport needs, so that tests can replace the network.
pub trait Wire {
    fn send(&mut self, to: SocketAddrV4, run: Run);
    fn mtu(&mut self, to: SocketAddrV4) -> usize;
    fn count(&mut self, counter: Counter, amount: usize);
}

pub fn packet_size(mtu: usize) -> usize {
    mtu.saturating_sub(IP_AND_UDP).clamp(PACKET_SIZES[0], PACKET_SIZES[1])
}

/// One end of a flow whose handshake is complete.
pub struct Session {
    pub to: SocketAddrV4,
    /// The other end's id for the flow.
    pub theirs: u64,
    pub packet_size: usize,
    /// The number of the packet begun last.
    pub pn: u64,
    pub seen: Seen,
    kind: u8,
    sealing: Key,
    opening: Key,
}

impl Session {
    /// `kind` is that of the packets which this end sends. The outflow's salt comes first.
    pub fn new(
        secret: &Secret,
        kind: u8,
        salts: [&Salt; 2],
        to: SocketAddrV4,
        theirs: u64,
        packet_size: usize,
    ) -> Self {
        let key = |kind| secret.key(kind, [salts[0], salts[1]]);
        let (sealing, opening) = (key(kind), key(packet::DATA + packet::REPLY - kind));
        Self { to, theirs, packet_size, pn: 0, seen: Seen::default(), kind, sealing, opening }
    }

    pub fn shrink(&mut self, packet_size: usize) {
        self.packet_size = self.packet_size.min(packet_size.max(PACKET_SIZES[0]));
    }

    /// The bytes of frames that one packet holds.
    pub fn room(&self) -> usize {
        self.packet_size - size_of::<Header>() - self.sealing.tag_size()
    }

    #[inline(always)]
    pub fn open<'a>(&mut self, header: &Header, packet: &'a mut [u8]) -> Result<Frames<'a>, Reject> {
        if self.seen.has(header.pn()) {
            return Err(Reject::Stale);
        }
        // The handshake has shown that the keys agree, so a bad tag is damage.
        let body =
            self.opening.open(header.pn(), packet, size_of::<Header>()).map_err(|_| Reject::Malformed)?;
        Frames::parse(header, body).ok_or(Reject::Malformed).inspect(|_| self.seen.add(header.pn()))
    }
}

pub struct Outbox<W> {
    pub wire: W,
    bytes: Box<[u8]>,
    /// Whole packets lie from `start` to `done`, and the one being filled from there to `end`.
    start: usize,
    done: usize,
    end: usize,
    /// The lengths of the whole packets and of the one being filled, `gathered` included.
    run: usize,
    packet: usize,
    segment: usize,
    to: SocketAddrV4,
    /// Payloads that the kernel reads from the program's memory, each with the offset in `bytes` at which it
    /// belongs.
    gathered: Vec<(usize, Span<'static>)>,
}

impl<W: Wire> Outbox<W> {
    pub fn new(wire: W) -> Self {
        let (bytes, to) = (vec![0; 2 * MAX_RUN].into(), SocketAddrV4::new(0.into(), 0));
        Self {
            wire,
            bytes,
            start: 0,
            done: 0,
            end: 0,
            run: 0,
            packet: 0,
            segment: 0,
            to,
            gathered: Vec::new(),
        }
    }

    /// The packet will hold `least` bytes after its header, or more.
    #[inline(always)]
    fn begin(&mut self, to: SocketAddrV4, header: Header, least: usize) {
        if to != self.to
            || !self.joins(size_of::<Header>() + least)
            || self.done + 2 * PACKET_SIZES[1] > self.bytes.len()
        {
            self.flush();
        }
        self.to = to;
        self.extend(size_of::<Header>()).copy_from_slice(header.as_bytes());
    }

    fn extend(&mut self, size: usize) -> &mut [u8] {
        (self.end, self.packet) = (self.end + size, self.packet + size);
        &mut self.bytes[self.end - size..self.end]
    }

    pub fn is_filling(&self) -> bool {
        self.packet > 0
    }

    /// Whether a frame would join the packet being filled.
    #[inline(always)]
    pub fn has_room(&self, session: &Session, size: usize) -> bool {
        self.is_filling() && self.packet - size_of::<Header>() + size <= session.room()
            // A packet that completes a run must not outgrow it.
            && (self.run == 0 || self.packet + session.sealing.tag_size() != self.segment)
    }

    /// Adds a frame made of `slices` and `len` more bytes, which the caller fills. Call `finish` before
    /// anything goes to another session.
    #[inline(always)]
    pub fn frame(&mut self, session: &mut Session, floor: u32, slices: &[&[u8]], len: usize) -> Room<'_> {
        let size = slices.iter().map(|slice| slice.len()).sum::<usize>() + len;
        if !self.has_room(session, size) {
            self.finish(session);
            session.pn += 1;
            self.begin(
                session.to,
                Header::new(session.kind, session.pn, session.theirs, floor),
                size + session.sealing.tag_size(),
            );
        }
        slices.iter().for_each(|slice| self.extend(slice.len()).copy_from_slice(slice));
        self.extend(len);
        let (span, end) = (Span::from(&mut self.bytes[self.end - len..self.end]), &mut self.end);
        // Valgrind would report uninitialised bytes that the kernel gathers.
        let may_gather = session.sealing.tag_size() == 0 && !valgrind::is_running();
        Room { span, gathered: may_gather.then_some(&mut self.gathered), end }
    }

    /// Sends a packet by itself: `head`, `len` bytes that `fill` writes, and `tail`. The outbox must be
    /// empty.
    #[inline(always)]
    pub fn send_packet(
        &mut self,
        session: &mut Session,
        floor: u32,
        head: Head,
        len: usize,
        fill: impl FnOnce(Span),
        tail: &[u8],
    ) {
        debug_assert_eq!(self.end, 0);
        session.pn += 1;
        let start = size_of::<(Header, Head)>();
        let packet = &mut self.bytes[..start + len + tail.len() + session.sealing.tag_size()];
        let span = Span::from(&mut *packet);
        span.put(0, Header::new(session.kind, session.pn, session.theirs, floor));
        span.put(size_of::<Header>(), head);
        fill(span.slice(start, len));
        span.skip(start + len).write(tail.into());
        session.sealing.seal(session.pn, packet, size_of::<Header>());
        let len = packet.len();
        self.wire.send(session.to, Run { slices: &[(&*packet).into()], len, segment: len });
    }

    /// Takes the last frame back.
    pub fn retract(&mut self, size: usize) {
        let size = if self.packet == size_of::<Header>() + size { self.packet } else { size };
        (self.end, self.packet) = (self.end - size, self.packet - size);
    }

    #[inline(always)]
    pub fn finish(&mut self, session: &Session) {
        if self.is_filling() {
            self.seal(&session.sealing, session.pn, size_of::<Header>());
        }
    }

    /// Whether a packet of this size can go in one call with those before it.
    #[inline(always)]
    fn joins(&self, size: usize) -> bool {
        let run = self.run;
        run > 0
            && size <= self.segment
            && run.is_multiple_of(self.segment)
            && run / self.segment < MAX_SEGMENTS
            && run + size <= MAX_RUN
    }

    #[inline(always)]
    fn seal(&mut self, key: &Key, pn: u64, clear: usize) {
        self.extend(key.tag_size());
        key.seal(pn, &mut self.bytes[self.done..self.end], clear);
        let size = std::mem::take(&mut self.packet);
        if !self.joins(size) {
            self.send_run();
            self.segment = size;
        }
        (self.done, self.run) = (self.end, self.run + size);
    }

    /// Adds a packet that belongs to no session, such as a handshake.
    pub fn lone(&mut self, secret: &Secret, to: SocketAddrV4, kind: u8, flow: u64, body: &[u8]) {
        debug_assert!(size_of::<(Header, Salt)>() + body.len() + TAG_SIZE <= PACKET_SIZES[0]);
        let salt = random_salt();
        self.begin(to, Header::new(kind, 0, flow, 0), body.len());
        [&salt, body].iter().for_each(|slice| self.extend(slice.len()).copy_from_slice(slice));
        self.seal(&secret.key(kind, [&salt, &[]]), 0, size_of::<(Header, Salt)>());
    }

    #[inline(never)]
    fn send_run(&mut self) {
        let (len, segment, mut at) = (std::mem::take(&mut self.run), self.segment, self.start);
        if len == 0 {
            return;
        }
        self.start = self.done;
        // A packet's header comes before what is gathered into it.
        let count = self.gathered.partition_point(|(before, _)| *before <= self.done);
        if count == 0 {
            return self
                .wire
                .send(self.to, Run { slices: &[self.bytes[at..self.done].into()], len, segment });
        }
        let mut slices = Vec::with_capacity(2 * count + 1);
        for (before, span) in self.gathered.drain(..count) {
            slices.extend([self.bytes[std::mem::replace(&mut at, before)..before].into(), span.view()]);
        }
        slices.extend((at < self.done).then(|| View::from(&self.bytes[at..self.done])));
        self.wire.send(self.to, Run { slices: &slices, len, segment });
    }

    #[inline]
    pub fn flush(&mut self) {
        debug_assert_eq!(self.packet, 0);
        if self.run > 0 {
            self.send_run();
        }
        (self.start, self.done, self.end) = (0, 0, 0);
    }
}
