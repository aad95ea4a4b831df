//! The `FI_EFA_*` variables that change what a program sees, read as AWS's provider reads them.

use crate::efa::Access;
use crate::settings::switch;

#[derive(Clone)]
pub struct Env {
    pub enable_shm_transfer: bool,
    pub use_device_rdma: Option<bool>,
    pub use_unsolicited_write_recv: bool,
    pub use_zcpy_rx: bool,
    pub tx_size: Option<usize>,
    pub rx_size: Option<usize>,
    pub tx_queue_size: Option<usize>,
    pub cq_size: usize,
    pub efa_cq_read_size: usize,
    pub inter_max_medium_message_size: usize,
    pub inter_min_read_message_size: usize,
    iface: String,
}

fn text(name: &str) -> Option<String> {
    std::env::var(format!("FI_EFA_{name}")).ok()
}

/// What is not a number counts as 0, as it does in libfabric.
fn number(name: &str) -> Option<usize> {
    text(name).map(|text| text.trim().parse().unwrap_or(0))
}

fn flag(name: &str) -> Option<bool> {
    switch(&text(name)?).ok()
}

impl Env {
    pub fn read() -> Self {
        let size = |name| number(name).filter(|size| *size > 0);
        Self {
            enable_shm_transfer: number("ENABLE_SHM_TRANSFER") != Some(0),
            use_device_rdma: flag("USE_DEVICE_RDMA"),
            use_unsolicited_write_recv: flag("USE_UNSOLICITED_WRITE_RECV") != Some(false),
            use_zcpy_rx: number("USE_ZCPY_RX") != Some(0),
            tx_size: size("TX_SIZE"),
            rx_size: size("RX_SIZE"),
            tx_queue_size: size("TX_QUEUE_SIZE"),
            cq_size: number("CQ_SIZE").unwrap_or(8192),
            efa_cq_read_size: size("EFA_CQ_READ_SIZE").unwrap_or(50),
            inter_max_medium_message_size: number("INTER_MAX_MEDIUM_MESSAGE_SIZE").unwrap_or(64 << 10),
            inter_min_read_message_size: number("INTER_MIN_READ_MESSAGE_SIZE").unwrap_or(1 << 20),
            iface: text("IFACE").unwrap_or("all".into()),
        }
    }

    pub fn selects(&self, device: &str) -> bool {
        self.iface == "all" || self.iface.split(',').any(|name| name == device)
    }

    /// A setting for which AWS's provider aborts as it loads.
    pub fn mistake(&self) -> Option<String> {
        let retired = ["MTU_SIZE", "TX_IOV_LIMIT", "RX_IOV_LIMIT"]
            .map(|name| (name, text(name).is_some(), "is retired"));
        let others = [
            ("TX_MIN_CREDITS", number("TX_MIN_CREDITS") == Some(0), "is not a positive number"),
            ("IFACE", self.iface.is_empty(), "is empty"),
        ];
        retired
            .into_iter()
            .chain(others)
            .find(|(_, is_wrong, _)| *is_wrong)
            .map(|(name, _, why)| format!("FI_EFA_{name} {why}"))
    }

    /// One for which it aborts as an endpoint of fabric `efa` opens, on a device that gives these rights.
    pub fn rdma_mistake(&self, rights: Access) -> Option<&'static str> {
        match self.use_device_rdma {
            None => text("USE_DEVICE_RDMA").map(|_| "FI_EFA_USE_DEVICE_RDMA is neither on nor off"),
            Some(is_on) => (is_on && !rights.contains(Access::REMOTE_READ))
                .then_some("FI_EFA_USE_DEVICE_RDMA is on, and the device has no RDMA"),
        }
    }
}
