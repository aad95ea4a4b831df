//! Queues by key, threaded through the entries of a slab.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Pair {
    before: u32,
    after: u32,
}

/// Each key has a first-in, first-out queue of slab indices. Any of them leaves in constant time.
pub struct Chains<K> {
    /// The first and the last of each queue.
    ends: FxHashMap<K, (u32, u32)>,
    links: Vec<Pair>,
}

impl<K> Default for Chains<K> {
    fn default() -> Self {
        Self { ends: FxHashMap::default(), links: Vec::new() }
    }
}

impl<K: Hash + Eq> Chains<K> {
    pub fn push(&mut self, key: K, index: usize) {
        let alone = Pair { before: NONE, after: NONE };
        self.links.resize(self.links.len().max(index + 1), alone);
        let (_, last) = self.ends.entry(key).or_insert((index as u32, NONE));
        self.links[index] = Pair { before: *last, ..alone };
        if let Some(link) = self.links.get_mut(*last as usize) {
            link.after = index as u32;
        }
        *last = index as u32;
    }

    pub fn remove(&mut self, key: K, index: usize) {
        let (Pair { before, after }, Entry::Occupied(mut ends)) = (self.links[index], self.ends.entry(key))
        else {
            return;
        };
        if (before, after) == (NONE, NONE) {
            ends.remove();
            return;
        }
        let (first, last) = ends.get_mut();
        *self.links.get_mut(before as usize).map_or(first, |link| &mut link.after) = after;
        *self.links.get_mut(after as usize).map_or(last, |link| &mut link.before) = before;
    }

    /// Oldest first.
    pub fn iter(&self, key: &K) -> impl Iterator<Item = usize> + use<'_, K> {
        let first = self.ends.get(key).map(|(first, _)| *first as usize);
        std::iter::successors(first, |index| {
            Some(self.links[*index].after).filter(|next| *next != NONE).map(|next| next as usize)
        })
    }
}
