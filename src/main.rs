//! The `softefa` command.

fn main() -> std::process::ExitCode {
    softefa::cli::main(include_bytes!(concat!(env!("OUT_DIR"), "/plugin.so")))
}
