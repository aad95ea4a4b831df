//! One simulated device, as one process sees it.

use std::hash::BuildHasher;
use std::sync::Arc;

use parking_lot::Mutex;

use super::counters::{Admin, NAMES};
use super::faults::Live;
use super::host::{Resource, Table, netns};
use super::udp::Network;
use super::{Gid, Timeline};
use crate::error::{Context, Result};
use crate::settings::Settings;

/// The limits of EFA part 0xefa1.
pub mod limits {
    pub const VENDOR_ID: u32 = 0x1d0f;
    pub const PART_ID: u32 = 0xefa1;
    pub const LINK_BITS_PER_SECOND: u64 = 100_000_000_000;
    pub const MAX_QP: usize = 256;
    pub const MAX_CQ: usize = 512;
    pub const MAX_MR: usize = 262_144;
    pub const MAX_PD: usize = 256;
    pub const MAX_AH: usize = 1024;
    pub const MAX_CQE: usize = 32_768;
    pub const MAX_MR_SIZE: usize = 96 << 30;
    pub const MAX_SQ_WR: usize = 4096;
    /// Receive work requests times their SGEs.
    pub const MAX_RQ_DESCRIPTORS: usize = 32_768;
    pub const MAX_SEND_SGE: usize = 2;
    pub const MAX_RECV_SGE: usize = 3;
    pub const MAX_RDMA_SGE: usize = 1;
    pub const MAX_INLINE: usize = 32;
    pub const MAX_SEND: usize = 8928;
    pub const MAX_RDMA: usize = 1 << 30;
    /// What a UD receive holds before the payload.
    pub const UD_PREFIX: usize = 40;
    /// The retry count that means "for ever".
    pub const RNR_FOREVER: u8 = 7;
    /// A protocol above may post this much as one send, which stands for a train of packets.
    pub const MAX_TRAIN: usize = (64 << 10) + MAX_HEAD;
    /// Room for that protocol's own header.
    pub const MAX_HEAD: usize = 64;

    /// How many packets the hardware would make of so many bytes.
    #[inline(always)]
    pub fn packets(len: usize) -> usize {
        if len <= MAX_SEND { 1 } else { len.div_ceil(MAX_SEND) }
    }
}

pub struct Device {
    pub gid: Gid,
    pub settings: Settings,
    pub(super) table: Arc<Table>,
    pub(super) live: Live,
    /// Names the host in the GIDs of processes that have no network.
    pub(super) host_id: u32,
    pub(super) network: Option<Network>,
    pub timeline: Option<Arc<Timeline>>,
    /// The numbers of this process's queue pairs.
    pub(super) own_qps: Mutex<Vec<u16>>,
}

/// One unit of a device's limit, given back on drop.
pub struct Quota(Arc<Table>, Resource);

impl Drop for Quota {
    fn drop(&mut self) {
        self.0.give_back(self.1);
    }
}

impl Device {
    pub fn open(index: u8, settings: &Settings) -> Result<Self> {
        // A host is a network namespace of one boot of one machine.
        let netns = netns()?;
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").context("cannot read the boot id")?;
        let (network, timeline) =
            (Network::from_settings(settings, index)?, Timeline::from_settings(settings)?);
        let host_id = rustc_hash::FxBuildHasher.hash_one(boot) as u32 ^ netns as u32;
        let table = Arc::new(Table::open(index, &settings.job)?);
        let (live, own_qps) = (Live::new(settings, &table)?, Mutex::default());
        let gid = network.as_ref().map_or(Gid::new(host_id, index), |network| Gid::routed(network.ip, index));
        Ok(Self { gid, settings: settings.clone(), table, live, host_id, network, timeline, own_qps })
    }

    pub fn name(&self) -> String {
        format!("efa_{}", self.gid.device())
    }

    pub fn take(&self, resource: Resource) -> Result<Quota> {
        let plan = self.plan();
        let (limit, things, failure, allowed) = match resource {
            Resource::Pd => (limits::MAX_PD, "protection domains", Admin::AllocPdErr, None),
            Resource::Cq => (limits::MAX_CQ, "completion queues", Admin::CreateCqErr, None),
            Resource::Ah => (limits::MAX_AH, "address handles", Admin::CreateAhErr, plan.faults.max_ah),
            Resource::Mr => (limits::MAX_MR, "memory regions", Admin::RegMrErr, plan.faults.max_mr),
        };
        self.command(failure, || {
            self.check_allowance(self.table.held(resource), allowed, things)?;
            ensure!(
                self.table.take(resource, limit),
                libc::ENOMEM,
                "all {limit} {things} of {} are in use on this host",
                self.name()
            );
            Ok(Quota(self.table.clone(), resource))
        })
    }

    pub(super) fn check_allowance(&self, held: usize, allowed: Option<usize>, things: &str) -> Result<()> {
        ensure!(
            allowed.is_none_or(|allowed| held < allowed),
            libc::ENOMEM,
            "an injected fault lets this process have no more {things} on {}",
            self.name()
        );
        Ok(())
    }

    pub fn check_alive(&self) -> Result<()> {
        ensure!(!self.condition().fatal, libc::EIO, "{} has had a fatal error", self.name());
        Ok(())
    }

    /// Counts an admin command, and its failure.
    pub(super) fn command<T>(&self, failure: Admin, command: impl FnOnce() -> Result<T>) -> Result<T> {
        self.table.count(Admin::Commands);
        self.check_alive().and_then(|()| command()).inspect_err(|_| {
            self.table.count(Admin::Failed);
            self.table.count(failure);
        })
    }

    pub fn counter_names() -> impl Iterator<Item = &'static str> {
        NAMES.iter().map(|(name, _)| *name)
    }

    /// The device's total over all of this user's processes, past and present.
    pub fn counter(&self, name: &str) -> Option<u64> {
        NAMES.iter().find(|(known, _)| *known == name).map(|(_, source)| self.table.total(source))
    }
}
