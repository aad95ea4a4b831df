//! Tag matching. The oldest match wins, and an exact tag is found in constant time.
//!
//! Both queues are a plain list of recent entries, behind an index of older ones. Programs that
//! match nearly in order only ever touch the list; a search that runs long moves it to the index.

use std::collections::VecDeque;

use slab::Slab;

use super::chains::Chains;
use crate::efa::Addr;
use crate::fifo::Fifo;

const LONGEST_SEARCH: usize = 16;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

    /// All patterns that ignore any bits share the key `None`.
    fn key(&self) -> Option<(u64, Option<Addr>)> {
        (self.ignore == 0).then_some((self.tag, self.src))
    }
}

/// Receives that wait for messages.
pub struct Posted<T> {
    recent: Fifo<(Pattern, T)>,
    /// With their ages: the lowest number is the oldest.
    older: Slab<(Pattern, T, u64)>,
    by_key: Chains<Option<(u64, Option<Addr>)>>,
    indexed: u64,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self { recent: Fifo::default(), older: Slab::new(), by_key: Chains::default(), indexed: 0 }
    }
}

impl<T> Posted<T> {
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, value: T) {
        self.recent.push((pattern, value));
    }

    #[inline(always)]
    pub fn oldest_if_it_takes(&self, label: Label) -> Option<&T> {
        let (pattern, value) = self.recent.front()?;
        (self.older.is_empty() && pattern.takes(&label)).then_some(value)
    }

    /// Drops what `oldest_if_it_takes` gave.
    #[inline(always)]
    pub fn drop_oldest(&mut self) {
        self.recent.drop_front();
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
                self.by_key.push(pattern.key(), self.older.insert((pattern, value, self.indexed)));
            }
        }
    }

    fn find_older(&self, label: &Label) -> Option<usize> {
        if self.older.is_empty() {
            return None;
        }
        let age = |index: &usize| self.older[*index].2;
        let exact = [Some(label.src), None]
            .into_iter()
            .filter_map(|src| self.by_key.iter(&Some((label.tag, src))).next());
        let exact = exact.min_by_key(age);
        let mut rivals =
            self.by_key.iter(&None).take_while(|index| exact.is_none_or(|exact| age(index) < age(&exact)));
        rivals.find(|index| self.older[*index].0.takes(label)).or(exact)
    }

    fn remove_older(&mut self, index: usize) -> (Pattern, T) {
        let (pattern, value, _) = self.older.remove(index);
        self.by_key.remove(pattern.key(), index);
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
    by_tag: Chains<u64>,
    by_label: Chains<Label>,
}

enum Position {
    Recent(usize),
    Older(usize),
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        let (by_age, by_tag, by_label) = Default::default();
        Self { recent: VecDeque::new(), older: Slab::new(), by_age, by_tag, by_label }
    }
}

impl<T> Unexpected<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.older.is_empty()
    }

    pub fn push(&mut self, label: Label, value: T) {
        self.recent.push_back((label, value));
    }

    fn find(&mut self, pattern: &Pattern) -> Option<Position> {
        loop {
            let older = match pattern.key() {
                _ if self.older.is_empty() => None,
                Some((tag, Some(src))) => self.by_label.iter(&Label { tag, src }).next(),
                Some((tag, None)) => self.by_tag.iter(&tag).next(),
                None => self.by_age.iter(&()).find(|index| pattern.takes(&self.older[*index].0)),
            };
            let recent =
                || self.recent.iter().take(LONGEST_SEARCH).position(|(label, _)| pattern.takes(label));
            let found = older.map(Position::Older).or_else(|| recent().map(Position::Recent));
            if found.is_some() || self.recent.len() <= LONGEST_SEARCH {
                return found;
            }
            for (label, value) in self.recent.drain(..) {
                let index = self.older.insert((label, value));
                self.by_age.push((), index);
                self.by_tag.push(label.tag, index);
                self.by_label.push(label, index);
            }
        }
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
                self.by_tag.remove(label.tag, index);
                self.by_label.remove(label, index);
                Some(value)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::{
        Just, ProptestConfig, Strategy, any, prop, prop_assert, prop_assert_eq, prop_oneof, proptest,
    };
    use proptest::test_runner::RngSeed;

    use super::{Addr, Label, Pattern, Posted, Unexpected};

    fn addr(qpn: u16) -> Addr {
        Addr { qpn, ..Addr::default() }
    }

    /// A label, a pattern and a choice of what to do with them.
    fn step() -> impl Strategy<Value = (Label, Pattern, u8)> {
        let ignore = prop_oneof![6 => Just(0), 1 => 0..64u64];
        (0..48u64, 0..3u16, ignore, any::<bool>(), 0..8u8).prop_map(|(tag, qpn, ignore, directed, choice)| {
            (Label { tag, src: addr(qpn) }, Pattern { tag, ignore, src: directed.then(|| addr(qpn)) }, choice)
        })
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
                        prop_assert!(posted.oldest_if_it_takes(label).is_none_or(|id| Some(*id) == expected));
                        prop_assert_eq!(posted.take_match(label, |id| (choice == 5).then_some(*id)), expected);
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
