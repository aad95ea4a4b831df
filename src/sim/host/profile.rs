//! The kinds of device, as values.

use crate::instance::PciAddress;
use crate::settings::Settings;
use crate::sim::work::MAX_PACKET;

/// The shared tables and the UDP ports have room for so many QP numbers on each device.
pub const MAX_QPN: usize = 256;
const GIGA: u64 = 1_000_000_000;

/// A device's identity and limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Profile {
    pub vendor_id: u32,
    pub part_id: u32,
    pub link_bits_per_second: u64,
    /// Only the devices of an instance type have one.
    pub pci: Option<PciAddress>,
    pub has_read: bool,
    pub has_write: bool,
    /// It can write each aligned block of 128 bytes in order.
    pub in_order_128: bool,
    /// At most `MAX_QPN`.
    pub max_qp: usize,
    pub max_cq: usize,
    pub max_mr: usize,
    pub max_pd: usize,
    pub max_ah: usize,
    pub max_cqe: usize,
    pub max_mr_size: usize,
    /// Over all MRs.
    pub max_pages: usize,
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
        link_bits_per_second: 100 * GIGA,
        pci: None,
        has_read: true,
        has_write: true,
        in_order_128: true,
        max_qp: MAX_QPN,
        max_cq: 512,
        max_mr: 262_144,
        max_pd: 256,
        max_ah: 1024,
        max_cqe: 32_768,
        max_mr_size: 96 << 30,
        max_pages: 24 << 20,
        max_sq_wr: 4096,
        max_rq_descriptors: 32_768,
        max_send_sge: 2,
        max_recv_sge: 3,
        max_rdma_sge: 1,
        max_inline: 32,
        mtu: MAX_PACKET,
        max_rdma: 1 << 30,
    };

    pub fn of(settings: &Settings, device: u8) -> Self {
        let place = settings
            .instance
            .as_ref()
            .and_then(|instance| Some((&instance.efa, *instance.efas().get(usize::from(device))?)));
        place.map_or(Self::EFA1, |(efa, pci)| Self {
            part_id: efa.part().into(),
            link_bits_per_second: u64::from(efa.gbps()) * GIGA,
            pci: Some(pci),
            has_read: efa.has_rdma("read"),
            has_write: efa.has_rdma("write"),
            in_order_128: efa.in_order_128,
            ..Self::EFA1
        })
    }

    pub fn device_name(&self, device: u8) -> String {
        self.pci.map_or_else(|| format!("efa_{device}"), PciAddress::device_name)
    }

    pub fn gbps(&self) -> u64 {
        self.link_bits_per_second / GIGA
    }

    /// What a tool shows of it, in one word. That is 0 for a device of no instance type.
    pub(super) fn pack(&self) -> u64 {
        let place = |pci: PciAddress| u64::from(pci.bus) << 8 | u64::from(pci.devfn());
        self.pci.map_or(0, |pci| u64::from(self.part_id) << 32 | self.gbps() << 16 | place(pci))
    }

    pub(super) fn unpack(word: u64) -> Self {
        let (part_id, gbps, pci) =
            ((word >> 32) as u32, word >> 16 & 0xffff, PciAddress::new((word >> 8) as u8, word as u8));
        if word == 0 {
            Self::EFA1
        } else {
            Self { part_id, link_bits_per_second: gbps * GIGA, pci: Some(pci), ..Self::EFA1 }
        }
    }

    /// How many packets the hardware would make of so many bytes.
    #[inline(always)]
    pub fn packets(&self, len: usize) -> usize {
        if len <= self.mtu { 1 } else { len.div_ceil(self.mtu) }
    }
}
