//! What a path has yet to start, and what it makes of each outcome.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::detour::Detours;
use super::wqe::Wqe;
use super::{Memory, Route, Shared};
use crate::sim::counters::Counter;
use crate::sim::piece::{Outcome, Part, PieceFlags};
use crate::sim::udp::Buffers;
use crate::sim::*;

/// Between counted retries after receiver-not-ready.
const RNR_INTERVAL: Duration = Duration::from_micros(100);
/// Endless retries back off from the first of these to the second.
const STALL_BACKOFF: [Duration; 2] = [Duration::from_micros(10), Duration::from_millis(4)];
/// The checker reports a send that has met nothing but receiver-not-ready for this long.
const STUCK: Duration = Duration::from_secs(2);
/// Between tries while a port is down.
const OUTAGE_INTERVAL: Duration = Duration::from_millis(5);

/// Parts that have yet to start, or to start again.
#[derive(Default)]
pub struct Backlog {
    pub ready: VecDeque<Part>,
    timed: BTreeSet<(Instant, Part)>,
    /// Refused for want of a receive, and retried for ever. One probes, oldest first, and each
    /// success lets two more go, so that a long queue costs little while the peer is not ready.
    stalled: BTreeMap<(u64, u64), Part>,
    probe_at: Option<Instant>,
    backoff: Duration,
    /// Since when no stalled part has got through.
    stalled_since: Option<Instant>,
    pub detours: Option<Box<Detours>>,
    /// Whether the peer has ever taken anything.
    answered: bool,
    /// When an injected outage began to hold work up, and when it last did.
    outage: Option<(Instant, Instant)>,
    /// The outage has outlasted the timeout.
    pub failure: Option<Status>,
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ready.is_empty()
            && self.timed.is_empty()
            && self.stalled.is_empty()
            && self.detours.as_ref().is_none_or(|detours| detours.deadline().is_none())
    }

    /// Whether a send may skip the queue. While the peer refuses, none may: the send queue must fill.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.ready.is_empty() && self.stalled.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let detour = self.detours.as_ref().and_then(|detours| detours.deadline());
        self.timed.first().map(|(at, _)| *at).into_iter().chain(self.probe_at).chain(detour).min()
    }

    /// Notes that a port is down or the peer out of reach, and says when to try again.
    pub fn held_up(&mut self, shared: &Shared) -> Instant {
        let now = Instant::now();
        let goes_on = |(_, last): &(Instant, Instant)| now < *last + 100 * OUTAGE_INTERVAL;
        let since = self.outage.filter(goes_on).map_or(now, |(since, _)| since);
        self.outage = Some((since, now));
        if now >= since + shared.device.settings.timeout && self.failure.is_none() {
            self.failure = Some(if self.answered { Status::Unresponsive } else { Status::Unreachable });
            shared.wqes.counters.add(Counter::UnresponsiveRemote, 1);
        }
        now + OUTAGE_INTERVAL
    }

    #[inline]
    pub fn release_due(&mut self) {
        if self.timed.is_empty() && self.probe_at.is_none() {
            return;
        }
        let now = Instant::now();
        while self.timed.first().is_some_and(|(at, _)| *at <= now) {
            self.ready.extend(self.timed.pop_first().map(|(_, part)| part));
        }
        if self.probe_at.is_some_and(|at| at <= now) {
            self.backoff = (self.backoff * 2).min(STALL_BACKOFF[1]);
            self.unstall();
            // Should the probe meet another fate than success or refusal, the rest still go.
            self.probe_at = (!self.stalled.is_empty()).then(|| now + self.backoff);
        }
    }

    fn unstall(&mut self) {
        self.ready.extend(self.stalled.pop_first().map(|(_, part)| part));
    }

    #[inline]
    pub fn settle(
        &mut self,
        outcome: Outcome,
        route: Route,
        dest: Addr,
        shared: &mut Shared,
        events: &mut Events,
    ) {
        let (part, status, data) = match outcome {
            Outcome::Done { part, status, data } => (part, status, data),
            Outcome::Again(part) => return self.ready.push_back(part),
            Outcome::Refused { piece, status, data, place } => {
                let mut wr = SendWr {
                    imm: piece.imm(),
                    ..SendWr::new(Wc::ANONYMOUS, Op::Send, WrFlags::empty(), Sgl::NONE)
                };
                wr.flags.set(WrFlags::IN_ORDER, piece.flags.contains(PieceFlags::IN_ORDER));
                let wqe = shared.wqes.insert(Wqe { total: piece.len, ..Wqe::new(&wr, route, dest, place) });
                (Part { wqe, offset: 0, len: piece.len }, status, Some(data))
            }
        };
        if status.is_ok() {
            (self.answered, self.outage) = (true, None);
        }
        let wqe = &mut shared.wqes.slab[part.wqe];
        match (status, wqe.op, data) {
            (Status::Ok, Op::Read, Some(data)) => {
                let status = Memory::new(&shared.wqes, &mut shared.keys).place(part, data);
                shared.wqes.slab[part.wqe].status.note(status);
            }
            (Status::Ok, ..) => {
                wqe.owes_imm &= !wqe.carries_imm(part.len);
                self.stalled_since.take_if(|_| wqe.rnr_tries > 0 && wqe.parts == 1);
                if wqe.rnr_tries > 0 && wqe.parts == 1 && !self.stalled.is_empty() {
                    (self.backoff, self.probe_at) =
                        (STALL_BACKOFF[0], Some(Instant::now() + STALL_BACKOFF[0]));
                    (0..2).for_each(|_| self.unstall());
                }
            }
            (Status::Rnr | Status::Unresponsive, Op::Send, data) => {
                if let Some(data) = data.filter(|_| wqe.payload().len() != wqe.total) {
                    wqe.copied = data.to_vec();
                    wqe.copied.resize(wqe.total, 0);
                }
                // One fragment has the verdict of the whole send.
                let whole = Part { offset: 0, len: wqe.total, ..part };
                return if status == Status::Rnr {
                    self.not_ready(whole, shared, events)
                } else {
                    self.unheard(whole, shared)
                };
            }
            (Status::Unresponsive, ..) => return self.unheard(part, shared),
            (Status::Rnr, Op::Write, _) => return self.not_ready(wqe.notice(part.wqe), shared, events),
            _ => wqe.status.note(status),
        }
        self.part_ended(part.wqe, shared, events);
    }

    #[cold]
    fn unheard(&mut self, part: Part, shared: &Shared) {
        let at = self.held_up(shared);
        self.timed.insert((at, part));
    }

    #[cold]
    fn not_ready(&mut self, part: Part, shared: &mut Shared, events: &mut Events) {
        let wqe = &mut shared.wqes.slab[part.wqe];
        wqe.rnr_tries = wqe.rnr_tries.saturating_add(1);
        if shared.rnr_retry == limits::RNR_FOREVER || wqe.flags.contains(WrFlags::CONTROL) {
            if self.stalled.is_empty() && wqe.rnr_tries == 1 {
                self.backoff = STALL_BACKOFF[0];
            }
            if shared.device.is_checking()
                && self.stalled_since.get_or_insert_with(Instant::now).elapsed() > STUCK
            {
                shared.device.misuse(Misuse {
                    operation: &format_args!("a {} of {} bytes to {}", wqe.name(), wqe.total, wqe.dest),
                    qpn: Some(shared.src.qpn),
                    rule: "it is stuck on receiver-not-ready, which the device retries for ever",
                    remedy: "post the receive before the peer sends, or set FI_OPT_EFA_RNR_RETRY below 7 to get an error",
                });
            }
            self.stalled.insert(wqe.order, part);
            self.probe_at.get_or_insert_with(|| Instant::now() + self.backoff);
        } else if wqe.rnr_tries <= shared.rnr_retry {
            self.timed.insert((Instant::now() + RNR_INTERVAL, part));
        } else {
            wqe.status.note(Status::Rnr);
            self.part_ended(part.wqe, shared, events);
        }
    }

    #[inline]
    pub fn part_ended(&mut self, index: usize, shared: &mut Shared, events: &mut Events) {
        let wqe = &mut shared.wqes.slab[index];
        if wqe.parts > 1 {
            wqe.parts -= 1;
        } else if let (Some(detours), Some(_)) = (&mut self.detours, &wqe.mark) {
            self.ready.extend(detours.part_ended(index, shared, events));
        } else if wqe.owes_imm && wqe.status.is_ok() {
            self.ready.push_back(wqe.notice(index));
        } else {
            shared.wqes.end(index, events);
        }
    }
}
