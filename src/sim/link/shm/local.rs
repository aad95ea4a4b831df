//! What all the lanes of one queue pair share.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::os::Timer;
use crate::os::clock;
use crate::sim::host::{Counters, HostId};
use crate::sim::keys::KeyTable;
use crate::sim::link::poller::{Poller, Source};
use crate::sim::work::{Addr, QpType};

/// Work that was put off is done between half of the timer's period and all of it later, if the program makes no further
/// call. The period starts at the first of these.
const PERIODS: [Duration; 2] = [Duration::from_micros(100), Duration::from_micros(800)];
/// Setting a near timer takes microseconds in a virtual machine, so each time that it proves needless, its period grows by this.
const PERIOD_STEP: Duration = Duration::from_micros(4);

pub struct LocalEnd {
    pub addr: Addr,
    pub kind: QpType,
    pub host: HostId,
    pub counters: Counters,
    pub keys: Arc<KeyTable>,
    pub poller: Arc<Poller>,
    /// How many more bytes its outbound lanes may grow by, together.
    pub growth_budget: usize,
    pub deferral: DeferralTimer,
    /// How often it has been polled or swept.
    pub polls: u64,
}

impl LocalEnd {
    /// Call when the program polls, before the work is done.
    #[inline(always)]
    pub fn note_poll(&mut self) {
        self.polls += 1;
        self.deferral.stop_if_near();
    }
}

/// Brings the service thread to a queue pair whose program has left work undone. It is set ahead again and
/// again while work keeps coming, and cleared by polls, so it seldom fires.
#[derive(Default)]
pub struct DeferralTimer {
    /// Made on first use, if it can be.
    timer: OnceCell<Option<Timer>>,
    fires_at: Option<Instant>,
    /// How far its period has grown since it was last needed.
    growth: Duration,
}

impl DeferralTimer {
    /// False if there is no timer to be had, so that the work must not be put off.
    pub fn start(&mut self, poller: &Poller) -> bool {
        let now = clock::now();
        if self.fires_at.is_some_and(|at| at > now + self.period() / 2) {
            return true;
        }
        self.growth = (self.growth + PERIOD_STEP).min(PERIODS[1] - PERIODS[0]);
        let (make, period) =
            (|| Timer::new().filter(|timer| poller.watch(timer, Source::Timer).is_ok()), self.period());
        self.fires_at = self.timer.get_or_init(make).as_ref().map(|timer| {
            timer.set(period);
            now + period
        });
        self.fires_at.is_some()
    }

    fn period(&self) -> Duration {
        PERIODS[0] + self.growth
    }

    /// Call when the service thread finds work left undone.
    pub fn note_needed(&mut self) {
        // A timer that is still set for the long period must not stand in for a short one.
        (self.growth, self.fires_at) = (Duration::ZERO, None);
    }

    /// Spares the service thread a needless visit.
    #[inline(always)]
    fn stop_if_near(&mut self) {
        if self.fires_at.is_some() {
            self.stop_if_near_now();
        }
    }

    #[cold]
    fn stop_if_near_now(&mut self) {
        if self.fires_at.take_if(|at| *at < clock::now() + PERIODS[0] / 4).is_some() {
            self.timer.get().into_iter().flatten().for_each(|timer| timer.set(Duration::ZERO));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{DeferralTimer, PERIODS, Poller};

    #[test]
    fn the_period_grows_to_its_limit_and_starts_over_once_the_timer_is_needed() {
        let (mut timer, poller) = (DeferralTimer::default(), Poller::new().unwrap());
        assert_eq!(timer.period(), PERIODS[0]);
        for _ in 0..1000 {
            timer.fires_at = None;
            assert!(timer.start(&poller));
        }
        assert_eq!(timer.period(), PERIODS[1]);
        timer.note_needed();
        assert_eq!(timer.period(), PERIODS[0]);
    }
}
