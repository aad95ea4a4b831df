//! softefa: a software Elastic Fabric Adapter.
//!
//! Programs reach it through libfabric, which loads this library as a provider, through the
//! C API in `include/softefa.h`, or through the libibverbs that `softefa run --verbs` preloads. It has no Rust API.
//!
//! Imports point down only: the fronts `provider` (libfabric), `verbs`, `cuda`, `capi` and `cli` (the command), then `efa`
//! (the driver), then `sim` (the adapter and its links), and under them `os`, `fifo`, `settings`,
//! `instance`, `logging` and `error`.

#[macro_use]
mod error;

#[allow(unsafe_code)]
mod capi;
#[doc(hidden)]
pub mod cli;
mod cuda;
mod efa;
mod fifo;
mod instance;
mod logging;
mod os;
mod provider;
mod settings;
mod sim;
mod verbs;

#[cfg(fuzzing)]
pub use sim::fuzz;
