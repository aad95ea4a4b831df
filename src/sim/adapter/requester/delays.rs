//! Work requests under fault injection: each is delayed, overtaken and split as its `FaultScript` says.
//!
//! Overtaking depends on events rather than on the clock, so that it happens alike in every run: a
//! request that yields goes on only once those posted after it have landed, and a gap has passed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde_json::json;

use super::shared::Shared;
use super::wqe::{FaultState, Wqe, Wqes};
use crate::os::clock;
use crate::sim::faults::{Chaos, FaultScript, OpIndex};
use crate::sim::host::Counter;
use crate::sim::link::WqeRange;
use crate::sim::work::{QpType, RNR_FOREVER, Status, WrFlags};

/// A request yields only to the next `YIELD_TO` requests, and for `LONGEST_YIELD` at most, since they may be
/// unable to land before it has.
const YIELD_TO: u64 = 64;
const LONGEST_YIELD: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
enum Step {
    /// Waiting to be overtaken, from `since`. `gapped` once the later requests have landed, and only the
    /// script's `gap` is left to wait.
    Yield {
        since: Instant,
        gapped: bool,
    },
    Go,
}

#[derive(Default)]
pub struct Delays {
    /// The ranges that wait, by when they are due and then by serial number.
    timers: BTreeMap<(Instant, u64), (WqeRange, Step)>,
    /// When the last `FaultScript::in_line` delay ends. No later request starts before that.
    line_end: Option<Instant>,
    /// The serial numbers of requests that do not yield, and have not landed.
    moving: BTreeSet<u64>,
    /// The work requests that yield, by serial number, until the trace has said which one overtook each.
    untraced: BTreeMap<u64, usize>,
    newest_posted: u64,
    /// The serial number and description of the program's newest request that has landed, for the trace.
    newest_landed: (u64, String),
}

fn describe(wqe: &Wqe, index: OpIndex) -> String {
    format!("{} {} ({} bytes)", wqe.name(), index.n, wqe.total)
}

fn trace_fault(wqes: &Wqes, wqe: usize, fault: &str, what: impl std::fmt::Display) {
    wqes.trace(wqe, 'n', |wqe, index| {
        let whose = if index.is_control { "the provider's " } else { "" };
        json!({"n": index.n, "fault": fault, "what": format!("{whose}{} {what}", describe(wqe, index))})
    });
}

impl Delays {
    /// Makes a range that `next_due` gave wait again.
    pub fn postpone(&mut self, range: WqeRange, serial: u64, until: Instant) {
        self.timers.insert((until, serial), (range, Step::Go));
    }

    /// Call when a request that `next_due` gave has ended, so that none goes on yielding to it.
    pub fn forget(&mut self, serial: u64) {
        self.moving.remove(&serial);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first_key_value().map(|((at, _), _)| *at)
    }

    /// Takes a request just posted, and gives it back if it is to start at once.
    pub fn admit(&mut self, mut range: WqeRange, shared: &mut Shared) -> Option<WqeRange> {
        let (now, wqe_index, wqes) = (clock::now(), range.wqe, &mut shared.wqes);
        let Wqe { op, flags, remote, total, dest, order: (_, serial), .. } = wqes.slab[wqe_index];
        let index = shared.injector.index(flags);
        let mut script = shared.injector.script(index, op, flags, remote.addr, total, now);
        shared.injector.slow_down(&mut script, index, dest, total, now);
        if shared.rnr_retry != RNR_FOREVER {
            script.kinds -= Chaos::RNR;
        }
        let fragments = std::mem::take(&mut script.fragments);
        let FaultScript { fail, in_line, aside, yields, lost_packets, kinds, .. } = script;
        // Reversed, since `range_ended` pops the next each time one has landed.
        script.fragments = fragments.iter().skip(1).rev().cloned().collect();
        wqes.slab[wqe_index].faults = Some(Box::new(FaultState { index, script, has_landed: false }));

        wqes.trace(
            wqe_index,
            'b',
            |_, _| json!({"n": index.n, "bytes": total, "to": format!("[{}]:{}", dest.gid, dest.qpn)}),
        );
        for kind in kinds.words() {
            trace_fault(wqes, wqe_index, &kind, format_args!("was held for {:.1?}", in_line + aside));
        }
        if let Some(first) = fragments.first() {
            trace_fault(wqes, wqe_index, "split", format_args!("landed in the order {fragments:?}"));
            (range.offset, range.len) = (first.start, first.len());
        }
        if let Some(status) = fail {
            trace_fault(wqes, wqe_index, "fail", format_args!("was failed with status {}", status as u8));
            wqes.slab[wqe_index].status = status;
            self.timers.insert((now, serial), (range, Step::Go));
            return None;
        }
        if lost_packets > 0 {
            trace_fault(wqes, wqe_index, "drop", format_args!("lost {lost_packets} packets"));
            if shared.config.kind == QpType::Ud {
                wqes.slab[wqe_index].status = Status::Unresponsive;
            } else {
                wqes.counters.add(Counter::RetransPkts, lost_packets);
                wqes.counters.add(Counter::RetransBytes, lost_packets * total.min(shared.device.profile.mtu));
            }
        }

        self.newest_posted = serial;
        if yields.is_none() {
            self.moving.insert(serial);
            // Traced now, since the reordering may crash the program before the earlier request lands.
            for (_, earlier) in self.untraced.extract_if(.., |_, _| !index.is_control) {
                let later = describe(&wqes.slab[wqe_index], index);
                trace_fault(wqes, earlier, "reorder", format_args!("was held for {later} to overtake it"));
            }
        } else if wqes.trace.is_some() {
            self.untraced.insert(serial, wqe_index);
        }
        let line_end = self.line_end.insert(self.line_end.map_or(now, |end| end.max(now)).max(now + in_line));
        let (at, step) = Self::first_step(*line_end + aside, yields);
        if at == now && self.timers.is_empty() && !shared.injector.blocks(dest) {
            return Some(range);
        }
        self.timers.insert((at, serial), (range, step));
        None
    }

    fn first_step(at: Instant, yields: Option<Duration>) -> (Instant, Step) {
        yields.map_or((at, Step::Go), |wait| (at + wait, Step::Yield { since: at, gapped: false }))
    }

    /// Call when no range of a request is in flight any more. Schedules its next fragment or its completion,
    /// or gives a range to start at once.
    #[cold]
    pub fn range_ended(&mut self, wqe_index: usize, shared: &mut Shared) -> Option<WqeRange> {
        let (now, wqe) = (clock::now(), &mut shared.wqes.slab[wqe_index]);
        let (serial, immediate, is_ok) = (wqe.order.1, wqe.immediate(wqe_index), wqe.status.is_ok());
        let faults = wqe.faults.as_mut()?;
        if let Some(next) = faults.script.fragments.pop().filter(|_| is_ok) {
            let range = WqeRange { wqe: wqe_index, offset: next.start, len: next.len() };
            self.timers.insert((now + faults.script.gap, serial), (range, Step::Go));
            return None;
        }
        if wqe.owes_imm && is_ok {
            return Some(immediate);
        }
        faults.has_landed = true;
        if faults.script.fails_after {
            wqe.status.note(Status::Unresponsive);
        }
        let (index, reported) = (faults.index, wqe.flags.contains(WrFlags::SIGNALED));
        let (at, step) = Self::first_step(now + faults.script.report_delay, faults.script.report_yields);
        self.moving.remove(&serial);
        if serial > self.newest_landed.0 && !index.is_control && shared.wqes.trace.is_some() {
            self.newest_landed = (serial, describe(&shared.wqes.slab[wqe_index], index));
        }
        if at > now && reported {
            self.timers.insert((at, serial), (immediate, step));
        } else {
            shared.wqes.end(wqe_index, &mut shared.events);
        }
        None
    }

    pub fn waiting(&self) -> impl Iterator<Item = &WqeRange> {
        self.timers.values().map(|(range, _)| range)
    }

    /// The next range, whether or not its wait is over.
    pub fn next(&mut self) -> Option<WqeRange> {
        let ((_, serial), (range, _)) = self.timers.pop_first()?;
        self.untraced.remove(&serial);
        Some(range)
    }

    /// The next range whose wait is over.
    pub fn next_due(&mut self, now: Instant, wqes: &Wqes) -> Option<WqeRange> {
        loop {
            let ((_, serial), (range, step)) =
                self.timers.first_entry().filter(|first| first.key().0 <= now)?.remove_entry();
            let (Step::Yield { since, gapped }, Some(faults)) = (step, &wqes.slab[range.wqe].faults) else {
                return Some(range);
            };
            let others_move = self.moving.range(serial + 1..=serial + YIELD_TO).next().is_some();
            let (wait, gapped) = if others_move && now < since + LONGEST_YIELD {
                (faults.script.gap / 4, false)
            } else if !gapped && self.newest_posted > serial {
                (faults.script.gap, true)
            } else {
                let is_news = self.untraced.remove(&serial).is_some() || faults.has_landed;
                if let (true, other) = (is_news && self.newest_landed.0 > serial, &self.newest_landed.1) {
                    let (fault, what) = if faults.has_landed {
                        ("completions", "completed after")
                    } else {
                        ("reorder", "was overtaken by")
                    };
                    trace_fault(wqes, range.wqe, fault, format_args!("{what} {other}"));
                }
                return Some(range);
            };
            self.timers.insert((now + wait, serial), (range, Step::Yield { since, gapped }));
        }
    }
}
