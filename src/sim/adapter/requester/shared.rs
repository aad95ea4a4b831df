//! What all the routes of one queue pair share.

use std::sync::Arc;
use std::time::Instant;

use super::wqe::Wqes;
use crate::sim::adapter::events::Events;
use crate::sim::device::Device;
use crate::sim::faults::Injector;
use crate::sim::host::QpRecord;
use crate::sim::keys::KeyCache;
use crate::sim::work::QpConfig;

pub struct Shared {
    pub config: QpConfig,
    pub rnr_retry: u8,
    pub wqes: Wqes,
    pub keys: KeyCache,
    pub events: Events,
    pub injector: Box<Injector>,
    /// Set when the queue pair begins to close: from this time on, injected delays hold nothing back.
    pub delays_end: Option<Instant>,
    pub device: Arc<Device>,
    pub record: Arc<QpRecord>,
}

impl Shared {
    /// A protocol that offloads would retry in software, and its peer may well be slow to start.
    pub fn reports_stuck_sends(&self) -> bool {
        self.device.checker.is_on() && !self.config.offloads
    }
}
