//! libfabric's entry points.
//!
//! Every one runs under `guard`, and trusts its caller for what libfabric's manual requires: that
//! a non-NULL pointer points at what its type says, and that buffers are left be until their
//! operation completes. "The caller's pointers" in a safety note means just that.

/// `table!(NAME: c_struct { slot: function, ... })`. Slots left out give `-FI_ENOSYS`, since most
/// of libfabric's inline calls do not test for NULL.
macro_rules! table {
    ($name:ident: $type:ident { $($slot:ident: $function:expr),* $(,)? }) => {
        static $name: $crate::provider::ffi::Shared<$type> = $crate::provider::ffi::Shared({
            const SLOTS: usize = size_of::<$type>() / size_of::<Entry>();
            // SAFETY: a table is a size and function addresses, all of one word.
            let mut table = unsafe { std::mem::transmute::<[Entry; SLOTS], $type>([$crate::provider::ffi::unsupported as Entry; SLOTS]) };
            table.size = size_of::<$type>();
            $(table.$slot = $function as Entry;)*
            table
        });
    };
}

/// Declares the C object around a Rust type, with its `fi_ops`. It closes by `Object::close`.
macro_rules! object {
    ($type:ty: $fid:ident, $class:ident { $($slot:ident: $function:expr),* $(,)? }) => {
        impl super::Class for $type {
            type Fid = $fid;

            #[inline(always)]
            fn fid(context: *mut std::ffi::c_void) -> fid {
                table!(OPS: fi_ops { close: super::close::<$type>, tostr: std::ptr::null::<()>(), $($slot: $function),* });
                fid { fclass: $class, context, ops: &OPS.0 }
            }
        }
    };
}

mod atomic;
mod av;
mod cntr;
mod core;
mod cq;
mod domain;
mod ep;
mod eq;
mod fabric;
mod getinfo;
mod mr;
mod msg;
mod nic;
mod rma;

use std::ffi::{CStr, c_char, c_int};
use std::sync::Arc;

use super::abi::*;
use super::domain::{Domain, State};
use super::wait::Wake;
use crate::efa::Sgl;
use crate::error::{Error, Result, contain};
use crate::os::Span;
use crate::os::fork::Process;

/// A static that holds pointers.
struct Shared<T>(T);

// SAFETY: they point at functions and constants.
unsafe impl<T> Sync for Shared<T> {}

/// Stands in for a function of any signature that returns an integer.
extern "C" fn unsupported() -> isize {
    -libc::ENOSYS as isize
}

#[inline(always)]
fn guard_count(call: impl FnOnce() -> Result<isize>) -> isize {
    contain(call).unwrap_or_else(report)
}

#[inline(always)]
fn guard(call: impl FnOnce() -> Result<()>) -> c_int {
    guard_count(|| call().map(|()| 0)) as c_int
}

#[cold]
fn report(error: Error) -> isize {
    if !matches!(
        error.errno,
        libc::EAGAIN | libc::ETIMEDOUT | libc::ENOPROTOOPT | libc::ENODATA | FI_ETOOSMALL
    ) {
        log::warn!("{error}");
    }
    -error.errno as isize
}

/// Implemented by `object!`.
trait Class: Sized {
    /// The `fid_*` struct, which starts with a `fid`.
    type Fid;
    fn fid(context: *mut std::ffi::c_void) -> fid;
}

trait Object: Class {
    /// Runs before the object is dropped, and may refuse.
    fn close(&self) -> Result<()> {
        Ok(())
    }
}

#[repr(C)]
struct Handle<T: Class> {
    fid: T::Fid,
    made_by: Process,
    body: T,
}

/// Makes the object only if there is somewhere to put it.
///
/// # Safety
/// `out` is NULL, or may be written.
unsafe fn open<T: Class>(out: *mut *mut T::Fid, make: impl FnOnce() -> Result<(T::Fid, T)>) -> Result<()> {
    ensure!(!out.is_null(), libc::EINVAL, "the pointer for the new object is NULL");
    let (fid, body) = make()?;
    // SAFETY: the caller's promise.
    unsafe { out.write(Box::into_raw(Box::new(Handle { fid, made_by: Process::current(), body })).cast()) };
    Ok(())
}

/// # Safety
/// `fid` is NULL, or an open libfabric object of any kind and provider.
#[inline(always)]
unsafe fn handle<'a, T: Class>(fid: *mut fid) -> Option<&'a Handle<T>> {
    // SAFETY: only `open` gives an object our table for T.
    unsafe { (fid.as_ref()?.ops == T::fid(std::ptr::null_mut()).ops).then(|| &*fid.cast()) }
}

/// # Safety
/// As for `handle`.
#[inline(always)]
unsafe fn body<'a, T: Class>(fid: *mut fid) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    let handle = unsafe { handle::<T>(fid) }
        .ok_or_else(|| err!(libc::EINVAL, "not a softefa object of the right kind"))?;
    handle.made_by.check().map(|()| &handle.body)
}

unsafe extern "C" fn close<T: Object>(fid: *mut fid) -> c_int {
    // SAFETY: the caller's pointer, which `open` made from a box.
    guard(|| unsafe {
        // A forked child leaves its parent's objects be.
        if handle::<T>(fid).is_none_or(|handle| handle.made_by.is_current()) {
            body::<T>(fid)?.close()?;
            drop(Box::from_raw(fid.cast::<Handle<T>>()));
        }
        Ok(())
    })
}

/// An object whose state lies in its domain's.
struct Child {
    domain: Arc<Domain>,
    index: usize,
}

impl Child {
    /// For data transfer calls.
    #[inline(always)]
    fn data<R>(&self, call: impl FnOnce(&mut State) -> R) -> R {
        let mut entered = if self.domain.serialized {
            // SAFETY: under FI_THREAD_DOMAIN the program makes one such call at a time.
            unsafe { self.domain.state.own(|_| ()) }
        } else {
            self.domain.state.enter()
        };
        call(&mut entered)
    }

    /// For control calls, which any thread may make at any time.
    fn control<R>(&self, call: impl FnOnce(&mut State) -> R) -> R {
        call(&mut self.domain.state.enter())
    }
}

/// # Safety
/// `ptr` is NULL, or points at a T.
#[inline(always)]
unsafe fn read<T: Copy>(ptr: *const T, what: &str) -> Result<T> {
    // SAFETY: the caller's promise.
    unsafe { ptr.as_ref() }.copied().ok_or_else(|| err!(libc::EINVAL, "{what} is NULL"))
}

/// # Safety
/// `ptr` is NULL, or a T there may be written.
unsafe fn write<T>(ptr: *mut T, value: T) -> Result<()> {
    ensure!(!ptr.is_null(), libc::EINVAL, "the pointer for the result is NULL");
    // SAFETY: the caller's promise.
    unsafe { ptr.write_unaligned(value) };
    Ok(())
}

/// # Safety
/// `ptr` is NULL, or points at `count` values that outlive the result.
#[inline(always)]
unsafe fn array<'a, T>(ptr: *const T, count: usize) -> Result<&'a [T]> {
    ensure!(count == 0 || !ptr.is_null(), libc::EINVAL, "an array of {count} is NULL");
    ensure!(count <= isize::MAX as usize / size_of::<T>(), libc::EINVAL, "an array cannot hold {count}");
    // SAFETY: the caller's promise. NULL with a count of 0 is legal in C, and not for a slice.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(ptr, count) } })
}

/// # Safety
/// `ptr` is NULL, or a C string.
unsafe fn text(ptr: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!ptr.is_null()).then(|| unsafe { CStr::from_ptr(ptr) }.to_string_lossy().into_owned())
}

/// # Safety
/// `ptr` is NULL, or `len` bytes there stay valid while the span is used.
#[inline(always)]
unsafe fn span(ptr: *const u8, len: usize) -> Result<Span<'static>> {
    ensure!(len == 0 || !ptr.is_null(), libc::EINVAL, "a buffer of {len} bytes is NULL");
    ensure!(len <= isize::MAX as usize / Sgl::MAX, libc::EINVAL, "a buffer cannot be {len} bytes long");
    // SAFETY: the caller's promise.
    Ok(unsafe { Span::from_raw(ptr, len) })
}

/// A descriptor is its MR's key, so a stale one is an error and not a crash.
///
/// # Safety
/// As for `span`.
#[inline(always)]
unsafe fn buffer(ptr: *const u8, len: usize, desc: usize) -> Result<Sgl> {
    // SAFETY: the caller's promise.
    Ok(Sgl::one(unsafe { span(ptr, len) }?, desc as u32))
}

/// # Safety
/// As for `array` and `span`. `descs` may be NULL.
#[inline(always)]
unsafe fn gather<T>(
    items: *const T,
    descs: *const usize,
    count: usize,
    bytes: impl Fn(&T) -> (*const u8, usize),
) -> Result<Sgl> {
    ensure!(count <= Sgl::MAX, libc::EINVAL, "more than {} iovs", Sgl::MAX);
    let mut sgl = Sgl::EMPTY;
    // SAFETY: the caller's promise.
    unsafe {
        for (index, (ptr, len)) in array(items, count)?.iter().map(bytes).enumerate() {
            sgl.push(span(ptr, len)?, if descs.is_null() { Sgl::UNKEYED } else { *descs.add(index) as u32 });
        }
    }
    Ok(sgl)
}

/// # Safety
/// As for `gather`.
#[inline(always)]
unsafe fn buffers(iov: *const iovec, descs: *const usize, count: usize) -> Result<Sgl> {
    // SAFETY: the caller's promise.
    unsafe { gather(iov, descs, count, |iov| (iov.iov_base, iov.iov_len)) }
}

/// Copies what fits into a buffer of `*len` bytes, and sets `*len` to the whole length.
///
/// # Safety
/// The caller's pointers.
unsafe fn copy_out(bytes: &[u8], buf: *mut u8, len: *mut usize) -> Result<bool> {
    // SAFETY: the caller's promise.
    unsafe {
        let fits = read(len, "the length")?.min(bytes.len());
        span(buf, fits)?.write(bytes[..fits].into());
        write(len, bytes.len()).map(|()| fits == bytes.len())
    }
}

/// Copies what fits of a text, always with a NUL after it.
///
/// # Safety
/// `buf` is NULL, or `len` bytes there may be written.
unsafe fn copy_text(text: &[u8], buf: *mut c_char, len: usize) -> usize {
    if buf.is_null() || len == 0 {
        return 0;
    }
    let fits = text.len().min(len - 1);
    // SAFETY: the caller's promise. The text may already lie in the buffer.
    unsafe {
        buf.copy_from(text.as_ptr().cast(), fits);
        buf.add(fits).write(0);
    }
    fits + 1
}

/// `fi_control` for the objects that can be waited for.
///
/// # Safety
/// The caller's pointer.
unsafe fn control_wait(wake: &Wake, command: c_int, arg: *mut u8) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match command {
            FI_GETWAIT => write(arg.cast(), wake.fd()?),
            FI_GETWAITOBJ => write(arg.cast(), wake.kind),
            _ => Err(err!(libc::ENOSYS, "no such control command ({command})")),
        }
    }
}
