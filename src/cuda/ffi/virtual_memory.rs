//! The driver API: virtual memory, and exporting memory as a descriptor.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::Arc;

use super::call::{In, Out, calls, driver};
use super::device::about;
use crate::cuda::abi::{self, CUmemAccessDesc, CUmemAllocationProp, CUmemLocation, NOT_SUPPORTED};
use crate::cuda::state::{Object, State, current_device};
use crate::efa::gpu::{Export, Memory, Origin, Pages};
use crate::error::Result;
use crate::os::gpu::GRANULE;

calls! { driver;
    pub cuMemGetAllocationGranularity(out: Out<u64>, prop: In<CUmemAllocationProp>, _which: u32) =>
        gpu_at(prop.at(0)?.location).and_then(|_| out.set(GRANULE));
    pub cuMemAddressReserve(out: Out<u64>, len: u64, align: u64, _wish: u64, _flags: u64) => out.set_with(|| {
        ensure!(align == 0 || align.is_power_of_two(), libc::EINVAL, "the alignment is not a power of two");
        Memory::lock()?.reserve(granules(0, len)?.end, align)
    });
    pub cuMemAddressFree(addr: u64, len: u64) => granules(addr, len).and_then(|range| Memory::lock()?.unreserve(range));
    pub cuMemCreate(out: Out<u64>, len: u64, prop: In<CUmemAllocationProp>, _flags: u64) => out.set_with(|| {
        let prop = prop.at(0)?;
        ensure!(prop.r#type == abi::CU_MEM_ALLOCATION_TYPE_PINNED, libc::EINVAL, "the memory's type is not pinned");
        ensure!(prop.requestedHandleTypes & !FD == 0, NOT_SUPPORTED, "memory is shared only as a descriptor");
        let (gpu, len) = (gpu_at(prop.location)?, granules(0, len)?.end);
        let pages = Memory::lock()?.create(gpu, len)?;
        Ok(State::lock()?.add(Object::Physical { pages, prop, references: 1 }))
    });
    pub cuMemRelease(handle: u64) => count(handle, -1).and_then(|()| sweep());
    pub cuMemMap(addr: u64, len: u64, offset: u64, handle: u64, _flags: u64) => {
        ensure!(offset == 0, NOT_SUPPORTED, "memory is mapped from its start");
        let (range, (pages, _)) = (granules(addr, len)?, physical(handle)?);
        Memory::lock()?.map(range, pages, handle)
    };
    pub cuMemUnmap(addr: u64, len: u64) => granules(addr, len).and_then(|range| Memory::lock()?.unmap(range)).and_then(|()| sweep());
    pub cuMemSetAccess(addr: u64, len: u64, descs: In<CUmemAccessDesc>, count: usize) => {
        let allows = |index| descs.at(index).and_then(|desc| gpu_at(desc.location).map(|_| desc.flags != abi::CU_MEM_ACCESS_FLAGS_PROT_NONE));
        let (range, allowed) = (granules(addr, len)?, (0..count).map(allows).collect::<Result<Vec<_>>>()?);
        Memory::lock()?.set_access(range, allowed.contains(&true))
    };
    pub cuMemRetainAllocationHandle(out: Out<u64>, addr: u64) => out.set_with(|| {
        let origin = State::lock().and_then(|_| Memory::lock())?.find(addr).map(|found| found.origin);
        let Some(Origin::Mapped { handle, .. }) = origin else { return Err(err!(libc::EINVAL, "{addr:#x} is not from cuMemMap")) };
        count(handle, 1).map(|()| handle)
    });
    pub cuMemGetAllocationPropertiesFromHandle(out: Out<CUmemAllocationProp>, handle: u64) => out.set(physical(handle)?.1);

    pub cuMemExportToShareableHandle(out: Out<c_int>, handle: u64, kind: u32, _flags: u64) => out.set_with(|| {
        let (pages, prop) = physical(handle)?;
        ensure!(kind == FD && prop.requestedHandleTypes == FD, libc::EINVAL, "the memory was not made to be shared so");
        Ok(pages.export(0..pages.len())?.to_file()?.into_raw_fd())
    });
    pub cuMemImportFromShareableHandle(out: Out<u64>, fd: c_int, kind: u32) => out.set_with(|| {
        ensure!(kind == FD && fd >= 0, libc::EINVAL, "memory is shared only as a descriptor");
        // SAFETY: the caller's descriptor, for the length of the call.
        let (mut state, pages) = (State::lock()?, Export::from_file(unsafe { BorrowedFd::borrow_raw(fd) })?.open()?);
        let location = CUmemLocation { r#type: abi::CU_MEM_LOCATION_TYPE_DEVICE, id: state.ordinal_of(&pages) };
        let prop = CUmemAllocationProp { r#type: abi::CU_MEM_ALLOCATION_TYPE_PINNED, location, ..Default::default() };
        Ok(state.add(Object::Physical { pages, prop, references: 1 }))
    });
    pub cuMemGetHandleForAddressRange(out: Out<c_int>, addr: u64, len: u64, kind: u32, _flags: u64) => out.set_with(|| {
        let is_aligned = (addr | len).is_multiple_of(rustix::param::page_size() as u64);
        ensure!(kind == abi::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && is_aligned, libc::EINVAL, "a dmabuf is made of whole pages");
        let export = current_device().and_then(|_| Memory::lock())?.export_dmabuf(addr..addr.saturating_add(len))?;
        Ok(export.to_file()?.into_raw_fd())
    });
}

const FD: u32 = abi::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

fn gpu_at(location: CUmemLocation) -> Result<u8> {
    ensure!(
        location.r#type == abi::CU_MEM_LOCATION_TYPE_DEVICE,
        NOT_SUPPORTED,
        "the location is not a device"
    );
    about(location.id, |gpu| gpu.number)
}

fn granules(addr: u64, len: u64) -> Result<Range<u64>> {
    drop(State::lock()?);
    let end = addr.checked_add(len).filter(|_| len > 0 && (addr | len).is_multiple_of(GRANULE));
    Ok(addr..end.ok_or_else(|| err!(libc::EINVAL, "{len} bytes at {addr:#x} are not whole granules"))?)
}

fn physical(handle: u64) -> Result<(Arc<Pages>, CUmemAllocationProp)> {
    State::lock()?.with(handle, |object| match object {
        Object::Physical { pages, prop, references: 1.. } => Some((pages.clone(), *prop)),
        _ => None,
    })
}

fn count(handle: u64, change: isize) -> Result<()> {
    State::lock()?.with(handle, |object| match object {
        Object::Physical { references, .. } => {
            references.checked_add_signed(change).map(|changed| *references = changed)
        }
        _ => None,
    })
}

/// A handle that has been released lasts while it is mapped, since the program may get it back.
fn sweep() -> Result<()> {
    let is_unused = |object: &Object| matches!(object, Object::Physical { pages, references: 0, .. } if Arc::strong_count(pages) == 1);
    State::lock().map(|mut state| state.objects.retain(|_, object| !is_unused(object)))
}
