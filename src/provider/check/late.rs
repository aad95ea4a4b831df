//! How a receive that the explorer has chosen is to be late.

use std::time::Duration;

use parking_lot::Mutex;

use crate::efa::{Kinds, Sgl};
use crate::os::Span;
use crate::os::fork::PerProcess;

/// So much of a torn message lands late, from this offset on. That is in its first packet, and at neither end.
const TORN_BYTES: usize = 4096;

#[derive(Clone, Copy)]
pub struct Hold {
    pub time: Duration,
    /// Where the late part waits.
    aside: Option<Span<'static>>,
}

impl Hold {
    /// Changes `sgl` to what the adapter is to fill.
    pub fn new((kind, time): (Kinds, Duration), sgl: &mut Sgl) -> Self {
        // Never freed, since an endpoint that is closing may still write there. Few receives are chosen.
        static ALL: PerProcess<Mutex<Vec<Span<'static>>>> = PerProcess::new();
        let aside = (kind == Kinds::TORN).then(|| Span::from(vec![0; TORN_BYTES].leak()));
        if let Some(aside) = aside {
            ALL.get().lock().push(aside);
            let rest = sgl.range(2 * TORN_BYTES, usize::MAX);
            *sgl = sgl.range(0, TORN_BYTES);
            [(aside, Sgl::UNKEYED)]
                .into_iter()
                .chain(rest.entries())
                .for_each(|(span, key)| sgl.push(span, key));
        }
        Self { time, aside }
    }

    /// Puts the late part of a message of `len` bytes into the program's buffers.
    pub fn end(self, sgl: &Sgl, len: usize) {
        let late = len.saturating_sub(TORN_BYTES).min(TORN_BYTES);
        self.aside.inspect(|aside| sgl.scatter(TORN_BYTES, aside.view().slice(0, late)));
    }
}
