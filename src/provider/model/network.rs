//! The network between the model's hosts.
//!
//! Each host has a first port of its own. So what it sends comes to a socket of ours, and goes on only if we pass it.

use std::net::{Ipv4Addr, UdpSocket};

/// More than a host's queue pairs.
const PORTS: u16 = 4;

struct Relay {
    from: usize,
    to: usize,
    socket: UdpSocket,
    target: (Ipv4Addr, u16),
}

pub struct Network(Vec<Relay>);

pub fn first_port(host: usize) -> u16 {
    23000 + PORTS * host as u16
}

impl Network {
    pub fn new(ips: &[Ipv4Addr]) -> Self {
        let pairs = (0..ips.len()).flat_map(|from| (0..ips.len()).map(move |to| (from, to)));
        let ports =
            pairs.filter(|(from, to)| from != to).flat_map(|pair| (0..PORTS).map(move |qpn| (pair, qpn)));
        Self(Vec::from_iter(ports.map(|((from, to), qpn)| {
            let socket = UdpSocket::bind((ips[to], first_port(from) + qpn)).unwrap();
            socket.set_nonblocking(true).unwrap();
            Relay { from, to, socket, target: (ips[to], first_port(to) + qpn) }
        })))
    }

    /// Delivers each waiting packet that `passes` from one host to another, and loses the rest.
    pub fn relay(&self, mut passes: impl FnMut(usize, usize) -> bool) {
        let mut packet = [0; 9216];
        for Relay { from, to, socket, target } in &self.0 {
            while let Ok(len) = socket.recv(&mut packet) {
                if passes(*from, *to) {
                    socket.send_to(&packet[..len], target).unwrap();
                }
            }
        }
    }
}
