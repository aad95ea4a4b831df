//! A queue whose push is inlined, so that a receive is built in its slot. `VecDeque` copies it there
//! from the stack, and stalls on the stores that have just made it.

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
    fn index(&self, count: usize) -> usize {
        count & (self.slots.len() - 1)
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) {
        if self.len() == self.slots.len() {
            self.grow();
        }
        let index = self.index(self.tail);
        self.tail += 1;
        // The slot is empty, so there is nothing to drop.
        std::mem::forget(self.slots[index].replace(value));
    }

    #[cold]
    fn grow(&mut self) {
        let (first, len) = (self.index(self.head), self.len());
        self.slots.rotate_left(first);
        self.slots.resize_with(2 * len, || None);
        (self.head, self.tail) = (0, len);
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.slots[self.index(self.head)].as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (self.head..self.tail).filter_map(|count| self.slots[self.index(count)].as_ref())
    }

    /// `at` must be less than the length, as for `remove`.
    pub fn get_mut(&mut self, at: usize) -> Option<&mut T> {
        let index = self.index(self.head + at);
        self.slots[index].as_mut()
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        let index = self.index(self.head);
        self.slots[index].take().inspect(|_| self.head += 1)
    }

    pub fn remove(&mut self, at: usize) -> Option<T> {
        for count in (self.head..self.head + at).rev() {
            let (before, after) = (self.index(count), self.index(count + 1));
            self.slots.swap(before, after);
        }
        self.pop()
    }
}
