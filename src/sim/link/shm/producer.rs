//! The sending end of a lane: a ring in shared memory, through which one queue pair sends to another.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use super::claims::Role;
use super::descriptors::{self, Count, Pidfd};
use super::distance::Distance;
use super::lane::{
    ANSWER, BODY, CLOSING, CONSUMER_ASLEEP, CURSOR, DATA, FragmentHeader, GAP, Header, LANE_BYTES,
    LARGEST_SHARED, LINE, Lane, NO_ATTACH, OFFERED, POLLS_FOR_RDMA, PRODUCER_ASLEEP, PUBLISH_EVERY, REFUSALS,
    SHARED_BODY, SMALLEST_RING, SPACED, STILL_READ, Socketless, first_position, kind, next_lap, offset,
    record_size,
};
use super::local::LocalEnd;
use super::next_send::NextSend;
use super::ring::Published;
use super::shared_copy::{CONSUMER_ADDR, PRODUCER_ADDR, SMALLEST_SHARED, SharedCopy};
use super::socket::{Hello, Socket, VERSION};
use super::tuning::{TUNING, Tuning};
use crate::error::{Context, Result};
use crate::fifo::Fifo;
use crate::os::sys::{self, Flow};
use crate::os::{Mmap, Span, Stores, valgrind};
use crate::sim::keys::CopyError;
use crate::sim::link::fragment::{Fragment, FragmentFlags, Outcome, Payload, Request, Token, WqeRange};
use crate::sim::link::poller::Source;
use crate::sim::work::{Addr, MAX_PACKET, Op, QpType, Sgl, Status};

const LONGEST_STEP: usize = 32 << 10;

/// How many lines of its next record a stream of long sends prefetches.
const STREAM_AHEAD: usize = 4;
/// Offers leave this much room for the immediate data of later writes, in case the consumer has stopped.
const BESIDE_OFFERS: usize = 8 << 10;
/// So many laps of long records make a lane grow.
const LONG_LAPS: u32 = 2;

/// How far all the lanes of one queue pair may grow beyond their smallest size, together.
pub fn growth_budget() -> usize {
    2 * (TUNING.ring - SMALLEST_RING)
}

/// A record whose outcome the requester awaits.
struct InFlight {
    pos: u64,
    token: Token,
    kind: u8,
    /// The length, if it is a whole send.
    len: u16,
}

pub struct Producer {
    pub lane: Lane,
    pos: u64,
    /// Records may be written up to here without looking at the cursor.
    room_until: u64,
    /// The consumer's cursor when last read.
    cursor: u64,
    /// Outcomes before this position have been handed over, so its bytes are free, but for `STILL_READ`.
    retired: u64,
    refusals_announced: u64,
    refusals_found: u64,
    in_flight: Fifo<InFlight>,
    /// Those of `in_flight` whose bytes the consumer is to copy from our memory, by position.
    attached: VecDeque<(u64, Fragment, Span<'static>)>,
    /// The latest run of records that only ask for help, and so need not be delivered.
    optional: Range<u64>,
    /// How much of the ring is in use.
    size: usize,
    grew_in_lap: u64,
    /// Whether the consumer may be able to reach our memory.
    may_attach: bool,
    /// The consumer has written something that the protocol does not allow.
    broken: bool,
    /// The length of the last send of several lines, until the next poll. While it is 0, a send is a lone one.
    last_len: usize,
    /// Laps that have ended with a long record, since that last made it grow.
    long_laps: u32,
    pub distance: Distance,
    _count: Count,
}

impl Producer {
    /// `route` is the index under which the poller reports the lane's socket.
    pub fn connect(local: &LocalEnd, route: usize, dest: Addr) -> Result<Self> {
        ensure!(descriptors::may_connect(), libc::EAGAIN, "earlier lanes have yet to be accepted");
        let device_name = local.host.name_of(dest.gid);
        let socket = Socket::connect(&device_name, dest.qpn)?;
        let (_count, is_first) = descriptors::count_lane(socket.pid);
        let socketless = (!is_first).then(|| Pidfd::of(&socket)).flatten();
        let socketless = socketless.map(|pidfd| Socketless {
            pidfd,
            device_name,
            unaccepted: Some(descriptors::count_unaccepted()),
        });

        let (file, salt) = (sys::sealed_file("softefa-lane", LANE_BYTES)?, sys::random());
        let map = Mmap::new(file.as_fd()).context("cannot map a lane")?;
        let (Addr { gid, qpn, qkey }, is_ud) = (local.addr, (local.kind == QpType::Ud).into());
        let may_close = socketless.is_some().into();
        let hello = Hello { version: VERSION, qpn, is_ud, may_close, gid, qkey, dest_qkey: dest.qkey, salt };
        socket.send_hello(&hello, file.as_fd()).inspect_err(|error| {
            if error.errno == libc::ETOOMANYREFS {
                descriptors::pause();
            }
        })?;
        let lane =
            Lane::new(map, salt, (socket, socketless), dest, (&local.poller, Source::Outbound(route)))?;
        let pos = first_position(lane.salt);
        Ok(Self {
            lane,
            pos,
            room_until: pos,
            cursor: pos,
            retired: pos,
            refusals_announced: 0,
            refusals_found: 0,
            in_flight: Fifo::default(),
            attached: VecDeque::new(),
            optional: pos..pos,
            size: SMALLEST_RING,
            grew_in_lap: u64::MAX,
            may_attach: local.keys.is_published(),
            broken: false,
            last_len: 0,
            long_laps: 0,
            distance: Distance::default(),
            _count,
        })
    }

    /// A position that rises with every record.
    pub fn position(&self) -> u64 {
        self.pos
    }

    /// Whether the consumer has executed everything, and we have taken the outcomes.
    pub fn is_delivered(&self) -> bool {
        self.retired >= if self.optional.end == self.pos { self.optional.start } else { self.pos }
    }

    /// Whether a send of this length makes `has_work` true, even if it has no token.
    #[inline(always)]
    pub fn awaits_poll(&self, len: usize) -> bool {
        let Tuning { spaces_from, spaces_in_stream_from, prefetches_from, prefetches_far_from, .. } =
            *self.lane.tuning;
        len > LINE - BODY
            && len >= spaces_from.min(spaces_in_stream_from).min(prefetches_from).min(prefetches_far_from)
    }

    /// Whether `take_outcomes` or `progress` may have something to do.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !self.in_flight.is_empty() || self.last_len != 0
    }

    /// Why the lane is of no more use.
    #[inline(always)]
    pub fn failure(&self) -> Option<Status> {
        let hung_up = self.lane.hung_up.then_some(Status::BadDestQpn);
        hung_up.or(self.broken.then_some(Status::BadResponse))
    }

    pub fn announce_closing(&self) {
        self.lane.word(CLOSING).store(1, Ordering::Relaxed);
    }

    pub fn request_wakeups(&self, wanted: bool) -> bool {
        self.lane.flag(PRODUCER_ASLEEP).set(wanted)
    }

    /// Whether a record fits. A line always stays free after it, for a wrap record.
    #[inline(always)]
    fn has_room(&mut self, size: usize) -> bool {
        self.pos + size as u64 <= self.room_until || self.find_room(size)
    }

    /// Finds room for a send, and for as many more as fit. `send` does not, since a call would cost it registers.
    #[inline(always)]
    pub fn make_room(&mut self, len: usize) {
        let size = record_size(len) + if self.is_spaced(len) { GAP } else { 0 };
        if len <= MAX_PACKET {
            self.take_room(size);
        }
    }

    /// As `has_room`, but it may look at the cursor.
    #[inline(always)]
    fn take_room(&mut self, size: usize) -> bool {
        self.has_room(size) || (self.try_take_outcomes(|_| false) && self.find_room(size))
    }

    #[inline(always)]
    fn is_spaced(&self, len: usize) -> bool {
        let Tuning { spaces_from, spaces_in_stream_from, .. } = *self.lane.tuning;
        len > LINE - BODY && len >= if self.last_len == 0 { spaces_from } else { spaces_in_stream_from }
    }

    /// The offset up to which the lap after `retired` may be written.
    fn free_until(&self) -> usize {
        offset(self.retired).saturating_sub(STILL_READ)
    }

    #[cold]
    fn find_room(&mut self, size: usize) -> bool {
        let same_lap = next_lap(self.retired) == next_lap(self.pos);
        let wraps = same_lap && offset(self.pos) + size + LINE > self.size;
        if wraps {
            if size + LINE > self.free_until() {
                return false;
            }
            self.long_laps = self.long_laps.saturating_add((size >= self.lane.tuning.grows_from).into());
            self.commit(Header { kind: kind::WRAP, flags: 0, len: 0, imm: 0 });
            self.pos = next_lap(self.pos - LINE as u64);
        }
        let end = if same_lap && !wraps { self.size } else { self.free_until() };
        self.room_until = self.pos - offset(self.pos) as u64 + end.saturating_sub(LINE) as u64;
        self.pos + size as u64 <= self.room_until
    }

    /// Uses more of the ring. True if that makes room now.
    pub fn grow(&mut self, budget: &mut usize) -> bool {
        let same_lap = next_lap(self.retired) == next_lap(self.pos);
        if self.size >= self.lane.tuning.ring
            || self.size > *budget
            || (!same_lap && self.grew_in_lap == next_lap(self.pos))
        {
            return false;
        }
        *budget -= self.size;
        self.size *= 2;
        self.grew_in_lap = next_lap(self.pos);
        same_lap
    }

    #[inline(always)]
    fn commit(&mut self, header: Header) {
        self.lane.commit(self.pos, header);
        self.pos += header.size() as u64;
    }

    /// Writes a whole send, whose bytes `fill` puts in place, if `make_room` has found room. With no token, only a refusal comes back.
    /// It `is_in_burst` if it follows another with no poll between.
    #[inline(always)]
    pub fn send(
        &mut self,
        send: Fragment,
        token: Option<Token>,
        is_in_burst: bool,
        fill: impl FnOnce(Span, Stores, NextSend),
    ) -> bool {
        let Fragment { flags, imm, len, .. } = send;
        let is_spaced = self.is_spaced(len);
        let flags =
            flags.bits() | if token.is_some() { ANSWER } else { 0 } | if is_spaced { SPACED } else { 0 };
        let header = Header { kind: kind::SEND, flags, len: len as u16, imm };
        let size = header.size();
        if self.pos + size as u64 > self.room_until {
            return false;
        }
        let (pos, stores) = (self.pos, self.distance.stores_for(&self.lane, len));
        let is_prefetched =
            self.last_len == 0 && self.in_flight.is_empty() && len >= self.lane.tuning.prefetches_far_from;
        let stores = if is_prefetched { Stores::Cached } else { stores };
        self.pos += size as u64;
        // Done before the copy, or these stores would wait for all of the copy to leave the store buffer.
        if let Some(token) = token {
            self.in_flight.push(InFlight { pos, token, kind: kind::SEND, len: len as u16 });
        }
        if self.awaits_poll(len) {
            self.last_len = len;
            if is_in_burst && stores == Stores::Cached && len >= self.lane.tuning.prefetches_in_stream_from {
                (1..=STREAM_AHEAD).for_each(|line| self.prefetch_ahead(line));
            }
        } else if is_in_burst && self.last_len == 0 {
            // After a lone send this would only take from the consumer a line that it is about to look at.
            self.prefetch_ahead(self.lane.tuning.burst_ahead);
        }
        let record = self.lane.record(pos);
        let next = NextSend::new(record.addr() + size as u64, record_size(len));
        fill(record.slice(BODY, len), stores, next);
        self.lane.commit(pos, header);
        true
    }

    /// Prefetches a line beyond the one that the consumer is polling.
    #[inline(always)]
    fn prefetch_ahead(&self, lines: usize) {
        if self.pos + (lines * LINE) as u64 <= self.room_until {
            self.lane.record(self.pos).prefetch_for_write(lines * LINE);
        }
    }

    /// Call when the program turns to waiting. Prefetches the cache lines for a send like the last,
    /// which the consumer holds from the lap before, so that writing it need not wait for them.
    #[inline(always)]
    fn prefetch_for_next_send(&mut self) {
        // In a stream of sends there is no idle moment to prefetch in.
        let len = std::mem::take(&mut self.last_len);
        let Tuning { prefetches_from, prefetches_far_from, .. } = *self.lane.tuning;
        if len >= if self.distance.is_far() { prefetches_far_from } else { prefetches_from }
            && self.in_flight.len() <= 1
        {
            self.prefetch_record(record_size(len));
        }
    }

    #[inline(never)]
    fn prefetch_record(&self, size: usize) {
        // Where the ring wraps, the send goes to its start.
        let (pos, room) = match self.room_until.saturating_sub(self.pos) as usize {
            room if room < size && next_lap(self.retired) == next_lap(self.pos) => (0, self.free_until()),
            room => (self.pos, room),
        };
        // The consumer is polling the first line.
        (LINE..size.min(room)).step_by(LINE).for_each(|at| self.lane.record(pos).prefetch_for_write(at));
    }

    /// Starts as much of a WQE's fragment as suits the lane, and says how much. `None` if it is full.
    pub fn start(&mut self, fragment: &Fragment, wqe: usize, payload: Payload) -> Option<usize> {
        let token = |Fragment { offset, len, .. }| Some(Token::Range(WqeRange { wqe, offset, len }));
        let kind = match fragment.op {
            Op::Send if fragment.total <= MAX_PACKET => {
                self.make_room(fragment.len);
                let fill = |into: Span, stores, _| payload.gather_with(stores, 0, into);
                return self.send(*fragment, token(*fragment), false, fill).then_some(fragment.len);
            }
            Op::Send => kind::FRAGMENT,
            Op::Write => kind::WRITE,
            Op::Read => kind::READ,
        };
        if let Some(span) = self.attachable(fragment, payload) {
            let fragment = fragment.front(span.len());
            let pos = self.put_shared(kind, &fragment, token(fragment), span)?;
            self.attached.push_back((pos, fragment, span));
            return Some(fragment.len);
        }
        let fragment = fragment.front(match payload.copied.len().checked_sub(fragment.offset) {
            // A send's header goes by itself, so that all of the rest can be attached.
            Some(header @ 1..) if self.attaches(fragment, payload.local.first().len()) => header,
            _ if fragment.op == Op::Send && !self.is_in_stream(fragment) => {
                (self.size / 4).min(self.lane.tuning.step)
            }
            _ => (self.size / 4).min(LONGEST_STEP),
        });
        let needs_wakeup = matches!(kind, kind::WRITE | kind::READ) && self.consumer_may_be_busy_elsewhere();
        let stores = self.distance.stores_for(&self.lane, fragment.len);
        self.put(kind, &fragment, token(fragment), size_of::<FragmentHeader>() + fragment.len, |record| {
            if kind != kind::READ {
                payload.gather_with(stores, fragment.offset, record.slice(DATA, fragment.len));
            }
        })?;
        if needs_wakeup {
            self.lane.wake_peer();
        }
        Some(fragment.len)
    }

    /// Whether RDMA would wait for the next tick of the consumer's service thread, unless that is woken. Once in a
    /// burst is enough.
    fn consumer_may_be_busy_elsewhere(&self) -> bool {
        let has_caught_up = |last: &InFlight| last.pos < Published(self.lane.word(CURSOR)).get();
        self.lane.word(POLLS_FOR_RDMA).load(Ordering::Relaxed) == 0
            && self.in_flight.get(self.in_flight.len().saturating_sub(1)).is_none_or(has_caught_up)
    }

    /// Gives the consumer the immediate data of a write that has landed, if there is room.
    pub fn send_immediate(&mut self, write: &Fragment, token: Option<Token>) -> bool {
        let fragment = Fragment { offset: write.total, len: 0, ..*write };
        self.put(kind::IMMEDIATE, &fragment, token, size_of::<FragmentHeader>(), |_| ()).is_some()
    }

    pub fn published_cursor(&self) -> u64 {
        Published(self.lane.word(CURSOR)).get().max(self.cursor)
    }

    /// Whether the consumer is neither asleep nor behind.
    pub fn may_get_help(&self) -> bool {
        !self.lane.flag(CONSUMER_ASLEEP).is_set()
            && self.pos.saturating_sub(self.published_cursor()) <= 2 * PUBLISH_EVERY
    }

    /// Invites the consumer to share in one-sided RDMA, if it may. Gives the record's position.
    pub fn ask_for_help(&mut self, rdma: &Fragment, buffer: Span) -> Option<u64> {
        let kind = if rdma.op == Op::Read { kind::READ } else { kind::WRITE };
        self.may_get_help()
            .then(|| self.put_optional(|producer| producer.put_shared(kind, rdma, None, buffer)))?
    }

    /// Gives the consumer bytes of a write to land. False if there is no room.
    #[inline(always)]
    pub fn offer(&mut self, write: &Fragment, bytes: Span) -> bool {
        let flags = write.flags.bits();
        let header =
            Header { kind: kind::OFFER, flags, len: (OFFERED - BODY + write.len) as u16, imm: write.imm };
        let put = |producer: &mut Self| {
            let pos = producer.take_room(header.size() + BESIDE_OFFERS).then_some(producer.pos)?;
            let (stores, record) =
                (producer.distance.stores_for(&producer.lane, write.len), producer.lane.record(pos));
            record.skip(OFFERED).write_with(stores, bytes.view());
            record.put(BODY, FragmentHeader::of(write));
            producer.commit(header);
            Some(pos)
        };
        self.put_optional(put).is_some()
    }

    #[inline(always)]
    fn put_optional(&mut self, put: impl FnOnce(&mut Self) -> Option<u64>) -> Option<u64> {
        let start = if self.optional.end == self.pos { self.optional.start } else { self.pos };
        put(self).inspect(|_| self.optional = start..self.pos)
    }

    fn put_shared(
        &mut self,
        kind: u8,
        fragment: &Fragment,
        token: Option<Token>,
        buffer: Span,
    ) -> Option<u64> {
        self.put(kind | kind::SHARED, fragment, token, SHARED_BODY, |record| {
            record.put(PRODUCER_ADDR, buffer.addr());
            record.put(LINE, [0u8; LINE]);
        })
    }

    /// Writes a fragment's record, whose body `fill` completes, if there is room. Gives its position.
    #[inline(always)]
    fn put(
        &mut self,
        kind: u8,
        fragment: &Fragment,
        token: Option<Token>,
        body: usize,
        fill: impl FnOnce(Span),
    ) -> Option<u64> {
        let pos = self.has_room(record_size(body)).then_some(self.pos)?;
        let Fragment { flags, imm, .. } = *fragment;
        // Before the copy, as in `send`.
        token.inspect(|token| self.in_flight.push(InFlight { pos, token: *token, kind, len: 0 }));
        let record = self.lane.record(pos);
        record.put(BODY, FragmentHeader::of(fragment));
        fill(record);
        self.commit(Header { kind, flags: flags.bits() | ANSWER, len: body as u16, imm });
        self.prefetch_ahead(1);
        self.prefetch_ahead(2);
        Some(pos)
    }

    /// Whether records are in flight that are not of this fragment's own send.
    fn is_in_stream(&self, fragment: &Fragment) -> bool {
        self.in_flight.len() > fragment.offset.div_ceil(self.lane.tuning.step)
    }

    /// Whether so many bytes of a fragment are a send's, and worth cross-memory attach.
    fn attaches(&self, fragment: &Fragment, len: usize) -> bool {
        let Tuning { attaches_from, attaches_in_stream_from, .. } = *self.lane.tuning;
        let least = if self.is_in_stream(fragment) { attaches_in_stream_from } else { attaches_from };
        fragment.op == Op::Send
            && len >= least
            && !fragment.flags.contains(FragmentFlags::IN_ORDER)
            && self.may_attach
    }

    /// The start of a fragment, if the consumer is to copy that from our memory. A buffer with a key is not left
    /// to it, since the closing of its MR would then have to wait for the consumer.
    fn attachable(&self, fragment: &Fragment, payload: Payload) -> Option<Span<'static>> {
        let offset = fragment
            .offset
            .checked_sub(payload.copied.len())
            .filter(|_| self.attaches(fragment, fragment.len))?;
        let (span, key) = payload.local.range(offset, fragment.len.min(LARGEST_SHARED)).entries().next()?;
        (key == Sgl::UNKEYED && self.attaches(fragment, span.len())).then_some(span)
    }

    /// Uses the time for which the program waits. True if it helped the consumer with a copy.
    #[inline(always)]
    pub fn progress(&mut self, local: &mut LocalEnd) -> bool {
        if self.long_laps >= LONG_LAPS {
            self.long_laps = 0;
            self.grow(&mut local.growth_budget);
        }
        self.prefetch_for_next_send();
        self.attached.front().is_some_and(|(_, fragment, _)| fragment.len >= SMALLEST_SHARED)
            && self.help(local)
    }

    fn help(&mut self, local: &LocalEnd) -> bool {
        let ((pos, fragment, span), Some(peer)) = (self.attached[0], self.lane.attach(local)) else {
            return false;
        };
        let copy = SharedCopy::new(&self.lane, pos, &fragment);
        match Some(copy.address(CONSUMER_ADDR).get())
            .filter(|addr| *addr != 0)
            .map(|addr| copy.help(&peer, addr, Flow::Out, span))
        {
            None | Some(Ok(0)) => return false,
            Some(Err(CopyError::Unavailable)) => self.lane.detach(),
            Some(_) => {}
        }
        self.lane.wake(CONSUMER_ASLEEP);
        true
    }

    /// The common case of `take_outcomes` and `progress`: whole sends that have succeeded, while `take` takes them. False
    /// if those two have to follow.
    #[inline(always)]
    pub fn try_poll(&mut self, take: impl FnMut(Request) -> bool) -> bool {
        let is_done = self.long_laps < LONG_LAPS && self.try_take_outcomes(take);
        if is_done {
            self.prefetch_for_next_send();
        }
        is_done
    }

    #[inline(always)]
    fn try_take_outcomes(&mut self, mut take: impl FnMut(Request) -> bool) -> bool {
        if self.failure().is_some() || !self.attached.is_empty() {
            return false;
        }
        if let Some(cursor) = self.moved_cursor() {
            let refusals = self.lane.word(REFUSALS).load(Ordering::Relaxed);
            if !self.may_move_to(cursor) || refusals != self.refusals_found {
                return false;
            }
            while let Some(record) = self.in_flight.front().filter(|record| record.pos < cursor) {
                if !matches!(record.token, Token::Whole(request) if take(request)) {
                    return false;
                }
                self.in_flight.drop_front();
            }
            (self.cursor, self.retired) = (cursor, cursor);
        }
        true
    }

    /// `None` if it is as it was when last read.
    #[inline(always)]
    fn moved_cursor(&self) -> Option<u64> {
        // It is 0 until the consumer has first published it.
        Some(Published(self.lane.word(CURSOR)).get()).filter(|cursor| *cursor != self.cursor && *cursor != 0)
    }

    /// Whether the protocol lets the consumer publish this cursor.
    #[inline(always)]
    fn may_move_to(&self, cursor: u64) -> bool {
        (self.cursor..=self.pos).contains(&cursor) && cursor.is_multiple_of(LINE as u64)
    }

    /// Hands over the outcomes of the records that the consumer has passed.
    #[inline(always)]
    pub fn take_outcomes(&mut self, mut take: impl FnMut(Outcome)) {
        let Some(cursor) = self.moved_cursor() else { return };
        self.broken |= !self.may_move_to(cursor);
        if self.broken {
            return;
        }
        (self.cursor, self.refusals_announced) = (cursor, self.lane.word(REFUSALS).load(Ordering::Relaxed));
        loop {
            if self.refusals_announced != self.refusals_found
                && let Some((pos, header, refusal)) = self.next_refusal()
            {
                take(self.refused(pos, header, refusal));
                continue;
            }
            let Some(InFlight { pos, token, kind, len }) =
                self.in_flight.pop_if(|record| record.pos < self.cursor)
            else {
                break;
            };
            take(match token {
                Token::Whole(request) => Outcome::Completed { request, op: Op::Send, len: len.into() },
                Token::Range(range) => {
                    let data =
                        (kind == kind::READ).then(|| self.lane.record(pos).slice(DATA, range.len).view());
                    // Valgrind has not seen the consumer overwrite what we sent here a lap ago.
                    data.inspect(|data| valgrind::mark_defined(*data));
                    Outcome::Ended { range, status: Some(Status::Ok), data }
                }
            });
        }
        self.retired = self.cursor;
        while self.attached.pop_front_if(|(pos, ..)| *pos < self.cursor).is_some() {}
    }

    /// Walks the finished records up to the next that has an outcome, and gives it if refused.
    #[cold]
    fn next_refusal(&mut self) -> Option<(u64, Header, u64)> {
        while self.retired < self.cursor {
            let pos = self.retired;
            let awaited = self.in_flight.front().is_some_and(|record| record.pos <= pos);
            let record = self.lane.record(pos).view();
            let (refusal, header) = (record.read::<u64>(0) ^ self.lane.stamp(pos), self.lane.header(pos));
            let size = header.size();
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
        match self.in_flight.pop_if(|record| record.pos <= pos) {
            Some(InFlight { token: Token::Range(range), kind, .. }) => {
                let goes_again = refusal == NO_ATTACH && kind & kind::SHARED != 0;
                self.may_attach &= !goes_again;
                Outcome::Ended { range, status: (!goes_again).then_some(status), data: None }
            }
            record => self.returned(pos, header, record.map(|record| record.token), status),
        }
    }

    /// Gives a whole send back, from its record.
    fn returned(&self, pos: u64, header: Header, token: Option<Token>, status: Status) -> Outcome<'_> {
        let (record, request) = (
            self.lane.record(pos).view(),
            if let Some(Token::Whole(request)) = token { Some(request) } else { None },
        );
        let data = record.slice(BODY, usize::from(header.len).min(MAX_PACKET).min(record.len() - BODY));
        let fragment =
            Fragment::send(FragmentFlags::from_bits_truncate(header.flags), header.imm, data.len());
        Outcome::Returned { request, fragment, status: Some(status), data, local: Sgl::EMPTY, position: pos }
    }

    /// Takes our buffers back. False while the consumer is in the middle of copying from one.
    pub fn withdraw(&self, local: &LocalEnd) -> bool {
        let copies =
            self.attached.iter().map(|(pos, fragment, _)| SharedCopy::new(&self.lane, *pos, fragment));
        copies.filter(|copy| !copy.withdraw(Role::Helper, &local.keys)).count() == 0
    }

    /// Call after `withdraw`. Gives back the whole sends that have no outcome.
    pub fn close(&mut self, local: &mut LocalEnd, status: Status, mut take: impl FnMut(Outcome)) {
        local.growth_budget += self.size - SMALLEST_RING;
        self.lane.unwatch(&local.poller);
        for InFlight { pos, token, len, .. } in
            self.in_flight.iter().filter(|record| matches!(record.token, Token::Whole(_)))
        {
            take(self.returned(*pos, Header { len: *len, ..self.lane.header(*pos) }, Some(*token), status));
        }
    }
}
