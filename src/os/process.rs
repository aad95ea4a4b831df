//! Signals and child processes, for the command, which has one thread.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::process::{self, Signal};

/// Signals that are held back and read from a descriptor, with SIGCHLD always among them.
pub struct Signals {
    fd: OwnedFd,
    mask_before: libc::sigset_t,
}

pub struct Caught {
    pub signal: Signal,
    /// Typed at the terminal, which tells its whole foreground process group.
    pub typed: bool,
}

impl Signals {
    /// Leaves out signals that are ignored, as under nohup.
    pub fn catch(signals: &[Signal]) -> io::Result<Self> {
        // SAFETY: zeroed sets and actions are valid, no handler is installed, and the descriptor is new.
        unsafe {
            let (mut set, mut mask_before) = (std::mem::zeroed(), std::mem::zeroed());
            // If it were ignored, children's statuses would be lost.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            for signal in signals.iter().chain([&Signal::CHILD]) {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal.as_raw(), std::ptr::null(), &mut action);
                if action.sa_sigaction != libc::SIG_IGN {
                    libc::sigaddset(&mut set, signal.as_raw());
                }
            }
            libc::sigprocmask(libc::SIG_BLOCK, &set, &mut mask_before);
            match libc::signalfd(-1, &set, libc::SFD_CLOEXEC) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(Self { fd: OwnedFd::from_raw_fd(fd), mask_before }),
            }
        }
    }

    /// Waits for the next signal.
    pub fn next(&self) -> io::Result<Caught> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::retry_on_intr(|| rustix::io::read(&self.fd, &mut info))?;
        let field = |at: usize| i32::from_ne_bytes(std::array::from_fn(|byte| info[at + byte]));
        let signal = field(std::mem::offset_of!(libc::signalfd_siginfo, ssi_signo));
        let signal = Signal::from_named_raw(signal).ok_or(io::ErrorKind::InvalidData)?;
        let by_kernel = field(std::mem::offset_of!(libc::signalfd_siginfo, ssi_code)) == libc::SI_KERNEL;
        Ok(Caught { signal, typed: by_kernel && [Signal::INT, Signal::QUIT].contains(&signal) })
    }

    /// Starts a child that has the signal mask which we were given, and that dies if we are killed.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let mask = self.mask_before;
        // SAFETY: two system calls, which are safe after a fork.
        unsafe {
            command.pre_exec(move || {
                libc::sigprocmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
                Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
            })
        };
        command.spawn()
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Runs `watch` in a process of its own, which is nobody's child and keeps only standard error. It is given a
/// descriptor that becomes readable when this process ends, and the result of `prepare`, which runs before this returns.
pub fn leave_watcher<T>(
    prepare: impl FnOnce() -> Option<T>,
    watch: impl FnOnce(BorrowedFd, T),
) -> io::Result<()> {
    // Such a process would get the orphan back, as a child that the program does not expect.
    if process::getpid().is_init() || process::child_subreaper()?.is_some() {
        return Ok(());
    }
    let ended = process::pidfd_open(process::getpid(), process::PidfdFlags::empty())?;
    // SAFETY: the command has one thread, so a child may do anything. Neither child returns, or uses a closed descriptor.
    unsafe {
        match libc::fork() {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                // It must hold none of the program's pipes open, and get none of the terminal's signals.
                libc::dup2(ended.as_raw_fd(), 0);
                libc::close(1);
                libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
                libc::setsid();
                libc::chdir(c"/".as_ptr());
                // Not `fork`, whose handlers would close what has been prepared.
                if let Some(prepared) =
                    prepare().filter(|_| libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) == 0)
                {
                    watch(BorrowedFd::borrow_raw(0), prepared);
                }
                libc::_exit(0)
            }
            child => {
                libc::waitpid(child, std::ptr::null_mut(), 0);
                Ok(())
            }
        }
    }
}

/// Ends this process as the signal would, but with no core file to overwrite a child's.
pub fn die_of(signal: i32) -> ! {
    let _ = process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable);
    // SAFETY: a zeroed set is valid, and no handler is installed.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
        libc::raise(signal);
    }
    // The first process of a container is immune.
    std::process::exit(128 + signal)
}

/// Such as "Segmentation fault".
pub fn signal_name(signal: i32) -> String {
    // SAFETY: it returns a C string for any number, and the string is copied at once.
    unsafe { std::ffi::CStr::from_ptr(libc::strsignal(signal)).to_string_lossy().into() }
}
