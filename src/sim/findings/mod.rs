//! What a process tells `softefa hunt`, by a way that the program cannot capture or close.

mod log;
mod watch;

pub use log::{Entry, Event, failed, is_on, stack, write};
pub use watch::{Watched, start, watch};
