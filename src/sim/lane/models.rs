//! Loom models of the lane's protocols. They are not its code, whose words lie in a mapping where
//! loom cannot follow them; the quoted labels name the lines that they stand for.
//!
//! Each model must pass whole, and fail with any one of its safeguards taken out.

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, *};

use loom::sync::atomic::{AtomicBool, AtomicU64, fence};
use loom::thread::{spawn, yield_now};

/// The name of the safeguard that is taken out, if any.
#[derive(Clone, Copy)]
struct Without(&'static str);

impl Without {
    fn order(self, name: &str, order: Ordering) -> Ordering {
        if self.0 == name { Relaxed } else { order }
    }

    /// A light fence and a heavy one order as two full ones do.
    fn fence(self, name: &str) {
        if self.0 != name {
            fence(SeqCst);
        }
    }
}

fn check(model: fn(Without), safeguards: &[&'static str]) {
    let run = |without| loom::model(move || model(Without(without)));
    run("");
    for safeguard in safeguards {
        assert!(std::panic::catch_unwind(|| run(safeguard)).is_err(), "it passes without {safeguard}");
    }
}

fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        yield_now();
    }
}

/// A ring of one record, whose answer travels in place.
#[derive(Default)]
struct Ring {
    stamp: AtomicU64,
    body: AtomicU64,
    cursor: AtomicU64,
}

#[test]
fn records_and_their_answers_arrive_whole() {
    let model = |without: Without| {
        let ring = Arc::new(Ring::default());
        let theirs = ring.clone();
        let consumer = spawn(move || {
            for pos in 1..=2 {
                // "The record is whole", and then "the record is done".
                wait_until(|| theirs.stamp.load(without.order("stamp acquire", Acquire)) == pos);
                theirs.body.store(theirs.body.load(Relaxed) + 1, Relaxed);
                theirs.cursor.store(pos, without.order("cursor release", Release));
            }
        });
        let answers = [1, 2].map(|pos| {
            ring.body.store(10 * pos, Relaxed);
            ring.stamp.store(pos, without.order("stamp release", Release));
            wait_until(|| ring.cursor.load(without.order("cursor acquire", Acquire)) == pos);
            ring.body.load(Relaxed)
        });
        consumer.join().unwrap();
        assert_eq!(answers, [11, 21]);
    };
    check(model, &["stamp release", "stamp acquire", "cursor release", "cursor acquire"]);
}

/// A transfer of two chunks. Only the initiator's count of closed ones is needed.
#[derive(Default)]
struct Transfer {
    claims: AtomicU64,
    closed: AtomicU64,
    copies: [AtomicU64; 2],
}

impl Transfer {
    /// Claims from one end, and gives how many it had before.
    fn claim(&self, shift: u32) -> Option<usize> {
        let more = |claims: u64| ((claims & 0xffff) + (claims >> 16) < 2).then_some(claims + (1 << shift));
        self.claims.fetch_update(AcqRel, Acquire, more).ok().map(|claims| (claims >> shift & 0xffff) as usize)
    }
}

#[test]
fn each_chunk_is_copied_once_before_the_transfer_is_over() {
    let model = |without: Without| {
        let transfer = Arc::new(Transfer::default());
        let theirs = transfer.clone();
        let initiator = spawn(move || {
            while let Some(nth) = theirs.claim(16) {
                theirs.copies[1 - nth].fetch_add(1, Relaxed);
                // "The chunk is closed".
                theirs.closed.store(nth as u64 + 1, without.order("release", Release));
            }
        });
        while let Some(nth) = transfer.claim(0) {
            transfer.copies[nth].fetch_add(1, Relaxed);
        }
        let claimed = transfer.claims.load(Acquire) >> 16;
        wait_until(|| transfer.closed.load(without.order("acquire", Acquire)) == claimed);
        let copies = transfer.copies.each_ref().map(|copies| copies.load(Relaxed));
        initiator.join().unwrap();
        assert_eq!(copies, [1, 1]);
    };
    check(model, &["release", "acquire"]);
}

/// `Lane::wake` against `Engine::settle`, for either end of a lane.
#[test]
fn a_sleeper_sees_the_news_or_is_rung() {
    let model = |without: Without| {
        let (news, asleep) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
        let theirs = (news.clone(), asleep.clone());
        let waker = spawn(move || {
            let (news, asleep) = theirs;
            news.store(true, Release);
            without.fence("the light fence");
            asleep.load(Relaxed) && asleep.swap(false, Relaxed)
        });
        let seen = news.load(Acquire) || {
            asleep.store(true, Relaxed);
            without.fence("the heavy fence");
            without.0 != "the last look" && news.load(Acquire)
        };
        let rung = waker.join().unwrap();
        assert!(seen || rung);
    };
    check(model, &["the light fence", "the heavy fence", "the last look"]);
}

/// `Qp::park` against `Client::step`, just after a doorbell has rung.
#[test]
fn a_ring_is_served_or_a_tick_follows() {
    let model = |without: Without| {
        let (rung, lent) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
        let theirs = (rung.clone(), lent.clone());
        let program = spawn(move || {
            let (rung, lent) = theirs;
            let served = rung.swap(false, SeqCst);
            lent.store(true, SeqCst);
            served
        });
        rung.fetch_or(true, SeqCst);
        let was_lent = lent.load(SeqCst);
        let served = was_lent && rung.swap(false, SeqCst);
        let ticks = !((was_lent || without.0 == "the first look") && lent.load(SeqCst));
        let served_by_the_program = program.join().unwrap();
        assert!(served || served_by_the_program || ticks);
    };
    check(model, &["the first look"]);
}
