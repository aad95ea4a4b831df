//! Completions as AWS's provider writes them.

use crate::efa::Status;
use crate::provider::abi::constants::{
    FI_ATOMIC, FI_CQ_FORMAT_DATA, FI_ETRUNC, FI_MSG, FI_READ, FI_RECV, FI_REMOTE_CQ_DATA, FI_REMOTE_READ,
    FI_REMOTE_WRITE, FI_SEND, FI_TAGGED, FI_WRITE,
};
use crate::provider::abi::structs::fi_cq_tagged_entry;
use crate::provider::cq::{Failure, Report};
use crate::provider::request::{AtomicArgs, Tx};

/// On fabric `efa`, a transmission's entry repeats its arguments.
pub fn of_transmission(tx: &Tx, atomic: Option<&AtomicArgs>) -> fi_cq_tagged_entry {
    let (buf, len) = atomic.map_or((tx.sgl.first().addr(), tx.sgl.len()), |atomic| (atomic.buf, atomic.len));
    fi_cq_tagged_entry {
        op_context: tx.context,
        flags: tx.kind,
        len,
        buf: if len > 0 { buf } else { 0 },
        data: tx.data.unwrap_or(tx.given_data),
        tag: tx.tag,
    }
}

/// Changes the end of an operation on fabric `efa`.
pub fn shape(report: &mut Report) {
    let Report { completion, failure, cq, cntr, .. } = report;
    let entry = &mut completion.entry;
    if failure.is_some() {
        completion.src = 0;
    }

    match *failure {
        Some(Failure { err: libc::ECANCELED | libc::ENOMSG, status: Status::Ok, .. }) => *cntr = None,
        _ if entry.flags & FI_TAGGED != 0 => entry.flags |= FI_MSG,
        _ => {}
    }
    match *failure {
        Some(Failure { err: FI_ETRUNC, olen, .. }) => entry.len += olen,
        Some(Failure { status, .. }) => {
            entry.len = 0;
            if status == Status::BadAddress && entry.flags & FI_ATOMIC != 0 {
                super::crash(err!(
                    libc::EINVAL,
                    "an atomic whose key, range or right is wrong at its target"
                ));
            }
        }
        // Its target hears nothing of an atomic.
        None if entry.flags & FI_ATOMIC != 0 && entry.flags & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0 => {
            (*cq, *cntr) = (None, None)
        }
        None => {}
    }
}

/// Changes the end of an operation that was one work request. `format` is given if the program reads the device's own CQ,
/// as it does unless a counter was bound in time.
pub fn shape_direct(report: &mut Report, is_wanted: bool, format: Option<u32>) {
    let entry = &mut report.completion.entry;
    if report.failure.is_some() {
        report.completion.src = 0;
    }
    if entry.flags & (FI_SEND | FI_READ | FI_WRITE) != 0 || report.failure.is_some() {
        entry.len = 0;
    }
    // The device is given no context for an operation that is to be silent.
    if !is_wanted {
        entry.op_context = 0;
    }
    if let Some(format) = format {
        report.cntr = None;
        if format < FI_CQ_FORMAT_DATA && entry.flags & FI_RECV != 0 && report.failure.is_none() {
            entry.flags &= !FI_REMOTE_CQ_DATA;
        }
    }
}
