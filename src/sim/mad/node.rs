//! What a device or the switch says about itself.

use std::sync::Arc;

use super::field::fill;
use super::layout::{
    link_speed, link_speed_ext, link_width, mtu, node_info, node_type, physical_state, port_counters,
    port_counters_ext, port_info, port_state, rate, status,
};
use crate::sim::device::Device;
use crate::sim::host::device_counter;
use crate::sim::work::Gid;

/// The switch runs the subnet manager. Devices follow it, in order.
pub const SWITCH_LID: u16 = 1;
pub const GID_PREFIX: u128 = 0xfe80 << 48;

const IS_SM: u128 = 1 << 1;
const HAS_SYSTEM_GUID: u128 = 1 << 11;
const HAS_EXTENDED_SPEEDS: u128 = 1 << 14;

/// The status of a request that cannot be served.
pub type Refusal = u128;

pub fn guid_of(gid: Gid) -> u128 {
    u128::from_be_bytes(gid.to_bytes()) & u128::from(u64::MAX)
}

pub fn link_is_up(device: &Device) -> bool {
    let condition = device.faults.condition();
    !condition.port_down && !condition.fatal
}

#[derive(Clone, Copy)]
pub enum Node<'a> {
    /// It has port 1 only.
    Adapter(&'a Device),
    /// Port 0 is its own, and the host's devices are on ports 1 and up.
    Switch(&'a [Arc<Device>]),
}

impl<'a> Node<'a> {
    pub fn lid(self) -> u16 {
        match self {
            Self::Adapter(device) => SWITCH_LID + 1 + u16::from(device.gid.device()),
            Self::Switch(_) => SWITCH_LID,
        }
    }

    pub fn guid(self) -> u128 {
        match self {
            Self::Adapter(device) => guid_of(device.gid),
            // A device index that no device has.
            Self::Switch(devices) => guid_of(devices[0].gid) | 0xff,
        }
    }

    pub fn gid(self) -> u128 {
        GID_PREFIX << 64 | self.guid()
    }

    /// Of each lane, and of all four. The switch is as fast as its first device.
    pub fn speed(self) -> (u128, u128) {
        match self.device_on(1).map_or(100, |device| device.profile.gbps()) {
            400.. => (link_speed_ext::NDR, rate::GBPS_400),
            200.. => (link_speed_ext::HDR, rate::GBPS_200),
            _ => (link_speed_ext::EDR, rate::GBPS_100),
        }
    }

    /// The node's ports. The first is the one that has its LID.
    pub fn ports(self) -> std::ops::RangeInclusive<u8> {
        match self {
            Self::Adapter(_) => 1..=1,
            Self::Switch(devices) => 0..=devices.len() as u8,
        }
    }

    /// The device at one end or the other of the port's cable.
    pub fn device_on(self, port: u8) -> Option<&'a Device> {
        match self {
            Self::Adapter(device) => (port == 1).then_some(device),
            Self::Switch(devices) => devices.get(usize::from(port).checked_sub(1)?).map(|device| &**device),
        }
    }

    pub fn describe(self, data: &mut [u8]) {
        let text = match self {
            Self::Adapter(device) => device.name(),
            Self::Switch(_) => "softefa switch".into(),
        };
        data[..text.len()].copy_from_slice(text.as_bytes());
    }

    pub fn node_info(self, came_in_by: u8, data: &mut [u8]) {
        use node_info::{
            BASE_VERSION, CLASS_VERSION, DEVICE_ID, LOCAL_PORT, NODE_GUID, NODE_TYPE, NUM_PORTS,
            PARTITION_CAP, PORT_GUID, SYSTEM_GUID, VENDOR_ID,
        };
        let (kind, vendor, device_id) = match self {
            Self::Adapter(device) => (node_type::ADAPTER, device.profile.vendor_id, device.profile.part_id),
            Self::Switch(_) => (node_type::SWITCH, 0, 0),
        };
        let values = [
            (BASE_VERSION, 1),
            (CLASS_VERSION, 1),
            (NODE_TYPE, kind),
            (NUM_PORTS, (*self.ports().end()).into()),
            (SYSTEM_GUID, self.guid() | 0xff),
            (NODE_GUID, self.guid()),
            (PORT_GUID, self.guid()),
            (PARTITION_CAP, 1),
            (DEVICE_ID, device_id.into()),
            (LOCAL_PORT, came_in_by.into()),
            (VENDOR_ID, vendor.into()),
        ];
        fill(data, &values);
    }

    /// An adapter takes 0 for the port that the request came in by.
    fn port(self, asked: u128) -> Result<u8, Refusal> {
        let port = u8::try_from(asked).map(|port| port.max(*self.ports().start()));
        port.ok().filter(|port| self.ports().contains(port)).ok_or(status::BAD_VALUE)
    }

    pub fn port_info(self, port: u128, came_in_by: u8, data: &mut [u8]) -> Result<(), Refusal> {
        use port_info::{
            CAPABILITY_MASK, GID_PREFIX, GUID_CAP, LID, LINK_DOWN_DEFAULT, LINK_SPEED_ACTIVE,
            LINK_SPEED_ENABLED, LINK_SPEED_EXT_ACTIVE, LINK_SPEED_EXT_ENABLED, LINK_SPEED_EXT_SUPPORTED,
            LINK_SPEED_SUPPORTED, LINK_WIDTH_ACTIVE, LINK_WIDTH_ENABLED, LINK_WIDTH_SUPPORTED, LOCAL_PORT,
            MTU_CAP, NEIGHBOR_MTU, OPERATIONAL_VLS, PHYSICAL_STATE, PORT_STATE, SM_LID, VL_CAP,
        };
        let up = self.device_on(self.port(port)?).is_none_or(link_is_up);
        let manager = if self.lid() == SWITCH_LID { IS_SM } else { 0 };
        let values = [
            (GID_PREFIX, self::GID_PREFIX),
            (LID, self.lid().into()),
            (SM_LID, SWITCH_LID.into()),
            (CAPABILITY_MASK, manager | HAS_SYSTEM_GUID | HAS_EXTENDED_SPEEDS),
            (LOCAL_PORT, came_in_by.into()),
            (PORT_STATE, if up { port_state::ACTIVE } else { port_state::DOWN }),
            (PHYSICAL_STATE, if up { physical_state::LINK_UP } else { physical_state::POLLING }),
            (LINK_DOWN_DEFAULT, physical_state::POLLING),
        ];
        fill(data, &values);
        for (fields, value) in [
            (&[LINK_WIDTH_ENABLED, LINK_WIDTH_SUPPORTED, LINK_WIDTH_ACTIVE][..], link_width::X4),
            (&[LINK_SPEED_ENABLED, LINK_SPEED_SUPPORTED, LINK_SPEED_ACTIVE], link_speed::QDR),
            (&[LINK_SPEED_EXT_ENABLED, LINK_SPEED_EXT_SUPPORTED, LINK_SPEED_EXT_ACTIVE], self.speed().0),
            (&[NEIGHBOR_MTU, MTU_CAP], mtu::LARGEST),
            (&[VL_CAP, OPERATIONAL_VLS, GUID_CAP], 1),
        ] {
            fields.iter().for_each(|field| field.set(data, value));
        }
        Ok(())
    }

    pub fn counters(self, port: u128, extended: bool, data: &mut [u8]) -> Result<(), Refusal> {
        let port = self.port(port)?;
        let count = |name| {
            self.device_on(port).and_then(|device| device_counter(&device.table, name)).unwrap_or(0).into()
        };
        let [tx, rx]: [[u128; 2]; 2] =
            [["tx_bytes", "tx_pkts"], ["rx_bytes", "rx_pkts"]].map(|way| way.map(count));
        // What a device sends, its port on the switch receives.
        let ([bytes_out, out], [bytes_in, into], drops) = match self {
            Self::Adapter(_) => (tx, rx, count("rx_drops")),
            Self::Switch(_) => (rx, tx, 0),
        };
        if extended {
            use port_counters_ext::{
                RCV_PKTS, RCV_WORDS, UNICAST_RCV_PKTS, UNICAST_XMIT_PKTS, XMIT_PKTS, XMIT_WORDS,
            };
            fill(data, &[(XMIT_WORDS, bytes_out / 4), (XMIT_PKTS, out), (UNICAST_XMIT_PKTS, out)]);
            fill(data, &[(RCV_WORDS, bytes_in / 4), (RCV_PKTS, into), (UNICAST_RCV_PKTS, into)]);
        } else {
            use port_counters::{RCV_ERRORS, RCV_PKTS, RCV_WORDS, XMIT_PKTS, XMIT_WORDS};
            fill(data, &[(XMIT_WORDS, bytes_out / 4), (XMIT_PKTS, out)]);
            fill(data, &[(RCV_WORDS, bytes_in / 4), (RCV_PKTS, into), (RCV_ERRORS, drops)]);
        }
        port_counters::PORT_SELECT.set(data, port.into());
        Ok(())
    }
}
