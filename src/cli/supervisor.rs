//! Runs programs under a time limit, and leaves none of their descendants behind.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::error::{Context, Result};
use crate::os::process::{Signals, die_of};
use crate::os::thread::Family;

/// How long a launcher has, after SIGTERM, to remove its files and end its ranks on other hosts.
const GRACE: Duration = Duration::from_secs(2);
/// The longest that `step` waits.
const STEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// A longer line is handed over in chunks.
const LONGEST_LINE: usize = 4096;

/// A program, in a process group of its own.
pub struct Run {
    pid: Pid,
    pub status: Option<ExitStatus>,
    /// Its standard output and error, for the caller to take.
    pub lines: VecDeque<String>,
    pipe: Option<PipeReader>,
    unfinished: Vec<u8>,
}

impl Run {
    /// Returns whether there may be more at once.
    fn read(&mut self) -> bool {
        let mut buffer = [0; 1 << 16];
        let count = match self.pipe.as_mut().map(|pipe| pipe.read(&mut buffer)) {
            Some(Ok(count @ 1..)) => count,
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => return false,
            _ => {
                self.pipe = None;
                return false;
            }
        };
        for chunk in buffer[..count].split_inclusive(|byte| *byte == b'\n') {
            self.unfinished.extend(chunk);
            if chunk.ends_with(b"\n") || self.unfinished.len() >= LONGEST_LINE {
                self.end_line();
            }
        }
        true
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.unfinished);
        if !line.is_empty() {
            self.lines.push_back(String::from_utf8_lossy(&line).trim_end().into());
        }
    }
}

/// After a signal, `step` fails so that its callers clean up, and the drop then ends the process.
pub struct Supervisor {
    pub runs: Vec<Run>,
    signals: Signals,
    interrupted: Option<Signal>,
    /// Children that are not ours to end, such as those of a shell that became this process.
    spared: Vec<Pid>,
}

impl Supervisor {
    pub fn new() -> Result<Self> {
        // Orphans become our children, whichever group or session they have moved to.
        process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphans")?;
        let signals = Signals::catch(&[Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM])
            .context("cannot catch signals")?;
        Ok(Self { runs: Vec::new(), signals, interrupted: None, spared: children() })
    }

    /// Starts a program, and adds it to `runs`.
    pub fn start(&mut self, mut command: Command) -> Result<()> {
        let doing = format!("cannot run {:?}", command.get_program());
        let (pipe, writer) = io::pipe().context(&doing)?;
        rustix::io::ioctl_fionbio(&pipe, true).context(&doing)?;
        command
            .stdin(Stdio::null())
            .stdout(writer.try_clone().context(&doing)?)
            .stderr(writer)
            .process_group(0);
        let pid = Pid::from_child(&self.signals.spawn(command).context(&doing)?);
        self.runs.push(Run {
            pid,
            status: None,
            lines: VecDeque::new(),
            pipe: Some(pipe),
            unfinished: vec![],
        });
        Ok(())
    }

    /// Waits a moment for output or an exit.
    pub fn step(&mut self) -> Result<()> {
        self.collect();
        ensure!(self.interrupted.is_none(), libc::EINTR, "interrupted");
        Ok(())
    }

    fn collect(&mut self) {
        let pipes = self.runs.iter().filter_map(|run| run.pipe.as_ref());
        let mut fds = vec![PollFd::new(&self.signals, PollFlags::IN)];
        fds.extend(pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        let _ = poll(&mut fds, Some(&STEP));
        if !fds[0].revents().is_empty()
            && let Ok(caught) = self.signals.next()
            && caught.signal != Signal::CHILD
        {
            self.interrupted = Some(caught.signal);
        }
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            self.spared.retain(|spared| *spared != pid);
            if let Some(run) = self.runs.iter_mut().find(|run| run.pid == pid && run.status.is_none()) {
                run.status = Some(ExitStatus::from_raw(status.as_raw()));
            }
        }
        for run in &mut self.runs {
            run.read();
        }
    }

    /// Ends every run with all its descendants, and hands the runs over with the rest of their output.
    pub fn finish(&mut self) -> Vec<Run> {
        let groups: Vec<_> = self.runs.iter().filter(|run| run.status.is_none()).map(|run| run.pid).collect();
        for group in &groups {
            let _ = process::kill_process_group(*group, Signal::TERM);
        }
        // A launcher may outlive the script that started it.
        let (asked, lives) = (Instant::now(), |group: &Pid| process::test_kill_process_group(*group).is_ok());
        while groups.iter().any(lives) && asked.elapsed() < GRACE {
            self.collect();
        }
        // Only children are killed, since no other PID is sure not to have been reused. Each round
        // makes the next generation ours.
        loop {
            let mut doomed = children();
            doomed.retain(|pid| {
                !self.spared.contains(pid) && process::kill_process(*pid, Signal::KILL).is_ok()
            });
            if doomed.is_empty() {
                break;
            }
            for pid in doomed {
                let _ = process::waitpid(Some(pid), WaitOptions::empty());
            }
        }
        for run in &mut self.runs {
            while run.read() {}
            run.end_line();
        }
        std::mem::take(&mut self.runs)
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.finish();
        if let Some(signal) = self.interrupted {
            die_of(signal.as_raw());
        }
    }
}

fn children() -> Vec<Pid> {
    Family::now().children(std::process::id()).filter_map(|pid| Pid::from_raw(pid as i32)).collect()
}

/// Such as "exited with status 1".
pub fn describe(status: ExitStatus) -> String {
    match status.signal() {
        Some(signal) => {
            format!("was killed by signal {signal} ({})", crate::os::process::signal_name(signal))
        }
        None => format!("exited with status {}", status.code().unwrap_or_default()),
    }
}
