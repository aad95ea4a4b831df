//! The libraries and files that show a program softefa's verbs devices and GPUs, an instance's PCI tree, and
//! simulated hosts.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use super::mpi::Cluster;
use super::store::Store;
use super::sysfs;
use super::tree::{Node, Tree};
use crate::error::Result;
use crate::settings::Settings;

macro_rules! carried {
    ($name:literal) => {
        ($name, include_bytes!(concat!(env!("OUT_DIR"), "/", $name)))
    };
}

/// They are kept out of every library directory, so that they never shadow the system's.
const VERBS: [(&str, &[u8]); 2] = [carried!("libibverbs.so.1"), carried!("libefa.so.1")];
const CUDA: [(&str, &[u8]); 3] =
    [carried!("libcuda.so.1"), carried!("libcudart.so.12"), carried!("libcudart.so.13")];
/// These are found by the linker's search, or by `dlopen`'s.
const CUDA_EXTRAS: [(&str, &[u8]); 2] = [carried!("libgdrapi.so.2"), carried!("libcudart_static.a")];
const HOST_NAMES: (&str, &[u8]) = carried!("libsoftefa-hosts.so.1");

#[derive(Default)]
pub struct Unpacked {
    /// They lead a program to the files.
    pub variables: BTreeMap<String, OsString>,
    pub cluster: Option<Cluster>,
}

/// Unpacks what the settings need, if anything.
pub fn unpack(plugin: &Path, settings: &Settings) -> Result<Unpacked> {
    let (shows_devices, names_hosts) =
        (settings.verbs || settings.instance.is_some(), settings.host.or(settings.hosts).is_some());
    let verbs = VERBS.into_iter().filter(|_| shows_devices);
    let libraries = Vec::from_iter(
        verbs.chain(names_hosts.then_some(HOST_NAMES)).chain(CUDA.into_iter().filter(|_| settings.gpus > 0)),
    );
    if libraries.is_empty() {
        return Ok(Unpacked::default());
    }
    let mut tree = if shows_devices { sysfs::of(settings) } else { Tree::default() };
    tree.nodes.extend(libraries.iter().map(|(name, contents)| (name.into(), Node::File(contents.to_vec()))));
    tree.nodes.insert("libsoftefa.so".into(), Node::Link(plugin.into()));
    if settings.gpus > 0 {
        tree.nodes.extend(CUDA_EXTRAS.map(|(name, contents)| (name.into(), Node::File(contents.into()))));
        let links = CUDA.iter().rev().chain(&CUDA_EXTRAS).flat_map(|(name, _)| {
            [(*name, name), (name.split_inclusive(".so").next().unwrap_or(name), name)]
        });
        tree.nodes.extend(
            links.map(|(link, name)| (Path::new("cuda").join(link), Node::Link(Path::new("..").join(name)))),
        );
        tree.nodes.insert("cuda/libsoftefa.so".into(), Node::Link(plugin.into()));
    }
    if let Some(count) = settings.hosts {
        tree.text("hosts", Vec::from_iter((0..count).map(|host| format!("host{host}"))).join("\n"));
        tree.text("rsh", include_str!("rsh"));
    }
    let store @ Store { remedy, .. } = Store::temporary("the libraries to preload");
    let root = store.directory_for(format!("{tree:?}").as_bytes())?;
    ensure!(
        !root.as_os_str().as_encoded_bytes().iter().any(|byte| b" :".contains(byte)),
        libc::EINVAL,
        "no library can be preloaded from {root:?}, which has a space or a colon in it; {remedy}"
    );
    tree.make(&root)?;

    let after = |ours: Vec<OsString>, name: &str| {
        let theirs = env::var_os(name).filter(|theirs| !theirs.is_empty());
        (name.to_owned(), Vec::from_iter(ours.into_iter().chain(theirs)).join(OsStr::new(":")))
    };
    let mut variables = BTreeMap::from([
        // A search path would not do, since conda's libraries have one of their own that wins.
        after(libraries.iter().map(|(name, _)| root.join(name).into()).collect(), "LD_PRELOAD"),
        after(vec!["verify_asan_link_order=0".into()], "ASAN_OPTIONS"),
    ]);
    let unless_set = |name: &str, value: &str| (name.to_owned(), env::var_os(name).unwrap_or(value.into()));
    if shows_devices {
        variables.extend([
            ("SYSFS_PATH".into(), root.join("sys").into()),
            ("HWLOC_FSROOT".into(), root.clone().into()),
            // Else binding to CPUs would do nothing.
            unless_set("HWLOC_THISSYSTEM", "1"),
        ]);
    }
    if settings.gpus > 0 {
        variables.extend(
            ["LD_LIBRARY_PATH", "LIBRARY_PATH"].map(|name| after(vec![root.join("cuda").into()], name)),
        );
    }
    // Else one host's traffic would bypass the adapter.
    variables.extend(settings.verbs.then(|| unless_set("FI_EFA_ENABLE_SHM_TRANSFER", "0")));
    let cluster = settings.hosts.map(|_| Cluster { host_file: root.join("hosts"), agent: root.join("rsh") });
    Ok(Unpacked { variables, cluster })
}
