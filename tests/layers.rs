//! Imports point down, name what they take and form no circle, and `unsafe` stays in its few modules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

const BASE: &[&str] = &["os", "settings", "instance", "logging", "error", "fifo"];
const UNSAFE_MODULES: &[&str] = &["os::", "capi::", "provider::ffi::", "verbs::ffi::", "cuda::ffi::"];
/// A file that a model compiles against loom takes these from its parent, which only passes them on.
const SWAPPED_BY_MODELS: &[&str] = &["sync", "biased"];
/// The adapter's objects. The driver wraps them, and passes none on to a front.
const ADAPTER_OBJECTS: &[&str] = &["Device", "Events", "Listener", "Pd", "Posting", "Qp", "Quota", "Region"];

type Module = Vec<String>;

fn may_use(layer: &str, other: &str) -> bool {
    let below = match layer {
        "provider" | "verbs" | "cuda" | "capi" | "cli" => "efa",
        "efa" => "sim",
        _ => layer,
    };
    other == layer || other == below || BASE.contains(&other)
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

/// The paths that start at the first token: several for `a::{b, c}`.
fn paths(tokens: &[TokenTree]) -> Vec<Module> {
    match tokens {
        [TokenTree::Group(list), ..] => {
            Vec::from_iter(list.stream()).split(|token| is(token, ",")).flat_map(paths).collect()
        }
        [name, first, second, rest @ ..] if is(first, ":") && is(second, ":") => {
            paths(rest).into_iter().map(|tail| [vec![name.to_string()], tail].concat()).collect()
        }
        [name, ..] => vec![vec![name.to_string()]],
        [] => vec![],
    }
}

/// As from the crate's root. A path into another crate comes out as a name in `module`.
fn absolute(module: &[String], path: &[String]) -> Module {
    path.iter().fold(module.to_vec(), |mut whole, name| {
        match name.as_str() {
            "crate" => whole.clear(),
            "super" => drop(whole.pop()),
            "self" => {}
            _ => whole.push(name.clone()),
        }
        whole
    })
}

#[derive(Default)]
struct Checker {
    /// Every path that each file names.
    files: BTreeMap<Module, BTreeSet<Module>>,
    faults: BTreeSet<String>,
}

impl Checker {
    /// `module` is where the tokens are: in `file`, or in a module inside it.
    fn read(&mut self, file: &Module, module: &[String], tokens: TokenStream) {
        let (tokens, place) = (Vec::from_iter(tokens), module.join("::"));
        self.files.entry(file.clone()).or_default();
        for (at, token) in tokens.iter().enumerate() {
            let before = &tokens[..at];
            if matches!(before, [.., first, second] if is(first, ":") && is(second, ":")) {
                continue;
            }
            if let TokenTree::Group(group) = token {
                let mut inner = module.to_vec();
                if let ([.., keyword, name], Delimiter::Brace) = (before, group.delimiter()) {
                    inner.extend(is(keyword, "mod").then(|| name.to_string()));
                }
                self.read(file, &inner, group.stream());
            } else if is(token, "unsafe")
                && !UNSAFE_MODULES.iter().any(|m| format!("{place}::").starts_with(m))
            {
                self.faults.insert(format!("{place} has unsafe code"));
            } else {
                let is_export =
                    matches!(before, [.., first, second] if is(first, "pub") && is(second, "use"));
                for path in paths(&tokens[at..]).iter().filter(|path| path.len() > 1) {
                    self.note(file, module, absolute(module, path), is_export);
                }
            }
        }
    }

    fn note(&mut self, file: &Module, module: &[String], path: Module, is_export: bool) {
        let (place, [first, .., last] | [first @ last]) = (module.join("::"), &path[..]) else { return };
        if last == "*" {
            self.faults.insert(format!("{place} has a glob import"));
        } else if module.first().is_some_and(|layer| !may_use(layer, first)) {
            self.faults.insert(format!("{place} uses {first}"));
        } else if is_export
            && place.starts_with("efa")
            && first == "sim"
            && ADAPTER_OBJECTS.contains(&&**last)
        {
            self.faults.insert(format!("{place} passes on sim::{last}"));
        }
        if !path.iter().any(|name| SWAPPED_BY_MODELS.contains(&name.as_str())) {
            self.files.entry(file.clone()).or_default().insert(path);
        }
    }

    fn read_directory(&mut self, directory: &Path, module: &[String]) {
        for path in std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_stem().unwrap().to_string_lossy().into_owned();
            let mut module = module.to_vec();
            module.extend(Some(name).filter(|name| !["mod", "lib", "main"].contains(&name.as_str())));
            if path.is_dir() {
                self.read_directory(&path, &module);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                self.read(&module, &module, std::fs::read_to_string(&path).unwrap().parse().unwrap());
            }
        }
    }

    /// The other files that a file's paths lead into.
    fn imports(&self, file: &Module) -> BTreeSet<Module> {
        let owner = |path: &Module| {
            (1..=path.len()).rev().map(|len| path[..len].to_vec()).find(|file| self.files.contains_key(file))
        };
        self.files[file].iter().filter_map(owner).filter(|other| other != file).collect()
    }

    fn finish(mut self) -> Vec<String> {
        let imports = BTreeMap::from_iter(self.files.keys().map(|file| (file, self.imports(file))));
        for file in self.files.keys() {
            let (mut reached, mut next) = (BTreeSet::new(), Vec::from_iter(&imports[file]));
            while let Some(other) = next.pop() {
                if reached.insert(other) {
                    next.extend(&imports[other]);
                }
            }
            self.faults.extend(reached.contains(file).then(|| format!("{} is on a circle", file.join("::"))));
        }
        Vec::from_iter(self.faults)
    }
}

#[test]
fn the_source_keeps_to_its_layers() {
    let mut checker = Checker::default();
    checker.read_directory(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
    assert!(checker.files.len() > 100);
    assert_eq!(checker.finish(), [""; 0]);
}

fn faults_of(files: &[(&str, &str)]) -> String {
    let mut checker = Checker::default();
    for (module, code) in files {
        let module = Vec::from_iter(module.split("::").map(String::from));
        checker.read(&module, &module, code.parse().unwrap());
    }
    checker.finish().join(", ")
}

#[test]
fn a_breach_is_seen_however_it_is_written() {
    for (module, code, expected) in [
        ("cli::top", "use crate::sim::Qp;", "cli::top uses sim"),
        ("cli", "use crate::{efa::{sim, Qp}, provider as p};", "cli uses provider"),
        ("provider", "fn f() { m!(crate::cli::main()) }", "provider uses cli"),
        ("sim::qp", "use super::super::efa;", "sim::qp uses efa"),
        ("os", "use crate::*;", "os has a glob import"),
        ("os", "mod tests { use a::{b, c::*}; }", "os::tests has a glob import"),
        ("efa", "pub use crate::sim::{Op, Qp};", "efa passes on sim::Qp"),
        ("capital", "fn f() { unsafe {} }", "capital has unsafe code"),
        ("capi", "unsafe fn f() { crate::efa::f() }", ""),
        ("sim", "mod tests { use super::S; } pub(crate) const S: &str = \"unsafe\"; // crate::efa", ""),
    ] {
        assert_eq!(faults_of(&[(module, code)]), expected, "{code}");
    }
}

#[test]
fn a_circle_is_seen_through_a_parent() {
    let files = [("os", "pub use a::A;"), ("os::a", "use super::b::B;"), ("os::b", "use crate::os::A;")];
    assert_eq!(faults_of(&files), "os is on a circle, os::a is on a circle, os::b is on a circle");
    assert_eq!(faults_of(&files[..2]), "os is on a circle, os::a is on a circle");
    assert_eq!(faults_of(&[files[0], files[1], ("os::b", "")]), "");
}
