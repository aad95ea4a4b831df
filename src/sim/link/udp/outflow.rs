//! The sending end of a flow: it sends each frame until an ack brings its status, under a congestion window.
//! The flow's *floor* is the number of the oldest frame that has no status yet.
//!
//! A frame is lost once a later packet is known to have arrived. When nothing is heard, a ping asks
//! for an acknowledgement, so a timeout never sends data that may have arrived.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::congestion::{Rtt, Window};
use super::inflow::LAZY_DELAY;
use super::inflow::idle_timeout;
use super::outbox::{MAX_RUN, Outbox, Session, Wire};
use super::wire::{
    FragmentHeader, Frame, Head, MAX_FRAGMENTS, MAX_READS, NO_STATUS, Rdma, Reads, Run, Salt, WINDOW, frame,
};
use crate::sim::host::Counter;
use crate::sim::link::fragment::{BLOCK, Fragment, WqeRange};
use crate::sim::link::interface::Buffers;
use crate::sim::work::{Addr, MAX_PACKET, Op, Status};

/// A frame counts as lost at once when this many later packets have arrived.
const OVERTAKEN: u64 = 3;
/// The first so many posts after a poll are sent at once. Later ones wait to share packets, as long as the
/// flow has sent within `BURST_GAP`.
const PROMPT_POSTS: u32 = 2;
const BURST_GAP: Duration = Duration::from_micros(50);
/// A flow fails only after this many probes, so that a pause of our own process is not taken for the peer's
/// silence.
const FEWEST_PROBES: u32 = 8;
/// From this probe on, the flow counts as impaired, and asks whether the peer still knows it.
const IMPAIRED_PROBES: u32 = 6;
/// A burst of this many bytes on a quiet flow is sent in two halves.
const HALVED: Range<usize> = MAX_RUN / 2..2 * MAX_RUN - MAX_RUN / 4;
/// What a frame counts for in the window, on top of its payload.
const FRAME_COST: usize = 64;

struct Entry {
    fragment: Fragment,
    wqe: usize,
    /// Its index among the fragments of its send.
    index: u8,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    New,
    Flying,
    Lost,
    Settled,
}

impl Entry {
    fn range(&self) -> WqeRange {
        WqeRange { wqe: self.wqe, offset: self.fragment.offset, len: self.fragment.len }
    }

    fn cost(&self) -> usize {
        FRAME_COST + self.fragment.len
    }
}

/// How a frame has ended.
pub struct Settled {
    pub range: WqeRange,
    pub status: Status,
    /// More frames of the same request, which succeeded as this did.
    pub others: u32,
}

/// What `tick` asks the transport to send.
#[derive(PartialEq)]
pub enum Due {
    Nothing,
    Hello,
}

pub struct Outflow {
    pub id: u64,
    pub salt: Salt,
    pub dest: Addr,
    /// `None` until the peer has answered the handshake.
    pub session: Option<Session>,
    /// When the peer's queue pair was made, by its clock. It tells that from a later one at the same address.
    pub peer_born: u64,
    pub failure: Option<Status>,
    pub outcomes: VecDeque<Settled>,
    /// Its queue pair is closing.
    pub is_closing: bool,
    /// False on UD, where a lost datagram is not sent again.
    reliable: bool,
    floor: u32,
    /// The frames from the floor up. The last `new` have never been sent.
    entries: VecDeque<Entry>,
    new: usize,
    new_bytes: usize,
    /// The frames in flight, each with its packet's number, in the order of sending.
    flying: VecDeque<(u32, u64)>,
    flying_bytes: usize,
    lost: VecDeque<u32>,
    /// The window filled. It stays shut until there is room for a few runs of packets, not just for one.
    is_shut: bool,
    /// Somebody waits for a status, and no urgent ack has been asked for yet.
    wants_ack: bool,
    /// An urgent ack has been asked for, and something is still in flight.
    asked: bool,
    window: Window,
    rtt: Rtt,
    timed: Option<(u64, Instant)>,
    /// A packet that has arrived, and when the frames still in flight before it count as lost rather than
    /// reordered.
    loss_timer: Option<(u64, Instant)>,
    timeout: Duration,
    /// When the oldest packet that has had no answer was sent.
    silent_since: Option<Instant>,
    probes: u32,
    sent_at: Instant,
    heard_at: Instant,
    posts: u32,
    /// More posts are likely to follow what is sent now.
    in_burst: bool,
    owes_floor: bool,
    /// A cache of `deadline`, cleared by whatever could bring that nearer.
    quiet_until: Option<Instant>,
}

impl Outflow {
    pub fn new(id: u64, salt: Salt, dest: Addr, reliable: bool, timeout: Duration, now: Instant) -> Self {
        Self {
            id,
            salt,
            dest,
            session: None,
            peer_born: 0,
            failure: None,
            outcomes: VecDeque::new(),
            is_closing: false,
            reliable,
            floor: 0,
            entries: VecDeque::new(),
            new: 0,
            new_bytes: 0,
            flying: VecDeque::new(),
            flying_bytes: 0,
            lost: VecDeque::new(),
            is_shut: false,
            wants_ack: false,
            asked: false,
            window: Window::new(0, 0),
            rtt: Rtt::default(),
            timed: None,
            loss_timer: None,
            timeout,
            silent_since: Some(now),
            probes: 0,
            sent_at: now,
            heard_at: now,
            posts: 0,
            in_burst: false,
            owes_floor: false,
            quiet_until: None,
        }
    }

    pub fn welcomed(&mut self, session: Session, capacity: usize, now: Instant) {
        self.window = Window::new(session.packet_size, capacity);
        self.session = Some(session);
        self.heard(now);
    }

    /// Whether somebody waits for a status.
    pub fn is_awaited(&self) -> bool {
        self.asked
    }

    /// Whether it has nothing to send, and has been silent for so long that the receiver forgets it. That happens when
    /// this process is stopped.
    pub fn has_lapsed(&self, now: impl FnOnce() -> Instant) -> bool {
        const MARGIN: Duration = Duration::from_millis(50);
        self.entries.is_empty() && now() + MARGIN >= self.sent_at + idle_timeout(self.timeout)
    }

    pub fn is_idle(&self) -> bool {
        self.entries.is_empty() && self.outcomes.is_empty()
    }

    #[cfg(any(test, fuzzing))]
    pub fn footprint(&self) -> usize {
        self.entries.len().max(self.flying.len()).max(self.lost.len())
    }

    /// Takes what the window allows of a fragment. Gives the bytes taken, and the frames that they make.
    pub fn start(&mut self, fragment: &Fragment, wqe: usize, awaited: bool) -> (usize, u32) {
        let Some(room) = self.session.as_ref().map(|session| session.room() - size_of::<Head>()) else {
            return (0, 0);
        };
        // Cut evenly, since only packets of one size can share a system call.
        let share = |most: usize| fragment.total.div_ceil(fragment.total.div_ceil(most).max(1));
        let most = match fragment.op {
            Op::Send if fragment.total <= room.min(MAX_PACKET) => fragment.total,
            Op::Send => share((room - size_of::<FragmentHeader>()).min(MAX_PACKET)),
            _ => share((room - size_of::<Rdma>()) / BLOCK * BLOCK).next_multiple_of(BLOCK),
        };
        let (mut rest, mut frames) = (*fragment, 0);
        // A send's frames must have consecutive numbers, so all follow the first whatever the window says.
        while (frames > 0 && fragment.op == Op::Send) || self.has_room() {
            let entry = Entry { fragment: rest.front(most), wqe, index: frames as u8, state: State::New };
            (rest.offset, rest.len) = (rest.offset + entry.fragment.len, rest.len - entry.fragment.len);
            // Once a write is cut, its immediate data has to follow all of it.
            rest.flags = entry.fragment.flags;
            (self.new, self.new_bytes, frames) = (self.new + 1, self.new_bytes + entry.cost(), frames + 1);
            self.entries.push_back(entry);
            if rest.len == 0 {
                self.wants_ack |= awaited && rest.offset == fragment.total;
                break;
            }
        }
        (fragment.len - rest.len, frames)
    }

    #[inline]
    fn has_room(&mut self) -> bool {
        let slack =
            if self.is_shut { (self.window.size / 2).min(4 * MAX_RUN).max(self.window.size / 4) } else { 0 };
        self.is_shut = self.flying_bytes + self.new_bytes + slack >= self.window.size
            || self.entries.len() + MAX_FRAGMENTS > WINDOW;
        !self.is_shut && self.lost.is_empty()
    }

    /// For a send that may leave at once: the packet's floor, and the frame's head.
    #[inline(always)]
    pub fn head_at_once(&mut self, fragment: &Fragment, awaited: bool) -> Option<(u32, Head)> {
        let flags = fragment.flags.bits() | if awaited { frame::URGENT } else { 0 };
        (self.new == 0 && self.posts < PROMPT_POSTS && self.failure.is_none() && self.has_room()).then(|| {
            (self.floor, Head::new(frame::SEND, flags, fragment.len, self.entries.len() as u32, fragment.imm))
        })
    }

    pub fn sent_at_once(&mut self, fragment: Fragment, wqe: usize, awaited: bool, now: Instant) {
        let (seq, entry) = (
            self.floor.wrapping_add(self.entries.len() as u32),
            Entry { fragment, wqe, index: 0, state: State::Flying },
        );
        if awaited || self.flying_bytes == 0 {
            // Otherwise the deadline has only moved away.
            self.quiet_until = None;
        }
        self.flying_bytes += entry.cost();
        self.entries.push_back(entry);
        (self.posts, self.asked) = (self.posts + 1, self.asked || awaited);
        self.left(seq, now);
    }

    /// Call after a post. Whether to send now, rather than at the next poll with what follows it.
    pub fn posted(&mut self, now: Instant) -> bool {
        self.posts += 1;
        let is_prompt = self.posts <= PROMPT_POSTS || now >= self.sent_at + BURST_GAP;
        self.in_burst =
            !is_prompt && self.entries.back().is_some_and(|last| self.new_bytes + last.cost() > MAX_RUN);
        is_prompt || self.in_burst
    }

    /// Call at each poll. Says whether there is anything to send, or a timer is due.
    #[inline]
    pub fn polled(&mut self, now: Instant) -> bool {
        (self.posts, self.in_burst) = (0, false);
        let has_work = self.new > 0 || !self.lost.is_empty() || self.owes_floor || self.wants_ack;
        if self.quiet_until.is_none() && !has_work {
            self.quiet_until = self.deadline();
        }
        has_work || self.quiet_until.is_some_and(|at| at <= now)
    }

    /// Puts what may go into the outbox, and leaves the last packet open.
    pub fn transmit<W: Wire>(&mut self, now: Instant, buffers: &mut impl Buffers, outbox: &mut Outbox<W>) {
        if self.is_closing && self.new + self.lost.len() > 0 {
            // Each time, since it may be lost.
            self.signal(frame::CLOSING, 0, outbox);
        }
        let mut run = 0;
        // The peer of a quiet flow can start on one half of a short burst while the other is sent.
        let mut half =
            (self.flying_bytes == 0 && HALVED.contains(&self.new_bytes)).then_some(self.new_bytes / 2);
        while self.failure.is_none() {
            let seq = match self.lost.front() {
                Some(_) if self.flying_bytes >= self.window.size => break,
                Some(_) => self.lost.pop_front().unwrap_or_default(),
                None if self.new == 0 => break,
                // In a burst, only whole runs of packets leave.
                None if self.in_burst && !self.fits_run(&mut run) => break,
                None => self.floor.wrapping_add((self.entries.len() - self.new) as u32),
            };
            self.send(seq, now, buffers, outbox);
            if let (Some(_), Some(session)) =
                (half.take_if(|half| self.new > 0 && self.new_bytes <= *half), &self.session)
            {
                outbox.finish(session);
                outbox.flush();
            }
        }
        // An urgent ack is asked for by the last frame, or if there was none, by a ping.
        let hurry = !self.in_burst && std::mem::take(&mut self.wants_ack) && self.flying_bytes > 0;
        if std::mem::take(&mut self.owes_floor) || hurry {
            self.signal(frame::PING, if hurry { frame::URGENT } else { 0 }, outbox);
            self.asked |= hurry;
        }
    }

    /// Adds the next new frame to the bytes of a run. False if it would begin one that cannot be filled.
    fn fits_run(&self, run: &mut usize) -> bool {
        let cost = self.entries[self.entries.len() - self.new].cost();
        *run = if *run + cost > MAX_RUN { cost } else { *run + cost };
        *run > cost || self.new_bytes + cost > MAX_RUN
    }

    /// How many frames after the new read at `index` continue it with the same length, and so can share its
    /// request.
    fn reads_after(&self, index: usize) -> usize {
        let Entry { fragment: first, wqe, .. } = self.entries[index];
        let reads_on = |(nth, entry): &(usize, &Entry)| {
            entry.range() == WqeRange { wqe, offset: first.offset + nth * first.len, len: first.len }
        };
        self.entries.range(index..).take(MAX_READS).enumerate().take_while(reads_on).count() - 1
    }

    fn send<W: Wire>(&mut self, seq: u32, now: Instant, buffers: &mut impl Buffers, outbox: &mut Outbox<W>) {
        let index = seq.wrapping_sub(self.floor);
        let is_new_read = |entry: &Entry| entry.state == State::New && entry.fragment.op == Op::Read;
        let more = if self.entries.get(index as usize).is_some_and(is_new_read) {
            self.reads_after(index as usize)
        } else {
            0
        };
        let (Some(entry), Some(session)) = (self.entries.get_mut(index as usize), &mut self.session) else {
            return;
        };
        let fragment = entry.fragment;
        let len = if fragment.op == Op::Read { 0 } else { fragment.len };
        match entry.state {
            State::New => {
                (self.new, self.new_bytes) = (self.new - 1 - more, self.new_bytes - (1 + more) * entry.cost())
            }
            State::Lost => {
                outbox.wire.count(Counter::RetransPkts, 1);
                outbox.wire.count(Counter::RetransBytes, len);
            }
            State::Flying | State::Settled => return,
        }
        let (offset, total) = (fragment.offset as u64, fragment.total as u64);
        let position = FragmentHeader {
            index: entry.index,
            offset: (offset as u32).into(),
            total: (total as u32).into(),
        };
        let (addr, rkey) = (fragment.remote.addr.into(), fragment.remote.rkey.into());
        let rdma = Rdma { addr, total: total.into(), offset: offset.into(), rkey };
        let reads = Reads { rdma, more: more as u8 };
        let (kind, detail) = match fragment.op {
            Op::Send if fragment.len == fragment.total => (frame::SEND, &[][..]),
            Op::Send => (frame::FRAGMENT, position.as_bytes()),
            Op::Write => (frame::WRITE, rdma.as_bytes()),
            Op::Read => (frame::READ, reads.as_bytes()),
        };
        // Nothing more can be sent until these frames are acknowledged.
        self.wants_ack |= entry.state == State::Lost || self.is_shut;
        let is_last = self.new == 0 && self.lost.is_empty() && !self.in_burst;
        let urgent = is_last && std::mem::take(&mut self.wants_ack);
        self.asked |= urgent || fragment.op == Op::Read;
        let flags = fragment.flags.bits() | if urgent { frame::URGENT } else { 0 };
        let head = Head::new(kind, flags, fragment.len, index, fragment.imm);
        let room = outbox.frame(session, self.floor, &[head.as_bytes(), detail], len);
        let status = if len == 0 { Status::Ok } else { buffers.fetch(entry.range(), room) };
        entry.state = State::Flying;
        self.flying_bytes += (1 + more) * entry.cost();
        if !status.is_ok() {
            outbox.retract(size_of::<Head>() + detail.len() + len);
            // Settling may raise the floor, which an open packet has already named.
            outbox.finish(session);
            return self.settle(seq, status);
        }
        self.left(seq, now);
        for nth in 1..=more {
            self.entries[index as usize + nth].state = State::Flying;
            self.left(seq.wrapping_add(nth as u32), now);
        }
    }

    /// Notes that a frame is in flight, in the packet begun last.
    fn left(&mut self, seq: u32, now: Instant) {
        let pn = self.session.as_ref().map_or(0, |session| session.pn);
        self.flying.push_back((seq, pn));
        self.timed.get_or_insert((pn, now));
        self.silent_since.get_or_insert(now);
        self.sent_at = now;
    }

    /// Adds a frame with no body, such as a ping.
    pub fn signal<W: Wire>(&mut self, kind: u8, flags: u8, outbox: &mut Outbox<W>) {
        if let Some(session) = &mut self.session {
            outbox.frame(session, self.floor, &[Head::new(kind, flags, 0, 0, 0).as_bytes()], 0);
        }
    }

    fn entry(&mut self, seq: u32) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(seq.wrapping_sub(self.floor) as usize);
        entry.filter(|entry| matches!(entry.state, State::Flying | State::Lost))
    }

    fn settle(&mut self, seq: u32, status: Status) {
        let Some(entry) = self.entry(seq) else { return };
        let (range, cost) = (entry.range(), entry.cost());
        if std::mem::replace(&mut entry.state, State::Settled) == State::Flying {
            self.flying_bytes -= cost;
        }

        match self.outcomes.back_mut() {
            Some(last) if last.range.wqe == range.wqe && last.status.is_ok() && status.is_ok() => {
                last.others += 1
            }
            _ => self.outcomes.push_back(Settled { range, status, others: 0 }),
        }
        while self.entries.pop_front_if(|entry| entry.state == State::Settled).is_some() {
            self.floor = self.floor.wrapping_add(1);
        }
    }

    fn heard(&mut self, now: Instant) {
        (self.heard_at, self.probes, self.quiet_until) = (now, 0, None);
        self.silent_since = (self.flying_bytes > 0).then_some(now);
        self.asked &= self.flying_bytes > 0;
    }

    pub fn frame_arrived(&mut self, frame: Frame, now: Instant, buffers: &mut impl Buffers) {
        let before = self.flying_bytes;
        match frame {
            Frame::Ack { ack, floor, urgent, runs } => {
                self.take_statuses(floor, runs);
                self.window.on_acked(before - self.flying_bytes, before + self.new_bytes);
                self.owes_floor |= urgent;
                self.session.iter_mut().for_each(|session| session.shrink(ack.packet_size.get().into()));
                let pn = ack.pn.get();
                if let Some((_, sent)) = self.timed.take_if(|(timed, _)| *timed <= pn) {
                    let held = Duration::from_micros(ack.delay_us.get().into());
                    self.rtt.sample(now.saturating_duration_since(sent).saturating_sub(held));
                }
                self.declare_lost(pn.saturating_sub(OVERTAKEN));
                if self.flying.front().is_some_and(|(_, oldest)| *oldest <= pn) {
                    self.loss_timer.get_or_insert((pn, now + self.rtt.reordering()));
                }
            }
            Frame::ReadData { seq, data } => {
                let read = self
                    .entry(seq)
                    .filter(|entry| entry.fragment.op == Op::Read && entry.fragment.len == data.len());
                if let Some(range) = read.map(|entry| entry.range()) {
                    self.settle(seq, buffers.store(range, data.into()));
                    self.window.on_acked(before - self.flying_bytes, self.window.size.min(2 * before));
                }
            }
            Frame::Bye => drop(self.failure.get_or_insert(Status::BadDestQpn)),
            Frame::Fragment { .. } | Frame::Ping { .. } | Frame::Closing => {}
        }
        self.heard(now);
    }

    fn take_statuses(&mut self, mut seq: u32, runs: &[Run]) {
        for Run { count, status } in runs {
            if *status != NO_STATUS {
                let status = Status::from_number((*status).into()).unwrap_or(Status::BadResponse);
                let known = (self.floor.wrapping_sub(seq) as i32).max(0) as u32;
                (known..count.get().into()).for_each(|nth| self.settle(seq.wrapping_add(nth), status));
            }
            seq = seq.wrapping_add(count.get().into());
        }
    }

    /// Gives up on the frames of packets up to this one, and forgets those that are settled.
    fn declare_lost(&mut self, up_to: u64) {
        let newest = self.session.as_ref().map_or(0, |session| session.pn);
        while let Some((seq, pn)) = self.flying.front().copied() {
            if let Some(entry) = self.entry(seq) {
                if pn > up_to {
                    break;
                }
                entry.state = State::Lost;
                self.flying_bytes -= entry.cost();
                self.window.on_lost(pn, newest);
                if self.reliable { self.lost.push_back(seq) } else { self.settle(seq, Status::Ok) }
            }
            self.flying.pop_front();
        }
    }

    fn longest_wait(&self) -> Duration {
        (self.timeout / 32).min(Duration::from_millis(100))
    }

    /// When to ask the peer for a sign of life.
    fn probe_at(&self) -> Instant {
        if self.silent_since.is_none() {
            // Even an idle flow asks, since the program may be waiting for the peer's next move.
            return self.heard_at + (self.timeout / 8).min(Duration::from_secs(1));
        }
        let wait = self.rtt.timeout() + if self.asked { Duration::ZERO } else { 2 * LAZY_DELAY };
        self.sent_at.max(self.heard_at)
            + wait.saturating_mul(1 << self.probes.min(16)).min(self.longest_wait())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.failure
            .is_none()
            .then(|| self.loss_timer.map_or(self.probe_at(), |(_, at)| at.min(self.probe_at())))
    }

    /// Acts on the timers that are due. It may leave a packet open in the outbox.
    pub fn tick<W: Wire>(&mut self, now: Instant, outbox: &mut Outbox<W>) -> Due {
        self.quiet_until = None;
        if self.has_lapsed(|| now) {
            self.failure.get_or_insert(Status::Unresponsive);
        }
        if let Some((pn, _)) = self.loss_timer.take_if(|(_, at)| *at <= now) {
            self.declare_lost(pn);
        }
        // On a quiet flow, what is about to be sent will do for a probe.
        if (self.new > 0 && self.silent_since.is_none()) || now < self.probe_at() || self.failure.is_some() {
            return Due::Nothing;
        }
        let since = *self.silent_since.get_or_insert(now);
        // The margin lets a probe through after a partition that was only just shorter than the timeout.
        if self.probes >= FEWEST_PROBES && now >= since + self.timeout + 2 * self.longest_wait() {
            self.failure =
                Some(if self.session.is_some() { Status::Unresponsive } else { Status::Unreachable });
            outbox.wire.count(Counter::UnresponsiveRemote, 1);
            return Due::Nothing;
        }
        (self.probes, self.sent_at) = (self.probes + 1, now);
        outbox.wire.count(Counter::RetransTimeouts, usize::from(self.flying_bytes > 0));
        self.signal(frame::PING, frame::URGENT, outbox);
        let Some(session) = &self.session else { return Due::Hello };
        self.timed = Some((session.pn, now));
        if self.probes == IMPAIRED_PROBES {
            self.window.on_silence();
            outbox.wire.count(Counter::ImpairedRemote, 1);
        }
        if self.probes >= IMPAIRED_PROBES { Due::Hello } else { Due::Nothing }
    }
}
