//! Endpoint options.

use super::abi::constants::{
    FI_HMEM_P2P_DISABLED, FI_HMEM_P2P_ENABLED, FI_HMEM_P2P_REQUIRED, FI_OPT_CUDA_API_PERMITTED,
    FI_OPT_EFA_EMULATED_ATOMICS, FI_OPT_EFA_EMULATED_READ, FI_OPT_EFA_EMULATED_WRITE,
    FI_OPT_EFA_HOMOGENEOUS_PEERS, FI_OPT_EFA_RNR_RETRY, FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES,
    FI_OPT_EFA_USE_DEVICE_RDMA, FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV,
    FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES, FI_OPT_FI_HMEM_P2P, FI_OPT_INJECT_ATOMIC_SIZE,
    FI_OPT_MAX_MSG_SIZE, FI_OPT_MIN_MULTI_RECV, FI_OPT_SHARED_MEMORY_PERMITTED, FI_RMA, FI_RX_CQ_DATA,
};
use super::atomic;
use super::info::{Attrs, Flavor, RDM_INJECT_SIZE};
use crate::efa::{Access, Op, RNR_FOREVER};
use crate::error::Result;

/// The kinds of transfer, in the order of the `FI_OPT_MAX_*` and `FI_OPT_INJECT_*` options.
pub const MSG: usize = 0;
pub const TAGGED: usize = 1;
pub const RMA: usize = 2;
pub const ATOMIC: usize = 3;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub max: [usize; 4],
    pub inject: [usize; 4],
}

pub struct Options {
    flavor: Flavor,
    has_rma: bool,
    may_use_receives: bool,
    ceiling: Sizes,
    pub sizes: Sizes,
    pub min_multi_recv: usize,
    pub rnr_retry: u8,
    pub sends_in_order: bool,
    pub writes_in_order: bool,
    pub homogeneous_peers: bool,
    pub unsolicited_writes: bool,
    device_rdma: bool,
    hmem_p2p: i32,
}

fn value<const N: usize>(bytes: &[u8]) -> Result<[u8; N]> {
    bytes
        .try_into()
        .map_err(|_| err!(libc::EINVAL, "this option's value is {N} bytes long, not {}", bytes.len()))
}

fn unknown<T>(name: i32) -> Result<T> {
    Err(err!(libc::ENOPROTOOPT, "this endpoint has no such option ({name})"))
}

impl Options {
    pub fn new(attrs: &Attrs) -> Self {
        let is_rdm = attrs.flavor == Flavor::Rdm;
        let sizes = match is_rdm {
            true => Sizes {
                max: [usize::MAX, usize::MAX, usize::MAX, atomic::MAX_BYTES],
                inject: [RDM_INJECT_SIZE; 4],
            },
            false => Sizes {
                max: [attrs.profile.mtu, 0, attrs.profile.max_rdma, 0],
                inject: [attrs.profile.max_inline, 0, 0, 0],
            },
        };
        Self {
            flavor: attrs.flavor,
            has_rma: attrs.caps & FI_RMA != 0,
            may_use_receives: attrs.mode & FI_RX_CQ_DATA != 0,
            ceiling: sizes,
            sizes,
            min_multi_recv: 16 << 10,
            rnr_retry: if is_rdm { 3 } else { RNR_FOREVER },
            sends_in_order: false,
            writes_in_order: false,
            homogeneous_peers: false,
            unsolicited_writes: true,
            device_rdma: true,
            hmem_p2p: if is_rdm { FI_HMEM_P2P_ENABLED } else { FI_HMEM_P2P_REQUIRED },
        }
    }

    /// For a size option: whether it is an inject size, and its kind of transfer.
    fn size_option(&self, name: i32) -> Result<(bool, usize)> {
        let index = (name - FI_OPT_MAX_MSG_SIZE) as usize;
        if self.flavor != Flavor::Rdm && matches!(index % 4, TAGGED | ATOMIC) {
            return unknown(name);
        }
        Ok((index >= 4, index % 4))
    }

    /// Whether the real provider would carry out a read or a write in software, on a device that
    /// can give these rights.
    pub fn emulates(&self, op: Op, rights: Access) -> bool {
        self.flavor == Flavor::Rdm && !(self.device_rdma && rights.contains(op.remote_right()))
    }

    pub fn get(&self, name: i32, rights: Access) -> Result<Vec<u8>> {
        let is_rdm = self.flavor == Flavor::Rdm;
        let size = |size: usize| size.to_ne_bytes().to_vec();
        Ok(match name {
            FI_OPT_MIN_MULTI_RECV if is_rdm => size(self.min_multi_recv),
            FI_OPT_FI_HMEM_P2P => self.hmem_p2p.to_ne_bytes().to_vec(),
            FI_OPT_MAX_MSG_SIZE..=FI_OPT_INJECT_ATOMIC_SIZE => {
                let (inject, kind) = self.size_option(name)?;
                size(if inject { self.sizes.inject } else { self.sizes.max }[kind])
            }
            FI_OPT_EFA_RNR_RETRY => size(self.rnr_retry.into()),
            FI_OPT_EFA_EMULATED_READ => vec![self.emulates(Op::Read, rights).into()],
            FI_OPT_EFA_EMULATED_WRITE => vec![self.emulates(Op::Write, rights).into()],
            FI_OPT_EFA_EMULATED_ATOMICS if is_rdm => vec![1],
            _ => return unknown(name),
        })
    }

    pub fn set(&mut self, name: i32, bytes: &[u8], enabled: bool, rights: Access) -> Result<()> {
        let is_rdm = self.flavor == Flavor::Rdm;
        let (size, switch) = (|| value(bytes).map(usize::from_ne_bytes), || value(bytes).map(|[on]| on != 0));
        let too_late =
            matches!(name, FI_OPT_EFA_RNR_RETRY | FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV) && enabled;
        ensure!(!too_late, libc::EINVAL, "this option must be set before fi_enable");
        match name {
            FI_OPT_MIN_MULTI_RECV if is_rdm => self.min_multi_recv = size()?,
            FI_OPT_FI_HMEM_P2P => {
                let choice = i32::from_ne_bytes(value(bytes)?);
                ensure!(
                    (0..=FI_HMEM_P2P_DISABLED).contains(&choice),
                    libc::EINVAL,
                    "no such FI_HMEM_P2P value"
                );
                ensure!(
                    is_rdm || choice != FI_HMEM_P2P_DISABLED,
                    libc::EOPNOTSUPP,
                    "efa-direct has no copying path"
                );
                if is_rdm {
                    self.hmem_p2p = choice;
                }
            }
            FI_OPT_CUDA_API_PERMITTED => {
                ensure!(!switch()? || !is_rdm, libc::EOPNOTSUPP, "softefa has no CUDA support")
            }
            // All traffic goes through the adapter, so there is no shm provider to forbid.
            FI_OPT_SHARED_MEMORY_PERMITTED => drop(switch()?),
            FI_OPT_MAX_MSG_SIZE..=FI_OPT_INJECT_ATOMIC_SIZE => {
                let (inject, kind) = self.size_option(name)?;
                let (slot, most) = match inject {
                    true => (&mut self.sizes.inject[kind], self.ceiling.inject[kind]),
                    false => (&mut self.sizes.max[kind], self.ceiling.max[kind]),
                };
                ensure!(size()? <= most, libc::EINVAL, "this size can be {most} at most");
                *slot = size()?;
            }
            FI_OPT_EFA_RNR_RETRY => {
                ensure!(size()? <= RNR_FOREVER.into(), libc::EINVAL, "the retry count is 0 to 7");
                self.rnr_retry = size()? as u8;
            }
            FI_OPT_EFA_USE_DEVICE_RDMA => {
                ensure!(
                    switch()? || is_rdm || !self.has_rma,
                    libc::EOPNOTSUPP,
                    "efa-direct cannot emulate RMA"
                );
                let is_possible = !switch()? || !is_rdm || rights.contains(Access::REMOTE_READ);
                ensure!(is_possible, libc::EOPNOTSUPP, "the device has no RDMA");
                self.device_rdma = switch()?;
            }
            FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES => {
                ensure!(!is_rdm, libc::EOPNOTSUPP, "only efa-direct can keep the bytes of a send in order");
                self.sends_in_order = switch()?;
            }
            FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES => {
                let is_possible = !switch()? || rights.contains(Access::REMOTE_WRITE);
                ensure!(is_possible, libc::EOPNOTSUPP, "the device has no RDMA write");
                self.writes_in_order = switch()?;
            }
            FI_OPT_EFA_HOMOGENEOUS_PEERS => self.homogeneous_peers = switch()?,
            FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV => {
                ensure!(
                    switch()? || is_rdm || self.may_use_receives,
                    libc::EOPNOTSUPP,
                    "turning this off needs FI_RX_CQ_DATA"
                );
                self.unsolicited_writes = switch()?;
            }
            _ => return unknown(name),
        }
        Ok(())
    }
}
