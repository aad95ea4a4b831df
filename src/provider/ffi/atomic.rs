//! `fi_atomic`.

use std::ffi::c_int;

use super::args::{array, gather, read, write};
use super::ep::Ep;
use super::msg::{Buf, Descs, data_if, transfers};
use super::object::{body, domain_of, transfer};
use super::rma::remote;
use crate::efa::Sgl;
use crate::error::{Result, contain};
use crate::provider::abi::constants::{
    FI_ATOMIC, FI_ATOMIC_READ, FI_COMPARE_ATOMIC, FI_EBADFLAGS, FI_FETCH_ATOMIC, FI_INT128, FI_READ,
    FI_TAGGED, FI_UINT128, FI_WRITE,
};
use crate::provider::abi::structs::{
    fi_atomic_attr, fi_ioc, fi_msg_atomic, fi_ops_atomic, fi_rma_ioc, fi_rma_iov, fid,
};
use crate::provider::atomic::{Atomic, Family};
use crate::provider::aws::{crash, survives};
use crate::provider::hmem;
use crate::provider::info::Flavor;
use crate::provider::request::{AtomicArgs, Form, Tx};

type Iocs = *const fi_ioc;

/// A list of buffers, counted in elements.
#[derive(Clone, Copy)]
enum List {
    None,
    One(fi_ioc, usize),
    Many(Iocs, usize, Descs),
}

impl List {
    /// # Safety
    /// The caller's pointers.
    #[inline(always)]
    unsafe fn iocs(&self) -> Result<&[fi_ioc]> {
        match self {
            Self::None => Ok(&[]),
            Self::One(ioc, _) => Ok(std::slice::from_ref(ioc)),
            // SAFETY: the caller's promise.
            Self::Many(iocs, count, _) => unsafe { array(*iocs, *count) },
        }
    }

    /// Operands are copied at once, and results by the CPU, so descriptors matter only for device memory.
    ///
    /// # Safety
    /// The caller's pointers.
    #[inline(always)]
    unsafe fn sgl(self, size: usize) -> Result<Sgl> {
        let descs: Descs = match &self {
            Self::None => return Ok(Sgl::EMPTY),
            Self::One(_, desc) => desc,
            Self::Many(_, _, descs) => *descs,
        };
        // SAFETY: the caller's promise.
        let mut sgl = unsafe {
            let iocs = self.iocs()?;
            gather(iocs.as_ptr(), descs, iocs.len(), |ioc| (ioc.addr, ioc.count.saturating_mul(size)))
        }?;
        hmem::to_views(&mut sgl, false)?;
        sgl.forget_keys();
        Ok(sgl)
    }
}

/// Where and what: destination, address, key, datatype, operation and context.
struct Call(u64, u64, u64, u32, u32, usize);

/// # Safety
/// The caller's pointers.
#[inline(always)]
unsafe fn request(
    form: Form,
    call: Call,
    operands: List,
    compare: List,
    result: List,
) -> Result<(Tx, AtomicArgs)> {
    let Call(dest, addr, key, datatype, op, context) = call;
    let family = match (compare, result) {
        (_, List::None) => Family::Plain,
        (List::None, _) => Family::Fetch,
        _ => Family::Compare,
    };
    let (atomic, lacks_result_descs) = (
        Atomic::new(family, op, datatype).map_err(crash)?,
        matches!(result, List::Many(_, _, descs) if descs.is_null()),
    );
    // SAFETY: the caller's promise. A read has no operands, and may pass NULL for them.
    let (buf, sgl, compare, result) = unsafe {
        let buf = operands.iocs().ok().and_then(|iocs| Some(iocs.first()?.addr.addr() as u64));
        let operands = if op == FI_ATOMIC_READ { List::None } else { operands };
        (buf.unwrap_or(0), operands.sgl(atomic.size)?, compare.sgl(atomic.size)?, result.sgl(atomic.size)?)
    };
    let len = if op == FI_ATOMIC_READ { result.len() } else { sgl.len() };
    let most = atomic.max_count();
    ensure!(len <= most * atomic.size, libc::EMSGSIZE, "this atomic takes {most} elements at most");
    let lists_agree = sgl.len() + compare.len() == atomic.input_len(len)
        && (family == Family::Plain || result.len() >= len);
    ensure!(lists_agree, libc::EINVAL, "the operands, compare values and results differ in number");
    let kind = FI_ATOMIC | if family == Family::Plain { FI_WRITE } else { FI_READ };
    let tx = Tx { remote: remote(addr, key), ..Tx::new(kind, form, sgl, dest, context) };
    Ok((tx, AtomicArgs { atomic, len, buf, compare, result, lacks_result_descs }))
}

/// # Safety
/// The caller's pointers.
unsafe fn from_msg(
    msg: *const fi_msg_atomic,
    flags: u64,
    compare: List,
    result: List,
) -> Result<(Tx, AtomicArgs)> {
    // SAFETY: the caller's promise.
    unsafe {
        let m = read(msg, "msg")?;
        let targets = array(m.rma_iov, m.rma_iov_count)?;
        survives!(
            (1..=Sgl::MAX).contains(&targets.len()),
            libc::EINVAL,
            "an atomic takes 1 to {} remote iovs",
            Sgl::MAX
        );
        let call = Call(m.addr, targets[0].addr, targets[0].key, m.datatype, m.op, m.context);
        let (tx, mut args) =
            request(Form::Msg(flags), call, List::Many(m.msg_iov, m.iov_count, m.desc), compare, result)?;
        let range = |ioc: &fi_rma_ioc| fi_rma_iov {
            addr: ioc.addr,
            len: ioc.count.saturating_mul(args.atomic.size),
            key: ioc.key,
        };
        let ranges = Vec::from_iter(targets.iter().map(range));
        let room = ranges.iter().fold(0, |sum, range| range.len.saturating_add(sum));
        if m.op == FI_ATOMIC_READ {
            args.len = args.len.min(room);
        }
        ensure!(args.len <= room, libc::EINVAL, "the remote iovs are shorter than the local ones");
        let ranges = (args.len > ranges[0].len).then(|| ranges.into());
        Ok((Tx { data: data_if(flags, m.data), given_data: m.data, ranges, ..tx }, args))
    }
}

transfers! {
    plain(buf: Buf, count: usize, desc: usize, dest: u64, addr: u64, key: u64, datatype: u32, op: u32, context: usize) =>
        atomic request(Form::Defaults, Call(dest, addr, key, datatype, op, context), List::One(fi_ioc { addr: buf, count }, desc), List::None, List::None)?;
    plainv(iocs: Iocs, descs: Descs, count: usize, dest: u64, addr: u64, key: u64, datatype: u32, op: u32, context: usize) =>
        atomic request(Form::Defaults, Call(dest, addr, key, datatype, op, context), List::Many(iocs, count, descs), List::None, List::None)?;
    plainmsg(msg: *const fi_msg_atomic, flags: u64) => atomic from_msg(msg, flags, List::None, List::None)?;
    inject(buf: Buf, count: usize, dest: u64, addr: u64, key: u64, datatype: u32, op: u32) =>
        atomic request(Form::Inject, Call(dest, addr, key, datatype, op, 0), List::One(fi_ioc { addr: buf, count }, 0), List::None, List::None)?;

    fetch(
        buf: Buf, count: usize, desc: usize, result: Buf, result_desc: usize,
        dest: u64, addr: u64, key: u64, datatype: u32, op: u32, context: usize
    ) => atomic {
        let call = Call(dest, addr, key, datatype, op, context);
        request(Form::Defaults, call, List::One(fi_ioc { addr: buf, count }, desc), List::None, List::One(fi_ioc { addr: result, count }, result_desc))?
    };
    fetchv(
        iocs: Iocs, descs: Descs, count: usize, results: Iocs, result_descs: Descs, result_count: usize,
        dest: u64, addr: u64, key: u64, datatype: u32, op: u32, context: usize
    ) => atomic {
        let call = Call(dest, addr, key, datatype, op, context);
        request(Form::Defaults, call, List::Many(iocs, count, descs), List::None, List::Many(results, result_count, result_descs))?
    };
    fetchmsg(msg: *const fi_msg_atomic, results: Iocs, result_descs: Descs, result_count: usize, flags: u64) =>
        atomic from_msg(msg, flags, List::None, List::Many(results, result_count, result_descs))?;

    swap(
        buf: Buf, count: usize, desc: usize, compare: Buf, compare_desc: usize, result: Buf, result_desc: usize,
        dest: u64, addr: u64, key: u64, datatype: u32, op: u32, context: usize
    ) => atomic {
        let call = Call(dest, addr, key, datatype, op, context);
        request(Form::Defaults, call, List::One(fi_ioc { addr: buf, count }, desc), List::One(fi_ioc { addr: compare, count }, compare_desc), List::One(fi_ioc { addr: result, count }, result_desc))?
    };
    swapv(
        iocs: Iocs, descs: Descs, count: usize, compares: Iocs, compare_descs: Descs, compare_count: usize,
        results: Iocs, result_descs: Descs, result_count: usize,
        dest: u64, addr: u64, key: u64, datatype: u32, op: u32, context: usize
    ) => atomic {
        let (compares, results) = (List::Many(compares, compare_count, compare_descs), List::Many(results, result_count, result_descs));
        request(Form::Defaults, Call(dest, addr, key, datatype, op, context), List::Many(iocs, count, descs), compares, results)?
    };
    swapmsg(
        msg: *const fi_msg_atomic, compares: Iocs, compare_descs: Descs, compare_count: usize,
        results: Iocs, result_descs: Descs, result_count: usize, flags: u64
    ) => atomic from_msg(msg, flags, List::Many(compares, compare_count, compare_descs), List::Many(results, result_count, result_descs))?;
}

pub fn ops() -> *const fi_ops_atomic {
    table!(OPS: fi_ops_atomic {
        write: plain, writev: plainv, writemsg: plainmsg, inject: inject,
        readwrite: fetch, readwritev: fetchv, readwritemsg: fetchmsg,
        compwrite: swap, compwritev: swapv, compwritemsg: swapmsg,
        writevalid: valid::<0>, readwritevalid: valid::<FI_FETCH_ATOMIC>, compwritevalid: valid::<FI_COMPARE_ATOMIC>,
    });
    &OPS.0
}

fn limits(flags: u64, op: u32, datatype: u32) -> Result<fi_atomic_attr> {
    let family = match flags {
        0 => Family::Plain,
        FI_FETCH_ATOMIC => Family::Fetch,
        FI_COMPARE_ATOMIC => Family::Compare,
        _ if flags & FI_TAGGED != 0 => return Err(err!(libc::EINVAL, "EFA has no tagged atomics")),
        _ if matches!(datatype, FI_INT128 | FI_UINT128) => {
            return Err(err!(libc::EOPNOTSUPP, "EFA has no atomics of 128 bits"));
        }
        _ => return Err(err!(FI_EBADFLAGS, "no such kind of atomic ({flags:#x})")),
    };
    Atomic::new(family, op, datatype)
        .map(|atomic| fi_atomic_attr { count: atomic.max_count(), size: atomic.size })
}

/// "No" is an answer here, and MPI asks hundreds of times, so it is not logged.
fn answer(ask: impl FnOnce() -> Result<()>) -> c_int {
    contain(ask).map_or_else(|error| -error.errno, |()| 0)
}

unsafe extern "C" fn valid<const FLAGS: u64>(
    ep: *mut fid,
    datatype: u32,
    op: u32,
    count: *mut usize,
) -> c_int {
    // SAFETY: the caller's pointers.
    answer(|| unsafe {
        body::<Ep>(ep)?.control(|endpoint, _| endpoint.check_atomics())?;
        write(count, limits(FLAGS, op, datatype)?.count)
    })
}

pub unsafe extern "C" fn query(
    domain: *mut fid,
    datatype: u32,
    op: u32,
    attr: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    // SAFETY: the caller's pointers.
    answer(|| unsafe {
        ensure!(domain_of(domain)?.flavor == Flavor::Rdm, libc::ENOSYS, "this domain has no atomics");
        let limits = limits(flags, op, datatype)?;
        if attr.is_null() { Ok(()) } else { write(attr, limits) }
    })
}
