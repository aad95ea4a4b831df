//! An operation as the program posted it, for reports.
//!
//! Between a front and the adapter an operation changes shape, so this goes beside it, with the thread.

use std::cell::Cell;
use std::fmt;

use crate::os::stack::CallSite;
use crate::sim::work::{Op, Sgl};

thread_local!(static CURRENT: Cell<Option<Posted>> = const { Cell::new(None) });

#[derive(Clone, Copy)]
pub struct Posted {
    pub site: CallSite,
    /// Such as "a tagged send".
    pub noun: &'static str,
    pub addr: u64,
    pub len: usize,
    pub tag: Option<u64>,
    /// The front's word for the number that the completion will have, and that number.
    pub context: (&'static str, u64),
}

impl Posted {
    /// A work request of the present call. A receive has no `op`.
    pub fn work(op: Option<Op>, sgl: &Sgl, wr_id: u64) -> Self {
        let noun = match op {
            Some(Op::Send) => "a send",
            Some(Op::Write) => "a write",
            Some(Op::Read) => "a read",
            None => "a receive",
        };
        Self {
            site: CallSite::here(),
            noun,
            addr: sgl.first().addr(),
            len: sgl.len(),
            tag: None,
            context: ("wr_id", wr_id),
        }
    }

    /// What this thread is posting.
    pub fn current() -> Option<Self> {
        CURRENT.get()
    }

    pub fn during<T>(posted: Option<Self>, post: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(posted);
        let result = post();
        CURRENT.set(outer);
        result
    }
}

impl fmt::Display for Posted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { noun, addr, len, tag, context: (word, context), .. } = *self;
        write!(f, "{noun} of {len} bytes at {:#x}", crate::os::gpu::as_given(addr))?;
        tag.into_iter().try_for_each(|tag| write!(f, ", tag {tag:#x}"))?;
        if context == 0 { Ok(()) } else { write!(f, ", {word} {context:#x}") }
    }
}
