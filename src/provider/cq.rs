//! The entries of completion queues, in libfabric's terms.

use super::abi::constants::FI_ENORX;
use super::abi::structs::fi_cq_tagged_entry;
use super::av::RawAddr;
use crate::efa::{Addr, Status};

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
    /// A failure that the provider found, with no status from the adapter.
    pub fn plain(err: i32) -> Self {
        Self { err, status: Status::Ok, olen: 0, peer: None }
    }

    /// `None` for success.
    #[inline(always)]
    pub fn of(status: Status, peer: Addr) -> Option<Self> {
        use Status::{
            BadAddress, BadDestQpn, BadResponse, FeatureMismatch, Flushed, InvalidAh, InvalidLkey,
            LocalBadLength, Ok, QpInternalError, RemoteAbort, RemoteBadLength, Rnr, UnknownPeer, Unreachable,
            Unresponsive, UnsupportedOp,
        };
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

/// The program's array, while it reads a CQ.
pub trait Reader {
    fn has_room(&self) -> bool;
    fn put(&mut self, completion: Completion);
}

/// A CQ's entry. Failures are rare, so they are boxed to keep it small.
pub type Entry = (Completion, Option<Box<Failure>>);

/// The end of an operation, on its way to a CQ and a counter.
#[derive(Clone, Copy)]
pub struct Report {
    pub completion: Completion,
    pub failure: Option<Failure>,
    pub qpn: u16,
    pub cq: Option<usize>,
    pub cntr: Option<usize>,
}
