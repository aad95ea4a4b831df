//! The program's call stacks, without softefa's own frames.

mod names;
mod site;
mod threads;
mod unwind;

pub use site::CallSite;
pub use threads::of_threads;
