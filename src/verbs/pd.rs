//! Protection domains, with their memory regions and address handles.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use parking_lot::RwLock;

use super::abi::{
    IBV_ACCESS_HUGETLB, IBV_ACCESS_OPTIONAL_RANGE, IBV_ACCESS_ZERO_BASED, ibv_ah_attr, ibv_sge,
};
use super::device::Device;
use crate::efa::{self, Access, Ah, Gid, Sgl};
use crate::error::Result;
use crate::os::{Buffer, Span, gpu};

/// The hardware's queues have room for only these bits of a key. They still tell a process's MRs apart.
const LKEY_MASK: u32 = 0xff_ffff;
/// The hardware's receive queue has 16 bits for a length.
pub const LONGEST_RECV_SGE: u32 = u16::MAX as u32;

#[derive(Clone, Copy)]
struct Region {
    key: u32,
    span: Span<'static>,
    iova: u64,
}

pub struct Pd {
    pub pd: Arc<efa::Pd>,
    /// By lkey.
    regions: RwLock<BTreeMap<u32, Region>>,
    pub device: Arc<Device>,
}

pub struct Mr {
    mr: efa::Mr,
    pd: Arc<Pd>,
}

impl Pd {
    pub fn alloc(device: &Arc<Device>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            pd: efa::Pd::alloc(&device.context)?,
            regions: RwLock::default(),
            device: device.clone(),
        }))
    }

    /// `span` may be device memory, as with NVIDIA's peer memory module.
    pub fn reg_mr(self: &Arc<Self>, span: Span<'static>, iova: u64, flags: u32) -> Result<Mr> {
        let asked = Access::from_bits_retain(
            flags & !(IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB | IBV_ACCESS_ZERO_BASED),
        );
        let page = rustix::param::page_size() as u64;
        ensure!(
            !span.is_empty() && span.addr() % page == iova % page,
            libc::EINVAL,
            "an MR needs bytes, at its iova's place in a page"
        );
        ensure!(
            asked.contains(Access::LOCAL_WRITE) || !asked.contains(Access::REMOTE_WRITE),
            libc::EINVAL,
            "remote write needs local write too"
        );
        ensure!(
            self.device.context.rights().contains(asked) && flags & IBV_ACCESS_ZERO_BASED == 0,
            libc::EOPNOTSUPP,
            "the device does not offer the access {flags:#x}"
        );
        let mr = match gpu::view_of(span) {
            Some(_) => self.pd.reg_device_mr(span.addr(), span.len(), iova, asked),
            None => self.pd.reg_mr(span, iova, asked),
        };
        let mr = Mr { mr: mr?, pd: self.clone() };
        self.device.tracker.iter().for_each(|tracker| tracker.registered(&mr.mr));
        self.regions.write().insert(mr.lkey(), Region { key: mr.rkey(), span: mr.mr.span(), iova });
        Ok(mr)
    }

    pub fn create_ah(&self, attr: &ibv_ah_attr) -> Result<Arc<Ah>> {
        let is_routed = attr.is_global != 0 && attr.grh.sgid_index == 0 && attr.port_num == 1;
        ensure!(is_routed, libc::EINVAL, "an AH needs is_global, GID index 0 and port 1");
        let gid = Gid::from_bytes(zerocopy::transmute!(attr.grh.dgid));
        self.pd.create_ah(gid.ok_or_else(|| err!(libc::EINVAL, "no softefa device has this GID"))?)
    }

    /// Finds the memory of SGEs, whose addresses count from their MRs' iovas. One that is in no MR gets a key that
    /// the adapter will refuse. There are `Sgl::MAX` at most.
    pub fn sgl(&self, sges: impl IntoIterator<Item = ibv_sge>) -> Sgl {
        static UNTOUCHED: LazyLock<Buffer> = LazyLock::new(|| Buffer::new(LONGEST_RECV_SGE as usize));
        let (regions, mut sgl) = (self.regions.read(), Sgl::EMPTY);
        for ibv_sge { addr, length, lkey } in sges {
            let found = regions.get(&(lkey & LKEY_MASK)).and_then(|Region { key, span, iova }| {
                Some((span.get(addr.checked_sub(*iova)? as usize, length as usize)?, *key))
            });
            let (span, key) = found.unwrap_or_else(|| {
                (UNTOUCHED.span().slice(0, length.min(LONGEST_RECV_SGE) as usize), u32::MAX)
            });
            sgl.push(span, key);
        }
        sgl
    }
}

impl Mr {
    pub fn lkey(&self) -> u32 {
        self.mr.key() & LKEY_MASK
    }

    pub fn rkey(&self) -> u32 {
        self.mr.key()
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        self.pd.regions.write().remove(&self.lkey());
        self.pd.device.tracker.iter().for_each(|tracker| tracker.deregistering(self.rkey()));
    }
}
