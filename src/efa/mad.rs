//! Management channels: asking a port, the switch or the subnet administrator, with retries.

use std::fmt;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::context::Context;
use crate::error::Result;
use crate::logging;
use crate::sim::Gid;
use crate::sim::mad::administrator::{NODE_PORT_GUID, PATH_DGID, PATH_SGID, PORT_LID, PORT_NUM};
pub use crate::sim::mad::layout::{self, Attribute};
use crate::sim::mad::{Address, GID_PREFIX, MAX_HOPS, SWITCH_LID, Subnet, guid_of};
pub use crate::sim::mad::{Mad, Reading};
use layout::{
    class, header, node_info, node_record, node_type, path_record, port_counters, port_info, status,
};

/// A node, as a user names it.
#[derive(Clone, Debug)]
pub enum NodeName {
    /// The port by which to leave each node in turn. With none, it is the channel's own port.
    Route(Vec<u8>),
    Gid(Gid),
}

impl NodeName {
    /// Such as "0,1,2".
    pub fn route(text: &str) -> Result<Self> {
        let list = text.trim();
        let ports = list.strip_suffix(',').unwrap_or(list).split(',').map(|port| port.trim().parse());
        let ports: Vec<u8> = ports.collect::<Result<_, _>>().unwrap_or_default();
        ensure!(
            ports.first() == Some(&0),
            libc::EINVAL,
            "{text:?} is not a directed route: give 0 and then port numbers up to 255, such as 0,1,2"
        );
        ensure!(ports.len() <= 1 + MAX_HOPS, libc::EINVAL, "a directed route has {MAX_HOPS} hops at most");
        Ok(Self::Route(ports[1..].into()))
    }

    pub fn gid(bytes: [u8; 16]) -> Result<Self> {
        let gid = Gid::from_bytes(bytes).map(Self::Gid);
        gid.ok_or_else(|| err!(libc::EINVAL, "{} is not the GID of a softefa device", Ipv6Addr::from(bytes)))
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Route(exits) => {
                write!(f, "0{}", exits.iter().map(|port| format!(",{port}")).collect::<String>())
            }
            Self::Gid(gid) => gid.fmt(f),
        }
    }
}

#[derive(Clone)]
pub struct Options {
    pub target: Option<NodeName>,
    /// Ask the administrator about the target, and not the target itself.
    pub through_sa: bool,
    /// Where the administrator is, if it is not the local one.
    pub sa: Option<NodeName>,
    /// How long each try waits for its reply.
    pub timeout: Duration,
    pub tries: u32,
    /// 1 for a line for each try, and 2 for a dump of each MAD as well.
    pub trace: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            target: None,
            through_sa: false,
            sa: None,
            timeout: Duration::from_secs(1),
            tries: 3,
            trace: 0,
        }
    }
}

const LOCAL_SA: Address = Address::Lid(SWITCH_LID);
/// For a request that holds its own route.
const BY_ROUTE: Address = Address::Lid(0xffff);

pub struct Channel {
    subnet: Subnet,
    options: Options,
    sa: Address,
    /// Where the target is, if it was named by GID.
    resolved: Option<Address>,
    next_tid: AtomicU64,
}

impl Channel {
    /// Resolves the paths to the administrator and to a GID, so it may wait as a request does.
    /// `contexts` are on the host's devices, in order from the first.
    pub fn open(contexts: &[Arc<Context>], dev_idx: usize, mut options: Options) -> Result<Self> {
        let devices = Vec::from_iter(contexts.iter().map(|context| context.device.clone()));
        let subnet = Subnet { port: devices[dev_idx].clone(), devices };
        for target in [&mut options.target, &mut options.sa] {
            if let Some(NodeName::Gid(gid)) = target {
                *gid = subnet.own_name_for(*gid);
            }
        }
        let next_tid = AtomicU64::new(crate::os::sys::random() << 32 | 1);
        let mut channel = Self { subnet, options, sa: LOCAL_SA, resolved: None, next_tid };
        if let Some(sa) = &channel.options.sa {
            channel.sa = channel.resolve(sa)?;
        }
        if let Some(target @ NodeName::Gid(gid)) = &channel.options.target {
            let address = channel.resolve(target)?;
            // Each host's administrator has the records of its own devices only.
            if channel.options.sa.is_none() && channel.options.through_sa && channel.is_far(*gid) {
                channel.sa = address;
            }
            channel.resolved = Some(address);
        }
        Ok(channel)
    }

    fn is_far(&self, gid: Gid) -> bool {
        !self.subnet.port.fabric.is_local(gid)
    }

    fn resolve(&self, target: &NodeName) -> Result<Address> {
        let found = match target {
            NodeName::Route(exits) => self
                .follow(exits, Mad::request(Attribute::PortInfo))
                .map(|reply| Address::Lid(port_info::LID.get(reply.data()) as u16)),
            NodeName::Gid(gid) => self.path_to(guid_of(*gid)).map(|reply| match self.is_far(*gid) {
                true => Address::Far(*gid),
                false => Address::Lid(path_record::DLID.get(reply.data()) as u16),
            }),
        };
        found.map_err(|error| {
            let errno = if error.errno == libc::EREMOTEIO { libc::EHOSTUNREACH } else { error.errno };
            err!(errno, "found no path to {target}: {error}")
        })
    }

    fn target(&self) -> Result<&NodeName> {
        self.options.target.as_ref().ok_or_else(|| err!(libc::EDESTADDRREQ, "the channel has no target"))
    }

    fn address(&self) -> Result<Address> {
        match (self.resolved, self.target()?) {
            (Some(address), _) => Ok(address),
            (None, target) => self.resolve(target),
        }
    }

    fn guid(&self) -> Result<u128> {
        match self.target()? {
            NodeName::Gid(gid) => Ok(guid_of(*gid)),
            NodeName::Route(exits) => {
                Ok(node_info::PORT_GUID.get(self.follow(exits, Mad::request(Attribute::NodeInfo))?.data()))
            }
        }
    }

    fn node_record(&self) -> Result<Mad> {
        self.ask(&Mad::lookup(Attribute::NodeRecord, &[(NODE_PORT_GUID, self.guid()?)]), self.sa)
    }

    fn path_to(&self, guid: u128) -> Result<Mad> {
        let [from, to] = [guid_of(self.subnet.port.gid), guid].map(|guid| GID_PREFIX << 64 | guid);
        self.ask(&Mad::lookup(Attribute::PathRecord, &[(PATH_SGID, from), (PATH_DGID, to)]), self.sa)
    }

    /// Gets an attribute of the target. `port` picks one of the switch's; 0 is the node's own.
    /// A reply whose status is not "ok" gives EREMOTEIO.
    pub fn get(&self, attribute: Attribute, port: u8) -> Result<Mad> {
        use Attribute::{
            NodeDescription, NodeInfo, NodeRecord, PathRecord, PortCounters, PortCountersExtended, PortInfo,
            PortInfoRecord,
        };
        let (mut request, through_sa) = (Mad::request(attribute), self.options.through_sa);
        match attribute {
            PathRecord => self.path_to(self.guid()?),
            NodeRecord => self.node_record(),
            NodeInfo | NodeDescription if through_sa => self.node_record(),
            PortInfo if through_sa => self.get(PortInfoRecord, port),
            PortInfoRecord => {
                let node = self.node_record()?;
                let kind = node_info::NODE_TYPE.after(layout::INFO_IN_RECORD).get(node.data());
                let port = if kind == node_type::SWITCH { port } else { port.max(1) };
                let key = [(PORT_LID, node_record::LID.get(node.data())), (PORT_NUM, port.into())];
                self.ask(&Mad::lookup(PortInfoRecord, &key), self.sa)
            }
            PortCounters | PortCountersExtended => {
                port_counters::PORT_SELECT.set(request.data_mut(), port.into());
                // An administrator keeps no counters, but says where to ask.
                let lid = |node: Mad| Address::Lid(node_record::LID.get(node.data()) as u16);
                let address = match (through_sa.then(|| self.node_record()).transpose()?, self.resolved) {
                    (Some(node), None | Some(Address::Lid(_))) => lid(node),
                    _ => self.address()?,
                };
                self.ask(&request, address)
            }
            NodeInfo | NodeDescription | PortInfo => {
                request.fill(&[(header::ATTR_MOD, if attribute == PortInfo { port.into() } else { 0 })]);
                match self.target()? {
                    NodeName::Route(exits) => self.follow(exits, request),
                    NodeName::Gid(_) => self.ask(&request, self.address()?),
                }
            }
        }
    }

    /// Sends along a directed route, whatever the channel's target.
    pub fn follow(&self, exits: &[u8], mut request: Mad) -> Result<Mad> {
        request.direct(exits);
        self.ask(&request, BY_ROUTE)
    }

    fn ask(&self, request: &Mad, to: Address) -> Result<Mad> {
        let mut request = request.clone();
        request.fill(&[(header::TID, self.next_tid.fetch_add(1, Ordering::Relaxed).into())]);
        let reply = self.exchange(&request, to)?;
        let code = reply.get(header::STATUS);
        ensure!(
            code == status::OK,
            libc::EREMOTEIO,
            "{} got status {code:#06x}: {}",
            describe(&request, to),
            reply.read(header::STATUS)
        );
        Ok(reply)
    }

    /// Sends a caller's request as it is, and gives the reply whatever its status. With no LID, it
    /// goes by its own route, to the administrator, or to the target, as its class says.
    pub fn transact(&self, request: &Mad, lid: Option<u16>) -> Result<Mad> {
        ensure!(
            request.wants_reply(),
            libc::EINVAL,
            "{} is not a request that gets a reply",
            request.summary()
        );
        let to = match (request.class(), lid) {
            (class::DIRECTED, _) => BY_ROUTE,
            (_, Some(lid)) => Address::Lid(lid),
            (class::ADMIN, None) => self.sa,
            (_, None) => self.address()?,
        };
        self.exchange(request, to)
    }

    fn exchange(&self, request: &Mad, to: Address) -> Result<Mad> {
        let Options { timeout, tries, trace, .. } = self.options;
        let (port, asked) = (&self.subnet.port, describe(request, to));
        for attempt in 1..=tries {
            let started = Instant::now();
            if trace > 1 {
                logging::print(format_args!(
                    "{} sends {}\n{}",
                    port.name(),
                    request.summary(),
                    request.dump()
                ));
            }
            let reply = self.subnet.deliver(request, to, timeout)?;
            if reply.is_none() {
                std::thread::sleep(timeout.saturating_sub(started.elapsed()));
            }
            if trace > 0 {
                let outcome =
                    reply.as_ref().map_or("timed out".into(), |reply| reply.read(header::STATUS).to_string());
                let dump = reply.as_ref().filter(|_| trace > 1).map(|reply| format!("\n{}", reply.dump()));
                let (name, dump) = (port.name(), dump.unwrap_or_default());
                logging::print(format_args!("{name} {asked}, try {attempt}: {outcome}{dump}"));
            }
            if let Some(reply) = reply {
                return Ok(reply);
            }
        }
        let cause = if port.faults.condition().port_down {
            format!(": {}'s port is down", port.name())
        } else {
            "".into()
        };
        let count = if tries == 1 { "1 try".into() } else { format!("{tries} tries") };
        Err(err!(libc::ETIMEDOUT, "{asked} got no reply in {count} of {timeout:?}{cause}"))
    }
}

fn describe(request: &Mad, to: Address) -> String {
    match request.route() {
        Some(exits) => format!("{} to route {}", request.summary(), NodeName::Route(exits.into())),
        None => format!("{} to {to}", request.summary()),
    }
}
