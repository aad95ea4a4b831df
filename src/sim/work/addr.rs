//! Addresses of devices and queue pairs.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

const LINK_LOCAL: u128 = 0xfe80 << 112;
/// The first byte of a GID that is known on its own host only.
const UNROUTED: u8 = 0x02;
/// The first byte of a GID whose host is an IPv4 address.
const ROUTED: u8 = 0x06;

/// A device's address: the EUI-64 half of a link-local IPv6 address.
///
/// Its bytes are a kind, two of the host, `ff`, `fe`, two more of the host, and the device index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Gid(u64);

impl Gid {
    pub fn new(host: u32, device: u8) -> Self {
        Self::of_kind(UNROUTED, host, device)
    }

    pub fn routed(ip: Ipv4Addr, device: u8) -> Self {
        Self::of_kind(ROUTED, ip.into(), device)
    }

    fn of_kind(kind: u8, host: u32, device: u8) -> Self {
        let [a, b, c, d] = host.to_be_bytes();
        Self(u64::from_be_bytes([kind, a, b, 0xff, 0xfe, c, d, device]))
    }

    /// `None` if its process has no network interface set.
    pub fn ip(self) -> Option<Ipv4Addr> {
        ((self.0 >> 56) as u8 == ROUTED).then(|| self.host().into())
    }

    /// How far above the first UDP port a queue pair's is.
    pub fn port_offset(self, qpn: u16) -> u16 {
        (u16::from(self.device()) << 8).wrapping_add(qpn)
    }

    /// One word, with a QP number in place of the two bytes that never vary.
    pub fn pack(self, qpn: u16) -> u64 {
        self.0 & !(0xffff << 24) | u64::from(qpn) << 24
    }

    pub fn unpack(word: u64) -> (Self, u16) {
        (Self(Self(word).pack(0xfffe)), (word >> 24) as u16)
    }

    /// `None` if no softefa device could have this GID.
    pub fn from_bytes(bytes: [u8; 16]) -> Option<Self> {
        let gid = Self(u128::from_be_bytes(bytes) as u64);
        let kind = if gid.ip().is_some() { ROUTED } else { UNROUTED };
        let plausible = Self::of_kind(kind, gid.host(), gid.device() % crate::settings::MAX_DEVICES);
        (plausible.to_bytes() == bytes).then_some(gid)
    }

    pub fn to_bytes(self) -> [u8; 16] {
        (LINK_LOCAL | u128::from(self.0)).to_be_bytes()
    }

    pub fn host(self) -> u32 {
        let [_, a, b, _, _, c, d, _] = self.0.to_be_bytes();
        u32::from_be_bytes([a, b, c, d])
    }

    pub fn device(self) -> u8 {
        self.0 as u8
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Ipv6Addr::from(self.to_bytes()).fmt(f)
    }
}

/// A queue pair's address. Numbers are reused, so the qkey tells one owner from the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Addr {
    pub gid: Gid,
    pub qpn: u16,
    pub qkey: u32,
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "[{}]:{}:{}", self.gid, self.qpn, self.qkey)
    }
}

#[cfg(test)]
mod tests {
    use super::Gid;

    #[test]
    fn only_our_own_kind_of_gid_parses() {
        let gid = Gid::new(0x0a4d_0001, 31);
        assert_eq!(gid.to_string(), "fe80::20a:4dff:fe00:11f");
        assert_eq!(Gid::from_bytes(gid.to_bytes()), Some(gid));
        assert_eq!(Gid::from_bytes([0; 16]), None);
        assert_eq!(Gid::from_bytes(Gid::new(1, 32).to_bytes()), None);
    }
}
