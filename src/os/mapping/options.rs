//! What a caller may ask of a mapping: its mode, access and capacity.

use super::failure;
use crate::error::Result;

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
    pub(super) fn reads(self) -> bool {
        self != Self::Write
    }

    /// Whether stores reach the file.
    pub(super) fn writes(self) -> bool {
        matches!(self, Self::ReadWrite | Self::Write | Self::ReadWriteExecute)
    }

    pub(super) fn executes(self) -> bool {
        matches!(self, Self::ReadExecute | Self::ReadWriteExecute)
    }

    pub(super) fn allows(self, other: Self) -> bool {
        [Self::reads, Self::writes, Self::executes].iter().all(|right| right(self) || !right(other))
    }
}

/// What a process can map on x86-64, the smaller of the address spaces that we run in.
const MAX_CAPACITY: u64 = 1 << 47;

/// How to open a mapping. Making one checks all that can be checked with no file touched.
#[derive(Clone, Copy)]
pub struct Options {
    pub(super) mode: Mode,
    pub(super) access: Access,
    /// 0 for the file's size.
    pub(super) capacity: u64,
    pub(super) is_sparse: bool,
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
        Ok(Self { mode, access, capacity, is_sparse: false })
    }

    /// The file gets its size and no space. The caller must `reserve` each part before it touches it.
    pub fn sparse(self) -> Self {
        Self { is_sparse: true, ..self }
    }
}

pub(super) fn check_fits(capacity: u64) -> Result<()> {
    ensure!(
        capacity < MAX_CAPACITY,
        failure::BEYOND_ADDRESS_SPACE,
        "a capacity of {capacity} bytes is beyond the address space"
    );
    Ok(())
}
