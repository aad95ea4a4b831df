//! The thread that runs queue pairs while their programs do not, as the hardware would.
//!
//! While a program polls, the thread only looks in on it once a tick. When a tick goes unanswered
//! it takes the queue pair over, asks peers to wake it, and sleeps until they do. With every
//! queue pair taken over there are no ticks, so an idle process uses no CPU.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::epoll;
use slab::Slab;

use super::attention::{Attention, SOCKETS, SWEEP, UNANSWERED};
use crate::error::{Context, Result, contain};
use crate::os::biased::Lock;
use crate::os::clock;
use crate::os::fork::{Fd, PerProcess};
use crate::os::signal::wait_readable;
use crate::os::tsan::Ignoring;
use crate::os::{Signal, fence, sys};

/// The shortest and the longest. In a virtual machine a tick takes some 30 µs from the program's core, so ticks grow
/// for as long as none leads to a takeover.
pub(super) const TICKS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(4)];
/// They grow by this fraction of the time that passes, so a takeover is late by 6% at most of the time spent polling.
const TICK_GROWTH: u32 = 32;
/// When one of a queue pair's descriptors is ready, its program has this long to poll before the thread steps
/// in.
const GRACE: Duration = Duration::from_micros(20);
/// Ticks go on for a while after the last poll, so that a program that blocks often need not wake us.
const SPARE_TICKS: u32 = 8;
/// Closing gives up on peers after the first of these without progress, or after the second in all.
const LINGER: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
const WAKE_TOKEN: u64 = u64::MAX;

static CURRENT: PerProcess<Mutex<Weak<Service>>> = PerProcess::new();

/// A queue pair, as the thread runs it.
pub trait Served: Send {
    /// Works for the absent program. Says when to come again, should no descriptor have news before.
    fn serve(&mut self, attention: &Attention) -> Option<Instant>;
    /// `None` once peers have taken all that was posted; until then, a figure that rises as they do.
    fn delivering(&mut self) -> Option<u64>;
    /// `serve` has panicked. All work is to end in errors, so that the program does not wait for ever.
    fn fail(&mut self);
}

pub struct Client {
    qp: Arc<Lock<dyn Served>>,
    attention: Arc<Attention>,
    descriptor: Arc<dyn AsFd + Send + Sync>,
    /// When the thread has to look at it, tick or no tick.
    due: Option<Instant>,
    has_failed: bool,
}

struct Shared {
    clients: Mutex<Slab<Client>>,
    poller: Fd,
    wake: Signal,
    ticking: AtomicBool,
    stop: AtomicBool,
}

#[derive(Default)]
struct Schedule {
    /// When the thread has to run, should no descriptor have news before.
    deadline: Option<Instant>,
    next_tick: Option<Instant>,
    spare_ticks: u32,
    /// How far ticks have grown.
    growth: Duration,
}

/// Lives as long as the process has a queue pair.
pub struct Service {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    pub fn get() -> Result<Arc<Self>> {
        #[cfg(test)]
        if let Some(service) = by_hand::NEXT.take() {
            return Ok(service);
        }
        let mut current = CURRENT.get().lock();
        if let Some(service) = current.upgrade() {
            return Ok(service);
        }
        static EXIT_HOOK: Once = Once::new();
        EXIT_HOOK.call_once(|| sys::at_exit(linger_at_exit));
        let shared = Shared::new()?;
        let theirs = shared.clone();
        let service = Arc::new(Self { shared, thread: Some(sys::spawn("softefa", move || theirs.run())?) });
        *current = Arc::downgrade(&service);
        Ok(service)
    }

    pub fn add(&self, client: Client) -> Result<usize> {
        let mut clients = self.shared.clients.lock();
        self.shared.watch(&*client.descriptor, clients.vacant_key() as u64)?;
        Ok(clients.insert(client))
    }

    /// When this returns, the thread has left the client's queue pair for good.
    pub fn remove(&self, client: usize) {
        let client = self.shared.clients.lock().remove(client);
        let _ = epoll::delete(&self.shared.poller, &*client.descriptor);
    }

    pub fn wake(&self) {
        self.shared.wake.raise();
    }

    /// Call after taking a queue pair back.
    pub fn keep_ticking(&self) {
        if !self.shared.ticking.load(Ordering::SeqCst) {
            self.wake();
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::SeqCst);
        self.wake();
        let _ = sys::uncancellable(|| self.thread.take().map(JoinHandle::join));
    }
}

impl Shared {
    fn new() -> Result<Arc<Self>> {
        fence::register();
        let shared = Self {
            clients: Mutex::default(),
            poller: Fd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))
                .context("cannot make an epoll")?,
            wake: Signal::new()?,
            ticking: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        };
        shared.watch(&shared.wake, WAKE_TOKEN)?;
        Ok(Arc::new(shared))
    }

    fn watch(&self, fd: impl AsFd, token: u64) -> Result<()> {
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&self.poller, fd, epoll::EventData::new_u64(token), flags)
            .context("cannot watch a descriptor")
    }

    fn run(&self) {
        // The default of 50 µs would dwarf `GRACE`.
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
        let mut schedule = Schedule::default();
        while !self.stop.load(Ordering::SeqCst) {
            // epoll's own timeout counts in milliseconds.
            self.run_once(wait_readable(self.poller.as_fd(), schedule.deadline), &mut schedule);
        }
    }

    fn run_once(
        &self,
        any_ready: bool,
        Schedule { deadline, next_tick, spare_ticks, growth }: &mut Schedule,
    ) {
        let ready = any_ready.then(|| sys::ready(self.poller.as_fd())).inspect(|_| self.wake.clear());
        let mut clients = self.clients.lock();
        let now = clock::now();
        for token in ready.into_iter().flatten() {
            clients.get_mut(token as usize).into_iter().for_each(|client| client.note_news(now));
        }
        let tick = next_tick.is_none_or(|at| at <= now);
        if tick {
            let period = TICKS[0] + *growth;
            *growth = (*growth + period / TICK_GROWTH).min(TICKS[1] - TICKS[0]);
            (*next_tick, *spare_ticks) = (Some(now + period), spare_ticks.saturating_sub(1));
        }
        // Stored before the queue pairs are looked at, so that a program that resumes meanwhile is seen,
        // or wakes us.
        self.ticking.store(*spare_ticks > 0, Ordering::SeqCst);
        let mut is_taken_over = false;
        for (_, client) in clients.iter_mut() {
            if client.step(now, tick) {
                *spare_ticks = SPARE_TICKS;
                is_taken_over |= client.qp.is_lent();
            }
        }
        if is_taken_over || *spare_ticks < SPARE_TICKS {
            (*growth, *next_tick) = (Duration::ZERO, (*next_tick).min(Some(now + TICKS[0])));
        }
        self.ticking.store(*spare_ticks > 0, Ordering::SeqCst);
        let due = clients.iter().filter_map(|(_, client)| client.due);
        *deadline = due.chain(next_tick.filter(|_| *spare_ticks > 0)).min();
        parking_lot::MutexGuard::unlock_fair(clients);
    }
}

impl Client {
    pub fn new(
        qp: Arc<Lock<dyn Served>>,
        attention: Arc<Attention>,
        descriptor: Arc<dyn AsFd + Send + Sync>,
    ) -> Self {
        Self { qp, attention, descriptor, due: None, has_failed: false }
    }

    fn note_news(&mut self, now: Instant) {
        self.attention.raise(SOCKETS);
        if !self.qp.is_lent() {
            self.attention.raise(UNANSWERED);
            self.due = Some(self.due.map_or(now + GRACE, |due| due.min(now + GRACE)));
        }
    }

    /// True if the program may have the queue pair.
    fn step(&mut self, now: Instant, tick: bool) -> bool {
        let is_due = self.due.take_if(|at| *at <= now).is_some();
        let Self { qp, attention, due, has_failed, .. } = self;
        !*has_failed
            && attention.visit(qp, is_due, tick || is_due, |qp| match contain(|| Ok(qp.serve(attention))) {
                Ok(again) => *due = again,
                Err(_) => {
                    log::error!("internal error in the adapter's thread: a queue pair's work will fail");
                    *has_failed = true;
                    let _ = contain(|| {
                        qp.fail();
                        Ok(())
                    });
                }
            })
    }
}

/// Waits, within bounds, until `delivering` gives `None`. A change in its figure is progress, unless to 0.
pub fn linger(mut delivering: impl FnMut() -> Option<u64>) {
    let started = clock::now();
    let (mut figure, mut changed) = (None, started);
    while let now @ Some(_) = delivering() {
        if now != figure && now != Some(0) {
            (figure, changed) = (now, clock::now());
        }
        if (clock::now() - changed) > LINGER[0] || (clock::now() - started) > LINGER[1] {
            return log::warn!("closing with sends that a peer has not taken");
        }
        clock::sleep(Duration::from_micros(100));
    }
}

/// A program may exit straight after an inject that is still queued here.
///
/// It may do so from a signal handler that has interrupted one of our calls. So this blocks on no lock that such a
/// call could hold, and passes over the queue pair that the call is in.
extern "C" fn linger_at_exit() {
    let _ignoring = Ignoring::begin();
    let _ = contain(|| {
        let Some(service) = CURRENT.get().try_lock().and_then(|current| current.upgrade()) else {
            return Ok(());
        };
        linger(|| {
            let Some(clients) = service.shared.clients.try_lock() else { return Some(0) };
            let others = clients.iter().filter(|(_, client)| !client.qp.is_owner_this_thread());
            let figures = others.filter_map(|(_, Client { qp, attention, .. })| {
                attention.raise(SWEEP);
                // Another thread may be in it, and then it may have work left.
                (!qp.has_guest()).then(|| qp.try_visit(|qp| qp.delivering())).flatten().unwrap_or(Some(0))
            });
            figures.reduce(u64::wrapping_add).inspect(|_| service.wake())
        });
        Ok(())
    });
}

/// A service with no thread, for a test on a virtual clock.
#[cfg(test)]
pub mod by_hand {
    use std::cell::Cell;

    use super::{Arc, AsFd, Instant, Schedule, Service, Shared, clock, wait_readable};

    thread_local! {
        pub(super) static NEXT: Cell<Option<Arc<Service>>> = const { Cell::new(None) };
    }

    pub struct ServiceByHand(Arc<Service>, Schedule);

    impl ServiceByHand {
        /// It serves the next queue pair that this thread creates.
        pub fn for_next_qp() -> Self {
            let service = Arc::new(Service { shared: Shared::new().unwrap(), thread: None });
            NEXT.set(Some(service.clone()));
            Self(service, Schedule::default())
        }

        pub fn deadline(&self) -> Option<Instant> {
            self.1.deadline
        }

        /// Does what the thread would, if it would wake now.
        pub fn run(&mut self) {
            let any_ready = wait_readable(self.0.shared.poller.as_fd(), Some(Instant::now()));
            if any_ready || self.1.deadline.is_some_and(|at| at <= clock::now()) {
                self.0.shared.run_once(any_ready, &mut self.1);
            }
        }
    }
}
