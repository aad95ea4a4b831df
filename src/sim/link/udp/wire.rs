//! The bytes of a packet. All numbers are little-endian.

use static_assertions::{const_assert, const_assert_eq};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::sim::link::fragment::{Fragment, FragmentFlags};
use crate::sim::work::{MAX_LARGE_SEND, MAX_PACKET, Op, Remote};

/// The first byte of every packet, in every version.
pub const VERSION: u8 = 2;
/// What a packet may hold at the smallest and the largest MTU that we use: 1280 and 9001.
pub const PACKET_SIZES: [usize; 2] = [1280 - IP_AND_UDP, 9001 - IP_AND_UDP];
pub const IP_AND_UDP: usize = 28;
pub const TAG_SIZE: usize = 16;
/// A flow's frames lie less than this far above its floor.
pub const WINDOW: usize = 4096;
/// No send is cut into this many fragments.
pub const MAX_FRAGMENTS: usize = 64;
/// One `READ` stands for at most so many frames.
pub const MAX_READS: usize = 16;
pub const MAD_SIZE: usize = 256;

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty),+ $(,)? })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        pub struct $name { $($(#[$field_doc])* pub $field: $type),+ }
    )+};
}

pub type Salt = [u8; 16];

layouts! {
    Header {
        version: u8,
        kind: u8,
        /// The packet's number in its direction of its flow, which is also its nonce.
        pn: [u8; 6],
        /// The receiver's id for the flow.
        flow: U64,
        /// The sender has the status of every frame below this number.
        floor: U32,
    }
    /// The body of `HELLO`, `WELCOME` and `REFUSE`.
    Handshake {
        /// The sender's id for the flow, and its salt for the flow's keys.
        flow: U64,
        salt: Salt,
        /// Nanoseconds since 1970: now, and when the sender's queue pair was made.
        time: U64,
        born: U64,
        /// Each a GID packed with a QP number.
        src: U64,
        dest: U64,
        src_qkey: U32,
        dest_qkey: U32,
        /// The bytes that the sender's socket can hold.
        capacity: U32,
        timeout_ms: U32,
        packet_size: U16,
        is_ud: u8,
    }
    /// The body of `QUERY` and `ANSWER`.
    Management { time: U64, dest: U64, mad: [u8; MAD_SIZE] }
    /// Starts every frame.
    Head {
        /// The frame's kind, above four bits of flags.
        what: u8,
        len: U16,
        /// The frame's number, less the packet's floor.
        seq: U16,
        imm: U32,
    }
    FragmentHeader { index: u8, offset: U32, total: U32 }
    Rdma { addr: U64, total: U64, offset: U64, rkey: U32 }
    Reads { rdma: Rdma, more: u8 }
    Ack {
        flow: U64,
        /// The newest packet that has arrived, and how long ago that was.
        pn: U64,
        delay_us: U32,
        /// The largest that the inflow can send, which bounds what a read should ask for.
        packet_size: U16,
    }
    /// Consecutive frames with the same status, in an ack.
    Run { count: U16, status: u8 }
}

const_assert_eq!(size_of::<Header>(), 20);
const_assert!(
    (PACKET_SIZES[0] - size_of::<(Header, Head, FragmentHeader)>() - TAG_SIZE) * (MAX_FRAGMENTS - 1)
        >= MAX_LARGE_SEND
);
// EFA's largest send is one packet on EC2's network, even sealed.
const_assert!(size_of::<Header>() + size_of::<Head>() + MAX_PACKET + TAG_SIZE <= PACKET_SIZES[1]);

pub mod packet {
    /// Frames, from a flow's outflow to its inflow, and back.
    pub const DATA: u8 = 1;
    pub const REPLY: u8 = 2;
    /// These belong to no session: a salt follows the header, and gives each a key of its own.
    pub const HELLO: u8 = 3;
    pub const WELCOME: u8 = 4;
    pub const REFUSE: u8 = 5;
    pub const QUERY: u8 = 6;
    pub const ANSWER: u8 = 7;
    /// Added to the kind.
    pub const SEALED: u8 = 0x80;
}

pub mod frame {
    pub const SEND: u8 = 1;
    pub const FRAGMENT: u8 = 2;
    pub const WRITE: u8 = 3;
    pub const READ: u8 = 4;
    pub const CLOSING: u8 = 5;
    pub const ACK: u8 = 6;
    pub const READ_DATA: u8 = 7;
    pub const PING: u8 = 8;
    pub const BYE: u8 = 9;
    /// A flag, beside a fragment's: the sender waits for an answer.
    pub const URGENT: u8 = 8;
}

/// In a [`Run`]: the frames have no status yet. Any other value is one of EFA's statuses.
pub const NO_STATUS: u8 = 0xff;

impl Header {
    pub fn new(kind: u8, pn: u64, flow: u64, floor: u32) -> Self {
        let [pn @ .., _, _] = pn.to_le_bytes();
        Self { version: VERSION, kind, pn, flow: flow.into(), floor: floor.into() }
    }

    pub fn pn(&self) -> u64 {
        let [a, b, c, d, e, f] = self.pn;
        u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
    }
}

impl Head {
    pub fn new(kind: u8, flags: u8, len: usize, seq: u32, imm: u32) -> Self {
        Self { what: kind << 4 | flags, len: (len as u16).into(), seq: (seq as u16).into(), imm: imm.into() }
    }
}

pub enum Frame<'a> {
    /// `first` is the number of the frame that starts this one's send. A read stands for `more` frames too,
    /// each asking for the bytes after the last's.
    Fragment {
        seq: u32,
        first: u32,
        more: u8,
        fragment: Fragment,
        urgent: bool,
        data: &'a [u8],
    },
    Ack {
        ack: Ack,
        floor: u32,
        urgent: bool,
        runs: &'a [Run],
    },
    ReadData {
        seq: u32,
        data: &'a [u8],
    },
    Ping {
        urgent: bool,
    },
    Closing,
    Bye,
}

/// The frames of a packet that is well formed from end to end.
#[derive(Clone)]
pub struct Frames<'a> {
    rest: &'a [u8],
    floor: u32,
}

impl<'a> Frames<'a> {
    #[inline]
    pub fn parse(header: &Header, body: &'a [u8]) -> Option<Self> {
        let frames = Self { rest: body, floor: header.floor.get() };
        let (mut trial, is_data) = (frames.clone(), header.kind & !packet::SEALED == packet::DATA);
        while !trial.rest.is_empty() {
            match trial.next()? {
                Frame::Fragment { .. } | Frame::Ping { .. } | Frame::Closing if !is_data => return None,
                Frame::ReadData { .. } if is_data => return None,
                _ => {}
            }
        }
        (!body.is_empty()).then_some(frames)
    }

    fn take<T: FromBytes>(&mut self) -> Option<T> {
        T::read_from_bytes(self.rest.split_off(..size_of::<T>())?).ok()
    }
}

impl<'a> Iterator for Frames<'a> {
    type Item = Frame<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Frame<'a>> {
        let head: Head = self.take()?;
        let (len, imm, urgent) =
            (usize::from(head.len.get()), head.imm.get(), head.what & frame::URGENT != 0);
        let (flags, seq) = (
            FragmentFlags::from_bits_truncate(head.what & 7),
            self.floor.wrapping_add(head.seq.get().into()),
        );
        let mut fragment = Fragment::send(flags, imm, len);
        let (mut first, mut more) = (seq, 0u8);
        match head.what >> 4 {
            frame::SEND => {}
            frame::FRAGMENT => {
                let FragmentHeader { index, offset, total } = self.take()?;
                (fragment.offset, fragment.total) = (offset.get() as usize, total.get() as usize);
                first = seq.wrapping_sub(index.into());
            }
            kind @ (frame::WRITE | frame::READ) => {
                let Rdma { addr, total, offset, rkey } = self.take()?;
                fragment.op = if kind == frame::READ { Op::Read } else { Op::Write };
                fragment.remote = Remote { addr: addr.get(), rkey: rkey.get() };
                if fragment.op == Op::Read {
                    more = self.take()?;
                }
                (fragment.total, fragment.offset) =
                    (total.get().try_into().ok()?, offset.get().try_into().ok()?);
            }
            frame::ACK => {
                let (ack, runs) = (self.take()?, <[Run]>::ref_from_bytes(self.rest.split_off(..len)?).ok()?);
                let covered: usize = runs.iter().map(|run| usize::from(run.count.get())).sum();
                return (covered <= WINDOW).then_some(Frame::Ack { ack, floor: imm, urgent, runs });
            }
            frame::READ_DATA => return Some(Frame::ReadData { seq: imm, data: self.rest.split_off(..len)? }),
            frame::PING => return Some(Frame::Ping { urgent }),
            frame::CLOSING => return Some(Frame::Closing),
            frame::BYE => return Some(Frame::Bye),
            _ => return None,
        }
        let data = self.rest.split_off(..if fragment.op == Op::Read { 0 } else { len })?;
        let sound = usize::from(head.seq.get()) + usize::from(more) < WINDOW
            && usize::from(more) < MAX_READS
            && fragment.offset.checked_add(len * (1 + usize::from(more)))? <= fragment.total
            && len <= MAX_PACKET
            && (fragment.op != Op::Send || fragment.total <= MAX_LARGE_SEND);
        sound.then_some(Frame::Fragment { seq, first, more, fragment, urgent, data })
    }
}
