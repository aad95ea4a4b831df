//! The findings that a user has asked a hunt to pass over.

use std::cell::Cell;
use std::path::Path;

use super::outcome::{Kind, cause_of};
use crate::efa::findings::{Entry, Event};
use crate::error::{Context, Result};

#[derive(Default)]
pub struct Suppressions {
    /// In lower case.
    patterns: Vec<(Kind, String)>,
    pub has_matched: Cell<bool>,
    /// The causes of misuse that has been reported, and that every run would report again.
    pub reported: Vec<String>,
}

impl Suppressions {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path)
            .context(format_args!("cannot read the suppressions in {path:?}"))?;
        let text = text.trim_start_matches('\u{feff}').to_lowercase().replace("\r\n", "\n");
        let lines = (1..).zip(text.split(['\n', '\r']).map(str::trim));
        let parse = |(number, line): (usize, &str)| {
            let (word, pattern) = line.split_once(':').unwrap_or_default();
            let kind =
                Kind::ALL.into_iter().find(|kind| kind.word() == word.trim() && !pattern.trim().is_empty());
            kind.map(|kind| (kind, pattern.trim().into())).ok_or_else(|| {
                err!(libc::EINVAL, "{path:?}, line {number}: a suppression is misuse, failure, hang or slow, a colon, and some text of the finding")
            })
        };
        let patterns = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).map(parse);
        Ok(Self { patterns: patterns.collect::<Result<_>>()?, ..Self::default() })
    }

    /// A pattern has to lie within one line. Its `*` stands for any text.
    pub fn cover(&self, kind: Kind, report: &str) -> bool {
        let is_in = |pattern: &str, line: &str| {
            pattern.split('*').try_fold(line, |rest, part| Some(rest.split_once(part)?.1)).is_some()
        };
        let report = report.to_lowercase();
        let covers = self
            .patterns
            .iter()
            .any(|(of, pattern)| *of == kind && report.lines().any(|line| is_in(pattern, line)));
        self.has_matched.set(self.has_matched.get() || covers);
        covers
    }

    pub fn cover_misuse(&self, entry: &Entry) -> bool {
        let seen = if let Event::Misuse { seen, .. } = &entry.event { &seen[..] } else { &[] };
        self.reported.contains(&cause_of(entry))
            || self.cover(
                Kind::Misuse,
                &[std::slice::from_ref(&entry.text), &entry.stack, seen].concat().join("\n"),
            )
    }
}
