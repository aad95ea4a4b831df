//! Device memory in data transfer calls. Below the endpoint, a buffer on a GPU goes by its view.

use super::aws::crash;
use crate::efa::Sgl;
use crate::error::Result;
use crate::os::gpu::{self, AddressSpace};

/// Puts views in place of device pointers.
#[inline(always)]
pub fn to_views(sgl: &mut Sgl, is_inject: bool) -> Result<()> {
    if AddressSpace::get().is_none() { Ok(()) } else { replace_pointers(sgl, is_inject) }
}

fn replace_pointers(sgl: &mut Sgl, is_inject: bool) -> Result<()> {
    if sgl.entries().all(|(buffer, _)| gpu::view_of(buffer).is_none()) {
        return Ok(());
    }
    let given = std::mem::replace(sgl, Sgl::EMPTY);
    for (buffer, key) in given.all_entries() {
        let view = gpu::view_of(buffer);
        if view.is_some() && key == Sgl::UNKEYED && !buffer.is_empty() {
            let why = if is_inject { "an inject of" } else { "no descriptor for" };
            return Err(crash(err!(libc::EFAULT, "{why} the device pointer {:#x}", buffer.addr())));
        }
        sgl.push(view.unwrap_or(buffer), key);
    }
    Ok(())
}

pub fn is_on_device(sgl: &Sgl) -> bool {
    sgl.entries().any(|(buffer, _)| gpu::as_given(buffer.addr()) != buffer.addr())
}
