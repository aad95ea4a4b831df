//! Loom's version of `sync`, for the models. Loom knows no `membarrier`, so each asymmetric fence is a full one.
//! A safeguard can be taken out, to show that a model sees the difference.

use std::cell::Cell;
use std::sync::atomic::Ordering;

pub use loom::thread::yield_now;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    LightFence,
    HeavyFence,
    FullFence,
    Order(Ordering),
}

thread_local! {
    // Loom runs all of a model's threads on this one.
    static MISSING: Cell<Option<Safeguard>> = const { Cell::new(None) };
}

/// Checks that a model holds, and that it fails without any one of the safeguards.
pub fn check(safeguards: &[Safeguard], model: impl Fn() + Copy + Send + Sync + 'static) {
    loom::model(model);
    for safeguard in safeguards {
        MISSING.set(Some(*safeguard));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| loom::model(model)));
        MISSING.set(None);
        assert!(outcome.is_err(), "the model holds without {safeguard:?}");
    }
}

pub mod fence {
    use super::{MISSING, Ordering, Safeguard};

    fn unless_missing(fence: Safeguard) {
        if MISSING.get() != Some(fence) {
            loom::sync::atomic::fence(Ordering::SeqCst);
        }
    }

    pub fn light() {
        unless_missing(Safeguard::LightFence);
    }

    pub use light as light_if_registered;

    pub fn is_registered() -> bool {
        true
    }

    pub fn heavy() {
        unless_missing(Safeguard::HeavyFence);
    }

    pub fn full() {
        unless_missing(Safeguard::FullFence);
    }
}

fn weak(order: Ordering) -> Ordering {
    if MISSING.get() == Some(Safeguard::Order(order)) { Ordering::Relaxed } else { order }
}

macro_rules! atomics {
    ($($name:ident($value:ty) { $($update:ident)* })*) => {$(
        #[derive(Default)]
        pub struct $name(loom::sync::atomic::$name);

        // Each model uses some of them.
        #[allow(dead_code)]
        impl $name {
            pub fn new(value: $value) -> Self {
                Self(value.into())
            }

            pub fn load(&self, order: Ordering) -> $value {
                self.0.load(weak(order))
            }

            pub fn store(&self, value: $value, order: Ordering) {
                self.0.store(value, weak(order));
            }

            pub fn compare_exchange(&self, old: $value, new: $value, set: Ordering, get: Ordering) -> Result<$value, $value> {
                self.0.compare_exchange(old, new, weak(set), get)
            }

            pub fn fetch_update(&self, set: Ordering, get: Ordering, update: impl FnMut($value) -> Option<$value>) -> Result<$value, $value> {
                self.0.fetch_update(weak(set), get, update)
            }

            $(pub fn $update(&self, value: $value, order: Ordering) -> $value {
                self.0.$update(value, weak(order))
            })*
        }
    )*};
}

atomics! {
    AtomicBool(bool) {}
    AtomicU8(u8) { swap fetch_or fetch_and }
    AtomicU32(u32) { swap fetch_add }
    AtomicU64(u64) { fetch_or }
}

pub struct Mutex<T>(loom::sync::Mutex<T>);
pub struct MutexGuard<'a, T> {
    _held: loom::sync::MutexGuard<'a, T>,
}

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn is_locked(&self) -> bool {
        self.0.try_lock().is_err()
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard { _held: self.0.lock().unwrap() }
    }
}

impl<T> MutexGuard<'_, T> {
    pub fn unlock_fair(self) {}
}
