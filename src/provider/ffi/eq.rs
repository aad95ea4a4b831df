//! `fid_eq`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::args::{array, control_wait, read, span, write};
use super::cq;
use super::object::{Class, Object, body, fabric_of, guard, guard_count, open};
use super::wait::wait_object;
use crate::error::Result;
use crate::os::Span;
use crate::provider::abi::constants::{FI_AFFINITY, FI_CLASS_EQ, FI_PEEK, FI_WRITE};
use crate::provider::abi::structs::{fi_eq_attr, fi_ops_eq, fid, fid_eq};
use crate::provider::{aws, eq as inner, wait};

pub struct Eq {
    /// Each endpoint bound to the EQ holds a reference.
    pub queue: Arc<inner::Eq>,
    aws: aws::Aws,
    _fabric: Arc<()>,
}

object!(Eq: fid_eq, FI_CLASS_EQ { control: control });
table!(OPS: fi_ops_eq { read: eq_read, readerr: readerr, write: eq_write, sread: sread, strerror: cq::strerror });

impl Object for Eq {
    fn close(&self) -> Result<()> {
        ensure!(
            Arc::strong_count(&self.queue) == 1,
            libc::EBUSY,
            "an endpoint or a domain is bound to the EQ"
        );
        Ok(())
    }
}

pub unsafe extern "C" fn eq_open(
    fabric: *mut fid,
    attr: *const fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        open(out, || {
            let (fabric, asked) = (fabric_of(fabric)?, read(attr, "attr")?);
            ensure!(
                asked.flags & !(FI_WRITE | FI_AFFINITY) == 0,
                libc::EINVAL,
                "an EQ does not take the flags {:#x}",
                asked.flags
            );
            let aws = aws::Aws::new(&fabric.devices.contexts[0], fabric.api_version)?;
            aws.wait_obj(asked.wait_obj)?;
            let eq = Eq {
                queue: Arc::new(inner::Eq::new(wait_object(asked.wait_obj, &asked.wait_set)?)),
                aws,
                _fabric: fabric.children.clone(),
            };
            Ok((fid_eq { fid: Eq::fid(context), ops: &OPS.0 }, eq))
        })
    })
}

unsafe extern "C" fn control(eq: *mut fid, command: c_int, arg: *mut u8) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let wait = &body::<Eq>(eq)?.queue.wait;
        wait.check_can_block(libc::ENODATA).map_err(aws::crash)?;
        control_wait(wait, command, arg)
    })
}

unsafe extern "C" fn eq_read(eq: *mut fid, event: *mut u32, buf: *mut u8, len: usize, flags: u64) -> isize {
    // SAFETY: the caller's pointers.
    guard_count(|| unsafe { body::<Eq>(eq)?.read(event, span(buf, len)?, 0, flags) })
}

unsafe extern "C" fn sread(
    eq: *mut fid,
    event: *mut u32,
    buf: *mut u8,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    // SAFETY: the caller's pointers.
    guard_count(|| unsafe {
        let eq = body::<Eq>(eq)?;
        match eq.queue.wait.check_can_block(libc::ENOSYS) {
            Err(_) if timeout == 0 => eq.aws.eq_sread_without_wait()?,
            checked => checked?,
        }
        eq.read(event, span(buf, len)?, timeout, flags)
    })
}

impl Eq {
    /// # Safety
    /// `event` is NULL, or may be written.
    unsafe fn read(&self, event: *mut u32, buf: Span, timeout: c_int, flags: u64) -> Result<isize> {
        let (kind, bytes) = self.queue.read(buf.len(), flags & FI_PEEK != 0, wait::deadline(timeout))?;
        buf.write(bytes.as_slice().into());
        if !event.is_null() {
            // SAFETY: the caller's promise.
            unsafe { write(event, kind) }?;
        }
        Ok(bytes.len() as isize)
    }
}

/// Failures are reported to CQs, never here.
extern "C" fn readerr() -> isize {
    -libc::EAGAIN as isize
}

unsafe extern "C" fn eq_write(eq: *mut fid, event: u32, buf: *const u8, len: usize, _flags: u64) -> isize {
    // SAFETY: the caller's pointers.
    guard_count(|| unsafe {
        body::<Eq>(eq)?.queue.write(event, array(buf, len)?.to_vec());
        Ok(len as isize)
    })
}
