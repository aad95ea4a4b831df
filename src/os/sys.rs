//! System calls that have no safe wrapper elsewhere.
//!
//! Those that libc makes cancellation points are made with `syscall`: `pthread_cancel` would unwind
//! through Rust frames, which aborts the process. So are those that touch the program's buffers, which a
//! sanitizer would check.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Barrier, OnceLock, Weak};
use std::thread::JoinHandle;

use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};

use super::fork::{Fd, PerProcess};
use super::memory::{Span, View};
use super::tsan::Ignoring;
use super::valgrind;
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

/// Fills `into` from the address `theirs` in process `pid`, by cross-memory attach.
pub fn read_process(into: Span, pid: i32, theirs: u64) -> io::Result<()> {
    copy_all(into, |rest, done| {
        let source = libc::iovec { iov_base: theirs.wrapping_add(done) as *mut _, iov_len: rest.len() };
        // SAFETY: a span is laid out as an iovec, and the kernel checks both ranges.
        unsafe {
            libc::syscall(libc::SYS_process_vm_readv, pid, &raw const rest, 1usize, &source, 1usize, 0usize)
                as isize
        }
    })
}

/// As `Span::write`, but it survives either side being unmapped, unless a sandbox refuses the call.
pub fn copy_warily(into: Span, from: View) -> io::Result<()> {
    match read_process(into.slice(0, from.len()), rustix::thread::gettid().as_raw_pid(), from.addr()) {
        Err(error) if error.raw_os_error() != Some(libc::EFAULT) => into.write(from),
        copied => return copied,
    }
    Ok(())
}

/// Copies between `span` and a file. Unlike `memcpy`, it survives the span having been unmapped.
pub fn copy_file(span: Span, flow: Flow, file: BorrowedFd, offset: u64) -> io::Result<()> {
    copy_all(span, |rest, done| transfer_file(&[rest], flow, file, offset + done))
}

/// As `Span::write`, but it survives either side being unmapped, and needs no cross-memory attach.
pub struct Bounce(parking_lot::Mutex<Fd>);

impl Bounce {
    /// The process's one, which is made on first use.
    pub fn shared() -> Result<Arc<Self>> {
        static SHARED: PerProcess<parking_lot::Mutex<Weak<Bounce>>> = PerProcess::new();
        let mut shared = SHARED.get().lock();
        let make = || {
            Fd::open(|| fs::memfd_create("softefa-bounce", MemfdFlags::CLOEXEC))
                .context("cannot make a memfd")
        };
        let bounce = shared.upgrade().map_or_else(|| make().map(|file| Arc::new(Self(file.into()))), Ok)?;
        *shared = Arc::downgrade(&bounce);
        Ok(bounce)
    }

    pub fn copy(&self, into: Span, from: Span) -> io::Result<()> {
        let file = self.0.lock();
        copy_file(from, Flow::Out, file.as_fd(), 0).and_then(|()| copy_file(into, Flow::In, file.as_fd(), 0))
    }
}

/// As `copy_file`, for several spans that lie end to end in the file. False unless all of it moved.
pub fn copy_file_vectored(spans: &[Span], flow: Flow, file: BorrowedFd, offset: u64) -> bool {
    transfer_file(spans, flow, file, offset) as usize == spans.iter().map(|span| span.len()).sum::<usize>()
}

fn transfer_file(spans: &[Span], flow: Flow, file: BorrowedFd, offset: u64) -> isize {
    let call = if flow == Flow::In { libc::SYS_preadv } else { libc::SYS_pwritev };
    // SAFETY: a span is laid out as an iovec, and the kernel checks each range.
    let transfer = || unsafe {
        libc::syscall(call, file.as_raw_fd(), spans.as_ptr(), spans.len(), offset, 0usize) as isize
    };
    // A peer may read memory that was never initialised.
    if flow == Flow::In { transfer() } else { valgrind::quietly(transfer) }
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
            || (libc::madvise(start, 0, advice) != 0 && libc::syscall(libc::SYS_msync, start, len, libc::MS_ASYNC) == 0)
    };
    if usable || span.is_empty() { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EFAULT)) }
}

/// Whether an access would not fault. For an atomic's few bytes it is quicker than `populate`.
pub fn is_accessible(span: Span, writable: bool) -> bool {
    const SMALLEST_PAGE: usize = 4096;
    if !writable || span.is_empty() || span.addr() as usize % SMALLEST_PAGE + span.len() > SMALLEST_PAGE {
        return populate(span, writable).is_ok();
    }
    // The kernel ORs the word with 0, and wakes nobody, or at worst a waiter that has to allow for that.
    let (word, nobody) = (span.as_ptr().map_addr(|addr| addr & !3), 0u32);
    let (call, change) = (
        libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG,
        libc::FUTEX_OP(libc::FUTEX_OP_OR, 0, libc::FUTEX_OP_CMP_EQ, 0x7ff),
    );
    // SAFETY: the kernel checks the address, and changes no byte.
    let probe =
        || unsafe { libc::syscall(libc::SYS_futex, &raw const nobody, call, 0usize, 0usize, word, change) };
    // The word may reach beyond the program's allocation, or be uninitialised.
    valgrind::quietly(probe) >= 0
}

/// A file that each process opens on first use and keeps, unless descriptors are scarce.
struct KeptFile(&'static str, PerProcess<OnceLock<Option<Fd>>>);

impl KeptFile {
    const fn new(path: &'static str) -> Self {
        Self(path, PerProcess::new())
    }

    fn get(&self) -> Option<BorrowedFd<'_>> {
        let open =
            || Fd::open(|| fs::open(self.0, OFlags::CLOEXEC, Mode::empty())).ok().filter(Fd::is_affordable);
        self.1.get().get_or_init(open).as_ref().map(AsFd::as_fd)
    }
}

/// The mapping that holds an address, if that is plain memory that allows the access, and otherwise an empty range. It takes no
/// page walk, unlike `populate`, but finds nothing before Linux 6.11 or in a file's mapping.
pub fn plain_mapping(addr: u64, writable: bool) -> Range<u64> {
    /// The kernel's `procmap_query`. It would take a shorter one, but Valgrind checks as many bytes as the request's number says.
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
        device_and_names: [u64; 4],
    }
    const PROCMAP_QUERY: libc::Ioctl = 0xc068_6611_u32 as _;
    static_assertions::const_assert_eq!(size_of::<Query>(), 0x68);
    static MAPS: KeptFile = KeptFile::new("/proc/self/maps");
    let Some(maps) = MAPS.get() else { return addr..addr };
    let (size, needs) = (size_of::<Query>() as u64, 1 << u32::from(writable));
    let mut query = Query { size, needs, addr, ..Query::default() };
    // SAFETY: the kernel reads and writes only `size` bytes.
    let found = unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &raw mut query) } == 0;
    if found && query.inode == 0 { query.start..query.end } else { addr..addr }
}

/// The tokens of up to 64 descriptors that an epoll has ready now. Not through rustix, since valgrind
/// takes an unused argument of its call for uninitialised memory, in our users' programs too.
pub fn ready(poller: BorrowedFd) -> impl ExactSizeIterator<Item = u64> + use<> {
    let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
    let (fd, into, none) = (poller.as_raw_fd(), events.as_mut_ptr(), 0usize);
    // SAFETY: the array and its length agree.
    let count = unsafe { libc::syscall(libc::SYS_epoll_pwait, fd, into, events.len(), none, none, none) };
    events.into_iter().take(count.max(0) as usize).map(|event| event.u64)
}

/// Names this thread's network namespace. Unlike its inode number, it is never reused. It needs Linux 5.14.
pub fn netns_cookie() -> Option<u64> {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let socket =
        Fd::open(|| socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)).ok()?;
    let (fd, mut cookie, mut len) = (socket.as_fd().as_raw_fd(), 0u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: the buffer and its length agree.
    let result = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, (&raw mut cookie).cast(), &mut len)
    };
    (result == 0).then_some(cookie)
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

const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// A file in memory that no process can shrink under another's mapping.
pub fn sealed_file(name: &str, len: usize) -> Result<Fd> {
    let make = || {
        let file = Fd::open(|| fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SEALS).map(|()| file)
    };
    make().context(format_args!("cannot make {name}"))
}

/// Whether a peer's file is as `sealed_file` makes them.
pub fn is_sealed(file: BorrowedFd, len: usize) -> bool {
    fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SEALS))
        && fs::fstat(file).is_ok_and(|stat| stat.st_size == len as i64)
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

/// Runs code that may reach a cancellation point of libc, such as `std::fs` or a write to standard
/// error. A `pthread_cancel` then takes effect at the program's own next one.
pub fn uncancellable<T>(call: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: i32, before: &mut i32) -> i32;
    }
    struct Restore(i32);
    impl Drop for Restore {
        fn drop(&mut self) {
            pthread_setcancelstate(self.0, &mut 0);
        }
    }
    const PTHREAD_CANCEL_DISABLE: i32 = 1;
    let mut restore = Restore(0);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut restore.0);
    call()
}

/// A number other than 0 that no other living thread of the process has. It takes one instruction.
#[inline(always)]
pub fn this_thread() -> u64 {
    let pointer: u64;
    // SAFETY: it only reads the thread pointer, where each processor's ABI keeps it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
    }
    pointer
}

/// Starts a thread with all signals blocked, so that the program's own threads get them.
///
/// It returns once the thread has its heap. Making that calls `munmap`, whose code an MPI may rewrite as soon as our
/// call has returned.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let ours = Arc::new(Barrier::new(2));
    let theirs = ours.clone();
    // SAFETY: a zeroed set is valid, and the caller's mask is put back.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
            let _ignoring = Ignoring::begin();
            drop(std::hint::black_box(Box::new(0u8)));
            let _running = SPAWNED.get().clone();
            IS_SPAWNED.set(true);
            theirs.wait();
            body();
        });
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread.inspect(|_| _ = ours.wait()).context("cannot start a thread")
    }
}

/// Each thread of `spawn`'s holds a reference.
static SPAWNED: PerProcess<Arc<()>> = PerProcess::new();

thread_local! {
    static IS_SPAWNED: Cell<bool> = const { Cell::new(false) };
}

/// Whether the caller is the only thread that is not `spawn`'s.
pub fn is_only_thread() -> bool {
    static THREADS: KeptFile = KeptFile::new("/proc/self/task");
    let ours = || Arc::strong_count(SPAWNED.get()) - 1;
    // A directory has two links, and one for each directory in it. Ours may start or end meanwhile.
    let (before, links) = (ours(), THREADS.get().and_then(|threads| fs::fstat(threads).ok()));
    !IS_SPAWNED.get() && links.is_some_and(|stat| stat.st_nlink as usize == 2 + 1 + before.min(ours()))
}

/// Makes a call on a thread whose table of descriptors is its own, and empty. `None` if there can be no such thread.
pub fn with_own_descriptors<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (report, reported) = std::sync::mpsc::channel();
    let thread = spawn("softefa-spare", move || {
        // SAFETY: the table is unshared first, so the descriptors close for this thread alone, which uses none of them.
        if unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) } == 0 {
            let _ = report.send(call());
        }
    });
    uncancellable(|| thread.ok()?.join().ok())?;
    reported.recv().ok()
}

pub fn set_errno(errno: i32) {
    // SAFETY: this thread's own.
    unsafe { libc::__errno_location().write(errno) }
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
