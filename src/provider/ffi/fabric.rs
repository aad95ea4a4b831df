//! `fid_fabric`.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use super::args::{array, read, text, write};
use super::object::{Class, Object, Shared, body, fabric_of, guard, open};
use super::{cntr, cq, domain, eq, opened, wait};
use crate::efa::Devices;
use crate::error::Result;
use crate::provider::abi::constants::FI_CLASS_FABRIC;
use crate::provider::abi::structs::{Entry, fi_fabric_attr, fi_ops_fabric, fid, fid_fabric};
use crate::provider::aws::crash;
use crate::provider::check;
use crate::provider::domain::{self as inner, Waitable};

#[repr(transparent)]
pub struct Fabric(pub Arc<inner::Fabric>);

object!(Fabric: fid_fabric, FI_CLASS_FABRIC { ops_open: ops_open });
table!(OPS: fi_ops_fabric { domain: domain::domain, domain2: domain::domain2, eq_open: eq::eq_open, wait_open: wait::wait_open, trywait: trywait });

impl Object for Fabric {
    fn close(&self) -> Result<()> {
        if Arc::strong_count(&self.0.children) > 1 {
            check::report_leak(&self.0.devices.contexts[0], "a fabric", "a domain or an EQ");
            return Err(err!(libc::EBUSY, "the fabric still has a domain or an EQ"));
        }
        Ok(())
    }
}

pub unsafe extern "C" fn fabric(
    attr: *const fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        open(out, || {
            let fi_fabric_attr { name, api_version, .. } = read(attr, "attr")?;
            let name = text(name).unwrap_or_default().to_ascii_lowercase();
            ensure!(name == "efa" || name == "efa-direct", libc::ENODATA, "there is no fabric {name:?}");
            let fabric = inner::Fabric {
                devices: Devices::open()?,
                direct: name != "efa",
                api_version,
                children: Arc::default(),
            };
            Ok((fid_fabric { fid: Fabric::fid(context), ops: &OPS.0, api_version }, Fabric(Arc::new(fabric))))
        })?;
        opened::add_fabric((*out).cast::<fid>().expose_provenance(), fabric_of((*out).cast())?.direct);
        Ok(())
    })
}

unsafe extern "C" fn ops_open(
    fabric: *mut fid,
    name: *const c_char,
    _flags: u64,
    ops: *mut *const Entry,
    _: *mut c_void,
) -> c_int {
    unsafe extern "C" fn has_feature<const IS_DIRECT: bool>(name: *const c_char) -> bool {
        // SAFETY: the caller's pointer.
        IS_DIRECT && unsafe { text(name) }.is_some_and(|name| name == "mixed_hmem_iov")
    }
    /// `struct fi_efa_feature_ops`, for each fabric.
    static FEATURES: Shared<[Entry; 2]> =
        Shared([has_feature::<false> as Entry, has_feature::<true> as Entry]);
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let name = text(name).unwrap_or_default();
        ensure!(name == "efa feature ops", libc::EINVAL, "the fabric has no operations called {name:?}");
        write(ops, &raw const FEATURES.0[usize::from(fabric_of(fabric)?.direct)])
    })
}

unsafe extern "C" fn trywait(_: *mut fid, fids: *const *mut fid, count: c_int) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        for fid in array(fids, count as usize)? {
            let may_sleep = if let Ok(eq) = body::<eq::Eq>(*fid) {
                eq.queue
                    .wait
                    .check_can_block(libc::EINVAL)
                    .map_err(crash)
                    .map(|()| eq.queue.arm().is_some())?
            } else if body::<wait::WaitSet>(*fid).is_ok() {
                // It is always armed.
                true
            } else if let Ok(cq) = body::<cq::Cq>(*fid) {
                let index = cq.child.index;
                cq.wait.check_can_block(libc::EINVAL)?;
                cq.child
                    .data(|state| {
                        state.arm(Waitable::Cq(index), &cq.wait, |objects| {
                            !objects.cqs[index].queue.is_empty()
                        })
                    })
                    .is_some()
            } else {
                let cntr = body::<cntr::Cntr>(*fid)?;
                let index = cntr.child.index;
                cntr.cntr.wait.check_can_block(libc::EINVAL).map_err(crash)?;
                cntr.child
                    .data(|state| {
                        state.arm(Waitable::Cntr(index), &cntr.cntr.wait, |_| cntr.cntr.take_news())
                    })
                    .is_some()
            };
            ensure!(may_sleep, libc::EAGAIN, "something is waiting to be read");
        }
        Ok(())
    })
}
