//! The layout of a lane, the ring in shared memory from one queue pair to another, and what both of its ends
//! hold.
//!
//! The producer appends records, and the consumer executes them in order and publishes how far it
//! has come. Answers travel in place: a read's data goes into room that its record reserved, and a
//! refusal overwrites the record's stamp. Whatever the peer wrote is input, copied once and checked.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use static_assertions::{const_assert, const_assert_eq};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::descriptors::{Count, Pidfd};
use super::local::LocalEnd;
use super::ring::{Published, WakeupFlag};
use super::socket::Socket;
use super::tuning::{LARGEST_RING, TUNING, Tuning};
use crate::error::Result;
use crate::os::{Mmap, Span};
use crate::sim::keys::PeerProcess;
use crate::sim::link::fragment::{Fragment, FragmentFlags};
use crate::sim::link::poller::{Poller, Source};
use crate::sim::work::{Addr, MAX_LARGE_SEND, MAX_PACKET, Op, Remote};

pub const LINE: usize = 64;
/// The ring's full size. Only a lane under load uses all of it; others wrap early, to touch less memory.
pub const RING: usize = LARGEST_RING;
pub const SMALLEST_RING: usize = 32 << 10;
/// The consumer publishes its cursor once that is so far behind, though not amid sends of one line.
pub const PUBLISH_EVERY: u64 = 8 << 10;
pub const GAP: usize = 1 << 10;
/// The consumer may still be reading so many bytes before its cursor, so the producer leaves them be.
pub const STILL_READ: usize = 4 << 10;
const_assert!(2 * (MAX_PACKET + GAP + 2 * LINE) + STILL_READ + PUBLISH_EVERY as usize <= SMALLEST_RING);

// The words before the ring. Those with different writers lie two lines apart, beyond prefetching.
/// By the consumer: records before this position have their outcome. See `STILL_READ`.
pub const CURSOR: usize = 0;
/// By the consumer: how many records it has refused.
pub const REFUSALS: usize = 8;
/// By the consumer: how far it has landed the offered bytes, which are numbered from the lane's start. It changes often, so it
/// is not in the line that the producer polls.
pub const LANDED: usize = 64;
/// Wake-up flags.
pub const CONSUMER_ASLEEP: usize = 128;
pub const PRODUCER_ASLEEP: usize = 256;
/// By the consumer: the cursor again, where nobody polls it, so that the producer can time its coming.
pub const PROBE: usize = 320;
/// By the consumer: set while its program has been polling whenever RDMA came, so that none needs a wake-up.
pub const POLLS_FOR_RDMA: usize = 384;
/// By the producer: set once its queue pair is closing.
pub const CLOSING: usize = 448;
/// By the consumer: set before it closes the socket of a lane that goes on.
const SOCKETLESS: usize = 456;
/// By either end of such a lane, as it leaves.
const CLOSED: usize = 464;
/// By the producer: the offered bytes before this one must not land any more.
pub const WITHDRAWN: usize = 472;
pub const RING_START: usize = 512;
pub const LANE_BYTES: usize = RING_START + RING;

/// Follows the 8-byte stamp, which is stored last and equals the lane's salt plus the record's
/// position. Positions never repeat and the salt is random, so old bytes cannot pass for a stamp.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    /// `FragmentFlags`, `ANSWER` and `SPACED`.
    pub flags: u8,
    /// The length of what follows this header.
    pub len: u16,
    pub imm: u32,
}

impl Header {
    #[inline(always)]
    pub fn is_whole_send(self) -> bool {
        self.kind == kind::SEND && usize::from(self.len) <= MAX_PACKET
    }

    /// Whether it is a whole send that a program may be shown where it lies.
    #[inline(always)]
    pub fn is_plain_send(self) -> bool {
        self.is_whole_send() && self.flags & FragmentFlags::CHECKED.bits() == 0
    }

    /// Whether it is such a send, and the next record starts in the next cache line. It takes one comparison for kind and flags.
    #[inline(always)]
    pub fn is_short_send(self) -> bool {
        let word: u64 = zerocopy::transmute!(self);
        let mask = u16::from_le_bytes([!0, SPACED | FragmentFlags::CHECKED.bits()]);
        word as u16 & mask == u16::from(kind::SEND) && usize::from(self.len) <= LINE - BODY
    }

    /// How far it is to the next record.
    #[inline(always)]
    pub fn size(self) -> usize {
        record_size(self.len.into()) + if self.flags & SPACED != 0 { GAP } else { 0 }
    }
}

/// Where a record has its header, and its body.
pub const HEADER: usize = 8;
pub const BODY: usize = HEADER + size_of::<Header>();
/// The producer is waiting: publish the cursor without delay.
pub const ANSWER: u8 = 1 << 7;
/// `GAP` bytes after this whole send are left unused.
pub const SPACED: u8 = 1 << 6;

pub mod kind {
    /// The next record is at the start of the ring.
    pub const WRAP: u8 = 1;
    /// A whole send.
    pub const SEND: u8 = 2;
    pub const WRITE: u8 = 3;
    pub const READ: u8 = 4;
    /// Bytes of writes that the consumer may land. Its immediate data has the low bits of its first byte's number.
    pub const OFFER: u8 = 5;
    /// A fragment of a large send, which the key numbers.
    pub const FRAGMENT: u8 = 6;
    /// The immediate data of a write whose bytes the producer has put in place itself.
    pub const IMMEDIATE: u8 = 7;
    /// Added to a kind: the bytes go by a `SharedCopy`. The consumer leads that of a `FRAGMENT`. With that of a
    /// `WRITE` or a `READ` it only helps, if it can.
    pub const SHARED: u8 = 8;
}

/// The start of the body of every record but a whole send.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FragmentHeader {
    pub addr: u64,
    pub total: u64,
    pub offset: u64,
    pub len: u32,
    pub rkey: u32,
}

impl FragmentHeader {
    #[inline(always)]
    pub fn of(fragment: &Fragment) -> Self {
        let Fragment { remote: Remote { addr, rkey }, total, offset, len, .. } = *fragment;
        Self { addr, total: total as u64, offset: offset as u64, len: len as u32, rkey }
    }
}

/// Where such a record's bytes start.
pub const DATA: usize = BODY + size_of::<FragmentHeader>();
const_assert_eq!(DATA, 48);
/// An `OFFER` has them on a line of their own, which makes both copies quicker.
pub const OFFERED: usize = LINE;
/// The body of a `SHARED` record, which has the copy's words in place of bytes.
pub const SHARED_BODY: usize = 2 * LINE - BODY;
pub const LARGEST_SHARED: usize = 1 << 30;

/// A refusal, beside EFA's statuses: send it again without cross-memory attach.
pub const NO_ATTACH: u64 = 0x100;

pub const fn record_size(body: usize) -> usize {
    (BODY + body + LINE - 1) & !(LINE - 1)
}

pub fn next_lap(pos: u64) -> u64 {
    (pos + 1).next_multiple_of(RING as u64)
}

pub fn offset(pos: u64) -> usize {
    pos as usize % RING / LINE * LINE
}

/// Lanes start at different lines, so that polling many idle ones does not thrash one cache set.
pub fn first_position(salt: u64) -> u64 {
    salt % 56 * LINE as u64
}

enum Attachment {
    Untried,
    Open(Arc<PeerProcess>),
    Refused,
}

/// What does a socket's work once that is closed.
pub struct Socketless {
    pub pidfd: Arc<Pidfd>,
    /// The peer's, for waking it.
    pub device_name: String,
    /// At the producer, until the socket is closed.
    pub unaccepted: Option<Count>,
}

pub struct Lane {
    map: Mmap<LANE_BYTES>,
    pub salt: u64,
    pub tuning: &'static Tuning,
    /// The other end has left, or died.
    pub hung_up: bool,
    /// The queue pair at the other end, and its process.
    pub peer: Addr,
    pid: i32,
    socket: Option<Socket>,
    socketless: Option<Socketless>,
    attachment: Attachment,
}

impl Lane {
    /// Has `poller` report the socket as `source`.
    pub fn new(
        map: Mmap<LANE_BYTES>,
        salt: u64,
        (socket, socketless): (Socket, Option<Socketless>),
        peer: Addr,
        (poller, source): (&Poller, Source),
    ) -> Result<Self> {
        poller.watch(&socket, source)?;
        let (pid, socket) = (socket.pid, Some(socket));
        Ok(Self {
            map,
            salt,
            tuning: &TUNING,
            hung_up: false,
            peer,
            pid,
            socket,
            socketless,
            attachment: Attachment::Untried,
        })
    }

    /// Closes the socket, if both ends can do without it. True if it did.
    pub fn close_socket(&mut self, poller: &Poller) -> bool {
        let Some(Socketless { pidfd, unaccepted, .. }) = &mut self.socketless else { return false };
        // Another lane may have the poller watch it already.
        if poller.watch(&**pidfd, Source::Exit).is_err_and(|error| error.errno != libc::EEXIST) {
            return false;
        }
        *unaccepted = None;
        self.word(SOCKETLESS).store(1, Ordering::Release);
        self.unwatch(poller);
        self.socket = None;
        self.look_for_hang_up(true);
        true
    }

    pub fn unwatch(&self, poller: &Poller) {
        self.socket.iter().for_each(|socket| poller.unwatch(socket));
    }

    pub fn socket_ready(&mut self, poller: &Poller) {
        let Some(socket) = &mut self.socket else { return };
        socket.drain();
        if socket.hung_up
            && !(self.word(SOCKETLESS).load(Ordering::Acquire) != 0 && self.close_socket(poller))
        {
            self.hung_up = true;
            self.unwatch(poller);
        }
    }

    /// Call after a wake-up that came by connecting, or `after_exit` of some process.
    pub fn look_for_hang_up(&mut self, after_exit: bool) {
        if let (None, Some(Socketless { pidfd, .. })) = (&self.socket, &self.socketless) {
            self.hung_up |=
                self.word(CLOSED).load(Ordering::Acquire) != 0 || (after_exit && pidfd.has_ended());
        }
    }

    #[cold]
    pub fn wake_peer(&self) {
        if !self.socket.as_ref().is_some_and(Socket::wake_peer) {
            self.socketless
                .iter()
                .for_each(|Socketless { device_name, .. }| Socket::wake(device_name, self.peer.qpn));
        }
    }

    /// Whether its PID has not gone to another process.
    fn peer_lives(&self) -> bool {
        match &self.socketless {
            Some(Socketless { pidfd, .. }) => !pidfd.has_ended(),
            None => self.socket.as_ref().is_some_and(|socket| !socket.is_closed()),
        }
    }

    #[inline(always)]
    pub fn word(&self, at: usize) -> &AtomicU64 {
        self.map.span().atomic(at)
    }

    #[inline(always)]
    pub fn flag(&self, at: usize) -> WakeupFlag<'_> {
        WakeupFlag(self.map.span().atomic(at))
    }

    /// From a record's stamp to the end of the ring.
    #[inline(always)]
    pub fn record(&self, pos: u64) -> Span<'_> {
        self.map.span().skip(RING_START + offset(pos))
    }

    #[inline(always)]
    pub fn stamp(&self, pos: u64) -> u64 {
        self.salt.wrapping_add(pos)
    }

    #[inline(always)]
    pub fn is_stamped(&self, pos: u64) -> bool {
        Published(self.word(RING_START + offset(pos))).get() == self.stamp(pos)
    }

    #[inline(always)]
    pub fn header(&self, pos: u64) -> Header {
        zerocopy::transmute!(self.record(pos).atomic::<AtomicU64>(HEADER).load(Ordering::Relaxed))
    }

    /// For the producer, once the body of the record at `pos` is written.
    #[inline(always)]
    pub fn commit(&self, pos: u64, header: Header) {
        let (record, stamp, asleep) = (self.record(pos), self.stamp(pos), self.flag(CONSUMER_ASLEEP));
        record.atomic::<AtomicU64>(HEADER).store(zerocopy::transmute!(header), Ordering::Relaxed);
        Published(record.atomic(0)).set(stamp);
        if asleep.take() {
            self.wake_peer();
        }
    }

    /// For the consumer: moves the cursor.
    #[inline(always)]
    pub fn publish(&self, pos: u64) {
        Published(self.word(CURSOR)).set(pos);
        self.word(PROBE).store(pos, Ordering::Relaxed);
        self.wake(PRODUCER_ASLEEP);
    }

    /// For the consumer, which is about to copy the body out.
    #[inline(always)]
    pub fn prefetch(&self, pos: u64, header: Header) {
        if usize::from(header.len) >= self.tuning.consumer_prefetches_from {
            (LINE..record_size(header.len.into()))
                .step_by(LINE)
                .for_each(|at| self.record(pos).prefetch_line(at));
        }
    }

    /// Call after publishing what the other end waits for. `sleeper` is its wake-up flag.
    #[inline(always)]
    pub fn wake(&self, sleeper: usize) {
        if self.flag(sleeper).take() {
            self.wake_peer();
        }
    }

    /// For any record but a whole send or a wrap. `None` if it makes no sense.
    pub fn parse(&self, pos: u64, header: Header) -> Option<Fragment> {
        let record = self.record(pos);
        let FragmentHeader { addr, total, offset, len, rkey } = record.view().read(BODY);
        let (len, is_shared) = (len as usize, header.kind & kind::SHARED != 0);
        if is_shared {
            record.prefetch_for_write(LINE);
        }
        let op = match header.kind & !kind::SHARED {
            kind::WRITE => Op::Write,
            kind::OFFER if !is_shared => Op::Write,
            kind::IMMEDIATE if len == 0 => Op::Write,
            kind::READ => Op::Read,
            kind::FRAGMENT if total <= MAX_LARGE_SEND as u64 => Op::Send,
            _ => return None,
        };
        let body = match header.kind {
            _ if is_shared => SHARED_BODY,
            kind::OFFER => OFFERED - BODY + len,
            _ => DATA - BODY + len,
        };
        let sound = usize::from(header.len) == body
            && header.flags & SPACED == 0
            && record_size(body) < record.len()
            && (!is_shared || (1..=LARGEST_SHARED).contains(&len))
            && offset.checked_add(len as u64)? <= total;
        let (flags, remote) = (FragmentFlags::from_bits_truncate(header.flags), Remote { addr, rkey });
        let (total, offset) = (total as usize, offset as usize);
        sound.then_some(Fragment { op, flags, imm: header.imm, remote, total, offset, len })
    }

    /// The process at the other end, if cross-memory attach may be used on it.
    pub fn attach(&mut self, local: &LocalEnd) -> Option<Arc<PeerProcess>> {
        if matches!(self.attachment, Attachment::Untried) && local.keys.is_published() {
            let (peer, device_name) = (self.peer, local.host.name_of(self.peer.gid));
            self.attachment = match PeerProcess::open(self.pid, &device_name, peer.qpn) {
                Ok(process) if self.peer_lives() => Attachment::Open(process),
                Ok(_) => Attachment::Refused,
                Err(why) => {
                    log::info!("no cross-memory attach to {peer}: {why}");
                    Attachment::Refused
                }
            };
        }
        if let Attachment::Open(process) = &self.attachment { Some(process.clone()) } else { None }
    }

    /// Call when a copy has shown that cross-memory attach does not work after all.
    pub fn detach(&mut self) {
        self.attachment = Attachment::Refused;
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if self.socketless.is_some() && !self.hung_up {
            self.word(CLOSED).store(1, Ordering::Release);
            self.socket = None;
            self.wake_peer();
        }
    }
}
