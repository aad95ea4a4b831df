//! The target's half of a queue pair: it checks and executes what peers ask.

use std::collections::VecDeque;
use std::sync::Arc;

use super::events::{Event, Events};
use crate::os::{Span, View, sys};
use crate::sim::device::Device;
use crate::sim::host::{Counter, Counters, QpRecord};
use crate::sim::keys::{KeyCache, Pd, QpEntry};
use crate::sim::link::{
    FastRecipient, Fragment, FragmentFlags, NextSend, Origin, Pinned, Recipient, Responder,
};
use crate::sim::mad;
use crate::sim::work::{
    Access, Addr, FastSink, MAX_SEND_HEADER, Message, Op, Placement, QpConfig, QpState, QpType, Remote, Sgl,
    Sink, Status, Stream, UD_PREFIX, Wc, WcKind, WriteCheck,
};

/// The most packets kept for a program that is not polling. It stands for the receive buffers that AWS's
/// provider posts.
const MAX_HELD: usize = 8192;
/// The most unsolicited completions kept for such a program. Past this, writers are told to wait.
const MAX_EVENTS: usize = 1 << 20;

/// The responder's state between polls.
pub struct RecvQueue {
    pub addr: Addr,
    /// Under `QpConfig::offloads`: whether sends that come while the program is away are kept for it, or refused.
    pub holds_sends: bool,
    pub record: Arc<QpRecord>,
    receiving: bool,
    /// The qkey of the sends that a sink may see where they lie, while any may.
    shown_qkey: Option<u32>,
    port_down: bool,
    config: QpConfig,
    serial: u16,
    posted: VecDeque<(u64, Sgl)>,
    keys: KeyCache,
    counters: Counters,
    device: Arc<Device>,
}

impl RecvQueue {
    pub fn new(
        device: Arc<Device>,
        pd: Arc<Pd>,
        config: QpConfig,
        record: Arc<QpRecord>,
        counters: Counters,
    ) -> Self {
        let mut queue = Self {
            addr: Addr { gid: device.gid, qpn: counters.qpn, qkey: 0 },
            holds_sends: true,
            record,
            receiving: false,
            shown_qkey: None,
            port_down: false,
            config,
            serial: pd.table.new_qp_serial(),
            posted: VecDeque::new(),
            keys: KeyCache::new(pd),
            counters,
            device,
        };
        queue.publish();
        queue
    }

    /// Tells the peers that do one-sided RDMA what `Responding::open` would check. Call it after any change.
    fn publish(&mut self) {
        self.shown_qkey =
            Some(self.addr.qkey).filter(|_| self.config.offloads && self.receiving && !self.port_down);
        let entry = QpEntry {
            qkey: self.addr.qkey,
            pd: self.keys.pd.number,
            serial: self.serial,
            takes_rdma: self.receiving && self.config.kind == QpType::Srd,
            port_down: self.port_down,
            unsolicited_writes: self.config.unsolicited_writes,
        };
        self.keys.pd.table.set_qp(self.addr.qpn, entry);
    }

    pub fn configure(&mut self, qkey: u32, state: QpState) {
        self.record.set_state(state, qkey);
        (self.addr.qkey, self.receiving) = (qkey, state.receives());
        self.publish();
    }

    pub fn set_port_down(&mut self, port_down: bool) {
        self.port_down = port_down;
        self.publish();
    }

    pub fn post(&mut self, wr_id: u64, sgl: &Sgl) {
        self.posted.push_back((wr_id, sgl.clone()));
    }

    /// Stops receiving, and ends the posted receives.
    pub fn flush(&mut self, events: &mut Events) {
        self.receiving = false;
        self.publish();
        for (wr_id, _) in self.posted.drain(..) {
            let (kind, status, peer) = (WcKind::Recv, Status::Flushed, Addr::default());
            events.push(Event::Done(Wc { wr_id, kind, status, len: 0, imm: None, peer }));
        }
    }

    /// After `flush`: cancels peers' one-sided RDMA. False while some is in the middle of a copy.
    pub fn cancel_rdma(&self) -> bool {
        self.keys.pd.table.cancel_qp(self.addr.qpn)
    }

    #[inline(always)]
    fn is_for_us(&self, from: &Origin) -> bool {
        self.receiving && !self.port_down && from.dest_qkey == self.addr.qkey && from.kind == self.config.kind
    }

    /// Whether sends from there are for a sink to see where they lie.
    #[inline(always)]
    fn shows_sends(&self, from: &Origin) -> bool {
        self.shown_qkey == Some(from.dest_qkey) && from.kind == self.config.kind
    }

    /// The status for traffic that this queue pair must not accept. The requester takes `Unresponsive` as
    /// silence, and tries again.
    #[cold]
    fn refusal(&self) -> Status {
        if self.port_down { Status::Unresponsive } else { Status::BadDestQpn }
    }

    /// Puts a send into the oldest posted receive.
    #[inline(never)]
    fn fill_receive(&mut self, from: &Origin, send: &Fragment, data: View, events: &mut Events) -> Status {
        let Some((wr_id, sgl)) = self.posted.front() else { return Status::Rnr };
        let prefix = if from.kind == QpType::Ud { UD_PREFIX } else { 0 };
        let len = prefix + data.len();
        let status = match self.keys.pin(&sgl.range(0, len), Access::LOCAL_WRITE) {
            _ if len > sgl.len() && from.kind == QpType::Srd => return Status::RemoteBadLength,
            _ if len > sgl.len() => Status::LocalBadLength,
            Err(status) => status,
            Ok(_pins) if send.flags.contains(FragmentFlags::IN_ORDER) => {
                sgl.each(prefix, data.len(), |span, _, at| span.write_in_order(data.slice(at, span.len())));
                Status::Ok
            }
            Ok(_pins) => {
                sgl.scatter(prefix, data);
                Status::Ok
            }
        };
        events.push(Event::Done(Wc {
            wr_id: *wr_id,
            kind: WcKind::Recv,
            status,
            len,
            imm: send.imm(),
            peer: from.src,
        }));
        self.posted.pop_front();
        if status.is_ok() { Status::Ok } else { Status::RemoteAbort }
    }

    fn count(&self, op: Op, len: usize) {
        self.counters.served(op, self.counters.profile.packets(len), len);
    }
}

impl Drop for RecvQueue {
    fn drop(&mut self) {
        self.keys.pd.table.set_qp(self.addr.qpn, QpEntry::default());
    }
}

/// The responder, for the length of one poll. With no `sink`, the service thread is running it.
pub struct Responding<'a, S> {
    pub queue: &'a mut RecvQueue,
    pub events: &'a mut Events,
    pub sink: Option<&'a mut S>,
}

impl<S: Sink> Responding<'_, S> {
    /// Makes the check at the end of a send, and gives the rest of it.
    #[inline(never)]
    fn check_write<'d>(&mut self, from: &Origin, data: View<'d>) -> Result<View<'d>, Status> {
        let rest = data.len().checked_sub(size_of::<WriteCheck>()).ok_or(Status::BadResponse)?;
        let WriteCheck { addr, rkey, len } = data.read(rest);
        let write = Fragment::send(FragmentFlags::NO_AH_CHECK, 0, len as usize);
        let pinned = self.open(from, &Fragment { op: Op::Write, remote: Remote { addr, rkey }, ..write })?;
        // No byte moves, so no copy would find out that the memory is unmapped.
        sys::is_accessible(pinned.span, true).then(|| data.slice(0, rest)).ok_or(Status::BadAddress)
    }
}

impl<S: Sink> Recipient for Responding<'_, S> {
    #[inline]
    fn send(&mut self, from: &Origin, send: &Fragment, mut data: View) -> Status {
        if self.queue.config.offloads && send.flags.contains(FragmentFlags::CHECKED) {
            match self.check_write(from, data) {
                Ok(rest) => data = rest,
                Err(status) => return status,
            }
        }
        let (Self { queue, events, sink }, stream, src, imm) = (self, from.stream, from.src, send.imm());
        let status = if !queue.is_for_us(from) {
            queue.refusal()
        } else if !queue.config.offloads {
            queue.fill_receive(from, send, data, events)
        } else if let Some(sink) = sink {
            events.deliver(*sink);
            let taken = sink.message(Message { stream, src, imm, data, refusable: !from.is_closing });
            if taken { Status::Ok } else { Status::Rnr }
        } else if (!queue.holds_sends || events.held_packets() >= MAX_HELD) && !from.is_closing {
            Status::Rnr
        } else {
            events.hold(stream, src, imm, data, queue.counters.profile.packets(data.len()));
            Status::Ok
        };
        if status.is_ok() {
            queue.count(Op::Send, data.len());
        } else if from.kind == QpType::Ud {
            queue.counters.add(Counter::RxDrops, 1);
            return Status::Ok;
        }
        status
    }

    fn place_send(&mut self, from: &Origin, first: &Fragment, data: View) -> Option<Placement> {
        let is_shown = self.queue.shows_sends(from) && !from.gone;
        let sink = self.sink.as_deref_mut().filter(|_| is_shown)?;
        self.events.deliver(sink);
        sink.place(
            Message { stream: from.stream, src: from.src, imm: first.imm(), data, refusable: true },
            first.total,
        )
    }

    fn placed(&mut self, placement: Placement, total: usize, status: Status) {
        if status.is_ok() {
            self.queue.count(Op::Send, total);
        }
        self.events.push(Event::Placed(placement.id, status));
    }

    fn aborted(&mut self, from: &Origin, first: &Fragment, start: View) {
        if self.queue.shows_sends(from) && self.events.len() < MAX_EVENTS {
            let start = start.slice(0, start.len().min(MAX_SEND_HEADER)).to_vec().into();
            self.events.push(Event::Aborted { stream: from.stream, src: from.src, imm: first.imm(), start });
        }
    }
}

impl<S: Sink> FastRecipient for Responding<'_, S> {
    #[inline(always)]
    fn takes_directly(&self, from: &Origin) -> bool {
        self.sink.is_some() && self.events.is_empty() && self.queue.shows_sends(from)
    }

    #[inline(always)]
    fn take(&mut self, message: Message, _: impl FnOnce()) -> bool {
        let is_taken = self.sink.as_mut().is_some_and(
            #[inline(always)]
            |sink| sink.message(message),
        );
        if is_taken {
            self.queue.counters.served(Op::Send, 1, message.data.len());
        }
        is_taken
    }
}

/// The responder, for the length of a poll with a `FastSink`. No event may be waiting.
pub struct FastResponding<'a, S> {
    pub queue: &'a RecvQueue,
    pub sink: &'a mut S,
    /// Set by a send, until a message comes.
    pub next_send: &'a mut NextSend,
    /// Its line that is to be taken after the poll.
    pub late: Option<u64>,
}

impl<S: FastSink> FastRecipient for FastResponding<'_, S> {
    #[inline(always)]
    fn takes_directly(&self, from: &Origin) -> bool {
        self.queue.shows_sends(from) && self.sink.takes_messages()
    }

    #[inline(always)]
    fn takes_more(&self) -> bool {
        self.sink.takes_more()
    }

    #[inline(always)]
    fn begin(&mut self, takes_line_early: bool) -> bool {
        let is_answer = self.next_send.is_known();
        if is_answer {
            self.late = self.next_send.prefetch(takes_line_early);
        }
        is_answer
    }

    #[inline(always)]
    fn take(&mut self, message: Message, accept: impl FnOnce()) -> bool {
        self.sink.message(
            message,
            #[inline(always)]
            || {
                self.queue.counters.served(Op::Send, 1, message.data.len());
                accept();
            },
        )
    }
}

impl<S: Sink> Responder for Responding<'_, S> {
    fn addr(&self) -> Addr {
        self.queue.addr
    }

    fn is_receiving(&self) -> bool {
        self.queue.receiving
    }

    fn is_polled(&self) -> bool {
        self.sink.is_some()
    }

    fn uses_receives(&self) -> bool {
        !self.queue.config.unsolicited_writes
    }

    fn stream_opened(&mut self, from: &Origin) {
        self.queue.record.add_peer(from.src);
    }

    fn stream_closed(&mut self, stream: Stream) {
        self.events.push(Event::StreamClosed(stream));
    }

    fn open(&mut self, from: &Origin, rdma: &Fragment) -> Result<Pinned, Status> {
        let queue = &mut *self.queue;
        if !queue.is_for_us(from) || from.kind != QpType::Srd {
            return Err(queue.refusal());
        }
        if !rdma.flags.contains(FragmentFlags::NO_AH_CHECK) && !queue.keys.pd.has_ah(from.src.gid) {
            return Err(Status::UnknownPeer);
        }
        if rdma.total == 0 {
            return Ok(Pinned { span: Span::EMPTY, pin: None });
        }
        let region = queue.keys.find(rdma.remote.rkey);
        let opened =
            region.and_then(|region| region.open(rdma.remote.addr, rdma.total, rdma.op.remote_right()));
        let (whole, pin) = opened.ok_or(Status::BadAddress)?;

        Ok(Pinned { span: whole.slice(rdma.offset, rdma.len), pin: Some(pin) })
    }

    fn finish(&mut self, from: &Origin, rdma: &Fragment) -> Status {
        self.queue.count(rdma.op, rdma.len);
        self.notify(from, rdma)
    }

    fn notify(&mut self, from: &Origin, rdma: &Fragment) -> Status {
        if rdma.op != Op::Write || rdma.imm().is_none() {
            return Status::Ok;
        }
        if !self.queue.receiving || from.dest_qkey != self.queue.addr.qkey {
            return Status::BadDestQpn;
        }
        let (wr_id, kind) = if self.uses_receives() {
            let Some((wr_id, _)) = self.queue.posted.pop_front() else { return Status::Rnr };
            (wr_id, WcKind::RecvWrite)
        } else if self.events.len() < MAX_EVENTS {
            (0, WcKind::UnsolicitedWrite)
        } else {
            return Status::Rnr;
        };
        self.events.push(Event::Done(Wc {
            wr_id,
            kind,
            status: Status::Ok,
            len: rdma.total,
            imm: rdma.imm(),
            peer: from.src,
        }));
        Status::Ok
    }

    fn manage(&mut self, request: &[u8; 256]) -> Option<[u8; 256]> {
        mad::answer(&self.queue.device, request)
    }
}
