//! Taking the cache lines for a reply while the message that it answers is still being read.
//!
//! A program that has sent, and then waited for a message, is likely to send the like again at once.

use super::lane::LINE;
use crate::os::prefetch_for_write;

/// The lines of a longer record are not worth taking ahead.
const LONGEST: usize = 2 << 10;

/// Where a lane's next record would lie, were it like the last. The default is no place.
///
/// Every send stores it, so it is one word: the address of a line, and in its low bits the number of lines.
#[derive(Clone, Copy, Default)]
pub struct NextSend(u64);

impl NextSend {
    #[inline(always)]
    pub(super) fn new(addr: u64, size: usize) -> Self {
        Self(addr + if size <= LONGEST { size / LINE } else { 0 } as u64)
    }

    #[inline(always)]
    pub fn is_known(&self) -> bool {
        self.0 != 0
    }

    /// Call as a message comes. Gives the first line, if that is to be taken only once the message has been read: the
    /// consumer polls it, and so soon takes it back.
    #[inline(always)]
    pub fn prefetch(&mut self, takes_line_early: bool) -> Option<u64> {
        let word = std::mem::take(&mut self.0);
        let (addr, lines) = (word & !(LINE as u64 - 1), word % LINE as u64);
        let is_early = lines == 1 && takes_line_early;
        (u64::from(!is_early)..lines).for_each(|nth| prefetch_for_write(addr + nth * LINE as u64));
        (lines > 0 && !is_early).then_some(addr)
    }
}
