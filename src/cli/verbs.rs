//! What makes a program find softefa's devices through libibverbs.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use super::store::Store;
use super::sysfs::{Node, Tree};
use crate::efa::Profile;
use crate::error::Result;

/// They are kept out of every library directory, so that they never shadow the system's.
const SHIMS: [(&str, &[u8]); 2] = [
    ("libibverbs.so.1", include_bytes!(concat!(env!("OUT_DIR"), "/libibverbs.so.1"))),
    ("libefa.so.1", include_bytes!(concat!(env!("OUT_DIR"), "/libefa.so.1"))),
];

/// Unpacks the libraries and the devices' files, and gives the variables that lead to them.
pub fn selection(plugin: &Path, devices: u8) -> Result<BTreeMap<String, OsString>> {
    let mut tree = Tree::of_devices(devices, &Profile::EFA1);
    tree.0.extend(SHIMS.map(|(name, contents)| (name.into(), Node::File(contents.into()))));
    tree.0.insert("libsoftefa.so".into(), Node::Link(plugin.into()));
    let (name, remedy) =
        (format!("softefa-{}", rustix::process::geteuid().as_raw()), "set TMPDIR to another directory");
    let root = Store { root: env::temp_dir(), name, what: "libibverbs", remedy }
        .directory_for(format!("{tree:?}").as_bytes())?;
    ensure!(
        !root.as_os_str().as_encoded_bytes().iter().any(|byte| b" :".contains(byte)),
        libc::EINVAL,
        "no library can be preloaded from {root:?}, which has a space or a colon in it; {remedy}"
    );
    tree.make(&root)?;

    let after = |ours: OsString, name: &str| {
        let theirs = env::var_os(name).filter(|theirs| !theirs.is_empty());
        (name.to_owned(), Vec::from_iter([ours].into_iter().chain(theirs)).join(OsStr::new(":")))
    };
    let mut variables = BTreeMap::from([
        // A search path would not do, since conda's libraries have one of their own that wins.
        after(SHIMS.map(|(name, _)| root.join(name).into_os_string()).join(OsStr::new(":")), "LD_PRELOAD"),
        after("verify_asan_link_order=0".into(), "ASAN_OPTIONS"),
        ("SYSFS_PATH".into(), root.join("sys").into()),
        // MPICH crashes unless hwloc knows the device's PCI address.
        ("HWLOC_FSROOT".into(), root.into()),
    ]);
    // Without the first, binding to CPUs would do nothing. Without the second, one host's traffic would bypass the adapter.
    let defaults = [("HWLOC_THISSYSTEM", "1"), ("FI_EFA_ENABLE_SHM_TRANSFER", "0")];
    variables.extend(defaults.map(|(name, value)| (name.into(), env::var_os(name).unwrap_or(value.into()))));
    Ok(variables)
}
