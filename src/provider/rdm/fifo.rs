//! A queue whose push is inlined, which `VecDeque`'s is not: a receive is then built in place.

use std::iter::Flatten;
use std::slice::Iter;

pub struct Fifo<T> {
    /// Those before `head` have been taken.
    slots: Vec<Option<T>>,
    head: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), head: 0 }
    }
}

impl<T> Fifo<T> {
    /// Taken slots are not worth moving the rest for until there are this many.
    const SLACK: usize = 63;

    pub fn len(&self) -> usize {
        self.slots.len() - self.head
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) {
        self.slots.push(Some(value));
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.slots.get(self.head)?.as_ref()
    }

    pub fn iter(&self) -> Flatten<Iter<'_, Option<T>>> {
        self.slots[self.head..].iter().flatten()
    }

    pub fn get_mut(&mut self, at: usize) -> Option<&mut T> {
        self.slots.get_mut(self.head + at)?.as_mut()
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        let value = self.slots.get_mut(self.head)?.take();
        self.head += 1;
        if self.head > Self::SLACK && self.head > self.len() {
            self.compact();
        }
        value
    }

    #[cold]
    fn compact(&mut self) {
        self.slots.drain(..std::mem::take(&mut self.head));
    }

    pub fn remove(&mut self, at: usize) -> Option<T> {
        self.slots.get_mut(self.head..=self.head + at)?.rotate_right(1);
        self.pop()
    }
}
