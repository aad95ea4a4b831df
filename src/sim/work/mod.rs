//! The plain values that go into a queue pair and come out of it.

mod addr;
mod completion;
mod request;
mod sgl;
mod status;

pub use addr::{Addr, Gid};
pub use completion::{FastSink, Message, Placement, Sink, Stream, Wc, WcKind};
pub use request::{
    Access, Delivery, MAX_LARGE_SEND, MAX_PACKET, MAX_SEND_HEADER, Op, QpConfig, QpState, QpType,
    RNR_FOREVER, Remote, Route, SendWr, Taken, UD_PREFIX, WrFlags, WriteCheck,
};
pub use sgl::Sgl;
pub use status::Status;
