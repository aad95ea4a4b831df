//! Taking the cache lines for a reply while the message that it answers is still being read.
//!
//! A program that has sent, and then waited for a message, is likely to send the like again at once.

use super::lane::LINE;
use super::tuning::Tuning;
use crate::os::prefetch_for_write;

/// The lines of a longer record are not worth taking ahead.
const LONGEST: usize = 2 << 10;

/// Where a lane's next record would lie, were it like the last. The default is no place.
#[derive(Clone, Copy, Default)]
pub struct NextSend {
    addr: u64,
    size: u16,
    takes_line_early: bool,
}

impl NextSend {
    #[inline(always)]
    pub(super) fn new(addr: u64, size: usize, tuning: &Tuning) -> Self {
        Self { addr, size: size as u16, takes_line_early: size == LINE && tuning.takes_line_early }
    }

    #[inline(always)]
    pub fn is_known(&self) -> bool {
        self.size != 0
    }

    /// Call as a message comes. Gives the first line, if that is to be taken only once the message has been read: the
    /// consumer polls it, and so soon takes it back.
    #[inline(always)]
    pub fn prefetch(&mut self) -> Option<u64> {
        let size =
            Some(std::mem::take(&mut self.size).into()).filter(|size| (LINE..=LONGEST).contains(size))?;
        let mut at = if self.takes_line_early { 0 } else { LINE };
        while at < size {
            prefetch_for_write(self.addr + at as u64);
            at += LINE;
        }
        (!self.takes_line_early).then_some(self.addr)
    }
}
