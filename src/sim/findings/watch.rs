//! A thread that says what its process is doing, when the hunt finds that it has run for too long.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::log::{self, Entry, Event, write};
use crate::os::fork::PerProcess;
use crate::os::{stack, sys};
use crate::sim::posted::Posted;

const INTERVAL: Duration = Duration::from_millis(50);

pub trait Watched: Send + Sync {
    /// A figure that changes with any traffic.
    fn traffic(&self) -> u64 {
        0
    }

    /// The operations that have not ended, each with its queue pair.
    fn pending(&self) -> Vec<(u16, Posted)> {
        Vec::new()
    }
}

static WATCHED: PerProcess<Mutex<Vec<Weak<dyn Watched>>>> = PerProcess::new();

pub fn watch(object: Weak<dyn Watched>) {
    if log::is_on() {
        WATCHED.get().lock().push(object);
    }
}

fn each<T>(ask: impl Fn(&dyn Watched) -> T) -> Vec<T> {
    let mut watched = WATCHED.get().lock();
    watched.retain(|object| object.strong_count() > 0);
    let all = Vec::from_iter(watched.iter().filter_map(Weak::upgrade));
    drop(watched);
    all.iter().map(|object| ask(&**object)).collect()
}

/// Opens the log of a hunt's directory, and starts the thread, once in each process.
pub fn start(directory: &Path) {
    static STARTED: PerProcess<OnceLock<()>> = PerProcess::new();
    if !log::open(directory) || STARTED.get().set(()).is_err() {
        return;
    }
    write(Event::Opened, None, "", None);
    let ask = directory.join(Entry::ASK);
    let _ = sys::spawn("softefa-hunt", move || {
        let (mut traffic, mut since) = (Vec::new(), Instant::now());
        while !ask.exists() {
            std::thread::sleep(INTERVAL);
            let now =
                Vec::from_iter(each(|object| object.traffic()).into_iter().filter(|figure| *figure > 0));
            if now != traffic {
                (traffic, since) = (now, Instant::now());
            }
        }
        answer(if traffic.is_empty() { Duration::MAX } else { since.elapsed() });
    });
}

fn answer(idle: Duration) {
    let mut by_site = BTreeMap::new();
    for (qpn, posted) in each(|object| object.pending()).concat() {
        by_site.entry((qpn, posted.site.id())).or_insert((posted, 0)).1 += 1;
    }
    for ((qpn, _), (posted, count)) in by_site {
        let more = if count > 1 { format!(", and {} more from there", count - 1) } else { String::new() };
        write(Event::Pending, Some(qpn), format_args!("{posted}{more}"), Some(posted.site));
    }
    for (thread, site) in stack::of_threads() {
        write(Event::Thread, None, format_args!("thread {thread}"), site);
    }
    write(Event::Idle(idle), None, "", None);
}
