//! Queue pairs. Each has a requester, which starts work requests and completes them, and a responder, which
//! executes what peers ask. The program runs both while it polls, and the service thread runs them otherwise.

mod attention;
#[cfg(test)]
mod conformance;
mod events;
#[cfg(test)]
mod models;
mod qp;
mod requester;
mod responder;
mod service;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

pub use events::Events;
pub use qp::{Listener, Posting, Qp};
#[cfg(test)]
pub use service::by_hand::ServiceByHand;

use crate::os::biased;
use crate::os::sync;
