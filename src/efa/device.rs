//! The process's open devices.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Access, Gid, Pd, Quota};
use crate::error::Result;
use crate::os::fork::PerProcess;
use crate::settings::Settings;
use crate::sim::{Device, Resource};

static OPEN: PerProcess<Mutex<Weak<Devices>>> = PerProcess::new();

/// An open device.
pub struct Context {
    pub dev_idx: usize,
    pub device: Arc<Device>,
}

impl Context {
    pub fn name(&self) -> String {
        self.device.name()
    }

    pub fn gid(&self) -> Gid {
        self.device.gid
    }

    /// The rights that the device can give an MR, and so the RDMA that it offers.
    pub fn rights(&self) -> Access {
        let (faults, mut rights) = (&self.device.plan().faults, Access::all());
        rights.set(Access::REMOTE_WRITE, !faults.no_write);
        rights.set(Access::REMOTE_READ, !faults.no_read);
        rights
    }

    /// One of the device's completion queues.
    pub fn take_cq(&self) -> Result<Quota> {
        self.device.take(Resource::Cq)
    }
}

/// A context on every device. They close when the last holder lets go.
pub struct Devices {
    pub contexts: Vec<Arc<Context>>,
    /// For each device, the PD that its domains share. The use count is the reference count.
    pds: Mutex<Vec<Weak<Pd>>>,
}

impl Devices {
    /// Settings are read when nobody holds the devices yet.
    pub fn open() -> Result<Arc<Self>> {
        crate::logging::init();
        let mut open = OPEN.get().lock();
        if let Some(devices) = open.upgrade() {
            return Ok(devices);
        }
        let settings = Settings::from_env()?;
        ensure!(settings.devices > 0, libc::ENODEV, "there are no devices: FI_SOFTEFA_DEVICES is 0");
        let contexts = (0..settings.devices)
            .map(|index| {
                Ok(Arc::new(Context {
                    dev_idx: index.into(),
                    device: Arc::new(Device::open(index, &settings)?),
                }))
            })
            .collect::<Result<Vec<_>>>()?;
        let devices =
            Arc::new(Self { pds: Mutex::new(contexts.iter().map(|_| Weak::new()).collect()), contexts });
        *open = Arc::downgrade(&devices);
        Ok(devices)
    }

    pub fn shared_pd(&self, dev_idx: usize) -> Result<Arc<Pd>> {
        let entry = &mut self.pds.lock()[dev_idx];
        let pd = entry.upgrade().map_or_else(|| Pd::alloc(&self.contexts[dev_idx]), Ok)?;
        *entry = Arc::downgrade(&pd);
        Ok(pd)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_has_one_shared_pd_while_it_is_in_use() {
        let devices = Devices::open().unwrap();
        let first = devices.shared_pd(0).unwrap();
        assert!(Arc::ptr_eq(&first, &Devices::open().unwrap().shared_pd(0).unwrap()));
        let gone = Arc::downgrade(&first);
        drop(first);
        assert!(gone.upgrade().is_none());
    }
}
