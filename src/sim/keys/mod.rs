//! Which keys open which memory: for this process's own adapter, and for the peers on its host that
//! reach into that memory themselves.

#[cfg(test)]
mod models;
mod pd;
mod peer;
mod region;
mod slot;
mod table;

use crate::os::sync;
pub use pd::{KeyCache, Pd, Pins};
pub use peer::{Checked, CopyError, PeerProcess, RemoteQp};
pub use region::{Pin, Region};
pub use table::{KeyTable, QpEntry, Scope, wait_for_copies};
