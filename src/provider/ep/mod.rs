//! Endpoints: opening, binding, enabling and closing them. `transfer` has their data path.

mod direct;
mod queue;
mod tracking;
mod transfer;

use std::sync::Arc;

use slab::Slab;

use super::abi::constants::{
    FI_CLAIM, FI_COMPLETION, FI_DISCARD, FI_EBADFLAGS, FI_ENOAV, FI_ENOCQ, FI_EOPBADSTATE, FI_MULTI_RECV,
    FI_PEEK, FI_PROGRESS_MANUAL, FI_READ, FI_RECV, FI_RM_ENABLED, FI_SELECTIVE_COMPLETION, FI_SEND,
    FI_SOURCE, FI_WRITE,
};
use super::completion::{Bindings, COUNTED, Objects};
use super::info::{Attrs, Flavor};
use super::options::Options;
use super::rdm::Rdm;
use super::request::UserOp;
use crate::efa::{Addr, Caps, Pd, Qp, QpConfig, QpType, RNR_FOREVER, Slot};
use crate::error::Result;
use crate::os::{sys, tsan};
use queue::{Queue, RX_FLAGS, TX_FLAGS};

/// An operation that is one work request, from its post until that completes.
struct Pending {
    user_op: UserOp,
    len: usize,
    /// Its slot in the work queue. `None` on fabric `efa`, which queues in software.
    _slot: Option<Slot>,
}

/// What an endpoint gains when it is enabled.
struct Enabled {
    qp: Qp,
    pending: Slab<Pending>,
    /// The protocols of fabric `efa`. Without them, each call is one work request.
    rdm: Option<Box<Rdm>>,
}

pub struct Endpoint {
    enabled: Option<Enabled>,
    pub flavor: Flavor,
    caps: u64,
    manages_resources: bool,
    /// Bytes at the start of every message buffer that are ours, under `FI_MSG_PREFIX`.
    prefix: usize,
    /// It is an enabled RDM endpoint of fabric `efa`, with no prefix, tracker or ThreadSanitizer.
    is_plain: bool,
    pub tx: Queue,
    pub rx: Queue,
    pub options: Options,
    pub bindings: Bindings,
}

fn not_enabled<T>() -> Result<T> {
    Err(err!(FI_EOPBADSTATE, "the endpoint is not enabled"))
}

impl Endpoint {
    pub fn new(attrs: &Attrs) -> Self {
        let Attrs { flavor, tx, rx, .. } = *attrs;
        let matching =
            if flavor == Flavor::Rdm { FI_MULTI_RECV | FI_PEEK | FI_CLAIM | FI_DISCARD } else { 0 };
        let caps = attrs.caps | rx.caps;
        let needs_polling = attrs.domain.data_progress == FI_PROGRESS_MANUAL;
        Self {
            enabled: None,
            flavor,
            caps,
            manages_resources: attrs.domain.resource_mgmt == FI_RM_ENABLED,
            prefix: attrs.ep.msg_prefix_size,
            is_plain: false,
            tx: Queue {
                op_flags: tx.op_flags,
                forced: 0,
                allowed: TX_FLAGS,
                size: tx.size,
                iov_limit: tx.iov_limit,
                needs_polling,
            },
            rx: Queue {
                op_flags: rx.op_flags,
                forced: 0,
                allowed: RX_FLAGS | matching,
                size: rx.size,
                iov_limit: rx.iov_limit,
                needs_polling,
            },
            options: Options::new(attrs),
            bindings: Bindings { sources: caps & FI_SOURCE != 0, ..Bindings::default() },
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled.is_some()
    }

    /// The direction that the flags name.
    pub fn queue(&mut self, flags: u64) -> Result<&mut Queue> {
        match flags & (FI_SEND | FI_RECV) {
            FI_SEND => Ok(&mut self.tx),
            FI_RECV => Ok(&mut self.rx),
            _ => Err(err!(libc::EINVAL, "give one of FI_TRANSMIT and FI_RECV")),
        }
    }

    fn check_binding(&self, taken: bool, unknown_flags: u64) -> Result<()> {
        ensure!(!self.is_enabled(), FI_EOPBADSTATE, "bind before fi_enable");
        ensure!(unknown_flags == 0, FI_EBADFLAGS, "cannot bind with the flags {unknown_flags:#x}");
        ensure!(!taken, libc::EINVAL, "the endpoint is bound to one already");
        Ok(())
    }

    pub fn bind_av(&mut self, av: usize, flags: u64) -> Result<()> {
        self.check_binding(self.bindings.av.is_some(), flags)?;
        self.bindings.av = Some(av);
        Ok(())
    }

    pub fn bind_cq(&mut self, cq: usize, flags: u64) -> Result<()> {
        let (sends, receives) = (flags & FI_SEND != 0, flags & FI_RECV != 0);
        let taken = (sends && self.bindings.tx_cq.is_some()) || (receives && self.bindings.rx_cq.is_some());
        self.check_binding(taken, flags & !(FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION))?;
        ensure!(sends || receives, FI_EBADFLAGS, "bind a CQ for FI_TRANSMIT, FI_RECV or both");
        let forced = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        if sends {
            (self.bindings.tx_cq, self.tx.forced) = (Some(cq), forced);
        }
        if receives {
            (self.bindings.rx_cq, self.rx.forced) = (Some(cq), forced);
        }
        Ok(())
    }

    pub fn bind_cntr(&mut self, cntr: usize, flags: u64) -> Result<()> {
        let slots = || (0..COUNTED.len()).filter(|slot| flags & COUNTED[*slot] != 0);
        let taken = slots().any(|slot| self.bindings.cntrs[slot].is_some());
        self.check_binding(taken, flags & !COUNTED.iter().sum::<u64>())?;
        slots().for_each(|slot| self.bindings.cntrs[slot] = Some(cntr));
        self.bindings.watched |= flags;
        Ok(())
    }

    pub fn enable(&mut self, pd: &Arc<Pd>, objects: &Objects) -> Result<()> {
        if self.is_enabled() {
            return Ok(());
        }
        let Bindings { av, tx_cq, rx_cq, cntrs, .. } = self.bindings;
        ensure!(av.is_some(), FI_ENOAV, "bind an address vector first");
        let lacks =
            |cq: Option<usize>, caps: u64| cq.is_none() && self.caps & caps != 0 && cntrs == [None; 6];
        ensure!(
            !lacks(tx_cq, FI_SEND | FI_READ | FI_WRITE) && !lacks(rx_cq, FI_RECV),
            FI_ENOCQ,
            "bind a CQ for each direction first"
        );

        let notifiers = [tx_cq, rx_cq].into_iter().flatten().map(|cq| &objects.cqs[cq].queue.notifier);
        let notifiers =
            notifiers.chain(cntrs.into_iter().flatten().map(|cntr| &objects.cntrs[cntr].cntr.wait.notifier));
        let is_rdm = self.flavor == Flavor::Rdm;
        let config = QpConfig {
            kind: if self.flavor == Flavor::Dgram { QpType::Ud } else { QpType::Srd },
            offloads: is_rdm,
            unsolicited_writes: is_rdm || self.options.unsolicited_writes,
        };
        let caps = Caps {
            send_wr: self.tx.size,
            recv_wr: self.rx.size,
            send_sge: self.tx.iov_limit,
            recv_sge: self.rx.iov_limit,
        };
        let mut qp = Qp::create(pd, config, caps, notifiers.cloned().collect())?;
        // The real provider follows the device's retries with endless ones of its own.
        let rnr_retry = if is_rdm && self.manages_resources { RNR_FOREVER } else { self.options.rnr_retry };
        qp.start((sys::random() as u32 >> 1).max(1), rnr_retry)?;

        self.is_plain = is_rdm && self.prefix == 0 && objects.tracker.is_none() && !tsan::is_on();
        self.bindings.watched |= if objects.tracker.is_some() { !0 } else { 0 };
        self.bindings.qpn = qp.addr().qpn;
        self.enabled =
            Some(Enabled { qp, pending: Slab::new(), rdm: is_rdm.then(|| Box::new(Rdm::new(pd.clone()))) });
        Ok(())
    }

    pub fn addr(&self) -> Result<Addr> {
        self.enabled.as_ref().map_or_else(not_enabled, |enabled| Ok(enabled.qp.addr()))
    }

    /// Work that is still pending gets no completion.
    pub fn close(self) {
        let Some(mut enabled) = self.enabled else { return };
        enabled.rdm.iter_mut().for_each(|rdm| rdm.close(&mut enabled.qp));
        enabled.qp.linger();
    }

    /// Hands the endpoint to the service thread, for a program that is about to block. False if it must poll instead.
    pub fn park(&mut self) -> bool {
        let Some(Enabled { qp, rdm, .. }) = &mut self.enabled else { return true };
        // The service thread would refuse every send, even the one that the program waits for.
        let is_full = rdm.as_ref().is_some_and(|rdm| rdm.is_full());
        if !is_full {
            qp.park();
        }
        !is_full
    }
}
