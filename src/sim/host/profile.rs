//! The kinds of device, as values.

use crate::sim::work::MAX_PACKET;

/// The shared tables and the UDP ports have room for so many QP numbers on each device.
pub const MAX_QPN: usize = 256;

/// A device's identity and limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Profile {
    pub vendor_id: u32,
    pub part_id: u32,
    pub link_bits_per_second: u64,
    /// At most `MAX_QPN`.
    pub max_qp: usize,
    pub max_cq: usize,
    pub max_mr: usize,
    pub max_pd: usize,
    pub max_ah: usize,
    pub max_cqe: usize,
    pub max_mr_size: usize,
    pub max_sq_wr: usize,
    /// Receive work requests times their SGEs.
    pub max_rq_descriptors: usize,
    pub max_send_sge: usize,
    pub max_recv_sge: usize,
    pub max_rdma_sge: usize,
    pub max_inline: usize,
    /// The longest send. At most `MAX_PACKET`.
    pub mtu: usize,
    pub max_rdma: usize,
}

impl Profile {
    /// The adapter of p5 instances.
    pub const EFA1: Self = Self {
        vendor_id: 0x1d0f,
        part_id: 0xefa1,
        link_bits_per_second: 100_000_000_000,
        max_qp: MAX_QPN,
        max_cq: 512,
        max_mr: 262_144,
        max_pd: 256,
        max_ah: 1024,
        max_cqe: 32_768,
        max_mr_size: 96 << 30,
        max_sq_wr: 4096,
        max_rq_descriptors: 32_768,
        max_send_sge: 2,
        max_recv_sge: 3,
        max_rdma_sge: 1,
        max_inline: 32,
        mtu: MAX_PACKET,
        max_rdma: 1 << 30,
    };

    /// How many packets the hardware would make of so many bytes.
    #[inline(always)]
    pub fn packets(&self, len: usize) -> usize {
        if len <= self.mtu { 1 } else { len.div_ceil(self.mtu) }
    }
}
