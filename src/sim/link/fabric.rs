//! A device's host and network, and so which link leads to another device.

use std::time::Duration;

use super::shm::Socket;
use super::udp::Network;
use crate::error::Result;
use crate::settings::Settings;
use crate::sim::host::HostId;
use crate::sim::work::Gid;

pub struct Fabric {
    pub gid: Gid,
    pub host: HostId,
    /// `None` if no interface is set.
    pub(super) network: Option<Network>,
}

impl Fabric {
    pub fn new(host: HostId, device: u8, settings: &Settings) -> Result<Self> {
        let mut network = Network::from_settings(settings, device)?;
        // Simulated hosts in one network namespace each take a loopback address of their own.
        if let Some(network) = network.as_mut().filter(|network| network.ip.is_loopback()) {
            network.ip = (u32::from(network.ip) ^ host.index & 0xff_ffff).into();
        }
        let gid = network
            .as_ref()
            .map_or(Gid::new(host.number(), device), |network| Gid::routed(network.ip, device));
        Ok(Self { gid, host, network })
    }

    /// Whether a device is on this host.
    pub fn is_local(&self, gid: Gid) -> bool {
        gid.host() == if gid.ip().is_some() { self.gid.host() } else { self.host.number() }
    }

    /// Whether a device is on this host, or on another that is simulated in this network namespace.
    pub fn shares_memory_with(&self, gid: Gid) -> bool {
        self.is_local(gid) || self.host.of(gid).is_some()
    }

    /// The network, if it leads to that device.
    pub(super) fn network_to(&self, gid: Gid) -> Result<&Network> {
        let who = match (&self.network, gid.ip()) {
            (Some(network), Some(_)) => return Ok(network),
            (Some(_), None) => "there",
            (None, Some(_)) => "here",
            (None, None) => "on both",
        };
        Err(err!(
            libc::EHOSTUNREACH,
            "{gid} is on another host, or in another network namespace: set FI_SOFTEFA_IFACE {who}"
        ))
    }

    /// Sends a management datagram to a device on another host. `None` if no answer came in time.
    pub fn ask_remote(&self, gid: Gid, request: &[u8; 256], timeout: Duration) -> Result<Option<[u8; 256]>> {
        self.network_to(gid)?.ask(gid, request, timeout)
    }

    /// Makes one of the device's queue pairs run, in whichever process has it.
    pub fn wake(&self, qpn: u16) {
        Socket::wake(&self.host.device_name(self.gid.device()), qpn);
    }
}
