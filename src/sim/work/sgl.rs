//! Scatter-gather lists.

use crate::os::{Span, Stores, View, overlap};

/// Up to four of the program's buffers, treated as one run of bytes.
///
/// Nearly all lists hold one, so the rest are boxed: a small list stays in registers, where a large one is
/// copied through memory at a cost that shows in every message.
#[derive(Clone, Debug)]
pub struct Sgl {
    first: Span<'static>,
    first_lkey: u32,
    count: u32,
    rest: Option<Box<Rest>>,
}

type Rest = [(Span<'static>, u32); Sgl::MAX - 1];

impl Sgl {
    pub const MAX: usize = 4;
    /// In place of a key: the driver vouches for the buffer. No MR has this key.
    pub const UNKEYED: u32 = 0;
    pub const EMPTY: Self = Self { first: Span::EMPTY, first_lkey: Self::UNKEYED, count: 0, rest: None };
    pub const NONE: &'static Self = &Self::EMPTY;

    #[inline(always)]
    pub fn one(first: Span<'static>, first_lkey: u32) -> Self {
        Self { first, first_lkey, count: 1, rest: None }
    }

    #[inline]
    pub fn push(&mut self, span: Span<'static>, lkey: u32) {
        match self.count().checked_sub(1) {
            None => (self.first, self.first_lkey) = (span, lkey),
            Some(index) => {
                self.rest.get_or_insert_with(|| Box::new([(Span::EMPTY, Self::UNKEYED); _]))[index] =
                    (span, lkey)
            }
        }
        self.count += 1;
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.first.len() + self.rest.as_ref().map_or(0, |rest| rest.iter().map(|(span, _)| span.len()).sum())
    }

    pub fn count(&self) -> usize {
        self.count as usize
    }

    /// Empty if there is none.
    pub fn first(&self) -> Span<'static> {
        self.first
    }

    /// The buffers that hold any bytes, with their keys.
    #[inline]
    pub fn entries(&self) -> impl Iterator<Item = (Span<'static>, u32)> {
        let rest = self.rest.as_ref().map_or(&[][..], |rest| &rest[..]);
        std::iter::once((self.first, self.first_lkey))
            .chain(rest.iter().copied())
            .filter(|(span, _)| !span.is_empty())
    }

    /// Those that hold none too.
    pub fn all_entries(&self) -> impl Iterator<Item = (Span<'static>, u32)> {
        std::iter::once((self.first, self.first_lkey))
            .chain(self.rest.iter().flat_map(|rest| **rest))
            .take(self.count())
    }

    /// Its buffer, with the key, unless it has several.
    #[inline(always)]
    pub fn single(&self) -> Option<(Span<'static>, u32)> {
        self.rest.is_none().then_some((self.first, self.first_lkey))
    }

    /// False only if it has none.
    #[inline(always)]
    pub fn may_have_keys(&self) -> bool {
        self.first_lkey != Self::UNKEYED || self.rest.is_some()
    }

    #[inline]
    pub fn forget_keys(&mut self) {
        self.first_lkey = Self::UNKEYED;
        self.rest.iter_mut().flat_map(|rest| rest.iter_mut()).for_each(|(_, lkey)| *lkey = Self::UNKEYED);
    }

    /// Visits the spans that hold a range, as far as the list goes, with each one's offset in the range.
    #[inline(never)]
    pub fn each(&self, mut offset: usize, len: usize, mut visit: impl FnMut(Span<'static>, u32, usize)) {
        let mut done = 0;
        for (span, lkey) in self.entries() {
            if offset >= span.len() {
                offset -= span.len();
            } else if done < len {
                let take = (span.len() - offset).min(len - done);
                visit(span.slice(offset, take), lkey, done);
                (offset, done) = (0, done + take);
            }
        }
    }

    /// Cut short at the end of the list.
    pub fn range(&self, offset: usize, len: usize) -> Self {
        let mut range = Self::EMPTY;
        self.each(offset, len, |span, lkey, _| range.push(span, lkey));
        range
    }

    /// Fills `into` from `offset` on.
    #[inline(always)]
    pub fn gather(&self, stores: Stores, offset: usize, into: Span) {
        match self.first.get(offset, into.len()) {
            Some(span) => into.write_with(stores, span.view()),
            None => self
                .each(offset, into.len(), move |span, _, at| into.skip(at).write_with(stores, span.view())),
        }
    }

    /// Stores as much of `data` as fits from `offset` on.
    #[inline(always)]
    pub fn scatter(&self, offset: usize, data: View) {
        match self.first.get(offset, data.len()) {
            Some(span) => span.write(data),
            None => self.each(offset, data.len(), move |span, _, at| span.write(data.slice(at, span.len()))),
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.entries().any(|(ours, _)| {
            other.entries().any(|(theirs, _)| overlap(&ours.addresses(), &theirs.addresses()))
        })
    }

    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        self.entries().for_each(|(span, _)| span.view().append_to(bytes));
    }
}
