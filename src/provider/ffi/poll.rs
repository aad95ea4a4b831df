//! `fid_poll`, which libfabric 2 deprecates and EFA still has.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use parking_lot::Mutex;

use super::args::{read, write};
use super::cntr::Cntr;
use super::cq::Cq;
use super::object::{Class, Object, body, domain_of, guard, guard_count, open};
use crate::provider::abi::constants::{FI_CLASS_POLL, FI_EAVAIL};
use crate::provider::abi::structs::{fi_ops_poll, fid, fid_poll};
use crate::provider::domain::Domain;
use crate::provider::info::Flavor;

pub struct PollSet {
    /// Each CQ or counter by its address, with a counter's counts at the last poll.
    members: Mutex<Vec<(usize, (u64, u64))>>,
    _domain: Arc<Domain>,
}

object!(PollSet: fid_poll, FI_CLASS_POLL {});
table!(OPS: fi_ops_poll { poll: poll, poll_add: add, poll_del: remove });

impl Object for PollSet {}

pub unsafe extern "C" fn poll_open(domain: *mut fid, flags: *const u64, out: *mut *mut fid_poll) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        open(out, || {
            let domain = domain_of(domain)?;
            ensure!(domain.flavor == Flavor::Rdm, libc::ENOSYS, "this domain has no poll sets");
            ensure!(read(flags, "attr")? == 0, libc::EINVAL, "a poll set takes no flags");
            let set = PollSet { members: Mutex::default(), _domain: domain.clone() };
            Ok((fid_poll { fid: PollSet::fid(std::ptr::null_mut()), ops: &OPS.0 }, set))
        })
    })
}

unsafe extern "C" fn add(set: *mut fid, member: *mut fid, _flags: u64) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        body::<Cq>(member).map(drop).or_else(|_| body::<Cntr>(member).map(drop))?;
        let (mut members, address) = (body::<PollSet>(set)?.members.lock(), member.expose_provenance());
        if members.iter().all(|(known, _)| *known != address) {
            members.push((address, (0, 0)));
        }
        Ok(())
    })
}

unsafe extern "C" fn remove(set: *mut fid, member: *mut fid, _flags: u64) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointer.
        unsafe { body::<PollSet>(set) }
            .map(|set| set.members.lock().retain(|(known, _)| *known != member.addr()))
    })
}

unsafe extern "C" fn poll(set: *mut fid, contexts: *mut *mut c_void, room: c_int) -> c_int {
    // SAFETY: the caller's pointers, and members that it has kept open.
    guard_count(|| unsafe {
        let mut found = 0;
        for (address, counts) in body::<PollSet>(set)?.members.lock().iter_mut() {
            let member = std::ptr::with_exposed_provenance_mut::<fid>(*address);
            let has_news = match body::<Cntr>(member).map(Cntr::poll) {
                // As on EFA, successes and errors are news in turn.
                Ok((successes, errors)) => {
                    std::mem::replace(&mut counts.0, successes) != successes
                        || std::mem::replace(&mut counts.1, errors) != errors
                }
                Err(_) => [0, -FI_EAVAIL as isize].contains(&body::<Cq>(member)?.look()),
            };
            if has_news && found < room as isize {
                write(contexts.offset(found), (*member).context)?;
                found += 1;
            }
        }
        Ok(found)
    }) as c_int
}
