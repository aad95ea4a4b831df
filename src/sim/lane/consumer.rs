//! The receiving end of a lane.

use super::bulk::{self, Bulk, Side};
use super::meet::Greeting;
use super::*;
use crate::error::{Context, Result};
use crate::os::fork::Fd;
use crate::os::sys::{self, Flow};
use crate::sim::piece::{Origin, Piece, PieceFlags};
use crate::sim::responder::{Grant, Responder};
use crate::sim::{Addr, Events, Op, QpType, Remote, Sink, Status, Stream};

/// Lanes start at different lines, so that polling many idle ones does not thrash one cache set.
pub fn first_position(salt: u64) -> u64 {
    salt % 56 * LINE as u64
}

pub struct Consumer {
    lane: Lane,
    /// RDMA copies through the file, not the mapping, so that unmapped memory is no crash.
    file: Fd,
    pub origin: Origin,
    pos: u64,
    published: u64,
    refusals: u64,
    cma: bool,
    /// The transfer at `pos`, while either side may still be copying.
    open: Option<(Piece, Grant)>,
    broken: bool,
}

impl Consumer {
    pub fn new(socket: Socket, greeting: Greeting, file: Fd, stream: Stream, cma: bool) -> Result<Self> {
        let map = Mmap::new(file.as_fd()).context("cannot map its lane")?;
        let lane = Lane { map, salt: greeting.salt, socket };
        let cma = cma && greeting.map != 0 && lane.can_attach(greeting.map);
        if cma {
            lane.word(CONSUMER_MAP).store(lane.map.span().addr(), Ordering::Relaxed);
        }
        let src = Addr { gid: greeting.gid, qpn: greeting.qpn, qkey: greeting.qkey };
        log::info!("lane from {src}, {} cross-memory attach", if cma { "with" } else { "without" });
        let kind = if greeting.is_ud == 0 { QpType::Srd } else { QpType::Ud };
        let origin = Origin { stream, src, kind, dest_qkey: greeting.dest_qkey, gone: false };
        let pos = first_position(lane.salt);
        Ok(Self { lane, file, origin, pos, published: pos, refusals: 0, cma, open: None, broken: false })
    }

    pub fn drain_socket(&mut self) {
        self.lane.socket.drain();
        self.origin.gone = self.lane.socket.hung_up;
    }

    pub fn doze(&self, asleep: bool) -> bool {
        self.lane.doze(CONSUMER_ASLEEP, asleep)
    }

    /// Acquire: "the record is whole".
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.lane.word(RING_START + offset(self.pos)).load(Ordering::Acquire) == self.lane.stamp(self.pos)
    }

    /// Whether the producer may be reaching into our memory.
    pub fn is_attached(&self) -> bool {
        self.open.is_some()
    }

    pub fn is_finished(&self) -> bool {
        !self.is_attached() && (self.broken || (self.origin.gone && !self.has_work()))
    }

    /// Executes records, until it has passed `most` bytes of the ring. True if it did anything.
    #[inline]
    pub fn poll<S: Sink>(
        &mut self,
        responder: &mut Responder,
        events: &mut Events,
        mut sink: Option<&mut S>,
        most: usize,
    ) -> bool {
        let (mut passed, mut answer, mut worked) = (0, false, false);
        while passed < most && (self.open.is_some() || (!self.broken && self.has_work())) {
            let record = self.lane.record(self.pos);
            let header: Header = record.view().read(8);
            let size = record_size(header.len.into());
            let refusal = if header.kind == kind::SEND && size < record.len() && self.open.is_none() {
                let (flags, data) = (
                    PieceFlags::from_bits_truncate(header.flags),
                    record.view().slice(BODY, header.len.into()),
                );
                responder.send(&self.origin, flags, header.imm, data, events, sink.as_deref_mut()) as u64
            } else if header.kind == kind::WRAP && self.open.is_none() {
                (self.pos, passed) = (next_lap(self.pos), passed + LINE);
                self.publish();
                continue;
            } else {
                let Some(refusal) = self.rdma(header, responder, events, &mut worked) else { break };
                if header.kind & kind::BULK != 0 && !self.origin.gone {
                    // The copying dwarfs the record, so let the engine's other work have a turn.
                    passed += most / 4;
                }
                refusal
            };
            if refusal != 0 {
                self.refuse(refusal);
            }
            (self.pos, passed) = (self.pos + size as u64, passed + size);
            answer |= header.flags & ANSWER != 0 || refusal != 0;
            if self.pos - self.published >= PUBLISH_EVERY {
                self.publish();
            }
        }
        if answer {
            self.publish();
        }
        worked || passed > 0
    }

    #[cold]
    fn refuse(&mut self, refusal: u64) {
        self.lane.record(self.pos).put(0, self.lane.stamp(self.pos) ^ refusal);
        self.refusals += 1;
        self.lane.word(REFUSALS).store(self.refusals, Ordering::Relaxed);
    }

    pub fn publish(&mut self) {
        if self.published != self.pos {
            self.published = self.pos;
            // Release: "the record is done".
            self.lane.word(CURSOR).store(self.pos, Ordering::Release);
            self.lane.wake(PRODUCER_ASLEEP);
        }
    }

    /// Gives the record's refusal or 0, or `None` if it is not finished or makes no sense.
    #[inline(never)]
    fn rdma(
        &mut self,
        header: Header,
        responder: &mut Responder,
        events: &mut Events,
        worked: &mut bool,
    ) -> Option<u64> {
        if self.open.is_none() {
            let Some(piece) = self.parse(header) else {
                log::warn!("cut off {}, which wrote a malformed record", self.origin.src);
                self.broken = true;
                return None;
            };
            let grant = match responder.open(&self.origin, &piece) {
                Ok(grant) => grant,
                Err(status) => return Some(status as u64),
            };
            if header.kind & kind::BULK == 0 {
                let copied = self.copy(&piece, grant.span);
                return Some(
                    copied.map_or(Status::BadAddress, |()| responder.finish(&self.origin, &piece, events))
                        as u64,
                );
            }
            if !self.cma {
                return Some(NO_CMA);
            }
            // The producer helps with the first record that it sees unfinished.
            self.publish();
            Bulk { record: self.lane.record(self.pos), side: Side::Target, mine: grant.span }.offer();
            self.open = Some((piece, grant));
        }
        let (piece, grant) = self.open.as_ref()?;
        let bulk = Bulk { record: self.lane.record(self.pos), side: Side::Target, mine: grant.span };
        if self.origin.gone || !responder.receiving {
            bulk.stop();
        }
        *worked |= bulk.work(&self.lane.socket, flow(piece));
        if !bulk.is_over() && !self.origin.gone {
            return None;
        }
        let refusal = match bulk.verdict() {
            0 => responder.finish(&self.origin, piece, events) as u64,
            refusal => refusal,
        };
        self.open = None;
        // The header was read again while the transfer was open, and may have changed.
        self.broken |= usize::from(header.len) != bulk::BODY_LEN;
        (!self.broken).then_some(refusal)
    }

    fn parse(&self, header: Header) -> Option<Piece> {
        let record = self.lane.record(self.pos);
        let Rdma { addr, total, offset, len, rkey } = record.view().read(BODY);
        let (len, is_bulk) = (len as usize, header.kind & kind::BULK != 0);
        let op = match header.kind & !kind::BULK {
            kind::WRITE => Op::Write,
            kind::READ => Op::Read,
            kind::PROBE if len == 0 => Op::Probe,
            _ => return None,
        };
        let body = if is_bulk { bulk::BODY_LEN } else { size_of::<Rdma>() + len };
        let sound = usize::from(header.len) == body
            && record_size(body) < record.len()
            && (!is_bulk || (1..=bulk::LARGEST).contains(&len))
            && offset.checked_add(len as u64)? <= total;
        let (flags, remote) = (PieceFlags::from_bits_truncate(header.flags), Remote { addr, rkey });
        sound.then_some(Piece {
            op,
            flags,
            imm: header.imm,
            remote,
            total: total as usize,
            offset: offset as usize,
            len,
        })
    }

    fn copy(&self, piece: &Piece, span: Span) -> std::io::Result<()> {
        if piece.op == Op::Write && piece.flags.contains(PieceFlags::IN_ORDER) {
            sys::populate(span, true)?;
            span.write_in_order(self.lane.record(self.pos).view().slice(RDMA_DATA, piece.len));
            return Ok(());
        }
        sys::copy_file(
            span,
            flow(piece),
            self.file.as_fd(),
            (RING_START + offset(self.pos) + RDMA_DATA) as u64,
        )
    }
}

fn flow(piece: &Piece) -> Flow {
    if piece.op == Op::Read { Flow::Out } else { Flow::In }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.publish();
    }
}

impl AsFd for Consumer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lane.socket.as_fd()
    }
}
