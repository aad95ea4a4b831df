//! `softefa hunt`: looks for a seed at which a program fails, and for the fewest faults that it takes.

mod report;
mod trial;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::launch::{self, Launcher, Options};
use super::supervisor::Supervisor;
use super::{host, output};
use crate::efa::{Chaos, Faults};
use crate::error::Result;
use crate::settings::{self, Check, Settings};
use report::Finding;
use trial::{Kind, Trials};

/// The scheduler does not replay, so one run proves little.
const TRIES: usize = 3;

#[derive(clap::Args)]
#[command(mut_arg("faults", |arg| arg.help("Faults to inject [default: chaos]")))]
#[command(mut_arg("seed", |arg| arg.help("The first seed [default: 1]")))]
#[command(mut_arg("check", |arg| arg.help("The misuse checker: on, off or abort [default: on]")))]
#[command(after_help = "Example:
  softefa hunt --seeds 50 -- mpirun -n 2 ./app

Exit status: 0 every seed passed, 1 a finding, 2 the hunt could not run, 3 the program fails or
hangs even with no faults.")]
pub struct Args {
    /// How many seeds to try
    #[arg(long, value_name = "N", default_value = "100")]
    #[arg(value_parser = |text: &str| settings::number(text.trim(), 1..=u64::from(u32::MAX)))]
    seeds: u64,
    /// How long one run may take before it counts as a hang
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = super::time)]
    timeout: Duration,
    #[command(flatten)]
    options: Options,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
}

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
    let settings = Settings { check: *args.options.check.get_or_insert(check), ..inherited };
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

    // A reader that has gone must not change the verdict.
    let printed = match &finding {
        Some(finding) => finding.print(&args, passed, json),
        None => report::print_clean(first..=last, json),
    };
    printed.or_else(|error| if error.errno == libc::EPIPE { Ok(()) } else { Err(error) })?;
    Ok(finding.map_or(0, |finding| if finding.is_broken_anyway() { 3 } else { 1 }))
}

/// The items of a list, with chaos taken apart.
fn kinds(list: &str) -> Vec<String> {
    let mut kinds = Vec::new();
    for item in Faults::items(list) {
        let parts = match item.to_lowercase().as_str() {
            "chaos" => Chaos::all().words().collect(),
            "none" => {
                kinds.clear();
                continue;
            }
            _ => vec![item],
        };
        kinds.retain(|kind| !parts.contains(kind));
        kinds.extend(parts);
    }
    kinds
}

/// The other way round.
fn list(kinds: &[String]) -> String {
    match kinds {
        [] => "none".into(),
        _ if Chaos::all().words().eq(kinds.iter().cloned()) => "chaos".into(),
        _ => kinds.join(","),
    }
}

impl Trials {
    fn search(&mut self, faults: &[String], seeds: std::ops::RangeInclusive<u64>) -> Result<Option<Finding>> {
        self.progress.set_message("first, with no faults");
        let (first, before) = (*seeds.start(), host::total("tx_pkts")?);
        let outcome = self.run(&[], first)?;
        if let Some(kind) = outcome.kind() {
            return Ok(Some(Finding {
                kind,
                outcome,
                seed: first,
                faults: vec![],
                replays: None,
                events: vec![],
            }));
        }
        // The counters miss a program that makes network namespaces of its own.
        ensure!(
            host::total("tx_pkts")? != before || self.run_traced(&[], first)?.1.operations > 0,
            libc::ENOMSG,
            "the program sent nothing through softefa, so no fault can reach it; does it choose another provider?"
        );
        self.progress.set_message("");
        for seed in seeds {
            let outcome = self.run(faults, seed)?;
            if let Some(kind) = outcome.kind() {
                let finding =
                    Finding { kind, outcome, seed, faults: faults.into(), replays: None, events: vec![] };
                return self.study(finding).map(Some);
            }
            self.progress.inc(1);
        }
        Ok(None)
    }

    fn study(&mut self, mut finding: Finding) -> Result<Finding> {
        // Said now, since the rest may take several timeouts and be interrupted.
        let (seed, kind) = (finding.seed, finding.kind);
        self.progress.suspend(|| output::note(format_args!("seed {seed} fails; narrowing down the faults")));
        self.narrow(&mut finding)?;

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_means_the_same_when_taken_apart() {
        for typed in
            ["Chaos", "split, chaos delay = 5 us", "drop=1%,none,late", "delay=1us,delay=2us,delay=1us"]
        {
            assert_eq!(list(&kinds(typed)).parse::<Faults>(), typed.parse(), "{typed}");
        }
        assert_eq!(kinds("chaos").len(), Chaos::all().words().count());
    }
}
