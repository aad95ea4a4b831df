//! `softefa fault`: shows and changes the faults of programs that are running.

use std::collections::BTreeSet;

use serde_json::json;

use super::host::{self, Which};
use super::output::{self, Table, or_dash};
use crate::efa::{Context, Faults, MAX_QPN, QpTrace, User};
use crate::error::Result;
use crate::settings;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  softefa fault                          show what is in force
  softefa fault delay=15us,drop=1%       for the one job that is running
  softefa fault --job nightly port=down
  softefa fault --qp 3 fail=10%
  softefa fault --host 2 port=down
  softefa fault clear

A list replaces the one in force, and ends with the process.")]
pub struct Args {
    /// The faults, as for `softefa run --faults`, or `clear`
    list: Vec<String>,
    #[command(flatten)]
    which: Which,
    /// Only this queue pair
    #[arg(long, value_name = "N")]
    #[arg(value_parser = |text: &str| settings::number(text.trim(), 0..=MAX_QPN as u16 - 1))]
    qp: Option<u16>,
    /// Only these processes
    #[arg(long, value_delimiter = ',', value_parser = |text: &str| settings::number(text.trim(), 1..=u32::MAX))]
    pid: Vec<u32>,
    /// Only this job
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
}

/// One process on one device.
struct Selected<'a> {
    device: &'a Context,
    user: User,
    /// The process's queue pairs that the flags select.
    qps: Vec<QpTrace>,
}

impl Args {
    fn select<'a>(&self, devices: &'a [Context]) -> Vec<Selected<'a>> {
        let mut targets = Vec::new();
        for device in devices {
            let mut all = device.qp_traces();
            all.retain(|qp| self.qp.is_none_or(|qpn| qpn == qp.addr.qpn));
            for user in host::programs(device) {
                let qps: Vec<_> = all.iter().filter(|qp| qp.user == user.id).cloned().collect();
                if (self.qp.is_none() || !qps.is_empty())
                    && (self.pid.is_empty() || self.pid.contains(&user.pid))
                    && self.job.as_ref().is_none_or(|job| job.trim() == user.job)
                {
                    targets.push(Selected { device, user, qps });
                }
            }
        }
        targets
    }

    /// A change must not reach a job that was not meant.
    fn check(&self, targets: &[Selected]) -> Result<()> {
        ensure!(
            !targets.is_empty(),
            libc::ESRCH,
            "no running program matches; `softefa fault` lists them all"
        );
        if let Some(pid) = self.pid.iter().find(|pid| targets.iter().all(|target| target.user.pid != **pid)) {
            return Err(err!(
                libc::ESRCH,
                "process {pid} does not match; `softefa fault` lists those running"
            ));
        }
        if let (Some(qpn), [_, _, ..]) = (self.qp, targets) {
            return Err(err!(
                libc::EINVAL,
                "several devices have a QP {qpn}; choose one with --device and --host"
            ));
        }
        // Nothing says that two processes with no job name belong together.
        let selector = |Selected { user, .. }: &Selected| match user.job.as_str() {
            "" => format!("--pid {}", user.pid),
            job => format!("--job {}", output::quote(job.as_ref())),
        };
        let jobs = Vec::from_iter(targets.iter().map(selector).collect::<BTreeSet<_>>());
        ensure!(
            jobs.len() == 1 || self.job.is_some() || !self.pid.is_empty(),
            libc::EINVAL,
            "{} jobs are running, so nothing was changed; choose with one of: {}",
            jobs.len(),
            jobs.join(", ")
        );
        Ok(())
    }
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let list = args.list.join(" ");
    let list = if list.trim().eq_ignore_ascii_case("clear") { "none" } else { &list };
    list.parse::<Faults>().map_err(|why| err!(libc::EINVAL, "{why}"))?;
    let devices = args.which.open()?;
    if !args.list.is_empty() {
        let targets = args.select(&devices);
        args.check(&targets)?;
        let is_reached = |host: &u8| targets.iter().any(|target| target.device.host() == u32::from(*host));
        if let Some(host) = Faults::hosts(list).iter().find(|host| !is_reached(host)) {
            return Err(err!(libc::ESRCH, "none of those programs is on host{host}"));
        }
        targets.iter().try_for_each(|target| target.device.set_faults(target.user.id, args.qp, list))?;
    }
    show(&args.select(&devices), host::is_cluster(&devices), json)
}

/// The last change, or else the setting that the process started with.
fn in_force(user: &User) -> String {
    let started_with = || {
        let environment = std::fs::read(format!("/proc/{}/environ", user.pid)).ok()?;
        let list =
            environment.split(|byte| *byte == 0).find_map(|entry| entry.strip_prefix(b"FI_SOFTEFA_FAULTS="));
        Some(Faults::items(&String::from_utf8_lossy(list?)).join(",")).filter(|list| !list.is_empty())
    };
    Some(user.faults.clone()).filter(|list| !list.is_empty()).or_else(started_with).unwrap_or("none".into())
}

fn show(targets: &[Selected], in_cluster: bool, json: bool) -> Result<()> {
    let (mut table, mut list) = (Table::new(["JOB", "PID", "PROCESS", "DEVICE", "QP", "FAULTS"]), vec![]);
    for Selected { device, user, qps } in targets {
        let process = host::process_name(user.pid);
        let own =
            qps.iter().filter(|qp| !qp.faults.is_empty()).map(|qp| (Some(qp.addr.qpn), qp.faults.clone()));
        for (qpn, faults) in [(None, in_force(user))].into_iter().chain(own) {
            list.push(json!({
                "job": user.job, "pid": user.pid, "process": process, "device": device.name(), "qp": qpn,
                "host": device.host(), "faults": faults,
            }));
            let qpn = qpn.map_or("all".into(), |qpn| qpn.to_string());
            table.row([
                or_dash(&user.job),
                user.pid.to_string(),
                or_dash(&process),
                host::label(device, in_cluster),
                qpn,
                faults,
            ]);
        }
    }
    if json { output::print_json(&list.into()) } else { output::print(table) }
}
