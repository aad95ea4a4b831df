//! Chooses the few operations of one queue pair that `explore` and `errors` act on, or takes them from a replay file.
//!
//! The less a call site has been used, the likelier its operation is chosen, however late in the run. Kinds take
//! turns from seed to seed, so that a few seeds try each kind on each such operation, and from one operation to the
//! next, so that two neighbours are not held alike.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use rustc_hash::FxBuildHasher;

use super::dice::Dice;
use crate::os::clock;
use crate::os::fork::PerProcess;
use crate::os::rank::Rank;
use crate::sim::choice::{Choice, Kinds};
use crate::sim::findings::{self, Event};
use crate::sim::posted::Posted;
use crate::sim::work::SendWr;

/// Each has a kind for a request and one for a receive. Their number is prime, so that any stride visits all.
const TURNS: [Kinds; 5] = [
    Kinds::REORDER.union(Kinds::RECEIVES),
    Kinds::SPLIT.union(Kinds::TORN),
    Kinds::COMPLETIONS.union(Kinds::RNR),
    Kinds::TWICE,
    Kinds::empty(),
];
/// So many first uses of a call site are always chosen. After that the chance falls in proportion.
const FIRST_USES: u64 = 3;
/// A job's holds may add up to this, and to a share of the time that it has run.
const ALLOWANCE: Duration = Duration::from_millis(600);
const SHARE: u32 = 3;
const HOLDS: [Duration; 2] = [Duration::from_micros(100), Duration::from_millis(30)];
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Counts {
    /// When the first hold began, and the sum of all.
    held: Mutex<Option<(Instant, Duration)>>,
    /// The operations that `errors` might have chosen.
    candidates: AtomicU32,
}

static COUNTS: PerProcess<Counts> = PerProcess::new();

/// A part of what is left of this rank's time for holds. A long one shows more on a busy machine.
fn hold(kind: Kinds, uses: u64) -> Duration {
    let (mut held, now) = (COUNTS.get().held.lock(), clock::now());
    let (since, spent) = held.get_or_insert((now, Duration::ZERO));
    // In a large job, holds overlap.
    let own = (ALLOWANCE + (now - *since) / SHARE) / Rank::own().count.clamp(2, 8) as u32;
    let hold =
        (own.saturating_sub(*spent) / if uses <= FIRST_USES { 8 } else { 32 }).clamp(HOLDS[0], HOLDS[1]);
    *spent += if kind == Kinds::SPLIT { 2 * hold } else { hold };
    hold
}

#[derive(Default)]
pub struct Explorer {
    kinds: Kinds,
    seed: u64,
    /// Makes each rank's dice its own.
    rank: u64,
    endpoint: u64,
    qpn: u16,
    replayed: BTreeMap<(u64, Kinds), Duration>,
    requests: u64,
    /// How often the last request's call site had been used.
    last_uses: u64,
    receives: u64,
}

impl Explorer {
    /// `replayed` are the choices for this process.
    pub fn new(endpoint: u64, qpn: u16, replayed: &[Choice]) -> Self {
        let own = replayed.iter().filter(|choice| choice.endpoint == endpoint);
        let replayed = own.map(|choice| ((choice.n, choice.kind), choice.hold)).collect();
        Self { endpoint, qpn, replayed, ..Self::default() }
    }

    pub fn follow(&mut self, kinds: Kinds, seed: u64) {
        (self.kinds, self.seed) = (kinds, seed);
        if !kinds.is_empty() {
            let name = &Rank::own().name;
            // A server and a client that are started apart are each the first of a job.
            let arguments = Vec::from_iter(std::env::args_os().skip(1).filter(|_| name == Rank::FIRST));
            self.rank = FxBuildHasher.hash_one((name, arguments));
        }
    }

    pub fn is_on(&self) -> bool {
        !self.kinds.is_empty() || !self.replayed.is_empty()
    }

    fn dice(&self, seed: u64, n: u64, stream: u64) -> Dice {
        Dice::new([seed, self.endpoint, 0, n, self.rank, stream])
    }

    /// Whether the next request is to be refused at first.
    pub fn refuses(&mut self) -> bool {
        let (n, Some(posted)) = (self.requests + 1, Posted::current()) else { return false };
        let is_drawn = self.kinds.contains(Kinds::EAGAIN)
            && self.dice(self.seed, n, Dice::REFUSALS).chance(1.0 / (posted.site.uses() + 3) as f64);
        let refuses = is_drawn || self.replayed.contains_key(&(n, Kinds::EAGAIN));
        refuses.then(|| self.record(n, (Kinds::EAGAIN, Duration::ZERO), &posted)).is_some()
    }

    /// Counts a request, and may give one of the `offered` kinds with its hold. It carries out a pause or a kill itself.
    pub fn request(&mut self, offered: Kinds, wr: &SendWr) -> Option<(Kinds, Duration)> {
        self.requests += 1;
        let posted = Posted::current().unwrap_or_else(|| Posted::work(Some(wr.op), wr.local, 0));
        let uses = posted.site.count_use();
        if std::mem::replace(&mut self.last_uses, uses) > FIRST_USES
            && uses == 1
            && self.kinds.contains(Kinds::REORDER)
        {
            // A program may forget to wait for a loop's last pass, which could not be told from the others when it came.
            let choice = self.choice(self.requests - 1, (Kinds::REORDER, HOLDS[1]));
            findings::write(Event::LastPass(choice), None, "", None);
        }
        match self.choose(self.requests, uses, offered, &posted)? {
            (Kinds::PAUSE, hold) => clock::sleep(hold),
            (Kinds::KILL, _) => super::active::kill_process(),
            chosen => return Some(chosen),
        }
        None
    }

    /// Counts a receive, and may give one of the `offered` kinds with its hold.
    pub fn receive(&mut self, offered: Kinds, posted: &Posted) -> Option<(Kinds, Duration)> {
        self.receives += 1;
        self.choose(self.receives, posted.site.count_use(), offered, posted)
    }

    fn choose(&self, n: u64, uses: u64, offered: Kinds, posted: &Posted) -> Option<(Kinds, Duration)> {
        let mut listed = self.replayed.range((n, Kinds::empty())..=(n, Kinds::all()));
        let listed = listed.find_map(|((_, kind), hold)| offered.contains(*kind).then_some((*kind, *hold)));
        let offered = offered & self.kinds;
        let chosen =
            listed.or_else(|| self.draw_error(offered, uses)).or_else(|| self.draw(n, offered, uses))?;
        self.record(n, chosen, posted);
        Some(chosen)
    }

    fn draw(&self, n: u64, offered: Kinds, uses: u64) -> Option<(Kinds, Duration)> {
        if offered.is_empty()
            || !self.dice(self.seed, n, Dice::EXPLORE).chance(FIRST_USES as f64 / uses as f64)
        {
            return None;
        }
        let count = TURNS.len() as u64;
        let mut round = self.dice(self.seed / count, 0, Dice::TURNS);
        let (start, stride) = (round.below(TURNS.len()) as u64, 1 + round.below(TURNS.len() - 1) as u64);
        let kind = TURNS[((self.seed % count + start + n % count * stride) % count) as usize] & offered;
        (!kind.is_empty()).then(|| (kind, hold(kind, uses)))
    }

    /// The seed names one kind, one rank, and one of that rank's operations that is the first, second, fourth or
    /// any such from its call site.
    fn draw_error(&self, offered: Kinds, uses: u64) -> Option<(Kinds, Duration)> {
        let kinds = offered & Kinds::ERRORS;
        let count = u64::from(kinds.bits().count_ones());
        if count == 0 || !uses.is_power_of_two() || self.seed / count % Rank::own().count != Rank::own().index
        {
            return None;
        }
        let mut dice = Dice::new([self.seed, 0, 0, 0, 0, Dice::ERRORS]);
        let within = [1, 2, 3, 4, 8, 16, 64, 256][dice.below(8)];
        let is_victim =
            COUNTS.get().candidates.fetch_add(1, Ordering::Relaxed) as usize == dice.below(within);
        kinds.iter().nth((self.seed % count) as usize).filter(|_| is_victim).map(|kind| (kind, PAUSE))
    }

    fn choice(&self, n: u64, (kind, hold): (Kinds, Duration)) -> Choice {
        Choice { rank: Rank::own().name.clone(), endpoint: self.endpoint, n, kind, hold }
    }

    #[cold]
    fn record(&self, n: u64, chosen: (Kinds, Duration), posted: &Posted) {
        if findings::is_on() {
            findings::write(Event::Choice(self.choice(n, chosen)), Some(self.qpn), posted, Some(posted.site));
        }
    }
}
