//! Reading the caller's arguments, and writing its results.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::efa::Sgl;
use crate::error::Result;
use crate::os::Span;
use crate::provider::abi::constants::{FI_ETOOSMALL, FI_GETWAIT, FI_GETWAITOBJ, FI_WAIT_POLLFD};
use crate::provider::abi::structs::{fi_wait_pollfd, iovec};
use crate::provider::aws::survives;
use crate::provider::wait::WaitObject;

/// # Safety
/// `ptr` is NULL, or points at a T.
#[inline(always)]
pub unsafe fn read<T: Copy>(ptr: *const T, what: &str) -> Result<T> {
    // SAFETY: the caller's promise.
    unsafe { ptr.as_ref() }.copied().ok_or_else(move || err!(libc::EINVAL, "{} is NULL", { what }))
}

/// # Safety
/// `ptr` is NULL, or a T there may be written.
pub unsafe fn write<T>(ptr: *mut T, value: T) -> Result<()> {
    ensure!(!ptr.is_null(), libc::EINVAL, "the pointer for the result is NULL");
    // SAFETY: the caller's promise.
    unsafe { ptr.write_unaligned(value) };
    Ok(())
}

/// # Safety
/// `ptr` is NULL, or points at `count` values that outlive the result.
#[inline(always)]
pub unsafe fn array<'a, T>(ptr: *const T, count: usize) -> Result<&'a [T]> {
    ensure!(count == 0 || !ptr.is_null(), libc::EINVAL, "an array of {} is NULL", { count });
    ensure!(count <= isize::MAX as usize / size_of::<T>(), libc::EINVAL, "an array cannot hold {}", {
        count
    });
    // SAFETY: the caller's promise. NULL with a count of 0 is legal in C, and not for a slice.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(ptr, count) } })
}

/// # Safety
/// `ptr` is NULL, or a C string.
pub unsafe fn text(ptr: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!ptr.is_null()).then(|| unsafe { CStr::from_ptr(ptr) }.to_string_lossy().into_owned())
}

/// # Safety
/// `ptr` is NULL, or `len` bytes there stay valid while the span is used.
#[inline(always)]
pub unsafe fn span(ptr: *const u8, len: usize) -> Result<Span<'static>> {
    ensure!(len <= isize::MAX as usize / Sgl::MAX, libc::EINVAL, "a buffer cannot be {} bytes long", { len });
    if ptr.is_null() {
        return if len == 0 {
            Ok(Span::EMPTY)
        } else {
            Err(err!(libc::EINVAL, "a buffer of {} bytes is NULL", { len }))
        };
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { Span::from_raw(ptr, len) })
}

/// A descriptor is its MR's key, so a stale one is an error and not a crash.
///
/// # Safety
/// As for `span`.
#[inline(always)]
pub unsafe fn buffer(ptr: *const u8, len: usize, desc: usize) -> Result<Sgl> {
    // SAFETY: the caller's promise.
    Ok(Sgl::one(unsafe { span(ptr, len) }?, desc as u32))
}

/// # Safety
/// As for `array` and `span`. `descs` may be NULL.
#[inline(always)]
pub unsafe fn gather<T>(
    items: *const T,
    descs: *const usize,
    count: usize,
    bytes: impl Fn(&T) -> (*const u8, usize),
) -> Result<Sgl> {
    survives!(count <= Sgl::MAX, libc::EINVAL, "more than {} iovs", Sgl::MAX);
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
pub unsafe fn buffers(iov: *const iovec, descs: *const usize, count: usize) -> Result<Sgl> {
    // SAFETY: the caller's promise.
    unsafe { gather(iov, descs, count, |iov| (iov.iov_base, iov.iov_len)) }
}

/// Copies what fits into a buffer of `*len` bytes, and sets `*len` to the whole length.
///
/// # Safety
/// The caller's pointers.
pub unsafe fn copy_out(bytes: &[u8], buf: *mut u8, len: *mut usize) -> Result<bool> {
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
pub unsafe fn copy_text(text: &[u8], buf: *mut c_char, len: usize) -> usize {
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
pub unsafe fn control_wait(wait: &WaitObject, command: c_int, arg: *mut u8) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match command {
            FI_GETWAIT if wait.kind == FI_WAIT_POLLFD => {
                let (list, fd) = (read(arg.cast::<fi_wait_pollfd>(), "the list")?, wait.fd()?);
                write(arg.cast(), fi_wait_pollfd { change_index: 1, nfds: 1, ..list })?;
                ensure!(list.nfds > 0, FI_ETOOSMALL, "there is one descriptor");
                write(list.fd, libc::pollfd { fd, events: libc::POLLIN, revents: 0 })
            }
            FI_GETWAIT => write(arg.cast(), wait.fd()?),
            FI_GETWAITOBJ => write(arg.cast(), wait.kind),
            _ => Err(err!(libc::ENOSYS, "no such control command ({command})")),
        }
    }
}

/// Memory that `fi_freeinfo` can free. NULL if there is none to be had.
pub fn c_copy(bytes: &[u8], spare: usize) -> *mut c_void {
    // SAFETY: the copy goes into a fresh allocation that is long enough.
    unsafe {
        let copy = libc::calloc(bytes.len() + spare, 1);
        if !copy.is_null() {
            copy.copy_from(bytes.as_ptr().cast(), bytes.len());
        }
        copy
    }
}

pub fn c_text(text: impl AsRef<[u8]>) -> *mut c_char {
    c_copy(text.as_ref(), 1).cast()
}
