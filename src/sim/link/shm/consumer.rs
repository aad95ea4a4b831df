//! The receiving end of a lane: a ring in shared memory, through which one queue pair sends to another.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use super::batch::{self, Batch, Through};
use super::claims::Role;
use super::descriptors::Pidfd;
use super::lane::{
    ANSWER, BODY, CLOSING, CONSUMER_ASLEEP, DATA, Header, LINE, Lane, NO_ATTACH, POLLS_FOR_RDMA,
    PUBLISH_EVERY, REFUSALS, SHARED_BODY, STILL_READ, Socketless, first_position, kind, next_lap,
};
use super::local::LocalEnd;
use super::offer::Taker;
use super::shared_copy::{CONSUMER_ADDR, Leader, PRODUCER_ADDR, Progress, SMALLEST_SHARED, SharedCopy, TURN};
use super::socket::{Hello, Socket};
use crate::error::{Context, Result};
use crate::os::fork::Fd;
use crate::os::sys::{self, Bounce, Flow};
use crate::os::{Mmap, valgrind};
use crate::sim::keys::CopyError;
use crate::sim::link::fragment::{Fragment, FragmentFlags, Origin};
use crate::sim::link::interface::{FastRecipient, Responder};
use crate::sim::link::poller::Source;
use crate::sim::link::reassembly::Reassembly;
use crate::sim::work::{Addr, Message, Op, QpType, Status};

/// After this many bytes in one go, we are far enough behind to prefetch without taking cache lines from the
/// producer.
const BEHIND: u64 = 4 * LINE as u64;
/// A program that has polled for so many batches of RDMA in a row is trusted to poll for the next.
const TRUSTED_AFTER: u32 = 32;

/// A record's refusal, or 0 if it was executed. `None` if it is not finished.
type Answer = Option<u64>;

pub struct Consumer {
    pub lane: Lane,
    through: Through,
    pub origin: Origin,
    pos: u64,
    published: u64,
    refusals: u64,
    /// The records from `pos` on whose bytes have moved already.
    batch: Batch,
    polled_batches: u32,
    taker: Taker,
    sends: Reassembly,
    /// The fragment of a send at `pos`, while it is being copied from the producer's memory.
    copying: Option<(Fragment, Leader)>,
    /// The producer has written a malformed record.
    broken: bool,
}

impl Consumer {
    /// `index` is the one under which the poller reports the lane's socket.
    pub fn new(local: &LocalEnd, socket: Socket, hello: Hello, file: Fd, index: usize) -> Result<Self> {
        let src = Addr { gid: hello.gid, qpn: hello.qpn, qkey: hello.qkey };
        let map = Mmap::new(file.as_fd()).context("cannot map its lane")?;
        let bounce =
            (hello.may_close != 0 || !file.is_affordable()).then(Bounce::shared).and_then(Result::ok);
        let through = bounce.map_or(Through::LaneFile(file), Through::Bounce);
        let socketless = (hello.may_close != 0).then(|| Pidfd::of(&socket)).flatten();
        let device_name = local.host.name_of(src.gid);
        let socketless = socketless.map(|pidfd| Socketless { pidfd, device_name, unaccepted: None });
        let mut lane =
            Lane::new(map, hello.salt, (socket, socketless), src, (&local.poller, Source::Inbound(index)))?;
        lane.close_socket(&local.poller);
        // UDP's streams have the odd numbers.
        let (stream, gone) = (2 * index, lane.hung_up);
        log::info!("lane from {src}");
        let kind = if hello.is_ud == 0 { QpType::Srd } else { QpType::Ud };
        let pos = first_position(lane.salt);
        Ok(Self {
            lane,
            through,
            origin: Origin { stream, src, kind, dest_qkey: hello.dest_qkey, gone, is_closing: false },
            pos,
            published: pos,
            refusals: 0,
            batch: Batch::default(),
            polled_batches: 0,
            taker: Taker::default(),
            sends: Reassembly::default(),
            copying: None,
            broken: false,
        })
    }

    /// Call when the lane may have found that the producer has hung up.
    pub fn note_hang_up(&mut self) {
        self.origin.gone |= self.lane.hung_up;
    }

    pub fn request_wakeups(&self, wanted: bool) -> bool {
        self.lane.flag(CONSUMER_ASLEEP).set(wanted)
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.lane.is_stamped(self.pos)
    }

    /// Whether the producer may be copying into our memory.
    pub fn is_copying(&self) -> bool {
        self.copying.is_some()
    }

    pub fn is_finished(&self) -> bool {
        !self.is_copying() && (self.broken || (self.origin.gone && !self.has_work()))
    }

    /// Executes records, until it has passed `most` bytes of the ring, or up to twice that. True if it did anything.
    #[inline(always)]
    pub fn poll(&mut self, local: &LocalEnd, responder: &mut impl Responder, most: usize) -> bool {
        let start = self.pos;
        let is_done = self.has_work() && self.take_sends_apart(responder, most);
        (!is_done && self.execute_records(local, responder, most)) || self.pos != start
    }

    #[inline(never)]
    fn take_sends_apart(&mut self, recipient: &mut impl FastRecipient, most: usize) -> bool {
        self.take_sends(recipient, most)
    }

    /// The common case by itself: whole sends that the program takes, up to `most` bytes of the ring. Call it if the lane
    /// `has_work`. False if it stopped at anything else.
    #[inline(always)]
    pub fn take_sends(&mut self, recipient: &mut impl FastRecipient, most: usize) -> bool {
        if self.copying.is_some() || self.broken || !recipient.takes_directly(&self.origin) {
            return false;
        }
        let (mut start, mut pos, mut flags, is_answer) =
            (self.pos, self.pos, 0, recipient.begin(self.lane.tuning.takes_line_early));
        let is_done = loop {
            let header = self.lane.header(pos);
            // The same twice, so that the first is compiled with no call and few branches.
            if header.is_short_send() {
                if !self.take_send(pos, header, LINE, false, recipient) {
                    break false;
                }
                pos += LINE as u64;
            } else if header.kind == kind::WRAP {
                // It counts as a line towards `most`.
                (start, pos) = (start + (next_lap(pos) - pos - LINE as u64), next_lap(pos));
                self.pos = pos;
                self.publish();
            } else {
                if !(header.is_plain_send()
                    && self.take_send(pos, header, header.size(), is_answer && pos == start, recipient))
                {
                    break false;
                }
                pos += header.size() as u64;
                self.publish_if_due();
            }
            flags |= header.flags;
            if !(recipient.takes_more() && self.lane.is_stamped(pos)) || (pos - start) as usize >= most {
                break true;
            }
            if pos - start >= BEHIND {
                self.lane.record(pos).prefetch_line(3 * LINE);
            }
        };
        if flags & ANSWER != 0 {
            self.publish()
        } else {
            self.publish_if_due()
        }
        is_done
    }

    /// Passes the whole send at `pos`, which has this header and size, if it is taken.
    #[inline(always)]
    fn take_send(
        &mut self,
        pos: u64,
        header: Header,
        size: usize,
        is_answer: bool,
        recipient: &mut impl FastRecipient,
    ) -> bool {
        let (record, Origin { stream, src, .. }) = (self.lane.record(pos), self.origin);
        if size >= record.len() {
            return false;
        }
        if is_answer {
            self.lane.prefetch(pos, header);
        }
        let imm = (header.flags & FragmentFlags::IMM.bits() != 0).then_some(header.imm);
        let data = record.view().slice(BODY, header.len.into());
        // A sender that waits for its outcome is told at once, before the record is copied out.
        let answers_early = is_answer && header.flags & ANSWER != 0 && size <= STILL_READ;
        let accept = || {
            if answers_early {
                self.published = pos + size as u64;
                self.lane.publish(self.published)
            }
        };
        let is_taken = recipient.take(Message { stream, src, imm, data, refusable: true }, accept);
        if is_taken {
            self.pos = pos + size as u64;
        }
        is_taken
    }

    /// As `poll`, for records of every kind.
    #[inline(never)]
    fn execute_records(&mut self, local: &LocalEnd, responder: &mut impl Responder, most: usize) -> bool {
        let (mut passed, mut answers, mut copied) = (0, false, false);
        self.origin.is_closing = self.origin.gone || self.lane.word(CLOSING).load(Ordering::Relaxed) != 0;
        while (passed < most || !self.batch.is_empty())
            && (self.is_copying() || (!self.broken && self.has_work()))
        {
            let (record, mut header) = (self.lane.record(self.pos), self.lane.header(self.pos));
            // A copy that has begun goes on as it was, even if the producer has changed the header since.
            let answer = if self.is_copying() {
                (header.len, header.flags) = (SHARED_BODY as u16, header.flags & ANSWER);
                self.lead_copy(local, responder, &mut copied)
            } else if let Some((as_planned, fragment, refusal)) = self.batch.next() {
                header = as_planned;
                Some(if refusal == 0 { responder.finish(&self.origin, &fragment) as u64 } else { refusal })
            } else if header.is_whole_send() && header.size() < record.len() {
                let send = Fragment::send(
                    FragmentFlags::from_bits_truncate(header.flags),
                    header.imm,
                    header.len.into(),
                );
                Some(responder.send(&self.origin, &send, record.view().slice(BODY, send.len)) as u64)
            } else if header.kind == kind::WRAP {
                (self.pos, passed) = (next_lap(self.pos), passed + LINE);
                self.publish();
                continue;
            } else if let Some(fragment) = self.lane.parse(self.pos, header) {
                if header.kind == kind::OFFER {
                    let end = self.taker.take(&mut self.lane, local, responder, &self.origin, self.pos);
                    let size = end.map_or(0, |end| (end - self.pos) as usize).max(header.size());
                    (self.pos, passed, answers) = (self.pos + size as u64, passed + size, true);
                    continue;
                }
                match self.begin(header, fragment, local, responder, &mut copied) {
                    None if self.is_copying() || !self.batch.is_empty() => continue,
                    answer => answer,
                }
            } else {
                log::warn!("cut off {}, which wrote a malformed record", self.origin.src);
                self.broken = true;
                None
            };
            let Some(refusal) = answer else { break };
            if refusal != 0 {
                self.refuse(refusal);
            }
            let size = header.size();
            // A shared copy dwarfs its record, so let the queue pair's other work have a turn.
            let weight = if header.kind & kind::SHARED != 0 && responder.is_polled() && !self.origin.gone {
                most / 4
            } else {
                0
            };
            (self.pos, passed) = (self.pos + size as u64, passed + size + weight);
            answers |= header.flags & ANSWER != 0 || refusal != 0;
            self.publish_if_due();
        }
        if answers {
            self.publish();
        }
        copied || passed > 0
    }

    #[cold]
    fn refuse(&mut self, refusal: u64) {
        self.lane.record(self.pos).put(0, self.lane.stamp(self.pos) ^ refusal);
        self.refusals += 1;
        self.lane.word(REFUSALS).store(self.refusals, Ordering::Relaxed);
    }

    #[inline(always)]
    fn publish_if_due(&mut self) {
        if self.pos - self.published >= PUBLISH_EVERY {
            self.publish();
        }
    }

    pub fn publish(&mut self) {
        if self.published != self.pos {
            self.published = self.pos;
            self.lane.publish(self.pos);
        }
    }

    /// Starts on any record but a whole send. It may leave the rest to `batch` or `copying`.
    fn begin(
        &mut self,
        header: Header,
        fragment: Fragment,
        local: &LocalEnd,
        responder: &mut impl Responder,
        copied: &mut bool,
    ) -> Answer {
        match (fragment.op, header.kind & kind::SHARED != 0) {
            (Op::Send, _) => self.begin_send(header, fragment, local, responder),
            (_, true) => self.help(&fragment, local, responder, copied),
            _ if header.kind == kind::IMMEDIATE => match responder.notify(&self.origin, &fragment) {
                // Its write has completed already, so it waits here until the program has made room.
                Status::Rnr if !responder.uses_receives() => None,
                status if responder.uses_receives() => Some(status as u64),
                _ => Some(0),
            },
            _ => self.begin_rdma(header, fragment, responder),
        }
    }

    fn begin_send(
        &mut self,
        header: Header,
        fragment: Fragment,
        local: &LocalEnd,
        responder: &mut impl Responder,
    ) -> Answer {
        let (id, from) = (fragment.remote.rkey, &self.origin);
        let status = if !responder.is_receiving() {
            self.sends.fail(id, from, Status::BadDestQpn, responder)
        } else if fragment.offset > 0 && !self.sends.has(id) {
            // An earlier fragment failed.
            Status::RemoteAbort
        } else if header.kind & kind::SHARED == 0 {
            self.sends.add(
                id,
                from,
                &fragment,
                self.lane.record(self.pos).view().slice(DATA, fragment.len),
                responder,
            )
        } else if self.lane.attach(local).is_none() && !from.gone {
            return Some(NO_ATTACH);
        } else if let Some(room) = self.sends.room(id, &fragment) {
            if fragment.len >= SMALLEST_SHARED {
                SharedCopy::new(&self.lane, self.pos, &fragment).address(CONSUMER_ADDR).set(room.addr());
                // The producer helps with the first record that it sees unfinished.
                self.publish();
            }
            self.copying = Some((fragment, Leader::default()));
            return None;
        } else {
            self.sends.fail(id, from, Status::BadResponse, responder)
        };
        Some(status as u64)
    }

    /// Goes on with `copying`.
    fn lead_copy(&mut self, local: &LocalEnd, responder: &mut impl Responder, copied: &mut bool) -> Answer {
        let (peer, (fragment, leader)) = (self.lane.attach(local), self.copying.as_mut()?);
        let (copy, id) = (SharedCopy::new(&self.lane, self.pos, fragment), fragment.remote.rkey);
        let (room, theirs) =
            (self.sends.room(id, fragment)?, (Role::Helper, copy.address(PRODUCER_ADDR).get()));
        if self.origin.gone || !responder.is_receiving() || copy.has_withdrawn(Role::Helper) {
            leader.fail(CopyError::Cancelled);
        }
        let copy_chunk = |chunk| {
            copy.copy_chunk(peer.as_ref().ok_or(CopyError::Unavailable)?, theirs, Flow::In, room, chunk)
        };
        let progress = leader.advance(&copy, &local.keys, copy_chunk);
        *copied |= progress != Progress::Waiting;
        let (Progress::Ended(ended), fragment) = (progress, *fragment) else { return None };
        self.copying = None;
        Some(match ended {
            Ok(()) => self.sends.filled(id, &self.origin, &fragment, responder) as u64,
            Err(CopyError::Unavailable) => {
                self.lane.detach();
                NO_ATTACH
            }
            Err(CopyError::Fault(_)) => {
                self.sends.fail(id, &self.origin, Status::BadAddress, responder) as u64
            }
            Err(CopyError::Cancelled) => {
                self.sends.fail(id, &self.origin, Status::RemoteAbort, responder) as u64
            }
        })
    }

    /// Takes a share of one-sided RDMA. Whatever goes wrong here, the producer finds out by itself.
    fn help(
        &mut self,
        rdma: &Fragment,
        local: &LocalEnd,
        responder: &mut impl Responder,
        copied: &mut bool,
    ) -> Answer {
        // The service thread would take a core from a program that is busy with something else.
        let peer = responder.is_polled().then(|| self.lane.attach(local)).flatten();
        let (Some(peer), Ok(ours)) = (peer, responder.open(&self.origin, rdma)) else { return Some(0) };
        let copy = SharedCopy::new(&self.lane, self.pos, rdma);
        match copy.help(&peer, copy.address(PRODUCER_ADDR).get(), batch::flow(rdma), ours.span) {
            Ok(TURN) => {
                *copied = true;
                return None;
            }
            Err(CopyError::Unavailable) => self.lane.detach(),
            _ => {}
        }
        Some(0)
    }

    /// For RDMA whose bytes are in the lane.
    fn begin_rdma(&mut self, header: Header, fragment: Fragment, responder: &mut impl Responder) -> Answer {
        self.polled_batches = if responder.is_polled() { self.polled_batches.saturating_add(1) } else { 0 };
        if matches!(self.polled_batches, 0 | TRUSTED_AFTER) {
            self.lane.word(POLLS_FOR_RDMA).store(self.polled_batches.into(), Ordering::Relaxed);
        }
        let pinned = match responder.open(&self.origin, &fragment) {
            Ok(pinned) => pinned,
            Err(status) => return Some(status as u64),
        };
        if batch::joins(&fragment) && !pinned.stays_mapped() {
            let open = |fragment: &Fragment| responder.open(&self.origin, fragment).ok();
            self.batch.plan(&self.lane, (self.pos, header, fragment, pinned), open);
            self.batch.copy(&self.lane, &self.through);
            return None;
        }
        let data = self.lane.record(self.pos).slice(DATA, fragment.len);
        match fragment.op {
            Op::Read => {
                data.write(pinned.span.view());
                // Valgrind will not see the producer overwrite these bytes.
                valgrind::mark_defined(data.view());
            }
            _ if sys::populate(pinned.span, true).is_err() => return Some(Status::BadAddress as u64),
            _ => pinned.span.write_in_order(data.view()),
        }
        Some(responder.finish(&self.origin, &fragment) as u64)
    }

    /// Call when the lane is finished.
    pub fn abandon(&mut self, responder: &mut impl Responder) {
        self.sends.abandon(&self.origin, |_| true, responder);
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.publish();
    }
}
