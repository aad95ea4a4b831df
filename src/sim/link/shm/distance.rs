//! Whether the two ends of a lane run on cores that share no cache, as on different dies of one processor.
//!
//! Between those, taking each line back from the consumer is several times slower than going through memory. It is
//! measured, since a virtual machine does not say where its cores are, and since processes move.

use super::lane::{LINE, Lane, PROBE};
use crate::os::{Stores, timed_load};

/// One long record in so many takes a sample, which costs about as much as a copy of 4 KiB.
const SAMPLE_EVERY: u32 = 128;
/// In ticks of the time-stamp counter. On Zen 4, a line comes from a neighbour in about 80, and from another die in 340.
const FAR: u64 = 190;
/// A steady verdict changes only when most of so many samples are against it.
const MOST_VOTES: u8 = 5;

#[derive(Default)]
pub struct Distance {
    records: u32,
    /// `PROBE` at the last sample.
    seen: u64,
    votes: u8,
}

impl Distance {
    pub fn is_far(&self) -> bool {
        self.votes > MOST_VOTES / 2
    }

    /// How the producer should write a record with so many bytes.
    #[inline(always)]
    pub fn stores_for(&mut self, lane: &Lane, len: usize) -> Stores {
        if len <= LINE || len < lane.tuning.samples_from {
            return Stores::Cached;
        }
        self.records = self.records.wrapping_add(1);
        if self.records.is_multiple_of(SAMPLE_EVERY) {
            self.sample(lane);
        }
        if self.is_far() && len >= lane.tuning.non_temporal_from {
            Stores::NonTemporal
        } else {
            Stores::Cached
        }
    }

    #[inline(never)]
    fn sample(&mut self, lane: &Lane) {
        let (value, ticks) = timed_load(lane.word(PROBE));
        // Only a word that has changed had to come from the consumer's cache.
        if std::mem::replace(&mut self.seen, value) != value {
            self.note(ticks);
        }
    }

    pub fn note(&mut self, ticks: u64) {
        self.votes =
            if ticks > FAR { (self.votes + 1).min(MOST_VOTES) } else { self.votes.saturating_sub(1) };
    }
}

#[cfg(test)]
mod tests {
    use super::Distance;

    #[test]
    fn the_verdict_follows_a_move_and_not_a_stray_sample() {
        let mut distance = Distance::default();
        let verdicts = [80, 9000, 80, 340, 340, 340, 340, 340, 0, 340, 80, 80, 80].map(|ticks| {
            distance.note(ticks);
            u8::from(distance.is_far())
        });
        assert_eq!(verdicts, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 0]);
    }
}
