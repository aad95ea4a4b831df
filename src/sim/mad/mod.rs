//! Management datagrams (MADs), in InfiniBand's layout, and the agents that answer them.
//!
//! EFA has no subnet, so this one is softefa's own: each host has a switch with its devices on it.

pub mod administrator;
mod agent;
mod field;
pub mod layout;
mod node;
mod packet;
mod subnet;

pub use agent::answer;
pub use field::Reading;
pub use node::{GID_PREFIX, SWITCH_LID, guid_of};
pub use packet::{MAX_HOPS, Mad};
pub use subnet::{Address, Subnet};

#[cfg(test)]
mod tests;
