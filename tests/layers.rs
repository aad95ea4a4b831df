//! Imports point down only, and `unsafe` stays in its few modules.

use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

const BASE: &[&str] = &["os", "settings", "logging", "error"];
const UNSAFE_MODULES: &[&str] = &["os::", "efa::capi::", "provider::ffi::"];

fn may_use(layer: &str, other: &str) -> bool {
    let below = match layer {
        "provider" | "cli" => "efa",
        "efa" => "sim",
        _ => layer,
    };
    other == layer || other == below || BASE.contains(&other)
}

/// The first name of each path after a `::`, as in `sim::Qp` or `{sim, efa::Qp}`.
fn first_names(token: &TokenTree) -> Vec<String> {
    let TokenTree::Group(list) = token else { return vec![token.to_string()] };
    let tokens = Vec::from_iter(list.stream());
    tokens.split(|token| is(token, ",")).filter_map(<[_]>::first).flat_map(first_names).collect()
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

/// `module` is where the tokens are, from the crate's root down.
fn check(module: &[String], tokens: TokenStream, faults: &mut Vec<String>) {
    let tokens = Vec::from_iter(tokens);
    let place = module.join("::");
    // How far above `module` the path that is being read has climbed.
    let mut climbed = 0;
    for (at, token) in tokens.iter().enumerate() {
        if let TokenTree::Group(group) = token {
            let mut inner = module.to_vec();
            match &tokens[..at] {
                [.., keyword, name] if is(keyword, "mod") && group.delimiter() == Delimiter::Brace => {
                    inner.push(name.to_string())
                }
                _ => {}
            }
            check(&inner, group.stream(), faults);
        } else if is(token, "unsafe") && !UNSAFE_MODULES.iter().any(|m| format!("{place}::").starts_with(m)) {
            faults.push(format!("{place} has unsafe code"));
        }
        climbed = match token {
            _ if is(token, "crate") => module.len(),
            _ if is(token, "super") => climbed + 1,
            _ if is(token, ":") => continue,
            _ => 0,
        };
        if let (Some(layer), [first, second, path, ..]) = (module.first(), &tokens[at + 1..])
            && (climbed == module.len() && is(first, ":") && is(second, ":"))
        {
            let forbidden = first_names(path).into_iter().filter(|other| !may_use(layer, other));
            faults.extend(forbidden.map(|other| format!("{place} uses {other}")));
        }
    }
}

/// Returns the number of files.
fn check_directory(directory: &Path, module: &[String], faults: &mut Vec<String>) -> usize {
    let check_entry = |entry: std::io::Result<std::fs::DirEntry>| {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_string_lossy().into_owned();
        let mut module = module.to_vec();
        module.extend(Some(name).filter(|name| !["mod", "lib", "main"].contains(&name.as_str())));
        if path.is_dir() {
            check_directory(&path, &module, faults)
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            check(&module, std::fs::read_to_string(&path).unwrap().parse().unwrap(), faults);
            1
        } else {
            0
        }
    };
    std::fs::read_dir(directory).unwrap().map(check_entry).sum()
}

#[test]
fn imports_point_down_and_unsafe_is_confined() {
    let mut faults = Vec::new();
    assert!(check_directory(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut faults) > 0);
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_breach_is_seen_however_it_is_written() {
    for (module, code, expected) in [
        ("cli::top", "use crate::sim::Qp;", "cli::top uses sim"),
        ("cli", "use crate::{efa::{sim, Qp}, provider as p};", "cli uses provider"),
        ("provider", "fn f() { m!(crate::cli::main()) }", "provider uses cli"),
        ("sim::qp", "use super::super::efa;", "sim::qp uses efa"),
        ("os", "use crate::*;", "os uses *"),
        ("efa::capital", "fn f() { unsafe {} }", "efa::capital has unsafe code"),
        ("efa::capi", "unsafe fn f() { crate::sim::f() }", ""),
        ("sim", "mod tests { use super::*; } pub(crate) const S: &str = \"unsafe\"; // crate::efa", ""),
    ] {
        let mut faults = Vec::new();
        check(&Vec::from_iter(module.split("::").map(String::from)), code.parse().unwrap(), &mut faults);
        assert_eq!(faults.join(", "), expected, "{code}");
    }
}
