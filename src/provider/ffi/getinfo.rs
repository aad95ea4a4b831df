//! `fi_getinfo`, and `fi_info` to and from C.

use std::ffi::c_void;
use std::ptr::null_mut;

use zerocopy::IntoBytes;

use super::core::{core, is_asked_for};
use super::*;
use crate::efa::{Context, Devices};
use crate::provider::av::RawAddr;
use crate::provider::info::{Flavor, Info, Offer};

/// Set by utility providers that look for something to sit on.
const LAYERING: u64 = 1 << 59;

/// Memory that `fi_freeinfo` can free. NULL if there is none to be had.
pub fn c_copy(bytes: &[u8], spare: usize) -> *mut c_void {
    // SAFETY: the copy goes into a fresh allocation that is long enough.
    unsafe {
        let copy = libc::calloc(bytes.len() + spare, 1);
        if !copy.is_null() {
            copy.copy_from(bytes.as_ptr().cast(), bytes.len());
        }
        copy
    }
}

pub fn c_text(text: impl AsRef<[u8]>) -> *mut c_char {
    c_copy(text.as_ref(), 1).cast()
}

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
            wants_isolation: domain.is_some()
                && ((known >= version(1, 20) && *tail(DOMAIN_MAX_EP_AUTH_KEY).cast::<usize>() != 0)
                    || (known >= version(2, 0) && *tail(DOMAIN_MAX_GROUP_ID).cast::<u32>() != 0)),
            wants_pci: bus.is_some_and(|bus| bus.bus_type == FI_BUS_PCI),
        })
    }
}

/// The open fabric and domain that hints may name, to restrict the answer to them.
#[derive(Clone, Copy, Default)]
struct Opened {
    fabric: *mut fid,
    domain: *mut fid,
}

impl Opened {
    /// # Safety
    /// Each is NULL, or an open object.
    unsafe fn check(self, offer: &Offer) -> Result<(), String> {
        // SAFETY: the caller's promise.
        let (fabric, domain) =
            unsafe { (body::<fabric::Fabric>(self.fabric), body::<domain::Domain>(self.domain)) };
        let fabric_fits = self.fabric.is_null()
            || fabric.is_ok_and(|open| open.0.direct == (offer.flavor == Flavor::Direct));
        let domain_fits = self.domain.is_null()
            || domain.is_ok_and(|domain::Domain(open)| {
                (open.flavor, open.pd.context.dev_idx) == (offer.flavor, offer.dev_idx)
                    && (!open.serialized || offer.domain.threading == FI_THREAD_DOMAIN)
            });
        if fabric_fits && domain_fits {
            Ok(())
        } else {
            Err("the open fabric or domain in the hints is another one".into())
        }
    }
}

fn allocate(offer: &Offer, context: &Context, opened: Opened, api_version: u32) -> Result<*mut fi_info> {
    let core = core()?;
    // SAFETY: `fi_dupinfo(NULL)` gives a zeroed info with all its attributes, at the library's size.
    unsafe {
        let info =
            (core.dupinfo)(std::ptr::null()).as_mut().ok_or_else(|| err!(libc::ENOMEM, "out of memory"))?;
        (*info.fabric_attr).api_version = api_version;
        (info.caps, info.mode, info.addr_format) = (offer.caps, offer.mode, FI_ADDR_EFA);
        (info.src_addr, info.src_addrlen) = (c_copy(offer.src_addr.as_bytes(), 0), size_of::<RawAddr>());
        if let Some(dest_addr) = offer.dest_addr {
            (info.dest_addr, info.dest_addrlen) = (c_copy(dest_addr.as_bytes(), 0), size_of::<RawAddr>());
        }
        (*info.tx_attr, *info.rx_attr, *info.ep_attr) = (offer.tx, offer.rx, offer.ep);
        *info.domain_attr =
            fi_domain_attr { domain: opened.domain, name: c_text(&offer.domain_name), ..offer.domain };
        if core.version >= version(2, 5) {
            for offset in [DOMAIN_MAX_CNTR_VALUE, DOMAIN_MAX_ERR_CNTR_VALUE] {
                *info.domain_attr.byte_add(offset).cast() = u64::MAX;
            }
        }
        ((*info.fabric_attr).fabric, (*info.fabric_attr).name) =
            (opened.fabric, c_text(offer.flavor.fabric().to_bytes()));
        info.nic = nic::describe(context);
        Ok(info)
    }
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
        let devices = devices.map_err(|error| Error { errno: libc::ENODATA, ..error })?;
        let opened = hints.as_ref().map_or_else(Opened::default, |hints| Opened {
            fabric: hints.fabric_attr.as_ref().map_or(null_mut(), |attr| attr.fabric),
            domain: hints.domain_attr.as_ref().map_or(null_mut(), |attr| attr.domain),
        });
        let hints = (!hints.is_null()).then(|| read_info(hints, api_version)).transpose()?;
        let (node, service, mut tail) = (text(node), text(service), out);
        for (flavor, context) in Flavor::ALL
            .into_iter()
            .flat_map(|flavor| devices.contexts.iter().map(move |context| (flavor, context)))
        {
            let mut offer = Offer::new(context, flavor);
            let verdict = offer
                .locate(node.as_deref(), service.as_deref(), flags)
                .and_then(|()| offer.fit(hints.as_ref(), api_version));
            if let Err(why) = verdict.and_then(|()| opened.check(&offer)) {
                log::info!("{} on fabric {:?} is ruled out: {why}", offer.domain_name, flavor.fabric());
                continue;
            }
            *tail = allocate(&offer, context, opened, api_version).inspect_err(|_| {
                let _ = core().map(|core| (core.freeinfo)(out.replace(null_mut())));
            })?;
            tail = &raw mut (**tail).next;
        }
        ensure!(tail != out, libc::ENODATA, "no entry fits the hints");
        Ok(())
    })
}
