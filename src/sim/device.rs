//! One simulated device, as one process sees it.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::faults::{ActiveFaults, Faults};
use super::findings;
use super::host::{Admin, HostId, Profile, QpTable, Resource, Table};
use super::keys::{KeyTable, Pd};
use super::link::Fabric;
use super::misuse::Checker;
use super::trace::TraceFile;
use super::work::Gid;
use crate::error::Result;
use crate::logging::error_once;
use crate::os::{thread, valgrind};
use crate::settings::Settings;

pub struct Device {
    pub gid: Gid,
    pub profile: Profile,
    pub settings: Settings,
    pub table: Arc<Table>,
    pub qps: Arc<QpTable>,
    pub faults: Arc<ActiveFaults>,
    pub checker: Checker,
    pub trace: Option<Arc<TraceFile>>,
    pub fabric: Fabric,
    /// It exists while this process has a PD on the device.
    keys: Mutex<Weak<KeyTable>>,
}

/// One unit of a device's limit, given back on drop.
pub struct Quota(Arc<Table>, Resource);

impl Drop for Quota {
    fn drop(&mut self) {
        self.0.give_back(self.1);
    }
}

impl Device {
    /// A tool gives no profile, and sees the device as the last program did.
    pub fn open(host: HostId, index: u8, profile: Option<Profile>, settings: &Settings) -> Result<Self> {
        let fabric = Fabric::new(host, index, settings)?;
        let trace = settings.trace.as_deref().map(TraceFile::open).transpose()?.map(Arc::new);
        let table = Arc::new(Table::open(host, index, &settings.job)?);
        let profile = table.share_profile(profile);
        let place = if host.index == 0 { String::new() } else { format!("host{}'s ", host.index) };
        let qps = Arc::new(QpTable::new(table.clone()));
        settings.findings.as_deref().inspect(|directory| findings::start(directory));
        findings::watch(Arc::downgrade(&qps) as _);
        Ok(Self {
            gid: fabric.gid,
            profile,
            settings: settings.clone(),
            qps,
            faults: Arc::new(ActiveFaults::new(settings, host, table.clone())?),
            checker: Checker { mode: settings.check, device_name: place + &profile.device_name(index) },
            table,
            trace,
            fabric,
            keys: Mutex::default(),
        })
    }

    pub fn name(&self) -> String {
        self.profile.device_name(self.gid.device())
    }

    pub fn new_pd(&self) -> Pd {
        let mut shared = self.keys.lock();
        let keys = shared.upgrade().unwrap_or_else(|| Arc::new(self.new_key_table()));
        *shared = Arc::downgrade(&keys);
        Pd::new(keys)
    }

    fn new_key_table(&self) -> KeyTable {
        // Valgrind would not see what peers write, and would call it uninitialised.
        let allows_attach = self.settings.cma && !valgrind::is_running();
        if let Some(launcher) =
            self.settings.launcher.filter(|pid| allows_attach && thread::descends_from(*pid))
        {
            // Yama refuses attach between siblings. This allows it to the launcher's descendants, and no others.
            let tracer =
                rustix::process::Pid::from_raw(launcher as i32).map(rustix::process::PTracer::ProcessID);
            let _ = tracer.map(rustix::process::set_ptracer);
        }
        KeyTable::new(&self.fabric.host.device_name(self.gid.device()), &self.table, allows_attach)
    }

    pub fn take(&self, resource: Resource) -> Result<Quota> {
        let (plan, profile) = (self.faults.plan(), &self.profile);
        let (limit, things, failure, allowed) = match resource {
            Resource::Pd => (profile.max_pd, "protection domains", Admin::AllocPdErr, None),
            Resource::Cq => (profile.max_cq, "completion queues", Admin::CreateCqErr, None),
            Resource::Ah => (profile.max_ah, "address handles", Admin::CreateAhErr, plan.faults.max_ah),
            Resource::Mr => (profile.max_mr, "memory regions", Admin::RegMrErr, plan.faults.max_mr),
        };
        self.command(failure, || {
            self.check_allowance(self.table.held(resource), allowed, things)?;
            if !self.table.take(resource, limit) {
                let error =
                    err!(libc::ENOMEM, "all {limit} {things} of {} are in use on this host", self.name());
                error_once!(
                    "{error}. Open fewer, spread them \
                     over more devices with FI_SOFTEFA_DEVICES, or give each job a network namespace"
                );
                return Err(error);
            }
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
        ensure!(!self.faults.condition().fatal, libc::EIO, "{} has had a fatal error", self.name());
        Ok(())
    }

    /// Counts an admin command, and its failure.
    pub(super) fn command<T>(&self, failure: Admin, command: impl FnOnce() -> Result<T>) -> Result<T> {
        Admin::Commands.count(&self.table);
        self.check_alive().and_then(|()| command()).inspect_err(|_| {
            Admin::Failed.count(&self.table);
            failure.count(&self.table);
        })
    }

    /// Replaces the faults of one of `QpTable::users`, or of just one of its queue pairs. "none" ends them.
    pub fn set_faults(&self, user: usize, qpn: Option<u16>, list: &str) -> Result<()> {
        list.parse::<Faults>().map_err(|why| err!(libc::EINVAL, "{why}"))?;
        let list = Some(Faults::items(list).join(",")).filter(|list| !list.is_empty());
        for qpn in self.qps.post_faults(user, qpn, list.as_deref().unwrap_or("none"))? {
            self.fabric.wake(qpn);
        }
        Ok(())
    }
}
