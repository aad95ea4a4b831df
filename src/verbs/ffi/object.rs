//! The frame of every entry point: the guards, and the objects behind the structs that programs hold.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::error::{Result, contain};
use crate::os::fork::Process;
use crate::os::sys::{set_errno, uncancellable};
use crate::os::tsan::Ignoring;
use crate::verbs::direct;

/// Runs a call of the data path, which reaches no cancellation point. The error is an errno.
#[inline(always)]
pub fn data<T>(call: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    let ignoring = Ignoring::begin();
    ignoring.release();
    let result = contain(call).map_err(|error| {
        if !matches!(error.errno, libc::ENOENT | libc::EAGAIN) {
            log::warn!("{error}");
        }
        error.errno
    });
    result.inspect(|_| ignoring.acquire())
}

/// Runs any other call. A failure sets `errno` too.
pub fn control<T>(call: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    uncancellable(|| data(call)).inspect_err(|errno| set_errno(*errno))
}

/// For the calls that give 0 or an errno.
pub fn or_errno(call: impl FnOnce() -> Result<()>) -> c_int {
    control(call).err().unwrap_or(0)
}

pub fn or_minus_one(call: impl FnOnce() -> Result<c_int>) -> c_int {
    control(call).unwrap_or(-1)
}

pub fn or_null<T>(call: impl FnOnce() -> Result<*mut T>) -> *mut T {
    control(call).unwrap_or(null_mut())
}

/// Ours of an object. `C` is the struct that comes before it, which the program reads and may write.
pub trait Body: Sized {
    type C;
}

#[repr(C)]
pub struct Object<B: Body> {
    c: UnsafeCell<B::C>,
    made_by: Process,
    pub body: B,
    /// Each object that depends on this one holds a reference.
    users: Arc<()>,
    _parents: Vec<Arc<()>>,
    pub family: Arc<Family>,
    serial: u64,
}

type Free = unsafe fn(usize);

/// A context and its objects, by age. Each is younger than all that it depends on.
#[derive(Default)]
pub struct Family(Mutex<BTreeMap<u64, (usize, Free)>>);

impl Family {
    /// # Safety
    /// None of the objects is used again.
    pub unsafe fn free_all(&self) {
        let all = std::mem::take(&mut *self.0.lock());
        for (address, free) in all.into_values().rev() {
            // SAFETY: `create` noted the two together.
            unsafe { free(address) };
        }
    }
}

impl<B: Body> Object<B> {
    /// `make` is given the address that the object will have. It keeps `parents` from being destroyed.
    pub fn create(
        family: &Arc<Family>,
        parents: Vec<Arc<()>>,
        make: impl FnOnce(usize) -> Result<(B::C, B)>,
    ) -> Result<*mut B::C> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let mut room = Box::<Self>::new_uninit();
        let (c, body) = make(MaybeUninit::as_mut_ptr(&mut room).expose_provenance())?;
        let (c, serial, family) = (UnsafeCell::new(c), MADE.fetch_add(1, Ordering::Relaxed), family.clone());
        let object = Self {
            c,
            made_by: Process::current(),
            body,
            users: Arc::default(),
            _parents: parents,
            family: family.clone(),
            serial,
        };
        let object = Box::into_raw(Box::write(room, object));
        family.0.lock().insert(serial, (object.expose_provenance(), Self::free));
        Ok(object.cast())
    }

    unsafe fn free(address: usize) {
        // SAFETY: the caller's promise that `create` made it, and that it is not used again.
        drop(unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut::<Self>(address)) });
    }

    /// # Safety
    /// `c` is NULL, or came from `create` and has not been destroyed.
    #[inline(always)]
    pub unsafe fn of<'a>(c: *mut B::C) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        let object =
            unsafe { c.cast::<Self>().as_ref() }.ok_or_else(|| err!(libc::EINVAL, "an object is NULL"))?;
        object.made_by.check().map(|()| object)
    }

    pub fn as_parent(&self) -> Arc<()> {
        self.users.clone()
    }

    /// # Safety
    /// As for `of`.
    pub unsafe fn destroy(c: *mut B::C) -> c_int {
        // SAFETY: the caller's promise.
        or_errno(|| unsafe {
            let object = Self::of(c)?;
            ensure!(Arc::strong_count(&object.users) == 1, libc::EBUSY, "other objects still use it");
            direct::catch_up();
            object.family.0.lock().remove(&object.serial);
            Self::free(c.expose_provenance());
            Ok(())
        })
    }
}

/// # Safety
/// As for `Object::of`.
#[inline(always)]
pub unsafe fn body<'a, B: Body>(c: *mut B::C) -> Result<&'a B> {
    // SAFETY: the caller's promise.
    unsafe { Object::<B>::of(c) }.map(|object| &object.body)
}

/// A lock that one call takes and another gives back, as around an extended poll or a batch of requests.
#[derive(Default)]
pub struct Session(AtomicBool);

impl Session {
    #[inline(always)]
    pub fn begin(&self) {
        while self.0.swap(true, Ordering::Acquire) {
            std::thread::yield_now();
        }
    }

    #[inline(always)]
    pub fn end(&self) {
        self.0.store(false, Ordering::Release);
    }
}

/// Reads a struct that has grown over the releases, as far as the caller's goes. That must be past `least` bytes.
///
/// # Safety
/// `len` bytes at `from` may be read, and any bytes make a `T`.
pub unsafe fn read_sized<T: Default>(from: *const T, len: u32, least: usize) -> Result<T> {
    let (len, mut value) = (len as usize, T::default());
    ensure!(!from.is_null() && len > least, libc::EINVAL, "a struct is NULL, or too short");
    // SAFETY: the caller's promise.
    unsafe {
        let (known, unknown) =
            std::slice::from_raw_parts(from.cast::<u8>(), len).split_at(len.min(size_of::<T>()));
        ensure!(
            unknown.iter().all(|byte| *byte == 0),
            libc::EINVAL,
            "a struct sets fields that softefa does not know"
        );
        (&raw mut value).cast::<u8>().copy_from(known.as_ptr(), known.len());
    }
    Ok(value)
}

/// Fills such a struct, with zeros after what we know.
///
/// # Safety
/// `len` bytes at `into` may be written.
pub unsafe fn write_sized<T>(into: *mut T, len: usize, least: usize, value: T) -> Result<()> {
    ensure!(!into.is_null() && len > least, libc::EINVAL, "a struct is NULL, or too short");
    // SAFETY: the caller's promise.
    unsafe {
        into.cast::<u8>().write_bytes(0, len);
        into.cast::<u8>().copy_from((&raw const value).cast(), len.min(size_of::<T>()));
    }
    Ok(())
}

/// # Safety
/// `into` is NULL, or may be written.
pub unsafe fn write<T>(into: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { write_sized(into, size_of::<T>(), 0, value) }
}

/// # Safety
/// `from` is NULL, or may be read.
pub unsafe fn read<T: Copy>(from: *const T) -> Result<T> {
    // SAFETY: the caller's promise.
    unsafe { from.as_ref() }.copied().ok_or_else(|| err!(libc::EINVAL, "a struct is NULL"))
}

/// # Safety
/// `count` values at `first` may be read, unless that is NULL.
#[inline(always)]
pub unsafe fn list<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if first.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

pub fn check_flags(what: &str, flags: impl Into<u64>, known: impl Into<u64>) -> Result<()> {
    let unknown = flags.into() & !known.into();
    ensure!(unknown == 0, libc::EOPNOTSUPP, "the device does not offer the {what} {unknown:#x}");
    Ok(())
}
