//! The management agent of a node: it turns a request into its reply.

use super::administrator::Directory;
use super::layout::{Attribute, class, header, method, port_counters, status};
use super::node::{self, Node, Refusal};
use super::packet::{self, Mad};
use crate::sim::device::Device;

/// The device's reply to a request from another host, which may hold any bytes. It speaks for
/// itself alone, as an administrator too.
pub fn answer(device: &Device, request: &[u8; 256]) -> Option<[u8; 256]> {
    let (node, request) = (Node::Adapter(device), Mad(*request));
    // A directed route never leaves its subnet.
    if !node::link_is_up(device) || request.class() == class::DIRECTED {
        return None;
    }
    let directory = Directory { host: device.gid.host(), nodes: vec![node], reached: None };
    respond(node, 1, &request, &directory).map(|reply| reply.0)
}

pub fn respond(node: Node, came_in_by: u8, request: &Mad, directory: &Directory) -> Option<Mad> {
    let serve = || {
        let (attribute, mut reply) = (asked_for(request)?, request.reply(status::OK));
        let data = reply.data_mut();
        data.fill(0);
        match attribute {
            Attribute::NodeDescription => node.describe(data),
            Attribute::NodeInfo => node.node_info(came_in_by, data),
            Attribute::PortInfo => node.port_info(request.get(header::ATTR_MOD), came_in_by, data)?,
            Attribute::PortCounters | Attribute::PortCountersExtended => {
                let port = port_counters::PORT_SELECT.get(request.data());
                node.counters(port, attribute == Attribute::PortCountersExtended, data)?
            }
            Attribute::NodeRecord | Attribute::PortInfoRecord | Attribute::PathRecord => {
                directory.find(attribute, request, &mut reply)?
            }
        }
        Ok(reply)
    };
    request.wants_reply().then(|| serve().unwrap_or_else(|status| request.reply(status)))
}

fn asked_for(request: &Mad) -> Result<Attribute, Refusal> {
    let class = request.class();
    let versions = (request.get(header::MAD_VERSION), request.get(header::MGMT_CLASS_VERSION));
    let served = [class::SUBNET, class::DIRECTED, class::ADMIN, class::PERFORMANCE].contains(&class);
    match request.get(header::METHOD) {
        _ if !served || versions != (1, packet::version_of(class)) => Err(status::BAD_VERSION),
        method::GET => request.attribute().ok_or(status::BAD_ATTRIBUTE),
        // Nothing can be set.
        method::SET => Err(status::BAD_ATTRIBUTE),
        _ => Err(status::BAD_METHOD),
    }
}
