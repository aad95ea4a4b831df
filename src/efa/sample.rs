//! A copy of a source buffer, to tell later whether the program has changed it.

use crate::os::{Span, sys};
use crate::sim::Sgl;

/// A buffer that is too long to copy is sampled in this many stripes, from its start to its end.
const STRIPES: usize = 64;

/// Stripes, each with its offset in the list and the bytes that it held.
#[derive(Default)]
pub struct Sample(Vec<(usize, Span<'static>, Vec<u8>)>);

/// The program may have passed a wild pointer, or have unmapped the buffer since.
fn read(span: Span) -> Option<Vec<u8>> {
    sys::populate(span, false).ok()?;
    let mut bytes = vec![0; span.len()];
    Span::from(&mut bytes[..]).write(span.view());
    Some(bytes)
}

impl Sample {
    /// Copies up to `most` bytes.
    pub fn take(sgl: &Sgl, most: usize) -> Self {
        let (len, mut stripes) = (sgl.len(), Vec::new());
        let (count, width) = if len <= most { (1, len) } else { (STRIPES, most / STRIPES) };
        for nth in 0..count {
            let offset = if nth + 1 == count { len - width } else { len / STRIPES * nth };
            sgl.each(offset, width, |span, _, at| {
                stripes.extend(read(span).map(|bytes| (offset + at, span, bytes)));
            });
        }
        Self(stripes)
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|(_, span, _)| span.len()).sum()
    }

    /// The offset of the first byte that is different, or gone.
    pub fn first_change(&self) -> Option<usize> {
        self.0.iter().find_map(|(offset, span, before)| match read(*span) {
            Some(now) if now == *before => None,
            Some(now) => now.iter().zip(before).position(|(now, before)| now != before).map(|at| offset + at),
            None => Some(*offset),
        })
    }
}
