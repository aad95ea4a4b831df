//! `fid_av`.

use std::ffi::{c_char, c_int, c_void};

use zerocopy::IntoBytes;

use super::args::{array, copy_out, copy_text, read, write};
use super::object::{Child, Class, Object, body, domain_of, guard, guard_count, open, report};
use crate::error::Result;
use crate::provider::abi::constants::{
    FI_ADDR_NOTAVAIL, FI_AV_TABLE, FI_CLASS_AV, FI_EBADFLAGS, FI_MORE, FI_SYMMETRIC, FI_SYNC_ERR,
};
use crate::provider::abi::structs::{fi_av_attr, fi_ops_av, fid, fid_av};
use crate::provider::av::{self as inner, RawAddr};

pub struct Av(pub Child);

object!(Av: fid_av, FI_CLASS_AV {});
table!(OPS: fi_ops_av { insert: insert, remove: remove, lookup: lookup, straddr: straddr });

impl Object for Av {
    fn close(&self) -> Result<()> {
        self.0.control(|state| {
            let bound = state.eps.iter().any(|(_, ep)| ep.bindings.av == Some(self.0.index));
            ensure!(!bound, libc::EBUSY, "an endpoint is bound to the AV");
            state.objects.avs.remove(self.0.index);
            Ok(())
        })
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
            ensure!(asked.r#type <= FI_AV_TABLE, libc::EINVAL, "no such AV type");
            let plain = asked.name.is_null() && asked.flags & !FI_SYMMETRIC == 0 && asked.rx_ctx_bits == 0;
            ensure!(plain, libc::ENOSYS, "EFA has no named, asynchronous or scalable AVs");
            if asked.r#type == 0 {
                (*attr.cast_mut()).r#type = FI_AV_TABLE;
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
            FI_EBADFLAGS,
            "fi_av_insert does not take the flags {flags:#x}"
        );
        ensure!(
            flags & FI_SYNC_ERR == 0 || !errors.is_null(),
            libc::EINVAL,
            "FI_SYNC_ERR needs an array as the context"
        );
        let results: Vec<_> = av.with(|table| {
            addrs.iter().map(|addr| table.insert(&av.0.domain.pd, zerocopy::transmute!(*addr))).collect()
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

unsafe extern "C" fn remove(av: *mut fid, fi_addrs: *const u64, count: usize, flags: u64) -> c_int {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (av, fi_addrs) = unsafe { (body::<Av>(av)?, array(fi_addrs, count)?) };
        ensure!(flags == 0, FI_EBADFLAGS, "fi_av_remove takes no flags");
        av.with(|table| fi_addrs.iter().try_for_each(|fi_addr| table.remove(*fi_addr)))
    })
}

unsafe extern "C" fn lookup(av: *mut fid, fi_addr: u64, addr: *mut u8, len: *mut usize) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let raw = RawAddr::from(body::<Av>(av)?.with(|table| table.get(fi_addr))?);
        copy_out(raw.as_bytes(), addr, len).map(drop)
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
