//! What a context runs in the background for its shared objects.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::events::{Dispatcher, EventKind, Subject};
use super::worker::Worker;
use crate::efa::context::Context;
use crate::error::Result;
use crate::sim::{Condition, Watch};

pub struct Background {
    context: Arc<Context>,
    pub events: Arc<Dispatcher>,
    pub(super) worker: Arc<Worker>,
    /// The device's condition, as the events raised so far have reported it.
    reported: Arc<Mutex<Condition>>,
    _watch: Watch,
}

impl Background {
    pub fn start(context: &Arc<Context>) -> Result<Self> {
        let (events, reported) = (Arc::new(Dispatcher::new()?), Arc::<Mutex<Condition>>::default());
        let (their_events, theirs) = (events.clone(), reported.clone());
        report(&events, &mut reported.lock(), context.condition());
        let _watch =
            context.device.faults.watch(move |now| report(&their_events, &mut theirs.lock(), now))?;
        Ok(Self { context: context.clone(), events, worker: Worker::start()?, reported, _watch })
    }

    /// Returns once the events for the change are raised, so that the next change cannot hide it.
    pub fn set_faults(&self, list: &str) -> Result<()> {
        let user = self.context.users().into_iter().find(|user| user.is_this_process);
        let user = user.ok_or_else(|| err!(libc::EIO, "the device's state on this host is damaged"))?;
        self.context.set_faults(user.id, None, list)?;
        while *self.reported.lock() != self.context.condition() {
            std::thread::sleep(Duration::from_micros(100));
        }
        Ok(())
    }
}

impl Drop for Background {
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
        events.queue_pairs().iter().for_each(|qp| qp.fail());
    }
    *known = now;
}
