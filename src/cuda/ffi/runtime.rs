//! The runtime API: the driver's calls, in a context that is made for the thread, with errors that are remembered.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};

use super::call::{In, Out, calls, driver, others};
use super::device::{self, about, set_current};
use super::memory::{self, copy, fill, look_up};
use super::stream::{self, Callback, HostFunction, no_kernels};
use crate::cuda::abi::{self, CODES, Code, DeviceProp, cudaPointerAttributes};
use crate::cuda::state::{State, current_context, current_device, primary};
use crate::efa::gpu::{Export, Memory};
use crate::error::Result;

thread_local! {
    static LAST_ERROR: Cell<c_int> = const { Cell::new(0) };
}

fn runtime(name: &str, call: impl FnOnce() -> Result<()>) -> c_int {
    let error = driver(name, || {
        drop(State::init()?);
        if current_context() == 0 && name != "cudaGetDeviceCount" {
            set_current(primary(0))?;
        }
        call()
    });
    LAST_ERROR.set(if error == 0 { LAST_ERROR.get() } else { error });
    error
}

/// The outcome of one of the driver's entry points.
fn as_driver(error: c_int) -> Result<()> {
    if error == 0 { Ok(()) } else { Err(err!(-error, "as the driver's call")) }
}

calls! { runtime;
    pub cudaDriverGetVersion(out: Out<c_int>) => as_driver(device::cuDriverGetVersion(out));
    pub cudaGetDriverEntryPoint(name: In<c_char>, out: Out<usize>, flags: u64, status: Out<u32>) =>
        as_driver(device::cuGetProcAddress_v2(name, out, 12090, flags, status));
    pub cudaGetDriverEntryPointByVersion(name: In<c_char>, out: Out<usize>, version: c_int, flags: u64, status: Out<u32>) =>
        as_driver(device::cuGetProcAddress_v2(name, out, version, flags, status));
    pub cudaGetDeviceCount(out: Out<c_int>) => as_driver(device::cuDeviceGetCount(out));
    pub cudaGetDevice(out: Out<c_int>) => out.set(current_device()?);
    pub cudaSetDevice(ordinal: c_int) => set_current(about(ordinal, |_| primary(ordinal))?);
    pub cudaSetDeviceFlags() => Ok(());
    pub cudaDeviceSynchronize() => Ok(());
    pub cudaDeviceReset() => Ok(());
    pub cudaGetDeviceProperties_v2(out: Out<u8>, ordinal: c_int) => properties(out, ordinal, &abi::DEVICE_PROP_12);
    pub cudaGetDeviceProperties(out: Out<u8>, ordinal: c_int) => properties(out, ordinal, &abi::DEVICE_PROP_13);
    pub cudaDeviceGetAttribute(out: Out<c_int>, which: u32, ordinal: c_int) => as_driver(device::cuDeviceGetAttribute(out, which, ordinal));
    pub cudaDeviceGetPCIBusId(out: Out<u8>, len: c_int, ordinal: c_int) => as_driver(device::cuDeviceGetPCIBusId(out, len, ordinal));
    pub cudaDeviceGetByPCIBusId(out: Out<c_int>, id: In<c_char>) => as_driver(device::cuDeviceGetByPCIBusId(out, id));
    pub cudaDeviceCanAccessPeer(out: Out<c_int>, ordinal: c_int, peer: c_int) => as_driver(device::cuDeviceCanAccessPeer(out, ordinal, peer));
    pub cudaDeviceEnablePeerAccess(peer: c_int, _flags: u32) => about(peer, |_| ());
    pub cudaDeviceDisablePeerAccess(peer: c_int) => about(peer, |_| ());
    pub cudaDeviceFlushGPUDirectRDMAWrites() => Ok(());

    pub cudaMemGetInfo(free: Out<u64>, total: Out<u64>) => as_driver(memory::cuMemGetInfo_v2(free, total));
    pub cudaMalloc(out: Out<u64>, len: u64) => if len == 0 { out.set(0) } else { as_driver(memory::cuMemAlloc_v2(out, len)) };
    pub cudaMallocAsync(out: Out<u64>, len: u64, stream: u64) =>
        if len == 0 { out.set(0) } else { as_driver(memory::cuMemAllocAsync(out, len, stream)) };
    pub cudaMallocManaged() => as_driver(memory::cuMemAllocManaged());
    pub cudaFree(addr: u64) => as_driver(memory::cuMemFree_v2(addr));
    pub cudaFreeAsync(addr: u64, stream: u64) => as_driver(memory::cuMemFreeAsync(addr, stream));
    pub cudaMallocHost(out: Out<u64>, len: usize) => as_driver(memory::cuMemAllocHost_v2(out, len));
    pub cudaHostAlloc(out: Out<u64>, len: usize, flags: u32) => as_driver(memory::cuMemHostAlloc(out, len, flags));
    pub cudaFreeHost(addr: u64) => as_driver(memory::cuMemFreeHost(addr));
    pub cudaHostRegister(addr: u64, len: usize, flags: u32) => as_driver(memory::cuMemHostRegister_v2(addr, len, flags));
    pub cudaHostUnregister(addr: u64) => as_driver(memory::cuMemHostUnregister(addr));
    pub cudaHostGetDevicePointer(out: Out<u64>, addr: u64, flags: u32) => as_driver(memory::cuMemHostGetDevicePointer_v2(out, addr, flags));
    pub cudaMemcpy(to: u64, from: u64, len: usize, kind: u32) => copy(to, from, len, kind, 0);
    pub cudaMemcpyAsync(to: u64, from: u64, len: usize, kind: u32, stream: u64) => copy(to, from, len, kind, stream);
    pub cudaMemcpyPeer(to: u64, _at: c_int, from: u64, _of: c_int, len: usize) => copy(to, from, len, abi::cudaMemcpyDeviceToDevice, 0);
    pub cudaMemcpyPeerAsync(to: u64, _at: c_int, from: u64, _of: c_int, len: usize, stream: u64) =>
        copy(to, from, len, abi::cudaMemcpyDeviceToDevice, stream);
    pub cudaMemcpy2D(to: u64, to_pitch: u64, from: u64, from_pitch: u64, width: usize, rows: u64, kind: u32) =>
        copy_rows([to, to_pitch], [from, from_pitch], width, rows, kind, 0);
    pub cudaMemcpy2DAsync(to: u64, to_pitch: u64, from: u64, from_pitch: u64, width: usize, rows: u64, kind: u32, stream: u64) =>
        copy_rows([to, to_pitch], [from, from_pitch], width, rows, kind, stream);
    pub cudaMemset(addr: u64, value: u8, len: usize) => fill(addr, &[value], len, 0);
    pub cudaMemsetAsync(addr: u64, value: u8, len: usize, stream: u64) => fill(addr, &[value], len, stream);
    pub cudaPointerGetAttributes(out: Out<cudaPointerAttributes>, addr: u64) => out.set(attributes(addr)?);
    pub cudaIpcGetMemHandle(out: Out<Export>, addr: u64) => as_driver(memory::cuIpcGetMemHandle(out, addr));
    pub cudaIpcOpenMemHandle(out: Out<u64>, handle: Export, flags: u32) => as_driver(memory::cuIpcOpenMemHandle_v2(out, handle, flags));
    pub cudaIpcCloseMemHandle(addr: u64) => as_driver(memory::cuIpcCloseMemHandle(addr));

    pub cudaStreamCreate(out: Out<u64>) => as_driver(stream::cuStreamCreate(out, 0));
    pub cudaStreamCreateWithFlags(out: Out<u64>, flags: u32) => as_driver(stream::cuStreamCreate(out, flags));
    pub cudaStreamCreateWithPriority(out: Out<u64>, flags: u32, _priority: c_int) => as_driver(stream::cuStreamCreate(out, flags));
    pub cudaStreamDestroy(stream: u64) => as_driver(stream::cuStreamDestroy_v2(stream));
    pub cudaStreamSynchronize(stream: u64) => memory::on(stream);
    pub cudaStreamQuery(stream: u64) => memory::on(stream);
    pub cudaStreamWaitEvent(stream: u64, event: u64, flags: u32) => as_driver(stream::cuStreamWaitEvent(stream, event, flags));
    pub cudaStreamIsCapturing(stream: u64, out: Out<u32>) => as_driver(stream::cuStreamIsCapturing(stream, out));
    pub cudaStreamAddCallback(stream: u64, callback: Callback, data: usize, flags: u32) =>
        as_driver(stream::cuStreamAddCallback(stream, callback, data, flags));
    pub cudaLaunchHostFunc(stream: u64, function: HostFunction, data: usize) => as_driver(stream::cuLaunchHostFunc(stream, function, data));
    pub cudaThreadExchangeStreamCaptureMode(mode: Out<u32>) => as_driver(stream::cuThreadExchangeStreamCaptureMode(mode));
    pub cudaEventCreate(out: Out<u64>) => as_driver(stream::cuEventCreate(out, 0));
    pub cudaEventCreateWithFlags(out: Out<u64>, flags: u32) => as_driver(stream::cuEventCreate(out, flags));
    pub cudaEventDestroy(event: u64) => as_driver(stream::cuEventDestroy_v2(event));
    pub cudaEventRecord(event: u64, stream: u64) => as_driver(stream::cuEventRecord(event, stream));
    pub cudaEventQuery(event: u64) => as_driver(stream::cuEventQuery(event));
    pub cudaEventSynchronize(event: u64) => as_driver(stream::cuEventSynchronize(event));
    pub cudaEventElapsedTime(out: Out<f32>, first: u64, last: u64) => as_driver(stream::cuEventElapsedTime(out, first, last));

    pub cudaLaunchKernel() => no_kernels();
    pub cudaLaunchKernelExC() => no_kernels();
    pub cudaLaunchCooperativeKernel() => no_kernels();
    pub cudaFuncGetAttributes() => no_kernels();
    pub cudaFuncSetAttribute() => no_kernels();
    pub __cudaLaunchKernel() => no_kernels();
}

// A program that contains kernels registers them as it loads. It may never launch one.
others! {
    pub cudaGetLastError() -> c_int => LAST_ERROR.take();
    pub cudaPeekAtLastError() -> c_int => LAST_ERROR.get();
    pub cudaGetErrorName(error: c_int) -> *const c_char => describe(error, |code| code.2);
    pub cudaGetErrorString(error: c_int) -> *const c_char => describe(error, |code| code.3);
    pub __cudaRegisterFatBinary(binary: usize) -> usize => binary;
    pub __cudaRegisterFatBinaryEnd() -> c_int => 0;
    pub __cudaUnregisterFatBinary() -> c_int => 0;
    pub __cudaRegisterFunction() -> c_int => 0;
    pub __cudaRegisterVar() -> c_int => 0;
    pub __cudaInitModule() -> c_int => 0;
    pub __cudaGetKernel() -> c_int => 0;
    pub __cudaPushCallConfiguration() -> c_int => 0;
    pub __cudaPopCallConfiguration() -> c_int => 0;
}

fn describe(error: c_int, text: fn(&Code) -> &'static CStr) -> *const c_char {
    CODES.iter().find(|code| code.0 == error).map_or(c"unrecognized error code", text).as_ptr()
}

fn properties(out: Out<u8>, ordinal: c_int, layout: &DeviceProp) -> Result<()> {
    let (out, total) = (out.bytes(layout.size)?, Memory::lock()?.bytes().1);
    about(ordinal, |gpu| {
        out.write(vec![0; layout.size][..].into());
        out.write(gpu.name.as_bytes()[..gpu.name.len().min(255)].into());
        out.put(abi::DEVICE_PROP_UUID, gpu.uuid());
        out.put(abi::DEVICE_PROP_TOTAL_MEMORY, total);
        for ((_, which), offset) in abi::DEVICE_PROP_ATTRIBUTES.iter().zip(layout.offsets) {
            out.put(offset, gpu.attribute(*which));
        }
    })
}

fn copy_rows(to: [u64; 2], from: [u64; 2], width: usize, rows: u64, kind: u32, stream: u64) -> Result<()> {
    ensure!(width as u64 <= to[1].min(from[1]), libc::EINVAL, "a row is longer than its pitch");
    let at = |[start, pitch]: [u64; 2], row: u64| start.wrapping_add(pitch.wrapping_mul(row));
    (0..rows).try_for_each(|row| copy(at(to, row), at(from, row), width, kind, stream))
}

fn attributes(addr: u64) -> Result<cudaPointerAttributes> {
    let (r#type, device, pointers) = match look_up(addr)? {
        Some(found) if found.kind == abi::CU_MEMORYTYPE_DEVICE => {
            (abi::cudaMemoryTypeDevice, found.ordinal, [addr, 0])
        }
        Some(_) => (abi::cudaMemoryTypeHost, 0, [addr; 2]),
        None => (abi::cudaMemoryTypeUnregistered, -2, [0, addr]),
    };
    Ok(cudaPointerAttributes { r#type, device, devicePointer: pointers[0], hostPointer: pointers[1] })
}
