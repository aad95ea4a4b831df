//! Completion queues. They grow as needed, so a small one loses nothing.

use std::collections::VecDeque;
use std::ffi::CString;
use std::sync::Arc;

use super::abi::*;
use super::av::RawAddr;
use super::wait::Wake;
use crate::efa::{Addr, Quota, Status};
use crate::error::Result;

pub const DEFAULT_SIZE: usize = 8192;

/// Why an operation failed.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub err: i32,
    pub status: Status,
    /// Bytes that did not fit.
    pub olen: usize,
    pub peer: Option<Addr>,
}

impl Failure {
    /// One that the adapter had no part in.
    pub fn plain(err: i32) -> Self {
        Self { err, status: Status::Ok, olen: 0, peer: None }
    }

    /// `None` for success.
    #[inline(always)]
    pub fn of(status: Status, peer: Addr) -> Option<Self> {
        use Status::*;
        let err = match status {
            Ok => return None,
            Flushed => libc::ECANCELED,
            QpInternalError | UnsupportedOp | InvalidAh | InvalidLkey | BadAddress | FeatureMismatch => {
                libc::EINVAL
            }
            LocalBadLength | RemoteBadLength => libc::EMSGSIZE,
            RemoteAbort | Unresponsive => libc::ECONNABORTED,
            BadDestQpn | UnknownPeer => libc::ENOTCONN,
            Rnr => FI_ENORX,
            BadResponse => libc::EREMOTEIO,
            Unreachable => libc::EHOSTUNREACH,
        };
        Some(Self { err, status, olen: 0, peer: Some(peer) })
    }

    /// For `err_data`. Empty where the errno says it all.
    pub fn words(&self) -> String {
        match self.peer {
            Some(peer) if !self.status.is_ok() => format!("{} (peer {})", self.status, RawAddr::from(peer)),
            _ => String::new(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Completion {
    pub entry: fi_cq_tagged_entry,
    pub src: u64,
}

pub struct Cq {
    /// Successes and failures in one order.
    queue: Vec<Completion>,
    /// How many of them have been read.
    head: usize,
    /// Each with its place in that order, counted from the CQ's start.
    failures: VecDeque<(u64, Failure)>,
    taken: u64,
    /// What the program asked for, and hardware would hold it to.
    pub size: usize,
    pub wake: Arc<Wake>,
    pub eps: Vec<usize>,
    /// What the last error entry's `err_data` points at, if the program gave no buffer.
    pub err_data: CString,
    _quota: Quota,
}

impl Cq {
    pub fn new(size: usize, wake: Arc<Wake>, _quota: Quota) -> Self {
        Self {
            queue: Vec::new(),
            head: 0,
            failures: VecDeque::new(),
            taken: 0,
            size,
            wake,
            eps: Vec::new(),
            err_data: CString::default(),
            _quota,
        }
    }

    #[inline(always)]
    pub fn push(&mut self, completion: Completion, failure: Option<Failure>) {
        if let Some(failure) = failure {
            self.failures.push_back((self.taken + self.len() as u64, failure));
        }
        self.queue.push(completion);
        self.wake.ring();
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.queue.len() - self.head
    }

    /// Hands over up to `most` successes, and gives what `fi_cq_read` returns.
    #[inline(always)]
    pub fn read(&mut self, most: usize, mut take: impl FnMut(usize, &Completion)) -> isize {
        let before_failure = self.failures.front().map_or(self.len(), |(at, _)| (at - self.taken) as usize);
        if before_failure == 0 {
            return -if self.len() == 0 { libc::EAGAIN } else { FI_EAVAIL } as isize;
        }
        let count = before_failure.min(most);
        self.queue[self.head..][..count]
            .iter()
            .enumerate()
            .for_each(|(index, completion)| take(index, completion));
        self.advance(count);
        count as isize
    }

    #[inline(always)]
    fn advance(&mut self, count: usize) {
        (self.head, self.taken) = (self.head + count, self.taken + count as u64);
        if self.head == self.queue.len() {
            self.queue.clear();
            self.head = 0;
        } else if self.head > DEFAULT_SIZE.max(self.len()) {
            self.queue.drain(..std::mem::take(&mut self.head));
        }
    }

    pub fn read_failure(&mut self) -> Result<(Completion, Failure)> {
        let failure = self.failures.pop_front_if(|(at, _)| *at == self.taken);
        let (_, failure) = failure.ok_or_else(|| err!(libc::EAGAIN, "no error is waiting"))?;
        let completion = self.queue[self.head];
        self.advance(1);
        Ok((completion, failure))
    }
}
