//! The open file behind a mapping.

use std::os::fd::OwnedFd;

use super::failure::refused;
use super::options::Access;
use crate::error::Result;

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
