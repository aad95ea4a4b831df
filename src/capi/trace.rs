//! The trace records of a device's queue pairs.

use std::ffi::c_int;
use std::time::SystemTime;

use super::boundary::{Growable, check_array, flag_if, guard, guard_count, object, write_struct};
use super::device::efa_context;
use super::qp::type_number;
use crate::efa::QpTrace;
use crate::error::Result;

/// efa_qp_trace.flags: the QP has had more peers than its record holds.
pub const EFA_TRACE_MORE_PEERS: u32 = 1;

/// A QP's trace record.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_qp_trace {
    /// Nanoseconds since the epoch.
    pub created_ns: u64,
    /// The owner, in its own PID namespace.
    pub pid: u32,
    pub qp_num: u32,
    pub qp_type: u32,
    pub qp_state: u32,
    /// 0 if it has none.
    pub udp_port: u32,
    pub flags: u32,
    pub gid: [u8; 16],
}

// SAFETY: integers only.
unsafe impl Growable for efa_qp_trace {}

/// A QP that another has sent to or heard from.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct efa_qp_peer {
    pub gid: [u8; 16],
    pub qp_num: u32,
    /// 0 for a peer on this host, which takes the local path.
    pub udp_port: u32,
}

// SAFETY: integers only.
unsafe impl Growable for efa_qp_peer {}

fn find(ctx: *mut efa_context, qp_num: u32) -> Result<QpTrace> {
    let context = &object(ctx)?.context;
    context.qp_trace(qp_num).ok_or_else(|| err!(libc::ENOENT, "{} has no QP {qp_num}", context.name()))
}

/// Reads the record of a QP of any of this user's processes on the host. Gives -ENOENT if the
/// device has no such QP.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_query_qp_trace(
    ctx: *mut efa_context,
    qp_num: u32,
    trace: *mut efa_qp_trace,
    size: usize,
) -> c_int {
    guard(|| {
        check_array(trace, 1, size)?;
        let found = find(ctx, qp_num)?;
        let value = efa_qp_trace {
            created_ns: found.created.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos()
                as u64,
            pid: found.pid,
            qp_num,
            qp_type: type_number(found.kind),
            qp_state: found.state as u32,
            udp_port: found.udp_port.unwrap_or(0).into(),
            flags: flag_if(found.more_peers, EFA_TRACE_MORE_PEERS),
            gid: found.addr.gid.to_bytes(),
        };
        // SAFETY: the caller's pointer.
        unsafe { write_struct(trace, size, &value) }
    })
}

/// Fills in up to `count` of the peers in that record, of `size` bytes each, and returns how many
/// the record holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efa_query_qp_peers(
    ctx: *mut efa_context,
    qp_num: u32,
    peers: *mut efa_qp_peer,
    count: usize,
    size: usize,
) -> c_int {
    guard_count(|| {
        check_array(peers, count, size)?;
        let found = find(ctx, qp_num)?.peers;
        for (index, peer) in found.iter().take(count).enumerate() {
            let udp_port = peer.udp_port.unwrap_or(0).into();
            let value = efa_qp_peer { gid: peer.gid.to_bytes(), qp_num: peer.qpn.into(), udp_port };
            // SAFETY: the caller's array.
            unsafe { write_struct(peers.byte_add(index * size), size, &value) }?;
        }
        Ok(found.len())
    })
}
