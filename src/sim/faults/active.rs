//! The faults in force on a device, which `softefa fault` may change while the process runs.
//!
//! A change is a text in this process's slot of the host's table, so it ends with the process and
//! reaches no other job.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::Mutex;

use super::replay::Replay;
use super::spec::Faults;
use crate::error::Result;
use crate::os::clock;
use crate::os::rank::Rank;
use crate::os::sys;
use crate::settings::Settings;
use crate::sim::choice::Choice;
use crate::sim::host::{HostId, SharedText, Table};

/// A list of faults, and when it came into force.
#[derive(Debug)]
pub struct Plan {
    pub faults: Faults,
    pub text: String,
    since: Instant,
    pub(super) host: HostId,
}

/// What is wrong with a device at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Condition {
    pub port_down: bool,
    /// The device has failed, and stays so until it is opened anew.
    pub fatal: bool,
}

pub fn kill_process() {
    // The program's thread and the service thread may come here together.
    static SAID: std::sync::Once = std::sync::Once::new();
    SAID.call_once(|| log::error!("process {}: killed by a fault", std::process::id()));
    let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
}

impl Plan {
    fn new(text: &str, host: HostId) -> Result<Arc<Self>, String> {
        let faults = text.parse::<Faults>().and_then(|_| Faults::on_host(text, host.index))?;
        Ok(Arc::new(Self { faults, text: text.into(), since: clock::now(), host }))
    }

    fn edges(&self) -> (Instant, Option<Instant>) {
        let start = self.since + self.faults.after;
        (start, self.faults.lasting.map(|lasting| start + lasting))
    }

    /// Whether `port=down` and `unreachable=` hold now.
    pub fn in_outage(&self, now: Instant) -> bool {
        let (start, end) = self.edges();
        start <= now && end.is_none_or(|end| now < end)
    }

    /// It does not return once `kill` is due.
    pub fn condition(&self, now: Instant) -> Condition {
        if self.faults.kill && self.edges().0 <= now {
            kill_process();
        }
        let (port_down, fatal) = (self.faults.port_down, self.faults.fatal);
        Condition { port_down: port_down && self.in_outage(now), fatal: fatal && self.edges().0 <= now }
    }

    pub fn next_change(&self, now: Instant) -> Option<Instant> {
        let (start, end) = self.edges();
        [Some(start), end].into_iter().flatten().find(|at| *at > now)
    }

    /// The plan that a text asks for. `None` if the text is empty, and `self` if it has not changed.
    pub(super) fn follow(self: &Arc<Self>, shared: SharedText) -> Option<Arc<Self>> {
        let text = shared.read().unwrap_or_else(|| self.text.clone());
        if text.is_empty() {
            return None;
        }
        if text == self.text {
            return Some(self.clone());
        }
        // The text may come from another version of the command, with faults that we do not know.
        Plan::new(&text, self.host)
            .inspect_err(|why| log::error!("ignored a change of faults: {why}"))
            .ok()
            .inspect(|_| {
                log::error!("process {}: the faults are now {text:?}", std::process::id());
            })
    }
}

pub struct ActiveFaults {
    table: Arc<Table>,
    /// The plan, and the value of `changes` when it was read.
    current: Mutex<(u32, Arc<Plan>)>,
    dead: AtomicBool,
    /// Whether the host's table says that the port is down for this process.
    said_down: Mutex<bool>,
    shares_outages: AtomicBool,
    seed: Option<u64>,
    /// The replay file's choices for this process.
    pub(super) replayed: Vec<Choice>,
}

impl ActiveFaults {
    pub fn new(settings: &Settings, host: HostId, table: Arc<Table>) -> Result<Self> {
        let text = &settings.faults;
        let plan = Plan::new(text, host).map_err(|why| err!(libc::EINVAL, "FI_SOFTEFA_FAULTS: {why}"))?;
        let current = Mutex::new((table.own().changes().load(Ordering::SeqCst), plan));
        let (dead, said_down, shares_outages) = Default::default();
        let mut replayed =
            settings.replay.as_deref().map(Replay::read).transpose()?.unwrap_or_default().choices;
        replayed.retain(|choice| choice.rank == Rank::own().name);
        let faults = Self { table, current, dead, said_down, shares_outages, seed: settings.seed, replayed };
        faults.condition();
        Ok(faults)
    }

    /// Whether `explore`, `errors` or a replay file may choose operations of this process.
    pub fn explores(&self) -> bool {
        !self.replayed.is_empty() || !self.plan().faults.explored.is_empty()
    }

    /// Rises when this process, or one of its queue pairs, is given new faults.
    pub fn changes(&self) -> u32 {
        self.table.own().changes().load(Ordering::SeqCst)
    }

    pub fn plan(&self) -> Arc<Plan> {
        let changes = self.changes();
        let (seen, plan) = &mut *self.current.lock();
        if std::mem::replace(seen, changes) != changes {
            self.dead.fetch_or(plan.condition(clock::now()).fatal, Ordering::Relaxed);
            *plan = plan.follow(self.table.own().faults()).unwrap_or_else(|| plan.clone());
        }
        plan.clone()
    }

    /// From now on the port is down for this process while it is for any other.
    pub fn share_outages(&self) {
        self.shares_outages.store(true, Ordering::Relaxed);
    }

    /// The device's condition, as this process sees it. Asking also brings the host's table up to date.
    pub fn condition(&self) -> Condition {
        let (mut said_down, lock) = (self.said_down.lock(), self.table.port_down_lock());
        let Condition { port_down, fatal } = self.plan().condition(clock::now());
        match (std::mem::replace(&mut *said_down, port_down), port_down) {
            (false, true) => drop(lock.share()),
            (true, false) => lock.unlock(),
            _ => {}
        }
        Condition {
            port_down: port_down || (self.shares_outages.load(Ordering::Relaxed) && lock.held_by_another()),
            fatal: fatal || self.dead.load(Ordering::Relaxed),
        }
    }

    /// The seed from the settings, or else a random one for the whole process, which is printed when first
    /// needed.
    pub fn seed(&self) -> u64 {
        static PICKED: OnceLock<u64> = OnceLock::new();
        self.seed.unwrap_or_else(|| {
            *PICKED.get_or_init(|| {
                let seed = sys::random() % 1_000_000;
                log::error!(
                    "process {}: to replay its faults, set FI_SOFTEFA_SEED={seed}",
                    std::process::id()
                );
                seed
            })
        })
    }

    /// Calls `changed`, on a thread of its own, with each new condition.
    pub fn watch(self: &Arc<Self>, mut changed: impl FnMut(Condition) + Send + 'static) -> Result<Watch> {
        let (stop, mut known) = (Arc::new(AtomicBool::new(false)), self.condition());
        let (faults, stopped) = (self.clone(), stop.clone());
        let thread = sys::spawn("softefa-watch", move || {
            loop {
                let (seen, now) = (faults.changes(), clock::now());
                if stopped.load(Ordering::SeqCst) {
                    return;
                }
                let condition = faults.condition();
                if std::mem::replace(&mut known, condition) != condition {
                    changed(condition);
                }
                faults.table.own().await_change(seen, faults.plan().next_change(now));
            }
        })?;
        Ok(Watch { faults: self.clone(), stop, thread: Some(thread) })
    }
}

/// When its drop returns, the callback has run for the last time.
pub struct Watch {
    faults: Arc<ActiveFaults>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::SeqCst);
        self.faults.table.own().announce_change();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
