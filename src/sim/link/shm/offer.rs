//! Writes of a burst that go through the lane, to a target that is polling. Two plain copies that overlap are quicker than the
//! kernel's one.
//!
//! The producer offers each write's bytes as it is posted. The consumer lands them in order, and stops at the first that it may not.
//! When the burst is over, the producer withdraws what is left and copies that itself. So an offer needs nothing of the target, and has
//! no errors of its own. A lane's offered bytes are numbered from its start.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::lane::{LANDED, Lane, OFFERED, PUBLISH_EVERY, WITHDRAWN, kind};
use super::local::LocalEnd;
use super::producer::Producer;
use super::ring::Published;
use crate::os::rseq::Rseq;
use crate::os::{Span, sys};
use crate::sim::keys::Scope;
use crate::sim::link::fragment::{Fragment, Origin};
use crate::sim::link::interface::Responder;

/// A burst is offered once it has so many bytes. A shorter one would not make up for the system calls.
const SHORTEST_BURST: usize = 32 << 10;
const LONGEST_RECORD: usize = 8 << 10;

/// The producer stops waiting once the consumer's cursor has stood still for this long.
const TIMEOUT: Duration = Duration::from_micros(20);
/// Each offer that does not pay doubles the number of bursts until the next, up to this.
const LONGEST_PAUSE: u32 = 1024;
/// The most bytes of the lane that the consumer lands in one go.
const TURN: u64 = 1 << 20;

/// The producer's state.
#[derive(Default)]
pub struct Offer {
    stage: Stage,
    bytes: Range<u64>,
    /// How many of the burst's transfers have been looked at.
    seen: usize,
    guard: Guard,
    /// In bursts: the pause that the last offer led to, and what is left of it.
    pause: u32,
    pause_left: u32,
}

#[derive(Default, PartialEq)]
enum Stage {
    #[default]
    NotBegun,
    Open,
    /// The rest of the burst is not offered.
    Closed,
    Withdrawn,
}

impl Offer {
    /// Whether a burst of so many bytes is for `extend`.
    #[inline(always)]
    pub fn takes(&self, burst: usize) -> bool {
        burst >= SHORTEST_BURST && matches!(self.stage, Stage::NotBegun | Stage::Open)
    }

    /// Whether `end` has to come before anything of the burst is copied.
    pub fn has_begun(&self) -> bool {
        self.stage != Stage::NotBegun
    }

    /// Offers what is new in a burst of `count` transfers. `nth` gives each, or `None` if it cannot be offered.
    #[inline(always)]
    pub fn extend<'a>(
        &mut self,
        producer: &mut Producer,
        local: &mut LocalEnd,
        count: usize,
        nth: impl Fn(usize) -> Option<(&'a Fragment, Span<'a>)>,
    ) {
        let mut is_open = self.has_begun() || self.may_begin(producer);
        while is_open && self.seen < count {
            is_open = nth(self.seen).is_some_and(|(write, bytes)| self.add(producer, local, *write, bytes));
            self.seen += 1;
        }
        self.stage = if is_open { Stage::Open } else { Stage::Closed };
    }

    #[cold]
    fn may_begin(&mut self, producer: &Producer) -> bool {
        self.pause_left = self.pause_left.saturating_sub(1);
        self.pause_left == 0 && Rseq::get().is_some() && producer.may_get_help()
    }

    /// False unless all of the write is on offer.
    #[inline(always)]
    fn add(
        &mut self,
        producer: &mut Producer,
        local: &mut LocalEnd,
        mut write: Fragment,
        mut bytes: Span,
    ) -> bool {
        if !self.guard.holds(bytes, false) {
            self.note(false);
            return false;
        }
        while !bytes.is_empty() {
            let part = Fragment { imm: self.bytes.end as u32, ..write.front(LONGEST_RECORD) };
            if producer.offer(&part, bytes.slice(0, part.len)) {
                (write.offset, write.len, bytes) =
                    (write.offset + part.len, write.len - part.len, bytes.skip(part.len));
                self.bytes.end += part.len as u64;
            } else if !producer.grow(&mut local.growth_budget) {
                return false;
            }
        }
        true
    }

    /// Waits for the target, withdraws what that has left, and gives how many bytes have landed. `None` while the target may be
    /// copying: ask again.
    pub fn end(&mut self, producer: &Producer, local: &LocalEnd) -> Option<usize> {
        let Range { start, end } = self.bytes;
        if self.stage != Stage::Withdrawn && end > start {
            wait_for_consumer(producer);
        }
        self.withdraw(&producer.lane, local).then_some(())?;
        let landed = self.landed(&producer.lane);
        if end > start {
            // Between cores that share no cache, the kernel's copy is the quicker.
            self.note(landed == end && !producer.distance.is_far());
        }
        *self = Self { bytes: end..end, pause: self.pause, pause_left: self.pause_left, ..Self::default() };
        Some((landed - start) as usize)
    }

    /// Lets no more of it land. False while the target may be copying: ask again.
    pub fn withdraw(&mut self, lane: &Lane, local: &LocalEnd) -> bool {
        self.stage = Stage::Withdrawn;
        self.landed(lane) == self.bytes.end || {
            lane.word(WITHDRAWN).store(self.bytes.end, Ordering::Relaxed);
            local.keys.cancel_record(scope(lane))
        }
    }

    fn landed(&self, lane: &Lane) -> u64 {
        Published(lane.word(LANDED)).get().clamp(self.bytes.start, self.bytes.end)
    }

    fn note(&mut self, has_paid: bool) {
        self.pause = if has_paid { 0 } else { (2 * self.pause).clamp(2, LONGEST_PAUSE) };
        self.pause_left = self.pause;
    }
}

/// Spins for as long as the consumer keeps passing records.
fn wait_for_consumer(producer: &Producer) {
    let (mut seen, mut deadline) = (0, None);
    while seen < producer.position() {
        let (cursor, now) = (producer.published_cursor(), Instant::now());
        if cursor > seen {
            (seen, deadline) = (cursor, None);
        }
        if now > *deadline.get_or_insert(now + TIMEOUT) {
            return;
        }
    }
}

/// The consumer's state.
#[derive(Default)]
pub struct Taker {
    /// The number of the byte after the last that has landed.
    landed: u64,
}

impl Taker {
    /// Lands the offered record at `pos` and those that follow it, as far as it may. Gives the position after the last that it has copied from.
    pub fn take(
        &mut self,
        lane: &mut Lane,
        local: &LocalEnd,
        responder: &mut impl Responder,
        from: &Origin,
        mut pos: u64,
    ) -> Option<u64> {
        let (size, first) =
            offered_at(lane, pos).filter(|(_, first)| self.number_of(lane, first).is_some())?;
        responder.is_alone().then_some(())?;
        let (rseq, peer, mut guard) = (Rseq::get()?, lane.attach(local)?, Guard::default());
        let (mut opened, mut next) = ((first, responder.open(from, &first).ok()?), Some((size, first)));
        let (last, mut published) = (pos + TURN, pos);
        let landing = peer.announce(Scope::Record(scope(lane)), |list| {
            while let Some((size, write)) = next.filter(|_| pos < last && list.owner_lives())
                && let Some(number) = self.number_of(lane, &write)
            {
                let into = opened.1.extend(&opened.0, &write).or_else(|| {
                    opened = (write, responder.open(from, &write).ok()?);
                    Some(opened.1.span)
                });
                let Some(into) = into.filter(|into| guard.holds(*into, true)) else { break };
                let bytes = lane.record(pos).view().slice(OFFERED, write.len);
                self.landed = number.wrapping_add(rseq.copy_unless(list.cancel_byte(), into, bytes) as u64);
                // At once: should this thread be stopped, the producer repeats all that is not known to have landed.
                Published(lane.word(LANDED)).set(self.landed);
                pos += size as u64;
                if pos - published >= PUBLISH_EVERY {
                    lane.publish(pos);
                    published = pos;
                }
                next = offered_at(lane, pos);
            }
        });
        landing.ok().map(|()| pos)
    }

    /// The number of the write's first byte. `None` if that has been withdrawn, or an earlier one is missing.
    fn number_of(&self, lane: &Lane, write: &Fragment) -> Option<u64> {
        Some(self.landed.max(lane.word(WITHDRAWN).load(Ordering::Relaxed)))
            .filter(|next| *next as u32 == write.imm)
    }
}

/// The size and the write of the record at `pos`, if that is there and is an offer's.
fn offered_at(lane: &Lane, pos: u64) -> Option<(usize, Fragment)> {
    let header =
        lane.is_stamped(pos).then(|| lane.header(pos)).filter(|header| header.kind == kind::OFFER)?;
    Some((header.size(), lane.parse(pos, header)?))
}

/// Keeps a plain copy from faulting. It has the last mapping that it found.
#[derive(Default)]
struct Guard(Range<u64>);

impl Guard {
    #[inline(always)]
    fn holds(&mut self, span: Span, writable: bool) -> bool {
        let Range { start, end } = span.addresses();
        if !self.0.contains(&start) {
            self.0 = sys::plain_mapping(start, writable);
        }
        end <= self.0.end
    }
}

/// What the consumer announces its copies under. No record has this stamp, since records start on a cache line.
fn scope(lane: &Lane) -> u64 {
    lane.stamp(1)
}
