//! Creating, changing and destroying queue pairs.

use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr::null_mut;

use super::cq::CqHandle;
use super::handle::{QpHandle, QpStructs};
use super::object::{
    Object, body, check_flags, control, or_errno, or_null, read, read_sized, write, write_sized,
};
use super::pd::PdHandle;
use super::post;
use crate::efa::{Access, QpState, QpType};
use crate::error::Result;
use crate::verbs::abi::{
    EFADV_QP_DRIVER_TYPE_SRD, EFADV_WR_EX_WITH_PROCESSING_HINTS, IBV_QP_EX_WITH_RDMA_READ,
    IBV_QP_EX_WITH_RDMA_WRITE, IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, IBV_QP_EX_WITH_SEND,
    IBV_QP_EX_WITH_SEND_WITH_IMM, IBV_QP_INIT_ATTR_PD, IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, IBV_QP_STATE,
    IBV_QPT_DRIVER, IBV_QPT_UD, IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES,
    IBV_QUERY_QP_DATA_IN_ORDER_DEVICE_ONLY, IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS, efadv_qp,
    efadv_qp_init_attr, efadv_wq_attr, ibv_context, ibv_pd, ibv_qp, ibv_qp_attr, ibv_qp_ex, ibv_qp_init_attr,
    ibv_qp_init_attr_ex,
};
use crate::verbs::direct::{self, Layout, Watched};
use crate::verbs::qp::Qp;

/// `ops` is given for a QP with the `ibv_wr_*` calls, and `efa` for SRD. The sizes that the QP has got go back into `attr`.
///
/// # Safety
/// The pointers are the program's.
unsafe fn create(
    attr: *mut ibv_qp_init_attr,
    (pd, ops): (*mut ibv_pd, Option<u64>),
    efa: Option<efadv_qp_init_attr>,
) -> Result<*mut QpStructs> {
    // SAFETY: the caller's promise.
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } =
        unsafe { read(attr) }?;
    let kind = match (qp_type, efa) {
        (IBV_QPT_UD, None) => QpType::Ud,
        (IBV_QPT_DRIVER, Some(efadv_qp_init_attr { driver_qp_type: EFADV_QP_DRIVER_TYPE_SRD, .. })) => {
            QpType::Srd
        }
        (IBV_QPT_DRIVER, _) | (_, None) => {
            return Err(err!(libc::EOPNOTSUPP, "EFA has UD, and SRD through efadv"));
        }
        _ => return Err(err!(libc::EINVAL, "efadv makes QPs of type IBV_QPT_DRIVER")),
    };
    // SAFETY: the caller's promise.
    let (parent, context) = unsafe { (Object::<PdHandle>::of(pd)?, (*pd).context) };
    let (efa, rights) = (efa.unwrap_or_default(), parent.body.pd.device.context.rights());
    let given = |right, ops| if kind == QpType::Srd && rights.contains(right) { ops } else { 0 };
    let offered = IBV_QP_EX_WITH_SEND
        | IBV_QP_EX_WITH_SEND_WITH_IMM
        | given(Access::REMOTE_READ, IBV_QP_EX_WITH_RDMA_READ)
        | given(Access::REMOTE_WRITE, IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM);
    check_flags("operations", ops.unwrap_or(0), offered)?;
    check_flags("EFA request flags", efa.wr_flags, EFADV_WR_EX_WITH_PROCESSING_HINTS)?;
    // SAFETY: the caller's promise.
    let cqs = unsafe { [Object::<CqHandle>::of(send_cq.cast())?, Object::of(recv_cq.cast())?] };
    ensure!(srq.is_null(), libc::EINVAL, "EFA has no SRQ");

    Object::create(
        &parent.family,
        vec![parent.as_parent(), cqs[0].as_parent(), cqs[1].as_parent()],
        |handle| {
            let qp =
                Qp::create(&parent.body.pd, kind, efa.flags, cap, cqs.map(|cq| cq.body.cq.clone()), handle)?;
            let qp_base = ibv_qp {
                context,
                qp_context,
                pd,
                send_cq,
                recv_cq,
                qp_num: qp.number.into(),
                qp_type,
                ..Default::default()
            };
            // SAFETY: the caller's promise.
            unsafe { (*attr).cap = qp.cap };
            let (watched, posting, batch) = Default::default();
            Ok((
                QpStructs {
                    ex: ibv_qp_ex { qp_base, ..post::builders(ops.unwrap_or(0)) },
                    dv: post::efa_builders(efa.wr_flags),
                },
                QpHandle {
                    watched,
                    qp,
                    signals_all: sq_sig_all != 0,
                    is_extended: ops.is_some(),
                    posting,
                    batch,
                },
            ))
        },
    )
}

/// # Safety
/// `attr` is the program's.
unsafe fn create_extended(
    attr: *mut ibv_qp_init_attr_ex,
    efa: Option<efadv_qp_init_attr>,
) -> Result<*mut QpStructs> {
    ensure!(!attr.is_null(), libc::EINVAL, "the attributes are NULL");
    // SAFETY: the caller's promise. An older program's struct ends before a field that its mask lacks.
    unsafe {
        let mask = (*attr).comp_mask;
        check_flags("attributes", mask, IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)?;
        let pd = if mask & IBV_QP_INIT_ATTR_PD != 0 { (*attr).pd } else { null_mut() };
        create(
            attr.cast(),
            (pd, (mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0).then(|| (*attr).send_ops_flags)),
            efa,
        )
    }
}

pub unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut QpStructs {
    // SAFETY: the caller's pointers.
    or_null(|| unsafe { create(attr, (pd, None), None) })
}

pub unsafe extern "C" fn create_qp_ex(_: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex) -> *mut QpStructs {
    // SAFETY: the caller's pointer.
    or_null(|| unsafe { create_extended(attr, None) })
}

pub unsafe extern "C" fn efadv_create_driver_qp(
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
    driver_qp_type: u32,
) -> *mut QpStructs {
    // SAFETY: the caller's pointers.
    or_null(|| unsafe {
        create(attr, (pd, None), Some(efadv_qp_init_attr { driver_qp_type, ..Default::default() }))
    })
}

pub unsafe extern "C" fn efadv_create_qp_ex(
    _: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
    efa: *const efadv_qp_init_attr,
    len: u32,
) -> *mut QpStructs {
    // SAFETY: the caller's pointers.
    or_null(|| unsafe {
        let efa = read_sized(efa, len, offset_of!(efadv_qp_init_attr, driver_qp_type))?;
        ensure!(efa.comp_mask == 0 && efa.reserved == 0, libc::EINVAL, "comp_mask and reserved must be 0");
        create_extended(attr, Some(efa))
    })
}

pub unsafe extern "C" fn ibv_destroy_qp(qp: *mut QpStructs) -> c_int {
    // SAFETY: the caller's pointer.
    unsafe { Object::<QpHandle>::destroy(qp) }
}

pub unsafe extern "C" fn ibv_qp_to_qp_ex(qp: *mut QpStructs) -> *mut QpStructs {
    // SAFETY: the caller's pointer.
    if unsafe { body::<QpHandle>(qp) }.is_ok_and(|handle| handle.is_extended) { qp } else { null_mut() }
}

pub extern "C" fn efadv_qp_from_ibv_qp_ex(qp: *mut QpStructs) -> *mut efadv_qp {
    qp.wrapping_byte_add(offset_of!(QpStructs, dv)).cast()
}

pub unsafe extern "C" fn ibv_modify_qp(c: *mut QpStructs, attr: *const ibv_qp_attr, mask: u32) -> c_int {
    // SAFETY: the caller's pointers.
    or_errno(|| unsafe {
        let (QpHandle { qp, watched, .. }, attr) = (body(c)?, read(attr)?);
        direct::catch_up();
        qp.modify(&attr, mask)?;
        if mask & IBV_QP_STATE != 0 {
            (*c).ex.qp_base.state = attr.qp_state;
            watched
                .lock()
                .iter()
                .filter(|_| attr.qp_state == QpState::Reset as u32)
                .for_each(Watched::rewind);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_query_qp(
    c: *mut QpStructs,
    attr: *mut ibv_qp_attr,
    mask: u32,
    init_attr: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the caller's pointers.
    or_errno(|| unsafe {
        let QpHandle { qp, signals_all, .. } = body(c)?;
        let (found, ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. }) =
            (qp.query(mask)?, (*c).ex.qp_base);
        if mask & IBV_QP_STATE != 0 {
            (*c).ex.qp_base.state = found.qp_state;
        }
        write(attr, found)?;
        write(
            init_attr,
            ibv_qp_init_attr {
                qp_context,
                send_cq,
                recv_cq,
                srq,
                cap: qp.cap,
                qp_type,
                sq_sig_all: (*signals_all).into(),
            },
        )
    })
}

/// EFA keeps each aligned 128 bytes in order, and never a whole message. That is all that a call with no flags asks.
pub unsafe extern "C" fn ibv_query_qp_data_in_order(qp: *mut QpStructs, _op: u32, flags: u32) -> c_int {
    let is_known = cfg!(target_arch = "x86_64") || flags & IBV_QUERY_QP_DATA_IN_ORDER_DEVICE_ONLY != 0;
    if flags & !IBV_QUERY_QP_DATA_IN_ORDER_DEVICE_ONLY != IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS || !is_known
    {
        return 0;
    }
    // SAFETY: the caller's pointer.
    let promised =
        control(|| unsafe { body::<QpHandle>(qp) }.map(|handle| handle.qp.pd.device.promise_order()));
    if promised.unwrap_or(false) { IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES } else { 0 }
}

pub unsafe extern "C" fn efadv_query_qp_wqs(
    qp: *mut QpStructs,
    sq: *mut efadv_wq_attr,
    rq: *mut efadv_wq_attr,
    len: u32,
) -> c_int {
    // SAFETY: the caller's pointers.
    or_errno(|| unsafe {
        ensure!(
            direct::is_offered(),
            libc::EOPNOTSUPP,
            "the hardware's queues need FI_EFA_USE_DATA_PATH_DIRECT=1"
        );
        let QpHandle { watched, qp, .. } = body(qp)?;
        let mut watched = watched.lock();
        let made = watched.take().map_or_else(|| Watched::qp(qp), Ok)?;
        for (into, Layout { buffer, entry_size, entries, doorbell }) in
            [sq, rq].into_iter().zip(&watched.insert(made).layouts)
        {
            let (entry_size, num_entries) = (*entry_size as u32, *entries as u32);
            let (buffer, doorbell) = (*buffer as _, *doorbell as _);
            let attr = efadv_wq_attr {
                buffer,
                entry_size,
                num_entries,
                doorbell,
                max_batch: num_entries,
                ..Default::default()
            };
            write_sized(into, len as usize, offset_of!(efadv_wq_attr, max_batch), attr)?;
        }
        Ok(())
    })
}
