//! Running the hunted program.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use super::faults::list;
use super::outcome::Outcome;
use super::suppressions::Suppressions;
use crate::cli::launch::{Launcher, job_name};
use crate::cli::scratch::Scratch;
use crate::cli::supervisor::{Run, Supervisor};
use crate::efa::findings::{Entry, Event};
use crate::efa::{Choice, JobTraffic, Replay};
use crate::error::{Context, Result};
use crate::settings::Settings;

/// Misuse often leads to a hang, which need not be sat out.
const AFTER_MISUSE: Duration = Duration::from_secs(1);
/// How long the processes of a run that has hung have, to say what they are doing.
const TO_ANSWER: Duration = Duration::from_secs(5);

/// What one run is given.
#[derive(Clone, Default)]
pub struct Trial {
    pub seed: u64,
    pub faults: Vec<String>,
    pub choices: Vec<Choice>,
}

impl Trial {
    pub fn without_faults(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    pub fn has_faults(&self) -> bool {
        !self.faults.is_empty() || !self.choices.is_empty()
    }
}

struct Running {
    scratch: Scratch,
    log: BufReader<File>,
    /// The start of a line that is being written.
    unfinished: Vec<u8>,
    traffic: Option<JobTraffic>,
    outcome: Outcome,
    has_logged_misuse: bool,
    started: Instant,
    limit: Duration,
    asked: Option<Instant>,
}

impl Running {
    fn read(&mut self, run: &mut Run, suppressions: &Suppressions) {
        while self.log.read_until(b'\n', &mut self.unfinished).is_ok() && self.unfinished.ends_with(b"\n") {
            match serde_json::from_slice(&std::mem::take(&mut self.unfinished)) {
                Ok(entry @ Entry { event: Event::Misuse { .. }, .. }) => {
                    self.has_logged_misuse = true;
                    self.outcome.misuse.extend(Some(entry).filter(|entry| !suppressions.cover_misuse(entry)));
                }
                entry => self.outcome.entries.extend(entry),
            }
        }
        // What the program prints on being stopped would crowd out what it was doing.
        run.lines.drain(..).filter(|_| self.asked.is_none()).for_each(|line| self.outcome.add_line(line));
        self.outcome.printed.retain(|entry| !self.has_logged_misuse && !suppressions.cover_misuse(entry));
    }

    fn is_over(&mut self, run: &Run) -> Result<bool> {
        let Some(asked) = self.asked else {
            let is_running = self.outcome.status.is_none();
            is_running
                .then(|| (self.outcome.status, self.outcome.took) = (run.status, self.started.elapsed()));
            if !self.outcome.misuse.is_empty() || !self.outcome.printed.is_empty() {
                self.limit = self.limit.min(self.outcome.took + AFTER_MISUSE);
            }
            if self.outcome.status.is_none() && self.outcome.took >= self.limit {
                self.asked = Some(self.scratch.write(Entry::ASK, "").map(|_| Instant::now())?);
            }
            return Ok(self.outcome.status.is_some());
        };
        let has_answered = |pid| {
            self.outcome.entries.iter().any(|entry| entry.pid == pid && matches!(entry.event, Event::Idle(_)))
        };
        let is_awaited = |entry: &Entry| {
            Path::new(&format!("/proc/{}/exe", entry.pid)).exists() && !has_answered(entry.pid)
        };
        Ok(asked.elapsed() > TO_ANSWER || !self.outcome.of(Event::Opened).any(is_awaited))
    }

    fn finish(mut self) -> Outcome {
        let outcome = &mut self.outcome;
        outcome.misuse.append(&mut outcome.printed);
        let has_traffic = outcome.of(Event::Traffic).next().is_some()
            || self.traffic.is_some_and(|traffic| traffic.has_any());
        Outcome { has_traffic, ..self.outcome }
    }
}

pub struct Runner {
    pub launcher: Launcher,
    pub settings: Settings,
    pub program: Vec<OsString>,
    pub suppressions: Suppressions,
    pub progress: ProgressBar,
    /// Dropped last, since that may end the process.
    pub supervisor: Supervisor,
}

impl Runner {
    pub fn run(&mut self, trial: &Trial, limit: Duration) -> Result<Outcome> {
        Ok(self.run_together(std::slice::from_ref(trial), limit)?.remove(0))
    }

    pub fn run_together(&mut self, trials: &[Trial], limit: Duration) -> Result<Vec<Outcome>> {
        let all = trials
            .iter()
            .map(|trial| self.start(trial, limit, Scratch::new()?, None))
            .collect::<Result<_>>()?;
        self.attend(all)
    }

    /// With the stacks of the choices, and perhaps a trace. Both slow a program, so the search goes without.
    pub fn run_in_detail(&mut self, trial: &Trial, limit: Duration, trace: Option<&Path>) -> Result<Outcome> {
        let scratch = Scratch::new()?;
        scratch.write(Entry::STACKS, "")?;
        let running = self.start(trial, limit, scratch, trace.map(crate::cli::trace::start).transpose()?)?;
        Ok(self.attend(vec![running])?.remove(0))
    }

    fn start(
        &mut self,
        trial: &Trial,
        limit: Duration,
        scratch: Scratch,
        trace: Option<PathBuf>,
    ) -> Result<Running> {
        let log = BufReader::new(File::open(scratch.write(Entry::LOG, "")?).context("cannot open the log")?);
        let replay = Replay { choices: trial.choices.clone(), ..Replay::default() }.to_string();
        let settings = Settings {
            faults: list(&trial.faults),
            seed: Some(trial.seed),
            replay: (!trial.choices.is_empty()).then(|| scratch.write("replay", &replay)).transpose()?,
            findings: Some(scratch.0.clone()),
            job: job_name(&self.settings, &self.program[0]),
            trace,
            ..self.settings.clone()
        };
        // For a program that has a /tmp of its own. A name that the user chose may be another job's too.
        let traffic = self.settings.job.is_empty().then(|| JobTraffic::count(&settings.job)).flatten();
        self.supervisor.start(self.launcher.command(&settings, &self.program))?;
        let (unfinished, outcome, has_logged_misuse, asked) = Default::default();
        Ok(Running {
            scratch,
            log,
            unfinished,
            traffic,
            outcome,
            has_logged_misuse,
            started: Instant::now(),
            limit,
            asked,
        })
    }

    fn attend(&mut self, mut all: Vec<Running>) -> Result<Vec<Outcome>> {
        let mut is_over = false;
        while !std::mem::replace(&mut is_over, true) {
            self.progress.tick();
            self.supervisor.step()?;
            for (running, run) in all.iter_mut().zip(&mut self.supervisor.runs) {
                running.read(run, &self.suppressions);
                is_over &= running.is_over(run)?;
            }
        }
        for (running, mut run) in all.iter_mut().zip(self.supervisor.finish()) {
            running.read(&mut run, &self.suppressions);
        }
        Ok(all.into_iter().map(Running::finish).collect())
    }
}
