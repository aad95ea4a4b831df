//! Random choices that depend only on their keys.

use std::ops::Range;
use std::time::Duration;

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

pub struct Dice(SplitMix64);

impl Dice {
    // Each kind of fault has its own random stream. These lie above the bits of `Chaos`, which name the
    // others.
    pub const FAIL: u64 = 1 << 8;
    pub const JITTER: u64 = 1 << 9;
    pub const DROP: u64 = 1 << 10;
    pub const EXPLORE: u64 = 1 << 11;
    pub const TURNS: u64 = 1 << 12;
    pub const REFUSALS: u64 = 1 << 13;
    pub const ERRORS: u64 = 1 << 14;

    pub fn new(keys: [u64; 6]) -> Self {
        let seed = keys.iter().fold(0, |seed, key| SplitMix64::seed_from_u64(seed ^ key).next_u64());
        Self(SplitMix64::seed_from_u64(seed))
    }

    pub fn fraction(&mut self) -> f64 {
        (self.0.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn chance(&mut self, share: f64) -> bool {
        self.fraction() < share
    }

    pub fn below(&mut self, count: usize) -> usize {
        (self.0.next_u64() % count as u64) as usize
    }

    /// From `least` to twice that.
    pub fn about(&mut self, least: Duration) -> Duration {
        least.mul_f64(1.0 + self.fraction())
    }

    /// Cuts `total` bytes at multiples of `grain` in the target's addresses, and shuffles the fragments.
    pub fn fragments(&mut self, addr: u64, total: usize, grain: usize) -> Vec<Range<usize>> {
        let first = grain - (addr % grain as u64) as usize;
        let Some(cuts) = total.checked_sub(first + 1).map(|rest| rest / grain + 1) else { return Vec::new() };
        // Favour cuts near the ends, where programs keep the flags that they poll.
        let chosen = [self.below(cuts), cuts - 1, 0].map(|nth| first + nth * grain);
        let mut edges = [&[0, total], &chosen[..1 + self.below(3)]].concat();
        edges.sort_unstable();
        edges.dedup();
        let mut fragments: Vec<_> = edges.windows(2).map(|edge| edge[0]..edge[1]).collect();
        (1..fragments.len()).for_each(|at| fragments.swap(at, self.below(at + 1)));
        fragments
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::{ProptestConfig, prop_assert, prop_assert_eq, proptest};

    use super::{Dice, RngCore};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn fragments_cover_the_range_and_keep_blocks_whole(seed: u64, addr: u32, total in 0..5000usize, wide: bool) {
            let grain = if wide { 128 } else { 8 };
            let mut fragments = Dice::new([seed, 0, 0, 0, 0, 0]).fragments(addr.into(), total, grain);
            let one_block = total == 0 || addr as usize / grain == (addr as usize + total - 1) / grain;
            prop_assert_eq!(fragments.is_empty(), one_block);
            fragments.sort_by_key(|fragment| fragment.start);
            for pair in fragments.windows(2) {
                prop_assert!(!pair[0].is_empty() && !pair[1].is_empty() && pair[0].end == pair[1].start);
                prop_assert_eq!((addr as usize + pair[0].end) % grain, 0);
            }
            prop_assert!(one_block || (fragments[0].start == 0 && fragments[fragments.len() - 1].end == total));
        }
    }

    /// People keep seeds in bug reports, so the stream must never change.
    #[test]
    fn the_dice_are_the_same_in_every_release() {
        assert_eq!(Dice::new([1, 2, 3, 4, 5, 6]).0.next_u64(), 10_165_221_182_780_590_992);
    }
}
