//! Queue pairs' attributes, and work requests.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::sgl::Sgl;

/// The longest send that the links carry as one packet. A profile's MTU is at most this.
pub const MAX_PACKET: usize = 8928;
/// Room for a protocol's own header in a large send.
pub const MAX_SEND_HEADER: usize = 64;
/// The longest send under `QpConfig::offloads`. It counts as the packets that hardware would need for it.
pub const MAX_LARGE_SEND: usize = (64 << 10) + MAX_SEND_HEADER;
/// What a UD receive holds before the payload.
pub const UD_PREFIX: usize = 40;
/// The RNR retry count that means "for ever".
pub const RNR_FOREVER: u8 = 7;

bitflags::bitflags! {
    /// An MR's rights. Local reading is always allowed.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
    }
}

#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    pub kind: QpType,
    /// Accelerations for a protocol above, which EFA lacks. A send may be `MAX_LARGE_SEND` long, and RDMA
    /// any length. Sends need no posted receive: a poll shows each to its `Sink` where it lies.
    pub offloads: bool,
    /// Writes with immediate data use up no receive.
    pub unsolicited_writes: bool,
}

/// A queue pair's connection to one peer. After a failure, the next one to that peer is a different route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Route {
    /// Small, and reused once the route has failed.
    pub index: u32,
    /// Never 0 for a route that exists.
    pub serial: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpType {
    Srd,
    Ud,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QpState {
    #[default]
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Err,
}

impl QpState {
    pub const ALL: [Self; 7] =
        [Self::Reset, Self::Init, Self::Rtr, Self::Rts, Self::Sqd, Self::Sqe, Self::Err];

    pub fn receives(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Err)
    }
}

impl std::fmt::Display for QpState {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Send,
    Write,
    Read,
}

impl Op {
    /// The right that its local buffers need.
    pub fn local_right(self) -> Access {
        if self == Op::Read { Access::LOCAL_WRITE } else { Access::empty() }
    }

    /// The right that the target's MR needs.
    pub fn remote_right(self) -> Access {
        if self == Op::Read { Access::REMOTE_READ } else { Access::REMOTE_WRITE }
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct WrFlags: u8 {
        /// Success is reported. Failure always is.
        const SIGNALED = 1;
        /// The buffers are free again when the post returns.
        const INLINE = 1 << 1;
        /// Each aligned 128 bytes land in order, and once.
        const IN_ORDER = 1 << 2;
        /// The target need not have an address handle for us, as RDMA otherwise requires.
        const NO_AH_CHECK = 1 << 3;
        /// A control message of a protocol above. It is retried after RNR whatever the retry count, and
        /// does not count among the program's operations.
        const CONTROL = 1 << 4;
        /// Under `QpConfig::offloads`: the send ends in a `WriteCheck`, and is refused unless that passes.
        const CHECKED = 1 << 5;
        /// An unsignalled send of which the adapter need keep nothing once it has left. Should it be refused
        /// after all, it is reported as `Wc::ANONYMOUS`; should its peer die first, not at all.
        const FORGETTABLE = 1 << 6;
        /// A send, all of it in `head`, that the peer waits for. If it times out, it starts again on a new route for
        /// as long as that peer has a stream to us. So it may arrive twice.
        const PERSISTENT = 1 << 7;
    }
}

/// How far a queue pair's work is to come before it closes.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    /// It has left once, as on hardware it would have. What a peer refuses is lost.
    Sent,
    /// Peers have taken it.
    Taken,
}

/// An address in a peer's memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Remote {
    pub addr: u64,
    pub rkey: u32,
}

/// A range that the target checks as it would for a write. The receiver of the send does not see it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WriteCheck {
    pub addr: u64,
    pub rkey: u32,
    pub len: u32,
}

/// What has become of a read or a write that was offered whole to a link.
#[derive(Clone, Copy, PartialEq)]
pub enum Taken {
    No,
    Started,
    /// It has succeeded already, and no poll will say so.
    Done,
}

#[derive(Clone, Copy)]
pub struct SendWr<'a> {
    pub wr_id: u64,
    pub op: Op,
    pub flags: WrFlags,
    pub imm: Option<u32>,
    /// For a send: bytes that go before `local`, copied at once.
    pub head: &'a [u8],
    pub local: &'a Sgl,
    pub remote: Remote,
}

impl<'a> SendWr<'a> {
    #[inline]
    pub fn new(wr_id: u64, op: Op, flags: WrFlags, local: &'a Sgl) -> Self {
        Self { wr_id, op, flags, imm: None, head: &[], local, remote: Remote::default() }
    }
}
