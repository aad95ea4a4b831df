//! A queue pair, as the program, its CQs and the worker call it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::ledger::{Depth, Ledger, Work};
use super::live::Live;
use super::{Cq, Driver, Hold, Opcode, Owner, Subject, Var};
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
        // A fatal error during the wait would have turned the move into one to ERR.
        self.ledger.purge();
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
        // What was rung before the move counts as started.
        alive(guard)?.advance();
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
            live.advance();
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
            live.advance();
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
        if live.advance() {
            // The program may be asleep.
            live.qp.park();
        }
        if !live.flushing {
            self.flushed.notify_all();
        }
        live.flushing || !live.staged.is_empty()
    }
}
