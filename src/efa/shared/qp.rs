//! A queue pair, as the program, its CQs and the worker call it.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::background::Background;
use super::completions::{Completions, Work};
use super::cq::{Opcode, SharedCq};
use super::events::Subject;
use super::states::{OpenQp, Request};
use super::worker::AnyQp;
use crate::efa::notify::Owner;
use crate::efa::pd::Pd;
use crate::efa::qp::{Caps, Qp, WorkQueue};
use crate::efa::qp_state::QpAttr;
use crate::efa::var::{Hold, Var};
use crate::error::Result;
use crate::sim::{Kinds, Posted, QpConfig, QpState, QpType, Sgl};

pub struct Snapshot {
    pub state: QpState,
    pub qkey: u32,
    pub sq_psn: u32,
    pub rnr_retry: u8,
    pub draining: bool,
}

pub struct SharedQp {
    /// `None` once destroyed. So the adapter's queue pair ends on the destroying thread, whoever else still
    /// holds this object.
    state: Mutex<Option<OpenQp>>,
    flushed: Condvar,
    completions: Arc<Completions>,
    owner: Owner,
    pub kind: QpType,
    pub caps: Caps,
}

fn alive<'a>(guard: &'a mut MutexGuard<Option<OpenQp>>) -> Result<&'a mut OpenQp> {
    guard.as_mut().ok_or_else(|| err!(libc::EBADF, "the QP has been destroyed"))
}

fn check_room(queue: &WorkQueue, name: &str, count: usize) -> Result<()> {
    let (used, size) = (queue.used(), queue.size);
    ensure!(
        queue.has_room(count),
        libc::ENOMEM,
        "the {name} queue has no room for {count} more: {used} of its {size} places are taken until \
         their completions are polled"
    );
    Ok(())
}

impl SharedQp {
    /// `cqs` are for sends and for receives.
    pub fn create(
        background: &Background,
        pd: &Arc<Pd>,
        config: QpConfig,
        caps: Caps,
        cqs: [Arc<SharedCq>; 2],
        owner: Owner,
    ) -> Result<Arc<Self>> {
        let (kind, caps) = (config.kind, caps.actual(&pd.context.profile)?);
        let this = Arc::new_cyclic(|this: &Weak<Self>| {
            let completions = Arc::new(Completions::new(background, this.clone(), pd, kind, cqs));
            Self { state: Mutex::new(None), flushed: Condvar::new(), completions, owner, kind, caps }
        });
        let qp = Qp::with_listener(pd, config, caps, this.completions.clone())?;
        this.completions.started.lock().qpn = qp.addr().qpn;
        *this.state.lock() = Some(OpenQp {
            explores: pd.context.explores(),
            qp,
            completions: this.completions.clone(),

            sq_psn: 0,
            staged: VecDeque::new(),
            held: VecDeque::new(),
            doorbell: None,
            flushing: false,
        });
        background.events.insert(Subject::Qp(this.number()), owner, Some(this.clone()));
        this.set_attached(true);
        // Asked last: from here on, an overflow or a fatal error finds this queue pair too.
        this.with(|open| open.check_usable()).inspect_err(|_| this.destroy())?;
        Ok(this)
    }

    /// Returns when no handler runs for it, and no buffer of its work is touched any more.
    pub fn destroy(self: &Arc<Self>) {
        self.completions.events.remove(Subject::Qp(self.number()), self.owner.handle);
        let mut guard = self.state.lock();
        if let Some(open) = guard.as_mut() {
            open.advance();
            open.qp.finish_sending();
        }
        let _ = self.modify_locked(&mut guard, &QpAttr { state: Some(QpState::Reset), ..QpAttr::default() });
        // A fatal error during the wait would have turned the move into one to ERR.
        self.completions.purge();
        self.set_attached(false);
        *guard = None;
    }

    fn set_attached(self: &Arc<Self>, attached: bool) {
        let this: Arc<dyn AnyQp> = self.clone();
        self.completions.send_cq.set_attached(&this, attached);
        self.completions.recv_cq.set_attached(&this, attached);
    }

    pub fn number(&self) -> u16 {
        self.completions.started.lock().qpn
    }

    fn with<T>(&self, call: impl FnOnce(&mut OpenQp) -> Result<T>) -> Result<T> {
        let mut guard = self.state.lock();
        let open = alive(&mut guard)?;
        open.catch_up();
        call(open)
    }

    pub fn query(&self) -> Result<Snapshot> {
        self.with(|OpenQp { qp, completions, sq_psn, .. }| {
            let (state, qkey, rnr_retry) = (qp.state(), qp.addr().qkey, qp.rnr_retry());
            let draining = state == QpState::Sqd && completions.started.lock().sending > 0;
            Ok(Snapshot { state, qkey, sq_psn: *sq_psn, rnr_retry, draining })
        })
    }

    /// A move to RESET or ERR returns when the flush is complete.
    pub fn modify(&self, attr: &QpAttr) -> Result<()> {
        self.modify_locked(&mut self.state.lock(), attr)
    }

    fn modify_locked(&self, guard: &mut MutexGuard<Option<OpenQp>>, attr: &QpAttr) -> Result<()> {
        let is_flushing = |open: &mut Option<OpenQp>| open.as_ref().is_some_and(|open| open.flushing);
        alive(guard)?.catch_up();
        // Sends whose doorbell was rung before the move count as started.
        alive(guard)?.advance();
        self.flushed.wait_while(guard, is_flushing);
        alive(guard)?.modify(attr)?;
        self.flushed.wait_while(guard, is_flushing);
        Ok(())
    }

    /// All of them or none. With `stage`, they wait for the doorbell.
    pub fn post_send(&self, requests: Vec<Request>, stage: bool) -> Result<()> {
        self.with(|open| {
            let state = open.qp.state();
            let takes_sends = matches!(state, QpState::Rts | QpState::Sqd);
            ensure!(takes_sends, libc::EINVAL, "a QP takes sends in RTS and SQD, and this one is in {state}");
            ensure!(!stage || open.doorbell.is_some(), libc::EINVAL, "the QP has no doorbell page bound");
            check_room(&open.qp.sq, "send", requests.len())?;
            // A doorbell ring from before this call must not launch this call's requests.
            open.answer_doorbell();
            for mut request in requests {
                open.explores.then(|| request.describe());
                let (wr_id, opcode) = (request.wr_id, Opcode::Sent(request.op));
                let work = Work { wr_id, opcode, held: (open.qp.sq.take(), request.ah.take()) };
                if stage { &mut open.staged } else { &mut open.held }.push_back((request, work));
            }
            if stage {
                open.completions.call_worker();
            }
            open.launch();
            open.park_if_armed();
            Ok(())
        })
    }

    /// All of them or none.
    pub fn post_recv(&self, requests: &[(u64, Sgl)]) -> Result<()> {
        self.with(|open| {
            let state = open.qp.state();
            let takes_receives = !matches!(state, QpState::Reset | QpState::Err);
            ensure!(takes_receives, libc::EINVAL, "a QP in {state} takes no receives");
            check_room(&open.qp.rq, "receive", requests.len())?;
            for (wr_id, sgl) in requests {
                if open.explores {
                    open.qp.explore_receive(
                        Kinds::empty(),
                        &Posted::current().unwrap_or_else(|| Posted::work(None, sgl, *wr_id)),
                    );
                }
                let id = open.completions.start(Work {
                    wr_id: *wr_id,
                    opcode: Opcode::Recv,
                    held: (open.qp.rq.take(), None),
                });
                open.qp.post_recv(id, sgl);
            }
            open.park_if_armed();
            Ok(())
        })
    }

    pub fn bind(&self, var: &Var, hold: Hold) -> Result<()> {
        self.with(|open| {
            ensure!(open.doorbell.is_none(), libc::EBUSY, "the QP has a doorbell page already");
            open.doorbell = Some(var.bind(hold)?);
            Ok(())
        })
    }

    pub fn unbind(&self) -> Result<()> {
        self.with(|open| {
            open.advance();
            ensure!(open.staged.is_empty(), libc::EBUSY, "staged requests still wait for the doorbell");
            open.doorbell
                .take()
                .map(drop)
                .ok_or_else(|| err!(libc::EINVAL, "the QP has no doorbell page bound"))
        })
    }
}

impl AnyQp for SharedQp {
    fn fail(&self) {
        self.completions.flag(&self.completions.fatal);
    }

    fn progress(&self) {
        let _ = self.with(|open| {
            open.advance();
            if !open.park_if_armed() {
                open.collect();
            }
            Ok(())
        });
    }

    fn service(&self) -> bool {
        let Some(mut guard) = self.state.try_lock() else { return true };
        let Some(open) = guard.as_mut() else { return false };
        open.catch_up();
        if open.advance() {
            // The program may be asleep.
            open.qp.park();
        }
        if !open.flushing {
            self.flushed.notify_all();
        }
        open.flushing || !open.staged.is_empty()
    }
}
