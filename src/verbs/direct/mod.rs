//! The hardware's own queues, which libfabric's direct data path uses.
//!
//! A program then posts and polls with no call at all. So one thread plays the device: it watches the doorbells, posts
//! what they announce, and writes the completions.

mod format;
mod rings;

use std::collections::BTreeMap;
use std::sync::{Arc, Once, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

use super::cq::Cq;
use super::qp::Qp;
use crate::efa::Context;
use crate::error::{Result, contain};
use crate::os::fork::PerProcess;
use crate::os::{clock, sys};
pub use rings::Layout;
use rings::{CqRing, Page, WorkRings};

/// The pause between rounds grows from the first of these to the second while nothing happens.
const PAUSE: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(1)];

static CURRENT: PerProcess<Mutex<Weak<Thread>>> = PerProcess::new();

enum Rings {
    Work(Box<WorkRings>),
    Cq(CqRing),
}

#[derive(Default)]
struct State {
    rings: Slab<Rings>,
    /// By device.
    pages: BTreeMap<usize, Weak<Page>>,
    stop: bool,
}

impl State {
    /// True if anything moved.
    fn run(&mut self) -> bool {
        self.rings.iter_mut().fold(false, |moved, (_, rings)| match rings {
            Rings::Work(rings) => rings.take() | moved,
            Rings::Cq(ring) => ring.fill() | moved,
        })
    }
}

/// Lives as long as any queue is `Watched`.
struct Thread {
    state: Arc<Mutex<State>>,
    thread: Option<JoinHandle<()>>,
}

impl Thread {
    fn get() -> Result<Arc<Self>> {
        let mut current = CURRENT.get().lock();
        if let Some(thread) = current.upgrade() {
            return Ok(thread);
        }
        let state = Arc::<Mutex<State>>::default();
        let theirs = state.clone();
        let thread =
            Arc::new(Self { state, thread: Some(sys::spawn("softefa-queues", move || run(&theirs))?) });
        *current = Arc::downgrade(&thread);
        Ok(thread)
    }
}

fn run(state: &Mutex<State>) {
    // The default of 50 µs would dwarf the pause.
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
    let (mut state, mut last_work) = (state.lock(), Instant::now());
    while !state.stop {
        if contain(|| Ok(state.run())).unwrap_or(false) {
            last_work = Instant::now();
            MutexGuard::bump(&mut state);
        } else {
            MutexGuard::unlocked(&mut state, || {
                clock::sleep((last_work.elapsed() / 8).clamp(PAUSE[0], PAUSE[1]))
            });
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.state.lock().stop = true;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Whether the user has asked for these queues. They cost a thread that polls, so it takes libfabric's own variable.
pub fn is_offered() -> bool {
    std::env::var("FI_EFA_USE_DATA_PATH_DIRECT")
        .is_ok_and(|value| crate::settings::switch(value.trim()) == Ok(true))
}

/// Call before a command that changes or destroys an object. A device would have fetched by then what was rung for.
pub fn catch_up() {
    let thread = CURRENT.get().lock().upgrade();
    thread.iter().for_each(|thread| _ = thread.state.lock().run());
}

extern "C" fn catch_up_at_exit() {
    let _ = contain(|| {
        // A signal handler may be exiting from a call that holds either lock.
        let thread = CURRENT.get().try_lock().and_then(|current| current.upgrade());
        Ok(thread.and_then(|thread| Some(thread.state.try_lock_for(PAUSE[1] * 100)?.run())))
    });
}

/// A QP's or a CQ's rings, which the thread serves for as long as this lives.
pub struct Watched {
    /// A CQ's ring, or a QP's for sends and for receives.
    pub layouts: Vec<Layout>,
    thread: Arc<Thread>,
    index: usize,
}

impl Watched {
    fn new(context: &Context, make: impl FnOnce(&Arc<Page>) -> (Vec<Layout>, Rings)) -> Result<Self> {
        let thread = Thread::get()?;
        let mut state = thread.state.lock();
        let page = state
            .pages
            .get(&context.dev_idx)
            .and_then(Weak::upgrade)
            .map_or_else(|| Page::alloc(context), Ok)?;
        state.pages.insert(context.dev_idx, Arc::downgrade(&page));
        let (layouts, rings) = make(&page);
        let index = state.rings.insert(rings);
        drop(state);
        Ok(Self { layouts, thread, index })
    }

    pub fn qp(qp: &Arc<Qp>) -> Result<Self> {
        // After the adapter's own, which the QP has brought, so that it runs before that.
        static EXIT_HOOK: Once = Once::new();
        EXIT_HOOK.call_once(|| sys::at_exit(catch_up_at_exit));
        Self::new(&qp.pd.device.context, |page| {
            let rings = WorkRings::new(page, qp.clone());
            (rings.layouts(), Rings::Work(Box::new(rings)))
        })
    }

    /// `is_rung` says that the program knows of the CQ's doorbell.
    pub fn cq(cq: &Arc<Cq>, is_rung: bool) -> Result<Self> {
        Self::new(&cq.device.context, |page| {
            let ring = CqRing::new(page, cq.clone(), is_rung);
            (ring.layouts(), Rings::Cq(ring))
        })
    }

    /// Call when the QP has moved to RESET.
    pub fn rewind(&self) {
        if let Rings::Work(rings) = &mut self.thread.state.lock().rings[self.index] {
            rings.rewind();
        }
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.thread.state.lock().rings.remove(self.index);
    }
}
