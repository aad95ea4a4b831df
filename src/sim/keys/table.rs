//! The key table: all that a responder checks, published so that an initiator on this host can check
//! it instead.
//!
//! A process has one sealed memfd for each device on which it has a PD. Peers open it through /proc, so not
//! even first contact needs this process to run. They may write only to its start, the slots in which they
//! announce their copies.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;

use super::region::Region;
use super::slot::CopySlot;
use crate::error::{Context, Result};
use crate::os::attach::{FutexHolder, GuardedList};
use crate::os::clock;
use crate::os::fork::Fd;
use crate::os::gpu::AddressSpace;
use crate::os::thread::{self, State, ThreadId};
use crate::os::{Mmap, sys};
use crate::sim::host::{MAX_QPN, Table};
use crate::sim::work::{Access, Gid, Sgl};

/// The version of the layout. It is in the file's name, so that a peer with another layout never opens it.
const VERSION: u32 = 1;
pub const SLOTS: usize = 128;
const MAX_AHS: usize = 4096;
/// A key is an entry's index with a count of its reuses above it, scrambled. Its top bit is clear.
const INDEX_BITS: u32 = 19;
const KEY_MASK: u32 = u32::MAX >> 1;
/// Two multipliers, each the other's inverse. They keep a key's neighbours from being valid keys.
const SCRAMBLE: [u32; 2] = [0x3779_b9b1, inverse(0x3779_b9b1)];
/// An entry is reused only once so many are free, so that a stale key stays wrong for long.
const QUARANTINE: usize = 256;

// Offsets in bytes. A slot is its holder, its scope and a `GuardedList`.
const SLOTS_USED: usize = 0;
const FIRST_SLOT: usize = 128;
const SLOT_BYTES: usize = (16 + GuardedList::BYTES).next_multiple_of(128);
/// From here on, only the owner writes.
pub const READ_ONLY: usize = (FIRST_SLOT + SLOTS * SLOT_BYTES).next_multiple_of(64 << 10);
pub const PID: usize = READ_ONLY;
pub const NAMESPACES: usize = PID + 8;
/// The owner's descriptor for the device's table, where its counters are.
pub const COUNTERS_FD: usize = PID + 16;
const KEY_OFFSET: usize = PID + 24;
const AHS_USED: usize = PID + 32;
/// The owner's descriptor for its GPUs' heap, and where it has that mapped. Both are 0 while it has none.
pub const HEAP_FD: usize = PID + 40;
pub const HEAP_ADDR: usize = PID + 48;
const QPS: usize = READ_ONLY + 64;
const AHS: usize = QPS + 8 * MAX_QPN;
const MRS: usize = AHS + 8 * MAX_AHS;
/// An MR's `MrEntry::tag`, address, length and iova.
const MR_BYTES: usize = 32;
pub const BYTES: usize = MRS + (MR_BYTES << INDEX_BITS);

/// The inverse of an odd number, modulo 2^32, by Newton's method.
const fn inverse(odd: u32) -> u32 {
    let mut inverse = odd;
    while odd.wrapping_mul(inverse) != 1 {
        inverse = inverse.wrapping_mul(2u32.wrapping_sub(odd.wrapping_mul(inverse)));
    }
    inverse
}

pub fn file_name(device_name: &str) -> String {
    format!("softefa-keys{VERSION}-{device_name}")
}

const MAPPED: u64 = 1 << 62;

/// What a copy is for, and so what cancels it.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// RDMA with a key, through a queue pair.
    Rdma { qpn: u16, key: u32 },
    /// The same, by a copy to or from a mapping. That cannot be cancelled, only waited for.
    Mapped { qpn: u16, key: u32 },
    /// A transfer that a lane's record describes, by the low 63 bits of its stamp.
    Record(u64),
}

impl Scope {
    #[inline]
    pub fn pack(self) -> u64 {
        match self {
            Self::Rdma { qpn, key } => u64::from(qpn) << 32 | u64::from(key),
            Self::Mapped { qpn, key } => Self::Rdma { qpn, key }.pack() | MAPPED,
            Self::Record(stamp) => stamp | 1 << 63,
        }
    }
}

/// What a responder checks of its queue pair. It is one word, so that a peer reads it whole.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct QpEntry {
    pub qkey: u32,
    /// Never 0 for a queue pair that exists.
    pub pd: u16,
    /// Tells it from earlier holders of its number. Twelve bits are kept.
    pub serial: u16,
    /// It is an SRD queue pair, in a state that receives.
    pub takes_rdma: bool,
    pub port_down: bool,
    pub unsolicited_writes: bool,
}

impl QpEntry {
    fn pack(self) -> u64 {
        let flags = u64::from(self.takes_rdma)
            | u64::from(self.port_down) << 1
            | u64::from(self.unsolicited_writes) << 2;
        u64::from(self.qkey) | u64::from(self.pd) << 32 | flags << 48 | u64::from(self.serial) << 52
    }

    #[inline]
    pub fn unpack(word: u64) -> Self {
        let [takes_rdma, port_down, unsolicited_writes] = [48, 49, 50].map(|bit| word >> bit & 1 != 0);
        let (qkey, pd, serial) = (word as u32, (word >> 32) as u16, (word >> 52) as u16);
        Self { qkey, pd, serial, takes_rdma, port_down, unsolicited_writes }
    }
}

#[derive(Clone, Copy)]
pub struct MrEntry {
    /// The key, the PD and the rights, or 0 once the MR is closed.
    pub tag: u64,
    pub addr: u64,
    pub len: u64,
    pub iova: u64,
}

impl MrEntry {
    #[inline]
    fn tag(key: u32, pd: u16, access: Access) -> u64 {
        u64::from(key) | u64::from(pd) << 32 | u64::from(access.bits()) << 48
    }

    /// The owner's address for a range, if that lies within the MR.
    #[inline(always)]
    pub fn reach(&self, iova: u64, len: usize) -> Option<u64> {
        let offset = iova.checked_sub(self.iova)?;
        (len as u64 <= self.len.checked_sub(offset)?).then(|| self.addr.wrapping_add(offset))
    }

    #[inline]
    pub fn allows(&self, key: u32, pd: u16, needs: Access) -> bool {
        self.tag & Self::tag(u32::MAX, u16::MAX, needs) == Self::tag(key, pd, needs)
    }
}

/// A mapping of the table, as its owner and its peers both read it. Loads are relaxed, with a fence
/// where order matters, since only those are allowed on read-only memory.
pub struct KeyMap(pub Mmap<BYTES>);

impl KeyMap {
    #[inline(always)]
    fn word(&self, at: usize) -> &AtomicU64 {
        self.0.span().atomic(at)
    }

    #[inline(always)]
    pub fn load(&self, at: usize) -> u64 {
        self.word(at).load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn list(&self, slot: usize) -> GuardedList<'_> {
        GuardedList(self.0.span().slice(FIRST_SLOT + slot % SLOTS * SLOT_BYTES + 16, GuardedList::BYTES))
    }

    #[inline(always)]
    pub fn slot(&self, slot: usize) -> CopySlot<'_> {
        let at = FIRST_SLOT + slot % SLOTS * SLOT_BYTES;
        CopySlot {
            holder: self.word(at),
            scope: self.word(at + 8),
            cancel_byte: self.list(slot).cancel_byte(),
        }
    }

    /// Call before taking a slot, so that the owner looks that far.
    #[inline(always)]
    pub fn note_slot_used(&self, slot: usize) {
        if self.load(SLOTS_USED) <= slot as u64 {
            self.word(SLOTS_USED).fetch_max(slot as u64 + 1, Ordering::SeqCst);
        }
    }

    #[inline(always)]
    pub fn qp_word(&self, qpn: u16) -> u64 {
        self.load(QPS + 8 * (usize::from(qpn) % MAX_QPN))
    }

    /// Where a key's entry lies, whether or not the key is good.
    #[inline(always)]
    pub fn mr_position(&self, key: u32) -> usize {
        let serial = key.wrapping_mul(SCRAMBLE[1]).wrapping_sub(self.load(KEY_OFFSET) as u32);
        MRS + MR_BYTES * (serial as usize % (1 << INDEX_BITS))
    }

    /// The fields may be a later MR's, unless the tag is found unchanged afterwards.
    #[inline(always)]
    pub fn mr(&self, at: usize) -> MrEntry {
        let tag = self.load(at);
        // Acquire: "the entry is whole".
        fence(Ordering::Acquire);
        MrEntry { tag, addr: self.load(at + 8), len: self.load(at + 16), iova: self.load(at + 24) }
    }

    /// Whether a PD has an address handle for a device. `hint` is where it was found last.
    #[inline]
    pub fn has_ah(&self, pd: u16, gid: Gid, hint: &mut usize) -> bool {
        let is_it = |index: &usize| self.load(AHS + 8 * index) == gid.pack(pd);
        let used = || 0..MAX_AHS.min(self.load(AHS_USED) as usize);
        is_it(hint) || used().find(is_it).inspect(|index| *hint = *index).is_some()
    }
}

struct Published {
    /// Dropped before `map`, in which the kernel marks its futexes.
    _holder: FutexHolder,
    map: KeyMap,
    _file: Fd,
}

impl Published {
    fn new(device_name: &str, counters: &Table, key_offset: u32) -> Result<Self> {
        let namespaces =
            thread::namespaces().ok_or_else(|| err!(libc::ENOENT, "/proc is another PID namespace's"))?;
        let file = sys::sealed_file(&file_name(device_name), BYTES)?;
        let map = KeyMap(Mmap::new(file.as_fd()).context("cannot map the key table")?);
        let (pid, counters) = (std::process::id().into(), counters.file.as_fd().as_raw_fd() as u64);
        for (at, value) in
            [(PID, pid), (NAMESPACES, namespaces), (COUNTERS_FD, counters), (KEY_OFFSET, key_offset.into())]
        {
            map.word(at).store(value, Ordering::Relaxed);
        }
        crate::os::fence::register();
        let _holder = FutexHolder::start(&Vec::from_iter((0..SLOTS).map(|slot| map.list(slot))))?;
        Ok(Self { _holder, map, _file: file })
    }
}

#[derive(Default)]
struct Numbers {
    pds: Slab<()>,
    ahs: Slab<()>,
    entries_used: u32,
    /// The serial numbers that closed MRs had, oldest first.
    free: VecDeque<u32>,
    qps_made: u16,
}

/// The owner's side. It gives out keys, and publishes them if cross-memory attach is allowed.
pub struct KeyTable {
    numbers: Mutex<Numbers>,
    /// Random, so that using one's own key for a peer's memory does not work by luck.
    key_offset: u32,
    published: Option<Published>,
}

impl KeyTable {
    pub fn new(device_name: &str, counters: &Table, allows_attach: bool) -> Self {
        let key_offset = sys::random() as u32;
        let published = allows_attach.then(|| Published::new(device_name, counters, key_offset));
        let published = published
            .and_then(|made| made.inspect_err(|why| log::warn!("no cross-memory attach: {why}")).ok());
        Self { numbers: Mutex::default(), key_offset, published }
    }

    /// A process whose table is not published neither attaches nor is attached to.
    pub fn is_published(&self) -> bool {
        self.published.is_some()
    }

    fn publish(&self, at: usize, value: u64) {
        // Release: "the entry is whole".
        self.published.iter().for_each(|published| published.map.word(at).store(value, Ordering::Release));
    }

    pub fn new_pd(&self) -> u16 {
        self.numbers.lock().pds.insert(()) as u16 + 1
    }

    pub fn free_pd(&self, pd: u16) {
        self.numbers.lock().pds.remove(usize::from(pd) - 1);
    }

    pub fn new_qp_serial(&self) -> u16 {
        let made = &mut self.numbers.lock().qps_made;
        std::mem::replace(made, made.wrapping_add(1))
    }

    pub fn set_qp(&self, qpn: u16, entry: QpEntry) {
        self.publish(QPS + 8 * usize::from(qpn), entry.pack());
    }

    /// Gives the number for `remove_ah`. The device's limit keeps it below `MAX_AHS`.
    pub fn add_ah(&self, pd: u16, gid: Gid) -> usize {
        let ahs = &mut self.numbers.lock().ahs;
        let index = ahs.insert(());
        assert!(index < MAX_AHS);
        self.publish(AHS + 8 * index, gid.pack(pd));
        self.publish(AHS_USED, ahs.capacity() as u64);
        index
    }

    pub fn remove_ah(&self, index: usize) {
        self.publish(AHS + 8 * index, 0);
        self.numbers.lock().ahs.remove(index);
    }

    pub fn new_key(&self) -> Result<u32> {
        let numbers = &mut *self.numbers.lock();
        let is_full = numbers.entries_used == 1 << INDEX_BITS;
        let serial = if numbers.free.len() > QUARANTINE || is_full {
            numbers.free.pop_front().ok_or_else(|| err!(libc::ENOMEM, "all keys are in use"))?
        } else {
            numbers.entries_used += 1;
            numbers.entries_used - 1
        };
        let key = |reuses: u32| {
            serial.wrapping_add(reuses << INDEX_BITS).wrapping_add(self.key_offset).wrapping_mul(SCRAMBLE[0])
                & KEY_MASK
        };
        Ok(if key(1) == Sgl::UNKEYED { key(2) } else { key(1) })
    }

    pub fn add_mr(&self, pd: u16, region: &Region) {
        let Some(Published { map, .. }) = &self.published else { return };
        let at = map.mr_position(region.key);
        if let Some(space) = AddressSpace::get() {
            self.publish(HEAP_FD, space.heap.as_fd().as_raw_fd() as u64);
            self.publish(HEAP_ADDR, space.heap_view());
        }
        for (field, value) in [(8, region.span.addr()), (16, region.span.len() as u64), (24, region.iova)] {
            self.publish(at + field, value);
        }
        self.publish(at, MrEntry::tag(region.key, pd, region.access));
    }

    /// Follow it with `cancel_key`.
    pub fn remove_mr(&self, key: u32) {
        self.published.iter().for_each(|published| self.publish(published.map.mr_position(key), 0));
        self.numbers.lock().free.push_back(key.wrapping_mul(SCRAMBLE[1]).wrapping_sub(self.key_offset));
    }

    pub fn cancel_key(&self, key: u32) -> bool {
        self.cancel(|scope| scope >> 63 == 0 && scope as u32 == key)
    }

    pub fn cancel_qp(&self, qpn: u16) -> bool {
        self.cancel(|scope| (scope & !MAPPED) >> 32 == u64::from(qpn))
    }

    pub fn cancel_record(&self, stamp: u64) -> bool {
        self.cancel(|scope| scope == Scope::Record(stamp).pack())
    }

    /// Cancels peers' copies that have been forbidden. False while one may be inside the kernel: ask again.
    fn cancel(&self, is_forbidden: impl Fn(u64) -> bool) -> bool {
        let Some(Published { map, .. }) = &self.published else { return true };
        fence(Ordering::SeqCst);
        let is_out = |slot: CopySlot| match slot
            .cancel_if(&is_forbidden)
            .map(|holder| (holder, ThreadId(holder).state()))
        {
            Some((holder, State::Dead)) => {
                slot.take_from_the_dead(holder);
                true
            }
            Some((_, state)) => {
                state == State::Elsewhere && slot.scope.load(Ordering::Acquire) & (1 << 63 | MAPPED) != MAPPED
            }
            None => true,
        };
        // All are cancelled, even if an earlier one has to be waited for.
        (0..SLOTS.min(map.load(SLOTS_USED) as usize)).filter(|slot| !is_out(map.slot(*slot))).count() == 0
    }
}

/// Waits until the copies that are under way have ended. That is soon, unless one is held up in a page fault.
pub fn wait_for_copies(mut have_ended: impl FnMut() -> bool) {
    if have_ended() {
        return;
    }
    let (started, mut said) = (clock::now(), false);
    while !have_ended() {
        if (clock::now() - started) > Duration::from_secs(5) && !std::mem::replace(&mut said, true) {
            log::error!("closing waits for a copy that the kernel, or a stopped peer, has not finished");
        }
        clock::sleep(((clock::now() - started) / 8).min(Duration::from_millis(10)));
    }
}
