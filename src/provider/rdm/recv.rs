//! Receives, and the messages that match them.

use std::ops::Range;

use rustc_hash::FxHashMap;
use slab::Slab;
use zerocopy::IntoBytes;

use super::matching::{Label, Pattern, Posted, Unexpected};
use super::pings::{Pings, Purpose};
use super::wire::{Header, OpId, RemoteBuffer, Reply, kind};
use crate::efa::{Addr, Op, Placement, Qp, Remote, SendQueue, SendWr, Sgl, Status, WrFlags};
use crate::error::Result;
use crate::os::{Span, View, sys};
use crate::provider::abi::constants::{FI_CLAIM, FI_DISCARD, FI_ETRUNC, FI_MULTI_RECV, FI_PEEK, FI_TAGGED};
use crate::provider::abi::structs::fi_cq_tagged_entry;
use crate::provider::aws::{crash, survives};
use crate::provider::completion::Reporter;
use crate::provider::cq::Failure;
use crate::provider::options::Options;
use crate::provider::request::{Rx, UserOp, with_data};
use crate::provider::wr_id::WrId;

/// An endpoint holds this many bytes of unexpected messages. Past it, senders are made to wait.
const MAX_HELD: usize = 512 << 20;
/// What each held message is charged beside its payload.
pub const HELD_OVERHEAD: usize = 256;
/// After holding this much, memory is handed back to the system once all is matched.
const WORTH_TRIMMING: usize = 8 << 20;

/// All of a message but its bytes.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub src: Addr,
    pub tagged: bool,
    pub tag: u64,
    pub data: Option<u64>,
    pub len: usize,
    /// The sender waits to hear that it was received.
    pub reply: Option<OpId>,
    /// It is read only once its sender has answered a ping.
    pub is_paced: bool,
}

pub enum Body {
    Bytes(Vec<u8>),
    /// Still at the sender, to be read from there.
    Remote(Vec<RemoteBuffer>),
    /// Its sender failed before all of it had come.
    Aborted,
}

struct Held {
    envelope: Envelope,
    body: Body,
}

impl Held {
    fn cost(&self) -> usize {
        HELD_OVERHEAD + if let Body::Bytes(bytes) = &self.body { bytes.len() } else { 0 }
    }
}

/// A receive, or the range of a multi-receive buffer that one message gets.
struct Receive {
    sgl: Sgl,
    user_op: UserOp,
    multi: Option<u32>,
}

/// A multi-receive buffer goes back to the program with the last completion in it.
struct MultiRecv {
    filling: usize,
    is_spent: bool,
}

/// A message that has its receive, and whose bytes are still arriving.
struct Filling {
    receive: Receive,
    envelope: Envelope,
    buffers: Vec<RemoteBuffer>,
    reads: usize,
    status: Status,
}

/// Work for the queue pair that came up in the middle of a poll of it.
enum Deferred {
    /// Send this range of `Receiver::replies`.
    Reply(Addr, Range<usize>),
    /// Start the reads of this long message.
    Read(usize),
    HoldSends(bool),
}

#[derive(Default)]
pub struct Receiver {
    deferred: Vec<Deferred>,
    /// The packets of the deferred replies, end to end.
    replies: Vec<u8>,
    /// Untagged, then tagged.
    posted: [Posted<Receive>; 2],
    unexpected: [Unexpected<Held>; 2],
    /// Messages reserved with `FI_CLAIM`, by the context that claimed them.
    claimed: FxHashMap<usize, Held>,
    multis: Slab<MultiRecv>,
    filling: Slab<Filling>,
    held: usize,
    most_held: usize,
}

impl Receiver {
    pub fn is_full(&self) -> bool {
        self.held >= MAX_HELD
    }

    /// Whether even the room that is kept for `GAP` packets is used up.
    pub fn is_overfull(&self) -> bool {
        self.held >= MAX_HELD + MAX_HELD / 8
    }

    #[inline(always)]
    pub fn is_unfinished(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Does what could not be done in the middle of a poll.
    pub fn finish(&mut self, qp: &mut Qp, pings: &mut Pings) {
        let mut deferred = std::mem::take(&mut self.deferred);
        for work in deferred.drain(..) {
            match work {
                Deferred::Reply(dest, packet) => {
                    let wr = SendWr::new(
                        WrId::Reply.pack(),
                        Op::Send,
                        WrFlags::CONTROL | WrFlags::PERSISTENT,
                        Sgl::NONE,
                    );
                    qp.send_queue().post(dest, &SendWr { head: &self.replies[packet], ..wr });
                }
                Deferred::Read(index) if self.filling[index].envelope.is_paced => {
                    pings.send(&mut qp.send_queue(), self.filling[index].envelope.src, Purpose::Read(index))
                }
                Deferred::Read(index) => self.start_reads(&mut qp.send_queue(), index),
                Deferred::HoldSends(holds) => qp.hold_sends(holds),
            }
        }
        self.deferred = deferred;
        self.replies.clear();
    }

    fn start_reads(&mut self, sq: &mut SendQueue, index: usize) {
        let filling = &mut self.filling[index];
        let (route, mut offset) = (sq.route(filling.envelope.src), 0);
        for buffer in &filling.buffers {
            let local = filling.receive.sgl.range(offset, buffer.len as usize);
            if local.len() > 0 {
                let wr = SendWr::new(
                    WrId::Rendezvous { receive: index as u32 }.pack(),
                    Op::Read,
                    WrFlags::SIGNALED | WrFlags::NO_AH_CHECK | WrFlags::CONTROL,
                    &local,
                );
                sq.post_on(route, &SendWr { remote: Remote { addr: 0, rkey: buffer.rkey }, ..wr });
                filling.reads += 1;
            }
            offset += buffer.len as usize;
        }
    }
}

/// Gives a message its room in a multi-receive buffer that has enough left for another. Otherwise
/// the receive is spent, and itself takes the message.
#[inline(always)]
fn carve(multis: &mut Slab<MultiRecv>, posted: &mut Receive, len: usize, least: usize) -> Option<Receive> {
    let multi = &mut multis[posted.multi? as usize];
    *multi = MultiRecv {
        filling: multi.filling + 1,
        is_spent: posted.sgl.len().saturating_sub(len) < least.max(1),
    };
    (!multi.is_spent).then(|| {
        // Even an empty message is told where it would be.
        let (buffer, lkey) = posted.sgl.single().unwrap_or((Span::EMPTY, Sgl::UNKEYED));
        let carved = Receive { sgl: Sgl::one(buffer.slice(0, len), lkey), ..*posted };
        posted.sgl = posted.sgl.range(len, usize::MAX);
        carved
    })
}

impl Receiver {
    /// Queues a receive of one buffer, if it has no special flags, no unexpected message could match it, and there is room.
    #[inline(always)]
    pub fn try_queue(&mut self, rx: Rx, flags: u64, src: Option<Addr>) -> bool {
        let (queue, user_op) = (usize::from(rx.kind & FI_TAGGED != 0), rx.user_op(flags));
        let Some((buffer, lkey)) = rx.sgl.single().filter(|_| rx.sgl.count() == 1) else { return false };
        let is_taken = flags & (FI_PEEK | FI_CLAIM | FI_DISCARD | FI_MULTI_RECV) == 0
            && self.unexpected[queue].is_empty()
            && self.posted[queue].has_room();
        if is_taken {
            let receive = Receive { sgl: Sgl::one(buffer, lkey), user_op, multi: None };
            self.posted[queue].push(Pattern { tag: rx.tag, ignore: rx.ignore, src }, receive);
        }
        is_taken
    }

    /// Fills the oldest receive, if it is a plain one that takes this whole message. Gives its entry, and whether
    /// that is wanted. It calls `accept` before it copies.
    #[inline(always)]
    pub fn try_oldest(
        &mut self,
        envelope: Envelope,
        data: View,
        accept: impl FnOnce(),
    ) -> Option<(fi_cq_tagged_entry, bool)> {
        let (buffer, user_op) = self.posted[usize::from(envelope.tagged)].take_oldest(
            Label { tag: envelope.tag, src: envelope.src },
            #[inline(always)]
            |Receive { sgl, user_op, multi }| {
                Some((sgl.single().filter(|_| multi.is_none())?.0.get(0, data.len())?, *user_op))
            },
        )?;
        accept();
        buffer.write(data);
        Some((
            fi_cq_tagged_entry { buf: buffer.addr(), ..entry(user_op, &envelope, data.len()) },
            user_op.wanted,
        ))
    }

    /// A receive that has matched its message is past cancelling, and completes as usual.
    pub fn cancel(&mut self, reporter: &mut Reporter, context: usize) {
        let Self { posted, multis, .. } = self;
        let found = posted
            .iter_mut()
            .find_map(|posted| posted.withdraw(|receive| receive.user_op.context == context));
        let Some((pattern, mut receive)) = found else { return };
        carve(multis, &mut receive, 0, usize::MAX);
        let flags = receive.user_op.kind | leave_multi(multis, &receive);
        let entry = fi_cq_tagged_entry { flags, tag: pattern.tag, ..receive.user_op.entry(0) };
        reporter.received(entry, true, None, Some(Failure::plain(libc::ECANCELED)));
    }
}

/// `FI_MULTI_RECV` if this was the last message of a multi-receive buffer.
#[inline(always)]
fn leave_multi(multis: &mut Slab<MultiRecv>, receive: &Receive) -> u64 {
    let Some(index) = receive.multi.map(|index| index as usize) else { return 0 };
    multis[index].filling -= 1;
    if multis[index].filling > 0 || !multis[index].is_spent {
        return 0;
    }
    multis.remove(index);
    FI_MULTI_RECV
}

/// The receiver, for the length of one call.
pub struct Receiving<'a, 'r> {
    pub receiver: &'a mut Receiver,
    pub reporter: &'a mut Reporter<'r>,
    pub options: &'a Options,
}

impl Receiving<'_, '_> {
    pub fn post(&mut self, rx: Rx, flags: u64, src: Option<Addr>) -> Result<()> {
        let (pattern, user_op) = (Pattern { tag: rx.tag, ignore: rx.ignore, src }, rx.user_op(flags));
        let mut receive = Receive { sgl: rx.sgl, user_op, multi: None };
        let queue = usize::from(receive.user_op.kind & FI_TAGGED != 0);
        if flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) != 0 {
            return self.probe(queue, pattern, receive, flags);
        }
        if flags & FI_MULTI_RECV != 0 && queue == 0 {
            receive.sgl = receive.sgl.range(0, receive.sgl.first().len());
            receive.multi =
                Some(self.receiver.multis.insert(MultiRecv { filling: 0, is_spent: false }) as u32);
        }
        while let Some(held) = self.receiver.unexpected[queue].take(&pattern) {
            self.release(held.cost());
            let Some(carved) = carve(
                &mut self.receiver.multis,
                &mut receive,
                held.envelope.len,
                self.options.min_multi_recv,
            ) else {
                self.deliver(receive, held);
                return Ok(());
            };
            self.deliver(carved, held);
        }
        self.receiver.posted[queue].push(pattern, receive);
        Ok(())
    }

    /// Peek, claim and discard.
    fn probe(&mut self, queue: usize, pattern: Pattern, receive: Receive, flags: u64) -> Result<()> {
        let (user_op, context) = (receive.user_op, receive.user_op.context);
        survives!(flags & FI_CLAIM == 0 || context != 0, libc::EINVAL, "FI_CLAIM needs a context");
        let held = if flags & FI_PEEK == 0 {
            self.receiver
                .claimed
                .remove(&context)
                .ok_or_else(|| crash(err!(libc::EINVAL, "this context has claimed no message")))?
        } else {
            let unexpected = &mut self.receiver.unexpected[queue];
            let Some(envelope) = unexpected.peek(&pattern).map(|held| held.envelope) else {
                let entry = fi_cq_tagged_entry { tag: pattern.tag, ..user_op.entry(0) };
                self.reporter.report(entry, None, Some(Failure::plain(libc::ENOMSG)));
                return Ok(());
            };
            let held = if flags & (FI_CLAIM | FI_DISCARD) != 0 { unexpected.take(&pattern) } else { None };
            match held {
                Some(held) if flags & FI_DISCARD != 0 => held,
                claimed => {
                    // A message that this context claimed before is lost, as on EFA.
                    let lost = claimed.and_then(|held| self.receiver.claimed.insert(context, held));
                    self.release(lost.map_or(0, |held| held.cost()));
                    self.reporter.report(entry(user_op, &envelope, envelope.len), Some(envelope.src), None);
                    return Ok(());
                }
            }
        };
        self.release(held.cost());
        if flags & FI_DISCARD == 0 {
            self.deliver(receive, held);
        } else {
            let envelope = held.envelope;
            self.reply(envelope.src, envelope.reply, Status::Ok, &[]);
            let data =
                envelope.data.filter(|_| flags & FI_PEEK != 0 || self.reporter.bindings.strict.is_none());
            self.reporter.report(
                entry(user_op, &Envelope { data, ..envelope }, envelope.len),
                Some(envelope.src),
                None,
            );
        }
        Ok(())
    }

    /// Takes the oldest posted receive that matches.
    fn find_receive(&mut self, envelope: &Envelope) -> Option<Receive> {
        let Receiver { posted, multis, .. } = &mut self.receiver;
        let label = Label { tag: envelope.tag, src: envelope.src };
        posted[usize::from(envelope.tagged)]
            .take_match(label, |receive| carve(multis, receive, envelope.len, self.options.min_multi_recv))
    }

    /// Gives a message's receive to the adapter to fill, if one is posted. `filled` ends it.
    pub fn place(&mut self, envelope: Envelope, skip: usize) -> Option<Placement> {
        let receive = self.find_receive(&envelope)?;
        let sgl = receive.sgl.clone();
        let filling = Filling { receive, envelope, buffers: Vec::new(), reads: 1, status: Status::Ok };
        Some(Placement { id: self.receiver.filling.insert(filling), skip, sgl })
    }

    /// A whole message, in the link's buffer. False refuses it.
    pub fn message_arrived(&mut self, envelope: Envelope, data: View, refusable: bool) -> bool {
        let Some(receive) = self.find_receive(&envelope) else {
            return self.keep(Held { envelope, body: Body::Bytes(data.to_vec()) }, refusable);
        };
        receive.sgl.scatter(0, data);
        self.complete(&receive, &envelope, Status::Ok);
        true
    }

    /// A whole message, owned. False refuses it.
    pub fn arrived(&mut self, envelope: Envelope, body: Body, refusable: bool) -> bool {
        let held = Held { envelope, body };
        let Some(receive) = self.find_receive(&envelope) else { return self.keep(held, refusable) };
        self.deliver(receive, held);
        true
    }

    #[inline(never)]
    fn keep(&mut self, held: Held, refusable: bool) -> bool {
        if refusable && self.receiver.is_full() {
            return false;
        }
        self.hold(held.cost());
        let Envelope { tagged, tag, src, .. } = held.envelope;
        self.receiver.unexpected[usize::from(tagged)].push(Label { tag, src }, held);
        true
    }

    pub fn hold(&mut self, bytes: usize) {
        self.set_held(self.receiver.held + bytes);
    }

    pub fn release(&mut self, bytes: usize) {
        self.set_held(self.receiver.held - bytes);
    }

    fn set_held(&mut self, held: usize) {
        let receiver = &mut self.receiver;
        let was_full = receiver.is_full();
        (receiver.held, receiver.most_held) = (held, receiver.most_held.max(held));
        if receiver.is_full() != was_full {
            receiver.deferred.push(Deferred::HoldSends(was_full));
        }
        if held == 0 && std::mem::take(&mut receiver.most_held) > WORTH_TRIMMING {
            receiver.unexpected = Default::default();
            sys::trim_heap();
        }
    }

    fn deliver(&mut self, receive: Receive, Held { envelope, body }: Held) {
        match body {
            Body::Remote(buffers) if receive.sgl.len() > 0 && envelope.len > 0 => {
                let filling = self.receiver.filling.insert(Filling {
                    receive,
                    envelope,
                    buffers,
                    reads: 0,
                    status: Status::Ok,
                });
                return self.receiver.deferred.push(Deferred::Read(filling));
            }
            Body::Remote(_) => {}
            Body::Aborted => return self.complete(&receive, &envelope, Status::RemoteAbort),
            Body::Bytes(bytes) => receive.sgl.scatter(0, bytes.as_slice().into()),
        }
        self.complete(&receive, &envelope, Status::Ok);
    }

    /// The sender of a paced message has answered, or failed. AWS's provider would copy the bytes, so no descriptor counts.
    pub fn cleared(&mut self, index: usize, status: Status) {
        let filling = &mut self.receiver.filling[index];
        filling.receive.sgl.forget_keys();
        (filling.envelope.is_paced, filling.reads) = (false, usize::from(!status.is_ok()));
        if status.is_ok() {
            self.receiver.deferred.push(Deferred::Read(index))
        } else {
            self.filled(index, status)
        }
    }

    pub fn filled(&mut self, index: usize, status: Status) {
        let filling = &mut self.receiver.filling[index];
        filling.status.note(status);
        filling.reads -= 1;
        if filling.reads == 0 {
            let Filling { receive, envelope, status, .. } = self.receiver.filling.remove(index);
            self.complete(&receive, &envelope, status);
        }
    }

    pub fn reply(&mut self, dest: Addr, op_id: Option<OpId>, status: Status, data: &[u8]) {
        let (Receiver { deferred, replies, .. }, Some(op_id)) = (&mut self.receiver, op_id) else { return };
        let start = replies.len();
        replies.extend_from_slice(Header { tag: 0, psn: 0, kind: kind::REPLY, flags: 0 }.as_bytes());
        replies.extend_from_slice(Reply { op_id, status: status as u64 }.as_bytes());
        replies.extend_from_slice(data);
        deferred.push(Deferred::Reply(dest, start..replies.len()));
    }

    fn complete(&mut self, receive: &Receive, envelope: &Envelope, status: Status) {
        self.reply(
            envelope.src,
            envelope.reply,
            if status.is_ok() { status } else { Status::RemoteAbort },
            &[],
        );
        let len = envelope.len.min(receive.sgl.len());
        let truncated =
            (len < envelope.len).then(|| Failure { olen: envelope.len - len, ..Failure::plain(FI_ETRUNC) });
        let failure = Failure::of(status, envelope.src).or(truncated);
        let is_last = leave_multi(&mut self.receiver.multis, receive) != 0;
        let entry =
            fi_cq_tagged_entry { buf: receive.sgl.first().addr(), ..entry(receive.user_op, envelope, len) };
        self.reporter.filled(receive.user_op, entry, envelope.src, failure, is_last);
    }
}

#[inline(always)]
fn entry(user_op: UserOp, envelope: &Envelope, len: usize) -> fi_cq_tagged_entry {
    with_data(fi_cq_tagged_entry { tag: envelope.tag, ..user_op.entry(len) }, envelope.data)
}
