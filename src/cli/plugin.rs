//! Where the plugin is: near the command, or inside it.

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ring::digest;
use rustix::fs::{Mode, StatVfsMountFlags};

use crate::error::{Context, Result};
use crate::os::sys;

/// libfabric loads the files whose names end in -fi.so.
const NAME: &str = "libsoftefa-fi.so";
const ELSEWHERE: &str = "set XDG_CACHE_HOME to a directory of your own";

static CARRIED: OnceLock<&[u8]> = OnceLock::new();

/// Takes note of the copy inside the command, which is empty if there is none.
pub fn carry(plugin: &'static [u8]) {
    if !plugin.is_empty() {
        CARRIED.get_or_init(|| plugin);
    }
}

pub fn find() -> Result<PathBuf> {
    // A command that has its own plugin does not take one that another version left nearby.
    let fits = |path: &Path| CARRIED.get().map_or_else(|| path.exists(), |plugin| holds(path, plugin));
    let command = std::env::current_exe().context("cannot find the softefa command itself")?;
    let beside = command.parent().unwrap_or(&command);
    let installed = beside.parent().unwrap_or(beside).join("lib/libfabric").join(NAME);
    if fits(&installed) {
        return Ok(installed);
    }
    if fits(&beside.join("libsoftefa.so")) {
        // cargo cannot give a library such a name.
        let link = beside.join(NAME);
        return match std::os::unix::fs::symlink("libsoftefa.so", &link) {
            Err(_) if link.exists() => Ok(link),
            made => made.context(format_args!("cannot make the link {link:?}")).map(|()| link),
        };
    }
    unpack(CARRIED.get().ok_or_else(|| {
        err!(
            libc::ENOPKG,
            "there is no plugin at {installed:?}, and no libsoftefa.so in {beside:?}; `make` builds it"
        )
    })?)
}

fn holds(path: &Path, plugin: &[u8]) -> bool {
    fs::read(path).is_ok_and(|found| found == plugin)
}

/// Many ranks may do this at once, and running programs may have the file mapped.
fn unpack(plugin: &[u8]) -> Result<PathBuf> {
    let hash = digest::digest(&digest::SHA256, plugin);
    let directory = cache()?.join(String::from_iter(hash.as_ref()[..12].iter().map(|b| format!("{b:02x}"))));
    make_private(&directory)?;
    let path = directory.join(NAME);
    if !holds(&path, plugin) {
        let draft = directory.join(format!("draft-{:016x}", sys::random()));
        fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o500)
            .open(&draft)
            .and_then(|mut file| file.write_all(plugin))
            .and_then(|()| fs::rename(&draft, &path))
            .inspect_err(|_| drop(fs::remove_file(&draft)))
            .context(format_args!("cannot unpack the plugin to {path:?}"))?;
    }
    Ok(path)
}

/// Programs will run what is in it, so no other user may be able to replace it.
fn cache() -> Result<PathBuf> {
    let root = (std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute()))
        .or_else(|| Some(std::env::home_dir()?.join(".cache")).filter(|path| path.is_absolute()))
        .ok_or_else(|| err!(libc::EINVAL, "there is no home directory for the plugin; {ELSEWHERE}"))?;
    let root = (DirBuilder::new().recursive(true).mode(0o700).create(&root))
        .and_then(|()| root.canonicalize())
        .map_err(|why| err!(libc::EACCES, "cannot keep the plugin in {root:?}: {why}; {ELSEWHERE}"))?;
    for path in root.ancestors() {
        let found = fs::metadata(path).context(format_args!("cannot look at {path:?}"))?;
        let mode = Mode::from_raw_mode(found.mode());
        // In a user namespace, the directories further up seem to be nobody's.
        let trusted = path != root || [0, rustix::process::geteuid().as_raw()].contains(&found.uid());
        ensure!(
            trusted && (!mode.contains(Mode::WOTH) || mode.contains(Mode::SVTX)),
            libc::EACCES,
            "another user can change {path:?}, so the plugin is not safe there; {ELSEWHERE}"
        );
    }
    ensure!(
        !rustix::fs::statvfs(&root).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC)),
        libc::EACCES,
        "{root:?} is mounted noexec, so the plugin cannot be loaded from there; {ELSEWHERE}"
    );
    let cache = root.join("softefa");
    make_private(&cache).map(|()| cache)
}

fn make_private(directory: &Path) -> Result<()> {
    let found = (DirBuilder::new().recursive(true).mode(0o700).create(directory))
        .and_then(|()| fs::symlink_metadata(directory))
        .map_err(|why| err!(libc::EACCES, "cannot keep the plugin in {directory:?}: {why}; {ELSEWHERE}"))?;
    ensure!(
        found.is_dir() && found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o022 == 0,
        libc::EACCES,
        "{directory:?} is not a directory that only you can change; remove it, or {ELSEWHERE}"
    );
    Ok(())
}
