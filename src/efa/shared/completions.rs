//! Turning the adapter's completions into the entries of a shared queue pair's CQs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use slab::Slab;

use super::background::Background;
use super::cq::{Completion, Opcode, SharedCq};
use super::events::{Dispatcher, EventKind, Subject};
use super::worker::{AnyQp, Worker};
use crate::efa::pd::Pd;
use crate::efa::qp::Slot;
use crate::efa::var::Hold;
use crate::sim::{Addr, Events, Listener, QpState, QpType, Sink, Status, Wc, WcKind};

/// A request, from its post until it completes.
pub struct Work {
    pub wr_id: u64,
    pub opcode: Opcode,
    /// Its place in its queue, and its AH.
    pub held: (Slot, Option<Hold>),
}

#[derive(Default)]
pub struct Started {
    pub qpn: u16,
    /// The requests that the adapter has, by the `wr_id` that it was given.
    work: Slab<Work>,
    /// How many of `work` are on the send queue.
    pub sending: usize,
    /// The SQ-drained event is to be raised when `sending` reaches 0.
    owes_drained: bool,
    /// The state that a flush is under way for. In RESET, work ends with no completion.
    pub flushing_for: Option<QpState>,
}

pub struct Completions {
    pub started: Mutex<Started>,
    pub send_cq: Arc<SharedCq>,
    pub recv_cq: Arc<SharedCq>,
    pub events: Arc<Dispatcher>,
    /// The queue pair is due to go to ERR.
    pub fatal: AtomicBool,
    /// The queue pair is due to go to SQE.
    pub send_error: AtomicBool,
    kind: QpType,
    pd: Weak<Pd>,
    qp: Weak<dyn AnyQp>,
    worker: Arc<Worker>,
}

impl Completions {
    pub fn new(
        background: &Background,
        qp: Weak<dyn AnyQp>,
        pd: &Arc<Pd>,
        kind: QpType,
        cqs: [Arc<SharedCq>; 2],
    ) -> Self {
        let [send_cq, recv_cq] = cqs;
        Self {
            started: Mutex::default(),
            send_cq,
            recv_cq,
            events: background.events.clone(),
            fatal: AtomicBool::new(false),
            send_error: AtomicBool::new(false),
            kind,
            pd: Arc::downgrade(pd),
            qp,
            worker: background.worker.clone(),
        }
    }

    pub fn call_worker(&self) {
        self.qp.upgrade().into_iter().for_each(|qp| self.worker.add(qp));
    }

    /// Sets one of the flags above, and sees to it that it is acted on.
    pub fn flag(&self, flag: &AtomicBool) {
        flag.store(true, Ordering::SeqCst);
        self.call_worker();
    }

    /// Gives the `wr_id` for the adapter.
    pub fn start(&self, work: Work) -> u64 {
        let mut started = self.started.lock();
        started.sending += usize::from(work.opcode != Opcode::Recv);
        started.work.insert(work) as u64
    }

    /// Completes a send that never reached the adapter.
    pub fn flush(&self, Work { wr_id, opcode, held }: Work) {
        let started = self.started.lock();
        let (status, qpn, _held) = (Status::Flushed, started.qpn, Some(held));
        self.enter(
            &started,
            Completion { wr_id, opcode, status, len: 0, imm: None, qpn, source: None, _held },
        );
    }

    /// Removes its completions from the CQs.
    pub fn purge(&self) {
        let qpn = self.started.lock().qpn;
        self.send_cq.purge(qpn);
        self.recv_cq.purge(qpn);
    }

    pub fn set_owes_drained(&self, owes: bool) {
        let mut started = self.started.lock();
        started.owes_drained = owes;
        self.report_drained(&mut started);
    }

    fn report_drained(&self, started: &mut Started) {
        if started.sending == 0 && std::mem::take(&mut started.owes_drained) {
            self.events.raise(EventKind::Drained, Subject::Qp(started.qpn));
        }
    }

    fn enter(&self, started: &Started, completion: Completion) {
        match completion.opcode {
            _ if started.flushing_for == Some(QpState::Reset) => {}
            Opcode::Sent(_) => self.send_cq.push(completion),
            Opcode::Recv | Opcode::Written { .. } => self.recv_cq.push(completion),
        }
    }

    /// Call before the failure can be polled, so that whoever sees it finds the new state.
    fn note_send_status(&self, status: Status) {
        use Status::{InvalidAh, InvalidLkey, LocalBadLength, QpInternalError, UnsupportedOp};
        match (status, self.kind) {
            (QpInternalError, _) => self.flag(&self.fatal),
            (UnsupportedOp | InvalidAh | InvalidLkey | LocalBadLength, QpType::Ud) => {
                self.flag(&self.send_error)
            }
            _ => {}
        }
    }

    fn source(&self, peer: Addr) -> (Addr, Option<u16>) {
        (peer, self.pd.upgrade().and_then(|pd| pd.ahn(peer.gid)))
    }
}

impl Sink for &Completions {
    fn done(&mut self, Wc { wr_id, kind, status, len, imm, peer, .. }: Wc) {
        let mut started = self.started.lock();
        let opcode = match kind {
            WcKind::Sent(op, _) => Opcode::Sent(op),
            WcKind::Recv => Opcode::Recv,
            WcKind::RecvWrite => Opcode::Written { unsolicited: false },
            WcKind::UnsolicitedWrite => Opcode::Written { unsolicited: true },
        };
        let (wr_id, _held) = if kind == WcKind::UnsolicitedWrite {
            (0, None)
        } else {
            let Some(work) = started.work.try_remove(wr_id as usize) else { return };
            (work.wr_id, Some(work.held))
        };
        let is_send = matches!(opcode, Opcode::Sent(_));
        // This is a peer's answer to each transfer that our own flush has stopped.
        let is_stopped = status == Status::RemoteAbort && started.flushing_for.is_some();
        let status = if is_stopped { Status::Flushed } else { status };
        if is_send {
            started.sending -= 1;
            self.note_send_status(status);
        }
        let source = (!is_send && status != Status::Flushed).then(|| self.source(peer));
        let len = if status.is_ok() { len } else { 0 };
        self.enter(&started, Completion { wr_id, opcode, status, len, imm, qpn: started.qpn, source, _held });
        self.report_drained(&mut started);
    }
}

impl Listener for Completions {
    fn notify(&self, events: &mut Events) {
        events.deliver(&mut &*self);
    }
}
