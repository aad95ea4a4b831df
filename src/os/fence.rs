//! Asymmetric fences, for store-then-load races where one side is hot and the other rare.
//!
//! A `light` fence on one side and a heavy one on the other order as two full fences would. The
//! light one is free: `membarrier` interrupts whoever runs it.

use std::sync::atomic::{AtomicBool, Ordering, compiler_fence, fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use super::clock;

static REGISTERED: AtomicBool = AtomicBool::new(false);

/// Registers for `membarrier`, which is quickest while the process has one thread.
pub fn register() {
    let kinds = [MembarrierCommand::RegisterPrivateExpedited, MembarrierCommand::RegisterGlobalExpedited];
    REGISTERED.store(kinds.into_iter().all(|kind| membarrier(kind).is_ok()), Ordering::Relaxed);
}

#[inline(always)]
pub fn is_registered() -> bool {
    REGISTERED.load(Ordering::Relaxed)
}

/// Unless the process `is_registered`, a full fence has to follow.
#[inline(always)]
pub fn light_if_registered() {
    compiler_fence(Ordering::SeqCst);
}

#[inline(always)]
pub fn light() {
    #[cold]
    fn full() {
        fence(Ordering::SeqCst);
    }
    light_if_registered();
    if !is_registered() {
        full();
    }
}

/// Pairs with the light fences of this process.
pub fn heavy() {
    barrier(MembarrierCommand::PrivateExpedited);
}

/// Pairs with the light fences of every process, and so interrupts all that use softefa.
pub fn heavy_for_host() {
    barrier(MembarrierCommand::GlobalExpedited);
}

fn barrier(kind: MembarrierCommand) {
    if membarrier(kind).is_err() {
        // A sandbox refuses the call. The other side may not be fencing in full, so wait out its store buffer.
        fence(Ordering::SeqCst);
        clock::sleep(Duration::from_micros(20));
    }
}
