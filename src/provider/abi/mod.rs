//! The part of libfabric's ABI that we use, the same from 1.17 to 2.6, under its C names.
//!
//! A test compares every constant and offset with the installed headers. C enums are integers here.

#![allow(non_camel_case_types)]

/// Each group says the first version whose headers define it.
macro_rules! constants {
    ($(since $major:literal, $minor:literal: $type:ty { $($name:ident = $value:expr,)+ })+) => {
        $($(pub const $name: $type = $value;)+)+

        #[cfg(test)]
        pub const CONSTANTS: &[(u32, &str, i64)] = &[$($((version($major, $minor), stringify!($name), $name as i64),)+)+];
    };
}

macro_rules! structs {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty,)+ })+) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Default)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)+ }
        )+

        /// Struct, field, offset and size.
        #[cfg(test)]
        pub const FIELDS: &[(&str, &str, usize, usize)] =
            &[$($((stringify!($name), stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)+)+];
    };
}

mod constants;
mod structs;
#[cfg(test)]
mod tests;

pub use constants::*;
pub use structs::*;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
