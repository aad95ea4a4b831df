//! The address space of a process's simulated GPUs.
//!
//! Device pointers lie in a range that the CPU cannot touch. At a fixed distance above each lies its view, through which
//! softefa copies. The first part of the views is the heap, one sealed file that a peer can map whole. The rest is for
//! ranges that are mapped one by one. No view is ever unmapped, so a stale one is never a crash.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;

use rustix::fs::{self, FallocateFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::fork::Fd;
use super::memory::Span;
use super::sys;
use crate::error::{Context, Result};

pub const HEAP_BYTES: usize = 32 << 30;
const BYTES: usize = HEAP_BYTES + (16 << 30);
/// What CUDA maps device memory in.
pub const GRANULE: u64 = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const RESERVED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

static SPACE: OnceLock<AddressSpace> = OnceLock::new();

pub struct AddressSpace {
    pub heap: Fd,
    /// The first device pointer.
    pub start: u64,
    views: Span<'static>,
}

impl AddressSpace {
    /// `None` unless the process has started CUDA.
    #[inline]
    pub fn get() -> Option<&'static Self> {
        SPACE.get()
    }

    /// Call once.
    pub fn make() -> Result<&'static Self> {
        let (heap, doing) = (sys::sealed_file("softefa-gpu", HEAP_BYTES)?, "cannot map the GPUs' memory");
        let room = 2 * BYTES + GRANULE as usize;
        // SAFETY: the kernel picks an unused range. Its upper half is made accessible below, and stays so.
        let space = unsafe {
            let first = mm::mmap_anonymous(std::ptr::null_mut(), room, ProtFlags::empty(), RESERVED)
                .context(doing)?;
            let start = first.cast::<u8>().map_addr(|addr| addr.next_multiple_of(GRANULE as usize));
            Self { heap, start: start.addr() as u64, views: Span::from_raw(start.add(BYTES), BYTES) }
        };
        space.map(space.start, HEAP_BYTES, Some((space.heap.as_fd(), 0))).context(doing)?;
        space.map(space.start + HEAP_BYTES as u64, BYTES - HEAP_BYTES, None).context(doing)?;
        Ok(SPACE.get_or_init(|| space))
    }

    pub fn end(&self) -> u64 {
        self.start + BYTES as u64
    }

    /// `None` unless they are device pointers.
    #[inline]
    pub fn view(&self, addr: u64, len: usize) -> Option<Span<'static>> {
        self.views.get(addr.checked_sub(self.start)? as usize, len).filter(|_| addr < self.end())
    }

    pub fn heap_view(&self) -> u64 {
        self.views.addr()
    }

    /// Puts a part of a file behind a range of device pointers, or else zeros.
    pub fn map(&self, addr: u64, len: usize, file: Option<(BorrowedFd, u64)>) -> rustix::io::Result<()> {
        let at = self.view(addr, len).ok_or(rustix::io::Errno::INVAL)?.as_ptr().cast();
        // SAFETY: our own range, which stays accessible, and into which no reference is made.
        unsafe {
            match file {
                Some((file, offset)) => {
                    mm::mmap(at, len, READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, file, offset)
                }
                None => mm::mmap_anonymous(at, len, READ_WRITE, RESERVED | MapFlags::FIXED),
            }?;
            mm::madvise(at, len, Advice::LinuxDontDump)
        }
    }

    /// Gives a range of the heap's pages back to the system.
    pub fn discard(&self, addr: u64, len: u64) {
        let _ = fs::fallocate(
            &self.heap,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            addr - self.start,
            len,
        );
    }
}

/// The view of a buffer, if that is device memory.
#[inline]
pub fn view_of(buffer: Span) -> Option<Span<'static>> {
    AddressSpace::get()?.view(buffer.addr(), buffer.len())
}

/// What the program calls an address: the device pointer, if it is in a view.
#[inline]
pub fn as_given(addr: u64) -> u64 {
    let is_view =
        AddressSpace::get().is_some_and(|space| addr.wrapping_sub(space.views.addr()) < BYTES as u64);
    if is_view { addr - BYTES as u64 } else { addr }
}

/// Asks whichever libcuda a program would load. `None` if there is none, and 0 if it does not start.
pub fn cuda_device_count() -> Option<i32> {
    // SAFETY: C strings, and CUDA's own signatures.
    unsafe {
        let library =
            std::ptr::NonNull::new(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW))?.as_ptr();
        let init: Option<extern "C" fn(u32) -> i32> =
            std::mem::transmute(libc::dlsym(library, c"cuInit".as_ptr()));
        let ask: Option<extern "C" fn(&mut i32) -> i32> =
            std::mem::transmute(libc::dlsym(library, c"cuDeviceGetCount".as_ptr()));
        let mut count = 0;
        if let Some((init, ask)) = init.zip(ask) {
            init(0);
            ask(&mut count);
        }
        Some(count)
    }
}
