//! How two queue pairs meet: through an abstract Unix socket named after the receiver.
//!
//! Binding the name allots the QP number, and the kernel frees it. The sender connects and passes
//! its lane. From then on the socket is a doorbell, and its hang-up is the news of a death.

use std::cell::Cell;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::LANE_BYTES;
use crate::error::{Context, Result};
use crate::os::Span;
use crate::os::fork::Fd;
use crate::os::sys::{self, Far, Flow};
use crate::sim::{Gid, limits};

/// Of the greeting and the lane's layout. It stays the greeting's first word in every version.
pub const VERSION: u32 = 1;
/// No process ends, is reaped and has its PID given to another this soon.
const STILL_THEIRS: Duration = Duration::from_micros(20);
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Greeting {
    pub version: u32,
    pub qpn: u16,
    pub is_ud: u16,
    pub gid: Gid,
    pub qkey: u32,
    pub dest_qkey: u32,
    pub salt: u64,
    /// Where the sender mapped the lane, or 0 if it allows no cross-memory attach.
    pub map: u64,
}

fn name(device: u8, qpn: u16) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("softefa/efa_{device}/qp{qpn}").as_bytes())
}

fn new_socket() -> rustix::io::Result<Fd> {
    Fd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
}

/// Sealed, so that the peer cannot shrink it under our mapping.
pub fn new_lane_file() -> Result<Fd> {
    let make = || {
        let file =
            Fd::open(|| fs::memfd_create("softefa-lane", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
        fs::ftruncate(&file, LANE_BYTES as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).map(|()| file)
    };
    make().context("cannot make a lane")
}

/// A queue pair's listening socket.
pub struct Door {
    fd: Fd,
    pub qpn: u16,
}

impl Door {
    /// Takes the lowest free number from `first` on.
    pub fn open(device: u8, first: u16) -> Result<Self> {
        let doing = "cannot make a queue pair's socket";
        let fd = new_socket().context(doing)?;
        for qpn in first..limits::MAX_QP as u16 {
            match name(device, qpn).and_then(|name| net::bind(&fd, &name)) {
                Err(Errno::ADDRINUSE) => {}
                bound => {
                    return bound
                        .and_then(|()| net::listen(&fd, i32::MAX))
                        .map(|()| Self { fd, qpn })
                        .context(doing);
                }
            }
        }
        Err(err!(libc::ENOMEM, "all {} queue pairs of efa_{device} are in use on this host", limits::MAX_QP))
    }

    /// The next caller of our own user, if any.
    pub fn accept(&self) -> Result<Option<Socket>> {
        loop {
            match Fd::open(|| net::accept_with(&self.fd, FLAGS)) {
                Err(Errno::AGAIN) => return Ok(None),
                accepted => match Socket::new(accepted.context("cannot accept a peer")?) {
                    Ok(socket) => return Ok(Some(socket)),
                    Err(error) => log::warn!("turned a peer away: {error}"),
                },
            }
        }
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A connection to a process of our own user.
pub struct Socket {
    fd: Fd,
    pid: i32,
    pub hung_up: bool,
    seen_open: Cell<Option<Instant>>,
}

impl Socket {
    fn new(fd: Fd) -> Result<Self> {
        let peer = sys::peer_credentials(fd.as_fd()).context("cannot identify the peer")?;
        let ours = peer.uid == rustix::process::geteuid().as_raw();
        ensure!(ours, libc::EACCES, "its process belongs to another user ({})", peer.uid);
        Ok(Self { fd, pid: peer.pid, hung_up: false, seen_open: Cell::new(None) })
    }

    pub fn connect(device: u8, qpn: u16) -> Result<Self> {
        let connect = || new_socket().and_then(|fd| net::connect(&fd, &name(device, qpn)?).map(|()| fd));
        Self::new(connect().context("cannot connect")?)
    }

    pub fn greet(&self, greeting: &Greeting, lane: BorrowedFd) -> Result<()> {
        let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [lane]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let sent =
            net::sendmsg(&self.fd, &[IoSlice::new(greeting.as_bytes())], &mut control, SendFlags::NOSIGNAL);
        sent.map(drop).context("cannot pass the lane")
    }

    /// The caller's greeting and lane, or `EAGAIN` if they have not come yet. After `EMFILE` they
    /// are still there.
    pub fn greeting(&self) -> Result<(Greeting, Fd)> {
        let mut greeting = Greeting::new_zeroed();
        let file = Fd::open(|| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let into = &mut [IoSliceMut::new(greeting.as_mut_bytes())];
            // Taking it with no descriptor free would lose the lane, and the sends in it.
            let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::PEEK;
            let got = net::recvmsg(&self.fd, into, &mut control, flags).context("no greeting")?;
            ensure!(got.bytes > 0, libc::ECONNRESET, "it left without a greeting");
            let theirs = greeting.version;
            ensure!(
                theirs == VERSION,
                libc::EPROTO,
                "it speaks link version {theirs}, and this softefa version {VERSION}"
            );
            let file = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            let truncated = got.flags.contains(net::ReturnFlags::CTRUNC);
            file.ok_or(if truncated { Errno::MFILE } else { Errno::PROTO })
                .context("cannot take a peer's lane")
        })?;
        net::recv(&self.fd, &mut [0], RecvFlags::empty()).context("no greeting")?;
        let sealed = fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let whole = sealed && fs::fstat(&file).is_ok_and(|stat| stat.st_size == LANE_BYTES as i64);
        ensure!(whole, libc::EPROTO, "its lane is not a sealed file of the right size");
        Ok((greeting, file))
    }

    pub fn ring(&self) {
        // A full socket has been rung already.
        let _ = net::send(&self.fd, &[0], SendFlags::NOSIGNAL);
    }

    /// Swallows rings, and notes a hang-up.
    pub fn drain(&mut self) {
        for _ in 0..64 {
            match net::recv(&self.fd, &mut [0], RecvFlags::empty()) {
                Ok((_, 1..)) => continue,
                Err(Errno::AGAIN | Errno::INTR) => {}
                _ => self.hung_up = true,
            }
            return;
        }
        // A hang-up behind so many rings will not be announced again.
        self.hung_up |= self.is_closed().unwrap_or(false);
    }

    fn is_closed(&self) -> io::Result<bool> {
        let mut hang_up = [PollFd::new(&self.fd, PollFlags::empty())];
        Ok(rustix::io::retry_on_intr(|| poll(&mut hang_up, Some(&Timespec::default())))? != 0)
    }

    /// The peer's PID, unless it has died, when that may be another's.
    fn pid(&self) -> io::Result<i32> {
        let now = Instant::now();
        if self.seen_open.get().is_none_or(|at| now > at + STILL_THEIRS) {
            if self.is_closed()? {
                return Err(Errno::SRCH.into());
            }
            self.seen_open.set(Some(now));
        }
        Ok(self.pid)
    }

    /// Cross-memory attach with the peer.
    pub fn copy(&self, span: Span, flow: Flow, theirs: u64) -> io::Result<()> {
        sys::copy_process(span, flow, self.pid()?, theirs)
    }

    /// As `copy`, for several ranges. False unless all of it moved.
    pub fn copy_vectored(&self, near: &[Span], flow: Flow, far: &[Far]) -> bool {
        self.pid().is_ok_and(|pid| sys::copy_process_vectored(near, flow, pid, far))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hang_up_is_seen_behind_many_rings() {
        let (near, far) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).unwrap();
        let [mut near, far] =
            [near, far].map(|fd| Socket::new(Fd::open(|| Ok::<_, ()>(fd)).unwrap()).unwrap());
        (0..200).for_each(|_| far.ring());
        near.drain();
        assert!(!near.hung_up);
        drop(far);
        near.drain();
        assert!(near.hung_up);
    }
}
