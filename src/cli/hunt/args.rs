//! The command line of `softefa hunt`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::cli::launch::Options;
use crate::cli::time;
use crate::settings;

#[derive(clap::Args)]
#[command(mut_arg("faults", |arg| arg.help("Faults to inject [default: explore]")))]
#[command(mut_arg("seed", |arg| arg.help("The first seed [default: 1]")))]
#[command(mut_arg("check", |arg| arg.help("The misuse checker: on, off or abort [default: on]")))]
#[command(mut_arg("strict", |arg| arg.help("Behave as AWS's provider does: on or off [default: on]")))]
#[command(after_help = "Examples:
  softefa hunt --seeds 50 -- mpirun -n 2 ./app
  softefa hunt --budget 5min --jobs 2 --keep-going --out hunt -- pytest

Exit status: 0 every seed passed, 1 a finding, 2 the hunt could not run, 3 the program fails or
hangs even with no faults and --strict=off.")]
pub struct Args {
    /// How many seeds to try [default: 100, or as many as --budget allows]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = |text: &str| settings::number(text.trim(), 1..=u64::from(u32::MAX)))]
    pub seeds: Option<u64>,
    /// How long one run may take before it counts as a hang
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time::parse)]
    pub timeout: Duration,
    /// Start no more seeds after this time
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    pub budget: Option<Duration>,
    /// How many seeds to run at once, up to 64
    #[arg(long, value_name = "N", default_value = "1", value_parser = |text: &str| settings::number(text.trim(), 1..=64usize))]
    pub jobs: usize,
    /// Go on after a finding, and report each cause once
    #[arg(long)]
    pub keep_going: bool,
    /// File of findings to pass over, with lines such as "misuse: libthirdparty.so"
    #[arg(long, value_name = "FILE")]
    pub suppressions: Option<PathBuf>,
    /// Directory for junit.xml, and for each finding's replay file, log and trace
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub options: Options,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub program: Vec<OsString>,
}
