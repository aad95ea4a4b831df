//! Where the plugin is: near the command, or inside it.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::store::{self, Store, holds};
use crate::error::{Context, Result};

/// libfabric loads the files whose names end in -fi.so.
const NAME: &str = "libsoftefa-fi.so";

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

fn unpack(plugin: &[u8]) -> Result<PathBuf> {
    let remedy = "set XDG_CACHE_HOME to a directory of your own";
    let root = (std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute()))
        .or_else(|| Some(std::env::home_dir()?.join(".cache")).filter(|path| path.is_absolute()))
        .ok_or_else(|| err!(libc::EINVAL, "there is no home directory for the plugin; {remedy}"))?;
    let path =
        Store { root, name: "softefa".into(), what: "the plugin", remedy }.directory_for(plugin)?.join(NAME);
    store::put(&path, plugin).map(|()| path)
}
