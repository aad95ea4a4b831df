//! The driver API: streams, which do their work in the call, and events. Kernels are refused.

use std::cell::Cell;
use std::ffi::c_int;
use std::time::Instant;

use super::call::{In, Out, calls, driver};
use super::memory::on;
use crate::cuda::abi::{CU_EVENT_DISABLE_TIMING, INVALID_HANDLE, NO_KERNELS};
use crate::cuda::state::{Object, State, current_device};
use crate::error::Result;
use crate::logging::error_once;

pub type HostFunction = Option<extern "C" fn(usize)>;
pub type Callback = Option<extern "C" fn(u64, c_int, usize)>;

thread_local! {
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

calls! { driver;
    pub cuStreamCreate(out: Out<u64>, _flags: u32) => out.set_with(|| create(Object::Stream));
    pub cuStreamCreateWithPriority(out: Out<u64>, _flags: u32, _priority: c_int) => out.set_with(|| create(Object::Stream));
    pub cuStreamDestroy_v2(stream: u64) => destroy(stream, |object| matches!(object, Object::Stream));
    pub cuStreamSynchronize(stream: u64) => on(stream);
    pub cuStreamQuery(stream: u64) => on(stream);
    pub cuStreamWaitEvent(stream: u64, event: u64, _flags: u32) => on(stream).and_then(|()| recorded(event)).map(drop);
    pub cuStreamIsCapturing(stream: u64, out: Out<u32>) => on(stream).and_then(|()| out.set(0));
    pub cuLaunchHostFunc(stream: u64, function: HostFunction, data: usize) =>
        on(stream).map(|()| function.into_iter().for_each(|function| function(data)));
    pub cuStreamAddCallback(stream: u64, callback: Callback, data: usize, _flags: u32) =>
        on(stream).map(|()| callback.into_iter().for_each(|callback| callback(stream, 0, data)));
    pub cuThreadExchangeStreamCaptureMode(mode: Out<u32>) => mode.set(CAPTURE_MODE.replace(In::from(mode).at(0)?));

    pub cuEventCreate(out: Out<u64>, flags: u32) =>
        out.set_with(|| create(Object::Event { is_timed: flags & CU_EVENT_DISABLE_TIMING == 0, recorded: None }));
    pub cuEventDestroy_v2(event: u64) => destroy(event, |object| matches!(object, Object::Event { .. }));
    pub cuEventRecord(event: u64, stream: u64) => {
        on(stream)?;
        State::lock()?.with(event, |object| match object {
            Object::Event { is_timed, recorded } => {
                *recorded = is_timed.then(Instant::now);
                Some(())
            }
            _ => None,
        })
    };
    pub cuEventQuery(event: u64) => recorded(event).map(drop);
    pub cuEventSynchronize(event: u64) => recorded(event).map(drop);
    pub cuEventElapsedTime(out: Out<f32>, first: u64, last: u64) => out.set(milliseconds(first, last)?);
    pub cuEventElapsedTime_v2(out: Out<f32>, first: u64, last: u64) => out.set(milliseconds(first, last)?);

    pub cuLaunchKernel() => no_kernels();
    pub cuLaunchKernelEx() => no_kernels();
    pub cuLaunchCooperativeKernel() => no_kernels();
    pub cuModuleLoad() => no_kernels();
    pub cuModuleLoadData() => no_kernels();
    pub cuModuleLoadDataEx() => no_kernels();
    pub cuModuleGetFunction() => no_kernels();
    pub cuLibraryLoadData() => no_kernels();
}

pub fn no_kernels() -> Result<()> {
    crate::logging::init();
    error_once!("the program needs a kernel, and this stand-in for CUDA only holds memory");
    Err(err!(NO_KERNELS, "no kernel can run"))
}

fn create(object: Object) -> Result<u64> {
    current_device()?;
    Ok(State::lock()?.add(object))
}

fn destroy(handle: u64, is_right: fn(&Object) -> bool) -> Result<()> {
    let mut state = State::lock()?;
    state.with(handle, |object| is_right(object).then_some(()))?;
    state.objects.remove(&handle);
    Ok(())
}

fn recorded(event: u64) -> Result<Option<Instant>> {
    State::lock()?.with(event, |object| {
        if let Object::Event { recorded, .. } = object { Some(*recorded) } else { None }
    })
}

fn milliseconds(first: u64, last: u64) -> Result<f32> {
    let (first, last) =
        recorded(first)?.zip(recorded(last)?).ok_or_else(|| err!(INVALID_HANDLE, "an event has no time"))?;
    Ok(1e3 * ((last - first).as_secs_f32() - (first - last).as_secs_f32()))
}
