//! The link between hosts: reliable, unordered delivery over UDP.
//!
//! A *flow* carries fragments from one queue pair to another, as numbered frames. Its
//! [`Outflow`](outflow::Outflow) sends each until an ack brings its status, and its
//! [`Inflow`](inflow::Inflow) executes each once, on arrival. [`Transport`] holds a queue pair's flows. It
//! does no I/O and takes the time as an argument; [`Port`] joins it to a socket and a clock. The format is in
//! `docs/wire.md`.

mod congestion;
mod executor;
mod inflow;
#[cfg(any(test, fuzzing))]
pub mod model;
mod network;
mod outbox;
mod outflow;
mod port;
mod receiver;
mod seal;
mod sender;
#[cfg(test)]
mod tests;
mod transport;
mod wire;

pub use network::Network;
pub use port::Port;
