//! The receiving end of a lane.

use super::batch::{self, Batch};
use super::bulk::{self, Bulk, Side};
use super::meet::Greeting;
use super::*;
use crate::error::{Context, Result};
use crate::os::fork::Fd;
use crate::os::sys;
use crate::sim::assembly::Assemblies;
use crate::sim::piece::{Origin, Piece, PieceFlags};
use crate::sim::responder::{Grant, Inbox, Responder};
use crate::sim::{Addr, Events, Message, Op, QpType, Sink, Status, Stream};

/// After so many sends in one go, we are far enough behind to fetch ahead without taking lines from the producer.
const BEHIND: usize = 12;

/// Lanes start at different lines, so that polling many idle ones does not thrash one cache set.
pub fn first_position(salt: u64) -> u64 {
    salt % 56 * LINE as u64
}

pub struct Consumer {
    lane: Lane,

    file: Fd,
    pub origin: Origin,
    pos: u64,
    published: u64,
    refusals: u64,
    cma: bool,
    /// The records from `pos` on whose bytes have moved already.
    batch: Batch,
    sends: Assemblies,
    /// The transfer at `pos`, while either side may still be copying.
    open: Option<(Piece, Option<Grant>)>,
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
            batch: Batch::default(),
            sends: Assemblies::default(),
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

    /// As `poll`, for a program that is there.
    #[inline(always)]
    pub fn poll_with<S: Sink>(
        &mut self,
        responder: &mut Responder,
        events: &mut Events,
        sink: &mut S,
        most: usize,
    ) -> bool {
        let is_plain =
            self.open.is_none() && !self.broken && events.is_empty() && responder.lends_from(&self.origin);
        let (passed, is_stuck) = if is_plain { self.lend_sends(responder, sink, most) } else { (0, true) };
        (is_stuck && self.poll(responder, events, Some(sink), most.saturating_sub(passed))) || passed > 0
    }

    /// The common case by itself: whole sends that the program takes. Gives the bytes passed, and whether
    /// it stopped at another kind of record.
    #[inline(never)]
    fn lend_sends(&mut self, responder: &Responder, sink: &mut impl Sink, most: usize) -> (usize, bool) {
        let (Origin { stream, src, gone, .. }, start) = (self.origin, self.pos);
        let (mut pos, mut sends, mut bytes, mut flags, mut is_stuck) = (start, 0, 0, 0, false);
        while ((pos - start) as usize) < most && self.lane.is_stamped(pos) {
            let record = self.lane.record(pos);
            let header: Header = record.view().read(8);
            let (len, size) = (usize::from(header.len), record_size(header.len.into()));
            if sends >= BEHIND {
                record.fetch_line(2 * LINE);
            }
            is_stuck = header.kind != kind::SEND || size >= record.len() || {
                let imm = (header.flags & PieceFlags::IMM.bits() != 0).then_some(header.imm);
                !sink.message(Message {
                    stream,
                    src,
                    imm,
                    data: record.view().slice(BODY, len),
                    refusable: !gone,
                })
            };
            if is_stuck {
                break;
            }
            (pos, sends, bytes, flags) = (pos + size as u64, sends + 1, bytes + len, flags | header.flags);
            if pos - self.published >= PUBLISH_EVERY {
                self.pos = pos;
                self.publish();
            }
        }
        self.pos = pos;
        responder.count_sends(sends, bytes);
        if flags & ANSWER != 0 {
            self.publish();
        }
        ((pos - start) as usize, is_stuck)
    }

    /// Executes records, until it has passed `most` bytes of the ring. True if it did anything.
    #[inline(never)]
    pub fn poll<S: Sink>(
        &mut self,
        responder: &mut Responder,
        events: &mut Events,
        mut sink: Option<&mut S>,
        most: usize,
    ) -> bool {
        let (mut passed, mut answer, mut worked) = (0, false, false);
        while (passed < most || !self.batch.is_empty())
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
                let inbox = &mut Inbox { responder, events, sink: sink.as_deref_mut() };
                let Some(refusal) = self.execute(header, inbox, &mut worked) else { break };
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

    /// For any record but a whole send. Gives its refusal or 0, or `None` if it is not finished or makes no sense.
    #[inline(never)]
    fn execute<S: Sink>(&mut self, header: Header, inbox: &mut Inbox<S>, worked: &mut bool) -> Option<u64> {
        if self.open.is_none() && self.batch.is_empty() {
            let Some(piece) = self.lane.parse(self.pos, header) else {
                log::warn!("cut off {}, which wrote a malformed record", self.origin.src);
                self.broken = true;
                return None;
            };
            if let Some(refusal) = self.begin(header, piece, inbox) {
                return Some(refusal);
            }
        }
        let (len, piece, refusal) = match self.batch.next() {
            Some((header, piece, refusal)) => (header.len.into(), piece, refusal),
            None => {
                let (piece, grant) = self.open.as_ref()?;
                let bulk = transfer(self.lane.record(self.pos), piece, grant, &mut self.sends)?;
                if self.origin.gone || !inbox.responder.receiving {
                    bulk.stop();
                }
                *worked |= bulk.work(&self.lane.socket, batch::flow(piece));
                if !bulk.is_over() && !self.origin.gone {
                    return None;
                }
                (bulk::BODY_LEN, *piece, bulk.verdict())
            }
        };
        self.open = None;
        // The header has been read again since, and may have changed.
        self.broken |= usize::from(header.len) != len;
        (!self.broken).then(|| match (piece.op, refusal) {
            (Op::Send, 0) => self.sends.filled(piece.remote.rkey, &self.origin, &piece, inbox) as u64,
            (_, 0) => inbox.responder.finish(&self.origin, &piece, inbox.events) as u64,
            (Op::Send, _) if refusal != NO_CMA => {
                self.sends.abandon(&self.origin, |id| id == piece.remote.rkey, inbox);
                refusal
            }
            _ => refusal,
        })
    }

    /// Starts on a record. Gives its refusal or 0 if that is all, and `None` if it is now open or in the batch.
    fn begin<S: Sink>(&mut self, header: Header, piece: Piece, inbox: &mut Inbox<S>) -> Option<u64> {
        let (record, is_bulk) = (self.lane.record(self.pos), header.kind & kind::BULK != 0);
        if is_bulk && !self.cma {
            return Some(NO_CMA);
        }
        let grant = match (piece.op, piece.remote.rkey) {
            (Op::Send, id) if !inbox.responder.receiving => {
                return Some(self.sends.fail(id, &self.origin, Status::BadDestQpn, inbox) as u64);
            }
            // An earlier fragment failed.
            (Op::Send, id) if piece.offset > 0 && !self.sends.has(id) => {
                return Some(Status::RemoteAbort as u64);
            }
            (Op::Send, _) if is_bulk => None,
            (Op::Send, id) => {
                let data = record.view().slice(RDMA_DATA, piece.len);
                return Some(self.sends.add(id, &self.origin, &piece, data, inbox) as u64);
            }
            _ => match inbox.responder.open(&self.origin, &piece) {
                Ok(grant) => Some(grant),
                Err(status) => return Some(status as u64),
            },
        };
        match grant {
            Some(grant) if batch::joins(header, &piece) && (is_bulk || !piece.is_for_a_window()) => {
                let open = |piece: &Piece| inbox.responder.open(&self.origin, piece).ok();
                self.batch.plan(&self.lane, (self.pos, header, piece, grant), open);
                match is_bulk {
                    true => self.batch.copy_attached(&self.lane),
                    false => self.batch.copy_inline(&self.lane, self.file.as_fd()),
                }
            }
            Some(grant) if !is_bulk => {
                let data = record.slice(RDMA_DATA, piece.len);
                match piece.op {
                    Op::Read => data.write(grant.span.view()),
                    _ if sys::populate(grant.span, true).is_err() => return Some(Status::BadAddress as u64),
                    _ => grant.span.write_in_order(data.view()),
                }
                return Some(inbox.responder.finish(&self.origin, &piece, inbox.events) as u64);
            }
            grant => {
                let Some(bulk) = transfer(record, &piece, &grant, &mut self.sends) else {
                    return Some(
                        self.sends.fail(piece.remote.rkey, &self.origin, Status::BadResponse, inbox) as u64,
                    );
                };
                if bulk::is_shared(piece.len) {
                    bulk.offer();
                    // The producer helps with the first record that it sees unfinished.
                    self.publish();
                }
                self.open = Some((piece, grant));
            }
        }
        None
    }

    /// Call when the lane is finished.
    pub fn abandon<S: Sink>(&mut self, inbox: &mut Inbox<S>) {
        self.sends.abandon(&self.origin, |_| true, inbox);
    }
}

/// Our side of a bulk record. A send has no grant.
fn transfer<'a>(
    record: Span<'a>,
    piece: &Piece,
    grant: &Option<Grant>,
    sends: &'a mut Assemblies,
) -> Option<Bulk<'a>> {
    let mine = grant.as_ref().map(|grant| grant.span).or_else(|| sends.room(piece.remote.rkey, piece))?;
    Some(Bulk { record, side: Side::Target, mine })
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
