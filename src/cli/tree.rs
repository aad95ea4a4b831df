//! A tree of files that is laid over the machine's own.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::store;
use crate::error::{Context, Result};

#[derive(Debug)]
pub enum Node {
    File(Vec<u8>),
    Link(PathBuf),
}

/// Paths are relative to its root.
#[derive(Debug, Default)]
pub struct Tree {
    pub nodes: BTreeMap<PathBuf, Node>,
    /// In these directories, the machine's own files are hidden.
    pub closed: BTreeSet<PathBuf>,
}

impl Tree {
    pub fn text(&mut self, path: impl Into<PathBuf>, line: impl std::fmt::Display) {
        self.nodes.insert(path.into(), Node::File(format!("{line}\n").into()));
    }

    /// Both are under `sys`. The link is relative, as the kernel's are: hwloc reads PCI addresses from them.
    pub fn link(&mut self, path: String, target: &str) {
        let up = "../".repeat(path.matches('/').count() - 1);
        self.nodes
            .insert(path.into(), Node::Link(format!("{up}{}", target.trim_start_matches("sys/")).into()));
    }

    /// Makes whatever is missing under `root`. Each open directory under `sys` also gets links to what the real one holds.
    pub fn make(&self, root: &Path) -> Result<()> {
        let directories = BTreeSet::from_iter(self.nodes.keys().flat_map(|path| path.ancestors().skip(1)));
        for directory in &directories {
            std::fs::create_dir_all(root.join(directory))
                .context(format_args!("cannot make a directory in {root:?}"))?;
            if !directory.starts_with("sys") || directory.ancestors().any(|path| self.closed.contains(path)) {
                continue;
            }
            // With the dot, a job that this command is itself part of does not show it another tree.
            for entry in std::fs::read_dir(Path::new("/.").join(directory)).into_iter().flatten().flatten() {
                let path = directory.join(entry.file_name());
                if !self.nodes.contains_key(&path)
                    && !directories.contains(&*path)
                    && !self.closed.contains(&path)
                {
                    link(&root.join(path), &std::fs::read_link(entry.path()).unwrap_or(entry.path()))?;
                }
            }
        }
        self.nodes.iter().try_for_each(|(path, node)| match node {
            Node::File(contents) => store::put(&root.join(path), contents),
            Node::Link(target) => link(&root.join(path), target),
        })
    }
}

fn link(path: &Path, target: &Path) -> Result<()> {
    match std::os::unix::fs::symlink(target, path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.context(format_args!("cannot make the link {path:?}")),
    }
}
