//! The links between queue pairs: shared memory on one host, and UDP between hosts.
//!
//! The adapter sees one interface. `Ports` is where a queue pair is reached, by either link, and hands what
//! arrives to a `Responder`. `Link` is its connection to one peer, which takes fragments and gives outcomes.

mod connection;
mod fabric;
mod fragment;
mod interface;
mod poller;
mod ports;
mod reassembly;
mod shm;
mod udp;

pub use connection::{Link, Sent, Started};
pub use fabric::Fabric;
pub use fragment::{Fragment, FragmentFlags, Origin, Outcome, Payload, Request, WqeRange};
pub use interface::{Buffers, FastRecipient, Moment, Pinned, Recipient, Responder, Room};
pub use ports::{News, Ports};
pub use shm::NextSend;
#[cfg(fuzzing)]
pub use udp::model::fuzz;
