//! Receiving a port's packets, through a second socket while they all come from one peer.
//!
//! That socket has the port's own address, and is connected to the peer. The kernel then finds it, and the route, with
//! no lookup, as it does for TCP.

use std::io;
use std::net::SocketAddrV4;

use crate::os::udp::{Datagrams, Socket};
use crate::sim::link::poller::{Poller, Source};

/// After this many packets in a row from one peer, that peer gets a connected socket. It is longer than a sender's streak,
/// which changes its port, and doubles whenever another peer or an error ends the socket's use.
const FIRST_STREAK: u32 = 128;
/// While there is a connected socket, one call in so many looks at the port's own first.
const OWN_EVERY: u32 = 16;

pub struct Receiver {
    at: SocketAddrV4,
    connected: Option<Socket>,
    /// That socket is in the poller.
    is_watched: bool,
    /// It gets no new packets, and closes once it is empty.
    is_draining: bool,
    streak: (SocketAddrV4, u32),
    needed: u32,
    /// Calls until the next look at the port's own socket.
    own_in: u32,
}

impl Receiver {
    /// `at` is the port's address.
    pub fn new(at: SocketAddrV4) -> Self {
        Self {
            at,
            connected: None,
            is_watched: false,
            is_draining: false,
            streak: (at, 0),
            needed: FIRST_STREAK,
            own_in: 0,
        }
    }

    /// A socket that cannot be watched is given up.
    pub fn watch(&mut self, poller: &Poller) {
        if !std::mem::replace(&mut self.is_watched, true) {
            self.connected.take_if(|socket| poller.watch(&*socket, Source::Udp).is_err());
        }
    }

    pub fn unwatch(&mut self, poller: &Poller) {
        if std::mem::take(&mut self.is_watched) {
            self.connected.iter().for_each(|socket| poller.unwatch(socket));
        }
    }

    /// `own` is the port's socket. Unless the call `is_thorough`, that may hold packets in spite of `EAGAIN`.
    #[inline(always)]
    pub fn receive(&mut self, own: &Socket, into: &mut [u8], is_thorough: bool) -> io::Result<Datagrams> {
        let Some(connected) = &self.connected else {
            return own.receive(into).inspect(|found| self.count(own, found.peer));
        };
        self.own_in = self.own_in.saturating_sub(1);
        if !self.is_draining && (is_thorough || self.own_in == 0) {
            match own.receive(into) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.own_in = OWN_EVERY,
                // It came before the second socket did, and must not be overtaken, or it would pass for lost.
                Ok(found) if found.peer == self.streak.0 => return Ok(found),
                found => return found.inspect(|_| self.drain()),
            }
        }
        match connected.receive(into) {
            Ok(found) => Ok(found),
            Err(error) if error.raw_os_error() != Some(libc::EAGAIN) => {
                // The network's errors have to reach `own`, whose reader acts on them.
                self.drain();
                Err(error)
            }
            Err(_) if self.is_draining => {
                self.connected = None;
                own.receive(into)
            }
            empty => empty,
        }
    }

    #[inline(always)]
    fn count(&mut self, own: &Socket, peer: SocketAddrV4) {
        self.streak = (peer, if self.streak.0 == peer { self.streak.1.wrapping_add(1) } else { 1 });
        if self.streak.1 == self.needed {
            self.connected = own.share(self.at, peer).ok();
            (self.is_watched, self.is_draining, self.own_in) = (false, false, 0);
        }
    }

    #[cold]
    fn drain(&mut self) {
        self.connected.iter().for_each(|connected| connected.turn_away(self.at));
        (self.is_draining, self.streak.1, self.needed) = (true, 0, self.needed.saturating_mul(2));
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};

    use rustix::net;

    use super::{FIRST_STREAK, OWN_EVERY, Receiver, Socket};

    struct Port {
        own: Socket,
        receiver: Receiver,
        peers: [UdpSocket; 2],
    }

    impl Port {
        fn open() -> Self {
            let own = Socket::bind(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
            let at = net::getsockname(&own).unwrap().try_into().unwrap();
            let peers = [(); 2].map(|()| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
            peers.iter().for_each(|peer| peer.connect(at).unwrap());
            Self { own, receiver: Receiver::new(at), peers }
        }

        fn send(&self, peer: usize, byte: u8) {
            self.peers[peer].send(&[byte]).unwrap();
        }

        fn receive(&mut self, is_thorough: bool) -> Option<u8> {
            let mut byte = [0];
            self.receiver.receive(&self.own, &mut byte, is_thorough).ok().map(|_| byte[0])
        }

        fn streak(&mut self, len: u32) {
            for _ in 0..len {
                self.send(0, 0);
                assert_eq!(self.receive(false), Some(0));
            }
        }
    }

    #[test]
    fn a_busy_peer_with_a_socket_of_its_own_starves_no_other_and_loses_nothing() {
        let mut port = Port::open();
        port.streak(FIRST_STREAK);
        assert!(port.receiver.connected.is_some());
        assert_eq!(port.receive(false), None);
        (1..=40).for_each(|byte| port.send(0, byte));
        port.send(1, 99);
        let mut found = Vec::from_iter((0..OWN_EVERY).filter_map(|_| port.receive(false)));
        assert_eq!(found.pop(), Some(99));
        port.send(0, 41);
        found.extend(std::iter::from_fn(|| port.receive(false)));
        assert_eq!(found, Vec::from_iter(1..=41));

        port.streak(FIRST_STREAK);
        assert!(port.receiver.connected.is_none());
        port.streak(FIRST_STREAK);
        assert!(port.receiver.connected.is_some());
    }

    #[test]
    fn a_stream_keeps_its_order_as_it_changes_sockets() {
        let mut port = Port::open();
        (0..20).for_each(|byte| port.send(0, byte));
        for byte in 20..=255 {
            port.send(0, byte);
            assert_eq!(port.receive(false), Some(byte - 20));
        }
        assert!(port.receiver.connected.is_some() && !port.receiver.is_draining);
    }

    #[test]
    fn a_thorough_call_finds_any_peer_and_the_port_stays_taken() {
        let mut port = Port::open();
        port.streak(FIRST_STREAK);
        for (peer, byte) in [(0, 1), (1, 2)] {
            port.send(peer, byte);
            assert_eq!(port.receive(true), Some(byte));
        }
        let other = net::socket(net::AddressFamily::INET, net::SocketType::DGRAM, None).unwrap();
        net::sockopt::set_socket_reuseport(&other, true).unwrap();
        assert_eq!(net::bind(&other, &port.receiver.at), Err(rustix::io::Errno::ADDRINUSE));
    }
}
