//! The devices of this host, opened only to look at them.

use std::collections::BTreeSet;

use crate::efa::{Context, User};
use crate::error::Result;
use crate::settings::{self, Check, MAX_DEVICES, Settings};

/// Our own job name, to tell us from programs. Settings are trimmed, so no program's starts with a space.
const ONLOOKER: &str = " onlooker";

#[derive(clap::Args, Default)]
pub struct Which {
    /// Only this device, such as efa_0 or 0
    #[arg(long, value_name = "NAME", value_parser = index)]
    device: Option<u8>,
}

fn index(name: &str) -> Result<u8, String> {
    settings::number(name.trim().to_lowercase().trim_start_matches("efa_"), 0..=MAX_DEVICES - 1)
        .map_err(|_| format!("takes a name from efa_0 to efa_{}, or its number", MAX_DEVICES - 1))
}

impl Which {
    /// Opens the devices that the settings ask for, and those that other programs on this host have opened.
    pub fn open(&self) -> Result<Vec<Context>> {
        let settings = Settings::from_env()?;
        let mut indices: BTreeSet<u8> = (0..settings.devices).chain(used()?).collect();
        if let Some(only) = self.device {
            ensure!(
                indices.contains(&only),
                libc::ENODEV,
                "there is no efa_{only}; `softefa devices` lists them"
            );
            indices = [only].into();
        }
        indices.into_iter().map(|index| look_at(index, &settings)).collect()
    }
}

pub fn look_at(index: u8, settings: &Settings) -> Result<Context> {
    let (faults, job) = (String::new(), ONLOOKER.into());
    Context::open(index, &Settings { faults, job, check: Check::Off, trace: None, ..settings.clone() })
}

/// Opening a device creates its state, so the only way to learn which exist is by their files.
fn used() -> Result<Vec<u8>> {
    let is_used = |index| Context::has_been_opened(index).map(|is_used| is_used.then_some(index));
    (0..MAX_DEVICES).filter_map(|index| is_used(index).transpose()).collect()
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
