//! UDP sockets with segmentation offload and ICMP errors.

use std::cell::Cell;
use std::ffi::CStr;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::View;
use super::fork::Fd;

/// The socket buffer size to ask for. The kernel gives less unless `net.core.rmem_max` is raised or we are
/// root.
const BUFFER: usize = 4 << 20;
/// A datagram this long is probably part of a bulk transfer.
pub const BULKY: usize = 1200;
/// After this many shorter ones in a row, receive offload is turned off, until the next long one.
const SHORT_STREAK: u32 = 64;

/// The IPv4 address of each interface that has one.
pub fn interfaces() -> io::Result<Vec<(String, Ipv4Addr)>> {
    let (mut list, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: the list is walked as getifaddrs(3) describes it, and then freed.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return Err(io::Error::last_os_error());
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            if entry.ifa_addr.as_ref().is_some_and(|addr| i32::from(addr.sa_family) == libc::AF_INET) {
                let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
                found.push((name, *from_c(&entry.ifa_addr.cast::<libc::sockaddr_in>().read()).ip()));
            }
        }
        libc::freeifaddrs(list);
    }
    Ok(found)
}

/// The MTU of the path to a peer, as far as the kernel knows it. Nothing is sent.
pub fn path_mtu(to: SocketAddrV4) -> io::Result<usize> {
    super::sys::uncancellable(|| {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        socket.connect(to)?;
        Ok(sockopt::ip_mtu(&socket)? as usize)
    })
}

fn from_c(addr: &libc::sockaddr_in) -> SocketAddrV4 {
    SocketAddrV4::new(u32::from_be(addr.sin_addr.s_addr).into(), u16::from_be(addr.sin_port))
}

fn to_c(addr: SocketAddrV4) -> libc::sockaddr_in {
    let sin_addr = libc::in_addr { s_addr: addr.ip().to_bits().to_be() };
    libc::sockaddr_in {
        sin_family: libc::AF_INET as u16,
        sin_port: addr.port().to_be(),
        sin_addr,
        sin_zero: [0; 8],
    }
}

/// What one receive call found.
pub struct Datagrams {
    /// Their sender, or for an error the destination that it is about.
    pub peer: SocketAddrV4,
    pub len: usize,
    /// All but the last are this long.
    pub segment: usize,
    /// For an error: its errno, and the MTU if that was the trouble.
    pub error: (i32, usize),
}

pub struct Socket {
    fd: Fd,
    /// Short datagrams since the last long one.
    streak: Cell<u32>,
    /// The kernel joins packets (GRO). Only `recvmsg`, which is the slower call, says where they end.
    has_gro: Cell<bool>,
    /// The only one that it hears from, but for the moment before it was connected. The kernel then need not say.
    peer: Option<SocketAddrV4>,
}

impl Socket {
    pub fn bind(at: SocketAddrV4) -> io::Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &at)?;
        Ok(socket)
    }

    fn new() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let fd = Fd::open(|| net::socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None))?;
        let socket = Self { fd, streak: 0.into(), has_gro: false.into(), peer: None };
        // Each of these only helps, so a kernel may lack it.
        let _ = sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER));
        let _ = sockopt::set_socket_send_buffer_size_force(&socket, BUFFER)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, BUFFER));
        socket.set(libc::SOL_IP, libc::IP_RECVERR, 1);
        Ok(socket)
    }

    /// Opens a socket that sends to that peer when no other is named, unless descriptors are scarce.
    pub fn connect(from: Ipv4Addr, to: SocketAddrV4) -> io::Result<Self> {
        let socket = Self::bind(SocketAddrV4::new(from, 0))?;
        socket.fd.is_affordable().then_some(()).ok_or(rustix::io::Errno::MFILE)?;
        net::connect(&socket, &to)?;
        // Nothing is ever read from it.
        sockopt::set_socket_recv_buffer_size(&socket, 0)?;
        // Sending is quicker if it never fragments. Should the path shrink, a packet that is too long fails with `EMSGSIZE`.
        if sockopt::ip_mtu(&socket)? >= 1500 {
            socket.set(libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO);
        }
        Ok(socket)
    }

    /// Opens a second socket at this one's address, `at`, which takes all that comes from `peer`, unless descriptors are scarce.
    pub fn share(&self, at: SocketAddrV4, peer: SocketAddrV4) -> io::Result<Self> {
        let socket = Self::new()?;
        socket.fd.is_affordable().then_some(()).ok_or(rustix::io::Errno::MFILE)?;
        let reuse = |is_on| {
            [self, &socket].iter().try_for_each(|socket| sockopt::set_socket_reuseport(socket, is_on))
        };
        let bound = reuse(true).and_then(|()| net::bind(&socket, &at));
        // Or another program could bind the address too.
        reuse(false).and(bound)?;
        net::connect(&socket, &peer)?;
        Ok(Self { peer: Some(peer), ..socket })
    }

    /// For a socket from `share`: leaves its peer's later packets to the first. `at` is their address.
    pub fn turn_away(&self, at: SocketAddrV4) {
        let _ = net::connect(self, &at);
    }

    fn set(&self, level: i32, option: i32, value: i32) {
        // SAFETY: these options take an int.
        unsafe {
            libc::setsockopt(self.as_fd().as_raw_fd(), level, option, std::ptr::from_ref(&value).cast(), 4)
        };
    }

    /// How much may wait to be received. The kernel's figure includes its bookkeeping.
    pub fn capacity(&self) -> usize {
        sockopt::socket_recv_buffer_size(self).unwrap_or(0) / 2
    }

    /// Sends one datagram. This is the quickest way.
    #[inline(always)]
    pub fn send_one(&self, to: Option<SocketAddrV4>, bytes: View) -> io::Result<()> {
        let (fd, to) = (self.as_fd().as_raw_fd(), to.map(to_c));
        let (name, name_len) =
            to.as_ref().map_or((std::ptr::null(), 0), |to| (std::ptr::from_ref(to), size_of_val(to)));
        // SAFETY: the kernel checks both ranges, and only reads them.
        let sent =
            unsafe { libc::syscall(libc::SYS_sendto, fd, bytes.addr(), bytes.len(), 0, name, name_len) };
        if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Sends the bytes of all the slices in one call: as one datagram, or cut into segments.
    #[inline(always)]
    pub fn send(&self, to: Option<SocketAddrV4>, slices: &[View], segment: Option<usize>) -> io::Result<()> {
        let (mut to, mut control) = (to.map(to_c), [0u64; 4]);
        let mut message = header(to.as_mut(), slices.as_ptr().cast_mut().cast(), slices.len(), &mut control);

        // SAFETY: a view is laid out as an iovec, which the kernel checks and only reads, and the
        // control message fits its buffer.
        unsafe {
            let cmsg = libc::CMSG_FIRSTHDR(&message);
            ((*cmsg).cmsg_level, (*cmsg).cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
            (*cmsg).cmsg_len = libc::CMSG_LEN(2) as _;
            libc::CMSG_DATA(cmsg).cast::<u16>().write(segment.unwrap_or(0) as u16);
            message.msg_controllen = if segment.is_some() { libc::CMSG_SPACE(2) as _ } else { 0 };
            self.call(libc::SYS_sendmsg, &mut message, 0).map(drop)
        }
    }

    /// Not through libc's wrappers, where a thread could be cancelled inside our locks.
    ///
    /// # Safety
    /// The header points at buffers that suit the call.
    #[inline(always)]
    unsafe fn call(&self, number: libc::c_long, message: &mut libc::msghdr, flags: i32) -> io::Result<usize> {
        // SAFETY: the caller's promise.
        let result =
            unsafe { libc::syscall(number, self.as_fd().as_raw_fd(), std::ptr::from_mut(message), flags) };
        usize::try_from(result).map_err(|_| io::Error::last_os_error())
    }

    #[inline(always)]
    pub fn receive(&self, into: &mut [u8]) -> io::Result<Datagrams> {
        let found = if self.has_gro.get() { self.receive_with(into, 0) } else { self.receive_one(into) };
        match &found {
            Ok(found) if found.len < BULKY => self.streak.set(self.streak.get().saturating_add(1)),
            Ok(_) => self.set_offload(true),
            Err(_) if self.has_gro.get() && self.streak.get() >= SHORT_STREAK => {
                self.set_offload(false);
                // With the offload off, the kernel no longer says where the packets end that it has joined already.
                // A run that it is queuing at this very moment is still missed, and is then dropped as malformed.
                self.set_offload(rustix::io::ioctl_fionread(self) != Ok(0));
            }
            Err(_) => {}
        }
        found
    }

    fn set_offload(&self, is_on: bool) {
        self.streak.set(0);
        if self.has_gro.replace(is_on) != is_on {
            self.set(libc::SOL_UDP, libc::UDP_GRO, is_on.into());
        }
    }

    #[inline(always)]
    fn receive_one(&self, into: &mut [u8]) -> io::Result<Datagrams> {
        let (fd, mut peer) = (self.as_fd().as_raw_fd(), to_c(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0)));
        let mut peer_len = size_of_val(&peer) as libc::socklen_t;
        let name = if self.peer.is_some() { std::ptr::null_mut() } else { &raw mut peer };
        // SAFETY: each buffer is live, and comes with its length.
        let len = unsafe {
            libc::syscall(libc::SYS_recvfrom, fd, into.as_mut_ptr(), into.len(), 0, name, &raw mut peer_len)
        };
        let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
        Ok(Datagrams { peer: self.peer.unwrap_or(from_c(&peer)), len, segment: len, error: (0, 0) })
    }

    /// The next error that the network reported, with the start of the datagram that caused it.
    pub fn receive_error(&self, into: &mut [u8]) -> io::Result<Datagrams> {
        self.receive_with(into, libc::MSG_ERRQUEUE)
    }

    #[inline(always)]
    fn receive_with(&self, into: &mut [u8], flags: i32) -> io::Result<Datagrams> {
        let (mut peer, mut control) = (to_c(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0)), [0u64; 12]);
        let mut iov = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let mut message = header(Some(&mut peer), &raw mut iov, 1, &mut control);
        // SAFETY: the header points at live buffers, and each control message is read as its type says.
        unsafe {
            let len = self.call(libc::SYS_recvmsg, &mut message, flags)?;
            let mut found = Datagrams { peer: from_c(&peer), len, segment: len, error: (0, 0) };
            let mut cmsg = libc::CMSG_FIRSTHDR(&message);
            while !cmsg.is_null() {
                let data = libc::CMSG_DATA(cmsg);
                match ((*cmsg).cmsg_level, (*cmsg).cmsg_type) {
                    (libc::SOL_UDP, libc::UDP_GRO) => found.segment = data.cast::<i32>().read() as usize,
                    (libc::SOL_IP, libc::IP_RECVERR) => {
                        let error = data.cast::<libc::sock_extended_err>().read();
                        found.error = (error.ee_errno as i32, error.ee_info as usize);
                    }
                    _ => {}
                }
                cmsg = libc::CMSG_NXTHDR(&message, cmsg);
            }
            Ok(found)
        }
    }
}

fn header(
    peer: Option<&mut libc::sockaddr_in>,
    iov: *mut libc::iovec,
    count: usize,
    control: &mut [u64],
) -> libc::msghdr {
    // SAFETY: all zeros is an empty header.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    if let Some(peer) = peer {
        (message.msg_name, message.msg_namelen) = (std::ptr::from_mut(peer).cast(), size_of_val(peer) as _);
    }
    (message.msg_iov, message.msg_iovlen) = (iov, count as _);
    (message.msg_control, message.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(control) as _);
    message
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, SocketAddrV4};

    use super::{BULKY, SHORT_STREAK, Socket, net};

    #[test]
    fn packets_keep_their_bounds_as_the_offload_comes_and_goes() {
        let socket = Socket::bind(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
        let (at, mut buffer) = (net::getsockname(&socket).unwrap().try_into().unwrap(), vec![0; 1 << 16]);
        // Sends runs of three packets of these lengths, and gives how many calls it takes to receive them all.
        let mut calls = |lengths: &[usize]| {
            lengths
                .iter()
                .for_each(|len| socket.send(Some(at), &[vec![7; 3 * len][..].into()], Some(*len)).unwrap());
            let found = Vec::from_iter(std::iter::from_fn(|| socket.receive(&mut buffer).ok()));
            let packets = found.iter().flat_map(|found| vec![found.segment; found.len / found.segment]);
            assert!(
                packets.eq(lengths.iter().flat_map(|len| [*len; 3]))
                    && found.iter().all(|found| found.peer == at)
            );
            found.len()
        };
        let streak = [10; SHORT_STREAK as usize];
        for _ in 0..2 {
            assert_eq!(calls(&[BULKY]), 3);
            assert_eq!(calls(&[&streak[..], &[20, BULKY]].concat()), streak.len() + 2);
            assert_eq!(calls(&streak), streak.len());
            assert_eq!(calls(&[10]), 3);
        }
    }
}
