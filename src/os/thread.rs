//! Naming a thread to other processes, and asking /proc what has become of it.

use std::cell::Cell;
use std::io;
use std::os::unix::fs::MetadataExt;

use super::fork::Process;
use super::sys::{self, uncancellable};

/// A thread's number, and above it the time of its start, since numbers are reused. Never 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThreadId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// It may be inside a system call of cross-memory attach.
    Active,
    /// It is not: it is blocked in something else, or stopped, which happens only between system calls.
    Elsewhere,
    Dead,
}

thread_local! {
static KNOWN: Cell<Option<(Process, ThreadId)>> = const { Cell::new(None) };
}

struct Stat {
    id: ThreadId,
    state: u8,
    parent: u32,
}

/// A close has to find out about its peers even in a process that has no descriptor to spare.
fn read(number: u32, file: &str) -> io::Result<Vec<u8>> {
    let path = format!("/proc/{number}/task/{number}/{file}");
    uncancellable(|| match std::fs::read(&path) {
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
            sys::with_own_descriptors(move || std::fs::read(path)).unwrap_or(Err(error))
        }
        read => read,
    })
}

fn is_blocked_elsewhere(number: u32) -> bool {
    // The file starts with the system call's number, or with "running".
    let text = read(number, "syscall").unwrap_or_default();
    let call = String::from_utf8_lossy(&text).split(' ').next().and_then(|call| call.parse().ok());
    call.is_some_and(|call| ![libc::SYS_process_vm_readv, libc::SYS_process_vm_writev].contains(&call))
}

fn stat(number: u32) -> io::Result<Stat> {
    let text = read(number, "stat")?;
    // The name before these fields may hold any bytes.
    let after_name = String::from_utf8_lossy(text.rsplit(|byte| *byte == b')').next().unwrap_or_default());
    let fields = Vec::from_iter(after_name.split_whitespace());
    let field = |index: usize| fields.get(index).and_then(|field| field.parse::<u64>().ok());
    let (parent, started) = field(1).zip(field(19)).ok_or(io::ErrorKind::InvalidData)?;
    Ok(Stat {
        id: ThreadId(started << 32 | u64::from(number)),
        state: fields[0].as_bytes()[0],
        parent: parent as u32,
    })
}

impl ThreadId {
    #[inline(always)]
    pub fn current() -> io::Result<Self> {
        KNOWN.get().filter(|(process, _)| process.is_current()).map_or_else(Self::look_up, |(_, id)| Ok(id))
    }

    #[cold]
    fn look_up() -> io::Result<Self> {
        let id = stat(rustix::thread::gettid().as_raw_pid() as u32)?.id;
        KNOWN.set(Some((Process::current(), id)));
        Ok(id)
    }

    pub fn state(self) -> State {
        match stat(self.0 as u32) {
            Ok(Stat { id, state, .. }) if id != self || matches!(state, b'Z' | b'X') => State::Dead,
            Ok(Stat { state: b'T' | b't', .. }) => State::Elsewhere,
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => State::Dead,
            // A signal handler may block, or never return.
            Ok(Stat { state: b'S' | b'D', .. }) if is_blocked_elsewhere(self.0 as u32) => State::Elsewhere,
            _ => State::Active,
        }
    }
}

/// Equal in processes that agree on every `ThreadId`. `None` if our /proc shows another PID namespace.
pub fn namespaces() -> Option<u64> {
    let inode = |kind| std::fs::metadata(format!("/proc/thread-self/ns/{kind}")).map(|link| link.ino());
    let shown = std::fs::read_link("/proc/self").ok()?;
    (shown.as_os_str() == &*std::process::id().to_string()).then_some(())?;
    // Kernels before 5.6 have no time namespaces.
    Some(inode("pid").ok()? << 32 | inode("time").unwrap_or(0))
}

/// The processes of one moment, eldest first, each with its parent.
pub struct Family(Vec<(ThreadId, u32)>);

impl Family {
    pub fn now() -> Self {
        let of = |entry: std::fs::DirEntry| stat(entry.file_name().to_str()?.parse().ok()?).ok();
        let list = || std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(of);
        let mut all: Vec<_> = uncancellable(|| list().map(|stat| (stat.id, stat.parent)).collect());
        all.sort_by_key(|(id, _)| id.0);
        Self(all)
    }

    pub fn parent(&self, pid: u32) -> Option<u32> {
        self.0.iter().find(|(id, _)| id.0 as u32 == pid).map(|(_, parent)| *parent)
    }

    pub fn children(&self, pid: u32) -> impl Iterator<Item = u32> + use<'_> {
        self.0.iter().filter(move |(_, parent)| *parent == pid).map(|(id, _)| id.0 as u32)
    }
}

/// Whether this process is `pid`, or descends from it.
pub fn descends_from(pid: u32) -> bool {
    std::iter::successors(Some(std::process::id()), |child| Some(stat(*child).ok()?.parent))
        .any(|at| at == pid)
}
