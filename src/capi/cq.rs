//! Completion queues and channels.

use std::ffi::{c_char, c_int};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::boundary::{
    Growable, Handle, Out, check_array, deadline, destroy, flag_if, guard, guard_count, install, known_flags,
    object, publish, read_struct, reserve, write_struct,
};
use super::device::{OpenContext, efa_context, working};
use crate::efa::shared::{Completion, Opcode, SharedCq};
use crate::efa::{Channel, Op, Owner, Status};

/// A completion queue.
pub struct efa_cq;
/// A completion channel: a descriptor that tells of armed CQs.
pub struct efa_channel;

pub struct OpenChannel {
    channel: Arc<Channel>,
    context: Arc<OpenContext>,
}

pub struct OpenCq {
    pub cq: Arc<SharedCq>,
    _channel: Option<Arc<OpenChannel>>,
    pub context: Arc<OpenContext>,
}

impl Drop for OpenCq {
    fn drop(&mut self) {
        self.cq.destroy();
    }
}

impl Handle for efa_cq {
    type Object = OpenCq;
    const NAME: &str = "CQ";
}

impl Handle for efa_channel {
    type Object = OpenChannel;
    const NAME: &str = "channel";
}

/// Makes a channel, which any number of the context's CQs may share.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_create_channel(ctx: *mut efa_context, channel: *mut *mut efa_channel) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointer.
        let (out, context) = (unsafe { Out::new(channel) }?, working(ctx)?);
        out.set(publish(Arc::new(OpenChannel { channel: Channel::new(true)?, context })))
    })
}

/// Returns a descriptor that is readable while the channel has an event. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn efa_channel_fd(channel: *mut efa_channel) -> c_int {
    guard_count(|| Ok(object(channel)?.channel.descriptor().map_or(-1, |fd| fd.as_raw_fd()) as usize))
}

/// Takes the channel's oldest event, and gives its CQ and, unless `user_data` is NULL, that CQ's
/// user data. Waits for `timeout_ms`, or for ever if that is negative, and then gives -EAGAIN.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_get_cq_event(
    channel: *mut efa_channel,
    timeout_ms: c_int,
    cq: *mut *mut efa_cq,
    user_data: *mut u64,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (out, user_data) = unsafe { (Out::new(cq)?, Out::new(user_data)) };
        let owner = object(channel)?.channel.take(deadline(timeout_ms))?;
        let _ = user_data.and_then(|out| out.set(owner.user_data));
        out.set(std::ptr::without_provenance_mut(owner.handle))
    })
}

/// Gives -EBUSY while a CQ has the channel, or a thread waits on it.
#[unsafe(no_mangle)]
pub extern "C" fn efa_destroy_channel(channel: *mut efa_channel) -> c_int {
    guard(|| destroy(channel))
}

/// What a CQ is made with.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_cq_init_attr {
    /// Exactly how many completions it holds: 1 to max_cqe.
    pub cqe: u32,
    /// None is defined yet.
    pub flags: u32,
    /// May be NULL.
    pub channel: *mut efa_channel,
    /// Given back in events.
    pub user_data: u64,
}

// SAFETY: integers and a handle.
unsafe impl Growable for efa_cq_init_attr {}

/// Makes a CQ. Gives -ENOMEM at the device's limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_create_cq(
    ctx: *mut efa_context,
    attr: *const efa_cq_init_attr,
    size: usize,
    cq: *mut *mut efa_cq,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (attr, out) = unsafe { (read_struct(attr, size)?, Out::new(cq)?) };
        let context = object(ctx)?;
        known_flags("CQ flags", attr.flags, 0)?;
        let _channel = (!attr.channel.is_null()).then(|| object(attr.channel)).transpose()?;
        let is_ours = _channel.as_ref().is_none_or(|open| Arc::ptr_eq(&open.context, &context));
        ensure!(is_ours, libc::EINVAL, "the channel belongs to another device");
        let handle = reserve::<efa_cq>();
        let owner = Owner { handle: handle.addr(), user_data: attr.user_data };
        let channel = _channel.as_ref().map(|open| open.channel.clone());
        let cq =
            SharedCq::create(&context.context, context.background()?, attr.cqe as usize, channel, owner)?;
        out.set(install(handle, Arc::new(OpenCq { cq, _channel, context })))
    })
}

/// Gives -EBUSY while a QP has the CQ. Its unread events go with it.
#[unsafe(no_mangle)]
pub extern "C" fn efa_destroy_cq(cq: *mut efa_cq) -> c_int {
    guard(|| destroy(cq))
}

/// Asks for one event on the CQ's channel, as soon as the CQ is not empty: at once, if it is not now.
#[unsafe(no_mangle)]
pub extern "C" fn efa_arm_cq(cq: *mut efa_cq) -> c_int {
    guard(|| object(cq)?.cq.arm())
}

/// efa_wc.opcode: a send, with or without immediate data.
pub const EFA_WC_SEND: u32 = 0;
/// An RDMA write, with or without immediate data.
pub const EFA_WC_RDMA_WRITE: u32 = 1;
/// An RDMA read.
pub const EFA_WC_RDMA_READ: u32 = 2;
/// A receive that a send filled, or that failed.
pub const EFA_WC_RECV: u32 = 128;
/// A peer's RDMA write with immediate data.
pub const EFA_WC_RECV_RDMA_WITH_IMM: u32 = 129;

/// efa_wc.flags: imm_data is set.
pub const EFA_WC_WITH_IMM: u32 = 1;
/// No receive was used up, and wr_id is 0.
pub const EFA_WC_UNSOLICITED: u32 = 2;

/// efa_wc.src_ah: the PD has no AH for the sender.
pub const EFA_AH_NONE: u32 = 0xffff;

/// efa_wc.status: EFA's own numbers. efa_status_text describes each.
pub const EFA_STATUS_OK: u32 = 0;
pub const EFA_STATUS_FLUSHED: u32 = 1;
pub const EFA_STATUS_LOCAL_QP_INTERNAL_ERROR: u32 = 2;
pub const EFA_STATUS_LOCAL_UNSUPPORTED_OP: u32 = 3;
pub const EFA_STATUS_LOCAL_INVALID_AH: u32 = 4;
pub const EFA_STATUS_LOCAL_INVALID_LKEY: u32 = 5;
pub const EFA_STATUS_LOCAL_BAD_LENGTH: u32 = 6;
pub const EFA_STATUS_REMOTE_BAD_ADDRESS: u32 = 7;
pub const EFA_STATUS_REMOTE_ABORT: u32 = 8;
pub const EFA_STATUS_REMOTE_BAD_DEST_QPN: u32 = 9;
pub const EFA_STATUS_REMOTE_RNR: u32 = 10;
pub const EFA_STATUS_REMOTE_BAD_LENGTH: u32 = 11;
pub const EFA_STATUS_REMOTE_BAD_STATUS: u32 = 12;
pub const EFA_STATUS_LOCAL_UNRESP_REMOTE: u32 = 13;
pub const EFA_STATUS_REMOTE_UNKNOWN_PEER: u32 = 14;
pub const EFA_STATUS_LOCAL_UNREACH_REMOTE: u32 = 15;
pub const EFA_STATUS_REMOTE_FEATURE_MISMATCH: u32 = 18;
static_assertions::const_assert!(
    EFA_STATUS_OK == Status::Ok as u32
        && EFA_STATUS_FLUSHED == Status::Flushed as u32
        && EFA_STATUS_LOCAL_QP_INTERNAL_ERROR == Status::QpInternalError as u32
        && EFA_STATUS_LOCAL_UNSUPPORTED_OP == Status::UnsupportedOp as u32
        && EFA_STATUS_LOCAL_INVALID_AH == Status::InvalidAh as u32
        && EFA_STATUS_LOCAL_INVALID_LKEY == Status::InvalidLkey as u32
        && EFA_STATUS_LOCAL_BAD_LENGTH == Status::LocalBadLength as u32
        && EFA_STATUS_REMOTE_BAD_ADDRESS == Status::BadAddress as u32
        && EFA_STATUS_REMOTE_ABORT == Status::RemoteAbort as u32
        && EFA_STATUS_REMOTE_BAD_DEST_QPN == Status::BadDestQpn as u32
        && EFA_STATUS_REMOTE_RNR == Status::Rnr as u32
        && EFA_STATUS_REMOTE_BAD_LENGTH == Status::RemoteBadLength as u32
        && EFA_STATUS_REMOTE_BAD_STATUS == Status::BadResponse as u32
        && EFA_STATUS_LOCAL_UNRESP_REMOTE == Status::Unresponsive as u32
        && EFA_STATUS_REMOTE_UNKNOWN_PEER == Status::UnknownPeer as u32
        && EFA_STATUS_LOCAL_UNREACH_REMOTE == Status::Unreachable as u32
        && EFA_STATUS_REMOTE_FEATURE_MISMATCH == Status::FeatureMismatch as u32
);

/// A completion status in words. The text is never NULL and never freed.
#[unsafe(no_mangle)]
pub extern "C" fn efa_status_text(status: u32) -> *const c_char {
    Status::from_number(status.into()).map_or(c"unknown status", Status::words).as_ptr()
}

/// A work completion.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_wc {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub flags: u32,
    /// 0 on failure. On UD, a receive's includes the 40 bytes before the payload.
    pub byte_len: u32,
    pub imm_data: u32,
    pub qp_num: u32,
    /// For what was received: the sender's QP number.
    pub src_qp_num: u32,
    /// The number of our AH for the sender, or EFA_AH_NONE.
    pub src_ah: u32,
    /// The sender's GID if there is no such AH, and else zeros.
    pub src_gid: [u8; 16],
}

// SAFETY: integers only.
unsafe impl Growable for efa_wc {}

fn record(done: &Completion) -> efa_wc {
    let unsolicited = done.opcode == Opcode::Written { unsolicited: true };
    efa_wc {
        wr_id: done.wr_id,
        status: done.status as u32,
        opcode: match done.opcode {
            Opcode::Sent(Op::Send) => EFA_WC_SEND,
            Opcode::Sent(Op::Read) => EFA_WC_RDMA_READ,
            Opcode::Sent(_) => EFA_WC_RDMA_WRITE,
            Opcode::Recv => EFA_WC_RECV,
            Opcode::Written { .. } => EFA_WC_RECV_RDMA_WITH_IMM,
        },
        flags: flag_if(done.imm.is_some(), EFA_WC_WITH_IMM) | flag_if(unsolicited, EFA_WC_UNSOLICITED),
        byte_len: done.len as u32,
        imm_data: done.imm.unwrap_or(0),
        qp_num: done.qpn.into(),
        src_qp_num: done.source.map_or(0, |(addr, _)| addr.qpn.into()),
        src_ah: done.source.and_then(|(_, ahn)| ahn).map_or(EFA_AH_NONE, u32::from),
        src_gid: match done.source {
            Some((addr, None)) => addr.gid.to_bytes(),
            _ => [0; 16],
        },
    }
}

/// Takes up to `count` completions, of `size` bytes each, and returns how many. It never waits.
/// A CQ that overflowed gives what it held, and then -EOVERFLOW.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_poll_cq(cq: *mut efa_cq, wcs: *mut efa_wc, count: usize, size: usize) -> c_int {
    guard_count(|| {
        check_array(wcs, count, size)?;
        // SAFETY: the caller's array.
        object(cq)?.cq.poll(count, |index, done| unsafe {
            write_struct(wcs.byte_add(index * size), size, &record(&done))
        })
    })
}
