//! The thread that finishes flushes and watches doorbells. It sleeps while no queue pair needs it.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::Result;
use crate::os::sys;

/// A shared queue pair, as its CQs, the dispatcher and the worker call it.
pub trait AnyQp: Send + Sync {
    /// For a program that polls or arms one of its CQs.
    fn progress(&self);
    /// For the worker, so it never blocks. True if the worker must call again.
    fn service(&self) -> bool;
    /// Moves it to ERR soon, with an event. Any lock may be held.
    fn fail(&self);
}

/// The pause between rounds grows from the first of these to the second while nothing new comes.
const PAUSE: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(1)];

#[derive(Default)]
struct State {
    /// Queue pairs that have been added since the thread last looked.
    joined: Vec<Arc<dyn AnyQp>>,
    thread: Option<JoinHandle<()>>,
    stop: bool,
}

#[derive(Default)]
pub struct Worker {
    state: Mutex<State>,
    wake: Condvar,
}

impl Worker {
    pub fn start() -> Result<Arc<Self>> {
        let worker = Arc::new(Self::default());
        let theirs = worker.clone();
        worker.state.lock().thread = Some(sys::spawn("softefa-worker", move || theirs.run())?);
        Ok(worker)
    }

    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.stop = true;
        state.joined.clear();
        let thread = state.thread.take();
        drop(state);
        self.wake.notify_one();
        let _ = thread.map(JoinHandle::join);
    }

    /// The queue pair is serviced until it says that it needs no more.
    pub fn add(&self, qp: Arc<dyn AnyQp>) {
        self.state.lock().joined.push(qp);
        self.wake.notify_one();
    }

    fn run(&self) {
        let (mut list, mut last_joined) = (Vec::<Arc<dyn AnyQp>>::new(), Instant::now());
        let mut state = self.state.lock();
        while !state.stop {
            for qp in state.joined.drain(..) {
                last_joined = Instant::now();
                if !list.iter().any(|listed| Arc::ptr_eq(listed, &qp)) {
                    list.push(qp);
                }
            }
            MutexGuard::unlocked(&mut state, || list.retain(|qp| qp.service()));
            if state.stop || !state.joined.is_empty() {
                continue;
            }
            if list.is_empty() {
                self.wake.wait(&mut state);
            } else {
                self.wake.wait_for(&mut state, (last_joined.elapsed() / 8).clamp(PAUSE[0], PAUSE[1]));
            }
        }
    }
}
