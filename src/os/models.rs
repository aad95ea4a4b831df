//! The biased lock's own code, under loom. Loom knows no `membarrier`, so each of the asymmetric
//! fences is a full one here. Each safeguard is also taken out in turn, to show that the model sees it.

use std::cell::Cell;
use std::sync::atomic::Ordering::{self, *};

use loom::sync::atomic::AtomicUsize;

#[allow(unsafe_code, clippy::duplicate_mod)]
#[path = "biased.rs"]
mod biased;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Safeguard {
    LightFence,
    HeavyFence,
    Order(Ordering),
}

thread_local! {
    // Loom runs all of a model's threads on this one.
    static MISSING: Cell<Option<Safeguard>> = const { Cell::new(None) };
}

mod fence {
    use super::*;

    fn full(fence: Safeguard) {
        if MISSING.get() != Some(fence) {
            loom::sync::atomic::fence(SeqCst);
        }
    }

    pub fn light() {
        full(Safeguard::LightFence);
    }

    pub fn heavy() {
        full(Safeguard::HeavyFence);
    }
}

mod sync {
    pub use loom::thread::yield_now;

    use super::*;

    fn unless_missing(order: Ordering) -> Ordering {
        if MISSING.get() == Some(Safeguard::Order(order)) { Relaxed } else { order }
    }

    pub struct AtomicBool(loom::sync::atomic::AtomicBool);

    impl AtomicBool {
        pub fn new(value: bool) -> Self {
            Self(value.into())
        }

        pub fn load(&self, order: Ordering) -> bool {
            self.0.load(unless_missing(order))
        }

        pub fn store(&self, value: bool, order: Ordering) {
            self.0.store(value, unless_missing(order));
        }
    }

    pub struct Mutex<T>(loom::sync::Mutex<T>);
    pub struct MutexGuard<'a, T> {
        _held: loom::sync::MutexGuard<'a, T>,
    }

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            MutexGuard { _held: self.0.lock().unwrap() }
        }
    }

    impl<T> MutexGuard<'_, T> {
        pub fn unlock_fair(self) {}
    }
}

/// Loses a count if the lock lets two in at once, or hides one's work from the next.
fn bump(count: &mut AtomicUsize) {
    count.store(count.load(Relaxed) + 1, Relaxed);
}

fn owner_meets_guest(patient: bool, lends: bool, tries: bool) {
    loom::model(move || {
        let (mut owner, guest) = biased::Owner::new(AtomicUsize::new(0));
        drop(owner.lock(|_| ()));
        assert!(!guest.is_lent());
        let visitor = loom::thread::spawn(move || match patient {
            true => Some(guest.enter()).map(|mut count| bump(&mut count)),
            false => guest.try_visit(bump),
        });
        let tried = tries && owner.try_lock().map(|mut count| bump(&mut count)).is_some();
        let mut count = owner.lock(|_| ());
        bump(&mut count);
        if lends {
            count.lend()
        } else {
            drop(count)
        }
        let visits = visitor.join().unwrap().iter().count();
        let total = owner.lock(|_| ()).load(Relaxed);
        assert_eq!(total, 1 + usize::from(tried) + visits);
    });
}

#[test]
fn the_biased_lock_excludes() {
    for (patient, lends) in [(false, false), (false, true), (true, false), (true, true)] {
        owner_meets_guest(patient, lends, !lends);
    }
}

#[test]
fn the_biased_lock_needs_each_safeguard() {
    use Safeguard::*;
    for safeguard in [LightFence, HeavyFence, Order(Release), Order(Acquire)] {
        MISSING.set(Some(safeguard));
        assert!(
            std::panic::catch_unwind(|| owner_meets_guest(false, false, false)).is_err(),
            "{safeguard:?}"
        );
    }
    MISSING.set(None);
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
