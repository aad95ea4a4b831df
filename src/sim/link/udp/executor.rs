//! Carrying out the frames that arrive, for the queue pair that they arrive at.

use std::ops::Range;

use super::wire::MAD_SIZE;
use crate::os::{Span, View, sys};
use crate::sim::link::fragment::{Fragment, FragmentFlags, Origin};
use crate::sim::link::interface::{Pinned, Recipient, Responder, Room};
use crate::sim::work::{Addr, Op, Status, Stream};

/// How far ahead of a fragment its MR is checked for being still mapped.
const CHECK_AHEAD: usize = 62 << 10;

/// What the transport needs of its queue pair. Its tests have a model in place of one.
pub trait Executor {
    fn recipient(&mut self) -> &mut impl Recipient;
    fn addr(&self) -> Addr;
    fn opened(&mut self, from: &Origin);
    fn closed(&mut self, stream: Stream);
    /// Executes a write. The transport has already dropped duplicates.
    fn write(&mut self, from: &Origin, fragment: &Fragment, data: View) -> Status;
    /// Executes a read. `again` says that it is a repeat, because its data was lost.
    fn read(&mut self, from: &Origin, fragment: &Fragment, room: Room, again: bool) -> Status;
    fn manage(&mut self, request: &[u8; MAD_SIZE]) -> Option<[u8; MAD_SIZE]>;
}

/// A responder, for the length of one poll of its port.
pub struct Execution<'a, R> {
    responder: &'a mut R,
    /// The memory of the requests seen in this poll, which stays pinned until its packets have left.
    pinned: Vec<Pinned>,
    /// The request that the last of `pinned` is for. `mapped` is the range of it that was found mapped.
    request: Option<(Stream, Op, u64, u32, usize)>,
    mapped: Range<usize>,
}

impl<'a, R: Responder> Execution<'a, R> {
    pub fn new(responder: &'a mut R) -> Self {
        Self { responder, pinned: Vec::new(), request: None, mapped: 0..0 }
    }

    /// Opens a fragment's memory, unless the program has unmapped it.
    fn open(&mut self, from: &Origin, fragment: &Fragment) -> Result<Span<'static>, Status> {
        let Fragment { op, remote, total, offset, len, .. } = *fragment;
        let this = Some((from.stream, op, remote.addr, remote.rkey, total));
        if self.request != this {
            let pinned = self.responder.open(from, &Fragment { offset: 0, len: total, ..*fragment })?;
            (self.request, self.mapped) = (this, if pinned.stays_mapped() { 0..total } else { 0..0 });
            self.pinned.push(pinned);
        }
        let whole = self.pinned.last().map_or(Span::EMPTY, |pinned| pinned.span);
        if len > 0 && (offset < self.mapped.start || offset + len > self.mapped.end) {
            let (rest, writes) = (whole.skip(offset), op != Op::Read);
            let mut mapped =
                rest.len().min((sys::plain_mapping(rest.addr(), writes).end - rest.addr()) as usize);
            if mapped < len {
                mapped = rest.len().min(CHECK_AHEAD);
                sys::populate(rest.slice(0, mapped), writes).map_err(|_| Status::BadAddress)?;
            }
            self.mapped = offset..offset + mapped;
        }
        whole.prefetch_after(offset, len);
        Ok(whole.slice(offset, len))
    }

    /// While the program is not polling, it runs on another thread, and may unmap an MR that `open` has just
    /// checked.
    fn copy(&self, into: Span, from: View) -> Result<(), Status> {
        if !self.responder.is_polled() && !self.pinned.last().is_none_or(Pinned::stays_mapped) {
            return sys::copy_warily(into, from).map_err(|_| Status::BadAddress);
        }
        into.write(from);
        Ok(())
    }
}

impl<R: Responder> Executor for Execution<'_, R> {
    fn recipient(&mut self) -> &mut impl Recipient {
        self.responder
    }

    fn addr(&self) -> Addr {
        self.responder.addr()
    }

    fn opened(&mut self, from: &Origin) {
        log::info!("flow from {}, over UDP", from.src);
        self.responder.stream_opened(from);
    }

    fn closed(&mut self, stream: Stream) {
        self.responder.stream_closed(stream);
    }

    fn write(&mut self, from: &Origin, fragment: &Fragment, data: View) -> Status {
        let written = self.open(from, fragment).and_then(|span| {
            if !fragment.flags.contains(FragmentFlags::IN_ORDER) {
                return self.copy(span, data);
            }
            span.write_in_order(data);
            Ok(())
        });
        written.err().unwrap_or_else(|| self.responder.finish(from, fragment))
    }

    fn read(&mut self, from: &Origin, fragment: &Fragment, room: Room, again: bool) -> Status {
        let served = self.open(from, fragment).and_then(|span| {
            if !room.would_gather(span.len()) {
                return self.copy(room.span, span.view());
            }
            room.gather(span);
            Ok(())
        });
        match served {
            Ok(()) if again => Status::Ok,
            Ok(()) => self.responder.finish(from, fragment),
            Err(status) => status,
        }
    }

    fn manage(&mut self, request: &[u8; MAD_SIZE]) -> Option<[u8; MAD_SIZE]> {
        self.responder.manage(request)
    }
}
