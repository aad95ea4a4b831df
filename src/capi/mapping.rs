//! Mappings that processes share, and views of them.

use std::ffi::{OsStr, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use super::boundary::{Growable, Handle, Out, any, destroy, guard, object, publish, read_text, write_struct};
use super::pd::efa_mr;
use crate::error::Result;
use crate::os::mapping::{self, Access, MappedView, Mapping, Mode, Options};

/// Memory that processes can share: named shared memory, or a file. It needs no device.
///
/// Its calls tell their failures apart:
///   -EDOM          the capacity is not positive
///   -ERANGE        the capacity is below the file's size
///   -ENODATA       the file is empty, and the capacity is 0
///   -EOVERFLOW     the capacity is beyond the address space
///   -ENOENT        not found
///   -EEXIST        it exists already
///   -ENAMETOOLONG  the name or path is too long
///   -EOPNOTSUPP    a bad mode or access, or a pair that does not go together
///   -EACCES        access denied
///   -ENXIO         could not open, for another reason (but -EMFILE or -ENFILE if out of descriptors)
///   -ENOMEM        could not map
///   -ENOSPC        no room in /dev/shm or the file system
pub struct efa_mapping;
/// Part of a mapping, in this process's address space.
pub struct efa_view;

impl Handle for efa_mapping {
    type Object = Mapping;
    const NAME: &str = "mapping";
}

impl Handle for efa_view {
    type Object = (MappedView, Arc<Mapping>);
    const NAME: &str = "view";
}

/// Makes it, or gives -EEXIST.
pub const EFA_MAPPING_CREATE_NEW: u32 = 1;
/// Opens it, or gives -ENOENT.
pub const EFA_MAPPING_OPEN: u32 = 2;
/// Opens it or makes it, whatever other processes are doing to the name.
pub const EFA_MAPPING_OPEN_OR_CREATE: u32 = 3;
/// Files only: empties it or makes it.
pub const EFA_MAPPING_CREATE: u32 = 4;
/// Files only: empties it, or gives -ENOENT.
pub const EFA_MAPPING_TRUNCATE: u32 = 5;
/// Files only: opens it or makes it, and maps `capacity` new bytes at its end.
pub const EFA_MAPPING_APPEND: u32 = 6;

// Numbered apart from the modes, so that swapping the two arguments is an error.
/// The access of a mapping, or of a view.
pub const EFA_MAP_READ_WRITE: u32 = 16;
pub const EFA_MAP_READ: u32 = 17;
pub const EFA_MAP_WRITE: u32 = 18;
/// Stores stay in the view, and never reach the file.
pub const EFA_MAP_COPY_ON_WRITE: u32 = 19;
pub const EFA_MAP_READ_EXECUTE: u32 = 20;
pub const EFA_MAP_READ_WRITE_EXECUTE: u32 = 21;

fn access_from(access: u32) -> Result<Access> {
    Ok(match access {
        EFA_MAP_READ_WRITE => Access::ReadWrite,
        EFA_MAP_READ => Access::Read,
        EFA_MAP_WRITE => Access::Write,
        EFA_MAP_COPY_ON_WRITE => Access::CopyOnWrite,
        EFA_MAP_READ_EXECUTE => Access::ReadExecute,
        EFA_MAP_READ_WRITE_EXECUTE => Access::ReadWriteExecute,
        _ => return Err(err!(libc::EOPNOTSUPP, "the access, {access}, is not one of EFA_MAP_*")),
    })
}

fn options(mode: u32, access: u32, capacity: i64) -> Result<Options> {
    let mode = match mode {
        EFA_MAPPING_CREATE_NEW => Mode::CreateNew,
        EFA_MAPPING_OPEN => Mode::Open,
        EFA_MAPPING_OPEN_OR_CREATE => Mode::OpenOrCreate,
        EFA_MAPPING_CREATE => Mode::Create,
        EFA_MAPPING_TRUNCATE => Mode::Truncate,
        EFA_MAPPING_APPEND => Mode::Append,
        _ => return Err(err!(libc::EOPNOTSUPP, "the mode, {mode}, is not one of EFA_MAPPING_*")),
    };
    Options::new(mode, access_from(access)?, capacity)
}

/// Opens this user's shared memory called `name`, as shm_open names it, with an EFA_MAPPING_* mode
/// and an EFA_MAP_* access. New memory is zeros. Memory that exists is opened whole, and grown if
/// it is smaller than `capacity`, which may be 0 for EFA_MAPPING_OPEN only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_open_mapping(
    name: *const c_char,
    mode: u32,
    access: u32,
    capacity: i64,
    mapping: *mut *mut efa_mapping,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (out, name) = unsafe { (Out::new(mapping)?, OsStr::from_bytes(read_text(name)?.to_bytes())) };
        out.set(publish(Arc::new(Mapping::named(name, options(mode, access, capacity)?)?)))
    })
}

/// As efa_open_mapping, for a file. A capacity of 0 means the file's size, and a larger one grows
/// the file. A failure leaves no new file behind.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_open_file_mapping(
    path: *const c_char,
    mode: u32,
    access: u32,
    capacity: i64,
    mapping: *mut *mut efa_mapping,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (out, path) = unsafe { (Out::new(mapping)?, OsStr::from_bytes(read_text(path)?.to_bytes())) };
        out.set(publish(Arc::new(Mapping::of_path(path.as_ref(), options(mode, access, capacity)?)?)))
    })
}

/// As efa_open_file_mapping, for a file that is open. `fd` stays the caller's to close.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_open_fd_mapping(
    fd: c_int,
    access: u32,
    capacity: i64,
    mapping: *mut *mut efa_mapping,
) -> c_int {
    guard(|| {
        ensure!(fd >= 0, libc::EBADF, "{fd} is not a descriptor");
        // SAFETY: the caller's pointer, and a descriptor that the kernel checks and we do not close.
        let (out, fd) = unsafe { (Out::new(mapping)?, BorrowedFd::borrow_raw(fd)) };
        out.set(publish(Arc::new(Mapping::of_descriptor(fd, options(EFA_MAPPING_OPEN, access, capacity)?)?)))
    })
}

/// What opening a mapping came to.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_mapping_attr {
    pub capacity: u64,
    /// Where the mapping begins in its file: 0, but for EFA_MAPPING_APPEND.
    pub file_offset: u64,
    /// The mapping's own descriptor, to hand to another process. Do not close it.
    pub fd: i32,
    /// 1 if this open made the memory or the file.
    pub created: u32,
}

// SAFETY: integers only.
unsafe impl Growable for efa_mapping_attr {}

/// Fills *attr, of `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_query_mapping(
    mapping: *mut efa_mapping,
    attr: *mut efa_mapping_attr,
    size: usize,
) -> c_int {
    guard(|| {
        let mapping = object(mapping)?;
        let value = efa_mapping_attr {
            capacity: mapping.capacity,
            file_offset: mapping.start,
            fd: mapping.file.as_raw_fd(),
            created: mapping.created.into(),
        };
        // SAFETY: the caller's pointer.
        unsafe { write_struct(attr, size, &value) }
    })
}

/// Whether the mapping's descriptor stays open across exec. At first it does not.
#[unsafe(no_mangle)]
pub extern "C" fn efa_set_mapping_inherit(mapping: *mut efa_mapping, inherit: c_int) -> c_int {
    guard(|| object(mapping)?.set_inherited(inherit != 0))
}

/// Gives -EBUSY while the mapping has a view. Its name or file stays.
#[unsafe(no_mangle)]
pub extern "C" fn efa_close_mapping(mapping: *mut efa_mapping) -> c_int {
    guard(|| destroy(mapping))
}

/// Removes a name of shared memory. The memory lives until its last user closes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_unlink_mapping(name: *const c_char) -> c_int {
    // SAFETY: the caller's pointer.
    guard(|| mapping::unlink(OsStr::from_bytes(unsafe { read_text(name) }?.to_bytes())))
}

/// Maps `size` bytes from any byte `offset`, or the rest if `size` is 0. `access` is an EFA_MAP_*
/// within the mapping's own, or 0 for the same. Gives -EINVAL for a range outside the mapping.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_map_view(
    mapping: *mut efa_mapping,
    offset: u64,
    size: usize,
    access: u32,
    view: *mut *mut efa_view,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointer.
        let (out, mapping) = (unsafe { Out::new(view) }?, object(mapping)?);
        let access = if access == 0 { mapping.access } else { access_from(access)? };
        out.set(publish(Arc::new((mapping.view(offset, size, access)?, mapping))))
    })
}

/// The view's first byte, and its size unless `size` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_view_memory(
    view: *mut efa_view,
    addr: *mut *mut c_void,
    size: *mut usize,
) -> c_int {
    guard(|| {
        let (start, len) = object(view)?.0.memory();
        // SAFETY: the caller's pointers.
        unsafe {
            Out::new(addr)?.set(start)?;
            if size.is_null() { Ok(()) } else { Out::new(size)?.set(len) }
        }
    })
}

/// Waits until the view's stores have reached the file's storage. Other views see them without this.
#[unsafe(no_mangle)]
pub extern "C" fn efa_flush_view(view: *mut efa_view) -> c_int {
    guard(|| object(view)?.0.flush())
}

/// Gives -EBUSY while an MR lies in the view.
#[unsafe(no_mangle)]
pub extern "C" fn efa_unmap_view(view: *mut efa_view) -> c_int {
    guard(|| {
        let (start, len) = object(view)?.0.memory();
        ensure!(
            !any::<efa_mr>(|(mr, _)| mr.overlaps(start as u64, len)),
            libc::EBUSY,
            "an MR lies in the view"
        );
        destroy(view)
    })
}
