//! `softefa devices`, `qps` and `counters`.

use std::time::Duration;

use serde_json::{Map, Value, json};

use super::host::{self, Which};
use super::output::{self, Table, or_dash};
use crate::efa::{Context, Gid, PeerTrace, QpTrace};
use crate::error::Result;

/// A table shows so many of a queue pair's peers. JSON has them all.
const PEERS_SHOWN: usize = 4;

pub fn devices(which: Which, json: bool) -> Result<()> {
    let (mut table, mut list) =
        (Table::new(["DEVICE", "GID", "LINK", "PROCESSES", "QPS", "SENT", "RECEIVED"]), vec![]);
    let devices = which.open()?;
    for device in &devices {
        let (processes, qps) = (host::programs(device).len(), device.qp_traces().len());
        let [sent, received] = ["tx_bytes", "rx_bytes"].map(|name| device.counter(name).unwrap_or(0));
        table.row([
            host::label(device, host::is_cluster(&devices)),
            device.gid().to_string(),
            output::amount(device.profile.link_bits_per_second as f64, "b/s"),
            processes.to_string(),
            format!("{qps} of {}", device.profile.max_qp),
            output::amount(sent as f64, "B"),
            output::amount(received as f64, "B"),
        ]);
        list.push(json!({
            "device": device.name(), "host": device.host(), "gid": device.gid().to_string(),
            "link_bits_per_second": device.profile.link_bits_per_second, "processes": processes,
            "qps": qps, "max_qps": device.profile.max_qp, "tx_bytes": sent, "rx_bytes": received,
        }));
    }
    if json { output::print_json(&list.into()) } else { output::print(table) }
}

pub fn qps(which: Which, json: bool) -> Result<()> {
    let heading = ["DEVICE", "QP", "TYPE", "STATE", "PID", "PROCESS", "JOB", "AGE", "UDP", "PEERS"];
    let (mut table, mut list) = (Table::new(heading), vec![]);
    let devices = which.open()?;
    for device in &devices {
        let users = device.users();
        for qp in device.qp_traces() {
            let job = users.iter().find(|user| user.id == qp.user).map_or("", |user| &user.job);
            let (kind, process) = (format!("{:?}", qp.kind).to_uppercase(), host::process_name(qp.pid));
            let age = Duration::from_secs(qp.created.elapsed().unwrap_or_default().as_secs());
            table.row([
                host::label(device, host::is_cluster(&devices)),
                qp.addr.qpn.to_string(),
                kind.clone(),
                qp.state.to_string(),
                qp.pid.to_string(),
                or_dash(&process),
                or_dash(job),
                humantime::format_duration(age).to_string().replace(' ', ""),
                qp.udp_port.map_or("-".into(), |port| port.to_string()),
                or_dash(&peers(&qp, device, &devices)),
            ]);
            let peer = |peer: &PeerTrace| json!({"gid": peer.gid.to_string(), "qp": peer.qpn, "udp_port": peer.udp_port});
            list.push(json!({
                "device": device.name(), "host": device.host(), "qp": qp.addr.qpn, "type": kind,
                "state": qp.state.to_string(),
                "pid": qp.pid, "process": process, "job": job,
                "created": humantime::format_rfc3339_micros(qp.created).to_string(),
                "gid": qp.addr.gid.to_string(), "udp_port": qp.udp_port,
                "peers": qp.peers.iter().map(peer).collect::<Value>(), "more_peers": qp.more_peers,
                "counters": counter_values(|name| device.qp_counter(qp.addr.qpn, name)),
            }));
        }
    }
    if json { output::print_json(&list.into()) } else { output::print(table) }
}

/// A peer on the same device goes by its number alone.
fn peers(qp: &QpTrace, own: &Context, devices: &[Context]) -> String {
    let device = |gid: Gid| {
        let host = own.host_of(gid).unwrap_or(own.host());
        let known =
            devices.iter().find(|device| (device.host(), device.gid().device()) == (host, gid.device()));
        let name = known.map_or_else(|| format!("efa_{}", gid.device()), Context::name);
        if host == own.host() { name } else { format!("host{host}/{name}") }
    };
    let name = |peer: &PeerTrace| match peer.udp_port {
        Some(port) => format!("[{}]:{}/udp:{port}", peer.gid, peer.qpn),
        None if peer.gid == qp.addr.gid => peer.qpn.to_string(),
        None => format!("{}:{}", device(peer.gid), peer.qpn),
    };
    let mut names: Vec<_> = qp.peers.iter().take(PEERS_SHOWN).map(name).collect();
    if qp.peers.len() > PEERS_SHOWN {
        let over = if qp.more_peers { "over " } else { "" };
        names.push(format!("and {over}{} more", qp.peers.len() - PEERS_SHOWN));
    }
    names.join(", ")
}

fn counter_values(read: impl Fn(&str) -> Option<u64>) -> Map<String, Value> {
    Context::counter_names().filter_map(|name| Some((name.into(), read(name)?.into()))).collect()
}

pub fn counters(which: Which, json: bool) -> Result<()> {
    let devices = which.open()?;
    if json {
        let entry = |d: &Context| json!({"device": d.name(), "host": d.host(), "counters": counter_values(|name| d.counter(name))});
        return output::print_json(&devices.iter().map(entry).collect());
    }
    let labels = devices.iter().map(|device| host::label(device, host::is_cluster(&devices)));
    let mut table = Table::new(["COUNTER".into()].into_iter().chain(labels));
    for name in Context::counter_names() {
        let values = devices.iter().map(|device| device.counter(name).unwrap_or(0).to_string());
        table.row([name.into()].into_iter().chain(values));
    }
    output::print(table)
}
