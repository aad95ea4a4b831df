//! softefa: a software Elastic Fabric Adapter.
//!
//! Programs reach it through libfabric, which loads this library as a provider, or through the
//! C API in `include/softefa.h`. It has no Rust API.
//!
//! Imports point down only: the fronts `provider` (libfabric), `capi` and `cli` (the command), then `efa`
//! (the driver), then `sim` (the adapter and its links), and under them `os`, `fifo`, `settings`, `logging` and `error`.

#[macro_use]
mod error;

#[allow(unsafe_code)]
mod capi;
#[doc(hidden)]
pub mod cli;
mod efa;
mod fifo;
mod logging;
mod os;
mod provider;
mod settings;
mod sim;

#[cfg(fuzzing)]
pub use sim::fuzz;
