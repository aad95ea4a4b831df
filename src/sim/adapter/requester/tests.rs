use std::sync::Arc;

use crate::sim::adapter::events::Events;
use crate::sim::adapter::qp::{Listener, Qp};
use crate::sim::adapter::testing::{End, Host, Link, QKEY, pattern, wr};
use crate::sim::host::Profile;
use crate::sim::work::{
    Access, Op, QpConfig, QpState, QpType, Remote, SendWr, Sgl, Status, Wc, WcKind, WrFlags,
};

fn send(wr_id: u64, local: &Sgl) -> SendWr<'_> {
    wr(wr_id, Op::Send, local, Remote::default())
}

fn outcomes(wcs: Vec<Wc>) -> Vec<(u64, Status)> {
    let mut outcomes = Vec::from_iter(wcs.iter().map(|wc| (wc.wr_id, wc.status)));
    outcomes.sort_by_key(|(wr_id, _)| *wr_id);
    outcomes
}

#[test]
fn an_unsignalled_request_reports_only_failure() {
    let [mut a, b] = End::pair(Link::Shm);
    let (local, target) = (a.mr(pattern(8)).sgl(0, 8), b.mr(vec![0; 8]));
    for (wr_id, offset) in [(1, 0), (2, 1), (3, 0), (4, 0), (5, 1)] {
        a.post(SendWr { flags: WrFlags::empty(), ..wr(wr_id, Op::Write, &local, target.at(offset)) });
    }
    a.poll_until(|a| a.qp.posting().outstanding() == 0);
    a.qp.poll(&mut a.wcs);
    assert_eq!(outcomes(a.wcs), [(2, Status::BadAddress), (5, Status::BadAddress)]);
}

#[test]
fn a_local_key_has_to_cover_the_buffer_and_allow_the_access() {
    let [mut a, b] = End::pair(Link::Shm);
    let (read_only, target) = (a.mr_with(pattern(8), Access::empty()), b.mr(vec![0; 8]));
    assert_eq!(a.run(wr(1, Op::Read, &read_only.sgl(0, 8), target.at(0))), Status::InvalidLkey);
    let elsewhere = Sgl::one(target.0.span, read_only.0.key);
    assert_eq!(a.run(wr(2, Op::Write, &elsewhere, target.at(0))), Status::InvalidLkey);
    assert_eq!(a.run(wr(3, Op::Write, &read_only.sgl(0, 8), target.at(0))), Status::Ok);
    a.pd.deregister(&read_only.0);
    assert_eq!(a.run(wr(4, Op::Write, &read_only.sgl(0, 8), target.at(0))), Status::InvalidLkey);
}

#[test]
fn refused_sends_wait_for_receives_without_holding_up_rdma() {
    let [mut a, mut b] = End::pair(Link::Shm);
    let (local, into) = (a.mr(pattern(8)).sgl(0, 8), b.mr(vec![0; 8]));
    (0..50).for_each(|wr_id| a.post(send(wr_id, &local)));
    b.qp.park();
    assert_eq!(a.run(wr(50, Op::Write, &local, into.at(0))), Status::Ok);
    assert_eq!(a.qp.posting().outstanding(), 50);
    (0..50).for_each(|wr_id| b.qp.post_recv(wr_id, &into.sgl(0, 8)));
    let all = Vec::from_iter((0..50).map(|wr_id| (wr_id, Status::Ok)));
    assert_eq!([outcomes(a.take(50)), outcomes(b.take(50))], [all.clone(), all]);
    assert_eq!(a.qp.posting().outstanding(), 0);
}

#[test]
fn a_control_message_outlasts_the_retry_count() {
    let [mut a, mut b] = End::pair(Link::Shm);
    a.qp.configure(QKEY, 2, QpState::Rts);
    a.post(SendWr { flags: WrFlags::SIGNALED | WrFlags::CONTROL, ..send(1, Sgl::NONE) });
    assert_eq!(a.run(send(2, Sgl::NONE)), Status::Rnr);
    b.qp.post_recv(9, Sgl::NONE);
    assert_eq!(outcomes(a.take(1)), [(1, Status::Ok)]);
}

#[test]
fn a_flush_ends_each_request_once() {
    let [mut a, _b] = End::pair(Link::Shm);
    let local = a.mr(pattern(8000)).sgl(0, 8000);
    // More than the lane holds, so that some have yet to start.
    (0..200).for_each(|wr_id| a.post(send(wr_id, &local)));
    assert!(a.qp.flush());
    assert_eq!(outcomes(a.take(200)), Vec::from_iter((0..200).map(|wr_id| (wr_id, Status::Flushed))));
    assert!(!a.qp.poll(&mut a.wcs) && a.qp.posting().outstanding() == 0);
}

#[test]
fn a_failed_route_is_replaced() {
    let [mut a, b] = End::pair(Link::Shm);
    let first = a.qp.posting().route(a.peer);
    drop(b.qp);
    assert_eq!(a.run(send(1, Sgl::NONE)), Status::BadDestQpn);
    let mut successor = End::new(b.host);
    assert_eq!(successor.qp.addr(), a.peer);
    successor.qp.post_recv(9, Sgl::NONE);
    a.post(send(2, Sgl::NONE));
    let wc = a.take(1)[0];
    assert!(wc.status.is_ok() && wc.kind != WcKind::Sent(Op::Send, first) && !a.qp.posting().is_open(first));
}

struct Panics;

impl Listener for Panics {
    fn notify(&self, _: &mut Events) {
        panic!("on the service thread");
    }
}

#[test]
fn a_panic_on_the_service_thread_fails_that_queue_pair_alone() {
    let [mut a, mut b] = End::pair(Link::Shm);
    let mut doomed = End::with_listener(a.host.clone(), Arc::new(Panics));
    (0..2).for_each(|wr_id| doomed.qp.post_recv(wr_id, Sgl::NONE));
    let healthy = std::mem::replace(&mut a.peer, doomed.qp.addr());
    assert_eq!(a.run(send(1, Sgl::NONE)), Status::Ok);
    assert_eq!(outcomes(doomed.take(2)), [(0, Status::Ok), (1, Status::Flushed)]);
    a.peer = healthy;
    b.qp.post_recv(9, Sgl::NONE);
    assert_eq!(a.run(send(2, Sgl::NONE)), Status::Ok);
}

#[test]
fn limits_come_from_the_profile_and_count_for_each_host() {
    let hosts = [(); 2].map(|()| Host::new(Link::Shm, Profile { max_qp: 1, ..Profile::EFA1 }));
    let [mut a, mut b] = hosts.map(End::new);
    assert_eq!((a.qp.addr().qpn, b.qp.addr().qpn), (0, 0));
    let config = QpConfig { kind: QpType::Srd, offloads: false, unsolicited_writes: false };
    assert_eq!(Qp::create(&a.host.0, &a.pd, config, Arc::new(Panics)).err().unwrap().errno, libc::ENOMEM);
    a.peer = b.qp.addr();
    assert_eq!(a.run(send(1, Sgl::NONE)), Status::Unreachable);
}
