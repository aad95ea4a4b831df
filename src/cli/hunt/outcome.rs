//! How one run of the hunted program went.

use std::collections::VecDeque;
use std::process::ExitStatus;
use std::time::Duration;

use crate::efa::findings::{Entry, Event};
use crate::efa::{Choice, Kinds, LONG_HOLD};

/// How the checker's lines start. A launcher may put the rank before it.
const MISUSE: &str = "softefa: misuse: ";
/// How the lines of its call stacks do.
const STACK: &str = "softefa:   ";
/// How many lines of output are kept for a log.
const LOGGED: usize = 10_000;
/// How many lines, operations or reports a section of a report shows.
pub const SHOWN: usize = 10;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    Misuse,
    Hang,
    /// It was stopped while it was getting on.
    Slow,
    /// An exit status other than 0, or a signal.
    #[default]
    Failure,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Misuse, Self::Hang, Self::Slow, Self::Failure];

    pub fn word(self) -> &'static str {
        ["misuse", "hang", "slow", "failure"][self as usize]
    }
}

#[derive(Clone, Default)]
pub struct Outcome {
    /// `None` if it had to be stopped.
    pub status: Option<ExitStatus>,
    pub took: Duration,
    /// What its processes have logged, but for misuse.
    pub entries: Vec<Entry>,
    pub misuse: Vec<Entry>,
    /// The reports on its output, which are all that comes from another machine.
    pub printed: Vec<Entry>,
    pub output: VecDeque<String>,
    pub has_traffic: bool,
}

impl Outcome {
    /// `None` if it passed. It takes a search to tell `Slow` from `Hang`.
    pub fn kind(&self) -> Option<Kind> {
        match self.status {
            _ if !self.misuse.is_empty() => Some(Kind::Misuse),
            None => Some(Kind::Hang),
            // A job that has lost a rank may fail, as long as it ends.
            Some(_) if self.choices().iter().any(|choice| choice.kind == Kinds::KILL) => None,
            Some(status) => (!status.success()).then_some(Kind::Failure),
        }
    }

    pub fn of(&self, event: Event) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| entry.event == event)
    }

    /// In the order of their posts.
    pub fn chosen(&self) -> impl Iterator<Item = (&Choice, &Entry)> {
        self.entries.iter().filter_map(|entry| match &entry.event {
            Event::Choice(choice) => Some((choice, entry)),
            _ => None,
        })
    }

    /// Each once, though processes that follow each other may have one rank.
    pub fn choices(&self) -> Vec<Choice> {
        let mut seen = std::collections::BTreeSet::new();
        let is_new =
            |choice: &Choice| seen.insert((choice.rank.clone(), choice.endpoint, choice.n, choice.kind));
        self.chosen().map(|(choice, _)| choice.clone()).filter(is_new).collect()
    }

    /// Choices for another run, whose holds add up to a long one at most.
    pub fn last_passes(&self) -> Vec<Choice> {
        let all = Vec::from_iter(self.entries.iter().filter_map(|entry| match &entry.event {
            Event::LastPass(choice) => Some(choice),
            _ => None,
        }));
        all.iter()
            .map(|choice| Choice { hold: choice.hold.min(LONG_HOLD / all.len() as u32), ..(*choice).clone() })
            .collect()
    }

    /// Whether it had traffic in the last quarter of its time.
    pub fn was_moving(&self) -> bool {
        self.entries.iter().any(|entry| matches!(entry.event, Event::Idle(idle) if idle < self.took / 4))
    }

    pub fn last_output(&self) -> Vec<&str> {
        let lines = self.output.iter().filter(|line| !line.contains(MISUSE) && !line.contains(STACK));
        last(lines.map(String::as_str))
    }

    pub fn add_line(&mut self, line: String) {
        if let Some((_, text)) = line.split_once(MISUSE).filter(|_| self.printed.len() < SHOWN) {
            let event = Event::Misuse {
                rule: text
                    .rsplit_once(" of process ")
                    .map_or(text, |(_, rule)| rule)
                    .trim_start_matches(char::is_numeric)
                    .into(),
                seen: vec![],
            };
            self.printed.push(Entry { event, text: text.into(), ..Entry::default() });
        }
        if self.output.len() == LOGGED {
            self.output.pop_front();
        }
        self.output.extend((!line.is_empty()).then_some(line));
    }
}

pub fn last<T>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut all = Vec::from_iter(items);
    all.split_off(all.len().saturating_sub(SHOWN))
}

/// The same for two reports of one mistake.
pub fn cause_of(misuse: &Entry) -> String {
    let rule = if let Event::Misuse { rule, .. } = &misuse.event { rule } else { "" };
    format!("{rule}\n{}", misuse.stack.join("\n"))
}
