//! `fid_eq`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::args::{array, control_wait, read, span, write};
use super::cq;
use super::object::{Class, Object, body, fabric_of, guard, guard_count, open};
use crate::error::Result;
use crate::provider::abi::constants::{FI_AFFINITY, FI_CLASS_EQ, FI_EBADFLAGS, FI_PEEK, FI_WRITE};
use crate::provider::abi::structs::{fi_eq_attr, fi_ops_eq, fid, fid_eq};
use crate::provider::wait::WaitObject;
use crate::provider::{domain::Fabric, eq as inner, wait};

pub struct Eq {
    /// Each endpoint bound to the EQ holds a reference.
    pub queue: Arc<inner::Eq>,
    _fabric: Arc<Fabric>,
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
                FI_EBADFLAGS,
                "an EQ does not take the flags {:#x}",
                asked.flags
            );
            let eq = Eq {
                queue: Arc::new(inner::Eq::new(WaitObject::new(asked.wait_obj)?)),
                _fabric: fabric.clone(),
            };
            Ok((fid_eq { fid: Eq::fid(context), ops: &OPS.0 }, eq))
        })
    })
}

unsafe extern "C" fn control(eq: *mut fid, command: c_int, arg: *mut u8) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe { control_wait(&body::<Eq>(eq)?.queue.wait, command, arg) })
}

unsafe extern "C" fn eq_read(eq: *mut fid, event: *mut u32, buf: *mut u8, len: usize, flags: u64) -> isize {
    // SAFETY: the caller's pointers.
    unsafe { sread(eq, event, buf, len, 0, flags) }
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
        let (queue, buf) = (&body::<Eq>(eq)?.queue, span(buf, len)?);
        if timeout != 0 {
            queue.wait.check_can_block()?;
        }
        let (kind, bytes) = queue.read(len, flags & FI_PEEK != 0, wait::deadline(timeout))?;
        buf.write(bytes.as_slice().into());
        if !event.is_null() {
            write(event, kind)?;
        }
        Ok(bytes.len() as isize)
    })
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
