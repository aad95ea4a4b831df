//! Asymmetric fences, for store-then-load races where one side is hot and the other rare.
//!
//! A `light` fence on one side and a `heavy` one on the other order as two full fences would,
//! across processes too. The light one is free: `membarrier` interrupts whoever runs it.

use std::sync::atomic::{AtomicBool, Ordering, compiler_fence, fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

static REGISTERED: AtomicBool = AtomicBool::new(false);

/// Quickest while the process has one thread.
pub fn register() {
    REGISTERED.store(membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok(), Ordering::Relaxed);
}

#[inline(always)]
pub fn light() {
    if REGISTERED.load(Ordering::Relaxed) {
        compiler_fence(Ordering::SeqCst);
    } else {
        fence(Ordering::SeqCst);
    }
}

pub fn heavy() {
    if membarrier(MembarrierCommand::GlobalExpedited).is_err() {
        // Our own threads then fence in full. A peer outside this sandbox may not, so outwait its
        // store buffer.
        fence(Ordering::SeqCst);
        std::thread::sleep(Duration::from_micros(20));
    }
}
