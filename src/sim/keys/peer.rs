//! Another process on this host: checking RDMA against its key table, and copying to and from its memory.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rustix::fs::{self, Mode, OFlags};

use super::table::{self, KeyMap, MrEntry, QpEntry, SLOTS, Scope};
use crate::error::{Context, Result};
use crate::os::attach::{GuardedList, RemoteRange};
use crate::os::fork::{Fd, PerProcess};
use crate::os::gpu::HEAP_BYTES;
use crate::os::sys::{self, Flow};
use crate::os::thread::{self, State, ThreadId};
use crate::os::{Mmap, Span};
use crate::sim::host::{Counters, Profile, TableMap};
use crate::sim::work::{Addr, Gid, Op, Remote, Status};

/// All the queue pairs of this process share one mapping of each peer's table.
static OPEN: PerProcess<Mutex<Vec<Weak<PeerProcess>>>> = PerProcess::new();

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CopyError {
    /// One side's memory is not mapped. So many bytes moved first.
    Fault(usize),
    /// No byte moved. Check again that it is allowed, and try again.
    Cancelled,
    /// The system refuses cross-memory attach, or the peer is gone.
    Unavailable,
}

pub struct PeerProcess {
    pid: i32,
    keys: KeyMap,
    counters: Arc<TableMap>,
    /// The slot that was free last time. It is likely to be free again, and still in our cache.
    slot: AtomicUsize,
    device_name: String,
    /// Its GPUs' heap, once a copy has needed it.
    heap: OnceLock<Option<Mmap<HEAP_BYTES>>>,
}

impl PeerProcess {
    /// The table in which process `pid` has a device's queue pair.
    pub fn open(pid: i32, device_name: &str, qpn: u16) -> Result<Arc<Self>> {
        let is_it = |peer: &Arc<Self>| {
            (peer.pid, &*peer.device_name) == (pid, device_name)
                && peer.lives()
                && peer.keys.qp_word(qpn) != 0
        };
        let mut open = OPEN.get().lock();
        open.retain(|peer| peer.strong_count() > 0);
        if let Some(peer) = open.iter().filter_map(Weak::upgrade).find(is_it) {
            return Ok(peer);
        }
        let link = format!("/memfd:{} (deleted)", table::file_name(device_name));
        let peer = sys::uncancellable(|| {
            let descriptors =
                std::fs::read_dir(format!("/proc/{pid}/fd")).context("cannot see its descriptors")?;
            let paths = descriptors.flatten().map(|entry| entry.path());
            let tables = paths.filter(|path| std::fs::read_link(path).is_ok_and(|target| *target == *link));
            let mut peers = tables.map(|path| Self::map(pid, device_name, &path).map(Arc::new));
            let found = peers.find(|peer| peer.as_ref().map_or(true, is_it));
            found.unwrap_or_else(|| Err(err!(libc::ENOENT, "it publishes no keys")))
        })?;
        open.push(Arc::downgrade(&peer));
        Ok(peer)
    }

    fn map(pid: i32, device_name: &str, path: &std::path::Path) -> Result<Self> {
        let open = |path: &std::path::Path| {
            Fd::open(|| fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()))
                .context("cannot open its tables")
        };
        let file = open(path)?;
        ensure!(sys::is_sealed(file.as_fd(), table::BYTES), libc::EPROTO, "its key table is not sealed");
        let map = Mmap::new(file.as_fd()).and_then(|map| map.protect_from(table::READ_ONLY).map(|()| map));
        let keys = KeyMap(map.context("cannot map its key table")?);
        // The peer has to tell from our thread's id whether we are stopped, so both must see the same ids.
        let sees_us =
            keys.load(table::PID) == pid as u64 && Some(keys.load(table::NAMESPACES)) == thread::namespaces();
        ensure!(sees_us, libc::ESRCH, "it is in another PID namespace");
        // Yama or seccomp may allow all of that, and refuse the copies. One that is allowed gets as far as its address.
        let probe = sys::read_process([0].as_mut_slice().into(), pid, 0);
        probe
            .or_else(|error| if error.raw_os_error() == Some(libc::EFAULT) { Ok(()) } else { Err(error) })
            .context("cannot reach its memory")?;
        let counters = open(&path.with_file_name(keys.load(table::COUNTERS_FD).to_string()))?;
        let counters = Arc::new(TableMap::new(counters.as_fd())?);
        Ok(Self {
            pid,
            keys,
            counters,
            slot: AtomicUsize::new(0),
            device_name: device_name.into(),
            heap: OnceLock::new(),
        })
    }

    /// Needs no system call: when the process dies, the kernel marks the robust futexes in its slots.
    #[inline]
    fn lives(&self) -> bool {
        self.keys.list(self.slot.load(Ordering::Relaxed)).owner_lives()
    }

    /// Our mapping of its GPUs' heap, and the address of its own, if an address of the process lies there.
    #[inline(always)]
    fn heap_with(&self, addr: u64) -> Option<(Span<'_>, u64)> {
        let start = Some(self.keys.load(table::HEAP_ADDR))
            .filter(|start| *start != 0 && addr.wrapping_sub(*start) < HEAP_BYTES as u64)?;
        Some((self.heap.get_or_init(|| self.map_heap()).as_ref()?.span(), start))
    }

    #[cold]
    fn map_heap(&self) -> Option<Mmap<HEAP_BYTES>> {
        let path = format!("/proc/{}/fd/{}", self.pid, self.keys.load(table::HEAP_FD));
        let file = Fd::open(|| fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())).ok()?;
        (self.lives() && sys::is_sealed(file.as_fd(), HEAP_BYTES)).then(|| Mmap::new(file.as_fd()).ok())?
    }

    /// Makes one system call, if `is_allowed` holds once the copy has been announced.
    #[inline(always)]
    pub fn copy(
        &self,
        scope: Scope,
        flow: Flow,
        local: &[Span],
        remote: &[RemoteRange],
        is_allowed: impl FnOnce() -> bool,
    ) -> Result<(), CopyError> {
        self.announced(
            scope,
            remote,
            #[inline(always)]
            |list| {
                is_allowed().then(
                    #[inline(always)]
                    || list.copy(flow, local, remote),
                )
            },
        )
    }

    /// `copy` gives how many bytes it has moved, or `None` if it was not allowed.
    #[inline(always)]
    fn announced(
        &self,
        scope: Scope,
        remote: &[RemoteRange],
        copy: impl FnOnce(GuardedList) -> Option<std::io::Result<usize>>,
    ) -> Result<(), CopyError> {
        let (list, moved) = self.announce(
            scope,
            #[inline(always)]
            |list| (list, copy(list)),
        )?;
        match moved.map(|moved| moved.map_err(|error| error.raw_os_error())) {
            Some(Ok(moved)) if moved == remote.iter().map(|range| range.len).sum::<usize>() => Ok(()),
            _ if !list.owner_lives() => Err(CopyError::Unavailable),
            Some(Ok(moved)) => Err(CopyError::Fault(moved)),
            Some(Err(Some(libc::EFAULT))) => Err(CopyError::Fault(0)),
            Some(Err(Some(libc::EINVAL))) | None => Err(CopyError::Cancelled),

            Some(Err(_)) => Err(CopyError::Unavailable),
        }
    }

    /// Runs `copy` while it is announced to the process, which can then cancel it through the list.
    #[inline(always)]
    pub fn announce<'a, R>(
        &'a self,
        scope: Scope,
        copy: impl FnOnce(GuardedList<'a>) -> R,
    ) -> Result<R, CopyError> {
        let thread = ThreadId::current().map_err(|_| CopyError::Unavailable)?;
        let mut slot = self.slot.load(Ordering::Relaxed);
        if !self.try_take(slot, thread, scope) {
            slot = self.find_slot(thread, scope).ok_or(CopyError::Cancelled)?;
        }
        let result = copy(self.keys.list(slot));
        self.keys.slot(slot).release();
        Ok(result)
    }

    #[inline(always)]
    fn try_take(&self, slot: usize, thread: ThreadId, scope: Scope) -> bool {
        self.keys.note_slot_used(slot);
        self.keys.slot(slot).try_take(thread.0, scope.pack())
    }

    #[cold]
    fn find_slot(&self, thread: ThreadId, scope: Scope) -> Option<usize> {
        let found = (0..SLOTS)
            .find(|slot| self.try_take(*slot, thread, scope))
            .inspect(|slot| self.slot.store(*slot, Ordering::Relaxed));
        for slot in (0..SLOTS).filter(|_| found.is_none()).map(|slot| self.keys.slot(slot)) {
            let dead = slot.holder().filter(|holder| ThreadId(*holder).state() == State::Dead);
            dead.inspect(|holder| slot.take_from_the_dead(*holder));
        }
        found
    }
}

/// An access that the target's table allowed, and the words that said so.
#[derive(Clone, Copy)]
pub struct Checked {
    /// Where it starts, in the target's own addresses.
    pub addr: u64,
    qp_word: u64,
    key: u32,
    mr_position: usize,
    mr: MrEntry,
}

impl Checked {
    /// Whether a write with immediate data uses up a receive of the target's.
    pub fn uses_receives(&self) -> bool {
        !QpEntry::unpack(self.qp_word).unsolicited_writes
    }

    /// Checks another access of the same kind, and gives where it starts.
    #[inline(always)]
    pub fn reach(&self, at: Remote, len: usize) -> Option<u64> {
        self.mr.reach(at.addr, len).filter(|_| at.rkey == self.key)
    }
}

/// A peer's queue pair, as the target of one-sided RDMA from the device `src`.
pub struct RemoteQp {
    pub counters: Counters,
    process: Arc<PeerProcess>,
    dest: Addr,
    src: Gid,
    serial: u16,
    ah_hint: usize,
}

impl RemoteQp {
    pub fn new(process: Arc<PeerProcess>, src: Gid, dest: Addr, profile: Profile) -> Self {
        let serial = QpEntry::unpack(process.keys.qp_word(dest.qpn)).serial;
        let counters = Counters { map: process.counters.clone(), qpn: dest.qpn, profile };
        Self { counters, process, dest, src, serial, ah_hint: 0 }
    }

    /// Makes the checks that the target's responder would, in its order. `len` is the whole request's.
    #[inline(always)]
    pub fn check(&mut self, op: Op, needs_ah: bool, at: Remote, len: usize) -> Result<Checked, Status> {
        let keys = &self.process.keys;
        let qp_word = keys.qp_word(self.dest.qpn);
        let qp = QpEntry::unpack(qp_word);
        if qp.port_down {
            return Err(Status::Unresponsive);
        }
        if !qp.takes_rdma || (qp.qkey, qp.serial) != (self.dest.qkey, self.serial) {
            return Err(Status::BadDestQpn);
        }
        let (mr_position, has_ah) =
            (keys.mr_position(at.rkey), !needs_ah || keys.has_ah(qp.pd, self.src, &mut self.ah_hint));
        let mr = keys.mr(mr_position);
        let addr = mr.reach(at.addr, len);
        match () {
            () if has_ah && len > 0 && addr.is_some() && mr.allows(at.rkey, qp.pd, op.remote_right()) => {}
            // No system call will be made, to find that the table is a dead process's.
            () if !self.process.lives() => return Err(Status::BadDestQpn),
            () if !has_ah => return Err(Status::UnknownPeer),
            () if len > 0 => return Err(Status::BadAddress),
            () => {}
        }
        Ok(Checked { addr: addr.unwrap_or(0), qp_word, key: at.rkey, mr_position, mr })
    }

    /// Copies within the MR of a checked access, unless that or the queue pair has changed since.
    #[inline(always)]
    pub fn copy(
        &self,
        checked: &Checked,
        op: Op,
        local: &[Span],
        remote: &[RemoteRange],
    ) -> Result<(), CopyError> {
        let (keys, qpn, key) = (&self.process.keys, self.dest.qpn, checked.key);
        let flow = if op == Op::Read { Flow::In } else { Flow::Out };
        let heap = self.process.heap_with(checked.addr);
        let scope = if heap.is_some() { Scope::Mapped { qpn, key } } else { Scope::Rdma { qpn, key } };
        self.process.announced(
            scope,
            remote,
            #[inline(always)]
            |list| {
                let is_unchanged =
                    keys.load(checked.mr_position) == checked.mr.tag && keys.qp_word(qpn) == checked.qp_word;
                is_unchanged.then_some(())?;
                match heap {
                    None => Some(list.copy(flow, local, remote)),
                    Some(heap) => list.owner_lives().then(|| Ok(copy_mapped(flow, local, heap, remote))),
                }
            },
        )
    }

    /// Whether `copy` would need no system call.
    pub fn is_mapped(&self, checked: &Checked) -> bool {
        self.process.heap_with(checked.addr).is_some()
    }
}

/// As the kernel would, in order. The heap starts at `start` for its owner. Gives how many bytes moved.
#[inline(never)]
fn copy_mapped(flow: Flow, local: &[Span], (heap, start): (Span, u64), remote: &[RemoteRange]) -> usize {
    let remote =
        remote.iter().map_while(|range| heap.get(range.addr.wrapping_sub(start) as usize, range.len));
    let (mut local, mut ours, mut moved) = (local.iter(), Span::EMPTY, 0);
    for mut theirs in remote {
        while !theirs.is_empty() {
            if ours.is_empty() {
                let Some(next) = local.next() else { return moved };
                ours = *next;
            }
            let len = ours.len().min(theirs.len());
            let (from, into) = if flow == Flow::In { (theirs, ours) } else { (ours, theirs) };
            into.write(from.slice(0, len).view());
            (ours, theirs, moved) = (ours.skip(len), theirs.skip(len), moved + len);
        }
    }
    moved
}
