//! Verbs objects that any thread may use, and that work while the program is away.
//!
//! The provider drives a bare [`Qp`](super::Qp) from its own polls. The C API needs more: queues of
//! fixed depth, completion queues, events and doorbells.
//!
//! Locks are taken in this order: a queue pair's state, its engine, its ledger, a CQ, and then the
//! dispatcher or the worker. The service thread comes in at the engine, so whatever a completion
//! does to a queue pair's state is noted in a flag, and done by the next to take that state.

mod cq;
mod events;
mod ledger;
mod live;
mod queue_pair;
mod var;
mod worker;

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use cq::{Channel, Completion, Cq, Opcode};
pub use events::{Dispatcher, Event, EventKind, Owner, Subject};
pub use queue_pair::{Caps, QueuePair, Request};
pub use var::{Doorbells, MAX_VAR, Var};
use worker::Worker;

use super::{Condition, Device};
use crate::error::Result;
use crate::os::Signal;
use crate::sim::Watch;

/// Keeps an object in use.
pub type Hold = Arc<dyn Any + Send + Sync>;

/// What a context runs in the background.
pub struct Driver {
    device: Arc<Device>,
    pub events: Arc<Dispatcher>,
    worker: Arc<Worker>,
    /// What the events have told of so far.
    reported: Arc<Mutex<Condition>>,
    _watch: Watch,
}

impl Driver {
    pub fn start(device: &Arc<Device>) -> Result<Self> {
        let (events, reported) = (Arc::new(Dispatcher::new()?), Arc::<Mutex<Condition>>::default());
        let (their_events, theirs) = (events.clone(), reported.clone());
        report(&events, &mut reported.lock(), device.condition());
        let _watch = device.watch(move |now| report(&their_events, &mut theirs.lock(), now))?;
        Ok(Self { device: device.clone(), events, worker: Worker::start()?, reported, _watch })
    }

    /// Returns once the events for the change are raised, so that the next change cannot hide it.
    pub fn set_faults(&self, list: &str) -> Result<()> {
        let user = self.device.users().into_iter().find(|user| user.is_this_process);
        let user = user.ok_or_else(|| err!(libc::EIO, "the device's state on this host is damaged"))?;
        self.device.set_faults(user.id, None, list)?;
        while *self.reported.lock() != self.device.condition() {
            std::thread::sleep(Duration::from_micros(100));
        }
        Ok(())
    }

    /// Outwaits every launch of a send that has begun: one may be copying from an MR just closed.
    pub fn outwait_launches(&self) {
        self.events.queue_pairs().iter().for_each(|qp| qp.outwait());
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.events.stop();
        self.worker.stop();
    }
}

fn report(events: &Dispatcher, known: &mut Condition, now: Condition) {
    if now.port_down != known.port_down {
        events.raise(if now.port_down { EventKind::PortDown } else { EventKind::PortUp }, Subject::Device);
    }
    if now.fatal && !known.fatal {
        events.raise(EventKind::DeviceFatal, Subject::Device);
        events.queue_pairs().iter().for_each(|qp| qp.condemn());
    }
    *known = now;
}

/// Takes something whose presence `ready` shows. Signal handlers do not end the wait.
fn take_within<T>(ready: &Signal, timeout: Option<Duration>, take: impl Fn() -> Option<T>) -> Result<T> {
    let deadline = timeout.map(|timeout| Instant::now() + timeout);
    loop {
        if let Some(taken) = take() {
            return Ok(taken);
        }
        ensure!(deadline.is_none_or(|at| Instant::now() < at), libc::EAGAIN, "there is no event");
        ready.wait(deadline);
    }
}
