//! Asynchronous events, and the faults that cause some of them.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use super::boundary::{Growable, check_array, deadline, guard, guard_count, object, read_text, write_struct};
use super::cq::efa_cq;
use super::device::efa_context;
use super::qp::efa_qp;
use crate::efa::shared::{Event, EventKind, Subject};

/// efa_event.event_type: a QP in SQD has finished the sends that it had started.
pub const EFA_EVENT_SQ_DRAINED: u32 = 1;
/// A QP has gone to ERR by itself.
pub const EFA_EVENT_QP_FATAL: u32 = 2;
/// A CQ had no room for a completion. Its QPs go to ERR.
pub const EFA_EVENT_CQ_OVERFLOW: u32 = 3;
/// The port has gone down.
pub const EFA_EVENT_PORT_DOWN: u32 = 4;
/// The port is up again.
pub const EFA_EVENT_PORT_UP: u32 = 5;
/// The device has failed. Its QPs go to ERR, and nothing can be made on it until it is opened anew.
pub const EFA_EVENT_DEVICE_FATAL: u32 = 6;

/// An asynchronous event. Fields that do not apply are 0.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_event {
    pub event_type: u32,
    pub qp_num: u32,
    pub qp: *mut efa_qp,
    pub cq: *mut efa_cq,
    /// What the QP or the CQ was made with.
    pub user_data: u64,
}

// SAFETY: integers and handles.
unsafe impl Growable for efa_event {}

fn record(Event { kind, subject, owner }: Event) -> efa_event {
    let (qp_num, qp, cq) = match subject {
        Subject::Device => (0, 0, 0),
        Subject::Qp(qpn) => (qpn.into(), owner.handle, 0),
        Subject::Cq(handle) => (0, 0, handle),
    };
    efa_event {
        event_type: match kind {
            EventKind::Drained => EFA_EVENT_SQ_DRAINED,
            EventKind::QpFatal => EFA_EVENT_QP_FATAL,
            EventKind::CqOverflow => EFA_EVENT_CQ_OVERFLOW,
            EventKind::PortDown => EFA_EVENT_PORT_DOWN,
            EventKind::PortUp => EFA_EVENT_PORT_UP,
            EventKind::DeviceFatal => EFA_EVENT_DEVICE_FATAL,
        },
        qp_num,
        qp: std::ptr::without_provenance_mut(qp),
        cq: std::ptr::without_provenance_mut(cq),
        user_data: owner.user_data,
    }
}

/// Returns a descriptor that is readable while efa_get_event has an event. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn efa_event_fd(ctx: *mut efa_context) -> c_int {
    guard_count(|| Ok(object(ctx)?.background()?.events.as_fd().as_raw_fd() as usize))
}

/// Takes the oldest event that no handler is set for. Waits for `timeout_ms`, or for ever if that
/// is negative, and then gives -EAGAIN.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_get_event(
    ctx: *mut efa_context,
    timeout_ms: c_int,
    event: *mut efa_event,
    size: usize,
) -> c_int {
    guard(|| {
        check_array(event, 1, size)?;
        let taken = object(ctx)?.background()?.events.take(deadline(timeout_ms))?;
        // SAFETY: the caller's pointer.
        unsafe { write_struct(event, size, &record(taken)) }
    })
}

/// Called for one event at a time, on a thread of the library's. It may make any call of this API.
pub type efa_event_handler = Option<unsafe extern "C" fn(event: *const efa_event, arg: *mut c_void)>;

/// Sends the context's events, unread ones too, to `handler`; or with NULL, to efa_get_event again.
/// When this returns, the handler before is not running, unless it is the caller.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_set_event_handler(
    ctx: *mut efa_context,
    handler: efa_event_handler,
    arg: *mut c_void,
) -> c_int {
    let arg = arg.expose_provenance();
    guard(|| {
        object(ctx)?.background()?.events.set_handler(handler.map(|handler| {
            // SAFETY: the caller's function, with the argument that it gave.
            Arc::new(move |event| unsafe {
                handler(&record(event), std::ptr::with_exposed_provenance_mut(arg))
            }) as _
        }))
    })
}

/// Replaces this process's faults on the device with a list as FI_SOFTEFA_FAULTS takes it, such as
/// "port=down", "fatal" or "none". When this returns, the events that are due have been raised.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_set_faults(ctx: *mut efa_context, list: *const c_char) -> c_int {
    // SAFETY: the caller's string.
    guard(|| object(ctx)?.background()?.set_faults(&unsafe { read_text(list) }?.to_string_lossy()))
}
