//! Declaring another library's structs and constants, so that a test can hold them against its headers.

/// The address of an `extern "C"` function, or of a table of them.
pub type Entry = *const ();

/// An array that holds a C string.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text<const N: usize>([u8; N]);

impl<const N: usize> From<&str> for Text<N> {
    /// It is cut to fit.
    fn from(text: &str) -> Self {
        Self(std::array::from_fn(|at| text.as_bytes().get(at).copied().filter(|_| at + 1 < N).unwrap_or(0)))
    }
}

impl<const N: usize> Default for Text<N> {
    fn default() -> Self {
        "".into()
    }
}

macro_rules! c_structs {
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
pub(crate) use c_structs;

macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr,)+ })+) => {
        $($(pub const $name: $type = $value;)+)+

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)+)+];
    };
}
pub(crate) use c_constants;

#[cfg(test)]
pub fn compiles(source: &str, headers: Option<std::ffi::OsString>) -> bool {
    use std::process::{Command, Stdio};
    let mut cc = Command::new("cc")
        .args(["-w", "-fsyntax-only", "-xc", "-"])
        .envs(headers.map(|path| ("CPATH", path)))
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    std::io::Write::write_all(&mut cc.stdin.take().unwrap(), source.as_bytes()).unwrap();
    cc.wait().unwrap().success()
}
