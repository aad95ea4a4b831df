//! The frame of every entry point, and its pointer arguments.

use std::ffi::{CStr, c_char, c_int};

use crate::cuda::abi;
use crate::error::{Result, contain};
use crate::os::Span;
use crate::os::sys::uncancellable;

/// Declares entry points, as `pub name(arguments) => body;`, in that form and indented once, since the build reads the names.
/// Each gives what `$frame` makes of its body's `Result<()>`. Only C makes their pointer arguments, and vouches for them.
macro_rules! calls {
    ($frame:path; $($(#[$doc:meta])* pub $name:ident($($arg:ident: $type:ty),*) => $body:expr;)+) => {
        $(
            $(#[$doc])*
            #[allow(non_snake_case, clippy::too_many_arguments)]
            pub extern "C" fn $name($($arg: $type),*) -> std::ffi::c_int {
                $frame(stringify!($name), || $body)
            }
        )+

        pub const FUNCTIONS: &[(&str, crate::os::abi::Entry)] = &[$((stringify!($name), $name as crate::os::abi::Entry),)+];
    };
}
pub(super) use calls;

/// As `calls!`, for those that cannot fail, and give something else than a status.
macro_rules! others {
    ($(pub $name:ident($($arg:ident: $type:ty),*) -> $result:ty => $body:expr;)+) => {
        $(
            #[allow(non_snake_case)]
            extern "C" fn $name($($arg: $type),*) -> $result { $body }
        )+
        pub const OTHERS: &[(&str, crate::os::abi::Entry)] = &[$((stringify!($name), $name as crate::os::abi::Entry),)+];
    };
}
pub(super) use others;

pub fn driver(name: &str, call: impl FnOnce() -> Result<()>) -> c_int {
    uncancellable(|| contain(call)).map_or_else(
        |error| {
            log::warn!("{name}: {error}");
            abi::number_of(&error)
        },
        |()| 0,
    )
}

/// Where a result goes.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// `make` runs only if there is somewhere to put its value.
    pub fn set_with(self, make: impl FnOnce() -> Result<T>) -> Result<()> {
        ensure!(!self.is_null(), libc::EINVAL, "the pointer for the result is NULL");
        // SAFETY: the caller's pointer.
        make().map(|value| unsafe { self.0.write_unaligned(value) })
    }

    pub fn set(self, value: T) -> Result<()> {
        self.set_with(|| Ok(value))
    }

    /// For a result that the caller may do without.
    pub fn offer(self, value: T) {
        let _ = self.set(value);
    }

    /// For a result whose type depends on another argument.
    pub fn cast<U>(self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl Out<u8> {
    pub fn bytes(self, len: usize) -> Result<Span<'static>> {
        host(self.0.expose_provenance() as u64, len)
    }

    /// It is cut to fit, with its NUL.
    pub fn set_text(self, len: c_int, text: &str) -> Result<()> {
        ensure!(len > 0, libc::EINVAL, "there is no room for the text");
        let fits = text.len().min(len as usize - 1);
        self.bytes(fits + 1).map(|room| room.write([&text.as_bytes()[..fits], &[0]].concat()[..].into()))
    }
}

/// An argument that is given by its address, or an array of them.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn at(self, index: usize) -> Result<T> {
        ensure!(!self.0.is_null(), libc::EINVAL, "an argument is NULL");
        // SAFETY: the caller's pointer, and an index below the count that it gave.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }
}

impl<T> From<Out<T>> for In<T> {
    fn from(out: Out<T>) -> Self {
        Self(out.0)
    }
}

impl In<c_char> {
    pub fn text(self) -> Result<String> {
        // SAFETY: the caller's C string.
        self.at(0).map(|_| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}

/// Host memory that the caller of an entry point has named.
pub fn host(addr: u64, len: usize) -> Result<Span<'static>> {
    ensure!(addr != 0 && len <= isize::MAX as usize, libc::EINVAL, "a buffer is NULL, or too long");
    // SAFETY: the caller's promise, for the length of its call.
    Ok(unsafe { Span::from_raw(std::ptr::with_exposed_provenance(addr as usize), len) })
}
