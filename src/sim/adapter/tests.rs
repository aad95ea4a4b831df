//! When the service thread runs.

use std::time::{Duration, Instant};

use super::service::TICKS;
use super::service::by_hand::ServiceByHand;
use super::testing::{End, Host, Link};
use crate::os::clock;
use crate::sim::host::Profile;

#[test]
fn ticks_grow_while_the_program_polls_and_start_over_once_it_has_stopped() {
    clock::simulated::NOW.set(Some(Instant::now()));
    let mut service = ServiceByHand::for_next_qp();
    let mut end = End::new(Host::new(Link::Shm, Profile::EFA1));
    // Gives the time to the next tick.
    let mut tick = |polls: bool| {
        polls.then(|| end.qp.poll(&mut end.wcs));
        service.run();
        let (now, next) = (clock::now(), service.deadline().unwrap());
        clock::simulated::NOW.set(Some(next));
        next - now
    };
    let ticks = Vec::from_iter((0..100).map(|_| tick(true)));
    assert!(ticks.is_sorted() && [ticks[0], ticks[99]] == TICKS);
    assert!(ticks.iter().filter(|tick| **tick < 2 * TICKS[0]).sum::<Duration>() > 30 * TICKS[0]);
    assert_eq!([tick(false), tick(true)], [TICKS[0]; 2]);
    clock::simulated::NOW.set(None);
}
