//! Hints for the compiler.

/// Has the branch that calls it laid out of the way, so that the other takes no jump. From Rust 1.95 on, `std::hint` has it.
#[cold]
#[inline(never)]
pub fn cold_path() {}
