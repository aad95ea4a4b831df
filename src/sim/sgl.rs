//! Scatter-gather lists.

use crate::os::{Span, View};

/// Up to four of the program's buffers, treated as one run of bytes.
#[derive(Clone, Copy, Debug)]
pub struct Sgl {
    spans: [Span<'static>; Self::MAX],
    lkeys: [u32; Self::MAX],
    count: usize,
    len: usize,
}

impl Default for Sgl {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl Sgl {
    pub const MAX: usize = 4;
    /// In place of a key: the driver vouches for the buffer. No MR has this key.
    pub const UNKEYED: u32 = 0;
    pub const EMPTY: Self = Self { spans: [Span::EMPTY; Self::MAX], lkeys: [0; Self::MAX], count: 0, len: 0 };

    #[inline]
    pub fn one(span: Span<'static>, lkey: u32) -> Self {
        let mut sgl = Self::EMPTY;
        sgl.push(span, lkey);
        sgl
    }

    #[inline]
    pub fn push(&mut self, span: Span<'static>, lkey: u32) {
        (self.spans[self.count], self.lkeys[self.count]) = (span, lkey);
        self.count += 1;
        self.len = self.len.saturating_add(span.len());
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn spans(&self) -> &[Span<'static>] {
        &self.spans[..self.count]
    }

    /// The buffers that hold any bytes, with their keys.
    pub fn entries(&self) -> impl Iterator<Item = (Span<'static>, u32)> {
        self.spans().iter().copied().zip(self.lkeys).filter(|(span, _)| !span.is_empty())
    }

    #[inline]
    pub fn has_keys(&self) -> bool {
        self.lkeys != [Self::UNKEYED; Self::MAX]
    }

    pub fn forget_keys(&mut self) {
        self.lkeys = [Self::UNKEYED; Self::MAX];
    }

    /// Visits the parts of a range that exist, with each one's offset in the range.
    #[inline]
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
    #[inline]
    pub fn gather(&self, offset: usize, into: Span) {
        if self.count == 1 {
            into.write(self.spans[0].view().slice(offset, into.len()));
        } else {
            self.each(offset, into.len(), |span, _, at| into.skip(at).write(span.view()));
        }
    }

    /// Stores as much of `data` as fits from `offset` on.
    #[inline]
    pub fn scatter(&self, offset: usize, data: View) {
        if self.count == 1 && offset + data.len() <= self.len {
            self.spans[0].skip(offset).write(data);
        } else {
            self.each(offset, data.len(), |span, _, at| span.write(data.slice(at, span.len())));
        }
    }

    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        self.spans().iter().for_each(|span| span.view().append_to(bytes));
    }
}
