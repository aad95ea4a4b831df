//! `fi_msg` and `fi_tagged`.

use super::args::{buffer, buffers, read};
use super::object::transfer;
use crate::efa::Sgl;
use crate::provider::abi::constants::{
    FI_CLAIM, FI_DISCARD, FI_MSG, FI_PEEK, FI_RECV, FI_REMOTE_CQ_DATA, FI_SEND, FI_TAGGED,
};
use crate::provider::abi::structs::{fi_msg, fi_msg_tagged, fi_ops_msg, fi_ops_tagged, fid, iovec};
use crate::provider::request::{Form, Rx, Tx};

/// Declares data transfer entry points from their C arguments and the request that they make.
macro_rules! transfers {
    ($($name:ident($($arg:ident: $type:ty),*) => $method:ident $request:expr;)+) => {$(
        #[allow(clippy::too_many_arguments, clippy::needless_question_mark)]
        unsafe extern "C" fn $name(ep: *mut fid, $($arg: $type),*) -> isize {
            // SAFETY: the caller's pointers.
            unsafe { transfer(ep, #[inline(always)] move |endpoint, objects| endpoint.$method(objects, #[inline(always)] move || Ok($request))) }
        }
    )+};
}
pub(super) use transfers;

pub type Buf = *const u8;
pub type Iov = *const iovec;
pub type Descs = *const usize;

const SEND: u64 = FI_MSG | FI_SEND;
const TSEND: u64 = FI_TAGGED | FI_SEND;

/// The CQ data of a call that takes flags.
pub fn data_if(flags: u64, data: u64) -> Option<u64> {
    (flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
}

#[inline(always)]
fn rx(form: Form, sgl: Sgl, src: u64, context: usize) -> Rx {
    Rx { kind: FI_MSG | FI_RECV, form, sgl, src, context, tag: 0, ignore: 0 }
}

#[inline(always)]
fn trx(form: Form, sgl: Sgl, src: u64, tag: u64, ignore: u64, context: usize) -> Rx {
    Rx { kind: FI_TAGGED | FI_RECV, form, sgl, src, context, tag, ignore }
}

transfers! {
    recv(buf: Buf, len: usize, desc: usize, src: u64, context: usize) =>
         recv rx(Form::Defaults, buffer(buf, len, desc)?, src, context);
    recvv(iov: Iov, descs: Descs, count: usize, src: u64, context: usize) =>
         recv rx(Form::Defaults, buffers(iov, descs, count)?, src, context);
    recvmsg(msg: *const fi_msg, flags: u64) =>  recv {
        let m = read(msg, "msg")?;
        rx(Form::Msg(flags & !(FI_PEEK | FI_CLAIM | FI_DISCARD)), buffers(m.msg_iov, m.desc, m.iov_count)?, m.addr, m.context)
    };
    send(buf: Buf, len: usize, desc: usize, dest: u64, context: usize) =>
        send Tx::new(SEND, Form::Defaults, buffer(buf, len, desc)?, dest, context);
    sendv(iov: Iov, descs: Descs, count: usize, dest: u64, context: usize) =>
        send Tx::new(SEND, Form::Defaults, buffers(iov, descs, count)?, dest, context);
    sendmsg(msg: *const fi_msg, flags: u64) => send {
        let m = read(msg, "msg")?;
        let sgl = buffers(m.msg_iov, m.desc, m.iov_count)?;
        Tx { data: data_if(flags, m.data), given_data: m.data, ..Tx::new(SEND, Form::Msg(flags), sgl, m.addr, m.context) }
    };
    inject(buf: Buf, len: usize, dest: u64) =>
         send Tx::new(SEND, Form::Inject, buffer(buf, len, 0)?, dest, 0);
    senddata(buf: Buf, len: usize, desc: usize, data: u64, dest: u64, context: usize) =>
        send Tx { data: Some(data), ..Tx::new(SEND, Form::Defaults, buffer(buf, len, desc)?, dest, context) };
    injectdata(buf: Buf, len: usize, data: u64, dest: u64) =>
         send Tx { data: Some(data), ..Tx::new(SEND, Form::Inject, buffer(buf, len, 0)?, dest, 0) };

    trecv(buf: Buf, len: usize, desc: usize, src: u64, tag: u64, ignore: u64, context: usize) =>
         recv trx(Form::Defaults, buffer(buf, len, desc)?, src, tag, ignore, context);
    trecvv(iov: Iov, descs: Descs, count: usize, src: u64, tag: u64, ignore: u64, context: usize) =>
         recv trx(Form::Defaults, buffers(iov, descs, count)?, src, tag, ignore, context);
    trecvmsg(msg: *const fi_msg_tagged, flags: u64) =>  recv {
        let m = read(msg, "msg")?;
        // These take no data, and programs leave their buffers unset.
        let count = if flags & (FI_PEEK | FI_DISCARD) == 0 { m.iov_count } else { 0 };
        trx(Form::Msg(flags), buffers(m.msg_iov, m.desc, count)?, m.addr, m.tag, m.ignore, m.context)
    };
    tsend(buf: Buf, len: usize, desc: usize, dest: u64, tag: u64, context: usize) =>
        send Tx { tag, ..Tx::new(TSEND, Form::Defaults, buffer(buf, len, desc)?, dest, context) };
    tsendv(iov: Iov, descs: Descs, count: usize, dest: u64, tag: u64, context: usize) =>
        send Tx { tag, ..Tx::new(TSEND, Form::Defaults, buffers(iov, descs, count)?, dest, context) };
    tsendmsg(msg: *const fi_msg_tagged, flags: u64) => send {
        let m = read(msg, "msg")?;
        let sgl = buffers(m.msg_iov, m.desc, m.iov_count)?;
        let tx = Tx::new(TSEND, Form::Msg(flags), sgl, m.addr, m.context);
        Tx { tag: m.tag, data: data_if(flags, m.data), given_data: m.data, ..tx }
    };
    tinject(buf: Buf, len: usize, dest: u64, tag: u64) =>
         send Tx { tag, ..Tx::new(TSEND, Form::Inject, buffer(buf, len, 0)?, dest, 0) };
    tsenddata(buf: Buf, len: usize, desc: usize, data: u64, dest: u64, tag: u64, context: usize) =>
        send Tx { tag, data: Some(data), ..Tx::new(TSEND, Form::Defaults, buffer(buf, len, desc)?, dest, context) };
    tinjectdata(buf: Buf, len: usize, data: u64, dest: u64, tag: u64) =>
         send Tx { tag, data: Some(data), ..Tx::new(TSEND, Form::Inject, buffer(buf, len, 0)?, dest, 0) };
}

pub fn untagged_ops() -> *const fi_ops_msg {
    table!(OPS: fi_ops_msg {
        recv: recv, recvv: recvv, recvmsg: recvmsg, send: send, sendv: sendv, sendmsg: sendmsg, inject: inject,
        senddata: senddata, injectdata: injectdata,
    });
    &OPS.0
}

pub fn tagged_ops() -> *const fi_ops_tagged {
    table!(OPS: fi_ops_tagged {
        recv: trecv, recvv: trecvv, recvmsg: trecvmsg, send: tsend, sendv: tsendv, sendmsg: tsendmsg, inject: tinject,
        senddata: tsenddata, injectdata: tinjectdata,
    });
    &OPS.0
}
