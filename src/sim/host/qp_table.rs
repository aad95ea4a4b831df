//! Who is using a device on this host: each process, and each queue pair's trace record.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use static_assertions::const_assert;

use super::counters::{COUNTERS, Source, source_of};
use super::job::report_traffic;
use super::table::{FAULTS_WORDS, QP_COUNTER_WORDS, QP_WORDS, SharedText, Slot, Table};
use crate::error::Result;
use crate::sim::findings::{self, Event, Watched};
use crate::sim::work::{Addr, Gid, QpState, QpType};

// The words of a queue pair's slot, after its counters.
/// The counters' values when it was created.
const BASELINE: usize = QP_COUNTER_WORDS / 2;
/// Its process's slot plus one, or 0 once it is destroyed.
const OWNER: usize = QP_COUNTER_WORDS;
const CREATED: usize = 49;
const IS_UD: usize = 50;
const STATE: usize = 51;
const QKEY: usize = 52;
const GID: usize = 53;
const UDP_PORT: usize = 54;
const PEER_COUNT: usize = 55;
const FAULTS: usize = 56;
const PEERS: usize = FAULTS + FAULTS_WORDS;
const MAX_PEERS: usize = QP_WORDS - PEERS;
const_assert!(COUNTERS <= BASELINE && MAX_PEERS >= 64);

#[derive(Clone, Debug)]
pub struct QpTrace {
    pub addr: Addr,
    /// As the owner sees it, in its own PID namespace.
    pub pid: u32,
    pub created: SystemTime,
    pub kind: QpType,
    pub state: QpState,
    pub udp_port: Option<u16>,
    /// The first peers that it sent to or heard from.
    pub peers: Vec<PeerTrace>,
    /// Whether there were more than the record holds.
    pub more_peers: bool,
    /// Set for this queue pair alone, while it runs.
    pub faults: String,
    /// Which of `QpTable::users` owns it.
    pub user: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PeerTrace {
    pub gid: Gid,
    pub qpn: u16,
    /// `None` on the local path.
    pub udp_port: Option<u16>,
}

/// A process that has the device open.
#[derive(Clone, Debug)]
pub struct User {
    pub id: usize,
    pub pid: u32,
    pub job: String,
    /// Set while it runs, in place of its setting.
    pub faults: String,
    pub is_this_process: bool,
}

fn word(table: &Table, qpn: u16, index: usize) -> &AtomicU64 {
    table.map.qp(qpn).atomic(8 * index)
}

fn faults_of(table: &Table, qpn: u16) -> SharedText<'_> {
    SharedText(table.map.qp(qpn).slice(8 * FAULTS, 8 * FAULTS_WORDS))
}

impl Watched for QpTable {
    fn traffic(&self) -> u64 {
        let packets = |qpn: &u16| ["tx_pkts", "rx_pkts"].map(|name| self.qp_counter(*qpn, name).unwrap_or(0));
        self.own.lock().iter().flat_map(packets).fold(0, u64::wrapping_add)
    }
}

/// A queue pair's own record, which lasts as long as this does.
pub struct QpRecord {
    qps: Arc<QpTable>,
    qpn: u16,
}

impl QpRecord {
    pub fn new(qps: Arc<QpTable>, addr: Addr, kind: QpType, udp_port: Option<u16>) -> Self {
        let record = Self { qps, qpn: addr.qpn };
        for counter in 0..COUNTERS {
            record.set(BASELINE + counter, record.get(counter));
        }
        let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        record.set(CREATED, created.as_nanos() as u64);
        record.set(IS_UD, (kind == QpType::Ud).into());
        record.set(GID, addr.gid.pack(0));
        record.set(UDP_PORT, udp_port.unwrap_or(0).into());
        record.set(PEER_COUNT, 0);
        record.set_state(QpState::Reset, 0);
        record.faults().write("");
        record.set(OWNER, record.qps.table.own().index as u64 + 1);
        record.qps.table.qp_lock(addr.qpn).try_lock();
        record.qps.own.lock().push(addr.qpn);
        record
    }

    fn get(&self, index: usize) -> u64 {
        word(&self.qps.table, self.qpn, index).load(Ordering::Acquire)
    }

    fn set(&self, index: usize, value: u64) {
        word(&self.qps.table, self.qpn, index).store(value, Ordering::Release);
    }

    pub fn faults(&self) -> SharedText<'_> {
        faults_of(&self.qps.table, self.qpn)
    }

    pub fn set_state(&self, state: QpState, qkey: u32) {
        self.set(STATE, state as u64);
        self.set(QKEY, qkey.into());
    }

    pub fn add_peer(&self, peer: Addr) {
        let (count, packed) = (self.get(PEER_COUNT) as usize, peer.gid.pack(peer.qpn));
        if count == 0 {
            report_traffic(&self.qps.table.own().job().read().unwrap_or_default());
            findings::write(Event::Traffic, Some(self.qpn), "", None);
        }
        if count <= MAX_PEERS && (0..count).all(|index| self.get(PEERS + index) != packed) {
            if count < MAX_PEERS {
                self.set(PEERS + count, packed);
            }
            self.set(PEER_COUNT, count as u64 + 1);
        }
    }
}

impl Drop for QpRecord {
    fn drop(&mut self) {
        self.set(OWNER, 0);
        self.qps.table.qp_lock(self.qpn).unlock();
        self.qps.own.lock().retain(|qpn| *qpn != self.qpn);
    }
}

/// The records of a device's queue pairs.
pub struct QpTable {
    table: Arc<Table>,
    /// The numbers of this process's queue pairs.
    own: Mutex<Vec<u16>>,
}

impl QpTable {
    pub fn new(table: Arc<Table>) -> Self {
        Self { table, own: Mutex::default() }
    }

    /// How many queue pairs this process has.
    pub fn own_count(&self) -> usize {
        self.own.lock().len()
    }

    /// This user's living processes.
    pub fn users(&self) -> Vec<User> {
        let user = |slot: Slot| User {
            id: slot.index,
            pid: slot.pid(),
            job: slot.job().read().unwrap_or_default(),
            faults: slot.faults().read().unwrap_or_default().trim_end().into(),
            is_this_process: slot.index == self.table.own().index,
        };
        self.table.living().map(user).collect()
    }

    /// The records of all their queue pairs, by number.
    pub fn qp_traces(&self) -> Vec<QpTrace> {
        self.table.qps_used().filter_map(|qpn| self.read_trace(qpn)).collect()
    }

    pub fn qp_trace(&self, qpn: u16) -> Option<QpTrace> {
        self.table.qps_used().contains(&qpn).then(|| self.read_trace(qpn))?
    }

    fn read_trace(&self, qpn: u16) -> Option<QpTrace> {
        let get = |index| word(&self.table, qpn, index).load(Ordering::Acquire);
        let owner = self.table.slot((get(OWNER) as usize).checked_sub(1)?);
        // A dead owner's slot may be ours by now, so ask our own list about our own.
        let lives = self.table.qp_lock(qpn).held_by_another() || self.own.lock().contains(&qpn);
        let (gid, port) = (Gid::unpack(get(GID)).0, get(UDP_PORT) as u16);
        let peer = |index| {
            let (theirs, their_qpn) = Gid::unpack(get(PEERS + index));
            let base = port.wrapping_sub(gid.port_offset(qpn));
            let is_remote = port != 0 && theirs.ip().is_some() && theirs.ip() != gid.ip();
            let udp_port = is_remote.then(|| base.wrapping_add(theirs.port_offset(their_qpn)));
            PeerTrace { gid: theirs, qpn: their_qpn, udp_port }
        };
        lives.then(|| QpTrace {
            addr: Addr { gid, qpn, qkey: get(QKEY) as u32 },
            pid: owner.pid(),
            created: SystemTime::UNIX_EPOCH + Duration::from_nanos(get(CREATED)),
            kind: if get(IS_UD) == 0 { QpType::Srd } else { QpType::Ud },
            state: QpState::ALL.get(get(STATE) as usize).copied().unwrap_or_default(),
            udp_port: (port != 0).then_some(port),
            peers: (0..MAX_PEERS.min(get(PEER_COUNT) as usize)).map(peer).collect(),
            more_peers: get(PEER_COUNT) as usize > MAX_PEERS,
            faults: faults_of(&self.table, qpn).read().unwrap_or_default().trim_end().into(),
            user: owner.index,
        })
    }

    /// Since the queue pair was created. `None` for a name that is not counted for each one.
    pub fn qp_counter(&self, qpn: u16, name: &str) -> Option<u64> {
        let Source::Qps(terms) = source_of(name)? else { return None };
        let get = |index| word(&self.table, qpn, index).load(Ordering::Relaxed);
        let terms = terms.iter().map(|term| get(*term as usize).wrapping_sub(get(BASELINE + *term as usize)));
        Some(terms.fold(0, u64::wrapping_add))
    }

    /// Leaves a list of faults for one of `users`, or for just one of its queue pairs. Gives the numbers
    /// of the queue pairs that have to take it up.
    pub fn post_faults(&self, user: usize, qpn: Option<u16>, list: &str) -> Result<Vec<u16>> {
        let slot = self.table.slot(user);
        let most = slot.faults().capacity() - 1;
        ensure!(list.len() <= most, libc::E2BIG, "a running program takes {most} bytes of faults at most");
        let mut qps = self.qp_traces();
        qps.retain(|qp| qp.user == user && qpn.is_none_or(|qpn| qpn == qp.addr.qpn));
        // The same list again must look new, so that its times count afresh.
        let write = |text: SharedText| {
            text.write(&if text.read().as_deref() == Some(list) { format!("{list} ") } else { list.into() })
        };
        match qpn {
            Some(qpn) => {
                ensure!(!qps.is_empty(), libc::ENOENT, "process {} has no QP {qpn}", slot.pid());
                write(faults_of(&self.table, qpn));
            }
            None => {
                write(slot.faults());
                qps.iter().for_each(|qp| faults_of(&self.table, qp.addr.qpn).write(""));
            }
        }
        slot.announce_change();
        Ok(qps.iter().map(|qp| qp.addr.qpn).collect())
    }
}
