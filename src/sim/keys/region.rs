//! Registered memory, and pins that keep it from closing while this process copies to or from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::os::Span;
use crate::sim::work::{Access, Remote};

const CLOSED: u32 = 1 << 31;

pub struct Region {
    pub span: Span<'static>,
    /// The address that peers use for the first byte.
    pub iova: u64,
    pub access: Access,
    pub key: u32,
    /// It is the buffer of an operation in flight. Unlike an MR, the program may not unmap that.
    pub stays_mapped: bool,
    /// `CLOSED`, and the number of pins.
    state: AtomicU32,
}

pub struct Pin(Arc<Region>);

impl Region {
    pub fn new(span: Span<'static>, iova: u64, access: Access, key: u32, stays_mapped: bool) -> Arc<Self> {
        Arc::new(Self { span, iova, access, key, stays_mapped, state: AtomicU32::new(0) })
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.state.load(Ordering::Relaxed) & CLOSED == 0
    }

    /// No pin can be taken after this.
    pub fn close(&self) {
        self.state.fetch_or(CLOSED, Ordering::Relaxed);
    }

    pub fn is_pinned(&self) -> bool {
        // Acquire: "the copy is over".
        self.state.load(Ordering::Acquire) & !CLOSED != 0
    }

    pub fn pin(self: &Arc<Self>) -> Option<Pin> {
        let before = self.state.fetch_add(1, Ordering::Acquire);
        Some(Pin(self.clone())).filter(|_| before & CLOSED == 0)
    }

    /// Checks a peer's access, and gives the memory that it names.
    pub fn open(self: &Arc<Self>, addr: u64, len: usize, needs: Access) -> Option<(Span<'static>, Pin)> {
        Some((self.reach(addr, len, needs)?, self.pin()?))
    }

    #[inline]
    fn reach(&self, addr: u64, len: usize, needs: Access) -> Option<Span<'static>> {
        self.span.get(addr.checked_sub(self.iova)? as usize, len).filter(|_| self.access.contains(needs))
    }

    /// Checks a local buffer.
    #[inline]
    pub fn covers(&self, span: Span, needs: Access) -> bool {
        let offset = span.addr().wrapping_sub(self.span.addr()) as usize;
        self.access.contains(needs) && self.span.get(offset, span.len()).is_some()
    }
}

impl Pin {
    pub fn region(&self) -> &Region {
        &self.0
    }

    /// Checks another access with the same key, and gives its memory, which this pin then holds too.
    #[inline]
    pub fn reach(&self, at: Remote, len: usize, needs: Access) -> Option<Span<'static>> {
        self.0.reach(at.addr, len, needs).filter(|_| at.rkey == self.0.key && self.0.is_open())
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        // Release: "the copy is over".
        self.0.state.fetch_sub(1, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::{Access, Region, Remote, Span};

    #[test]
    fn a_pin_reaches_only_what_its_key_opens() {
        let region = Region::new(vec![0; 64].leak().into(), 1000, Access::REMOTE_READ, 7, false);
        let (_, pin) = region.open(1000, 8, Access::REMOTE_READ).unwrap();
        let reach = |addr, rkey, needs| pin.reach(Remote { addr, rkey }, 8, needs).map(Span::addr);
        assert_eq!(reach(1056, 7, Access::REMOTE_READ), Some(region.span.addr() + 56));
        assert_eq!(reach(1057, 7, Access::REMOTE_READ), None);
        assert_eq!(reach(999, 7, Access::REMOTE_READ), None);
        assert_eq!(reach(1000, 8, Access::REMOTE_READ), None);
        assert_eq!(reach(1000, 7, Access::REMOTE_WRITE), None);
        region.close();
        assert_eq!(reach(1000, 7, Access::REMOTE_READ), None);
    }
}
