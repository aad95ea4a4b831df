//! The biased lock's own code, under loom.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::model_sync::{self as sync, AtomicU32, Safeguard, check};

#[allow(unsafe_code, dead_code, clippy::duplicate_mod)]
#[path = "biased.rs"]
pub mod biased;

/// Loses a count if the lock lets two in at once, or hides one's work from the next.
fn bump(count: &mut AtomicU32) {
    count.store(count.load(Relaxed) + 1, Relaxed);
}

fn owner_and_guest(guest_waits: bool, owner_lends: bool) {
    let (mut owner, guest) = biased::Owner::new(AtomicU32::new(0));
    drop(owner.lock(|_| ()));
    assert!(!guest.is_lent());
    let visitor = loom::thread::spawn(move || match guest_waits {
        true => Some(guest.enter()).map(|mut count| bump(&mut count)),
        false => guest.try_visit(bump),
    });
    bump(&mut owner.lock(|_| ()));
    if owner_lends {
        owner.lend();
    }
    let visits = u32::from(visitor.join().unwrap().is_some());
    assert_eq!(owner.lock(|_| ()).load(Relaxed), 1 + visits);
}

#[test]
fn the_biased_lock_excludes() {
    let safeguards =
        [Safeguard::LightFence, Safeguard::HeavyFence, Safeguard::Order(Release), Safeguard::Order(Acquire)];
    check(&safeguards, || owner_and_guest(false, false));
    for (guest_waits, owner_lends) in [(false, true), (true, false), (true, true)] {
        check(&[], move || owner_and_guest(guest_waits, owner_lends));
    }
}

#[test]
fn the_biased_lock_excludes_with_real_fences() {
    super::fence::register();
    let (mut owner, guest) = super::biased::Owner::new(0u64);
    let bump = |n: &mut u64| *n = std::hint::black_box(*n) + 1;
    let visitor = std::thread::spawn(move || {
        (0..1000).for_each(|_| bump(&mut guest.enter()));
        1000 + (0..5000).filter_map(|_| guest.try_visit(bump)).count() as u64
    });
    let mut mine = 0;
    while !visitor.is_finished() {
        bump(&mut owner.lock(|_| ()));
        mine += 1;
    }
    assert_eq!(*owner.lock(|_| ()), mine + visitor.join().unwrap());
}
