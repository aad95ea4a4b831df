//! The adapter's time. A test may give its own thread a virtual one.

use std::time::{Duration, Instant};

#[inline(always)]
pub fn now() -> Instant {
    #[cfg(test)]
    if let Some(now) = simulated::NOW.get() {
        return now;
    }
    Instant::now()
}

pub fn sleep(time: Duration) {
    #[cfg(test)]
    if let Some(meanwhile) = simulated::MEANWHILE.with_borrow(Clone::clone) {
        return meanwhile(time);
    }
    super::sys::uncancellable(|| std::thread::sleep(time));
}

#[cfg(test)]
pub mod simulated {
    use std::cell::{Cell, RefCell};
    use std::rc::Rc;

    use super::{Duration, Instant};

    type Sleep = Rc<dyn Fn(Duration)>;

    thread_local! {
        pub static NOW: Cell<Option<Instant>> = const { Cell::new(None) };
        /// Runs in place of a sleep, and has to move `NOW` on.
        pub static MEANWHILE: RefCell<Option<Sleep>> = const { RefCell::new(None) };
    }
}
