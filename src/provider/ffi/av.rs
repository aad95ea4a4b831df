//! `fid_av`.

use std::ffi::{c_char, c_int, c_void};

use zerocopy::IntoBytes;

use super::args::{array, copy_out, copy_text, read, write};
use super::object::{Child, Class, Object, body, domain_of, guard, guard_count, open, report};
use crate::error::Result;
use crate::provider::abi::constants::{FI_ADDR_NOTAVAIL, FI_CLASS_AV, FI_MORE, FI_SYMMETRIC, FI_SYNC_ERR};
use crate::provider::abi::structs::{fi_av_attr, fi_ops_av, fid, fid_av};
use crate::provider::av::{self as inner, DGRAM_QKEY, RawAddr};
use crate::provider::domain::State;
use crate::provider::info::Flavor;

pub struct Av(pub Child);

object!(Av: fid_av, FI_CLASS_AV {});
table!(OPS: fi_ops_av { insert: insert, remove: remove, lookup: lookup, straddr: straddr });

impl Object for Av {
    fn stays(&self) -> bool {
        let is_bound =
            self.0.control(|state| state.eps.iter().any(|(_, ep)| ep.bindings.av == Some(self.0.index)));
        if is_bound {
            self.0.domain.aws.closed_in_use("an AV");
        }
        is_bound
    }

    fn close(&self) -> Result<()> {
        self.0.control(|state| state.objects.avs.remove(self.0.index));
        Ok(())
    }
}

impl Av {
    fn with<R>(&self, call: impl FnOnce(&mut inner::Av) -> R) -> R {
        self.0.control(|state| call(&mut state.objects.avs[self.0.index]))
    }
}

pub unsafe extern "C" fn av_open(
    domain: *mut fid,
    attr: *const fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        open(out, || {
            let (domain, asked) = (domain_of(domain)?, read(attr, "attr")?);
            ensure!(
                asked.name.is_null() && asked.flags & !FI_SYMMETRIC == 0,
                libc::ENOSYS,
                "EFA has no named or asynchronous AVs"
            );
            let chosen = domain.aws.av_open(asked)?;
            // It may be constant, unless something in it changes.
            if (chosen.r#type, chosen.count) != (asked.r#type, asked.count) {
                *attr.cast_mut() = chosen;
            }
            let child = Child::new(domain, |state| state.objects.avs.insert(inner::Av::default()));
            Ok((fid_av { fid: Av::fid(context), ops: &OPS.0 }, Av(child)))
        })
    })
}

unsafe extern "C" fn insert(
    av: *mut fid,
    addrs: *const [u8; 32],
    count: usize,
    fi_addrs: *mut u64,
    flags: u64,
    errors: *mut c_int,
) -> c_int {
    // SAFETY: the caller's pointers.
    guard_count(|| unsafe {
        let (av, addrs) = (body::<Av>(av)?, array(addrs, count)?);
        ensure!(
            flags & !(FI_MORE | FI_SYNC_ERR) == 0,
            libc::ENOSYS,
            "fi_av_insert does not take the flags {flags:#x}"
        );
        ensure!(
            flags & FI_SYNC_ERR == 0 || !errors.is_null(),
            libc::EINVAL,
            "FI_SYNC_ERR needs an array as the context"
        );
        let (domain, mut has_stopped) = (&av.0.domain, false);
        domain.aws.av_insert(flags)?;
        let results = av.with(|table| {
            Vec::from_iter(addrs.iter().map(|addr| {
                ensure!(
                    !has_stopped,
                    libc::ECANCELED,
                    "EFA inserts nothing after an address that it has refused"
                );
                let mut raw: RawAddr = zerocopy::transmute!(*addr);
                raw.qkey = if domain.flavor == Flavor::Dgram { DGRAM_QKEY } else { raw.qkey };
                table.insert(&domain.pd, raw).inspect_err(|_| has_stopped = domain.aws.is_strict)
            }))
        });
        let mut inserted = 0;
        for (index, result) in results.into_iter().enumerate() {
            inserted += isize::from(result.is_ok());
            if !fi_addrs.is_null() {
                write(fi_addrs.add(index), *result.as_ref().unwrap_or(&FI_ADDR_NOTAVAIL))?;
            }
            let errno = result.map_or_else(report, |_| 0);
            if flags & FI_SYNC_ERR != 0 {
                write(errors.add(index), -errno as c_int)?;
            }
        }
        Ok(inserted)
    }) as c_int
}

unsafe extern "C" fn remove(av: *mut fid, fi_addrs: *const u64, count: usize, _flags: u64) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (av, fi_addrs) = unsafe { (body::<Av>(av)?, array(fi_addrs, count)?) };

        av.0.control(|State { eps, objects, .. }| {
            fi_addrs.iter().try_for_each(|fi_addr| {
                eps.iter_mut().for_each(|(_, ep)| ep.forget(*fi_addr));
                objects.avs[av.0.index].remove(*fi_addr, !av.0.domain.aws.is_strict)
            })
        })
    })
}

unsafe extern "C" fn lookup(av: *mut fid, fi_addr: u64, addr: *mut u8, len: *mut usize) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let (av, room) = (body::<Av>(av)?, read(len, "the length")?);
        let fits = copy_out(RawAddr::from(av.with(|table| table.get(fi_addr))?).as_bytes(), addr, len)?;
        // AWS's provider does not say that it has cut the address short.
        if fits || !av.0.domain.aws.is_strict { Ok(()) } else { write(len, room) }
    })
}

unsafe extern "C" fn straddr(
    _: *mut fid,
    addr: *const [u8; 32],
    buf: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the caller's pointers.
    let done = guard(|| unsafe {
        let raw: RawAddr = zerocopy::transmute!(read(addr, "the address")?);
        let text = raw.to_string();
        copy_text(text.as_bytes(), buf, read(len, "the length")?);
        write(len, text.len() + 1)
    });
    if done == 0 { buf } else { std::ptr::null() }
}
