//! Call sites, each kept once for the life of the process.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::names::{self, Address};
use super::unwind::Known;
use crate::os::fork::PerProcess;

struct Stack {
    /// Innermost first.
    frames: Vec<Address>,
    id: u64,
    uses: AtomicU64,
    lines: OnceLock<Vec<String>>,
}

/// A place from which the program calls us, together with all that place's callers.
#[derive(Clone, Copy)]
pub struct CallSite(&'static Stack);

impl CallSite {
    /// Quick from the second time on.
    pub fn here() -> Self {
        thread_local!(static KNOWN: RefCell<Known<CallSite>> = RefCell::default());
        // A thread that is ending, or is in a signal handler, goes without.
        let known = KNOWN.try_with(|known| Some(known.try_borrow_mut().ok()?.here(Self::of)));
        known.ok().flatten().unwrap_or_else(|| Known::default().here(Self::of))
    }

    pub(super) fn of(return_addresses: &[usize]) -> Self {
        static ALL: PerProcess<Mutex<FxHashMap<u64, CallSite>>> = PerProcess::new();
        let frames = Vec::from_iter(return_addresses.iter().filter_map(|at| Address::in_program(*at)));
        let id = FxBuildHasher.hash_one(Vec::from_iter(frames.iter().map(|frame| frame.offset)));
        let stack = || Stack { frames, id, uses: AtomicU64::new(0), lines: OnceLock::new() };
        *ALL.get().lock().entry(id).or_insert_with(|| Self(Box::leak(Box::new(stack()))))
    }

    /// The same in every run of one build of the program.
    pub fn id(self) -> u64 {
        self.0.id
    }

    /// How often `count_use` has been called.
    pub fn uses(self) -> u64 {
        self.0.uses.load(Ordering::Relaxed)
    }

    /// Gives the new count. Threads that race may lose a use, which costs less than a locked instruction would.
    pub fn count_use(self) -> u64 {
        let uses = self.uses() + 1;
        self.0.uses.store(uses, Ordering::Relaxed);
        uses
    }

    /// Such as "main at app.c:17", or with no debug information "MPI_Send in libmpi.so.40+0x8f1c2". The first call is slow.
    pub fn lines(self) -> &'static [String] {
        self.0.lines.get_or_init(|| crate::os::sys::uncancellable(|| names::lines(&self.0.frames)))
    }
}
