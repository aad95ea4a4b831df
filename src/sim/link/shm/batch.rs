//! RDMA that comes through a lane: records that follow each other, whose bytes the target moves in one system call.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::lane::{DATA, Header, LINE, Lane, RING_START, offset, record_size};
use crate::os::Span;
use crate::os::fork::Fd;
use crate::os::sys::{self, Bounce, Flow};
use crate::sim::link::fragment::{Fragment, FragmentFlags};
use crate::sim::link::interface::Pinned;
use crate::sim::work::{Op, Status};

/// A batch's limit in records, and its rough limit in bytes.
const MOST_RECORDS: usize = 32;
const MOST_BYTES: usize = 32 << 10;

/// RDMA is copied through a file, and not by `memcpy`, so that unmapped memory is no crash.
pub enum Through {
    LaneFile(Fd),
    /// It costs a second copy, and saves the lane a descriptor.
    Bounce(Arc<Bounce>),
}

struct Member {
    pos: u64,
    header: Header,
    fragment: Fragment,
    /// Valid while `Batch::pinned` holds its MR.
    span: Span<'static>,
    refusal: u64,
}

#[derive(Default)]
pub struct Batch {
    members: Vec<Member>,
    /// How many of `members` the consumer has taken.
    taken: usize,
    pinned: Vec<Pinned>,
    /// Empty between copies, and kept only to reuse its allocation.
    spans: Vec<Span<'static>>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.taken == self.members.len()
    }

    /// The next record whose bytes have moved: its header as it was then, and its refusal or 0.
    pub fn next(&mut self) -> Option<(Header, Fragment, u64)> {
        let Member { header, fragment, refusal, .. } = *self.members.get(self.taken)?;
        self.taken += 1;
        Some((header, fragment, refusal))
    }

    /// Takes an opened record, and those like it that follow and that `open` allows.
    pub fn plan(
        &mut self,
        lane: &Lane,
        (mut pos, mut header, mut fragment, pinned): (u64, Header, Fragment, Pinned),
        mut open: impl FnMut(&Fragment) -> Option<Pinned>,
    ) {
        let (kind, mut bytes, mut span) = (header.kind, 0, pinned.span);

        self.members.clear();
        self.taken = 0;
        self.pinned.push(pinned);
        loop {
            self.members.push(Member { pos, header, fragment, span, refusal: 0 });
            (pos, bytes) = (pos + record_size(header.len.into()) as u64, bytes + fragment.len);
            if self.members.len() == MOST_RECORDS || bytes >= MOST_BYTES || !lane.is_stamped(pos) {
                return;
            }
            header = lane.header(pos);
            let next = lane.parse(pos, header).filter(|next| header.kind == kind && joins(next));
            let Some(next) = next else { return };
            span = match self.pinned.last().and_then(|pinned| pinned.extend(&fragment, &next)) {
                Some(span) => span,
                None => {
                    let Some(pinned) = open(&next) else { return };
                    let span = pinned.span;
                    self.pinned.push(pinned);
                    span
                }
            };
            fragment = next;
        }
    }

    pub fn copy(&mut self, lane: &Lane, through: &Through) {
        match through {
            Through::LaneFile(file) => self.copy_file(lane, file.as_fd()),
            Through::Bounce(bounce) => {
                for Member { pos, fragment, span, refusal, .. } in &mut self.members {
                    let data = lane.record(*pos).slice(DATA, fragment.len);
                    let (into, from) = if flow(fragment) == Flow::In { (*span, data) } else { (data, *span) };
                    *refusal = bounce.copy(into, from).map_or(Status::BadAddress as u64, |()| 0);
                }
            }
        }
        self.pinned.clear();
    }

    fn copy_file(&mut self, lane: &Lane, file: BorrowedFd) {
        let (mut spans, mut discard) = (recycle(std::mem::take(&mut self.spans)), [0; LINE + DATA]);
        let (discard, flow) = (Span::from(&mut discard[..]), flow(&self.members[0].fragment));
        let file_offset = |member: &Member| (RING_START + offset(member.pos) + DATA) as u64;
        spans.push(self.members[0].span);
        for (before, member) in self.members.iter().zip(&self.members[1..]) {
            // What lies between two payloads is thrown away when read, and written back as it is.
            let len = before.fragment.len;
            let between = if flow == Flow::Out { lane.record(before.pos).skip(DATA + len) } else { discard };
            spans.extend([between.slice(0, (member.pos - before.pos) as usize - len), member.span]);
        }
        if spans.len() == 1 || !sys::copy_file_vectored(&spans, flow, file, file_offset(&self.members[0])) {
            for member in &mut self.members {
                let copied = sys::copy_file(member.span, flow, file, file_offset(member));
                member.refusal = copied.map_or(Status::BadAddress as u64, |()| 0);
            }
        }
        self.spans = recycle(spans);
    }
}

/// Whether a record can join a batch.
pub fn joins(fragment: &Fragment) -> bool {
    matches!(fragment.op, Op::Write | Op::Read) && !fragment.flags.contains(FragmentFlags::IN_ORDER)
}

/// Which way a fragment's bytes move, seen from the target.
pub fn flow(fragment: &Fragment) -> Flow {
    if fragment.op == Op::Read { Flow::Out } else { Flow::In }
}

/// Empties a list, and keeps its room for spans of another lifetime.
fn recycle<'a>(mut spans: Vec<Span>) -> Vec<Span<'a>> {
    spans.clear();
    spans.into_iter().map(|_| Span::EMPTY).collect()
}
