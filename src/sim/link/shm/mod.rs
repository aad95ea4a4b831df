//! The link between processes on one host.
//!
//! Sends go through a lane: a ring in shared memory, one for each direction of each pair. RDMA is
//! one-sided: the initiator checks the target's key table and copies by cross-memory attach. Where the
//! system refuses that, RDMA goes through the lane too, and the target carries it out.

mod batch;
mod burst;
mod claims;
mod consumer;
mod descriptors;
mod distance;
mod lane;
mod local;
#[cfg(test)]
mod models;
mod next_send;
mod offer;
mod one_sided;
mod port;
mod producer;
mod ring;
mod shared_copy;
mod socket;
#[cfg(test)]
mod tests;
mod tuning;

pub use next_send::NextSend;
pub use one_sided::OneSided;
pub use port::Port;
pub use producer::Producer;
pub use socket::Socket;

use crate::os::sync;
