//! Files that last as long as one run of a program.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use crate::error::{Context, Result};
use crate::os::sys;

/// A private directory, which goes with all that is in it.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new() -> Result<Self> {
        let dir = std::env::temp_dir().join(format!("softefa-hunt-{:016x}", sys::random()));
        let make = || fs::DirBuilder::new().mode(0o700).create(&dir).and_then(|()| std::path::absolute(&dir));
        make().map(Self).context(format_args!("cannot make {dir:?}"))
    }

    pub fn write(&self, name: &str, text: &str) -> Result<PathBuf> {
        let path = self.0.join(name);
        fs::write(&path, text).context(format_args!("cannot write {path:?}")).map(|()| path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
