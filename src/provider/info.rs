//! What the provider offers: the real provider's three kinds of entry, for each device.

use std::ffi::CStr;

use super::abi::constants::{
    FI_ATOMIC, FI_AV_TABLE, FI_COMPLETION, FI_CONTEXT2, FI_DELIVERY_COMPLETE, FI_DIRECTED_RECV, FI_EP_DGRAM,
    FI_EP_RDM, FI_INJECT, FI_INJECT_COMPLETE, FI_LOCAL_COMM, FI_MR_ALLOCATED, FI_MR_LOCAL, FI_MR_PROV_KEY,
    FI_MR_VIRT_ADDR, FI_MSG, FI_MSG_PREFIX, FI_MULTI_RECV, FI_ORDER_ATOMIC_RAR, FI_ORDER_ATOMIC_RAW,
    FI_ORDER_ATOMIC_WAR, FI_ORDER_ATOMIC_WAW, FI_ORDER_SAS, FI_PROGRESS_AUTO, FI_PROGRESS_MANUAL,
    FI_PROTO_EFA, FI_READ, FI_RECV, FI_REMOTE_COMM, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_RM_DISABLED,
    FI_RM_ENABLED, FI_RMA, FI_SEND, FI_SOURCE, FI_TAGGED, FI_THREAD_DOMAIN, FI_THREAD_SAFE,
    FI_TRANSMIT_COMPLETE, FI_WRITE,
};
use super::abi::structs::{fi_domain_attr, fi_ep_attr, fi_rx_attr, fi_tx_attr};
use super::atomic;
use super::av::RawAddr;
use crate::efa::{Access, Addr, Context, Profile, Sgl, UD_PREFIX};

pub const TX_CAPS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_READ | FI_WRITE;
pub const RX_CAPS: u64 = FI_MSG
    | FI_TAGGED
    | FI_RMA
    | FI_ATOMIC
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_MULTI_RECV
    | FI_DIRECTED_RECV
    | FI_SOURCE;
pub const DOMAIN_CAPS: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
pub const RMA_DIRECTIONS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
pub const MR_BASIC_BITS: i32 = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
/// The inject size of fabric `efa`.
pub const RDM_INJECT_SIZE: usize = 4096;
/// What a packet of AWS's protocol is sure to hold, after its longest header.
pub const PACKET_PAYLOAD: usize = 8760;
/// For programs that accept `FI_MSG_PREFIX` on fabric `efa`. We never use the room.
pub const RDM_PREFIX_SIZE: usize = 176;
pub const RX_SIZE: usize = 8192;
/// The longest text in an error entry's `err_data`.
pub const MAX_ERR_DATA: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavor {
    /// Fabric `efa-direct`: a call is a work request.
    Direct,
    /// Fabric `efa`: protocols on top of SRD.
    Rdm,
    /// Fabric `efa`, on UD.
    Dgram,
}

impl Flavor {
    /// In the real provider's order, so that loose hints pick `efa-direct` here as they do there.
    pub const ALL: [Self; 3] = [Self::Direct, Self::Rdm, Self::Dgram];

    pub fn fabric(self) -> &'static CStr {
        if self == Self::Direct { c"efa-direct" } else { c"efa" }
    }

    pub fn domain(self, context: &Context) -> String {
        format!("{}-{}", context.name(), if self == Self::Dgram { "dgrm" } else { "rdm" })
    }
}

/// An `fi_info` by value. Pointers inside the attributes are never followed.
#[derive(Clone, Default)]
pub struct Info {
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addr: Option<Vec<u8>>,
    pub dest_addr: Option<Vec<u8>>,
    pub tx: Option<fi_tx_attr>,
    pub rx: Option<fi_rx_attr>,
    pub ep: fi_ep_attr,
    pub domain: Option<fi_domain_attr>,
    pub domain_name: Option<String>,
    pub fabric_name: Option<String>,
    pub wants_auth_keys: bool,
    pub wants_peer_groups: bool,
    /// Of a PCI address that it asks for, AWS's provider looks at no more.
    pub pci_bus: Option<u8>,
}

/// An entry with all its attributes present.
#[derive(Clone)]
pub struct Attrs {
    pub flavor: Flavor,
    pub dev_idx: usize,
    pub profile: Profile,
    pub pci_bus: Option<u8>,
    pub caps: u64,
    pub mode: u64,
    pub src_addr: RawAddr,
    pub dest_addr: Option<RawAddr>,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub domain_name: String,
}

impl Attrs {
    /// All that an entry can do.
    pub fn new(context: &Context, flavor: Flavor) -> Self {
        let mut attrs = Self::of_the_device(context, flavor);
        let Self { caps, mode, tx, rx, ep, domain, .. } = &mut attrs;
        match flavor {
            Flavor::Direct if !context.rights().contains(Access::REMOTE_READ | Access::REMOTE_WRITE) => {}
            Flavor::Direct => {
                *caps |= FI_RMA | RMA_DIRECTIONS;
                ep.max_msg_size = context.profile.max_rdma;
            }
            Flavor::Dgram => {
                *mode |= FI_MSG_PREFIX;
                (ep.r#type, ep.msg_prefix_size) = (FI_EP_DGRAM, UD_PREFIX);
                (tx.op_flags, tx.rma_iov_limit) = (FI_COMPLETION | FI_TRANSMIT_COMPLETE, 0);
                (domain.threading, domain.resource_mgmt) = (FI_THREAD_DOMAIN, FI_RM_DISABLED);
            }
            Flavor::Rdm => {
                (*caps, *mode) = (TX_CAPS | RX_CAPS | DOMAIN_CAPS, 0);
                let order = FI_ORDER_SAS
                    | FI_ORDER_ATOMIC_RAR
                    | FI_ORDER_ATOMIC_RAW
                    | FI_ORDER_ATOMIC_WAR
                    | FI_ORDER_ATOMIC_WAW;
                (tx.msg_order, tx.iov_limit, tx.inject_size) = (order, Sgl::MAX, RDM_INJECT_SIZE);
                (rx.msg_order, rx.iov_limit, rx.op_flags) = (order, Sgl::MAX, FI_COMPLETION | FI_MULTI_RECV);
                (ep.protocol_version, ep.max_msg_size, ep.mem_tag_format) =
                    (4, usize::MAX, 0xaaaa_aaaa_aaaa_aaaa);
                [ep.max_order_raw_size, ep.max_order_war_size, ep.max_order_waw_size] =
                    [atomic::MAX_BYTES; 3];
                (domain.control_progress, domain.data_progress) = (FI_PROGRESS_MANUAL, FI_PROGRESS_MANUAL);
                domain.mr_mode = MR_BASIC_BITS;
            }
        }
        (tx.caps, tx.mode, rx.caps, rx.mode) = (*caps & TX_CAPS, *mode, *caps & RX_CAPS, *mode);
        attrs
    }

    fn of_the_device(context: &Context, flavor: Flavor) -> Self {
        Self {
            flavor,
            dev_idx: context.dev_idx,
            profile: context.profile,
            pci_bus: context.pci().map(|pci| pci.bus),
            caps: FI_MSG | FI_SEND | FI_RECV | FI_SOURCE | DOMAIN_CAPS,
            mode: FI_CONTEXT2,
            src_addr: Addr { gid: context.gid(), qpn: 0, qkey: 0 }.into(),
            dest_addr: None,
            tx: fi_tx_attr {
                op_flags: FI_COMPLETION
                    | FI_INJECT
                    | FI_INJECT_COMPLETE
                    | FI_TRANSMIT_COMPLETE
                    | FI_DELIVERY_COMPLETE,
                inject_size: context.profile.max_inline,
                size: context.profile.max_sq_wr,
                iov_limit: context.profile.max_send_sge,
                rma_iov_limit: 1,
                ..Default::default()
            },
            rx: fi_rx_attr {
                op_flags: FI_COMPLETION,
                size: RX_SIZE,
                iov_limit: context.profile.max_recv_sge,
                ..Default::default()
            },
            ep: fi_ep_attr {
                r#type: FI_EP_RDM,
                protocol: FI_PROTO_EFA,
                protocol_version: 1,
                max_msg_size: context.profile.mtu,
                tx_ctx_cnt: 1,
                rx_ctx_cnt: 1,
                ..Default::default()
            },
            domain: fi_domain_attr {
                threading: FI_THREAD_SAFE,
                control_progress: FI_PROGRESS_AUTO,
                data_progress: FI_PROGRESS_AUTO,
                resource_mgmt: FI_RM_ENABLED,
                av_type: FI_AV_TABLE,
                mr_mode: MR_BASIC_BITS | FI_MR_LOCAL,
                mr_key_size: 4,
                cq_data_size: 4,
                cq_cnt: context.profile.max_cq,
                ep_cnt: context.profile.max_qp,
                tx_ctx_cnt: context.profile.max_qp,
                rx_ctx_cnt: context.profile.max_qp,
                max_ep_tx_ctx: 1,
                max_ep_rx_ctx: 1,
                mr_iov_limit: 1,
                caps: DOMAIN_CAPS,
                max_err_data: MAX_ERR_DATA,
                mr_cnt: context.profile.max_mr,
                ..Default::default()
            },
            domain_name: flavor.domain(context),
        }
    }
}
