//! Work requests.

use std::ffi::c_int;
use std::sync::Arc;

use super::boundary::{Growable, check_array, flag_if, guard, known_flags, object, read_struct};
use super::pd::efa_ah;
use super::qp::{OpenQp, efa_qp};
use crate::efa::shared::Request;
use crate::efa::{Addr, Op, QpType, Remote, Sgl};
use crate::error::Result;
use crate::os::Span;

/// efa_send_wr.opcode.
pub const EFA_WR_SEND: u32 = 0;
pub const EFA_WR_SEND_WITH_IMM: u32 = 1;
pub const EFA_WR_RDMA_READ: u32 = 2;
pub const EFA_WR_RDMA_WRITE: u32 = 3;
pub const EFA_WR_RDMA_WRITE_WITH_IMM: u32 = 4;

/// efa_send_wr.flags, for a send of up to max_inline_data bytes: the call copies them, and needs no lkey.
pub const EFA_SEND_INLINE: u32 = 1;

/// A local buffer. This struct never grows.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

/// A request for the send queue. Every one ends in a completion.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_send_wr {
    pub wr_id: u64,
    pub opcode: u32,
    pub flags: u32,
    pub sg_list: *const efa_sge,
    pub num_sge: u32,
    pub imm_data: u32,
    /// With the next two, the destination.
    pub ah: *mut efa_ah,
    pub remote_qp_num: u32,
    pub remote_qkey: u32,
    /// With rkey, the peer's side of an RDMA.
    pub remote_addr: u64,
    pub rkey: u32,
    /// Must be 0.
    pub reserved: u32,
}

// SAFETY: integers, a handle and a raw pointer.
unsafe impl Growable for efa_send_wr {}

/// A request for the receive queue.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_recv_wr {
    pub wr_id: u64,
    pub sg_list: *const efa_sge,
    pub num_sge: u32,
    /// Must be 0.
    pub reserved: u32,
}

// SAFETY: integers and a raw pointer.
unsafe impl Growable for efa_recv_wr {}

/// # Safety
/// `list` is NULL or holds `count` entries, whose buffers are the caller's until the work completes.
unsafe fn read_sgl(list: *const efa_sge, count: u32, most: usize) -> Result<Sgl> {
    ensure!(count as usize <= most, libc::EINVAL, "it has {count} SGEs, and may have {most}");
    ensure!(count == 0 || !list.is_null(), libc::EINVAL, "sg_list is NULL");
    let mut sgl = Sgl::EMPTY;
    for index in 0..count as usize {
        // SAFETY: the caller's promise.
        let efa_sge { addr, length, lkey } = unsafe { list.add(index).read() };
        // SAFETY: likewise.
        let span =
            unsafe { Span::from_raw(std::ptr::with_exposed_provenance(addr as usize), length as usize) };
        // The adapter does not check a buffer with the key `Sgl::UNKEYED`, so that becomes another that no MR
        // has.
        sgl.push(span, if lkey == Sgl::UNKEYED { u32::MAX } else { lkey });
    }
    Ok(sgl)
}

/// # Safety
/// As for `read_sgl`.
unsafe fn request(open: &OpenQp, wr: efa_send_wr) -> Result<Request> {
    let (op, has_imm) = match wr.opcode {
        EFA_WR_SEND => (Op::Send, false),
        EFA_WR_SEND_WITH_IMM => (Op::Send, true),
        EFA_WR_RDMA_READ => (Op::Read, false),
        EFA_WR_RDMA_WRITE => (Op::Write, false),
        EFA_WR_RDMA_WRITE_WITH_IMM => (Op::Write, true),
        other => return Err(err!(libc::EOPNOTSUPP, "there is no opcode {other}")),
    };
    ensure!(op == Op::Send || open.qp.kind == QpType::Srd, libc::EOPNOTSUPP, "a UD QP has no RDMA");
    known_flags("flags for this opcode", wr.flags, flag_if(op == Op::Send, EFA_SEND_INLINE))?;
    known_flags("bits", wr.reserved, 0)?;
    let ah = object(wr.ah)?;
    ensure!(Arc::ptr_eq(&ah.1, &open.pd), libc::EINVAL, "the AH belongs to another PD");
    let qpn = wr.remote_qp_num.try_into().map_err(|_| err!(libc::EINVAL, "a QP number has 16 bits"))?;
    let most = if op == Op::Send { open.qp.caps.send_sge } else { open.pd.pd.context.profile.max_rdma_sge };
    // SAFETY: the caller's promise.
    let (mut local, mut inline) = (unsafe { read_sgl(wr.sg_list, wr.num_sge, most) }?, Vec::new());
    if wr.flags & EFA_SEND_INLINE != 0 {
        let (len, most) = (local.len(), open.pd.pd.context.profile.max_inline);
        ensure!(len <= most, libc::EINVAL, "inline data is {most} bytes at most, not {len}");
        ensure!(local.entries().all(|(span, _)| span.addr() != 0), libc::EINVAL, "inline data is NULL");
        std::mem::replace(&mut local, Sgl::EMPTY).append_to(&mut inline);
    }
    Ok(Request {
        dest: Addr { gid: ah.0.gid, qpn, qkey: wr.remote_qkey },
        remote: Remote { addr: wr.remote_addr, rkey: wr.rkey },
        inline,
        local,
        ah: Some(ah),
        ..Request::new(wr.wr_id, op, has_imm.then_some(wr.imm_data))
    })
}

/// Checks a whole batch before any of it is posted.
///
/// # Safety
/// `wrs` is NULL, or holds `count` structs of `size` bytes.
unsafe fn read_batch<W: Growable, T>(
    (wrs, count, size): (*const W, usize, usize),
    depth: usize,
    convert: impl Fn(W) -> Result<T>,
) -> Result<Vec<T>> {
    check_array(wrs, count, size)?;
    ensure!(count <= depth, libc::ENOMEM, "a batch of {count} cannot fit in a queue of {depth}");
    let read = |index: usize| {
        // SAFETY: the caller's promise.
        let converted = unsafe { read_struct(wrs.byte_add(index * size), size) }.and_then(&convert);
        converted.map_err(|error| err!(error.errno, "work request {index}: {error}"))
    };
    (0..count).map(read).collect()
}

/// # Safety
/// As for `read_batch` and `read_sgl`.
unsafe fn submit(qp: *mut efa_qp, batch: (*const efa_send_wr, usize, usize), stage: bool) -> c_int {
    guard(|| {
        let open = object(qp)?;
        // SAFETY: the caller's promise.
        let requests = unsafe { read_batch(batch, open.qp.caps.send_wr, |wr| request(&open, wr)) }?;
        open.qp.post_send(requests, stage)
    })
}

/// Posts `count` requests of `size` bytes each: all of them, or on failure none. Gives -EINVAL
/// outside RTS and SQD, and -ENOMEM if the queue lacks room, which polling completions makes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_post_send(
    qp: *mut efa_qp,
    wrs: *const efa_send_wr,
    count: usize,
    size: usize,
) -> c_int {
    // SAFETY: the caller's pointers.
    unsafe { submit(qp, (wrs, count, size), false) }
}

/// As efa_post_send, but the requests wait for a store to the QP's doorbell page. Their buffers are
/// not read before it, unless they are inline.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_stage_send(
    qp: *mut efa_qp,
    wrs: *const efa_send_wr,
    count: usize,
    size: usize,
) -> c_int {
    // SAFETY: the caller's pointers.
    unsafe { submit(qp, (wrs, count, size), true) }
}

/// Posts `count` receives of `size` bytes each: all of them, or on failure none. Gives -EINVAL in
/// RESET and ERR, and -ENOMEM if the queue lacks room.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_post_recv(
    qp: *mut efa_qp,
    wrs: *const efa_recv_wr,
    count: usize,
    size: usize,
) -> c_int {
    guard(|| {
        let qp = &object(qp)?.qp;
        // SAFETY: the caller's pointers.
        let requests = unsafe {
            read_batch((wrs, count, size), qp.caps.recv_wr, |wr| {
                known_flags("bits", wr.reserved, 0)?;
                Ok((wr.wr_id, read_sgl(wr.sg_list, wr.num_sge, qp.caps.recv_sge)?))
            })
        }?;
        qp.post_recv(&requests)
    })
}
