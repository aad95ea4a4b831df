//! The driver's `Qp` and `Cq` behind locks: any thread may use them, and they work while the program is not
//! polling.
//!
//! Locks are taken in this order: a queue pair's `state`, the adapter's, its `Completions`, a CQ, and then the
//! dispatcher or the worker. The service thread comes in at the adapter's, so whatever a completion does to a
//! queue pair's state is noted in a flag, and done by the next to take that state.

mod background;
mod completions;
mod cq;
mod events;
mod qp;
mod states;
mod worker;

pub use background::Background;
pub use cq::{Completion, Opcode, SharedCq};
pub use events::{Event, EventKind, Subject};
pub use qp::SharedQp;
pub use states::Request;
