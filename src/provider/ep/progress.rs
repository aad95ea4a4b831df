//! Polling an endpoint's queue pair, and reporting the end of its operations.

use super::history::History;
use super::pending::{Operation, Pending};
use super::{Enabled, Endpoint};
use crate::efa::{FastSink, Message, Placement, Route, Sink, Status, Stream, Wc, WcKind};
use crate::provider::abi::constants::{FI_ADDR_NOTAVAIL, FI_MSG, FI_RECV, FI_SEND};
use crate::provider::abi::structs::fi_cq_tagged_entry;
use crate::provider::completion::{Bindings, Objects, RECORDED, Reporter};
use crate::provider::cq::{Completion, Failure, Reader};
use crate::provider::options::Options;
use crate::provider::rdm::Rdm;
use crate::provider::request::{UserOp, with_data};
use crate::provider::wr_id::WrId;

impl Endpoint {
    /// The common case of `progress`, for a read of CQ number `cq` while that is empty. Entries go straight to `reader`.
    /// False if `progress` has to follow.
    #[inline(always)]
    pub fn try_progress(&mut self, cq: usize, reader: &mut impl Reader) -> bool {
        let (true, Some(Enabled { qp, pending, rdm: Some(rdm) })) = (self.is_plain, &mut self.enabled) else {
            return false;
        };
        (self.history.has_polled, self.handovers_left) = (true, 0);
        qp.try_poll(&mut FastPoll { pending, rdm, bindings: &self.bindings, cq, reader })
    }

    /// Polls the queue pair, and reports what has ended. True if anything happened.
    pub fn progress(&mut self, objects: &mut Objects) -> bool {
        let Some(Enabled { qp, pending, rdm }) = &mut self.enabled else { return false };
        let mut poll = Poll {
            pending,
            rdm: rdm.as_deref_mut(),
            reporter: Reporter { objects, bindings: &self.bindings },
            options: &self.options,
            history: &mut self.history,
        };
        let worked = qp.poll(&mut poll);
        if let Some(rdm) = poll.rdm.filter(|_| worked) {
            rdm.finish(qp, &mut poll.reporter, poll.options);
        }
        if self.strict.is_some() {
            self.go_on(objects);
        }
        (self.history.has_polled, self.handovers_left) = (true, 0);
        worked
    }
}

/// An endpoint, for the length of one `try_progress`.
struct FastPoll<'a, R> {
    pending: &'a mut Pending,
    rdm: &'a mut Rdm,
    bindings: &'a Bindings,
    cq: usize,
    reader: &'a mut R,
}

impl<R: Reader> FastPoll<'_, R> {
    #[inline(always)]
    fn report(&mut self, entry: fi_cq_tagged_entry, is_wanted: bool) {
        if is_wanted {
            self.reader.put(Completion { entry, src: FI_ADDR_NOTAVAIL });
        }
    }
}

impl<R: Reader> FastSink for FastPoll<'_, R> {
    #[inline(always)]
    fn sent(&mut self, wr_id: u64) -> bool {
        let (WrId::Whole { index } | WrId::Message { index, .. }) = WrId::unpack(wr_id) else { return false };
        let (Bindings { tx_cq, watched, .. }, has_room) = (*self.bindings, self.reader.has_room());
        let is_plain =
            |user_op: &UserOp| user_op.kind & (watched | RECORDED) == 0 && tx_cq == Some(self.cq) && has_room;
        let Some(Operation { user_op, len }) = self.pending.remove_if(index, is_plain) else { return false };
        self.report(user_op.entry(len), user_op.wanted);
        true
    }

    #[inline(always)]
    fn takes_messages(&self) -> bool {
        let Bindings { rx_cq, watched, sources, .. } = *self.bindings;
        watched & FI_RECV == 0 && !sources && rx_cq == Some(self.cq) && self.reader.has_room()
    }

    #[inline(always)]
    fn takes_more(&self) -> bool {
        self.reader.has_room()
    }

    #[inline(always)]
    fn message(&mut self, message: Message, accept: impl FnOnce()) -> bool {
        let Some((entry, is_wanted)) = self.rdm.try_receive(message, accept) else { return false };
        self.report(entry, is_wanted);
        true
    }
}

/// An endpoint, for the length of one poll of its queue pair.
struct Poll<'a> {
    pending: &'a mut Pending,
    rdm: Option<&'a mut Rdm>,
    reporter: Reporter<'a>,
    options: &'a Options,
    history: &'a mut History,
}

impl Sink for Poll<'_> {
    #[inline(always)]
    fn done(&mut self, wc: Wc) {
        let (Self { pending, rdm, reporter, options, history }, failure) =
            (self, Failure::of(wc.status, wc.peer));
        let (route, id) = match wc.kind {
            WcKind::Sent(_, route) => (route, WrId::unpack(wc.wr_id)),
            WcKind::Recv => {
                history.spare_receives -= 1;
                let user_op = pending.remove(wc.wr_id as u32).user_op;
                return reporter.received(
                    with_data(user_op.entry(wc.len), wc.imm.map(u64::from)),
                    user_op.wanted,
                    Some(wc.peer),
                    failure,
                );
            }
            WcKind::RecvWrite => {
                history.spare_receives -= 1;
                return reporter.written(Some(pending.remove(wc.wr_id as u32).user_op), &wc);
            }
            WcKind::UnsolicitedWrite => {
                history.spare_receives -= 1;
                return reporter.written(None, &wc);
            }
        };
        if let WrId::Whole { index } | WrId::Message { index, .. } = id {
            let Operation { user_op, len } = pending.remove(index);
            reporter.sent(user_op, len, failure);
            if failure.is_none() {
                return;
            }
        }
        history.has_failed_send |= failure.is_some();
        // A message that failed goes on too, so that its peer is told not to wait for that sequence number.
        match rdm {
            Some(rdm) => rdm.work_done(id, route, &wc, reporter, options),
            None if id == WrId::Anonymous => {
                reporter.sent(UserOp { context: 0, kind: FI_MSG | FI_SEND, wanted: false }, wc.len, failure)
            }
            None => {}
        }
    }

    #[inline(always)]
    fn message(&mut self, message: Message) -> bool {
        let Some(rdm) = &mut self.rdm else { return true };
        rdm.packet_arrived(message, &mut self.reporter, self.options)
    }

    fn place(&mut self, start: Message, total: usize) -> Option<Placement> {
        self.rdm.as_mut()?.message_begun(&start, total, &mut self.reporter, self.options)
    }

    fn placed(&mut self, id: usize, status: Status) {
        self.rdm.iter_mut().for_each(|rdm| rdm.message_placed(id, status, &mut self.reporter, self.options));
    }

    fn aborted(&mut self, start: Message) {
        self.rdm.iter_mut().for_each(|rdm| rdm.message_aborted(&start, &mut self.reporter, self.options));
    }

    fn stream_closed(&mut self, stream: Stream) {
        self.rdm.iter_mut().for_each(|rdm| rdm.stream_closed(stream, &mut self.reporter, self.options));
    }

    fn route_failed(&mut self, route: Route, status: Status) {
        self.rdm.iter_mut().for_each(|rdm| rdm.route_failed(route, status, &mut self.reporter));
    }
}
