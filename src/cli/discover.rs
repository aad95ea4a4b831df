//! `softefa discover`: the topology, as directed routes find it.

use std::net::Ipv6Addr;

use serde_json::json;

use super::output::{self, Table};
use super::query::Origin;
use crate::efa::mad::layout::{header, node_description, node_info, node_type, port_info, port_state};
use crate::efa::mad::{Attribute, Channel, Mad, NodeName, Options};
use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    from: Origin,
}

struct Node {
    route: String,
    description: String,
    kind: String,
    guid: String,
    gid: Ipv6Addr,
    lid: u16,
    /// The port by which it was reached.
    entry: u8,
    /// Its other ports, each with what is behind it unless it is down.
    exits: Vec<(u8, Option<Node>)>,
}

/// The subnet has no loops, so it is enough never to go back.
fn walk(channel: &Channel, route: &[u8]) -> Result<Node> {
    let get = |attribute, port: u8| {
        let mut request = Mad::request(attribute);
        request.fill(&[(header::ATTR_MOD, port.into())]);
        channel.follow(route, request).map(|reply| reply.data().to_vec())
    };
    let (info, own_port) = (get(Attribute::NodeInfo, 0)?, get(Attribute::PortInfo, 0)?);
    let entry = node_info::LOCAL_PORT.get(&info) as u8;
    let is_switch = node_info::NODE_TYPE.get(&info) == node_type::SWITCH;
    let exits = (1..=node_info::NUM_PORTS.get(&info) as u8)
        .filter(|port| route.is_empty() || (is_switch && *port != entry))
        .map(|port| {
            let up = port_info::PORT_STATE.get(&get(Attribute::PortInfo, port)?) == port_state::ACTIVE;
            Ok((port, up.then(|| walk(channel, &[route, &[port]].concat())).transpose()?))
        });
    Ok(Node {
        route: NodeName::Route(route.into()).to_string(),
        description: node_description::DESCRIPTION.read(&get(Attribute::NodeDescription, 0)?).to_string(),
        kind: node_info::NODE_TYPE.read(&info).to_string(),
        guid: node_info::NODE_GUID.read(&info).to_string(),
        gid: (port_info::GID_PREFIX.get(&own_port) << 64 | node_info::PORT_GUID.get(&info)).into(),
        lid: port_info::LID.get(&own_port) as u16,
        entry,
        exits: exits.collect::<Result<_>>()?,
    })
}

impl Node {
    /// `cable` is the text before this node's name, and `margin` the indent of the nodes below it.
    fn draw(&self, table: &mut Table, cable: &str, margin: &str) {
        let Self { description, kind, route, lid, gid, .. } = self;
        table.row([&format!("{cable}{description}"), kind, route, &lid.to_string(), &gid.to_string()]);
        for (index, (port, behind)) in self.exits.iter().enumerate() {
            let (branch, below) = if index + 1 == self.exits.len() { ('└', ' ') } else { ('├', '│') };
            let cable = format!("{margin}{branch}─[{port}]──");
            match behind {
                Some(node) => {
                    node.draw(table, &format!("{cable}[{}] ", node.entry), &format!("{margin}{below}   "))
                }
                None => table.row([format!("{cable} down"), "-".into(), "-".into(), "-".into(), "-".into()]),
            }
        }
    }

    fn list(&self, host: u8, nodes: &mut Vec<serde_json::Value>) {
        let link = |(port, behind): &(u8, Option<Node>)| {
            json!({
                "port": port,
                "state": if behind.is_some() { "active" } else { "down" },
                "peer_guid": behind.as_ref().map(|node| &node.guid),
                "peer_port": behind.as_ref().map(|node| node.entry),
            })
        };
        nodes.push(json!({
            "host": host,
            "route": self.route,
            "description": self.description,
            "node_type": self.kind,
            "node_guid": self.guid,
            "gid": self.gid.to_string(),
            "lid": self.lid,
            "links": self.exits.iter().map(link).collect::<Vec<_>>(),
        }));
        self.exits.iter().flat_map(|(_, behind)| behind).for_each(|node| node.list(host, nodes));
    }
}

/// Each host has a subnet of its own.
pub fn run(args: Args, json: bool) -> Result<()> {
    let (mut table, mut nodes) = (Table::new(["NODE", "TYPE", "ROUTE", "LID", "GID"]), Vec::new());
    let places = args.from.places()?;
    for place @ (host, _) in places.iter().copied() {
        let root = walk(&args.from.open(place, Options::default())?, &[])?;
        root.list(host, &mut nodes);
        root.draw(
            &mut table,
            &if places.len() == 1 && host == 0 { String::new() } else { format!("host{host}/") },
            "",
        );
    }
    if json { output::print_json(&nodes.into()) } else { output::print(table) }
}
