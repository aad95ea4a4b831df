//! Generates the C header.

fn main() {
    // libfabric unloads its plugins at exit, perhaps under our running threads.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    for input in ["src/efa/capi", "cbindgen.toml", "include/softefa.h"] {
        println!("cargo::rerun-if-changed={input}");
    }

    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file("cbindgen.toml").expect("cbindgen.toml"))
        .with_src("src/efa/capi/mod.rs")
        .generate()
        .expect("the C API should translate to a header")
        .write_to_file("include/softefa.h");
}
