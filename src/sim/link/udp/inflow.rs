//! The receiving end of a flow: it executes each frame once, and keeps its status until the sender has it.
//!
//! A flow's *floor* is the number of the oldest frame whose status the sender lacks.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::congestion::Window;
use super::executor::Executor;
use super::outbox::{Outbox, Session, Wire};
use super::wire::{Ack, Frame, Head, Header, MAX_FRAGMENTS, NO_STATUS, Run, Salt, WINDOW, frame};
use crate::sim::host::Counter;
use crate::sim::link::fragment::{Fragment, Origin};
use crate::sim::link::interface::Recipient;
use crate::sim::link::reassembly::Reassembly;
use crate::sim::work::{MAX_PACKET, Op};

/// An urgent ack waits just long enough to be piggybacked on the program's reply.
const URGENT_DELAY: Duration = Duration::from_micros(4);
pub const LAZY_DELAY: Duration = Duration::from_micros(200);
/// An ack that nobody waits for is piggybacked no more often than this.
const PIGGYBACK_INTERVAL: Duration = Duration::from_micros(100);
/// How many runs of equal statuses fit the smallest packet. Later ones wait for the floor to rise.
const MAX_RUNS: usize = 380;
/// Marks a read that has been answered. Its data serves as its ack, so acks show it as having no status.
const SERVED: u8 = NO_STATUS - 1;

pub struct Inflow {
    pub id: u64,
    pub salt: Salt,
    pub origin: Origin,
    /// When it began, by its sender's clock.
    pub hello_time: u64,
    pub session: Session,
    floor: u32,
    /// One for each frame, from the floor up.
    statuses: VecDeque<u8>,
    /// Sends that still lack fragments, by the number of their first frame.
    pub partial: Reassembly,
    pub ack_due: Option<Instant>,
    pub is_urgent: bool,
    piggyback_from: Instant,
    unacked: usize,
    /// After this many bytes an ack goes at once, to keep the sender's window open.
    ack_every: usize,
    newest_at: Instant,
    /// After this long a silence the sender has timed out too, so the flow can be dropped.
    idle_timeout: Duration,
}

/// How long a sender that has this timeout may be silent before its flow is forgotten.
pub fn idle_timeout(timeout: Duration) -> Duration {
    timeout * 5 / 4 + Duration::from_millis(100)
}

impl Inflow {
    pub fn new(
        id: u64,
        salt: Salt,
        origin: Origin,
        session: Session,
        capacity: usize,
        timeout: Duration,
        now: Instant,
    ) -> Self {
        Self {
            id,
            hello_time: 0,
            salt,
            origin,
            session,
            floor: 0,
            statuses: VecDeque::new(),
            partial: Reassembly::default(),
            ack_due: None,
            is_urgent: false,
            piggyback_from: now,
            unacked: 0,
            ack_every: Window::most(capacity) / 4,
            newest_at: now,
            idle_timeout: idle_timeout(timeout),
        }
    }

    pub fn expiry(&self) -> Instant {
        self.newest_at + self.idle_timeout
    }

    /// Whether the sender has said that it knows every status.
    pub fn is_settled(&self) -> bool {
        self.statuses.is_empty()
    }

    #[cfg(any(test, fuzzing))]
    pub fn footprint(&self) -> usize {
        self.statuses.len() + self.partial.footprint()
    }

    /// Call for each packet, before its frames. `newest_before` is the newest that came before it.
    #[inline]
    pub fn packet_arrived(
        &mut self,
        header: &Header,
        newest_before: u64,
        now: Instant,
        executor: &mut impl Executor,
    ) {
        if header.pn() > newest_before {
            self.newest_at = now;
        }
        if header.pn() != newest_before + 1 {
            self.hurry(now);
        }
        if let Ok(rise @ 1..) = usize::try_from(header.floor.get().wrapping_sub(self.floor) as i32) {
            self.statuses.drain(..rise.min(self.statuses.len()));
            self.floor = header.floor.get();
            if !self.partial.is_empty() {
                self.partial.abandon(
                    &self.origin,
                    |first| self.floor.wrapping_sub(first) as i32 >= MAX_FRAGMENTS as i32,
                    executor.recipient(),
                );
            }
        }
    }

    pub fn hurry(&mut self, at: Instant) {
        self.is_urgent = true;
        self.ack_due = Some(self.ack_due.map_or(at, |due| due.min(at)));
    }

    #[inline]
    pub fn frame_arrived<W: Wire>(
        &mut self,
        frame: Frame,
        now: Instant,
        executor: &mut impl Executor,
        outbox: &mut Outbox<W>,
    ) {
        let Frame::Fragment { seq, first, more, fragment, urgent, data } = frame else { return };
        self.unacked += size_of::<Header>() + size_of::<Head>() + data.len();
        match () {
            () if self.unacked >= self.ack_every => self.hurry(now),
            // The sender needs this ack before it posts a receive for the reply, so it cannot wait for that
            // reply.
            () if urgent && fragment.total > MAX_PACKET => self.hurry(now),
            () if urgent => self.hurry(now + URGENT_DELAY),
            () => drop(self.ack_due.get_or_insert_with(|| now + LAZY_DELAY)),
        }
        if fragment.op == Op::Read {
            return self.serve(seq, more, fragment, executor, outbox);
        }

        let Some(index) = self.index_of(seq).filter(|index| self.statuses[*index] == NO_STATUS) else {
            return;
        };
        self.statuses[index] = match fragment.op {
            Op::Send if fragment.len < fragment.total => {
                self.partial.add(first, &self.origin, &fragment, data.into(), executor.recipient())
            }
            Op::Send => executor.recipient().send(&self.origin, &fragment, data.into()),
            _ => executor.write(&self.origin, &fragment, data.into()),
        } as u8;
    }

    /// The index of a frame in `statuses`. `None` if the sender has its status already.
    #[inline(always)]
    fn index_of(&mut self, seq: u32) -> Option<usize> {
        let index = Some(seq.wrapping_sub(self.floor) as usize).filter(|index| *index < WINDOW)?;
        while index >= self.statuses.len() {
            self.statuses.push_back(NO_STATUS);
        }
        Some(index)
    }

    #[inline(never)]
    fn serve<W: Wire>(
        &mut self,
        seq: u32,
        more: u8,
        first: Fragment,
        executor: &mut impl Executor,
        outbox: &mut Outbox<W>,
    ) {
        for nth in 0..=more {
            let (seq, offset) = (seq.wrapping_add(nth.into()), first.offset + usize::from(nth) * first.len);
            let Some(index) = self.index_of(seq).filter(|index| self.statuses[*index] >= SERVED) else {
                continue;
            };
            let (head, again) =
                (Head::new(frame::READ_DATA, 0, first.len, 0, seq), self.statuses[index] == SERVED);
            let room = outbox.frame(&mut self.session, 0, &[head.as_bytes()], first.len);
            let status = executor.read(&self.origin, &Fragment { offset, ..first }, room, again);
            self.statuses[index] = if status.is_ok() { SERVED } else { status as u8 };
            if !status.is_ok() {
                outbox.retract(size_of::<Head>() + first.len);
            } else if again {
                outbox.wire.count(Counter::RetransPkts, 1);
                outbox.wire.count(Counter::RetransBytes, first.len);
            }
        }
    }

    /// Writes an ack frame, which lists the statuses. `urgent` asks the sender to confirm that it has them.
    pub fn write_ack(&self, urgent: bool, now: Instant, into: &mut Vec<u8>) {
        let delay_us = (now.saturating_duration_since(self.newest_at).as_micros() as u32).into();
        let packet_size = (self.session.packet_size as u16).into();
        let ack = Ack {
            flow: self.session.theirs.into(),
            pn: self.session.seen.newest.into(),
            delay_us,
            packet_size,
        };
        into.clear();
        into.resize(size_of::<Head>(), 0);
        into.extend(ack.as_bytes());
        let start = into.len();
        let (front, back) = self.statuses.as_slices();
        for run in front.chunk_by(u8::eq).chain(back.chunk_by(u8::eq)).take(MAX_RUNS) {
            let status = if run[0] == SERVED { NO_STATUS } else { run[0] };
            into.extend(Run { count: (run.len() as u16).into(), status }.as_bytes());
        }
        let head =
            Head::new(frame::ACK, if urgent { frame::URGENT } else { 0 }, into.len() - start, 0, self.floor);
        into[..size_of::<Head>()].copy_from_slice(head.as_bytes());
    }

    /// Whether the acknowledgement should join a packet that is leaving anyway.
    #[inline]
    pub fn wants_piggyback(&self, now: Instant) -> bool {
        self.is_urgent || now >= self.piggyback_from
    }

    pub fn ack_sent(&mut self, now: Instant) {
        (self.ack_due, self.unacked, self.is_urgent, self.piggyback_from) =
            (None, 0, false, now + PIGGYBACK_INTERVAL);
    }
}
