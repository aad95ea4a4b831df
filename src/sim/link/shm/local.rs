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

/// Work that was put off is done between half of this and all of it later, if the program makes no further call.
const LONGEST_DEFERRAL: Duration = Duration::from_micros(100);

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
}

/// Brings the service thread to a queue pair whose program has left work undone. It is set ahead again and
/// again while work keeps coming, and cleared by polls, so it seldom fires.
#[derive(Default)]
pub struct DeferralTimer {
    /// Made on first use, if it can be.
    timer: OnceCell<Option<Timer>>,
    fires_at: Option<Instant>,
}

impl DeferralTimer {
    /// False if there is no timer to be had, so that the work must not be put off.
    pub fn start(&mut self, poller: &Poller) -> bool {
        let now = clock::now();
        if self.fires_at.is_some_and(|at| at > now + LONGEST_DEFERRAL / 2) {
            return true;
        }
        let make = || Timer::new().filter(|timer| poller.watch(timer, Source::Timer).is_ok());
        self.fires_at = self.timer.get_or_init(make).as_ref().map(|timer| {
            timer.set(LONGEST_DEFERRAL);
            now + LONGEST_DEFERRAL
        });
        self.fires_at.is_some()
    }

    /// Call when the program polls, before the work is done. Spares the service thread a needless visit.
    #[inline(always)]
    pub fn stop_if_near(&mut self) {
        if self.fires_at.take_if(|at| *at < clock::now() + LONGEST_DEFERRAL / 4).is_some() {
            self.timer.get().into_iter().flatten().for_each(|timer| timer.set(Duration::ZERO));
        }
    }
}
