//! One run of the hunted program, and how it went.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use serde_json::Value;

use super::faults::list;
use crate::cli::launch::{Launcher, job_name};
use crate::cli::supervisor::{Run, Supervisor};
use crate::cli::trace;
use crate::efa::JobTraffic;
use crate::error::{Context, Result};
use crate::os::sys;
use crate::settings::Settings;

/// How the checker's lines start. A launcher may put the rank before it.
const MISUSE: &str = "softefa: misuse: ";
/// Misuse often leads to a hang, which need not be sat out.
const AFTER_MISUSE: Duration = Duration::from_secs(1);
/// How many reports, lines of output and faulted operations are kept.
const KEPT: usize = 10;
/// The faults that change the order in which things happen.
const REORDERING: [&str; 4] = ["reorder", "split", "late", "completions"];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Misuse,
    Hang,
    /// An exit status other than 0, or a signal.
    Failure,
}

#[derive(Default)]
pub struct Outcome {
    /// `None` if it had to be stopped.
    pub status: Option<ExitStatus>,
    /// The checker's first reports.
    pub misuse: Vec<String>,
    /// The last of its other lines.
    pub output: VecDeque<String>,
    /// It is known to have used softefa.
    pub has_traffic: bool,
}

impl Outcome {
    /// `None` if it passed.
    pub fn kind(&self) -> Option<Kind> {
        match self.status {
            _ if !self.misuse.is_empty() => Some(Kind::Misuse),
            None => Some(Kind::Hang),
            Some(status) => (!status.success()).then_some(Kind::Failure),
        }
    }

    fn take_lines(&mut self, run: &mut Run) {
        for line in run.lines.drain(..).filter(|line| !line.is_empty()) {
            match line.split_once(MISUSE) {
                Some((_, report)) if self.misuse.len() < KEPT => self.misuse.push(report.into()),
                Some(_) => {}
                None => keep_last(&mut self.output, line),
            }
        }
    }
}

fn keep_last<T>(kept: &mut VecDeque<T>, item: T) {
    if kept.len() == KEPT {
        kept.pop_front();
    }
    kept.push_back(item);
}

/// What a run's trace shows.
#[derive(Default)]
pub struct Traced {
    pub operations: u64,
    /// The last events that changed an order, or if there are none, the last of any fault.
    pub faults: Vec<Value>,
}

/// A private directory, which goes with all that is in it.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

pub struct Trials {
    pub launcher: Launcher,
    pub settings: Settings,
    pub program: Vec<OsString>,
    pub timeout: Duration,
    pub progress: ProgressBar,
    /// Dropped last, since that may end the process.
    pub supervisor: Supervisor,
}

impl Trials {
    pub fn run(&mut self, faults: &[String], seed: u64) -> Result<Outcome> {
        self.run_with(faults, seed, None)
    }

    fn run_with(&mut self, faults: &[String], seed: u64, trace: Option<PathBuf>) -> Result<Outcome> {
        let job = job_name(&self.settings, &self.program[0]);
        let traffic = JobTraffic::count(&job);
        let settings =
            Settings { faults: list(faults), seed: Some(seed), trace, job, ..self.settings.clone() };
        self.supervisor.start(self.launcher.command(&settings, &self.program))?;
        let (mut outcome, mut deadline) = (Outcome::default(), Instant::now() + self.timeout);
        while outcome.status.is_none() && Instant::now() < deadline {
            self.progress.tick();
            self.supervisor.step()?;
            outcome.take_lines(&mut self.supervisor.runs[0]);
            outcome.status = self.supervisor.runs[0].status;
            if !outcome.misuse.is_empty() {
                deadline = deadline.min(Instant::now() + AFTER_MISUSE);
            }
        }
        let (mut run, before) = (self.supervisor.finish().remove(0), outcome.output.clone());
        outcome.take_lines(&mut run);
        outcome.has_traffic = traffic.is_some_and(|traffic| traffic.has_any());
        if outcome.status.is_none() {
            // What the program prints on being stopped would crowd out what it was doing.
            outcome.output = before;
        }
        Ok(outcome)
    }

    /// Tracing slows a program and fills a disk, so the search itself goes without.
    pub fn run_traced(&mut self, faults: &[String], seed: u64) -> Result<(Outcome, Traced)> {
        let dir = std::env::temp_dir().join(format!("softefa-hunt-{:016x}", sys::random()));
        std::fs::DirBuilder::new().mode(0o700).create(&dir).context(format_args!("cannot make {dir:?}"))?;
        let scratch = Scratch(dir);
        let path = trace::start(&scratch.0.join("trace.json"))?;
        let outcome = self.run_with(faults, seed, Some(path.clone()))?;

        let (mut operations, mut reordered, mut others) = (0, VecDeque::new(), VecDeque::new());
        for event in trace::events(&path).context("cannot read the trace")? {
            let event = event.context("cannot read the trace")?;
            operations += u64::from(event["ph"] == "b");
            match event["args"]["fault"].as_str() {
                Some(fault) if REORDERING.contains(&fault) => keep_last(&mut reordered, event),
                Some(_) => keep_last(&mut others, event),
                None => {}
            }
        }
        let faults = if reordered.is_empty() { others } else { reordered };
        Ok((outcome, Traced { operations, faults: faults.into() }))
    }
}
