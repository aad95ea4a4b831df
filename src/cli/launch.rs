//! The environment in which a program finds softefa, selects it, and has its settings.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use super::preload::Unpacked;
use super::{host, mpi, output, plugin, preload};
use crate::efa::Faults;
use crate::error::{Context, Result};
use crate::instance::Instance;
use crate::os::sys;
use crate::settings::{self, Check, MAX_DEVICES, MAX_HOSTS, MAX_JOB, Settings};

/// The flags that `run` and `hunt` share. Each overrides its `FI_SOFTEFA_*` variable.
#[derive(clap::Args, Clone, Default)]
pub struct Options {
    /// Take the provider name efa, for programs that hard-code it
    #[arg(long)]
    pub as_efa: bool,
    /// Run AWS's own provider, UCX or any verbs program, over softefa's libibverbs
    #[arg(long, conflicts_with = "as_efa")]
    pub verbs: bool,
    /// Refuse, report and wait as AWS's provider does; =off does not
    #[arg(long, value_name = "ON", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    #[arg(value_parser = |text: &str| settings::switch(text.trim()))]
    pub strict: Option<bool>,
    /// Number of devices, up to 32
    #[arg(long, value_name = "N", value_parser = |text: &str| settings::number(text.trim(), 0..=MAX_DEVICES))]
    pub devices: Option<u8>,
    /// Show the devices and PCI tree of an instance type, such as p5en.48xlarge, or of a TOML file
    #[arg(long, value_name = "TYPE", conflicts_with = "devices", value_parser = |text: &str| settings::instance(text.trim()))]
    pub instance: Option<Arc<Instance>>,
    /// Load a stand-in for CUDA's memory calls, with so many GPUs [default: the instance type's]
    #[arg(long, value_name = "N", value_parser = |text: &str| settings::number(text.trim(), 0..=MAX_DEVICES))]
    pub gpus: Option<u8>,
    /// Spread an MPI job's ranks over so many simulated hosts, up to 64
    #[arg(long, value_name = "N", value_parser = |text: &str| settings::number(text.trim(), 1..=MAX_HOSTS))]
    pub hosts: Option<u8>,
    /// Run on this simulated host, from 0
    #[arg(long, value_name = "K", conflicts_with = "hosts", value_parser = |text: &str| settings::host(text.trim()))]
    pub host: Option<u8>,
    /// Network interface through which to reach other hosts
    #[arg(long, value_name = "NAME")]
    pub iface: Option<String>,
    /// File with the secret that seals packets between hosts
    #[arg(long, value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// Faults to inject: explore, chaos, efa-timing, or a list such as delay=15us,drop=1%
    #[arg(long, value_name = "LIST", value_parser = |list: &str| list.parse::<Faults>().map(|_| list.to_owned()))]
    pub faults: Option<String>,
    /// Seed for the faults' choices
    #[arg(long, value_name = "N", value_parser = |text: &str| settings::number(text.trim(), 0..=u64::MAX))]
    pub seed: Option<u64>,
    /// Report misuse that hardware would punish; =abort stops at the first, =off does not check
    #[arg(long, value_name = "HOW", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    #[arg(value_parser = |text: &str| settings::check(text.trim()))]
    pub check: Option<Check>,
    /// Name by which `softefa fault` finds the job [default: a unique one]
    #[arg(long, value_name = "NAME", value_parser = job)]
    pub job: Option<String>,
}

fn job(name: &str) -> Result<String, String> {
    let fits = (1..=MAX_JOB).contains(&name.trim().len());
    fits.then(|| name.trim().into()).ok_or(format!("takes a name of 1 to {MAX_JOB} bytes"))
}

impl Options {
    /// The flags that parse to these options.
    pub fn words(&self) -> Vec<OsString> {
        let flag = |name: &str, value: Option<OsString>| value.map(|value| vec![name.into(), value]);
        let check = self.check.map(|check| match check {
            Check::Off => "--check=off",
            Check::Report => "--check",
            Check::Abort => "--check=abort",
        });
        let flags = [
            flag("--faults", self.faults.clone().map(Into::into)),
            flag("--seed", self.seed.map(|seed| seed.to_string().into())),
            check.map(|word| vec![word.into()]),
            self.strict.map(|is_on| vec![if is_on { "--strict" } else { "--strict=off" }.into()]),
            self.as_efa.then(|| vec!["--as-efa".into()]),
            self.verbs.then(|| vec!["--verbs".into()]),
            flag("--devices", self.devices.map(|count| count.to_string().into())),
            flag("--instance", self.instance.as_ref().map(|instance| instance.source.clone().into())),
            flag("--gpus", self.gpus.map(|count| count.to_string().into())),
            flag("--hosts", self.hosts.map(|count| count.to_string().into())),
            flag("--host", self.host.map(|host| host.to_string().into())),
            flag("--iface", self.iface.clone().map(Into::into)),
            flag("--key-file", self.key_file.clone().map(Into::into)),
            flag("--job", self.job.clone().map(Into::into)),
        ];
        flags.into_iter().flatten().flatten().collect()
    }

    /// The settings that the program will have, checked here so that a mistake is not reported once per rank.
    pub fn settings(&self) -> Result<Settings> {
        self.override_in(Settings::from_env()?)
    }

    pub fn override_in(&self, mut inherited: Settings) -> Result<Settings> {
        if let Some(instance) = &self.instance {
            inherited.set_instance(instance.clone());
        }
        let key_file = self.key_file.as_ref().or(inherited.key_file.as_ref());
        let verbs = self.verbs || (inherited.verbs && !self.as_efa);
        let settings = Settings {
            as_efa: !verbs && (self.as_efa || inherited.as_efa),
            verbs,
            strict: self.strict.unwrap_or(inherited.strict),
            devices: self.devices.unwrap_or(inherited.devices),
            instance: inherited.instance.filter(|_| self.devices.is_none()),
            gpus: self.gpus.unwrap_or(inherited.gpus),
            // The launcher of a job on several hosts is on the first, and must not tell the ranks so.
            host: self.host.or(inherited.host.filter(|_| self.hosts.is_none())),
            hosts: self.hosts.or(inherited.hosts.filter(|_| self.host.is_none())),
            iface: self.iface.as_ref().map(|name| name.trim().into()).or(inherited.iface),
            key: inherited.key.filter(|_| self.key_file.is_none()),
            // Ranks may start in another directory.
            key_file: key_file.map(std::path::absolute).transpose().context("cannot find the key file")?,
            faults: self.faults.clone().unwrap_or(inherited.faults),
            seed: self.seed.or(inherited.seed),
            check: self.check.unwrap_or(inherited.check),
            job: self.job.clone().unwrap_or(inherited.job),
            ..inherited
        };
        faults(&settings)?;
        if let Some(instance) = &settings.instance {
            let most = instance.gpus().len();
            ensure!(usize::from(settings.gpus) <= most, libc::EINVAL, "{} has {most} GPUs", instance.name());
        }
        // A process that is placed by hand does not know how many hosts there are.
        let count = settings.host.map_or(settings.hosts.unwrap_or(1), |_| MAX_HOSTS);
        if let Some(host) = Faults::hosts(&settings.faults).into_iter().find(|host| *host >= count) {
            return Err(err!(
                libc::EINVAL,
                "the faults name host {host}, which takes --hosts {} or more",
                host + 1
            ));
        }
        if let Some(path) = &settings.key_file {
            std::fs::File::open(path).context(format_args!("cannot read the key file {path:?}"))?;
        }
        if settings.iface.is_some() {
            // Only opening a device shows whether the interface and the key are usable.
            host::look_at(0, &settings)?;
        }
        Ok(settings)
    }
}

pub fn faults(settings: &Settings) -> Result<Faults> {
    settings.faults.parse().map_err(|why| err!(libc::EINVAL, "FI_SOFTEFA_FAULTS: {why}"))
}

/// Fails as starting the program would, but before anything has been changed.
pub fn find_program(name: &OsStr) -> Result<()> {
    let places: Vec<PathBuf> = match std::env::var_os("PATH") {
        _ if name.as_encoded_bytes().contains(&b'/') => vec![name.into()],
        path => {
            std::env::split_paths(&path.unwrap_or("/bin:/usr/bin".into())).map(|dir| dir.join(name)).collect()
        }
    };
    let runs =
        |path: &PathBuf| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    match () {
        () if places.iter().any(runs) => Ok(()),
        () if places.iter().any(|path| path.exists()) => {
            Err(err!(libc::EACCES, "{name:?} is not executable"))
        }
        () if Path::new(name).is_file() => {
            Err(err!(libc::ENOENT, "{name:?} is not on PATH; put ./ before it"))
        }
        () => Err(err!(libc::ENOENT, "there is no program {name:?}")),
    }
}

/// Makes commands that run over softefa.
pub struct Launcher {
    pub provider: &'static str,
    selection: BTreeMap<String, OsString>,
    /// Those that ranks on other hosts need too.
    for_preloading: BTreeMap<String, OsString>,
}

impl Launcher {
    pub fn new(settings: &Settings) -> Result<Self> {
        let provider = if settings.as_efa || settings.verbs { "efa" } else { "softefa" };
        let plugin = plugin::find()?;
        let mut search = OsString::from(plugin.parent().unwrap_or(&plugin));
        ensure!(
            !search.as_encoded_bytes().contains(&b':'),
            libc::EINVAL,
            "libfabric cannot search {search:?}, which has a colon in it; move softefa elsewhere"
        );
        if let Some(theirs) = std::env::var_os("FI_PROVIDER_PATH").filter(|path| !path.is_empty()) {
            // A leading @ sets the order of preference, and has to stay in front.
            search = match theirs.as_encoded_bytes()[0] {
                b'@' => [theirs, search].join(OsStr::new(":")),
                _ => [search, theirs].join(OsStr::new(":")),
            };
        }
        let Unpacked { variables: for_preloading, cluster } = preload::unpack(&plugin, settings)?;
        let mut selection = mpi::selection(provider, cluster.as_ref());
        selection.insert("FI_PROVIDER_PATH".into(), search);
        selection.insert("FI_PROVIDER".into(), provider_list(provider).into());
        Ok(Self { provider, selection, for_preloading })
    }

    /// `program` is not empty.
    pub fn command(&self, settings: &Settings, program: &[impl AsRef<OsStr>]) -> Command {
        let text = |text: &str| (!text.is_empty()).then(|| OsString::from(text));
        // An instance type turns these on, unless they are given.
        let switch =
            |is_on: bool| (is_on || settings.instance.is_some()).then(|| u8::from(is_on).to_string().into());
        let check = match settings.check {
            Check::Off => "",
            Check::Report => "1",
            Check::Abort => "abort",
        };

        let variables = [
            ("AS_EFA", switch(settings.as_efa)),
            ("VERBS", settings.verbs.then(|| "1".into())),
            ("STRICT", switch(settings.strict)),
            ("INSTANCE", settings.instance.as_ref().and_then(|instance| text(&instance.source))),
            (
                "GPUS",
                (settings.gpus > 0 || settings.instance.is_some()).then(|| settings.gpus.to_string().into()),
            ),
            ("HOST", settings.host.map(|host| host.to_string().into())),
            ("HOSTS", settings.hosts.map(|count| count.to_string().into())),
            ("DEVICES", text(&settings.devices.to_string())),
            ("IFACE", settings.iface.as_deref().and_then(text)),
            ("KEY", settings.key.as_ref().and_then(|key| text(&key.0))),
            ("KEY_FILE", settings.key_file.clone().map(Into::into)),
            ("FAULTS", text(&settings.faults)),
            ("SEED", settings.seed.map(|seed| seed.to_string().into())),
            ("REPLAY", settings.replay.clone().map(Into::into)),
            ("FINDINGS", settings.findings.clone().map(Into::into)),
            ("CHECK", text(check)),
            ("TRACE", settings.trace.clone().map(Into::into)),
            ("JOB", text(&job_name(settings, program[0].as_ref()))),
            ("LAUNCHER", text(&std::process::id().to_string())),
        ];
        let mut command = Command::new(&program[0]);
        command.envs(&self.selection).envs(&self.for_preloading);
        for (name, value) in variables {
            match value {
                Some(value) => command.env(format!("FI_SOFTEFA_{name}"), value),
                None => command.env_remove(format!("FI_SOFTEFA_{name}")),
            };
        }
        let mut args: Vec<OsString> = program[1..].iter().map(Into::into).collect();
        mpi::forward(&mut command, &mut args, |name| self.for_preloading.contains_key(name));
        command.args(args);
        command
    }
}

/// The value for FI_PROVIDER: the user's list if it has us in it. Another is replaced, since activating
/// conda's libfabric sets one.
fn provider_list(provider: &str) -> String {
    let theirs = std::env::var("FI_PROVIDER").unwrap_or_default();
    if !theirs.starts_with('^') && theirs.split(',').any(|name| name.eq_ignore_ascii_case(provider)) {
        return theirs;
    }
    if !theirs.is_empty() && !theirs.starts_with('^') {
        output::note(format_args!("using FI_PROVIDER={provider} in place of {theirs:?}"));
    }
    provider.into()
}

/// The one in the settings, or else a new one.
pub fn job_name(settings: &Settings, program: &OsStr) -> String {
    if !settings.job.is_empty() {
        return settings.job.clone();
    }
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    let plain = name.chars().filter(|c| c.is_ascii_alphanumeric() || "._".contains(*c)).take(16);
    let name = Some(plain.collect::<String>()).filter(|name| !name.is_empty());
    format!("{}-{:08x}", name.as_deref().unwrap_or("job"), sys::random() as u32)
}
