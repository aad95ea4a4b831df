//! The driver: verbs objects over the adapter, for the provider and for the C API.

#[allow(unsafe_code)]
mod capi;
mod device;
pub mod mad;
mod pd;
mod qp;
mod qp_state;
mod verbs;

pub use device::{Context, Devices};
pub use pd::{Ah, Mr, Pd};
pub use qp::{Qp, QpAttr};

pub use crate::sim::{
    Access, Addr, Chaos, Condition, Device, Engine, Events, Faults, Gid, Landing, Listener, Message, Misuse,
    Op, PeerTrace, QpConfig, QpState, QpTrace, QpType, Quota, Remote, Route, SendWr, Sgl, Sink, Status,
    Stream, User, Wc, WcKind, WrFlags, limits, state_name,
};
