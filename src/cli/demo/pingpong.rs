//! `softefa demo`: libfabric's fi_pingpong, as server and client over softefa.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::cli::launch::{self, Launcher, Options};
use crate::cli::supervisor::{self, Supervisor};
use crate::cli::{host, output};
use crate::error::Result;
use crate::os::sys;

const LIMIT: Duration = Duration::from_secs(60);
/// A socket's state in /proc/net/tcp.
const LISTENING: &str = "0A";

/// The states of the TCP sockets on a port. Connecting to find out would use up the server's one accept.
fn sockets(port: u16) -> Vec<String> {
    let tables =
        ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| std::fs::read_to_string(path).unwrap_or_default());
    let rows =
        tables.iter().flat_map(|table| table.lines()).map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row.len() > 3 && row[1].ends_with(&format!(":{port:04X}")))
        .map(|row| row[3].into())
        .collect()
}

pub fn run(json: bool) -> Result<()> {
    launch::find_program("fi_pingpong".as_ref()).map_err(|error| {
        err!(error.errno, "{error}; on Debian and Ubuntu it is in the package libfabric-bin. `softefa demo hunt` needs no package")
    })?;
    let settings = Options::default().settings()?;
    let launcher = Launcher::new(&settings)?;
    // Tags select the fabric efa. Without them fi_pingpong takes efa-direct, whose sends are short.
    let pingpong = format!("fi_pingpong -p {} -e rdm -m tagged -c -I 100", launcher.provider);
    let command =
        |role: String| launcher.command(&settings, &Vec::from_iter(format!("{pingpong} {role}").split(' ')));
    // The two first connect over TCP, on a port below those that the kernel gives to outgoing connections.
    let port = (20_000 + (sys::random() % 10_000) as u16..u16::MAX).find(|port| sockets(*port).is_empty());
    let port = port.ok_or_else(|| err!(libc::EADDRINUSE, "no TCP port is free"))?;

    let (mut supervisor, started, before) = (Supervisor::new()?, Instant::now(), host::total("tx_bytes")?);
    supervisor.start(command(format!("-B {port}")))?;
    if !json {
        output::print(&pingpong)?;
    }
    let mut results = Vec::new();
    while supervisor.runs.iter().any(|run| run.status.is_none())
        && supervisor.runs.iter().all(|run| run.status.is_none_or(|status| status.success()))
    {
        ensure!(started.elapsed() < LIMIT, libc::ETIMEDOUT, "fi_pingpong hung; try `softefa doctor`");
        supervisor.step()?;
        match &mut supervisor.runs[..] {
            [_, client] => {
                for line in client.lines.drain(..) {
                    if !json {
                        output::print(output::escape(&line))?;
                    }
                    results.push(line);
                }
            }
            _ if sockets(port).contains(&LISTENING.into()) => {
                supervisor.start(command(format!("-P {port} 127.0.0.1")))?
            }
            _ => {}
        }
    }
    let failure = supervisor.runs.iter().filter_map(|run| run.status).find(|status| !status.success());
    if let Some(status) = failure {
        supervisor.finish().iter().flat_map(|run| &run.lines).for_each(output::note);
        return Err(err!(libc::EIO, "fi_pingpong {}; try `softefa doctor`", supervisor::describe(status)));
    }
    let carried = host::total("tx_bytes")? - before;
    match json {
        true => output::print_json(&json!({"command": pingpong, "output": results, "tx_bytes": carried})),
        false => output::print(format_args!("The adapter carried {}.", output::amount(carried as f64, "B"))),
    }
}
