//! The ways in which a mapping can fail, each with an errno of its own.

use std::fmt::Debug;

use rustix::io::Errno;

use crate::error::Error;

pub const NOT_POSITIVE: i32 = libc::EDOM;
pub const BELOW_FILE_SIZE: i32 = libc::ERANGE;
pub const EMPTY_FILE: i32 = libc::ENODATA;
pub const BEYOND_ADDRESS_SPACE: i32 = libc::EOVERFLOW;
pub const NOT_FOUND: i32 = libc::ENOENT;
pub const EXISTS: i32 = libc::EEXIST;
pub const NAME_TOO_LONG: i32 = libc::ENAMETOOLONG;
pub const BAD_MODE: i32 = libc::EOPNOTSUPP;
pub const DENIED: i32 = libc::EACCES;
pub const COULD_NOT_OPEN: i32 = libc::ENXIO;
pub const COULD_NOT_MAP: i32 = libc::ENOMEM;
pub const NO_SPACE: i32 = libc::ENOSPC;

/// Sorts the system's many errnos into ours, and keeps its words.
pub fn refused(doing: &str, what: impl Debug, errno: Errno) -> Error {
    let kind = match errno {
        Errno::NOENT | Errno::NOTDIR => NOT_FOUND,
        Errno::EXIST => EXISTS,
        Errno::NAMETOOLONG => NAME_TOO_LONG,
        Errno::ACCESS | Errno::PERM | Errno::ROFS | Errno::TXTBSY => DENIED,
        Errno::NOSPC | Errno::DQUOT | Errno::FBIG => NO_SPACE,
        Errno::MFILE | Errno::NFILE | Errno::BADF => errno.raw_os_error(),
        _ => COULD_NOT_OPEN,
    };
    err!(kind, "cannot {doing} {what:?}: {errno}")
}
