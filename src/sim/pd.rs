//! Protection domains: which keys open which memory, and which devices have address handles.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use super::{Gid, Remote, Sgl, Status, service};
use crate::os::{Span, sys};

bitflags::bitflags! {
    /// Local reading is always allowed.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
    }
}

/// Set in the keys of a queue pair's windows, and in no MR's.
pub const WINDOW_KEY: u32 = 1 << 31;
const CLOSED: u32 = 1 << 31;
/// Closing has waited long enough: work that holds a pin, and that its peer has not begun, is to give up.
const EVICTING: u32 = 1 << 30;
const EVICT_AFTER: Duration = Duration::from_millis(100);

/// Registered memory.
pub struct Region {
    pub span: Span<'static>,
    /// The address that peers use for the first byte.
    pub iova: u64,
    pub access: Access,
    pub key: u32,
    /// `CLOSED`, `EVICTING` and the number of pins.
    state: AtomicU32,
}

/// Keeps a region from closing while bytes move.
pub struct Pin(Arc<Region>);

impl Region {
    pub fn new(span: Span<'static>, iova: u64, access: Access, key: u32) -> Arc<Self> {
        Arc::new(Self { span, iova, access, key, state: AtomicU32::new(0) })
    }

    fn is_open(&self) -> bool {
        self.state.load(Ordering::Relaxed) & CLOSED == 0
    }

    pub fn is_pinned(&self) -> bool {
        // Acquire: "the copy is over".
        self.state.load(Ordering::Acquire) & !(CLOSED | EVICTING) != 0
    }

    fn pin(self: &Arc<Self>) -> Option<Pin> {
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

    fn covers(&self, span: Span, needs: Access) -> bool {
        let offset = span.addr().wrapping_sub(self.span.addr()) as usize;
        self.access.contains(needs) && self.span.get(offset, span.len()).is_some()
    }
}

impl Pin {
    /// Checks another access with the same key, and gives its memory, which this pin then holds too.
    #[inline]
    pub fn reach(&self, at: Remote, len: usize, needs: Access) -> Option<Span<'static>> {
        self.0.reach(at.addr, len, needs).filter(|_| at.rkey == self.0.key && self.0.is_open())
    }

    pub fn is_evicted(&self) -> bool {
        self.0.state.load(Ordering::Relaxed) & EVICTING != 0
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        // Release: "the copy is over".
        self.0.state.fetch_sub(1, Ordering::Release);
    }
}

pub struct Pd {
    regions: RwLock<FxHashMap<u32, Arc<Region>>>,
    next_key: AtomicU32,
    /// How many address handles name each device.
    known: RwLock<FxHashMap<Gid, usize>>,
}

impl Default for Pd {
    fn default() -> Self {
        // A random start, so that using one's own key for a peer's memory does not work by luck.
        Self {
            regions: RwLock::default(),
            next_key: AtomicU32::new(sys::random() as u32),
            known: RwLock::default(),
        }
    }
}

impl Pd {
    pub fn register(&self, span: Span<'static>, iova: u64, access: Access) -> Arc<Region> {
        let mut regions = self.regions.write();
        loop {
            // An odd stride visits every key before any comes again, and none is a neighbour's.
            let key = self.next_key.fetch_add(0x3779_b9b1, Ordering::Relaxed) & !WINDOW_KEY;
            if key != Sgl::UNKEYED && !regions.contains_key(&key) {
                return regions.entry(key).or_insert(Region::new(span, iova, access, key)).clone();
            }
        }
    }

    /// When this returns, nothing touches the memory any more.
    pub fn deregister(&self, region: &Region) {
        self.regions.write().remove(&region.key);
        region.state.fetch_or(CLOSED, Ordering::Relaxed);
        if region.is_pinned() {
            let started = Instant::now();
            service::outwait_peers(|| {
                if started.elapsed() > EVICT_AFTER {
                    region.state.fetch_or(EVICTING, Ordering::Relaxed);
                    service::sweep_all();
                }
                !region.is_pinned()
            });
        }
    }

    /// Checks an access that a protocol above carries out on a peer's behalf.
    pub fn open(&self, at: Remote, len: usize, needs: Access) -> Option<(Span<'static>, Pin)> {
        self.regions.read().get(&at.rkey)?.open(at.addr, len, needs)
    }

    pub fn add_ah(&self, gid: Gid) {
        *self.known.write().entry(gid).or_default() += 1;
    }

    pub fn remove_ah(&self, gid: Gid) {
        self.known.write().retain(|known, count| {
            *count -= usize::from(*known == gid);
            *count > 0
        });
    }

    pub fn has_ah(&self, gid: Gid) -> bool {
        self.known.read().contains_key(&gid)
    }
}

/// One queue pair's way into its PD's keys. It remembers recent ones, to stay off the lock.
pub struct Keys {
    pub pd: Arc<Pd>,
    recent: [Option<Arc<Region>>; 16],
}

impl Keys {
    pub fn new(pd: Arc<Pd>) -> Self {
        Self { pd, recent: Default::default() }
    }

    fn find(&mut self, key: u32) -> Option<&Arc<Region>> {
        let slot = &mut self.recent[key as usize % 16];
        if !slot.as_ref().is_some_and(|region| region.key == key && region.is_open()) {
            *slot = self.pd.regions.read().get(&key).cloned();
        }
        slot.as_ref()
    }

    pub fn open(&mut self, at: Remote, len: usize, needs: Access) -> Option<(Span<'static>, Pin)> {
        self.find(at.rkey)?.open(at.addr, len, needs)
    }

    /// For bytes that the posting thread copies before it returns.
    #[inline]
    pub fn check(&mut self, sgl: &Sgl, needs: Access) -> bool {
        !sgl.may_have_keys()
            || keyed(sgl).all(|(span, key)| self.find(key).is_some_and(|region| region.covers(span, needs)))
    }

    /// For bytes that are copied later.
    pub fn pin(&mut self, sgl: &Sgl, needs: Access) -> Result<Pins, Status> {
        let mut pins = Pins::default();
        for (pin, (span, key)) in pins.iter_mut().zip(keyed(sgl)) {
            let region = self.find(key).filter(|region| region.covers(span, needs));
            *pin = Some(region.and_then(Region::pin).ok_or(Status::InvalidLkey)?);
        }
        Ok(pins)
    }
}

pub type Pins = [Option<Pin>; Sgl::MAX];

fn keyed(sgl: &Sgl) -> impl Iterator<Item = (Span<'static>, u32)> {
    sgl.entries().filter(|(_, key)| *key != Sgl::UNKEYED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_reaches_only_what_its_key_opens() {
        let region = Region::new(vec![0; 64].leak().into(), 1000, Access::REMOTE_READ, 7);
        let (_, pin) = region.open(1000, 8, Access::REMOTE_READ).unwrap();
        let reach = |addr, rkey, needs| pin.reach(Remote { addr, rkey }, 8, needs).map(Span::addr);
        assert_eq!(reach(1056, 7, Access::REMOTE_READ), Some(region.span.addr() + 56));
        assert_eq!(reach(1057, 7, Access::REMOTE_READ), None);
        assert_eq!(reach(999, 7, Access::REMOTE_READ), None);
        assert_eq!(reach(1000, 8, Access::REMOTE_READ), None);
        assert_eq!(reach(1000, 7, Access::REMOTE_WRITE), None);
        region.state.fetch_or(CLOSED, Ordering::Relaxed);
        assert_eq!(reach(1000, 7, Access::REMOTE_READ), None);
    }
}
