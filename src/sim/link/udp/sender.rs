//! Sending a port's packets through its socket, and coping with the kernel's errors.

use std::net::{Ipv4Addr, SocketAddrV4};

use super::network;
use super::outbox::{Run, Wire};
use crate::os::udp::Socket;
use crate::sim::host::{Counter, Counters};

/// After this many calls in a row to one peer, that peer gets a connected socket.
const STREAK: u32 = 64;

pub struct Sender {
    pub socket: Socket,
    /// The socket may have errors queued.
    pub has_errors: bool,
    /// The MTU on the way to this peer may have shrunk.
    pub shrunk: Option<SocketAddrV4>,
    /// A second socket, for sending only. Being connected, it spares the kernel a route lookup for each call.
    connected: Option<(SocketAddrV4, Socket)>,
    streak: (SocketAddrV4, u32),
    offload: bool,
    counters: Counters,
    ip: Ipv4Addr,
}

impl Sender {
    pub fn new(socket: Socket, ip: Ipv4Addr, counters: Counters) -> Self {
        Self {
            socket,
            has_errors: false,
            shrunk: None,
            connected: None,
            streak: (SocketAddrV4::new(ip, 0), 0),
            offload: true,
            counters,
            ip,
        }
    }

    #[inline(always)]
    fn try_send(&mut self, to: SocketAddrV4, run: Run) -> bool {
        let connected = self.connected.as_ref().filter(|(peer, _)| *peer == to).map(|(_, socket)| socket);
        let sent = network::send(connected.unwrap_or(&self.socket), connected.is_none().then_some(to), run);
        if sent
            .as_ref()
            .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EMSGSIZE | libc::EINVAL)))
        {
            self.shrunk = Some(to);
        }
        self.streak = (to, if self.streak.0 == to { self.streak.1.saturating_add(1) } else { 1 });
        if self.streak.1 == STREAK && connected.is_none() {
            self.connected = Socket::connect(self.ip, to).ok().map(|socket| (to, socket));
        }
        sent.is_ok()
    }

    /// Retries a failed call, since an ICMP error about an earlier packet fails the next call once.
    #[cold]
    fn send_again(&mut self, to: SocketAddrV4, run: Run) {
        if self.offload || run.is_one_packet() {
            // Only the port's own socket says which packet an error is about.
            (self.has_errors, self.connected, self.streak.1) = (true, None, 0);
            let send = || network::send(&self.socket, Some(to), run);
            match send().or_else(|_| send()).map_err(|error| error.raw_os_error()) {
                _ if run.is_one_packet() => return,
                // The kernel or the interface cannot segment.
                Err(Some(libc::EIO | libc::ENOPROTOOPT)) => self.offload = false,
                // The path's MTU has shrunk, and only single packets are fragmented.
                Err(Some(libc::EINVAL | libc::EMSGSIZE)) => {}
                _ => return,
            }
        }
        run.each_packet(|packet| self.send(to, packet));
    }
}

impl Wire for Sender {
    /// What cannot be sent is as good as lost on the way.
    #[inline(always)]
    fn send(&mut self, to: SocketAddrV4, run: Run) {
        if !((self.offload || run.is_one_packet()) && self.try_send(to, run)) {
            self.send_again(to, run);
        }
    }

    fn mtu(&mut self, to: SocketAddrV4) -> usize {
        self.socket.mtu(to)
    }

    fn count(&mut self, counter: Counter, amount: usize) {
        self.counters.add(counter, amount);
    }
}
