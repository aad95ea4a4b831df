//! The part of libfabric's ABI that we use, the same from 1.17 to 2.6, under its C names.
//!
//! A test compares every constant and offset with the installed headers. C enums are integers here.

#![allow(non_camel_case_types)]

pub mod constants;
pub mod structs;
#[cfg(test)]
mod tests;
