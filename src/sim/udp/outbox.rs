//! Packs frames into packets, and packets into the runs of equal size that GSO sends in one call.

use std::net::SocketAddrV4;

use zerocopy::IntoBytes;

use super::seal::{Key, Reject, Secret, Seen, random_salt};
use super::wire::{Frames, Header, IP_AND_UDP, PACKET_SIZES, Salt, TAG_SIZE, packet};
use crate::sim::counters::Counter;

/// The kernel's limits on one call.
pub const MAX_RUN: usize = 65_535 - IP_AND_UDP;
const MAX_SEGMENTS: usize = 64;

/// The world outside a transport.
pub trait Wire {
    /// `bytes` are packets of `segment` bytes, though the last may be shorter.
    fn send(&mut self, to: SocketAddrV4, bytes: &[u8], segment: usize);
    fn mtu(&mut self, to: SocketAddrV4) -> usize;
    fn count(&mut self, counter: Counter, amount: usize);
}

pub fn packet_size(mtu: usize) -> usize {
    mtu.saturating_sub(IP_AND_UDP).clamp(PACKET_SIZES[0], PACKET_SIZES[1])
}

/// One end of a flow whose two ends have met.
pub struct Session {
    pub to: SocketAddrV4,
    /// The other end's name for the flow.
    pub theirs: u64,
    pub packet_size: usize,
    /// Of the packet begun last.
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

    /// The bytes of frames that one packet holds.
    pub fn room(&self) -> usize {
        self.packet_size - size_of::<Header>() - self.sealing.tag_size()
    }

    pub fn open<'a>(&mut self, header: &Header, packet: &'a mut [u8]) -> Result<Frames<'a>, Reject> {
        if self.seen.has(header.pn()) {
            return Err(Reject::Stale);
        }
        let body = self.opening.open(header.pn(), packet, size_of::<Header>())?;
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
    segment: usize,
    to: SocketAddrV4,
}

impl<W: Wire> Outbox<W> {
    pub fn new(wire: W) -> Self {
        let (bytes, to) = (vec![0; 2 * MAX_RUN].into(), SocketAddrV4::new(0.into(), 0));
        Self { wire, bytes, start: 0, done: 0, end: 0, segment: 0, to }
    }

    fn begin(&mut self, to: SocketAddrV4, header: Header) {
        if to != self.to || self.done + 2 * PACKET_SIZES[1] > self.bytes.len() {
            self.flush();
        }
        self.to = to;
        self.extend(size_of::<Header>()).copy_from_slice(header.as_bytes());
    }

    fn extend(&mut self, size: usize) -> &mut [u8] {
        self.end += size;
        &mut self.bytes[self.end - size..self.end]
    }

    pub fn is_filling(&self) -> bool {
        self.end > self.done
    }

    /// Whether a frame would join the packet being filled.
    pub fn has_room(&self, session: &Session, size: usize) -> bool {
        self.is_filling() && self.end - self.done - size_of::<Header>() + size <= session.room()
    }

    /// Adds a frame of these parts and `len` more bytes, which the caller fills. Call `finish`
    /// before anything goes to another session.
    pub fn frame(&mut self, session: &mut Session, floor: u32, parts: &[&[u8]], len: usize) -> &mut [u8] {
        if !self.has_room(session, parts.iter().map(|part| part.len()).sum::<usize>() + len) {
            self.finish(session);
            session.pn += 1;
            self.begin(session.to, Header::new(session.kind, session.pn, session.theirs, floor));
        }
        parts.iter().for_each(|part| self.extend(part.len()).copy_from_slice(part));
        self.extend(len)
    }

    /// Takes the last frame back.
    pub fn retract(&mut self, size: usize) {
        self.end -= size;
        if self.end == self.done + size_of::<Header>() {
            self.end = self.done;
        }
    }

    pub fn finish(&mut self, session: &Session) {
        if self.is_filling() {
            self.seal(&session.sealing, session.pn, size_of::<Header>());
        }
    }

    fn seal(&mut self, key: &Key, pn: u64, clear: usize) {
        self.end += key.tag_size();
        key.seal(pn, &mut self.bytes[self.done..self.end], clear);
        let (run, size) = (self.done - self.start, self.end - self.done);
        let joins = size <= self.segment
            && run.is_multiple_of(self.segment)
            && run / self.segment < MAX_SEGMENTS
            && run + size <= MAX_RUN;
        if run == 0 || !joins {
            self.send_run();
            self.segment = size;
        }
        self.done = self.end;
    }

    /// Adds a packet that stands alone.
    pub fn lone(&mut self, secret: &Secret, to: SocketAddrV4, kind: u8, flow: u64, body: &[u8]) {
        debug_assert!(size_of::<(Header, Salt)>() + body.len() + TAG_SIZE <= PACKET_SIZES[0]);
        let salt = random_salt();
        self.begin(to, Header::new(kind, 0, flow, 0));
        [&salt, body].iter().for_each(|part| self.extend(part.len()).copy_from_slice(part));
        self.seal(&secret.key(kind, [&salt, &[]]), 0, size_of::<(Header, Salt)>());
    }

    fn send_run(&mut self) {
        if self.done > self.start {
            self.wire.send(self.to, &self.bytes[self.start..self.done], self.segment);
            self.start = self.done;
        }
    }

    pub fn flush(&mut self) {
        debug_assert_eq!(self.done, self.end);
        self.send_run();
        (self.start, self.done, self.end) = (0, 0, 0);
    }
}
