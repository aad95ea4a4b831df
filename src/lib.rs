//! softefa: a software Elastic Fabric Adapter.
//!
//! Programs reach it through libfabric, which loads this library as a provider, or through the
//! C API in `include/softefa.h`. It has no Rust API.
//!
//! Imports point down only: `provider` (libfabric's objects) and `cli` (the command), `efa` (the
//! driver), `sim` (the adapter and its links), and under them `os`, `settings`, `logging` and `error`.

#[macro_use]
mod error;

#[doc(hidden)]
pub mod cli;
mod efa;
mod logging;
mod os;
mod provider;
mod settings;
mod sim;

#[cfg(fuzzing)]
pub use sim::fuzz;
