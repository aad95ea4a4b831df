//! The trace of a job's operations, in the Chrome trace format.
//!
//! Every process appends whole lines to one file, unbuffered, so a crash loses nothing. The format
//! allows the array to be left open.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::sync::Arc;

use rustix::fs::{FlockOperation, flock};
use rustix::time::{ClockId, clock_gettime};

use crate::error::{Context, Result};
use crate::logging::error_once;
use crate::settings::Settings;

pub struct Timeline {
    file: File,
    pid: u32,
}

impl Timeline {
    pub(super) fn from_settings(settings: &Settings) -> Result<Option<Arc<Self>>> {
        let Some(path) = &settings.trace else { return Ok(None) };
        let open = || {
            let mut file = OpenOptions::new().append(true).create(true).open(path)?;
            rustix::io::retry_on_intr(|| flock(&file, FlockOperation::LockExclusive))?;
            if file.metadata()?.len() == 0 {
                file.write_all(b"[\n")?;
            }
            flock(&file, FlockOperation::Unlock)?;
            let (pid, name) = (std::process::id(), std::fs::read("/proc/self/comm")?);
            // The name is outside text, so only what needs no escape is kept.
            let plain = |byte: &u8| {
                if byte.is_ascii_graphic() && !b"\"\\".contains(byte) { char::from(*byte) } else { '_' }
            };
            let name: String = name.trim_ascii().iter().map(plain).collect();
            file.write_all(format!("{{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":{pid},\"args\":{{\"name\":\"{name}\"}}}},\n").as_bytes())?;
            Ok::<_, std::io::Error>(Some(Arc::new(Self { file, pid })))
        };
        open().context(format_args!("FI_SOFTEFA_TRACE={path:?}"))
    }

    /// `phase` is 'b' at an operation's post, 'n' in between and 'e' at its completion, all under
    /// one `id`. The texts are our own and need no escaping, and `args` are JSON members.
    pub fn event(&self, phase: char, category: &str, name: &str, qpn: u16, id: &str, args: &str) {
        let (now, pid) = (clock_gettime(ClockId::Monotonic), self.pid);
        let micros = now.tv_sec as f64 * 1e6 + now.tv_nsec as f64 / 1e3;
        let line = format!(
            "{{\"ph\":\"{phase}\",\"cat\":\"{category}\",\"name\":\"{name}\",\"id2\":{{\"local\":\"{id}\"}},\
             \"pid\":{pid},\"tid\":{qpn},\"ts\":{micros:.3},\"args\":{{{args}}}}},\n"
        );
        if let Err(error) = (&self.file).write_all(line.as_bytes()) {
            error_once!("the trace is incomplete: {error}");
        }
    }
}
