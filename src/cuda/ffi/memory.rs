//! The driver API: allocating, copying and asking about memory.

use std::ffi::c_int;

use super::call::{In, Out, calls, driver, host};
use crate::cuda::abi::{self, ALREADY_REGISTERED, INVALID_CONTEXT, NOT_REGISTERED, NOT_SUPPORTED};
use crate::cuda::state::{Pinned, State, current_device, primary};
use crate::efa::gpu::{Export, Memory, Origin};
use crate::error::Result;
use crate::os::Span;
use crate::os::gpu::AddressSpace;

static_assertions::const_assert_eq!(size_of::<Export>(), abi::CU_IPC_HANDLE_SIZE as usize);

calls! { driver;
    pub cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) => {
        let bytes = current_device().and_then(|_| Memory::lock())?.bytes();
        free.offer(bytes.0);
        total.offer(bytes.1);
        Ok(())
    };
    pub cuMemAlloc_v2(out: Out<u64>, len: u64) => out.set_with(|| allocate(len));
    pub cuMemAllocAsync(out: Out<u64>, len: u64, stream: u64) => on(stream).and_then(|()| out.set_with(|| allocate(len)));
    pub cuMemFree_v2(addr: u64) => free(addr);
    pub cuMemFreeAsync(addr: u64, stream: u64) => on(stream).and_then(|()| free(addr));
    pub cuMemAllocManaged() => Err(err!(NOT_SUPPORTED, "there is no managed memory"));
    pub cuMemGetAddressRange_v2(start: Out<u64>, len: Out<u64>, addr: u64) => {
        let found = current_device().and_then(|_| look_up(addr))?.filter(|found| found.kind == abi::CU_MEMORYTYPE_DEVICE);
        let found = found.ok_or_else(|| err!(abi::NOT_FOUND, "{addr:#x} is not device memory"))?;
        start.offer(found.start);
        len.offer(found.len);
        Ok(())
    };

    pub cuMemAllocHost_v2(out: Out<u64>, len: usize) => out.set_with(|| allocate_host(len));
    pub cuMemHostAlloc(out: Out<u64>, len: usize, _flags: u32) => out.set_with(|| allocate_host(len));
    pub cuMemFreeHost(addr: u64) => {
        forget_host(addr, true, abi::INVALID_VALUE)?;
        // SAFETY: `allocate_host` made it, and it has not been freed.
        unsafe { libc::free(std::ptr::with_exposed_provenance_mut(addr as usize)) };
        Ok(())
    };
    pub cuMemHostRegister_v2(addr: u64, len: usize, _flags: u32) => pin_host(addr, len, false);
    pub cuMemHostUnregister(addr: u64) => forget_host(addr, false, NOT_REGISTERED);
    pub cuMemHostGetDevicePointer_v2(out: Out<u64>, addr: u64, _flags: u32) => {
        let is_pinned = look_up(addr)?.is_some_and(|found| found.kind == abi::CU_MEMORYTYPE_HOST);
        ensure!(is_pinned, libc::EINVAL, "{addr:#x} is not pinned host memory");
        out.set(addr)
    };

    pub cuMemcpy(to: u64, from: u64, len: usize) => copy(to, from, len, abi::cudaMemcpyDefault, 0);
    pub cuMemcpyAsync(to: u64, from: u64, len: usize, stream: u64) => copy(to, from, len, abi::cudaMemcpyDefault, stream);
    pub cuMemcpyHtoD_v2(to: u64, from: u64, len: usize) => copy(to, from, len, abi::cudaMemcpyHostToDevice, 0);
    pub cuMemcpyDtoH_v2(to: u64, from: u64, len: usize) => copy(to, from, len, abi::cudaMemcpyDeviceToHost, 0);
    pub cuMemcpyDtoD_v2(to: u64, from: u64, len: usize) => copy(to, from, len, abi::cudaMemcpyDeviceToDevice, 0);
    pub cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: usize, stream: u64) => copy(to, from, len, abi::cudaMemcpyHostToDevice, stream);
    pub cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: usize, stream: u64) => copy(to, from, len, abi::cudaMemcpyDeviceToHost, stream);
    pub cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: u64) => copy(to, from, len, abi::cudaMemcpyDeviceToDevice, stream);
    pub cuMemsetD8_v2(addr: u64, value: u8, count: usize) => fill(addr, &[value], count, 0);
    pub cuMemsetD8Async(addr: u64, value: u8, count: usize, stream: u64) => fill(addr, &[value], count, stream);
    pub cuMemsetD32_v2(addr: u64, value: u32, count: usize) => fill(addr, &value.to_ne_bytes(), count, 0);
    pub cuMemsetD32Async(addr: u64, value: u32, count: usize, stream: u64) => fill(addr, &value.to_ne_bytes(), count, stream);
    pub cuFlushGPUDirectRDMAWrites() => current_device().map(drop);

    pub cuPointerGetAttribute(out: Out<u8>, which: u32, addr: u64) => known(addr)?.tell(which, addr, out);
    /// Unlike the last, it gives zeros for a pointer that CUDA does not know.
    pub cuPointerGetAttributes(count: u32, which: In<u32>, outs: In<Out<u8>>, addr: u64) => {
        let found = look_up(addr)?.unwrap_or_default();
        (0..count as usize).try_for_each(|index| found.tell(which.at(index)?, addr, outs.at(index)?))
    };
    /// Every copy is synchronous already.
    pub cuPointerSetAttribute(_value: usize, which: u32, addr: u64) => {
        ensure!(which == abi::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, libc::EINVAL, "attribute {which} cannot be set");
        known(addr).map(drop)
    };

    pub cuIpcGetMemHandle(out: Out<Export>, addr: u64) => out.set(current_device().and_then(|_| Memory::lock())?.export_allocation(addr)?);
    pub cuIpcOpenMemHandle_v2(out: Out<u64>, handle: Export, _flags: u32) => out.set_with(|| {
        ensure!(handle.pid != std::process::id(), INVALID_CONTEXT, "a process cannot open its own handle");
        current_device().and_then(|_| Memory::lock())?.open(&handle)
    });
    pub cuIpcCloseMemHandle(addr: u64) => current_device().and_then(|_| Memory::lock())?.close(addr);
}

pub fn on(stream: u64) -> Result<()> {
    State::lock()?.check_stream(stream)
}

fn allocate(len: u64) -> Result<u64> {
    let device = current_device()?;
    ensure!(len > 0, libc::EINVAL, "an allocation needs bytes");
    let gpu = State::lock()?.gpu(device)?.number;
    Memory::lock()?.allocate(gpu, len)
}

fn free(addr: u64) -> Result<()> {
    drop(State::lock()?);
    if addr == 0 { Ok(()) } else { Memory::lock()?.free(addr) }
}

fn allocate_host(len: usize) -> Result<u64> {
    current_device()?;
    let mut start = std::ptr::null_mut();
    // SAFETY: it writes one pointer.
    let error = unsafe { libc::posix_memalign(&mut start, 4096, len.max(1)) };
    ensure!(error == 0, libc::ENOMEM, "out of memory");
    let addr = start.expose_provenance() as u64;
    pin_host(addr, len.max(1), true).map(|()| addr)
}

fn pin_host(addr: u64, len: usize, is_owned: bool) -> Result<()> {
    current_device()?;
    ensure!(len > 0 && !is_device(addr), libc::EINVAL, "there is no host memory to pin");
    let (mut state, range) = (State::lock()?, addr..addr + host(addr, len)?.len() as u64);
    ensure!(
        state.host_range(range.clone()).is_none(),
        ALREADY_REGISTERED,
        "some of {range:#x?} is pinned already"
    );
    state.host_memory.insert(addr, Pinned { range, is_owned });
    Ok(())
}

fn forget_host(addr: u64, is_owned: bool, otherwise: c_int) -> Result<()> {
    let mut state = State::lock()?;
    let is_known = state.host_memory.get(&addr).is_some_and(|pinned| pinned.is_owned == is_owned);
    ensure!(is_known || (addr == 0 && is_owned), otherwise, "{addr:#x} is not the start of such host memory");
    state.host_memory.remove(&addr);
    Ok(())
}

fn is_device(addr: u64) -> bool {
    AddressSpace::get().is_some_and(|space| space.view(addr, 0).is_some())
}

/// A device can reach pinned host memory too.
fn reach(addr: u64, len: usize, is_for_device: bool) -> Result<Span<'static>> {
    if is_device(addr) {
        return Memory::lock()?.view(addr, len);
    }
    ensure!(!is_for_device || look_up(addr)?.is_some(), libc::EINVAL, "{addr:#x} is not device memory");
    host(addr, len)
}

pub fn copy(to: u64, from: u64, len: usize, kind: u32, stream: u64) -> Result<()> {
    on(stream)?;
    ensure!(kind <= abi::cudaMemcpyDefault, libc::EINVAL, "there is no direction {kind}");
    if len > 0 {
        let to = reach(to, len, matches!(kind, abi::cudaMemcpyHostToDevice | abi::cudaMemcpyDeviceToDevice))?;
        let from =
            reach(from, len, matches!(kind, abi::cudaMemcpyDeviceToHost | abi::cudaMemcpyDeviceToDevice))?;
        // SAFETY: both hold `len` bytes, and may overlap.
        unsafe { to.as_ptr().copy_from(from.as_ptr(), len) };
    }
    Ok(())
}

pub fn fill(addr: u64, value: &[u8], count: usize, stream: u64) -> Result<()> {
    on(stream)?;
    let (len, block) = (count.saturating_mul(value.len()), value.repeat(count.min(16 << 10)));
    if len > 0 {
        let all = reach(addr, len, true)?;
        (0..len)
            .step_by(block.len())
            .for_each(|at| all.skip(at).write(block[..block.len().min(len - at)].into()));
    }
    Ok(())
}

/// What CUDA knows of a pointer.
#[derive(Default)]
pub struct Found {
    pub kind: u32,
    pub ordinal: c_int,
    start: u64,
    len: u64,
    id: u64,
    origin: Option<Origin>,
}

pub fn look_up(addr: u64) -> Result<Option<Found>> {
    let state = State::lock()?;
    let on_host = state.host_range(addr..addr.saturating_add(1)).map(|Pinned { range, .. }| Found {
        kind: abi::CU_MEMORYTYPE_HOST,
        start: range.start,
        len: range.end - range.start,
        id: range.start,
        ..Found::default()
    });
    let on_device = Memory::lock()?.find(addr).map(|found| Found {
        kind: abi::CU_MEMORYTYPE_DEVICE,
        ordinal: state.ordinal_of(&found.pages),
        start: found.range.start,
        len: found.range.end - found.range.start,
        id: found.id,
        origin: Some(found.origin),
    });
    Ok(on_device.or(on_host))
}

fn known(addr: u64) -> Result<Found> {
    look_up(addr)?.ok_or_else(|| err!(libc::EINVAL, "CUDA does not know {addr:#x}"))
}

impl Found {
    fn tell(&self, which: u32, addr: u64, out: Out<u8>) -> Result<()> {
        let (is_known, is_device) = (self.kind != 0, self.kind == abi::CU_MEMORYTYPE_DEVICE);
        // Virtual memory belongs to no context.
        let has_context =
            is_known && self.ordinal >= 0 && !matches!(self.origin, Some(Origin::Mapped { .. }));
        let (int, word) = (|value: u32| out.cast().set(value), |value: u64| out.cast().set(value));
        match which {
            abi::CU_POINTER_ATTRIBUTE_MEMORY_TYPE => int(self.kind),
            abi::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => int(self.ordinal as u32),
            abi::CU_POINTER_ATTRIBUTE_IS_MANAGED => int(0),
            abi::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS | abi::CU_POINTER_ATTRIBUTE_MAPPED => int(is_known.into()),
            abi::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE => int(is_device.into()),
            abi::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => {
                int((self.origin == Some(Origin::Allocated)).into())
            }
            abi::CU_POINTER_ATTRIBUTE_CONTEXT => word(if has_context { primary(self.ordinal) } else { 0 }),
            abi::CU_POINTER_ATTRIBUTE_DEVICE_POINTER => word(if is_known { addr } else { 0 }),
            abi::CU_POINTER_ATTRIBUTE_HOST_POINTER => word(if is_known && !is_device { addr } else { 0 }),
            abi::CU_POINTER_ATTRIBUTE_BUFFER_ID => word(self.id),
            abi::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => word(self.start),
            abi::CU_POINTER_ATTRIBUTE_RANGE_SIZE => word(self.len),
            _ => Err(err!(NOT_SUPPORTED, "there is no pointer attribute {which}")),
        }
    }
}
