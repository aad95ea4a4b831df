//! What a hunt found, for people and as JSON.

use std::ops::RangeInclusive;
use std::os::unix::process::ExitStatusExt;

use serde_json::{Value, json};

use super::args::Args;
use super::faults::list;
use super::trial::{Kind, Outcome};
use crate::cli::launch::Options;
use crate::cli::{output, supervisor};
use crate::error::Result;

pub struct Finding {
    pub kind: Kind,
    pub outcome: Outcome,
    pub seed: u64,
    /// The fewest faults with which the program still failed.
    pub faults: Vec<String>,
    /// How many runs of the replay line failed alike, and out of how many.
    pub replays: Option<(usize, usize)>,
    /// From the trace of the run that gave `outcome`.
    pub events: Vec<Value>,
    /// It fails with no faults, but only under `--strict`.
    pub needs_strict: bool,
}

pub fn print_clean(seeds: RangeInclusive<u64>, json: bool) -> Result<()> {
    let (first, last) = seeds.into_inner();
    match json {
        true => output::print_json(&json!({"result": "passed", "seeds_passed": last - first + 1})),
        false => output::print(format_args!("Nothing found: seeds {first} to {last} passed.")),
    }
}

impl Finding {
    pub fn new(kind: Kind, outcome: Outcome, seed: u64, faults: &[String]) -> Self {
        Self {
            kind,
            outcome,
            seed,
            faults: faults.into(),
            replays: None,
            events: vec![],
            needs_strict: false,
        }
    }

    /// Misuse is a finding with or without faults.
    pub fn is_broken_anyway(&self) -> bool {
        self.faults.is_empty() && self.outcome.misuse.is_empty() && !self.needs_strict
    }

    fn replay(&self, args: &Args) -> String {
        let options =
            Options { faults: Some(list(&self.faults)), seed: Some(self.seed), ..args.options.clone() };
        let command = [std::env::args_os().next().unwrap_or("softefa".into()), "run".into()];
        let words = [&command[..], &options.words(), &["--".into()], &args.program].concat();
        words.iter().map(|word| output::quote(word)).collect::<Vec<_>>().join(" ")
    }

    pub fn print(&self, args: &Args, passed: u64, json: bool) -> Result<()> {
        if json { output::print_json(&self.to_json(args, passed)) } else { output::print(self.to_text(args)) }
    }

    fn to_json(&self, args: &Args, passed: u64) -> Value {
        let operation = |event: &Value| {
            let args = &event["args"];
            json!({"pid": event["pid"], "qp": event["tid"], "fault": args["fault"], "what": args["what"]})
        };
        let kind = match self.kind {
            Kind::Misuse => "misuse",
            Kind::Hang => "hang",
            Kind::Failure => "failure",
        };
        json!({
            "result": if self.is_broken_anyway() { "fails-without-faults" } else { "found" },
            "seeds_passed": passed, "kind": kind, "seed": self.seed, "faults": self.faults,
            "needs_strict": self.needs_strict,
            "exit_status": self.outcome.status.and_then(|status| status.code()),
            "signal": self.outcome.status.and_then(|status| status.signal()),
            "misuse": self.outcome.misuse, "output": Vec::from(self.outcome.output.clone()),
            "operations": self.events.iter().map(operation).collect::<Value>(),
            "replays": self.replays.map(|(failed, runs)| json!({"runs": runs, "failed": failed})),
            "replay": self.replay(args),
        })
    }

    fn to_text(&self, args: &Args) -> String {
        let what = match self.outcome.status {
            _ if self.kind == Kind::Misuse => "broke a rule of EFA".into(),
            Some(status) => supervisor::describe(status),
            None => format!("was still running after {}", humantime::format_duration(args.timeout)),
        };
        let mut text = match &self.faults[..] {
            [] if self.is_broken_anyway() => {
                format!("The program {what} even with no faults. Mend that first.")
            }
            [] if self.needs_strict => format!(
                "The program {what}, where softefa refuses, reports and waits as AWS's provider does.\nIt passes with --strict=off, which is kinder than EFA."
            ),
            [] => format!("The program {what}, with no faults needed."),
            faults => {
                let faults = output::escape(&faults.join(", "));
                format!("At seed {} the program {what}.\nFaults needed: {faults}", self.seed)
            }
        };
        let mut section = |heading: &str, lines: Vec<String>| {
            if !lines.is_empty() {
                text += &format!("\n\n{heading}:");
                text.extend(
                    lines.iter().map(|line| format!("\n  {}", output::escape(&line.replace('\t', " ")))),
                );
            }
        };
        let operation = |event: &Value| {
            let what = event["args"]["what"].as_str().unwrap_or_default();
            format!("process {}, QP {}: {what}", event["pid"], event["tid"])
        };
        section("Misuse", self.outcome.misuse.clone());
        section("Its last output", self.outcome.output.clone().into());
        section("The last operations that the faults touched", self.events.iter().map(operation).collect());
        let heading = self
            .replays
            .map_or("Replay".into(), |(failed, runs)| format!("Replay (failed again in {failed} of {runs})"));
        section(&heading, vec![self.replay(args)]);
        text
    }
}
