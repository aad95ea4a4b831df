use proptest::prelude::{Just, ProptestConfig, Strategy, any, prop, proptest};
use proptest::test_runner::RngSeed;
use zerocopy::IntoBytes;

use super::ordering::{Handler, Ordering};
use super::wire::{Header, kind};
use crate::efa::{Addr, Message};
use crate::os::View;

#[derive(Default)]
struct Log {
    executed: Vec<u32>,
    held_bytes: usize,
    is_full: bool,
    refuses: bool,
}

impl Handler for Log {
    fn execute(&mut self, header: Header, body: View, packet: &Message) -> bool {
        assert_eq!((body.read::<u32>(0), packet.imm), (header.psn, Some(header.psn)));
        self.executed.extend(Some(header.psn).filter(|_| !self.refuses));
        !self.refuses
    }

    fn has_room(&self, is_gap: bool) -> bool {
        is_gap || !self.is_full
    }

    fn hold(&mut self, len: usize) {
        self.held_bytes += len;
    }

    fn release(&mut self, len: usize) {
        self.held_bytes -= len;
    }
}

#[derive(Default)]
struct Receiver {
    ordering: Ordering,
    log: Log,
    stream: usize,
}

impl Receiver {
    fn packet(&mut self, header: Header) -> bool {
        let bytes = [header.as_bytes(), header.psn.as_bytes()].concat();
        let (data, imm) = (View::from(bytes.as_slice()), Some(header.psn));
        let packet = Message { stream: self.stream, src: Addr::default(), imm, data, refusable: true };
        self.ordering.arrived(header, data.split::<Header>().unwrap().1, &packet, &mut self.log)
    }

    fn send(&mut self, psn: u32) -> bool {
        self.packet(Header { tag: 0, psn, kind: kind::EAGER, flags: 0 })
    }

    fn gap(&mut self, psn: u32, count: u64) -> bool {
        self.packet(Header { tag: count, psn, kind: kind::GAP, flags: 0 })
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_did_not_fail_is_executed_once_and_in_order(
        fails in prop::collection::vec(any::<bool>(), 40),
        arrivals in Just(Vec::from_iter((0..40u32).chain(0..40))).prop_shuffle(),
    ) {
        let mut receiver = Receiver::default();
        for psn in arrivals {
            let run = fails[psn as usize..].iter().take_while(|fails| **fails).count();
            assert!(if run > 0 { receiver.gap(psn, run as u64) } else { receiver.send(psn) });
        }
        assert_eq!(receiver.log.executed, Vec::from_iter((0..40).filter(|psn| !fails[*psn as usize])));
        assert_eq!(receiver.log.held_bytes, 0);
        assert!(receiver.ordering.is_next(0, 40));
    }
}

#[test]
fn a_packet_that_arrived_stands_against_a_gap() {
    let mut receiver = Receiver::default();
    assert!(receiver.send(1) && receiver.send(3) && receiver.gap(0, 3));
    assert!(receiver.send(2));
    assert_eq!(receiver.log.executed, [1, 3]);
}

#[test]
fn a_refused_packet_keeps_its_turn() {
    let mut receiver = Receiver::default();
    receiver.log.refuses = true;
    assert!(receiver.send(1) && !receiver.send(0));
    receiver.log.refuses = false;
    assert!(receiver.send(0));
    assert_eq!(receiver.log.executed, [0, 1]);
}

#[test]
fn a_full_receiver_takes_only_what_unblocks_it() {
    let mut receiver = Receiver::default();
    receiver.log.is_full = true;
    assert!(!receiver.send(2) && receiver.gap(1, 1) && receiver.send(0) && receiver.send(2));
    assert_eq!(receiver.log.executed, [0, 2]);
}

#[test]
fn a_closed_stream_gives_up_what_it_held_and_starts_afresh() {
    let mut receiver = Receiver::default();
    assert!(receiver.send(0) && receiver.send(5) && receiver.send(2) && receiver.gap(3, 1));
    receiver.stream = 3;
    assert!(receiver.send(0) && receiver.send(1));
    receiver.ordering.close(0, &mut receiver.log);
    assert_eq!((&receiver.log.executed[..], receiver.log.held_bytes), (&[0, 0, 1, 2, 5][..], 0));
    assert!(receiver.ordering.is_next(0, 0) && receiver.ordering.is_next(3, 2));
}

#[test]
fn the_short_cut_yields_to_waiting_packets() {
    let mut receiver = Receiver::default();
    assert!(receiver.send(0) && receiver.ordering.try_next(0, 1, || Some(())).is_some());
    assert_eq!(receiver.ordering.try_next(0, 2, || None::<()>), None);
    assert_eq!(receiver.ordering.try_next(0, 3, || Some(())), None);
    assert!(receiver.send(3) && receiver.ordering.try_next(0, 2, || Some(())).is_none());
}
