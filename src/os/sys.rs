//! System calls that have no safe wrapper elsewhere.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::OnceLock;
use std::thread::JoinHandle;

use super::fork::{Fd, PerProcess};
use super::{Span, View};
use crate::error::{Context, Result};

/// Which way bytes go, seen from the span.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    In,
    Out,
}

/// Repeats a copying call until the span is done.
fn copy_all(span: Span, mut call: impl FnMut(Span, u64) -> isize) -> io::Result<()> {
    let mut done = 0;
    while done < span.len() {
        match call(span.skip(done), done as u64) {
            0 => return Err(io::Error::from_raw_os_error(libc::EFAULT)),
            count @ 1.. => done += count as usize,
            _ if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
            _ => return Err(io::Error::last_os_error()),
        }
    }
    Ok(())
}

/// Cross-memory attach: copies between `span` and the address `theirs` in process `pid`.
pub fn copy_process(span: Span, flow: Flow, pid: i32, theirs: u64) -> io::Result<()> {
    let call = if flow == Flow::In { libc::process_vm_readv } else { libc::process_vm_writev };
    copy_all(span, |rest, done| {
        let local = libc::iovec { iov_base: rest.as_ptr().cast(), iov_len: rest.len() };
        let remote = libc::iovec { iov_base: theirs.wrapping_add(done) as *mut _, iov_len: rest.len() };
        // SAFETY: the kernel checks both ranges, and ours is a span.
        unsafe { call(pid, &local, 1, &remote, 1, 0) }
    })
}

/// A range in another process.
#[repr(C)]
pub struct Far {
    pub addr: usize,
    pub len: usize,
}

/// As `copy_process`, for several ranges. False unless all of it moved.
pub fn copy_process_vectored(near: &[Span], flow: Flow, pid: i32, far: &[Far]) -> bool {
    let call = if flow == Flow::In { libc::process_vm_readv } else { libc::process_vm_writev };
    // SAFETY: both are laid out as iovecs, the kernel checks each range, and ours are spans.
    let moved =
        unsafe { call(pid, near.as_ptr().cast(), near.len() as _, far.as_ptr().cast(), far.len() as _, 0) };
    moved as usize == near.iter().map(|span| span.len()).sum::<usize>()
}

/// As `Span::write`, but it survives either side being unmapped, unless a sandbox refuses the call.
pub fn copy_warily(into: Span, from: View) -> io::Result<()> {
    let thread = rustix::thread::gettid().as_raw_pid();
    match copy_process(into.slice(0, from.len()), Flow::In, thread, from.addr()) {
        Err(error) if error.raw_os_error() != Some(libc::EFAULT) => into.write(from),
        copied => return copied,
    }
    Ok(())
}

/// Copies between `span` and a file. Unlike `memcpy`, it survives the span having been unmapped.
pub fn copy_file(span: Span, flow: Flow, file: BorrowedFd, offset: u64) -> io::Result<()> {
    copy_all(span, |rest, done| {
        let (fd, ptr, at) = (file.as_raw_fd(), rest.as_ptr().cast(), (offset + done) as libc::off_t);
        // SAFETY: the kernel checks the range, and it is a span.
        unsafe {
            match flow {
                Flow::In => libc::pread(fd, ptr, rest.len(), at),
                Flow::Out => libc::pwrite(fd, ptr, rest.len(), at),
            }
        }
    })
}

/// As `copy_file`, for several spans that lie end to end in the file. False unless all of it moved.
pub fn copy_file_vectored(spans: &[Span], flow: Flow, file: BorrowedFd, offset: u64) -> bool {
    let call = if flow == Flow::In { libc::preadv } else { libc::pwritev };
    // SAFETY: a span is laid out as an iovec, and the kernel checks each range.
    let moved =
        unsafe { call(file.as_raw_fd(), spans.as_ptr().cast(), spans.len() as i32, offset as libc::off_t) };
    moved as usize == spans.iter().map(|span| span.len()).sum::<usize>()
}

/// Faults the pages in, as pinning them would, and fails if any is missing or lacks the right.
pub fn populate(span: Span, writable: bool) -> io::Result<()> {
    let lead = span.addr() as usize % rustix::param::page_size();
    let (start, len) = (span.as_ptr().wrapping_sub(lead).cast(), span.len().saturating_add(lead));
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: none of these calls changes a byte or a mapping.
    let usable = unsafe {
        libc::madvise(start, len, advice) == 0
            // Before Linux 5.14 the advice is unknown, and only holes can be found.
            || (libc::madvise(start, 0, advice) != 0 && libc::msync(start, len, libc::MS_ASYNC) == 0)
    };
    if usable || span.is_empty() { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EFAULT)) }
}

/// How many bytes at the start of the span are plain memory that allows the access. It takes no
/// page walk, unlike `populate`, but finds nothing before Linux 6.11 or in a file's mapping.
pub fn plainly_mapped(span: Span, writable: bool) -> usize {
    /// The start of the kernel's `procmap_query`.
    #[derive(Default)]
    #[repr(C)]
    struct Query {
        size: u64,
        needs: u64,
        addr: u64,
        start: u64,
        end: u64,
        flags_page_size_offset: [u64; 3],
        inode: u64,
    }
    const PROCMAP_QUERY: libc::Ioctl = 0xc068_6611_u32 as _;
    static MAPS: PerProcess<OnceLock<Option<Fd>>> = PerProcess::new();
    let open = || Fd::open(|| std::fs::File::open("/proc/self/maps").map(Into::into)).ok();
    let Some(maps) = MAPS.get().get_or_init(open) else { return 0 };
    let (size, needs) = (size_of::<Query>() as u64, 1 << u32::from(writable));
    let mut query = Query { size, needs, addr: span.addr(), ..Query::default() };
    // SAFETY: the kernel reads and writes only `size` bytes.
    let found = unsafe { libc::ioctl(maps.as_fd().as_raw_fd(), PROCMAP_QUERY, &raw mut query) } == 0;
    if found && query.inode == 0 { span.len().min((query.end - span.addr()) as usize) } else { 0 }
}

/// The tokens of up to 64 descriptors that an epoll has ready now. Through libc, since valgrind
/// takes an unused argument of rustix's call for uninitialised memory, in our users' programs too.
pub fn ready(poller: BorrowedFd) -> impl ExactSizeIterator<Item = u64> + use<> {
    let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
    // SAFETY: the array and its length agree.
    let count = unsafe { libc::epoll_wait(poller.as_raw_fd(), events.as_mut_ptr(), events.len() as i32, 0) };
    events.into_iter().take(count.max(0) as usize).map(|event| event.u64)
}

/// The process and user at the other end of a Unix socket. The PID is 0 across PID namespaces.
pub fn peer_credentials(socket: BorrowedFd) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (into, mut len) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the buffer and its length agree.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) }
    {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}

/// One byte of a file as a sign of life: the kernel drops the lock when its holder dies.
pub struct ByteLock<'a>(pub BorrowedFd<'a>, pub usize);

impl ByteLock<'_> {
    fn call(&self, command: i32, kind: i32) -> Option<i32> {
        let mut lock = libc::flock {
            l_type: kind as i16,
            l_whence: 0,
            l_start: self.1 as libc::off_t,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: these commands take a `flock`.
        (unsafe { libc::fcntl(self.0.as_raw_fd(), command, &mut lock) } == 0).then_some(lock.l_type.into())
    }

    pub fn try_lock(&self) -> bool {
        self.call(libc::F_OFD_SETLK, libc::F_WRLCK).is_some()
    }

    /// Joins the byte's other sharers, or turns our own lock into a shared one with no gap between.
    pub fn share(&self) -> io::Result<()> {
        self.call(libc::F_OFD_SETLK, libc::F_RDLCK).map(drop).ok_or_else(io::Error::last_os_error)
    }

    pub fn unlock(&self) {
        self.call(libc::F_OFD_SETLK, libc::F_UNLCK);
    }

    pub fn held_by_another(&self) -> bool {
        self.call(libc::F_OFD_GETLK, libc::F_WRLCK) != Some(libc::F_UNLCK)
    }
}

/// Starts a thread with all signals blocked, so that the program's own threads get them.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    // SAFETY: a zeroed set is valid, and the caller's mask is put back.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name(name.into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread.context("cannot start a thread")
    }
}

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler stays loaded, since the library is linked with nodelete.
    unsafe { libc::atexit(handler) };
}

/// Asks the allocator to give freed memory back to the system.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches no live allocation.
    unsafe {
        libc::malloc_trim(0);
    }
}

pub fn random() -> u64 {
    // Each RandomState has keys of its own, but a forked child repeats its parent's.
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one((std::process::id(), std::time::Instant::now()))
}
