//! The rules of `efa-direct` and datagram endpoints, where each call is one work request on the device.

use crate::efa::{Op, Profile, Sgl, WrFlags};
use crate::error::Result;
use crate::provider::options::Options;
use crate::provider::request::UserOp;

pub fn check_keys(sgl: &Sgl) -> Result<()> {
    let keyed = sgl.entries().all(|(_, lkey)| lkey != Sgl::UNKEYED);
    ensure!(keyed, libc::EINVAL, "a buffer has no descriptor, which FI_MR_LOCAL requires");
    Ok(())
}

pub fn check_context(user_op: UserOp) -> Result<()> {
    ensure!(
        user_op.context != 0 || !user_op.wanted,
        libc::EINVAL,
        "the context is NULL, and FI_CONTEXT2 requires one"
    );
    Ok(())
}

/// Checks a send or an RMA, and gives the flags of its work request.
pub fn check_transmit(
    op: Op,
    sgl: &mut Sgl,
    user_op: UserOp,
    options: &Options,
    profile: &Profile,
) -> Result<WrFlags> {
    ensure!(
        op == Op::Send || sgl.count() <= profile.max_rdma_sge,
        libc::EINVAL,
        "the device's RDMA takes one iov"
    );
    let mut flags = WrFlags::empty();
    // Small sends go inline, and then no descriptor is looked at.
    if op == Op::Send && sgl.len() <= profile.max_inline {
        sgl.forget_keys();
        flags |= WrFlags::INLINE;
    } else {
        check_keys(sgl)?;
    }
    flags.set(
        WrFlags::IN_ORDER,
        (op == Op::Send && options.sends_in_order) || (op == Op::Write && options.writes_in_order),
    );
    check_context(user_op).map(|()| flags)
}
