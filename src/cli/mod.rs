//! The `softefa` command.

mod demo;
mod discover;
mod doctor;
mod fault;
mod generate;
mod host;
mod hunt;
mod instances;
mod launch;
mod list;
mod mpi;
mod output;
mod plugin;
mod preload;
mod query;
mod replay;
mod run;
mod scratch;
mod store;
mod supervisor;
mod sysfs;
mod time;
mod top;
mod trace;
mod tree;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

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
    /// Run a program, or an MPI job, over softefa
    Run(run::Args),
    /// Run a program under many seeds of faults, to find the bugs that only EFA shows
    Hunt(Box<hunt::Args>),
    /// Show or change the faults of programs that are running
    Fault(fault::Args),
    /// Show softefa at work, with no program of your own
    Demo {
        #[arg(value_enum, default_value_t, ignore_case = true)]
        which: demo::Which,
    },
    /// Check that programs here can use softefa
    Doctor(doctor::Args),
    /// List the instance types, or draw one
    Instances(instances::Args),
    /// List the devices of this host, and of those simulated on it
    Devices(host::Which),
    /// List the queue pairs of all your processes, with their peers
    Qps(host::Which),
    /// Print the devices' counters, under EFA's names
    Counters(host::Which),
    /// Watch the rates of each device and queue pair
    Top(top::Args),
    /// Ask a port or the subnet administrator, by management datagram
    Query(query::Args),
    /// Walk the directed routes, and draw the topology
    Discover(discover::Args),
}

/// `plugin` is the library's file, if the command carries it, and otherwise empty.
pub fn main(plugin: &'static [u8]) -> ExitCode {
    plugin::carry(plugin);
    // For `make install` alone. Shell completions would list it if clap knew of it, even as hidden.
    if let [_, flag, what] = &Vec::from_iter(std::env::args_os())[..]
        && flag == "--generate"
    {
        return conclude(generate::run(Cli::command(), &what.to_string_lossy()));
    }
    let Cli { json, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        // clap would echo a bad argument to the terminal as it is.
        Err(error) if error.use_stderr() => {
            for line in error.to_string().lines() {
                let _ = writeln!(std::io::stderr(), "{}", output::escape(line));
            }
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    conclude(match command {
        Command::Run(_) if json => {
            output::note("run takes no --json, since its output is the program's");
            return ExitCode::from(2);
        }
        Command::Run(args) => return run::run(args),
        Command::Hunt(args) => return hunt::run(*args, json),
        Command::Fault(args) => fault::run(args, json),
        Command::Demo { which: demo::Which::Pingpong } => demo::pingpong::run(json),
        Command::Demo { which: demo::Which::Hunt } => demo::hunt::run(json),
        Command::Doctor(args) => doctor::run(args, json),
        Command::Instances(args) => instances::run(args, json),
        Command::Devices(which) => list::devices(which, json),
        Command::Qps(which) => list::qps(which, json),
        Command::Counters(which) => list::counters(which, json),
        Command::Top(args) => top::run(args, json),
        Command::Query(args) => query::run(args, json),
        Command::Discover(args) => discover::run(args, json),
    })
}

fn conclude(outcome: crate::error::Result<()>) -> ExitCode {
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
