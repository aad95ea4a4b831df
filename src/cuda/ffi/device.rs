//! The driver API: devices, contexts, errors and entry points.

use std::ffi::{CString, c_char, c_int};

use super::call::{In, Out, calls, driver};
use crate::cuda::abi::{self, CODES, Code, INVALID_CONTEXT, INVALID_DEVICE, NOT_FOUND};
use crate::cuda::gpus::Gpu;
use crate::cuda::state::{CONTEXTS, Object, State, current_context, current_device, primary};
use crate::efa::gpu::Memory;
use crate::error::Result;

/// The newest CUDA whose programs it takes.
const VERSION: c_int = 13000;

calls! { driver;
    pub cuInit(flags: u32) => {
        ensure!(flags == 0, libc::EINVAL, "cuInit takes no flags");
        State::init().map(drop)
    };
    pub cuDriverGetVersion(out: Out<c_int>) => out.set(VERSION);
    pub cuGetErrorName(error: c_int, out: Out<*const c_char>) => describe(error, out, |code| code.1.as_ptr());
    pub cuGetErrorString(error: c_int, out: Out<*const c_char>) => describe(error, out, |code| code.3.as_ptr());
    pub cuGetProcAddress(name: In<c_char>, out: Out<usize>, version: c_int, _flags: u64) => {
        let found = entry_point(&name.text()?, version);
        out.set(found)?;
        if found != 0 { Ok(()) } else { Err(err!(NOT_FOUND, "there is no {}", name.text()?)) }
    };
    pub cuGetProcAddress_v2(name: In<c_char>, out: Out<usize>, version: c_int, _flags: u64, status: Out<u32>) => {
        let found = entry_point(&name.text()?, version);
        status.offer(if found != 0 { abi::CU_GET_PROC_ADDRESS_SUCCESS } else { abi::CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND });
        out.set(found)
    };

    pub cuDeviceGetCount(out: Out<c_int>) => out.set(State::lock()?.gpus.len() as c_int);
    pub cuDeviceGet(out: Out<c_int>, ordinal: c_int) => out.set(about(ordinal, |_| ordinal)?);
    pub cuDeviceGetName(out: Out<u8>, len: c_int, device: c_int) => out.set_text(len, &about(device, |gpu| gpu.name.clone())?);
    pub cuDeviceGetUuid(out: Out<[u8; 16]>, device: c_int) => out.set(about(device, Gpu::uuid)?);
    pub cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: c_int) => out.set(about(device, Gpu::uuid)?);
    pub cuDeviceGetAttribute(out: Out<c_int>, which: u32, device: c_int) => out.set(about(device, |gpu| gpu.attribute(which))?);
    pub cuDeviceTotalMem_v2(out: Out<u64>, device: c_int) => about(device, |_| ()).and_then(|()| out.set(Memory::lock()?.bytes().1));
    pub cuDeviceGetPCIBusId(out: Out<u8>, len: c_int, device: c_int) => out.set_text(len, &about(device, Gpu::bus_id)?);
    pub cuDeviceGetByPCIBusId(out: Out<c_int>, id: In<c_char>) => {
        // The domain and the function may be left out.
        let id = id.text()?.to_uppercase();
        let found = State::lock()?.gpus.iter().position(|gpu| id.len() >= 7 && gpu.bus_id().contains(&id));
        out.set(found.ok_or_else(|| err!(INVALID_DEVICE, "no GPU is at {id:?}"))? as c_int)
    };
    pub cuDeviceCanAccessPeer(out: Out<c_int>, device: c_int, peer: c_int) =>
        out.set(about(device, |_| ()).and_then(|()| about(peer, |_| device != peer))?.into());

    pub cuDevicePrimaryCtxRetain(out: Out<u64>, device: c_int) => out.set(about(device, |_| primary(device))?);
    pub cuDevicePrimaryCtxRelease_v2(device: c_int) => about(device, |_| ());
    pub cuDevicePrimaryCtxSetFlags_v2(device: c_int, _flags: u32) => about(device, |_| ());
    pub cuDevicePrimaryCtxGetState(device: c_int, flags: Out<u32>, is_active: Out<c_int>) =>
        about(device, |_| (flags.offer(0), is_active.offer(1))).map(drop);
    pub cuCtxCreate_v2(out: Out<u64>, _flags: u32, device: c_int) => create_context(out, device);
    pub cuCtxCreate_v4(out: Out<u64>, _parameters: usize, _flags: u32, device: c_int) => create_context(out, device);
    pub cuCtxDestroy_v2(context: u64) => {
        let mut state = State::lock()?;
        ensure!(primary(state.device_of(context)?) != context, INVALID_CONTEXT, "a primary context cannot be destroyed");
        state.objects.remove(&context);
        CONTEXTS.with_borrow_mut(|stack| stack.pop_if(|last| *last == context));
        Ok(())
    };
    pub cuCtxGetCurrent(out: Out<u64>) => State::lock().and_then(|_| out.set(current_context()));
    pub cuCtxSetCurrent(context: u64) => set_current(context);
    pub cuCtxPushCurrent_v2(context: u64) =>
        State::lock()?.device_of(context).map(|_| CONTEXTS.with_borrow_mut(|stack| stack.push(context)));
    pub cuCtxPopCurrent_v2(out: Out<u64>) =>
        current_device().map(|_| out.offer(CONTEXTS.with_borrow_mut(|stack| stack.pop()).unwrap_or(0)));
    pub cuCtxGetDevice(out: Out<c_int>) => out.set(current_device()?);
    pub cuCtxSynchronize() => current_device().map(drop);
    pub cuCtxEnablePeerAccess(peer: u64, _flags: u32) => State::lock()?.device_of(peer).map(drop);
    pub cuCtxDisablePeerAccess(peer: u64) => State::lock()?.device_of(peer).map(drop);
}

pub fn about<T>(ordinal: c_int, ask: impl FnOnce(&Gpu) -> T) -> Result<T> {
    State::lock()?.gpu(ordinal).map(ask)
}

fn describe(error: c_int, out: Out<*const c_char>, text: fn(&Code) -> *const c_char) -> Result<()> {
    let found = CODES.iter().find(|code| code.0 == error);
    out.set(found.map_or(std::ptr::null(), text))?;
    found.map(drop).ok_or_else(|| err!(libc::EINVAL, "there is no error {error}"))
}

fn create_context(out: Out<u64>, device: c_int) -> Result<()> {
    out.set_with(|| {
        about(device, |_| ())?;
        let context = State::lock()?.add(Object::Context(device));
        CONTEXTS.with_borrow_mut(|stack| stack.push(context));
        Ok(context)
    })
}

/// Replaces the top of the thread's stack. 0 only takes it off.
pub fn set_current(context: u64) -> Result<()> {
    let state = State::lock()?;
    let given = (context != 0).then(|| state.device_of(context).map(|_| context)).transpose()?;
    CONTEXTS.with_borrow_mut(|stack| {
        stack.pop();
        stack.extend(given);
    });
    Ok(())
}

/// Takes a function's plain name, and gives the form that a program of that CUDA version means, or 0.
pub fn entry_point(name: &str, version: c_int) -> usize {
    let suffixes: &[&str] = match name {
        "cuCtxCreate" if version >= 12050 => &["_v4"],
        "cuCtxCreate" if version >= 11040 => &[],
        "cuGetProcAddress" if version < 12000 => &[""],
        _ => &["_v2", ""],
    };
    // SAFETY: C strings. The library is ours, and is never unloaded.
    let find = |name: CString| unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        (!library.is_null()).then(|| libc::dlsym(library, name.as_ptr()).expose_provenance())
    };
    let names = suffixes
        .iter()
        .filter(|_| name.starts_with("cu"))
        .filter_map(|suffix| CString::new(format!("{name}{suffix}")).ok());
    names.filter_map(find).find(|entry| *entry != 0).unwrap_or(0)
}
