//! The code by which the service thread takes a queue pair over, under loom.

use std::sync::Arc;

use crate::os::model_sync::{self as sync, check};
use crate::os::models::biased::{self, Owner};
use attention::{Attention, SOCKETS};

#[allow(clippy::duplicate_mod)]
#[path = "attention.rs"]
mod attention;

/// Notes the reasons for which a queue pair is run.
fn run(seen: &mut u8, attention: &Attention) {
    if attention.is_raised() {
        *seen |= attention.take();
    }
}

/// Whatever the program does meanwhile, the thread stops ticking only when the news has been seen.
#[test]
fn news_is_not_lost_between_the_program_and_the_thread() {
    for (was_lent, polls, parks) in (0..8).map(|bits| (bits & 1 != 0, bits & 2 != 0, bits & 4 != 0)) {
        check(&[], move || {
            let ((mut qp, shared), attention) = (Owner::new(0u8), Arc::new(Attention::new()));
            if !was_lent {
                drop(qp.lock(|_| ()));
            }
            let (theirs, lock) = (attention.clone(), shared.clone());
            let tick = move || theirs.visit(&lock, false, true, |seen| run(seen, &theirs));
            let (first_tick, theirs) = (tick.clone(), attention.clone());
            let thread = loom::thread::spawn(move || {
                theirs.raise(SOCKETS);
                first_tick()
            });
            {
                let mut seen = qp.lock(|_| attention.resume());
                if parks {
                    *seen |= attention.take();
                } else if polls {
                    run(&mut seen, &attention);
                }
            }
            parks.then(|| qp.lend());
            if thread.join().unwrap() {
                assert!((0..3).any(|_| !tick()), "the ticks never end");
            }
            assert!(*shared.enter() & SOCKETS != 0);
        });
    }
}
