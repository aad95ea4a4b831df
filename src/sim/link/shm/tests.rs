//! A lane by itself: a producer and a port, with no adapter above them.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use proptest::prelude::{ProptestConfig, any, prop, proptest};
use proptest::test_runner::RngSeed;

use super::lane::{CURSOR, HEADER, Header, LINE, RING, kind};
use super::port::Port;
use super::producer::Producer;
use crate::os::{Span, View};
use crate::sim::adapter::testing::{Host, Link};
use crate::sim::host::{Counters, Profile};
use crate::sim::link::fragment::{Fragment, FragmentFlags, Origin, Outcome, Request, Token};
use crate::sim::link::interface::{FastRecipient, Pinned, Recipient, Responder};
use crate::sim::link::poller::Poller;
use crate::sim::work::{Addr, MAX_PACKET, Message, Placement, QpType, Status, Stream, WrFlags};

/// A send with this in its immediate data is refused.
const REFUSE: u32 = 1 << 31;

/// Takes whole sends, and nothing else.
#[derive(Default)]
struct Inbox {
    addr: Addr,
    taken: Vec<u32>,
    open_streams: usize,
}

fn body(imm: u32, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at as u32 ^ imm) as u8).collect()
}

impl Recipient for Inbox {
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

impl FastRecipient for Inbox {
    fn takes_directly(&self, _: &Origin) -> bool {
        false
    }

    fn take(&mut self, _: Message, _: impl FnOnce()) -> bool {
        unreachable!()
    }
}

impl Responder for Inbox {
    fn addr(&self) -> Addr {
        self.addr
    }

    fn is_receiving(&self) -> bool {
        true
    }

    fn is_polled(&self) -> bool {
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

    fn open(&mut self, _: &Origin, _: &Fragment) -> Result<Pinned, Status> {
        unreachable!()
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
    let fill = |into: Span, stores| into.write_with(stores, body(imm, len).as_slice().into());
    producer.make_room(len);
    producer.send(Fragment::send(FragmentFlags::IMM, imm, len), token, false, fill).is_some()
}

/// A port with a lane to itself.
struct Loop {
    producer: Producer,
    port: Port,
    inbox: Inbox,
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

    fn begin(&mut self) -> bool {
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
