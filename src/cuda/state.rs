//! CUDA's objects, and each thread's stack of contexts. A handle is a number that is never used again.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use super::abi::{
    CUmemAllocationProp, INVALID_CONTEXT, INVALID_DEVICE, INVALID_HANDLE, NO_DEVICE, NOT_INITIALIZED,
};
use super::gpus::Gpu;
use crate::efa::gpu::{Memory, Pages, Pin};
use crate::error::Result;
use crate::os::fork::Process;
use crate::settings::Settings;

/// A primary context's handle is this plus its device's ordinal. Those of the default streams lie below it.
const FIRST_PRIMARY: u64 = 0x1000;

static STATE: OnceLock<Result<(Process, Mutex<State>)>> = OnceLock::new();

thread_local! {
    /// The current context is last. It is never dropped, since programs call CUDA as they exit.
    pub static CONTEXTS: RefCell<ManuallyDrop<Vec<u64>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

pub enum Object {
    /// With its device's ordinal.
    Context(i32),
    Stream,
    Event {
        is_timed: bool,
        recorded: Option<Instant>,
    },
    /// A handle of virtual memory, with the number of references that the program has to it.
    Physical {
        pages: Arc<Pages>,
        prop: CUmemAllocationProp,
        references: usize,
    },
    /// gdrcopy's, with its device pointer.
    Pinned {
        pin: Pin,
        addr: u64,
        is_mapped: bool,
    },
}

/// Host memory that CUDA knows of.
pub struct Pinned {
    pub range: Range<u64>,
    /// CUDA allocated it.
    pub is_owned: bool,
}

pub struct State {
    pub gpus: Vec<Gpu>,
    pub objects: BTreeMap<u64, Object>,
    /// By start.
    pub host_memory: BTreeMap<u64, Pinned>,
    last_handle: u64,
}

impl State {
    pub fn init() -> Result<MutexGuard<'static, Self>> {
        STATE.get_or_init(|| {
            crate::logging::init();
            let gpus = Gpu::visible(&Settings::from_env().inspect_err(|error| log::error!("{error}"))?);
            ensure!(!gpus.is_empty(), NO_DEVICE, "FI_SOFTEFA_GPUS or CUDA_VISIBLE_DEVICES leaves no GPU");
            drop(Memory::lock().inspect_err(|error| log::error!("{error}"))?);
            let objects =
                (0..gpus.len() as i32).map(|ordinal| (primary(ordinal), Object::Context(ordinal))).collect();
            let state = Self { gpus, objects, host_memory: BTreeMap::new(), last_handle: 2 * FIRST_PRIMARY };
            Ok((Process::current(), Mutex::new(state)))
        });
        Self::lock()
    }

    pub fn lock() -> Result<MutexGuard<'static, Self>> {
        let state = STATE.get().ok_or_else(|| err!(NOT_INITIALIZED, "cuInit has not been called"))?;
        let (process, state) = state.as_ref().map_err(Clone::clone)?;
        process.check().map(|()| state.lock())
    }

    pub fn gpu(&self, ordinal: i32) -> Result<&Gpu> {
        self.gpus.get(ordinal as usize).ok_or_else(|| err!(INVALID_DEVICE, "there is no GPU {ordinal}"))
    }

    /// -1 for a GPU that is not visible.
    pub fn ordinal_of(&self, pages: &Pages) -> i32 {
        self.gpus.iter().position(|gpu| gpu.number == pages.gpu).map_or(-1, |ordinal| ordinal as i32)
    }

    pub fn add(&mut self, object: Object) -> u64 {
        self.last_handle += 16;
        self.objects.insert(self.last_handle, object);
        self.last_handle
    }

    /// Gives what `pick` finds in an object, which is `None` if that is of another kind.
    pub fn with<'a, T>(
        &'a mut self,
        handle: u64,
        pick: impl FnOnce(&'a mut Object) -> Option<T>,
    ) -> Result<T> {
        self.objects
            .get_mut(&handle)
            .and_then(pick)
            .ok_or_else(|| err!(INVALID_HANDLE, "{handle:#x} is no such object"))
    }

    pub fn device_of(&self, context: u64) -> Result<i32> {
        match self.objects.get(&context) {
            Some(Object::Context(ordinal)) => Ok(*ordinal),
            _ => Err(err!(INVALID_CONTEXT, "the thread has no current context, or names one that is gone")),
        }
    }

    pub fn check_stream(&mut self, stream: u64) -> Result<()> {
        self.device_of(current_context())?;
        if stream <= 2 {
            Ok(())
        } else {
            self.with(stream, |object| matches!(object, Object::Stream).then_some(()))
        }
    }

    pub fn host_range(&self, range: Range<u64>) -> Option<&Pinned> {
        self.host_memory
            .range(..range.end)
            .next_back()
            .map(|(_, found)| found)
            .filter(|found| found.range.end > range.start)
    }
}

pub fn primary(ordinal: i32) -> u64 {
    FIRST_PRIMARY + ordinal as u64
}

/// 0 if there is none.
pub fn current_context() -> u64 {
    CONTEXTS.with_borrow(|stack| stack.last().copied()).unwrap_or(0)
}

/// The ordinal of the current context's device.
pub fn current_device() -> Result<i32> {
    State::lock()?.device_of(current_context())
}
