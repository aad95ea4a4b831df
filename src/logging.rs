//! Where `log` output goes.
//!
//! `error!` is for what the user must see, and always reaches standard error. The other levels
//! follow `FI_LOG_LEVEL`: `warn` for failed calls, `info` once for each object, `debug` for more.

use std::io::Write;
use std::sync::OnceLock;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::os::sys::uncancellable;

static FORWARD: OnceLock<fn(&Record)> = OnceLock::new();

struct Logger;

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        match FORWARD.get() {
            Some(forward) if record.level() != Level::Error => uncancellable(|| forward(record)),
            _ => print(record.args()),
        }
    }

    fn flush(&self) {}
}

/// One write, so that the lines of several processes do not mix.
pub fn print(text: impl std::fmt::Display) {
    let _ = uncancellable(|| std::io::stderr().write_all(format!("softefa: {text}\n").as_bytes()));
}

pub fn init() {
    if log::set_logger(&Logger).is_err() {
        return;
    }
    let level = std::env::var("FI_LOG_LEVEL").unwrap_or_default();
    // In libfabric's scale, trace lies between warn and info.
    log::set_max_level(match level.trim().to_ascii_lowercase().as_str() {
        "warn" | "trace" => LevelFilter::Warn,
        "info" => LevelFilter::Info,
        "debug" => LevelFilter::Debug,
        _ => LevelFilter::Error,
    });
}

/// Hands all but errors to the host program's logger from now on.
pub fn forward_to(logger: fn(&Record)) {
    init();
    let _ = FORWARD.set(logger);
}

/// As `log::error!`, but only the first time that this place is reached.
macro_rules! error_once {
    ($($text:tt)+) => {{
        static SAID: std::sync::Once = std::sync::Once::new();
        SAID.call_once(|| log::error!($($text)+));
    }};
}
pub(crate) use error_once;
