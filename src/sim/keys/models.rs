//! The copy slots' own code, under loom.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::os::model_sync::{self as sync, AtomicBool, AtomicU8, AtomicU32, AtomicU64, Safeguard, check};
use slot::CopySlot;

#[allow(dead_code, clippy::duplicate_mod)]
#[path = "slot.rs"]
mod slot;

const KEY: u64 = 7;

#[derive(Default)]
struct Table {
    holder: AtomicU64,
    scope: AtomicU64,
    cancel_byte: AtomicU8,
    is_closed: AtomicBool,
    memory: AtomicU32,
}

impl Table {
    fn slot(&self) -> CopySlot<'_> {
        CopySlot { holder: &self.holder, scope: &self.scope, cancel_byte: &self.cancel_byte }
    }
}

#[test]
fn no_copy_lands_after_a_close() {
    check(&[Safeguard::FullFence, Safeguard::Order(Release), Safeguard::Order(Acquire)], || {
        let table = Arc::new(Table::default());
        let theirs = table.clone();
        let peer = loom::thread::spawn(move || {
            assert!(theirs.slot().try_take(1, KEY));
            // The second test stands for the kernel's, as it reads the guard.
            if !theirs.is_closed.load(Relaxed) && theirs.cancel_byte.load(Relaxed) == 0 {
                theirs.memory.store(1, Relaxed);
            }
            theirs.slot().release();
        });
        table.is_closed.store(true, Relaxed);
        while table.slot().cancel_if(|scope| scope == KEY).is_some() {
            sync::yield_now();
        }
        let at_close = table.memory.load(Relaxed);
        peer.join().unwrap();
        assert_eq!(table.memory.load(Relaxed), at_close);
    });
}

/// The owner does not wait for a peer that is stopped before its system call, so the guard has to stay spoiled.
#[test]
fn a_peer_that_missed_the_close_is_cancelled() {
    check(&[Safeguard::FullFence], || {
        let table = Arc::new(Table::default());
        let theirs = table.clone();
        let peer =
            loom::thread::spawn(move || theirs.slot().try_take(1, KEY) && !theirs.is_closed.load(Relaxed));
        table.is_closed.store(true, Relaxed);
        table.slot().cancel_if(|scope| scope == KEY);
        let would_copy = peer.join().unwrap();
        assert!(!would_copy || table.cancel_byte.load(Relaxed) != 0);
    });
}
