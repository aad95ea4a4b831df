//! Every `FI_SOFTEFA_*` setting, in one table.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::instance::Instance;
pub use crate::instance::MAX_DEVICES;

/// Simulated hosts in one network namespace.
pub const MAX_HOSTS: u8 = 64;
/// The longest job name, in bytes.
pub const MAX_JOB: usize = 32;
/// One UDP port for each queue pair of each device.
pub const PORT_COUNT: u16 = 256 * MAX_DEVICES as u16;

/// What to do about misuse.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Check {
    #[default]
    Off,
    Report,
    Abort,
}

/// Text that no log may show.
#[derive(Clone, PartialEq)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("(secret)")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub devices: u8,
    pub instance: Option<Arc<Instance>>,
    pub gpus: u8,
    /// The simulated host that this process is on, if it was placed on one.
    pub host: Option<u8>,
    /// How many hosts `softefa run` spreads an MPI job over.
    pub hosts: Option<u8>,
    pub cma: bool,
    pub as_efa: bool,
    pub verbs: bool,
    pub strict: bool,
    pub iface: Option<String>,
    pub port: u16,
    pub key: Option<Secret>,
    pub key_file: Option<PathBuf>,
    pub timeout: Duration,
    /// Kept as text, since the adapter parses it.
    pub faults: String,
    pub seed: Option<u64>,
    pub replay: Option<PathBuf>,
    pub findings: Option<PathBuf>,
    pub check: Check,
    pub trace: Option<PathBuf>,
    pub job: String,
    pub launcher: Option<u32>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            devices: 1,
            instance: None,
            gpus: 0,
            host: None,
            hosts: None,
            cma: true,
            as_efa: false,
            verbs: false,
            strict: false,
            iface: None,
            port: 23000,
            key: None,
            key_file: None,
            timeout: Duration::from_secs(10),
            faults: String::new(),
            seed: None,
            replay: None,
            findings: None,
            check: Check::Off,
            trace: None,
            job: String::new(),
            launcher: None,
        }
    }
}

pub struct Setting {
    /// The variable's name after `FI_SOFTEFA_`.
    pub name: &'static str,
    pub help: &'static str,
    /// On failure, says what the setting takes.
    apply: fn(&mut Settings, &str) -> Result<(), String>,
}

pub const TABLE: &[Setting] = &[
    Setting {
        name: "DEVICES",
        help: "Number of simulated devices, 0 to 32 (default: 1)",
        apply: |settings, text| number(text, 0..=MAX_DEVICES).map(|n| settings.devices = n),
    },
    // It overrides DEVICES, and the settings after it override what it implies.
    Setting {
        name: "INSTANCE",
        help: "Instance type, such as p5en.48xlarge, or a TOML file of one. It gives the devices, and turns \
               on STRICT and AS_EFA (default: none)",
        apply: |settings, text| instance(text).map(|instance| settings.set_instance(instance)),
    },
    Setting {
        name: "GPUS",
        help: "Number of simulated GPUs, 0 to 32. softefa run then loads a stand-in for CUDA, and FI_HMEM is \
               offered (default: those of the instance type, or 0)",
        apply: |settings, text| number(text, 0..=MAX_DEVICES).map(|count| settings.gpus = count),
    },
    Setting {
        name: "HOST",
        help: "Simulated host that the process is on, 0 to 63 (default: 0)",
        apply: |settings, text| host(text).map(|host| settings.host = Some(host)),
    },
    Setting {
        name: "HOSTS",
        help: "Have softefa run and hunt spread an MPI job over so many simulated hosts, 1 to 64 (default: none)",
        apply: |settings, text| number(text, 1..=MAX_HOSTS).map(|count| settings.hosts = Some(count)),
    },
    Setting {
        name: "CMA",
        help: "Do RDMA and large sends straight between processes, by cross-memory attach, where the \
               system allows it (default: 1)",
        apply: |settings, text| switch(text).map(|on| settings.cma = on),
    },
    Setting {
        name: "AS_EFA",
        help: "Register under the provider name efa, in place of libfabric's own, for programs that \
               hard-code that name (default: 0)",
        apply: |settings, text| switch(text).map(|on| settings.as_efa = on),
    },
    Setting {
        name: "VERBS",
        help: "Have softefa run, hunt and doctor use AWS's own software, over softefa's libibverbs (default: 0)",
        apply: |settings, text| switch(text).map(|on| settings.verbs = on),
    },
    Setting {
        name: "STRICT",
        help: "Refuse, report and wait as AWS's provider of libfabric 2.6 does (default: 0)",
        apply: |settings, text| switch(text).map(|on| settings.strict = on),
    },
    Setting {
        name: "IFACE",
        help: "Network interface through which to reach other hosts, over UDP (default: none, and no \
               port is opened)",
        apply: |settings, text| anything(text).map(|name| settings.iface = Some(name)),
    },
    Setting {
        name: "PORT",
        help: "First UDP port. Each device takes 256 from here on, alike on all hosts (default: 23000)",
        apply: |settings, text| number(text, 1024..=u16::MAX - PORT_COUNT + 1).map(|n| settings.port = n),
    },
    Setting {
        name: "KEY",
        help: "Secret of 16 characters or more that seals packets between hosts, or none for clear \
               text. With an interface set, this or the key file is required",
        apply: |settings, text| anything(text).map(|key| settings.key = Some(Secret(key))),
    },
    Setting {
        name: "KEY_FILE",
        help: "File that holds the secret",
        apply: |settings, text| anything(text).map(|path| settings.key_file = Some(path)),
    },
    Setting {
        name: "TIMEOUT",
        help: "How long a peer on another host, or behind a fault, may be silent before work for it \
               fails, from 10ms to 24h (default: 10s)",
        apply: |settings, text| {
            let allowed = Duration::from_millis(10)..=Duration::from_secs(24 * 3600);
            let timeout = duration(text).filter(|timeout| allowed.contains(timeout));
            settings.timeout = timeout.ok_or("takes a time with its unit, from 10ms to 24h")?;
            Ok(())
        },
    },
    Setting {
        name: "FAULTS",
        help: "Faults to inject: explore, chaos, efa-timing, or a list such as delay=15us,drop=1% (default: none)",
        apply: |settings, text| anything(text).map(|list| settings.faults = list),
    },
    Setting {
        name: "SEED",
        help: "Seed for the faults' choices (default: one is picked and printed)",
        apply: |settings, text| number(text, 0..=u64::MAX).map(|n| settings.seed = Some(n)),
    },
    Setting {
        name: "REPLAY",
        help: "File of faults to replay, as softefa hunt saves it (default: none)",
        apply: |settings, text| anything(text).map(|path| settings.replay = Some(path)),
    },
    Setting {
        name: "CHECK",
        help: "Report misuse that hardware would punish: 1, or abort to stop at the first (default: 0)",
        apply: |settings, text| check(text).map(|how| settings.check = how),
    },
    Setting {
        name: "TRACE",
        help: "File to which each operation is appended, in the Chrome trace format (default: none)",
        apply: |settings, text| anything(text).map(|path| settings.trace = Some(path)),
    },
    Setting {
        name: "JOB",
        help: "Name by which softefa fault finds this job's processes, up to 32 bytes (default: none)",
        apply: |settings, text| match text.len() {
            ..=MAX_JOB => anything(text).map(|name| settings.job = name),
            _ => Err(format!("takes a name of {MAX_JOB} bytes at most")),
        },
    },
    Setting {
        name: "FINDINGS",
        help: "Directory through which the job reports to softefa hunt (default: none; softefa hunt sets it)",
        apply: |settings, text| anything(text).map(|path| settings.findings = Some(path)),
    },
    Setting {
        name: "LAUNCHER",
        help: "PID of the process that started the job. Where Yama restricts ptrace, its descendants may \
               still use cross-memory attach on each other (default: none; softefa run sets it)",
        apply: |settings, text| number(text, 1..=i32::MAX as u32).map(|pid| settings.launcher = Some(pid)),
    },
];

impl Settings {
    pub fn set_instance(&mut self, instance: Arc<Instance>) {
        (self.devices, self.strict, self.as_efa) = (instance.efas().len() as u8, true, true);
        self.gpus = instance.gpus().len() as u8;
        self.instance = Some(instance);
    }

    /// `name` is as a flag has it. On failure, says what the setting takes.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let setting = TABLE.iter().find(|setting| setting.name == name.to_uppercase().replace('-', "_"));
        (setting.ok_or("is no setting")?.apply)(self, value)
    }

    pub fn from_env() -> Result<Self> {
        static WARNED: std::sync::Once = std::sync::Once::new();
        WARNED.call_once(|| {
            let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
            names.filter_map(|name| misspelling(&name)).for_each(crate::logging::print);
        });
        match Self::read(environment) {
            (settings, None) => Ok(settings),
            (_, Some(error)) => Err(error),
        }
    }

    /// With defaults in place of bad values, for the moment of loading, when nothing may fail.
    pub fn from_env_lossy() -> Self {
        Self::read(environment).0
    }

    fn read(lookup: impl Fn(&str) -> Option<String>) -> (Self, Option<crate::error::Error>) {
        let mut settings = Self::default();
        let mut first_error = None;
        for setting in TABLE {
            let variable = format!("FI_SOFTEFA_{}", setting.name);
            let value = lookup(&variable).unwrap_or_default();
            if !value.trim().is_empty()
                && let Err(takes) = (setting.apply)(&mut settings, value.trim())
            {
                first_error.get_or_insert(err!(libc::EINVAL, "{variable}={value:?}: {takes}"));
            }
        }
        settings.as_efa &= !(settings.verbs && settings.instance.is_some());
        (settings, first_error)
    }
}

/// A warning, if a variable seems meant for us and is not ours. Without one, a job would pass with no faults.
fn misspelling(variable: &str) -> Option<String> {
    let upper = variable.to_ascii_uppercase();
    let name = upper.strip_prefix("FI_SOFTEFA_")?;
    let nearest = TABLE.iter().min_by_key(|setting| strsim::damerau_levenshtein(name, setting.name))?;
    let nearest = format!("FI_SOFTEFA_{}", nearest.name);
    (variable != nearest)
        .then(|| format!("{variable:?} is no setting, and is ignored; did you mean {nearest}?"))
}

fn environment(variable: &str) -> Option<String> {
    std::env::var_os(variable).map(|value| value.to_string_lossy().into_owned())
}

fn anything<T: for<'a> From<&'a str>>(text: &str) -> Result<T, String> {
    Ok(text.into())
}

/// A time with its unit, such as `15us`, `15 µs` or `1.5MS`.
pub fn duration(text: &str) -> Option<Duration> {
    // The micro sign and the Greek letter look alike.
    humantime::parse_duration(&text.to_lowercase().replace(['\u{b5}', '\u{3bc}'], "u")).ok()
}

pub fn number<T>(text: &str, range: RangeInclusive<T>) -> Result<T, String>
where
    T: std::str::FromStr + PartialOrd + std::fmt::Display,
{
    let parsed = text.parse().ok().filter(|n| range.contains(n));
    parsed.ok_or_else(|| format!("takes a whole number from {} to {}", range.start(), range.end()))
}

pub fn instance(text: &str) -> Result<Arc<Instance>, String> {
    Instance::find(text).map(Arc::new)
}

/// By its number, or by its name, such as `host2`.
pub fn host(text: &str) -> Result<u8, String> {
    number(text.to_lowercase().trim_start_matches("host"), 0..=MAX_HOSTS - 1)
}

pub fn check(text: &str) -> Result<Check, String> {
    match switch(text) {
        Ok(on) => Ok(if on { Check::Report } else { Check::Off }),
        Err(_) if text.eq_ignore_ascii_case("abort") => Ok(Check::Abort),
        Err(_) => Err("takes on, off or abort (or 1, 0)".into()),
    }
}

pub fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "0" | "off" | "no" | "false" => Ok(false),
        _ => Err("takes 1 or 0 (or on/off, yes/no, true/false)".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::Settings;

    fn with(name: &str, value: &str) -> Result<Settings, String> {
        let (settings, error) = Settings::read(|v| (v == format!("FI_SOFTEFA_{name}")).then(|| value.into()));
        error.map_or(Ok(settings), |error| Err(error.to_string()))
    }

    #[test]
    fn values_work_as_people_type_them() {
        assert_eq!(with("DEVICES", " 32\r\n").unwrap().devices, 32);
        assert!(!with("CMA", "Off ").unwrap().cma);
        assert!(with("AS_EFA", "TRUE").unwrap().as_efa);
        assert_eq!(with("DEVICES", " ").unwrap(), Settings::default());
    }

    #[test]
    fn a_bad_value_names_the_variable_and_what_it_takes() {
        assert_eq!(
            with("DEVICES", "33").unwrap_err(),
            "FI_SOFTEFA_DEVICES=\"33\": takes a whole number from 0 to 32"
        );
        assert!(
            with("CMA", "\x1b[2J").unwrap_err().starts_with("FI_SOFTEFA_CMA=\"\\u{1b}[2J\": takes 1 or 0")
        );
    }
}
