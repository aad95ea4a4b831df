//! What a context is, and what it says of its device.

use std::ffi::c_int;
use std::mem::offset_of;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::object::{Body, Object, control, or_errno, or_minus_one, read_sized, write, write_sized};
use crate::error::{Context as _, Result};
use crate::verbs::abi::{
    EFADV_SQ_DEPTH_ATTR_INLINE_WRITE, PHYS_PORT_CNT_EX, efadv_device_attr, efadv_rq_depth_attr,
    efadv_sq_depth_attr, ibv_context, ibv_device_attr, ibv_gid, ibv_gid_entry, ibv_port_attr, verbs_context,
};
use crate::verbs::channel::Channel;
use crate::verbs::device::Device;
use crate::verbs::qp::max_send_wr;

const PKEY: u16 = 0xffff;

pub struct Context {
    pub device: Arc<Device>,
    /// Nothing comes on it, since EFA raises no asynchronous event.
    pub async_events: Arc<Channel>,
}

impl Body for Context {
    type C = verbs_context;
}

/// # Safety
/// `context` is NULL, or open.
pub unsafe fn context_of<'a>(context: *mut ibv_context) -> Result<&'a Object<Context>> {
    ensure!(!context.is_null(), libc::EINVAL, "the context is NULL");
    // SAFETY: the caller's promise. A program is given the last field of its `verbs_context`.
    unsafe { Object::of(context.byte_sub(offset_of!(verbs_context, context)).cast()) }
}

/// # Safety
/// As for `context_of`.
unsafe fn device_of<'a>(context: *mut ibv_context) -> Result<&'a Device> {
    // SAFETY: the caller's promise.
    unsafe { context_of(context) }.map(|context| &*context.body.device)
}

/// For a port, and an index into its one GID or pkey.
///
/// # Safety
/// As for `context_of`.
unsafe fn port_of<'a>(context: *mut ibv_context, port: u32, index: u32) -> Result<&'a Device> {
    ensure!(
        (port, index) == (1, 0),
        libc::EINVAL,
        "the only port is 1, and its only GID and pkey are number 0"
    );
    // SAFETY: the caller's promise.
    unsafe { device_of(context) }
}

pub unsafe extern "C" fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> c_int {
    // SAFETY: the caller's pointers.
    or_errno(|| unsafe { write(attr, device_of(context)?.attr()) })
}

pub unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    _: *const u32,
    attr: *mut ibv_device_attr,
    len: usize,
) -> c_int {
    // SAFETY: the caller's pointers.
    or_errno(|| unsafe {
        write_sized(attr, len, size_of::<ibv_device_attr>() - 1, device_of(context)?.attr())?;
        if len > PHYS_PORT_CNT_EX { write(attr.byte_add(PHYS_PORT_CNT_EX).cast(), 1u32) } else { Ok(()) }
    })
}

pub unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
    len: usize,
) -> c_int {
    // SAFETY: the caller's pointers.
    or_errno(|| unsafe { write_sized(attr, len, 0, port_of(context, port.into(), 0)?.port_attr()) })
}

/// Programs from before the struct grew call this.
pub unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the caller's pointers.
    unsafe { query_port(context, port, attr, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

/// In units of 100 Mb/s.
pub unsafe extern "C" fn ibv_query_port_speed(
    context: *mut ibv_context,
    port: u32,
    speed: *mut u64,
) -> c_int {
    // SAFETY: the caller's pointers.
    or_errno(|| unsafe {
        write(speed, port_of(context, port, 0)?.context.profile.link_bits_per_second / 100_000_000)
    })
}

pub unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    gid: *mut ibv_gid,
) -> c_int {
    // SAFETY: the caller's pointers.
    or_minus_one(|| unsafe { write(gid, port_of(context, port.into(), index)?.gid()).map(|()| 0) })
}

/// Type 0 is InfiniBand's.
pub unsafe extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    kind: *mut u32,
) -> c_int {
    // SAFETY: the caller's pointers.
    or_minus_one(|| unsafe { port_of(context, port.into(), index).and_then(|_| write(kind, 0)).map(|()| 0) })
}

pub unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
    len: usize,
) -> c_int {
    // SAFETY: the caller's pointers.
    or_errno(|| unsafe {
        ensure!(flags == 0, libc::EINVAL, "there are no flags");
        let found =
            ibv_gid_entry { gid: port_of(context, port, index)?.gid(), port_num: port, ..Default::default() };
        write_sized(entry, len, 0, found)
    })
}

pub unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    most: usize,
    flags: u32,
    len: usize,
) -> isize {
    if most == 0 {
        return -libc::EINVAL as isize;
    }
    // SAFETY: the caller's pointers.
    match unsafe { _ibv_query_gid_ex(context, 1, 0, entries, flags, len) } {
        0 => 1,
        errno => -errno as isize,
    }
}

pub unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    pkey: *mut u16,
) -> c_int {
    // SAFETY: the caller's pointers.
    or_minus_one(|| unsafe {
        port_of(context, port.into(), index).and_then(|_| write(pkey, PKEY)).map(|()| 0)
    })
}

pub unsafe extern "C" fn ibv_get_pkey_index(context: *mut ibv_context, port: u8, pkey: u16) -> c_int {
    // SAFETY: the caller's pointer.
    or_minus_one(|| unsafe { port_of(context, port.into(), (pkey != PKEY).into()).map(|_| 0) })
}

/// It fails as a read of the descriptor does: at once if the program has made that non-blocking, and else for a signal.
pub unsafe extern "C" fn ibv_get_async_event(context: *mut ibv_context, _event: *mut u8) -> c_int {
    // SAFETY: the caller's pointer.
    let Ok(events) = control(|| Ok(unsafe { context_of(context) }?.body.async_events.clone())) else {
        return -1;
    };
    or_minus_one(|| rustix::io::read(events.as_fd(), &mut [0]).context("no event").map(|_| -1))
}

pub unsafe extern "C" fn efadv_query_device(
    context: *mut ibv_context,
    attr: *mut efadv_device_attr,
    len: u32,
) -> c_int {
    let least = offset_of!(efadv_device_attr, inline_buf_size_ex);
    // SAFETY: the caller's pointers.
    or_errno(|| unsafe { write_sized(attr, len as usize, least, device_of(context)?.efa_attr()) })
}

pub unsafe extern "C" fn efadv_get_max_sq_depth(
    context: *mut ibv_context,
    attr: *const efadv_sq_depth_attr,
    len: u32,
) -> c_int {
    // SAFETY: the caller's pointers.
    let depth = control(|| unsafe {
        let (profile, asked) = (
            &device_of(context)?.context.profile,
            read_sized(attr, len, offset_of!(efadv_sq_depth_attr, max_inline_data))?,
        );
        let fits = asked.max_send_sge as usize <= profile.max_send_sge
            && asked.max_rdma_sge as usize <= profile.max_rdma_sge
            && asked.max_inline_data as usize <= profile.max_inline;
        ensure!(fits && asked.comp_mask == 0, libc::EINVAL, "no send queue takes such requests");
        Ok(max_send_wr(profile, asked.flags & EFADV_SQ_DEPTH_ATTR_INLINE_WRITE != 0) as c_int)
    });
    depth.unwrap_or_else(|errno| -errno)
}

pub unsafe extern "C" fn efadv_get_max_rq_depth(
    context: *mut ibv_context,
    attr: *const efadv_rq_depth_attr,
    len: u32,
) -> c_int {
    // SAFETY: the caller's pointers.
    let depth = control(|| unsafe {
        let (profile, asked) = (
            &device_of(context)?.context.profile,
            read_sized(attr, len, offset_of!(efadv_rq_depth_attr, max_recv_sge))?,
        );
        let sges = asked.max_recv_sge as usize;
        ensure!(
            sges <= profile.max_recv_sge && asked.comp_mask == 0,
            libc::EINVAL,
            "no receive queue takes such requests"
        );
        Ok((profile.max_rq_descriptors / sges.max(1)) as c_int)
    });
    depth.unwrap_or_else(|errno| -errno)
}
