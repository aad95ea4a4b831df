//! The link between hosts: reliable, unordered delivery over UDP.
//!
//! A *flow* carries one route's pieces as numbered frames. Its [`Outflow`](outflow::Outflow) sends
//! each until it has a verdict, and its [`Inflow`](inflow::Inflow) executes each once, on arrival.
//! [`Transport`] holds a queue pair's flows. It does no I/O and takes the time as an argument;
//! [`Port`] joins it to a socket and a clock. The format is in `docs/wire.md`.

mod congestion;
mod inflow;
mod line;
#[cfg(any(test, fuzzing))]
pub mod model;
mod network;
mod outbox;
mod outflow;
mod port;
mod seal;
#[cfg(test)]
mod tests;
mod transport;
mod wire;

pub use network::Network;
pub use outbox::Room;
pub use outflow::Settled;
pub use port::{Executor, Port};
pub use transport::Transport;

use super::assembly::Recipient;
use super::piece::{Origin, Part, Piece};
use super::{Addr, Status, Stream};
use crate::os::View;

/// The initiator's memory. The link keeps no copy, and asks again for what it sends again.
pub trait Buffers {
    fn fetch(&mut self, part: Part, room: Room) -> Status;
    /// Stores what a read brought.
    fn place(&mut self, part: Part, data: View) -> Status;
}

/// The queue pair that pieces arrive at.
pub trait Target: Recipient {
    fn addr(&self) -> Addr;
    fn opened(&mut self, from: &Origin);
    fn closed(&mut self, stream: Stream);
    /// A write or a probe. Each comes once.
    fn write(&mut self, from: &Origin, piece: &Piece, data: View) -> Status;
    /// A read comes `again` if its answer was lost.
    fn read(&mut self, from: &Origin, piece: &Piece, room: Room, again: bool) -> Status;
    fn manage(&mut self, request: &[u8; wire::MAD_SIZE]) -> Option<[u8; wire::MAD_SIZE]>;
}
