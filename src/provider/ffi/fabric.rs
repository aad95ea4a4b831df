//! `fid_fabric`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::args::{array, read, text};
use super::object::{Class, Object, body, guard, open};
use super::{cntr, cq, domain, eq};
use crate::efa::Devices;
use crate::error::Result;
use crate::provider::abi::constants::FI_CLASS_FABRIC;
use crate::provider::abi::structs::{fi_fabric_attr, fi_ops_fabric, fid, fid_fabric};
use crate::provider::check;
use crate::provider::domain::{self as inner, Waitable};

#[repr(transparent)]
pub struct Fabric(pub Arc<inner::Fabric>);

object!(Fabric: fid_fabric, FI_CLASS_FABRIC {});
table!(OPS: fi_ops_fabric { domain: domain::domain, domain2: domain::domain2, eq_open: eq::eq_open, trywait: trywait });

impl Object for Fabric {
    fn close(&self) -> Result<()> {
        if Arc::strong_count(&self.0) > 1 {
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
            let fabric = inner::Fabric { devices: Devices::open()?, direct: name != "efa", api_version };
            Ok((fid_fabric { fid: Fabric::fid(context), ops: &OPS.0, api_version }, Fabric(Arc::new(fabric))))
        })
    })
}

unsafe extern "C" fn trywait(_: *mut fid, fids: *const *mut fid, count: c_int) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        for fid in array(fids, count as usize)? {
            let may_sleep = if let Ok(eq) = body::<eq::Eq>(*fid) {
                eq.queue.wait.check_can_block().map(|()| eq.queue.arm().is_some())?
            } else if let Ok(cq) = body::<cq::Cq>(*fid) {
                let index = cq.child.index;
                cq.wait.check_can_block()?;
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
                cntr.cntr.wait.check_can_block()?;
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
