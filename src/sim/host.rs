//! What a host's processes share about one device: its limits' use, and its counters.
//!
//! It is one file of fixed size for each user, network namespace and device. All zeros is its
//! starting state, it holds atomic words only, and no one ever waits on it.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, FallocateFlags, Mode, OFlags};

use super::counters::{Admin, Counter, Source};
use super::limits;
use crate::error::{Context, Result};
use crate::os::Mmap;
use crate::os::fork::Fd;
use crate::os::sys::ByteLock;

/// Part of the file's name, so that other layouts never meet this one.
const LAYOUT: u32 = 1;

// Offsets and sizes, in 64-bit words.
const CONTEXTS_USED: usize = 0;
const ADMIN: usize = 8;
const CONTEXTS: usize = 512;
const CONTEXT_WORDS: usize = 8;
const MAX_CONTEXTS: usize = 1024;
const QPS: usize = CONTEXTS + MAX_CONTEXTS * CONTEXT_WORDS;
const QP_WORDS: usize = 128;
const BYTES: usize = 8 * (QPS + limits::MAX_QP * QP_WORDS);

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

pub struct Table {
    file: Fd,
    map: Mmap<BYTES>,
    /// Our slot. A lock on that byte of the file shows that we live.
    context: usize,
}

impl Table {
    pub fn open(netns: u64, device: u8) -> Result<Self> {
        let uid = rustix::process::geteuid().as_raw();
        let path = format!("/dev/shm/softefa{LAYOUT}-user{uid}-net{netns}-efa_{device}");
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let doing = format!("cannot set up the device's state in {path}");
        let file = Fd::open(|| fs::open(&path, flags, Mode::RUSR | Mode::WUSR)).context(&doing)?;
        ensure!(
            fs::fstat(&file).context(&doing)?.st_uid == uid,
            libc::EACCES,
            "{doing}: another user owns it"
        );
        // Taking the pages now makes a full /dev/shm an error here, and not a SIGBUS later.
        rustix::io::retry_on_intr(|| fs::fallocate(&file, FallocateFlags::empty(), 0, BYTES as u64))
            .context(&doing)?;
        let map = Mmap::new(file.as_fd()).context(&doing)?;

        let context = (0..MAX_CONTEXTS).find(|slot| ByteLock(file.as_fd(), *slot).try_lock());
        let context =
            context.ok_or_else(|| err!(libc::ENOMEM, "efa_{device} is open {MAX_CONTEXTS} times already"))?;
        let table = Self { file, map, context };
        for resource in Resource::ALL {
            table.share(context, resource).store(0, Ordering::SeqCst);
        }
        table.word(CONTEXTS_USED).fetch_max(context as u64 + 1, Ordering::SeqCst);
        Ok(table)
    }

    #[inline(always)]
    fn word(&self, index: usize) -> &AtomicU64 {
        self.map.span().atomic(8 * index)
    }

    fn share(&self, context: usize, resource: Resource) -> &AtomicU64 {
        self.word(CONTEXTS + context * CONTEXT_WORDS + resource as usize)
    }

    fn is_alive(&self, context: usize) -> bool {
        context == self.context || ByteLock(self.file.as_fd(), context).held_by_another()
    }

    /// Takes one, unless living processes already hold `limit`.
    pub fn take(&self, resource: Resource, limit: usize) -> bool {
        self.share(self.context, resource).fetch_add(1, Ordering::SeqCst);
        let contexts = 0..MAX_CONTEXTS.min(self.word(CONTEXTS_USED).load(Ordering::SeqCst) as usize);
        let fits = |counts: &dyn Fn(&usize) -> bool| {
            let shares =
                contexts.clone().filter(counts).map(|c| self.share(c, resource).load(Ordering::SeqCst));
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

    /// Never reset, so that a device's totals outlive its queue pairs and their processes.
    #[inline(always)]
    pub fn counter(&self, qpn: u16, counter: Counter) -> &AtomicU64 {
        self.word(QPS + usize::from(qpn) % limits::MAX_QP * QP_WORDS + counter as usize)
    }

    pub fn count(&self, counter: Admin) {
        self.word(ADMIN + counter as usize).fetch_add(1, Ordering::Relaxed);
    }

    pub fn total(&self, source: &Source) -> u64 {
        match source {
            Source::Device(counter) => self.word(ADMIN + *counter as usize).load(Ordering::Relaxed),
            Source::Qps(parts) => (0..limits::MAX_QP as u16)
                .flat_map(|qpn| {
                    parts.iter().map(move |part| self.counter(qpn, *part).load(Ordering::Relaxed))
                })
                .fold(0, u64::wrapping_add),
        }
    }
}
