//! What a host's processes share about one device: its limits' use, its counters, and a slot for
//! each process and each queue pair.
//!
//! It is one file of fixed size for each user, network namespace and device. All zeros is its
//! starting state, it holds atomic words only, and no one ever waits on it. Slots get their memory as they
//! come into use, and none beyond those may be touched: even a read could find /dev/shm full.

use std::hash::BuildHasher;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Instant;

use rustix::thread::futex;

use super::id::HostId;
use super::profile::{MAX_QPN, Profile};
use crate::error::{Context, Result};
use crate::os::fork::Fd;
use crate::os::mapping::{self, Access, Mapping, Mode, Options};
use crate::os::sys::{self, ByteLock};
use crate::os::{Mmap, Span};

// Offsets and sizes, in 64-bit words. A change needs a new layout number in `HostId::state_name`.
const CONTEXTS_USED: usize = 0;
/// The network namespace whose counts these are, or 0 if that is not known.
const NETNS_COOKIE: usize = 1;
/// The profile with which a program last opened the device.
const PROFILE: usize = 2;
const QPS_USED: usize = 3;
const ADMIN: usize = 8;
const CONTEXTS: usize = 512;
const CONTEXT_WORDS: usize = 40;
const MAX_CONTEXTS: usize = 1024;
const QPS: usize = CONTEXTS + MAX_CONTEXTS * CONTEXT_WORDS;
pub const QP_WORDS: usize = 168;
/// A queue pair's slot starts with its counters, and then their values when it was created.
pub const QP_COUNTER_WORDS: usize = 48;
const BYTES: usize = 8 * (QPS + MAX_QPN * QP_WORDS);

// Within a process's slot, after its share of each resource.
const PID: usize = 4;
const CHANGES: usize = 5;
const JOB: usize = 6;
const FAULTS: usize = JOB + 1 + crate::settings::MAX_JOB / 8;
/// The room for a list of faults, in a process's slot or a queue pair's.
pub const FAULTS_WORDS: usize = CONTEXT_WORDS - FAULTS;

/// What is limited for a whole device. Queue pairs need no count: their numbers run out.
#[derive(Clone, Copy, Debug)]
pub enum Resource {
    Pd,
    Cq,
    Ah,
    Mr,
}

impl Resource {
    const ALL: [Self; 4] = [Self::Pd, Self::Cq, Self::Ah, Self::Mr];
}

/// A mapping of a device's table, which is all that it takes to count its traffic.
pub struct TableMap(Mmap<BYTES>);

impl TableMap {
    pub fn new(file: BorrowedFd) -> Result<Self> {
        let size = rustix::fs::fstat(file).context("cannot look at the device's state")?.st_size;
        ensure!(size >= BYTES as i64, libc::EPROTO, "the device's state is damaged");
        Mmap::new(file).map(Self).context("cannot map the device's state")
    }

    /// A queue pair's slot, which starts with its counters.
    #[inline(always)]
    pub fn qp(&self, qpn: u16) -> Span<'_> {
        self.0.span().slice(8 * (QPS + usize::from(qpn) % MAX_QPN * QP_WORDS), 8 * QP_WORDS)
    }
}

pub struct Table {
    pub file: Fd,
    pub map: Arc<TableMap>,
    /// Our slot. A lock on that byte of the file shows that we live.
    context: usize,
}

impl Table {
    pub fn open(host: HostId, device: u8, job: &str) -> Result<Self> {
        let name = host.state_name(device);
        let options = Options::new(Mode::OpenOrCreate, Access::ReadWrite, BYTES as i64)?.sparse();
        let doing = "cannot set up the device's state";
        let file = Fd::open(|| Mapping::named(name.as_ref(), options).map(|mapping| mapping.file))
            .map_err(|error| err!(error.errno, "{doing}: {error}"))?;
        let map = Arc::new(TableMap::new(file.as_fd())?);

        let context = (0..MAX_CONTEXTS).find(|slot| ByteLock(file.as_fd(), *slot).try_lock());
        let context =
            context.ok_or_else(|| err!(libc::ENOMEM, "efa_{device} is open {MAX_CONTEXTS} times already"))?;
        let table = Self { file, map, context };
        table.reserve(0, CONTEXTS + (context + 1) * CONTEXT_WORDS)?;
        sys::netns_cookie().inspect(|cookie| table.forget_other_namespace(*cookie));
        for resource in Resource::ALL {
            table.share(context, resource).store(0, Ordering::SeqCst);
        }
        table.own().words.atomic::<AtomicU64>(8 * PID).store(std::process::id().into(), Ordering::SeqCst);
        table.own().faults().write("");
        table.own().job().write(job);
        table.word(CONTEXTS_USED).fetch_max(context as u64 + 1, Ordering::SeqCst);
        Ok(table)
    }

    fn reserve(&self, first: usize, words: usize) -> Result<()> {
        mapping::reserve(&self.file, 8 * first as u64, 8 * words as u64)
            .context("cannot make room in /dev/shm for the device's state")
    }

    /// Call before anything touches the queue pair's slot.
    pub fn reserve_qp(&self, qpn: u16) -> Result<()> {
        let count = usize::from(qpn) + 1;
        if count > self.word(QPS_USED).load(Ordering::SeqCst) as usize {
            self.reserve(QPS, count * QP_WORDS)?;
            self.word(QPS_USED).fetch_max(count as u64, Ordering::SeqCst);
        }
        Ok(())
    }

    /// The QP numbers whose slots may be read.
    pub fn qps_used(&self) -> std::ops::Range<u16> {
        // Earlier releases give the whole file its memory, and keep no count.
        let is_whole = rustix::fs::fstat(&self.file).is_ok_and(|stat| 512 * stat.st_blocks as usize >= BYTES);
        0..if is_whole {
            MAX_QPN as u16
        } else {
            self.word(QPS_USED).load(Ordering::SeqCst).min(MAX_QPN as u64) as u16
        }
    }

    /// Leaves a program's profile for tools to find, or gives a tool the last that was left.
    pub fn share_profile(&self, own: Option<Profile>) -> Profile {
        own.inspect(|profile| self.word(PROFILE).store(profile.pack(), Ordering::Relaxed))
            .unwrap_or_else(|| Profile::unpack(self.word(PROFILE).load(Ordering::Relaxed)))
    }

    /// The file is named by an inode number, which a new namespace may get from one that is gone.
    fn forget_other_namespace(&self, cookie: u64) {
        if ![0, cookie].contains(&self.word(NETNS_COOKIE).swap(cookie, Ordering::SeqCst)) {
            let of_qps =
                self.qps_used().flat_map(|qpn| (QPS + usize::from(qpn) * QP_WORDS..).take(QP_COUNTER_WORDS));
            (ADMIN..CONTEXTS)
                .chain([PROFILE])
                .chain(of_qps)
                .for_each(|index| self.word(index).store(0, Ordering::Relaxed));
        }
    }

    #[inline(always)]
    fn word(&self, index: usize) -> &AtomicU64 {
        self.map.0.span().atomic(8 * index)
    }

    fn share(&self, context: usize, resource: Resource) -> &AtomicU64 {
        self.word(CONTEXTS + context * CONTEXT_WORDS + resource as usize)
    }

    pub fn slot(&self, index: usize) -> Slot<'_> {
        let start = 8 * (CONTEXTS + index % MAX_CONTEXTS * CONTEXT_WORDS);
        Slot { index, words: self.map.0.span().slice(start, 8 * CONTEXT_WORDS) }
    }

    pub fn own(&self) -> Slot<'_> {
        self.slot(self.context)
    }

    fn used(&self) -> std::ops::Range<usize> {
        0..MAX_CONTEXTS.min(self.word(CONTEXTS_USED).load(Ordering::SeqCst) as usize)
    }

    pub fn living(&self) -> impl Iterator<Item = Slot<'_>> {
        self.used().filter(|context| self.is_alive(*context)).map(|context| self.slot(context))
    }

    /// Locked by whoever has the queue pair.
    pub fn qp_lock(&self, qpn: u16) -> ByteLock<'_> {
        ByteLock(self.file.as_fd(), MAX_CONTEXTS + usize::from(qpn))
    }

    /// Shared by the processes for which the port is down.
    pub fn port_down_lock(&self) -> ByteLock<'_> {
        ByteLock(self.file.as_fd(), MAX_CONTEXTS + MAX_QPN)
    }

    pub fn held(&self, resource: Resource) -> usize {
        self.share(self.context, resource).load(Ordering::SeqCst) as usize
    }

    fn is_alive(&self, context: usize) -> bool {
        context == self.context || ByteLock(self.file.as_fd(), context).held_by_another()
    }

    /// Takes one unit of a resource, unless living processes already hold `limit`.
    pub fn take(&self, resource: Resource, limit: usize) -> bool {
        self.share(self.context, resource).fetch_add(1, Ordering::SeqCst);
        let fits = |counts: &dyn Fn(&usize) -> bool| {
            let shares = self.used().filter(counts).map(|c| self.share(c, resource).load(Ordering::SeqCst));
            shares.fold(0, u64::saturating_add) <= limit as u64
        };
        // Asking who lives costs a system call each, so it waits until the answer matters.
        let taken = fits(&|_| true) || fits(&|context| self.is_alive(*context));
        if !taken {
            self.give_back(resource);
        }
        taken
    }

    pub fn give_back(&self, resource: Resource) {
        self.share(self.context, resource).fetch_sub(1, Ordering::SeqCst);
    }

    /// One of the counters that are kept for the device as a whole.
    pub fn admin_counter(&self, index: usize) -> &AtomicU64 {
        self.word(ADMIN + index)
    }
}

/// One process's slot in the table.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub index: usize,
    words: Span<'a>,
}

impl<'a> Slot<'a> {
    pub fn pid(self) -> u32 {
        self.words.atomic::<AtomicU64>(8 * PID).load(Ordering::SeqCst) as u32
    }

    pub fn job(self) -> SharedText<'a> {
        SharedText(self.words.slice(8 * JOB, 8 * (FAULTS - JOB)))
    }

    pub fn faults(self) -> SharedText<'a> {
        SharedText(self.words.skip(8 * FAULTS))
    }

    /// Rises after a list of faults for the process, or for one of its queue pairs, was written.
    pub fn changes(self) -> &'a AtomicU32 {
        self.words.atomic(8 * CHANGES)
    }

    pub fn announce_change(self) {
        self.changes().fetch_add(1, Ordering::SeqCst);
        let _ = futex::wake(self.changes(), futex::Flags::empty(), i32::MAX as u32);
    }

    /// May return early.
    pub fn await_change(self, seen: u32, deadline: Option<Instant>) {
        let left = deadline.and_then(|at| at.saturating_duration_since(Instant::now()).try_into().ok());
        let _ = futex::wait(self.changes(), futex::Flags::empty(), seen, left.as_ref());
    }
}

/// A short text after its checksum, so that a reader needs no lock and a writer may die.
#[derive(Clone, Copy)]
pub struct SharedText<'a>(pub Span<'a>);

impl SharedText<'_> {
    fn checksum(bytes: &[u8]) -> u64 {
        if bytes.is_empty() { 0 } else { rustc_hash::FxBuildHasher.hash_one(bytes) }
    }

    pub fn capacity(self) -> usize {
        self.0.len() - 8
    }

    pub fn write(self, text: &str) {
        let mut bytes = [&Self::checksum(text.as_bytes()).to_ne_bytes(), text.as_bytes()].concat();
        bytes.resize(self.0.len(), 0);
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            self.0.atomic::<AtomicU64>(8 * index).store(u64::from_ne_bytes(*word), Ordering::Relaxed);
        }
    }

    /// `None` while it is half written.
    pub fn read(self) -> Option<String> {
        let word = |index: usize| self.0.atomic::<AtomicU64>(8 * index).load(Ordering::Relaxed);
        let mut bytes = Vec::from_iter((1..self.0.len() / 8).flat_map(|index| word(index).to_ne_bytes()));
        bytes.truncate(bytes.iter().position(|byte| *byte == 0).unwrap_or(bytes.len()));
        (word(0) == Self::checksum(&bytes)).then(|| String::from_utf8_lossy(&bytes).into())
    }
}
