//! `fid_mr`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::args::{read, span, write};
use super::object::{Class, Object, body, domain_of, guard, open};
use crate::error::Result;
use crate::provider::abi::constants::{
    FI_CLASS_MR, FI_EBADFLAGS, FI_HMEM_DEVICE_ONLY, FI_HMEM_SYSTEM, FI_REMOTE_READ, version,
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
            ensure!(
                flags & !FI_HMEM_DEVICE_ONLY == 0,
                FI_EBADFLAGS,
                "softefa registers plain host memory, and takes no flags ({flags:#x})"
            );
            let on_host = domain.fabric.api_version < version(1, 9) || (*attr).iface == FI_HMEM_SYSTEM;
            ensure!(on_host, libc::ENOSYS, "softefa registers host memory only");
            ensure!((*attr).iov_count == 1, libc::EINVAL, "an MR is one iov");
            let iov = read((*attr).mr_iov, "the iov")?;
            let span = span(iov.iov_base, iov.iov_len)?;
            domain.aws.mr_reg(domain.flavor, (*attr).access, span.len())?;
            let asked = known_access((*attr).access);
            let is_send_buffer = domain.aws.adds_remote_read(asked);
            let access = mr_access(asked | if is_send_buffer { FI_REMOTE_READ } else { 0 });
            let mr = domain.pd.reg_mr(span, span.addr(), access)?;
            if is_send_buffer {
                domain.state.enter().objects.send_buffers.insert(mr.key());
            }
            domain.tell(|tracker| tracker.mr_opened(mr.key(), span, access));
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
