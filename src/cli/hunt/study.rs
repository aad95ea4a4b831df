//! From a run that has failed to the fewest faults that it takes, and proof that they replay.

use std::path::Path;
use std::time::{Duration, Instant};

use super::faults::{DEVICE_RDMA, list, unexplored};
use super::finding::{Finding, Operation};
use super::outcome::{Kind, Outcome, last};
use super::trial::{Runner, Trial};
use crate::cli::scratch::Scratch;
use crate::cli::{output, trace};
use crate::efa::findings::Entry;
use crate::efa::{Choice, Faults, LONG_HOLD};
use crate::error::{Context, Result};

/// How often a run is repeated. A seed does not replay the scheduler, so one run proves little.
const TRIES: usize = 3;
/// A run that takes longer is repeated only once.
const LONG_RUN: Duration = Duration::from_secs(5);
/// For a program that also fails by chance: how many failures in a row make faults worth keeping, and prove them.
const STREAKS: [usize; 2] = [3, 10];
/// The most runs that are spent on leaving out choices.
const SHRINKS: usize = 100;
/// The faults that change the order in which things happen.
const REORDERING: [&str; 4] = ["reorder", "split", "late", "completions"];

pub struct Study<'a> {
    pub runner: &'a mut Runner,
    pub finding: Finding,
    /// How long a run may take.
    pub limit: Duration,
    /// When narrowing has to stop.
    pub deadline: Option<Instant>,
    /// One failure has proved misleading.
    pub is_wary: bool,
}

/// With holds as long as their number allows, so that the scheduler matters little.
fn stretched(choices: &[Choice]) -> Vec<Choice> {
    let total: Duration = choices.iter().filter(|choice| choice.takes_time()).map(|choice| choice.hold).sum();
    let factor = (2 * LONG_HOLD).div_duration_f64(total).clamp(1.0, 1e6);
    let hold = |hold: Duration| hold.mul_f64(factor).min(LONG_HOLD).max(hold);
    choices.iter().map(|choice| Choice { hold: hold(choice.hold), ..choice.clone() }).collect()
}

impl Study<'_> {
    /// `trace` is where to leave one.
    pub fn run(mut self, trace: Option<&Path>) -> Result<Finding> {
        let first = (self.finding.trial.clone(), self.finding.outcome.clone());
        loop {
            if first.0.has_faults() {
                self.narrow()?;
            }
            if self.confirm()? {
                break;
            }
            (self.finding.trial, self.finding.outcome) = first.clone();
            if std::mem::replace(&mut self.is_wary, true) || !first.0.has_faults() || !self.has_time() {
                return Ok(Finding { is_flaky: true, ..self.finding });
            }
        }
        self.blame_strictness()?;
        if self.finding.trial.has_faults() || trace.is_some() {
            self.find_operations(trace)?;
        }
        Ok(self.finding)
    }

    fn tries(&self) -> usize {
        if self.finding.outcome.took > LONG_RUN && self.finding.outcome.status.is_some() { 1 } else { TRIES }
    }

    fn has_time(&self) -> bool {
        self.deadline.is_none_or(|deadline| Instant::now() < deadline)
    }

    /// Gives a run of so many that fails as the finding did.
    fn attempt(&mut self, trial: &Trial, tries: usize) -> Result<Option<Outcome>> {
        for _ in 0..tries {
            let outcome = self.runner.run(trial, self.limit)?;
            if self.finding.is_shown_by(&outcome) {
                return Ok(Some(outcome));
            }
            if outcome.status.is_none() {
                break;
            }
        }
        Ok(None)
    }

    /// Whether so many runs all fail as the finding did.
    fn always_fails(&mut self, trial: &Trial, runs: usize) -> Result<bool> {
        for _ in 0..runs {
            if self.attempt(trial, 1)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Makes these the finding's faults, if the program fails in the same way with them.
    fn adopt(&mut self, faults: &[String], choices: &[Choice], tries: usize) -> Result<bool> {
        if list(faults).parse::<Faults>().is_err() {
            return Ok(false);
        }
        let count = if choices.is_empty() {
            output::escape(&list(faults))
        } else {
            format!("{} operations", choices.len())
        };
        self.runner.progress.set_message(format!("trying {count}"));
        let mut trial =
            Trial { seed: self.finding.trial.seed, faults: faults.into(), choices: choices.into() };
        let Some(mut outcome) = self.attempt(&trial, tries)? else { return Ok(false) };
        if self.is_wary && !self.always_fails(&trial, STREAKS[0] - 1)? {
            return Ok(false);
        }
        // Those that the run never came to are not needed.
        trial.choices = if choices.is_empty() { Vec::new() } else { outcome.choices() };
        if self.finding.kind == Kind::Misuse {
            outcome.misuse = std::mem::take(&mut self.finding.outcome.misuse);
        }
        (self.finding.trial, self.finding.outcome) = (trial, outcome);
        Ok(true)
    }

    fn narrow(&mut self) -> Result<()> {
        let (others, choices, tries) =
            (unexplored(&self.finding.trial.faults), self.finding.outcome.choices(), self.tries());
        if self.adopt(&[], &[], if others == [DEVICE_RDMA] { 1 } else { tries })? {
            return Ok(());
        }
        if (others != self.finding.trial.faults || !choices.is_empty())
            && (others.is_empty() || !self.adopt(&others, &[], tries)?)
        {
            if !(self.adopt(&others, &stretched(&choices), tries)? || self.adopt(&others, &choices, tries)?) {
                return Ok(());
            }
            self.shrink_choices()?;
        }
        self.narrow_faults()
    }

    /// Delta debugging. Late choices are tried first, since a program stops soon after the one that matters.
    fn shrink_choices(&mut self) -> Result<()> {
        let (faults, mut parts, mut runs) = (self.finding.trial.faults.clone(), 2, 0);
        'smaller: while self.finding.trial.choices.len() >= 2 {
            let all = self.finding.trial.choices.clone();
            let pieces = Vec::from_iter(all.rchunks(all.len().div_ceil(parts)));
            let without = |piece: &&[Choice]| {
                Vec::from_iter(all.iter().filter(|choice| !piece.contains(choice)).cloned())
            };
            let rests = pieces.iter().rev().map(without).filter(|_| pieces.len() > 2);
            for (index, fewer) in pieces.iter().map(|piece| piece.to_vec()).chain(rests).enumerate() {
                runs += 1;
                if runs > SHRINKS || !self.has_time() {
                    return Ok(());
                }
                if self.adopt(&faults, &stretched(&fewer), 1)? {
                    parts = if index < pieces.len() { 2 } else { 2.max(parts - 1) };
                    continue 'smaller;
                }
            }
            if parts >= all.len() {
                break;
            }
            parts = all.len().min(2 * parts);
        }
        Ok(())
    }

    /// Tries each fault alone, which is quick and usually enough, and then leaves out one at a time.
    fn narrow_faults(&mut self) -> Result<()> {
        let (Trial { faults: all, choices, .. }, tries) = (self.finding.trial.clone(), self.tries());
        if all == [DEVICE_RDMA] {
            return Ok(());
        }
        let none = (!choices.is_empty() && !all.is_empty()).then_some(&[][..]);
        for few in none.into_iter().chain(all.chunks(1).filter(|_| all.len() > 1)) {
            if !self.has_time() || self.adopt(few, &choices, tries)? {
                return Ok(());
            }
        }
        // From the end, so that status= goes before the fail= that it depends on.
        for spare in all.iter().rev() {
            if self.finding.trial.faults.len() > 2 && self.has_time() {
                let rest =
                    Vec::from_iter(self.finding.trial.faults.iter().filter(|kind| *kind != spare).cloned());
                self.adopt(&rest, &choices, tries)?;
            }
        }
        Ok(())
    }

    /// Whether its faults are the cause: it fails in most runs with them and in none without, or in all of many.
    fn confirm(&mut self) -> Result<bool> {
        self.runner.progress.set_message("replaying");
        let (trial, mut failed, mut runs) = (self.finding.trial.clone(), 0, 0);
        if self.is_wary {
            let is_sure = self.always_fails(&trial, STREAKS[1])?;
            self.finding.replays = is_sure.then_some((STREAKS[1], STREAKS[1]));
            return Ok(is_sure);
        }
        let tries =
            if self.finding.outcome.status.is_none() && self.limit > LONG_RUN { 1 } else { self.tries() };
        while runs < tries || (failed < runs && runs < 2 * TRIES) {
            failed += usize::from(self.attempt(&trial, 1)?.is_some());
            runs += 1;
        }
        self.finding.replays = Some((failed, runs));
        let is_chance =
            trial.has_faults() && self.attempt(&Trial::without_faults(trial.seed), self.tries())?.is_some();
        Ok(3 * failed >= 2 * runs && !is_chance)
    }

    /// For a program that fails with no faults: finds out whether it passes where softefa is kinder than EFA.
    fn blame_strictness(&mut self) -> Result<()> {
        let Self { runner, finding, limit, .. } = self;
        if finding.is_broken_anyway() && runner.settings.strict && !runner.settings.verbs {
            runner.progress.set_message("again, without --strict");
            runner.settings.strict = false;
            let outcome = runner.run(&finding.trial, *limit);
            runner.settings.strict = true;
            let Outcome { status, misuse, .. } = outcome?;
            finding.needs_strict = status.is_some_and(|status| status.success());
            // What only that run reports is the likely cause.
            finding.outcome.misuse = misuse;
        }
        Ok(())
    }

    /// Choices come with their stacks. For other faults there is only the trace.
    fn find_operations(&mut self, keep: Option<&Path>) -> Result<()> {
        self.runner.progress.set_message("tracing");
        let (trial, scratch) = (self.finding.trial.clone(), Scratch::new()?);
        let own = scratch.0.join("trace.json");
        let path = keep.or(trial.choices.is_empty().then_some(&*own));
        for _ in 0..self.tries() {
            let outcome = self.runner.run_in_detail(&trial, self.limit, path)?;
            let is_alike = self.finding.is_shown_by(&outcome);
            self.finding.operations = match path {
                Some(path) if trial.choices.is_empty() && is_alike => traced(path)?,
                _ => last(outcome.chosen().filter(|_| !trial.choices.is_empty()).map(|(choice, entry)| {
                    Operation {
                        fault: choice.word(),
                        entry: Entry { text: format!("{} {}", entry.text, choice.effect()), ..entry.clone() },
                    }
                })),
            };
            if is_alike || (path.is_none() && self.finding.operations.len() >= trial.choices.len()) {
                break;
            }
        }
        keep.map_or(Ok(()), trace::finish)
    }
}

/// The last events that changed an order, or if there are none, the last of any fault.
fn traced(path: &Path) -> Result<Vec<Operation>> {
    let (mut reordered, mut others) = (Vec::new(), Vec::new());
    for event in trace::events(path).context("cannot read the trace")? {
        let event = event.context("cannot read the trace")?;
        let (Some(fault), Some(text)) = (event["args"]["fault"].as_str(), event["args"]["what"].as_str())
        else {
            continue;
        };
        let [pid, qp] = ["pid", "tid"].map(|field| event[field].as_u64().unwrap_or_default());
        let entry = Entry { pid: pid as u32, qp: Some(qp as u16), text: text.into(), ..Entry::default() };
        let kept = if REORDERING.contains(&fault) { &mut reordered } else { &mut others };
        *kept = last(kept.drain(..).chain([Operation { fault: fault.into(), entry }]));
    }
    Ok(if reordered.is_empty() { others } else { reordered })
}
