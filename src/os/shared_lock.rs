//! Byte locks with many holders.

use std::io;
use std::os::fd::AsRawFd;

use super::sys::ByteLock;

impl ByteLock<'_> {
    /// Joins the byte's other sharers, or turns our own lock into a shared one with no gap between.
    pub fn share(&self) -> io::Result<()> {
        let (l_type, l_start) = (libc::F_RDLCK as i16, self.1 as libc::off_t);
        let lock = libc::flock { l_type, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
        // SAFETY: this command takes a `flock`.
        match unsafe { libc::fcntl(self.0.as_raw_fd(), libc::F_OFD_SETLK, &lock) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
