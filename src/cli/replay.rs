//! Whether a run has come to the operations that its replay file names. If not, a pass proves nothing.

use super::output;
use super::scratch::Scratch;
use crate::efa::Choice;
use crate::efa::findings::{Entry, Event};
use crate::error::Result;
use crate::settings::Settings;

pub struct Expected {
    choices: Vec<Choice>,
    scratch: Scratch,
}

impl Expected {
    /// Has the job log its choices. `None` if it has none, or logs them elsewhere, or may run on other hosts.
    pub fn watch(choices: Vec<Choice>, settings: &mut Settings) -> Result<Option<Self>> {
        if choices.is_empty() || settings.findings.is_some() || settings.iface.is_some() {
            return Ok(None);
        }
        let scratch = Scratch::new()?;
        scratch.write(Entry::LOG, "")?;
        settings.findings = Some(scratch.0.clone());
        Ok(Some(Self { choices, scratch }))
    }

    pub fn note_if_missed(&self) {
        let log = std::fs::read_to_string(self.scratch.0.join(Entry::LOG)).unwrap_or_default();
        let made = log.lines().filter_map(|line| match serde_json::from_str(line) {
            Ok(Entry { event: Event::Choice(choice), .. }) => Some(choice.to_string()),
            _ => None,
        });
        let made = std::collections::BTreeSet::from_iter(made);
        if let Some(missed) = self.choices.iter().find(|choice| !made.contains(&choice.to_string())) {
            output::note(format_args!(
                "the program never came to \"{missed}\", so this pass proves nothing; start it as the hunt did, or hunt again"
            ));
        }
    }
}
