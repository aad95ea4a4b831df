//! What every entry point shares: the guard, handles, and structs that can grow.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use crate::error::{Result, contain};
use crate::os::fork::PerProcess;
use crate::os::sys::uncancellable;
use crate::os::tsan::Ignoring;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Why this thread's last failed call failed, or "" if none has. Valid until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn efa_last_error() -> *const c_char {
    LAST_ERROR.try_with(|why| why.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub fn guard_count(call: impl FnOnce() -> Result<usize>) -> c_int {
    let ignoring = Ignoring::begin();
    ignoring.release();
    uncancellable(|| contain(call)).inspect(|_| ignoring.acquire()).map_or_else(
        |error| {
            let _ = LAST_ERROR.try_with(|why| why.replace(CString::new(&*error.why).unwrap_or_default()));
            -error.errno
        },
        |count| count as c_int,
    )
}

pub fn guard(call: impl FnOnce() -> Result<()>) -> c_int {
    guard_count(|| call().map(|()| 0))
}

/// An opaque C type, and the Rust object behind it.
///
/// A handle is a number that is never reused and never dereferenced. So a stale one, one of the
/// wrong type, or one from before a fork, is an error rather than a crash.
pub trait Handle: Sized {
    type Object: Any + Send + Sync;
    const NAME: &str;
}

/// Not a hash map, whose pointer into the middle of its memory valgrind reports as a possible leak.
type Table = BTreeMap<usize, Arc<dyn Any + Send + Sync>>;
static TABLE: PerProcess<RwLock<Table>> = PerProcess::new();
static NEXT: AtomicUsize = AtomicUsize::new(16);

/// For an object that must know its own handle. Nothing is behind it until `install`.
pub fn reserve<H: Handle>() -> *mut H {
    std::ptr::without_provenance_mut(NEXT.fetch_add(16, Ordering::Relaxed))
}

pub fn install<H: Handle>(handle: *mut H, object: Arc<H::Object>) -> *mut H {
    TABLE.get().write().insert(handle.addr(), object);
    handle
}

pub fn publish<H: Handle>(object: Arc<H::Object>) -> *mut H {
    install(reserve(), object)
}

fn find<H: Handle>(table: &Table, handle: *mut H) -> Result<Arc<H::Object>> {
    ensure!(!handle.is_null(), libc::EINVAL, "the {} is NULL", H::NAME);
    let object = table.get(&handle.addr()).and_then(|object| object.clone().downcast().ok());
    object.ok_or_else(|| err!(libc::EBADF, "not an open {} of this process", H::NAME))
}

pub fn object<H: Handle>(handle: *mut H) -> Result<Arc<H::Object>> {
    find(&TABLE.get().read(), handle)
}

/// Whether any open object of a type is such.
pub fn any<H: Handle>(is_such: impl Fn(&H::Object) -> bool) -> bool {
    TABLE.get().read().values().filter_map(|object| object.downcast_ref()).any(is_such)
}

/// Ends the handle, whoever else holds the object.
pub fn withdraw<H: Handle>(handle: *mut H) -> Result<Arc<H::Object>> {
    let mut table = TABLE.get().write();
    find(&table, handle).inspect(|_| drop(table.remove(&handle.addr())))
}

/// Ends the handle and its object, unless another object holds it.
pub fn destroy<H: Handle>(handle: *mut H) -> Result<()> {
    let mut table = TABLE.get().write();
    let object = find(&table, handle)?;
    ensure!(Arc::strong_count(&object) == 2, libc::EBUSY, "the {} is in use", H::NAME);
    table.remove(&handle.addr());
    // Dropping may wait for a peer.
    drop(table);
    Ok(())
}

/// Checked before any work is done, so that a NULL result pointer leaks nothing.
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// # Safety
    /// `ptr` is NULL, or may be written.
    pub unsafe fn new(ptr: *mut T) -> Result<Self> {
        ensure!(!ptr.is_null(), libc::EINVAL, "the pointer for the result is NULL");
        Ok(Self(ptr))
    }

    pub fn set(self, value: T) -> Result<()> {
        // SAFETY: promised to `new`.
        unsafe { self.0.write(value) };
        Ok(())
    }
}

/// A struct of the API, for which all zeros is a valid value and means "not set".
///
/// # Safety
/// It is `repr(C)`, and any bytes make a valid value.
pub unsafe trait Growable: Copy {}

/// Reads a caller's struct, which may be older or newer than ours.
///
/// # Safety
/// `ptr` is NULL, or `size` bytes there may be read.
pub unsafe fn read_struct<T: Growable>(ptr: *const T, size: usize) -> Result<T> {
    ensure!(!ptr.is_null() && size > 0, libc::EINVAL, "a struct is NULL, or its size is 0");
    let known = size.min(size_of::<T>());
    // SAFETY: the caller's promise, and `Growable`.
    unsafe {
        let unknown = std::slice::from_raw_parts(ptr.cast::<u8>().add(known), size - known);
        ensure!(
            unknown.iter().all(|byte| *byte == 0),
            libc::EOPNOTSUPP,
            "a struct sets fields that this softefa does not know"
        );
        let mut value = std::mem::zeroed::<T>();
        ptr.cast::<u8>().copy_to((&raw mut value).cast(), known);
        Ok(value)
    }
}

/// Fills a caller's struct: as much as it has room for, and zeros after what we know.
///
/// # Safety
/// `ptr` is NULL, or `size` bytes there may be written.
pub unsafe fn write_struct<T: Growable>(ptr: *mut T, size: usize, value: &T) -> Result<()> {
    ensure!(!ptr.is_null() && size > 0, libc::EINVAL, "a struct is NULL, or its size is 0");
    let known = size.min(size_of::<T>());
    // SAFETY: the caller's promise.
    unsafe {
        ptr.cast::<u8>().copy_from(std::ptr::from_ref(value).cast(), known);
        ptr.cast::<u8>().add(known).write_bytes(0, size - known);
    }
    Ok(())
}

/// # Safety
/// `ptr` is NULL, or a C string that outlives the result.
pub unsafe fn read_text<'a>(ptr: *const c_char) -> Result<&'a CStr> {
    ensure!(!ptr.is_null(), libc::EINVAL, "a string is NULL");
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(ptr) })
}

/// Call before taking anything that would be lost if the caller's array could not be filled.
pub fn check_array<T>(ptr: *const T, count: usize, size: usize) -> Result<()> {
    ensure!(count == 0 || (!ptr.is_null() && size > 0), libc::EINVAL, "a struct is NULL, or its size is 0");
    Ok(())
}

pub fn known_flags(what: &str, flags: u32, known: u32) -> Result<()> {
    ensure!(flags & !known == 0, libc::EOPNOTSUPP, "unknown {what}: {:#x}", flags & !known);
    Ok(())
}

pub fn flag_if(set: bool, flag: u32) -> u32 {
    if set { flag } else { 0 }
}

/// When a `timeout_ms` argument runs out. A negative one never does.
pub fn deadline(milliseconds: c_int) -> Option<Instant> {
    milliseconds.try_into().ok().map(|ms| Instant::now() + Duration::from_millis(ms))
}
