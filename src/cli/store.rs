//! Directories for the libraries that the command unpacks. Programs will run what is in them, so no other user may be
//! able to change it.

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use ring::digest;
use rustix::fs::{Mode, StatVfsMountFlags};

use crate::error::{Context, Result};
use crate::os::sys;

/// The directory `name` in `root`. The other fields are for messages.
pub struct Store {
    pub root: PathBuf,
    pub name: String,
    pub what: &'static str,
    pub remedy: &'static str,
}

impl Store {
    /// This user's, among the temporary files.
    pub fn temporary(what: &'static str) -> Self {
        let name = format!("softefa-{}", rustix::process::geteuid().as_raw());
        Self { root: std::env::temp_dir(), name, what, remedy: "set TMPDIR to another directory" }
    }

    /// A directory in it that is named after its contents.
    pub fn directory_for(&self, contents: &[u8]) -> Result<PathBuf> {
        let Self { root, name, what, remedy } = self;
        let root = (DirBuilder::new().recursive(true).mode(0o700).create(root))
            .and_then(|()| root.canonicalize())
            .map_err(|why| err!(libc::EACCES, "cannot keep {what} in {root:?}: {why}; {remedy}"))?;
        for path in root.ancestors() {
            let found = fs::metadata(path).context(format_args!("cannot look at {path:?}"))?;
            let mode = Mode::from_raw_mode(found.mode());
            // In a user namespace, root's directories seem to be nobody's.
            let trusted = path != root
                || [0, rustix::process::geteuid().as_raw()].contains(&found.uid())
                || is_shared_by_nobody(&found);
            ensure!(
                trusted && (!mode.contains(Mode::WOTH) || mode.contains(Mode::SVTX)),
                libc::EACCES,
                "another user can change {path:?}, so {what} is not safe there; {remedy}"
            );
        }
        ensure!(
            !rustix::fs::statvfs(&root).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC)),
            libc::EACCES,
            "{root:?} is mounted noexec, so {what} cannot be loaded from there; {remedy}"
        );
        let hash = digest::digest(&digest::SHA256, contents);
        let directory =
            root.join(name).join(String::from_iter(hash.as_ref()[..12].iter().map(|b| format!("{b:02x}"))));
        self.make_private(&root.join(name)).and_then(|()| self.make_private(&directory)).map(|()| directory)
    }

    fn make_private(&self, directory: &Path) -> Result<()> {
        let Self { what, remedy, .. } = self;
        let found = (DirBuilder::new().recursive(true).mode(0o700).create(directory))
            .and_then(|()| fs::symlink_metadata(directory))
            .map_err(|why| err!(libc::EACCES, "cannot keep {what} in {directory:?}: {why}; {remedy}"))?;
        ensure!(
            found.is_dir() && found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o022 == 0,
            libc::EACCES,
            "{directory:?} is not a directory that only you can change; remove it, or {remedy}"
        );
        Ok(())
    }
}

/// As /tmp is, seen from a user namespace.
fn is_shared_by_nobody(directory: &fs::Metadata) -> bool {
    directory.uid() == 65534 && directory.mode() & 0o1777 == 0o1777
}

pub fn holds(path: &Path, contents: &[u8]) -> bool {
    fs::read(path).is_ok_and(|found| found == contents)
}

/// Many ranks may do this at once, and running programs may have the file mapped.
pub fn put(path: &Path, contents: &[u8]) -> Result<()> {
    if holds(path, contents) {
        return Ok(());
    }
    let draft = path.with_file_name(format!(".draft-{:016x}", sys::random()));
    fs::File::options()
        .write(true)
        .create_new(true)
        .mode(0o500)
        .open(&draft)
        .and_then(|mut file| file.write_all(contents))
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .context(format_args!("cannot unpack {path:?}"))
}
