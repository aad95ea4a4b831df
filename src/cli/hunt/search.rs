//! Trying one seed after another, and gathering what fails by its cause.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::args::Args;
use super::faults::{DEVICE_RDMA, unexplored};
use super::files;
use super::finding::Finding;
use super::outcome::{Kind, Outcome, cause_of};
use super::report::Summary;
use super::study::Study;
use super::trial::{Runner, Trial};
use crate::cli::output;
use crate::error::Result;

/// More than a run's holds and pauses add up to.
const SLACK: Duration = Duration::from_secs(4);

pub struct Search<'a> {
    args: &'a Args,
    faults: Vec<String>,
    deadline: Option<Instant>,
    /// How long a run took with no faults, if it ended.
    usual: Option<Duration>,
    findings: Vec<Finding>,
    runner: Runner,
}

impl<'a> Search<'a> {
    pub fn new(args: &'a Args, runner: Runner, faults: Vec<String>) -> Self {
        let deadline = args.budget.map(|budget| Instant::now() + budget);
        Self { args, faults, deadline, usual: None, findings: Vec::new(), runner }
    }

    pub fn run(mut self, mut seeds: RangeInclusive<u64>) -> Result<Summary> {
        self.runner.progress.set_message("first, with no faults");
        let first = *seeds.start();
        let trial = Trial::without_faults(first);
        let outcome = self.runner.run(&trial, self.args.timeout)?;
        let (has_traffic, mut usual) = (outcome.has_traffic, outcome.status.map(|_| outcome.took));
        let misuse = Vec::from_iter(outcome.misuse.iter().map(cause_of));
        self.consider(trial.clone(), outcome)?;
        if !misuse.is_empty() && !self.is_done() {
            // It would hide any other failure, unless it makes the program fail by itself.
            self.runner.suppressions.reported = misuse;
            let again = self.runner.run(&trial, self.args.timeout)?;
            match again.kind() {
                None => usual = Some(again.took),
                Some(_) => self.runner.suppressions.reported.clear(),
            }
        }
        ensure!(
            has_traffic || self.findings.iter().any(|finding| !finding.is_suppressed),
            libc::ENOMSG,
            "the program sent nothing through softefa, so no fault can reach it; does it choose another provider?"
        );
        self.usual = usual;

        let (mut tried, mut passed, mut last_passes) = (0, 0, Vec::new());

        while !seeds.is_empty()
            && !self.is_done()
            && (tried == 0 || self.deadline.is_none_or(|end| Instant::now() < end))
        {
            self.runner.progress.set_message("");
            let choices = |seed| if seed % 2 == 0 { last_passes.clone() } else { Vec::new() };
            let trial = |seed| Trial { seed, faults: self.faults.clone(), choices: choices(seed) };
            let trials = Vec::from_iter(seeds.by_ref().take(self.args.jobs).map(trial));
            for (outcome, trial) in
                self.runner.run_together(&trials, self.args.timeout)?.into_iter().zip(trials)
            {
                last_passes = outcome.last_passes();
                if !self.is_done() {
                    (tried, passed) = (tried + 1, passed + u64::from(outcome.kind().is_none()));
                    self.consider(trial, outcome)?;
                    self.runner.progress.inc(1);
                }
            }
        }
        self.findings.retain(|finding| !finding.is_suppressed);
        let has_suppressed = self.runner.suppressions.has_matched.get();
        Ok(Summary { first, tried, passed, has_suppressed, findings: self.findings })
    }

    fn is_done(&self) -> bool {
        let ends_it = |finding: &Finding| {
            !self.args.keep_going || (finding.is_broken_anyway() && !finding.is_flaky) || finding.needs_strict
        };
        self.findings.iter().any(|finding| !finding.is_suppressed && ends_it(finding))
    }

    /// How long a run may take before it has surely hung. Only the cost of `explore` is known.
    fn patience(&self) -> Option<Duration> {
        self.usual
            .filter(|_| unexplored(&self.faults).iter().all(|fault| fault == DEVICE_RDMA))
            .map(|usual| 4 * usual + SLACK)
    }

    fn consider(&mut self, trial: Trial, outcome: Outcome) -> Result<()> {
        let may_be_slow = self.patience().is_none_or(|patience| self.args.timeout < 2 * patience);
        match outcome.kind() {
            None => Ok(()),
            Some(Kind::Misuse) if self.args.keep_going => outcome.misuse.iter().try_for_each(|misuse| {
                let outcome = Outcome { misuse: vec![misuse.clone()], ..outcome.clone() };
                self.add(Finding::new(Kind::Misuse, trial.clone(), outcome))
            }),
            Some(Kind::Hang) if outcome.was_moving() && may_be_slow => {
                self.add(Finding::new(Kind::Slow, trial, outcome))
            }
            Some(kind) => self.add(Finding::new(kind, trial, outcome)),
        }
    }

    fn add(&mut self, mut finding: Finding) -> Result<()> {
        let seed = finding.trial.seed;
        let limit = self.patience().unwrap_or(self.args.timeout).min(self.args.timeout);
        // A failure that came just within the timeout would otherwise look flaky.
        let limit =
            if finding.kind == Kind::Hang { limit } else { self.args.timeout.max(3 * finding.outcome.took) };
        let mut known = self.explain(&mut finding, limit)?;
        let trace =
            self.args.out.as_ref().map(|out| out.join(format!(".softefa-{}.trace.json", std::process::id())));
        if known.is_none() && finding.kind != Kind::Slow {
            if finding.trial.has_faults() {
                // Printed now, since the rest may take several timeouts and be interrupted.
                let note = || output::note(format_args!("seed {seed} fails; narrowing down the faults"));
                self.runner.progress.suspend(note);
            }
            finding =
                Study { runner: &mut self.runner, finding, limit, deadline: self.deadline, is_wary: false }
                    .run(trace.as_deref())?;
            known = self.findings.iter().position(|known| known.cause() == finding.cause());
        }
        if let Some(Finding { seeds, .. }) = known.map(|known| &mut self.findings[known]) {
            seeds.extend((seeds.last() != Some(&seed)).then_some(seed));
        } else {
            finding.is_suppressed =
                self.runner.suppressions.cover(finding.kind, &finding.evidence(self.args));
            if !finding.is_suppressed {
                files::save(&mut finding, self.args, &self.runner.settings, trace.as_deref())
                    .unwrap_or_else(output::note);
            }
            self.findings.push(finding);
        }
        let _ = trace.map(std::fs::remove_file);
        Ok(())
    }

    /// The earlier finding that is the cause of this one, if that can be told with no study. If the program fails
    /// even when the known call sites are spared, `finding` becomes that failure.
    fn explain(&mut self, finding: &mut Finding, limit: Duration) -> Result<Option<usize>> {
        if matches!(finding.kind, Kind::Misuse | Kind::Slow) {
            return Ok(self.findings.iter().position(|known| known.cause() == finding.cause()));
        }
        let sites = Vec::from_iter(self.findings.iter().map(Finding::sites));
        let is_known = |site: &u64| sites.iter().any(|known| known.contains(site));
        let met = Vec::from_iter(finding.outcome.chosen().map(|(_, entry)| entry.site).filter(is_known));
        let Some(likely) = met.last().and_then(|site| sites.iter().position(|known| known.contains(site)))
        else {
            return Ok(None);
        };
        let choices = finding
            .outcome
            .chosen()
            .filter(|(_, entry)| !is_known(&entry.site))
            .map(|(choice, _)| choice.clone());
        let trial =
            Trial { seed: finding.trial.seed, faults: unexplored(&self.faults), choices: choices.collect() };
        let outcome = self.runner.run(&trial, limit)?;
        if !finding.is_shown_by(&outcome) {
            return Ok(Some(likely));
        }
        (finding.trial, finding.outcome) = (trial, outcome);
        Ok(None)
    }
}
