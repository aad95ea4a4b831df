//! `softefa demo hunt`: a hunt on a faulty program that the command carries.

use std::path::PathBuf;

use clap::{Args, FromArgMatches};

use crate::cli::store::Store;
use crate::cli::tree::{Node, Tree};
use crate::cli::{hunt, output, plugin};
use crate::error::Result;

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/flag"));
const SOURCE: &str = include_str!("../../../examples/bugs/demo/flag.c");

/// Gives the directory with the program, its source and the library that it needs.
fn unpack() -> Result<PathBuf> {
    let mut tree = Tree::default();
    tree.nodes.insert("flag".into(), Node::File(PROGRAM.into()));
    tree.nodes.insert("flag.c".into(), Node::File(SOURCE.into()));
    tree.nodes.insert("libsoftefa.so.0".into(), Node::Link(plugin::find()?));
    let root = Store::temporary("the example").directory_for(format!("{tree:?}").as_bytes())?;
    tree.make(&root).map(|()| root)
}

pub fn run(json: bool) -> Result<()> {
    let root = unpack()?;
    if !json {
        let source = output::quote(root.join("flag.c").as_os_str());
        output::print(format_args!(
            "This program writes data and then a flag, and takes the flag to land second:\n  {source}\n\
             It passes while writes keep their order, which EFA does not promise. `softefa hunt` finds:\n"
        ))?;
    }
    let words = ["hunt".into(), "--out".into(), root.clone(), root.join("flag")];
    let matches = hunt::Args::augment_args(clap::Command::new("hunt")).get_matches_from(words);
    let status = hunt::hunt(hunt::Args::from_arg_matches(&matches).expect("they have been parsed"), json)?;
    ensure!(status == 1, libc::EIO, "the hunt should have found the bug; try `softefa doctor`");
    Ok(())
}
