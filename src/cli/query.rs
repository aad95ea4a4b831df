//! `softefa query`: one management datagram, and its reply.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::host::{self, Which};
use super::output::{self, Table};
use crate::efa::Context;
use crate::efa::mad::{Attribute, Channel, NodeName, Options, Reading};
use crate::error::Result;
use crate::settings::{self, Settings};

#[derive(Clone, Copy, clap::ValueEnum)]
enum What {
    /// A node's type, GUIDs and number of ports
    Nodeinfo,
    /// A port's LID, state, width, speed and MTU
    Portinfo,
    /// The subnet administrator's path from here to the target
    Path,
    /// A port's traffic, in packets and in words of 4 bytes
    Counters,
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(ignore_case = true)]
    what: What,
    /// The target, by directed route: 0 is this port (the default), 0,1 the switch, 0,1,N device N-1
    #[arg(long, value_parser = NodeName::route, conflicts_with = "gid")]
    route: Option<NodeName>,
    /// The target, by GID, on this host or another
    #[arg(long, value_parser = gid)]
    gid: Option<NodeName>,
    /// Which of the switch's ports, for portinfo and counters
    #[arg(long, value_name = "N", value_parser = |text: &str| settings::number(text.trim(), 0..=u8::MAX))]
    port: Option<u8>,
    /// Ask the subnet administrator about the target
    #[arg(long)]
    sa: bool,
    /// As --sa, with the administrator at this route or GID
    #[arg(long, value_name = "ROUTE|GID", value_parser = route_or_gid)]
    sa_path: Option<NodeName>,
    #[command(flatten)]
    from: Origin,
}

/// Where requests start, and how they are sent.
#[derive(clap::Args)]
#[command(about = None, mut_arg("device", |arg| arg.help("Ask from this device, such as efa_1 or 1 [default: efa_0]")))]
pub struct Origin {
    #[command(flatten)]
    which: Which,
    /// How long each try waits for its reply
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = timeout)]
    timeout: Duration,
    /// How many times a request is sent, at most
    #[arg(long, value_name = "N", default_value = "3", value_parser = |text: &str| settings::number(text.trim(), 1..=u32::MAX))]
    tries: u32,
    /// Trace to standard error: -d for a line for each request, -dd for whole MADs
    #[arg(short, long, action = clap::ArgAction::Count)]
    debug: u8,
}

fn gid(text: &str) -> Result<NodeName> {
    // Addresses are printed with their GID in brackets.
    let address = text.trim().trim_matches(['[', ']']).parse::<Ipv6Addr>();
    NodeName::gid(
        address.map_err(|_| err!(libc::EINVAL, "takes a GID, as `softefa devices` shows them"))?.octets(),
    )
}

fn route_or_gid(text: &str) -> Result<NodeName> {
    if text.contains(':') { gid(text) } else { NodeName::route(text) }
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(3600);
    let timeout = settings::duration(text.trim()).filter(|timeout| allowed.contains(timeout));
    timeout.ok_or("takes a time with its unit, from 1ms to 1h")
}

impl Origin {
    /// The host and the number of the first device that the flags allow, for each host. Our own host comes first.
    pub fn places(&self) -> Result<Vec<(u8, u8)>> {
        let own = Settings::from_env()?.host.unwrap_or(0);
        let mut places = Vec::from_iter(
            self.which.open()?.iter().map(|device| (device.host() as u8, device.dev_idx as u8)),
        );
        ensure!(!places.is_empty(), libc::ENODEV, "there are no devices: FI_SOFTEFA_DEVICES is 0");
        places.dedup_by_key(|(host, _)| *host);
        places.sort_by_key(|(host, _)| *host != own);
        Ok(places)
    }

    pub fn open(&self, (host, from): (u8, u8), options: Options) -> Result<Channel> {
        let last = Which::on_host(host).open()?.last().map_or(from, |device| device.dev_idx as u8);
        // Unlike a mere look at the host, requests are subject to the faults in our own settings, and to others' outages.
        let settings = host::on_host(host, &Settings::from_env()?);
        let devices = (0..=last)
            .map(|index| Context::look_at(index, &settings).inspect(Context::share_outages).map(Arc::new));
        let options =
            Options { timeout: self.timeout, tries: self.tries, trace: self.debug.into(), ..options };
        Channel::open(&devices.collect::<Result<Vec<_>>>()?, from.into(), options)
    }
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let attribute = match args.what {
        What::Nodeinfo | What::Path if args.port.is_some() => {
            return Err(err!(libc::EINVAL, "--port goes with portinfo or counters"));
        }
        What::Nodeinfo => Attribute::NodeInfo,
        What::Portinfo => Attribute::PortInfo,
        What::Path => Attribute::PathRecord,
        What::Counters => Attribute::PortCountersExtended,
    };
    let channel = args.from.open(
        args.from.places()?[0],
        Options {
            target: args.route.or(args.gid).or(Some(NodeName::Route(vec![]))),
            through_sa: args.sa || args.sa_path.is_some(),
            sa: args.sa_path,
            ..Options::default()
        },
    )?;
    let reply = channel.get(attribute, args.port.unwrap_or(0))?;
    let fields = reply.data_fields().map(|field| (field.name(), reply.read(field)));
    if json {
        return output::print_json(&fields.map(|(name, reading)| (name, to_json(reading))).collect());
    }
    let mut table = Table::new(["FIELD", "VALUE"]);
    fields.for_each(|(name, reading)| table.row([name, reading.to_string()]));
    output::print(table)
}

fn to_json(reading: Reading) -> Value {
    match reading {
        Reading::Number(number) => number.into(),
        Reading::Text(text) => text.into(),
    }
}
