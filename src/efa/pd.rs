//! Protection domains, and the memory regions and address handles in them.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use slab::Slab;

use super::context::Context;
use super::gpu;
use super::pinning::PageEntries;
use crate::error::Result;
use crate::os::fork::PerProcess;
use crate::os::{Span, overlap, sys};
use crate::sim::{self, Access, Gid, Quota, Region, Remote, Resource};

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
        Ok(Arc::new(Self {
            context: context.clone(),
            keys: Arc::new(context.device.new_pd()),
            ahs: Mutex::default(),
            _quota,
        }))
    }

    /// The one PD that all its callers share on a device, while any of them holds it.
    pub fn shared(context: &Arc<Context>) -> Result<Arc<Self>> {
        static SHARED: PerProcess<Mutex<Vec<Weak<Pd>>>> = PerProcess::new();
        let mut shared = SHARED.get().lock();
        shared.retain(|pd| pd.strong_count() > 0);
        let found = shared.iter().filter_map(Weak::upgrade).find(|pd| Arc::ptr_eq(&pd.context, context));
        found.map_or_else(|| Self::alloc(context).inspect(|pd| shared.push(Arc::downgrade(pd))), Ok)
    }

    /// Peers name the first byte `iova`.
    pub fn reg_mr(self: &Arc<Self>, span: Span<'static>, iova: u64, access: Access) -> Result<Mr> {
        self.register(span, iova, access, None)
    }

    fn register(
        self: &Arc<Self>,
        span: Span<'static>,
        iova: u64,
        access: Access,
        _pin: Option<gpu::Pin>,
    ) -> Result<Mr> {
        let (start, len, most) = (span.addr(), span.len(), self.context.profile.max_mr_size);
        ensure!(len <= most, libc::EINVAL, "an MR holds {most} bytes at most, not {len}");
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
        let _entries = PageEntries::take(&self.context, span, _pin.is_some())?;
        let _quota = Some(self.context.device.take(Resource::Mr)?);
        Ok(Mr {
            region: self.keys.register(span, iova, access, false)?,
            pd: self.clone(),
            _quota,
            _entries,
            _pin,
        })
    }

    /// As `reg_mr`, for `len` bytes at a device pointer. Work requests name them by their view, which is `Mr::span`.
    pub fn reg_device_mr(self: &Arc<Self>, addr: u64, len: usize, iova: u64, access: Access) -> Result<Mr> {
        let pin = gpu::Memory::lock()?.pin(addr, len, Some(&self.context))?;
        self.register(pin.view, iova, access, Some(pin))
    }

    /// Not an EFA feature: lets peers read the buffer of an operation in flight, from address 0 on. It avoids
    /// the work and the limits of `reg_mr`, so the buffer has to stay mapped.
    pub fn reg_send_buffer(self: &Arc<Self>, span: Span<'static>) -> Result<Mr> {
        Ok(Mr {
            region: self.keys.register(span, 0, Access::REMOTE_READ, true)?,
            pd: self.clone(),
            _quota: None,
            _entries: None,
            _pin: None,
        })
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

    pub fn gid_of(&self, ahn: u16) -> Option<Gid> {
        self.ahs.lock().get(ahn.into()).map(|(gid, _)| *gid)
    }

    /// Carries out an access on a peer's behalf, if its key allows that and the memory is still mapped.
    pub fn access<T>(
        &self,
        at: Remote,
        len: usize,
        needs: Access,
        access: impl FnOnce(Span) -> T,
    ) -> Option<T> {
        let (span, _pin) = self.keys.open(at, len, needs)?;
        sys::is_accessible(span, needs.contains(Access::REMOTE_WRITE)).then(|| access(span))
    }
}

/// When its drop returns, no peer touches the memory any more.
pub struct Mr {
    pd: Arc<Pd>,
    region: Arc<Region>,
    _quota: Option<Quota>,
    _entries: Option<PageEntries>,
    _pin: Option<gpu::Pin>,
}

impl Mr {
    pub fn span(&self) -> Span<'static> {
        self.region.span
    }

    pub fn overlaps(&self, start: u64, len: usize) -> bool {
        overlap(&self.region.span.addresses(), &(start..start + len as u64))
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

#[cfg(test)]
mod tests {
    use super::{Arc, Pd};
    use crate::efa::context::Devices;

    #[test]
    fn a_device_has_one_shared_pd_while_it_is_in_use() {
        let devices = Devices::open().unwrap();
        let first = Pd::shared(&devices.contexts[0]).unwrap();
        assert!(Arc::ptr_eq(&first, &Pd::shared(&Devices::open().unwrap().contexts[0]).unwrap()));
        let gone = Arc::downgrade(&first);
        drop(first);
        assert!(gone.upgrade().is_none());
    }
}
