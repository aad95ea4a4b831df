//! The hunt makes a directory for each run. Every process appends lines of JSON to the log in it.

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::os::fork::PerProcess;
use crate::os::rank::Rank;
use crate::os::stack::CallSite;
use crate::os::sys::uncancellable;
use crate::sim::choice::Choice;
use crate::sim::work::Status;

static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The process has opened a device, and will answer `Entry::ASK`.
    #[default]
    Opened,
    /// One of its queue pairs has met a peer.
    Traffic,
    /// `seen` is the stack of the call in which it was noticed, unless that is the post.
    Misuse {
        rule: String,
        seen: Vec<String>,
    },
    Choice(Choice),
    /// A choice for a later run: this request has turned out to be the last of a loop.
    LastPass(Choice),
    /// An operation has completed with an error.
    Failed,
    // These three answer `Entry::ASK`, in this order.
    Pending,
    Thread,
    /// How long it has had no traffic.
    Idle(Duration),
}

/// One line of the log.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Entry {
    pub event: Event,
    pub rank: String,
    pub pid: u32,
    pub qp: Option<u16>,
    pub text: String,
    /// As `CallSite::id` and `CallSite::lines` give them.
    pub site: u64,
    pub stack: Vec<String>,
}

impl Entry {
    /// The files of the directory, which the hunt makes.
    pub const LOG: &str = "log";
    /// Once it exists, each process says what it is doing.
    pub const ASK: &str = "ask";
    /// If it exists, choices come with their stacks. Finding those takes long enough to change a race.
    pub const STACKS: &str = "stacks";
}

/// False on a host that lacks the directory.
pub fn open(directory: &Path) -> bool {
    directory.join(Entry::LOG).exists() && DIRECTORY.get_or_init(|| directory.into()) == directory
}

pub fn is_on() -> bool {
    DIRECTORY.get().is_some()
}

pub fn write(event: Event, qp: Option<u16>, text: impl Display, site: Option<CallSite>) {
    let Some(directory) = DIRECTORY.get() else { return };
    let has_stack = !matches!(event, Event::Choice(_)) || directory.join(Entry::STACKS).exists();
    let entry = Entry {
        event,
        rank: Rank::own().name.clone(),
        pid: std::process::id(),
        qp,
        text: text.to_string(),
        site: site.map_or(0, CallSite::id),
        stack: site.filter(|_| has_stack).map_or(&[][..], CallSite::lines).into(),
    };
    // Opened each time, since programs close descriptors that they do not know. One write keeps the line whole.
    let line = serde_json::to_string(&entry).unwrap_or_default() + "\n";
    let append =
        || std::fs::File::options().append(true).open(directory.join(Entry::LOG))?.write_all(line.as_bytes());
    let _ = uncancellable(append);
}

/// Tells of the first operation from each call site that ends in each way. `why` is for when the status is no error.
pub fn failed(qp: u16, (what, site): (&dyn Display, Option<CallSite>), status: Status, why: impl Display) {
    static TOLD: PerProcess<Mutex<FxHashSet<(u64, u8)>>> = PerProcess::new();
    let id = site.map_or(0, CallSite::id);
    if is_on() && status != Status::Flushed && TOLD.get().lock().insert((id, status as u8)) {
        let why = if status.is_ok() { why.to_string() } else { format!("status {}, {status}", status as u8) };
        write(Event::Failed, Some(qp), format_args!("{what}: {why}"), site);
    }
}

/// A call stack as the lines of a report.
pub fn stack(heading: &str, frames: &[String]) -> Vec<String> {
    let headings = [heading].into_iter().chain(std::iter::repeat("from"));
    Vec::from_iter(headings.zip(frames).map(|(heading, frame)| format!("{heading:>12} {frame}")))
}
