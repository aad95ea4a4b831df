//! libfabric's entry points.
//!
//! Every one runs under `guard`, and trusts its caller for what libfabric's manual requires: that
//! a non-NULL pointer points at what its type says, and that buffers are left be until their
//! operation completes. "The caller's pointers" in a safety note means just that.

/// `table!(NAME: c_struct { slot: function, ... })`. Slots left out give `-FI_ENOSYS`, since most
/// of libfabric's inline calls do not test for NULL.
macro_rules! table {
    ($name:ident: $type:ident { $($slot:ident: $function:expr),* $(,)? }) => {
        static $name: $crate::provider::ffi::object::Shared<$type> = $crate::provider::ffi::object::Shared({
            use $crate::provider::abi::structs::Entry;
            const SLOTS: usize = size_of::<$type>() / size_of::<Entry>();
            // SAFETY: a table is a size and function addresses, all of one word.
            let mut table = unsafe { std::mem::transmute::<[Entry; SLOTS], $type>([$crate::provider::ffi::object::unsupported as Entry; SLOTS]) };
            table.size = size_of::<$type>();
            $(table.$slot = $function as Entry;)*
            table
        });
    };
}

/// Declares the C object around a Rust type, with its `fi_ops`. It closes by `Object::close`.
macro_rules! object {
    ($type:ty: $fid:ident, $class:ident { $($slot:ident: $function:expr),* $(,)? }) => {
        impl super::object::Class for $type {
            type Fid = $fid;

            #[inline(always)]
            fn fid(context: *mut std::ffi::c_void) -> $crate::provider::abi::structs::fid {
                use $crate::provider::abi::structs::{fi_ops, fid};
                table!(OPS: fi_ops { close: super::object::close::<$type>, tostr: std::ptr::null::<()>(), $($slot: $function),* });
                fid { fclass: $class, context, ops: &OPS.0 }
            }
        }
    };
}

mod args;
mod atomic;
mod av;
mod cntr;
mod core;
mod cq;
mod domain;
mod ep;
mod ep_open;
mod eq;
mod fabric;
mod getinfo;
mod info;
mod load;
mod mr;
mod msg;
mod nic;
mod object;
mod opened;
mod poll;
mod rma;
mod wait;
