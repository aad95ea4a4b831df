//! What makes processes belong to one host.

use std::hash::BuildHasher;

use crate::error::{Context, Result};

/// Processes with the same id share devices, QP numbers and counters, and talk through shared memory.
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

    /// Names a device among all those of the network namespace.
    pub fn device_name(self, device: u8) -> String {
        match self.index {
            0 => format!("efa_{device}"),
            index => format!("host{index}-efa_{device}"),
        }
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
