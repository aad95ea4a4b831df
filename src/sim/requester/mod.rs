//! The initiator's half of a queue pair: it sends work requests on their way and completes them.

mod backlog;
mod detour;
mod path;
mod wqe;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::counters::{Counter, Counters};
use super::faults::Injector;
use super::lane::{GROWTH_BUDGET, WORTH_CLAIMING};
use super::pd::Keys;
use super::piece::{Part, Payload, Piece};
use super::roster::Record;
use super::udp::{Buffers, Executor, Port, Room};
use super::*;
use crate::os::fork::Fd;
use crate::os::{Span, View};
use path::Path;
use wqe::{Wqe, Wqes, piece_flags};

/// The way to one peer. After a failure the next one to that peer is a different route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    index: u32,
    serial: u32,
}

/// What all paths share.
pub struct Shared {
    src: Addr,
    kind: QpType,
    device: Arc<Device>,
    wqes: Wqes,
    keys: Keys,
    growth_budget: usize,
    rnr_retry: u8,
    /// Whether an inject may leave with nothing kept of it.
    forgets: bool,
    poller: Arc<Fd>,
    record: Arc<Record>,
    port: Option<Box<Port>>,
    injector: Box<Injector>,
}

/// The buffers of the work requests. Those that it touches stay pinned while it lives.
struct Memory<'a> {
    wqes: &'a Wqes,
    keys: &'a mut Keys,
    last_pinned: Option<usize>,
    pins: Vec<Pin>,
}

impl<'a> Memory<'a> {
    fn new(wqes: &'a Wqes, keys: &'a mut Keys) -> Self {
        Self { wqes, keys, last_pinned: None, pins: Vec::new() }
    }

    #[inline]
    fn open(&mut self, index: usize) -> Result<&'a Wqe, Status> {
        let wqe = &self.wqes.slab[index];
        if wqe.local.may_have_keys() && self.last_pinned != Some(index) {
            self.pins.extend(self.keys.pin(&wqe.local, wqe.op.needs())?.into_iter().flatten());
            self.last_pinned = Some(index);
        }
        Ok(wqe)
    }
}

impl Buffers for Memory<'_> {
    #[inline]
    fn fetch(&mut self, part: Part, room: Room) -> Status {
        let fetched = self.open(part.wqe).map(|wqe| {
            let copied = wqe.copied.len().saturating_sub(part.offset).min(part.len);
            let rest = wqe.local.first().get(part.offset.saturating_sub(wqe.copied.len()), part.len - copied);
            let lent = rest.filter(|span| room.would_borrow(span.len()));
            wqe.payload()
                .gather(part.offset, room.span.slice(0, if lent.is_some() { copied } else { part.len }));
            match lent {
                Some(span) => room.lend(span),
                None => wqe.local.first().stir_after(part.offset, part.len),
            }
        });
        fetched.err().unwrap_or_default()
    }

    fn place(&mut self, part: Part, data: View) -> Status {
        self.open(part.wqe)
            .map(|wqe| {
                wqe.local.first().stir_after(part.offset, part.len);
                wqe.local.scatter(part.offset, data)
            })
            .err()
            .unwrap_or_default()
    }
}

pub struct Requester {
    shared: Shared,
    paths: Slab<Path>,
    by_dest: FxHashMap<Addr, u32>,
    last_used: u32,
    next_serial: u32,
    /// The paths that every poll looks at.
    busy: Vec<u32>,
}

impl Requester {
    pub fn new(
        kind: QpType,
        pd: &Arc<Pd>,
        counters: &Counters,
        poller: Arc<Fd>,
        record: Arc<Record>,
        port: Option<Box<Port>>,
    ) -> Self {
        let device = record.device.clone();
        let shared = Shared {
            src: Addr { gid: device.gid, qpn: counters.qpn, qkey: 0 },
            kind,
            wqes: Wqes::new(counters.clone(), device.timeline.clone()),
            keys: Keys::new(pd.clone()),
            growth_budget: GROWTH_BUDGET,
            rnr_retry: limits::RNR_FOREVER,
            forgets: false,
            injector: Box::new(Injector::new(&device)),
            device,
            poller,
            record,
            port,
        };
        Self {
            shared,
            paths: Slab::new(),
            by_dest: FxHashMap::default(),
            last_used: 0,
            next_serial: 0,
            busy: Vec::new(),
        }
    }

    pub fn configure(&mut self, qkey: u32, rnr_retry: u8) {
        (self.shared.src.qkey, self.shared.rnr_retry) = (qkey, rnr_retry);
        self.shared.port.iter_mut().for_each(|port| port.transport.addr.qkey = qkey);
        self.shared.review();
    }

    /// Gives the device's condition, if the faults have changed.
    pub fn follow_faults(&mut self) -> Option<Condition> {
        self.shared.injector.follow(&self.shared.record).inspect(|_| self.shared.review())
    }

    #[inline(always)]
    pub fn feigns_full(&mut self, needs_polling: bool) -> bool {
        !self.shared.forgets
            && self.shared.injector.feigns_full(needs_polling, &self.shared.device, self.shared.src.qpn)
    }

    pub fn note_waiting(&mut self) {
        self.shared.injector.note_poll(true);
    }

    #[inline(always)]
    pub fn port(&mut self) -> Option<&mut Port> {
        self.shared.port.as_deref_mut()
    }

    #[inline(always)]
    pub fn poll_port<S: Sink>(&mut self, target: &mut Executor<S>, sweeping: bool) -> bool {
        let Shared { port, wqes, keys, .. } = &mut self.shared;
        port.as_mut().is_some_and(|port| port.poll(target, &mut Memory::new(wqes, keys), sweeping))
    }

    /// Work requests that the adapter holds.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.shared.wqes.slab.len()
    }

    pub fn has_routes(&self) -> bool {
        !self.paths.is_empty()
    }

    /// Whether any peer has yet to take something that we accepted.
    pub fn is_delivering(&self) -> bool {
        self.paths.iter().any(|(_, path)| !path.is_idle(&self.shared))
    }

    /// Rises whenever a work request ends.
    pub fn progress(&self) -> u64 {
        self.shared.wqes.ended
    }

    #[inline(always)]
    pub fn route(&mut self, dest: Addr) -> Route {
        match self.paths.get(self.last_used as usize) {
            Some(path) if path.leads_to(dest) => path.route,
            _ => self.find_route(dest.gid, dest.qpn, dest.qkey),
        }
    }

    /// Takes the address apart, so that the caller's can stay in registers.
    #[inline(never)]
    fn find_route(&mut self, gid: Gid, qpn: u16, qkey: u32) -> Route {
        let dest = Addr { gid, qpn, qkey };
        self.last_used = match self.by_dest.get(&dest) {
            Some(index) if self.paths[*index as usize].fate.is_none() => *index,
            _ => {
                let index = self.paths.vacant_key() as u32;
                self.next_serial = self.next_serial.wrapping_add(1);
                self.paths.insert(Path::new(
                    Route { index, serial: self.next_serial },
                    dest,
                    &mut self.shared,
                ));
                self.by_dest.insert(dest, index);
                self.shared.record.add_peer(dest);
                self.watch(index);
                index
            }
        };
        self.paths[self.last_used as usize].route
    }

    pub fn is_open(&self, route: Route) -> bool {
        self.paths.get(route.index as usize).is_some_and(|path| path.route == route && path.fate.is_none())
    }

    #[inline(always)]
    pub fn next_psn(&mut self, route: Route) -> u32 {
        let psn = &mut self.paths[route.index as usize].psn;
        std::mem::replace(psn, psn.wrapping_add(1))
    }

    #[inline]
    fn watch(&mut self, index: u32) {
        if !std::mem::replace(&mut self.paths[index as usize].busy, true) {
            self.busy.push(index);
        }
    }

    /// For the lane used last. It keeps nothing of the send: should that be refused, the lane brings its bytes back.
    #[inline(always)]
    pub fn try_inject_again(
        &mut self,
        dest: Addr,
        imm: Option<u32>,
        len: usize,
        fill: impl FnOnce(u32, Span),
    ) -> bool {
        let path = self.paths.get_mut(self.last_used as usize);
        let Some(path) = path else { return false };
        if !self.shared.forgets || !path.leads_to(dest) {
            return false;
        }
        let psn = path.psn;
        let sent = path.try_send(
            WrFlags::empty(),
            imm,
            len,
            None,
            #[inline(always)]
            move |into| fill(psn, into),
        );
        if sent {
            path.psn = psn.wrapping_add(1);
            self.shared.wqes.counters.add_packets((Counter::SendWrs, 1), (Counter::SendBytes, len));
            if len >= WORTH_CLAIMING {
                // So that the next poll prepares the lane for another.
                self.watch(self.last_used);
            }
        }
        sent
    }

    #[inline(always)]
    pub fn try_inject(
        &mut self,
        dest: Addr,
        imm: Option<u32>,
        len: usize,
        wr_id: impl FnOnce(u32) -> u64,
        fill: impl Fn(u32, Span),
    ) -> bool {
        let route = self.route(dest);
        let (path, shared) = (&mut self.paths[route.index as usize], &mut self.shared);
        if !path.is_remote() {
            return self.try_inject_again(dest, imm, len, fill);
        }
        let (psn, piece) =
            (path.psn, Piece::send(piece_flags(WrFlags::empty(), imm.is_some()), imm.unwrap_or(0), len));
        let sent = shared.forgets && path.try_send_remote(piece, false, shared, |into| fill(psn, into));
        if sent {
            let wr = SendWr { imm, ..SendWr::new(wr_id(psn), Op::Send, WrFlags::INLINE, Sgl::NONE) };
            let mut wqe = Wqe { total: len, copied: vec![0; len], ..Wqe::new(&wr, route, dest, 0) };
            fill(psn, wqe.copied.as_mut_slice().into());
            shared.wqes.count_posted(&wqe);
            shared.wqes.insert(wqe);
            path.psn = psn.wrapping_add(1);
            self.watch(route.index);
        }
        sent
    }

    pub fn post(&mut self, route: Route, wr: &SendWr, events: &mut Events) {
        let (path, shared) = (&mut self.paths[route.index as usize], &mut self.shared);
        let payload = Payload { copied: wr.head, local: wr.local };
        let keys_fit = shared.keys.check(wr.local, wr.op.needs());
        let is_plain = keys_fit
            && shared.forgets
            && wr.op == Op::Send
            && payload.len() <= limits::MAX_SEND
            && shared.kind == QpType::Srd;
        let has_left = path.is_remote() && is_plain && {
            let piece =
                Piece::send(piece_flags(wr.flags, wr.imm.is_some()), wr.imm.unwrap_or(0), payload.len());
            path.try_send_remote(piece, wr.flags.contains(WrFlags::SIGNALED), shared, |into| {
                payload.gather(0, into)
            })
        };
        let mut wqe = Wqe::new(wr, route, path.dest, path.place());
        let part = Part {
            wqe: shared.wqes.slab.vacant_key(),
            offset: 0,
            len: if wr.op == Op::Probe { 0 } else { wqe.total },
        };
        shared.wqes.count_posted(&wqe);
        if !keys_fit {
            return shared.wqes.reject(wqe, Status::InvalidLkey, events);
        }
        if shared.kind == QpType::Ud {
            // A datagram is done once the adapter has it, and is dropped if it cannot be kept.
            shared.wqes.report(&wqe, events);
            wqe.flags = (wqe.flags - WrFlags::SIGNALED) | WrFlags::INLINE;
            wqe.silent = true;
            if shared.wqes.slab.len() >= limits::MAX_SQ_WR {
                return;
            }
        }
        if !shared.forgets && shared.injector.is_active() {
            wqe.keep(payload);
            shared.wqes.insert(wqe);
            path.detour(part, shared, events);
        } else if wr.op == Op::Send
            && part.len <= limits::MAX_SEND
            && path.try_send(wr.flags, wr.imm, part.len, Some(part), |into| payload.gather(0, into))
        {
            shared.wqes.insert(wqe);
        } else {
            wqe.keep(payload);
            shared.wqes.insert(wqe);
            if !has_left && !path.try_rdma(wr, part) {
                path.enqueue(part, shared, events);
            }
        }
        self.watch(route.index);
    }

    /// Completes a work request that may not even start.
    pub fn reject(&mut self, dest: Addr, wr: &SendWr, status: Status, events: &mut Events) {
        let wqe = Wqe::new(wr, Route { index: u32::MAX, serial: 0 }, dest, 0);
        self.shared.wqes.count_posted(&wqe);
        self.shared.wqes.reject(wqe, status, events);
    }

    /// Advances the paths that have work in hand. True if any moved.
    #[inline(always)]
    pub fn poll(&mut self, events: &mut Events) -> bool {
        if !self.shared.forgets {
            self.shared.injector.note_poll(false);
        }
        !self.busy.is_empty() && self.poll_busy(events, false)
    }

    /// Advances every path, and ends those that have failed.
    pub fn sweep(&mut self, events: &mut Events) -> bool {
        for (index, path) in &mut self.paths {
            path.evict();
            if !std::mem::replace(&mut path.busy, true) {
                self.busy.push(index as u32);
            }
        }
        self.poll_busy(events, true)
    }

    fn poll_busy(&mut self, events: &mut Events, sweeping: bool) -> bool {
        let mut worked = false;
        self.busy.retain(|index| {
            let path = &mut self.paths[*index as usize];
            worked |= path.advance(&mut self.shared, events);
            // A peer's last words lie in its own lane, which a sweep has just read to the end.
            if (sweeping || path.never_connected()) && path.try_end(&mut self.shared, events) {
                if self.by_dest.get(&path.dest) == Some(index) {
                    self.by_dest.remove(&path.dest);
                }
                self.paths.remove(*index as usize);
                worked = true;
                return false;
            }
            path.busy = path.has_work(&self.shared);
            path.busy
        });
        worked
    }

    /// Dooms every route. Sweeps end them, each once its peer is out of our buffers.
    pub fn flush(&mut self) {
        for (_, path) in &mut self.paths {
            path.fate.get_or_insert(Status::Flushed);
        }
    }

    pub fn socket_ready(&mut self, index: usize) {
        if let Some(path) = self.paths.get_mut(index) {
            path.socket_ready(self.shared.poller());
        }
    }

    pub fn doze(&self, asleep: bool) -> bool {
        self.paths.iter().fold(false, |changed, (_, path)| path.doze(asleep) | changed)
    }

    pub fn deadline(&self) -> Option<Instant> {
        let paths = self.busy.iter().filter_map(|index| self.paths[*index as usize].deadline());
        let port = self.shared.port.as_ref().and_then(|port| port.transport.deadline());
        paths.chain(port).chain(self.shared.injector.next_change).min()
    }
}

impl Shared {
    fn review(&mut self) {
        self.forgets = self.rnr_retry == limits::RNR_FOREVER && !self.injector.is_active();
    }

    fn poller(&self) -> BorrowedFd<'_> {
        std::os::fd::AsFd::as_fd(&*self.poller)
    }
}
