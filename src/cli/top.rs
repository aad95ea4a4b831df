//! `softefa top`: the rates of each device and queue pair.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

use super::host::{self, Which};
use super::output::{self, Table};
use crate::error::Result;
use crate::settings;

/// Each counter that is shown, with its heading and unit.
const SHOWN: [(&str, &str, &str); 6] = [
    ("tx_bytes", "TX", "B/s"),
    ("rx_bytes", "RX", "B/s"),
    ("tx_pkts", "TX PKTS", "/s"),
    ("rx_pkts", "RX PKTS", "/s"),
    ("rx_drops", "DROPS", "/s"),
    ("retrans_pkts", "RETRANS", "/s"),
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Time between two views
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = super::time::parse)]
    interval: Duration,
    /// Stop after so many views [default: run until Ctrl-C]
    #[arg(long, value_name = "N", value_parser = |text: &str| settings::number(text.trim(), 1..=u64::MAX))]
    count: Option<u64>,
}

/// A device, or one of its queue pairs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Source {
    host: u32,
    index: usize,
    device: String,
    qp: Option<Qp>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Qp {
    number: u16,
    pid: u32,
    /// Tells it from an earlier queue pair with the same number.
    created: SystemTime,
}

struct Sample {
    at: Instant,
    counts: BTreeMap<Source, [u64; SHOWN.len()]>,
}

type Rates = Vec<(Source, [f64; SHOWN.len()])>;

impl Sample {
    fn take(which: &Which) -> Result<Self> {
        let mut counts = BTreeMap::new();
        for device in which.open()? {
            let whole =
                Source { host: device.host(), index: device.dev_idx, device: device.name(), qp: None };
            counts.insert(whole.clone(), SHOWN.map(|(name, ..)| device.counter(name).unwrap_or(0)));
            for trace in device.qp_traces() {
                let qp = Qp { number: trace.addr.qpn, pid: trace.pid, created: trace.created };
                let values = SHOWN.map(|(name, ..)| device.qp_counter(qp.number, name).unwrap_or(0));
                counts.insert(Source { qp: Some(qp), ..whole.clone() }, values);
            }
        }
        Ok(Self { at: Instant::now(), counts })
    }

    /// Devices first, then queue pairs from the busiest down.
    fn rates_since(&self, earlier: &Self) -> Rates {
        let seconds = (self.at - earlier.at).as_secs_f64();
        let rate = |(source, now): (&Source, &[u64; SHOWN.len()])| {
            let before = earlier.counts.get(source).copied().unwrap_or_default();
            (source.clone(), std::array::from_fn(|i| now[i].saturating_sub(before[i]) as f64 / seconds))
        };
        let mut rates: Rates = self.counts.iter().map(rate).collect();
        rates.sort_by_key(|(source, rates)| {
            source.qp.map(|_| std::cmp::Reverse((rates[0] + rates[1]) as u64))
        });
        rates
    }
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let mut earlier = Sample::take(&args.which)?;
    for view in 0..args.count.unwrap_or(u64::MAX) {
        std::thread::sleep(args.interval);
        let sample = Sample::take(&args.which)?;
        let rates = sample.rates_since(&earlier);
        match rustix::termios::tcgetwinsize(std::io::stdout()) {
            _ if json => output::print_json(&to_json(&rates, sample.at - earlier.at))?,
            Ok(size) => {
                output::print(redraw(&table(&rates).to_string(), size.ws_row.into(), size.ws_col.into()))?
            }
            Err(_) => output::print(format_args!("{}{}", if view == 0 { "" } else { "\n" }, table(&rates)))?,
        }
        earlier = sample;
    }
    Ok(())
}

fn table(rates: &Rates) -> Table {
    let mut table =
        Table::new(["DEVICE", "QP", "PID", "PROCESS"].into_iter().chain(SHOWN.map(|shown| shown.1)));
    let is_cluster = rates.iter().any(|(source, _)| source.host != 0);
    // A cluster's unused devices would fill the screen.
    let is_used = |device: &Source| {
        rates
            .iter()
            .any(|(other, _)| other.qp.is_some() && (other.host, other.index) == (device.host, device.index))
    };
    for (source, rates) in
        rates.iter().filter(|(source, _)| !is_cluster || source.index == 0 || is_used(source))
    {
        let place = if is_cluster { format!("host{}/", source.host) } else { String::new() };
        let who = source.qp.map_or(["-"; 3].map(String::from), |qp| {
            [qp.number.to_string(), qp.pid.to_string(), output::or_dash(&host::process_name(qp.pid))]
        });
        let rates = rates.iter().zip(SHOWN).map(|(rate, (.., unit))| output::amount(*rate, unit));
        table.row([place + &source.device].into_iter().chain(who).chain(rates));
    }
    table
}

/// Overwrites the screen with what fits. It changes no mode, so Ctrl-C has nothing to put back.
fn redraw(text: &str, rows: usize, columns: usize) -> String {
    // A terminal that does not know its size says 0.
    let room = |size: usize| size.wrapping_sub(1).max(1);
    let lines =
        text.lines().take(room(rows)).map(|line| line.chars().take(room(columns)).collect::<String>());
    format!("\x1b[H{}\x1b[J", lines.collect::<Vec<_>>().join("\x1b[K\n"))
}

fn to_json(rates: &Rates, elapsed: Duration) -> Value {
    let (mut devices, mut qps) = (vec![], vec![]);
    for (source, rates) in rates {
        let Source { host, device, .. } = source;
        let rates: Value = SHOWN.iter().zip(rates).map(|((name, ..), rate)| (*name, *rate)).collect();
        match source.qp {
            None => devices.push(json!({"device": device, "host": host, "per_second": rates})),
            Some(qp) => qps.push(json!({
                "device": device, "host": host, "qp": qp.number, "pid": qp.pid,
                "process": host::process_name(qp.pid), "per_second": rates,
            })),
        }
    }
    json!({"seconds": elapsed.as_secs_f64(), "devices": devices, "qps": qps})
}
