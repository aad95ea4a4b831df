//! The code of a lane's hand-over and wake-up, and of a shared copy, under loom.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::os::model_sync::{self as sync, AtomicU32, AtomicU64, Safeguard, check};
use claims::{Claims, Role};
use ring::{Published, WakeupFlag};

#[allow(dead_code, clippy::duplicate_mod)]
#[path = "claims.rs"]
mod claims;
#[allow(clippy::duplicate_mod)]
#[path = "ring.rs"]
mod ring;

const ORDERS: [Safeguard; 2] = [Safeguard::Order(Release), Safeguard::Order(Acquire)];

/// A ring with room for one record.
#[derive(Default)]
struct Lane {
    stamp: AtomicU64,
    body: AtomicU64,
    cursor: AtomicU64,
    asleep: AtomicU32,
}

fn wait_for(word: &AtomicU64, value: u64) {
    while Published(word).get() != value {
        sync::yield_now();
    }
}

#[test]
fn a_record_is_whole_when_stamped_and_is_not_overwritten_unread() {
    check(&ORDERS, || {
        let lane = Arc::new(Lane::default());
        let theirs = lane.clone();
        loom::thread::spawn(move || {
            for pos in 1..=2 {
                wait_for(&theirs.cursor, pos - 1);
                theirs.body.store(pos, Relaxed);
                Published(&theirs.stamp).set(pos);
            }
        });
        for pos in 1..=2 {
            wait_for(&lane.stamp, pos);
            assert_eq!(lane.body.load(Relaxed), pos);
            Published(&lane.cursor).set(pos);
        }
    });
}

#[test]
fn a_sleeper_sees_the_record_or_is_woken() {
    check(&[Safeguard::LightFence, Safeguard::HeavyFence], || {
        let lane = Arc::new(Lane::default());
        let theirs = lane.clone();
        let producer = loom::thread::spawn(move || {
            Published(&theirs.stamp).set(1);
            WakeupFlag(&theirs.asleep).take()
        });
        assert!(WakeupFlag(&lane.asleep).set(true));
        sync::fence::heavy();
        let is_seen = Published(&lane.stamp).get() == 1;
        assert!(producer.join().unwrap() || is_seen);
    });
}

#[derive(Default)]
struct Transfer {
    word: AtomicU64,
    helped: AtomicU32,
    /// How often each chunk has been copied.
    copies: [AtomicU32; 2],
}

impl Transfer {
    fn claims(&self) -> Claims<'_> {
        Claims { word: &self.word, helped: &self.helped, chunks: self.copies.len() }
    }

    fn copy(&self, chunk: usize) {
        self.copies[chunk].store(self.copies[chunk].load(Relaxed) + 1, Relaxed);
    }
}

fn share_a_copy(helper_succeeds: bool) {
    let transfer = Arc::new(Transfer::default());
    let theirs = transfer.clone();
    loom::thread::spawn(move || {
        while let Some(chunk) = theirs.claims().claim(Role::Helper) {
            helper_succeeds.then(|| theirs.copy(chunk));
            theirs.claims().report(helper_succeeds);
        }
    });
    let claims = transfer.claims();
    while let Some(chunk) = claims.claim(Role::Leader) {
        transfer.copy(chunk);
    }
    while let Some(chunk) = claims.unfinished() {
        if claims.helper_gave_up() {
            transfer.copy(chunk);
            break;
        }
        sync::yield_now();
    }
    assert_eq!(transfer.copies.each_ref().map(|count| count.load(Relaxed)), [1; 2]);
}

#[test]
fn each_chunk_is_copied_once_before_the_leader_is_done() {
    check(&ORDERS, || share_a_copy(true));
    check(&[], || share_a_copy(false));
}
