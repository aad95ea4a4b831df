//! The sending end of a lane.

use std::collections::VecDeque;

use super::bulk::{self, Bulk, Side};
use super::meet::{self, Greeting};
use super::*;
use crate::error::{Context, Result};
use crate::os::sys::{self, Flow};
use crate::sim::pd::Pins;
use crate::sim::piece::{Outcome, Part, Payload, Piece, PieceFlags};
use crate::sim::{Addr, Op, Pin, QpType, Remote, Status};

/// How far all the lanes of one queue pair may grow beyond their smallest size, together.
pub const GROWTH_BUDGET: usize = 2 * (RING - SMALLEST_RING);

/// Smaller sends are written about as quickly without `prepare`.
pub const WORTH_CLAIMING: usize = 256;

/// A record whose outcome the requester awaits.
struct Flight {
    pos: u64,
    part: Part,
    /// For a read through the lane: where the data will be.
    fetches: bool,
    bulk: Option<Box<Attached>>,
}

/// A buffer that the peer may reach into.
struct Attached {
    span: Span<'static>,
    flow: Flow,
    pins: Pins,
    is_evicted: bool,
}

pub struct Producer {
    lane: Lane,
    pos: u64,
    /// Records may be written up to here without looking at the cursor.
    room_until: u64,
    /// The consumer's cursor when last read.
    cursor: u64,
    /// Outcomes before this position have been handed over, so its bytes are free.
    retired: u64,
    refusals_announced: u64,
    refusals_found: u64,
    flights: VecDeque<Flight>,
    /// How much of the ring is in use.
    size: usize,
    grew_in_lap: u64,
    cma: bool,
    /// Whether we can copy too, once tried.
    helps: Option<bool>,
    broken: bool,
    /// The length of the last send, until `prepare` has seen it.
    last_len: usize,
}

fn body_len(piece: &Piece, is_attached: bool) -> usize {
    if is_attached { bulk::BODY_LEN } else { size_of::<Rdma>() + piece.len }
}

impl Producer {
    pub fn connect(src: Addr, kind: QpType, dest: Addr, cma: bool) -> Result<Self> {
        let socket = Socket::connect(dest.gid.device(), dest.qpn)?;
        let file = meet::new_lane_file()?;
        let map = Mmap::new(file.as_fd()).context("cannot map a lane")?;
        let lane = Lane { map, salt: sys::random(), socket };
        lane.word(SALT).store(lane.salt, Ordering::Relaxed);
        let greeting = Greeting {
            version: meet::VERSION,
            qpn: src.qpn,
            is_ud: (kind == QpType::Ud).into(),
            gid: src.gid,
            qkey: src.qkey,
            dest_qkey: dest.qkey,
            salt: lane.salt,
            map: if cma { lane.map.span().addr() } else { 0 },
        };
        lane.socket.greet(&greeting, file.as_fd())?;
        let pos = consumer::first_position(lane.salt);
        Ok(Self {
            lane,
            pos,
            room_until: pos,
            cursor: pos,
            retired: pos,
            refusals_announced: 0,
            refusals_found: 0,
            flights: VecDeque::new(),
            size: SMALLEST_RING,
            grew_in_lap: u64::MAX,
            cma,
            helps: None,
            broken: false,
            last_len: 0,
        })
    }

    pub fn socket(&mut self) -> &mut Socket {
        &mut self.lane.socket
    }

    /// Rises with every piece started.
    pub fn place(&self) -> u64 {
        self.pos
    }

    /// Whether the consumer has finished everything, and we have seen to it.
    pub fn is_idle(&self) -> bool {
        self.retired == self.pos
    }

    pub fn awaits_outcomes(&self) -> bool {
        !self.flights.is_empty()
    }

    /// Why the lane is of no more use.
    pub fn failure(&self) -> Option<Status> {
        let hung_up = self.lane.socket.hung_up.then_some(Status::BadDestQpn);
        hung_up.or(self.broken.then_some(Status::BadResponse))
    }

    pub fn doze(&self, asleep: bool) -> bool {
        self.lane.doze(PRODUCER_ASLEEP, asleep)
    }

    /// Whether a record fits. A line always stays free after it, for a wrap record.
    #[inline(always)]
    fn has_room(&mut self, size: usize) -> bool {
        self.pos + size as u64 <= self.room_until || self.find_room(size)
    }

    #[cold]
    fn find_room(&mut self, size: usize) -> bool {
        let same_lap = next_lap(self.retired) == next_lap(self.pos);
        let wraps = same_lap && offset(self.pos) + size + LINE > self.size;
        if wraps {
            if size + LINE > offset(self.retired) {
                return false;
            }
            self.commit(Header { kind: kind::WRAP, flags: 0, len: 0, imm: 0 });
            self.pos = next_lap(self.pos - LINE as u64);
        }
        let end = if same_lap && !wraps { self.size } else { offset(self.retired) };
        self.room_until = self.pos - offset(self.pos) as u64 + end.saturating_sub(LINE) as u64;
        self.pos + size as u64 <= self.room_until
    }

    /// Uses more of the ring, because it was full. True if that makes room now.
    pub fn grow(&mut self, budget: &mut usize) -> bool {
        let same_lap = next_lap(self.retired) == next_lap(self.pos);
        if self.size == RING || self.size > *budget || (!same_lap && self.grew_in_lap == next_lap(self.pos)) {
            return false;
        }
        *budget -= self.size;
        self.size *= 2;
        self.grew_in_lap = next_lap(self.pos);
        same_lap
    }

    /// What `grow` has taken from the budget.
    pub fn growth(&self) -> usize {
        self.size - SMALLEST_RING
    }

    #[inline(always)]
    fn commit(&mut self, header: Header) {
        let record = self.lane.record(self.pos);
        record.put(8, header);
        // Release: "the record is whole".
        record.atomic::<AtomicU64>(0).store(self.lane.stamp(self.pos), Ordering::Release);
        self.pos += record_size(header.len.into()) as u64;
        self.lane.wake(CONSUMER_ASLEEP);
    }

    /// Starts a send of `len` bytes, which `fill` puts in place, if there is room. Without a
    /// `part`, only a refusal comes back.
    #[inline(always)]
    pub fn send(
        &mut self,
        flags: PieceFlags,
        imm: u32,
        len: usize,
        part: Option<Part>,
        fill: impl FnOnce(Span),
    ) -> bool {
        if !self.has_room(record_size(len)) {
            return false;
        }
        // Before the copy, or it would wait for all of that to leave the store buffer.
        if let Some(part) = part {
            self.flights.push_back(Flight { pos: self.pos, part, fetches: false, bulk: None });
        }
        fill(self.lane.record(self.pos).slice(BODY, len));
        let flags = flags.bits() | if part.is_some() { ANSWER } else { 0 };
        self.commit(Header { kind: kind::SEND, flags, len: len as u16, imm });
        // For the send after next, should this be a burst of small ones.
        self.claim_ahead(2);
        self.last_len = len;
        true
    }

    /// Takes over a line beyond the one that the consumer is polling.
    #[inline(always)]
    fn claim_ahead(&self, lines: usize) {
        if self.pos + (lines * LINE) as u64 <= self.room_until {
            self.lane.record(self.pos).claim_line(lines * LINE);
        }
    }

    /// Call when the program turns to waiting. Takes over the cache lines for a send like the last,
    /// which the consumer holds from the lap before, so that writing it need not wait for them.
    #[inline]
    pub fn prepare(&mut self) {
        // A stream has no idle moment to do it in.
        if self.last_len >= WORTH_CLAIMING && self.flights.len() <= 1 {
            let size = record_size(std::mem::take(&mut self.last_len));
            // Where the ring wraps, the send goes to its start.
            let (pos, room) = match self.room_until.saturating_sub(self.pos) as usize {
                room if room < size && next_lap(self.retired) == next_lap(self.pos) => {
                    (0, offset(self.retired))
                }
                room => (self.pos, room),
            };
            // The consumer is polling the first line.
            (LINE..size.min(room)).step_by(LINE).for_each(|at| self.lane.record(pos).claim_line(at));
        }
    }

    /// Starts a whole read or write that is too small to attach, if there is room.
    #[inline]
    pub fn start_small(&mut self, piece: Piece, wqe: usize, payload: Payload) -> bool {
        if piece.len >= bulk::SMALLEST || !self.has_room(record_size(body_len(&piece, false))) {
            return false;
        }
        self.put_piece(
            if piece.op == Op::Read { kind::READ } else { kind::WRITE },
            &piece,
            wqe,
            payload,
            None,
        );
        self.claim_ahead(2);
        true
    }

    /// Starts as much of a piece as suits the lane, and says how much. `None` if it is full.
    pub fn start(&mut self, piece: &Piece, wqe: usize, payload: Payload, pins: Pins) -> Option<usize> {
        let (kind, flow) = match piece.op {
            Op::Send if piece.total <= limits::MAX_SEND => {
                let part = Part { wqe, offset: 0, len: piece.len };
                return self
                    .send(piece.flags, piece.imm, piece.len, Some(part), |into| payload.gather(0, into))
                    .then_some(piece.len);
            }
            Op::Send => (kind::FRAGMENT, Flow::Out),
            Op::Write => (kind::WRITE, Flow::Out),
            Op::Read => (kind::READ, Flow::In),
            Op::Probe => (kind::PROBE, Flow::Out),
        };
        let attached = self.attachable(piece, payload);
        let most = match (attached, payload.copied.len().checked_sub(piece.offset)) {
            (Some(span), _) => span.len(),
            // A send's head goes by itself, so that all of the rest can be attached.
            (None, Some(head @ 1..))
                if piece.op == Op::Send && self.attaches(piece, payload.local.first().len()) =>
            {
                head
            }
            _ => (self.size / 4).min(32 << 10),
        };
        let piece = piece.front(most);
        if !self.has_room(record_size(body_len(&piece, attached.is_some()))) {
            return None;
        }
        let bulk = attached
            .map(|span| Box::new(Attached { span: span.slice(0, piece.len), flow, pins, is_evicted: false }));
        self.put_piece(kind, &piece, wqe, payload, bulk);
        self.claim_ahead(1);
        self.claim_ahead(2);
        Some(piece.len)
    }

    /// Writes and commits a piece's record, which must have room.
    #[inline(always)]
    fn put_piece(
        &mut self,
        kind: u8,
        piece: &Piece,
        wqe: usize,
        payload: Payload,
        bulk: Option<Box<Attached>>,
    ) {
        let Piece { flags, imm, remote: Remote { addr, rkey }, total, offset, len, .. } = *piece;
        let attached = bulk.as_ref().map(|attached| attached.span);
        let kind = kind | if attached.is_some() { kind::BULK } else { 0 };
        let fetches = kind == kind::READ;
        // Before the copy, as in `send`.
        self.flights.push_back(Flight { pos: self.pos, part: Part { wqe, offset, len }, fetches, bulk });
        let record = self.lane.record(self.pos);
        record.put(BODY, Rdma { addr, total: total as u64, offset: offset as u64, len: len as u32, rkey });
        match attached {
            Some(mine) => Bulk { record, side: Side::Initiator, mine }.offer(),
            None if !fetches => payload.gather(offset, record.slice(RDMA_DATA, len)),
            None => {}
        }
        let len = body_len(piece, attached.is_some()) as u16;
        self.commit(Header { kind, flags: flags.bits() | ANSWER, len, imm });
    }

    /// Whether so many bytes of a piece are worth cross-memory attach, and the consumer can do that.
    fn attaches(&self, piece: &Piece, len: usize) -> bool {
        // Its own head may be in flight.
        let streams = piece.op == Op::Send && self.flights.len() > usize::from(piece.offset > 0);
        len >= if streams { bulk::SMALLEST_STREAMED } else { bulk::SMALLEST }
            && !piece.flags.contains(PieceFlags::IN_ORDER)
            && self.cma
            && self.lane.word(CONSUMER_MAP).load(Ordering::Relaxed) != 0
    }

    /// The start of the piece, if it is to be attached.
    fn attachable(&self, piece: &Piece, payload: Payload) -> Option<Span<'static>> {
        let offset =
            piece.offset.checked_sub(payload.copied.len()).filter(|_| piece.len >= bulk::SMALLEST)?;
        let span = payload.local.range(offset, piece.len.min(bulk::LARGEST)).first();
        self.attaches(piece, span.len()).then_some(span)
    }

    /// Reads the consumer's cursor, for `next_outcome`.
    #[inline]
    pub fn refresh(&mut self) {
        // Acquire: "the record is done".
        let cursor = self.lane.word(CURSOR).load(Ordering::Acquire);
        if cursor == self.cursor || cursor == 0 {
            return;
        }
        if (self.cursor..=self.pos).contains(&cursor) && cursor.is_multiple_of(LINE as u64) {
            self.cursor = cursor;
            self.refusals_announced = self.lane.word(REFUSALS).load(Ordering::Relaxed);
        } else {
            self.broken = true;
        }
    }

    #[inline]
    pub fn next_outcome(&mut self) -> Option<Outcome<'_>> {
        if self.refusals_announced != self.refusals_found
            && let Some((pos, header, refusal)) = self.next_refusal()
        {
            return Some(self.refused(pos, header, refusal));
        }
        let Some(flight) = self.flights.pop_front_if(|flight| flight.pos < self.cursor) else {
            self.retired = self.cursor;
            return None;
        };
        let data =
            flight.fetches.then(|| self.lane.record(flight.pos).slice(RDMA_DATA, flight.part.len).view());
        Some(Outcome::Done { part: flight.part, status: Status::Ok, data })
    }

    /// Walks the finished records up to the next that has an outcome, and gives it if refused.
    #[cold]
    fn next_refusal(&mut self) -> Option<(u64, Header, u64)> {
        while self.retired < self.cursor {
            let pos = self.retired;
            let awaited = self.flights.front().is_some_and(|flight| flight.pos <= pos);
            let record = self.lane.record(pos).view();
            let (refusal, header) = (record.read::<u64>(0) ^ self.lane.stamp(pos), record.read::<Header>(8));
            let size = record_size(header.len.into());
            self.retired = if header.kind == kind::WRAP { next_lap(pos) } else { pos + size as u64 };
            if self.retired > self.cursor || size > record.len() {
                (self.retired, self.cursor, self.broken) = (pos, pos, true);
            } else if refusal != 0 {
                self.refusals_found += 1;
                return Some((pos, header, refusal));
            } else if awaited {
                break;
            }
        }
        None
    }

    #[cold]
    fn refused(&mut self, pos: u64, header: Header, refusal: u64) -> Outcome<'_> {
        let status = Status::from_number(refusal).unwrap_or(Status::BadResponse);
        let len = usize::from(header.len).min(limits::MAX_SEND);
        let data = self.lane.record(pos).view().slice(BODY, len);
        match self.flights.pop_front_if(|flight| flight.pos <= pos) {
            Some(Flight { part, bulk: Some(_), .. }) if refusal == NO_CMA => {
                self.cma = false;
                Outcome::Again(part)
            }
            Some(Flight { part, bulk: Some(attached), .. }) if attached.is_evicted => {
                Outcome::Done { part, status: Status::InvalidLkey, data: None }
            }
            Some(Flight { part, .. }) => Outcome::Done { part, status, data: Some(data) },
            None => {
                let piece = Piece::send(PieceFlags::from_bits_truncate(header.flags), header.imm, len);
                Outcome::Refused { piece, status, data, place: pos }
            }
        }
    }

    fn bulk(&self, flight: &Flight) -> Option<(Bulk<'_>, Flow)> {
        let attached = flight.bulk.as_ref()?;
        Some((
            Bulk { record: self.lane.record(flight.pos), side: Side::Initiator, mine: attached.span },
            attached.flow,
        ))
    }

    /// Takes a share of the copying that the consumer is at. True if there was any.
    #[inline]
    pub fn help(&mut self) -> bool {
        if self
            .flights
            .front()
            .is_none_or(|flight| flight.bulk.is_none() || !bulk::is_shared(flight.part.len))
        {
            return false;
        }
        let their_map = self.lane.word(CONSUMER_MAP).load(Ordering::Relaxed);
        let helped = *self.helps.get_or_insert_with(|| self.lane.can_attach(their_map))
            && self.bulk(&self.flights[0]).is_some_and(|(bulk, flow)| bulk.work(&self.lane.socket, flow));
        if helped {
            self.lane.wake(CONSUMER_ASLEEP);
        }
        helped
    }

    /// Takes back the buffers whose MRs are being closed, each unless the peer is in the middle of a chunk.
    pub fn evict(&mut self) {
        for Flight { pos, bulk: attached, .. } in &mut self.flights {
            let Some(attached) =
                attached.as_mut().filter(|attached| attached.pins.iter().flatten().any(Pin::is_evicted))
            else {
                continue;
            };
            let bulk = Bulk { record: self.lane.record(*pos), side: Side::Initiator, mine: attached.span };
            bulk.stop();
            attached.is_evicted = true;
            if bulk.is_over() {
                attached.pins = Pins::default();
            }
        }
    }

    /// Takes our buffers back. False while the peer is still in the middle of a chunk.
    pub fn revoke(&self) -> bool {
        let bulks = || self.flights.iter().filter_map(|flight| self.bulk(flight));
        bulks().for_each(|(bulk, _)| bulk.stop());
        self.lane.socket.hung_up || bulks().all(|(bulk, _)| bulk.is_over())
    }
}
