//! The stacks of the program's threads.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use super::names::Address;
use super::site::CallSite;
use super::unwind::{MAX_FRAMES, trace};

static FRAMES: [AtomicUsize; MAX_FRAMES] = [const { AtomicUsize::new(0) }; MAX_FRAMES];
static IS_WRITTEN: AtomicBool = AtomicBool::new(false);

extern "C" fn write_own_stack(_: c_int) {
    let mut frames = FRAMES.iter();
    trace(|address, _| frames.next().into_iter().for_each(|frame| frame.store(address, Ordering::Relaxed)));
    IS_WRITTEN.store(true, Ordering::Release);
    // On return a call such as `pause` would end, and the program with it. Not for ever, since it may hold a lock.
    let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec: 3, tv_nsec: 0 });
}

/// Each thread that is not softefa's, by number. One that blocks signals has no stack.
///
/// It installs a signal handler and stops the threads for seconds, so it is for a process that is about to be ended.
pub fn of_threads() -> Vec<(i32, Option<CallSite>)> {
    let signal = libc::SIGRTMAX() - 1;
    // SAFETY: the handler only unwinds, stores to atomics and sleeps.
    unsafe { libc::signal(signal, write_own_stack as *const () as libc::sighandler_t) };
    let ask = |entry: std::fs::DirEntry| {
        let thread: i32 = entry.file_name().to_str()?.parse().ok()?;
        let is_first = thread as u32 == std::process::id();
        if !is_first && std::fs::read(entry.path().join("comm")).ok()?.starts_with(b"softefa-") {
            return None;
        }
        IS_WRITTEN.store(false, Ordering::Relaxed);
        // SAFETY: it has a handler.
        unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), thread, signal) };
        let has_answered = (0..100).any(|_| {
            std::thread::sleep(Duration::from_millis(2));
            IS_WRITTEN.load(Ordering::Acquire)
        });
        let frames = FRAMES.each_ref().map(|frame| frame.swap(0, Ordering::Relaxed));
        // The first that is not ours is libc's return from the handler.
        let handler = frames.iter().position(|at| Address::in_program(*at).is_some()).unwrap_or(0);
        Some((thread, has_answered.then(|| CallSite::of(&frames[handler + 1..]))))
    };
    std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten().filter_map(ask).collect()
}
