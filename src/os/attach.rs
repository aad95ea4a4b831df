//! Cross-memory attach (`process_vm_readv` and `process_vm_writev`) that the memory's owner can cancel.
//!
//! A copier that has checked everything may be stopped just before its system call, and go on an hour
//! later. By then the owner may have freed the memory, or died and left its thread numbers to a stranger. So the
//! list of remote ranges lies in memory that the two share, and starts with a guard: an empty range.
//! The kernel reads the list on entry, and copies nothing if the guard has been spoiled:
//!
//! - the owner spoils it by making its length negative;
//! - the owner's death spoils it, because the guard overlaps a robust futex that the owner holds. The
//!   kernel replaces such a word with `FUTEX_OWNER_DIED` before it frees the number. That turns the guard
//!   into 64 bytes at address 0.

use std::io;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::sync::mpsc;
use std::thread::JoinHandle;

use super::memory::Span;
use super::sys::{self, Flow};
use crate::error::{Context, Result};

// A list, in bytes. It begins with a link of the robust list.
/// The futex. Its three low bytes, which hold a thread's number, are the top of the guard's address.
/// Its high byte, which is 0 until that thread dies, is the bottom of the guard's length.
const FUTEX: usize = 16;
const GUARD: usize = FUTEX + 3 - 8;
const IOVEC: usize = 16;
static_assertions::const_assert!(cfg!(target_endian = "little") && size_of::<libc::iovec>() == IOVEC);

/// A range in another process.
#[derive(Clone, Copy)]
pub struct RemoteRange {
    pub addr: u64,
    pub len: usize,
}

/// Room for the remote ranges of one call, in memory shared with their owner. One copier uses it at a time.
#[derive(Clone, Copy)]
pub struct GuardedList<'a>(pub Span<'a>);

impl<'a> GuardedList<'a> {
    pub const MAX_RANGES: usize = 32;
    pub const BYTES: usize = GUARD + IOVEC * (1 + Self::MAX_RANGES);
    /// In `cancel_byte`, makes calls fail with `EINVAL`.
    pub const CANCELLED: u8 = 0x80;

    /// The top byte of the guard's length.
    #[inline(always)]
    pub fn cancel_byte(self) -> &'a AtomicU8 {
        self.0.atomic(GUARD + IOVEC - 1)
    }

    /// The number of the thread that holds the futex, or 0 once that has ended.
    #[inline(always)]
    fn holder(self) -> i32 {
        (self.0.atomic::<AtomicU32>(FUTEX).load(Ordering::Relaxed) & libc::FUTEX_TID_MASK) as i32
    }

    #[inline(always)]
    pub fn owner_lives(self) -> bool {
        self.holder() != 0
    }

    /// Copies between `local` and `remote`, which is the owner's. Gives how many bytes moved.
    ///
    /// The call names the futex's thread. That sleeps, so unlike the owner's main thread it has no cache lines that the
    /// kernel would have to take from another core.
    #[inline(always)]
    pub fn copy(self, flow: Flow, local: &[Span], remote: &[RemoteRange]) -> io::Result<usize> {
        let list = self.0.slice(GUARD, IOVEC * (1 + remote.len()));
        for (index, range) in remote.iter().enumerate() {
            list.put(IOVEC * (1 + index), [range.addr, range.len as u64]);
        }
        let call = if flow == Flow::In { libc::SYS_process_vm_readv } else { libc::SYS_process_vm_writev };
        // Not through libc, whose call a sanitizer would check.
        let (ours, theirs) = (local.as_ptr(), list.as_ptr());
        // SAFETY: spans are laid out as iovecs, and the kernel checks every range and needs no alignment.
        let moved = unsafe {
            libc::syscall(call, self.holder(), ours, local.len(), theirs, 1 + remote.len(), 0usize)
        };
        usize::try_from(moved).map_err(|_| io::Error::last_os_error())
    }
}

/// A sleeping thread that holds the futexes of an owner's lists. Dropping it spoils them as a death would.
pub struct FutexHolder {
    stop: Option<mpsc::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl FutexHolder {
    /// The lists must be zeroed. They should stay mapped until this is dropped, or the kernel cannot spoil them.
    pub fn start(lists: &[GuardedList]) -> Result<Self> {
        let ((stop, stopped), (report, reported)) = (mpsc::channel(), mpsc::channel());
        let first = lists[0].0.addr();
        let thread = sys::spawn("softefa-guard", move || {
            // The kernel's `robust_list_head`. It is read after this closure has returned, hence the
            // thread-local, which lasts until the thread is joined.
            thread_local! {
                static HEAD: std::cell::Cell<[u64; 3]> = const { std::cell::Cell::new([0; 3]) };
            }
            HEAD.set([first, FUTEX as u64, 0]);
            let head = HEAD.with(|head| head.as_ptr());
            // SAFETY: this replaces libc's list for this thread, which locks no robust mutex.
            let result =
                match unsafe { libc::syscall(libc::SYS_set_robust_list, head, size_of::<[u64; 3]>()) } {
                    0 => Ok((head.addr() as u64, rustix::thread::gettid().as_raw_pid() as u32)),
                    _ => Err(io::Error::last_os_error()),
                };
            let _ = report.send(result);
            let _ = stopped.recv();
        })?;
        let holder = Self { stop: Some(stop), thread: Some(thread) };
        let (head, thread) =
            reported.recv().map_err(io::Error::other).flatten().context("no robust futexes")?;
        for (list, next) in lists.iter().zip(lists[1..].iter().map(|list| list.0.addr()).chain([head])) {
            list.0.put(0, next);
            list.0.atomic::<AtomicU32>(FUTEX).store(thread, Ordering::Release);
        }
        Ok(holder)
    }
}

impl Drop for FutexHolder {
    fn drop(&mut self) {
        self.stop = None;
        let _ = sys::uncancellable(|| self.thread.take().map(JoinHandle::join));
    }
}

#[cfg(test)]
mod tests {
    use super::{FutexHolder, GUARD, GuardedList, Ordering, RemoteRange};
    use crate::os::memory::Buffer;
    use crate::os::sys::Flow;

    #[test]
    fn a_spoiled_guard_lets_no_byte_move() {
        let (memory, source, target) = (Buffer::new(2048), Buffer::new(8), Buffer::new(8));
        let lists = [0, 1024].map(|at| GuardedList(memory.span().slice(at, GuardedList::BYTES)));
        let write = |list: GuardedList, value: u64| {
            source.span().put(0, value);
            let remote = RemoteRange { addr: target.span().addr(), len: 8 };
            let moved = list.copy(Flow::Out, &[source.span()], &[remote]);
            (moved.map_err(|error| error.raw_os_error().unwrap()), target.span().view().read::<u64>(0))
        };
        let holder = FutexHolder::start(&lists).unwrap();
        assert_eq!(write(lists[0], 1), (Ok(8), 1));
        lists[0].cancel_byte().store(GuardedList::CANCELLED, Ordering::SeqCst);
        assert_eq!(write(lists[0], 2), (Err(libc::EINVAL), 1));
        assert_eq!(write(lists[1], 3), (Ok(8), 3));
        lists[0].cancel_byte().store(0, Ordering::SeqCst);

        drop(holder);
        for list in lists {
            assert!(!list.owner_lives());
            assert_eq!(write(list, 4), (Err(libc::ESRCH), 3));
            // As a copier would that was stopped after reading the thread's number, which has gone to another since.
            let ranges = list.0.skip(GUARD).as_ptr().cast_const().cast();
            // SAFETY: a span is laid out as an iovec, and `write` has left two in the list.
            let moved = unsafe {
                libc::process_vm_writev(libc::getpid(), [source.span()].as_ptr().cast(), 1, ranges, 2, 0)
            };
            assert_eq!((moved, std::io::Error::last_os_error().raw_os_error()), (-1, Some(libc::EFAULT)));
            assert_eq!(target.span().view().read::<u64>(0), 3);
        }
    }
}
