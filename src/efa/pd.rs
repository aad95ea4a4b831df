//! Protection domains, and the memory regions and address handles in them.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use slab::Slab;

use super::{Access, Context, Gid, Quota, Remote, limits};
use crate::error::Result;
use crate::os::{Span, sys};
use crate::sim::{self, Pin, Region, Resource};

pub struct Pd {
    pub context: Arc<Context>,
    pub(super) keys: Arc<sim::Pd>,
    /// By AH number.
    ahs: Mutex<Slab<(Gid, Weak<Ah>)>>,
    _quota: Quota,
}

impl Pd {
    pub fn alloc(context: &Arc<Context>) -> Result<Arc<Self>> {
        let _quota = context.device.take(Resource::Pd)?;
        Ok(Arc::new(Self { context: context.clone(), keys: Arc::default(), ahs: Mutex::default(), _quota }))
    }

    /// Peers name the first byte `iova`.
    pub fn reg_mr(self: &Arc<Self>, span: Span<'static>, iova: u64, access: Access) -> Result<Mr> {
        let (start, len) = (span.addr(), span.len());
        ensure!(
            len <= limits::MAX_MR_SIZE,
            libc::EINVAL,
            "an MR holds {} bytes at most, not {len}",
            limits::MAX_MR_SIZE
        );
        ensure!(iova.checked_add(len as u64).is_some(), libc::EINVAL, "the MR's addresses wrap around");
        let writable = access.contains(Access::LOCAL_WRITE);
        ensure!(
            writable || !access.contains(Access::REMOTE_WRITE),
            libc::EINVAL,
            "remote write needs local write too"
        );
        let rights = if writable { "writable" } else { "readable" };
        ensure!(
            sys::populate(span, writable).is_ok(),
            libc::EFAULT,
            "{len} bytes at {start:#x} are not all mapped and {rights}"
        );
        let _quota = self.context.device.take(Resource::Mr)?;
        Ok(Mr { region: self.keys.register(span, iova, access), pd: self.clone(), _quota })
    }

    /// As on EFA, a PD's handles for one GID are one and the same.
    pub fn create_ah(self: &Arc<Self>, gid: Gid) -> Result<Arc<Ah>> {
        let mut ahs = self.ahs.lock();
        if let Some(ah) =
            ahs.iter().filter(|(_, (known, _))| *known == gid).find_map(|(_, (_, ah))| ah.upgrade())
        {
            return Ok(ah);
        }
        let _quota = self.context.device.take(Resource::Ah)?;
        let ah = Arc::new(Ah { pd: self.clone(), gid, ahn: ahs.vacant_key() as u16, _quota });
        ahs.insert((gid, Arc::downgrade(&ah)));
        self.keys.add_ah(gid);
        Ok(ah)
    }

    /// The number of our handle for a GID.
    pub fn ahn(&self, gid: Gid) -> Option<u16> {
        self.ahs.lock().iter().find(|(_, (known, _))| *known == gid).map(|(ahn, _)| ahn as u16)
    }

    /// The memory that a peer's key names, if the key allows that access and it is still mapped.
    pub fn open(&self, at: Remote, len: usize, needs: Access) -> Option<(Span<'static>, Pin)> {
        let writes = needs.contains(Access::REMOTE_WRITE);
        self.keys.open(at, len, needs).filter(|(span, _)| sys::populate(*span, writes).is_ok())
    }
}

/// When its drop returns, no peer touches the memory any more.
pub struct Mr {
    pd: Arc<Pd>,
    region: Arc<Region>,
    _quota: Quota,
}

impl Mr {
    pub fn overlaps(&self, start: u64, len: usize) -> bool {
        let span = self.region.span;
        start < span.addr() + span.len() as u64 && span.addr() < start + len as u64
    }

    /// Both the local and the remote key.
    pub fn key(&self) -> u32 {
        self.region.key
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        self.pd.keys.deregister(&self.region);
    }
}

pub struct Ah {
    pub pd: Arc<Pd>,
    pub gid: Gid,
    pub ahn: u16,
    _quota: Quota,
}

impl Drop for Ah {
    fn drop(&mut self) {
        self.pd.ahs.lock().remove(self.ahn.into());
        self.pd.keys.remove_ah(self.gid);
    }
}
