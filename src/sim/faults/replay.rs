//! Replay files: the settings and choices with which a program failed.

use std::fmt;
use std::io::Read;
use std::path::Path;

use super::spec::Faults;
use crate::error::{Context, Result};
use crate::settings::Settings;
use crate::sim::choice::Choice;

const VERSION: &str = "1";
const MAX_BYTES: u64 = 16 << 20;
/// None of these names a file to write, or another host.
const SETTINGS: [&str; 10] =
    ["instance", "devices", "gpus", "hosts", "verbs", "as-efa", "strict", "check", "faults", "seed"];

#[derive(Debug, Default, PartialEq)]
pub struct Replay {
    /// Names as the command's flags have them, and values.
    pub settings: Vec<(String, String)>,
    pub choices: Vec<Choice>,
}

impl Replay {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read =
            std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        let len = read.context(format_args!("cannot read the replay file {path:?}"))?;
        ensure!(len as u64 <= MAX_BYTES, libc::EFBIG, "{path:?} is over 16 MiB, which no replay file is");
        ensure!(
            !bytes.contains(&0),
            libc::EINVAL,
            "{path:?} is not UTF-8 text; if it is UTF-16, save it as UTF-8"
        );
        Self::parse(&String::from_utf8_lossy(&bytes))
            .map_err(|(line, why)| err!(libc::EINVAL, "{path:?}, line {line}: {why}"))
    }

    fn parse(text: &str) -> Result<Self, (usize, String)> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let lines = (1..).zip(text.split(['\n', '\r']).map(without_comment));
        let mut lines = lines.filter(|(_, line)| !line.is_empty());
        let (number, first) = lines.next().unwrap_or((1, ""));
        match Vec::from_iter(first.to_lowercase().split_whitespace())[..] {
            ["softefa", "replay", VERSION] => {}
            ["softefa", "replay", other] => {
                return Err((
                    number,
                    format!("it has version {other}, and this softefa reads version {VERSION}"),
                ));
            }
            _ => return Err((number, format!("a replay file starts with \"softefa replay {VERSION}\""))),
        }
        let mut replay = Self::default();
        lines.try_for_each(|(number, line)| replay.add(line).map_err(|why| (number, why))).map(|()| replay)
    }

    fn add(&mut self, line: &str) -> Result<(), String> {
        let (name, value) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let (name, value) = (name.to_lowercase().replace('_', "-"), value.trim());
        match &*name {
            "rank" => self.choices.push(line.to_owned().try_into()?),
            _ if SETTINGS.contains(&&*name) => {
                Settings::default().set(&name, value).map_err(|takes| format!("{name} {takes}"))?;
                (name == "faults").then(|| value.parse::<Faults>()).transpose()?;
                self.settings.push((name, value.into()));
            }
            _ => {
                return Err(format!(
                    "a line starts with rank, {}, and not with {name:?}",
                    SETTINGS.join(", ")
                ));
            }
        }
        Ok(())
    }
}

/// A comment starts with a `#` that no word has in it.
fn without_comment(line: &str) -> &str {
    let starts = |(at, _): &(usize, &str)| line[..*at].chars().next_back().is_none_or(char::is_whitespace);
    line[..line.match_indices('#').find(starts).map_or(line.len(), |(at, _)| at)].trim()
}

impl fmt::Display for Replay {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "softefa replay {VERSION}")?;
        self.settings.iter().try_for_each(|(name, value)| writeln!(f, "{name} {value}"))?;
        self.choices.iter().try_for_each(|choice| writeln!(f, "{choice}"))
    }
}

#[cfg(test)]
mod tests {
    use super::Replay;

    /// People commit these files, so this text must always mean the same.
    const CLEAN: &str = "softefa replay 1\nstrict on\nrank 0 endpoint 1 request 2: reorder for 300ms\n\
        rank 1.0 endpoint 0 receive 7: torn for 1500us\nrank main endpoint 0 request 1: fail-after\n";

    #[test]
    fn a_file_survives_editors() {
        let clean = Replay::parse(CLEAN).unwrap();
        assert_eq!(clean.to_string(), CLEAN);
        assert_eq!(
            (clean.choices[0].endpoint, clean.choices[0].n, clean.choices[1].hold.as_micros()),
            (1, 2, 1500)
        );
        let typed = "\u{feff}# mine\r\n\r\n Softefa  Replay 1 \r\nSTRICT\ton # as on EFA\r\n\
            Rank 0, endpoint 1, request 2 : Reorder\rrank 1.0 endpoint 0 receive 7:torn for 1.5 MS\n\
            \trank MAIN endpoint 0 request 1 fail_after";
        assert_eq!(Replay::parse(typed).unwrap(), clean);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (right, wrong, line, says) in [
            ("replay 1", "replay 2", 1, "it has version 2"),
            ("softefa replay 1", "", 2, "starts with \"softefa replay 1\""),
            ("strict on", "strict maybe", 2, "strict takes 1 or 0"),
            ("strict on", "trace /etc/passwd", 2, "not with \"trace\""),
            ("strict on", "faults chaso", 2, "no fault \"chaso\""),
            ("reorder", "reorde", 3, "no kind \"reorde\""),
            ("request 2", "request 0", 3, "request takes a whole number from 1"),
            ("endpoint 1 ", "", 3, "a choice reads"),
            ("300ms", "300", 3, "a time with its unit"),
            ("1.0", "one", 4, "no rank"),
            ("receive 7", "request 7", 4, "torn is for a receive"),
        ] {
            let (found, why) = Replay::parse(&CLEAN.replace(right, wrong)).unwrap_err();
            assert!(found == line && why.contains(says), "{wrong}: line {found}: {why}");
        }
    }
}
