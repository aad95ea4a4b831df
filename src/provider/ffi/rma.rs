//! `fi_rma`.

use super::args::{array, buffer, buffers, read};
use super::msg::{Buf, Descs, Iov, data_if, transfers};
use super::object::transfer;
use crate::efa::Remote;
use crate::efa::Sgl;
use crate::error::Result;
use crate::provider::abi::constants::{FI_READ, FI_RMA, FI_WRITE};
use crate::provider::abi::structs::{fi_msg_rma, fi_ops_rma, fid};
use crate::provider::aws::survives;
use crate::provider::request::{Form, Tx};

/// A key's upper half is lost, as on EFA.
pub fn remote(addr: u64, key: u64) -> Remote {
    Remote { addr, rkey: key as u32 }
}

/// Only `fi_writemsg` can pass on more than the device's 32 bits.
fn imm(data: u64) -> Option<u64> {
    Some(data as u32 as u64)
}

#[inline(always)]
fn tx(direction: u64, form: Form, sgl: Sgl, dest: u64, remote: Remote, context: usize) -> Tx {
    Tx { remote, ..Tx::new(FI_RMA | direction, form, sgl, dest, context) }
}

/// # Safety
/// The caller's pointer.
#[inline(always)]
unsafe fn from_msg(direction: u64, msg: *const fi_msg_rma, flags: u64) -> Result<Tx> {
    // SAFETY: the caller's promise.
    let (m, sgl, targets) = unsafe {
        let m = read(msg, "msg")?;
        (m, buffers(m.msg_iov, m.desc, m.iov_count)?, array(m.rma_iov, m.rma_iov_count)?)
    };
    survives!(targets.len() <= Sgl::MAX, libc::EINVAL, "more than {} remote iovs", Sgl::MAX);
    let target = targets.first().copied().unwrap_or_default();
    let ranges = (sgl.len() > target.len).then(|| targets.into());
    let data = data_if(flags, m.data).filter(|_| direction == FI_WRITE);
    Ok(Tx {
        data,
        given_data: m.data,
        ranges,
        ..tx(direction, Form::Msg(flags), sgl, m.addr, remote(target.addr, target.key), m.context)
    })
}

transfers! {
    rma_read(buf: Buf, len: usize, desc: usize, src: u64, addr: u64, key: u64, context: usize) =>
        rma tx(FI_READ, Form::Defaults, buffer(buf, len, desc)?, src, remote(addr, key), context);
    readv(iov: Iov, descs: Descs, count: usize, src: u64, addr: u64, key: u64, context: usize) =>
        rma tx(FI_READ, Form::Defaults, buffers(iov, descs, count)?, src, remote(addr, key), context);
    readmsg(msg: *const fi_msg_rma, flags: u64) => rma from_msg(FI_READ, msg, flags)?;
    rma_write(buf: Buf, len: usize, desc: usize, dest: u64, addr: u64, key: u64, context: usize) =>
        rma tx(FI_WRITE, Form::Defaults, buffer(buf, len, desc)?, dest, remote(addr, key), context);
    writev(iov: Iov, descs: Descs, count: usize, dest: u64, addr: u64, key: u64, context: usize) =>
        rma tx(FI_WRITE, Form::Defaults, buffers(iov, descs, count)?, dest, remote(addr, key), context);
    writemsg(msg: *const fi_msg_rma, flags: u64) => rma from_msg(FI_WRITE, msg, flags)?;
    inject(buf: Buf, len: usize, dest: u64, addr: u64, key: u64) =>
        rma tx(FI_WRITE, Form::Inject, buffer(buf, len, 0)?, dest, remote(addr, key), 0);
    writedata(buf: Buf, len: usize, desc: usize, data: u64, dest: u64, addr: u64, key: u64, context: usize) =>
        rma Tx { data: imm(data), given_data: data, ..tx(FI_WRITE, Form::Defaults, buffer(buf, len, desc)?, dest, remote(addr, key), context) };
    injectdata(buf: Buf, len: usize, data: u64, dest: u64, addr: u64, key: u64) =>
        rma Tx { data: imm(data), given_data: data, ..tx(FI_WRITE, Form::Inject, buffer(buf, len, 0)?, dest, remote(addr, key), 0) };
}

pub fn ops() -> *const fi_ops_rma {
    table!(OPS: fi_ops_rma {
        read: rma_read, readv: readv, readmsg: readmsg, write: rma_write, writev: writev, writemsg: writemsg,
        inject: inject, writedata: writedata, injectdata: injectdata,
    });
    &OPS.0
}
