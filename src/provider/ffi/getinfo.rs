//! `fi_getinfo`, and `fi_info` to and from C.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use zerocopy::IntoBytes;

use super::args::{c_copy, c_text};
use super::args::{text, write};
use super::core::{core, is_asked_for};
use super::fabric;
use super::info::read_info;
use super::object::{body, guard};
use super::{domain, nic, opened};
use crate::efa::{Context, Devices};
use crate::error::Result;
use crate::provider::abi::constants::{FI_ADDR_EFA, FI_PROV_ATTR_ONLY, FI_THREAD_DOMAIN, version};
use crate::provider::abi::structs::{
    DOMAIN_MAX_CNTR_VALUE, DOMAIN_MAX_ERR_CNTR_VALUE, fi_domain_attr, fi_info, fid,
};
use crate::provider::av::RawAddr;
use crate::provider::aws::{Aws, Place};
use crate::provider::info::{Attrs, Flavor, Info};

/// Set by utility providers that look for something to sit on.
const LAYERING: u64 = 1 << 59;

/// The open fabric and domain that hints may name, to restrict the answer to them.
#[derive(Clone, Copy, Default)]
struct Opened {
    fabric: *mut fid,
    domain: *mut fid,
}

impl Opened {
    /// # Safety
    /// Each is NULL, or an open object.
    unsafe fn suits(self, attrs: &Attrs) -> bool {
        // SAFETY: the caller's promise.
        let (fabric, domain) =
            unsafe { (body::<fabric::Fabric>(self.fabric), body::<domain::Domain>(self.domain)) };
        let fabric_fits = self.fabric.is_null()
            || fabric.is_ok_and(|open| open.0.direct == (attrs.flavor == Flavor::Direct));
        let domain_fits = self.domain.is_null()
            || domain.is_ok_and(|domain::Domain(open)| {
                (open.flavor, open.pd.context.dev_idx) == (attrs.flavor, attrs.dev_idx)
                    && (!open.serialized || attrs.domain.threading == FI_THREAD_DOMAIN)
            });
        fabric_fits && domain_fits
    }
}

fn allocate(attrs: &Attrs, context: &Context, opened: Opened, api_version: u32) -> Result<*mut fi_info> {
    let core = core()?;
    // SAFETY: `fi_dupinfo(NULL)` gives a zeroed info with all its attributes, at the library's size.
    unsafe {
        let info =
            (core.dupinfo)(std::ptr::null()).as_mut().ok_or_else(|| err!(libc::ENOMEM, "out of memory"))?;
        (*info.fabric_attr).api_version = api_version;
        (info.caps, info.mode, info.addr_format) = (attrs.caps, attrs.mode, FI_ADDR_EFA);
        (info.src_addr, info.src_addrlen) = (c_copy(attrs.src_addr.as_bytes(), 0), size_of::<RawAddr>());
        if let Some(dest_addr) = attrs.dest_addr {
            (info.dest_addr, info.dest_addrlen) = (c_copy(dest_addr.as_bytes(), 0), size_of::<RawAddr>());
        }
        (*info.tx_attr, *info.rx_attr, *info.ep_attr) = (attrs.tx, attrs.rx, attrs.ep);
        *info.domain_attr =
            fi_domain_attr { domain: opened.domain, name: c_text(&attrs.domain_name), ..attrs.domain };
        if core.version >= version(2, 5) {
            for offset in [DOMAIN_MAX_CNTR_VALUE, DOMAIN_MAX_ERR_CNTR_VALUE] {
                *info.domain_attr.byte_add(offset).cast() = u64::MAX;
            }
        }
        ((*info.fabric_attr).fabric, (*info.fabric_attr).name) =
            (opened.fabric, c_text(attrs.flavor.fabric().to_bytes()));
        info.nic = nic::describe(context);
        Ok(info)
    }
}

/// Unless strict, AWS's entries stand in only where we have none.
fn entries(devices: &Devices, place: Place, hints: Option<&Info>, api_version: u32) -> Result<Vec<Attrs>> {
    let (mut ours, mut theirs, mut their_reason) = (Vec::new(), Vec::new(), None);
    let models =
        devices.contexts.iter().map(|context| Aws::new(context, api_version)).collect::<Result<Vec<_>>>()?;
    for flavor in Flavor::ALL {
        for (context, aws) in devices.contexts.iter().zip(&models) {
            let (mut attrs, their_entry) = (Attrs::new(context, flavor), aws.entry(flavor, place, hints));
            let fit = attrs
                .locate(place.node, place.service, place.flags)
                .and_then(|()| attrs.fit(hints, api_version));
            if let Some(why) = if aws.is_strict { their_entry.as_ref().err() } else { fit.as_ref().err() } {
                log::info!("{} on fabric {:?} is ruled out: {why}", attrs.domain_name, flavor.fabric());
            } else if !aws.is_strict {
                their_reason = their_reason.or(their_entry.as_ref().err().cloned());
                ours.push(attrs);
            }
            theirs.extend(their_entry);
        }
    }
    if let (Some(why), true) = (their_reason, theirs.is_empty()) {
        models[0].has_no_entry(&why);
    }
    Ok(if ours.is_empty() { theirs } else { ours })
}

pub unsafe extern "C" fn getinfo(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the caller's pointers, and infos that `allocate` made.
    guard(|| unsafe {
        write(out, null_mut())?;
        ensure!(flags & LAYERING == 0, libc::ENODATA, "no provider may sit on softefa");
        if flags & FI_PROV_ATTR_ONLY != 0 {
            return write(out, (core()?.dupinfo)(std::ptr::null()));
        }
        let fabric = hints.as_ref().and_then(|hints| hints.fabric_attr.as_ref());
        ensure!(
            is_asked_for(fabric.and_then(|fabric| text(fabric.prov_name)).as_deref()),
            libc::ENODATA,
            "softefa is not named by FI_PROVIDER or prov_name, nor found through FI_PROVIDER_PATH"
        );
        // The core reduces every failure to "no data", so the cause is said here.
        let devices = Devices::open().inspect_err(|error| match error.errno {
            libc::ENODEV => log::info!("{error}"),
            _ => log::error!("{error}"),
        });
        let devices = devices.map_err(|error| err!(libc::ENODATA, "{error}"))?;
        let opened = hints.as_ref().map_or_else(Opened::default, |hints| Opened {
            fabric: hints.fabric_attr.as_ref().map_or(null_mut(), |attr| attr.fabric),
            domain: hints.domain_attr.as_ref().map_or(null_mut(), |attr| attr.domain),
        });
        let hints = (!hints.is_null()).then(|| read_info(hints, api_version)).transpose()?;
        let (node, service, mut tail) = (text(node), text(service), out);
        let place = Place { node: node.as_deref(), service: service.as_deref(), flags };
        let found = entries(&devices, place, hints.as_ref(), api_version)
            .map_err(|error| err!(libc::ENODATA, "{error}"))?;
        for attrs in found.iter().filter(|attrs| opened.suits(attrs)) {
            let context = &devices.contexts[attrs.dev_idx];
            let opened = match opened {
                Opened { fabric, domain } if context.is_strict && fabric.is_null() && domain.is_null() => {
                    let [fabric, domain] = opened::find(attrs).map(std::ptr::with_exposed_provenance_mut);
                    Opened { fabric, domain }
                }
                named => named,
            };
            *tail = allocate(attrs, context, opened, api_version).inspect_err(|_| {
                let _ = core().map(|core| (core.freeinfo)(out.replace(null_mut())));
            })?;
            tail = &raw mut (**tail).next;
        }
        ensure!(tail != out, libc::ENODATA, "no entry fits the hints");
        Ok(())
    })
}
