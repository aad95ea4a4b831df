//! Opening and asking about devices.

use std::ffi::{c_char, c_int};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::boundary::{
    Growable, Handle, Out, flag_if, guard, object, publish, read_text, withdraw, write_struct,
};
use crate::efa::shared::Background;
use crate::efa::{Access, Context, Devices, Doorbells, MAX_VAR};
use crate::error::Result;
use crate::os::fork::PerProcess;

/// An open device.
pub struct efa_context;

impl Handle for efa_context {
    type Object = OpenContext;
    const NAME: &str = "context";
}

/// Every object made through the C API holds this, which is how its use is counted.
pub struct OpenContext {
    pub context: Arc<Context>,
    // Made on first use, so that a program that only asks questions gets no thread and no file.
    pub background: OnceLock<Background>,
    doorbells: OnceLock<Arc<Doorbells>>,
    making: Mutex<()>,
}

impl OpenContext {
    fn new(context: &Arc<Context>) -> Self {
        Self {
            context: context.clone(),
            background: OnceLock::new(),
            doorbells: OnceLock::new(),
            making: Mutex::new(()),
        }
    }

    pub fn background(&self) -> Result<&Background> {
        self.once(&self.background, || Background::start(&self.context))
    }

    pub fn doorbells(&self) -> Result<&Arc<Doorbells>> {
        self.once(&self.doorbells, || Doorbells::open(&self.context).map(Arc::new))
    }

    fn once<'a, T>(&self, cell: &'a OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&'a T> {
        let _making = self.making.lock();
        cell.get().map_or_else(|| make().map(|made| cell.get_or_init(|| made)), Ok)
    }
}

/// A context to make something on.
pub fn working(ctx: *mut efa_context) -> Result<Arc<OpenContext>> {
    let open = object(ctx)?;
    open.context.check_alive().map(|()| open)
}

struct Opened {
    inits: usize,
    handles: Vec<usize>,
    _devices: Arc<Devices>,
}

static OPENED: PerProcess<Mutex<Option<Opened>>> = PerProcess::new();

fn handle(number: &usize) -> *mut efa_context {
    std::ptr::without_provenance_mut(*number)
}

/// Opens a context on every device. Calls are counted, and the libfabric provider may use the
/// devices at the same time. Gives -ENODEV if there are none. A failure leaves nothing open.
#[unsafe(no_mangle)]
pub extern "C" fn efa_device_init() -> c_int {
    guard(|| {
        match &mut *OPENED.get().lock() {
            Some(opened) => opened.inits += 1,
            closed => {
                let devices = Devices::open()?;
                let open =
                    |context: &Arc<Context>| publish::<efa_context>(Arc::new(OpenContext::new(context)));
                let handles = devices.contexts.iter().map(|context| open(context).addr()).collect();
                *closed = Some(Opened { inits: 1, handles, _devices: devices });
            }
        }
        Ok(())
    })
}

/// Undoes one efa_device_init. The last closes every context, or gives -EBUSY and closes none
/// while a PD or any other object made on them exists.
#[unsafe(no_mangle)]
pub extern "C" fn efa_device_free() -> c_int {
    guard(|| {
        let mut slot = OPENED.get().lock();
        let opened =
            slot.as_mut().ok_or_else(|| err!(libc::EINVAL, "efa_device_init has not been called"))?;
        if opened.inits > 1 {
            opened.inits -= 1;
            return Ok(());
        }
        for number in &opened.handles {
            let open = object(handle(number))?;
            ensure!(
                Arc::strong_count(&open) == 2,
                libc::EBUSY,
                "a PD or another object on {} is in use",
                open.context.name()
            );
        }
        let closed: Vec<_> = opened.handles.iter().map(|number| withdraw(handle(number))).collect();
        *slot = None;
        // Closing waits for a running handler, which may be making a call that takes the lock.
        drop(slot);
        drop(closed);
        Ok(())
    })
}

/// A fresh array of the open contexts, in device order and ending in NULL, with their number in
/// *num_ctx. On failure, NULL and 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_device_get_context_list(num_ctx: *mut c_int) -> *mut *mut efa_context {
    let mut list = std::ptr::null_mut::<*mut efa_context>();
    // SAFETY: the caller's pointer, and an array that calloc has made long enough.
    guard(|| unsafe {
        Out::new(num_ctx)?.set(0)?;
        let opened = OPENED.get().lock();
        let handles = &opened
            .as_ref()
            .ok_or_else(|| err!(libc::EINVAL, "efa_device_init has not been called"))?
            .handles;
        list = libc::calloc(handles.len() + 1, size_of::<usize>()).cast();
        ensure!(!list.is_null(), libc::ENOMEM, "out of memory");
        handles.iter().enumerate().for_each(|(index, number)| list.add(index).write(handle(number)));
        Out::new(num_ctx)?.set(handles.len() as c_int)
    });
    list
}

/// Frees the array only. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_device_free_context_list(list: *mut *mut efa_context) {
    // SAFETY: it came from calloc above.
    unsafe { libc::free(list.cast()) }
}

/// efa_device_attr.caps: the device has RDMA read.
pub const EFA_DEVICE_RDMA_READ: u32 = 1;
/// It has RDMA write.
pub const EFA_DEVICE_RDMA_WRITE: u32 = 2;

/// efa_device_attr.condition: the port is down.
pub const EFA_DEVICE_PORT_DOWN: u32 = 1;
/// The device has had a fatal error.
pub const EFA_DEVICE_FATAL: u32 = 2;

/// A device's identity and limits. The limits hold for all of a host's processes together.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_device_attr {
    pub dev_idx: u32,
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub max_qp: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_pd: u32,
    pub max_ah: u32,
    pub max_sq_wr: u32,
    /// Receive work requests times their SGEs.
    pub max_rq_wr: u32,
    pub max_sq_sge: u32,
    pub max_rq_sge: u32,
    pub max_rdma_sge: u32,
    pub max_inline_data: u32,
    /// The largest send.
    pub max_msg_size: u32,
    pub max_rdma_size: u64,
    pub max_mr_size: u64,
    pub gid: [u8; 16],
    pub name: [c_char; 32],
    pub caps: u32,
    /// What is wrong with it now: 0 if nothing.
    pub condition: u32,
    /// Doorbell pages, for each user.
    pub max_var: u32,
    pub reserved: u32,
}

// SAFETY: integers only.
unsafe impl Growable for efa_device_attr {}

/// Fills *attr, of `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_query_device(
    ctx: *mut efa_context,
    attr: *mut efa_device_attr,
    size: usize,
) -> c_int {
    guard(|| {
        let context = &object(ctx)?.context;
        let mut name = [0; 32];
        name.iter_mut().zip(context.name().bytes()).for_each(|(slot, byte)| *slot = byte as c_char);
        let (profile, rights, condition) = (&context.profile, context.rights(), context.condition());
        let value = efa_device_attr {
            dev_idx: context.dev_idx as u32,
            vendor_id: profile.vendor_id,
            vendor_part_id: profile.part_id,
            max_qp: profile.max_qp as u32,
            max_cq: profile.max_cq as u32,
            max_cqe: profile.max_cqe as u32,
            max_mr: profile.max_mr as u32,
            max_pd: profile.max_pd as u32,
            max_ah: profile.max_ah as u32,
            max_sq_wr: profile.max_sq_wr as u32,
            max_rq_wr: profile.max_rq_descriptors as u32,
            max_sq_sge: profile.max_send_sge as u32,
            max_rq_sge: profile.max_recv_sge as u32,
            max_rdma_sge: profile.max_rdma_sge as u32,
            max_inline_data: profile.max_inline as u32,
            max_msg_size: profile.mtu as u32,
            max_rdma_size: profile.max_rdma as u64,
            max_mr_size: profile.max_mr_size as u64,
            gid: context.gid().to_bytes(),
            name,
            caps: flag_if(rights.contains(Access::REMOTE_READ), EFA_DEVICE_RDMA_READ)
                | flag_if(rights.contains(Access::REMOTE_WRITE), EFA_DEVICE_RDMA_WRITE),
            condition: flag_if(condition.port_down, EFA_DEVICE_PORT_DOWN)
                | flag_if(condition.fatal, EFA_DEVICE_FATAL),
            max_var: MAX_VAR as u32,
            reserved: 0,
        };
        // SAFETY: the caller's pointer.
        unsafe { write_struct(attr, size, &value) }
    })
}

/// Reads one of EFA's hardware counters, such as "tx_bytes": the device's total over all of this
/// user's processes on the host, past and present. Gives -ENOENT for an unknown name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_read_counter(
    ctx: *mut efa_context,
    name: *const c_char,
    value: *mut u64,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (name, value) = unsafe { (read_text(name)?.to_string_lossy(), Out::new(value)?) };
        let count = object(ctx)?.context.counter(&name);
        value.set(count.ok_or_else(|| err!(libc::ENOENT, "there is no counter {name:?}"))?)
    })
}
