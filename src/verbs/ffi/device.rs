//! Listing devices, and opening and closing them.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::{Arc, LazyLock, OnceLock};

use super::context::{Context, context_of, query_device_ex, query_port};
use super::object::{Object, control, or_minus_one, or_null, read};
use super::{cq, pd, post, qp};
use crate::efa::Profile;
use crate::error::{Context as _, Result};
use crate::os::abi::{Entry, Text};
use crate::settings::{MAX_DEVICES, Settings};
use crate::verbs::abi::{
    IBV_NODE_UNSPECIFIED, IBV_TRANSPORT_UNSPECIFIED, ibv_context, ibv_context_ops, ibv_device, verbs_context,
};
use crate::verbs::channel::Channel;
use crate::verbs::device::Device;
use crate::verbs::direct;

/// With fewer than two, libfabric refuses every wait object.
pub const COMP_VECTORS: u32 = 32;

struct Listed(ibv_device);

// SAFETY: its only pointers are NULL.
unsafe impl Send for Listed {}
// SAFETY: as for Send.
unsafe impl Sync for Listed {}

/// A context points at its device for longer than a list lasts, so these are never freed.
static LISTED: [OnceLock<Listed>; MAX_DEVICES as usize] = [const { OnceLock::new() }; _];
static SYSFS: LazyLock<CString> = LazyLock::new(|| {
    CString::new(std::env::var_os("SYSFS_PATH").unwrap_or("/sys".into()).into_vec()).unwrap_or_default()
});

fn listed(index: u8, settings: &Settings) -> *const ibv_device {
    let (sysfs, name) = (SYSFS.to_string_lossy(), Profile::of(settings, index).device_name(index));
    let text = |text: String| Text::from(text.as_str());
    let make = || {
        Listed(ibv_device {
            node_type: IBV_NODE_UNSPECIFIED,
            transport_type: IBV_TRANSPORT_UNSPECIFIED,
            name: name.as_str().into(),
            dev_name: format!("uverbs{index}").as_str().into(),
            dev_path: text(format!("{sysfs}/class/infiniband_verbs/uverbs{index}")),
            ibdev_path: text(format!("{sysfs}/class/infiniband/{name}")),
            ..Default::default()
        })
    };
    &LISTED[usize::from(index)].get_or_init(make).0
}

fn index_of(device: *const ibv_device) -> Result<usize> {
    let is_it =
        |listed: &OnceLock<Listed>| listed.get().is_some_and(|listed| std::ptr::eq(&listed.0, device));
    LISTED
        .iter()
        .position(is_it)
        .ok_or_else(|| err!(libc::ENODEV, "the device is not from ibv_get_device_list"))
}

pub unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *const ibv_device {
    crate::logging::init();
    // SAFETY: the caller's pointer, and an array with room for a NULL at its end.
    or_null(|| unsafe {
        let settings = Settings::from_env().inspect_err(|error| log::error!("{error}"))?;
        let list =
            libc::calloc(usize::from(settings.devices) + 1, size_of::<usize>()).cast::<*const ibv_device>();
        ensure!(!list.is_null(), libc::ENOMEM, "out of memory");
        (0..settings.devices).for_each(|index| list.add(index.into()).write(listed(index, &settings)));
        count.as_mut().into_iter().for_each(|count| *count = settings.devices.into());
        Ok(list)
    })
}

pub unsafe extern "C" fn ibv_free_device_list(list: *mut *const ibv_device) {
    // SAFETY: it came from `calloc`.
    unsafe { libc::free(list.cast()) }
}

pub extern "C" fn ibv_get_device_name(device: *const ibv_device) -> *const c_char {
    device.wrapping_byte_add(std::mem::offset_of!(ibv_device, name)).cast()
}

pub extern "C" fn ibv_get_device_index(device: *const ibv_device) -> c_int {
    or_minus_one(|| Ok(index_of(device)? as c_int))
}

pub extern "C" fn ibv_get_device_guid(device: *const ibv_device) -> u64 {
    control(|| Ok(Device::open(index_of(device)?)?.guid())).unwrap_or(0)
}

pub extern "C" fn ibv_open_device(listed: *const ibv_device) -> *mut ibv_context {
    or_null(|| {
        // Programs print no more than the errno.
        let device = Device::open(index_of(listed)?).inspect_err(|error| log::error!("{error}"))?;
        let async_events = Channel::new()?;
        let context = ibv_context {
            device: listed,
            ops: ibv_context_ops {
                poll_cq: cq::poll_cq as Entry,
                req_notify_cq: cq::req_notify_cq as Entry,
                post_send: post::post_send as Entry,
                post_recv: post::post_recv as Entry,
                ..Default::default()
            },
            cmd_fd: -1,
            async_fd: async_events.as_fd().as_raw_fd(),
            num_comp_vectors: COMP_VECTORS as c_int,
            // It says that a `verbs_context` lies in front.
            abi_compat: usize::MAX,
            ..Default::default()
        };
        let extended = verbs_context {
            query_port: query_port as Entry,
            query_device_ex: query_device_ex as Entry,
            alloc_td: pd::alloc_td as Entry,
            dealloc_td: pd::dealloc_td as Entry,
            alloc_parent_domain: pd::alloc_parent_domain as Entry,
            create_cq_ex: cq::create_cq_ex as Entry,
            create_qp_ex: qp::create_qp_ex as Entry,
            sz: size_of::<verbs_context>(),
            context,
            ..Default::default()
        };
        let made = Object::create(&Arc::default(), Vec::new(), |_| {
            Ok((extended, Context { device, async_events }))
        })?;
        Ok(made.wrapping_byte_add(std::mem::offset_of!(verbs_context, context)).cast())
    })
}

/// As the kernel would, it destroys all that the program has left.
pub unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the caller's pointer, and its promise to use none of the context's objects again.
    or_minus_one(|| unsafe {
        direct::catch_up();
        context_of(context)?.family.clone().free_all();
        Ok(0)
    })
}

pub extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    control(|| Ok(SYSFS.as_ptr())).unwrap_or(c"/sys".as_ptr())
}

/// Gives the length of the text, without its line end.
pub unsafe extern "C" fn ibv_read_sysfs_file(
    directory: *const c_char,
    name: *const c_char,
    into: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: the caller's C strings, and its buffer of `size` bytes.
    or_minus_one(|| unsafe {
        let part = |text| read(text).map(|_| Path::new(OsStr::from_bytes(CStr::from_ptr(text).to_bytes())));
        let bytes = std::fs::read(part(directory)?.join(part(name)?)).context("cannot read from sysfs")?;
        let text = bytes.strip_suffix(b"\n").unwrap_or(&bytes);
        ensure!(text.len() < size, libc::ENOMEM, "the buffer is too small");
        into.copy_from(text.as_ptr(), text.len());
        into.add(text.len()).write(0);
        Ok(text.len() as c_int)
    })
}
