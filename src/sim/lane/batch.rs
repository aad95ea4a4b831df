//! Small RDMA records that follow each other, whose bytes the target moves in one system call.

use std::os::fd::BorrowedFd;

use super::bulk::{Bulk, Side};
use super::*;
use crate::os::sys::{self, Far, Flow};
use crate::sim::piece::{Piece, PieceFlags};
use crate::sim::responder::Grant;
use crate::sim::{Op, Status};

/// The most records, and about the most bytes: through the lane, and by cross-memory attach.
const MOST_RECORDS: usize = 32;
const MOST_BYTES: [usize; 2] = [32 << 10, 128 << 10];

struct Member {
    pos: u64,
    header: Header,
    piece: Piece,
    /// Good while `grants` holds it.
    span: Span<'static>,
    refusal: u64,
}

#[derive(Default)]
pub struct Batch {
    members: Vec<Member>,
    /// How many of them the consumer has taken.
    taken: usize,
    grants: Vec<Grant>,
    // Kept for their room.
    near: Vec<Span<'static>>,
    far: Vec<Far>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.taken == self.members.len()
    }

    /// The next record whose bytes have moved: its header as it was then, and its refusal or 0.
    pub fn next(&mut self) -> Option<(Header, Piece, u64)> {
        let Member { header, piece, refusal, .. } = *self.members.get(self.taken)?;
        self.taken += 1;
        Some((header, piece, refusal))
    }

    /// Takes an opened record, and those like it that follow and that `open` allows.
    pub fn plan(
        &mut self,
        lane: &Lane,
        (mut pos, mut header, mut piece, grant): (u64, Header, Piece, Grant),
        mut open: impl FnMut(&Piece) -> Option<Grant>,
    ) {
        let (kind, mut bytes, mut span) = (header.kind, 0, grant.span);
        let most = MOST_BYTES[usize::from(kind & kind::BULK != 0)];
        self.members.clear();
        self.taken = 0;
        self.grants.push(grant);
        loop {
            self.members.push(Member { pos, header, piece, span, refusal: 0 });
            (pos, bytes) = (pos + record_size(header.len.into()) as u64, bytes + piece.len);
            if self.members.len() == MOST_RECORDS || bytes >= most || !lane.is_stamped(pos) {
                return;
            }
            header = lane.record(pos).view().read(8);
            let next = lane.parse(pos, header).filter(|next| header.kind == kind && joins(header, next));
            let Some(next) = next else { return };
            span = match self.grants.last().and_then(|grant| grant.extend(&piece, &next)) {
                Some(span) => span,
                None => {
                    let Some(grant) = open(&next) else { return };
                    self.grants.push_mut(grant).span
                }
            };
            piece = next;
        }
    }

    /// Copies through the lane's file, not its mapping, so that unmapped memory is no crash.
    pub fn copy_inline(&mut self, lane: &Lane, file: BorrowedFd) {
        let (mut spans, mut discard) = (recycle(std::mem::take(&mut self.near)), [0; LINE + RDMA_DATA]);
        let (discard, flow) = (Span::from(&mut discard[..]), flow(&self.members[0].piece));
        let file_offset = |member: &Member| (RING_START + offset(member.pos) + RDMA_DATA) as u64;
        spans.push(self.members[0].span);
        for (before, member) in self.members.iter().zip(&self.members[1..]) {
            // What lies between two payloads is thrown away when read, and written back as it is.
            let len = before.piece.len;
            let between =
                if flow == Flow::Out { lane.record(before.pos).skip(RDMA_DATA + len) } else { discard };
            spans.extend([between.slice(0, (member.pos - before.pos) as usize - len), member.span]);
        }
        if spans.len() == 1 || !sys::copy_file_vectored(&spans, flow, file, file_offset(&self.members[0])) {
            for member in &mut self.members {
                let copied = sys::copy_file(member.span, flow, file, file_offset(member));
                member.refusal = copied.map_or(Status::BadAddress as u64, |()| 0);
            }
        }
        self.near = recycle(spans);
        self.grants.clear();
    }

    /// Copies by cross-memory attach.
    pub fn copy_attached(&mut self, lane: &Lane) {
        let flow = flow(&self.members[0].piece);
        let bulks = self.members.iter().map(|member| Bulk {
            record: lane.record(member.pos),
            side: Side::Target,
            mine: member.span,
        });
        for (bulk, member) in bulks.clone().zip(&self.members) {
            // One that the initiator has taken back moves nothing.
            let (mine, theirs) = (bulk.claim().map_or(Span::EMPTY, |_| member.span), bulk.theirs() as usize);
            match self.far.last_mut() {
                // The kernel's work for each far range outweighs a page of copying.
                Some(last) if last.addr.wrapping_add(last.len) == theirs => last.len += mine.len(),
                _ => self.far.push(Far { addr: theirs, len: mine.len() }),
            }
            self.near.push(mine);
        }
        let moved = lane.socket.copy_vectored(&self.near, flow, &self.far);
        for (bulk, _) in bulks.zip(&self.near).filter(|(_, mine)| !mine.is_empty()) {
            bulk.close(0, if moved { Ok(()) } else { lane.socket.copy(bulk.mine, flow, bulk.theirs()) });
        }
        for member in &mut self.members {
            member.refusal =
                Bulk { record: lane.record(member.pos), side: Side::Target, mine: Span::EMPTY }.verdict();
        }
        self.near.clear();
        self.far.clear();
        self.grants.clear();
    }
}

/// Whether a record can be part of a batch.
pub fn joins(header: Header, piece: &Piece) -> bool {
    matches!(piece.op, Op::Write | Op::Read)
        && !piece.flags.contains(PieceFlags::IN_ORDER)
        && (header.kind & kind::BULK == 0 || !bulk::is_shared(piece.len))
}

/// Seen from the target.
pub fn flow(piece: &Piece) -> Flow {
    if piece.op == Op::Read { Flow::Out } else { Flow::In }
}

/// Empties a list, and keeps its room for spans of another lifetime.
fn recycle<'a>(mut spans: Vec<Span>) -> Vec<Span<'a>> {
    spans.clear();
    spans.into_iter().map(|_| Span::EMPTY).collect()
}
