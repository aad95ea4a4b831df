//! gdrcopy, which lets the CPU reach device memory. Its mapping of a range is that range's view.

use std::ffi::c_int;

use super::call::{Out, calls, host, others};
use crate::cuda::state::{Object, State};
use crate::efa::gpu::Memory;
use crate::error::{Result, contain};
use crate::os::Span;

const PAGE: u64 = 64 << 10;
const VERSION: [c_int; 2] = [2, 5];

/// `gdr_info_v2_t`.
#[derive(Default)]
#[repr(C)]
pub struct Info {
    va: u64,
    mapped_size: u64,
    page_size: u32,
    tm_cycles: u64,
    cycles_per_ms: u32,
    /// Whether it is mapped, and whether that combines writes.
    flags: u32,
    mapping_type: u32,
}

/// gdrcopy gives an errno.
fn gdr(name: &str, call: impl FnOnce() -> Result<()>) -> c_int {
    let failure = contain(call).inspect_err(|error| log::warn!("{name}: {error}")).err();
    failure.map_or(0, |error| if error.errno > 0 { error.errno } else { libc::EINVAL })
}

calls! { gdr;
    pub gdr_close() => Ok(());
    pub gdr_runtime_get_version(major: Out<c_int>, minor: Out<c_int>) => major.set(VERSION[0]).and(minor.set(VERSION[1]));
    pub gdr_driver_get_version(_gdr: usize, major: Out<c_int>, minor: Out<c_int>) => major.set(VERSION[0]).and(minor.set(VERSION[1]));
    pub gdr_get_attribute(_gdr: usize, _which: u32, out: Out<c_int>) => out.set(0);
    pub gdr_pin_buffer(_gdr: usize, addr: u64, len: u64, _token: u64, _space: u32, out: Out<u64>) => out.set_with(|| pin(addr, len));
    pub gdr_pin_buffer_v2(_gdr: usize, addr: u64, len: u64, _flags: u32, out: Out<u64>) => out.set_with(|| pin(addr, len));
    pub gdr_unpin_buffer(_gdr: usize, handle: u64) => pinned(handle, None).and_then(|_| {
        let removed = State::lock()?.objects.remove(&handle);
        drop(removed);
        Ok(())
    });
    pub gdr_get_info_v2(_gdr: usize, handle: u64, out: Out<Info>) => {
        let (view, va, is_mapped) = pinned(handle, None)?;
        let (mapped_size, mapped) = (view.len() as u64, u32::from(is_mapped));
        out.set(Info { va, mapped_size, page_size: PAGE as u32, flags: 3 * mapped, mapping_type: mapped, ..Info::default() })
    };
    pub gdr_map(_gdr: usize, handle: u64, out: Out<u64>, len: usize) => out.set_with(|| map(handle, len));
    pub gdr_map_v2(_gdr: usize, handle: u64, out: Out<u64>, len: usize, _flags: c_int) => out.set_with(|| map(handle, len));
    pub gdr_unmap(_gdr: usize, handle: u64) => pinned(handle, Some(false)).map(drop);
    pub gdr_copy_to_mapping(handle: u64, to: u64, from: u64, len: usize) => host(from, len).and_then(|from| {
        mapped(handle, to, len).map(|to| to.write(from.view()))
    });
    pub gdr_copy_from_mapping(handle: u64, to: u64, from: u64, len: usize) => host(to, len).and_then(|to| {
        mapped(handle, from, len).map(|from| to.write(from.view()))
    });
}

others! {
    pub gdr_open() -> usize => contain(|| State::init().map(drop)).is_ok().into();
}

/// Whole pages are pinned.
fn pin(addr: u64, len: u64) -> Result<u64> {
    let (start, end) = (addr - addr % PAGE, addr.saturating_add(len).saturating_add(PAGE - 1) / PAGE * PAGE);
    let pin = Memory::lock()?
        .pin(start, (end - start) as usize, None)
        .map_err(|error| err!(libc::EINVAL, "{error}"))?;
    Ok(State::lock()?.add(Object::Pinned { pin, addr: start, is_mapped: false }))
}

/// Its view, its device pointer, and whether it is mapped, which `becomes` may change.
fn pinned(handle: u64, becomes: Option<bool>) -> Result<(Span<'static>, u64, bool)> {
    State::lock()?.with(handle, |object| {
        let Object::Pinned { pin, addr, is_mapped } = object else { return None };
        *is_mapped = becomes.unwrap_or(*is_mapped);
        Some((pin.view, *addr, *is_mapped))
    })
}

fn map(handle: u64, len: usize) -> Result<u64> {
    ensure!(len <= pinned(handle, None)?.0.len(), libc::EINVAL, "fewer than {len} bytes are pinned");
    Ok(pinned(handle, Some(true))?.0.as_ptr().expose_provenance() as u64)
}

fn mapped(handle: u64, addr: u64, len: usize) -> Result<Span<'static>> {
    let (view, _, is_mapped) = pinned(handle, None)?;
    let part = view.get(addr.wrapping_sub(view.addr()) as usize, len).filter(|_| is_mapped);
    part.ok_or_else(|| err!(libc::EINVAL, "{len} bytes at {addr:#x} are not within the mapping"))
}
