//! Completion queues, and their entries in the terms of verbs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use super::abi::{
    IBV_WC_BAD_RESP_ERR, IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR, IBV_WC_RDMA_WRITE,
    IBV_WC_RECV, IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_REM_ABORT_ERR, IBV_WC_REM_ACCESS_ERR,
    IBV_WC_REM_INV_RD_REQ_ERR, IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_OP_ERR, IBV_WC_RESP_TIMEOUT_ERR,
    IBV_WC_RNR_RETRY_EXC_ERR, IBV_WC_SEND, IBV_WC_SUCCESS, IBV_WC_WITH_IMM, IBV_WC_WR_FLUSH_ERR, ibv_wc,
};
use super::channel::Channel;
use super::device::Device;
use crate::efa::shared::{Completion, Opcode, SharedCq};
use crate::efa::{self, Op, Owner, Status};
use crate::error::Result;
use crate::logging::error_once;
use crate::os::clock;

/// In place of an AH's number, for a sender that has none.
pub const NO_AH: u16 = 0xffff;

pub struct Cq {
    pub shared: Arc<SharedCq>,
    pub size: usize,
    channel: Option<Arc<Channel>>,
    /// The address by which the program knows it.
    handle: usize,
    acked: AtomicU32,
    pub device: Arc<Device>,
}

impl Cq {
    pub fn create(
        device: &Arc<Device>,
        size: usize,
        channel: Option<Arc<Channel>>,
        handle: usize,
    ) -> Result<Arc<Self>> {
        ensure!(size > 0, libc::EINVAL, "a CQ needs room for an entry");
        let (size, owner) = (size.next_power_of_two(), Owner { handle, user_data: 0 });
        let events =
            channel.clone().map(|channel| efa::Channel::passing_on(move |owner| channel.send(owner.handle)));
        let shared = SharedCq::create(&device.context, &*device.background()?, size, events, owner)?;
        Ok(Arc::new(Self { shared, size, channel, handle, acked: 0.into(), device: device.clone() }))
    }

    pub fn poll(&self, most: usize, mut each: impl FnMut(usize, &Completion)) -> Result<usize> {
        let polled = self.shared.poll(most, |index, mut completion| {
            self.device.tracker.iter().for_each(|tracker| tracker.polled(&mut completion));
            each(index, &completion);
            Ok(())
        });
        if let Err(error) = &polled {
            // EFA raises no event for it, so this is all the news that there will be.
            error_once!("{error}, and its QPs have failed");
            self.device.tracker.iter().for_each(|tracker| tracker.overflowed(self.size));
        }
        polled
    }

    pub fn send_event(&self) {
        self.channel.iter().for_each(|channel| channel.send(self.handle));
    }

    pub fn has_channel(&self) -> bool {
        self.channel.is_some()
    }

    pub fn ack(&self, events: u32) {
        self.acked.fetch_add(events, Ordering::SeqCst);
    }
}

impl Drop for Cq {
    /// As in libibverbs, it waits until the events that have been read are acknowledged.
    fn drop(&mut self) {
        self.shared.destroy();
        let (read, started) =
            (self.channel.as_ref().map_or(0, |channel| channel.withdraw(self.handle)), Instant::now());
        while (read.wrapping_sub(self.acked.load(Ordering::SeqCst)) as i32) > 0 {
            if started.elapsed() > Duration::from_secs(2) {
                self.device.tracker.iter().for_each(|tracker| tracker.awaits_acks());
            }
            clock::sleep(Duration::from_millis(1));
        }
    }
}

pub fn to_wc(Completion { wr_id, opcode, status, len, imm, qpn, source, .. }: &Completion) -> ibv_wc {
    ibv_wc {
        wr_id: *wr_id,
        status: wc_status(*status),
        opcode: match opcode {
            Opcode::Sent(Op::Write) => IBV_WC_RDMA_WRITE,
            // EFA says this of a read too.
            Opcode::Sent(_) => IBV_WC_SEND,
            Opcode::Recv => IBV_WC_RECV,
            Opcode::Written { .. } => IBV_WC_RECV_RDMA_WITH_IMM,
        },
        vendor_err: *status as u32,
        byte_len: if matches!(opcode, Opcode::Sent(_)) { 0 } else { *len as u32 },
        imm_data: imm.unwrap_or(0).to_be(),
        qp_num: (*qpn).into(),
        src_qp: source.map_or(0, |(src, _)| src.qpn.into()),
        wc_flags: if imm.is_some() { IBV_WC_WITH_IMM } else { 0 },
        slid: source.map_or(0, |(_, ahn)| ahn.unwrap_or(NO_AH)),
        ..Default::default()
    }
}

fn wc_status(status: Status) -> u32 {
    match status {
        Status::Ok => IBV_WC_SUCCESS,
        Status::Flushed => IBV_WC_WR_FLUSH_ERR,
        Status::QpInternalError | Status::UnsupportedOp | Status::InvalidAh => IBV_WC_LOC_QP_OP_ERR,
        Status::InvalidLkey => IBV_WC_LOC_PROT_ERR,
        Status::LocalBadLength => IBV_WC_LOC_LEN_ERR,
        Status::BadAddress => IBV_WC_REM_ACCESS_ERR,
        Status::RemoteAbort => IBV_WC_REM_ABORT_ERR,
        Status::BadDestQpn => IBV_WC_REM_INV_RD_REQ_ERR,
        Status::Rnr => IBV_WC_RNR_RETRY_EXC_ERR,
        Status::RemoteBadLength | Status::FeatureMismatch => IBV_WC_REM_INV_REQ_ERR,
        Status::BadResponse => IBV_WC_BAD_RESP_ERR,
        Status::Unresponsive | Status::Unreachable => IBV_WC_RESP_TIMEOUT_ERR,
        Status::UnknownPeer => IBV_WC_REM_OP_ERR,
    }
}
