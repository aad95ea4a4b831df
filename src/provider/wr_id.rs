//! What an endpoint's work requests were for, packed into their `wr_id`s.

use crate::efa::Wc;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WrId {
    /// All of an operation: RMA, a call on `efa-direct`, or a send that was rejected. `index` is the endpoint's.
    Whole {
        index: u32,
    },
    /// All of a send on fabric `efa`, which is packet number `psn` of its route.
    Message {
        index: u32,
        psn: u32,
    },
    /// An injected message on fabric `efa`, of which nothing else is kept.
    Inject {
        tagged: bool,
        psn: u32,
    },
    /// The packet of an operation that may wait for a reply. `op` is the protocol's.
    Packet {
        op: u32,
        psn: u32,
    },
    /// Such an operation's packet that has no number, or its failure before it had one.
    Unordered {
        op: u32,
    },
    /// A read of a long message that we are receiving.
    Rendezvous {
        receive: u32,
    },
    Ping {
        serial: u32,
    },
    Gap,
    Reply,
    /// An injected message that the adapter no longer knew.
    Anonymous,
}

impl WrId {
    #[inline(always)]
    pub fn pack(self) -> u64 {
        let (kind, index, psn) = match self {
            Self::Whole { index } => (0, index, 0),
            Self::Message { index, psn } => (1, index, psn),
            Self::Inject { tagged, psn } => (2, tagged.into(), psn),
            Self::Packet { op, psn } => (3, op, psn),
            Self::Unordered { op } => (4, op, 0),
            Self::Rendezvous { receive } => (5, receive, 0),
            Self::Gap => (6, 0, 0),
            Self::Reply => (7, 0, 0),
            Self::Ping { serial } => (8, 0, serial),
            Self::Anonymous => return Wc::ANONYMOUS,
        };
        u64::from(psn) << 32 | u64::from(index << 4 | kind)
    }

    #[inline(always)]
    pub fn unpack(wr_id: u64) -> Self {
        let (index, psn) = (wr_id as u32 >> 4, (wr_id >> 32) as u32);
        match wr_id & 15 {
            0 => Self::Whole { index },
            1 => Self::Message { index, psn },
            2 => Self::Inject { tagged: index != 0, psn },
            3 => Self::Packet { op: index, psn },
            4 => Self::Unordered { op: index },
            5 => Self::Rendezvous { receive: index },
            6 => Self::Gap,
            7 => Self::Reply,
            8 => Self::Ping { serial: psn },
            _ => Self::Anonymous,
        }
    }
}
