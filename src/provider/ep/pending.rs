//! An endpoint's operations that are one work request each, from the post until that completes.

use crate::efa::Slot;
use crate::provider::request::UserOp;

#[derive(Clone, Copy)]
pub struct Operation {
    pub user_op: UserOp,
    pub len: usize,
}

/// As a `Slab`, but a value is built in its place. `Slab` copies it there with wide loads, which wait for the stores
/// that made it, and so for all of a payload's copy before them.
#[derive(Default)]
pub struct Pending {
    entries: Vec<Entry>,
    /// The first of the free entries, or the length.
    vacant: u32,
}

const IN_USE: u32 = u32::MAX;

struct Entry {
    operation: Operation,
    /// Its slot in the work queue. `None` on fabric `efa`, which queues in software.
    slot: Option<Slot>,
    /// `IN_USE`, or what `Pending::vacant` becomes once this is.
    next_vacant: u32,
}

impl Pending {
    /// The index that `insert` will give.
    #[inline(always)]
    pub fn vacant(&self) -> u32 {
        self.vacant
    }

    #[inline(always)]
    pub fn insert(&mut self, user_op: UserOp, len: usize) -> u32 {
        if self.vacant as usize == self.entries.len() {
            self.grow();
        }
        let entry = &mut self.entries[self.vacant as usize];
        entry.operation = Operation { user_op, len };
        std::mem::replace(&mut self.vacant, std::mem::replace(&mut entry.next_vacant, IN_USE))
    }

    /// For an operation that holds a slot of the device's work queue.
    pub fn insert_with(&mut self, user_op: UserOp, len: usize, slot: Slot) -> u32 {
        let index = self.insert(user_op, len);
        self.entries[index as usize].slot = Some(slot);
        index
    }

    #[cold]
    fn grow(&mut self) {
        let operation = Operation { user_op: UserOp { context: 0, kind: 0, wanted: false }, len: 0 };
        self.entries.push(Entry { operation, slot: None, next_vacant: self.vacant + 1 });
    }

    /// Removes an operation if `is_such` holds for it.
    #[inline(always)]
    pub fn remove_if(&mut self, index: u32, is_such: impl FnOnce(&UserOp) -> bool) -> Option<Operation> {
        let entry = self
            .entries
            .get_mut(index as usize)
            .filter(|entry| entry.next_vacant == IN_USE && is_such(&entry.operation.user_op))?;
        (entry.slot, entry.next_vacant) = (None, std::mem::replace(&mut self.vacant, index));
        Some(entry.operation)
    }

    #[inline(always)]
    pub fn remove(&mut self, index: u32) -> Operation {
        self.remove_if(index, |_| true).expect("a work request completes once")
    }
}
