//! A queue pair's flows: how they begin and end, and which one a packet is for.
//!
//! Call `receive` for each packet and then `acknowledge`; `start` fragments on a flow and `pump` it;
//! and come back for `pump` and `tidy` by the `deadline`.

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use slab::Slab;
use zerocopy::{FromBytes, IntoBytes};

use super::executor::Executor;
use super::inflow::Inflow;
use super::network::Network;
use super::outbox::{Outbox, Session, Wire, packet_size};
use super::outflow::{Due, Outflow};
use super::seal::{Reject, SeenSalts, random_salt};
use super::wire::{Frame, Handshake, Head, Header, IP_AND_UDP, Management, Salt, frame, packet};
use crate::os::Span;
use crate::sim::host::Counter;
use crate::sim::link::fragment::{Fragment, Origin};
use crate::sim::link::interface::Buffers;
use crate::sim::work::{Addr, Gid, QpType, Status};

/// A flow's id is its index in this many low bits, with random bits above.
const INDEX_BITS: u32 = 20;
const MAX_INFLOWS: usize = 1 << 14;
/// While closing, peers are asked this often to confirm their statuses.
const CONFIRM_INTERVAL: Duration = Duration::from_millis(2);

pub struct Transport<W> {
    network: Network,
    pub addr: Addr,
    kind: QpType,
    /// The bytes that our socket can hold.
    capacity: usize,
    /// When it was made, by the monotonic clock and by the wall clock.
    born: (Instant, u64),
    pub outbox: Outbox<W>,
    pub outflows: Slab<Outflow>,
    pub(super) inflows: Slab<Inflow>,
    acks: Acks,
    salts: SeenSalts,
    confirm_at: Instant,
    /// An ack has brought a status that somebody waits for.
    pub has_news: bool,
}

#[derive(Default)]
struct Acks {
    /// The inflows that owe an ack.
    owing: Vec<usize>,
    /// The ack frame that was written last.
    frame: Vec<u8>,
}

impl Acks {
    /// Writes into `frame` an ack that a packet to this peer should carry, if one was due by `by`, and gives its inflow.
    #[inline(always)]
    fn write_piggyback(
        &mut self,
        inflows: &Slab<Inflow>,
        to: SocketAddrV4,
        by: Instant,
        now: impl FnOnce() -> Instant,
    ) -> Option<usize> {
        let flow = *self
            .owing
            .iter()
            .find(|flow| inflows[**flow].session.to == to && inflows[**flow].wants_piggyback(by))?;
        inflows[flow].write_ack(false, now(), &mut self.frame);
        Some(flow)
    }

    fn sent(&mut self, inflows: &mut Slab<Inflow>, flow: usize, now: Instant) {
        inflows[flow].ack_sent(now);
        self.owing.retain(|owing| *owing != flow);
    }
}

fn name(index: usize) -> u64 {
    u128::from_ne_bytes(random_salt()) as u64 & !0 << INDEX_BITS | index as u64
}

fn index(name: u64) -> usize {
    name as usize % (1 << INDEX_BITS)
}

impl<W: Wire> Transport<W> {
    pub fn new(
        network: Network,
        addr: Addr,
        kind: QpType,
        wire: W,
        capacity: usize,
        born: (Instant, u64),
    ) -> Self {
        Self {
            network,
            addr,
            kind,
            capacity,
            born,
            outbox: Outbox::new(wire),
            outflows: Slab::new(),
            inflows: Slab::new(),
            acks: Acks::default(),
            salts: SeenSalts::default(),
            confirm_at: born.0,
            has_news: false,
        }
    }

    /// `dest` must have an IP address.
    pub fn open(&mut self, dest: Addr, now: Instant) -> usize {
        let (id, reliable) = (name(self.outflows.vacant_key()), self.kind == QpType::Srd);
        let flow =
            self.outflows.insert(Outflow::new(id, random_salt(), dest, reliable, self.network.timeout, now));
        self.hello(flow, now);
        self.outbox.flush();
        flow
    }

    /// Frames that have no status yet are dropped without one.
    pub fn close(&mut self, flow: usize) {
        let mut outflow = self.outflows.remove(flow);
        outflow.signal(frame::BYE, 0, &mut self.outbox);
        outflow.session.inspect(|session| self.outbox.finish(session));
        self.outbox.flush();
    }

    /// Sends a handshake packet about our end of a flow, to the end whose id is `theirs`.
    fn send_handshake(&mut self, kind: u8, dest: Addr, (flow, salt): (u64, Salt), theirs: u64, now: Instant) {
        let to = self.network.socket_of(dest.gid, dest.qpn);
        let handshake = Handshake {
            flow: flow.into(),
            salt,
            time: (self.born.1 + now.saturating_duration_since(self.born.0).as_nanos() as u64).into(),
            born: self.born.1.into(),
            src: self.addr.gid.pack(self.addr.qpn).into(),
            dest: dest.gid.pack(dest.qpn).into(),
            src_qkey: self.addr.qkey.into(),
            dest_qkey: dest.qkey.into(),
            capacity: (self.capacity as u32).into(),
            timeout_ms: (self.network.timeout.as_millis() as u32).into(),
            packet_size: (packet_size(self.outbox.wire.mtu(to)) as u16).into(),
            is_ud: (self.kind == QpType::Ud).into(),
        };
        self.outbox.lone(&self.network.secret, to, kind, theirs, handshake.as_bytes());
    }

    fn hello(&mut self, flow: usize, now: Instant) {
        let Outflow { id, salt, dest, ref session, .. } = self.outflows[flow];
        self.send_handshake(
            packet::HELLO,
            dest,
            (id, salt),
            session.as_ref().map_or(0, |session| session.theirs),
            now,
        );
    }

    /// Acts on a flow's timers, and sends what its window allows.
    pub fn pump(&mut self, flow: usize, now: Instant, buffers: &mut impl Buffers) {
        let outflow = &mut self.outflows[flow];
        let due = outflow.tick(now, &mut self.outbox);
        outflow.transmit(now, buffers, &mut self.outbox);
        if let Some(session) = outflow.session.as_mut().filter(|_| self.outbox.is_filling()) {
            let piggyback = self.acks.write_piggyback(&self.inflows, session.to, now, || now);
            let fits = piggyback.filter(|_| self.outbox.has_room(session, self.acks.frame.len()));
            if let Some(inflow) = fits {
                self.outbox.frame(session, 0, &[&self.acks.frame], 0);
                self.acks.sent(&mut self.inflows, inflow, now);
            }
            self.outbox.finish(session);
            if let (Some(inflow), None) = (piggyback, fits) {
                // The ack did not fit, but a packet of its own can still go in the same system call.
                self.send_ack(inflow, false, now);
            }
        }
        if due == Due::Hello {
            self.hello(flow, now);
        }
        self.outbox.flush();
    }

    /// The fast path for a send of one packet: it leaves first, and the flow's state is updated while it
    /// travels. Even the clock is read only then, unless an ack needs it. False if it must be started as usual.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        flow: usize,
        fragment: Fragment,
        wqe: usize,
        awaited: bool,
        fill: impl FnOnce(Span),
        (polled_at, now): (Instant, impl Fn() -> Instant),
    ) -> bool {
        let outflow = &mut self.outflows[flow];
        let (Some((floor, head)), Some(session)) =
            (outflow.head_at_once(&fragment, awaited), &mut outflow.session)
        else {
            return false;
        };
        let Some(room) = (session.room() - size_of::<Head>()).checked_sub(fragment.len) else { return false };
        let piggyback = self
            .acks
            .write_piggyback(&self.inflows, session.to, polled_at, &now)
            .filter(|_| self.acks.frame.len() <= room);
        self.outbox.send_packet(
            session,
            floor,
            head,
            fragment.len,
            fill,
            if piggyback.is_some() { &self.acks.frame } else { &[] },
        );
        let now = now();
        outflow.sent_at_once(fragment, wqe, awaited, now);
        piggyback.inspect(|inflow| self.acks.sent(&mut self.inflows, *inflow, now));
        true
    }

    /// A packet that is rejected has changed nothing and drawn no reply.
    #[inline]
    pub fn receive(
        &mut self,
        from: SocketAddrV4,
        packet: &mut [u8],
        now: Instant,
        executor: &mut impl Executor,
        buffers: &mut impl Buffers,
    ) -> Result<(), Reject> {
        let header = self.network.secret.header(packet);
        let taken = header.and_then(|header| match header.kind {
            packet::DATA => self.data_arrived(&header, packet, now, executor, buffers),
            packet::REPLY => {
                let outflow = self.outflow(header.flow.get()).ok_or(Reject::Stale)?;
                let frames = outflow.session.as_mut().ok_or(Reject::Stale)?.open(&header, packet)?;
                frames.for_each(|frame| outflow.frame_arrived(frame, now, buffers));
                self.has_news = true;
                Ok(())
            }
            packet::HELLO | packet::WELCOME | packet::REFUSE => {
                self.handshake_arrived(&header, packet, now, executor)
            }
            packet::QUERY => self.query_arrived(from, &header, packet, executor),
            _ => Err(Reject::Stale),
        });
        taken.inspect_err(|_| self.outbox.wire.count(Counter::RxDrops, 1))
    }

    fn outflow(&mut self, name: u64) -> Option<&mut Outflow> {
        self.outflows.get_mut(index(name)).filter(|outflow| outflow.id == name)
    }

    fn data_arrived(
        &mut self,
        header: &Header,
        packet: &mut [u8],
        now: Instant,
        executor: &mut impl Executor,
        buffers: &mut impl Buffers,
    ) -> Result<(), Reject> {
        let flow = index(header.flow.get());
        let inflow = self
            .inflows
            .get_mut(flow)
            .filter(|inflow| inflow.id == header.flow.get())
            .ok_or(Reject::Stale)?;
        let (newest, owed) = (inflow.session.seen.newest, inflow.ack_due.is_some());
        let frames = inflow.session.open(header, packet)?;
        inflow.packet_arrived(header, newest, now, executor);
        let mut ended = false;
        for frame in frames {
            match frame {
                Frame::Ack { ack, .. } => {
                    let outflow = self.outflows.get_mut(index(ack.flow.get()));
                    if let Some(outflow) = outflow.filter(|outflow| outflow.id == ack.flow.get()) {
                        self.has_news |= outflow.is_awaited();
                        outflow.frame_arrived(frame, now, buffers);
                    }
                }
                Frame::Ping { urgent: true } => inflow.hurry(now),
                Frame::Closing => inflow.origin.is_closing = true,
                Frame::Bye => ended = true,
                _ => inflow.frame_arrived(frame, now, executor, &mut self.outbox),
            }
        }
        if inflow.ack_due.is_some() && !owed {
            self.acks.owing.push(flow);
        }
        if self.outbox.is_filling() {
            // An ack that follows the data of reads shows the peer which of that data was lost.
            self.send_ack(flow, false, now);
        }
        if ended {
            self.end_inflow(flow, executor);
        }
        Ok(())
    }

    #[cold]
    fn handshake_arrived(
        &mut self,
        header: &Header,
        packet: &mut [u8],
        now: Instant,
        executor: &mut impl Executor,
    ) -> Result<(), Reject> {
        let (salt, handshake): (_, Handshake) = self.network.secret.open_lone(header.kind, packet)?;
        let (gid, qpn) = Gid::unpack(handshake.src.get());
        let (src, ours) = (Addr { gid, qpn, qkey: handshake.src_qkey.get() }, header.flow.get());
        if handshake.dest.get() != self.addr.gid.pack(self.addr.qpn) || gid.ip().is_none() {
            return Err(Reject::Stale);
        }
        let (secret, to) = (self.network.secret.clone(), self.network.socket_of(gid, qpn));
        let size = |wire: &mut W| {
            packet_size(wire.mtu(to).min(IP_AND_UDP + usize::from(handshake.packet_size.get())))
        };
        let (theirs, capacity) = (handshake.flow.get(), self.capacity.min(handshake.capacity.get() as usize));
        if header.kind != packet::HELLO {
            let outflow = self
                .outflows
                .get_mut(index(ours))
                .filter(|outflow| outflow.id == ours)
                .ok_or(Reject::Stale)?;
            self.salts.add(salt)?;
            let known = outflow.session.as_ref().map_or(0, |session| session.theirs);
            if header.kind == packet::REFUSE && theirs == known {
                // A peer that is still there has forgotten the flow during a long silence, and may have executed its frames.
                let is_there = known != 0 && handshake.born.get() == outflow.peer_born;
                outflow.failure.get_or_insert(if is_there {
                    Status::Unresponsive
                } else {
                    Status::BadDestQpn
                });
            } else if header.kind == packet::WELCOME && known == 0 {
                let salts = [&outflow.salt, &handshake.salt];
                let session =
                    Session::new(&secret, packet::DATA, salts, to, theirs, size(&mut self.outbox.wire));
                outflow.peer_born = handshake.born.get();
                outflow.welcomed(session, capacity, now);
            }
            return Ok(());
        }

        let known =
            self.inflows.iter().find(|(_, inflow)| inflow.session.theirs == theirs).map(|(flow, _)| flow);
        let is_for_us = ours == 0
            && handshake.dest_qkey.get() == executor.addr().qkey
            && self.inflows.len() < MAX_INFLOWS;
        if known.is_none() && !is_for_us && handshake.time.get() < self.born.1 {
            // It was sent to an earlier holder of our QP number.
            return Err(Reject::Stale);
        }
        self.salts.add(salt)?;
        let hello_time = handshake.time.get();
        // A sender has one flow to us at a time. What the last one brought must come before anything of this one.
        let is_superseded = |inflow: &Inflow| {
            known.is_none() && is_for_us && inflow.origin.src == src && inflow.hello_time < hello_time
        };
        while let Some((flow, _)) = self.inflows.iter().find(|(_, inflow)| is_superseded(inflow)) {
            self.end_inflow(flow, executor);
        }
        let flow = known.or_else(|| {
            is_for_us.then(|| {
                let (flow, salt) = (self.inflows.vacant_key(), random_salt());
                let kind = if handshake.is_ud == 0 { QpType::Srd } else { QpType::Ud };
                let origin = Origin {
                    stream: 2 * flow + 1,
                    src,
                    kind,
                    dest_qkey: handshake.dest_qkey.get(),
                    gone: false,
                    is_closing: false,
                };
                let session = Session::new(
                    &secret,
                    packet::REPLY,
                    [&handshake.salt, &salt],
                    to,
                    theirs,
                    size(&mut self.outbox.wire),
                );
                let timeout = Duration::from_millis(handshake.timeout_ms.get().into());
                executor.opened(&origin);
                let mut inflow = Inflow::new(name(flow), salt, origin, session, capacity, timeout, now);
                inflow.hello_time = hello_time;
                self.inflows.insert(inflow)
            })
        });
        match flow.map(|flow| &self.inflows[flow]) {
            Some(inflow) => self.send_handshake(packet::WELCOME, src, (inflow.id, inflow.salt), theirs, now),
            None => self.send_handshake(packet::REFUSE, src, (ours, Salt::default()), theirs, now),
        }
        Ok(())
    }

    #[cold]
    fn query_arrived(
        &mut self,
        from: SocketAddrV4,
        header: &Header,
        packet: &mut [u8],
        executor: &mut impl Executor,
    ) -> Result<(), Reject> {
        let (salt, query): (_, Management) = self.network.secret.open_lone(header.kind, packet)?;
        if query.dest.get() != self.addr.gid.pack(self.addr.qpn) || query.time.get() < self.born.1 {
            return Err(Reject::Stale);
        }
        self.salts.add(salt)?;
        let answer = Management { mad: executor.manage(&query.mad).ok_or(Reject::Malformed)?, ..query };
        self.outbox.lone(&self.network.secret, from, packet::ANSWER, header.flow.get(), answer.as_bytes());
        Ok(())
    }

    #[inline(never)]
    fn send_ack(&mut self, flow: usize, urgent: bool, now: Instant) {
        let inflow = &mut self.inflows[flow];
        inflow.write_ack(urgent, now, &mut self.acks.frame);
        self.outbox.frame(&mut inflow.session, 0, &[&self.acks.frame], 0);
        self.outbox.finish(&inflow.session);
        self.acks.sent(&mut self.inflows, flow, now);
    }

    pub fn has_stream_from(&self, src: Addr) -> bool {
        self.inflows.iter().any(|(_, inflow)| inflow.origin.src == src)
    }

    /// Whether a peer has said that it is waiting for us.
    pub fn is_pressed(&self) -> bool {
        self.acks.owing.iter().any(|flow| self.inflows[*flow].is_urgent)
    }

    /// Sends the acknowledgements that are due by `by`, and all else that waits in the outbox.
    #[inline]
    pub fn acknowledge(&mut self, now: Instant, by: Instant) {
        while let Some(flow) = self.acks.owing.iter().find(|flow| self.inflows[**flow].ack_due <= Some(by)) {
            self.send_ack(*flow, false, now);
        }
        self.outbox.flush();
    }

    #[cold]
    fn end_inflow(&mut self, flow: usize, executor: &mut impl Executor) {
        self.acks.owing.retain(|owing| *owing != flow);
        let mut inflow = self.inflows.remove(flow);
        inflow.partial.abandon(&inflow.origin, |_| true, executor.recipient());
        executor.closed(inflow.origin.stream);
    }

    /// Ends the inflows whose senders have fallen silent.
    pub fn tidy(&mut self, now: Instant, executor: &mut impl Executor) {
        while let Some((flow, _)) = self.inflows.iter().find(|(_, inflow)| inflow.expiry() <= now) {
            self.end_inflow(flow, executor);
        }
    }

    /// Handles an ICMP error, which brings an errno and the start of one of our packets.
    pub fn bounced(
        &mut self,
        to: SocketAddrV4,
        quoted: &[u8],
        (errno, mtu): (i32, usize),
        executor: &mut impl Executor,
    ) {
        // A forged error cannot end an established flow, since only who sees our packets knows its id.
        let Ok((header, _)) = Header::read_from_prefix(quoted) else { return };
        let named = |session: &Session| session.to == to && session.theirs == header.flow.get();
        for (_, outflow) in &mut self.outflows {
            let unmet = header.flow == 0 && self.network.socket_of(outflow.dest.gid, outflow.dest.qpn) == to;
            match (&mut outflow.session, errno) {
                (Some(session), libc::EMSGSIZE) if named(session) => {
                    session.shrink(packet_size(mtu));
                }
                (session, libc::ECONNREFUSED) if session.as_ref().map_or(unmet, named) => {
                    outflow.failure.get_or_insert(Status::BadDestQpn);
                }
                _ => {}
            }
        }
        let inflow = self.inflows.iter().find(|(_, inflow)| named(&inflow.session)).map(|(flow, _)| flow);
        inflow.filter(|_| errno == libc::ECONNREFUSED).inspect(|flow| self.end_inflow(*flow, executor));
    }

    /// Fits the packets for a peer to the path's MTU again.
    #[cold]
    pub fn refit(&mut self, to: SocketAddrV4) {
        let size = packet_size(self.outbox.wire.mtu(to));
        let outward = self.outflows.iter_mut().filter_map(|(_, outflow)| outflow.session.as_mut());
        let sessions = outward.chain(self.inflows.iter_mut().map(|(_, inflow)| &mut inflow.session));
        for session in sessions.filter(|session| session.to == to) {
            session.shrink(size);
        }
    }

    /// Before closing: asks peers to confirm that they have our acks, or they would report delivered work as
    /// failed. True while any has yet to.
    pub fn confirm(&mut self, now: Instant) -> bool {
        let unsure: Vec<_> =
            self.inflows.iter().filter(|(_, inflow)| !inflow.is_settled()).map(|(flow, _)| flow).collect();
        if now >= self.confirm_at {
            self.confirm_at = now + CONFIRM_INTERVAL;
            unsure.iter().for_each(|flow| self.send_ack(*flow, true, now));
            self.outbox.flush();
        }
        !unsure.is_empty()
    }

    /// Tells every sender that we are gone.
    pub fn leave(&mut self, now: Instant) {
        for mut inflow in self.inflows.drain() {
            inflow.write_ack(false, now, &mut self.acks.frame);
            self.outbox.frame(
                &mut inflow.session,
                0,
                &[&self.acks.frame, Head::new(frame::BYE, 0, 0, 0, 0).as_bytes()],
                0,
            );
            self.outbox.finish(&inflow.session);
        }
        self.acks.owing.clear();
        self.outbox.flush();
    }

    pub fn deadline(&self) -> Option<Instant> {
        let inflows = self.inflows.iter().map(|(_, inflow)| inflow.ack_due.unwrap_or(inflow.expiry()));
        inflows.chain(self.outflows.iter().filter_map(|(_, outflow)| outflow.deadline())).min()
    }
}
