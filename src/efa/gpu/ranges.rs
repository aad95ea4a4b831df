//! Handing out ranges of addresses.

use std::collections::BTreeMap;
use std::ops::Range;

/// The ends of the free ranges, by their starts.
pub struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    pub fn new(all: Range<u64>) -> Self {
        Self([(all.start, all.end)].into())
    }

    /// The lowest that fits.
    pub fn take(&mut self, len: u64, align: u64) -> Option<Range<u64>> {
        let fits = |(start, end): (&u64, &u64)| {
            let first = start.checked_next_multiple_of(align)?;
            Some((*start..*end, first..first.checked_add(len).filter(|last| last <= end)?))
        };
        let (free, taken) = self.0.iter().find_map(fits)?;
        self.0.remove(&free.start);
        self.0.extend(
            [(free.start, taken.start), (taken.end, free.end)].into_iter().filter(|(start, end)| start < end),
        );
        Some(taken)
    }

    pub fn give_back(&mut self, range: Range<u64>) {
        let end = self.0.remove(&range.end).unwrap_or(range.end);
        let before = self.0.range(..range.start).next_back().filter(|(_, end)| **end == range.start);
        self.0.insert(before.map_or(range.start, |(start, _)| *start), end);
    }

    pub fn free_bytes(&self) -> u64 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::Ranges;

    #[test]
    fn what_is_given_back_joins_its_neighbours() {
        let mut ranges = Ranges::new(8..72);
        let taken = [(8, 8), (16, 32), (16, 8)].map(|(len, align)| ranges.take(len, align).unwrap());
        assert_eq!(
            (&taken, ranges.take(32, 8), ranges.take(u64::MAX, 8)),
            (&[8..16, 32..48, 16..32], None, None)
        );
        taken.into_iter().for_each(|range| ranges.give_back(range));
        assert_eq!(ranges.take(64, 8), Some(8..72));
    }
}
