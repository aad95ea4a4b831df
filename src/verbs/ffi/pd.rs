//! Protection domains, memory regions and address handles.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::ptr::without_provenance_mut;
use std::sync::Arc;

use super::context::context_of;
use super::object::{Body, Object, body, check_flags, or_errno, or_null, read, write, write_sized};
use crate::efa::Ah;
use crate::efa::gpu::dmabuf_address;
use crate::error::Result;
use crate::os::Span;
use crate::os::sys::set_errno;
use crate::verbs::abi::{
    IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT, IBV_REREG_MR_ERR_CMD, efadv_ah_attr, efadv_mr_attr, ibv_ah,
    ibv_ah_attr, ibv_context, ibv_mr, ibv_parent_domain_init_attr, ibv_pd, ibv_td, ibv_wc,
};
use crate::verbs::pd::{Mr, Pd};

/// A parent domain is a second handle on a PD, which only promises less locking.
pub struct PdHandle {
    pub pd: Arc<Pd>,
    pub is_parent_domain: bool,
}

impl Body for PdHandle {
    type C = ibv_pd;
}

struct ThreadDomain;

impl Body for ThreadDomain {
    type C = ibv_td;
}

impl Body for Mr {
    type C = ibv_mr;
}

impl Body for Arc<Ah> {
    type C = ibv_ah;
}

pub unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    or_null(|| {
        // SAFETY: the caller's pointer.
        let Object { body, family, .. } = unsafe { context_of(context) }?;
        let pd = PdHandle { pd: Pd::alloc(&body.device)?, is_parent_domain: false };
        Object::create(family, Vec::new(), |_| Ok((ibv_pd { context, handle: 0 }, pd)))
    })
}

pub unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the caller's pointer.
    unsafe { Object::<PdHandle>::destroy(pd) }
}

pub unsafe extern "C" fn alloc_td(context: *mut ibv_context, comp_mask: *const u32) -> *mut ibv_td {
    // SAFETY: the caller's pointers.
    or_null(|| unsafe {
        check_flags("attributes", read(comp_mask)?, 0u32)?;
        Object::create(&context_of(context)?.family, Vec::new(), |_| Ok((ibv_td { context }, ThreadDomain)))
    })
}

pub unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: the caller's pointer.
    unsafe { Object::<ThreadDomain>::destroy(td) }
}

pub unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: *const ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the caller's pointers.
    or_null(|| unsafe {
        let ibv_parent_domain_init_attr { pd, td, comp_mask } = read(attr)?;
        let pd = Object::<PdHandle>::of(pd)?;
        check_flags("attributes", comp_mask, IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT)?;
        ensure!(!pd.body.is_parent_domain, libc::EINVAL, "the PD is a parent domain already");
        let parents =
            Object::<ThreadDomain>::of(td).iter().map(|td| td.as_parent()).chain([pd.as_parent()]).collect();
        let handle = PdHandle { pd: pd.body.pd.clone(), is_parent_domain: true };
        Object::create(&pd.family, parents, |_| Ok((ibv_pd { context, handle: 0 }, handle)))
    })
}

pub unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the caller's pointers.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, addr as u64, access) }
}

pub use ibv_reg_mr_iova2 as ibv_reg_mr_iova;

pub unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the caller's pointer, and its memory, which registering checks.
    or_null(|| unsafe { register(pd, Span::from_raw(addr.cast(), length), addr, iova, access) })
}

/// # Safety
/// The caller's pointer.
unsafe fn register(
    pd: *mut ibv_pd,
    span: Span<'static>,
    addr: *mut c_void,
    iova: u64,
    access: u32,
) -> Result<*mut ibv_mr> {
    // SAFETY: the caller's promise.
    unsafe {
        let parent = Object::<PdHandle>::of(pd)?;
        let (mr, length) = (parent.body.pd.reg_mr(span, iova, access)?, span.len());
        let c =
            ibv_mr { context: (*pd).context, pd, addr, length, handle: 0, lkey: mr.lkey(), rkey: mr.rkey() };
        Object::create(&parent.family, vec![parent.as_parent()], |_| Ok((c, mr)))
    }
}

pub unsafe extern "C" fn ibv_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the caller's pointer and descriptor.
    or_null(|| unsafe {
        // Programs probe with no descriptor, and take any other error to mean that there are dmabufs.
        ensure!(body::<PdHandle>(pd)?.pd.device.context.has_gpus(), libc::EOPNOTSUPP, "there are no GPUs");
        ensure!(fd >= 0, libc::EBADF, "there is no descriptor");
        let addr = dmabuf_address(BorrowedFd::borrow_raw(fd), offset, length)?;
        register(
            pd,
            Span::from_raw(without_provenance_mut(addr as usize), length),
            without_provenance_mut(offset as usize),
            iova,
            access,
        )
    })
}

pub extern "C" fn ibv_rereg_mr() -> c_int {
    set_errno(libc::EOPNOTSUPP);
    IBV_REREG_MR_ERR_CMD
}

pub unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the caller's pointer.
    unsafe { Object::<Mr>::destroy(mr) }
}

/// Receives, reads and writes all use the one interconnect, 0.
pub unsafe extern "C" fn efadv_query_mr(mr: *mut ibv_mr, attr: *mut efadv_mr_attr, len: u32) -> c_int {
    let least = offset_of!(efadv_mr_attr, rdma_recv_ic_id);
    // SAFETY: the caller's pointers.
    or_errno(|| unsafe {
        body::<Mr>(mr).and_then(|_| {
            write_sized(
                attr,
                len as usize,
                least,
                efadv_mr_attr { ic_id_validity: 0b111, ..Default::default() },
            )
        })
    })
}

pub unsafe extern "C" fn ibv_create_ah(pd: *mut ibv_pd, attr: *const ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: the caller's pointers.
    or_null(|| unsafe {
        let parent = Object::<PdHandle>::of(pd)?;
        let (ah, c) =
            (parent.body.pd.create_ah(&read(attr)?)?, ibv_ah { context: (*pd).context, pd, handle: 0 });
        Object::create(&parent.family, vec![parent.as_parent()], |_| Ok((c, ah)))
    })
}

/// EFA's completions have no GRH, so the attributes get no GID, and no AH can be made of them.
pub unsafe extern "C" fn ibv_init_ah_from_wc(
    _: *mut ibv_context,
    port_num: u8,
    wc: *const ibv_wc,
    _: *const u8,
    attr: *mut ibv_ah_attr,
) -> c_int {
    // SAFETY: the caller's pointers.
    -or_errno(|| unsafe { write(attr, ibv_ah_attr { dlid: read(wc)?.slid, port_num, ..Default::default() }) })
        .signum()
}

pub unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: *mut ibv_pd,
    _: *const ibv_wc,
    _: *const u8,
    port_num: u8,
) -> *mut ibv_ah {
    // SAFETY: the caller's pointer.
    unsafe { ibv_create_ah(pd, &ibv_ah_attr { port_num, ..Default::default() }) }
}

/// Requests that were posted with it go on.
pub unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the caller's pointer.
    unsafe { Object::<Arc<Ah>>::destroy(ah) }
}

pub unsafe extern "C" fn efadv_query_ah(ah: *mut ibv_ah, attr: *mut efadv_ah_attr, len: u32) -> c_int {
    // SAFETY: the caller's pointers.
    or_errno(|| unsafe {
        let found = efadv_ah_attr { ahn: body::<Arc<Ah>>(ah)?.ahn, ..Default::default() };
        write_sized(attr, len as usize, offset_of!(efadv_ah_attr, ahn), found)
    })
}
