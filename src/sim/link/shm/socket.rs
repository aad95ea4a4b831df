//! How two queue pairs connect: through an abstract Unix socket named after the receiver.
//!
//! Binding the name allots the QP number, and the kernel frees it. The sender connects and passes
//! its lane. From then on the socket carries wake-ups, and its hang-up is the news of a death, unless it is closed
//! to save `descriptors`.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::error::{Context, Result};
use crate::logging::error_once;
use crate::os::fork::Fd;
use crate::os::sys;
use crate::sim::work::Gid;

/// The version of the hello and of the lane's layout. It stays the hello's first word in every version.
pub const VERSION: u32 = 4;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Hello {
    pub version: u32,
    pub qpn: u16,
    pub is_ud: u8,
    /// The sender can do without the socket.
    pub may_close: u8,
    pub gid: Gid,
    pub qkey: u32,
    pub dest_qkey: u32,
    pub salt: u64,
}

fn name(device_name: &str, qpn: u16) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("softefa/{device_name}/qp{qpn}").as_bytes())
}

fn new_socket() -> rustix::io::Result<Fd> {
    Fd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
}

/// A queue pair's listening socket.
pub struct Listener {
    fd: Fd,
    pub qpn: u16,
}

impl Listener {
    /// Takes the lowest free number from `first` on, of the device's `max_qp`.
    pub fn open(device_name: &str, first: u16, max_qp: usize) -> Result<Self> {
        let doing = "cannot make a queue pair's socket";
        let fd = new_socket().context(doing)?;
        for qpn in first..max_qp as u16 {
            match name(device_name, qpn).and_then(|name| net::bind(&fd, &name)) {
                Err(Errno::ADDRINUSE) => {}
                bound => {
                    return bound
                        .and_then(|()| net::listen(&fd, i32::MAX))
                        .map(|()| Self { fd, qpn })
                        .context(doing);
                }
            }
        }
        let error = err!(libc::ENOMEM, "all {max_qp} queue pairs of {device_name} are in use on this host");
        error_once!(
            "{error}. Each endpoint takes one: `softefa qps` shows whose they are. Open fewer, \
             spread them over more devices with FI_SOFTEFA_DEVICES, or give each job a network namespace"
        );
        Err(error)
    }

    /// The next connection from our own user, if any.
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

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A connection to a process of our own user.
pub struct Socket {
    fd: Fd,
    /// 0 if the process is outside our PID namespace.
    pub pid: i32,
    pub hung_up: bool,
}

impl Socket {
    fn new(fd: Fd) -> Result<Self> {
        let peer = sys::peer_credentials(fd.as_fd()).context("cannot identify the peer")?;
        let ours = peer.uid == rustix::process::geteuid().as_raw();
        ensure!(ours, libc::EACCES, "its process belongs to another user ({})", peer.uid);
        Ok(Self { fd, pid: peer.pid, hung_up: false })
    }

    pub fn connect(device_name: &str, qpn: u16) -> Result<Self> {
        let connect = || new_socket().and_then(|fd| net::connect(&fd, &name(device_name, qpn)?).map(|()| fd));
        Self::new(connect().context("cannot connect")?)
    }

    pub fn send_hello(&self, hello: &Hello, lane: BorrowedFd) -> Result<()> {
        let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [lane]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let sent =
            net::sendmsg(&self.fd, &[IoSlice::new(hello.as_bytes())], &mut control, SendFlags::NOSIGNAL);
        sent.map(drop).context("cannot pass the lane")
    }

    /// The peer's hello and lane, or `EAGAIN` if they have not come yet. After `EMFILE` they
    /// are still there.
    pub fn receive_hello(&self, lane_bytes: usize) -> Result<(Hello, Fd)> {
        let mut hello = Hello::new_zeroed();
        let file = Fd::open(|| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let into = &mut [IoSliceMut::new(hello.as_mut_bytes())];
            // Taking it with no descriptor free would lose the lane, and the sends in it.
            let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::PEEK;
            let got = net::recvmsg(&self.fd, into, &mut control, flags).context("no hello")?;
            ensure!(got.bytes > 0, libc::ECONNRESET, "it left without a hello");
            let theirs = hello.version;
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
        net::recv(&self.fd, &mut [0], RecvFlags::empty()).context("no hello")?;
        ensure!(
            sys::is_sealed(file.as_fd(), lane_bytes),
            libc::EPROTO,
            "its lane is not a sealed file of the right size"
        );
        Ok((hello, file))
    }

    /// False if the other end has closed.
    pub fn wake_peer(&self) -> bool {
        // A full socket holds a wake-up already.
        matches!(net::send(&self.fd, &[0], SendFlags::NOSIGNAL), Ok(_) | Err(Errno::AGAIN))
    }

    /// Makes a queue pair run, in whichever process has it, by connecting to it.
    pub fn wake(device_name: &str, qpn: u16) {
        let Ok(name) = name(device_name, qpn) else { return };
        match new_socket() {
            Ok(fd) => drop(net::connect(&fd, &name)),
            // Without the wake-up, the peer would sleep for ever.
            Err(_) => drop(sys::with_own_descriptors(move || {
                net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
                    .and_then(|fd| net::connect(fd, &name))
            })),
        }
    }

    /// Swallows wake-ups, and notes a hang-up.
    pub fn drain(&mut self) {
        for _ in 0..64 {
            match net::recv(&self.fd, &mut [0], RecvFlags::empty()) {
                Ok((_, 1..)) => continue,
                Err(Errno::AGAIN | Errno::INTR) => {}
                _ => self.hung_up = true,
            }
            return;
        }
        // A hang-up behind so many wake-ups will not be announced again.
        self.hung_up |= self.is_closed();
    }

    pub fn is_closed(&self) -> bool {
        let mut hang_up = [PollFd::new(&self.fd, PollFlags::empty())];
        rustix::io::retry_on_intr(|| poll(&mut hang_up, Some(&Timespec::default())))
            .is_ok_and(|ready| ready > 0)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::{AddressFamily, FLAGS, Fd, Socket, SocketType, net};

    #[test]
    fn a_hang_up_is_seen_behind_many_wakeups() {
        let (near, far) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).unwrap();
        let [mut near, far] =
            [near, far].map(|fd| Socket::new(Fd::open(|| Ok::<_, ()>(fd)).unwrap()).unwrap());
        assert!((0..200).all(|_| far.wake_peer()));
        near.drain();
        assert!(!near.hung_up);
        drop(far);
        near.drain();
        assert!(near.hung_up);
    }
}
