//! The frame of every entry point: the guard, the object behind a `fid`, and the domain's lock.

use std::ffi::c_int;
use std::sync::Arc;

use super::opened;
use crate::error::{Error, Result, contain};
use crate::os::biased::Guard;
use crate::os::fork::Process;
use crate::os::sys::uncancellable;
use crate::os::tsan::Ignoring;
use crate::provider::abi::constants::{FI_CLASS_DOMAIN, FI_CLASS_EP, FI_CLASS_FABRIC, FI_ETOOSMALL};
use crate::provider::abi::structs::{fid, fid_domain, fid_ep, fid_fabric};
use crate::provider::completion::Objects;
use crate::provider::domain::{Domain, Fabric, State};
use crate::provider::ep::Endpoint;

/// A static that holds pointers.
pub struct Shared<T>(pub T);

// SAFETY: they point at functions and constants.
unsafe impl<T> Sync for Shared<T> {}

/// Stands in for a function of any signature that returns an integer.
pub extern "C" fn unsupported() -> isize {
    -libc::ENOSYS as isize
}

/// For calls that read completions. Like data transfer calls, they reach no cancellation point of libc.
#[inline(always)]
pub fn guard_count(call: impl FnOnce() -> Result<isize>) -> isize {
    let ignoring = Ignoring::begin();
    let result = contain(call).unwrap_or_else(report);
    if result != -libc::EAGAIN as isize {
        ignoring.acquire();
    }
    result
}

/// For control calls.
pub fn guard(call: impl FnOnce() -> Result<()>) -> c_int {
    Ignoring::begin().release();
    uncancellable(|| guard_count(|| call().map(|()| 0))) as c_int
}

#[cold]
pub fn report(error: Error) -> isize {
    if !matches!(
        error.errno,
        libc::EAGAIN | libc::ETIMEDOUT | libc::ENOPROTOOPT | libc::ENODATA | FI_ETOOSMALL
    ) {
        log::warn!("{error}");
    }
    -error.errno as isize
}

/// Implemented by `object!`.
pub trait Class: Sized {
    /// The `fid_*` struct, which starts with a `fid`.
    type Fid;
    fn fid(context: *mut std::ffi::c_void) -> fid;
}

pub trait Object: Class {
    /// Runs before the object is dropped, and may refuse.
    fn close(&self) -> Result<()> {
        Ok(())
    }

    /// Runs before `close`. EFA frees some objects that are still in use. Those stay here, and the call succeeds.
    fn stays(&self) -> bool {
        false
    }
}

#[repr(C)]
struct Handle<F, T> {
    fid: F,
    made_by: Process,
    body: T,
}

impl<F, T> Handle<F, T> {
    #[inline(always)]
    fn own_body(&self) -> Option<&T> {
        self.made_by.is_current().then_some(&self.body)
    }

    #[inline(always)]
    fn checked(handle: Option<&Self>) -> Result<&T> {
        let handle = handle.ok_or_else(|| err!(libc::EINVAL, "not a softefa object of the right kind"))?;
        handle.made_by.check().map(|()| &handle.body)
    }
}

/// Makes the object only if there is somewhere to put it.
///
/// # Safety
/// `out` is NULL, or may be written.
pub unsafe fn open<T: Class>(
    out: *mut *mut T::Fid,
    make: impl FnOnce() -> Result<(T::Fid, T)>,
) -> Result<()> {
    ensure!(!out.is_null(), libc::EINVAL, "the pointer for the new object is NULL");
    let (fid, body) = make()?;
    // SAFETY: the caller's promise.
    unsafe { out.write(Box::into_raw(Box::new(Handle { fid, made_by: Process::current(), body })).cast()) };
    Ok(())
}

/// # Safety
/// `fid` is NULL, or an open libfabric object of any kind and provider.
#[inline(always)]
unsafe fn handle<'a, T: Class>(fid: *mut fid) -> Option<&'a Handle<T::Fid, T>> {
    // SAFETY: only `open` gives an object our table for T.
    unsafe { (fid.as_ref()?.ops == T::fid(std::ptr::null_mut()).ops).then(|| &*fid.cast()) }
}

/// # Safety
/// As for `handle`.
#[inline(always)]
pub unsafe fn body<'a, T: Class>(fid: *mut fid) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    Handle::checked(unsafe { handle::<T>(fid) })
}

/// As `body`, with no error to make.
///
/// # Safety
/// As for `handle`.
#[inline(always)]
pub unsafe fn try_body<'a, T: Class<Fid: 'a>>(fid: *mut fid) -> Option<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { handle::<T>(fid) }?.own_body()
}

/// The domain through whose own table of operations a call has come.
///
/// # Safety
/// `fid` is NULL, or one of our open domains.
pub unsafe fn domain_of<'a>(fid: *mut fid) -> Result<&'a Arc<Domain>> {
    // SAFETY: the caller's promise. A domain's body is this `Arc` alone.
    Handle::checked(unsafe { handle_of_class::<fid_domain, _>(fid, FI_CLASS_DOMAIN) })
}

/// # Safety
/// `fid` is NULL, or one of our open fabrics.
pub unsafe fn fabric_of<'a>(fid: *mut fid) -> Result<&'a Arc<Fabric>> {
    // SAFETY: the caller's promise. A fabric's body is this `Arc` alone.
    Handle::checked(unsafe { handle_of_class::<fid_fabric, _>(fid, FI_CLASS_FABRIC) })
}

/// # Safety
/// `fid` is NULL or open, and if it is of that class, it is a `Handle<F, T>`.
#[inline(always)]
unsafe fn handle_of_class<'a, F, T>(fid: *mut fid, class: usize) -> Option<&'a Handle<F, T>> {
    // SAFETY: the caller's promise.
    unsafe { fid.as_ref().filter(|fid| fid.fclass == class).map(|_| &*fid.cast()) }
}

/// The frame of every data transfer call.
///
/// # Safety
/// `ep` is NULL, or one of our open endpoints.
#[inline(always)]
pub unsafe fn transfer(ep: *mut fid, call: impl FnOnce(&mut Endpoint, &mut Objects) -> Result<()>) -> isize {
    // SAFETY: the caller's promise. An endpoint's body starts with its `Child`.
    let handle = unsafe { handle_of_class::<fid_ep, Child>(ep, FI_CLASS_EP) };
    if let Some(child) = handle.and_then(Handle::own_body)
        && let Some(mut state) = child.try_data()
    {
        let result = contain(
            #[inline(always)]
            || post(&mut state, child.index, call),
        );
        drop(state);
        return result.unwrap_or_else(report);
    }
    apart(move || {
        let ignoring = Ignoring::begin();
        ignoring.release();
        let result = contain(
            #[inline(always)]
            || {
                let child = Handle::checked(handle)?;
                child.data(
                    #[inline(always)]
                    |state| post(state, child.index, call),
                )
            },
        );
        result.unwrap_or_else(report)
    })
}

#[inline(always)]
fn post(
    state: &mut State,
    ep: usize,
    call: impl FnOnce(&mut Endpoint, &mut Objects) -> Result<()>,
) -> Result<isize> {
    let endpoint = &mut state.eps[ep];
    let result = call(endpoint, &mut state.objects);
    endpoint.after_post();
    result.map(|()| 0)
}

/// Keeps a rarer case out of its caller, whose own code then has the registers to itself.
#[inline(never)]
fn apart<R>(call: impl FnOnce() -> R) -> R {
    call()
}

pub unsafe extern "C" fn close<T: Object>(fid: *mut fid) -> c_int {
    // SAFETY: the caller's pointer, which `open` made from a box.
    guard(|| unsafe {
        // A forked child leaves its parent's objects be.
        if handle::<T>(fid).is_none_or(|handle| handle.made_by.is_current()) && !body::<T>(fid)?.stays() {
            body::<T>(fid)?.close()?;
            if matches!((*fid).fclass, FI_CLASS_FABRIC | FI_CLASS_DOMAIN) {
                opened::remove(fid.addr());
            }
            drop(Box::from_raw(fid.cast::<Handle<T::Fid, T>>()));
        }
        Ok(())
    })
}

/// An object whose state lies in its domain's.
pub struct Child {
    pub domain: Arc<Domain>,
    pub index: usize,
}

impl Child {
    /// Adds to a domain's state, and gives the new object's way to it.
    pub fn new(domain: &Arc<Domain>, add: impl FnOnce(&mut State) -> usize) -> Self {
        Self { index: add(&mut domain.state.enter()), domain: domain.clone() }
    }

    /// For data transfer calls.
    #[inline(always)]
    pub fn data<R>(&self, call: impl FnOnce(&mut State) -> R) -> R {
        let (_alone, mut entered) = if self.domain.is_trusted {
            // SAFETY: under FI_THREAD_DOMAIN the program makes one such call at a time.
            (None, unsafe { self.domain.state.own(|_| ()) })
        } else {
            (self.domain.serialized.then(|| self.domain.check_alone()), self.domain.state.enter())
        };
        call(&mut entered)
    }

    /// The common case of `data`, for a caller that then need not tell a sanitizer of the call.
    #[inline(always)]
    pub fn try_data(&self) -> Option<Guard<'_, State>> {
        // SAFETY: as in `data`.
        self.domain.is_unwatched.then(|| unsafe { self.domain.state.try_own() })?
    }

    /// For control calls, which any thread may make at any time.
    pub fn control<R>(&self, call: impl FnOnce(&mut State) -> R) -> R {
        call(&mut self.domain.state.enter())
    }
}
