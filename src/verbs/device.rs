//! A device, as all of a process's contexts on it share it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::abi::{
    EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID, EFADV_DEVICE_ATTR_CAPS_RDMA_READ, EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE,
    EFADV_DEVICE_ATTR_CAPS_RNR_RETRY, EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV, IBV_MTU_4096,
    IBV_PORT_ACTIVE, efadv_device_attr, ibv_device_attr, ibv_gid, ibv_port_attr,
};
use super::check::Tracker;
use crate::efa::shared::Background;
use crate::efa::{Access, Context, Devices};
use crate::error::Result;
use crate::os::fork::PerProcess;

static OPEN: PerProcess<Mutex<Vec<Weak<Device>>>> = PerProcess::new();

pub struct Device {
    /// Started for the first CQ, since programs open devices only to look at them.
    background: Mutex<Option<Arc<Background>>>,
    pub context: Arc<Context>,
    pub tracker: Option<Arc<Tracker>>,
    keeps_order: AtomicBool,
    _devices: Arc<Devices>,
}

impl Device {
    pub fn open(index: usize) -> Result<Arc<Self>> {
        let mut open = OPEN.get().lock();
        open.retain(|device| device.strong_count() > 0);
        if let Some(device) =
            open.iter().filter_map(Weak::upgrade).find(|device| device.context.dev_idx == index)
        {
            return Ok(device);
        }
        let _devices = Devices::open()?;
        let context = _devices
            .contexts
            .get(index)
            .ok_or_else(|| err!(libc::ENODEV, "there is no efa_{index}"))?
            .clone();
        let tracker = context.is_checking().then(|| Tracker::new(context.clone()));
        let device = Arc::new(Self {
            background: Mutex::default(),
            context,
            tracker,
            keeps_order: false.into(),
            _devices,
        });
        open.push(Arc::downgrade(&device));
        Ok(device)
    }

    pub fn background(&self) -> Result<Arc<Background>> {
        let mut background = self.background.lock();
        let started = background.take().map_or_else(|| Background::start(&self.context).map(Arc::new), Ok)?;
        Ok(background.insert(started).clone())
    }

    /// Keeping aligned 128-byte blocks in order is slow here, so it is done only once a program has asked about it.
    /// False if the device cannot.
    pub fn promise_order(&self) -> bool {
        self.keeps_order.store(self.context.profile.in_order_128, Ordering::Relaxed);
        self.keeps_order()
    }

    pub fn keeps_order(&self) -> bool {
        self.keeps_order.load(Ordering::Relaxed)
    }

    pub fn gid(&self) -> ibv_gid {
        zerocopy::transmute!(self.context.gid().to_bytes())
    }

    /// In network order.
    pub fn guid(&self) -> u64 {
        self.gid()[1]
    }

    pub fn attr(&self) -> ibv_device_attr {
        let profile = &self.context.profile;
        ibv_device_attr {
            fw_ver: "0.0.0.0".into(),
            node_guid: self.guid(),
            max_mr_size: profile.max_mr_size as u64,
            page_size_cap: 0xffff_f000,
            vendor_id: profile.vendor_id,
            vendor_part_id: profile.part_id,
            hw_ver: profile.part_id,
            max_qp: profile.max_qp as u32,
            max_qp_wr: profile.max_sq_wr as u32,
            max_sge: profile.max_send_sge as u32,
            max_sge_rd: profile.max_rdma_sge as u32,
            max_cq: profile.max_cq as u32,
            max_cqe: profile.max_cqe as u32,
            max_mr: profile.max_mr as u32,
            max_pd: profile.max_pd as u32,
            max_ah: profile.max_ah as u32,
            max_pkeys: 1,
            phys_port_cnt: 1,
            ..Default::default()
        }
    }

    /// EFA's port is always active.
    pub fn port_attr(&self) -> ibv_port_attr {
        const LINK_UP: u8 = 5;
        // As (lanes, their rate), in the codes of verbs.
        let (active_width, active_speed) = match self.context.profile.gbps() {
            400.. => (4, 64),
            200.. => (2, 64),
            _ => (2, 32),
        };
        ibv_port_attr {
            state: IBV_PORT_ACTIVE,
            max_mtu: IBV_MTU_4096,
            active_mtu: IBV_MTU_4096,
            gid_tbl_len: 1,
            max_msg_sz: self.context.profile.mtu as u32,
            pkey_tbl_len: 1,
            lmc: 1,
            max_vl_num: 1,
            active_width,
            active_speed,
            phys_state: LINK_UP,
            ..Default::default()
        }
    }

    pub fn efa_attr(&self) -> efadv_device_attr {
        let (profile, rights) = (&self.context.profile, self.context.rights());
        let given = |right, caps| if rights.contains(right) { caps } else { 0 };
        let writes = EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE | EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV;
        efadv_device_attr {
            comp_mask: 0,
            max_sq_wr: profile.max_sq_wr as u32,
            max_rq_wr: profile.max_rq_descriptors as u32,
            max_sq_sge: profile.max_send_sge as u16,
            max_rq_sge: profile.max_recv_sge as u16,
            inline_buf_size: profile.max_inline as u16,
            inline_buf_size_ex: profile.max_inline as u16,
            device_caps: EFADV_DEVICE_ATTR_CAPS_RNR_RETRY
                | EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID
                | given(Access::REMOTE_READ, EFADV_DEVICE_ATTR_CAPS_RDMA_READ)
                | given(Access::REMOTE_WRITE, writes),
            max_rdma_size: given(Access::REMOTE_READ, profile.max_rdma as u32),
        }
    }
}
