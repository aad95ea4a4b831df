//! Completion queues, and the channels that tell a sleeping program of them.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::ledger::Slot;
use super::{Dispatcher, Driver, EventKind, Owner, QueuePair, Subject, take_within};
use crate::efa::{Addr, Op, Status, limits};
use crate::error::Result;
use crate::os::Signal;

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
    pub(super) _slot: Option<Slot>,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Completion>,
    armed: bool,
    /// For good: nothing more is added.
    overflowed: bool,
    /// Replaced rather than changed, so that a poll can walk it with no lock held.
    qps: Arc<[Arc<QueuePair>]>,
}

pub struct Cq {
    state: Mutex<State>,
    size: usize,
    owner: Owner,
    channel: Option<Arc<Channel>>,
    events: Arc<Dispatcher>,
}

impl Cq {
    pub fn create(
        driver: &Driver,
        size: usize,
        channel: Option<Arc<Channel>>,
        owner: Owner,
    ) -> Result<Arc<Self>> {
        let most = limits::MAX_CQE;
        ensure!((1..=most).contains(&size), libc::EINVAL, "a CQ holds 1 to {most} entries, not {size}");
        driver.events.insert(Subject::Cq(owner.handle), owner, None);
        Ok(Arc::new(Self { state: Mutex::default(), size, owner, channel, events: driver.events.clone() }))
    }

    /// Takes back its unread events. Its queue pairs must be gone.
    pub fn destroy(&self) {
        self.events.remove(Subject::Cq(self.owner.handle), self.owner.handle);
        if let Some(channel) = &self.channel {
            channel.change(|fired| fired.retain(|owner| owner.handle != self.owner.handle));
        }
    }

    /// Hands over up to `most` completions, and so frees their places in their work queues.
    pub fn poll(&self, most: usize, mut each: impl FnMut(usize, Completion) -> Result<()>) -> Result<usize> {
        let mut state = self.state.lock();
        if state.entries.len() < most {
            let qps = state.qps.clone();
            parking_lot::MutexGuard::unlocked(&mut state, || qps.iter().for_each(|qp| qp.progress()));
        }
        if state.entries.is_empty() {
            self.check_state(&state)?;
        }
        let count = most.min(state.entries.len());
        state.entries.drain(..count).enumerate().try_for_each(|(index, entry)| each(index, entry))?;
        Ok(count)
    }

    /// Asks for one event on the channel, as soon as there is anything to poll.
    pub fn arm(&self) -> Result<()> {
        ensure!(self.channel.is_some(), libc::EINVAL, "the CQ has no channel");
        let mut state = self.state.lock();
        state.armed = true;
        if !state.entries.is_empty() || state.overflowed {
            self.fire(&mut state);
            return Ok(());
        }
        let qps = state.qps.clone();
        drop(state);
        qps.iter().for_each(|qp| qp.progress());
        Ok(())
    }

    pub(super) fn is_armed(&self) -> bool {
        self.channel.is_some() && self.state.lock().armed
    }

    pub(super) fn check(&self) -> Result<()> {
        self.check_state(&self.state.lock())
    }

    fn check_state(&self, state: &State) -> Result<()> {
        ensure!(!state.overflowed, libc::EOVERFLOW, "the CQ overflowed its {} entries", self.size);
        Ok(())
    }

    pub(super) fn push(&self, completion: Completion) {
        let mut state = self.state.lock();
        if state.overflowed {
            return;
        }
        if state.entries.len() < self.size {
            state.entries.push_back(completion);
        } else {
            state.overflowed = true;
            log::warn!("a CQ overflowed its {} entries", self.size);
            self.events.raise(EventKind::CqOverflow, Subject::Cq(self.owner.handle));
            state.qps.iter().for_each(|qp| qp.condemn());
        }
        self.fire(&mut state);
    }

    fn fire(&self, state: &mut State) {
        let (true, Some(channel)) = (std::mem::take(&mut state.armed), &self.channel) else { return };
        channel.change(|fired| {
            if fired.iter().all(|owner| owner.handle != self.owner.handle) {
                fired.push_back(self.owner);
            }
        });
    }

    /// Removes a queue pair's completions.
    pub(super) fn purge(&self, qpn: u16) {
        self.state.lock().entries.retain(|entry| entry.qpn != qpn);
    }

    pub(super) fn set_attached(&self, qp: &Arc<QueuePair>, attached: bool) {
        let qps = &mut self.state.lock().qps;
        let others = qps.iter().filter(|other| !Arc::ptr_eq(other, qp));
        *qps = others.chain(attached.then_some(qp)).cloned().collect();
    }
}

pub struct Channel {
    /// The CQs whose events are unread, each once.
    fired: Mutex<VecDeque<Owner>>,
    ready: Signal,
}

impl Channel {
    pub fn new() -> Result<Self> {
        Ok(Self { fired: Mutex::default(), ready: Signal::new()? })
    }

    pub fn take(&self, timeout: Option<Duration>) -> Result<Owner> {
        take_within(&self.ready, timeout, || self.change(VecDeque::pop_front))
    }

    fn change<T>(&self, change: impl FnOnce(&mut VecDeque<Owner>) -> T) -> T {
        let mut fired = self.fired.lock();
        let result = change(&mut fired);
        if fired.is_empty() {
            self.ready.clear()
        } else {
            self.ready.raise()
        }
        result
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}
