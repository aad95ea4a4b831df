//! Open devices.

use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::error::Result;
use crate::instance::PciAddress;
use crate::os::fork::PerProcess;
use crate::settings::{Check, MAX_DEVICES, MAX_HOSTS, Settings};
use crate::sim::{
    self, Access, Condition, Device, Faults, Gid, HostId, Misuse, Profile, QpTrace, TraceEvent, User,
};

static OPEN: PerProcess<Mutex<Weak<Devices>>> = PerProcess::new();

/// An open device.
pub struct Context {
    pub dev_idx: usize,
    pub profile: Profile,
    pub is_strict: bool,
    pub(super) device: Arc<Device>,
    /// How many pages this process's MRs take, if that is checked.
    pub(super) pages: AtomicUsize,
}

impl Context {
    fn open(index: u8, profile: Option<Profile>, settings: &Settings) -> Result<Self> {
        let host = settings.host.unwrap_or(0);
        ensure!(
            settings.iface.is_none() || (host == 0 && settings.hosts.is_none_or(|count| count == 1)),
            libc::EINVAL,
            "simulated hosts have no network interface; use either FI_SOFTEFA_IFACE or them"
        );
        let device = Arc::new(Device::open(HostId::current()?.with_index(host), index, profile, settings)?);
        Ok(Self {
            dev_idx: index.into(),
            profile: device.profile,
            is_strict: settings.strict,
            device,
            pages: 0.into(),
        })
    }

    /// For a tool; programs go through `Devices`. Unless the settings have an instance type, the device is as the last
    /// program saw it.
    pub fn look_at(index: u8, settings: &Settings) -> Result<Self> {
        Self::open(
            index,
            Some(Profile::of(settings, index)).filter(|profile| profile.pci.is_some()),
            settings,
        )
    }

    /// The hosts and numbers of the devices that any of this user's programs in this network namespace has opened.
    pub fn ever_opened() -> Result<Vec<(u8, u8)>> {
        let here = HostId::current()?;
        let all = (0..MAX_HOSTS).flat_map(|host| (0..MAX_DEVICES).map(move |device| (host, device)));
        Ok(all.filter(|(host, device)| here.with_index(*host).has_opened(*device)).collect())
    }

    /// The number of its simulated host.
    pub fn host(&self) -> u32 {
        self.device.fabric.host.index
    }

    /// The number of the simulated host that has a device, if that is in this network namespace.
    pub fn host_of(&self, gid: Gid) -> Option<u32> {
        self.device.fabric.host.of(gid).map(|host| host.index)
    }

    /// `None` unless `softefa run` has put the device in the PCI tree. MPICH crashes on an address that is not there.
    pub fn pci(&self) -> Option<PciAddress> {
        let is_shown = |pci: &PciAddress| {
            std::env::var_os("HWLOC_FSROOT")
                .is_some_and(|root| Path::new(&root).join(format!("sys/bus/pci/devices/{pci}")).exists())
        };
        self.profile.pci.filter(is_shown)
    }

    pub fn has_gpus(&self) -> bool {
        self.device.settings.gpus > 0
    }

    pub fn name(&self) -> String {
        self.device.name()
    }

    pub fn gid(&self) -> Gid {
        self.device.gid
    }

    /// The rights that the device can give an MR, and so the RDMA that it offers.
    pub fn rights(&self) -> Access {
        let (plan, mut rights) = (self.device.faults.plan(), Access::all());
        rights.set(Access::REMOTE_WRITE, self.profile.has_write && !plan.faults.no_write);
        rights.set(Access::REMOTE_READ, self.profile.has_read && !plan.faults.no_read);
        rights
    }

    /// The faults in force for this process.
    pub fn faults(&self) -> Faults {
        self.device.faults.plan().faults.clone()
    }

    /// Replaces the faults of one of `users`, or of just one of its queue pairs. "none" ends them.
    pub fn set_faults(&self, user: usize, qpn: Option<u16>, list: &str) -> Result<()> {
        self.device.set_faults(user, qpn, list)
    }

    pub fn condition(&self) -> Condition {
        self.device.faults.condition()
    }

    /// For a tool that looks at the host: the port is down here while any process has `port=down`.
    pub fn share_outages(&self) {
        self.device.faults.share_outages();
    }

    pub fn check_alive(&self) -> Result<()> {
        self.device.check_alive()
    }

    pub fn counter_names() -> impl Iterator<Item = &'static str> {
        sim::counter_names()
    }

    /// The device's total over all of this user's processes, past and present.
    pub fn counter(&self, name: &str) -> Option<u64> {
        sim::device_counter(&self.device.table, name)
    }

    /// Since the queue pair was created. `None` for a name that is not counted for each one.
    pub fn qp_counter(&self, qpn: u16, name: &str) -> Option<u64> {
        self.device.qps.qp_counter(qpn, name)
    }

    /// This user's living processes that have the device open.
    pub fn users(&self) -> Vec<User> {
        self.device.qps.users()
    }

    /// The records of all their queue pairs, by number.
    pub fn qp_traces(&self) -> Vec<QpTrace> {
        self.device.qps.qp_traces()
    }

    pub fn qp_trace(&self, qpn: u32) -> Option<QpTrace> {
        ((qpn as usize) < self.profile.max_qp).then(|| self.device.qps.qp_trace(qpn as u16))?
    }

    pub fn is_checking(&self) -> bool {
        self.device.checker.is_on()
    }

    /// If checking is on: reports each rule once for each process, and aborts if that is the setting.
    pub fn misuse(&self, misuse: Misuse) {
        self.device.checker.report(misuse);
    }

    /// As `misuse`, and under `FI_SOFTEFA_STRICT` even if checking is off.
    pub fn grave_misuse(&self, misuse: Misuse) {
        if self.is_strict { self.device.checker.insist(misuse) } else { self.misuse(misuse) }
    }

    /// Whether `explore`, `errors` or a replay file may choose operations of this process.
    pub fn explores(&self) -> bool {
        self.device.faults.explores()
    }

    pub fn is_tracing(&self) -> bool {
        self.device.trace.is_some()
    }

    pub fn trace(&self, event: TraceEvent) {
        if let Some(file) = &self.device.trace {
            file.write(event);
        }
    }
}

/// A context on every device. They close when the last holder lets go.
pub struct Devices {
    pub contexts: Vec<Arc<Context>>,
}

impl Devices {
    /// Those that are open already.
    pub fn current() -> Option<Arc<Self>> {
        OPEN.get().lock().upgrade()
    }

    /// Settings are read when nobody holds the devices yet.
    pub fn open() -> Result<Arc<Self>> {
        crate::logging::init();
        crate::os::tsan::init();
        let mut open = OPEN.get().lock();
        if let Some(devices) = open.upgrade() {
            return Ok(devices);
        }
        let settings = Settings::from_env()?;
        ensure!(settings.devices > 0, libc::ENODEV, "there are no devices: FI_SOFTEFA_DEVICES is 0");
        if settings.check != Check::Off {
            crate::os::poison::init();
            crate::os::tsan::hide_from_valgrind();
        }
        let contexts = (0..settings.devices)
            .map(|index| Context::open(index, Some(Profile::of(&settings, index)), &settings).map(Arc::new));
        let devices = Arc::new(Self { contexts: contexts.collect::<Result<_>>()? });
        *open = Arc::downgrade(&devices);
        Ok(devices)
    }
}
