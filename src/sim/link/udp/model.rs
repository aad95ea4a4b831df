//! Two transports on a virtual clock and a lossy network, for tests and for fuzzing.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use super::executor::Executor;
use super::network::Network;
use super::outbox::{Run, Wire};
use super::outflow::Settled;
use super::seal::{Reject, Secret};
use super::transport::Transport;
use super::wire::{Header, MAD_SIZE, WINDOW, packet};
use crate::os::{Span, View};
use crate::sim::host::Counter;
use crate::sim::link::fragment::{Fragment, FragmentFlags, Origin, WqeRange};
use crate::sim::link::interface::{Buffers, Recipient, Room};
use crate::sim::work::{
    Addr, Gid, MAX_LARGE_SEND, MAX_PACKET, Op, Placement, QpType, Remote, Sgl, Status, Stream,
};

pub const TIMEOUT: Duration = Duration::from_secs(10);
/// The executor refuses whatever has this immediate value.
pub const REFUSED: u32 = u32::MAX;

thread_local! {
    /// Buffers for placements, which have to outlive every borrow.
    static SPARE: RefCell<Vec<Span<'static>>> = const { RefCell::new(Vec::new()) };
}

/// Each byte of a request depends on the request and on its offset.
pub fn pattern(id: usize, offset: usize, len: usize) -> Vec<u8> {
    (offset..offset + len).map(|at| (at / 251 + at + 31 * id) as u8).collect()
}

#[derive(Default)]
pub struct Recorder {
    pub packets: Vec<Vec<u8>>,
    pub drops: usize,
    pub resent: usize,
    mtu: usize,
    /// Whether packets over the MTU are to be expected, since a peer asks for them.
    fragments: bool,
}

impl Wire for Recorder {
    fn send(&mut self, _: SocketAddrV4, run: Run) {
        let segment = run.segment;
        assert!(
            (segment + 28 <= self.mtu || self.fragments)
                && run.len.div_ceil(segment) <= 64
                && run.len <= 65_507
        );
        assert_eq!(run.slices.iter().map(|slice| slice.len()).sum::<usize>(), run.len);
        run.each_packet(|packet| {
            self.packets.push(packet.slices.iter().flat_map(|slice| slice.to_vec()).collect())
        });
    }

    fn mtu(&mut self, _: SocketAddrV4) -> usize {
        self.mtu
    }

    fn count(&mut self, counter: Counter, amount: usize) {
        match counter {
            Counter::RxDrops => self.drops += amount,
            Counter::RetransPkts => self.resent += amount,
            _ => {}
        }
    }
}

/// A host's memory, as initiator or as target. A request's number travels as its remote key, or for a send as
/// its immediate value.
#[derive(Default)]
pub struct Memory {
    addr: Addr,
    /// How many bytes have moved, for each request.
    pub moved: BTreeMap<usize, usize>,
    pub corrupt: bool,
    pub streams: isize,
    /// How many placements have been given out and not ended.
    pub placements: isize,
}

impl Memory {
    fn note(&mut self, id: usize, offset: usize, data: View) -> Status {
        self.corrupt |= data.to_vec() != pattern(id, offset, data.len());
        // An empty request counts as a byte, so that a repeat shows.
        *self.moved.entry(id).or_default() += data.len().max(1);
        Status::Ok
    }
}

impl Buffers for Memory {
    fn fetch(&mut self, range: WqeRange, room: Room) -> Status {
        room.span.write(pattern(range.wqe, range.offset, range.len).as_slice().into());
        Status::Ok
    }

    fn store(&mut self, range: WqeRange, data: View) -> Status {
        self.note(range.wqe, range.offset, data)
    }
}

impl Recipient for Memory {
    fn send(&mut self, _: &Origin, fragment: &Fragment, data: View) -> Status {
        if fragment.imm == REFUSED { Status::Rnr } else { self.note(fragment.imm as usize, 0, data) }
    }

    /// Two sends in three find a receive.
    fn place_send(&mut self, _: &Origin, fragment: &Fragment, _: View) -> Option<Placement> {
        (!fragment.imm.is_multiple_of(3) && fragment.imm != REFUSED).then(|| {
            let buffer =
                SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| vec![0; MAX_LARGE_SEND].leak().into());
            self.placements += 1;
            Placement { id: fragment.imm as usize, skip: 0, sgl: Sgl::one(buffer, Sgl::UNKEYED) }
        })
    }

    fn aborted(&mut self, _: &Origin, _: &Fragment, _: View) {}

    fn placed(&mut self, placement: Placement, total: usize, status: Status) {
        if status.is_ok() {
            self.note(placement.id, 0, placement.sgl.first().view().slice(0, total));
        }
        self.placements -= 1;
        SPARE.with_borrow_mut(|spare| spare.push(placement.sgl.first()));
    }
}

impl Executor for Memory {
    fn recipient(&mut self) -> &mut impl Recipient {
        self
    }

    fn addr(&self) -> Addr {
        self.addr
    }

    fn opened(&mut self, _: &Origin) {
        self.streams += 1;
    }

    fn closed(&mut self, _: Stream) {
        self.streams -= 1;
    }

    fn write(&mut self, _: &Origin, fragment: &Fragment, data: View) -> Status {
        if fragment.imm == REFUSED {
            Status::Rnr
        } else {
            self.note(fragment.remote.rkey as usize, fragment.offset, data)
        }
    }

    fn read(&mut self, _: &Origin, fragment: &Fragment, room: Room, _: bool) -> Status {
        if fragment.imm == REFUSED {
            return Status::Rnr;
        }
        self.fetch(
            WqeRange {
                wqe: fragment.remote.rkey as usize,
                offset: fragment.offset % (1 << 40),
                len: fragment.len,
            },
            room,
        )
    }

    fn manage(&mut self, request: &[u8; MAD_SIZE]) -> Option<[u8; MAD_SIZE]> {
        Some(*request)
    }
}

pub struct Host {
    pub transport: Transport<Recorder>,
    pub executor: Memory,
    pub initiator: Memory,
    flow: Option<usize>,
    pub failed_at: Option<Instant>,
    waiting: VecDeque<(usize, Fragment)>,
    /// For each request: its frames, those that have a status, and the first failure.
    pub started: BTreeMap<usize, u32>,
    pub ended: BTreeMap<usize, (u32, Status)>,
}

impl Host {
    pub fn new(
        number: u8,
        qkey: u32,
        secret: Secret,
        mtu: usize,
        kind: QpType,
        born: (Instant, u64),
    ) -> Self {
        let ip = Ipv4Addr::new(10, 0, 0, number);
        let (addr, network) = (
            Addr { gid: Gid::routed(ip, 0), qpn: 0, qkey },
            Network { ip, first_port: 2000, secret, timeout: TIMEOUT },
        );
        Self {
            transport: Transport::new(
                network,
                addr,
                kind,
                Recorder { mtu, ..Recorder::default() },
                1 << 20,
                born,
            ),
            executor: Memory { addr, ..Memory::default() },
            initiator: Memory::default(),
            flow: None,
            failed_at: None,
            waiting: VecDeque::new(),
            started: BTreeMap::new(),
            ended: BTreeMap::new(),
        }
    }

    pub fn post(&mut self, id: usize, op: Op, total: usize, refused: bool) {
        let (imm, remote) = (if refused { REFUSED } else { id as u32 }, Remote { addr: 0, rkey: id as u32 });
        self.waiting.push_back((
            id,
            Fragment { op, flags: FragmentFlags::empty(), imm, remote, total, offset: 0, len: total },
        ));
    }

    pub fn failure(&self) -> Option<Status> {
        self.transport.outflows[self.flow?].failure
    }

    #[cfg(test)]
    pub fn is_busy(&self) -> bool {
        let flying = self.flow.is_some_and(|flow| !self.transport.outflows[flow].is_idle());
        self.failure().is_none() && (flying || !self.waiting.is_empty())
    }

    pub fn receive(&mut self, packet: &[u8], now: Instant) -> Result<(), Reject> {
        let from = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1);
        self.transport.receive(from, &mut packet.to_vec(), now, &mut self.executor, &mut self.initiator)
    }

    fn run(&mut self, peer: Addr, now: Instant) {
        if self.flow.is_none() && !self.waiting.is_empty() {
            self.flow = Some(self.transport.open(peer, now));
        }
        if let Some(flow) = self.flow {
            let outflow = &mut self.transport.outflows[flow];
            for Settled { range, status, others } in outflow.outcomes.drain(..) {
                let ended = self.ended.entry(range.wqe).or_default();
                ended.0 += 1 + others;
                ended.1.note(status);
            }
            while let Some((id, fragment)) = self.waiting.front_mut()
                && let (len, frames @ 1..) = outflow.start(fragment, *id, *id % 2 == 0)
            {
                *self.started.entry(*id).or_default() += frames;
                (fragment.offset, fragment.len) = (fragment.offset + len, fragment.len - len);
                self.waiting.pop_front_if(|(_, fragment)| fragment.len == 0);
            }
            assert!(outflow.footprint() <= 2 * WINDOW);
            self.transport.pump(flow, now, &mut self.initiator);
        }
        self.failed_at = self.failed_at.or(self.failure().map(|_| now));
        self.transport.acknowledge(now, now);
        self.transport.tidy(now, &mut self.executor);
        assert!(self.transport.inflows.iter().all(|(_, inflow)| inflow.footprint() <= WINDOW * MAX_PACKET));
    }
}

/// What the network does to packets, in percent and in microseconds.
#[derive(Clone, Debug, Default)]
pub struct Impairment {
    pub loss: u64,
    pub duplication: u64,
    pub jitter: u64,
    /// When nothing gets through, counted from the start.
    pub partition: std::ops::Range<Duration>,
}

pub struct Pair {
    pub hosts: [Host; 2],
    pub impairment: Impairment,
    pub start: Instant,
    pub now: Instant,
    /// Every packet sent, with the host that it was for.
    pub log: Vec<(usize, Vec<u8>)>,
    in_transit: BTreeMap<(Instant, u64), usize>,
    dice: SplitMix64,
}

impl Pair {
    pub fn new(secrets: [Secret; 2], mtu: usize, kind: QpType, impairment: Impairment, seed: u64) -> Self {
        let (start, mut number) = (Instant::now(), 0);
        let hosts = secrets.map(|secret| {
            number += 1;
            Host::new(number, 7, secret, mtu, kind, (start, 1))
        });
        Self {
            hosts,
            impairment,
            start,
            now: start,
            log: Vec::new(),
            in_transit: BTreeMap::new(),
            dice: SplitMix64::seed_from_u64(seed),
        }
    }

    /// Runs both hosts, and jumps to whatever happens next.
    pub fn step(&mut self) {
        for index in 0..2 {
            let peer = Addr { qkey: 7, ..self.hosts[1 - index].transport.addr };
            self.hosts[index].run(peer, self.now);
            for packet in self.hosts[index].transport.outbox.wire.packets.drain(..) {
                let Impairment { loss, duplication, jitter, partition } = &self.impairment;
                for _ in 0..1 + u64::from(self.dice.next_u64() % 100 < *duplication) {
                    if self.dice.next_u64() % 100 >= *loss && !partition.contains(&(self.now - self.start)) {
                        let at = self.now + Duration::from_micros(20 + self.dice.next_u64() % (jitter + 1));
                        self.in_transit.insert((at, self.log.len() as u64), self.log.len());
                    }
                }
                self.log.push((1 - index, packet));
            }
        }
        let timers = self.hosts.iter().filter_map(|host| host.transport.deadline());
        let next = timers.chain(self.in_transit.keys().next().map(|(at, _)| *at)).min();
        self.now = next.map_or(self.now, |next| next.max(self.now)) + Duration::from_nanos(100);
        while let Some(first) = self.in_transit.first_entry().filter(|first| first.key().0 <= self.now) {
            let (to, packet) = &self.log[first.remove()];
            let _ = self.hosts[*to].receive(packet, self.now);
        }
    }

    #[cfg(test)]
    pub fn finish(&mut self) {
        while self.hosts.iter().any(Host::is_busy) {
            assert!(self.now - self.start < 100 * TIMEOUT, "the flows never came to rest");
            self.step();
        }
    }
}

/// Feeds packets to flows that are under way, in clear text. Each has a 2-byte length before it.
pub fn fuzz(mut input: &[u8]) {
    let mut pair = Pair::new([Secret::NONE; 2], 1500, QpType::Srd, Impairment::default(), 0);
    for (id, op) in [Op::Send, Op::Write, Op::Read].into_iter().enumerate() {
        pair.hosts.iter_mut().for_each(|host| host.post(id, op, 3000, false));
    }
    while !pair.log.iter().any(|(_, packet)| packet[1] == packet::DATA) {
        pair.step();
    }
    while let Some((len, rest)) = input.split_first_chunk() {
        let (packet, rest) = rest.split_at(usize::from(u16::from_le_bytes(*len)).min(rest.len()));
        let (mut packet, host) = (packet.to_vec(), &mut pair.hosts[0]);
        host.transport.outbox.wire.fragments = true;
        // No fuzzer could guess a flow's random id, so it is filled in.
        let inflow = host.transport.inflows.iter().next().map_or(0, |(_, inflow)| inflow.id);
        let name = if packet.get(1) == Some(&packet::DATA) { inflow } else { host.transport.outflows[0].id };
        if let Some(field) =
            packet.get_mut(std::mem::offset_of!(Header, flow)..).and_then(<[u8]>::first_chunk_mut)
        {
            *field = (u64::from_le_bytes(*field) ^ name).to_le_bytes();
        }
        host.transport.outbox.flush();
        let sent = host.transport.outbox.wire.packets.len();
        let rejected = host.receive(&packet, pair.now).is_err();
        host.transport.outbox.flush();
        assert!(!rejected || host.transport.outbox.wire.packets.len() == sent);
        pair.step();
        input = rest;
    }
    for Host { transport, executor, .. } in &mut pair.hosts {
        transport.tidy(pair.now + (1 << 20) * TIMEOUT, executor);
        assert_eq!(executor.placements, 0);
    }
}
