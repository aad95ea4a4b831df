//! A simulated host: its identity, its kind of device, and the table that its processes share.

mod counters;
mod id;
mod job;
mod profile;
mod qp_table;
mod table;

pub use counters::{Admin, Counter, Counters, counter_names, device_counter};
pub use id::HostId;
pub use job::JobTraffic;
pub use profile::{MAX_QPN, Profile};
pub use qp_table::{PeerTrace, QpRecord, QpTable, QpTrace, User};
pub use table::{Resource, SharedText, Table, TableMap};
