//! The receiving end of a lane.

use std::collections::VecDeque;

use super::bulk::{self, Bulk, Side};
use super::meet::Greeting;
use super::*;
use crate::error::{Context, Result};
use crate::os::fork::Fd;
use crate::os::sys::{self, Flow};
use crate::sim::piece::{Origin, Piece, PieceFlags};
use crate::sim::responder::{Grant, Responder};
use crate::sim::{Addr, Events, Op, QpType, Remote, Sink, Status, Stream};

/// The most records, and about the most bytes, that one system call copies.
const LONGEST_RUN: (usize, usize) = (64, 32 << 10);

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
    /// The records from `pos` on whose bytes have moved already, and the room to plan such a run in.
    copied: VecDeque<Piece>,
    run: (Vec<Span<'static>>, Vec<Grant>),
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
        Ok(Self {
            lane,
            file,
            origin,
            pos,
            published: pos,
            refusals: 0,
            cma,
            copied: VecDeque::new(),
            run: Default::default(),
            open: None,
            broken: false,
        })
    }

    pub fn drain_socket(&mut self) {
        self.lane.socket.drain();
        self.origin.gone = self.lane.socket.hung_up;
    }

    pub fn doze(&self, asleep: bool) -> bool {
        self.lane.doze(CONSUMER_ASLEEP, asleep)
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.lane.is_stamped(self.pos)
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
        while (passed < most || !self.copied.is_empty())
            && (self.open.is_some() || (!self.broken && self.has_work()))
        {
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
        if let Some(piece) = self.copied.pop_front() {
            // The header was read again, and may have changed.
            self.broken |= usize::from(header.len) != size_of::<Rdma>() + piece.len;
            return (!self.broken).then(|| responder.finish(&self.origin, &piece, events) as u64);
        }
        if self.open.is_none() {
            let Some(piece) = self.parse(self.pos, header) else {
                log::warn!("cut off {}, which wrote a malformed record", self.origin.src);
                self.broken = true;
                return None;
            };
            let grant = match responder.open(&self.origin, &piece) {
                Ok(grant) => grant,
                Err(status) => return Some(status as u64),
            };
            if header.kind & kind::BULK == 0 {
                let copied = self.copy(&piece, grant.span, responder);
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

    fn parse(&self, pos: u64, header: Header) -> Option<Piece> {
        let record = self.lane.record(pos);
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

    fn copy(&mut self, piece: &Piece, span: Span<'static>, responder: &mut Responder) -> std::io::Result<()> {
        let data = self.lane.record(self.pos).slice(RDMA_DATA, piece.len);
        if piece.op == Op::Write && piece.flags.contains(PieceFlags::IN_ORDER) {
            sys::populate(span, true)?;
            span.write_in_order(data.view());
        } else if piece.op == Op::Read && piece.is_for_a_window() {
            data.write(span.view());
        } else if !self.copy_run(piece, span, responder) {
            sys::copy_file(span, flow(piece), self.file.as_fd(), file_offset(self.pos))?;
        }
        Ok(())
    }

    /// Moves the bytes of this record and of those like it that follow, in one system call. False if
    /// none follows or any fails, and then each goes by itself.
    fn copy_run(&mut self, first: &Piece, span: Span<'static>, responder: &mut Responder) -> bool {
        let (mut spans, mut grants) =
            (recycle(std::mem::take(&mut self.run.0)), std::mem::take(&mut self.run.1));
        let (mut pos, mut len, mut discard) = (self.pos, first.len, [0; LINE + RDMA_DATA]);
        let discard = Span::from(&mut discard[..]);
        spans.push(span);
        while grants.len() < LONGEST_RUN.0 && pos - self.pos < LONGEST_RUN.1 as u64 {
            let size = record_size(size_of::<Rdma>() + len);
            let next = pos + size as u64;
            let header = self.lane.is_stamped(next).then(|| self.lane.record(next).view().read::<Header>(8));
            let piece = header
                .filter(|header| header.kind & kind::BULK == 0)
                .and_then(|header| self.parse(next, header));
            let Some(piece) =
                piece.filter(|piece| piece.op == first.op && !piece.flags.contains(PieceFlags::IN_ORDER))
            else {
                break;
            };
            let Ok(grant) = responder.open(&self.origin, &piece) else { break };
            // What lies between two payloads is thrown away when read, and written back as it is.
            let between =
                if first.op == Op::Read { self.lane.record(pos).skip(RDMA_DATA + len) } else { discard };
            spans.extend([between.slice(0, size - len), grant.span]);
            grants.push(grant);
            self.copied.push_back(piece);
            (pos, len) = (next, piece.len);
        }
        let moved = !grants.is_empty()
            && sys::copy_file_vectored(&spans, flow(first), self.file.as_fd(), file_offset(self.pos));
        if !moved {
            self.copied.clear();
        }
        grants.clear();
        self.run = (recycle(spans), grants);
        moved
    }
}

/// Empties a list, and keeps its room for spans of another lifetime.
fn recycle<'a>(mut spans: Vec<Span>) -> Vec<Span<'a>> {
    spans.clear();
    spans.into_iter().map(|_| Span::EMPTY).collect()
}

/// Of an RDMA record's data.
fn file_offset(pos: u64) -> u64 {
    (RING_START + offset(pos) + RDMA_DATA) as u64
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
