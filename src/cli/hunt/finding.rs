//! One way in which the program fails.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::faults::DEVICE_RDMA;
use super::outcome::{Kind, Outcome, cause_of};
use super::trial::Trial;
use crate::efa::findings::Entry;

/// An operation that a fault has touched.
pub struct Operation {
    pub fault: String,
    /// Its `text` says what the operation was, and what happened to it.
    pub entry: Entry,
}

#[derive(Default)]
pub struct Finding {
    pub kind: Kind,
    /// The least with which the program still failed.
    pub trial: Trial,
    pub outcome: Outcome,
    /// All that have shown it.
    pub seeds: Vec<u64>,
    /// How many runs of `trial` failed alike, and out of how many.
    pub replays: Option<(usize, usize)>,
    pub operations: Vec<Operation>,
    /// It fails with no faults, but only under `--strict`.
    pub needs_strict: bool,
    /// Nothing makes it fail reliably, so `trial` is only how it was first run.
    pub is_flaky: bool,
    pub is_suppressed: bool,
    /// Its replay file.
    pub file: Option<PathBuf>,
}

impl Finding {
    pub fn new(kind: Kind, trial: Trial, outcome: Outcome) -> Self {
        Self { kind, seeds: vec![trial.seed], trial, outcome, ..Self::default() }
    }

    /// Misuse is a finding with or without faults.
    pub fn is_broken_anyway(&self) -> bool {
        !self.trial.has_faults() && self.outcome.misuse.is_empty() && !self.needs_strict
    }

    /// Whether another run has failed in the same way.
    pub fn is_shown_by(&self, other: &Outcome) -> bool {
        match self.kind {
            Kind::Misuse => {
                other.misuse.iter().any(|misuse| cause_of(misuse) == cause_of(&self.outcome.misuse[0]))
            }
            Kind::Hang => {
                other.kind() == Some(Kind::Hang) && (self.outcome.was_moving() || !other.was_moving())
            }
            kind => other.kind() == Some(kind),
        }
    }

    /// The kinds of fault that it needs.
    pub fn faults(&self) -> Vec<String> {
        let chosen = BTreeSet::from_iter(self.trial.choices.iter().map(|choice| choice.word()));
        let listed = self.trial.faults.iter().filter(|fault| *fault != DEVICE_RDMA || chosen.is_empty());
        Vec::from_iter(listed.cloned()).into_iter().chain(chosen).filter(|_| !self.is_flaky).collect()
    }

    /// The call sites of the operations that it needs.
    pub fn sites(&self) -> BTreeSet<u64> {
        self.outcome
            .chosen()
            .map(|(_, entry)| entry.site)
            .filter(|_| !self.trial.choices.is_empty())
            .collect()
    }

    /// The same for two findings of one mistake.
    pub fn cause(&self) -> Vec<String> {
        let mut places =
            BTreeSet::from_iter(self.operations.iter().flat_map(|operation| operation.entry.stack.clone()));
        match self.kind {
            Kind::Misuse => return vec![cause_of(&self.outcome.misuse[0])],
            Kind::Slow => places.clear(),
            _ if self.trial.choices.is_empty() => {
                places = self.faults().into_iter().chain([format!("{:?}", self.outcome.status)]).collect()
            }
            _ => {}
        }
        [format!("{} {}", self.kind.word(), self.is_flaky)].into_iter().chain(places).collect()
    }
}
