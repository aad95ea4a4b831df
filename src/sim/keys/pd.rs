//! Protection domains: the keys and address handles that their queue pairs may use.

use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use super::region::{Pin, Region};
use super::table::{KeyTable, wait_for_copies};
use crate::error::Result;
use crate::os::Span;
use crate::sim::work::{Access, Gid, Remote, Sgl, Status};

pub struct Pd {
    pub table: Arc<KeyTable>,
    /// The PD's number in `table`.
    pub number: u16,
    regions: RwLock<FxHashMap<u32, Arc<Region>>>,
    /// The device that each address handle names, by its number in `table`.
    ahs: RwLock<FxHashMap<Gid, Vec<usize>>>,
}

impl Pd {
    pub fn new(table: Arc<KeyTable>) -> Self {
        Self { number: table.new_pd(), table, regions: RwLock::default(), ahs: RwLock::default() }
    }

    pub fn register(
        &self,
        span: Span<'static>,
        iova: u64,
        access: Access,
        stays_mapped: bool,
    ) -> Result<Arc<Region>> {
        let region = Region::new(span, iova, access, self.table.new_key()?, stays_mapped);
        self.regions.write().insert(region.key, region.clone());
        self.table.add_mr(self.number, &region);
        Ok(region)
    }

    /// When this returns, neither this process nor a peer touches the memory through the key any more.
    pub fn deregister(&self, region: &Region) {
        self.regions.write().remove(&region.key);
        region.close();
        self.table.remove_mr(region.key);
        wait_for_copies(|| self.table.cancel_key(region.key) && !region.is_pinned());
    }

    /// Checks an access that a protocol above carries out on a peer's behalf.
    pub fn open(&self, at: Remote, len: usize, needs: Access) -> Option<(Span<'static>, Pin)> {
        self.regions.read().get(&at.rkey)?.open(at.addr, len, needs)
    }

    pub fn add_ah(&self, gid: Gid) {
        self.ahs.write().entry(gid).or_default().push(self.table.add_ah(self.number, gid));
    }

    pub fn remove_ah(&self, gid: Gid) {
        let mut ahs = self.ahs.write();
        ahs.get_mut(&gid).and_then(Vec::pop).into_iter().for_each(|index| self.table.remove_ah(index));
        ahs.retain(|_, handles| !handles.is_empty());
    }

    pub fn has_ah(&self, gid: Gid) -> bool {
        self.ahs.read().contains_key(&gid)
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        self.table.free_pd(self.number);
    }
}

pub type Pins = [Option<Pin>; Sgl::MAX];

/// One queue pair's way into its PD's keys. It remembers recent ones, to stay off the lock.
pub struct KeyCache {
    pub pd: Arc<Pd>,
    recent: [Option<Arc<Region>>; 16],
}

impl KeyCache {
    pub fn new(pd: Arc<Pd>) -> Self {
        Self { pd, recent: Default::default() }
    }

    #[inline(always)]
    pub fn find(&mut self, key: u32) -> Option<&Arc<Region>> {
        let slot = key as usize % 16;
        if !self.recent[slot].as_ref().is_some_and(|region| region.key == key && region.is_open()) {
            self.look_up(slot, key);
        }
        self.recent[slot].as_ref()
    }

    #[cold]
    fn look_up(&mut self, slot: usize, key: u32) {
        self.recent[slot] = self.pd.regions.read().get(&key).cloned();
    }

    /// For bytes that are copied within the program's own call, which the closing of their MR must not race.
    #[inline(always)]
    pub fn check(&mut self, sgl: &Sgl, needs: Access) -> bool {
        match sgl.single() {
            Some(entry) => self.check_one(entry, needs),
            None => sgl.entries().all(|entry| self.check_one(entry, needs)),
        }
    }

    #[inline(always)]
    pub fn check_one(&mut self, (span, key): (Span, u32), needs: Access) -> bool {
        key == Sgl::UNKEYED
            || span.is_empty()
            || self.find(key).is_some_and(|region| region.covers(span, needs))
    }

    /// `None` if its MR has closed.
    #[inline(never)]
    pub fn pin_key(&mut self, key: u32) -> Option<Pin> {
        self.find(key)?.pin()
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

fn keyed(sgl: &Sgl) -> impl Iterator<Item = (Span<'static>, u32)> {
    sgl.entries().filter(|(_, key)| *key != Sgl::UNKEYED)
}
