//! The work that waits to start on one route, and what follows each outcome: completion or a retry.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::delays::Delays;
use super::shared::Shared;
use super::wqe::WqeBuffers;
use crate::os::View;
use crate::os::clock;
use crate::sim::host::Counter;
use crate::sim::link::{Buffers, WqeRange};
use crate::sim::misuse::Misuse;
use crate::sim::work::{Addr, Op, QpType, RNR_FOREVER, Status, WrFlags};

/// The pause before a retry after receiver-not-ready, when retries are limited.
const RNR_INTERVAL: Duration = Duration::from_micros(100);
/// Endless retries back off from the first of these to the second.
const STALL_BACKOFF: [Duration; 2] = [Duration::from_micros(10), Duration::from_millis(4)];
/// The checker reports a send that has met nothing but receiver-not-ready for this long.
const STUCK: Duration = Duration::from_secs(2);
/// The pause between tries while a port is down.
const OUTAGE_INTERVAL: Duration = Duration::from_millis(5);

/// Ranges of work requests that have yet to start, or to start again.
#[derive(Default)]
pub struct Backlog {
    pub ready: VecDeque<WqeRange>,
    timed: BTreeSet<(Instant, WqeRange)>,
    /// Sends that got receiver-not-ready, and are retried for ever. Only the oldest is tried, and each
    /// success lets two more go, so that a long queue costs little while the peer is not ready.
    stalled: BTreeMap<(u64, u64), WqeRange>,
    probe_at: Option<Instant>,
    backoff: Duration,
    /// Since when nothing in `stalled` has got through.
    stalled_since: Option<Instant>,
    pub delays: Option<Box<Delays>>,
    /// Whether the peer has ever taken anything.
    pub answered: bool,
    /// When an injected outage began to hold work up, and when it last did.
    outage: Option<(Instant, Instant)>,
    /// The outage has outlasted the timeout, so nothing more starts.
    pub has_timed_out: bool,
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ready.is_empty()
            && self.timed.is_empty()
            && self.stalled.is_empty()
            && self.probe_at.is_none()
            && self.delays.as_ref().is_none_or(|delays| delays.deadline().is_none())
    }

    pub fn has_untried(&self, shared: &Shared) -> bool {
        let delayed = self.delays.iter().flat_map(|delays| delays.waiting());
        let mut wqes = self.ready.iter().chain(delayed).map(|range| &shared.wqes.slab[range.wqe]);
        wqes.any(|wqe| wqe.rnr_tries == 0 && !wqe.has_landed())
    }

    /// Whether a send may skip the queue. While the peer refuses, none may: the send queue must fill.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.ready.is_empty() && self.stalled.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let delay = self.delays.as_ref().and_then(|delays| delays.deadline());
        self.timed.first().map(|(at, _)| *at).into_iter().chain(self.probe_at).chain(delay).min()
    }

    /// Notes that a port is down or the peer out of reach, and says when to try again.
    pub fn held_up(&mut self, shared: &Shared) -> Instant {
        let now = clock::now();
        let goes_on = |(_, last): &(Instant, Instant)| now < *last + 100 * OUTAGE_INTERVAL;
        let since = self.outage.filter(goes_on).map_or(now, |(since, _)| since);
        self.outage = Some((since, now));
        if now >= since + shared.device.settings.timeout && !std::mem::replace(&mut self.has_timed_out, true)
        {
            shared.wqes.counters.add(Counter::UnresponsiveRemote, 1);
        }
        now + OUTAGE_INTERVAL
    }

    #[inline]
    pub fn release_due(&mut self) {
        if self.timed.is_empty() && self.probe_at.is_none() {
            return;
        }
        let now = clock::now();
        while self.timed.first().is_some_and(|(at, _)| *at <= now) {
            self.ready.extend(self.timed.pop_first().map(|(_, range)| range));
        }
        if self.probe_at.is_some_and(|at| at <= now) {
            self.backoff = (self.backoff * 2).min(STALL_BACKOFF[1]);
            self.unstall();
            // Keep the timer, so that the rest are still tried if this one fails in some other way.
            self.probe_at = (!self.stalled.is_empty()).then(|| now + self.backoff);
        }
    }

    fn unstall(&mut self) {
        self.ready.extend(self.stalled.pop_first().map(|(_, range)| range));
    }

    /// Notes that the peer has accepted something.
    #[inline(always)]
    pub fn note_success(&mut self) {
        (self.answered, self.outage) = (true, None);
    }

    /// Acts on a link's `Outcome::Ended` for one range of a work request.
    #[inline]
    pub fn settle(
        &mut self,
        range: WqeRange,
        status: Option<Status>,
        data: Option<View>,
        shared: &mut Shared,
    ) {
        let Some(status) = status else { return self.ready.push_back(range) };
        if status.is_ok() {
            self.note_success();
        }
        let wqe = &mut shared.wqes.slab[range.wqe];
        match (status, wqe.op, data) {
            (Status::Ok, Op::Read, Some(data)) => {
                let status = WqeBuffers::new(&shared.wqes, &mut shared.keys).store(range, data);
                shared.wqes.slab[range.wqe].status.note(status);
            }
            (Status::Ok, ..) => {
                wqe.owes_imm &= !wqe.carries_imm(range.len);
                self.stalled_since.take_if(|_| wqe.rnr_tries > 0 && wqe.ranges == 1);
                if wqe.rnr_tries > 0 && wqe.ranges == 1 && !self.stalled.is_empty() {
                    (self.backoff, self.probe_at) = (STALL_BACKOFF[0], Some(clock::now() + STALL_BACKOFF[0]));
                    (0..2).for_each(|_| self.unstall());
                }
            }
            (Status::Rnr | Status::Unresponsive, Op::Send, _) => {
                // Any fragment's status stands for the whole send, so all of it is retried.
                let whole = WqeRange { offset: 0, len: wqe.total, ..range };
                return if status == Status::Rnr {
                    self.not_ready(whole, shared)
                } else {
                    self.unheard(whole, shared)
                };
            }
            (Status::Unresponsive, ..) => return self.unheard(range, shared),
            (Status::Rnr, Op::Write, _) => return self.not_ready(wqe.immediate(range.wqe), shared),
            _ => wqe.status.note(status),
        }
        self.range_ended(range.wqe, shared);
    }

    #[cold]
    fn unheard(&mut self, range: WqeRange, shared: &Shared) {
        let at = self.held_up(shared);
        self.timed.insert((at, range));
    }

    #[cold]
    fn not_ready(&mut self, range: WqeRange, shared: &mut Shared) {
        let (reports, wqe) = (shared.reports_stuck_sends(), &mut shared.wqes.slab[range.wqe]);
        wqe.rnr_tries = wqe.rnr_tries.saturating_add(1);
        if shared.rnr_retry == RNR_FOREVER || wqe.flags.contains(WrFlags::CONTROL) {
            if self.stalled.is_empty() && wqe.rnr_tries == 1 {
                self.backoff = STALL_BACKOFF[0];
            }
            if reports && clock::now() - *self.stalled_since.get_or_insert_with(clock::now) > STUCK {
                shared.device.checker.report(Misuse {
                    operation: &format_args!("a {} of {} bytes to {}", wqe.name(), wqe.total, wqe.dest),
                    qpn: Some(shared.wqes.counters.qpn),
                    posted: wqe.site,
                    rule: "it is stuck on receiver-not-ready, which the device retries for ever",
                    remedy: "post the receive before the peer sends, or set FI_OPT_EFA_RNR_RETRY below 7 to get an error",
                });
            }
            self.stalled.insert(wqe.order, range);
            self.probe_at.get_or_insert_with(|| clock::now() + self.backoff);
        } else if wqe.rnr_tries <= shared.rnr_retry {
            self.timed.insert((clock::now() + RNR_INTERVAL, range));
        } else {
            wqe.status.note(Status::Rnr);
            self.range_ended(range.wqe, shared);
        }
    }

    #[inline]
    pub fn range_ended(&mut self, index: usize, shared: &mut Shared) {
        let wqe = &mut shared.wqes.slab[index];
        if wqe.ranges > 1 {
            wqe.ranges -= 1;
        } else if let (Some(delays), Some(_)) = (&mut self.delays, &wqe.faults) {
            self.ready.extend(delays.range_ended(index, shared));
        } else if wqe.owes_imm && wqe.status.is_ok() {
            self.ready.push_back(wqe.immediate(index));
        } else {
            shared.wqes.end(index, &mut shared.events);
        }
    }

    /// Starts or completes the requests whose injected delays are over. True if there were any.
    #[inline(never)]
    pub fn end_delays(&mut self, dest: Addr, shared: &mut Shared) -> bool {
        let Some(mut delays) = self.delays.take() else { return false };
        let (now, is_blocked, mut worked) = (clock::now(), shared.injector.blocks(dest), false);
        let is_cut_short = !is_blocked && shared.delays_end.is_some_and(|end| end <= now);
        while let Some(range) = if is_cut_short { delays.next() } else { delays.next_due(now, &shared.wqes) }
        {
            let wqe = &shared.wqes.slab[range.wqe];
            let serial = wqe.order.1;
            if wqe.has_landed() || !wqe.status.is_ok() || (is_blocked && shared.config.kind == QpType::Ud) {
                delays.forget(serial);
                shared.wqes.end(range.wqe, &mut shared.events);
            } else if is_blocked {
                delays.postpone(range, serial, self.held_up(shared));
                continue;
            } else {
                self.ready.push_back(range);
            }
            worked = true;
        }
        self.delays = Some(delays);
        worked
    }
}
