//! The entry points. Each trusts its caller for what CUDA's manual requires: that pointers to host memory are valid.

mod call;
mod device;
mod gdr;
mod memory;
mod runtime;
mod stream;
mod virtual_memory;

use std::ffi::{CStr, c_char};

use crate::os::abi::Entry;

/// For the shims alone. These functions are not exported under their own names, lest they hide a real CUDA's.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softefa_cuda_function(name: *const c_char) -> Entry {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    let tables = [
        device::FUNCTIONS,
        memory::FUNCTIONS,
        virtual_memory::FUNCTIONS,
        stream::FUNCTIONS,
        runtime::FUNCTIONS,
        runtime::OTHERS,
        gdr::FUNCTIONS,
        gdr::OTHERS,
    ];
    tables
        .concat()
        .iter()
        .find(|(known, _)| known.as_bytes() == name)
        .map_or(std::ptr::null(), |(_, entry)| *entry)
}
