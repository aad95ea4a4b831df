//! Doorbell pages.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use super::boundary::{
    Growable, Handle, Out, destroy, flag_if, guard, guard_count, known_flags, object, publish, write_struct,
};
use super::device::{OpenContext, efa_context, working};
use super::qp::efa_qp;
use crate::efa::Var;

/// A handle on a doorbell page.
pub struct efa_var;

impl Handle for efa_var {
    type Object = (Var, Arc<OpenContext>);
    const NAME: &str = "VAR";
}

/// The store is a producer index: how many staged requests, since the bind, are to be launched.
/// Without this flag, any store but 0 launches all that are staged.
pub const EFA_VAR_TLP: u32 = 1;
/// Room enough for any export.
pub const EFA_VAR_EXPORT_MAX: usize = 64;

/// Returns the context's command descriptor, through which doorbell pages are mapped. Do not close it.
#[unsafe(no_mangle)]
pub extern "C" fn efa_cmd_fd(ctx: *mut efa_context) -> c_int {
    guard_count(|| Ok(object(ctx)?.doorbells()?.as_fd().as_raw_fd() as usize))
}

/// Makes a page of zeros, with flags 0 or EFA_VAR_TLP. Gives -EOPNOTSUPP for other flags, and
/// -ENOMEM at the device's limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_alloc_var(ctx: *mut efa_context, flags: u32, var: *mut *mut efa_var) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointer.
        let (out, context) = (unsafe { Out::new(var) }?, working(ctx)?);
        known_flags("VAR flags", flags, EFA_VAR_TLP)?;
        out.set(publish(Arc::new((context.doorbells()?.alloc(flags == EFA_VAR_TLP)?, context))))
    })
}

/// Closes one handle, allocated or imported. The page lives until its last, in any process.
/// Gives -EBUSY while a QP is bound through this handle.
#[unsafe(no_mangle)]
pub extern "C" fn efa_free_var(var: *mut efa_var) -> c_int {
    guard(|| destroy(var))
}

/// A doorbell page. The doorbell is its first 32 bits.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_var_attr {
    pub page_id: u32,
    pub flags: u32,
    /// With mmap_off, what to give mmap, with MAP_SHARED and efa_cmd_fd.
    pub length: u64,
    pub mmap_off: u64,
}

// SAFETY: integers only.
unsafe impl Growable for efa_var_attr {}

/// Fills *attr, of `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_query_var(var: *mut efa_var, attr: *mut efa_var_attr, size: usize) -> c_int {
    guard(|| {
        let var = &object(var)?.0;
        let ((offset, length), flags) = (var.offset_and_len(), flag_if(var.is_tlp(), EFA_VAR_TLP));
        let value = efa_var_attr {
            page_id: var.page_id as u32,
            flags,
            length: length as u64,
            mmap_off: offset as u64,
        };
        // SAFETY: the caller's pointer.
        unsafe { write_struct(attr, size, &value) }
    })
}

/// Writes opaque bytes for efa_import_var, and returns how many. Gives -ERANGE if `size` is too small.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_export_var(var: *mut efa_var, bytes: *mut c_void, size: usize) -> c_int {
    guard_count(|| {
        let export = object(var)?.0.export();
        ensure!(!bytes.is_null(), libc::EINVAL, "the buffer is NULL");
        ensure!(export.len() <= size, libc::ERANGE, "an export needs {} bytes, not {size}", export.len());
        // SAFETY: the caller's buffer, which is long enough.
        unsafe { bytes.cast::<u8>().copy_from(export.as_ptr(), export.len()) };
        Ok(export.len())
    })
}

/// Makes another handle on an exported page, in any of this user's processes on the host. Gives
/// -EINVAL for damaged bytes, -ESTALE once the page is gone, and -EXDEV on the wrong device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_import_var(
    ctx: *mut efa_context,
    bytes: *const c_void,
    length: usize,
    var: *mut *mut efa_var,
) -> c_int {
    guard(|| {
        ensure!(!bytes.is_null(), libc::EINVAL, "the bytes are NULL");
        ensure!(length <= EFA_VAR_EXPORT_MAX, libc::EINVAL, "no export has {length} bytes");
        // SAFETY: the caller's pointers.
        let (out, bytes) = unsafe { (Out::new(var)?, std::slice::from_raw_parts(bytes.cast(), length)) };
        let context = working(ctx)?;
        out.set(publish(Arc::new((context.doorbells()?.import(bytes)?, context))))
    })
}

/// Makes the page the QP's doorbell, and sets the doorbell to 0. Gives -EBUSY if either is bound already.
#[unsafe(no_mangle)]
pub extern "C" fn efa_bind_var(qp: *mut efa_qp, var: *mut efa_var) -> c_int {
    guard(|| {
        let (open, var) = (object(qp)?, object(var)?);
        ensure!(Arc::ptr_eq(&open.pd.context, &var.1), libc::EINVAL, "the page belongs to another device");
        open.qp.bind(&var.0, var.clone())
    })
}

/// Unbinds a QP from its page, as destroying the QP does. Gives -EBUSY while requests are staged.
#[unsafe(no_mangle)]
pub extern "C" fn efa_unbind_var(qp: *mut efa_qp) -> c_int {
    guard(|| object(qp)?.qp.unbind())
}
