//! `softefa hunt`: looks for a seed at which a program fails, and for the fewest faults that it takes.

mod args;
mod faults;
mod report;
mod trial;

use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::launch::{self, Launcher};
use super::output;
use super::supervisor::Supervisor;
use crate::efa::Faults;
use crate::error::Result;
use crate::settings::{Check, Settings};
pub use args::Args;
use faults::{kinds, list};
use report::Finding;
use trial::{Kind, Outcome, Trials};

/// How often a run is repeated. A seed does not replay the scheduler, so one run proves little.
const TRIES: usize = 3;

pub fn run(args: Args, json: bool) -> ExitCode {
    ExitCode::from(hunt(args, json).unwrap_or_else(|error| {
        output::note(error);
        2
    }))
}

fn hunt(mut args: Args, json: bool) -> Result<u8> {
    launch::find_program(&args.program[0])?;
    let inherited = args.options.settings()?;
    let check = if inherited.check == Check::Off { Check::Report } else { inherited.check };
    // AWS's own provider needs no such setting.
    let is_told = args.options.strict.is_some()
        || std::env::var_os("FI_SOFTEFA_STRICT").is_some_and(|value| !value.is_empty());
    let strict = if is_told || inherited.verbs { inherited.strict } else { true };
    args.options.strict = args.options.strict.or(strict.then_some(true));
    let settings = Settings { check: *args.options.check.get_or_insert(check), strict, ..inherited };
    let faults = kinds(if settings.faults.trim().is_empty() { "chaos" } else { &settings.faults });
    let first = settings.seed.unwrap_or(1);
    let last =
        first.checked_add(args.seeds - 1).ok_or_else(|| err!(libc::ERANGE, "the last seed is too large"))?;

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} seeds, {elapsed}  {wide_msg}");
    let mut trials = Trials {
        launcher: Launcher::new(&settings)?,
        settings,
        program: args.program.clone(),
        timeout: args.timeout,
        progress: ProgressBar::new(args.seeds)
            .with_style(style.expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear),
        supervisor: Supervisor::new()?,
    };
    let finding = trials.search(&faults, first..=last)?;
    let passed = trials.progress.position();
    drop(trials);

    // A closed pipe must not change the exit status.
    let printed = match &finding {
        Some(finding) => finding.print(&args, passed, json),
        None => report::print_clean(first..=last, json),
    };
    printed.or_else(|error| if error.errno == libc::EPIPE { Ok(()) } else { Err(error) })?;
    Ok(finding.map_or(0, |finding| if finding.is_broken_anyway() { 3 } else { 1 }))
}

impl Trials {
    fn search(&mut self, faults: &[String], seeds: std::ops::RangeInclusive<u64>) -> Result<Option<Finding>> {
        self.progress.set_message("first, with no faults");
        let first = *seeds.start();
        let outcome = self.run(&[], first)?;
        if let Some(kind) = outcome.kind() {
            return self.blame_strictness(Finding::new(kind, outcome, first, &[])).map(Some);
        }
        // The count misses a program that makes network namespaces of its own.
        ensure!(
            outcome.has_traffic || self.run_traced(&[], first)?.1.operations > 0,
            libc::ENOMSG,
            "the program sent nothing through softefa, so no fault can reach it; does it choose another provider?"
        );
        self.progress.set_message("");
        for seed in seeds {
            let outcome = self.run(faults, seed)?;
            if let Some(kind) = outcome.kind() {
                return self.study(Finding::new(kind, outcome, seed, faults)).map(Some);
            }
            self.progress.inc(1);
        }
        Ok(None)
    }

    /// For a program that fails with no faults: finds out whether it passes where softefa is kinder than EFA.
    fn blame_strictness(&mut self, mut finding: Finding) -> Result<Finding> {
        if finding.is_broken_anyway() && self.settings.strict && !self.settings.verbs {
            self.progress.set_message("again, without --strict");
            self.settings.strict = false;
            let outcome = self.run(&[], finding.seed);
            self.settings.strict = true;
            let Outcome { status, misuse, .. } = outcome?;
            finding.needs_strict = status.is_some_and(|status| status.success());
            // What only that run reports is the likely cause.
            finding.outcome.misuse = misuse;
        }
        Ok(finding)
    }

    fn study(&mut self, mut finding: Finding) -> Result<Finding> {
        // Printed now, since the rest may take several timeouts and be interrupted.
        let (seed, kind) = (finding.seed, finding.kind);
        self.progress.suspend(|| output::note(format_args!("seed {seed} fails; narrowing down the faults")));
        self.narrow(&mut finding)?;
        let mut finding = self.blame_strictness(finding)?;

        self.progress.set_message("replaying");
        let tries = if kind == Kind::Hang { 1 } else { TRIES };
        let mut failed = 0;
        for _ in 0..tries {
            failed += usize::from(self.run(&finding.faults, seed)?.kind() == Some(kind));
        }
        finding.replays = Some((failed, tries));

        self.progress.set_message("tracing");
        for _ in 0..if finding.faults.is_empty() { 0 } else { TRIES } {
            let (outcome, traced) = self.run_traced(&finding.faults, seed)?;
            if outcome.kind() == Some(kind) {
                (finding.outcome, finding.events) = (outcome, traced.faults);
                break;
            }
        }
        Ok(finding)
    }

    /// Tries no fault and each one alone, which is quick and usually enough, and then leaves out one at a time.
    fn narrow(&mut self, finding: &mut Finding) -> Result<()> {
        let all = finding.faults.clone();
        let singles = all.iter().filter(|_| all.len() > 1).map(|kind| vec![kind.clone()]);
        for few in [vec![]].into_iter().chain(singles) {
            if self.adopt(finding, few)? {
                return Ok(());
            }
        }
        // From the end, so that status= goes before the fail= that it depends on.
        for spare in all.iter().rev() {
            if finding.faults.len() > 2 {
                let rest = finding.faults.iter().filter(|kind| *kind != spare).cloned().collect();
                self.adopt(finding, rest)?;
            }
        }
        Ok(())
    }

    /// Makes these the finding's faults, if the program fails in the same way with them.
    fn adopt(&mut self, finding: &mut Finding, faults: Vec<String>) -> Result<bool> {
        if list(&faults).parse::<Faults>().is_err() {
            return Ok(false);
        }
        self.progress.set_message(format!("trying {}", output::escape(&list(&faults))));
        for _ in 0..TRIES {
            let outcome = self.run(&faults, finding.seed)?;
            match outcome.kind() {
                Some(kind) if kind == finding.kind => {
                    (finding.faults, finding.outcome) = (faults, outcome);
                    return Ok(true);
                }
                Some(Kind::Hang) => break,
                _ => {}
            }
        }
        Ok(false)
    }
}
