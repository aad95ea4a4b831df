//! `softefa doctor`: whether programs here can use softefa, and what to do if not.

use std::process::Stdio;
use std::sync::Arc;

use serde_json::{Value, json};

use super::host::Which;
use super::launch::{Launcher, Options};
use super::{output, plugin, supervisor};
use crate::error::{Context, Result};
use crate::instance::Instance;
use crate::os::libfabric::{self, Libfabric};
use crate::os::sys;
use crate::settings::{self, MAX_DEVICES, Settings};

const OLDEST_LIBFABRIC: (u32, u32) = (1, 17);
/// What a child reads from its parent's memory.
static SPECIMEN: [u8; 7] = *b"softefa";

const NEWER_LIBFABRIC: &str = "NIXL, Mooncake and the NCCL plugin need libfabric 2. conda-forge has it: run them in an \
    environment made by `micromamba create -n efa -c conda-forge libfabric python`";

#[derive(clap::Args)]
pub struct Args {
    /// Be the child, which has a program's environment. This is the address of the parent's specimen.
    #[arg(long, hide = true)]
    probe: Option<u64>,
    /// Check what `softefa run --verbs` needs
    #[arg(long)]
    verbs: bool,
    /// Check what `softefa run --instance` needs
    #[arg(long, value_name = "TYPE", value_parser = |text: &str| settings::instance(text.trim()))]
    instance: Option<Arc<Instance>>,
    /// Check what `softefa run --gpus` needs
    #[arg(long, value_name = "N", value_parser = |text: &str| settings::number(text.trim(), 0..=MAX_DEVICES))]
    gpus: Option<u8>,
}

fn ok(check: &str, found: String) -> Value {
    json!({"check": check, "status": "ok", "found": found, "remedy": null})
}

fn failed(check: &str, found: impl ToString, remedy: &str) -> Value {
    json!({"check": check, "status": "failed", "found": found.to_string(), "remedy": remedy})
}

pub fn run(args: Args, json: bool) -> Result<()> {
    if let Some(specimen) = args.probe {
        return probe(specimen);
    }
    let mut checks = vec![match Options::default().settings().and_then(|_| Which::default().open()) {
        Ok(_) if Settings::from_env_lossy().devices == 0 => {
            failed("devices", "there are none", "unset FI_SOFTEFA_DEVICES")
        }
        Ok(devices) => {
            ok("devices", devices.iter().map(|device| device.name()).collect::<Vec<_>>().join(", "))
        }
        Err(error) => failed("devices", error, "correct the FI_SOFTEFA_ setting, or make room in /dev/shm"),
    }];
    checks.extend(ask_child(args)?);

    let failures = checks.iter().filter(|check| check["status"] == "failed").count();
    if json {
        output::print_json(&checks.into())?;
    } else {
        let mut table = output::Table::new(["CHECK", "STATUS", "FOUND"]);
        for check in &checks {
            table.row(["check", "status", "found"].map(|field| check[field].as_str().unwrap_or_default()));
            if let Some(remedy) = check["remedy"].as_str() {
                table.row(["", "", &format!("Remedy: {remedy}")]);
            }
        }
        output::print(table)?;
    }
    ensure!(failures == 0, libc::EIO, "{failures} of the checks failed");
    Ok(())
}

/// Loading happens in a child, so that a crash is a finding too.
fn ask_child(Args { verbs, instance, gpus, .. }: Args) -> Result<Vec<Value>> {
    let us = std::env::current_exe().context("cannot find the softefa command itself")?;
    let words =
        [us.into_os_string(), "doctor".into(), format!("--probe={}", SPECIMEN.as_ptr() as u64).into()];
    let mut inherited = Settings::from_env_lossy();
    instance.into_iter().for_each(|instance| inherited.set_instance(instance));
    let (verbs, gpus) = (verbs || inherited.verbs, gpus.unwrap_or(inherited.gpus));
    let settings = Settings { trace: None, verbs, gpus, as_efa: inherited.as_efa && !verbs, ..inherited };
    let mut command = match Launcher::new(&settings) {
        Ok(launcher) => {
            let mut command = launcher.command(&settings, &words);
            command.env("FI_PROVIDER", launcher.provider);
            command
        }
        Err(error) if plugin::find().is_ok() && (verbs || gpus > 0 || settings.instance.is_some()) => {
            return Ok(vec![failed(if verbs { "verbs" } else { "preloading" }, error, "see the message")]);
        }
        // The child will say that the plugin is missing, and can still check the rest.
        Err(_) => {
            let mut command = std::process::Command::new(&words[0]);
            command.args(&words[1..]);
            command
        }
    };
    let child = command.stderr(Stdio::inherit()).output().context("cannot start a child")?;
    let lines = child.stdout.split(|byte| *byte == b'\n');
    let mut checks: Vec<Value> = lines.filter_map(|line| serde_json::from_slice(line).ok()).collect();
    if !child.status.success() {
        let found = format!("the process that loaded it {}", supervisor::describe(child.status));
        checks.push(failed("plugin", found, "rebuild it with `make`, and run with FI_LOG_LEVEL=info"));
    }
    Ok(checks)
}

fn probe(specimen: u64) -> Result<()> {
    output::print_json(&cross_memory_attach(specimen))?;
    let library = Libfabric::load();
    let install =
        "install libfabric 1.17 or later (Debian: libfabric1), or add its directory to LD_LIBRARY_PATH";
    output::print_json(&match &library {
        Ok(library) => {
            let found = format!("{}.{} at {}", library.version().0, library.version().1, library.path);
            if library.version() < OLDEST_LIBFABRIC {
                failed("libfabric", found, install)
            } else if library.version() < (2, 0) {
                json!({"check": "libfabric", "status": "ok", "found": found, "remedy": NEWER_LIBFABRIC})
            } else {
                ok("libfabric", found)
            }
        }
        Err(why) => failed("libfabric", why, install),
    })?;
    let settings = Settings::from_env_lossy();
    output::print_json(&if settings.verbs { verbs(library.ok()) } else { plugin(library.ok()) })?;
    let of_instance = settings.instance.as_deref().map(instance);
    of_instance.into_iter().chain(gpus(settings.gpus)).try_for_each(|check| output::print_json(&check))
}

fn instance(instance: &Instance) -> Value {
    let shown = std::fs::read_to_string("/sys/class/dmi/id/product_name").unwrap_or_default();
    if shown.trim() != instance.name() {
        return failed(
            "instance",
            "its files do not show",
            "let LD_PRELOAD through, and use a dynamic build of softefa",
        );
    }
    ok("instance", format!("{}, with {} EFAs", instance.name(), instance.efas().len()))
}

/// `None` where there is no CUDA, real or ours.
fn gpus(count: u8) -> Option<Value> {
    Some(match (count, crate::os::gpu::cuda_device_count()) {
        (0, None) => return None,
        (0, Some(_)) => ok(
            "GPUs",
            "there is a real CUDA, for whose memory FI_HMEM is not offered; --gpus replaces it".into(),
        ),
        (_, Some(seen @ 1..)) => {
            ok("GPUs", format!("{seen} simulated, which hold memory and run no kernels"))
        }
        _ => failed(
            "GPUs",
            "the stand-in for CUDA does not start",
            "check CUDA_VISIBLE_DEVICES, and allow 100 GiB of address space",
        ),
    })
}

fn verbs(library: Option<Libfabric>) -> Value {
    match library.and_then(|library| library.first_info()) {
        Some(info) if info.contains("prov_name: efa\n") => {
            ok("verbs", "AWS's provider finds the devices".into())
        }
        _ => failed(
            "verbs",
            "libfabric offers no provider efa; programs that use verbs themselves may still run",
            "install a libfabric that has it, as Debian's and conda-forge's do; `FI_LOG_LEVEL=warn softefa doctor --verbs` shows more",
        ),
    }
}

fn plugin(library: Option<Libfabric>) -> Value {
    let path = match plugin::find() {
        Ok(path) => path,
        Err(error) if error.errno == libc::ENOPKG => {
            return failed("plugin", error, "keep bin/softefa and lib/ side by side, as in build/");
        }
        Err(error) => return failed("plugin", error, "give softefa a directory that it can write to"),
    };
    if let Err(why) = libfabric::symbol(&path, c"fi_prov_ini") {
        return failed("plugin", why, "rebuild it on this machine with `make`");
    }
    let Some(library) = library else {
        return failed("plugin", "there is no libfabric to load it", "see above");
    };
    let name = if Settings::from_env_lossy().as_efa { "efa" } else { "softefa" };
    match library.first_info() {
        Some(info) if info.contains(&format!("prov_name: {name}\n")) => {
            ok("plugin", format!("{} loads as the provider {name}", path.display()))
        }
        _ => failed(
            "plugin",
            format!("libfabric does not offer {name} from {}", path.display()),
            "mend any failure above; `FI_LOG_LEVEL=info softefa doctor` shows libfabric's reason",
        ),
    }
}

/// Yama lets a parent read its child, so only the other way round tells what two ranks may do.
fn cross_memory_attach(specimen: u64) -> Value {
    const CHECK: &str = "cross-memory attach";
    let slower = |found: String, remedy: &str| {
        let found =
            format!("{found}, so large transfers are copied twice, and RDMA waits for its target to run");
        json!({"check": CHECK, "status": "slower", "found": found, "remedy": remedy})
    };
    if !Settings::from_env_lossy().cma {
        return slower("turned off".into(), "unset FI_SOFTEFA_CMA");
    }
    let (mut copy, parent) = ([0; SPECIMEN.len()], std::os::unix::process::parent_id() as i32);
    let read = sys::read_process(copy.as_mut_slice().into(), parent, specimen);
    let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    match (read, yama.trim()) {
        (Ok(()), _) if copy == SPECIMEN => ok(CHECK, "allowed".into()),
        (_, "1") => slower(
            "refused by Yama, except within a job that `softefa run` starts".into(),
            "start programs with `softefa run`, or: sudo sysctl kernel.yama.ptrace_scope=0",
        ),
        (_, "2") => slower("refused by Yama".into(), "sudo sysctl kernel.yama.ptrace_scope=0"),
        (_, "3") => {
            slower("refused by Yama".into(), "set kernel.yama.ptrace_scope=0 in /etc/sysctl.d, and reboot")
        }
        (read, _) => slower(
            format!("refused ({})", read.err().map_or("wrong bytes".into(), |error| error.to_string())),
            "allow process_vm_readv and process_vm_writev; in Docker, --cap-add SYS_PTRACE",
        ),
    }
}
