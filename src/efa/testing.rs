//! Simulated hosts, for a front's tests in one process.

use std::sync::Arc;

use super::context::Context;
use crate::settings::Settings;
pub use crate::sim::ServiceByHand;
use crate::sim::{Device, HostId, Profile, new_host};

/// One that no other test shares.
pub struct Host(HostId);

impl Host {
    pub fn new() -> Self {
        Self(new_host())
    }

    /// Its device, as a process with these settings would open it.
    pub fn open(&self, settings: &Settings) -> Arc<Context> {
        let device = Arc::new(Device::open(self.0, 0, Some(Profile::EFA1), settings).unwrap());
        Arc::new(Context {
            pages: 0.into(),
            dev_idx: 0,
            profile: device.profile,
            is_strict: settings.strict,
            device,
        })
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(format!("/dev/shm/{}", self.0.state_name(0)));
    }
}
