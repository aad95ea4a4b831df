use std::time::Duration;

use proptest::prelude::{
    Just, ProptestConfig, Strategy, any, prop, prop_assert, prop_assert_eq, prop_oneof, proptest,
};
use proptest::test_runner::RngSeed;

use super::model::{Host, Impairment, Pair, TIMEOUT, fuzz, pattern};
use super::outbox::Run;
use super::seal::{Reject, Secret, Seen};
use super::wire::packet;
use crate::os::View;
use crate::sim::work::{MAX_LARGE_SEND, MAX_PACKET, Op, QpType, Status};

fn secrets(sealed: bool) -> [Secret; 2] {
    [(); 2].map(|()| if sealed { Secret::new(b"shared") } else { Secret::NONE })
}

fn calm(sealed: bool) -> Pair {
    Pair::new(secrets(sealed), 1500, QpType::Srd, Impairment::default(), 0)
}

/// A pair whose first host has done some of everything.
fn used(sealed: bool) -> Pair {
    let mut pair = calm(sealed);
    for (id, op) in [Op::Send, Op::Write, Op::Read].into_iter().enumerate() {
        pair.hosts[0].post(id, op, 5000, false);
    }
    pair.finish();
    pair
}

fn impairment() -> impl Strategy<Value = Impairment> {
    let partition = (0..3000u64, prop_oneof![Just(0), 0..5000u64, Just(TIMEOUT.as_micros() as u64 - 1)]);
    (0..40u64, 0..20u64, prop_oneof![Just(0), 0..2000u64], partition).prop_map(
        |(loss, duplication, jitter, (from, lasting))| {
            let partition = Duration::from_micros(from)..Duration::from_micros(from + lasting);
            // Loss beside a partition makes the silence longer than the timeout.
            Impairment { loss: if lasting > 5000 { 0 } else { loss }, duplication, jitter, partition }
        },
    )
}

/// The host, the operation, its length, and whether the executor refuses it.
fn request() -> impl Strategy<Value = (usize, Op, usize, bool)> {
    let send =
        (Just(Op::Send), prop_oneof![0..64usize, 0..=MAX_PACKET, Just(MAX_PACKET), 0..=MAX_LARGE_SEND]);
    let rdma =
        (prop_oneof![Just(Op::Write), Just(Op::Read)], prop_oneof![4 => 0..64usize, 1 => 0..60_000usize]);
    (0..2usize, prop_oneof![send, rdma], prop::bool::weighted(0.1))
        .prop_map(|(host, (op, len), refused)| (host, op, len, refused))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

    #[test]
    fn everything_is_delivered_exactly_once(
        impairment in impairment(),
        requests in prop::collection::vec(request(), 1..80),
        sealed: bool,
        jumbo: bool,
        seed: u64,
    ) {
        let mut pair = Pair::new(secrets(sealed), if jumbo { 9001 } else { 1500 }, QpType::Srd, impairment, seed);
        for (id, (host, op, len, refused)) in requests.iter().enumerate() {
            pair.hosts[*host].post(id, *op, *len, *refused);
            (0..id % 3).for_each(|_| pair.step());
        }
        pair.finish();
        // Stragglers and duplicates must change nothing.
        (0..200).for_each(|_| pair.step());
        for (id, (host, op, len, refused)) in requests.into_iter().enumerate() {
            let (bytes, status) = (len.max(1), if refused { Status::Rnr } else { Status::Ok });
            let memory = if op == Op::Read { &pair.hosts[host].initiator } else { &pair.hosts[1 - host].executor };
            prop_assert_eq!(pair.hosts[host].ended.get(&id), Some(&(pair.hosts[host].started[&id], status)));
            prop_assert_eq!(memory.moved.get(&id).copied(), (!refused).then_some(bytes));
            prop_assert!(!memory.corrupt && memory.placements == 0);
        }
    }

    #[test]
    fn datagrams_arrive_at_most_once_and_are_never_sent_again(impairment in impairment(), len in 0..5000usize, seed: u64) {
        let mut pair = Pair::new(secrets(true), 1500, QpType::Ud, impairment, seed);
        (0..50).for_each(|id| pair.hosts[0].post(id, Op::Send, len, false));
        pair.finish();
        prop_assert_eq!(pair.hosts[0].transport.outbox.wire.resent, 0);
        prop_assert!(pair.hosts[1].executor.moved.values().all(|bytes| *bytes == len.max(1)));
        prop_assert!(!pair.hosts[1].executor.corrupt);
    }

    #[test]
    fn damaged_clear_packets_do_no_harm(damage in prop::collection::vec((0..80usize, any::<u8>()), 1..4)) {
        let mut input = Vec::new();
        for (_, mut packet) in used(false).log {
            packet[8..16].fill(0);
            damage.iter().for_each(|(at, byte)| packet.get_mut(*at).into_iter().for_each(|slot| *slot = *byte));
            input.extend((packet.len() as u16).to_le_bytes().into_iter().chain(packet));
        }
        fuzz(&input);
    }

    #[test]
    fn a_run_splits_into_the_same_bytes(slices in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..40), 0..9), segment in 1..30usize) {
        let (views, bytes): (Vec<View>, _) = (slices.iter().map(|slice| slice.as_slice().into()).collect(), slices.concat());
        let mut packets = Vec::new();
        Run { slices: &views, len: bytes.len(), segment }.each_packet(|packet| {
            packets.push(packet.slices.iter().flat_map(|slice| slice.to_vec()).collect::<Vec<_>>());
        });
        prop_assert_eq!(packets, bytes.chunks(segment).collect::<Vec<_>>());
    }

    #[test]
    fn the_replay_window_never_forgets(steps in prop::collection::vec(-1500..300i64, 1..300)) {
        let (mut seen, mut all, mut newest) = (Seen::default(), Vec::new(), 0u64);
        for step in steps {
            let pn = newest.saturating_add_signed(step);
            prop_assert_eq!(seen.has(pn), all.contains(&pn) || (seen.has(pn) && pn + 1024 < newest));
            if !seen.has(pn) {
                seen.add(pn);
                all.push(pn);
                newest = newest.max(pn);
            }
        }
    }
}

#[test]
fn a_long_stream_keeps_memory_bounded_and_shares_packets() {
    let impairment = Impairment { loss: 5, jitter: 100, ..Impairment::default() };
    let mut pair = Pair::new(secrets(false), 9001, QpType::Srd, impairment, 1);
    (0..50_000).for_each(|id| pair.hosts[0].post(id, Op::Send, 8, false));
    pair.finish();
    assert_eq!(pair.hosts[1].executor.moved.values().sum::<usize>(), 50_000 * 8);
    assert!(pair.log.len() < 5000, "{} packets", pair.log.len());
}

#[test]
fn a_calm_network_sees_no_retransmission() {
    let mut pair = calm(true);
    pair.hosts[0].post(0, Op::Write, 3 << 20, false);
    pair.hosts[1].post(1, Op::Read, 3 << 20, false);
    pair.finish();
    assert_eq!(pair.hosts.map(|host| host.transport.outbox.wire.resent), [0, 0]);
}

#[test]
fn silence_fails_a_flow_just_after_the_timeout() {
    for (mut pair, status) in [(calm(true), Status::Unreachable), (used(true), Status::Unresponsive)] {
        let cut = pair.now;
        pair.impairment.loss = 100;
        pair.hosts[0].post(9, Op::Send, 8, false);
        pair.finish();
        assert_eq!(pair.hosts[0].failure(), Some(status));
        assert!((TIMEOUT..TIMEOUT * 21 / 20).contains(&(pair.hosts[0].failed_at.unwrap() - cut)));
        while pair.hosts[1].executor.streams > 0 {
            pair.step();
        }
        assert!(pair.now - cut < TIMEOUT * 3 / 2);
    }
}

#[test]
fn an_idle_flow_stays_open() {
    let mut pair = used(true);
    while pair.now - pair.start < 5 * TIMEOUT {
        pair.step();
    }
    assert_eq!((pair.hosts[0].failure(), pair.hosts[1].executor.streams), (None, 1));
}

/// Asserts that a host drops and counts a packet, and does nothing else.
fn assert_ignored(pair: &mut Pair, to: usize, packet: &[u8]) -> Reject {
    let host = &mut pair.hosts[to];
    host.transport.acknowledge(pair.now, pair.now + TIMEOUT);
    host.transport.outbox.wire.packets.clear();
    let before = (host.transport.outbox.wire.drops + 1, host.executor.streams, host.executor.moved.clone());
    let why = host.receive(packet, pair.now).unwrap_err();
    host.transport.acknowledge(pair.now, pair.now + TIMEOUT);
    assert_eq!(
        (host.transport.outbox.wire.drops, host.executor.streams, host.executor.moved.clone()),
        before
    );
    assert!(host.transport.outbox.wire.packets.is_empty());
    why
}

#[test]
fn replays_are_ignored() {
    for sealed in [false, true] {
        let mut pair = used(sealed);
        for (to, packet) in pair.log.clone() {
            assert_eq!(assert_ignored(&mut pair, to, &packet), Reject::Stale);
            assert_ignored(&mut pair, 1 - to, &packet);
        }
    }
}

#[test]
fn no_byte_of_a_sealed_packet_can_change() {
    for (nth, (to, packet)) in used(true).log.into_iter().enumerate().take(3) {
        // A fresh pair, held just before that packet would arrive.
        let mut pair = calm(true);
        pair.hosts[0].post(0, Op::Send, 100, false);
        while pair.log.len() <= nth {
            pair.impairment.loss = if pair.log.len() == nth { 100 } else { 0 };
            pair.step();
        }
        let good = pair.log[nth].1.clone();
        assert_eq!((pair.log[nth].0, good[1]), (to, packet[1]));
        for at in 0..good.len() {
            let mut bad = good.clone();
            bad[at] ^= 1;
            assert_ignored(&mut pair, to, &bad);
            assert_ignored(&mut pair, to, &good[..at]);
        }
        pair.hosts[to].receive(&good, pair.now).unwrap();
    }
}

#[test]
fn sealed_packets_hide_their_payload() {
    let shows = |pair: Pair| {
        pair.log.iter().any(|(_, packet)| packet.windows(32).any(|run| run == pattern(1, 0, 32)))
    };
    assert!(shows(used(false)) && !shows(used(true)));
}

#[test]
fn other_keys_and_versions_are_told_apart() {
    let hello = |sealed| used(sealed).log.swap_remove(0).1;
    let mut other =
        Pair::new([(); 2].map(|()| Secret::new(b"other")), 1500, QpType::Srd, Impairment::default(), 0);
    assert_eq!(assert_ignored(&mut other, 1, &hello(true)), Reject::Key);
    assert_eq!(assert_ignored(&mut other, 1, &hello(false)), Reject::Key);
    assert_eq!(assert_ignored(&mut calm(false), 1, &hello(true)), Reject::Key);
    let older = [&[1, packet::HELLO], &hello(false)[2..]].concat();
    assert_eq!(assert_ignored(&mut calm(false), 1, &older), Reject::Version(1));
}

#[test]
fn a_restarted_peer_is_not_taken_for_the_old_one() {
    for qkey in [7, 8] {
        let mut pair = used(true);
        let born = (pair.now, 1 + (pair.now - pair.start).as_nanos() as u64);
        pair.hosts[1] = Host::new(2, qkey, Secret::new(b"shared"), 1500, QpType::Srd, born);
        for (_, packet) in pair.log.clone().into_iter().filter(|(to, _)| *to == 1) {
            // Under the same qkey only its age could tell an old hello, and clocks may differ.
            if qkey == 8 || packet[1] & !packet::SEALED != packet::HELLO {
                assert_ignored(&mut pair, 1, &packet);
            }
        }
        let restarted = pair.now;
        pair.hosts[0].post(9, Op::Write, 8, false);
        pair.finish();
        assert_eq!(pair.hosts[0].failure(), Some(Status::BadDestQpn));
        assert!(pair.hosts[1].executor.moved.is_empty() && pair.now - restarted < TIMEOUT / 10);
    }
}

#[test]
fn reads_asked_for_before_the_mtu_shrank_are_still_served() {
    let mut pair = Pair::new(secrets(true), 9001, QpType::Srd, Impairment::default(), 0);
    pair.hosts[0].post(0, Op::Send, 8, false);
    pair.finish();
    pair.hosts[1].transport.inflows[0].session.packet_size = 1472;
    pair.hosts[0].post(1, Op::Read, 50_000, false);
    pair.finish();
    assert_eq!((pair.hosts[0].initiator.moved[&1], pair.hosts[0].initiator.corrupt), (50_000, false));
}

#[test]
fn a_new_flow_ends_its_senders_last_one() {
    let mut pair = used(true);
    pair.now += Duration::from_millis(1);
    let (dest, now) = (pair.hosts[1].transport.addr, pair.now);
    let old = pair.hosts[1].transport.inflows.iter().next().unwrap().1.id;
    pair.hosts[0].transport.open(dest, now);
    let hello = pair.hosts[0].transport.outbox.wire.packets.pop().unwrap();
    pair.hosts[1].receive(&hello, now).unwrap();
    assert_eq!(pair.hosts[1].executor.streams, 1);
    assert!(pair.hosts[1].transport.inflows.iter().all(|(_, inflow)| inflow.id != old));
}
