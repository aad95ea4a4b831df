//! What a hunt found, for people and as JSON.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;

use serde_json::{Value, json};

use super::args::Args;
use super::faults::{explores, list};
use super::finding::{Finding, Operation};
use super::outcome::{Kind, SHOWN, last};
use crate::cli::launch::Options;
use crate::cli::{output, supervisor};
use crate::efa::findings::{Entry, Event, stack};
use crate::error::Result;

pub struct Summary {
    /// The first seed, and how many from there on.
    pub first: u64,
    pub tried: u64,
    pub passed: u64,
    pub has_suppressed: bool,
    pub findings: Vec<Finding>,
}

impl Summary {
    pub fn exit_status(&self) -> u8 {
        match &self.findings[..] {
            [] => 0,
            findings if findings.iter().all(Finding::is_broken_anyway) => 3,
            _ => 1,
        }
    }

    pub fn print(&self, args: &Args, json: bool) -> Result<()> {
        if json { output::print_json(&self.to_json(args)) } else { output::print(self.to_text(args)) }
    }

    /// The first finding's fields stand at the top too.
    fn to_json(&self, args: &Args) -> Value {
        let result = ["passed", "found", "", "fails-without-faults"][usize::from(self.exit_status())];
        let findings = Vec::from_iter(self.findings.iter().map(|finding| finding.to_json(args)));
        let mut all =
            json!({"result": result, "seeds_passed": self.passed, "suppressed": self.has_suppressed});
        for (name, value) in findings.first().and_then(Value::as_object).into_iter().flatten() {
            all[name] = value.clone();
        }
        all["findings"] = findings.into();
        all
    }

    fn to_text(&self, args: &Args) -> String {
        let (count, seeds) =
            (self.findings.len(), || format!("seeds {} to {}", self.first, self.first + (self.tried - 1)));
        let numbered = |(number, finding): (usize, &Finding)| {
            let seeds = Vec::from_iter(finding.seeds.iter().take(SHOWN).map(u64::to_string)).join(", ");
            let more = if finding.seeds.len() > SHOWN { ", and more" } else { "" };
            format!("== Finding {number} of {count}, at seeds {seeds}{more}\n{}", finding.to_text(args))
        };
        match &self.findings[..] {
            [] if self.has_suppressed => format!("Only suppressed findings came up in {}.", seeds()),
            [] => format!("Nothing found: {} passed.", seeds()),
            [finding] if !args.keep_going => finding.to_text(args),
            findings => Vec::from_iter((1..).zip(findings).map(numbered)).join("\n\n"),
        }
    }
}

/// Those of a stack that are not in libc, or in the headers of libfabric or verbs.
pub fn source_lines(stack: &[String]) -> impl Iterator<Item = &str> {
    let lines = stack.iter().filter_map(|frame| Some(frame.rsplit_once(" at ")?.1));
    lines.filter(|line| !["/rdma/f", "/infiniband/", "/sysdeps/"].iter().any(|part| line.contains(part)))
}

fn lines(entry: &Entry) -> Vec<String> {
    let place = match (&entry.event, &*entry.rank) {
        (Event::Misuse { .. }, "") => String::new(),
        (_, "") => format!("process {}, QP {}: ", entry.pid, entry.qp.unwrap_or_default()),
        (_, rank) => format!("rank {rank}: "),
    };
    let (heading, seen) = match &entry.event {
        Event::Misuse { seen, .. } => ("called in", &seen[..]),
        Event::Thread => ("in", &[][..]),
        _ => ("posted in", &[][..]),
    };
    [vec![format!("{place}{}", entry.text)], stack(heading, &entry.stack), stack("noticed in", seen)].concat()
}

fn to_json(entry: &Entry) -> Value {
    let Entry { rank, pid, qp, text, stack, .. } = entry;
    json!({"rank": (!rank.is_empty()).then_some(rank), "pid": pid, "qp": qp, "what": text, "line": source_lines(stack).next(), "stack": stack})
}

fn section(heading: &str, lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let line = |line: &str| format!("\n  {}", output::escape(&line.replace('\t', " ")));
    let body = String::from_iter(lines.into_iter().map(|text| line(text.as_ref())));
    if body.is_empty() { body } else { format!("\n\n{heading}:{body}") }
}

impl Finding {
    /// A list of faults is short, and replays with no file.
    fn replay(&self, args: &Args) -> String {
        let is_listed = args.options.faults.as_deref().is_some_and(|list| !explores(list));
        let flags: Vec<OsString> = match self.file.as_ref().filter(|_| !is_listed) {
            Some(file) => {
                let Options { host, iface, key_file, job, .. } = args.options.clone();
                [
                    vec!["--replay".into(), file.into()],
                    Options { host, iface, key_file, job, ..Options::default() }.words(),
                ]
                .concat()
            }
            None => {
                let faults = if self.trial.choices.is_empty() {
                    Some(list(&self.trial.faults))
                } else {
                    args.options.faults.clone()
                };
                Options { faults, seed: Some(self.trial.seed), ..args.options.clone() }.words()
            }
        };
        let command = [std::env::args_os().next().unwrap_or("softefa".into()), "run".into()];
        let words = [&command[..], &flags, &["--".into()], &args.program].concat();
        words.iter().map(|word| output::quote(word)).collect::<Vec<_>>().join(" ")
    }

    /// Those that tell of a hang. A run that is stopped for misuse has them too.
    fn at_the_end(&self, event: Event) -> Vec<&Entry> {
        let mut entries = Vec::from_iter(self.outcome.of(event).filter(|_| self.kind != Kind::Misuse));
        entries.sort_by_key(|entry| (entry.rank.len(), &entry.rank));
        entries
    }

    fn to_json(&self, args: &Args) -> Value {
        let operation = |Operation { fault, entry }: &Operation| {
            let mut value = to_json(entry);
            value["fault"] = fault.as_str().into();
            value
        };
        let (outcome, all) =
            (&self.outcome, |entries: Vec<&Entry>| Value::from_iter(entries.into_iter().map(to_json)));
        json!({
            "kind": self.kind.word(), "seed": self.trial.seed, "seeds": self.seeds, "faults": self.faults(),
            "needs_strict": self.needs_strict, "flaky": self.is_flaky,
            "exit_status": outcome.status.and_then(|status| status.code()),
            "signal": outcome.status.and_then(|status| status.signal()),
            "misuse": Vec::from_iter(outcome.misuse.iter().take(SHOWN).map(|entry| &entry.text)),
            "misuse_at": all(outcome.misuse.iter().take(SHOWN).collect()),
            "output": outcome.last_output(),
            "operations": self.operations.iter().map(operation).collect::<Value>(),
            "failed": all(last(outcome.of(Event::Failed))),
            "threads": all(self.at_the_end(Event::Thread)), "pending": all(self.at_the_end(Event::Pending)),
            "replays": self.replays.map(|(failed, runs)| json!({"runs": runs, "failed": failed})),
            "replay": self.replay(args), "replay_file": self.file.as_ref().map(|file| file.to_string_lossy()),
        })
    }

    pub fn headline(&self, args: &Args) -> String {
        let (seed, timeout) = (self.trial.seed, humantime::format_duration(args.timeout));
        let what = match self.outcome.status {
            _ if self.kind == Kind::Misuse => "broke a rule of EFA".into(),
            Some(status) => supervisor::describe(status),
            None => format!("was still running after {timeout}"),
        };
        let when = if self.trial.has_faults() { format!("At seed {seed}") } else { "With no faults".into() };
        match () {
            () if self.kind == Kind::Slow => format!(
                "{when} the program was slow: after {timeout} it still had traffic.\nRaise --timeout, or give it less to do."
            ),
            () if self.is_flaky => {
                format!("The program is flaky. {when} it {what}.\nNo faults make it do so reliably.")
            }
            () if self.is_broken_anyway() => {
                format!("The program {what} even with no faults. Mend that first.")
            }
            () if self.needs_strict => format!(
                "The program {what}, where softefa refuses, reports and waits as AWS's provider does.\nIt passes with --strict=off, which is kinder than EFA."
            ),
            () if !self.trial.has_faults() => format!("The program {what}, with no faults needed."),
            () => format!(
                "{when} the program {what}.\nFaults needed: {}",
                output::escape(&self.faults().join(", "))
            ),
        }
    }

    /// All but how to replay it.
    pub fn evidence(&self, args: &Args) -> String {
        let (outcome, has_choices) = (&self.outcome, !self.trial.choices.is_empty());
        let operations = self.operations.iter().map(|operation| &operation.entry);
        let mut blamed = outcome.misuse.iter().chain(operations.clone().filter(|_| has_choices));
        let lacks_lines =
            blamed.any(|entry| !entry.stack.is_empty() && source_lines(&entry.stack).next().is_none());
        [
            self.headline(args),
            section("Misuse", outcome.misuse.iter().take(SHOWN).flat_map(lines)),
            section(
                if has_choices {
                    "The operations that matter"
                } else {
                    "The last operations that the faults touched"
                },
                operations.flat_map(lines),
            ),
            if lacks_lines {
                "\n  Build the program with -g to get its source lines.".into()
            } else {
                String::new()
            },
            section("Operations that failed", last(outcome.of(Event::Failed)).into_iter().flat_map(lines)),
            section("Where each rank was", self.at_the_end(Event::Thread).into_iter().flat_map(lines)),
            section("Pending operations", self.at_the_end(Event::Pending).into_iter().flat_map(lines)),
            section("Its last output", outcome.last_output()),
        ]
        .concat()
    }

    pub fn to_text(&self, args: &Args) -> String {
        let heading = match self.replays {
            _ if self.is_flaky || self.kind == Kind::Slow => "It was run as by".into(),
            Some((failed, runs)) => format!("Replay (failed again in {failed} of {runs})"),
            None => "Replay".into(),
        };
        self.evidence(args) + &section(&heading, [self.replay(args)])
    }
}
