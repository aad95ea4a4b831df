//! The `softefa` command.

fn main() -> std::process::ExitCode {
    softefa::cli::main()
}
