//! The thread that runs queue pairs while their programs do not, as the hardware would.
//!
//! While a program polls, the thread only looks in on it once a tick. When a tick goes unanswered
//! it takes the engine over, asks peers to ring the doorbell, and sleeps until they do. With every
//! queue pair taken over there are no ticks, so an idle process uses no CPU.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Once, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::epoll;
use slab::Slab;

use super::{Engine, Listener};
use crate::error::{Context, Result};
use crate::os::biased::Lock;
use crate::os::fork::{Fd, PerProcess};
use crate::os::signal::wait_readable;
use crate::os::{Signal, fence, sys};

const TICK: Duration = Duration::from_millis(1);
/// Ticks go on for a while after the last poll, so that a program that blocks often need not wake us.
const SPARE_TICKS: u32 = 8;
/// Closing gives up on peers after this long without progress, and after the second in all.
const LINGER: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
const WAKE_TOKEN: u64 = u64::MAX;

/// Reasons for whoever runs an engine next to leave the fast path.
pub mod attention {
    pub const SOCKETS: u8 = 1;
    pub const SWEEP: u8 = 1 << 1;
    /// Set by each tick, and cleared by a poll.
    pub const UNANSWERED: u8 = 1 << 2;
}

static CURRENT: PerProcess<Mutex<Weak<Service>>> = PerProcess::new();

pub struct Client {
    engine: Arc<Lock<Engine>>,
    attention: Arc<AtomicU8>,
    listener: Arc<dyn Listener>,
    poller: Arc<Fd>,
    due: Option<Instant>,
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
        self.shared.watch(&*client.poller, clients.vacant_key() as u64)?;
        Ok(clients.insert(client))
    }

    /// When this returns, the thread has left the client's engine for good.
    pub fn remove(&self, client: usize) {
        let client = self.shared.clients.lock().remove(client);
        let _ = epoll::delete(&self.shared.poller, &*client.poller);
    }

    pub fn wake(&self) {
        self.shared.wake.raise();
    }

    /// Call after taking an engine back.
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
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn watch(&self, fd: impl AsFd, token: u64) -> Result<()> {
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&self.poller, fd, epoll::EventData::new_u64(token), flags)
            .context("cannot watch a descriptor")
    }

    fn run(&self) {
        let (mut deadline, mut next_tick, mut spare_ticks) = (None, Instant::now(), 0u32);

        while !self.stop.load(Ordering::SeqCst) {
            // epoll's own timeout counts in milliseconds.
            let any_ready = wait_readable(self.poller.as_fd(), deadline);
            let mut clients = self.clients.lock();
            if any_ready {
                let ready = sys::ready(self.poller.as_fd());
                self.wake.clear();
                for client in ready.filter_map(|token| clients.get(token as usize)) {
                    client.attention.fetch_or(attention::SOCKETS, Ordering::SeqCst);
                }
            }
            let now = Instant::now();
            let tick = now >= next_tick;
            if tick {
                (next_tick, spare_ticks) = (now + TICK, spare_ticks.saturating_sub(1));
            }
            // Said before looking, so that a program that resumes meanwhile is seen, or wakes us.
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
        engine: Arc<Lock<Engine>>,
        attention: Arc<AtomicU8>,
        listener: Arc<dyn Listener>,
        poller: Arc<Fd>,
    ) -> Self {
        Self { engine, attention, listener, poller, due: None }
    }

    /// True if the program has the engine.
    fn step(&mut self, now: Instant, tick: bool) -> bool {
        let was_lent = self.engine.is_lent();
        let wanted = if was_lent {
            self.attention.load(Ordering::SeqCst) != 0 || self.due.is_some_and(|at| at <= now)
        } else {
            self.due = None;
            tick && self.attention.fetch_or(attention::UNANSWERED, Ordering::SeqCst) & attention::UNANSWERED
                != 0
        };
        if wanted {
            self.due =
                self.engine.try_visit(|engine| serve(engine, &self.attention, &*self.listener)).flatten();
        }
        // An engine that was lent only just now may have missed its attention, so it needs a tick too.
        !(was_lent && self.engine.is_lent())
    }
}

#[cold]
pub fn take_attention(attention: &AtomicU8, engine: &mut Engine) {
    if attention.swap(0, Ordering::SeqCst) & attention::SOCKETS != 0 {
        engine.serve_sockets();
    }
}

/// Runs an engine for its absent program. Says when to come again, if before the next doorbell.
pub fn serve(engine: &mut Engine, attention: &AtomicU8, listener: &dyn Listener) -> Option<Instant> {
    take_attention(attention, engine);
    let due = engine.settle();
    if !engine.events().is_empty() {
        listener.notify(engine.events());
    }
    due
}

/// Has every queue pair of the process sweep soon.
pub fn sweep_all() {
    let Some(service) = CURRENT.get().lock().upgrade() else { return };
    for (_, client) in service.shared.clients.lock().iter() {
        client.attention.fetch_or(attention::SWEEP, Ordering::SeqCst);
    }
    service.wake();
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
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// Waits, without bound, until no peer can touch some memory: a stopped one would copy on when resumed.
pub fn outwait_peers(mut is_free: impl FnMut() -> bool) {
    let (started, mut said) = (Instant::now(), false);
    while !is_free() {
        if started.elapsed() > LINGER[1] && !std::mem::replace(&mut said, true) {
            log::error!("closing waits for a peer that is in the middle of a transfer. Is it stopped?");
        }
        std::thread::sleep((started.elapsed() / 8).min(Duration::from_millis(10)));
    }
}

/// A program may exit straight after an inject that is still queued here.
extern "C" fn linger_at_exit() {
    let _ = crate::error::contain(|| {
        let Some(service) = CURRENT.get().lock().upgrade() else { return Ok(()) };
        linger(|| {
            let clients = service.shared.clients.lock();
            let figures = clients.iter().filter_map(|(_, client)| {
                client.attention.fetch_or(attention::SWEEP, Ordering::SeqCst);
                // Another thread may be in it, and then it may have work left.
                client.engine.try_visit(|engine| engine.delivering()).unwrap_or(Some(0))
            });
            let figure = figures.reduce(u64::wrapping_add);
            service.wake();
            figure
        });
        Ok(())
    });
}
