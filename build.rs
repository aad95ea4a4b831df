//! Generates the C header, and tells the command where its copy of the plugin comes from.

use std::env;
use std::path::{Path, PathBuf};

fn main() {
    // libfabric unloads its plugins at exit, perhaps under our running threads.
    link_library_with("-Wl,-z,nodelete");
    link_library_with("-Wl,-soname,libsoftefa.so.0");
    for input in ["src/capi", "cbindgen.toml", "include/softefa.h"] {
        println!("cargo::rerun-if-changed={input}");
    }

    // cargo leaves these files in sources that it has fetched or packed, which must not be changed.
    let (fetched, packed) = (Path::new(".cargo-ok").exists(), Path::new("Cargo.toml.orig").exists());
    if !fetched && !packed {
        cbindgen::Builder::new()
            .with_config(cbindgen::Config::from_file("cbindgen.toml").expect("cbindgen.toml"))
            .with_src("src/capi/mod.rs")
            .generate()
            .expect("the C API should translate to a header")
            .write_to_file("include/softefa.h");
    }

    let plugin = plugin_to_carry(fetched);
    // `cargo check` links nothing, and still needs a file. An empty one means that none is carried.
    std::fs::File::options().create(true).append(true).open(&plugin).expect("a writable build directory");
    println!("cargo::rustc-env=SOFTEFA_PLUGIN={}", plugin.display());
}

fn link_library_with(argument: &str) {
    println!("cargo::rustc-cdylib-link-arg={argument}");
}

/// `cargo install` keeps only the command, so the command has to contain the library. cargo links the
/// library before it compiles the command, which leaves only the question of where the file will be.
fn plugin_to_carry(fetched: bool) -> PathBuf {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("OUT_DIR"));
    let (ours, deps) = (out.join("plugin.so"), out.join("../../../deps"));
    if fetched {
        // cargo would put a hash in its name, and nothing else reads it. The last -o counts.
        link_library_with("-o");
        link_library_with(ours.to_str().expect("a build directory whose name is UTF-8"));
    } else if env::var("PROFILE").is_ok_and(|profile| profile == "release") && deps.is_dir() {
        // This may be `cargo install --path`, or a build whose library has to stay where it is.
        return deps.join("libsoftefa.so");
    }
    ours
}
