//! A queue whose push is inlined, so that a value is built in its slot. `VecDeque` copies it there
//! from the stack, and stalls on the stores that have just made it.

use std::ops::{Index, IndexMut};

/// A ring whose length is a power of two.
pub struct Fifo<T> {
    slots: Vec<Option<T>>,
    /// These count up without wrapping at the ring's end.
    head: usize,
    tail: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { slots: Vec::from([None]), head: 0, tail: 0 }
    }
}

impl<T> Fifo<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// Whether a push would need no allocation.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.len() != self.slots.len()
    }

    #[inline(always)]
    fn slot(&self, count: usize) -> usize {
        count & self.slots.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) {
        self.push_with(|| value);
    }

    /// For a value with a drop of its own, which would otherwise be built on the stack in case of a panic.
    #[inline(always)]
    pub fn push_with(&mut self, make: impl FnOnce() -> T) -> &mut T {
        if !self.has_room() {
            self.grow();
        }
        let index = self.slot(self.tail);
        let slot = &mut self.slots[index];
        self.tail += 1;
        // The slot is empty, so there is nothing to drop.
        std::mem::forget(slot.replace(make()));
        slot.as_mut().expect("it has just been filled")
    }

    #[cold]
    fn grow(&mut self) {
        let (first, len) = (self.slot(self.head), self.len());
        self.slots.rotate_left(first);
        self.slots.resize_with(2 * len, || None);
        (self.head, self.tail) = (0, len);
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.slots.get(self.slot(self.head))?.as_ref()
    }

    #[inline(always)]
    pub fn back_mut(&mut self) -> Option<&mut T> {
        let slot = self.slot(self.tail.wrapping_sub(1));
        self.slots[slot].as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (self.head..self.tail).filter_map(|count| self.slots[self.slot(count)].as_ref())
    }

    #[inline(always)]
    pub fn get(&self, at: usize) -> Option<&T> {
        self.slots[self.slot(self.head + at)].as_ref().filter(|_| at < self.len())
    }

    /// Drops the oldest value, if `take` makes something of it.
    #[inline(always)]
    pub fn take_front<R>(&mut self, take: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        let index = self.slot(self.head);
        let front = self.slots.get_mut(index)?;
        let taken = take(front.as_ref()?)?;
        (*front, self.head) = (None, self.head + 1);
        Some(taken)
    }

    /// As `pop`, but a large value is not copied out first.
    #[inline(always)]
    pub fn drop_front(&mut self) {
        self.take_front(|_| Some(()));
    }

    #[inline(always)]
    pub fn pop_if(&mut self, is_such: impl FnOnce(&T) -> bool) -> Option<T> {
        if self.front().is_some_and(is_such) { self.pop() } else { None }
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        let index = self.slot(self.head);
        self.slots[index].take().inspect(|_| self.head += 1)
    }

    /// `at` must be less than the length.
    pub fn remove(&mut self, at: usize) -> Option<T> {
        for count in (self.head..self.head + at).rev() {
            let (before, after) = (self.slot(count), self.slot(count + 1));
            self.slots.swap(before, after);
        }
        self.pop()
    }
}

impl<T> Index<usize> for Fifo<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, at: usize) -> &T {
        self.get(at).expect("an index within the queue")
    }
}

impl<T> IndexMut<usize> for Fifo<T> {
    #[inline(always)]
    fn index_mut(&mut self, at: usize) -> &mut T {
        let (slot, is_within) = (self.slot(self.head + at), at < self.len());
        self.slots[slot].as_mut().filter(|_| is_within).expect("an index within the queue")
    }
}
