//! The provider's promise, tested on a virtual clock: every operation that it accepts ends once, and as it says.
//!
//! One thread plays three processes and the network, over the real endpoints, driver, adapter and links. A seed
//! chooses each step: a post, a poll, a lost packet, a partition, a pause or a close. `MODEL_SEEDS` runs more seeds.

mod network;
mod node;
mod verdict;
mod world;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::os::Span;
use crate::os::clock::simulated;
use world::{TIMEOUT, World};

const STEPS: usize = 400;

fn run(seed: u64, memory: Span<'static>) {
    simulated::NOW.set(Some(Instant::now()));
    let world = Rc::new(RefCell::new(World::new(seed, memory)));
    let theirs = world.clone();
    // A close sleeps while it lingers.
    simulated::MEANWHILE.set(Some(Rc::new(move |time: Duration| theirs.borrow_mut().run_for(20 * time))));
    for _ in 0..STEPS {
        let closing = world.borrow_mut().step();
        if let Some((process, ep)) = closing {
            ep.close();
            world.borrow_mut().reopen(process);
        }
    }
    simulated::MEANWHILE.take();
    let mut world = world.borrow_mut();
    world.heal();
    world.run_for(4 * TIMEOUT);
    world.greet_all();
    world.finish();
    verdict::check(seed, &world.history);
}

#[test]
fn every_operation_ends_once_and_truly() {
    let seeds = std::env::var("MODEL_SEEDS").map_or(0..60, |seeds| {
        let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
        first.parse().unwrap()..end.parse().unwrap()
    });
    let memory = vec![0; 64 << 20].leak().into();
    seeds.for_each(|seed| run(seed, memory));
}
