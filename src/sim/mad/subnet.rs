//! Carrying a request to its node: a host's devices, cabled to one switch.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::administrator::Directory;
use super::agent::{answer, respond};
use super::layout::{Attribute, class, header, status};
use super::node::{Node, link_is_up};
use super::packet::Mad;
use crate::error::Result;
use crate::settings::Settings;
use crate::sim::device::Device;
use crate::sim::work::Gid;

/// Where a request goes, unless it holds a directed route.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Address {
    Lid(u16),
    /// LIDs mean nothing on another host.
    Far(Gid),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Lid(lid) => write!(f, "LID {lid}"),
            Self::Far(gid) => gid.fmt(f),
        }
    }
}

/// A host's subnet, from one device's port.
pub struct Subnet {
    pub devices: Vec<Arc<Device>>,
    pub port: Arc<Device>,
}

impl Subnet {
    /// A device of this host has one GID with an interface set, and another without. This gives the
    /// one that it has here.
    pub fn own_name_for(&self, gid: Gid) -> Gid {
        match self.port.gid.ip() {
            Some(ip) if self.port.fabric.is_local(gid) => Gid::routed(ip, gid.device()),
            _ => gid,
        }
    }

    /// One try. `None` if the request or its reply was lost, which may be known before the timeout.
    pub fn deliver(&self, request: &Mad, to: Address, timeout: Duration) -> Result<Option<Mad>> {
        let (own, condition) = (Node::Adapter(&self.port), self.port.faults.condition());
        ensure!(!condition.fatal, libc::ENODEV, "{} has had a fatal error", self.port.name());
        let mut directory = self.directory();
        if request.class() == class::DIRECTED {
            return Ok(self.follow_route(request.clone(), &directory));
        }
        let node = match to {
            Address::Lid(lid) if lid == own.lid() && request.class() != class::ADMIN => own,
            _ if condition.port_down => return Ok(None),
            Address::Far(gid) => return self.ask_far(gid, request, timeout),
            Address::Lid(lid) => match directory.nodes.iter().find(|node| node.lid() == lid) {
                Some(node) => *node,
                None => return Ok(None),
            },
        };
        if let Some(gid) = request.far_destination(directory.host) {
            let mut probe = Mad::request(Attribute::NodeInfo);
            probe.fill(&[(header::TID, request.get(header::TID))]);
            let Some(reply) = self.ask_far(gid, &probe, timeout)? else { return Ok(None) };
            directory.reached = reply.succeeded().then_some(gid);
        }
        let came_in_by = if matches!(node, Node::Switch(_)) { self.port.gid.device() + 1 } else { 1 };
        Ok(respond(node, came_in_by, request, &directory))
    }

    fn directory(&self) -> Directory<'_> {
        let up = self.devices.iter().filter(|device| link_is_up(device)).map(|device| Node::Adapter(device));
        let nodes = up.chain([Node::Switch(&self.devices)]).collect();
        Directory { host: self.port.gid.host(), nodes, reached: None }
    }

    fn ask_far(&self, gid: Gid, request: &Mad, timeout: Duration) -> Result<Option<Mad>> {
        let reply = match self.port.fabric.host.of(gid) {
            // A simulated host needs no process to answer, but one must have made its device.
            Some(host) if host.has_opened(gid.device()) => {
                let device = Device::open(host, gid.device(), None, &Settings::default())?;
                device.faults.share_outages();
                answer(&device, &request.0)
            }
            Some(_) => None,
            None => self.port.fabric.ask_remote(gid, &request.0, timeout)?,
        };
        Ok(reply.map(Mad).filter(|reply| reply.answers(request)))
    }

    fn follow_route(&self, mut request: Mad, directory: &Directory) -> Option<Mad> {
        let refuse = |request: &Mad| request.wants_reply().then(|| request.reply(status::BAD_VALUE));
        let Some(exits) = request.route().map(<[u8]>::to_vec) else { return refuse(&request) };
        let (mut node, mut came_in_by) = (Node::Adapter(&self.port), 1);
        for (hop, exit) in exits.into_iter().enumerate() {
            // Only a switch passes on what it receives.
            let forwards = hop == 0 || matches!(node, Node::Switch(_));
            let Some(device) = node.device_on(exit).filter(|_| forwards) else { return refuse(&request) };
            if !link_is_up(device) {
                return None;
            }
            (node, came_in_by) = match node {
                Node::Adapter(_) => (Node::Switch(&self.devices), device.gid.device() + 1),
                Node::Switch(_) => (Node::Adapter(device), 1),
            };
            request.note_arrival(hop, came_in_by);
        }
        respond(node, came_in_by, &request, directory)
    }
}
