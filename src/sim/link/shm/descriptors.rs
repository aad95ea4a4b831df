//! Keeping a process's descriptors in proportion to its peer processes, and not to its lanes.
//!
//! Only the first lane from one process to another keeps its socket. A later one closes it once the lane has
//! been accepted. Its ends then wake each other by connecting, and hear of a death through a pidfd that all such
//! lanes share.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::socket::Socket;
use crate::os::fork::{Fd, PerProcess, descriptor_limit};
use crate::os::signal::wait_readable;
use crate::os::valgrind;

/// A lane that has waited this long to be accepted no longer holds others back, since its peer may be stopped.
const LONGEST_ACCEPT: Duration = Duration::from_secs(1);
/// How long no lane is passed after the kernel has refused one.
const PAUSE: Duration = Duration::from_millis(5);

static STATE: PerProcess<Mutex<State>> = PerProcess::new();

#[derive(Default)]
struct State {
    /// By PID: a reference for each lane to that process.
    lanes: BTreeMap<i32, Weak<()>>,
    pidfds: BTreeMap<i32, Weak<Pidfd>>,
    /// Sockets that are to close once their lanes have been accepted, and when each was opened.
    unaccepted: VecDeque<(Instant, Weak<()>)>,
    paused_until: Option<Instant>,
}

/// Readable once its process has ended.
pub struct Pidfd(Fd);

impl Pidfd {
    /// For the process at the other end of a socket. `None` if the system gives none.
    pub fn of(socket: &Socket) -> Option<Arc<Self>> {
        // Valgrind warns of the call.
        let pid = Pid::from_raw(socket.pid).filter(|_| !valgrind::is_running())?;
        let pidfds = &mut STATE.get().lock().pidfds;
        pidfds.retain(|_, pidfd| pidfd.strong_count() > 0);
        let pidfd = match pidfds.get(&socket.pid).and_then(Weak::upgrade) {
            Some(pidfd) if !pidfd.has_ended() => pidfd,
            _ => Arc::new(Self(Fd::open(|| pidfd_open(pid, PidfdFlags::empty())).ok()?)),
        };
        pidfds.insert(socket.pid, Arc::downgrade(&pidfd));
        // While the socket is open, its PID has not gone to another process.
        (!socket.is_closed()).then_some(pidfd)
    }

    pub fn has_ended(&self) -> bool {
        wait_readable(self.as_fd(), Some(Instant::now()))
    }
}

impl AsFd for Pidfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Counts something for as long as it lives.
pub type Count = Arc<()>;

/// Counts a lane to a process, and says whether it is the only one.
pub fn count_lane(pid: i32) -> (Count, bool) {
    let lanes = &mut STATE.get().lock().lanes;
    lanes.retain(|_, count| count.strong_count() > 0);
    let known = lanes.get(&pid).and_then(Weak::upgrade);
    let (is_first, count) = (known.is_none(), known.unwrap_or_default());
    lanes.insert(pid, Arc::downgrade(&count));
    (count, is_first)
}

/// Counts a socket that is to close once its lane has been accepted.
pub fn count_unaccepted() -> Count {
    let count = Count::default();
    STATE.get().lock().unaccepted.push_back((Instant::now(), Arc::downgrade(&count)));
    count
}

/// False while a new lane has to wait for peers to accept earlier ones.
pub fn may_connect() -> bool {
    let (State { unaccepted, paused_until, .. }, now) = (&mut *STATE.get().lock(), Instant::now());
    unaccepted.retain(|(since, count)| count.strong_count() > 0 && now < *since + LONGEST_ACCEPT);
    paused_until.is_none_or(|until| until <= now)
        && (unaccepted.is_empty() || unaccepted.len() < descriptor_limit() / 8)
}

/// Call after `ETOOMANYREFS`: the user's processes together have as many descriptors in flight as one may have open.
pub fn pause() {
    STATE.get().lock().paused_until = Some(Instant::now() + PAUSE);
}
