//! The devices of this host and of those simulated on it, opened only to look at them.

use std::collections::BTreeSet;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::output;
use crate::efa::{Context, User};
use crate::error::Result;
use crate::settings::{self, Check, MAX_DEVICES, Settings};

/// Our own job name, to tell us from programs. Settings are trimmed, so no program's starts with a space.
const ONLOOKER: &str = " onlooker";

#[derive(clap::Args, Default)]
pub struct Which {
    /// Only this device, such as efa_0, rdmap85s0 or 0
    #[arg(long, value_name = "NAME", value_parser = device)]
    device: Option<String>,
    /// Only this simulated host
    #[arg(long, value_name = "K", value_parser = |text: &str| settings::host(text.trim()))]
    host: Option<u8>,
}

/// Gives a number as `efa_N`, which names a device of any instance type too.
fn device(name: &str) -> Result<String, String> {
    let name = name.trim().to_lowercase();
    match settings::number(name.trim_start_matches("efa_"), 0..=MAX_DEVICES - 1) {
        Ok(index) => Ok(format!("efa_{index}")),
        Err(_) if name.starts_with("rdmap") || name.starts_with("host") => Ok(name),
        Err(_) => Err(format!(
            "takes a name from efa_0 to efa_{}, its number, or one that `softefa devices` lists",
            MAX_DEVICES - 1
        )),
    }
}

impl Which {
    pub fn on_host(host: u8) -> Self {
        Self { device: None, host: Some(host) }
    }

    /// Opens the devices that the settings ask for, and those that other programs in this network namespace have opened.
    pub fn open(&self) -> Result<Vec<Context>> {
        let settings = Settings::from_env()?;
        let own = (0..settings.devices).map(|index| (settings.host.unwrap_or(0), index));
        let mut places = BTreeSet::from_iter(own.chain(Context::ever_opened()?));
        if let Some(only) = self.host {
            places.retain(|(host, _)| *host == only);
            ensure!(!places.is_empty(), libc::ENODEV, "no program has run on host{only}");
        }
        if places.len() > MAX_DEVICES.into() {
            // Each takes a descriptor.
            let most = getrlimit(Resource::Nofile).maximum;
            let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        }
        let open = |(host, index)| look_at(index, &on_host(host, &settings));
        let mut devices = places.into_iter().map(open).collect::<Result<Vec<_>>>()?;
        if let Some(only) = &self.device {
            devices.retain(|device| {
                [format!("efa_{}", device.dev_idx), device.name(), label(device, true)].contains(only)
            });
            ensure!(
                !devices.is_empty(),
                libc::ENODEV,
                "there is no {}; `softefa devices` lists them",
                output::escape(only)
            );
        }
        Ok(devices)
    }
}

/// Only host 0 can have a network interface.
pub fn on_host(host: u8, settings: &Settings) -> Settings {
    Settings {
        host: Some(host),
        hosts: None,
        iface: settings.iface.clone().filter(|_| host == 0),
        ..settings.clone()
    }
}

pub fn look_at(index: u8, settings: &Settings) -> Result<Context> {
    let (faults, job) = (String::new(), ONLOOKER.into());
    Context::look_at(index, &Settings { faults, job, check: Check::Off, trace: None, ..settings.clone() })
}

pub fn is_cluster(devices: &[Context]) -> bool {
    devices.iter().any(|device| device.host() != 0)
}

/// A device's name in a table.
pub fn label(device: &Context, in_cluster: bool) -> String {
    if in_cluster { format!("host{}/{}", device.host(), device.name()) } else { device.name() }
}

/// The programs that have the device open.
pub fn programs(device: &Context) -> Vec<User> {
    device.users().into_iter().filter(|user| user.job != ONLOOKER).collect()
}

/// Empty if the process is out of sight.
pub fn process_name(pid: u32) -> String {
    let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or_default()).into()
}

/// The sum of a counter over all devices.
pub fn total(counter: &str) -> Result<u64> {
    Ok(Which::default().open()?.iter().filter_map(|device| device.counter(counter)).sum())
}
