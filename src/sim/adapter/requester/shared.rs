//! What all the routes of one queue pair share.

use std::sync::Arc;

use super::wqe::Wqes;
use crate::sim::adapter::events::Events;
use crate::sim::device::Device;
use crate::sim::faults::Injector;
use crate::sim::host::QpRecord;
use crate::sim::keys::KeyCache;

use crate::sim::work::QpType;

pub struct Shared {
    pub kind: QpType,
    pub rnr_retry: u8,
    pub wqes: Wqes,
    pub keys: KeyCache,
    pub events: Events,
    pub injector: Box<Injector>,
    pub device: Arc<Device>,
    pub record: Arc<QpRecord>,
}
