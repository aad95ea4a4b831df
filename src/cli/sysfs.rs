//! A tree of files that shows the devices as Linux would, over the real one.
//!
//! libibverbs' users read it through `SYSFS_PATH`, and hwloc through `HWLOC_FSROOT`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::store;
use crate::efa::Profile;
use crate::error::{Context, Result};

/// No real machine has this PCI domain, so the addresses are free.
const DOMAIN: &str = "efa0";
/// A machine's own RDMA devices are hidden, since the libibverbs that lists them is.
const HIDDEN: [&str; 2] = ["sys/class/infiniband", "sys/class/infiniband_verbs"];

#[derive(Debug)]
pub enum Node {
    File(Vec<u8>),
    Link(PathBuf),
}

#[derive(Debug, Default)]
pub struct Tree(pub BTreeMap<PathBuf, Node>);

impl Tree {
    pub fn of_devices(count: u8, profile: &Profile) -> Self {
        let mut tree = Self::default();
        for outside in ["dev", "proc", "run", "var"] {
            tree.0.insert(outside.into(), Node::Link(Path::new("/").join(outside)));
        }
        tree.text("sys/class/infiniband_verbs/abi_version", "6");
        tree.text("sys/bus/pci/drivers/efa/uevent", "");
        (0..count).for_each(|index| tree.add_device(index, profile));
        tree
    }

    fn text(&mut self, path: impl Into<PathBuf>, line: impl std::fmt::Display) {
        self.0.insert(path.into(), Node::File(format!("{line}\n").into()));
    }

    /// Relative, as the kernel's are: hwloc reads PCI addresses from them.
    fn link(&mut self, path: String, target: &str) {
        let up = "../".repeat(path.matches('/').count() - 1);
        self.0.insert(path.into(), Node::Link(format!("{up}{}", target.trim_start_matches("sys/")).into()));
    }

    fn add_device(&mut self, index: u8, profile: &Profile) {
        let address = format!("{DOMAIN}:00:{index:02x}.0");
        let pci = format!("sys/devices/pci{DOMAIN}:00/{address}");
        let (ibdev, uverbs) =
            (format!("{pci}/infiniband/efa_{index}"), format!("{pci}/infiniband_verbs/uverbs{index}"));
        let (vendor, part) = (profile.vendor_id as u16, profile.part_id as u16);
        let mut config = vec![0; 256];
        // The vendor and the part, twice, and the class of Ethernet controllers.
        for (at, word) in [(0, vendor), (2, part), (10, 0x0200), (44, vendor), (46, part)] {
            config[at..at + 2].copy_from_slice(&word.to_le_bytes());
        }
        self.0.insert(format!("{pci}/config").into(), Node::File(config));
        for (names, value) in [
            (&["vendor", "subsystem_vendor"][..], format!("{vendor:#06x}")),
            (&["device", "subsystem_device"], format!("{part:#06x}")),
            (&["class"], "0x020000".into()),
            (&["numa_node"], "-1".into()),
            (&["current_link_speed", "max_link_speed"], "16.0 GT/s PCIe".into()),
            (&["current_link_width", "max_link_width"], "8".into()),
        ] {
            names.iter().for_each(|name| self.text(format!("{pci}/{name}"), &value));
        }
        self.text(format!("{ibdev}/ports/1/state"), "4: ACTIVE");
        self.text(format!("{uverbs}/ibdev"), format_args!("efa_{index}"));
        self.link(format!("{pci}/driver"), "sys/bus/pci/drivers/efa");
        self.link(format!("sys/bus/pci/devices/{address}"), &pci);
        self.link(format!("sys/class/infiniband/efa_{index}"), &ibdev);
        self.link(format!("sys/class/infiniband_verbs/uverbs{index}"), &uverbs);
        [ibdev, uverbs].iter().for_each(|directory| self.link(format!("{directory}/device"), &pci));
    }

    /// Makes whatever is missing under `root`. Each directory under `sys` also gets links to what the real one holds.
    pub fn make(&self, root: &Path) -> Result<()> {
        let directories = BTreeSet::from_iter(self.0.keys().flat_map(|path| path.ancestors().skip(1)));
        for directory in &directories {
            std::fs::create_dir_all(root.join(directory))
                .context(format_args!("cannot make a directory in {root:?}"))?;
            let is_merged =
                directory.starts_with("sys") && !HIDDEN.iter().any(|hidden| *directory == Path::new(hidden));
            let real = std::fs::read_dir(Path::new("/").join(directory))
                .into_iter()
                .filter(|_| is_merged)
                .flatten()
                .flatten();
            for entry in real {
                let path = directory.join(entry.file_name());
                if !self.0.contains_key(&path)
                    && !directories.contains(&*path)
                    && !HIDDEN.iter().any(|hidden| path == Path::new(hidden))
                {
                    link(&root.join(path), &entry.path())?;
                }
            }
        }
        self.0.iter().try_for_each(|(path, node)| match node {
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
