//! The packets of the `efa` fabric. Each is one send, and carries any CQ data as immediate data.

use static_assertions::{const_assert, const_assert_eq};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::efa::{MAX_LARGE_SEND, MAX_PACKET, WriteCheck};

/// Starts every packet. With the link's own header, it leaves 32 bytes of a cache line for the payload.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub tag: u64,
    /// Counts up on each route, for all kinds but `REPLY`. The receiver restores this order.
    pub psn: u32,
    pub kind: u16,
    pub flags: u16,
}

const_assert_eq!(size_of::<Header>(), 16);

pub mod kind {
    /// A whole message.
    pub const EAGER: u16 = 1;
    /// [`Details`](super::Details), and a whole message whose sender waits to hear that it was received.
    pub const AWAITED: u16 = 2;
    /// `Details`, and [`RemoteBuffer`](super::RemoteBuffer)s from which to read the message.
    pub const RENDEZVOUS: u16 = 3;
    /// `Details`, an [`AtomicHeader`](super::AtomicHeader), operands and compare values.
    pub const ATOMIC: u16 = 4;
    /// Says that packets have failed and will never come: as many as its tag says, from its PSN on.
    pub const GAP: u16 = 5;
    /// A [`Reply`](super::Reply), and any fetched values.
    pub const REPLY: u16 = 6;
    /// Never sent: it takes the turn of a message whose sender failed in the middle of it.
    pub const ABORTED: u16 = 7;
}

pub const MAX_GAP: u32 = 4096;

pub const TAGGED: u16 = 1;
pub const WANTS_REPLY: u16 = 1 << 1;

/// Names an operation at its initiator.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct OpId {
    pub index: u32,
    pub serial: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Details {
    /// The length of the message, or of the range that an atomic acts on.
    pub len: u64,
    pub op_id: OpId,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RemoteBuffer {
    pub len: u64,
    pub rkey: u32,
    pub pad: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AtomicHeader {
    pub addr: u64,
    pub rkey: u32,
    pub family: u8,
    pub op: u8,
    pub datatype: u8,
    pub pad: u8,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    pub op_id: OpId,
    pub status: u64,
}

/// Longer messages wait for a receive, and are then read by RDMA.
pub const MAX_EAGER: usize = 64 << 10;
const_assert!(size_of::<(Header, Details)>() + MAX_EAGER <= MAX_LARGE_SEND);
const_assert!(
    size_of::<(Header, Details, AtomicHeader, WriteCheck)>() + crate::provider::atomic::MAX_BYTES
        <= MAX_PACKET
);
