//! One management datagram.

use super::field::{Field, Reading, fill};
use super::layout::{Attribute, admin, class, directed, header, method, status};

pub const MAX_HOPS: usize = 63;
/// The LID that stands for "follow the route".
pub const PERMISSIVE_LID: u128 = 0xffff;
/// A directed route's exit ports, and the ports by which it came in, from hop 1 on.
const OUTWARD_PATH: usize = 129;
const RETURN_PATH: usize = 193;

#[derive(Clone)]
pub struct Mad(pub [u8; 256]);

pub fn version_of(class: u128) -> u128 {
    if class == class::ADMIN { 2 } else { 1 }
}

impl Mad {
    pub fn request(attribute: Attribute) -> Self {
        let (mut mad, (class, id)) = (Self([0; 256]), attribute.class_and_id());
        mad.fill(&[
            (header::MAD_VERSION, 1),
            (header::MGMT_CLASS, class),
            (header::MGMT_CLASS_VERSION, version_of(class)),
            (header::METHOD, method::GET),
            (header::ATTR_ID, id),
        ]);
        mad
    }

    /// Makes it leave each node in turn by these ports, of which there are `MAX_HOPS` at most.
    pub fn direct(&mut self, exits: &[u8]) {
        self.fill(&[
            (header::MGMT_CLASS, class::DIRECTED),
            (directed::HOP_COUNT, exits.len() as u128),
            (directed::DR_SLID, PERMISSIVE_LID),
            (directed::DR_DLID, PERMISSIVE_LID),
        ]);
        self.0[OUTWARD_PATH..][..exits.len()].copy_from_slice(exits);
    }

    pub fn get(&self, field: Field) -> u128 {
        field.get(&self.0)
    }

    pub fn fill(&mut self, values: &[(Field, u128)]) {
        fill(&mut self.0, values);
    }

    pub fn class(&self) -> u128 {
        self.get(header::MGMT_CLASS)
    }

    pub fn attribute(&self) -> Option<Attribute> {
        Attribute::identify(self.class(), self.get(header::ATTR_ID))
    }

    fn data_range(&self) -> std::ops::Range<usize> {
        match self.class() {
            class::ADMIN => 56..256,
            class::SUBNET | class::DIRECTED => 64..128,
            _ => 64..256,
        }
    }

    pub fn data(&self) -> &[u8] {
        &self.0[self.data_range()]
    }

    pub fn data_mut(&mut self) -> &mut [u8] {
        let range = self.data_range();
        &mut self.0[range]
    }

    /// `None` unless it is directed all the way, and at its start.
    pub fn route(&self) -> Option<&[u8]> {
        let whole = [directed::DR_SLID, directed::DR_DLID].map(|lid| self.get(lid)) == [PERMISSIVE_LID; 2];
        let sound = self.class() == class::DIRECTED && whole && self.get(directed::HOP_POINTER) == 0;
        self.0[OUTWARD_PATH..][..MAX_HOPS].get(..self.get(directed::HOP_COUNT) as usize).filter(|_| sound)
    }

    pub fn note_arrival(&mut self, hop: usize, port: u8) {
        self.0[RETURN_PATH + hop] = port;
    }

    pub fn wants_reply(&self) -> bool {
        let returning = self.class() == class::DIRECTED && self.get(directed::RETURNING) == 1;
        !returning
            && !matches!(
                self.get(header::METHOD),
                method::SEND | method::TRAP | method::TRAP_REPRESS | 0x80..
            )
    }

    fn reply_method(&self) -> u128 {
        match self.get(header::METHOD) {
            method::SET => method::GET_RESPONSE,
            other => other | 0x80,
        }
    }

    /// The reply, still with the request's data.
    pub fn reply(&self, status: u128) -> Self {
        let mut reply = self.clone();
        reply.fill(&[
            (header::METHOD, self.reply_method()),
            (directed::RETURNING, (self.class() == class::DIRECTED).into()),
            (header::STATUS, status),
        ]);
        reply
    }

    pub fn answers(&self, request: &Self) -> bool {
        let same = |field: &Field| self.get(*field) == request.get(*field);
        [header::MGMT_CLASS, header::TID, header::ATTR_ID].iter().all(same)
            && self.get(header::METHOD) == request.reply_method()
    }

    pub fn succeeded(&self) -> bool {
        self.get(header::STATUS) == status::OK
    }

    pub fn header_fields(&self) -> impl Iterator<Item = Field> {
        let rest = match self.class() {
            class::DIRECTED => directed::ALL,
            class::ADMIN => admin::ALL,
            _ => &[],
        };
        header::ALL.iter().chain(rest).copied()
    }

    /// The attribute's fields, placed within the whole MAD. There are none if the attribute is unknown.
    pub fn data_fields(&self) -> impl Iterator<Item = Field> {
        let (start, layouts) =
            (self.data_range().start, self.attribute().map_or(&[][..], Attribute::layouts));
        layouts.iter().flat_map(move |(at, fields)| fields.iter().map(move |field| field.after(start + at)))
    }

    pub fn read(&self, field: Field) -> Reading {
        field.read(&self.0)
    }

    /// Such as "SubnAdm Get(PathRecord)".
    pub fn summary(&self) -> String {
        let attribute = self.attribute();
        let attribute =
            attribute.map_or_else(|| self.read(header::ATTR_ID).to_string(), |known| format!("{known:?}"));
        format!("{} {}({attribute})", self.read(header::MGMT_CLASS), self.read(header::METHOD))
    }

    /// Every field that we know, and then every byte.
    pub fn dump(&self) -> String {
        let fields = self.header_fields().chain(self.data_fields());
        let fields = fields
            .map(|field| format!("  {:26}{}", field.name(), self.read(field).to_string().escape_debug()));
        let rows = self.0.chunks(16).enumerate().map(|(row, bytes)| {
            format!(
                "  {:02x}:{}",
                16 * row,
                bytes.iter().map(|byte| format!(" {byte:02x}")).collect::<String>()
            )
        });
        fields.chain(rows).collect::<Vec<_>>().join("\n")
    }
}
