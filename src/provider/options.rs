//! Endpoint options.

use super::abi::constants::{
    FI_HMEM_P2P_DISABLED, FI_HMEM_P2P_ENABLED, FI_HMEM_P2P_PREFERRED, FI_HMEM_P2P_REQUIRED, FI_MSG,
    FI_OPT_CUDA_API_PERMITTED, FI_OPT_EFA_EMULATED_ATOMICS, FI_OPT_EFA_EMULATED_READ,
    FI_OPT_EFA_EMULATED_WRITE, FI_OPT_EFA_HOMOGENEOUS_PEERS, FI_OPT_EFA_RNR_RETRY,
    FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES, FI_OPT_EFA_USE_DEVICE_RDMA,
    FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV, FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES, FI_OPT_FI_HMEM_P2P,
    FI_OPT_INJECT_ATOMIC_SIZE, FI_OPT_MAX_MSG_SIZE, FI_OPT_MIN_MULTI_RECV, FI_OPT_SHARED_MEMORY_PERMITTED,
    FI_RMA, FI_RX_CQ_DATA, FI_TAGGED,
};
use super::atomic;
use super::aws::Aws;
use super::aws::transfers::Features;
use super::info::{Attrs, Flavor, PACKET_PAYLOAD};
use crate::efa::{Access, Op, RNR_FOREVER};
use crate::error::Result;

/// The kinds of transfer, in the order of the `FI_OPT_MAX_*` and `FI_OPT_INJECT_*` options.
pub const MSG: usize = 0;
const TAGGED: usize = 1;

const ATOMIC: usize = 3;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub max: [usize; 4],
    pub inject: [usize; 4],
}

pub struct Options {
    flavor: Flavor,
    has_rma: bool,
    mode: u64,
    pub mtu: usize,
    ceiling: Sizes,
    pub sizes: Sizes,
    pub min_multi_recv: usize,
    /// What `fi_getopt` gives. AWS's provider goes on with the value that it had at `fi_enable`.
    given_min_multi_recv: usize,
    pub rnr_retry: usize,
    can_keep_order: bool,
    pub sends_in_order: bool,
    pub writes_in_order: bool,
    pub homogeneous_peers: bool,
    pub permits_shm: bool,
    unsolicited_writes: bool,
    /// What that was at `fi_enable`, which is what counts.
    takes_unsolicited_writes: bool,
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
    pub fn new(attrs: &Attrs, aws: &Aws) -> Self {
        let is_rdm = attrs.flavor == Flavor::Rdm;
        let min_multi_recv = if aws.is_strict { PACKET_PAYLOAD } else { 16 << 10 };
        let sizes = match is_rdm {
            true if aws.is_strict => {
                Sizes { max: [attrs.ep.max_msg_size; 4], inject: [attrs.tx.inject_size; 4] }
            }
            true => Sizes {
                max: [usize::MAX, usize::MAX, usize::MAX, atomic::MAX_BYTES],
                inject: [attrs.tx.inject_size; 4],
            },
            false => Sizes {
                max: [
                    attrs.profile.mtu,
                    0,
                    if aws.is_strict && !aws.features(true, false).contains(Features::READ) {
                        0
                    } else {
                        attrs.profile.max_rdma
                    },
                    0,
                ],
                inject: [attrs.profile.max_inline, 0, 0, 0],
            },
        };
        Self {
            flavor: attrs.flavor,
            has_rma: attrs.caps & FI_RMA != 0,
            mode: attrs.mode,
            mtu: attrs.profile.mtu,
            ceiling: if is_rdm && !aws.is_strict {
                Sizes { max: [usize::MAX; 4], inject: [PACKET_PAYLOAD; 4] }
            } else {
                sizes
            },
            sizes,
            min_multi_recv,
            given_min_multi_recv: min_multi_recv,
            rnr_retry: if is_rdm { 3 } else { RNR_FOREVER.into() },
            can_keep_order: attrs.profile.in_order_128,
            sends_in_order: false,
            writes_in_order: false,
            homogeneous_peers: false,
            permits_shm: true,
            unsolicited_writes: true,
            takes_unsolicited_writes: true,
            device_rdma: aws.uses_device_rdma(),

            hmem_p2p: match is_rdm {
                true if aws.may_call_cuda() => FI_HMEM_P2P_PREFERRED,
                true if aws.has_gpus() => FI_HMEM_P2P_REQUIRED,
                true if aws.is_strict => FI_HMEM_P2P_DISABLED,
                true => FI_HMEM_P2P_ENABLED,
                false => FI_HMEM_P2P_REQUIRED,
            },
        }
    }

    pub fn features(&self, aws: &Aws) -> Features {
        aws.features(self.device_rdma, self.takes_unsolicited_writes)
    }

    pub fn direct_unsolicited_writes(&self, aws: &Aws) -> bool {
        aws.direct_unsolicited_writes(self.mode, self.unsolicited_writes)
    }

    pub fn asks_for_rx_cq_data(&self) -> bool {
        self.mode & FI_RX_CQ_DATA != 0
    }

    /// For an operation with these completion flags.
    pub fn inject_size(&self, kind: u64) -> usize {
        self.sizes.inject
            [[FI_MSG, FI_TAGGED, FI_RMA].iter().position(|flag| kind & flag != 0).unwrap_or(ATOMIC)]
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
            FI_OPT_MIN_MULTI_RECV if is_rdm => size(self.given_min_multi_recv),
            FI_OPT_FI_HMEM_P2P => self.hmem_p2p.to_ne_bytes().to_vec(),
            FI_OPT_MAX_MSG_SIZE..=FI_OPT_INJECT_ATOMIC_SIZE => {
                let (inject, kind) = self.size_option(name)?;
                size(if inject { self.sizes.inject } else { self.sizes.max }[kind])
            }
            FI_OPT_EFA_RNR_RETRY => size(self.rnr_retry),
            FI_OPT_EFA_EMULATED_READ => vec![self.emulates(Op::Read, rights).into()],
            FI_OPT_EFA_EMULATED_WRITE => vec![self.emulates(Op::Write, rights).into()],
            FI_OPT_EFA_EMULATED_ATOMICS if is_rdm => vec![1],
            _ => return unknown(name),
        })
    }

    pub fn set(&mut self, name: i32, bytes: &[u8], enabled: bool, rights: Access, aws: &Aws) -> Result<()> {
        let is_rdm = self.flavor == Flavor::Rdm;
        let (size, switch) = (|| value(bytes).map(usize::from_ne_bytes), || value(bytes).map(|[on]| on != 0));
        if let (true, [first] | [first, _, _, _]) = (is_rdm, bytes) {
            aws.setopt(name, *first != 0, bytes.len())?;
        }
        match name {
            FI_OPT_MIN_MULTI_RECV if is_rdm => {
                self.given_min_multi_recv = size()?;
                self.min_multi_recv = if enabled && aws.is_strict { self.min_multi_recv } else { size()? };
            }
            FI_OPT_FI_HMEM_P2P => {
                let choice = i32::from_ne_bytes(value(bytes)?);
                ensure!(
                    (0..=FI_HMEM_P2P_DISABLED).contains(&choice) || !is_rdm,
                    libc::EINVAL,
                    "no such FI_HMEM_P2P value"
                );
                ensure!(
                    (is_rdm && aws.may_call_cuda() == aws.has_gpus()) || choice != FI_HMEM_P2P_DISABLED,
                    libc::EOPNOTSUPP,
                    "only fabric efa can copy device memory, from API 1.18 on"
                );
                if is_rdm {
                    self.hmem_p2p = choice;
                }
            }
            FI_OPT_CUDA_API_PERMITTED | FI_OPT_SHARED_MEMORY_PERMITTED | FI_OPT_EFA_HOMOGENEOUS_PEERS
                if !is_rdm => {}
            FI_OPT_CUDA_API_PERMITTED => {
                ensure!(!switch()? || aws.has_gpus(), libc::EOPNOTSUPP, "there is no GPU")
            }
            FI_OPT_SHARED_MEMORY_PERMITTED => self.permits_shm = switch()?,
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
                ensure!(!enabled, libc::EINVAL, "this option must be set before fi_enable");
                self.rnr_retry = size()?;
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
            FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES | FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES
                if switch()? && !self.can_keep_order =>
            {
                return Err(err!(libc::EOPNOTSUPP, "this device keeps no bytes in order"));
            }
            FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES => {
                ensure!(!is_rdm, libc::EOPNOTSUPP, "only efa-direct can keep the bytes of a send in order");
                self.sends_in_order = switch()?;
            }
            FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES => self.writes_in_order = switch()?,
            FI_OPT_EFA_HOMOGENEOUS_PEERS => self.homogeneous_peers = switch()?,
            FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV => {
                ensure!(
                    switch()? || is_rdm || self.mode & FI_RX_CQ_DATA != 0,
                    libc::EOPNOTSUPP,
                    "turning this off needs FI_RX_CQ_DATA"
                );
                self.unsolicited_writes = switch()?;
                self.takes_unsolicited_writes =
                    if enabled { self.takes_unsolicited_writes } else { switch()? };
            }
            _ => return unknown(name),
        }
        Ok(())
    }
}
