//! Asynchronous events, and the table that finds the object that each is about.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::worker::AnyQp;
use crate::efa::notify::Owner;
use crate::error::Result;
use crate::os::{Signal, sys, tsan};

/// Past this many unread events, the oldest go.
const MAX_EVENTS: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub enum EventKind {
    Drained,
    QpFatal,
    CqOverflow,
    PortDown,
    PortUp,
    DeviceFatal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Device,
    /// A queue pair, by its number.
    Qp(u16),
    /// A CQ, by its handle.
    Cq(usize),
}

pub struct Event {
    pub kind: EventKind,
    pub subject: Subject,
    pub owner: Owner,
}

/// The table holds one reference, and a running handler another.
struct Entry {
    owner: Owner,
    qp: Option<Arc<dyn AnyQp>>,
}

pub type Handler = Arc<dyn Fn(Event) + Send + Sync>;

#[derive(Default)]
struct State {
    table: FxHashMap<Subject, Arc<Entry>>,
    /// The unread events. Each one's subject is in `table`.
    queue: VecDeque<(EventKind, Subject)>,
    handler: Option<Handler>,
    thread: Option<JoinHandle<()>>,
    stop: bool,
}

pub struct Dispatcher {
    state: Mutex<State>,
    changed: Condvar,
    /// Raised while events wait and no handler is set.
    ready: Signal,
}

impl State {
    fn pop(&mut self) -> Option<(Event, Arc<Entry>)> {
        let (kind, subject) = self.queue.pop_front()?;
        let entry = self.table[&subject].clone();
        Some((Event { kind, subject, owner: entry.owner }, entry))
    }

    fn is_in_handler(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| thread.thread().id() == std::thread::current().id())
    }
}

fn log_dropped(kind: EventKind, subject: Subject) {
    log::warn!("dropped a {kind:?} event for unknown {subject:?}");
}

impl Dispatcher {
    pub(super) fn new() -> Result<Self> {
        let events = Self { state: Mutex::default(), changed: Condvar::new(), ready: Signal::new()? };
        events.insert(Subject::Device, Owner::default(), None);
        Ok(events)
    }

    pub(super) fn insert(&self, subject: Subject, owner: Owner, qp: Option<Arc<dyn AnyQp>>) {
        self.state.lock().table.insert(subject, Arc::new(Entry { owner, qp }));
    }

    /// Waits for a handler that is running for the object. None runs for it afterwards.
    pub fn remove(&self, subject: Subject, handle: usize) {
        let mut state = self.state.lock();
        // The number may have gone to another object since.
        let Some(entry) = state.table.get(&subject).filter(|entry| entry.owner.handle == handle).cloned()
        else {
            return;
        };
        state.table.remove(&subject);
        state.queue.iter().filter(|event| event.1 == subject).for_each(|event| log_dropped(event.0, subject));
        state.queue.retain(|event| event.1 != subject);
        self.announce(&state);
        self.wait_for_handler(&mut state, &entry);
    }

    pub(super) fn queue_pairs(&self) -> Vec<Arc<dyn AnyQp>> {
        self.state.lock().table.values().filter_map(|entry| entry.qp.clone()).collect()
    }

    pub(super) fn raise(&self, kind: EventKind, subject: Subject) {
        let mut state = self.state.lock();
        if !state.table.contains_key(&subject) {
            return log_dropped(kind, subject);
        }
        if state.queue.len() == MAX_EVENTS {
            log::warn!("dropped the oldest of {MAX_EVENTS} unread events");
            state.queue.pop_front();
        }
        state.queue.push_back((kind, subject));
        self.announce(&state);
    }

    /// The oldest event, unless a handler is set. Signal handlers do not end the wait for one.
    pub fn take(&self, deadline: Option<Instant>) -> Result<Event> {
        loop {
            let mut state = self.state.lock();
            if let Some((event, _)) = state.handler.is_none().then(|| state.pop()).flatten() {
                self.announce(&state);
                return Ok(event);
            }
            drop(state);
            ensure!(deadline.is_none_or(|at| Instant::now() < at), libc::EAGAIN, "there is no event");
            self.ready.wait(deadline);
        }
    }

    /// Waits for the handler that it replaces, if that is running.
    pub fn set_handler(self: &Arc<Self>, handler: Option<Handler>) -> Result<()> {
        let mut state = self.state.lock();
        if handler.is_some() && state.thread.is_none() {
            let theirs = self.clone();
            state.thread = Some(sys::spawn("softefa-events", move || theirs.run())?);
        }
        let replaced = std::mem::replace(&mut state.handler, handler);
        self.announce(&state);
        replaced.inspect(|replaced| self.wait_for_handler(&mut state, replaced));
        Ok(())
    }

    pub(super) fn stop(&self) {
        let mut state = self.state.lock();
        state.stop = true;
        self.changed.notify_all();
        // A handler that closes the device cannot wait for itself.
        if !state.is_in_handler() {
            let thread = state.thread.take();
            drop(state);
            let _ = thread.map(JoinHandle::join);
        }
    }

    fn announce(&self, state: &State) {
        if state.handler.is_none() && !state.queue.is_empty() {
            self.ready.raise()
        } else {
            self.ready.clear()
        }
        self.changed.notify_all();
    }

    /// Waits until the dispatching thread has let go of something that only it can share.
    fn wait_for_handler<T: ?Sized>(&self, state: &mut MutexGuard<State>, shared: &Arc<T>) {
        self.changed.wait_while(state, |state| Arc::strong_count(shared) > 1 && !state.is_in_handler());
    }

    fn run(&self) {
        let mut state = self.state.lock();
        while !state.stop {
            match state.handler.clone().and_then(|handler| Some((handler, state.pop()?))) {
                Some((handler, (event, entry))) => {
                    MutexGuard::unlocked(&mut state, || tsan::call_back(|| handler(event)));
                    drop((handler, entry));
                    self.changed.notify_all();
                }
                None => self.changed.wait(&mut state),
            }
        }
    }
}

impl AsFd for Dispatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}
