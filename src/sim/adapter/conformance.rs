//! What every link has to do, as seen through a queue pair. Each case runs on each link.

use super::testing::{End, Link, QKEY, pattern, wr};
use crate::sim::host::device_counter;
use crate::sim::work::{Access, MAX_PACKET, Op, QpState, Remote, SendWr, Sgl, Status, WcKind, WrFlags};

/// Around each size at which a link changes its way of copying.
const RDMA_SIZES: [usize; 9] = [1, 8, 129, 4096, MAX_PACKET + 1, 24 << 10, 65_537, 300_000, (2 << 20) + 5];

macro_rules! on_each_link {
    ($(fn $name:ident($a:pat, $b:pat) $body:block)+) => {$(
        mod $name {
            #[test]
            fn shm() {
                super::$name(super::End::pair(super::Link::Shm));
            }

            #[test]
            fn shm_without_attach() {
                super::$name(super::End::pair(super::Link::ShmWithoutAttach));
            }

            #[test]
            fn udp() {
                super::$name(super::End::pair(super::Link::Udp));
            }
        }

        fn $name([$a, $b]: [End; 2]) $body
    )+};
}

on_each_link! {
    fn a_send_arrives_whole(mut a, mut b) {
        for len in [0, 1, 48, 49, 2048, MAX_PACKET] {
            let (from, into) = (a.mr(pattern(len)), b.mr(vec![0; len + 1]));
            b.qp.post_recv(9, &into.sgl(0, len + 1));
            let local = from.sgl(0, len);
            assert_eq!(a.run(SendWr { imm: Some(5), ..wr(1, Op::Send, &local, Remote::default()) }), Status::Ok);
            let wc = b.take(1)[0];
            assert_eq!((wc.wr_id, wc.kind, wc.status), (9, WcKind::Recv, Status::Ok));
            assert_eq!((wc.len, wc.imm, wc.peer), (len, Some(5), b.peer));
            assert_eq!(into.bytes(), [pattern(len), vec![0]].concat());
        }
    }

    fn each_send_of_a_burst_arrives_once(mut a, mut b) {
        let (from, into) = (a.mr(pattern(1000)), b.mr(vec![0; 1000]));
        (0..2000).for_each(|id| b.qp.post_recv(id, &into.sgl(0, 1000)));
        let local = from.sgl(0, 1000);
        (0..2000).for_each(|id| a.post(SendWr { imm: Some(id), ..wr(id.into(), Op::Send, &local, Remote::default()) }));
        let sent = Vec::from_iter(a.take(2000).iter().filter(|wc| wc.status.is_ok()).map(|wc| wc.wr_id as u32));
        let received = Vec::from_iter(b.take(2000).iter().filter_map(|wc| wc.imm));
        for mut ids in [sent, received] {
            ids.sort_unstable();
            assert_eq!(ids, Vec::from_iter(0..2000));
        }
    }

    fn a_send_needs_a_receive_that_holds_it(mut a, mut b) {
        let (from, into) = (a.mr(pattern(16)), b.mr(vec![0; 8]));
        a.qp.configure(QKEY, 0, QpState::Rts);
        assert_eq!(a.run(wr(1, Op::Send, &from.sgl(0, 16), Remote::default())), Status::Rnr);
        b.qp.post_recv(9, &into.sgl(0, 8));
        assert_eq!(a.run(wr(2, Op::Send, &from.sgl(0, 16), Remote::default())), Status::RemoteBadLength);
    }

    fn rdma_moves_just_its_bytes(mut a, b) {
        for len in RDMA_SIZES {
            let (from, target, back) = (a.mr(pattern(len)), b.mr(vec![0; len + 6]), a.mr(vec![0; len + 2]));
            assert_eq!(a.run(wr(1, Op::Write, &from.sgl(0, len), target.at(3))), Status::Ok);
            assert!(target.bytes() == [vec![0; 3], pattern(len), vec![0; 3]].concat(), "a write of {len}");
            assert_eq!(a.run(wr(2, Op::Read, &back.sgl(1, len), target.at(3))), Status::Ok);
            assert!(back.bytes() == [vec![0], pattern(len), vec![0]].concat(), "a read of {len}");
        }
        let counted = |name| device_counter(&b.host.0.table, name).unwrap() as usize;
        assert_eq!([counted("rdma_write_recv_bytes"), counted("rdma_read_resp_bytes")], [RDMA_SIZES.iter().sum::<usize>(); 2]);
    }

    fn a_write_in_order_lands(mut a, b) {
        let (from, target) = (a.mr(pattern(5000)), b.mr(vec![0; 5000]));
        let (local, flags) = (from.sgl(0, 5000), WrFlags::SIGNALED | WrFlags::IN_ORDER);
        assert_eq!(a.run(SendWr { flags, ..wr(1, Op::Write, &local, target.at(0)) }), Status::Ok);
        assert!(target.bytes() == pattern(5000));
    }

    fn immediate_data_comes_after_the_bytes(mut a, mut b) {
        for len in RDMA_SIZES {
            let (from, target) = (a.mr(pattern(len)), b.mr(vec![0; len]));
            b.qp.post_recv(9, Sgl::NONE);
            let local = from.sgl(0, len);
            a.post(SendWr { imm: Some(7), ..wr(1, Op::Write, &local, target.at(0)) });
            let wc = b.take(1)[0];
            assert!(target.bytes() == pattern(len), "{len}");
            assert_eq!((wc.wr_id, wc.kind, wc.len, wc.imm), (9, WcKind::RecvWrite, len, Some(7)));
            assert_eq!(a.take(1)[0].status, Status::Ok);
        }
    }

    fn bad_rdma_moves_nothing_and_fails_alone(mut a, b) {
        for len in [8, 300_000] {
            let [good, closed] = [(); 2].map(|()| b.mr(vec![0; len]));
            let (private, from) = (b.mr_with(vec![0; len], Access::LOCAL_WRITE), a.mr(pattern(len)));
            b.pd.deregister(&closed.0);
            let wrong_key = Remote { rkey: good.0.key ^ 1 << 30, ..good.at(0) };
            for remote in [good.at(1), wrong_key, closed.at(0), private.at(0)] {
                for op in [Op::Write, Op::Read] {
                    assert_eq!(a.run(wr(1, op, &from.sgl(0, len), remote)), Status::BadAddress);
                }
            }
            assert_eq!(a.run(wr(2, Op::Read, &a.mr(pattern(len)).sgl(0, len), good.at(0))), Status::Ok);
            assert!([good, closed, private].iter().all(|mr| mr.bytes() == vec![0; len]));
            assert!(from.bytes() == pattern(len));
        }
    }

    fn rdma_needs_an_address_handle_at_the_target(mut a, b) {
        let (from, target) = (a.mr(pattern(8)), b.mr(vec![0; 8]));
        let (local, flags) = (from.sgl(0, 8), WrFlags::SIGNALED | WrFlags::NO_AH_CHECK);
        assert_eq!(a.run(wr(1, Op::Write, &local, target.at(0))), Status::Ok);
        b.pd.remove_ah(b.peer.gid);
        assert_eq!(a.run(wr(2, Op::Write, &local, target.at(0))), Status::UnknownPeer);
        assert_eq!(a.run(SendWr { flags, ..wr(3, Op::Write, &local, target.at(0)) }), Status::Ok);
    }

    fn a_stale_qkey_is_refused(mut a, mut b) {
        let (from, target) = (a.mr(pattern(8)), b.mr(vec![0; 8]));
        b.qp.post_recv(9, &target.sgl(0, 8));
        a.peer.qkey += 1;
        for op in [Op::Send, Op::Write, Op::Read] {
            assert_eq!(a.run(wr(1, op, &from.sgl(0, 8), target.at(0))), Status::BadDestQpn);
        }
        assert_eq!((target.bytes(), from.bytes()), (vec![0; 8], pattern(8)));
    }

    fn work_for_a_closed_peer_fails(mut a, b) {
        let (from, target) = (a.mr(pattern(8)), b.mr(vec![0; 8]));
        assert_eq!(a.run(wr(1, Op::Read, &from.sgl(0, 8), target.at(0))), Status::Ok);
        drop(b.qp);
        for op in [Op::Write, Op::Read, Op::Send] {
            assert_eq!(a.run(wr(2, op, &from.sgl(0, 8), target.at(0))), Status::BadDestQpn);
        }
    }

    fn nothing_lands_after_a_close(mut a, b) {
        const LEN: usize = 1 << 20;
        let (from, target) = (a.mr(pattern(LEN)), b.mr(vec![0; LEN]));
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                std::iter::repeat_with(|| a.run(wr(1, Op::Write, &from.sgl(0, LEN), target.at(0)))).find(|status| !status.is_ok())
            });
            while target.0.span.view().read::<u8>(0) == 0 && !writer.is_finished() {
                std::thread::yield_now();
            }
            b.pd.deregister(&target.0);
            target.0.span.write(vec![0; LEN].as_slice().into());
            assert_eq!(writer.join().unwrap(), Some(Status::BadAddress));
        });
        assert!(target.bytes() == vec![0; LEN]);
    }
}
