//! Control calls that AWS's provider refuses, or answers in its own way.

use std::sync::Arc;

use zerocopy::FromZeros;

use super::Aws;
use crate::efa::Access;
use crate::error::Result;
use crate::provider::abi::constants::{
    FI_ATOMIC, FI_AV_TABLE, FI_CNTR_EVENTS_COMP, FI_CQ_FORMAT_CONTEXT, FI_CQ_FORMAT_TAGGED,
    FI_CQ_FORMAT_UNSPEC, FI_ENOCQ, FI_LOCAL_MR, FI_MORE, FI_MR_LOCAL, FI_MSG, FI_OPT_CUDA_API_PERMITTED,
    FI_OPT_EFA_USE_DEVICE_RDMA, FI_OPT_FI_HMEM_P2P, FI_OPT_SHARED_MEMORY_PERMITTED, FI_READ, FI_RECV,
    FI_REMOTE_COMM, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_RMA, FI_SEND, FI_TAGGED, FI_WAIT_FD, FI_WAIT_NONE,
    FI_WAIT_UNSPEC, FI_WAIT_YIELD, FI_WRITE, version,
};
use crate::provider::abi::structs::{fi_av_attr, fi_cq_attr};
use crate::provider::av::RawAddr;
use crate::provider::cq;
use crate::provider::info::{DOMAIN_CAPS, Flavor, Info, RMA_DIRECTIONS};

const LEAST_AV_COUNT: usize = 16384;
const DIRECT_CQ_SIZE: usize = 12288;

impl Aws {
    pub fn for_domain(mut self, flavor: Flavor, info: &Info) -> Result<Self> {
        let remedy = "pass what fi_getinfo gave";
        if info.ep.r#type == 0 {
            self.refuses(libc::EINVAL, "fi_domain", "EFA needs an endpoint type in a domain's info", remedy)?;
        }
        let is_local = info.mode & FI_LOCAL_MR != 0
            || info.domain.is_some_and(|domain| domain.mr_mode & FI_MR_LOCAL != 0);
        if flavor != Flavor::Rdm && !is_local {
            self.refuses(libc::ENODATA, "fi_domain", "this domain needs FI_MR_LOCAL", remedy)?;
        }
        let has_shm = flavor == Flavor::Rdm
            && self.env.enable_shm_transfer
            && info.caps & DOMAIN_CAPS != FI_REMOTE_COMM;
        self.has_shm = Arc::new(has_shm.into());
        self.cq_size = self.cq_size.max(info.tx.map_or(0, |tx| tx.size) + info.rx.map_or(0, |rx| rx.size));
        Ok(self)
    }

    /// Gives the attributes that the program reads back.
    pub fn av_open(&self, asked: fi_av_attr) -> Result<fi_av_attr> {
        if asked.flags != 0 {
            self.refuses(
                libc::ENOSYS,
                "fi_av_open",
                "an AV takes no flags on EFA",
                "leave FI_SYMMETRIC out",
            )?;
        }
        Ok(match self.is_strict {
            true => fi_av_attr { r#type: FI_AV_TABLE, count: asked.count.max(LEAST_AV_COUNT), ..asked },
            false if asked.r#type == 0 => fi_av_attr { r#type: FI_AV_TABLE, ..asked },
            false => asked,
        })
    }

    pub fn av_insert(&self, flags: u64) -> Result<()> {
        match flags & !FI_MORE {
            0 => Ok(()),
            _ => self.refuses(
                libc::ENOSYS,
                "fi_av_insert",
                "it takes no flag but FI_MORE on EFA",
                "look for FI_ADDR_NOTAVAIL instead",
            ),
        }
    }

    pub fn cq_wait(&self, wait_obj: u32) -> Result<()> {
        match wait_obj {
            FI_WAIT_FD if self.has_shm() => self.refuses(
                libc::ENOSYS,
                "fi_cq_open",
                "fabric efa has no FI_WAIT_FD while it uses shm",
                "ask for FI_WAIT_UNSPEC, or for FI_REMOTE_COMM alone, or set FI_EFA_ENABLE_SHM_TRANSFER=0",
            ),
            FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_FD => Ok(()),
            FI_WAIT_YIELD => self.refuses(
                libc::ENOSYS,
                "fi_cq_open",
                "EFA's CQs have no FI_WAIT_YIELD",
                "ask for FI_WAIT_UNSPEC",
            ),
            _ => Err(err!(libc::ENOSYS, "a CQ's wait objects are FI_WAIT_NONE, UNSPEC and FD")),
        }
    }

    /// Gives the attributes in effect, and those that the program reads back.
    pub fn cq_open(&self, flavor: Flavor, asked: fi_cq_attr) -> Result<[fi_cq_attr; 2]> {
        self.cq_wait(if flavor == Flavor::Rdm { FI_WAIT_NONE } else { asked.wait_obj })?;
        if flavor != Flavor::Rdm && asked.format == FI_CQ_FORMAT_TAGGED {
            self.refuses(
                libc::ENOSYS,
                "fi_cq_open",
                "this domain has no FI_CQ_FORMAT_TAGGED",
                "ask for FI_CQ_FORMAT_DATA",
            )?;
        }
        let size = match asked.size {
            size if self.is_strict && flavor == Flavor::Rdm => size.max(self.cq_size),
            0 if self.is_strict => DIRECT_CQ_SIZE,
            0 => cq::DEFAULT_SIZE,
            size => size,
        };
        let format = if asked.format == FI_CQ_FORMAT_UNSPEC { FI_CQ_FORMAT_CONTEXT } else { asked.format };
        let chosen = fi_cq_attr { size, format, ..asked };
        Ok(match (self.is_strict, flavor) {
            (false, _) => [chosen; 2],
            (true, Flavor::Rdm) => [chosen, fi_cq_attr { size, ..asked }],
            (true, _) => [chosen, asked],
        })
    }

    /// Whether a CQ with this wait object keeps its descriptor to itself.
    pub fn hides_fd(&self, wait_obj: u32) -> bool {
        self.is_strict && self.has_shm() && wait_obj == FI_WAIT_UNSPEC
    }

    /// For a counter or an EQ.
    pub fn wait_obj(&self, wait_obj: u32) -> Result<()> {
        match wait_obj {
            FI_WAIT_YIELD => self.refuses(
                libc::EINVAL,
                "opening a counter or an EQ",
                "EFA has no FI_WAIT_YIELD",
                "ask for FI_WAIT_UNSPEC",
            ),
            _ => Ok(()),
        }
    }

    pub fn eq_sread_without_wait(&self) -> Result<()> {
        self.refuses(
            libc::ENOSYS,
            "fi_eq_sread",
            "on EFA it needs a wait object, even with no timeout",
            "call fi_eq_read",
        )
    }

    pub fn cntr_open(&self, events: u32, wait_obj: u32) -> Result<()> {
        self.wait_obj(wait_obj)?;
        if self.has_shm() && !matches!(wait_obj, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD) {
            self.refuses(
                libc::ENOSYS,
                "fi_cntr_open",
                "fabric efa's counters have no such wait object while it uses shm",
                "ask for FI_WAIT_UNSPEC",
            )?;
        }
        if events != FI_CNTR_EVENTS_COMP {
            self.warns(
                "fi_cntr_open",
                "EFA counts completions, whatever is asked for",
                "ask for FI_CNTR_EVENTS_COMP",
            );
        }
        Ok(())
    }

    pub fn cntr_control(&self) -> Result<()> {
        self.refuses(
            libc::ENOSYS,
            "fi_control",
            "EFA's counters show no wait object",
            "use fi_cntr_wait, or wait for a CQ",
        )
    }

    /// For a call that would block on, or ask for, a wait object that the counter or EQ lacks.
    pub fn needs_wait_object(&self, call: &str) -> Result<()> {
        self.crashes(err!(libc::EINVAL, "{call} of an object with FI_WAIT_NONE"))
    }

    pub fn ops_flags(&self, flavor: Flavor) -> Result<()> {
        match flavor {
            Flavor::Rdm => self.refuses(
                libc::ENOSYS,
                "fi_control",
                "fabric efa has no FI_GETOPSFLAG or FI_SETOPSFLAG",
                "give op_flags in the hints",
            ),
            _ => Ok(()),
        }
    }

    /// `cqs` says whether one is bound for transmitting, and for receiving.
    pub fn enable(&self, flavor: Flavor, caps: u64, cqs: [bool; 2], has_cntrs: bool) -> Result<()> {
        let has = |kinds: u64, own: u64, all: u64| caps & kinds != 0 && (caps & own != 0 || caps & all == 0);
        let messages = |own| has(FI_MSG | FI_TAGGED, own, FI_SEND | FI_RECV);
        let needs = [
            messages(FI_SEND) || has(FI_RMA | FI_ATOMIC, FI_READ | FI_WRITE, RMA_DIRECTIONS),
            messages(FI_RECV),
        ];
        let lacks = (needs[0] && !cqs[0]) || (needs[1] && !cqs[1]);
        // If that one refuses, it crashes as the endpoint closes.
        if flavor == Flavor::Rdm && (lacks || !cqs[1]) {
            self.crashes(err!(FI_ENOCQ, "fi_enable without a CQ for each direction"))?;
        } else if lacks || cqs == [false; 2] {
            self.refuses(
                FI_ENOCQ,
                "fi_enable",
                "EFA needs a CQ for each direction, even with counters",
                "bind one, with FI_SELECTIVE_COMPLETION",
            )?;
        }
        ensure!(!lacks || has_cntrs, FI_ENOCQ, "bind a CQ for each direction first");
        Ok(())
    }

    pub fn early_getname(&self) -> RawAddr {
        self.warns("fi_getname before fi_enable", "EFA gives an address of zeros", "call it after fi_enable");
        RawAddr::new_zeroed()
    }

    pub fn closed_in_use(&self, object: &str) {
        let call = format_args!("fi_close of {object} that an endpoint is bound to");
        self.warns(call, "EFA frees it all the same", "close the endpoint first");
    }

    /// For an option of fabric `efa`. `is_on` is the first of its value's `len` bytes.
    pub fn setopt(&self, name: i32, is_on: bool, len: usize) -> Result<()> {
        let refuse = |errno, rule| {
            self.refuses(errno, "fi_setopt", rule, "leave the option be, or go on if it is refused")
        };
        match name {
            FI_OPT_FI_HMEM_P2P | FI_OPT_CUDA_API_PERMITTED if self.is_strict && !self.has_gpus() => {
                refuse(libc::EINVAL, "there is no GPU")
            }
            _ if len != 1 => Ok(()),
            FI_OPT_SHARED_MEMORY_PERMITTED if is_on && !self.env.enable_shm_transfer => {
                refuse(libc::EINVAL, "FI_EFA_ENABLE_SHM_TRANSFER=0 forbids shared memory")
            }
            FI_OPT_EFA_USE_DEVICE_RDMA if self.api_version < version(1, 18) => {
                refuse(libc::ENOPROTOOPT, "FI_OPT_EFA_USE_DEVICE_RDMA needs API 1.18")
            }
            FI_OPT_EFA_USE_DEVICE_RDMA if self.env.use_device_rdma == Some(!is_on) => {
                refuse(libc::EINVAL, "FI_EFA_USE_DEVICE_RDMA says otherwise")
            }
            _ => Ok(()),
        }
    }

    pub fn mr_reg(&self, flavor: Flavor, access: u64, len: usize) -> Result<()> {
        let lacks = |flags: u64, right| access & flags != 0 && !self.context.rights().contains(right);
        if flavor != Flavor::Rdm
            && (lacks(FI_READ | FI_REMOTE_READ, Access::REMOTE_READ)
                || lacks(FI_WRITE | FI_REMOTE_WRITE, Access::REMOTE_WRITE))
        {
            self.refuses(
                libc::EOPNOTSUPP,
                "fi_mr_reg",
                "the device lacks the RDMA that the access names",
                "leave those rights out",
            )?;
        }
        match len {
            0 => self.refuses(
                libc::EINVAL,
                "fi_mr_reg",
                "EFA registers no empty region",
                "register nothing, and pass no descriptor",
            ),
            _ => Ok(()),
        }
    }

    /// AWS's provider lets peers read a buffer for sending, as its protocols may have them do.
    pub fn adds_remote_read(&self, access: u64) -> bool {
        self.is_strict && access & (FI_SEND | FI_REMOTE_READ) == FI_SEND
    }

    pub fn datagram_after_failure(&self) -> Result<()> {
        self.refuses(
            libc::EINVAL,
            "a datagram after one that failed",
            "a failure stops the send queue",
            "open a new endpoint",
        )
    }

    pub fn empty_iov_without_desc(&self) -> Result<()> {
        self.refuses(
            libc::EINVAL,
            "a transfer with an empty iov",
            "on EFA even that needs a descriptor",
            "give it any of the domain's",
        )
    }

    /// An operation that fetches has a NULL array of descriptors for its results.
    pub fn no_result_descs(&self) -> Result<()> {
        self.crashes(err!(libc::EINVAL, "an atomic whose result_desc is NULL"))
    }
}
