//! What a queue pair does in each state: posting, holding, launching and flushing.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::ledger::{Depth, Ledger, Work};
use super::var::Binding;
use super::{Cq, Driver, EventKind, Hold, Opcode, Owner, Subject, Var, check_alive};
use crate::efa::*;
use crate::error::Result;

/// The sizes of the work queues.
#[derive(Clone, Copy)]
pub struct Caps {
    pub send_wr: usize,
    pub recv_wr: usize,
    pub send_sge: usize,
    pub recv_sge: usize,
}

impl Caps {
    /// What the device gives for what was asked.
    fn granted(self) -> Result<Self> {
        let (send_sge, recv_sge) = (self.send_sge.max(1), self.recv_sge.max(1));
        for (name, asked, most) in [
            ("max_send_wr", self.send_wr, limits::MAX_SQ_WR),
            ("max_send_sge", send_sge, limits::MAX_SEND_SGE),
            ("max_recv_sge", recv_sge, limits::MAX_RECV_SGE),
            ("max_recv_wr", self.recv_wr, limits::MAX_RQ_DESCRIPTORS / recv_sge),
        ] {
            ensure!(asked <= most, libc::EINVAL, "{name} is {most} at most, not {asked}");
        }
        Ok(Self { send_wr: self.send_wr.next_power_of_two(), send_sge, recv_sge, ..self })
    }
}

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
}

pub struct Snapshot {
    pub state: QpState,
    pub qkey: u32,
    pub sq_psn: u32,
    pub rnr_retry: u8,
    pub draining: bool,
}

struct Live {
    qp: Qp,
    ledger: Arc<Ledger>,
    sq: Depth,
    rq: Depth,
    sq_psn: u32,
    /// Sends that wait for the doorbell.
    staged: VecDeque<(Request, Work)>,
    /// Sends that wait for RTS.
    held: VecDeque<(Request, Work)>,
    doorbell: Option<Binding>,
    /// A peer may still be in our buffers.
    flushing: bool,
}

pub struct QueuePair {
    /// `None` once destroyed. The adapter's part ends there, on the caller's thread, whoever else
    /// still holds the rest.
    live: Mutex<Option<Live>>,
    flushed: Condvar,
    ledger: Arc<Ledger>,
    owner: Owner,
    pub kind: QpType,
    pub caps: Caps,
}

fn alive<'a>(guard: &'a mut MutexGuard<Option<Live>>) -> Result<&'a mut Live> {
    guard.as_mut().ok_or_else(|| err!(libc::EBADF, "the QP has been destroyed"))
}

impl QueuePair {
    /// `cqs` are for sends and for receives.
    pub fn create(
        driver: &Driver,
        pd: &Arc<Pd>,
        config: QpConfig,
        caps: Caps,
        cqs: [Arc<Cq>; 2],
        owner: Owner,
    ) -> Result<Arc<Self>> {
        let (kind, caps) = (config.kind, caps.granted()?);
        let this = Arc::new_cyclic(|this| {
            let ledger = Arc::new(Ledger::new(driver, this.clone(), pd, kind, cqs));
            Self { live: Mutex::new(None), flushed: Condvar::new(), ledger, owner, kind, caps }
        });
        let qp = Qp::create(pd, config, this.ledger.clone())?;
        this.ledger.book.lock().qpn = qp.addr().qpn;
        *this.live.lock() = Some(Live {
            qp,
            ledger: this.ledger.clone(),
            sq: Depth::new("send", caps.send_wr),
            rq: Depth::new("receive", caps.recv_wr),
            sq_psn: 0,
            staged: VecDeque::new(),
            held: VecDeque::new(),
            doorbell: None,
            flushing: false,
        });
        driver.events.insert(Subject::Qp(this.number()), owner, Some(this.clone()));
        this.set_attached(true);
        // Asked last: from here on, an overflow or a fatal error finds this queue pair too.
        this.with(|live| live.check_usable()).inspect_err(|_| this.destroy())?;
        Ok(this)
    }

    /// Returns when no handler runs for it, and no buffer of its work is touched any more.
    pub fn destroy(self: &Arc<Self>) {
        self.ledger.events.remove(Subject::Qp(self.number()), self.owner.handle);
        let mut guard = self.live.lock();
        let _ = self.modify_locked(&mut guard, &QpAttr { state: Some(QpState::Reset), ..QpAttr::default() });
        self.set_attached(false);
        *guard = None;
    }

    fn set_attached(self: &Arc<Self>, attached: bool) {
        self.ledger.send_cq.set_attached(self, attached);
        self.ledger.recv_cq.set_attached(self, attached);
    }

    pub fn number(&self) -> u16 {
        self.ledger.book.lock().qpn
    }

    fn with<T>(&self, call: impl FnOnce(&mut Live) -> Result<T>) -> Result<T> {
        let mut guard = self.live.lock();
        let live = alive(&mut guard)?;
        live.catch_up();
        call(live)
    }

    pub fn query(&self) -> Result<Snapshot> {
        self.with(|Live { qp, ledger, sq_psn, .. }| {
            let (state, qkey, rnr_retry) = (qp.state(), qp.addr().qkey, qp.rnr_retry());
            let draining = state == QpState::Sqd && ledger.book.lock().sending > 0;
            Ok(Snapshot { state, qkey, sq_psn: *sq_psn, rnr_retry, draining })
        })
    }

    /// A move to RESET or ERR returns when the flush is complete.
    pub fn modify(&self, attr: &QpAttr) -> Result<()> {
        self.modify_locked(&mut self.live.lock(), attr)
    }

    fn modify_locked(&self, guard: &mut MutexGuard<Option<Live>>, attr: &QpAttr) -> Result<()> {
        let is_flushing = |live: &mut Option<Live>| live.as_ref().is_some_and(|live| live.flushing);
        alive(guard)?.catch_up();
        self.flushed.wait_while(guard, is_flushing);
        alive(guard)?.modify(attr)?;
        self.flushed.wait_while(guard, is_flushing);
        Ok(())
    }

    /// All of them or none. With `stage`, they wait for the doorbell.
    pub fn post_send(&self, requests: Vec<Request>, stage: bool) -> Result<()> {
        self.with(|live| {
            let state = live.qp.state();
            let takes_sends = matches!(state, QpState::Rts | QpState::Sqd);
            ensure!(takes_sends, libc::EINVAL, "a QP takes sends in RTS and SQD, and this one is in {state}");
            ensure!(!stage || live.doorbell.is_some(), libc::EINVAL, "the QP has no doorbell page bound");
            live.sq.check_room(requests.len())?;
            // A ring that came before this call is not for its requests.
            live.answer_doorbell();
            for mut request in requests {
                let (wr_id, opcode) = (request.wr_id, Opcode::Sent(request.op));
                let work = Work { wr_id, opcode, slot: live.sq.take(request.ah.take()) };
                if stage { &mut live.staged } else { &mut live.held }.push_back((request, work));
            }
            if stage {
                live.ledger.call_worker();
            }
            live.launch();
            live.park_if_armed();
            Ok(())
        })
    }

    /// All of them or none.
    pub fn post_recv(&self, requests: &[(u64, Sgl)]) -> Result<()> {
        self.with(|live| {
            let state = live.qp.state();
            let takes_receives = !matches!(state, QpState::Reset | QpState::Err);
            ensure!(takes_receives, libc::EINVAL, "a QP in {state} takes no receives");
            live.rq.check_room(requests.len())?;
            for (wr_id, sgl) in requests {
                let id =
                    live.ledger.start(Work { wr_id: *wr_id, opcode: Opcode::Recv, slot: live.rq.take(None) });
                live.qp.engine().post_recv(id, sgl);
            }
            live.park_if_armed();
            Ok(())
        })
    }

    pub fn bind(&self, var: &Var, hold: Hold) -> Result<()> {
        self.with(|live| {
            ensure!(live.doorbell.is_none(), libc::EBUSY, "the QP has a doorbell page already");
            live.doorbell = Some(var.bind(hold)?);
            Ok(())
        })
    }

    pub fn unbind(&self) -> Result<()> {
        self.with(|live| {
            live.answer_doorbell();
            live.launch();
            ensure!(live.staged.is_empty(), libc::EBUSY, "staged requests still wait for the doorbell");
            live.doorbell
                .take()
                .map(drop)
                .ok_or_else(|| err!(libc::EINVAL, "the QP has no doorbell page bound"))
        })
    }

    /// Moves it to ERR soon, with an event. Any lock may be held.
    pub(super) fn condemn(&self) {
        self.ledger.flag(&self.ledger.fatal);
    }

    /// Waits for the call that is at work on it.
    pub(super) fn outwait(&self) {
        drop(self.live.lock());
    }

    /// For a program that polls or arms one of its CQs.
    pub(super) fn progress(&self) {
        let _ = self.with(|live| {
            self.advance(live);
            if !live.park_if_armed() {
                live.collect();
            }
            Ok(())
        });
    }

    /// For the worker, which it never keeps waiting. True if it must come again.
    pub(super) fn tend(&self) -> bool {
        let Some(mut guard) = self.live.try_lock() else { return true };
        let Some(live) = guard.as_mut() else { return false };
        live.catch_up();
        if self.advance(live) {
            // The program may be asleep.
            live.qp.park();
        }
        live.flushing || !live.staged.is_empty()
    }

    /// True if it launched anything.
    fn advance(&self, live: &mut Live) -> bool {
        if live.flushing && live.try_release() {
            self.flushed.notify_all();
        }
        live.answer_doorbell();
        live.launch()
    }
}

impl Live {
    fn check_usable(&self) -> Result<()> {
        check_alive(&self.qp.pd.context.device)?;
        self.ledger.send_cq.check().and_then(|()| self.ledger.recv_cq.check())
    }

    fn collect(&mut self) {
        self.qp.poll(&mut &*self.ledger);
    }

    fn park_if_armed(&mut self) -> bool {
        let armed = self.ledger.send_cq.is_armed() || self.ledger.recv_cq.is_armed();
        if armed {
            self.qp.park();
        }
        armed
    }

    /// Makes the moves that completions and events have called for.
    fn catch_up(&mut self) {
        if self.ledger.fatal.swap(false, Ordering::SeqCst) && self.qp.state() != QpState::Err {
            self.qp.force(QpState::Err);
            self.begin_flush();
            self.ledger.events.raise(EventKind::QpFatal, Subject::Qp(self.qp.addr().qpn));
        }
        let send_error = self.ledger.send_error.swap(false, Ordering::SeqCst);
        if send_error && matches!(self.qp.state(), QpState::Rts | QpState::Sqd) {
            self.qp.force(QpState::Sqe);
            self.ledger.set_owes_drained(false);
            self.flush_waiting();
        }
    }

    fn modify(&mut self, attr: &QpAttr) -> Result<()> {
        let from = self.qp.state();
        let to = from.check(self.qp.kind, attr)?;
        let flushes = matches!(to, QpState::Reset | QpState::Err);
        if !flushes {
            self.check_usable()?;
        }
        // What was rung before the move has started.
        self.answer_doorbell();
        if !flushes && self.launch() && self.qp.state() != from {
            return self.modify(attr);
        }
        self.qp.modify(attr)?;
        self.sq_psn = if to == QpState::Reset { 0 } else { attr.sq_psn.unwrap_or(self.sq_psn) };
        match (from, to) {
            _ if flushes => self.begin_flush(),
            (QpState::Rts, QpState::Sqd) => self.ledger.set_owes_drained(attr.notify_drained.unwrap_or(true)),
            (QpState::Sqd, QpState::Rts) => self.ledger.set_owes_drained(false),
            _ => {}
        }
        self.launch();
        Ok(())
    }

    fn begin_flush(&mut self) {
        self.ledger.set_owes_drained(false);
        self.ledger.book.lock().discarding = self.qp.state() == QpState::Reset;
        if !self.try_release() {
            self.ledger.call_worker();
        }
    }

    /// Ends the flush, unless a peer is still in our buffers. True if it did.
    fn try_release(&mut self) -> bool {
        self.qp.engine().flush();
        self.collect();
        self.flushing = !self.qp.engine().is_flushed();
        if self.flushing {
            return false;
        }
        // The service thread may have ended the last of it since.
        self.collect();
        self.flush_waiting();
        if self.qp.state() == QpState::Reset {
            self.ledger.send_cq.purge(self.qp.addr().qpn);
            self.ledger.recv_cq.purge(self.qp.addr().qpn);
            self.doorbell.iter_mut().for_each(Binding::rewind);
        }
        self.ledger.book.lock().discarding = false;
        true
    }

    fn flush_waiting(&mut self) {
        self.doorbell.iter_mut().for_each(|doorbell| doorbell.skip(self.staged.len()));
        self.held.drain(..).chain(self.staged.drain(..)).for_each(|(_, work)| self.ledger.flush(work));
    }

    fn answer_doorbell(&mut self) {
        if let Some(doorbell) = &mut self.doorbell {
            self.held.extend(self.staged.drain(..doorbell.take(self.staged.len())));
        }
    }

    /// Gives the adapter the sends that may start. True if there were any.
    fn launch(&mut self) -> bool {
        let mut any = false;
        while self.qp.state() == QpState::Rts
            && let Some((Request { op, imm, dest, remote, inline, local, .. }, work)) = self.held.pop_front()
        {
            let id = self.ledger.start(work);
            let wr = SendWr { imm, remote, head: &inline, ..SendWr::new(id, op, WrFlags::SIGNALED, &local) };
            let needs = if op == Op::Read { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
            if op == Op::Send || self.qp.pd.context.rights().contains(needs) {
                self.qp.post_send(dest, &wr);
            } else {
                self.qp.engine().reject(dest, &wr, Status::UnsupportedOp);
            }
            if self.qp.kind == QpType::Ud {
                // Nothing may follow a datagram that failed.
                self.collect();
                self.catch_up();
            }
            any = true;
        }
        any
    }
}
