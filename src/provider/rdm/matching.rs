//! Tag matching. The oldest match wins, and its cost does not grow with the number of entries that wait.
//!
//! Both queues are a plain list of recent entries, behind an index of older ones. Programs that
//! match nearly in order only ever touch the list; a search that runs long moves it to the index.
//! That is hashed once for each `Mask` in use, of which MPI has a handful.

use std::collections::VecDeque;

use slab::Slab;

use super::chains::Chains;
use crate::efa::Addr;
use crate::fifo::Fifo;

const LONGEST_SEARCH: usize = 16;
/// Unexpected messages are indexed for so many masks, and for exact tags. A receive with yet another looks at each message.
const MOST_MASKS: usize = 8;

/// What a message is matched by.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    pub tag: u64,
    pub src: Addr,
}

/// What a receive takes.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub tag: u64,
    pub ignore: u64,
    pub src: Option<Addr>,
}

impl Pattern {
    #[inline(always)]
    fn takes(&self, label: &Label) -> bool {
        (self.tag ^ label.tag) & !self.ignore == 0 && self.src.is_none_or(|src| src == label.src)
    }

    fn mask(&self) -> Mask {
        Mask { ignore: self.ignore, is_directed: self.src.is_some() }
    }

    fn key(&self) -> Key {
        Key { tag: self.tag & !self.ignore, ignore: self.ignore, src: self.src }
    }
}

/// Which parts of a label a pattern looks at.
#[derive(Clone, Copy, PartialEq)]
struct Mask {
    ignore: u64,
    is_directed: bool,
}

/// Equal for a pattern and for each label that it takes, seen through its mask.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    tag: u64,
    ignore: u64,
    src: Option<Addr>,
}

impl Mask {
    fn key(self, label: &Label) -> Key {
        Pattern { tag: label.tag, ignore: self.ignore, src: self.is_directed.then_some(label.src) }.key()
    }
}

/// Receives that wait for messages.
pub struct Posted<T> {
    recent: Fifo<(Pattern, T)>,
    /// With their ages: the lowest number is the oldest.
    older: Slab<(Pattern, T, u64)>,
    by_key: Chains<Key>,
    /// Those of `older`, with how many have each.
    masks: Vec<(Mask, usize)>,
    indexed: u64,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self {
            recent: Fifo::default(),
            older: Slab::new(),
            by_key: Chains::default(),
            masks: Vec::new(),
            indexed: 0,
        }
    }
}

impl<T> Posted<T> {
    /// Whether `push` would need no allocation.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.recent.has_room()
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, value: T) {
        self.recent.push((pattern, value));
    }

    /// Drops the oldest receive, if it matches and `take` makes something of it.
    #[inline(always)]
    pub fn take_oldest<R>(&mut self, label: Label, take: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        self.older.is_empty().then_some(())?;
        self.recent.take_front(
            #[inline(always)]
            |(pattern, value)| if pattern.takes(&label) { take(value) } else { None },
        )
    }

    /// Takes the oldest match, unless `split` carves a receive out of it and leaves it posted.
    pub fn take_match(&mut self, label: Label, split: impl FnOnce(&mut T) -> Option<T>) -> Option<T> {
        loop {
            if let Some(index) = self.find_older(&label) {
                return split(&mut self.older[index].1).or_else(|| Some(self.remove_older(index).1));
            }
            let found =
                self.recent.iter().take(LONGEST_SEARCH).position(|(pattern, _)| pattern.takes(&label));
            if let Some(at) = found {
                return split(&mut self.recent[at].1)
                    .or_else(|| self.recent.remove(at).map(|(_, value)| value));
            }
            if self.recent.len() <= LONGEST_SEARCH {
                return None;
            }
            while let Some((pattern, value)) = self.recent.pop() {
                self.indexed += 1;
                match self.masks.iter_mut().find(|(mask, _)| *mask == pattern.mask()) {
                    Some((_, count)) => *count += 1,
                    None => self.masks.push((pattern.mask(), 1)),
                }
                self.by_key.push(pattern.key(), self.older.insert((pattern, value, self.indexed)));
            }
        }
    }

    fn find_older(&self, label: &Label) -> Option<usize> {
        let firsts = self.masks.iter().filter_map(|(mask, _)| self.by_key.iter(&mask.key(label)).next());
        firsts.min_by_key(|index| self.older[*index].2)
    }

    fn remove_older(&mut self, index: usize) -> (Pattern, T) {
        let (pattern, value, _) = self.older.remove(index);
        self.by_key.remove(pattern.key(), index);
        self.masks.retain_mut(|(mask, count)| {
            *count -= usize::from(*mask == pattern.mask());
            *count > 0
        });
        (pattern, value)
    }

    /// Removes the oldest receive for which `is_it` holds.
    pub fn withdraw(&mut self, is_it: impl Fn(&T) -> bool) -> Option<(Pattern, T)> {
        match self.older.iter().filter(|(_, (_, value, _))| is_it(value)).min_by_key(|(_, (_, _, age))| *age)
        {
            Some((index, _)) => Some(self.remove_older(index)),
            None => {
                let at = self.recent.iter().position(|(_, value)| is_it(value))?;
                self.recent.remove(at)
            }
        }
    }
}

/// Messages that wait for receives.
pub struct Unexpected<T> {
    recent: VecDeque<(Label, T)>,
    older: Slab<(Label, T)>,
    by_age: Chains<()>,
    /// For each mask that a receive has had since `older` was last empty.
    by_mask: Vec<(Mask, Chains<Key>)>,
}

enum Position {
    Recent(usize),
    Older(usize),
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { recent: VecDeque::new(), older: Slab::new(), by_age: Chains::default(), by_mask: Vec::new() }
    }
}

impl<T> Unexpected<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.recent.len() | self.older.len() == 0
    }

    pub fn push(&mut self, label: Label, value: T) {
        self.recent.push_back((label, value));
    }

    fn find(&mut self, pattern: &Pattern) -> Option<Position> {
        loop {
            let older = self.find_older(pattern);
            let recent =
                || self.recent.iter().take(LONGEST_SEARCH).position(|(label, _)| pattern.takes(label));
            let found = older.map(Position::Older).or_else(|| recent().map(Position::Recent));
            if found.is_some() || self.recent.len() <= LONGEST_SEARCH {
                return found;
            }
            for (label, value) in self.recent.drain(..) {
                let index = self.older.insert((label, value));
                self.by_age.push((), index);
                self.by_mask.iter_mut().for_each(|(mask, chains)| chains.push(mask.key(&label), index));
            }
        }
    }

    fn find_older(&mut self, pattern: &Pattern) -> Option<usize> {
        let (Self { older, by_age, by_mask, .. }, mask) = (self, pattern.mask());
        if older.is_empty() {
            by_mask.clear();
            return None;
        }
        let chains = match by_mask.iter().position(|(known, _)| *known == mask) {
            Some(at) => &by_mask[at].1,
            None if by_mask.len() >= MOST_MASKS && mask.ignore != 0 => {
                return by_age.iter(&()).find(|index| pattern.takes(&older[*index].0));
            }
            None => {
                let mut chains = Chains::default();
                by_age.iter(&()).for_each(|index| chains.push(mask.key(&older[index].0), index));
                by_mask.push((mask, chains));
                &by_mask[by_mask.len() - 1].1
            }
        };
        chains.iter(&pattern.key()).next()
    }

    pub fn peek(&mut self, pattern: &Pattern) -> Option<&T> {
        Some(match self.find(pattern)? {
            Position::Recent(at) => &self.recent[at].1,
            Position::Older(index) => &self.older[index].1,
        })
    }

    pub fn take(&mut self, pattern: &Pattern) -> Option<T> {
        match self.find(pattern)? {
            Position::Recent(at) => self.recent.remove(at).map(|(_, value)| value),
            Position::Older(index) => {
                let (label, value) = self.older.remove(index);
                self.by_age.remove((), index);
                self.by_mask.iter_mut().for_each(|(mask, chains)| chains.remove(mask.key(&label), index));
                Some(value)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::{
        Just, ProptestConfig, Strategy, any, prop, prop_assert_eq, prop_oneof, proptest,
    };
    use proptest::test_runner::RngSeed;

    use super::{Addr, Label, Pattern, Posted, Unexpected};

    fn addr(qpn: u16) -> Addr {
        Addr { qpn, ..Addr::default() }
    }

    /// A label, a pattern and a choice of what to do with them.
    fn step() -> impl Strategy<Value = (Label, Pattern, u8)> {
        let ignore = prop_oneof![4 => Just(0), 2 => Just(32), 1 => 0..64u64];
        (0..48u64, 0..3u16, ignore, any::<bool>(), 0..8u8).prop_map(|(tag, qpn, ignore, directed, choice)| {
            (Label { tag, src: addr(qpn) }, Pattern { tag, ignore, src: directed.then(|| addr(qpn)) }, choice)
        })
    }

    #[test]
    fn exact_tags_are_indexed_however_many_masks_came_first() {
        let mut unexpected = Unexpected::default();
        (0..100).for_each(|tag| unexpected.push(Label { tag, src: addr(0) }, tag));
        for ignore in (0..20).rev() {
            assert_eq!(unexpected.peek(&Pattern { tag: 64, ignore, src: None }), Some(&64));
        }
        let indexed = Vec::from_iter(unexpected.by_mask.iter().map(|(mask, _)| mask.ignore));
        assert_eq!(indexed, [19, 18, 17, 16, 15, 14, 13, 12, 0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn posted_receives_match_as_a_plain_list_would(steps in prop::collection::vec(step(), 0..600)) {
            let (mut posted, mut model) = (Posted::default(), Vec::new());
            for (id, (label, pattern, choice)) in steps.into_iter().enumerate() {
                match choice {
                    0..4 => {
                        posted.push(pattern, id);
                        model.push((pattern, id));
                    }
                    4 => {
                        let expected = model.iter().position(|(_, old)| old % 7 == id % 7).map(|at| model.remove(at).1);
                        prop_assert_eq!(posted.withdraw(|old| old % 7 == id % 7).map(|(_, old)| old), expected);
                    }
                    _ => {
                        let at = model.iter().position(|(pattern, _)| pattern.takes(&label));
                        let expected = at.map(|at| if choice == 5 { model[at].1 } else { model.remove(at).1 });
                        let taken = posted.take_oldest(label, |id| (choice == 6).then_some(*id));
                        prop_assert_eq!(taken.or_else(|| posted.take_match(label, |id| (choice == 5).then_some(*id))), expected);
                    }
                }
            }
        }

        #[test]
        fn unexpected_messages_match_as_a_plain_list_would(steps in prop::collection::vec(step(), 0..600)) {
            let (mut unexpected, mut model) = (Unexpected::default(), Vec::new());
            for (id, (label, pattern, choice)) in steps.into_iter().enumerate() {
                if choice < 4 {
                    unexpected.push(label, id);
                    model.push((label, id));
                } else {
                    let expected = model.iter().position(|(label, _)| pattern.takes(label)).map(|at| model.remove(at).1);
                    prop_assert_eq!(unexpected.peek(&pattern).copied(), expected);
                    prop_assert_eq!(unexpected.take(&pattern), expected);
                }
                prop_assert_eq!(unexpected.is_empty(), model.is_empty());
            }
        }
    }
}
