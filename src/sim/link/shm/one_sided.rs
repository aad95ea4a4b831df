//! RDMA that needs no CPU of its target: this process checks the target's key table, and copies.
//!
//! A read or write is carried out in the call that posts it, and they land in the order of posting. There are two
//! exceptions, and in both a timer brings the service thread should the program make no further call:
//!
//! - in a burst, short ones wait for the next poll, so that one system call can carry many;
//! - a very long one is copied over several calls, with the target's help if that is polling.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::burst::Bursts;
use super::claims::Role;
use super::lane::LARGEST_SHARED;
use super::local::LocalEnd;
use super::offer::Offer;
use super::producer::Producer;
use super::shared_copy::{LARGEST_CHUNK, Leader, Progress, SMALLEST_SHARED, SharedCopy, TURN};
use crate::fifo::Fifo;
use crate::os::attach::{GuardedList, RemoteRange};
use crate::os::clock;
use crate::os::{Buffer, Span};
use crate::sim::keys::{Checked, CopyError, KeyCache, Pin, RemoteQp};
use crate::sim::link::fragment::{Fragment, FragmentFlags, Outcome, Payload, Request, Token, WqeRange};
use crate::sim::link::interface::Moment;
use crate::sim::work::{Op, Sgl, Status, Taken};

/// The most short transfers that one system call carries.
const BATCH: usize = 64;
const BATCH_BYTES: usize = 256 << 10;
/// The most bytes of an in-order write in one call, since each word takes one of the kernel's 1024 iovecs.
const IN_ORDER_BYTES: usize = 4096;
/// How soon the service thread comes back to a copy that has to wait.
const RETRY_INTERVAL: Duration = Duration::from_micros(100);

/// How a transfer has ended.
#[derive(Clone, Copy, PartialEq)]
enum End {
    Status(Status),
    /// It has to go through the lane after all.
    GivenBack,
    /// Its bytes have landed, and it lives on in `immediates`.
    Notifying,
}

struct Transfer {
    token: Token,
    fragment: Fragment,
    /// The program's buffer and its key, unless `copied` stands in for it.
    local: (Span<'static>, u32),
    copied: Option<Box<Buffer>>,
    /// How many bytes have been moved by calls that did not finish it.
    done: usize,
    /// Only the last of a run of transfers with one key holds the pin.
    pin: Option<Pin>,
    /// Until it has ended: `Ok`, or `InvalidLkey` if its MR had closed before it could be pinned.
    end: End,
}

impl Transfer {
    #[inline(always)]
    fn span(&self) -> Span<'_> {
        self.copied.as_ref().map_or(self.local.0, |copied| copied.span())
    }

    #[inline(always)]
    fn check(&self, target: &mut RemoteQp) -> Result<Checked, Status> {
        if self.end == End::Status(Status::InvalidLkey) {
            return Err(Status::InvalidLkey);
        }
        check(target, &self.fragment)
    }

    /// Whether it is an operation of this kind that can be copied together with others.
    fn is_short(&self, op: Op) -> bool {
        self.fragment.op == op
            && (1..SMALLEST_SHARED).contains(&self.fragment.len)
            && !self.is_in_order()
            && self.end == End::Status(Status::Ok)
    }

    fn is_in_order(&self) -> bool {
        self.fragment.flags.contains(FragmentFlags::IN_ORDER)
    }
}

#[inline(always)]
fn check(target: &mut RemoteQp, fragment: &Fragment) -> Result<Checked, Status> {
    let Fragment { op, flags, remote, total, .. } = *fragment;
    target.check(op, !flags.contains(FragmentFlags::NO_AH_CHECK), remote, total)
}

#[derive(Default)]
pub struct OneSided {
    target: Option<RemoteQp>,
    /// The first `ended` of these wait only to have their outcomes taken.
    queue: Fifo<Transfer>,
    ended: usize,
    /// The bytes of the transfers that have not ended.
    queued_bytes: usize,
    /// The lane's record for the first transfer that has not ended, while the target may be helping with it.
    shared: Option<(u64, Leader)>,
    /// Starts with the first transfer that has not ended.
    offer: Offer,
    /// Writes that have landed, and whose immediate data waits for room in the lane. With each, whether the
    /// target needs a receive for it.
    immediates: VecDeque<(WqeRange, Fragment, bool)>,
    /// Writes that needed no receive, once their immediate data is in the lane.
    notified: Vec<WqeRange>,
    bursts: Bursts,
    /// The queue holds transfers that were put off for a batch.
    is_batching: bool,
}

impl OneSided {
    /// The most bytes in one transfer.
    pub const LONGEST: usize = LARGEST_SHARED;

    /// Whether a fragment is RDMA that can be done this way. The first time, it opens the target's key table.
    #[inline(always)]
    pub fn takes(&mut self, producer: &mut Producer, local: &LocalEnd, fragment: &Fragment) -> bool {
        // Only x86 keeps the order of the kernel's stores.
        let keeps_order = cfg!(target_arch = "x86_64") || !fragment.flags.contains(FragmentFlags::IN_ORDER);
        let is_rdma = matches!(fragment.op, Op::Read | Op::Write) && keeps_order;
        if is_rdma && self.target.is_none() {
            let process = producer.lane.attach(local);
            self.target = process.map(|process| {
                RemoteQp::new(process, local.addr.gid, producer.lane.peer, local.counters.profile)
            });
        }
        is_rdma && self.target.is_some()
    }

    /// Takes all of a request, with one buffer whose key has been checked. It has an outcome, unless this gives `Done`.
    #[inline(always)]
    pub fn post(
        &mut self,
        producer: &mut Producer,
        local: &mut LocalEnd,
        keys: &mut KeyCache,
        (request, fragment): (Request, Fragment),
        buffer: (Span<'static>, u32),
        may_be_done: bool,
    ) -> Taken {
        let is_in_burst = self.bursts.note_post(local.polls);
        if is_in_burst || !self.try_copy(local, &fragment, buffer.0) {
            self.add_pinned(keys, Token::Whole(request), fragment, buffer);
            self.run_or_batch(producer, local, fragment.len, is_in_burst);
        } else if may_be_done && self.queue.is_empty() {
            return Taken::Done;
        } else {
            self.add(Token::Whole(request), fragment, buffer);
            self.end(End::Status(Status::Ok));
        }
        Taken::Started
    }

    /// Carries out a short transfer that overtakes nothing, with no bookkeeping before: its target may be spinning on it.
    #[inline(always)]
    fn try_copy(&mut self, local: &LocalEnd, fragment: &Fragment, buffer: Span) -> bool {
        let Fragment { op, len, flags, .. } = *fragment;
        if !self.is_copying()
            && (1..SMALLEST_SHARED).contains(&len)
            && !flags.contains(FragmentFlags::IN_ORDER)
            && let Some(target) = &mut self.target
            && let Ok(checked) = check(target, fragment)
            && target.copy(&checked, op, &[buffer], &[RemoteRange { addr: checked.addr, len }]).is_ok()
        {
            let packets = local.counters.profile.packets(len);
            target.counters.served(op, packets, len);
            local.counters.completed(op, packets, len, Status::Ok);
            return true;
        }
        false
    }

    #[inline(always)]
    fn add(&mut self, token: Token, fragment: Fragment, local: (Span<'static>, u32)) -> &mut Transfer {
        self.queued_bytes += fragment.len;
        let end = End::Status(Status::Ok);
        self.queue.push_with(move || Transfer {
            token,
            fragment,
            local,
            copied: None,
            done: 0,
            pin: None,
            end,
        })
    }

    /// Takes as much of a WQE's fragment as lies in one buffer, and says how much.
    pub fn start(
        &mut self,
        producer: &mut Producer,
        local: &mut LocalEnd,
        keys: &mut KeyCache,
        fragment: &Fragment,
        wqe: usize,
        payload: Payload,
    ) -> usize {
        let (mut buffer, mut copied, mut fragment) =
            ((Span::EMPTY, Sgl::UNKEYED), None, fragment.front(Self::LONGEST));
        if payload.copied.is_empty() {
            buffer = payload.local.range(fragment.offset, fragment.len).entries().next().unwrap_or(buffer);
            fragment
                .flags
                .set(FragmentFlags::IMM, fragment.imm().is_some() && buffer.0.len() == fragment.len);
            fragment.len = buffer.0.len();
        } else {
            payload.gather(fragment.offset, copied.insert(Box::new(Buffer::new(fragment.len))).span());
        }
        let token = Token::Range(WqeRange { wqe, offset: fragment.offset, len: fragment.len });
        let is_in_burst = self.bursts.note_post(local.polls);
        self.add_pinned(keys, token, fragment, buffer).copied = copied;
        self.run_or_batch(producer, local, fragment.len, is_in_burst);
        fragment.len
    }

    /// Makes the closing of the buffer's MR wait for the transfer.
    #[inline(always)]
    fn add_pinned(
        &mut self,
        keys: &mut KeyCache,
        token: Token,
        fragment: Fragment,
        (span, key): (Span<'static>, u32),
    ) -> &mut Transfer {
        if key == Sgl::UNKEYED || fragment.len == 0 {
            return self.add(token, fragment, (span, key));
        }
        let is_reusable = |pin: &mut Pin| pin.region().key == key && pin.region().is_open();
        let pin = match self.queue.back_mut().and_then(|last| last.pin.take_if(is_reusable)) {
            None => keys.pin_key(key),
            reused => reused,
        };
        let transfer = self.add(token, fragment, (span, key));
        if pin.is_none() {
            transfer.end = End::Status(Status::InvalidLkey);
        }
        transfer.pin = pin;
        transfer
    }

    /// Call after adding a transfer of this length.
    #[inline(always)]
    fn run_or_batch(&mut self, producer: &mut Producer, local: &mut LocalEnd, len: usize, is_in_burst: bool) {
        let has_room =
            len < SMALLEST_SHARED && self.queue.len() - self.ended < BATCH && self.queued_bytes < BATCH_BYTES;
        self.is_batching =
            is_in_burst && has_room && (self.is_batching || local.deferral.start(&local.poller));
        if is_in_burst && self.offer.takes(self.queued_bytes) {
            self.extend_offer(producer, local);
        }
        if !self.is_batching {
            self.run(producer, local);
        }
    }

    #[inline(never)]
    fn extend_offer(&mut self, producer: &mut Producer, local: &mut LocalEnd) {
        let can_be_offered = |write: &&Transfer| {
            write.is_short(Op::Write) && write.done == 0 && write.fragment.imm().is_none()
        };
        let nth = |nth| {
            self.queue
                .get(self.ended + nth)
                .filter(can_be_offered)
                .map(|write| (&write.fragment, write.span()))
        };
        self.offer.extend(producer, local, self.queue.len() - self.ended, nth);
    }

    /// Gives what `copy_batch` does.
    fn end_offer(&mut self, producer: &Producer, local: &LocalEnd) -> Option<usize> {
        let landed = self.offer.end(producer, local)?;
        if landed > 0 {
            self.finish(landed, false, local);
        }
        Some(landed)
    }

    /// Goes on with what was put off. True if anything moved.
    #[inline(always)]
    pub fn progress(&mut self, producer: &mut Producer, local: &mut LocalEnd, moment: Moment) -> bool {
        if moment == Moment::Away && self.is_copying() {
            local.deferral.note_needed();
            if self.is_batching {
                self.bursts.note_timer();
            }
        }
        !self.is_idle() && self.run(producer, local)
    }

    /// Copies for one turn. True if anything moved.
    fn run(&mut self, producer: &mut Producer, local: &mut LocalEnd) -> bool {
        self.is_batching = false;
        let (mut budget, mut moved) = (TURN * LARGEST_CHUNK, false);
        while let Some(first) = self.queue.get(self.ended).filter(|_| budget > 0) {
            let is_long = first.fragment.len >= SMALLEST_SHARED && first.done == 0 && !first.is_in_order();
            // A helper would need system calls, which a copy to mapped memory does without.
            let is_mapped =
                |target: &mut RemoteQp| first.check(target).is_ok_and(|checked| target.is_mapped(&checked));
            if is_long
                && self.shared.is_none()
                && first.end == End::Status(Status::Ok)
                && !self.target.as_mut().is_some_and(is_mapped)
            {
                self.shared =
                    producer.ask_for_help(&first.fragment, first.span()).map(|pos| (pos, Leader::default()));
            }
            let Some(bytes) = (if self.offer.has_begun() {
                self.end_offer(producer, local)
            } else if self.shared.is_some() {
                self.lead(producer, local)
            } else {
                self.copy_batch(producer, local)
            }) else {
                break;
            };
            (budget, moved) = (budget.saturating_sub(bytes), true);
        }
        // A new record could take the place of the one that a shared copy is using.
        if !self.immediates.is_empty() && self.shared.is_none() {
            moved |= self.send_immediates(producer, local);
        }
        if self.is_copying() {
            local.deferral.start(&local.poller);
        }
        moved
    }

    /// Makes one system call for the transfers at the front that can share it. Gives how many bytes it was for,
    /// or `None` if it has to be tried again later.
    #[inline]
    fn copy_batch(&mut self, producer: &mut Producer, local: &LocalEnd) -> Option<usize> {
        let (target, first) = (self.target.as_mut()?, &self.queue[self.ended]);
        let checked = match first.check(target) {
            Ok(checked) => checked,
            Err(status) => return Some(self.fail_first(status)),
        };
        let rest = Fragment {
            offset: first.fragment.offset + first.done,
            len: first.fragment.len - first.done,
            ..first.fragment
        };
        let len = rest.front(if first.is_in_order() { IN_ORDER_BYTES } else { LARGEST_CHUNK }).len;
        let (ours, theirs) = (
            first.span().slice(first.done, len),
            RemoteRange { addr: checked.addr.wrapping_add(rest.offset as u64), len },
        );
        let (copied, bytes) = match () {
            () if len == 0 => (Ok(()), 0),
            () if first.is_in_order() => {
                (target.copy(&checked, rest.op, &words(ours, theirs.addr), &[theirs]), len)
            }
            () if len < rest.len || self.queue.len() == self.ended + 1 => {
                (target.copy(&checked, rest.op, &[ours], &[theirs]), len)
            }
            () => match copy_together(target, &checked, (&self.queue, self.ended), ours, theirs) {
                // It is not known whose memory is missing, so those that moved whole are done, and the next goes alone.
                (Err(CopyError::Fault(moved)), _) if moved >= len => (Ok(()), moved),
                (Err(CopyError::Fault(_)), _) => (target.copy(&checked, rest.op, &[ours], &[theirs]), len),
                together => together,
            },
        };
        match copied {
            Ok(()) => self.finish(bytes, checked.uses_receives(), local),
            Err(CopyError::Fault(_)) => drop(self.fail_first(Status::BadAddress)),
            // If the target has closed the MR, checking again says so.
            Err(CopyError::Cancelled) => {
                return first.check(target).err().map(|status| self.fail_first(status));
            }
            Err(CopyError::Unavailable) => self.give_up(producer),
        }
        Some(bytes)
    }

    /// Works on the shared copy at the front. Gives what `copy_batch` does.
    fn lead(&mut self, producer: &mut Producer, local: &LocalEnd) -> Option<usize> {
        let (target, first, (pos, leader)) =
            (self.target.as_mut()?, &self.queue[self.ended], self.shared.as_mut()?);
        let (copy, fragment, checked) =
            (SharedCopy::new(&producer.lane, *pos, &first.fragment), first.fragment, first.check(target));
        if checked.is_err() {
            leader.fail(CopyError::Fault(0));
        }
        let copy_chunk = |chunk: std::ops::Range<usize>| {
            let checked = checked.map_err(|_| CopyError::Fault(0))?;
            let theirs = RemoteRange {
                addr: checked.addr.wrapping_add((fragment.offset + chunk.start) as u64),
                len: chunk.len(),
            };
            target.copy(&checked, fragment.op, &[first.span().slice(chunk.start, chunk.len())], &[theirs])
        };
        let copied = loop {
            match leader.advance(&copy, &local.keys, copy_chunk) {
                Progress::Waiting if leader.expects_helper_soon() => std::hint::spin_loop(),
                Progress::Waiting => return None,
                Progress::Copying => return Some(TURN * LARGEST_CHUNK),
                Progress::Ended(copied) => break copied,
            }
        };
        self.shared = None;
        match (checked, copied) {
            (Err(status), _) => drop(self.fail_first(status)),
            (Ok(checked), Ok(())) => self.finish(fragment.len, checked.uses_receives(), local),
            (_, Err(CopyError::Unavailable)) => self.give_up(producer),
            (_, Err(_)) => drop(self.fail_first(Status::BadAddress)),
        }
        Some(fragment.len)
    }

    /// Ends the first transfer that has not ended.
    #[inline(always)]
    fn end(&mut self, end: End) {
        let transfer = &mut self.queue[self.ended];
        (transfer.end, transfer.pin) = (end, None);
        (self.ended, self.queued_bytes) = (self.ended + 1, self.queued_bytes - transfer.fragment.len);
    }

    /// Notes that so many more bytes have moved. Ends the transfers that they complete, and counts those. `uses_receives` is
    /// whether their immediate data uses up receives.
    #[inline]
    fn finish(&mut self, mut moved: usize, uses_receives: bool, local: &LocalEnd) {
        // Packets and bytes: of all, and of whole requests. The requester counts a WQE when the last of it ends.
        let (op, mut all, mut whole) = (self.queue[self.ended].fragment.op, (0, 0), (0, 0));
        loop {
            let Transfer { token, fragment, done, pin, end, .. } = &mut self.queue[self.ended];
            let Some(left) = moved.checked_sub(fragment.len - *done) else {
                *done += moved;
                break;
            };
            let (len, packets) = (fragment.len, local.counters.profile.packets(fragment.len));
            match token {
                Token::Whole(_) => whole = (whole.0 + packets, whole.1 + len),
                Token::Range(range) if fragment.imm().is_some() => {
                    self.immediates.push_back((*range, *fragment, uses_receives));
                    *end = End::Notifying;
                }
                Token::Range(_) => {}
            }
            (*pin, self.ended, moved, all) = (None, self.ended + 1, left, (all.0 + packets, all.1 + len));
            if moved == 0 {
                break;
            }
        }
        self.queued_bytes -= all.1;
        self.target.iter().for_each(|target| target.counters.served(op, all.0, all.1));
        local.counters.completed(op, whole.0, whole.1, Status::Ok);
    }

    /// Ends the first transfer with an error. Gives the bytes moved, which is 0.
    #[cold]
    fn fail_first(&mut self, status: Status) -> usize {
        self.end(End::Status(status));
        0
    }

    /// From here on, RDMA goes through the lane.
    #[cold]
    fn give_up(&mut self, producer: &mut Producer) {
        producer.lane.detach();
        self.target = None;
        while self.is_copying() {
            self.end(End::GivenBack);
        }
    }

    /// A write that uses up a receive ends when the target has found one, as a send does. Any other ends here.
    fn send_immediates(&mut self, producer: &mut Producer, local: &mut LocalEnd) -> bool {
        let waiting = self.immediates.len();
        while let Some((range, fragment, needs_receive)) = self.immediates.front() {
            if producer.send_immediate(fragment, needs_receive.then_some(Token::Range(*range))) {
                self.notified.extend((!needs_receive).then_some(*range));
                self.immediates.pop_front();
            } else if !producer.grow(&mut local.growth_budget) {
                break;
            }
        }
        self.immediates.len() < waiting
    }

    /// The common case of `take_outcomes` and `progress`: whole requests that have succeeded, while `take` takes them.
    /// It leaves the rest for a later poll once `take` gives `Some(false)`. False if those two have to follow.
    #[inline(always)]
    pub fn try_poll(&mut self, mut take: impl FnMut(Request) -> Option<bool>) -> bool {
        while self.ended > 0
            && let Some(&Transfer { token: Token::Whole(request), end: End::Status(Status::Ok), .. }) =
                self.queue.front()
            && let Some(takes_more) = take(request)
        {
            self.queue.drop_front();
            self.ended -= 1;
            if !takes_more {
                return self.is_idle();
            }
        }
        !self.has_work()
    }

    #[inline(always)]
    pub fn take_outcomes(&mut self, mut take: impl FnMut(Outcome)) {
        for _ in 0..std::mem::take(&mut self.ended) {
            let Transfer { token, fragment, local, end, .. } = &self.queue[0];
            let status = if let End::Status(status) = end { Some(*status) } else { None };
            match *token {
                _ if *end == End::Notifying => {}
                Token::Whole(request) if status == Some(Status::Ok) => {
                    take(Outcome::Completed { request, op: fragment.op, len: fragment.len })
                }
                Token::Whole(request) => {
                    let (request, data, local) =
                        (Some(request), Span::EMPTY.view(), Sgl::one(local.0, local.1));
                    take(Outcome::Returned { request, fragment: *fragment, status, data, local, position: 0 })
                }
                Token::Range(range) => take(Outcome::Ended { range, status, data: None }),
            }
            self.queue.drop_front();
        }
        if !self.notified.is_empty() {
            self.notified
                .drain(..)
                .for_each(|range| take(Outcome::Ended { range, status: Some(Status::Ok), data: None }));
        }
    }

    #[inline(always)]
    fn is_copying(&self) -> bool {
        self.ended < self.queue.len()
    }

    /// Whether all that was posted has landed, so that a send would overtake nothing.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        !self.is_copying() && self.immediates.is_empty()
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !(self.queue.is_empty() && self.immediates.is_empty() && self.notified.is_empty())
    }

    pub fn deadline(&self) -> Option<Instant> {
        // Immediate data that waits for room needs no deadline: the consumer wakes us.
        (!self.queue.is_empty() || !self.notified.is_empty()).then(|| clock::now() + RETRY_INTERVAL)
    }

    /// Takes its work back from a target that is helping. False while that is in the middle of a copy.
    pub fn withdraw(&mut self, producer: &Producer, local: &LocalEnd) -> bool {
        let copy = |(pos, _): &(u64, Leader)| {
            SharedCopy::new(&producer.lane, *pos, &self.queue[self.ended].fragment)
        };
        self.shared.as_ref().is_none_or(|shared| copy(shared).withdraw(Role::Leader, &local.keys))
            & self.offer.withdraw(&producer.lane, local)
    }

    /// Call after `withdraw`.
    pub fn close(&mut self, status: Status, take: impl FnMut(Outcome)) {
        while self.is_copying() {
            self.end(End::Status(status));
        }
        self.take_outcomes(take);
    }
}

/// Copies a transfer of a queue, which is `ours` and `theirs`, with those after it that have the same
/// key and pass their checks. Gives how many bytes that was to be.
fn copy_together<'a>(
    target: &RemoteQp,
    checked: &Checked,
    (queue, first): (&'a Fifo<Transfer>, usize),
    ours: Span<'a>,
    theirs: RemoteRange,
) -> (Result<(), CopyError>, usize) {
    let (mut local, mut remote) = ([ours; BATCH], [theirs; GuardedList::MAX_RANGES]);
    let (others, first) = ((first + 1..first + BATCH).map_while(|at| queue.get(at)), &queue[first].fragment);
    let (mut spans, mut ranges, mut bytes) = (1, 1, theirs.len);
    for next in others {
        let Fragment { flags, remote: at, total, offset, len, .. } = next.fragment;
        let is_alike = next.is_short(first.op) && flags.contains(first.flags & FragmentFlags::NO_AH_CHECK);
        let Some(start) = checked.reach(at, total).filter(|_| is_alike) else { break };
        let (addr, last) = (start.wrapping_add(offset as u64), &mut remote[ranges - 1]);
        // The kernel's work for each remote range outweighs a page of copying.
        if last.addr.wrapping_add(last.len as u64) == addr {
            last.len += len;
        } else if ranges < remote.len() {
            (remote[ranges], ranges) = (RemoteRange { addr, len }, ranges + 1);
        } else {
            break;
        }
        match local[spans - 1].join(next.span()) {
            Some(joined) => local[spans - 1] = joined,
            None => (local[spans], spans) = (next.span(), spans + 1),
        }
        bytes += len;
    }
    (target.copy(checked, first.op, &local[..spans], &remote[..ranges]), bytes)
}

/// Cuts a buffer where the target's aligned words begin. The kernel copies each by itself, in rising order.
fn words(buffer: Span, target_addr: u64) -> Vec<Span> {
    let (mut words, mut at) = (Vec::with_capacity(buffer.len() / 8 + 14), 0);
    while at < buffer.len() {
        let len = if buffer.len() - at >= 8 && target_addr.wrapping_add(at as u64).is_multiple_of(8) {
            8
        } else {
            1
        };
        words.push(buffer.slice(at, len));
        at += len;
    }
    words
}
