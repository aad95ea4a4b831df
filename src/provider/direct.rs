//! `efa-direct` and datagram endpoints: each call is one work request.

use slab::Slab;

use super::abi::*;
use super::cq::Failure;
use super::ep::{Queue, room};
use super::options::Options;
use super::outlets::Outlets;
use super::request::{QUIET, Receipt, Rx, Tx, with_data};
use crate::efa::*;
use crate::error::Result;

#[derive(Default)]
pub struct Direct {
    sends: Slab<Receipt>,
    receives: Slab<Receipt>,
}

fn check_keys(sgl: &Sgl) -> Result<()> {
    let keyed = sgl.entries().all(|(_, lkey)| lkey != Sgl::UNKEYED);
    ensure!(keyed, libc::EINVAL, "a buffer has no descriptor, which FI_MR_LOCAL requires");
    Ok(())
}

fn check_context(receipt: Receipt) -> Result<Receipt> {
    ensure!(
        receipt.context != 0 || !receipt.wanted,
        libc::EINVAL,
        "the context is NULL, and FI_CONTEXT2 requires one"
    );
    Ok(receipt)
}

impl Direct {
    #[allow(clippy::too_many_arguments)]
    pub fn transmit(
        &mut self,
        qp: &mut Qp,
        mut outlets: Outlets,
        options: &Options,
        queue: &Queue,
        tx: &Tx,
        flags: u64,
        dest: Addr,
    ) -> Result<()> {
        let (op, in_order) = match tx.kind & (FI_WRITE | FI_READ) {
            FI_WRITE => (Op::Write, options.writes_in_order),
            FI_READ => (Op::Read, false),
            _ => (Op::Send, options.sends_in_order),
        };
        let one_sge = op == Op::Send || tx.sgl.count() <= limits::MAX_RDMA_SGE;
        ensure!(one_sge, libc::EINVAL, "the device's RDMA takes one iov");
        // Small sends go inline, and then no descriptor is looked at.
        let inline = op == Op::Send && tx.sgl.len() <= limits::MAX_INLINE;
        let mut local = tx.sgl.clone();
        if inline {
            local.forget_keys();
        } else {
            check_keys(&local)?;
        }
        let receipt = check_context(tx.receipt(flags))?;
        ensure!(self.sends.len() < queue.size, libc::EAGAIN, "the send queue is full");
        drop(room(qp, queue)?);

        let mut wr = SendWr {
            imm: tx.imm(),
            remote: tx.remote,
            ..SendWr::new(Wc::ANONYMOUS, op, WrFlags::empty(), &local)
        };
        wr.flags.set(WrFlags::INLINE, inline);
        wr.flags.set(WrFlags::IN_ORDER, in_order);
        if op == Op::Send && flags & QUIET != 0 {
            outlets.count(tx.kind);
        } else {
            (wr.wr_id, wr.flags) = (self.sends.insert(receipt) as u64, wr.flags | WrFlags::SIGNALED);
        }
        qp.post_send(dest, &wr);
        Ok(())
    }

    pub fn recv(&mut self, qp: &mut Qp, queue: &Queue, rx: &Rx, flags: u64, prefix: usize) -> Result<()> {
        ensure!(rx.sgl.len() >= prefix, libc::EINVAL, "the buffer must start with the {prefix}-byte prefix");
        check_keys(&rx.sgl)?;
        let receipt = check_context(rx.receipt(flags))?;
        ensure!(self.receives.len() < queue.size, libc::EAGAIN, "the receive queue is full");
        qp.engine().post_recv(self.receives.insert(receipt) as u64, &rx.sgl);
        Ok(())
    }

    #[inline(never)]
    pub fn progress(&mut self, qp: &mut Qp, outlets: Outlets) -> bool {
        qp.poll(&mut Completing(self, outlets))
    }
}

struct Completing<'a>(&'a mut Direct, Outlets<'a>);

impl Sink for Completing<'_> {
    fn done(&mut self, wc: Wc) {
        let (Self(direct, outlets), failure) = (self, Failure::of(wc.status, wc.peer));
        match wc.kind {
            WcKind::Sent(..) => {
                let injected = Receipt { context: 0, kind: FI_MSG | FI_SEND, wanted: false };
                outlets.sent(direct.sends.try_remove(wc.wr_id as usize).unwrap_or(injected), wc.len, failure);
            }
            WcKind::Recv => {
                let receipt = direct.receives.remove(wc.wr_id as usize);
                outlets.received(
                    with_data(receipt.entry(wc.len), wc.imm),
                    receipt.wanted,
                    Some(wc.peer),
                    failure,
                );
            }
            WcKind::RecvWrite => outlets.written(Some(direct.receives.remove(wc.wr_id as usize)), &wc),
            WcKind::UnsolicitedWrite => outlets.written(None, &wc),
        }
    }
}
