//! Waiting for completions: a `Notifier` that has been armed fires once, on its `Channel`.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use crate::error::Result;
use crate::os::Signal;

/// How the program knows an object.
#[derive(Clone, Copy, Default)]
pub struct Owner {
    pub handle: usize,
    pub user_data: u64,
}

#[derive(Default)]
struct Fired {
    /// The owners of the notifiers whose events are unread, each once.
    unread: VecDeque<Owner>,
    /// How many events there have ever been.
    count: u64,
}

/// Any number of notifiers may share one.
pub struct Channel {
    fired: Mutex<Fired>,
    changed: Condvar,
    /// Readable while an event is unread.
    descriptor: Option<Signal>,
}

impl Channel {
    pub fn new(has_descriptor: bool) -> Result<Arc<Self>> {
        let descriptor = has_descriptor.then(Signal::new).transpose()?;
        Ok(Arc::new(Self { fired: Mutex::default(), changed: Condvar::new(), descriptor }))
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.as_ref().map(Signal::as_fd)
    }

    pub fn event_count(&self) -> u64 {
        self.fired.lock().count
    }

    /// Waits until there have been more than `seen` events, or the deadline. It takes none, so that all
    /// waiters wake.
    pub fn wait(&self, seen: u64, deadline: Option<Instant>) {
        let (mut fired, is_quiet) = (self.fired.lock(), |fired: &mut Fired| fired.count == seen);
        match deadline {
            Some(at) => drop(self.changed.wait_while_until(&mut fired, is_quiet, at)),
            None => self.changed.wait_while(&mut fired, is_quiet),
        }
    }

    /// The oldest unread event. Signal handlers do not end the wait for one.
    pub fn take(&self, deadline: Option<Instant>) -> Result<Owner> {
        loop {
            let (owner, seen) = self.change(|fired| (fired.unread.pop_front(), fired.count));
            if let Some(owner) = owner {
                return Ok(owner);
            }
            ensure!(deadline.is_none_or(|at| Instant::now() < at), libc::EAGAIN, "there is no event");
            self.wait(seen, deadline);
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Fired) -> T) -> T {
        let mut fired = self.fired.lock();
        let result = change(&mut fired);
        self.descriptor.iter().for_each(if fired.unread.is_empty() { Signal::clear } else { Signal::raise });
        result
    }
}

/// A waiter arms it, looks once more, and sleeps. Notifying it while it is not armed costs one load.
pub struct Notifier {
    pub channel: Arc<Channel>,
    pub owner: Owner,
    armed: AtomicBool,
}

impl Notifier {
    pub fn new(channel: Arc<Channel>, owner: Owner) -> Arc<Self> {
        Arc::new(Self { channel, owner, armed: AtomicBool::new(false) })
    }

    /// Gives the count for `Channel::wait`.
    pub fn arm(&self) -> u64 {
        let fired = self.channel.fired.lock();
        self.armed.store(true, Ordering::SeqCst);
        fired.count
    }

    #[inline(always)]
    pub fn is_armed(&self) -> bool {
        self.armed.load(Ordering::SeqCst)
    }

    #[inline(always)]
    pub fn notify(&self) {
        if self.is_armed() {
            self.fire();
        }
    }

    #[cold]
    fn fire(&self) {
        self.channel.change(|fired| {
            self.armed.store(false, Ordering::SeqCst);
            fired.count += 1;
            if fired.unread.iter().all(|owner| owner.handle != self.owner.handle) {
                fired.unread.push_back(self.owner);
            }
        });
        self.channel.changed.notify_all();
    }

    /// Takes back its unread event.
    pub fn withdraw(&self) {
        self.channel.change(|fired| fired.unread.retain(|owner| owner.handle != self.owner.handle));
    }
}
