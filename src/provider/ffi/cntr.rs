//! `fid_cntr`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::args::{control_wait, read};
use super::cq;
use super::object::{Child, Class, Object, body, domain_of, guard, open};
use super::wait::wait_object;
use crate::error::{Result, contain};
use crate::os::tsan::Ignoring;
use crate::provider::abi::constants::{FI_CLASS_CNTR, FI_EAVAIL, FI_WAIT_NONE};
use crate::provider::abi::structs::{fi_cntr_attr, fi_ops_cntr, fid, fid_cntr};
use crate::provider::cntr as inner;
use crate::provider::completion::BoundCntr;
use crate::provider::domain::Waitable;
use crate::provider::wait;

pub struct Cntr {
    pub child: Child,
    pub cntr: Arc<inner::Cntr>,
}

object!(Cntr: fid_cntr, FI_CLASS_CNTR { control: control });
table!(OPS: fi_ops_cntr {
    read: count::<false>,
    readerr: count::<true>,
    add: add::<false>,
    adderr: add::<true>,
    set: set::<false>,
    seterr: set::<true>,
    wait: wait,
});

impl Object for Cntr {
    fn stays(&self) -> bool {
        let is_bound = self.child.control(|state| {
            state.eps.iter().any(|(_, ep)| ep.bindings.cntrs.contains(&Some(self.child.index)))
        });
        if is_bound {
            self.child.domain.aws.closed_in_use("a counter");
        }
        is_bound
    }

    fn close(&self) -> Result<()> {
        self.child.control(|state| state.objects.cntrs.remove(self.child.index));
        Ok(())
    }
}

impl Cntr {
    /// Successes and errors, after progress.
    pub fn poll(&self) -> (u64, u64) {
        cq::poll(&self.child, |state| {
            let worked = state.progress(Waitable::Cntr(self.child.index));
            state.note_look(Waitable::Cntr(self.child.index));
            let counts = self.cntr.read();
            state.yielding.note(self.cntr.take_news() | worked);
            counts
        })
    }
}

pub unsafe extern "C" fn cntr_open(
    domain: *mut fid,
    attr: *const fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        open(out, || {
            let (domain, asked) = (domain_of(domain)?, read(attr, "attr")?);
            ensure!(asked.flags == 0, libc::EINVAL, "a counter takes no flags");

            let cntr = Arc::new(inner::Cntr::new(wait_object(asked.wait_obj, &asked.wait_set)?));
            domain.aws.cntr_open(asked.events, asked.wait_obj)?;
            let child = Child::new(domain, |state| {
                state.objects.cntrs.insert(BoundCntr {
                    cntr: cntr.clone(),
                    eps: Vec::new(),
                    late_eps: Vec::new(),
                })
            });
            Ok((fid_cntr { fid: Cntr::fid(context), ops: &OPS.0 }, Cntr { child, cntr }))
        })
    })
}

unsafe extern "C" fn control(cntr: *mut fid, command: c_int, arg: *mut u8) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let Cntr { child, cntr } = body(cntr)?;
        child.domain.aws.cntr_control().and_then(|()| control_wait(&cntr.wait, command, arg))
    })
}

unsafe extern "C" fn count<const ERRORS: bool>(cntr: *mut fid) -> u64 {
    let ignoring = Ignoring::begin();
    // SAFETY: the caller's pointer.
    let (value, errors) = contain(|| Ok(unsafe { body::<Cntr>(cntr) }?.poll())).unwrap_or_default();
    ignoring.acquire();
    if ERRORS { errors } else { value }
}

unsafe extern "C" fn add<const ERRORS: bool>(cntr: *mut fid, value: u64) -> c_int {
    // SAFETY: the caller's pointer.
    guard(|| unsafe { body::<Cntr>(cntr) }.map(|cntr| cntr.cntr.add(ERRORS, value)))
}

unsafe extern "C" fn set<const ERRORS: bool>(cntr: *mut fid, value: u64) -> c_int {
    // SAFETY: the caller's pointer.
    guard(|| unsafe { body::<Cntr>(cntr) }.map(|cntr| cntr.cntr.set(ERRORS, value)))
}

/// MPICH calls this with a timeout of 0 on a counter that has no wait object, so none is required.
unsafe extern "C" fn wait(cntr: *mut fid, threshold: u64, timeout: c_int) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointer.
        let cntr = unsafe { body::<Cntr>(cntr) }?;
        let (index, deadline, mut spin) = (cntr.child.index, wait::deadline(timeout), wait::Spin::default());
        let errors_before = cntr.cntr.read().1;
        cntr.child.data(|state| {
            let BoundCntr { eps, late_eps, .. } = &mut state.objects.cntrs[index];
            eps.append(late_eps);
        });
        loop {
            let seen @ (value, errors) = cntr.poll();
            if value >= threshold {
                return Ok(());
            }
            ensure!(errors == errors_before, FI_EAVAIL, "an operation that the counter counts has failed");
            ensure!(!wait::has_passed(deadline), libc::ETIMEDOUT, "the wait timed out");
            if cntr.cntr.wait.kind == FI_WAIT_NONE {
                cntr.child.domain.aws.needs_wait_object("fi_cntr_wait")?;
            }
            if spin.is_over() {
                let event_count = cntr.child.data(|state| {
                    state.arm(Waitable::Cntr(index), &cntr.cntr.wait, |_| cntr.cntr.read() != seen)
                });
                if let Some(count) = event_count {
                    cntr.cntr.wait.sleep(count, deadline);
                }
            }
        }
    })
}
