//! The simulated adapter: it executes work requests, checks keys and counts, over links to other adapters.
//!
//! From the top down: `adapter` runs queue pairs, `mad` answers management datagrams, `device` holds what a
//! device's queue pairs share, and `link` carries their traffic. Under those are `faults`, `keys`, `host`, and the
//! plain values of `work`.

mod adapter;
mod choice;
mod device;
mod faults;
pub mod findings;
mod host;
mod keys;
mod link;
pub mod mad;
mod misuse;
mod posted;
mod trace;
mod work;

pub use adapter::{Events, Listener, Posting, Qp};
#[cfg(test)]
pub use adapter::{ServiceByHand, testing::new_host};
pub use choice::{Choice, Kinds, LONG_HOLD};
pub use device::{Device, Quota};
pub use faults::{Chaos, Condition, Faults, Replay, Watch};
pub use host::{
    HostId, JobTraffic, MAX_QPN, PeerTrace, Profile, QpTrace, Resource, User, counter_names, device_counter,
};
pub use keys::{Pd, Region};
#[cfg(fuzzing)]
pub use link::fuzz;
pub use misuse::Misuse;
pub use posted::Posted;
pub use trace::{TraceEvent, check_trace_file};
pub use work::{
    Access, Addr, Delivery, FastSink, Gid, MAX_LARGE_SEND, MAX_PACKET, Message, Op, Placement, QpConfig,
    QpState, QpType, RNR_FOREVER, Remote, Route, SendWr, Sgl, Sink, Status, Stream, Taken, UD_PREFIX, Wc,
    WcKind, WrFlags, WriteCheck,
};
