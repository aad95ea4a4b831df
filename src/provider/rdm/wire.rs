//! The packets of the `efa` fabric. Each is one send, and carries any CQ data as immediate data.

use static_assertions::{const_assert, const_assert_eq};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::efa::limits::{MAX_SEND, MAX_TRAIN};

/// Starts every packet. With the link's own, it leaves 32 bytes of a cache line for the payload.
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
    /// An [`Intro`](super::Intro), and a whole message whose sender waits to hear that it was received.
    pub const AWAITED: u16 = 2;
    /// An `Intro`, and [`Window`](super::Window)s from which to read the message.
    pub const OFFER: u16 = 3;
    /// An `Intro`, an [`AtomicHeader`](super::AtomicHeader), operands and compare values.
    pub const ATOMIC: u16 = 4;
    /// Stands in for packets that failed, as many as its tag says.
    pub const SKIP: u16 = 5;
    /// A [`Reply`](super::Reply), and any fetched values.
    pub const REPLY: u16 = 6;
    /// Never sent: it takes the turn of a message whose sender failed in the middle of it.
    pub const BROKEN: u16 = 7;
}

pub const MAX_SKIPPED: u32 = 4096;

pub const TAGGED: u16 = 1;
pub const WANTS_REPLY: u16 = 1 << 1;

/// Names an operation at its initiator.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Token {
    pub index: u32,
    pub serial: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Intro {
    pub len: u64,
    pub token: Token,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Window {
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
    pub token: Token,
    pub status: u64,
}

/// Longer messages wait for a receive, and are then read by RDMA.
pub const MAX_MEDIUM: usize = 64 << 10;
const_assert!(size_of::<(Header, Intro)>() + MAX_MEDIUM <= MAX_TRAIN);
const_assert!(size_of::<(Header, Intro, AtomicHeader)>() + crate::provider::atomic::MAX_BYTES <= MAX_SEND);

/// Says what a work request was for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WrId {
    /// A packet of an operation.
    Packet {
        op: u32,
        psn: u32,
    },
    /// An injected message, which has no operation.
    Inject {
        tagged: bool,
        psn: u32,
    },
    /// RDMA for an operation.
    Rdma {
        op: u32,
    },
    /// RDMA for a long message that we are receiving.
    Pull {
        pull: u32,
    },
    Reply,
    Skip,
    /// An injected message that the adapter no longer knew.
    Anonymous,
}

impl WrId {
    #[inline(always)]
    pub fn pack(self) -> u64 {
        let (kind, index, psn) = match self {
            Self::Packet { op, psn } => (0, op, psn),
            Self::Inject { tagged, psn } => (1, tagged.into(), psn),
            Self::Rdma { op } => (2, op, 0),
            Self::Pull { pull } => (3, pull, 0),
            Self::Reply => (4, 0, 0),
            Self::Skip => (5, 0, 0),
            Self::Anonymous => return crate::efa::Wc::ANONYMOUS,
        };
        u64::from(psn) << 32 | u64::from(index << 3 | kind)
    }

    #[inline(always)]
    pub fn unpack(wr_id: u64) -> Self {
        let (index, psn) = (wr_id as u32 >> 3, (wr_id >> 32) as u32);
        match wr_id & 7 {
            0 => Self::Packet { op: index, psn },
            1 => Self::Inject { tagged: index != 0, psn },
            2 => Self::Rdma { op: index },
            3 => Self::Pull { pull: index },
            4 => Self::Reply,
            5 => Self::Skip,
            _ => Self::Anonymous,
        }
    }
}
