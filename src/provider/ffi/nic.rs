//! The `fid_nic` in each info, which libfabric copies, prints and frees through its table.

use std::ffi::{c_char, c_int};

use super::args::c_text;
use super::args::{copy_text, text, write};
use super::object::guard;
use crate::efa::Context;
use crate::instance::PciAddress;
use crate::provider::abi::constants::{FI_BUS_PCI, FI_CLASS_NIC, FI_DUP, FI_LINK_UP};
use crate::provider::abi::structs::{
    fi_bus_attr, fi_device_attr, fi_link_attr, fi_ops, fi_pci_attr, fid, fid_nic,
};

table!(OPS: fi_ops { close: close, control: control, tostr: tostr });

#[repr(C)]
struct Nic {
    nic: fid_nic,
    device: fi_device_attr,
    bus: fi_bus_attr,
    link: fi_link_attr,
}

fn strings(nic: &mut Nic) -> [&mut *mut c_char; 8] {
    let Nic {
        device: fi_device_attr { name, device_id, device_version, vendor_id, driver, firmware },
        link,
        ..
    } = nic;
    [name, device_id, device_version, vendor_id, driver, firmware, &mut link.address, &mut link.network_type]
}

fn allocate(nic: Nic) -> *mut fid_nic {
    let nic = Box::into_raw(Box::new(nic));
    // SAFETY: a fresh allocation.
    unsafe {
        (*nic).nic = fid_nic {
            fid: fid { fclass: FI_CLASS_NIC, ops: &OPS.0, ..Default::default() },
            device_attr: &raw mut (*nic).device,
            bus_attr: &raw mut (*nic).bus,
            link_attr: &raw mut (*nic).link,
            ..Default::default()
        };
    }
    nic.cast()
}

pub fn describe(context: &Context) -> *mut fid_nic {
    allocate(Nic {
        nic: fid_nic::default(),
        device: fi_device_attr {
            name: c_text(context.name()),
            device_id: c_text(format!("{:#x}", context.profile.part_id)),
            device_version: c_text("6"),
            vendor_id: c_text(format!("{:#x}", context.profile.vendor_id)),
            driver: c_text("efa"),
            firmware: c_text("0.0.0.0"),
        },
        bus: context.pci().map_or_else(fi_bus_attr::default, |PciAddress { bus, slot, function }| {
            fi_bus_attr {
                bus_type: FI_BUS_PCI,
                attr: fi_pci_attr { domain_id: 0, bus_id: bus, device_id: slot, function_id: function },
            }
        }),
        link: fi_link_attr {
            address: c_text(format!("EFA-{}", context.gid())),
            mtu: context.profile.mtu,
            speed: context.profile.link_bits_per_second as usize,
            state: FI_LINK_UP,
            network_type: c_text("Ethernet"),
        },
    })
}

unsafe extern "C" fn close(nic: *mut Nic) -> c_int {
    // SAFETY: `allocate` made it, and `c_text` its strings.
    unsafe { strings(&mut Box::from_raw(nic)).into_iter().for_each(|string| libc::free(string.cast())) };
    0
}

unsafe extern "C" fn control(nic: *const Nic, command: c_int, out: *mut *mut fid_nic) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        ensure!(command == FI_DUP && !out.is_null(), libc::ENOSYS, "a NIC can only be copied");
        let mut copy = nic.read();
        strings(&mut copy).into_iter().for_each(|string| *string = c_text(text(*string).unwrap_or_default()));
        write(out, allocate(copy))
    })
}

fn bus_lines(bus: &fi_bus_attr) -> String {
    let fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr;
    let ids = [
        ("domain", domain_id),
        ("bus", bus_id.into()),
        ("device", device_id.into()),
        ("function", function_id.into()),
    ];
    let ids = ids.map(|(name, id)| format!("                {name}_id: {id}\n")).concat();
    match bus.bus_type {
        FI_BUS_PCI => format!("            bus_type: FI_BUS_PCI\n            fi_pci_attr:\n{ids}"),
        _ => "            bus_type: FI_BUS_UNKNOWN\n".into(),
    }
}

unsafe extern "C" fn tostr(nic: *const Nic, buf: *mut c_char, len: usize) -> c_int {
    // SAFETY: the caller's pointers. As in the core's own, the text goes after what is there.
    guard(|| unsafe {
        let Nic { device, bus, link, .. } = &*nic;
        let field = |name: &str, value: String| format!("            {name}: {value}\n");
        let string = |name, ptr: *mut c_char| field(name, text(ptr).unwrap_or_default());
        let lines = [
            "    nic:\n        fi_device_attr:\n".into(),
            string("name", device.name),
            string("device_id", device.device_id),
            string("device_version", device.device_version),
            string("vendor_id", device.vendor_id),
            string("driver", device.driver),
            string("firmware", device.firmware),
            "        fi_bus_attr:\n".into(),
            bus_lines(bus),
            "        fi_link_attr:\n".into(),
            string("address", link.address),
            field("mtu", link.mtu.to_string()),
            field("speed", link.speed.to_string()),
            field("state", "FI_LINK_UP".into()),
            string("network_type", link.network_type),
        ];
        let used = libc::strnlen(buf, len);
        copy_text(lines.concat().as_bytes(), buf.add(used), len - used);
        Ok(())
    })
}
