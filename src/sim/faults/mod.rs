//! Faults: what is asked for, and how the adapter brings it about.

mod active;
mod injector;
mod spec;

pub use active::{ActiveFaults, Condition, Watch};
pub use injector::{FaultScript, Injector, OpIndex};
pub use spec::{Chaos, Faults};
