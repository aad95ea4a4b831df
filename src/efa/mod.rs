//! The driver: verbs objects over the adapter, for the provider and for the C API.

#[allow(unsafe_code)]
mod capi;
mod device;
mod pd;
mod qp;
mod qp_state;

pub use device::{Context, Devices};
pub use pd::{Ah, Mr, Pd};
pub use qp::{Qp, QpAttr};
pub use qp_state::QpState;

pub use crate::sim::{
    Access, Addr, Engine, Events, Gid, Listener, Message, Op, QpConfig, QpType, Quota, Remote, Route, SendWr,
    Sgl, Sink, Status, Stream, Wc, WcKind, WrFlags, limits,
};
