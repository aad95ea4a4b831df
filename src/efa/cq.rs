//! Completion queues.

use std::sync::Arc;

use super::context::Context;
use super::notify::Notifier;
use crate::error::Result;
use crate::fifo::Fifo;
use crate::sim::{Quota, Resource};

/// Its entries are in the format of the API above, so that each is written once.
pub struct Cq<E> {
    entries: Fifo<E>,
    /// What the program asked for, and hardware would hold it to.
    pub size: usize,
    pub notifier: Arc<Notifier>,
    _quota: Quota,
}

impl<E> Cq<E> {
    pub fn create(context: &Context, size: usize, notifier: Arc<Notifier>) -> Result<Self> {
        let most = context.profile.max_cqe;
        ensure!((1..=most).contains(&size), libc::EINVAL, "a CQ holds 1 to {most} entries, not {size}");
        Ok(Self { entries: Fifo::default(), size, notifier, _quota: context.device.take(Resource::Cq)? })
    }

    /// It grows past its size. A front that wants it to overflow asks `is_full` first.
    #[inline(always)]
    pub fn push(&mut self, entry: E) {
        self.entries.push(entry);
        self.notifier.notify();
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&E> {
        self.entries.front()
    }

    /// Takes the oldest entry, if `is_such` holds for it.
    #[inline(always)]
    pub fn pop_if(&mut self, is_such: impl FnOnce(&E) -> bool) -> Option<E> {
        self.entries.pop_if(is_such)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= self.size
    }

    pub fn retain(&mut self, keeps: impl Fn(&E) -> bool) {
        let mut all = std::mem::take(&mut self.entries);
        std::iter::from_fn(|| all.pop()).filter(keeps).for_each(|entry| self.entries.push(entry));
    }
}

impl<E> Drop for Cq<E> {
    fn drop(&mut self) {
        self.notifier.withdraw();
    }
}
