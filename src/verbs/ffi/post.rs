//! Posting work: as lists, and through the `ibv_wr_*` calls, which build a batch field by field.

use std::ffi::c_int;
use std::ptr::null;
use std::sync::Arc;

use super::handle::{Batch, QpHandle, QpStructs};
use super::object::{body, data, list};
use crate::efa::shared::Request;
use crate::efa::{Addr, Ah, Op, Remote};
use crate::error::{Result, contain};
use crate::os::Span;
use crate::os::abi::Entry;
use crate::os::tsan::{self, Ignoring};
use crate::verbs::abi::{
    EFADV_WR_EX_WITH_PROCESSING_HINTS, IBV_QP_EX_WITH_RDMA_READ, IBV_QP_EX_WITH_RDMA_WRITE,
    IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, IBV_QP_EX_WITH_SEND, IBV_QP_EX_WITH_SEND_WITH_IMM, IBV_SEND_INLINE,
    IBV_SEND_SIGNALED, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, efadv_qp, ibv_ah, ibv_data_buf, ibv_qp_ex,
    ibv_recv_wr, ibv_send_wr, ibv_sge,
};
use crate::verbs::qp::Qp;

/// `imm` is in network order.
fn begin(handle: &QpHandle, wr_id: u64, flags: u32, op: Op, imm: Option<u32>) -> Result<Request> {
    ensure!(
        handle.signals_all || flags & IBV_SEND_SIGNALED != 0,
        libc::EINVAL,
        "on EFA every request must be signalled"
    );
    ensure!(
        flags & !(IBV_SEND_SIGNALED | IBV_SEND_INLINE) == 0,
        libc::EINVAL,
        "EFA takes no send flags but SIGNALED and INLINE"
    );
    Ok(handle.qp.request(wr_id, op, imm.map(u32::from_be)))
}

/// # Safety
/// `ah` is the program's.
unsafe fn set_address(qp: &Qp, request: &mut Request, ah: *mut ibv_ah, qpn: u32, qkey: u32) -> Result<()> {
    // SAFETY: the caller's promise.
    let ah = unsafe { body::<Arc<Ah>>(ah) }?;
    request.dest = Addr { gid: ah.gid, qpn: qpn as u16, qkey };
    request.refusal = request.refusal.filter(|_| !Arc::ptr_eq(&ah.pd, &qp.pd.pd));
    Ok(())
}

fn set_sges(qp: &Qp, request: &mut Request, sges: &[ibv_sge]) -> Result<()> {
    let most = if request.op == Op::Send {
        qp.cap.max_send_sge.max(1) as usize
    } else {
        qp.pd.device.context.profile.max_rdma_sge
    };
    ensure!(sges.len() <= most, libc::EINVAL, "a request has {} SGEs, and may have {most}", sges.len());
    request.local = qp.pd.sgl(sges.iter().copied());
    request.local.entries().for_each(|(buffer, _)| tsan::post(buffer, request.op == Op::Read));
    Ok(())
}

/// # Safety
/// The buffers are the program's.
unsafe fn set_inline(
    qp: &Qp,
    request: &mut Request,
    buffers: impl Iterator<Item = ibv_data_buf>,
) -> Result<()> {
    let is_allowed = request.op == Op::Send || (request.op == Op::Write && qp.writes_inline);
    ensure!(is_allowed, libc::EINVAL, "only a send is inline, or a write under EFADV_QP_FLAGS_INLINE_WRITE");
    request.inline.clear();
    for ibv_data_buf { addr, length } in buffers {
        let most = qp.cap.max_inline_data as usize;
        ensure!(
            length <= most - request.inline.len(),
            libc::EINVAL,
            "this QP takes {most} inline bytes at most"
        );
        // SAFETY: the caller's promise.
        unsafe { Span::from_raw(addr, length) }.view().append_to(&mut request.inline);
    }
    Ok(())
}

/// Those before a bad request are posted.
pub unsafe extern "C" fn post_send(
    c: *mut QpStructs,
    mut wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's pointers.
    let posted = data(|| unsafe {
        let handle @ QpHandle { qp, .. } = body(c)?;
        while let Some(ibv_send_wr {
            wr_id,
            next,
            sg_list,
            num_sge,
            opcode,
            send_flags,
            imm_data,
            wr: [ah, dest, ..],
        }) = wr.as_ref()
        {
            ensure!(
                matches!(*opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM),
                libc::EINVAL,
                "on EFA, RDMA needs the ibv_wr_* calls"
            );
            let imm = (*opcode == IBV_WR_SEND_WITH_IMM).then_some(*imm_data);
            let (mut request, sges) =
                (begin(handle, *wr_id, *send_flags, Op::Send, imm)?, list(*sg_list, *num_sge as usize));
            set_address(qp, &mut request, *ah as _, *dest as u32, (dest >> 32) as u32)?;
            if send_flags & IBV_SEND_INLINE == 0 {
                set_sges(qp, &mut request, sges)?;
            } else {
                set_inline(
                    qp,
                    &mut request,
                    sges.iter().map(|sge| ibv_data_buf { addr: sge.addr as _, length: sge.length as usize }),
                )?;
            }
            qp.post_send(vec![request])?;
            wr = *next;
        }
        Ok(())
    });
    // SAFETY: the caller's pointer.
    posted.inspect_err(|_| unsafe { bad.as_mut() }.into_iter().for_each(|bad| *bad = wr)).err().unwrap_or(0)
}

pub unsafe extern "C" fn post_recv(
    c: *mut QpStructs,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's pointers.
    let posted = data(|| unsafe {
        let QpHandle { qp, .. } = body(c)?;
        while let Some(ibv_recv_wr { wr_id, next, sg_list, num_sge }) = wr.as_ref() {
            qp.post_recv(*wr_id, list(*sg_list, *num_sge as usize))?;
            wr = *next;
        }
        Ok(())
    });
    // SAFETY: the caller's pointer.
    posted.inspect_err(|_| unsafe { bad.as_mut() }.into_iter().for_each(|bad| *bad = wr)).err().unwrap_or(0)
}

/// As on EFA, an operation that is not among `ops` has no builder.
pub fn builders(ops: u64) -> ibv_qp_ex {
    let given = |op: u64, builder: Entry| if ops & op != 0 { builder } else { null() };
    ibv_qp_ex {
        wr_start: start as Entry,
        wr_complete: complete as Entry,
        wr_abort: abort as Entry,
        wr_send: given(IBV_QP_EX_WITH_SEND, send as Entry),
        wr_send_imm: given(IBV_QP_EX_WITH_SEND_WITH_IMM, send_imm as Entry),
        wr_rdma_read: given(IBV_QP_EX_WITH_RDMA_READ, rdma_read as Entry),
        wr_rdma_write: given(IBV_QP_EX_WITH_RDMA_WRITE, rdma_write as Entry),
        wr_rdma_write_imm: given(IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, rdma_write_imm as Entry),
        wr_set_ud_addr: set_ud_addr as Entry,
        wr_set_sge: set_sge as Entry,
        wr_set_sge_list: set_sge_list as Entry,
        wr_set_inline_data: set_inline_data as Entry,
        wr_set_inline_data_list: set_inline_data_list as Entry,
        ..Default::default()
    }
}

pub fn efa_builders(wr_flags: u64) -> efadv_qp {
    /// They tune only the hardware's speed.
    extern "C" fn ignore_hints() {}
    let is_given = wr_flags & EFADV_WR_EX_WITH_PROCESSING_HINTS != 0;
    efadv_qp { comp_mask: 0, wr_set_processing_hints: if is_given { ignore_hints as Entry } else { null() } }
}

/// Runs a step of building, unless an earlier one has failed.
///
/// # Safety
/// `c` is the program's.
#[inline(always)]
unsafe fn build(c: *mut QpStructs, step: impl FnOnce(&QpHandle, &mut Vec<Request>) -> Result<()>) {
    let _ignoring = Ignoring::begin();
    // SAFETY: the caller's promise.
    let Ok(handle) = (unsafe { body::<QpHandle>(c) }) else { return };
    let Batch { requests, error } = &mut *handle.batch.lock();
    if error.is_none() {
        *error = contain(|| step(handle, requests)).err();
    }
}

/// # Safety
/// `c` is the program's, and it has set the `wr_id` and the flags there.
#[inline(always)]
unsafe fn add(c: *mut QpStructs, op: Op, remote: Remote, imm: Option<u32>) {
    // SAFETY: the caller's promise.
    unsafe {
        build(c, |handle, requests| {
            requests.push(Request { remote, ..begin(handle, (*c).ex.wr_id, (*c).ex.wr_flags, op, imm)? });
            Ok(())
        })
    }
}

/// # Safety
/// `c` is the program's.
#[inline(always)]
unsafe fn set(c: *mut QpStructs, change: impl FnOnce(&Qp, &mut Request) -> Result<()>) {
    let step = |handle: &QpHandle, requests: &mut Vec<Request>| {
        change(
            &handle.qp,
            requests.last_mut().ok_or_else(|| err!(libc::EINVAL, "no request has been begun"))?,
        )
    };
    // SAFETY: the caller's promise.
    unsafe { build(c, step) }
}

macro_rules! builders {
    ($($name:ident($c:ident $(, $arg:ident: $type:ty)*) => $body:expr;)+) => {$(
        unsafe extern "C" fn $name($c: *mut QpStructs $(, $arg: $type)*) {
            // SAFETY: the caller's pointers.
            unsafe { $body }
        }
    )+};
}

builders! {
    start(c) => body::<QpHandle>(c).into_iter().for_each(|handle| handle.posting.begin());
    send(c) => add(c, Op::Send, Remote::default(), None);
    send_imm(c, imm: u32) => add(c, Op::Send, Remote::default(), Some(imm));
    rdma_read(c, rkey: u32, addr: u64) => add(c, Op::Read, Remote { addr, rkey }, None);
    rdma_write(c, rkey: u32, addr: u64) => add(c, Op::Write, Remote { addr, rkey }, None);
    rdma_write_imm(c, rkey: u32, addr: u64, imm: u32) => add(c, Op::Write, Remote { addr, rkey }, Some(imm));
    set_ud_addr(c, ah: *mut ibv_ah, qpn: u32, qkey: u32) => set(c, |qp, request| set_address(qp, request, ah, qpn, qkey));
    set_sge(c, lkey: u32, addr: u64, length: u32) => set_sge_list(c, 1, &ibv_sge { addr, length, lkey });
    set_sge_list(c, count: usize, sges: *const ibv_sge) => set(c, |qp, request| set_sges(qp, request, list(sges, count)));
    set_inline_data(c, addr: *const u8, length: usize) => set_inline_data_list(c, 1, &ibv_data_buf { addr, length });
    set_inline_data_list(c, count: usize, buffers: *const ibv_data_buf) =>
        set(c, |qp, request| set_inline(qp, request, list(buffers, count).iter().copied()));
    abort(c) => _ = end(c, |_, _| Ok(()));
}

/// # Safety
/// `c` is the program's.
#[inline(always)]
unsafe fn end(c: *mut QpStructs, post: impl FnOnce(&Qp, Vec<Request>) -> Result<()>) -> c_int {
    let ended = data(|| {
        // SAFETY: the caller's promise.
        let QpHandle { qp, posting, batch, .. } = unsafe { body(c) }?;
        let Batch { requests, error } = std::mem::take(&mut *batch.lock());
        let posted = error.map_or_else(|| contain(|| post(qp, requests)), Err);
        posting.end();
        posted
    });
    ended.err().unwrap_or(0)
}

unsafe extern "C" fn complete(c: *mut QpStructs) -> c_int {
    // SAFETY: the caller's pointer.
    unsafe { end(c, |qp, requests| if requests.is_empty() { Ok(()) } else { qp.post_send(requests) }) }
}
