//! Unwinding that remembers its results.
//!
//! The unwinder takes microseconds for each frame. But a stack that has been seen before has its return addresses in
//! the same places, so reading those is enough to know it again.

use rustc_hash::FxHashMap;

use crate::os::valgrind;

pub const MAX_FRAMES: usize = 48;
/// Past this, all is forgotten.
const MAX_NODES: usize = 1 << 18;
const WORD: usize = size_of::<usize>();

/// Gives each frame's return address and stack pointer, innermost first. It takes none of our locks.
pub fn trace(mut visit: impl FnMut(usize, usize)) {
    let mut left = MAX_FRAMES;
    // SAFETY: the unwinder of Linux needs no lock of the caller's.
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            visit(frame.ip().addr(), frame.sp().addr());
            left -= 1;
            left > 0
        });
    }
}

/// # Safety
/// It lies in this thread's stack.
unsafe fn word_at(place: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe { std::ptr::with_exposed_provenance::<usize>(place).read_volatile() }
}

/// A tree of stacks, which branches where their return addresses differ.
enum Node<T> {
    /// Where the next return address lies, and the node for each that has been found there.
    Frame(usize, Vec<(usize, usize)>),
    End(T),
}

/// One thread's stacks, each with a value.
pub struct Known<T> {
    /// By the stack pointer.
    roots: FxHashMap<usize, usize>,
    nodes: Vec<Node<T>>,
}

impl<T> Default for Known<T> {
    fn default() -> Self {
        Self { roots: FxHashMap::default(), nodes: Vec::new() }
    }
}

impl<T: Copy> Known<T> {
    /// The value for the present stack. For a new one, `make` is given its return addresses.
    #[inline(never)]
    pub fn here(&mut self, make: fn(&[usize]) -> T) -> T {
        let marker = 0u8;
        let top = std::hint::black_box(&raw const marker).expose_provenance();
        valgrind::quietly(|| self.find(top).unwrap_or_else(|| self.learn(top, make)))
    }

    fn find(&self, top: usize) -> Option<T> {
        let mut node = *self.roots.get(&top)?;
        loop {
            match &self.nodes[node] {
                Node::End(value) => return Some(*value),
                Node::Frame(place, next) => {
                    // SAFETY: the frames below it are as they were when it was found in the stack.
                    let found = unsafe { word_at(*place) };
                    node = next.iter().find(|(known, _)| *known == found)?.1;
                }
            }
        }
    }

    #[cold]
    fn learn(&mut self, top: usize, make: fn(&[usize]) -> T) -> T {
        let (mut addresses, mut places, mut below) = (Vec::new(), Vec::new(), top);
        trace(|address, sp| {
            addresses.push(address);
            // The callee keeps it: on x86-64 in its highest word, and on Arm anywhere.
            let words = (1..=sp.saturating_sub(below).min(1 << 12) / WORD).map(|word| sp - WORD * word);
            // SAFETY: they lie between two stack pointers of this thread.
            places.extend(
                words.into_iter().find(|place| unsafe { word_at(*place) } == address).map(|at| (at, address)),
            );
            below = below.max(sp);
        });
        let value = make(&addresses);
        if self.nodes.len() > MAX_NODES {
            *self = Self::default();
        }
        self.insert(top, &places, value);
        value
    }

    fn insert(&mut self, top: usize, places: &[(usize, usize)], value: T) {
        let mut node = *self.roots.entry(top).or_insert(self.nodes.len());
        for (place, address) in places {
            if node == self.nodes.len() {
                self.nodes.push(Node::Frame(*place, Vec::new()));
            }
            let fresh = self.nodes.len();
            // A frame of varying size can give one stack two shapes. The second is then never remembered.
            let Node::Frame(known, next) = &mut self.nodes[node] else { return };
            if known != place {
                return;
            }
            node = next.iter().find(|(known, _)| known == address).map_or(fresh, |(_, node)| *node);
            next.extend((node == fresh).then_some((*address, fresh)));
        }
        if node == self.nodes.len() {
            self.nodes.push(Node::End(value));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::Known;

    static MADE: AtomicUsize = AtomicUsize::new(0);

    #[inline(never)]
    fn nested(known: &mut Known<usize>, depth: usize) -> usize {
        black_box(match depth {
            0 => known.here(|_| MADE.fetch_add(1, Ordering::Relaxed)),
            _ => nested(known, depth - 1),
        })
    }

    #[test]
    fn stacks_that_differ_only_far_out_are_told_apart_and_known_again() {
        let mut known = Known::default();
        for _ in 0..black_box(3) {
            assert_eq!([nested(&mut known, 5), nested(&mut known, 5), nested(&mut known, 6)], [0, 1, 2]);
        }
    }
}
