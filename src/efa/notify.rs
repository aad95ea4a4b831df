//! Waiting for completions: a `Notifier` that has been armed fires once, on its `Channel`.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::thread::futex;

use crate::error::Result;
use crate::os::Signal;

/// How the program knows an object.
#[derive(Clone, Copy, Default)]
pub struct Owner {
    pub handle: usize,
    pub user_data: u64,
}

/// Any number of notifiers may share one.
#[derive(Default)]
pub struct Channel {
    /// The owners of the notifiers whose events are unread, each once.
    unread: Mutex<VecDeque<Owner>>,
    /// How many events there have been, as a futex. It changes only under `unread`.
    count: AtomicU32,
    /// Threads in `wait`, without whom an event needs no system call.
    waiters: AtomicU32,
    /// Readable while an event is unread.
    descriptor: Option<Signal>,
    /// If set, it gets each event in place of `unread`.
    pass_on: Option<Box<dyn Fn(Owner) + Send + Sync>>,
}

impl Channel {
    pub fn new(has_descriptor: bool) -> Result<Arc<Self>> {
        let descriptor = has_descriptor.then(Signal::new).transpose()?;
        Ok(Arc::new(Self { descriptor, ..Self::default() }))
    }

    /// For a front that queues events in a format of its own.
    pub fn passing_on(take: impl Fn(Owner) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { pass_on: Some(Box::new(take)), ..Self::default() })
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.as_ref().map(Signal::as_fd)
    }

    pub fn event_count(&self) -> u32 {
        self.count.load(Ordering::SeqCst)
    }

    /// Waits until the count is no longer `seen`, or the deadline, and may return early. It takes no event, so that
    /// all waiters wake. False if a signal handler ended the wait.
    pub fn wait(&self, seen: u32, deadline: Option<Instant>) -> bool {
        // Under SA_RESTART the kernel would restart a wait that has no timeout.
        let left =
            deadline.map_or(Duration::from_secs(86_400), |at| at.saturating_duration_since(Instant::now()));
        self.waiters.fetch_add(1, Ordering::SeqCst);
        let woken = futex::wait(&self.count, futex::Flags::PRIVATE, seen, left.try_into().ok().as_ref());
        self.waiters.fetch_sub(1, Ordering::SeqCst);
        woken != Err(Errno::INTR)
    }

    /// Ends the `wait` of every thread that is in one, with no event. False if none is.
    pub fn interrupt(&self) -> bool {
        self.waiters.load(Ordering::SeqCst) > 0
            && futex::wake(&self.count, futex::Flags::PRIVATE, i32::MAX as u32).is_ok_and(|woken| woken > 0)
    }

    /// The oldest unread event. Signal handlers do not end the wait for one.
    pub fn take(&self, deadline: Option<Instant>) -> Result<Owner> {
        loop {
            let (owner, seen) = self.change(|unread| (unread.pop_front(), self.event_count()));
            if let Some(owner) = owner {
                return Ok(owner);
            }
            ensure!(deadline.is_none_or(|at| Instant::now() < at), libc::EAGAIN, "there is no event");
            self.wait(seen, deadline);
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut VecDeque<Owner>) -> T) -> T {
        let mut unread = self.unread.lock();
        let result = change(&mut unread);
        self.descriptor.iter().for_each(if unread.is_empty() { Signal::clear } else { Signal::raise });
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
    pub fn arm(&self) -> u32 {
        let _unread = self.channel.unread.lock();
        self.armed.store(true, Ordering::SeqCst);
        self.channel.event_count()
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
        let Channel { count, pass_on, .. } = &*self.channel;
        if let Some(take) = pass_on {
            if self.armed.swap(false, Ordering::SeqCst) {
                take(self.owner);
            }
            return;
        }
        self.channel.change(|unread| {
            self.armed.store(false, Ordering::SeqCst);
            count.fetch_add(1, Ordering::SeqCst);
            if unread.iter().all(|owner| owner.handle != self.owner.handle) {
                unread.push_back(self.owner);
            }
        });
        self.channel.interrupt();
    }

    /// Takes back its unread event.
    pub fn withdraw(&self) {
        self.channel.change(|unread| unread.retain(|owner| owner.handle != self.owner.handle));
    }
}
