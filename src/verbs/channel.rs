//! Completion channels. An event is a CQ's address in a pipe, since programs may read the descriptor themselves.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{self, Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::error::{Context, Result};
use crate::os::fork::Fd;

pub struct Channel {
    /// The program's end, which blocks unless the program says otherwise.
    theirs: Fd,
    /// It writes, and reads too, and never blocks.
    ours: Fd,
    /// How many events each CQ has had.
    sent: Mutex<BTreeMap<usize, u32>>,
}

impl Channel {
    pub fn new() -> Result<Arc<Self>> {
        let theirs = Fd::open(|| pipe_with(PipeFlags::CLOEXEC).map(|(reader, _)| reader))
            .context("cannot make a pipe")?;
        let path = format!("/proc/thread-self/fd/{}", theirs.as_fd().as_raw_fd());
        let ours =
            Fd::open(|| fs::open(path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()));
        Ok(Arc::new(Self { theirs, ours: ours.context("cannot open a pipe")?, sent: Mutex::default() }))
    }

    pub fn send(&self, cq: usize) {
        let mut sent = self.sent.lock();
        if rustix::io::write(&self.ours, &cq.to_ne_bytes()).is_ok() {
            let count = sent.entry(cq).or_default();
            *count = count.wrapping_add(1);
        }
    }

    /// Takes back a CQ's unread events, and gives how many the program has read.
    pub fn withdraw(&self, cq: usize) -> u32 {
        let (mut sent, mut unread) = (self.sent.lock(), vec![0; 1 << 16]);
        let len = rustix::io::read(&self.ours, &mut unread[..]).unwrap_or(0);
        let (its, others): (Vec<[u8; 8]>, Vec<_>) =
            unread[..len].as_chunks().0.iter().partition(|event| **event == cq.to_ne_bytes());
        let _ = rustix::io::write(&self.ours, others.as_flattened());
        sent.remove(&cq).unwrap_or(0).wrapping_sub(its.len() as u32)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.theirs.as_fd()
    }
}
