//! Where InfiniBand puts each field. Encoding, decoding and dumps all read these tables.

use super::field::Field;

/// `NAME: first bit, bits, how to show it;` where `Names(x)` shows a value by its name in `codes!(x ...)`.
macro_rules! layout {
    ($(#[$doc:meta])* $layout:ident { $($name:ident: $at:expr, $bits:expr, $show:ident $(($codes:ident))?;)+ }) => {
        $(#[$doc])*
        pub mod $layout {
            use crate::sim::mad::field::{Field, Show};
            $(pub const $name: Field = Field::new(
                stringify!($name), $at, $bits, Show::$show $((crate::sim::mad::layout::$codes::NAMES))?
            );)+
            pub const ALL: &[Field] = &[$($name),+];
        }
    };
}

/// `NAME = code, "name in words";`
macro_rules! codes {
    ($codes:ident { $($name:ident = $code:expr, $words:expr;)+ }) => {
        pub mod $codes {
            $(pub const $name: u128 = $code;)+
            pub const NAMES: &[(u128, &str)] = &[$(($name, $words)),+];
        }
    };
}

codes!(class {
    SUBNET = 0x01, "Subn";
    ADMIN = 0x03, "SubnAdm";
    PERFORMANCE = 0x04, "Perf";
    DIRECTED = 0x81, "SubnDirected";
});

codes!(method {
    GET = 0x01, "Get";
    SET = 0x02, "Set";
    SEND = 0x03, "Send";
    TRAP = 0x05, "Trap";
    TRAP_REPRESS = 0x07, "TrapRepress";
    GET_RESPONSE = 0x81, "GetResp";
});

codes!(status {
    OK = 0, "ok";
    BAD_VERSION = 0x04, "unsupported class or version";
    BAD_METHOD = 0x08, "unsupported method";
    BAD_ATTRIBUTE = 0x0c, "unsupported attribute for the method";
    BAD_VALUE = 0x1c, "invalid route, port or other value";
    BAD_REQUEST = 0x200, "invalid request";
    NO_RECORDS = 0x300, "no records";
    TOO_MANY_RECORDS = 0x400, "too many records";
    TOO_FEW_COMPONENTS = 0x600, "insufficient components";
});

codes!(node_type {
    ADAPTER = 1, "adapter";
    SWITCH = 2, "switch";
});

codes!(port_state {
    DOWN = 1, "down";
    ACTIVE = 4, "active";
});

codes!(physical_state {
    POLLING = 2, "polling";
    LINK_UP = 5, "link up";
});

codes!(link_width { X4 = 2, "4x"; });
codes!(link_speed { QDR = 4, "QDR"; });
codes!(link_speed_ext { EDR = 2, "EDR"; HDR = 4, "HDR"; NDR = 8, "NDR"; });
codes!(mtu { LARGEST = 5, "4096"; });
codes!(rate { GBPS_100 = 16, "100 Gb/s"; GBPS_200 = 17, "200 Gb/s"; GBPS_400 = 21, "400 Gb/s"; });

layout!(header {
    MAD_VERSION: 0, 8, Decimal;
    MGMT_CLASS: 8, 8, Names(class);
    MGMT_CLASS_VERSION: 16, 8, Decimal;
    METHOD: 24, 8, Names(method);
    STATUS: 33, 15, Names(status);
    TID: 64, 64, Hex;
    ATTR_ID: 128, 16, Hex;
    ATTR_MOD: 160, 32, Decimal;
});

layout!(
    /// The rest of a directed-route MAD's header.
    directed {
        RETURNING: 32, 1, Decimal;
        HOP_POINTER: 48, 8, Decimal;
        HOP_COUNT: 56, 8, Decimal;
        DR_SLID: 256, 16, Hex;
        DR_DLID: 272, 16, Hex;
    }
);

layout!(
    /// The rest of the header of a MAD for the subnet administrator.
    admin {
        RECORD_WORDS: 352, 16, Decimal;
        COMPONENT_MASK: 384, 64, Hex;
    }
);

layout!(node_description { DESCRIPTION: 0, 512, Text; });

layout!(node_info {
    BASE_VERSION: 0, 8, Decimal;
    CLASS_VERSION: 8, 8, Decimal;
    NODE_TYPE: 16, 8, Names(node_type);
    NUM_PORTS: 24, 8, Decimal;
    SYSTEM_GUID: 32, 64, Hex;
    NODE_GUID: 96, 64, Hex;
    PORT_GUID: 160, 64, Hex;
    PARTITION_CAP: 224, 16, Decimal;
    DEVICE_ID: 240, 16, Hex;
    REVISION: 256, 32, Decimal;
    LOCAL_PORT: 288, 8, Decimal;
    VENDOR_ID: 296, 24, Hex;
});

layout!(port_info {
    GID_PREFIX: 64, 64, Hex;
    LID: 128, 16, Decimal;
    SM_LID: 144, 16, Decimal;
    CAPABILITY_MASK: 160, 32, Hex;
    LOCAL_PORT: 224, 8, Decimal;
    LINK_WIDTH_ENABLED: 232, 8, Names(link_width);
    LINK_WIDTH_SUPPORTED: 240, 8, Names(link_width);
    LINK_WIDTH_ACTIVE: 248, 8, Names(link_width);
    LINK_SPEED_SUPPORTED: 256, 4, Names(link_speed);
    PORT_STATE: 260, 4, Names(port_state);
    PHYSICAL_STATE: 264, 4, Names(physical_state);
    LINK_DOWN_DEFAULT: 268, 4, Names(physical_state);
    LINK_SPEED_ACTIVE: 280, 4, Names(link_speed);
    LINK_SPEED_ENABLED: 284, 4, Names(link_speed);
    NEIGHBOR_MTU: 288, 4, Names(mtu);
    VL_CAP: 296, 4, Decimal;
    MTU_CAP: 332, 4, Names(mtu);
    OPERATIONAL_VLS: 344, 4, Decimal;
    GUID_CAP: 400, 8, Decimal;
    LINK_SPEED_EXT_ACTIVE: 496, 4, Names(link_speed_ext);
    LINK_SPEED_EXT_SUPPORTED: 500, 4, Names(link_speed_ext);
    LINK_SPEED_EXT_ENABLED: 507, 5, Names(link_speed_ext);
});

layout!(port_counters {
    PORT_SELECT: 8, 8, Decimal;
    RCV_ERRORS: 64, 16, Decimal;
    XMIT_WORDS: 192, 32, Decimal;
    RCV_WORDS: 224, 32, Decimal;
    XMIT_PKTS: 256, 32, Decimal;
    RCV_PKTS: 288, 32, Decimal;
});

layout!(port_counters_ext {
    PORT_SELECT: 8, 8, Decimal;
    XMIT_WORDS: 64, 64, Decimal;
    RCV_WORDS: 128, 64, Decimal;
    XMIT_PKTS: 192, 64, Decimal;
    RCV_PKTS: 256, 64, Decimal;
    UNICAST_XMIT_PKTS: 320, 64, Decimal;
    UNICAST_RCV_PKTS: 384, 64, Decimal;
});

layout!(
    /// What comes before the NodeInfo and the description.
    node_record { LID: 0, 16, Decimal; }
);

layout!(
    /// What comes before the PortInfo.
    port_record {
        ENDPORT_LID: 0, 16, Decimal;
        PORT_NUM: 16, 8, Decimal;
    }
);

layout!(path_record {
    SERVICE_ID: 0, 64, Hex;
    DGID: 64, 128, Gid;
    SGID: 192, 128, Gid;
    DLID: 320, 16, Decimal;
    SLID: 336, 16, Decimal;
    HOP_LIMIT: 376, 8, Decimal;
    REVERSIBLE: 392, 1, Decimal;
    PKEY: 400, 16, Hex;
    SL: 428, 4, Decimal;
    MTU_SELECTOR: 432, 2, Decimal;
    MTU: 434, 6, Names(mtu);
    RATE_SELECTOR: 440, 2, Decimal;
    RATE: 442, 6, Names(rate);
    LIFETIME_SELECTOR: 448, 2, Decimal;
    LIFETIME: 450, 6, Decimal;
});

/// Where NodeInfo and PortInfo lie within their records, and the description within its, in bytes.
pub const INFO_IN_RECORD: usize = 4;
pub const DESCRIPTION_IN_RECORD: usize = 44;

/// Something that can be asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attribute {
    NodeDescription,
    NodeInfo,
    PortInfo,
    PortCounters,
    PortCountersExtended,
    NodeRecord,
    PortInfoRecord,
    PathRecord,
}

impl Attribute {
    const IDS: [(Self, u128, u128); 8] = [
        (Self::NodeDescription, class::SUBNET, 0x10),
        (Self::NodeInfo, class::SUBNET, 0x11),
        (Self::PortInfo, class::SUBNET, 0x15),
        (Self::PortCounters, class::PERFORMANCE, 0x12),
        (Self::PortCountersExtended, class::PERFORMANCE, 0x1d),
        (Self::NodeRecord, class::ADMIN, 0x11),
        (Self::PortInfoRecord, class::ADMIN, 0x12),
        (Self::PathRecord, class::ADMIN, 0x35),
    ];

    pub fn identify(class: u128, id: u128) -> Option<Self> {
        let class = if class == class::DIRECTED { class::SUBNET } else { class };
        Self::IDS.iter().find(|known| (known.1, known.2) == (class, id)).map(|known| known.0)
    }

    pub fn class_and_id(self) -> (u128, u128) {
        let (_, class, id) = Self::IDS[self as usize];
        (class, id)
    }

    /// Its layouts, each with its first byte.
    pub fn layouts(self) -> &'static [(usize, &'static [Field])] {
        match self {
            Self::NodeDescription => &[(0, node_description::ALL)],
            Self::NodeInfo => &[(0, node_info::ALL)],
            Self::PortInfo => &[(0, port_info::ALL)],
            Self::PortCounters => &[(0, port_counters::ALL)],
            Self::PortCountersExtended => &[(0, port_counters_ext::ALL)],
            Self::NodeRecord => &[
                (0, node_record::ALL),
                (INFO_IN_RECORD, node_info::ALL),
                (DESCRIPTION_IN_RECORD, node_description::ALL),
            ],
            Self::PortInfoRecord => &[(0, port_record::ALL), (INFO_IN_RECORD, port_info::ALL)],
            Self::PathRecord => &[(0, path_record::ALL)],
        }
    }
}
