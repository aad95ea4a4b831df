//! Protection domains, memory regions and address handles.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::boundary::{Handle, Out, destroy, guard, guard_count, object, publish};
use super::device::{OpenContext, efa_context};
use crate::efa::{Access, Ah, Gid, Mr, Pd};
use crate::os::Span;

/// A protection domain: the keys and address handles that its queue pairs may use.
pub struct efa_pd;
/// Registered memory.
pub struct efa_mr;
/// An address handle: the way to one device.
pub struct efa_ah;

pub struct OpenPd {
    pub pd: Arc<Pd>,
    pub context: Arc<OpenContext>,
}

impl Handle for efa_pd {
    type Object = OpenPd;
    const NAME: &str = "PD";
}

impl Handle for efa_mr {
    type Object = (Mr, Arc<OpenPd>);
    const NAME: &str = "MR";
}

impl Handle for efa_ah {
    type Object = (Arc<Ah>, Arc<OpenPd>);
    const NAME: &str = "AH";
}

/// The adapter may write: needed for receives, and for the local side of an RDMA read.
pub const EFA_ACCESS_LOCAL_WRITE: u32 = 1;
/// Peers may write. It needs EFA_ACCESS_LOCAL_WRITE too.
pub const EFA_ACCESS_REMOTE_WRITE: u32 = 2;
/// Peers may read.
pub const EFA_ACCESS_REMOTE_READ: u32 = 4;
static_assertions::const_assert!(
    EFA_ACCESS_LOCAL_WRITE == Access::LOCAL_WRITE.bits()
        && EFA_ACCESS_REMOTE_WRITE == Access::REMOTE_WRITE.bits()
        && EFA_ACCESS_REMOTE_READ == Access::REMOTE_READ.bits()
);

/// Makes a new PD. Gives -ENOMEM at the device's limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_alloc_pd(ctx: *mut efa_context, pd: *mut *mut efa_pd) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointer.
        let (out, context) = (unsafe { Out::new(pd) }?, object(ctx)?);
        out.set(publish(Arc::new(OpenPd { pd: Pd::alloc(&context.context)?, context })))
    })
}

/// Gives -EBUSY while the PD has an MR, an AH or a QP.
#[unsafe(no_mangle)]
pub extern "C" fn efa_dealloc_pd(pd: *mut efa_pd) -> c_int {
    guard(|| destroy(pd))
}

/// Registers memory, with EFA_ACCESS_* rights. Peers call its first byte `iova`, which is usually
/// its address; local SGEs always use addresses. Gives -EFAULT unless it is all mapped with those
/// rights, and -EOPNOTSUPP for another flag or for a remote right that the device lacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_reg_mr(
    pd: *mut efa_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
    mr: *mut *mut efa_mr,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointer, and its promise to keep the memory while it is registered.
        let (out, span) = unsafe { (Out::new(mr)?, Span::from_raw(addr.cast(), length)) };
        ensure!(!addr.is_null() && length > 0, libc::EINVAL, "the memory is NULL or empty");
        let access = Access::from_bits(access)
            .ok_or_else(|| err!(libc::EOPNOTSUPP, "unknown access flags in {access:#x}"))?;
        let pd = object(pd)?;
        if let Some((right, _)) = (access - pd.pd.context.rights()).iter_names().next() {
            return Err(err!(libc::EOPNOTSUPP, "the device lacks the RDMA that EFA_ACCESS_{right} is for"));
        }
        out.set(publish(Arc::new((pd.pd.reg_mr(span, iova, access)?, pd))))
    })
}

/// The MR's key, which serves as both lkey and rkey.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_mr_key(mr: *mut efa_mr, key: *mut u32) -> c_int {
    // SAFETY: the caller's pointer.
    guard(|| unsafe { Out::new(key) }?.set(object(mr)?.0.key()))
}

/// When this returns, the adapter and its peers have left the memory. Work that still names the
/// key fails.
#[unsafe(no_mangle)]
pub extern "C" fn efa_dereg_mr(mr: *mut efa_mr) -> c_int {
    guard(|| destroy(mr))
}

/// Makes a handle for the device with this 16-byte GID. A target needs one for each initiator of
/// RDMA. Gives -EINVAL for a GID that no softefa device could have.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_create_ah(pd: *mut efa_pd, gid: *const u8, ah: *mut *mut efa_ah) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (out, gid) = unsafe { (Out::new(ah)?, gid.cast::<[u8; 16]>().as_ref()) };
        let gid = gid
            .and_then(|gid| Gid::from_bytes(*gid))
            .ok_or_else(|| err!(libc::EINVAL, "not the GID of a softefa device"))?;
        let pd = object(pd)?;
        // A second handle for a GID asks nothing of the device.
        pd.pd.context.check_alive()?;
        out.set(publish(Arc::new((pd.pd.create_ah(gid)?, pd))))
    })
}

/// Returns the handle's number, as receive completions give it.
#[unsafe(no_mangle)]
pub extern "C" fn efa_ah_num(ah: *mut efa_ah) -> c_int {
    guard_count(|| Ok(object(ah)?.0.ahn.into()))
}

/// Gives -EBUSY while a work request that names it has not been polled.
#[unsafe(no_mangle)]
pub extern "C" fn efa_destroy_ah(ah: *mut efa_ah) -> c_int {
    guard(|| destroy(ah))
}
