//! Decides what happens to each work request of one queue pair.
//!
//! Each decision is drawn from the seed, the queue pair's position among those that the process made,
//! the request's position on it, and the kind of fault. So it is the same in every run, and does not
//! change when other kinds are turned off.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::active::{ActiveFaults, Condition, Plan};
use super::dice::Dice;
use super::explorer::Explorer;
use super::spec::{Chaos, Faults, Victims};
use crate::os::clock;
use crate::sim::choice::Kinds;
use crate::sim::host::{Profile, SharedText};
use crate::sim::misuse::{Checker, Misuse};
use crate::sim::work::{Addr, Op, SendWr, Status, WrFlags};

/// This many first operations of a queue pair get longer delays, since a program is slow while its pages are
/// cold.
const EARLY: u64 = 256;
/// The `backlog` from which the queue may seem full. A signalled request adds this much, and any other adds
/// 1.
const BUSY: u32 = 4;
/// What SRD takes to notice a loss and send again.
const RETRANSMISSION: Duration = Duration::from_micros(500);

/// Where a request stands in its queue pair's stream.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OpIndex {
    /// Control traffic is counted apart, since how it mingles with the program's posts is up to the scheduler.
    pub is_control: bool,
    /// The operation's number, from 1.
    pub n: u64,
}

/// What is to happen to one request.
#[derive(Debug, Default, PartialEq)]
pub struct FaultScript {
    pub fail: Option<Status>,
    /// It lands, and fails all the same.
    pub fails_after: bool,
    /// A delay that holds up later requests too. `aside` is one that they may overtake.
    pub in_line: Duration,
    pub aside: Duration,
    /// It waits this long for later requests, and lets them land first.
    pub yields: Option<Duration>,
    /// Ranges of an RDMA, in the order of landing.
    pub fragments: Vec<Range<usize>>,
    /// The pause between fragments, and after being overtaken: long enough for a target that polls its memory
    /// to see what has landed, and what has not.
    pub gap: Duration,
    pub lost_packets: usize,
    /// As `aside` and `yields`, for its completion.
    pub report_delay: Duration,
    pub report_yields: Option<Duration>,
    /// The kinds of chaos in the waits above.
    pub kinds: Chaos,
}

/// How long a link of that rate takes for what it has been given, and for `bytes` more.
fn occupy(busy_until: &mut Instant, bytes: usize, rate: f64, now: Instant) -> Duration {
    *busy_until = now.max(*busy_until) + Duration::from_secs_f64(8.0 * bytes as f64 / rate);
    *busy_until - now
}

impl FaultScript {
    /// Adds the explorer's choice. `addr` is where an RDMA starts at its target.
    fn add(&mut self, (kind, hold): (Kinds, Duration), flags: WrFlags, addr: u64, total: usize) {
        match kind {
            Kinds::REORDER => (self.aside, self.kinds) = (self.aside + hold, self.kinds | Chaos::REORDER),
            Kinds::COMPLETIONS => self.report_delay += hold,
            Kinds::SPLIT => (self.fragments, self.gap) = (ends_first(addr, total, grain(flags)), hold),
            Kinds::TWICE => (self.fragments, self.gap) = (vec![0..total; 2], hold),
            Kinds::FAIL_BEFORE => *self = Self { fail: Some(Status::Unresponsive), ..Self::default() },
            Kinds::FAIL_AFTER => self.fails_after = true,
            _ => {}
        }
    }
}

/// No hardware tears an aligned word.
fn grain(flags: WrFlags) -> usize {
    if flags.contains(WrFlags::IN_ORDER) { 128 } else { 8 }
}

/// The last block of a range, its first, and the rest. Programs keep the flags that they poll at the ends.
fn ends_first(addr: u64, total: usize, grain: usize) -> Vec<Range<usize>> {
    let first = grain - (addr % grain as u64) as usize;
    let Some(last) = total.checked_sub(first + 1).map(|rest| first + rest / grain * grain) else {
        return Vec::new();
    };
    [last..total, 0..first, first..last].into_iter().filter(|range| !range.is_empty()).collect()
}

/// A post that is being refused.
struct Refusal {
    left: usize,
    until_poll: Option<Instant>,
}

pub struct Injector {
    active: Arc<ActiveFaults>,
    profile: Profile,
    plan: Arc<Plan>,
    pub next_change: Option<Instant>,
    changes: Option<u32>,
    is_dead: bool,
    is_tracing: bool,
    is_active: bool,
    seed: u64,
    ordinal: u64,
    /// The last indices given: the program's, and control traffic's.
    last: [OpIndex; 2],
    /// How many operations were posted before this plan came into force.
    before: u64,
    busy_until: Instant,
    /// The same, for the way to each slow host.
    host_busy_until: BTreeMap<u8, Instant>,
    refusal: Option<Refusal>,
    /// How full the queue may seem, from the posts since the last poll.
    backlog: u32,
    has_posted: bool,
    /// A thread is blocked on our completions, which is as good as polling.
    is_awaited: bool,
    pub explorer: Explorer,
    /// What the explorer has chosen for the request that is being posted.
    chosen: Option<(Kinds, Duration)>,
}

impl Injector {
    pub fn new(active: Arc<ActiveFaults>, profile: Profile, qpn: u16, is_tracing: bool) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let ordinal = MADE.fetch_add(1, Ordering::Relaxed);
        Self {
            plan: active.plan(),
            explorer: Explorer::new(ordinal, qpn, &active.replayed),
            chosen: None,
            active,
            profile,
            next_change: None,
            changes: None,
            is_dead: false,
            is_tracing,
            is_active: false,
            seed: 0,
            ordinal,
            last: [false, true].map(|is_control| OpIndex { is_control, ..OpIndex::default() }),
            before: 0,
            busy_until: clock::now(),
            host_busy_until: BTreeMap::new(),
            refusal: None,
            backlog: 0,
            has_posted: false,
            is_awaited: false,
        }
    }

    /// Acts as a fatal error of the device does, from the next `follow` on.
    pub fn kill(&mut self) {
        (self.is_dead, self.changes) = (true, None);
    }

    /// Whether the request that is being posted must go through `script`.
    pub fn is_active(&self) -> bool {
        self.is_active || self.chosen.is_some()
    }

    /// Lets the explorer choose a fault for a request that is about to be posted.
    pub fn explore(&mut self, wr: &SendWr) {
        if wr.flags.contains(WrFlags::CONTROL) {
            return;
        }
        let (mut offered, total) = (Kinds::ERRORS | Kinds::REORDER, wr.local.len() + wr.head.len());
        let block = |at: u64| at / grain(wr.flags) as u64;
        offered.set(
            Kinds::SPLIT,
            wr.op != Op::Send
                && block(wr.remote.addr) < block(wr.remote.addr.wrapping_add(total.max(1) as u64 - 1)),
        );
        offered.set(Kinds::COMPLETIONS, wr.flags.contains(WrFlags::SIGNALED));
        let may_repeat = wr.op == Op::Write && wr.imm.is_none() && !wr.flags.contains(WrFlags::IN_ORDER);
        offered.set(Kinds::TWICE, may_repeat && total > 0);
        self.chosen = self.explorer.request(offered, wr);
        if !self.is_active() {
            self.note_post(wr.flags);
        }
    }

    /// Gives the queue pair's condition, if the plan has changed or has reached a new stage.
    /// `own` holds the faults that were set for this queue pair alone.
    pub fn follow(&mut self, own: SharedText) -> Option<Condition> {
        let changes = self.active.changes();
        if self.changes.replace(changes) == Some(changes)
            && self.next_change.is_none_or(|at| clock::now() < at)
        {
            return None;
        }
        let plan = self.plan.follow(own).unwrap_or_else(|| self.active.plan());
        if !Arc::ptr_eq(&plan, &self.plan) {
            (self.plan, self.before, self.refusal) = (plan, self.last[0].n, None);
        }
        let now = clock::now();
        let condition = self.plan.condition(now);
        self.next_change = self.plan.next_change(now);
        self.is_dead |= self.active.condition().fatal || condition.fatal;
        let Faults { explored, device_rdma, .. } = self.plan.faults;
        self.is_active = self.is_tracing
            || self.is_dead
            || self.plan.faults != Faults { explored, device_rdma, ..Faults::default() };
        if self.plan.faults.is_random() {
            self.seed = self.active.seed();
        }
        self.explorer.follow(explored, self.seed);
        Some(Condition { fatal: self.is_dead, ..condition })
    }

    /// Whether an outage lies between us and a peer.
    pub fn blocks(&self, dest: Addr) -> bool {
        let Faults { port_down, unreachable, .. } = self.plan.faults;
        (port_down || unreachable.is_some_and(|peers| peers.include(dest)))
            && self.plan.in_outage(clock::now())
    }

    fn dice(&self, index: OpIndex, stream: u64) -> Dice {
        Dice::new([self.seed, self.ordinal, index.is_control.into(), index.n, 0, stream])
    }

    /// The dice for a kind of chaos, if it is on and picks this request, as it does a `share` of them.
    fn strikes(&self, index: OpIndex, kind: Chaos, share: f64) -> Option<Dice> {
        let mut dice = self.plan.faults.chaos.contains(kind).then(|| self.dice(index, kind.bits().into()))?;
        dice.chance(share).then_some(dice)
    }

    pub fn note_poll(&mut self, blocks: bool) {
        (self.is_awaited, self.backlog) = (blocks, 0);
        // A poll may take the last completion, and some programs retry only when they get one.
        self.refusal.iter_mut().for_each(|refusal| *refusal = Refusal { left: 0, until_poll: None });
    }

    pub fn feigns_full(&mut self, needs_polling: bool, checker: &Checker, qpn: u16) -> bool {
        // Hardware refuses a post only while its queue holds work, or on first contact with a peer.
        if self.refusal.is_none() && (self.backlog >= BUSY || !self.has_posted) {
            let next = OpIndex { n: self.last[0].n + 1, ..OpIndex::default() };
            let (share, may_last) =
                (if next.n <= EARLY { 0.25 } else { 0.05 }, needs_polling && !self.is_awaited);
            let drawn = self
                .strikes(next, Chaos::EAGAIN, share)
                .map(|mut dice| (1 + dice.below(3), dice.chance(0.5)));
            self.refusal = drawn
                // A strict endpoint refuses on first contact by itself, where AWS's provider does.
                .or_else(|| (self.backlog >= BUSY && self.explorer.refuses()).then_some((3, true)))
                .map(|(left, lasts)| Refusal { left, until_poll: (lasts && may_last).then(clock::now) });
        }
        let Some(Refusal { left, until_poll }) = &mut self.refusal else { return false };
        if *left == 0 && until_poll.is_some_and(|since| (clock::now() - since) > Duration::from_secs(2)) {
            checker.report(Misuse {
                operation: &"a post that gave -FI_EAGAIN",
                qpn: Some(qpn),
                posted: None,
                rule: "it has been retried for seconds with no read of the CQ, and progress is manual",
                remedy: "call fi_cq_read between retries",
            });
        }
        std::mem::replace(left, left.saturating_sub(1)) > 0 || until_poll.is_some()
    }

    fn note_post(&mut self, flags: WrFlags) {
        (self.refusal, self.has_posted) = (None, true);
        self.backlog = self.backlog.saturating_add(if flags.contains(WrFlags::SIGNALED) { BUSY } else { 1 });
    }

    pub fn index(&mut self, flags: WrFlags) -> OpIndex {
        if !flags.contains(WrFlags::CONTROL) {
            self.note_post(flags);
        }
        let last = &mut self.last[usize::from(flags.contains(WrFlags::CONTROL))];
        last.n += 1;
        *last
    }

    /// Adds the time that a slow host takes. Requests for other hosts do not wait for it.
    pub fn slow_down(
        &mut self,
        script: &mut FaultScript,
        index: OpIndex,
        dest: Addr,
        total: usize,
        now: Instant,
    ) {
        let is_dest = |host: u8| self.plan.host.of(dest.gid) == Some(self.plan.host.with_index(host));
        let Some((host, slow)) = self.plan.faults.slow_hosts.iter().find(|(host, _)| is_dest(*host)) else {
            return;
        };
        script.aside += slow.delay + slow.jitter.mul_f64(self.dice(index, Dice::JITTER).fraction());
        script.report_delay += slow.delay;
        if let Some(rate) = slow.rate {
            script.aside += occupy(self.host_busy_until.entry(*host).or_insert(now), total, rate, now);
        }
    }

    /// `addr` is where an RDMA starts at its target.
    pub fn script(
        &mut self,
        index: OpIndex,
        op: Op,
        flags: WrFlags,
        addr: u64,
        total: usize,
        now: Instant,
    ) -> FaultScript {
        let (faults, chosen) = (&self.plan.faults, self.chosen.take());
        let unit = Duration::from_micros(if index.n <= EARLY { 1000 } else { 100 });
        let mut script = FaultScript {
            gap: 2 * unit,
            in_line: faults.delay,
            report_delay: faults.delay,
            ..FaultScript::default()
        };
        let fails = match faults.fail.filter(|_| !index.is_control) {
            Some(Victims::Nth(nth)) => index.n - self.before == nth,
            Some(Victims::Share(share)) => self.dice(index, Dice::FAIL).chance(share),
            None => false,
        };
        // RDMA that needs no AH stands for what AWS's provider can emulate with sends.
        let is_missing = !flags.contains(WrFlags::NO_AH_CHECK)
            && ((op == Op::Write && faults.no_write) || (op == Op::Read && faults.no_read));
        if self.is_dead || is_missing || fails {
            let status = if self.is_dead {
                Status::QpInternalError
            } else if is_missing {
                Status::UnsupportedOp
            } else {
                faults.status.unwrap_or(Status::Unresponsive)
            };
            return FaultScript { fail: Some(status), ..FaultScript::default() };
        }
        if let Some(rate) = faults.rate {
            script.in_line += occupy(&mut self.busy_until, total, rate, now);
        }
        if !faults.jitter.is_zero() {
            script.aside += faults.jitter.mul_f64(self.dice(index, Dice::JITTER).fraction());
        }
        if faults.drop > 0.0 {
            let (mut dice, mut left) = (self.dice(index, Dice::DROP), self.profile.packets(total));
            while left > 0 {
                left = (0..left).filter(|_| dice.chance(faults.drop)).count();
                script.lost_packets += left;
                script.aside += RETRANSMISSION * u32::from(left > 0);
            }
        }
        if let Some(mut dice) = self.strikes(index, Chaos::STALL, 1.0) {
            let long = dice.chance(if index.n <= EARLY { 1.0 / 16.0 } else { 1.0 / 1024.0 });
            script.in_line += dice.about(Duration::from_micros(if long { 10_000 } else { 3 }));
            script.kinds.set(Chaos::STALL, long);
        }
        if let Some(mut dice) = self.strikes(index, Chaos::LATE, 0.4) {
            script.in_line += dice.about(unit);
            script.kinds |= Chaos::LATE;
        }
        if let Some(mut dice) = self.strikes(index, Chaos::RNR, 0.05).filter(|_| op == Op::Send) {
            script.aside += dice.about(unit);
            script.kinds |= Chaos::RNR;
        }
        script.yields = self.strikes(index, Chaos::REORDER, 0.4).map(|mut dice| dice.about(unit));
        script.report_yields = self.strikes(index, Chaos::COMPLETIONS, 0.3).map(|mut dice| dice.about(unit));
        if let Some(mut dice) = self.strikes(index, Chaos::SPLIT, 0.6).filter(|_| op != Op::Send) {
            script.fragments = dice.fragments(addr, total, grain(flags));
        }
        chosen.into_iter().for_each(|chosen| script.add(chosen, flags, addr, total));
        script
    }
}
