//! `softefa hunt`: looks for seeds at which a program fails, and for the fewest faults that it takes.

mod args;
mod faults;
mod files;
mod finding;
mod outcome;
mod report;
mod search;
mod study;
mod suppressions;
mod trial;

use std::process::ExitCode;
use std::time::Instant;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::launch::{self, Launcher};
use super::output;
use super::supervisor::Supervisor;
use crate::error::{Context, Result};
use crate::settings::{Check, Settings};
pub use args::Args;

use search::Search;
use suppressions::Suppressions;
use trial::Runner;

pub fn run(args: Args, json: bool) -> ExitCode {
    ExitCode::from(hunt(args, json).unwrap_or_else(|error| {
        output::note(error);
        2
    }))
}

/// The program's, with a hunt's defaults. `args` gets those too, for the replay line.
fn settings(args: &mut Args) -> Result<Settings> {
    let inherited = args.options.settings()?;
    let check = if inherited.check == Check::Off { Check::Report } else { inherited.check };
    // AWS's own provider needs no such setting.
    let is_told = args.options.strict.is_some()
        || std::env::var_os("FI_SOFTEFA_STRICT").is_some_and(|value| !value.is_empty());
    let strict = if is_told || inherited.verbs { inherited.strict } else { true };
    args.options.strict = args.options.strict.or(strict.then_some(true));
    args.options.faults =
        Some(if inherited.faults.trim().is_empty() { "explore" } else { &inherited.faults }.into());
    Ok(Settings { check: *args.options.check.get_or_insert(check), strict, ..inherited })
}

/// Gives the exit status.
pub fn hunt(mut args: Args, json: bool) -> Result<u8> {
    launch::find_program(&args.program[0])?;
    let settings = settings(&mut args)?;
    let faults = faults::kinds(args.options.faults.as_deref().unwrap_or_default());
    let (first, count) = (settings.seed.unwrap_or(1), args.seeds.or(args.budget.is_none().then_some(100)));
    let last = count.map_or(Some(u64::MAX), |count| first.checked_add(count - 1));
    let last = last.ok_or_else(|| err!(libc::ERANGE, "the last seed is too large"))?;
    if let Some(out) = &args.out {
        std::fs::create_dir_all(out).context(format_args!("cannot make {out:?}"))?;
    }

    let length = if count.is_some() { "{bar:30} {pos}/{len}" } else { "{pos}" };
    let style = ProgressStyle::with_template(&format!("{length} seeds, {{elapsed}}  {{wide_msg}}"));
    let runner = Runner {
        launcher: Launcher::new(&settings)?,
        settings,
        program: args.program.clone(),
        suppressions: args.suppressions.as_deref().map(Suppressions::read).transpose()?.unwrap_or_default(),
        progress: ProgressBar::new(count.unwrap_or(0))
            .with_style(style.expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear),
        supervisor: Supervisor::new()?,
    };
    let started = Instant::now();
    let summary = Search::new(&args, runner, faults).run(first..=last)?;
    args.out.iter().try_for_each(|out| files::write_junit(out, &args, &summary, started.elapsed()))?;

    // A closed pipe must not change the exit status.
    summary
        .print(&args, json)
        .or_else(|error| if error.errno == libc::EPIPE { Ok(()) } else { Err(error) })?;
    Ok(summary.exit_status())
}
