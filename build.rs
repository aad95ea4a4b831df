//! Generates the C header, and builds the libraries and the example that the command carries.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const SHIMS: &str = "src/verbs/shim";
const PRELOAD: &str = "src/cli/preload";
const DEMO: &str = "examples/bugs/demo/flag.c";
/// Set by `make`, which keeps the plugin in a file of its own.
const APART: &str = "SOFTEFA_PLUGIN_APART";
/// The number in the private version rises with rdma-core's releases.
const PRIVATE_VERSIONS: std::ops::Range<u32> = 22..100;

fn main() {
    // libfabric unloads its plugins at exit, perhaps under our running threads.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsoftefa.so.0");
    for input in ["src/capi", "src/cuda", SHIMS, PRELOAD, DEMO, "cbindgen.toml", "include/softefa.h"] {
        println!("cargo::rerun-if-changed={input}");
    }
    // This leaves the file alone unless it is stale, so sources that cargo has fetched stay as they are.
    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file("cbindgen.toml").expect("cbindgen.toml"))
        .with_src("src/capi/mod.rs")
        .generate()
        .expect("the C API should translate to a header")
        .write_to_file("include/softefa.h");

    build_shim("libibverbs", &[&format!("{PRELOAD}/paths.c")]);
    build_shim("libefa", &[]);
    build_cuda();
    build_library("libsoftefa-hosts.so.1", &[&format!("{PRELOAD}/names.c")], &[]);

    build_demo();
    let plugin = build_plugin_to_carry().map_or(Ok(Vec::new()), fs::read).expect("the plugin");
    fs::write(out_dir().join("plugin.so"), plugin).expect("a writable build directory");
}

/// They are C, since a Rust library cannot give its symbols versions.
fn build_shim(name: &str, other_sources: &[&str]) {
    let table = fs::read_to_string(format!("{SHIMS}/{name}.txt")).expect("a table of symbols");
    let (mut calls, mut versions) = (String::new(), BTreeMap::<String, String>::new());
    for line in table.lines().filter(|line| !line.starts_with('#')) {
        let [version, call, symbols @ ..] = &Vec::from_iter(line.split_whitespace())[..] else { continue };
        calls.extend(symbols.iter().map(|symbol| format!("{call}({symbol})\n")));
        versions
            .entry((*version).into())
            .or_default()
            .extend(symbols.iter().map(|symbol| format!("{symbol}; ")));
    }
    // A symbol with no version answers to any that the library defines.
    if versions.remove("PRIVATE").is_some() {
        versions.extend(
            PRIVATE_VERSIONS.map(|number| {
                (format!("IBVERBS_PRIVATE_{number}"), format!("verbs_register_driver_{number};"))
            }),
        );
        calls.extend(PRIVATE_VERSIONS.map(|number| format!("DO_NOTHING(verbs_register_driver_{number})\n")));
        calls += "_Bool verbs_allow_disassociate_destroy;\n";
    }
    let script =
        String::from_iter(versions.iter().map(|(version, symbols)| format!("{version} {{ {symbols} }};\n")));
    let shim = format!("{SHIMS}/shim.c");
    build_library(
        &format!("{name}.so.1"),
        &[&[&*shim], other_sources].concat(),
        &[("symbols.h", calls), ("versions", script)],
    );
}

/// Each line of the tables in `src/cuda/ffi` that starts a call gives a symbol.
fn build_cuda() {
    let files = fs::read_dir("src/cuda/ffi").expect("the sources").flatten();
    let text = String::from_iter(files.map(|file| fs::read_to_string(file.path()).expect("the sources")));
    let names = text.lines().filter_map(|line| Some(line.strip_prefix("    pub ")?.split_once('(')?.0));
    let names = BTreeSet::from_iter(names.filter(|name| !name.contains(' ')));
    let symbols = |prefixes: &[&str], is_runtime: bool| {
        let is_wanted = |name: &&&str| {
            prefixes.iter().any(|prefix| name.starts_with(prefix)) && name.contains("cuda") == is_runtime
        };
        String::from_iter(names.iter().filter(is_wanted).map(|name| format!("PASS_ON({name})\n")))
    };
    let (shim, runtime) = (&["src/cuda/shim.c"], symbols(&["cuda", "__cuda"], true));
    build_library("libcuda.so.1", shim, &[("symbols.h", symbols(&["cu"], false))]);
    build_library("libgdrapi.so.2", shim, &[("symbols.h", symbols(&["gdr_"], false))]);
    for (name, version) in [("libcudart.so.12", 12090), ("libcudart.so.13", 13000)] {
        let calls = format!("#define RUNTIME_VERSION {version}\n{runtime}");
        build_library(
            name,
            shim,
            &[("symbols.h", calls), ("versions", format!("{name} {{ global: *; }};\n"))],
        );
    }
    // That build's symbols.h serves.
    let mut archive = cc::Build::new();
    archive
        .file(shim[0])
        .include(out_dir().join("for-libcudart.so.12"))
        .opt_level(2)
        .debug(false)
        .cargo_metadata(false);
    archive.define("_GNU_SOURCE", None).define("STATIC_FOR", "\"libcudart.so.12\"").compile("cudart_static");
}

fn out_dir() -> PathBuf {
    env::var_os("OUT_DIR").expect("OUT_DIR").into()
}

/// Makes a shared library in OUT_DIR. The `generated` files are for it alone.
fn build_library(name: &str, sources: &[&str], generated: &[(&str, String)]) {
    let out = out_dir().join(format!("for-{name}"));
    fs::create_dir_all(&out)
        .and_then(|()| generated.iter().try_for_each(|(file, text)| fs::write(out.join(file), text)))
        .expect("a writable build directory");
    let mut cc = cc::Build::new().opt_level(2).debug(false).get_compiler().to_command();
    // Programs close these libraries, and go on using their functions.
    cc.args(["-shared", "-s", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-I.", "-Wl,-z,nodelete"]);
    cc.args(out.join("versions").exists().then_some("-Wl,--version-script=versions"));
    cc.args(sources.iter().map(|source| std::path::absolute(source).expect("a directory")));
    cc.args([format!("-Wl,-soname,{name}"), format!("-o../{name}"), "-ldl".into()]);
    assert!(cc.current_dir(out).status().expect("a C compiler").success(), "{name} did not build");
}

/// It is linked against a library with the C API's names and no code, since the real one is not built yet.
fn build_demo() {
    let header = fs::read_to_string("include/softefa.h").expect("the header");
    let declared = header.lines().filter(|line| line.starts_with(char::is_alphabetic));
    let names = declared.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let names = names.filter(|name| name.starts_with("efa_"));
    let names_file = out_dir().join("names.c");
    fs::write(&names_file, String::from_iter(names.map(|name| format!("void {name}(void) {{}}\n"))))
        .expect("a writable build directory");
    build_library("libsoftefa.so.0", &[&names_file.to_string_lossy()], &[]);

    let mut cc = cc::Build::new().opt_level(0).debug(true).get_compiler().to_command();
    cc.arg(format!("-fdebug-prefix-map={}=", env::current_dir().expect("a directory").display()));
    cc.args(["-Wall", "-Wextra", "-Werror", "-Iinclude", "-Wl,-rpath,$ORIGIN", DEMO]);
    cc.arg(out_dir().join("libsoftefa.so.0")).arg("-o").arg(out_dir().join("flag"));
    assert!(cc.status().expect("a C compiler").success(), "{DEMO} did not build");
}

/// `cargo install` keeps only the command, so the command has to contain the library. Stable cargo cannot make one
/// target depend on another's file, so a second cargo builds it.
fn build_plugin_to_carry() -> Option<PathBuf> {
    let variable = |name| env::var(name).expect("cargo sets it");
    (variable("PROFILE") == "release").then(|| println!("cargo::rerun-if-env-changed={APART}"))?;
    env::var_os(APART).is_none().then(|| println!("cargo::rerun-if-changed=src"))?;
    let (target, directory) = (variable("TARGET"), out_dir().join("for-plugin"));
    let mut cargo = Command::new(variable("CARGO"));
    cargo
        .args(["build", "--lib", "--release", "--locked", "--target", &target, "--target-dir"])
        .arg(&directory);
    cargo.env(APART, "1").env("CARGO_PROFILE_RELEASE_OPT_LEVEL", variable("OPT_LEVEL"));
    // A build directory that both shared would be locked by the first.
    cargo.env("CARGO_BUILD_BUILD_DIR", &directory);
    assert!(cargo.status().expect("cargo").success(), "the plugin did not build");
    Some(directory.join(target).join("release/libsoftefa.so"))
}
