//! `fid_mr`.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::args::{read, span, write};
use super::object::{Class, Object, body, domain_of, guard, open};
use crate::efa::gpu::dmabuf_address;
use crate::error::Result;
use crate::os::Span;
use crate::provider::abi::constants::{
    FI_CLASS_MR, FI_EBADFLAGS, FI_HMEM_CUDA, FI_HMEM_DEVICE_ONLY, FI_HMEM_SYSTEM, FI_MR_DMABUF,
    FI_REMOTE_READ, version,
};
use crate::provider::abi::structs::{fi_mr_attr, fid, fid_mr, iovec};
use crate::provider::domain::Domain;
use crate::provider::domain::{known_access, mr_access};

struct Mr {
    mr: crate::efa::Mr,
    domain: Arc<Domain>,
    is_send_buffer: bool,
}

object!(Mr: fid_mr, FI_CLASS_MR {});

impl Object for Mr {
    fn close(&self) -> Result<()> {
        self.domain.tell(|tracker| tracker.mr_closed(self.mr.key()));
        if self.is_send_buffer {
            self.domain.state.enter().objects.send_buffers.remove(&self.mr.key());
        }
        Ok(())
    }
}

#[allow(clippy::too_many_arguments)]
pub unsafe extern "C" fn reg(
    domain: *mut fid,
    iov_base: *const u8,
    iov_len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers.
    unsafe { regv(domain, &iovec { iov_base, iov_len }, 1, access, offset, key, flags, out, context) }
}

#[allow(clippy::too_many_arguments)]
pub unsafe extern "C" fn regv(
    domain: *mut fid,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let attr = fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, ..Default::default() };
    // SAFETY: the caller's pointers.
    unsafe { regattr(domain, &attr, flags, out) }
}

/// `struct fi_mr_dmabuf`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Dmabuf {
    fd: c_int,
    offset: u64,
    len: usize,
    base_addr: u64,
}

/// What is to be registered, and the address by which peers will name it.
///
/// # Safety
/// The caller's pointer, which under `FI_MR_DMABUF` is to a `Dmabuf`.
unsafe fn memory(iov: *const iovec, flags: u64) -> Result<(Span<'static>, u64)> {
    // SAFETY: the caller's promise.
    unsafe {
        if flags & FI_MR_DMABUF == 0 {
            let iov = read(iov, "the iov")?;
            return span(iov.iov_base, iov.iov_len).map(|span| (span, span.addr()));
        }
        let Dmabuf { fd, offset, len, base_addr } = read(iov.cast(), "the dmabuf")?;
        ensure!(fd >= 0, libc::EBADF, "the dmabuf has no descriptor");
        let addr = dmabuf_address(BorrowedFd::borrow_raw(fd), offset, len)?;
        Ok((span(std::ptr::without_provenance(addr as usize), len)?, base_addr.wrapping_add(offset)))
    }
}

/// The adapter picks the key, and peers use virtual addresses, so the requested key and the offset
/// mean nothing.
pub unsafe extern "C" fn regattr(
    domain: *mut fid,
    attr: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the caller's pointers. An older program's attr ends before `iface`, so it is read by field.
    guard(|| unsafe {
        open(out, || {
            let domain = domain_of(domain)?;
            ensure!(!attr.is_null(), libc::EINVAL, "attr is NULL");
            let (api_version, has_gpus) = (domain.fabric.api_version, domain.aws.has_gpus());
            let known = FI_HMEM_DEVICE_ONLY
                | if has_gpus && api_version >= version(1, 20) { FI_MR_DMABUF } else { 0 };
            ensure!(flags & !known == 0, FI_EBADFLAGS, "an MR cannot have the flags {:#x}", flags & !known);
            let iface = if api_version < version(1, 9) { FI_HMEM_SYSTEM } else { (*attr).iface };
            let is_known = iface == FI_HMEM_SYSTEM || (iface == FI_HMEM_CUDA && has_gpus);
            ensure!(is_known, libc::ENOSYS, "softefa registers host memory, and under --gpus its own CUDA's");
            ensure!((*attr).iov_count == 1, libc::EINVAL, "an MR is one iov");
            let (span, iova) = memory((*attr).mr_iov, flags)?;
            domain.aws.mr_reg(domain.flavor, (*attr).access, span.len())?;
            let asked = known_access((*attr).access);
            let is_send_buffer = domain.aws.adds_remote_read(asked);
            let access = mr_access(asked | if is_send_buffer { FI_REMOTE_READ } else { 0 });
            let mr = domain.reg_mr(span, iova, access, iface == FI_HMEM_CUDA)?;
            if is_send_buffer {
                domain.state.enter().objects.send_buffers.insert(mr.key());
            }
            domain.tell(|tracker| tracker.mr_opened(mr.key(), mr.span(), access));
            let fid =
                fid_mr { fid: Mr::fid((*attr).context), mem_desc: mr.key() as usize, key: mr.key().into() };
            Ok((fid, Mr { mr, domain: domain.clone(), is_send_buffer }))
        })
    })
}

/// `attr` is a `struct fi_efa_mr_attr`: which interconnect ids are valid, then the three ids.
pub unsafe extern "C" fn query_mr(mr: *mut fid, attr: *mut [u16; 4]) -> c_int {
    // SAFETY: the caller's pointers. Receives, reads and writes all use the one interconnect, 0.
    guard(|| unsafe { body::<Mr>(mr).and_then(|_| write(attr, [0b111, 0, 0, 0])) })
}
