//! The packets of the `efa` fabric. Each is one send. An `EAGER` or `ATOMIC` one carries any CQ data as immediate data.

use static_assertions::{const_assert, const_assert_eq};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::efa::{MAX_LARGE_SEND, MAX_PACKET, WriteCheck};

/// Starts every packet. With the link's own header, it leaves 32 bytes of a cache line for the payload.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub tag: u64,
    /// Counts up on each route, for the kinds up to `GAP`. The receiver restores this order.
    pub psn: u32,
    pub kind: u16,
    pub flags: u16,
}

const_assert_eq!(size_of::<Header>(), 16);

pub mod kind {
    /// A whole message.
    pub const EAGER: u16 = 1;
    /// [`Details`](super::Details), and a whole message whose sender may wait to hear that it was received.
    pub const AWAITED: u16 = 2;
    /// `Details`, and [`RemoteBuffer`](super::RemoteBuffer)s from which to read the message.
    pub const RENDEZVOUS: u16 = 3;
    /// An [`AtomicHeader`](super::AtomicHeader), operands and compare values, so that one element fits in the cache line. The tag is
    /// its [`OpId`](super::OpId).
    pub const ATOMIC: u16 = 4;
    /// Says that packets have failed and will never come: as many as its tag says, from its PSN on.
    pub const GAP: u16 = 5;
    /// A [`Reply`](super::Reply), and any fetched values.
    pub const REPLY: u16 = 6;
    /// Never sent: it takes the turn of a message whose sender failed in the middle of it.
    pub const ABORTED: u16 = 7;
    /// Asks for a `PONG` with the same PSN, whose tag has its sender's features.
    pub const PING: u16 = 8;
    pub const PONG: u16 = 9;
    /// `Details`, an [`RmaHeader`](super::RmaHeader), and a part of an emulated write.
    pub const WRITE: u16 = 10;
    /// The same with no bytes. The reply has them.
    pub const READ: u16 = 11;
}

pub const MAX_GAP: u32 = 4096;

pub const TAGGED: u16 = 1;
pub const WANTS_REPLY: u16 = 1 << 1;
/// `Details` has CQ data.
pub const HAS_DATA: u16 = 1 << 2;
/// A long message is read only once its sender has answered a ping.
pub const PACED: u16 = 1 << 3;
/// A ping begins a handshake.
pub const GREETING: u16 = 1 << 4;
/// An atomic's reply has the old values.
pub const FETCHES: u16 = 1 << 5;
pub const COMPARES: u16 = 1 << 6;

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
    /// The length of the message, or of this part of an emulated read or write.
    pub len: u64,
    pub op_id: OpId,
    pub data: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RmaHeader {
    pub addr: u64,
    pub rkey: u32,
    pub pad: u32,
    /// Where the whole operation starts, and its length.
    pub start: u64,
    pub total: u64,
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
    /// That of the target's range.
    pub len: u16,
    pub op: u8,
    pub datatype: u8,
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
    size_of::<(Header, AtomicHeader, WriteCheck)>() + crate::provider::atomic::MAX_BYTES <= MAX_PACKET
);
