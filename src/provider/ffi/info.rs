//! Reading a caller's `fi_info`.

use std::ffi::c_void;

use super::args::{array, read, text};
use super::core::core;
use crate::error::Result;
use crate::provider::abi::constants::{FI_BUS_PCI, version};
use crate::provider::abi::structs::{DOMAIN_MAX_EP_AUTH_KEY, DOMAIN_MAX_GROUP_ID, fi_info};
use crate::provider::info::Info;

/// # Safety
/// The caller's pointer, to an info of a program written for `api_version`.
pub unsafe fn read_info(info: *const fi_info, api_version: u32) -> Result<Info> {
    // Later fields exist only if both the program and the library that allocated know them.
    let known = api_version.min(core()?.version);
    // SAFETY: the caller's promise.
    unsafe {
        let info = read(info, "the info")?;
        let address = |ptr: *mut c_void, len| {
            (!ptr.is_null()).then(|| array(ptr.cast::<u8>(), len).map(<[u8]>::to_vec)).transpose()
        };
        let (domain, tail) = (info.domain_attr.as_ref().copied(), |offset| info.domain_attr.byte_add(offset));
        let bus = info.nic.as_ref().and_then(|nic| nic.bus_attr.as_ref());
        Ok(Info {
            caps: info.caps,
            mode: info.mode,
            addr_format: info.addr_format,
            src_addr: address(info.src_addr, info.src_addrlen)?,
            dest_addr: address(info.dest_addr, info.dest_addrlen)?,
            tx: info.tx_attr.as_ref().copied(),
            rx: info.rx_attr.as_ref().copied(),
            ep: info.ep_attr.as_ref().copied().unwrap_or_default(),
            domain,
            domain_name: domain.and_then(|domain| text(domain.name)),
            fabric_name: info.fabric_attr.as_ref().and_then(|fabric| text(fabric.name)),
            wants_auth_keys: domain.is_some()
                && known >= version(1, 20)
                && *tail(DOMAIN_MAX_EP_AUTH_KEY).cast::<usize>() != 0,
            wants_peer_groups: domain.is_some()
                && known >= version(2, 0)
                && *tail(DOMAIN_MAX_GROUP_ID).cast::<u32>() != 0,
            pci_bus: bus.filter(|bus| bus.bus_type == FI_BUS_PCI).map(|bus| bus.attr.bus_id),
        })
    }
}
