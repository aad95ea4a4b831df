//! Pages of device memory, and how another process gets at them.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::ranges::Ranges;
use crate::error::{Context, Result};
use crate::os::fork::Fd;
use crate::os::gpu::{AddressSpace, GRANULE, HEAP_BYTES};
use crate::os::sys;

pub struct Heap {
    pub space: &'static AddressSpace,
    pub free: Mutex<Ranges>,
}

/// A run of granules in our heap, which goes back there on drop, or in another process's.
pub struct Pages {
    pub gpu: u8,
    /// Within the heap's file.
    pub offsets: Range<u64>,
    owner: Owner,
}

enum Owner {
    Us(Arc<Heap>),
    Another(Fd),
}

/// What an IPC handle, a shareable handle or a dmabuf says.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Export {
    version: u64,
    pub pid: u32,
    heap_fd: u32,
    heap_inode: u64,
    gpu: u64,
    pages: [u64; 2],
    /// The bytes meant: offsets within the pages, or for a dmabuf, device pointers.
    pub start: u64,
    pub end: u64,
}

impl Heap {
    pub fn new(space: &'static AddressSpace) -> Arc<Self> {
        // With the last granule left out, no MR lies partly in the heap.
        Arc::new(Self { space, free: Mutex::new(Ranges::new(0..HEAP_BYTES as u64 - GRANULE)) })
    }

    pub fn take(self: &Arc<Self>, gpu: u8, len: u64) -> Result<Arc<Pages>> {
        let offsets =
            len.checked_next_multiple_of(GRANULE).and_then(|len| self.free.lock().take(len, GRANULE));
        let offsets = offsets.ok_or_else(|| err!(libc::ENOMEM, "the GPUs have no room for {len} bytes"))?;
        Ok(Arc::new(Pages { gpu, offsets, owner: Owner::Us(self.clone()) }))
    }
}

impl Pages {
    pub fn len(&self) -> u64 {
        self.offsets.end - self.offsets.start
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        match &self.owner {
            Owner::Us(heap) => heap.space.heap.as_fd(),
            Owner::Another(file) => file.as_fd(),
        }
    }

    pub fn export(&self, Range { start, end }: Range<u64>) -> Result<Export> {
        let heap_inode = fs::fstat(self.file()).context("cannot look at the GPUs' memory")?.st_ino;
        let (pid, heap_fd, pages) =
            (std::process::id(), self.file().as_raw_fd() as u32, [self.offsets.start, self.offsets.end]);
        Ok(Export {
            version: Export::VERSION,
            pid,
            heap_fd,
            heap_inode,
            gpu: self.gpu.into(),
            pages,
            start,
            end,
        })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Owner::Us(heap) = &self.owner {
            heap.space.discard(heap.space.start + self.offsets.start, self.len());
            heap.free.lock().give_back(self.offsets.clone());
        }
    }
}

impl Export {
    const VERSION: u64 = u64::from_le_bytes(*b"softgpu1");

    pub fn open(&self) -> Result<Arc<Pages>> {
        let [start, end] = self.pages;
        let is_sound = self.version == Self::VERSION && start < end && end <= HEAP_BYTES as u64;
        ensure!(is_sound, libc::EINVAL, "the handle is not from this release of softefa");
        let path = format!("/proc/{}/fd/{}", self.pid, self.heap_fd);
        let file = Fd::open(|| {
            fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY, Mode::empty())
        });
        let is_it = |file: &Fd| {
            sys::is_sealed(file.as_fd(), HEAP_BYTES)
                && fs::fstat(file).is_ok_and(|stat| stat.st_ino == self.heap_inode)
        };
        let file = file.ok().filter(is_it).ok_or_else(|| {
            err!(libc::EINVAL, "process {}, which has the memory, is out of reach", self.pid)
        })?;
        Ok(Arc::new(Pages { gpu: self.gpu as u8, offsets: start..end, owner: Owner::Another(file) }))
    }

    /// A descriptor for the program to own.
    pub fn to_file(self) -> Result<OwnedFd> {
        let write = || {
            let file = fs::memfd_create("softefa-dmabuf", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            rustix::io::write(&file, self.as_bytes())?;
            fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK).map(|()| file)
        };
        write().context("cannot export the memory")
    }

    pub fn from_file(file: BorrowedFd) -> Result<Self> {
        let mut export = Self::new_zeroed();
        let _ = rustix::io::pread(file, export.as_mut_bytes(), 0);
        ensure!(
            export.version == Self::VERSION,
            libc::EINVAL,
            "the descriptor is not one that softefa's CUDA exported"
        );
        Ok(export)
    }
}
