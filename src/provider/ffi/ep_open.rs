//! `fi_endpoint`: opens an endpoint with the tables of calls that its flavor supports.

use std::ffi::{c_int, c_void};

use super::ep::{self, Ep};
use super::info::read_info;
use super::object::{Child, Class, domain_of, guard, guard_count, open};
use super::{atomic, msg, rma};
use crate::provider::abi::constants::FI_EBADFLAGS;
use crate::provider::abi::structs::{fi_info, fi_ops_atomic, fi_ops_collective, fi_ops_tagged, fid, fid_ep};
use crate::provider::aws::crash;
use crate::provider::ep::Endpoint;
use crate::provider::info::Flavor;

table!(NO_TAGGED: fi_ops_tagged {
    recv: no_tagged, recvv: no_tagged, recvmsg: no_tagged, send: no_tagged, sendv: no_tagged, sendmsg: no_tagged,
    inject: no_tagged, senddata: no_tagged, injectdata: no_tagged,
});
table!(NO_ATOMIC: fi_ops_atomic {});
table!(NO_COLLECTIVE: fi_ops_collective {});

extern "C" fn no_tagged() -> isize {
    guard_count(|| Err(crash(err!(libc::ENOSYS, "a tagged call on an endpoint that has none"))))
}

/// Only for the context of an operation that is being posted under `FI_CONTEXT2`.
fn fill_context(context: usize, words: [u64; 2]) {
    // SAFETY: by that mode, the program has lent us a `struct fi_context2` there.
    unsafe { std::ptr::with_exposed_provenance_mut::<[u64; 2]>(context).write_unaligned(words) }
}

pub unsafe extern "C" fn endpoint(
    domain: *mut fid,
    info: *const fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers.
    unsafe { endpoint2(domain, info, out, 0, context) }
}

pub unsafe extern "C" fn endpoint2(
    domain: *mut fid,
    info: *const fi_info,
    out: *mut *mut fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        open(out, || {
            ensure!(flags == 0, FI_EBADFLAGS, "an endpoint takes no flags");
            let domain = domain_of(domain)?;
            let attrs = domain.attributes(&read_info(info, domain.fabric.api_version)?)?;
            let is_rdm = attrs.flavor == Flavor::Rdm;
            let fid = fid_ep {
                fid: Ep::fid(context),
                ops: ep::ops(),
                cm: ep::cm_ops(),
                msg: msg::untagged_ops(),
                tagged: if is_rdm { msg::tagged_ops() } else { &NO_TAGGED.0 },
                rma: rma::ops(),
                atomic: if is_rdm { atomic::ops() } else { &NO_ATOMIC.0 },
                collective: &NO_COLLECTIVE.0,
            };
            Ok((
                fid,
                Ep::new(Child::new(domain, |state| {
                    state.eps.insert(Endpoint::new(&attrs, &domain.aws, fill_context))
                })),
            ))
        })
    })
}
