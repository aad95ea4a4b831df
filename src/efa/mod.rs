//! The driver, and the only way to the adapter from a front: the provider, verbs, the C API or the command.
//!
//! Every front uses the same `Context`, `Pd`, `Mr`, `Ah`, `Cq` and `Qp`. A `Cq` or a `Qp` belongs to one thread at
//! a time. `shared` puts them behind locks, for a front whose objects any thread may use.

mod context;
mod cq;
pub mod gpu;
pub mod mad;
mod notify;
mod pd;
mod pinning;
mod qp;
mod qp_state;
mod sample;
pub mod shared;
#[cfg(test)]
pub mod testing;
mod var;
mod yielding;

pub use context::{Context, Devices};
pub use cq::Cq;
pub use notify::{Channel, Notifier, Owner};
pub use pd::{Ah, Mr, Pd};
pub use pinning::PinnedPages;
pub use qp::{Caps, Notifiers, Qp, SendQueue, Slot};
pub use qp_state::QpAttr;
pub use sample::Sample;
pub use var::{Doorbells, MAX_VAR, Var};
pub use yielding::Yielding;

// Plain values, which hold nothing of the adapter, and the trait through which a poll hands them to a front.
pub use crate::sim::{
    Access, Addr, Chaos, Choice, FastSink, Faults, Gid, JobTraffic, Kinds, LONG_HOLD, MAX_LARGE_SEND,
    MAX_PACKET, MAX_QPN, Message, Misuse, Op, PeerTrace, Placement, Posted, Profile, QpConfig, QpState,
    QpTrace, QpType, RNR_FOREVER, Remote, Replay, Route, SendWr, Sgl, Sink, Status, Stream, Taken,
    TraceEvent, UD_PREFIX, User, Wc, WcKind, WrFlags, WriteCheck, check_trace_file, findings,
};
