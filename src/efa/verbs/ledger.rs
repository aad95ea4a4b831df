//! A queue pair's account of its work, which turns the adapter's completions into CQ entries.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use slab::Slab;

use super::{Completion, Cq, Dispatcher, Driver, EventKind, Hold, Opcode, QueuePair, Subject, Worker};
use crate::efa::{Addr, Events, Listener, Pd, QpState, QpType, Sink, Status, Wc, WcKind};
use crate::error::Result;

/// The places in a work queue.
pub struct Depth {
    name: &'static str,
    size: usize,
    used: Arc<AtomicUsize>,
}

/// A request's place in its queue and its use of an AH, from its post until its completion is polled.
pub struct Slot {
    used: Arc<AtomicUsize>,
    _ah: Option<Hold>,
}

impl Depth {
    pub fn new(name: &'static str, size: usize) -> Self {
        Self { name, size, used: Arc::default() }
    }

    pub fn check_room(&self, count: usize) -> Result<()> {
        let (Self { name, size, .. }, used) = (self, self.used.load(Ordering::Relaxed));
        ensure!(
            used + count <= *size,
            libc::ENOMEM,
            "the {name} queue has no room for {count} more: {used} of its {size} places are taken until \
             their completions are polled"
        );
        Ok(())
    }

    pub fn take(&mut self, _ah: Option<Hold>) -> Slot {
        self.used.fetch_add(1, Ordering::Relaxed);
        Slot { used: self.used.clone(), _ah }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.used.fetch_sub(1, Ordering::Relaxed);
    }
}

pub struct Work {
    pub wr_id: u64,
    pub opcode: Opcode,
    pub slot: Slot,
}

#[derive(Default)]
pub struct Book {
    pub qpn: u16,
    /// What the adapter has, by the `wr_id` that it was given.
    started: Slab<Work>,
    /// How many of those are on the send queue.
    pub sending: usize,
    /// An event is due when there are none.
    owes_drained: bool,
    /// The state that a flush is under way for. In RESET, work ends with no completion.
    pub flushing_for: Option<QpState>,
}

pub struct Ledger {
    pub book: Mutex<Book>,
    pub send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    pub events: Arc<Dispatcher>,
    /// The queue pair is due to go to ERR.
    pub fatal: AtomicBool,
    /// It is due to go to SQE.
    pub send_error: AtomicBool,
    kind: QpType,
    pd: Weak<Pd>,
    qp: Weak<QueuePair>,
    worker: Arc<Worker>,
}

impl Ledger {
    pub fn new(driver: &Driver, qp: Weak<QueuePair>, pd: &Arc<Pd>, kind: QpType, cqs: [Arc<Cq>; 2]) -> Self {
        let [send_cq, recv_cq] = cqs;
        Self {
            book: Mutex::default(),
            send_cq,
            recv_cq,
            events: driver.events.clone(),
            fatal: AtomicBool::new(false),
            send_error: AtomicBool::new(false),
            kind,
            pd: Arc::downgrade(pd),
            qp,
            worker: driver.worker.clone(),
        }
    }

    pub fn call_worker(&self) {
        self.qp.upgrade().into_iter().for_each(|qp| self.worker.enlist(qp));
    }

    /// Sets one of the flags above, and sees to it that it is acted on.
    pub fn flag(&self, flag: &AtomicBool) {
        flag.store(true, Ordering::SeqCst);
        self.call_worker();
    }

    /// Gives the `wr_id` for the adapter.
    pub fn start(&self, work: Work) -> u64 {
        let mut book = self.book.lock();
        book.sending += usize::from(work.opcode != Opcode::Recv);
        book.started.insert(work) as u64
    }

    /// Completes a send that never reached the adapter.
    pub fn flush(&self, Work { wr_id, opcode, slot }: Work) {
        let book = self.book.lock();
        let (status, qpn, _slot) = (Status::Flushed, book.qpn, Some(slot));
        self.enter(&book, Completion { wr_id, opcode, status, len: 0, imm: None, qpn, source: None, _slot });
    }

    /// Removes its completions from the CQs.
    pub fn purge(&self) {
        let qpn = self.book.lock().qpn;
        self.send_cq.purge(qpn);
        self.recv_cq.purge(qpn);
    }

    pub fn set_owes_drained(&self, owes: bool) {
        let mut book = self.book.lock();
        book.owes_drained = owes;
        self.report_drained(&mut book);
    }

    fn report_drained(&self, book: &mut Book) {
        if book.sending == 0 && std::mem::take(&mut book.owes_drained) {
            self.events.raise(EventKind::Drained, Subject::Qp(book.qpn));
        }
    }

    fn enter(&self, book: &Book, completion: Completion) {
        match completion.opcode {
            _ if book.flushing_for == Some(QpState::Reset) => {}
            Opcode::Sent(_) => self.send_cq.push(completion),
            Opcode::Recv | Opcode::Written { .. } => self.recv_cq.push(completion),
        }
    }

    /// Call before the failure can be polled, so that whoever sees it finds the new state.
    fn note_send_status(&self, status: Status) {
        use Status::*;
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

impl Sink for &Ledger {
    fn done(&mut self, Wc { wr_id, kind, status, len, imm, peer, .. }: Wc) {
        let mut book = self.book.lock();
        let opcode = match kind {
            WcKind::Sent(op, _) => Opcode::Sent(op),
            WcKind::Recv => Opcode::Recv,
            WcKind::RecvWrite => Opcode::Written { unsolicited: false },
            WcKind::UnsolicitedWrite => Opcode::Written { unsolicited: true },
        };
        let (wr_id, _slot) = if kind == WcKind::UnsolicitedWrite {
            (0, None)
        } else {
            let Some(work) = book.started.try_remove(wr_id as usize) else { return };
            (work.wr_id, Some(work.slot))
        };
        let is_send = matches!(opcode, Opcode::Sent(_));
        // A peer answers so for each transfer that our own flush has stopped.
        let is_stopped = status == Status::RemoteAbort && book.flushing_for.is_some();
        let status = if is_stopped { Status::Flushed } else { status };
        if is_send {
            book.sending -= 1;
            self.note_send_status(status);
        }
        let source = (!is_send && status != Status::Flushed).then(|| self.source(peer));
        let len = if status.is_ok() { len } else { 0 };
        self.enter(&book, Completion { wr_id, opcode, status, len, imm, qpn: book.qpn, source, _slot });
        self.report_drained(&mut book);
    }
}

impl Listener for Ledger {
    fn notify(&self, events: &mut Events) {
        events.deliver(&mut &*self);
    }
}
