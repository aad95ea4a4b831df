//! The way that requests take under faults: each waits, yields and splits as its script says.
//!
//! Overtaking hangs on events rather than on the clock, so that it happens alike in every run: a
//! request that yields goes on only once those posted after it have landed, and a gap has passed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::Shared;
use super::backlog::Backlog;
use super::wqe::{Wqe, Wqes};
use crate::sim::counters::Counter;
use crate::sim::faults::{Place, Script};
use crate::sim::piece::Part;
use crate::sim::*;

/// A request yields to those within so many after it, and for no longer than this, since they may
/// be unable to land before it has.
const YIELD_TO: u64 = 64;
const LONGEST_YIELD: Duration = Duration::from_millis(50);

/// What a request carries on its detour.
pub struct Mark {
    place: Place,
    script: Script,
    /// Only its completion is still to come.
    pub has_landed: bool,
}

#[derive(Clone, Copy)]
enum Step {
    /// `since` is when it began to yield, and `gapped` whether those after it have landed.
    Yield {
        since: Instant,
        gapped: bool,
    },
    Go,
}

#[derive(Default)]
pub struct Detours {
    /// By when they are due, and then as posted.
    timers: BTreeMap<(Instant, u64), (Part, Step)>,
    /// When the last request leaves the line that keeps order.
    line_end: Option<Instant>,
    /// The serial numbers of requests that do not yield, and have not landed.
    moving: BTreeSet<u64>,
    /// The work requests that yield, by serial number, until the timeline says to which.
    untold: BTreeMap<u64, usize>,
    newest_posted: u64,
    /// The newest of the program's requests to have landed, in words.
    newest_landed: (u64, String),
}

impl Wqe {
    fn describe(&self, place: Place) -> String {
        format!("{} {} ({} bytes)", self.name(), place.n, self.total)
    }

    pub fn name(&self) -> &'static str {
        match self.op {
            Op::Send => "send",
            Op::Write => "write",
            Op::Read => "read",
            Op::Probe => "probe",
        }
    }
}

impl Wqes {
    /// Adds an event to the timeline, if there is one. `args` are JSON members.
    fn trace(&self, index: usize, phase: char, args: impl FnOnce(&Wqe, Place) -> String) {
        let (wqe, qpn) = (&self.slab[index], self.counters.qpn);
        let (Some(timeline), Some(Mark { place, .. })) = (&self.timeline, wqe.mark.as_deref()) else {
            return;
        };
        let id = match *place {
            Place { is_control: true, n, .. } => format!("{qpn}.upkeep{n}"),
            Place { n, part: 0, .. } => format!("{qpn}.{n}"),
            Place { n, part, .. } => format!("{qpn}.{n}.{part}"),
        };
        let category = if place.is_control { "upkeep" } else { "op" };
        timeline.event(phase, category, wqe.name(), qpn, &id, &args(wqe, *place));
    }

    fn trace_fault(&self, index: usize, fault: &str, what: impl std::fmt::Display) {
        self.trace(index, 'n', |wqe, place| {
            let upkeep = if place.is_control { "the provider's " } else { "" };
            format!(r#""n":{},"fault":"{fault}","what":"{upkeep}{} {what}""#, place.n, wqe.describe(place))
        });
    }

    #[cold]
    pub fn trace_end(&self, index: usize) {
        self.trace(index, 'e', |wqe, _| format!(r#""status":{}"#, wqe.status as u8));
    }
}

impl Detours {
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first_key_value().map(|((at, _), _)| *at)
    }

    /// Takes a request just posted, and gives it back if it is to start at once.
    pub fn admit(&mut self, mut part: Part, shared: &mut Shared) -> Option<Part> {
        let (now, index, wqes) = (Instant::now(), part.wqe, &mut shared.wqes);
        let Wqe { op, flags, remote, total, dest, order: (_, serial), .. } = wqes.slab[index];
        let place = shared.injector.place(flags);
        let mut script = shared.injector.script(place, op, flags, remote.addr, total, now);
        if shared.rnr_retry != limits::RNR_FOREVER {
            script.kinds -= Chaos::RNR;
        }
        let pieces = std::mem::take(&mut script.pieces);
        let Script { fail, in_line, aside, yields, lost_packets, kinds, .. } = script;
        // Taken from the back, as each one before has landed.
        script.pieces = pieces.iter().skip(1).rev().cloned().collect();
        wqes.slab[index].mark = Some(Box::new(Mark { place, script, has_landed: false }));

        wqes.trace(index, 'b', |_, _| {
            format!(r#""n":{},"bytes":{total},"to":"[{}]:{}""#, place.n, dest.gid, dest.qpn)
        });
        for kind in kinds.words() {
            wqes.trace_fault(index, &kind, format_args!("was held for {:.1?}", in_line + aside));
        }
        if let Some(first) = pieces.first() {
            wqes.trace_fault(index, "split", format_args!("landed in the order {pieces:?}"));
            (part.offset, part.len) = (first.start, first.len());
        }
        if let Some(status) = fail {
            wqes.trace_fault(index, "fail", format_args!("was failed with status {}", status as u8));
            wqes.slab[index].status = status;
            self.timers.insert((now, serial), (part, Step::Go));
            return None;
        }
        if lost_packets > 0 {
            wqes.trace_fault(index, "drop", format_args!("lost {lost_packets} packets"));
            if shared.kind == QpType::Ud {
                wqes.slab[index].status = Status::Unresponsive;
            } else {
                wqes.counters.add(Counter::RetransPkts, lost_packets);
                wqes.counters.add(Counter::RetransBytes, lost_packets * total.min(limits::MAX_SEND));
            }
        }

        self.newest_posted = serial;
        if yields.is_none() {
            self.moving.insert(serial);
            // Told now, as the harm that it does may end the program at once.
            for (_, earlier) in self.untold.extract_if(.., |_, _| !place.is_control) {
                let later = wqes.slab[index].describe(place);
                wqes.trace_fault(earlier, "reorder", format_args!("was held for {later} to overtake it"));
            }
        } else if wqes.timeline.is_some() {
            self.untold.insert(serial, index);
        }
        let line_end = self.line_end.insert(self.line_end.map_or(now, |end| end.max(now)).max(now + in_line));
        let (at, step) = Self::first_step(*line_end + aside, yields);
        if at == now && self.timers.is_empty() && !shared.injector.blocks(dest) {
            return Some(part);
        }
        self.timers.insert((at, serial), (part, step));
        None
    }

    fn first_step(at: Instant, yields: Option<Duration>) -> (Instant, Step) {
        yields.map_or((at, Step::Go), |wait| (at + wait, Step::Yield { since: at, gapped: false }))
    }

    /// All of a request that had started has ended. Gives a part to start at once.
    #[cold]
    pub fn part_ended(&mut self, index: usize, shared: &mut Shared, events: &mut Events) -> Option<Part> {
        let (now, wqe) = (Instant::now(), &mut shared.wqes.slab[index]);
        let (serial, notice, is_ok) = (wqe.order.1, wqe.notice(index), wqe.status.is_ok());
        let mark = wqe.mark.as_mut()?;
        if let Some(next) = mark.script.pieces.pop().filter(|_| is_ok) {
            let part = Part { wqe: index, offset: next.start, len: next.len() };
            self.timers.insert((now + mark.script.gap, serial), (part, Step::Go));
            return None;
        }
        if wqe.owes_imm && is_ok {
            return Some(notice);
        }
        mark.has_landed = true;
        let (place, reported) = (mark.place, wqe.flags.contains(WrFlags::SIGNALED));
        let (at, step) = Self::first_step(now + mark.script.report_delay, mark.script.report_yields);
        self.moving.remove(&serial);
        if serial > self.newest_landed.0 && !place.is_control && shared.wqes.timeline.is_some() {
            self.newest_landed = (serial, shared.wqes.slab[index].describe(place));
        }
        if at > now && reported {
            self.timers.insert((at, serial), (notice, step));
        } else {
            shared.wqes.end(index, events);
        }
        None
    }

    /// The next part whose wait is over.
    fn next_due(&mut self, now: Instant, wqes: &Wqes) -> Option<Part> {
        loop {
            let ((_, serial), (part, step)) =
                self.timers.first_entry().filter(|first| first.key().0 <= now)?.remove_entry();
            let (Step::Yield { since, gapped }, Some(mark)) = (step, &wqes.slab[part.wqe].mark) else {
                return Some(part);
            };
            let others_move = self.moving.range(serial + 1..=serial + YIELD_TO).next().is_some();
            let (wait, gapped) = if others_move && now < since + LONGEST_YIELD {
                (mark.script.gap / 4, false)
            } else if !gapped && self.newest_posted > serial {
                (mark.script.gap, true)
            } else {
                let is_news = self.untold.remove(&serial).is_some() || mark.has_landed;
                if let (true, other) = (is_news && self.newest_landed.0 > serial, &self.newest_landed.1) {
                    let (fault, what) = if mark.has_landed {
                        ("completions", "completed after")
                    } else {
                        ("reorder", "was overtaken by")
                    };
                    wqes.trace_fault(part.wqe, fault, format_args!("{what} {other}"));
                }
                return Some(part);
            };
            self.timers.insert((now + wait, serial), (part, Step::Yield { since, gapped }));
        }
    }
}

impl Backlog {
    /// Starts or completes the requests whose waits are over. True if there were any.
    #[inline(never)]
    pub fn end_detours(&mut self, dest: Addr, shared: &mut Shared, events: &mut Events) -> bool {
        let Some(mut detours) = self.detours.take() else { return false };
        let (now, mut worked) = (Instant::now(), false);
        while let Some(part) = detours.next_due(now, &shared.wqes) {
            let wqe = &shared.wqes.slab[part.wqe];
            let (serial, is_blocked) = (wqe.order.1, shared.injector.blocks(dest));
            if wqe.mark.as_ref().is_some_and(|mark| mark.has_landed)
                || !wqe.status.is_ok()
                || (is_blocked && shared.kind == QpType::Ud)
            {
                detours.moving.remove(&serial);
                shared.wqes.end(part.wqe, events);
            } else if is_blocked {
                detours.timers.insert((self.held_up(shared), serial), (part, Step::Go));
                continue;
            } else {
                self.ready.push_back(part);
            }
            worked = true;
        }
        self.detours = Some(detours);
        worked
    }
}
