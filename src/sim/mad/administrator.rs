//! The subnet administrator: it finds the one record that has the components asked for.

use super::field::{Field, fill};
use super::layout::{
    Attribute, DESCRIPTION_IN_RECORD, INFO_IN_RECORD, admin, mtu, node_info, node_record, path_record,
    port_record, status,
};
use super::node::{Node, Refusal, SWITCH_LID};
use super::packet::Mad;
use crate::sim::work::Gid;

/// A field that a request may select by, and its bit of the component mask.
pub type Component = (u32, Field);

pub const NODE_LID: Component = (0, node_record::LID);
pub const NODE_PORT_GUID: Component = (8, node_info::PORT_GUID.after(INFO_IN_RECORD));
pub const PORT_LID: Component = (0, port_record::ENDPORT_LID);
pub const PORT_NUM: Component = (1, port_record::PORT_NUM);
pub const PATH_DGID: Component = (2, path_record::DGID);
pub const PATH_SGID: Component = (3, path_record::SGID);
const PATH_DLID: Component = (4, path_record::DLID);
const PATH_SLID: Component = (5, path_record::SLID);
/// The service, "reversible" and the number of paths, which our one path always satisfies.
const PATH_WISHES: u128 = 0b11 | 1 << 11 | 1 << 12;

const EXACTLY: u128 = 2;
/// 4.096 us times two to this: about a second.
const LIFETIME: u128 = 18;
const ROUTED_HOP_LIMIT: u128 = 64;

type Record = [u8; 200];

impl Mad {
    /// A request for the record that has these values.
    pub fn lookup(record: Attribute, values: &[(Component, u128)]) -> Self {
        let mut mad = Self::request(record);
        for ((bit, field), value) in values {
            mad.fill(&[(admin::COMPONENT_MASK, mad.get(admin::COMPONENT_MASK) | 1 << bit)]);
            field.set(mad.data_mut(), *value);
        }
        mad
    }

    fn component(&self, (bit, field): Component) -> Option<u128> {
        (self.get(admin::COMPONENT_MASK) >> bit & 1 == 1).then(|| field.get(self.data()))
    }

    fn device_on_another_host(&self, component: Component, here: u32) -> Option<Gid> {
        Gid::from_bytes(self.component(component)?.to_be_bytes()).filter(|gid| gid.host() != here)
    }

    /// Where it asks for a path to, if that is on another host.
    pub(super) fn far_destination(&self, here: u32) -> Option<Gid> {
        self.device_on_another_host(PATH_DGID, here)
            .filter(|_| self.attribute() == Some(Attribute::PathRecord))
    }
}

/// What an administrator knows.
pub struct Directory<'a> {
    pub host: u32,
    /// The nodes whose link is up.
    pub nodes: Vec<Node<'a>>,
    /// A device on another host that has just answered.
    pub reached: Option<Gid>,
}

impl Directory<'_> {
    pub fn find(&self, attribute: Attribute, request: &Mad, reply: &mut Mad) -> Result<(), Refusal> {
        let (records, components, wishes, bytes): (_, Vec<Component>, _, u128) = match attribute {
            Attribute::NodeRecord => {
                let info = node_info::ALL.iter().map(|field| field.after(INFO_IN_RECORD));
                (self.node_records(), (2..).zip(info).chain([NODE_LID]).collect(), 0, 108)
            }
            Attribute::PortInfoRecord => (self.port_records()?, vec![PORT_LID, PORT_NUM], 0, 68),
            _ => {
                let (pkey, sl) = ((13, path_record::PKEY), (15, path_record::SL));
                let components = vec![PATH_DGID, PATH_SGID, PATH_DLID, PATH_SLID, pkey, sl];
                (self.path_records(request)?, components, PATH_WISHES, 64)
            }
        };
        let known = components.iter().fold(wishes, |mask, (bit, _)| mask | 1 << bit);
        if request.get(admin::COMPONENT_MASK) & !known != 0 {
            return Err(status::BAD_REQUEST);
        }
        let mut matches = records.iter().filter(|record| {
            components.iter().all(|component| {
                request.component(*component).is_none_or(|value| value == component.1.get(*record))
            })
        });
        match (matches.next(), matches.next()) {
            (Some(record), None) => reply.data_mut().copy_from_slice(record),
            (None, _) => return Err(status::NO_RECORDS),
            _ => return Err(status::TOO_MANY_RECORDS),
        }
        reply.fill(&[(admin::RECORD_WORDS, bytes.div_ceil(8))]);
        Ok(())
    }

    fn node_records(&self) -> Vec<Record> {
        let record = |node: &Node| {
            let mut record = [0; _];
            node_record::LID.set(&mut record, node.lid().into());
            node.node_info(*node.ports().start(), &mut record[INFO_IN_RECORD..]);
            node.describe(&mut record[DESCRIPTION_IN_RECORD..]);
            record
        };
        self.nodes.iter().map(record).collect()
    }

    fn port_records(&self) -> Result<Vec<Record>, Refusal> {
        let record = |(node, port): (&Node, u8)| {
            let mut record = [0; _];
            fill(&mut record, &[(PORT_LID.1, node.lid().into()), (PORT_NUM.1, port.into())]);
            node.port_info(port.into(), *node.ports().start(), &mut record[INFO_IN_RECORD..]).map(|()| record)
        };
        self.nodes.iter().flat_map(|node| node.ports().map(move |port| (node, port))).map(record).collect()
    }

    fn path_records(&self, request: &Mad) -> Result<Vec<Record>, Refusal> {
        let given = |end: [Component; 2]| end.iter().any(|component| request.component(*component).is_some());
        if !given([PATH_DGID, PATH_DLID]) || !given([PATH_SGID, PATH_SLID]) {
            return Err(status::TOO_FEW_COMPONENTS);
        }
        // Each end is a GID, and its LID if it is on this host.
        let ends = |far: Option<Gid>| {
            let near = self.nodes.iter().map(|node| (node.gid(), Some(node.lid())));
            near.chain(far.map(|gid| (u128::from_be_bytes(gid.to_bytes()), None)))
        };
        let mut records = Vec::new();
        for (sgid, slid) in ends(request.device_on_another_host(PATH_SGID, self.host)) {
            for (dgid, dlid) in ends(self.reached).filter(|(_, dlid)| slid.or(*dlid).is_some()) {
                use path_record as path;
                let values = [
                    (path::SERVICE_ID, path::SERVICE_ID.get(request.data())),
                    (path::DGID, dgid),
                    (path::SGID, sgid),
                    // The switch is the router to other hosts.
                    (path::DLID, dlid.unwrap_or(SWITCH_LID).into()),
                    (path::SLID, slid.unwrap_or(SWITCH_LID).into()),
                    (path::HOP_LIMIT, slid.and(dlid).map_or(ROUTED_HOP_LIMIT, |_| 0)),
                    (path::REVERSIBLE, 1),
                    (path::PKEY, 0xffff),
                    (path::MTU_SELECTOR, EXACTLY),
                    (path::MTU, mtu::LARGEST),
                    (path::RATE_SELECTOR, EXACTLY),
                    (path::RATE, self.nodes[0].speed().1),
                    (path::LIFETIME_SELECTOR, EXACTLY),
                    (path::LIFETIME, LIFETIME),
                ];
                let mut record = [0; _];
                fill(&mut record, &values);
                records.push(record);
            }
        }
        Ok(records)
    }
}
