//! The `softefa` command.

mod discover;
mod output;
mod query;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs programs on a software Elastic Fabric Adapter, and looks inside it.
#[derive(Parser)]
#[command(name = "softefa", version)]
struct Cli {
    /// Print JSON, for scripts
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Ask a port or the subnet administrator, by management datagram
    Query(query::Args),
    /// Walk the directed routes, and draw the topology
    Discover(discover::Args),
}

pub fn main() -> ExitCode {
    let Cli { json, command } = Cli::parse();
    let outcome = match command {
        Command::Query(args) => query::run(args, json),
        Command::Discover(args) => discover::run(args, json),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as in `softefa counters | head`.
        Err(error) if error.errno == libc::EPIPE => ExitCode::SUCCESS,
        Err(error) => {
            output::note(error);
            ExitCode::FAILURE
        }
    }
}
