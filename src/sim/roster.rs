//! Who is using a device on this host: each process, and each queue pair's trace record.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use static_assertions::const_assert;

use super::counters::{COUNTERS, NAMES, Source};
use super::host::{FAULTS_WORDS, Note, QP_WORDS, Table};
use super::lane::Socket;
use super::{Addr, Device, Faults, Gid, QpState, QpType, limits};
use crate::error::Result;

// The words of a queue pair's slot, after its counters.
/// The counters' values when it was created.
const BASELINE: usize = 24;
/// Its process's slot plus one, or 0 once it is destroyed.
const OWNER: usize = 48;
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
    /// Which of `Device::users` owns it.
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
    table.qp(qpn).atomic(8 * index)
}

fn note(table: &Table, qpn: u16) -> Note<'_> {
    Note(table.qp(qpn).slice(8 * FAULTS, 8 * FAULTS_WORDS))
}

/// A queue pair's own record, which lasts as long as this does.
pub struct Record {
    pub device: Arc<Device>,
    qpn: u16,
}

impl Record {
    pub fn new(device: Arc<Device>, addr: Addr, kind: QpType, udp_port: Option<u16>) -> Self {
        let record = Self { device, qpn: addr.qpn };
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
        record.set(OWNER, record.device.table.own().index as u64 + 1);
        record.device.table.qp_lock(addr.qpn).try_lock();
        record.device.own_qps.lock().push(addr.qpn);
        record
    }

    fn get(&self, index: usize) -> u64 {
        word(&self.device.table, self.qpn, index).load(Ordering::Acquire)
    }

    fn set(&self, index: usize, value: u64) {
        word(&self.device.table, self.qpn, index).store(value, Ordering::Release);
    }

    pub fn faults(&self) -> Note<'_> {
        note(&self.device.table, self.qpn)
    }

    pub fn set_state(&self, state: QpState, qkey: u32) {
        self.set(STATE, state as u64);
        self.set(QKEY, qkey.into());
    }

    pub fn add_peer(&self, peer: Addr) {
        let (count, packed) = (self.get(PEER_COUNT) as usize, peer.gid.pack(peer.qpn));
        if count <= MAX_PEERS && (0..count).all(|index| self.get(PEERS + index) != packed) {
            if count < MAX_PEERS {
                self.set(PEERS + count, packed);
            }
            self.set(PEER_COUNT, count as u64 + 1);
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.set(OWNER, 0);
        self.device.table.qp_lock(self.qpn).unlock();
        self.device.own_qps.lock().retain(|qpn| *qpn != self.qpn);
    }
}

impl Device {
    /// This user's living processes.
    pub fn users(&self) -> Vec<User> {
        let user = |slot: super::host::Slot| User {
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
        (0..limits::MAX_QP as u16).filter_map(|qpn| self.qp_trace(qpn)).collect()
    }

    pub fn qp_trace(&self, qpn: u16) -> Option<QpTrace> {
        let get = |index| word(&self.table, qpn, index).load(Ordering::Acquire);
        let owner = self.table.slot((get(OWNER) as usize).checked_sub(1)?);
        // A dead owner's slot may be ours by now, so ask our own list about our own.
        let lives = self.table.qp_lock(qpn).held_by_another() || self.own_qps.lock().contains(&qpn);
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
            faults: note(&self.table, qpn).read().unwrap_or_default().trim_end().into(),
            user: owner.index,
        })
    }

    /// Since the queue pair was created. `None` for a name that is not counted for each one.
    pub fn qp_counter(&self, qpn: u16, name: &str) -> Option<u64> {
        let (_, Source::Qps(parts)) = NAMES.iter().find(|(known, _)| *known == name)? else { return None };
        let get = |index| word(&self.table, qpn, index).load(Ordering::Relaxed);
        let parts = parts.iter().map(|part| get(*part as usize).wrapping_sub(get(BASELINE + *part as usize)));
        Some(parts.fold(0, u64::wrapping_add))
    }

    /// Replaces the faults of one of `users`, or of just one of its queue pairs. "none" ends them.
    pub fn set_faults(&self, user: usize, qpn: Option<u16>, list: &str) -> Result<()> {
        list.parse::<Faults>().map_err(|why| err!(libc::EINVAL, "{why}"))?;
        let list = Some(Faults::items(list).join(",")).filter(|list| !list.is_empty());
        let (list, slot) = (list.as_deref().unwrap_or("none"), self.table.slot(user));
        let most = slot.faults().capacity() - 1;
        ensure!(list.len() <= most, libc::E2BIG, "a running program takes {most} bytes of faults at most");
        let mut qps = self.qp_traces();
        qps.retain(|qp| qp.user == user && qpn.is_none_or(|qpn| qpn == qp.addr.qpn));
        // The same list again must look new, so that its times count afresh.
        let write = |note: Note| {
            note.write(&if note.read().as_deref() == Some(list) { format!("{list} ") } else { list.into() })
        };
        match qpn {
            Some(qpn) => {
                ensure!(!qps.is_empty(), libc::ENOENT, "process {} has no QP {qpn}", slot.pid());
                write(note(&self.table, qpn));
            }
            None => {
                write(slot.faults());
                qps.iter().for_each(|qp| note(&self.table, qp.addr.qpn).write(""));
            }
        }
        slot.announce_change();
        // A caller at the door wakes a queue pair whose program is asleep.
        qps.iter().for_each(|qp| drop(Socket::connect(self.gid.device(), qp.addr.qpn)));
        Ok(())
    }
}
