//! The one epoll that watches all the descriptors of a queue pair.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::epoll;

use crate::error::{Context, Result};
use crate::os::fork::Fd;
use crate::os::sys;

/// What a descriptor is for.
#[derive(Clone, Copy)]
pub enum Source {
    Listener,
    /// A connection whose lane has not arrived yet.
    Pending(usize),
    /// A lane from a peer.
    Inbound(usize),
    /// A lane to a peer, by its route's index.
    Outbound(usize),
    Udp,
    Timer,
    /// The pidfd of a process at the other end of lanes.
    Exit,
}

pub struct Poller(Fd);

impl Poller {
    pub fn new() -> Result<Self> {
        Fd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC)).map(Self).context("cannot make an epoll")
    }

    /// Edge-triggered, so that a socket we cannot serve yet does not spin the service thread.
    pub fn watch(&self, fd: impl AsFd, source: Source) -> Result<()> {
        let (kind, index) = match source {
            Source::Listener => (0, 0),
            Source::Pending(index) => (1, index),
            Source::Inbound(index) => (2, index),
            Source::Outbound(index) => (3, index),
            Source::Udp => (4, 0),
            Source::Timer => (5, 0),
            Source::Exit => (6, 0),
        };
        let data = epoll::EventData::new_u64((index as u64) << 8 | kind);
        epoll::add(&self.0, fd, data, epoll::EventFlags::IN | epoll::EventFlags::ET)
            .context("cannot watch a socket")
    }

    /// Closing is not enough: a child between `vfork` and `exec` may hold the socket open.
    pub fn unwatch(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Some of the descriptors that have become ready. Ask until there are none.
    pub fn ready(&self) -> impl ExactSizeIterator<Item = Source> + use<> {
        sys::ready(self.0.as_fd()).map(|data| match (data as u8, (data >> 8) as usize) {
            (0, _) => Source::Listener,
            (1, index) => Source::Pending(index),
            (2, index) => Source::Inbound(index),
            (3, index) => Source::Outbound(index),
            (4, _) => Source::Udp,
            (5, _) => Source::Timer,
            _ => Source::Exit,
        })
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
