//! How two processes divide the chunks of one copy.
//!
//! The leader is responsible for the whole copy, and claims chunks from the front. The helper, if it happens
//! to be polling, claims them from the back, one at a time. Repeated transfers so keep each half in one
//! core's cache.

use std::sync::atomic::Ordering;

use super::sync::{AtomicU32, AtomicU64};

/// In `helped`: the helper could not copy the chunk that it claimed last.
const GAVE_UP: u32 = 1 << 31;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Leader,
    Helper,
}

pub struct Claims<'a> {
    /// How many chunks each role has claimed, in 16 bits, and above those a bit for each that has withdrawn.
    pub word: &'a AtomicU64,
    /// How many of its chunks the helper has copied.
    pub helped: &'a AtomicU32,
    pub chunks: usize,
}

fn count(word: u64, role: Role) -> usize {
    usize::from((word >> (16 * role as u32)) as u16)
}

fn withdrawn(role: Role) -> u64 {
    1 << (32 + role as u32)
}

impl Claims<'_> {
    /// The next chunk for this role, if one is left.
    pub fn claim(&self, role: Role) -> Option<usize> {
        let is_barred = |word: u64| role == Role::Helper && (word >> 32 != 0 || self.helper_gave_up());
        let claim = |word| {
            let is_left = count(word, Role::Leader) + count(word, Role::Helper) < self.chunks;
            (is_left && !is_barred(word)).then(|| word + (1 << (16 * role as u32)))
        };
        let before = count(self.word.fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim).ok()?, role);
        Some(if role == Role::Leader { before } else { self.chunks - 1 - before })
    }

    /// The helper has ended its chunk.
    pub fn report(&self, copied: bool) {
        // Release: "the chunk is copied".
        self.helped.fetch_add(if copied { 1 } else { GAVE_UP }, Ordering::Release);
    }

    pub fn helper_gave_up(&self) -> bool {
        self.helped.load(Ordering::Relaxed) & GAVE_UP != 0
    }

    /// The chunk that the helper has claimed and not copied.
    pub fn unfinished(&self) -> Option<usize> {
        let claimed = count(self.word.load(Ordering::Relaxed), Role::Helper).min(self.chunks);
        // Acquire: "the chunk is copied".
        ((self.helped.load(Ordering::Acquire) & !GAVE_UP) < claimed as u32).then(|| self.chunks - claimed)
    }

    /// Forbids the other process to touch this role's memory.
    pub fn withdraw(&self, role: Role) {
        self.word.fetch_or(withdrawn(role), Ordering::Relaxed);
    }

    pub fn has_withdrawn(&self, role: Role) -> bool {
        self.word.load(Ordering::Relaxed) & withdrawn(role) != 0
    }
}
