//! `softefa run`: a program over softefa, with its own signals and exit status.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal};

use super::launch::{self, Launcher, Options};
use super::replay::Expected;
use super::{output, trace};
use crate::efa::{JobTraffic, Replay};
use crate::error::{Context, Error, Result};
use crate::os::process::{self, Signals};
use crate::os::sys;
use crate::settings::Settings;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  softefa run -- mpirun -n 4 ./app
  softefa run --faults chaos --seed 7 --check -- ./app
  softefa run --replay softefa-3f2a91c0.replay -- ./app

The exit status is the program's. If it did not start, the status is 127 (not found), 126 (not
executable), 125 (a bad setting) or 2 (a bad flag).")]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Take the settings and faults of a file that `softefa hunt` saved
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// Record every operation of the job, in the Chrome trace format that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
}

/// The statuses of failure are those of env(1).
pub fn run(args: Args) -> ExitCode {
    let fail = |status: u8, error: Error| {
        output::note(error);
        ExitCode::from(status)
    };
    let cannot_start = |error: Error| fail(if error.errno == libc::ENOENT { 127 } else { 126 }, error);
    if let Err(error) = launch::find_program(&args.program[0]) {
        return cannot_start(error);
    }
    let (mut command, trace, expected, job) = match prepare(&args) {
        Ok(prepared) => prepared,
        Err(error) => return fail(125, error),
    };
    let status = match (&trace, expected) {
        (None, None) => {
            // The program takes this process, so another has to see it end. Without one, only the note is lost.
            let _ = process::leave_watcher(|| JobTraffic::count(&job), await_traffic);
            Err(command.exec())
        }
        (_, expected) => {
            let traffic = JobTraffic::count(&job);
            attend(command).inspect(|status| {
                trace.iter().for_each(|path| trace::finish(path).unwrap_or_else(output::note));
                expected.iter().filter(|_| status.success()).for_each(Expected::note_if_missed);
                traffic.iter().for_each(note_if_none);
            })
        }
    };
    match status.context(format_args!("cannot run {:?}", args.program[0])) {
        Ok(status) => match status.signal() {
            Some(signal) => process::die_of(signal),
            None => ExitCode::from(status.code().unwrap_or(1) as u8),
        },
        Err(error) => cannot_start(error),
    }
}

fn prepare(args: &Args) -> Result<(Command, Option<PathBuf>, Option<Expected>, String)> {
    let (mut inherited, mut choices) = (Settings::from_env()?, Vec::new());
    if let Some(path) = args.replay.clone().or(inherited.replay.take()) {
        let replay = Replay::read(&path)?;
        choices = replay.choices;
        for (name, value) in replay.settings {
            inherited.set(&name, &value).map_err(|takes| err!(libc::EINVAL, "{path:?}: {name} {takes}"))?;
        }
        ensure!(
            path.is_file(),
            libc::EINVAL,
            "every rank reads the replay file, so {path:?} has to be a regular file"
        );
        // Ranks may start in another directory.
        inherited.replay = Some(std::path::absolute(&path).context("cannot find the replay file")?);
    }
    let mut settings = args.options.override_in(inherited)?;
    let launcher = Launcher::new(&settings)?;
    let trace = args.trace.as_deref().map(trace::start).transpose()?;
    settings.trace = trace.clone().or(settings.trace);
    if settings.seed.is_none() && launch::faults(&settings)?.is_random() {
        let seed = *settings.seed.insert(sys::random() % 1_000_000);
        output::note(format_args!("to replay these faults, add --seed {seed}"));
    }
    settings.job = launch::job_name(&settings, &args.program[0]);
    let expected = Expected::watch(choices, &mut settings)?;
    Ok((launcher.command(&settings, &args.program), trace, expected, settings.job))
}

fn await_traffic(program_ended: BorrowedFd, traffic: JobTraffic) {
    let mut either = [program_ended, traffic.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let _ = rustix::io::retry_on_intr(|| poll(&mut either, None));
    note_if_none(&traffic);
}

fn note_if_none(traffic: &JobTraffic) {
    if !traffic.has_any() {
        output::note(
            "nothing went through softefa on this host; if something should have, try `softefa doctor`",
        );
    }
}

/// Waits for the program, and hands it the signals that are sent to us.
fn attend(command: Command) -> std::io::Result<ExitStatus> {
    use Signal as S;
    let signals = Signals::catch(&[S::HUP, S::INT, S::QUIT, S::TERM, S::USR1, S::USR2, S::ALARM, S::ABORT])?;
    let mut child = signals.spawn(command)?;
    loop {
        let caught = signals.next()?;
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // The terminal has sent a typed signal to the program too, and to mpirun a second Ctrl-C means "do
        // not clean up".
        if caught.signal != Signal::CHILD && !caught.typed {
            let _ = rustix::process::kill_process(Pid::from_child(&child), caught.signal);
        }
    }
}
