//! `fid_ep`: binding, naming and options.

use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::args::{array, copy_out, read, write};
use super::object::{Child, Object, body, guard, transfer};
use super::{av, cntr, cq, eq};
use crate::error::Result;
use crate::provider::abi::constants::{
    FI_CLASS_EP, FI_ENABLE, FI_ETOOSMALL, FI_GETOPSFLAG, FI_OPT_ENDPOINT, FI_RECV, FI_SEND, FI_SETOPSFLAG,
};
use crate::provider::abi::structs::{fi_ops_cm, fi_ops_ep, fid, fid_ep};
use crate::provider::av::RawAddr;
use crate::provider::completion::Objects;
use crate::provider::ep::Endpoint;

/// `object::transfer` relies on `child` being the first field.
#[repr(C)]
pub struct Ep {
    child: Child,
    eq: Mutex<Option<Arc<crate::provider::eq::Eq>>>,
}

object!(Ep: fid_ep, FI_CLASS_EP { bind: bind, control: control });
table!(OPS: fi_ops_ep { cancel: cancel, getopt: getopt, setopt: setopt });
table!(CM: fi_ops_cm { getname: getname });

pub fn ops() -> &'static fi_ops_ep {
    &OPS.0
}

pub fn cm_ops() -> &'static fi_ops_cm {
    &CM.0
}

impl Object for Ep {
    fn close(&self) -> Result<()> {
        self.child.control(|state| state.remove_ep(self.child.index)).close();
        Ok(())
    }
}

impl Ep {
    pub fn new(child: Child) -> Self {
        Self { child, eq: Mutex::default() }
    }

    fn rights(&self) -> crate::efa::Access {
        self.child.domain.pd.context.rights()
    }

    pub fn control<R>(&self, call: impl FnOnce(&mut Endpoint, &mut Objects) -> R) -> R {
        self.child.control(|state| call(&mut state.eps[self.child.index], &mut state.objects))
    }
}

unsafe extern "C" fn bind(ep: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let ep = body::<Ep>(ep)?;
        let index_of = |child: &Child| {
            ensure!(
                Arc::ptr_eq(&child.domain, &ep.child.domain),
                libc::EINVAL,
                "that object belongs to another domain"
            );
            Ok(child.index)
        };

        if let Ok(av) = body::<av::Av>(other) {
            let av = index_of(&av.0)?;
            ep.control(|endpoint, _| endpoint.bind_av(av, flags))
        } else if let Ok(cq) = body::<cq::Cq>(other) {
            let cq = index_of(&cq.child)?;
            ep.control(|endpoint, objects| endpoint.bind_cq(ep.child.index, objects, cq, flags))
        } else if let Ok(cntr) = body::<cntr::Cntr>(other) {
            let cntr = index_of(&cntr.child)?;
            ep.control(|endpoint, objects| endpoint.bind_cntr(ep.child.index, objects, cntr, flags))
        } else {
            *ep.eq.lock() = Some(body::<eq::Eq>(other)?.queue.clone());
            Ok(())
        }
    })
}

unsafe extern "C" fn control(ep: *mut fid, command: c_int, arg: *mut u64) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let ep = body::<Ep>(ep)?;
        ep.control(|endpoint, objects| match command {
            FI_ENABLE => endpoint.enable(&ep.child.domain.pd, objects),
            FI_GETOPSFLAG | FI_SETOPSFLAG => {
                endpoint.aws.ops_flags(endpoint.flavor)?;
                let (is_strict, flags) = (endpoint.aws.is_strict, read(arg, "the flags")?);
                let queue = endpoint.queue(flags)?;
                if command == FI_SETOPSFLAG {
                    queue.set_op_flags(flags & !(FI_SEND | FI_RECV), is_strict);
                    Ok(())
                } else {
                    write(arg, queue.given_op_flags)
                }
            }
            _ => Err(err!(libc::ENOSYS, "no such control command ({command})")),
        })
    })
}

unsafe extern "C" fn getname(ep: *mut fid, addr: *mut u8, len: *mut usize) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let ep = body::<Ep>(ep)?;
        let name = ep.control(|endpoint, _| endpoint.addr()).map(RawAddr::from);
        // The size can be asked for at any time.
        if read(len, "the length")? < size_of::<RawAddr>() && (name.is_none() || addr.is_null()) {
            write(len, size_of::<RawAddr>())?;
        } else if copy_out(name.unwrap_or_else(|| ep.child.domain.aws.early_getname()).as_bytes(), addr, len)?
        {
            return Ok(());
        }
        Err(err!(FI_ETOOSMALL, "an address is 32 bytes long"))
    })
}

unsafe extern "C" fn cancel(ep: *mut fid, context: usize) -> isize {
    // SAFETY: the caller's pointer.
    unsafe { transfer(ep, |endpoint, objects| endpoint.cancel(objects, context)) }
}

unsafe extern "C" fn getopt(
    ep: *mut fid,
    level: c_int,
    name: c_int,
    value: *mut u8,
    len: *mut usize,
) -> c_int {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        ensure!(level == FI_OPT_ENDPOINT, libc::ENOPROTOOPT, "no such option level");
        let ep = body::<Ep>(ep)?;
        let bytes = ep.control(|endpoint, _| endpoint.options.get(name, ep.rights()))?;
        // AWS's provider leaves the length as it was.
        let has_no_room = ep.child.domain.aws.is_strict && read(len, "the length")? < bytes.len();
        ensure!(
            !has_no_room && copy_out(&bytes, value, len)?,
            FI_ETOOSMALL,
            "the option's value is {} bytes long",
            bytes.len()
        );
        Ok(())
    })
}

unsafe extern "C" fn setopt(ep: *mut fid, level: c_int, name: c_int, value: *const u8, len: usize) -> c_int {
    guard(|| {
        ensure!(level == FI_OPT_ENDPOINT, libc::ENOPROTOOPT, "no such option level");
        // SAFETY: the caller's pointers.
        let (ep, value) = unsafe { (body::<Ep>(ep)?, array(value, len)?) };
        ep.control(|endpoint, _| {
            endpoint.options.set(name, value, endpoint.is_enabled(), ep.rights(), &ep.child.domain.aws)
        })
    })
}
