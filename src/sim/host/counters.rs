//! EFA's hardware counters.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::profile::Profile;
use super::table::{Table, TableMap};
use crate::sim::work::{Op, Status};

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

impl Admin {
    pub fn count(self, table: &Table) {
        table.admin_counter(self as usize).fetch_add(1, Ordering::Relaxed);
    }
}

pub enum Source {
    Qps(&'static [Counter]),
    Device(Admin),
}

/// EFA's names. Totals are derived here, so that a message touches two words only.
const NAMES: &[(&str, Source)] = {
    use Counter::{
        ImpairedRemote, RdmaRxPkts, RdmaTxPkts, ReadBytes, ReadRespBytes, ReadWrErr, ReadWrs, RecvBytes,
        RecvWrs, RetransBytes, RetransPkts, RetransTimeouts, RxDrops, SendBytes, SendWrs, UnresponsiveRemote,
        WriteBytes, WriteRecvBytes, WriteWrErr, WriteWrs,
    };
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

pub fn counter_names() -> impl Iterator<Item = &'static str> {
    NAMES.iter().map(|(name, _)| *name)
}

pub fn source_of(name: &str) -> Option<&'static Source> {
    NAMES.iter().find(|(known, _)| *known == name).map(|(_, source)| source)
}

/// The device's total over all of this user's processes, past and present: no counter is ever reset.
pub fn device_counter(table: &Table, name: &str) -> Option<u64> {
    let load = |qpn, term: &Counter| word(&table.map, qpn, *term).load(Ordering::Relaxed);
    Some(match source_of(name)? {
        Source::Device(counter) => table.admin_counter(*counter as usize).load(Ordering::Relaxed),
        Source::Qps(terms) => table
            .qps_used()
            .flat_map(|qpn| terms.iter().map(move |term| load(qpn, term)))
            .fold(0, u64::wrapping_add),
    })
}

#[inline(always)]
fn word(map: &TableMap, qpn: u16, counter: Counter) -> &AtomicU64 {
    map.qp(qpn).atomic(8 * counter as usize)
}

#[inline(always)]
fn bump(word: &AtomicU64, amount: usize) {
    word.store(word.load(Ordering::Relaxed).wrapping_add(amount as u64), Ordering::Relaxed);
}

/// One queue pair's counters.
#[derive(Clone)]
pub struct Counters {
    pub map: Arc<TableMap>,
    pub qpn: u16,
    pub profile: Profile,
}

impl Counters {
    /// For the counters that only the queue pair's owner writes, which needs no atomic addition.
    #[inline(always)]
    pub fn add(&self, counter: Counter, amount: usize) {
        bump(word(&self.map, self.qpn, counter), amount);
    }

    /// Finds the queue pair's slot only once.
    #[inline(always)]
    fn add_both(&self, (packets, count): (Counter, usize), (bytes, len): (Counter, usize)) {
        let (packets, bytes) = (word(&self.map, self.qpn, packets), word(&self.map, self.qpn, bytes));
        bump(packets, count);
        bump(bytes, len);
    }

    /// For the rest: a peer that carries out one-sided RDMA counts it for its target.
    #[inline(always)]
    fn add_shared(&self, counter: Counter, amount: usize) {
        word(&self.map, self.qpn, counter).fetch_add(amount as u64, Ordering::Relaxed);
    }

    #[inline(always)]
    pub fn posted_sends(&self, packets: usize, len: usize) {
        self.add_both((Counter::SendWrs, packets), (Counter::SendBytes, len));
    }

    #[inline(always)]
    pub fn posted(&self, op: Op, len: usize) {
        match op {
            Op::Send => self.posted_sends(self.profile.packets(len), len),
            Op::Write => self.add(Counter::WriteWrs, 1),
            Op::Read => self.add(Counter::ReadWrs, 1),
        }
    }

    #[inline(always)]
    pub fn completed(&self, op: Op, packets: usize, len: usize, status: Status) {
        let (bytes, pkts, errors) = match op {
            Op::Write => (Counter::WriteBytes, Counter::RdmaTxPkts, Counter::WriteWrErr),
            Op::Read => (Counter::ReadBytes, Counter::RdmaRxPkts, Counter::ReadWrErr),
            Op::Send => return,
        };
        if status.is_ok() {
            self.add(bytes, len);
            self.add_shared(pkts, packets);
        } else {
            self.add(errors, 1);
        }
    }

    /// Counts packets of a peer's requests, at their target.
    #[inline(always)]
    pub fn served(&self, op: Op, packets: usize, len: usize) {
        match op {
            Op::Send => self.add_both((Counter::RecvWrs, packets), (Counter::RecvBytes, len)),
            Op::Write => {
                self.add_shared(Counter::RdmaRxPkts, packets);
                self.add_shared(Counter::WriteRecvBytes, len);
            }
            Op::Read => {
                self.add_shared(Counter::RdmaTxPkts, packets);
                self.add_shared(Counter::ReadRespBytes, len);
            }
        }
    }
}
