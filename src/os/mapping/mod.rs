//! Memory that processes share by a name, a path or a descriptor.

#[allow(unsafe_code)]
mod backing;
mod open;
#[allow(unsafe_code)]
mod view;

use std::fmt::Debug;
use std::os::fd::OwnedFd;

use rustix::io::Errno;

use crate::error::{Error, Result};
pub use open::unlink;
pub use view::MappedView;

/// The ways to fail, each with an errno of its own.
mod failure {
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
}

/// Sorts the system's many errnos into ours, and keeps its words.
fn refused(doing: &str, what: impl Debug, errno: Errno) -> Error {
    let kind = match errno {
        Errno::NOENT | Errno::NOTDIR => failure::NOT_FOUND,
        Errno::EXIST => failure::EXISTS,
        Errno::NAMETOOLONG => failure::NAME_TOO_LONG,
        Errno::ACCESS | Errno::PERM | Errno::ROFS | Errno::TXTBSY => failure::DENIED,
        Errno::NOSPC | Errno::DQUOT | Errno::FBIG => failure::NO_SPACE,
        Errno::MFILE | Errno::NFILE | Errno::BADF => errno.raw_os_error(),
        _ => failure::COULD_NOT_OPEN,
    };
    err!(kind, "cannot {doing} {what:?}: {errno}")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    CreateNew,
    Open,
    OpenOrCreate,
    /// Empties the file, or makes it.
    Create,
    /// Empties the file, which must exist.
    Truncate,
    /// Maps new bytes at the end of the file, or makes it.
    Append,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    ReadWrite,
    Read,
    Write,
    CopyOnWrite,
    ReadExecute,
    ReadWriteExecute,
}

impl Access {
    fn reads(self) -> bool {
        self != Self::Write
    }

    /// Whether stores reach the file.
    fn writes(self) -> bool {
        matches!(self, Self::ReadWrite | Self::Write | Self::ReadWriteExecute)
    }

    fn executes(self) -> bool {
        matches!(self, Self::ReadExecute | Self::ReadWriteExecute)
    }

    fn allows(self, other: Self) -> bool {
        [Self::reads, Self::writes, Self::executes].iter().all(|right| right(self) || !right(other))
    }
}

/// What a process can map on x86-64, the smaller of the address spaces that we run in.
const MAX_CAPACITY: u64 = 1 << 47;

/// How to open a mapping. Making one checks all that can be checked with no file touched.
#[derive(Clone, Copy)]
pub struct Options {
    mode: Mode,
    access: Access,
    /// 0 for the file's size.
    capacity: u64,
}

impl Options {
    pub fn new(mode: Mode, access: Access, capacity: i64) -> Result<Self> {
        ensure!(
            access.writes() || !matches!(mode, Mode::Create | Mode::Truncate | Mode::Append),
            failure::BAD_MODE,
            "mode {mode:?} changes the file, which access {access:?} does not allow"
        );
        let capacity = u64::try_from(capacity)
            .map_err(|_| err!(failure::NOT_POSITIVE, "the capacity, {capacity}, is negative"))?;
        check_fits(capacity)?;
        Ok(Self { mode, access, capacity })
    }
}

fn check_fits(capacity: u64) -> Result<()> {
    ensure!(
        capacity < MAX_CAPACITY,
        failure::BEYOND_ADDRESS_SPACE,
        "a capacity of {capacity} bytes is beyond the address space"
    );
    Ok(())
}

/// A range of an open file. If it can be written, its space has been taken already.
pub struct Mapping {
    /// Closed on exec until `set_inherited` says otherwise.
    pub file: OwnedFd,
    pub access: Access,
    /// Where it begins in the file: 0, but for `Mode::Append`.
    pub start: u64,
    pub capacity: u64,
    /// Whether opening it made the file.
    pub created: bool,
}

impl Mapping {
    pub fn set_inherited(&self, inherited: bool) -> Result<()> {
        let flags = if inherited { rustix::io::FdFlags::empty() } else { rustix::io::FdFlags::CLOEXEC };
        rustix::io::fcntl_setfd(&self.file, flags).map_err(|errno| refused("change", &self.file, errno))
    }
}
