//! Address vectors. Maps and tables are both tables.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::abi::constants::FI_ADDR_NOTAVAIL;
use crate::efa::{Addr, Ah, Gid, Pd};
use crate::error::Result;

/// Every datagram endpoint has this qkey, so its GID and QP number are its whole address.
pub const DGRAM_QKEY: u32 = 0;

/// `FI_ADDR_EFA`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RawAddr {
    pub gid: [u8; 16],
    pub qpn: u16,
    pub pad: u16,
    pub qkey: u32,
    pub reserved: [u8; 8],
}

impl From<Addr> for RawAddr {
    fn from(addr: Addr) -> Self {
        Self { gid: addr.gid.to_bytes(), qpn: addr.qpn, qkey: addr.qkey, ..Self::new_zeroed() }
    }
}

impl std::fmt::Display for RawAddr {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "fi_addr_efa://[{}]:{}:{}", Ipv6Addr::from(self.gid), self.qpn, self.qkey)
    }
}

struct Entry {
    addr: Addr,
    inserts: usize,
    _ah: Arc<Ah>,
}

#[derive(Default)]
pub struct Av {
    entries: Vec<Option<Entry>>,
    free: BTreeSet<usize>,
    by_addr: FxHashMap<Addr, usize>,
}

impl Av {
    /// Gives the lowest free index, or the address's own if it is there already.
    pub fn insert(&mut self, pd: &Arc<Pd>, raw: RawAddr) -> Result<u64> {
        let gid = Gid::from_bytes(raw.gid)
            .ok_or_else(|| err!(libc::EINVAL, "{raw} is not the address of a softefa endpoint"))?;
        let (addr, _ah) = (Addr { gid, qpn: raw.qpn, qkey: raw.qkey }, pd.create_ah(gid)?);
        let index =
            *self.by_addr.entry(addr).or_insert_with(|| self.free.pop_first().unwrap_or(self.entries.len()));
        if index == self.entries.len() {
            self.entries.push(None);
        }
        self.entries[index].get_or_insert(Entry { addr, inserts: 0, _ah }).inserts += 1;
        Ok(index as u64)
    }

    /// With `counts`, an address stays until it is removed as often as it was inserted. AWS's provider does not count.
    pub fn remove(&mut self, fi_addr: u64, counts: bool) -> Result<()> {
        let addr = self.get(fi_addr)?;
        let last = self.entries[fi_addr as usize].take_if(|entry| {
            entry.inserts -= 1;
            entry.inserts == 0 || !counts
        });
        if last.is_some() {
            self.by_addr.remove(&addr);
            self.free.insert(fi_addr as usize);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn addr(&self, fi_addr: u64) -> Option<Addr> {
        Some(self.entries.get(fi_addr as usize)?.as_ref()?.addr)
    }

    #[inline(always)]
    pub fn get(&self, fi_addr: u64) -> Result<Addr> {
        self.addr(fi_addr)
            .ok_or_else(move || err!(libc::EINVAL, "fi_addr {} is not in the address vector", { fi_addr }))
    }

    #[inline(always)]
    pub fn find(&self, addr: Addr) -> u64 {
        self.by_addr.get(&addr).map_or(FI_ADDR_NOTAVAIL, |index| *index as u64)
    }
}
