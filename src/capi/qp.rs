//! Queue pairs: making, changing and asking about them.

use std::ffi::c_int;
use std::sync::Arc;

use super::boundary::{
    Growable, Handle, Out, guard, guard_count, install, known_flags, object, read_struct, reserve, withdraw,
    write_struct,
};
use super::cq::{OpenCq, efa_cq};
use super::pd::{OpenPd, efa_pd};
use crate::efa::shared::SharedQp;
use crate::efa::{Caps, Owner, QpAttr, QpConfig, QpState, QpType};
use crate::error::Result;

/// A queue pair.
pub struct efa_qp;

pub struct OpenQp {
    pub qp: Arc<SharedQp>,
    _cqs: [Arc<OpenCq>; 2],
    pub pd: Arc<OpenPd>,
}

impl Handle for efa_qp {
    type Object = OpenQp;
    const NAME: &str = "QP";
}

/// QP types. Reliable and unordered: sends, and RDMA.
pub const EFA_QPT_SRD: u32 = 1;
/// Unreliable: sends only, which land 40 bytes into their receives.
pub const EFA_QPT_UD: u32 = 2;

/// efa_qp_init_attr.flags, for SRD: a peer's write with immediate data uses up no receive.
pub const EFA_QP_UNSOLICITED_WRITE_RECV: u32 = 1;

/// QP states.
pub const EFA_QPS_RESET: u32 = 0;
pub const EFA_QPS_INIT: u32 = 1;
pub const EFA_QPS_RTR: u32 = 2;
pub const EFA_QPS_RTS: u32 = 3;
pub const EFA_QPS_SQD: u32 = 4;
pub const EFA_QPS_SQE: u32 = 5;
pub const EFA_QPS_ERR: u32 = 6;
static_assertions::const_assert!(
    EFA_QPS_RESET == QpState::Reset as u32
        && EFA_QPS_INIT == QpState::Init as u32
        && EFA_QPS_RTR == QpState::Rtr as u32
        && EFA_QPS_RTS == QpState::Rts as u32
        && EFA_QPS_SQD == QpState::Sqd as u32
        && EFA_QPS_SQE == QpState::Sqe as u32
        && EFA_QPS_ERR == QpState::Err as u32
);

/// The mask of efa_modify_qp: one bit for each field of efa_qp_attr that it can set.
pub const EFA_QP_STATE: u32 = 1;
pub const EFA_QP_CUR_STATE: u32 = 2;
pub const EFA_QP_PKEY_INDEX: u32 = 4;
pub const EFA_QP_PORT: u32 = 8;
pub const EFA_QP_QKEY: u32 = 16;
pub const EFA_QP_SQ_PSN: u32 = 32;
pub const EFA_QP_RNR_RETRY: u32 = 64;
pub const EFA_QP_EN_SQD_ASYNC_NOTIFY: u32 = 128;

pub fn type_number(kind: QpType) -> u32 {
    if kind == QpType::Srd { EFA_QPT_SRD } else { EFA_QPT_UD }
}

/// What a QP is made with.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_qp_init_attr {
    pub qp_type: u32,
    pub flags: u32,
    pub send_cq: *mut efa_cq,
    /// May be send_cq.
    pub recv_cq: *mut efa_cq,
    /// Rounded up to a power of two.
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    /// 0 means 1.
    pub max_send_sge: u32,
    /// 0 means 1.
    pub max_recv_sge: u32,
    /// Given back in events.
    pub user_data: u64,
}

// SAFETY: integers and handles.
unsafe impl Growable for efa_qp_init_attr {}

/// Makes a QP, in RESET. Gives -ENOMEM at the device's limit. A failure leaves nothing behind.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_create_qp(
    pd: *mut efa_pd,
    attr: *const efa_qp_init_attr,
    size: usize,
    qp: *mut *mut efa_qp,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (attr, out) = unsafe { (read_struct(attr, size)?, Out::new(qp)?) };
        let (pd, _cqs) = (object(pd)?, [object(attr.send_cq)?, object(attr.recv_cq)?]);
        let are_ours = _cqs.iter().all(|cq| Arc::ptr_eq(&cq.context, &pd.context));
        ensure!(are_ours, libc::EINVAL, "a CQ belongs to another device");
        let (kind, flags) = match attr.qp_type {
            EFA_QPT_SRD => (QpType::Srd, EFA_QP_UNSOLICITED_WRITE_RECV),
            EFA_QPT_UD => (QpType::Ud, 0),
            other => return Err(err!(libc::EOPNOTSUPP, "qp_type is EFA_QPT_SRD or EFA_QPT_UD, not {other}")),
        };
        known_flags("flags for this type of QP", attr.flags, flags)?;
        let config = QpConfig { kind, offloads: false, unsolicited_writes: attr.flags != 0 };
        let caps = Caps {
            send_wr: attr.max_send_wr as usize,
            recv_wr: attr.max_recv_wr as usize,
            send_sge: attr.max_send_sge as usize,
            recv_sge: attr.max_recv_sge as usize,
        };
        let (handle, cqs) = (reserve::<efa_qp>(), _cqs.each_ref().map(|open| open.cq.clone()));
        let owner = Owner { handle: handle.addr(), user_data: attr.user_data };
        let qp = SharedQp::create(pd.context.background()?, &pd.pd, config, caps, cqs, owner)?;
        out.set(install(handle, Arc::new(OpenQp { qp, _cqs, pd })))
    })
}

/// Lets each posted request leave once, cancels what is left, and removes the QP's completions and unread events. It
/// waits for a handler that is running for the QP, and for the flush, as a move to RESET does.
#[unsafe(no_mangle)]
pub extern "C" fn efa_destroy_qp(qp: *mut efa_qp) -> c_int {
    guard(|| {
        // The handle goes last, so that a running handler can use it to the end.
        object(qp)?.qp.destroy();
        withdraw(qp).map(drop)
    })
}

/// Returns the QP's number, from 0 to max_qp - 1.
#[unsafe(no_mangle)]
pub extern "C" fn efa_qp_num(qp: *mut efa_qp) -> c_int {
    guard_count(|| Ok(object(qp)?.qp.number().into()))
}

/// A QP's attributes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_qp_attr {
    pub qp_state: u32,
    /// The move fails unless the QP is in this state.
    pub cur_qp_state: u32,
    /// Always 0.
    pub pkey_index: u32,
    /// Always 1.
    pub port_num: u32,
    /// Senders must name it.
    pub qkey: u32,
    pub sq_psn: u32,
    /// How often a send that finds no receive is tried again: 0 to 6, or 7, the default, for ever.
    pub rnr_retry: u32,
    /// 0 on the move to SQD forgoes the drained event. A query gives 0.
    pub en_sqd_async_notify: u32,
    /// From here on, only a query uses them. In SQD: sends that had started are still in flight.
    pub sq_draining: u32,
    pub qp_type: u32,
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
}

// SAFETY: integers only.
unsafe impl Growable for efa_qp_attr {}

fn state(number: u32) -> Result<QpState> {
    QpState::ALL
        .get(number as usize)
        .copied()
        .ok_or_else(|| err!(libc::EINVAL, "there is no QP state {number}"))
}

/// Sets the attributes in `mask`. A move that does not exist, or a missing or misplaced attribute,
/// gives -EINVAL and changes nothing. A move to RESET or ERR waits, through signals too, until the
/// flush is complete: after that, no buffer of the QP's work is touched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_modify_qp(
    qp: *mut efa_qp,
    attr: *const efa_qp_attr,
    size: usize,
    mask: u32,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointer.
        let (open, attr) = (object(qp)?, unsafe { read_struct(attr, size) }?);
        known_flags("attributes", mask, 2 * EFA_QP_EN_SQD_ASYNC_NOTIFY - 1)?;
        let given = |bit: u32, value: u32| (mask & bit != 0).then_some(value);
        // Too large a value stays one that is refused.
        let small = |value: u32| u8::try_from(value).unwrap_or(u8::MAX);
        open.qp.modify(&QpAttr {
            state: given(EFA_QP_STATE, attr.qp_state).map(state).transpose()?,
            cur_state: given(EFA_QP_CUR_STATE, attr.cur_qp_state).map(state).transpose()?,
            pkey_index: given(EFA_QP_PKEY_INDEX, attr.pkey_index).map(|index| small(index).into()),
            port: given(EFA_QP_PORT, attr.port_num).map(small),
            qkey: given(EFA_QP_QKEY, attr.qkey),
            sq_psn: given(EFA_QP_SQ_PSN, attr.sq_psn),
            rnr_retry: given(EFA_QP_RNR_RETRY, attr.rnr_retry).map(small),
            notify_drained: given(EFA_QP_EN_SQD_ASYNC_NOTIFY, attr.en_sqd_async_notify).map(|on| on != 0),
        })
    })
}

/// Fills *attr, of `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_query_qp(qp: *mut efa_qp, attr: *mut efa_qp_attr, size: usize) -> c_int {
    guard(|| {
        let qp = &object(qp)?.qp;
        let now = qp.query()?;
        let value = efa_qp_attr {
            qp_state: now.state as u32,
            cur_qp_state: now.state as u32,
            pkey_index: 0,
            port_num: 1,
            qkey: now.qkey,
            sq_psn: now.sq_psn,
            rnr_retry: now.rnr_retry.into(),
            en_sqd_async_notify: 0,
            sq_draining: now.draining.into(),
            qp_type: type_number(qp.kind),
            max_send_wr: qp.caps.send_wr as u32,
            max_recv_wr: qp.caps.recv_wr as u32,
            max_send_sge: qp.caps.send_sge as u32,
            max_recv_sge: qp.caps.recv_sge as u32,
        };
        // SAFETY: the caller's pointer.
        unsafe { write_struct(attr, size, &value) }
    })
}
