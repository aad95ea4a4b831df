//! Doorbell pages.
//!
//! A device's pages lie in one file for each user and host, after a page of labels. Nothing counts
//! a page's handles: each holds a shared lock on the page's byte of the file, so the kernel knows
//! when the last has closed or died. A lock lasts as long as a mapping made through its descriptor,
//! so each has a descriptor of its own that is never mapped.

use std::any::Any;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{self, FallocateFlags, Mode, OFlags};
use rustix::param::page_size;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::context::Context as DeviceContext;
use crate::error::{Context, Result};
use crate::os::fork::Fd;
use crate::os::sys::{self, ByteLock};
use crate::os::{Mmap, Span};

/// Keeps an object in use.
pub type Hold = Arc<dyn Any + Send + Sync>;

pub const MAX_VAR: usize = 256;
/// In the file's name and in each export, so that versions with different layouts never share a file.
const LAYOUT: u32 = 1;
/// Enough for pages of 64 KiB. Only those that exist are touched.
const MAPPED: usize = (MAX_VAR + 1) << 16;

/// Tells one allocation of a page from the next.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Label {
    nonce: u64,
    is_tlp: u64,
}
static_assertions::const_assert!(MAX_VAR * size_of::<Label>() <= 4096);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Export {
    layout: u32,
    device: u16,
    page_id: u16,
    label: Label,
}

impl Export {
    fn checksum(&self) -> Vec<u8> {
        ring::digest::digest(&ring::digest::SHA256, self.as_bytes()).as_ref()[..8].to_vec()
    }
}

/// A device's file of pages, whose descriptor is the context's command descriptor.
pub struct Doorbells {
    file: Fd,
    map: Mmap<MAPPED>,
    device: u16,
}

fn offset(page_id: usize) -> usize {
    (page_id + 1) * page_size()
}

impl Doorbells {
    pub fn open(context: &DeviceContext) -> Result<Self> {
        let device = context.gid().device();
        let uid = rustix::process::geteuid().as_raw();
        let path = format!("/dev/shm/{}-doorbells{LAYOUT}", context.device.fabric.host.state_name(device));
        let doing = format!("cannot set up doorbell pages in {path}");
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = Fd::open(|| fs::open(&path, flags, Mode::RUSR | Mode::WUSR)).context(&doing)?;
        ensure!(
            fs::fstat(&file).context(&doing)?.st_uid == uid,
            libc::EACCES,
            "{doing}: another user owns it"
        );
        let doorbells = Self { map: Mmap::new(file.as_fd()).context(&doing)?, file, device: device.into() };
        doorbells.reserve(0).context(&doing)?;
        Ok(doorbells)
    }

    /// Makes a full /dev/shm an error here, and not a SIGBUS later.
    fn reserve(&self, offset: usize) -> rustix::io::Result<()> {
        let (offset, len) = (offset as u64, page_size() as u64);
        rustix::io::retry_on_intr(|| fs::fallocate(&self.file, FallocateFlags::empty(), offset, len))
    }

    fn reopen(&self) -> Result<Holder> {
        let path = format!("/proc/thread-self/fd/{}", self.file.as_fd().as_raw_fd());
        let file = Fd::open(|| fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()));
        Ok(Holder { file: file.context("cannot open a doorbell page")?, byte: 0 })
    }

    fn label(&self, page_id: usize) -> Span<'_> {
        self.map.span().slice(page_id * size_of::<Label>(), size_of::<Label>())
    }

    fn page(&self, page_id: usize) -> Span<'_> {
        self.map.span().slice(offset(page_id), page_size())
    }

    pub fn alloc(self: &Arc<Self>, is_tlp: bool) -> Result<Var> {
        let (mut holder, label) = (self.reopen()?, Label { nonce: sys::random(), is_tlp: is_tlp.into() });
        // From a random start, so that a stale mapping of a freed page seldom aliases a new allocation.
        let mut pages = (0..MAX_VAR).map(|step| (label.nonce as usize % MAX_VAR + step) % MAX_VAR);
        let page_id = pages.find(|page_id| holder.lock_on(*page_id).try_lock()).ok_or_else(|| {
            err!(libc::ENOMEM, "all {MAX_VAR} doorbell pages of efa_{} are in use on this host", self.device)
        })?;
        self.label(page_id).put(0, label);
        self.reserve(offset(page_id)).context("cannot make a doorbell page in /dev/shm")?;
        self.page(page_id).write(vec![0; page_size()].as_slice().into());
        holder.lock_on(page_id).share().context("cannot lock a doorbell page")?;
        Ok(Var { doorbells: self.clone(), page_id, label, _holder: holder })
    }

    pub fn import(self: &Arc<Self>, bytes: &[u8]) -> Result<Var> {
        let export = Export::read_from_prefix(bytes).ok().filter(|(export, checksum)| {
            export.checksum() == *checksum && export.layout == LAYOUT && usize::from(export.page_id) < MAX_VAR
        });
        let (Export { device, page_id, label, .. }, _) = export
            .ok_or_else(|| err!(libc::EINVAL, "the bytes are damaged, or not a doorbell page's export"))?;
        ensure!(device == self.device, libc::EXDEV, "the page is efa_{device}'s, not efa_{}'s", self.device);
        let (mut holder, page_id) = (self.reopen()?, usize::from(page_id));
        let lock = holder.lock_on(page_id);
        // Asked before locking, or two imports of a freed page would each take the other for its holder.
        let lives = lock.held_by_another()
            && lock.share().is_ok()
            && self.label(page_id).view().read::<Label>(0) == label;
        ensure!(lives, libc::ESTALE, "the page has been freed, or is another user's or another host's");
        Ok(Var { doorbells: self.clone(), page_id, label, _holder: holder })
    }
}

impl AsFd for Doorbells {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A descriptor for one lock.
struct Holder {
    file: Fd,
    byte: usize,
}

impl Holder {
    fn lock_on(&mut self, byte: usize) -> ByteLock<'_> {
        self.byte = byte;
        ByteLock(self.file.as_fd(), byte)
    }
}

impl Drop for Holder {
    /// Closing is not enough: a child between `vfork` and `exec` may hold the descriptor open.
    fn drop(&mut self) {
        self.lock_on(self.byte).unlock();
    }
}

/// One handle on a page.
pub struct Var {
    doorbells: Arc<Doorbells>,
    pub page_id: usize,
    label: Label,
    _holder: Holder,
}

impl Var {
    pub fn is_tlp(&self) -> bool {
        self.label.is_tlp != 0
    }

    pub fn page(&self) -> Span<'_> {
        self.doorbells.page(self.page_id)
    }

    /// Where it lies in the command descriptor, and its length.
    pub fn offset_and_len(&self) -> (usize, usize) {
        (offset(self.page_id), page_size())
    }

    pub fn export(&self) -> Vec<u8> {
        let (device, page_id) = (self.doorbells.device, self.page_id as u16);
        let export = Export { layout: LAYOUT, device, page_id, label: self.label };
        [export.as_bytes(), &export.checksum()].concat()
    }

    /// `_var` keeps this handle open.
    pub(super) fn bind(&self, _var: Hold) -> Result<Binding> {
        let (doorbells, page_id, is_tlp) = (self.doorbells.clone(), self.page_id, self.is_tlp());
        let mut _holder = doorbells.reopen()?;
        ensure!(
            _holder.lock_on(MAX_VAR + page_id).try_lock(),
            libc::EBUSY,
            "the page is bound to another QP"
        );
        let mut binding = Binding { doorbells, page_id, is_tlp, taken: 0, _holder, _var };
        binding.rewind();
        Ok(binding)
    }
}

/// The one queue pair's claim to a page's stores.
pub(super) struct Binding {
    doorbells: Arc<Doorbells>,
    page_id: usize,
    is_tlp: bool,
    /// The consumer index: how many staged requests have been launched.
    taken: u32,
    _holder: Holder,
    _var: Hold,
}

impl Binding {
    fn word(&self) -> &AtomicU32 {
        self.doorbells.page(self.page_id).atomic(0)
    }

    pub fn rewind(&mut self) {
        self.taken = 0;
        self.word().store(0, Ordering::SeqCst);
    }

    /// How many of the staged requests have been rung for.
    pub fn take(&mut self, staged: usize) -> usize {
        // Acquire: what the ringer wrote to the buffers before its store.
        let stored = self.word().load(Ordering::Acquire);
        let rung = if self.is_tlp {
            staged.min((stored.wrapping_sub(self.taken) as i32).max(0) as usize)
        } else if stored != 0 && self.word().swap(0, Ordering::AcqRel) != 0 {
            staged
        } else {
            0
        };
        self.skip(rung);
        rung
    }

    pub fn skip(&mut self, count: usize) {
        self.taken = self.taken.wrapping_add(count as u32);
    }
}
