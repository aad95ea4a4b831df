//! The rules of `efa-direct` and datagram endpoints, where each call is one work request on the device.

use crate::efa::{Op, Profile, Sgl, WrFlags};
use crate::error::Result;
use crate::provider::abi::constants::FI_INJECT;
use crate::provider::aws::Aws;
use crate::provider::hmem;
use crate::provider::options::Options;

fn check_keys(sgl: &Sgl, aws: &Aws) -> Result<()> {
    let keyed = sgl.entries().all(|(_, lkey)| lkey != Sgl::UNKEYED);
    ensure!(keyed, libc::EINVAL, "a buffer has no descriptor, which FI_MR_LOCAL requires");
    if sgl.all_entries().any(|(_, lkey)| lkey == Sgl::UNKEYED) {
        aws.empty_iov_without_desc()
    } else {
        Ok(())
    }
}

pub fn check_write(op: Op, sgl: &Sgl, flags: u64) -> Result<()> {
    ensure!(
        op != Op::Write || flags & FI_INJECT == 0 || sgl.len() == 0,
        libc::ENOSYS,
        "the device cannot inject a write"
    );
    Ok(())
}

fn is_inline(op: Op, sgl: &Sgl, profile: &Profile) -> bool {
    op == Op::Send && sgl.len() <= profile.max_inline && !hmem::is_on_device(sgl)
}

/// Checks a send or an RMA.
pub fn check_transmit(op: Op, sgl: &mut Sgl, flags: u64, profile: &Profile, aws: &Aws) -> Result<()> {
    let (len, is_inject) = (sgl.len(), flags & FI_INJECT != 0);
    // No descriptor is looked at for those.
    if len == 0 || is_inline(op, sgl, profile) {
        sgl.forget_keys();
        return Ok(());
    }

    ensure!(
        !is_inject,
        libc::EOPNOTSUPP,
        "cannot inject {len} bytes: the limit is {}, of host memory",
        profile.max_inline
    );
    check_keys(sgl, aws)?;
    ensure!(
        op == Op::Send || sgl.count() <= profile.max_rdma_sge,
        libc::EINVAL,
        "the device's RDMA takes one iov"
    );
    Ok(())
}

pub fn wr_flags(op: Op, sgl: &Sgl, options: &Options, profile: &Profile) -> WrFlags {
    let mut flags = WrFlags::empty();
    flags.set(WrFlags::INLINE, is_inline(op, sgl, profile));
    flags.set(
        WrFlags::IN_ORDER,
        (op == Op::Send && options.sends_in_order) || (op == Op::Write && options.writes_in_order),
    );
    flags
}

pub fn check_receive(sgl: &Sgl, prefix: usize, has_room: bool, aws: &Aws) -> Result<()> {
    ensure!(sgl.first().len() >= prefix, libc::EINVAL, "the buffer must start with the {prefix}-byte prefix");
    check_keys(sgl, aws)?;
    ensure!(has_room, libc::EAGAIN, "the receive queue is full");
    Ok(())
}
