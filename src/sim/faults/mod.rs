//! Faults: what is asked for, and how the adapter brings it about.

mod active;
mod dice;
mod explorer;
mod injector;
mod replay;
mod spec;

pub use active::{ActiveFaults, Condition, Watch};
pub use injector::{FaultScript, Injector, OpIndex};
pub use replay::Replay;
pub use spec::{Chaos, Faults};
