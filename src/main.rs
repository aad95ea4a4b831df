//! The `softefa` command.

/// Only `cargo install` needs the plugin inside the command, so `make` asks for it to be left out.
const PLUGIN: &[u8] = match option_env!("SOFTEFA_PLUGIN_APART") {
    Some(_) => &[],
    None => include_bytes!(env!("SOFTEFA_PLUGIN")),
};

fn main() -> std::process::ExitCode {
    softefa::cli::main(PLUGIN)
}
