//! Part of a mapping, in this process's address space.

use std::ffi::c_void;

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MsyncFlags, ProtFlags};

use super::failure;
use super::file::Mapping;
use super::options::Access;
use crate::error::{Context, Result};

/// It gives out an address only, since its bytes may lack the right to be read or written.
pub struct MappedView {
    pages: *mut c_void,
    /// The bytes of the first page that come before the view.
    lead: usize,
    len: usize,
}

// SAFETY: the address is never dereferenced here.
unsafe impl Send for MappedView {}
// SAFETY: as for Send.
unsafe impl Sync for MappedView {}

impl Mapping {
    /// A `len` of 0 takes the rest.
    pub fn view(&self, offset: u64, len: usize, access: Access) -> Result<MappedView> {
        let Self { capacity, access: most, .. } = *self;
        ensure!(
            most.allows(access),
            failure::DENIED,
            "a mapping with access {most:?} has no {access:?} view"
        );
        ensure!(
            offset < capacity && len as u64 <= capacity - offset,
            libc::EINVAL,
            "a view of {len} bytes at {offset} does not lie within the mapping's {capacity} bytes"
        );
        let len = if len == 0 { (capacity - offset) as usize } else { len };
        let at = self.start + offset;
        let lead = at as usize % rustix::param::page_size();

        let private = access == Access::CopyOnWrite;
        let sharing = if private { MapFlags::PRIVATE } else { MapFlags::SHARED };
        let mut rights = ProtFlags::empty();
        rights.set(ProtFlags::READ, access.reads());
        rights.set(ProtFlags::WRITE, access.writes() || private);
        rights.set(ProtFlags::EXEC, access.executes());
        // SAFETY: the kernel picks an unused range.
        match unsafe {
            mm::mmap(std::ptr::null_mut(), lead + len, rights, sharing, &self.file, at - lead as u64)
        } {
            Ok(pages) => Ok(MappedView { pages, lead, len }),
            Err(errno @ (Errno::ACCESS | Errno::PERM)) => Err(err!(
                failure::DENIED,
                "cannot map with access {access:?}; is the file sealed, or on a noexec mount? {errno}"
            )),
            Err(errno) => Err(err!(failure::COULD_NOT_MAP, "cannot map {len} bytes: {errno}")),
        }
    }
}

impl MappedView {
    pub fn memory(&self) -> (*mut c_void, usize) {
        (self.pages.wrapping_byte_add(self.lead), self.len)
    }

    /// Waits until what was stored has reached the file's storage.
    pub fn flush(&self) -> Result<()> {
        // SAFETY: our own range, and no byte changes.
        unsafe { mm::msync(self.pages, self.lead + self.len, MsyncFlags::SYNC) }
            .context("cannot flush the view")
    }
}

impl Drop for MappedView {
    fn drop(&mut self) {
        // SAFETY: our own range, into which no reference was made.
        let _ = unsafe { mm::munmap(self.pages, self.lead + self.len) };
    }
}
