//! A completion queue that any thread may poll, and that overflows as the device's does.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::background::Background;
use super::events::{Dispatcher, EventKind, Subject};
use super::worker::AnyQp;
use crate::efa::context::Context;
use crate::efa::cq::Cq;
use crate::efa::notify::{Channel, Notifier, Owner};
use crate::efa::qp::Slot;
use crate::efa::var::Hold;
use crate::error::Result;
use crate::sim::{Addr, Op, Status};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opcode {
    Sent(Op),
    Recv,
    /// A peer's write with immediate data.
    Written {
        unsolicited: bool,
    },
}

pub struct Completion {
    pub wr_id: u64,
    pub opcode: Opcode,
    pub status: Status,
    pub len: usize,
    pub imm: Option<u32>,
    pub qpn: u16,
    /// Who sent what was received, and the number of our AH for it.
    pub source: Option<(Addr, Option<u16>)>,
    /// The request's place in its queue and its AH, which are in use until this is polled.
    pub(super) _held: Option<(Slot, Option<Hold>)>,
}

struct State {
    cq: Cq<Completion>,
    /// Once set it stays set, and nothing more is added.
    overflowed: bool,
    /// Replaced rather than changed, so that a poll can walk it with no lock held.
    qps: Arc<[Arc<dyn AnyQp>]>,
}

pub struct SharedCq {
    /// `None` once destroyed.
    state: Mutex<Option<State>>,
    notifier: Arc<Notifier>,
    has_channel: bool,
    events: Arc<Dispatcher>,
}

impl SharedCq {
    pub fn create(
        context: &Context,
        background: &Background,
        size: usize,
        channel: Option<Arc<Channel>>,
        owner: Owner,
    ) -> Result<Arc<Self>> {
        let has_channel = channel.is_some();
        let notifier = Notifier::new(channel.map_or_else(|| Channel::new(false), Ok)?, owner);
        let state = State {
            cq: Cq::create(context, size, notifier.clone())?,
            overflowed: false,
            qps: Arc::default(),
        };
        background.events.insert(Subject::Cq(owner.handle), owner, None);
        Ok(Arc::new(Self {
            state: Mutex::new(Some(state)),
            notifier,
            has_channel,
            events: background.events.clone(),
        }))
    }

    /// Takes back its unread events. Its queue pairs must be gone.
    pub fn destroy(&self) {
        let handle = self.notifier.owner.handle;
        self.events.remove(Subject::Cq(handle), handle);
        *self.state.lock() = None;
    }

    fn state(&self) -> Result<parking_lot::MappedMutexGuard<'_, State>> {
        MutexGuard::try_map(self.state.lock(), Option::as_mut)
            .map_err(|_| err!(libc::EBADF, "the CQ has been destroyed"))
    }

    /// Hands over up to `most` completions, and so frees their places in their work queues.
    pub fn poll(&self, most: usize, mut each: impl FnMut(usize, Completion) -> Result<()>) -> Result<usize> {
        let qps = Some(self.state()?).filter(|state| state.cq.len() < most).map(|state| state.qps.clone());
        qps.iter().flat_map(|qps| qps.iter()).for_each(|qp| qp.progress());
        let mut state = self.state()?;
        if state.cq.is_empty() {
            state.check()?;
        }
        let count = most.min(state.cq.len());
        std::iter::from_fn(|| state.cq.pop_if(|_| true))
            .take(count)
            .enumerate()
            .try_for_each(|(index, entry)| each(index, entry))?;
        Ok(count)
    }

    /// Asks for one event on the channel, as soon as there is anything to poll.
    pub fn arm(&self) -> Result<()> {
        ensure!(self.has_channel, libc::EINVAL, "the CQ has no channel");
        let state = self.state()?;
        self.notifier.arm();
        if !state.cq.is_empty() || state.overflowed {
            self.notifier.notify();
            return Ok(());
        }
        let qps = state.qps.clone();
        drop(state);
        qps.iter().for_each(|qp| qp.progress());
        Ok(())
    }

    /// Asks for one event, for the next completion that is added.
    pub fn arm_for_next(&self) -> Result<()> {
        let qps = self.state()?.qps.clone();
        // What has ended already would be in a device's CQ by now.
        qps.iter().for_each(|qp| qp.progress());
        self.notifier.arm();
        qps.iter().for_each(|qp| qp.progress());
        Ok(())
    }

    pub(super) fn is_armed(&self) -> bool {
        self.notifier.is_armed()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.state()?.check()
    }

    pub(super) fn push(&self, completion: Completion) {
        let Some(mut state) = self.state().ok().filter(|state| !state.overflowed) else { return };
        if !state.cq.is_full() {
            return state.cq.push(completion);
        }
        state.overflowed = true;
        log::warn!("a CQ overflowed its {} entries", state.cq.size);
        self.events.raise(EventKind::CqOverflow, Subject::Cq(self.notifier.owner.handle));
        state.qps.iter().for_each(|qp| qp.fail());
        self.notifier.notify();
    }

    /// Removes a queue pair's completions.
    pub(super) fn purge(&self, qpn: u16) {
        self.state().into_iter().for_each(|mut state| state.cq.retain(|entry| entry.qpn != qpn));
    }

    pub(super) fn set_attached(&self, qp: &Arc<dyn AnyQp>, attached: bool) {
        let Ok(mut state) = self.state() else { return };
        let others = state.qps.iter().filter(|other| !Arc::ptr_eq(other, qp));
        state.qps = others.chain(attached.then_some(qp)).cloned().collect();
    }
}

impl State {
    fn check(&self) -> Result<()> {
        ensure!(!self.overflowed, libc::EOVERFLOW, "the CQ overflowed its {} entries", self.cq.size);
        Ok(())
    }
}
