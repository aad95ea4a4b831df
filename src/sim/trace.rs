//! The trace of a job's operations, in the Chrome trace format.
//!
//! Every process appends whole lines to one file, unbuffered, so a crash loses nothing. The format
//! allows the array to be left open.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::Path;

use rustix::fs::{FlockOperation, flock};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use crate::error::{Context, Result};
use crate::logging::error_once;
use crate::os::sys::uncancellable;

/// One moment in an operation's life.
pub struct TraceEvent<'a> {
    /// 'b' at the post, 'n' in between, and 'e' at the completion.
    pub phase: char,
    pub category: &'a str,
    pub name: &'a str,
    pub qpn: u16,
    /// The same for all the events of one operation.
    pub id: String,
    pub args: Value,
}

pub struct TraceFile {
    file: File,
    pid: u32,
}

/// Refuses a file that holds anything but a trace, open or finished, so that a slip of the hand loses nothing.
pub fn check_trace_file(path: &Path) -> io::Result<()> {
    const STARTS: [&[u8]; 2] = [b"[\n{\"ph\":", b"[\n]\n"];
    if !path.is_file() {
        return Ok(());
    }
    let mut start = Vec::new();
    File::open(path)?.take(STARTS[0].len() as u64).read_to_end(&mut start)?;
    let is_trace = STARTS.iter().any(|whole| whole.starts_with(&start));
    is_trace
        .then_some(())
        .ok_or_else(|| io::Error::other("it is neither a trace nor empty, so it is left as it is"))
}

impl TraceFile {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            check_trace_file(path)?;
            let mut file = OpenOptions::new().append(true).create(true).open(path)?;
            rustix::io::retry_on_intr(|| flock(&file, FlockOperation::LockExclusive))?;
            if file.metadata()?.len() == 0 {
                file.write_all(b"[\n")?;
            }
            flock(&file, FlockOperation::Unlock)?;
            let (trace, name) = (Self { file, pid: std::process::id() }, std::fs::read("/proc/self/comm")?);
            let args = json!({"name": String::from_utf8_lossy(name.trim_ascii())});
            trace
                .append(json!({"ph": "M", "name": "process_name", "pid": trace.pid, "args": args}))
                .map(|()| trace)
        };
        open().context(format_args!("FI_SOFTEFA_TRACE={path:?}"))
    }

    pub fn write(&self, TraceEvent { phase, category, name, qpn, id, args }: TraceEvent) {
        let now = clock_gettime(ClockId::Monotonic);
        let micros = (now.tv_sec * 1_000_000_000 + now.tv_nsec) as f64 / 1e3;
        let event = json!({
            "ph": phase, "cat": category, "name": name, "id2": {"local": id},
            "pid": self.pid, "tid": qpn, "ts": micros, "args": args,
        });
        if let Err(error) = self.append(event) {
            error_once!("the trace is incomplete: {error}");
        }
    }

    fn append(&self, event: Value) -> io::Result<()> {
        uncancellable(|| (&self.file).write_all(format!("{event},\n").as_bytes()))
    }
}
