//! A lane by itself: a producer and a port, with no adapter above them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use proptest::prelude::{ProptestConfig, any, prop, proptest};
use proptest::test_runner::RngSeed;

use super::lane::{CURSOR, HEADER, Header, LINE, RING, WITHDRAWN, kind};
use super::offer::Offer;
use super::one_sided::OneSided;
use super::port::Port;
use super::producer::Producer;
use crate::os::rseq::Rseq;
use crate::os::{Span, View, sys};
use crate::sim::adapter::testing::{Host, Link};
use crate::sim::host::{Counters, Profile};
use crate::sim::keys::{KeyCache, QpEntry, Region};
use crate::sim::link::fragment::{Fragment, FragmentFlags, Origin, Outcome, Request, Token};
use crate::sim::link::interface::{FastRecipient, Pinned, Recipient, Responder};
use crate::sim::link::poller::Poller;
use crate::sim::work::{
    Access, Addr, MAX_PACKET, Message, Op, Placement, QpType, Remote, Sgl, Status, Stream, WrFlags,
};

/// A send with this in its immediate data is refused.
const REFUSE: u32 = 1 << 31;

/// Takes whole sends, and offered writes to its regions.
#[derive(Default)]
struct Inbox<'a> {
    addr: Addr,
    taken: Vec<u32>,
    open_streams: usize,
    regions: Vec<Arc<Region>>,
    /// A store to make as the key 2 is opened.
    withdraws: Option<(&'a AtomicU64, u64)>,
}

fn body(imm: u32, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at as u32 ^ imm) as u8).collect()
}

impl Recipient for Inbox<'_> {
    fn send(&mut self, _: &Origin, send: &Fragment, data: View) -> Status {
        assert!(data.to_vec() == body(send.imm, send.len));
        if send.imm & REFUSE != 0 {
            return Status::Rnr;
        }
        self.taken.push(send.imm);
        Status::Ok
    }

    fn place_send(&mut self, _: &Origin, _: &Fragment, _: View) -> Option<Placement> {
        unreachable!()
    }

    fn placed(&mut self, _: Placement, _: usize, _: Status) {
        unreachable!()
    }

    fn aborted(&mut self, _: &Origin, _: &Fragment, _: View) {
        unreachable!()
    }
}

impl FastRecipient for Inbox<'_> {
    fn takes_directly(&self, _: &Origin) -> bool {
        false
    }

    fn take(&mut self, _: Message, _: impl FnOnce()) -> bool {
        unreachable!()
    }
}

impl Responder for Inbox<'_> {
    fn addr(&self) -> Addr {
        self.addr
    }

    fn is_receiving(&self) -> bool {
        true
    }

    fn is_polled(&self) -> bool {
        true
    }

    fn is_alone(&self) -> bool {
        true
    }

    fn uses_receives(&self) -> bool {
        true
    }

    fn stream_opened(&mut self, _: &Origin) {
        self.open_streams += 1;
    }

    fn stream_closed(&mut self, _: Stream) {
        self.open_streams -= 1;
    }

    fn open(&mut self, _: &Origin, write: &Fragment) -> Result<Pinned, Status> {
        let region =
            self.regions.iter().find(|region| region.key == write.remote.rkey).ok_or(Status::BadAddress)?;
        self.withdraws.filter(|_| region.key == 2).inspect(|(word, end)| word.store(*end, Ordering::Relaxed));
        let (span, pin) =
            region.open(write.remote.addr, write.total, Access::empty()).ok_or(Status::BadAddress)?;
        Ok(Pinned { span: span.slice(write.offset, write.len), pin: Some(pin) })
    }

    fn finish(&mut self, _: &Origin, _: &Fragment) -> Status {
        unreachable!()
    }

    fn notify(&mut self, _: &Origin, _: &Fragment) -> Status {
        unreachable!()
    }

    fn manage(&mut self, _: &[u8; 256]) -> Option<[u8; 256]> {
        unreachable!()
    }
}

fn send(producer: &mut Producer, imm: u32, len: usize, is_awaited: bool) -> bool {
    let token = is_awaited.then_some(Token::Whole(Request { wr_id: imm.into(), flags: WrFlags::SIGNALED }));
    let fill = |into: Span, stores, _| into.write_with(stores, body(imm, len).as_slice().into());
    producer.make_room(len);
    producer.send(Fragment::send(FragmentFlags::IMM, imm, len), token, false, fill)
}

/// A port with a lane to itself.
struct Loop {
    producer: Producer,
    port: Port,
    inbox: Inbox<'static>,
    completed: Vec<u32>,
    refused: Vec<u32>,
}

impl Loop {
    fn new(host: &Host) -> Self {
        let device = &host.0;
        let counters = Counters { map: device.table.map.clone(), qpn: 0, profile: device.profile };
        let (keys, poller) = (device.new_pd().table.clone(), Arc::new(Poller::new().unwrap()));
        let mut port =
            Port::open(device.fabric.host, device.gid, QpType::Srd, 0, &counters, keys, poller).unwrap();
        let mut inbox = Inbox { addr: port.local.addr, ..Inbox::default() };
        let producer = Producer::connect(&port.local, 0, inbox.addr).unwrap();
        port.accept(&mut inbox);
        assert_eq!(inbox.open_streams, 1);
        Self { producer, port, inbox, completed: Vec::new(), refused: Vec::new() }
    }

    fn send(&mut self, imm: u32, len: usize, is_awaited: bool) -> bool {
        send(&mut self.producer, imm, len, is_awaited)
    }

    fn drain(&mut self) {
        self.port.sweep(&mut self.inbox);
        self.producer.take_outcomes(|outcome| match outcome {
            Outcome::Completed { request, .. } => self.completed.push(request.wr_id as u32),
            Outcome::Returned { fragment, data, status: Some(Status::Rnr), .. } => {
                assert!(data.to_vec() == body(fragment.imm, fragment.len));
                self.refused.push(fragment.imm);
            }
            _ => unreachable!(),
        });
    }
}

#[test]
fn every_send_is_taken_or_given_back_in_order() {
    let host = Host::new(Link::Shm, Profile::EFA1);
    let config = ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let send = (0..=MAX_PACKET, 0..9, any::<bool>(), prop::bool::weighted(0.1));
    proptest!(config, |(sends in prop::collection::vec(send, 0..400), grows in any::<bool>(), ticks in 0..400u64)| {
        let (mut lane, mut expected) = (Loop::new(&host), [vec![], vec![], vec![]]);
        for (serial, (len, shift, is_awaited, is_refused)) in (0..).zip(sends) {
            lane.producer.distance.note(ticks);
            let imm = if is_refused { serial | REFUSE } else { serial };
            if !lane.send(imm, len >> shift, is_awaited) {
                if grows {
                    lane.producer.grow(&mut lane.port.local.growth_budget);
                }
                let has_room = (0..2).any(|_| {
                    lane.drain();
                    lane.send(imm, len >> shift, is_awaited)
                });
                assert!(has_room);
            }
            expected[usize::from(is_refused)].push(imm);
            expected[2].extend(Some(imm).filter(|_| is_awaited && !is_refused));
        }
        lane.drain();
        assert_eq!([lane.inbox.taken, lane.refused, lane.completed], expected);
    });
}

/// Fills the lane as soon as it has accepted an answer, and only then reads that.
struct SlowReader<'a> {
    producer: &'a mut Producer,
    early_outcomes: usize,
}

impl FastRecipient for SlowReader<'_> {
    fn takes_directly(&self, _: &Origin) -> bool {
        true
    }

    fn begin(&mut self, _: bool) -> bool {
        true
    }

    fn take(&mut self, message: Message, accept: impl FnOnce()) -> bool {
        accept();
        self.producer.take_outcomes(|_| self.early_outcomes += 1);
        while send(self.producer, 0, 8, false) {}
        assert!(message.data.to_vec() == body(message.imm.unwrap(), message.data.len()));
        true
    }

    fn takes_more(&self) -> bool {
        false
    }
}

#[test]
fn a_send_that_is_acknowledged_early_is_not_overwritten() {
    let host = Host::new(Link::Shm, Profile::EFA1);
    let mut lane = Loop::new(&host);
    let early_outcomes = (1..).zip((LINE..MAX_PACKET).step_by(61)).map(|(imm, len)| {
        lane.drain();
        assert!(lane.send(imm, len, true));
        let mut reader = SlowReader { producer: &mut lane.producer, early_outcomes: 0 };
        lane.port.try_poll(&mut reader);
        reader.early_outcomes
    });
    assert!(early_outcomes.sum::<usize>() > 30);
}

#[test]
fn a_producer_distrusts_the_cursor() {
    let host = Host::new(Link::Shm, Profile::EFA1);
    for beyond in [-1, LINE as i64, RING as i64] {
        let mut lane = Loop::new(&host);
        assert!(lane.send(1, 8, true));
        lane.producer
            .lane
            .word(CURSOR)
            .store(lane.producer.position().wrapping_add_signed(beyond), Ordering::Relaxed);
        lane.producer.take_outcomes(|_| panic!("an outcome from a cursor {beyond} beyond the end"));
        assert_eq!(lane.producer.failure(), Some(Status::BadResponse));
    }
}

#[test]
fn a_consumer_ends_a_lane_at_a_record_that_makes_no_sense() {
    let host = Host::new(Link::Shm, Profile::EFA1);
    for (kind, len) in [(0, 8), (kind::SEND, u16::MAX), (kind::WRITE, 8), (kind::SHARED, 8), (0xff, 0)] {
        let mut lane = Loop::new(&host);
        assert!(lane.send(1, 8, false));
        let pos = lane.producer.position();
        assert!(lane.send(2, 8, false) && lane.send(3, 8, false));
        lane.producer.lane.record(pos).put(HEADER, Header { kind, flags: 0, len, imm: 2 });
        (0..2).for_each(|_| lane.drain());
        assert_eq!((lane.inbox.taken, lane.inbox.open_streams), (vec![1], 0), "kind {kind}");
    }
}

fn write(rkey: u32, addr: u64, len: usize) -> Fragment {
    Fragment {
        op: Op::Write,
        remote: Remote { addr, rkey },
        ..Fragment::send(FragmentFlags::empty(), 0, len)
    }
}

/// A lane with two regions behind it, of which the keys are 1 and 2.
struct Target {
    lane: Loop,
    offer: Offer,
    host: Arc<Host>,
}

impl Target {
    const REGION: usize = 64 << 10;

    /// `None` where the system has no way to take offers.
    fn new() -> Option<Self> {
        let (host, memory) =
            (Host::new(Link::Shm, Profile::EFA1), [(); 2].map(|()| Span::from(vec![0; Self::REGION].leak())));
        Rseq::get().filter(|_| !sys::plain_mapping(memory[0].addr(), true).is_empty())?;
        let mut lane = Loop::new(&host);
        lane.inbox
            .regions
            .extend((1..).zip(memory).map(|(key, span)| Region::new(span, 0, Access::all(), key, false)));
        lane.port.local.keys.set_qp(lane.inbox.addr.qpn, QpEntry { pd: 1, ..QpEntry::default() });
        Some(Self { lane, offer: Offer::default(), host })
    }

    /// Each write is a key, an address, a length and the value of its bytes.
    fn offer(&mut self, writes: &[(u32, u64, usize, u8)]) {
        let writes =
            Vec::from_iter(writes.iter().map(|&(rkey, addr, len, byte)| {
                (write(rkey, addr, len), Span::from(vec![byte; len].leak()))
            }));
        let Loop { producer, port, .. } = &mut self.lane;
        self.offer
            .extend(producer, &mut port.local, writes.len(), |nth| Some((&writes[nth].0, writes[nth].1)));
    }

    fn end(&mut self) -> usize {
        self.offer.end(&self.lane.producer, &self.lane.port.local).unwrap()
    }

    /// A region's runs of equal bytes, each as its value and length, but for the zeros at its end.
    fn runs(&self, key: usize) -> Vec<(u8, usize)> {
        let bytes = self.lane.inbox.regions[key - 1].span.view().to_vec();
        let mut runs = Vec::from_iter(bytes.chunk_by(u8::eq).map(|run| (run[0], run.len())));
        runs.pop_if(|(byte, _)| *byte == 0);
        runs
    }
}

#[test]
fn offered_writes_land_in_order_lap_after_lap() {
    let Some(mut target) = Target::new() else { return };
    for lap in (0..240).step_by(4) {
        target.offer(&[(1, 0, 20_000, lap + 1), (2, 7, 1, lap + 2), (1, 100, 5_000, lap + 3)]);
        target.lane.drain();
        assert_eq!(target.end(), 25_001);
        assert_eq!(target.runs(1), [(lap + 1, 100), (lap + 3, 5_000), (lap + 1, 14_900)]);
        assert_eq!(target.runs(2), [(0, 7), (lap + 2, 1)]);
        // The two ends share a core, whatever the samples say.
        (0..5).for_each(|_| target.lane.producer.distance.note(0));
    }
}

#[test]
fn a_withdrawn_offer_never_lands_and_the_next_after_a_pause_does() {
    let Some(mut target) = Target::new() else { return };
    target.offer(&[(1, 0, 4096, 1), (1, 4096, 4096, 2)]);
    assert_eq!(target.end(), 0);
    for landed in [0, 10] {
        target.offer(&[(2, 0, 10, 3)]);
        target.lane.drain();
        assert_eq!(target.end(), landed);
    }
    assert_eq!([target.runs(1), target.runs(2)], [vec![], vec![(3, 10)]]);
}

#[test]
fn nothing_lands_after_a_write_that_may_not() {
    for (key, addr) in [(9, 0), (2, Target::REGION as u64 - 7)] {
        let Some(mut target) = Target::new() else { return };
        target.offer(&[(1, 0, 8, 1), (key, addr, 8, 2), (1, 8, 8, 3)]);
        target.lane.drain();
        assert_eq!((target.end(), target.runs(1), target.runs(2)), (8, vec![(1, 8)], vec![]));
    }
}

#[test]
fn what_is_withdrawn_in_the_middle_of_landing_does_not_count_as_landed() {
    let Some(mut target) = Target::new() else { return };
    target.offer(&[(1, 0, 8, 1), (2, 0, 8, 2), (1, 8, 8, 3)]);
    let Loop { producer, port, inbox, .. } = &mut target.lane;
    let mut inbox = Inbox {
        regions: inbox.regions.clone(),
        withdraws: Some((producer.lane.word(WITHDRAWN), 24)),
        ..Inbox::default()
    };
    port.sweep(&mut inbox);
    assert_eq!((target.end(), target.runs(1), target.runs(2)), (16, vec![(1, 8)], vec![(2, 8)]));
}

#[test]
fn a_burst_that_is_flushed_does_not_land_afterwards() {
    let Some(mut target) = Target::new() else { return };
    let (mut rdma, mut flushed) = (OneSided::default(), 0);
    let (Loop { producer, port, .. }, source) = (&mut target.lane, Span::from(vec![1; 4096].leak()));
    let (local, mut keys) = (&mut port.local, KeyCache::new(Arc::new(target.host.0.new_pd())));
    for nth in 0..16 {
        let write = write(1, nth * 4096, 4096);
        assert!(rdma.takes(producer, local, &write));
        let request = Request { wr_id: nth, flags: WrFlags::SIGNALED };
        rdma.post(producer, local, &mut keys, (request, write), (source, Sgl::UNKEYED), false);
    }
    assert!(producer.position() > 32 << 10 && rdma.withdraw(producer, local));
    rdma.close(Status::Flushed, |outcome| {
        flushed += usize::from(matches!(outcome, Outcome::Returned { status: Some(Status::Flushed), .. }))
    });
    target.lane.drain();
    assert_eq!((flushed, target.runs(1)), (14, vec![]));
}
