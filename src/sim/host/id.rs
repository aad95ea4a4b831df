//! What makes processes belong to one host.

use std::hash::BuildHasher;
use std::path::Path;

use crate::error::{Context, Result};
use crate::settings::MAX_HOSTS;
use crate::sim::work::Gid;

/// Processes with the same id share devices, QP numbers and counters. Those of one network namespace talk through shared
/// memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostId {
    boot: u32,
    netns: u64,
    /// Tells simulated hosts in one network namespace apart. 0 is the namespace itself.
    pub index: u32,
}

impl HostId {
    /// The network namespace of this thread, in this boot of this machine.
    pub fn current() -> Result<Self> {
        let netns = rustix::fs::stat("/proc/thread-self/ns/net").context("cannot read /proc")?.st_ino;
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").context("cannot read the boot id")?;
        Ok(Self { boot: rustc_hash::FxBuildHasher.hash_one(boot) as u32, netns, index: 0 })
    }

    /// The host's part of a GID, for processes that have no network interface set.
    pub fn number(self) -> u32 {
        self.boot ^ self.netns as u32 ^ self.index.reverse_bits()
    }

    pub fn with_index(self, index: u8) -> Self {
        Self { index: index.into(), ..self }
    }

    /// The host of this network namespace that has a device, unless the GID is an IP address's.
    pub fn of(self, gid: Gid) -> Option<Self> {
        let index = (gid.host() ^ self.with_index(0).number()).reverse_bits();
        (gid.ip().is_none() && (index == self.index || index < MAX_HOSTS.into()))
            .then_some(Self { index, ..self })
    }

    /// As `device_name`, for one that shared memory reaches.
    pub fn name_of(self, gid: Gid) -> String {
        self.of(gid).unwrap_or(self).device_name(gid.device())
    }

    /// Names a device among all those of the network namespace.
    pub fn device_name(self, device: u8) -> String {
        match self.index {
            0 => format!("efa_{device}"),
            index => format!("host{index}-efa_{device}"),
        }
    }

    /// Whether any of this user's programs has opened a device. Opening it to look would make it so.
    pub fn has_opened(self, device: u8) -> bool {
        Path::new("/dev/shm").join(self.state_name(device)).exists()
    }

    /// The name of a device's file in /dev/shm, which exists once any of this user's programs has opened the
    /// device.
    pub fn state_name(self, device: u8) -> String {
        /// The version of the file's contents, so that different layouts never share a file.
        const LAYOUT: u32 = 1;
        let user = rustix::process::geteuid().as_raw();
        format!("softefa{LAYOUT}-user{user}-net{}-{}", self.netns, self.device_name(device))
    }
}
