//! What a queue pair does in each state: holding, launching and flushing.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::completions::{Completions, Work};
use super::events::{EventKind, Subject};
use crate::efa::qp::Qp;
use crate::efa::qp_state::QpAttr;
use crate::efa::var::{Binding, Hold};
use crate::error::Result;
use crate::sim::{Addr, Op, Posted, QpState, QpType, Remote, SendWr, Sgl, Status, WrFlags};

/// A request for the send queue, which owns all that it needs to be launched later.
pub struct Request {
    pub wr_id: u64,
    pub op: Op,
    pub imm: Option<u32>,
    pub dest: Addr,
    pub remote: Remote,
    pub inline: Vec<u8>,
    pub local: Sgl,
    /// The AH, until the request has a place in the queue.
    pub ah: Option<Hold>,
    /// Each aligned 128 bytes land in order.
    pub in_order: bool,
    /// It is to end with this status, and do nothing.
    pub refusal: Option<Status>,
    /// Set if a report may need it.
    pub posted: Option<Posted>,
}

impl Request {
    pub fn new(wr_id: u64, op: Op, imm: Option<u32>) -> Self {
        let (dest, remote, inline, ah, in_order, refusal) = Default::default();
        Self { wr_id, op, imm, dest, remote, inline, local: Sgl::EMPTY, ah, in_order, refusal, posted: None }
    }
    /// The first call has to come from within the program's post.
    pub fn describe(&mut self) -> Posted {
        let Self { op, local, wr_id, inline, posted, .. } = self;
        *posted.get_or_insert_with(|| Posted {
            len: local.len() + inline.len(),
            ..Posted::work(Some(*op), local, *wr_id)
        })
    }
}

pub struct OpenQp {
    /// Whether it was created under `explore` or a replay file.
    pub explores: bool,
    pub qp: Qp,
    pub completions: Arc<Completions>,

    pub sq_psn: u32,
    /// Sends that wait for the doorbell.
    pub staged: VecDeque<(Request, Work)>,
    /// Sends that wait for RTS.
    pub held: VecDeque<(Request, Work)>,
    pub doorbell: Option<Binding>,
    /// A flush is under way, so a peer may still be copying to or from our buffers.
    pub flushing: bool,
}

impl OpenQp {
    /// Goes on with a flush, and launches the sends whose doorbell was rung. True if it launched anything.
    pub fn advance(&mut self) -> bool {
        if self.flushing {
            self.try_release();
        }
        self.answer_doorbell();
        self.launch()
    }

    pub fn check_usable(&self) -> Result<()> {
        self.qp.pd.context.check_alive()?;
        self.completions.send_cq.check().and_then(|()| self.completions.recv_cq.check())
    }

    pub fn collect(&mut self) {
        self.qp.poll(&mut &*self.completions);
    }

    pub fn park_if_armed(&mut self) -> bool {
        let armed = self.completions.send_cq.is_armed() || self.completions.recv_cq.is_armed();
        if armed {
            self.qp.park();
        }
        armed
    }

    /// Makes the moves that completions and events have called for.
    pub fn catch_up(&mut self) {
        if self.completions.fatal.swap(false, Ordering::SeqCst) && self.qp.state() != QpState::Err {
            self.flush(QpState::Err);
            self.completions.events.raise(EventKind::QpFatal, Subject::Qp(self.qp.addr().qpn));
        }
        let send_error = self.completions.send_error.swap(false, Ordering::SeqCst);
        if send_error && matches!(self.qp.state(), QpState::Rts | QpState::Sqd) {
            self.qp.force(QpState::Sqe);
            self.completions.set_owes_drained(false);
            self.flush_waiting();
        }
    }

    pub fn modify(&mut self, attr: &QpAttr) -> Result<()> {
        let from = self.qp.state();
        let to = from.check(self.qp.config.kind, attr)?;
        if matches!(to, QpState::Reset | QpState::Err) {
            self.flush(to);
            return Ok(());
        }
        self.check_usable()?;
        self.qp.modify(attr)?;
        self.sq_psn = attr.sq_psn.unwrap_or(self.sq_psn);
        match (from, to) {
            (QpState::Rts, QpState::Sqd) => {
                self.completions.set_owes_drained(attr.notify_drained.unwrap_or(true))
            }
            (QpState::Sqd, QpState::Rts) => self.completions.set_owes_drained(false),
            _ => {}
        }
        self.launch();
        Ok(())
    }

    /// Moves to RESET or ERR, and leaves to the worker what cannot be done at once.
    fn flush(&mut self, to: QpState) {
        // `completions` hears first, because the service thread may bring it the completions at once.
        self.completions.set_owes_drained(false);
        self.completions.started.lock().flushing_for = Some(to);
        self.qp.force(to);
        if !self.try_release() {
            self.completions.call_worker();
        }
    }

    /// Ends the flush, unless a peer is still copying to or from our buffers. True if it did.
    fn try_release(&mut self) -> bool {
        self.flushing = !self.qp.flush();
        self.collect();
        if self.flushing {
            return false;
        }
        self.flush_waiting();
        if self.qp.state() == QpState::Reset {
            self.sq_psn = 0;
            self.completions.purge();
            self.doorbell.iter_mut().for_each(Binding::rewind);
        }
        self.completions.started.lock().flushing_for = None;
        true
    }

    fn flush_waiting(&mut self) {
        self.doorbell.iter_mut().for_each(|doorbell| doorbell.skip(self.staged.len()));
        self.held.drain(..).chain(self.staged.drain(..)).for_each(|(_, work)| self.completions.flush(work));
    }

    pub fn answer_doorbell(&mut self) {
        if let Some(doorbell) = &mut self.doorbell {
            self.held.extend(self.staged.drain(..doorbell.take(self.staged.len())));
        }
    }

    /// Gives the adapter the sends that may start. True if there were any.
    pub fn launch(&mut self) -> bool {
        let mut any = false;
        while self.qp.state() == QpState::Rts
            && let Some((
                Request { op, imm, dest, remote, inline, local, in_order, refusal, posted, .. },
                work,
            )) = self.held.pop_front()
        {
            let id = self.completions.start(work);
            let mut flags = WrFlags::SIGNALED;
            flags.set(WrFlags::INLINE, !inline.is_empty());
            flags.set(WrFlags::IN_ORDER, in_order);
            let wr = SendWr { imm, remote, head: &inline, ..SendWr::new(id, op, flags, &local) };
            let is_offered = op == Op::Send || self.qp.pd.context.rights().contains(op.remote_right());
            match refusal.or((!is_offered).then_some(Status::UnsupportedOp)) {
                None => Posted::during(posted, || self.qp.send_queue().post_pinned(dest, &wr)),
                Some(status) => self.qp.send_queue().reject(dest, &wr, status),
            }
            if self.qp.config.kind == QpType::Ud {
                // Nothing may follow a datagram that failed.
                self.collect();
                self.catch_up();
            }
            any = true;
        }
        any
    }
}
