//! The one error type: an errno for C, and the cause in words.

use std::borrow::Cow;
use std::fmt::Display;
use std::io;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// It is boxed, so that the `Result` of a data transfer call fits in a register.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.why)]
pub struct Error(Box<Cause>);

#[derive(Clone, Debug)]
pub struct Cause {
    /// Positive, and negated at the C boundary.
    pub errno: i32,
    pub why: Cow<'static, str>,
}

impl Error {
    /// A plain literal, such as that of "try again", is not copied.
    #[cold]
    pub fn new(errno: i32, why: std::fmt::Arguments) -> Self {
        Self(Box::new(Cause {
            errno,
            why: why.as_str().map_or_else(|| why.to_string().into(), Cow::Borrowed),
        }))
    }
}

impl Deref for Error {
    type Target = Cause;

    fn deref(&self) -> &Cause {
        &self.0
    }
}

/// `err!(errno, "format", ...)`
macro_rules! err {
    ($errno:expr, $($why:tt)+) => { $crate::error::Error::new($errno, format_args!($($why)+)) };
}

/// Returns `err!(...)` unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($error:tt)+) => { if !$holds { return Err(err!($($error)+)); } };
}

/// Says what was being done when the system refused.
pub trait Context<T> {
    fn context(self, doing: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, doing: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            err!(error.raw_os_error().unwrap_or(libc::EIO), "{doing}: {error}")
        })
    }
}

/// Turns a panic into an error, so that none crosses into C.
#[inline(always)]
pub fn contain<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err(err!(libc::EIO, "internal error in softefa; see standard error")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(super::contain::<()>(|| panic!("on purpose")).unwrap_err().errno, libc::EIO);
    }
}
