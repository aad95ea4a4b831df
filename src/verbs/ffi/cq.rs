//! Completion queues and their channels.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::null;
use std::sync::Arc;

use parking_lot::Mutex;

use super::context::context_of;
use super::object::{
    Body, Object, Session, body, check_flags, control, data, or_errno, or_minus_one, or_null, read,
    read_sized, write, write_sized,
};
use super::pd::PdHandle;
use crate::efa::Yielding;
use crate::efa::shared::{Completion, Opcode};
use crate::error::{Context, Result};
use crate::os::abi::Entry;
use crate::verbs::abi::{
    EFADV_WC_EX_WITH_IS_UNSOLICITED, EFADV_WC_EX_WITH_SGID, IBV_CQ_INIT_ATTR_MASK_FLAGS,
    IBV_CQ_INIT_ATTR_MASK_PD, IBV_CREATE_CQ_ATTR_SINGLE_THREADED, IBV_WC_EX_WITH_BYTE_LEN,
    IBV_WC_EX_WITH_DLID_PATH_BITS, IBV_WC_EX_WITH_IMM, IBV_WC_EX_WITH_QP_NUM, IBV_WC_EX_WITH_SL,
    IBV_WC_EX_WITH_SLID, IBV_WC_EX_WITH_SRC_QP, IBV_WC_STANDARD_FLAGS, efadv_cq, efadv_cq_attr,
    efadv_cq_init_attr, ibv_comp_channel, ibv_context, ibv_cq_ex, ibv_cq_init_attr_ex, ibv_wc,
};
use crate::verbs::channel::Channel;
use crate::verbs::cq::{Cq, NO_AH, to_wc};
use crate::verbs::direct::{self, Watched};

impl Body for Arc<Channel> {
    type C = ibv_comp_channel;
}

/// The structs that a program holds, and the completion that its extended poll has come to.
#[derive(Default)]
#[repr(C)]
pub struct CqStructs {
    ex: ibv_cq_ex,
    dv: efadv_cq,
    wc: ibv_wc,
    sgid: [u8; 16],
    is_unsolicited: bool,
}

pub struct CqHandle {
    watched: Mutex<Option<Watched>>,
    pub cq: Arc<Cq>,
    polling: Session,
}

impl Body for CqHandle {
    type C = CqStructs;
}

pub unsafe extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    or_null(|| {
        // SAFETY: the caller's pointer.
        let (family, channel) = (&unsafe { context_of(context) }?.family, Channel::new()?);
        let c = ibv_comp_channel { context, fd: channel.as_fd().as_raw_fd(), refcnt: 0 };
        Object::create(family, Vec::new(), |_| Ok((c, channel)))
    })
}

pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the caller's pointer.
    unsafe { Object::<Arc<Channel>>::destroy(channel) }
}

/// # Safety
/// The pointers are the program's.
unsafe fn create(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
    efa: efadv_cq_init_attr,
) -> Result<*mut ibv_cq_ex> {
    // SAFETY: the caller's promise.
    let (parent, asked) = unsafe { (context_of(context)?, read(attr)?) };
    let has = |mask: u32| asked.comp_mask & mask != 0;
    check_flags("attributes", asked.comp_mask, IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD)?;
    check_flags(
        "CQ flags",
        if has(IBV_CQ_INIT_ATTR_MASK_FLAGS) { asked.flags } else { 0 },
        IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
    )?;
    check_flags("completion fields", asked.wc_flags, IBV_WC_STANDARD_FLAGS)?;
    check_flags(
        "EFA completion fields",
        efa.wc_flags,
        EFADV_WC_EX_WITH_SGID | EFADV_WC_EX_WITH_IS_UNSOLICITED,
    )?;
    check_flags("EFA CQ flags", efa.flags, 0u64)?;
    // SAFETY: the caller's promise.
    let (vectors, channel, pd) = unsafe {
        let pd =
            has(IBV_CQ_INIT_ATTR_MASK_PD).then(|| Object::<PdHandle>::of(asked.parent_domain)).transpose()?;
        ((*context).num_comp_vectors as u32, Object::<Arc<Channel>>::of(asked.channel).ok(), pd)
    };
    ensure!(asked.comp_vector < vectors, libc::EINVAL, "there are {vectors} completion vectors");
    ensure!(pd.is_none_or(|pd| pd.body.is_parent_domain), libc::EINVAL, "the PD is not a parent domain");

    // As on EFA, a field that was not asked for has no reader.
    let given = |flags: u64, flag: u64, reader: Entry| if flags & flag != 0 { reader } else { null() };
    let parents = channel.map(Object::as_parent).into_iter().chain(pd.map(Object::as_parent)).collect();
    let made = Object::create(&parent.family, parents, |handle| {
        let cq = Cq::create(
            &parent.body.device,
            asked.cqe as usize,
            channel.map(|channel| channel.body.clone()),
            handle,
        )?;
        let ex = ibv_cq_ex {
            context,
            channel: asked.channel,
            cq_context: asked.cq_context,
            cqe: cq.size as u32,
            start_poll: start_poll as Entry,
            next_poll: next_poll as Entry,
            end_poll: end_poll as Entry,
            read_opcode: opcode as Entry,
            read_vendor_err: vendor_err as Entry,
            read_wc_flags: wc_flags as Entry,
            read_byte_len: given(asked.wc_flags, IBV_WC_EX_WITH_BYTE_LEN, byte_len as Entry),
            read_imm_data: given(asked.wc_flags, IBV_WC_EX_WITH_IMM, imm_data as Entry),
            read_qp_num: given(asked.wc_flags, IBV_WC_EX_WITH_QP_NUM, qp_num as Entry),
            read_src_qp: given(asked.wc_flags, IBV_WC_EX_WITH_SRC_QP, src_qp as Entry),
            read_slid: given(asked.wc_flags, IBV_WC_EX_WITH_SLID, slid as Entry),
            read_sl: given(asked.wc_flags, IBV_WC_EX_WITH_SL, sl as Entry),
            read_dlid_path_bits: given(
                asked.wc_flags,
                IBV_WC_EX_WITH_DLID_PATH_BITS,
                dlid_path_bits as Entry,
            ),
            ..Default::default()
        };
        let dv = efadv_cq {
            comp_mask: 0,
            wc_read_sgid: given(efa.wc_flags, EFADV_WC_EX_WITH_SGID, read_sgid as Entry),
            wc_is_unsolicited: given(efa.wc_flags, EFADV_WC_EX_WITH_IS_UNSOLICITED, is_unsolicited as Entry),
        };
        // SAFETY: the caller's promise.
        unsafe { (*attr).cqe = ex.cqe };
        Ok((
            CqStructs { ex, dv, ..Default::default() },
            CqHandle { watched: Mutex::default(), cq, polling: Session::default() },
        ))
    });
    made.map(<*mut _>::cast)
}

pub unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: u32,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: u32,
) -> *mut ibv_cq_ex {
    // SAFETY: the caller's pointers.
    unsafe {
        create_cq_ex(
            context,
            &mut ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() },
        )
    }
}

pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the caller's pointers.
    or_null(|| unsafe { create(context, attr, efadv_cq_init_attr::default()) })
}

pub unsafe extern "C" fn efadv_create_cq(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
    efa: *const efadv_cq_init_attr,
    len: u32,
) -> *mut ibv_cq_ex {
    // SAFETY: the caller's pointers.
    or_null(|| unsafe {
        let efa = read_sized(efa, len, offset_of!(efadv_cq_init_attr, wc_flags))?;
        ensure!(efa.comp_mask == 0, libc::EINVAL, "comp_mask must be 0");
        create(context, attr, efa)
    })
}

pub unsafe extern "C" fn ibv_destroy_cq(cq: *mut CqStructs) -> c_int {
    // SAFETY: the caller's pointer.
    unsafe { Object::<CqHandle>::destroy(cq) }
}

pub extern "C" fn efadv_cq_from_ibv_cq_ex(cq: *mut CqStructs) -> *mut efadv_cq {
    cq.wrapping_byte_add(offset_of!(CqStructs, dv)).cast()
}

/// From here on, the CQ's completions go to its ring.
pub unsafe extern "C" fn efadv_query_cq(cq: *mut CqStructs, attr: *mut efadv_cq_attr, len: u32) -> c_int {
    // SAFETY: the caller's pointers.
    or_errno(|| unsafe {
        ensure!(
            direct::is_offered(),
            libc::EOPNOTSUPP,
            "the hardware's queues need FI_EFA_USE_DATA_PATH_DIRECT=1"
        );
        let (CqHandle { watched, cq, .. }, len) = (body(cq)?, len as usize);
        write_sized(attr, len, offset_of!(efadv_cq_attr, num_entries), efadv_cq_attr::default())?;
        let mut watched = watched.lock();
        let made =
            watched.take().map_or_else(|| Watched::cq(cq, len > offset_of!(efadv_cq_attr, doorbell)), Ok)?;
        let ring = watched.insert(made).layouts[0];
        let (entry_size, num_entries) = (ring.entry_size as u32, ring.entries as u32);
        write_sized(
            attr,
            len,
            0,
            efadv_cq_attr {
                comp_mask: 0,
                buffer: ring.buffer as _,
                entry_size,
                num_entries,
                doorbell: ring.doorbell as _,
            },
        )
    })
}

/// After many polls that find nothing, this yields the core.
#[inline(always)]
fn poll(cq: &Cq, most: usize, each: impl FnMut(usize, &Completion)) -> Result<usize> {
    thread_local! {
        static YIELDING: Yielding = const { Yielding::new() };
    }
    let count = cq.poll(most, each)?;
    YIELDING.with(|yielding| yielding.note(count > 0).then(|| yielding.learn(Yielding::yield_core())));
    Ok(count)
}

pub unsafe extern "C" fn poll_cq(cq: *mut CqStructs, most: c_int, wcs: *mut ibv_wc) -> c_int {
    // SAFETY: the caller's pointers, with room for `most` entries.
    let polled = data(|| unsafe {
        match poll(&body::<CqHandle>(cq)?.cq, most.max(0) as usize, |index, completion| {
            wcs.add(index).write(to_wc(completion))
        })? {
            0 => Err(err!(libc::ENOENT, "the CQ is empty")),
            count => Ok(count as c_int),
        }
    });
    polled.unwrap_or_else(|errno| if errno == libc::ENOENT { 0 } else { -errno })
}

unsafe extern "C" fn start_poll(cq: *mut CqStructs, comp_mask: *const u32) -> c_int {
    // SAFETY: the caller's pointers.
    unsafe {
        let (Ok(CqHandle { polling, .. }), None | Some(0)) = (body(cq), comp_mask.as_ref()) else {
            return libc::EINVAL;
        };
        polling.begin();
        let errno = next_poll(cq);
        if errno != 0 {
            polling.end();
        }
        errno
    }
}

unsafe extern "C" fn next_poll(cq: *mut CqStructs) -> c_int {
    // SAFETY: the caller's pointer, whose fields are this thread's until it ends its poll.
    let polled = data(|| unsafe {
        let count = poll(&body::<CqHandle>(cq)?.cq, 1, |_, completion| {
            let wc = to_wc(completion);
            ((*cq).wc, (*cq).ex.wr_id, (*cq).ex.status) = (wc, wc.wr_id, wc.status);
            (*cq).sgid = completion.source.map(|(src, _)| src.gid.to_bytes()).unwrap_or_default();
            (*cq).is_unsolicited = completion.opcode == Opcode::Written { unsolicited: true };
        })?;
        ensure!(count > 0, libc::ENOENT, "the CQ is empty");
        Ok(())
    });
    polled.err().unwrap_or(0)
}

unsafe extern "C" fn end_poll(cq: *mut CqStructs) {
    // SAFETY: the caller's pointer.
    let _ = unsafe { body(cq) }.map(|CqHandle { polling, .. }| polling.end());
}

macro_rules! readers {
    ($($field:ident)+) => {$(
        unsafe extern "C" fn $field(cq: *const CqStructs) -> u32 {
            // SAFETY: the caller's pointer, in the middle of its poll.
            unsafe { (*cq).wc.$field.into() }
        }
    )+};
}

readers!(opcode vendor_err wc_flags byte_len imm_data qp_num src_qp slid sl dlid_path_bits);

/// Only a sender that has no AH has its GID in the completion.
unsafe extern "C" fn read_sgid(dv: *const efadv_cq, sgid: *mut [u8; 16]) -> c_int {
    // SAFETY: the caller's pointers, of which the first came from `efadv_cq_from_ibv_cq_ex`.
    unsafe {
        let cq = dv.byte_sub(offset_of!(CqStructs, dv)).cast::<CqStructs>();
        if (*cq).wc.slid != NO_AH {
            return -libc::ENOENT;
        }
        sgid.write((*cq).sgid);
    }
    0
}

unsafe extern "C" fn is_unsolicited(dv: *const efadv_cq) -> bool {
    // SAFETY: as in `read_sgid`.
    unsafe { (*dv.byte_sub(offset_of!(CqStructs, dv)).cast::<CqStructs>()).is_unsolicited }
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut CqStructs, solicited_only: c_int) -> c_int {
    let armed = data(|| {
        ensure!(solicited_only == 0, libc::EOPNOTSUPP, "EFA has no solicited events");
        // SAFETY: the caller's pointer.
        let cq = &unsafe { body::<CqHandle>(cq) }?.cq;
        if cq.has_channel() { cq.shared.arm_for_next() } else { Ok(()) }
    });
    armed.err().unwrap_or(0)
}

pub unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq_ex,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers. An event is the address of a CQ, whose destruction waits until it is acknowledged.
    or_minus_one(|| unsafe {
        let mut event = [0; size_of::<usize>()];
        rustix::io::read(body::<Arc<Channel>>(channel)?.as_fd(), &mut event).context("no event")?;
        let found = std::ptr::with_exposed_provenance_mut::<ibv_cq_ex>(usize::from_ne_bytes(event));
        write(cq, found).and_then(|()| write(cq_context, (*found).cq_context)).map(|()| 0)
    })
}

pub unsafe extern "C" fn ibv_ack_cq_events(cq: *mut CqStructs, count: u32) {
    // SAFETY: the caller's pointer.
    let _ = control(|| unsafe { body::<CqHandle>(cq) }.map(|handle| handle.cq.ack(count)));
}
