//! `fid_wait`, which libfabric 2 deprecates and EFA still has. Its counters and EQs share its wait object.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::args::{control_wait, read};
use super::object::{Class, Object, body, fabric_of, guard, open};
use crate::error::Result;
use crate::provider::abi::constants::{
    FI_CLASS_WAIT, FI_WAIT_FD, FI_WAIT_POLLFD, FI_WAIT_SET, FI_WAIT_UNSPEC,
};
use crate::provider::abi::structs::{fi_ops_wait, fi_wait_attr, fid, fid_wait};
use crate::provider::wait::{self, WaitObject};

pub struct WaitSet {
    pub wait: WaitObject,
    /// The count of events when a wait last returned.
    seen: AtomicU32,
    _fabric: Arc<()>,
}

object!(WaitSet: fid_wait, FI_CLASS_WAIT { control: control });
table!(OPS: fi_ops_wait { wait: wait_for });

impl Object for WaitSet {}

pub unsafe extern "C" fn wait_open(
    fabric: *mut fid,
    attr: *const fi_wait_attr,
    out: *mut *mut fid_wait,
) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        open(out, || {
            let (fabric, fi_wait_attr { wait_obj, flags }) = (fabric_of(fabric)?, read(attr, "attr")?);
            let has_descriptor = matches!(wait_obj, FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_POLLFD);
            ensure!(
                has_descriptor && flags == 0,
                libc::EINVAL,
                "a wait set needs a descriptor, and takes no flags"
            );
            let set = WaitSet {
                wait: WaitObject::new(wait_obj)?,
                seen: 0.into(),
                _fabric: fabric.children.clone(),
            };
            Ok((fid_wait { fid: WaitSet::fid(std::ptr::null_mut()), ops: &OPS.0 }, set))
        })
    })
}

/// The wait object for a counter or an EQ. `set` is read only if it is asked for.
///
/// # Safety
/// The caller's pointers.
pub unsafe fn wait_object(wait_obj: u32, set: *const *mut fid) -> Result<WaitObject> {
    if wait_obj == FI_WAIT_SET {
        // SAFETY: the caller's promise.

        unsafe { body::<WaitSet>(*set) }.map(|set| set.wait.clone())
    } else {
        WaitObject::new(wait_obj)
    }
}

unsafe extern "C" fn control(set: *mut fid, command: c_int, arg: *mut u8) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe { control_wait(&body::<WaitSet>(set)?.wait, command, arg) })
}

/// It stays armed between calls, so that nothing is missed.
unsafe extern "C" fn wait_for(set: *mut fid, timeout: c_int) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointer.
        let WaitSet { wait, seen, .. } = unsafe { body(set) }?;
        wait.sleep(seen.load(Ordering::SeqCst), wait::deadline(timeout));
        ensure!(wait.has_fired(seen.load(Ordering::SeqCst)), libc::ETIMEDOUT, "the wait timed out");
        seen.store(wait.arm(), Ordering::SeqCst);
        Ok(())
    })
}
