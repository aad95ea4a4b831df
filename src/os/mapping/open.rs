//! Finding or making the file behind a mapping.
//!
//! A new file gets its name last, when it has its size and its space. So no one sees it half made,
//! and a creator that fails or dies leaves nothing.

use std::ffi::OsStr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{self, AtFlags, CWD, OFlags};
use rustix::io::{self, Errno};

use super::backing::{adopt, grow};
use super::failure::{self, refused};
use super::file::Mapping;
use super::options::{Mode, Options};
use crate::error::Result;
use crate::os::sys::random;

const MAX_NAME: usize = 255;
/// With pauses that double from the first, they take half a second at most.
const TRIES: u32 = 13;
const FIRST_PAUSE: Duration = Duration::from_micros(60);

/// Where `shm_open` keeps the name.
fn shm_path(name: &OsStr) -> Result<PathBuf> {
    let bare = name.as_bytes().strip_prefix(b"/").unwrap_or(name.as_bytes());
    ensure!(
        bare.len() <= MAX_NAME,
        failure::NAME_TOO_LONG,
        "a mapping's name may have {MAX_NAME} bytes, and this has {}",
        bare.len()
    );
    ensure!(
        !matches!(bare, b"" | b"." | b"..") && !bare.contains(&b'/'),
        libc::EINVAL,
        "{name:?} cannot name a mapping: use a file name with no directory"
    );
    Ok(Path::new("/dev/shm").join(OsStr::from_bytes(bare)))
}

/// Frees the name. The memory lives on while it is open or mapped.
pub fn unlink(name: &OsStr) -> Result<()> {
    let path = shm_path(name)?;
    fs::unlink(&path).map_err(|errno| refused("remove", &path, errno))
}

impl Mapping {
    /// Shared memory of this user's. One that exists is opened whole, even past the capacity.
    pub fn named(name: &OsStr, options: Options) -> Result<Self> {
        let Options { mode, capacity, .. } = options;
        ensure!(
            matches!(mode, Mode::CreateNew | Mode::Open | Mode::OpenOrCreate),
            failure::BAD_MODE,
            "mode {mode:?} is for files only"
        );
        ensure!(
            capacity > 0 || mode == Mode::Open,
            failure::NOT_POSITIVE,
            "new shared memory needs a capacity above 0"
        );
        Opener { path: &shm_path(name)?, private: true, options }.reach()
    }

    pub fn of_path(path: &Path, options: Options) -> Result<Self> {
        if options.capacity == 0 {
            ensure!(
                options.mode != Mode::Append,
                failure::NOT_POSITIVE,
                "appending needs a capacity above 0"
            );
            ensure!(
                !matches!(options.mode, Mode::Create | Mode::Truncate),
                failure::EMPTY_FILE,
                "{path:?} would be empty, so it needs a capacity"
            );
        }
        Opener { path, private: false, options }.reach()
    }

    /// Keeps a duplicate of the descriptor.
    pub fn of_descriptor(fd: BorrowedFd, options: Options) -> Result<Self> {
        let what = format_args!("descriptor {}", fd.as_raw_fd());
        let flags = fs::fcntl_getfl(fd).map_err(|errno| refused("use", what, errno))?;
        let rights = flags & (OFlags::RWMODE | OFlags::PATH);
        ensure!(
            rights == OFlags::RDWR || (rights == OFlags::RDONLY && !options.access.writes()),
            failure::DENIED,
            "{what} was not opened with the rights that access {:?} needs",
            options.access
        );
        adopt(io::fcntl_dupfd_cloexec(fd, 0).map_err(|errno| refused("keep", what, errno))?, &what, options)
    }
}

struct Opener<'a> {
    path: &'a Path,
    /// In a directory where anyone may plant a file or a link, and for this user alone.
    private: bool,
    options: Options,
}

impl Opener<'_> {
    fn reach(&self) -> Result<Mapping> {
        match self.options.mode {
            Mode::Open | Mode::Truncate => self.open(),
            // Checked before any space is taken, which might fail with another error.
            Mode::CreateNew if fs::lstat(self.path).is_ok() => {
                Err(refused("create", self.path, Errno::EXIST))
            }
            Mode::CreateNew => self.create(),
            Mode::OpenOrCreate | Mode::Create | Mode::Append => self.open_or_create(),
        }
    }

    fn open_or_create(&self) -> Result<Mapping> {
        let mut tries = 1;
        loop {
            let lost = match self.open() {
                Err(error) if error.errno == failure::NOT_FOUND => match self.create() {
                    // A rival has taken the name, or may hold the space and be about to.
                    Err(error) if matches!(error.errno, failure::EXISTS | failure::NO_SPACE) => error,
                    made => return made,
                },
                opened => return opened,
            };
            if tries == TRIES {
                ensure!(
                    lost.errno != failure::EXISTS,
                    failure::COULD_NOT_OPEN,
                    "{:?} could be neither opened nor created in {TRIES} tries: it is a link to nothing, \
                     or others keep making and removing it",
                    self.path
                );
                return Err(lost);
            }
            // Unequal pauses keep rivals from colliding again.
            let pause = FIRST_PAUSE * (1 << (tries - 1));
            std::thread::sleep(pause + pause * (random() % 256) as u32 / 256);
            tries += 1;
        }
    }

    fn open(&self) -> Result<Mapping> {
        let Self { path, private, mut options } = *self;
        // Opening a FIFO or a terminal by mistake must have no effect.
        let mut flags = OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        flags.set(OFlags::RDWR, options.access.writes());
        flags.set(OFlags::NOFOLLOW, private);
        let file = fs::open(path, flags, fs::Mode::empty()).map_err(|errno| refused("open", path, errno))?;
        if private {
            let stat = fs::fstat(&file).map_err(|errno| refused("examine", path, errno))?;
            let ours = stat.st_uid == rustix::process::geteuid().as_raw();
            ensure!(ours, failure::DENIED, "another user owns {path:?}");
            options.capacity = options.capacity.max(stat.st_size as u64);
        }
        adopt(file, &path, options)
    }

    fn create(&self) -> Result<Mapping> {
        let Self { path, private, options: Options { access, capacity, is_sparse, .. } } = *self;
        let failed = |errno| refused("create", path, errno);
        ensure!(capacity > 0, failure::EMPTY_FILE, "{path:?} would be empty, so it needs a capacity");
        let directory = path.parent().filter(|parent| *parent != "").unwrap_or(".".as_ref());
        let permissions = fs::Mode::from(if private { 0o600 } else { 0o666 });
        let (file, draft) = Draft::new(directory, permissions).map_err(failed)?;
        grow(&file, capacity, is_sparse)
            .map_err(|errno| refused(&format!("make room for {capacity} bytes in"), path, errno))?;
        fs::linkat(CWD, &draft.path, CWD, path, AtFlags::SYMLINK_FOLLOW).map_err(failed)?;
        Ok(Mapping { file, access, start: 0, capacity, created: true })
    }
}

/// The way to a new file that others cannot find yet.
struct Draft {
    path: PathBuf,
    hidden_name: bool,
}

impl Draft {
    fn new(directory: &Path, permissions: fs::Mode) -> io::Result<(OwnedFd, Self)> {
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        match fs::openat(CWD, directory, flags | OFlags::TMPFILE, permissions) {
            // NFS has no files without names.
            Err(Errno::OPNOTSUPP) => {
                let path = directory.join(format!(".softefa-{:016x}", random()));
                let file = fs::openat(CWD, &path, flags | OFlags::CREATE | OFlags::EXCL, permissions)?;
                Ok((file, Self { path, hidden_name: true }))
            }
            unnamed => unnamed.map(|file| {
                let path = format!("/proc/thread-self/fd/{}", file.as_raw_fd()).into();
                (file, Self { path, hidden_name: false })
            }),
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if self.hidden_name {
            let _ = fs::unlink(&self.path);
        }
    }
}
