//! The adapter: it executes work requests, checks keys and counts, over links to other adapters.
//!
//! Each queue pair is an [`Engine`]: a requester that turns work requests into pieces, a responder
//! that executes peers' pieces, and the links that carry them. The program runs the engine while
//! it polls, and the service thread runs it otherwise.

mod addr;
mod assembly;
mod counters;
mod device;
mod engine;
mod faults;
mod host;
mod lane;
pub mod mad;
mod misuse;
mod pd;
mod piece;
mod qp;
mod requester;
mod responder;
mod roster;
mod service;
mod sgl;
mod status;
mod timeline;
mod udp;
mod work;

pub use addr::{Addr, Gid};
pub use device::{Device, Quota, limits};
pub use engine::Engine;
pub use faults::{Chaos, Condition, Faults, Watch};
pub use host::{Resource, state_name};
pub use misuse::Misuse;
pub use pd::{Access, Pd, Pin, Region};
pub use qp::{Listener, Qp, QpConfig};
pub use requester::Route;
pub use roster::{PeerTrace, QpTrace, User};
pub use sgl::Sgl;
pub use status::Status;
pub use timeline::Timeline;
#[cfg(fuzzing)]
pub use udp::model::fuzz;
pub use work::*;
