//! EFA's hardware counters.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::host::Table;
use super::limits;

/// Counted for each queue pair. A device's figure is the sum.
#[derive(Clone, Copy)]
pub enum Counter {
    SendBytes,
    SendWrs,
    RecvBytes,
    RecvWrs,
    RxDrops,
    ReadWrs,
    ReadBytes,
    ReadWrErr,
    ReadRespBytes,
    WriteWrs,
    WriteBytes,
    WriteWrErr,
    WriteRecvBytes,
    RdmaTxPkts,
    RdmaRxPkts,
    RetransBytes,
    RetransPkts,
    RetransTimeouts,
    UnresponsiveRemote,
    ImpairedRemote,
}

pub const COUNTERS: usize = Counter::ImpairedRemote as usize + 1;

/// Counted for the device as a whole.
#[derive(Clone, Copy)]
pub enum Admin {
    Commands,
    Failed,
    AllocPdErr,
    CreateQpErr,
    CreateCqErr,
    RegMrErr,
    CreateAhErr,
}

pub enum Source {
    Qps(&'static [Counter]),
    Device(Admin),
}

/// EFA's names. Totals are derived here, so that a message touches two words only.
pub const NAMES: &[(&str, Source)] = {
    use Counter::*;
    use Source::{Device, Qps};
    &[
        ("tx_bytes", Qps(&[SendBytes, WriteBytes, ReadRespBytes])),
        ("tx_pkts", Qps(&[SendWrs, RdmaTxPkts])),
        ("rx_bytes", Qps(&[RecvBytes, WriteRecvBytes, ReadBytes])),
        ("rx_pkts", Qps(&[RecvWrs, RdmaRxPkts])),
        ("rx_drops", Qps(&[RxDrops])),
        ("send_bytes", Qps(&[SendBytes])),
        ("send_wrs", Qps(&[SendWrs])),
        ("recv_bytes", Qps(&[RecvBytes])),
        ("recv_wrs", Qps(&[RecvWrs])),
        ("rdma_read_wrs", Qps(&[ReadWrs])),
        ("rdma_read_bytes", Qps(&[ReadBytes])),
        ("rdma_read_wr_err", Qps(&[ReadWrErr])),
        ("rdma_read_resp_bytes", Qps(&[ReadRespBytes])),
        ("rdma_write_wrs", Qps(&[WriteWrs])),
        ("rdma_write_bytes", Qps(&[WriteBytes])),
        ("rdma_write_wr_err", Qps(&[WriteWrErr])),
        ("rdma_write_recv_bytes", Qps(&[WriteRecvBytes])),
        ("retrans_bytes", Qps(&[RetransBytes])),
        ("retrans_pkts", Qps(&[RetransPkts])),
        ("retrans_timeout_events", Qps(&[RetransTimeouts])),
        ("unresponsive_remote_events", Qps(&[UnresponsiveRemote])),
        ("impaired_remote_conn_events", Qps(&[ImpairedRemote])),
        ("submitted_cmds", Device(Admin::Commands)),
        ("completed_cmds", Device(Admin::Commands)),
        ("cmds_err", Device(Admin::Failed)),
        ("alloc_pd_err", Device(Admin::AllocPdErr)),
        ("create_qp_err", Device(Admin::CreateQpErr)),
        ("create_cq_err", Device(Admin::CreateCqErr)),
        ("reg_mr_err", Device(Admin::RegMrErr)),
        ("create_ah_err", Device(Admin::CreateAhErr)),
    ]
};

/// One queue pair's counters. Holding its number makes it the only writer.
#[derive(Clone)]
pub struct Counters {
    pub table: Arc<Table>,
    pub qpn: u16,
}

#[inline(always)]
fn bump(word: &AtomicU64, amount: usize) {
    word.store(word.load(Ordering::Relaxed).wrapping_add(amount as u64), Ordering::Relaxed);
}

impl Counters {
    #[inline(always)]
    pub fn add(&self, counter: Counter, amount: usize) {
        bump(self.table.counter(self.qpn, counter), amount);
    }

    #[inline(always)]
    pub fn add_send(&self, wrs: Counter, bytes: Counter, len: usize) {
        self.add_packets((wrs, limits::packets(len)), (bytes, len));
    }

    #[inline(always)]
    pub fn add_packets(&self, (wrs, count): (Counter, usize), (bytes, len): (Counter, usize)) {
        let (wrs, bytes) = (self.table.counter(self.qpn, wrs), self.table.counter(self.qpn, bytes));
        bump(wrs, count);
        bump(bytes, len);
    }

    /// Counts RDMA as the packets that the hardware would cut it into.
    pub fn add_rdma(&self, bytes: Counter, packets: Counter, len: usize) {
        self.add(bytes, len);
        self.add(packets, limits::packets(len));
    }
}
