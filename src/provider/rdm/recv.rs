//! Receives, and the messages that meet them.

use rustc_hash::FxHashMap;
use slab::Slab;

use super::matching::{Label, Pattern, Posted, Unexpected};
use super::wire::{Token, Window, WrId};
use super::{Call, Chore, Rdm};
use crate::efa::*;
use crate::error::Result;
use crate::os::{View, sys};
use crate::provider::abi::*;
use crate::provider::cq::Failure;
use crate::provider::options::Options;
use crate::provider::outlets::Outlets;
use crate::provider::request::{Receipt, Rx, with_data};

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
    pub data: Option<u32>,
    pub len: usize,
    /// The sender waits to hear that it was received.
    pub reply: Option<Token>,
}

pub enum Body {
    Bytes(Vec<u8>),
    /// Still at the sender, to be read from there.
    Windows(Vec<Window>),
    /// Its sender failed before all of it had come.
    Lost,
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

/// A receive, or the part of a multi-receive buffer that one message gets.
struct Target {
    sgl: Sgl,
    receipt: Receipt,
    multi: Option<u32>,
}

/// A multi-receive buffer goes back to the program with the last completion in it.
struct Multi {
    filling: usize,
    is_spent: bool,
}

/// A message that has its receive, and whose bytes are being read or are landing.
struct Pull {
    target: Target,
    envelope: Envelope,
    windows: Vec<Window>,
    reads: usize,
    status: Status,
}

#[derive(Default)]
pub struct Receiver {
    /// Untagged, then tagged.
    posted: [Posted<Target>; 2],
    unexpected: [Unexpected<Held>; 2],
    /// By the context that claimed them.
    claimed: FxHashMap<usize, Held>,
    multis: Slab<Multi>,
    pulls: Slab<Pull>,
    held: usize,
    most_held: usize,
}

impl Receiver {
    pub fn is_sated(&self) -> bool {
        self.held >= MAX_HELD
    }

    /// Skips have room beyond that, since only they can unblock a stream.
    pub fn has_room_for_skips(&self) -> bool {
        self.held < MAX_HELD + MAX_HELD / 8
    }

    pub fn start_pull(&mut self, engine: &mut Engine, index: usize) {
        let pull = &mut self.pulls[index];
        let (route, mut offset) = (engine.route(pull.envelope.src), 0);
        for window in &pull.windows {
            let local = pull.target.sgl.range(offset, window.len as usize);
            if local.len() > 0 {
                let wr = SendWr::new(
                    WrId::Pull { pull: index as u32 }.pack(),
                    Op::Read,
                    WrFlags::SIGNALED | WrFlags::INTRODUCED | WrFlags::CONTROL,
                    &local,
                );
                engine.post(route, &SendWr { remote: Remote { addr: 0, rkey: window.rkey }, ..wr });
                pull.reads += 1;
            }
            offset += window.len as usize;
        }
    }
}

/// Gives a message its room in a multi-receive buffer that has enough left for another. Otherwise
/// the receive is spent, and is itself the message's target.
#[inline(always)]
fn carve(multis: &mut Slab<Multi>, receive: &mut Target, len: usize, least: usize) -> Option<Target> {
    let multi = &mut multis[receive.multi? as usize];
    *multi =
        Multi { filling: multi.filling + 1, is_spent: receive.sgl.len().saturating_sub(len) < least.max(1) };
    (!multi.is_spent).then(|| {
        let part = Target { sgl: receive.sgl.range(0, len), ..*receive };
        receive.sgl = receive.sgl.range(len, usize::MAX);
        part
    })
}

impl Rdm {
    /// Queues a receive of one buffer that no message is waiting for. False for any other.
    #[inline(always)]
    pub fn try_recv(&mut self, rx: &Rx, flags: u64, src: Option<Addr>) -> bool {
        let queue = usize::from(rx.kind & FI_TAGGED != 0);
        let Some(sgl) = rx.sgl.clone_if_single().filter(|_| self.receiver.unexpected[queue].is_empty())
        else {
            return false;
        };
        let target = Target { sgl, receipt: rx.receipt(flags), multi: None };
        self.receiver.posted[queue].push(Pattern { tag: rx.tag, ignore: rx.ignore, src }, target);
        true
    }

    pub fn recv(
        &mut self,
        qp: &mut Qp,
        outlets: Outlets,
        options: &Options,
        rx: &Rx,
        flags: u64,
        src: Option<Addr>,
    ) -> Result<()> {
        let pattern = Pattern { tag: rx.tag, ignore: rx.ignore, src };
        let target = Target { sgl: rx.sgl.clone(), receipt: rx.receipt(flags), multi: None };
        let mut call = Call {
            rdm: self,
            outlets: Outlets { objects: outlets.objects, bindings: outlets.bindings },
            options,
        };
        let result = call.post(qp, pattern, target, flags);
        call.finish(qp);
        result
    }

    /// A receive that has met its message is past cancelling, and completes as usual.
    pub fn cancel(&mut self, mut outlets: Outlets, context: usize) {
        let Receiver { posted, multis, .. } = &mut self.receiver;
        let found =
            posted.iter_mut().find_map(|posted| posted.withdraw(|target| target.receipt.context == context));
        let Some((pattern, mut target)) = found else { return };
        carve(multis, &mut target, 0, usize::MAX);
        let flags = target.receipt.kind | leave_multi(multis, &target);
        let entry = fi_cq_tagged_entry { flags, tag: pattern.tag, ..target.receipt.entry(0) };
        outlets.received(entry, true, None, Some(Failure::plain(libc::ECANCELED)));
    }
}

/// `FI_MULTI_RECV` if this was the last message of a multi-receive buffer.
#[inline(always)]
fn leave_multi(multis: &mut Slab<Multi>, target: &Target) -> u64 {
    let Some(index) = target.multi.map(|index| index as usize) else { return 0 };
    multis[index].filling -= 1;
    if multis[index].filling > 0 || !multis[index].is_spent {
        return 0;
    }
    multis.remove(index);
    FI_MULTI_RECV
}

impl Call<'_> {
    #[inline(never)]
    fn post(&mut self, qp: &mut Qp, pattern: Pattern, mut target: Target, flags: u64) -> Result<()> {
        let queue = usize::from(target.receipt.kind & FI_TAGGED != 0);
        if flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) != 0 {
            return self.probe(qp, queue, pattern, target, flags);
        }
        if flags & FI_MULTI_RECV != 0 && queue == 0 {
            ensure!(target.sgl.count() == 1, libc::EINVAL, "a multi-receive buffer is one iov");
            target.multi =
                Some(self.rdm.receiver.multis.insert(Multi { filling: 0, is_spent: false }) as u32);
        }
        while let Some(held) = self.rdm.receiver.unexpected[queue].take(&pattern) {
            self.release(held.cost());
            let Some(part) = carve(
                &mut self.rdm.receiver.multis,
                &mut target,
                held.envelope.len,
                self.options.min_multi_recv,
            ) else {
                self.deliver(target, held);
                return Ok(());
            };
            self.deliver(part, held);
        }
        self.rdm.receiver.posted[queue].push(pattern, target);
        Ok(())
    }

    /// Peek, claim and discard.
    fn probe(
        &mut self,
        qp: &mut Qp,
        queue: usize,
        pattern: Pattern,
        target: Target,
        flags: u64,
    ) -> Result<()> {
        let (receipt, context) = (target.receipt, target.receipt.context);
        ensure!(
            queue == 1 && flags & (FI_PEEK | FI_CLAIM) != 0,
            FI_EBADFLAGS,
            "peek and claim are for tagged receives, and discard goes with one of them"
        );
        ensure!(flags & FI_CLAIM == 0 || context != 0, libc::EINVAL, "FI_CLAIM needs a context");
        let held = if flags & FI_PEEK == 0 {
            self.rdm
                .receiver
                .claimed
                .remove(&context)
                .ok_or_else(|| err!(libc::EINVAL, "this context has claimed no message"))?
        } else {
            let claims_again = flags & FI_CLAIM != 0 && self.rdm.receiver.claimed.contains_key(&context);
            ensure!(!claims_again, libc::EINVAL, "this context has claimed a message already");
            qp.poll(self);
            let unexpected = &mut self.rdm.receiver.unexpected[queue];
            let Some(envelope) = unexpected.peek(&pattern).map(|held| held.envelope) else {
                let entry = fi_cq_tagged_entry { tag: pattern.tag, ..receipt.entry(0) };
                self.outlets.report(entry, None, Some(Failure::plain(libc::ENOMSG)));
                return Ok(());
            };
            let held = if flags & (FI_CLAIM | FI_DISCARD) != 0 { unexpected.take(&pattern) } else { None };
            match held {
                Some(held) if flags & FI_DISCARD != 0 => held,
                claimed => {
                    self.rdm.receiver.claimed.extend(claimed.map(|held| (context, held)));
                    self.outlets.report(entry(receipt, &envelope, envelope.len), Some(envelope.src), None);
                    return Ok(());
                }
            }
        };
        self.release(held.cost());
        if flags & FI_DISCARD == 0 {
            self.deliver(target, held);
        } else {
            let envelope = held.envelope;
            self.reply(envelope.src, envelope.reply, Status::Ok, Vec::new());
            self.outlets.report(entry(receipt, &envelope, envelope.len), Some(envelope.src), None);
        }
        Ok(())
    }

    /// Takes the oldest posted receive that matches.
    fn find_receive(&mut self, envelope: &Envelope) -> Option<Target> {
        let Receiver { posted, multis, .. } = &mut self.rdm.receiver;
        let label = Label { tag: envelope.tag, src: envelope.src };
        posted[usize::from(envelope.tagged)]
            .meet(label, |receive| carve(multis, receive, envelope.len, self.options.min_multi_recv))
    }

    /// Completes the oldest receive, if it is a plain one that takes this whole message.
    #[inline(always)]
    pub(super) fn try_oldest_receive(&mut self, envelope: Envelope, data: View) -> bool {
        let posted = &mut self.rdm.receiver.posted[usize::from(envelope.tagged)];
        let Some(Target { sgl, receipt, multi: None }) =
            posted.oldest_if_it_takes(Label { tag: envelope.tag, src: envelope.src })
        else {
            return false;
        };
        let (Some(buffer), receipt) = (sgl.first().get(0, data.len()), *receipt) else { return false };
        buffer.write(data);
        posted.drop_oldest();
        let entry = fi_cq_tagged_entry { buf: buffer.addr(), ..entry(receipt, &envelope, data.len()) };
        self.outlets.received(entry, receipt.wanted, Some(envelope.src), None);
        true
    }

    /// Gives a message's receive to the adapter to fill, if one is posted. `pulled` ends it.
    pub(super) fn land(&mut self, envelope: Envelope, skip: usize) -> Option<Landing> {
        let target = self.find_receive(&envelope)?;
        let sgl = target.sgl.clone();
        let pull = Pull { target, envelope, windows: Vec::new(), reads: 1, status: Status::Ok };
        Some(Landing { id: self.rdm.receiver.pulls.insert(pull), skip, sgl })
    }

    /// A whole message, lent. False refuses it.
    pub(super) fn message_arrived(&mut self, envelope: Envelope, data: View, refusable: bool) -> bool {
        let Some(target) = self.find_receive(&envelope) else {
            return self.keep(Held { envelope, body: Body::Bytes(data.to_vec()) }, refusable);
        };
        target.sgl.scatter(0, data);
        self.complete(&target, &envelope, Status::Ok);
        true
    }

    /// A whole message, owned. False refuses it.
    pub(super) fn arrived(&mut self, envelope: Envelope, body: Body, refusable: bool) -> bool {
        let held = Held { envelope, body };
        let Some(target) = self.find_receive(&envelope) else { return self.keep(held, refusable) };
        self.deliver(target, held);
        true
    }

    #[inline(never)]
    fn keep(&mut self, held: Held, refusable: bool) -> bool {
        if refusable && self.rdm.receiver.is_sated() {
            return false;
        }
        self.hold(held.cost());
        let Envelope { tagged, tag, src, .. } = held.envelope;
        self.rdm.receiver.unexpected[usize::from(tagged)].push(Label { tag, src }, held);
        true
    }

    pub(super) fn hold(&mut self, bytes: usize) {
        self.set_held(self.rdm.receiver.held + bytes);
    }

    pub(super) fn release(&mut self, bytes: usize) {
        self.set_held(self.rdm.receiver.held - bytes);
    }

    fn set_held(&mut self, held: usize) {
        let receiver = &mut self.rdm.receiver;
        let was_sated = receiver.is_sated();
        (receiver.held, receiver.most_held) = (held, receiver.most_held.max(held));
        if receiver.is_sated() != was_sated {
            self.rdm.chores.push(Chore::Sated(!was_sated));
        }
        if held == 0 && std::mem::take(&mut receiver.most_held) > WORTH_TRIMMING {
            receiver.unexpected = Default::default();
            sys::trim_heap();
        }
    }

    fn deliver(&mut self, target: Target, Held { envelope, body }: Held) {
        match body {
            Body::Windows(windows) if target.sgl.len() > 0 && envelope.len > 0 => {
                let pull = self.rdm.receiver.pulls.insert(Pull {
                    target,
                    envelope,
                    windows,
                    reads: 0,
                    status: Status::Ok,
                });
                return self.rdm.chores.push(Chore::Pull(pull));
            }
            Body::Windows(_) => {}
            Body::Lost => return self.complete(&target, &envelope, Status::RemoteAbort),
            Body::Bytes(bytes) => target.sgl.scatter(0, bytes.as_slice().into()),
        }
        self.complete(&target, &envelope, Status::Ok);
    }

    pub(super) fn pulled(&mut self, index: usize, status: Status) {
        let pull = &mut self.rdm.receiver.pulls[index];
        pull.status.note(status);
        pull.reads -= 1;
        if pull.reads == 0 {
            let Pull { target, envelope, status, .. } = self.rdm.receiver.pulls.remove(index);
            self.complete(&target, &envelope, status);
        }
    }

    fn complete(&mut self, target: &Target, envelope: &Envelope, status: Status) {
        if envelope.reply.is_some() {
            self.reply(
                envelope.src,
                envelope.reply,
                if status.is_ok() { status } else { Status::RemoteAbort },
                Vec::new(),
            );
        }
        let len = envelope.len.min(target.sgl.len());
        let truncated =
            (len < envelope.len).then(|| Failure { olen: envelope.len - len, ..Failure::plain(FI_ETRUNC) });
        let failure = Failure::of(status, envelope.src).or(truncated);
        let released = leave_multi(&mut self.rdm.receiver.multis, target);
        let mut entry = entry(target.receipt, envelope, len);
        entry.buf = target.sgl.first().addr();
        entry.flags |= released;
        self.outlets.received(entry, target.receipt.wanted || released != 0, Some(envelope.src), failure);
    }
}

#[inline(always)]
fn entry(receipt: Receipt, envelope: &Envelope, len: usize) -> fi_cq_tagged_entry {
    with_data(fi_cq_tagged_entry { tag: envelope.tag, ..receipt.entry(len) }, envelope.data)
}
