//! `fid_domain`.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use super::args::{text, write};
use super::info::read_info;
use super::object::{Class, Object, Shared, fabric_of, guard, open};
use super::{atomic, av, cntr, cq, ep_open, mr, opened, poll};
use crate::provider::abi::constants::{FI_CLASS_DOMAIN, FI_EBADFLAGS};
use crate::provider::abi::structs::{Entry, fi_info, fi_ops_domain, fi_ops_mr, fid, fid_domain};
use crate::provider::domain as inner;

#[repr(transparent)]
pub struct Domain(pub Arc<inner::Domain>);

object!(Domain: fid_domain, FI_CLASS_DOMAIN { ops_open: ops_open });
table!(OPS: fi_ops_domain {
    av_open: av::av_open,
    cq_open: cq::cq_open,
    cntr_open: cntr::cntr_open,
    endpoint: ep_open::endpoint,
    endpoint2: ep_open::endpoint2,
    poll_open: poll::poll_open,
    query_atomic: atomic::query,
});
table!(MR_OPS: fi_ops_mr { reg: mr::reg, regv: mr::regv, regattr: mr::regattr });
/// `struct fi_efa_ops_domain`
static EFA_OPS: Shared<Entry> = Shared(mr::query_mr as Entry);

impl Object for Domain {
    fn stays(&self) -> bool {
        let stays = Arc::strong_count(&self.0) > 1;
        if stays {
            self.0.abandon();
        }
        stays
    }
}

pub unsafe extern "C" fn domain(
    fabric: *mut fid,
    info: *const fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers.
    unsafe { domain2(fabric, info, out, 0, context) }
}

pub unsafe extern "C" fn domain2(
    fabric: *mut fid,
    info: *const fi_info,
    out: *mut *mut fid_domain,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        ensure!(flags == 0, FI_EBADFLAGS, "a domain takes no flags");
        let parent = fabric_of(fabric)?;
        let info = read_info(info, parent.api_version)?;
        open(out, || {
            let domain = Domain(inner::Domain::open(parent, &info)?);
            Ok((fid_domain { fid: Domain::fid(context), ops: &OPS.0, mr: &MR_OPS.0 }, domain))
        })?;
        opened::add_domain(fabric.addr(), (*out).cast::<fid>().expose_provenance(), &info);
        Ok(())
    })
}

unsafe extern "C" fn ops_open(
    _: *mut fid,
    name: *const c_char,
    _flags: u64,
    ops: *mut *const Entry,
    _: *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let name = text(name).unwrap_or_default();
        ensure!(name != "efa gda ops", libc::EOPNOTSUPP, "softefa has no queues for a GPU to drive");
        ensure!(name == "efa domain ops", libc::EINVAL, "the domain has no operations called {name:?}");
        write(ops, &raw const EFA_OPS.0)
    })
}
