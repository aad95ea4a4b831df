//! Counting the queue pairs of one job that carry traffic, for whoever started it.
//!
//! Each sends a datagram, on first contact with a peer, to an abstract socket that is named after the job. So the
//! count takes no file, and is not lost when a process is killed.

use std::hash::BuildHasher;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::os::fork::Fd;

fn socket(job: &str) -> Result<(Fd, SocketAddrUnix), Errno> {
    let (user, job) = (rustix::process::geteuid().as_raw(), rustc_hash::FxBuildHasher.hash_one(job));
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok((
        Fd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None))?,
        SocketAddrUnix::new_abstract_name(format!("softefa/user{user}/job{job:016x}").as_bytes())?,
    ))
}

pub fn report_traffic(job: &str) {
    if !job.is_empty() {
        let _ = socket(job).and_then(|(socket, name)| net::sendto(socket, &[0], SendFlags::NOSIGNAL, &name));
    }
}

/// Readable once the job has carried traffic in this network namespace.
pub struct JobTraffic(Fd);

impl JobTraffic {
    /// `None` if another process is counting for a job of that name.
    pub fn count(job: &str) -> Option<Self> {
        socket(job).and_then(|(socket, name)| net::bind(&socket, &name).map(|()| Self(socket))).ok()
    }

    pub fn has_any(&self) -> bool {
        net::recv(&self.0, &mut [0], RecvFlags::PEEK).is_ok()
    }
}

impl AsFd for JobTraffic {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
