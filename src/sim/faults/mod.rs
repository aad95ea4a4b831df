//! Faults: what is asked for, and how the adapter brings it about.

mod injector;
mod live;
mod spec;

pub(super) use injector::{Injector, Place, Script};
pub(super) use live::Live;
use live::Plan;
pub use live::{Condition, Watch};
pub use spec::{Chaos, Faults};
