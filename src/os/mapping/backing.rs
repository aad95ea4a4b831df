//! Giving an open file its size and its space.

use std::fmt::Debug;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{self, FileType, FlockOperation};
use rustix::io::{self, Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use super::failure::{self, refused};
use super::file::Mapping;
use super::options::{Mode, Options, check_fits};
use crate::error::Result;

/// Takes the space now, so that a full file system is an error here and not a SIGBUS later.
/// A failure leaves the file's size and bytes as they were.
pub fn reserve(file: impl AsFd, start: u64, len: u64) -> io::Result<()> {
    let file = file.as_fd();
    let (stat, space, end) = (fs::fstat(file)?, fs::fstatvfs(file)?, start + len);
    // Finding out by trying would fill the file system for a moment, for its other users too.
    let missing = len.saturating_sub(512 * stat.st_blocks as u64);
    if space.f_blocks > 0 && missing > space.f_bfree.saturating_mul(space.f_frsize) {
        return Err(Errno::NOSPC);
    }
    // Past the file size limit the kernel sends a fatal signal, so check first.
    if end > stat.st_size as u64 && getrlimit(Resource::Fsize).current.is_some_and(|limit| end > limit) {
        return Err(Errno::FBIG);
    }
    // SAFETY: it takes no pointer.
    retry_on_intr(|| match unsafe { libc::posix_fallocate(file.as_raw_fd(), start as _, len as _) } {
        0 => Ok(()),
        errno => Err(Errno::from_raw_os_error(errno)),
    })
    .inspect_err(|_| {
        // A disk's file system keeps what it got before it ran out.
        if fs::fstat(file).is_ok_and(|now| now.st_size > stat.st_size && (now.st_size as u64) < end) {
            let _ = fs::ftruncate(file, stat.st_size as u64);
        }
    })
}

/// A sparse file gets space for its last byte only.
pub fn grow(file: &OwnedFd, capacity: u64, is_sparse: bool) -> io::Result<()> {
    let start = if is_sparse { capacity - 1 } else { 0 };
    reserve(file, start, capacity - start)
}

/// Makes a mapping of a file that was there already.
pub fn adopt(file: OwnedFd, what: &dyn Debug, options: Options) -> Result<Mapping> {
    let Options { mode, access, capacity, is_sparse } = options;
    let no_room = |errno| refused(&format!("make room for {capacity} bytes in"), what, errno);
    if mode == Mode::Append {
        // Two appenders must not get the same end. A failure closes the file, which unlocks it.
        retry_on_intr(|| fs::flock(&file, FlockOperation::LockExclusive))
            .map_err(|errno| refused("lock", what, errno))?;
    }
    let stat = fs::fstat(&file).map_err(|errno| refused("examine", what, errno))?;
    let size = stat.st_size as u64;
    ensure!(
        FileType::from_raw_mode(stat.st_mode).is_file(),
        failure::COULD_NOT_OPEN,
        "{what:?} is not a regular file"
    );
    let (start, capacity) = match mode {
        Mode::Append => {
            reserve(&file, size, capacity).map_err(no_room)?;
            fs::flock(&file, FlockOperation::Unlock).map_err(|errno| refused("unlock", what, errno))?;
            (size, capacity)
        }
        Mode::Create | Mode::Truncate => {
            // The old bytes go only once the new ones are known to fit.
            reserve(&file, 0, capacity)
                .and_then(|()| fs::ftruncate(&file, 0))
                .and_then(|()| reserve(&file, 0, capacity))
                .map_err(no_room)?;
            (0, capacity)
        }
        _ => {
            let capacity = if capacity == 0 { size } else { capacity };
            ensure!(capacity > 0, failure::EMPTY_FILE, "{what:?} is empty, so it needs a capacity");
            check_fits(capacity)?;
            ensure!(
                capacity >= size,
                failure::BELOW_FILE_SIZE,
                "the capacity, {capacity}, is below the {size} bytes of {what:?}"
            );
            if access.writes() {
                grow(&file, capacity, is_sparse).map_err(|errno| refused("make room in", what, errno))?;
            } else {
                ensure!(
                    capacity == size,
                    failure::DENIED,
                    "{what:?} has {size} bytes, and access {access:?} cannot grow it to {capacity}"
                );
            }
            (0, capacity)
        }
    };
    Ok(Mapping { file, access, start, capacity, created: false })
}
