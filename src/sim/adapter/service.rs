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
use crate::os::fork::{Fd, PerProcess};
use crate::os::signal::wait_readable;
use crate::os::{Signal, fence, sys};

const TICK: Duration = Duration::from_millis(1);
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

/// Lives as long as the process has a queue pair.
pub struct Service {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    pub fn get() -> Result<Arc<Self>> {
        let mut current = CURRENT.get().lock();
        if let Some(service) = current.upgrade() {
            return Ok(service);
        }
        static EXIT_HOOK: Once = Once::new();
        EXIT_HOOK.call_once(|| sys::at_exit(linger_at_exit));
        fence::register();
        let shared = Arc::new(Shared {
            clients: Mutex::default(),
            poller: Fd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))
                .context("cannot make an epoll")?,
            wake: Signal::new()?,
            ticking: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        });
        shared.watch(&shared.wake, WAKE_TOKEN)?;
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
    fn watch(&self, fd: impl AsFd, token: u64) -> Result<()> {
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&self.poller, fd, epoll::EventData::new_u64(token), flags)
            .context("cannot watch a descriptor")
    }

    fn run(&self) {
        // The default of 50 µs would dwarf `GRACE`.
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
        let (mut deadline, mut next_tick, mut spare_ticks) = (None, Instant::now(), 0u32);

        while !self.stop.load(Ordering::SeqCst) {
            // epoll's own timeout counts in milliseconds.
            let any_ready = wait_readable(self.poller.as_fd(), deadline);
            let mut clients = self.clients.lock();
            let now = Instant::now();
            if any_ready {
                let ready = sys::ready(self.poller.as_fd());
                self.wake.clear();
                for token in ready {
                    clients.get_mut(token as usize).into_iter().for_each(|client| client.note_news(now));
                }
            }
            let tick = now >= next_tick;
            if tick {
                (next_tick, spare_ticks) = (now + TICK, spare_ticks.saturating_sub(1));
            }
            // Stored before the queue pairs are looked at, so that a program that resumes meanwhile is seen,
            // or wakes us.
            self.ticking.store(spare_ticks > 0, Ordering::SeqCst);
            for (_, client) in clients.iter_mut() {
                if client.step(now, tick) {
                    spare_ticks = SPARE_TICKS;
                }
            }
            self.ticking.store(spare_ticks > 0, Ordering::SeqCst);
            let due = clients.iter().filter_map(|(_, client)| client.due);
            deadline = due.chain((spare_ticks > 0).then_some(next_tick)).min();
            parking_lot::MutexGuard::unlock_fair(clients);
        }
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

/// Waits, within bounds, until `delivering` gives `None`. A change in its figure is progress.
pub fn linger(mut delivering: impl FnMut() -> Option<u64>) {
    let started = Instant::now();
    let (mut figure, mut changed) = (None, started);
    while let now @ Some(_) = delivering() {
        if now != figure {
            (figure, changed) = (now, Instant::now());
        }
        if changed.elapsed() > LINGER[0] || started.elapsed() > LINGER[1] {
            return log::warn!("closing with sends that a peer has not taken");
        }
        sys::sleep(Duration::from_micros(100));
    }
}

/// A program may exit straight after an inject that is still queued here.
extern "C" fn linger_at_exit() {
    let _ = contain(|| {
        let Some(service) = CURRENT.get().lock().upgrade() else { return Ok(()) };
        linger(|| {
            let clients = service.shared.clients.lock();
            let figures = clients.iter().filter_map(|(_, client)| {
                client.attention.raise(SWEEP);
                // Another thread may be in it, and then it may have work left.
                client.qp.try_visit(|qp| qp.delivering()).unwrap_or(Some(0))
            });
            let figure = figures.reduce(u64::wrapping_add);
            service.wake();
            figure
        });
        Ok(())
    });
}
