//! Endpoints: opening, binding, enabling and closing them. `transfer`, `start`, `receive` and `progress` have their data path.

mod direct;
mod history;
mod pacing;
mod pending;
mod progress;
mod queue;
mod receive;
mod start;
mod strict;
mod tracking;
mod transfer;

use std::sync::Arc;

use super::abi::constants::{
    FI_CLAIM, FI_COMPLETION, FI_DISCARD, FI_EBADFLAGS, FI_EOPBADSTATE, FI_MULTI_RECV, FI_PEEK,
    FI_PROGRESS_MANUAL, FI_RECV, FI_RM_ENABLED, FI_SELECTIVE_COMPLETION, FI_SEND, FI_SOURCE,
};
use super::av::DGRAM_QKEY;
use super::aws::{Aws, crash, survives};
use super::completion::{Bindings, BoundCntr, BoundCq, COUNTED, Objects};
use super::info::{Attrs, Flavor};
use super::options::Options;
use super::rdm::{Pings, Rdm};
use crate::efa::{Addr, Ah, Caps, Notifiers, Pd, Qp, QpConfig, QpType, RNR_FOREVER, Sgl};
use crate::error::Result;
use crate::os::{sys, tsan};
use history::History;
use pending::Pending;
use queue::{Queue, RX_FLAGS, TX_FLAGS};
pub use strict::FillContext;
use strict::Strict;

/// After so many posts with no poll, an endpoint is no longer handed back to the service thread at once. That takes
/// microseconds, and a burst more likely comes from a program that has stopped waiting.
const HANDOVERS: u8 = 4;

/// What an endpoint gains when it is enabled.
struct Enabled {
    qp: Qp,
    pending: Pending,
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
    /// It is an enabled RDM endpoint of fabric `efa`, with no prefix, tracker or ThreadSanitizer, and is not strict.
    is_plain: bool,
    /// Not 0 if it has not been polled since a thread got ready to block on it. Each post takes one.
    handovers_left: u8,
    history: History,
    pub tx: Queue,
    pub rx: Queue,
    pub options: Options,
    pub bindings: Bindings,
    pub aws: Aws,
    strict: Option<Box<Strict>>,
    notifiers: Arc<Notifiers>,
    /// On fabric `efa`, AWS's provider has an AH for its own device.
    _own_ah: Option<Arc<Ah>>,
}

fn not_enabled<T>() -> Result<T> {
    Err(crash(err!(FI_EOPBADSTATE, "a transfer on an endpoint that is not enabled, or has no AV")))
}

impl Endpoint {
    pub fn new(attrs: &Attrs, aws: &Aws, fill_context: FillContext) -> Self {
        let Attrs { flavor, tx, rx, profile, .. } = *attrs;
        let iov_limits =
            if flavor == Flavor::Rdm { [Sgl::MAX; 2] } else { [profile.max_send_sge, profile.max_recv_sge] };
        let matching =
            if flavor == Flavor::Rdm { FI_MULTI_RECV | FI_PEEK | FI_CLAIM | FI_DISCARD } else { 0 };
        let caps = attrs.caps | if aws.is_strict { 0 } else { rx.caps };
        let needs_polling = attrs.domain.data_progress == FI_PROGRESS_MANUAL;
        Self {
            enabled: None,
            flavor,
            caps,
            manages_resources: attrs.domain.resource_mgmt == FI_RM_ENABLED,
            prefix: attrs.ep.msg_prefix_size,
            is_plain: false,
            handovers_left: 0,
            history: History::default(),
            tx: Queue {
                op_flags: tx.op_flags & TX_FLAGS,
                given_op_flags: tx.op_flags,
                forced: 0,
                allowed: TX_FLAGS,
                size: tx.size,
                iov_limit: iov_limits[0],
                needs_polling,
            },
            rx: Queue {
                op_flags: rx.op_flags,
                given_op_flags: rx.op_flags,
                forced: 0,
                allowed: RX_FLAGS | matching,
                size: rx.size,
                iov_limit: iov_limits[1],
                needs_polling,
            },
            options: Options::new(attrs, aws),
            aws: aws.clone(),
            strict: aws
                .is_strict
                .then(|| Box::new(Strict::new(fill_context, aws.may_meet_bare_messages(attrs)))),
            notifiers: Arc::default(),
            _own_ah: None,
            bindings: Bindings {
                sources: caps & FI_SOURCE != 0,
                strict: aws.is_strict.then_some(flavor),
                ..Bindings::default()
            },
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

    fn check_binding(taken: bool, unknown_flags: u64) -> Result<()> {
        ensure!(unknown_flags == 0, FI_EBADFLAGS, "cannot bind with the flags {unknown_flags:#x}");
        ensure!(!taken, libc::EINVAL, "the endpoint is bound to one already");
        Ok(())
    }

    pub fn bind_av(&mut self, av: usize, flags: u64) -> Result<()> {
        Self::check_binding(self.bindings.av.is_some(), if self.flavor == Flavor::Rdm { 0 } else { flags })?;
        self.bindings.av = Some(av);
        Ok(())
    }

    /// `index` is the endpoint's own.
    pub fn bind_cq(&mut self, index: usize, objects: &mut Objects, cq: usize, flags: u64) -> Result<()> {
        let (sends, receives) = (flags & FI_SEND != 0, flags & FI_RECV != 0);
        let taken = (sends && self.bindings.tx_cq.is_some()) || (receives && self.bindings.rx_cq.is_some());
        Self::check_binding(taken, flags & !(FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION))?;
        ensure!(
            sends || receives || self.flavor == Flavor::Rdm,
            FI_EBADFLAGS,
            "bind a CQ for FI_TRANSMIT, FI_RECV or both"
        );
        let forced = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        if sends {
            (self.bindings.tx_cq, self.tx.forced) = (Some(cq), forced);
        }
        if receives {
            (self.bindings.rx_cq, self.rx.forced, self.bindings.is_rx_selective) =
                (Some(cq), forced, forced == 0);
        }
        let BoundCq { queue, eps, .. } = &mut objects.cqs[cq];
        if (sends || receives) && !eps.contains(&index) {
            eps.push(index);
            self.notifiers.add(&queue.notifier);
        }
        Ok(())
    }

    pub fn bind_cntr(&mut self, index: usize, objects: &mut Objects, cntr: usize, flags: u64) -> Result<()> {
        let slots = || (0..COUNTED.len()).filter(|slot| flags & COUNTED[*slot] != 0);
        let taken = slots().any(|slot| self.bindings.cntrs[slot].is_some());
        Self::check_binding(taken, flags & !COUNTED.iter().sum::<u64>())?;
        slots().for_each(|slot| self.bindings.cntrs[slot] = Some(cntr));
        self.bindings.watched |= flags;
        let BoundCntr { cntr, eps, late_eps } = &mut objects.cntrs[cntr];
        if !eps.contains(&index) && !late_eps.contains(&index) {
            if self.aws.is_strict && self.is_enabled() { late_eps } else { eps }.push(index);
            self.notifiers.add(&cntr.wait.notifier);
        }
        Ok(())
    }

    pub fn enable(&mut self, pd: &Arc<Pd>, objects: &mut Objects) -> Result<()> {
        if self.is_enabled() {
            return Ok(());
        }
        let (Bindings { tx_cq, rx_cq, cntrs, .. }, is_rdm) = (self.bindings, self.flavor == Flavor::Rdm);
        self.aws.enable(self.flavor, self.caps, [tx_cq, rx_cq].map(|cq| cq.is_some()), cntrs != [None; 6])?;
        let config = QpConfig {
            kind: if self.flavor == Flavor::Dgram { QpType::Ud } else { QpType::Srd },
            offloads: is_rdm,
            unsolicited_writes: is_rdm || self.options.direct_unsolicited_writes(&self.aws),
        };
        let (profile, most) = (&pd.context.profile, Attrs::new(&pd.context, self.flavor));
        let caps = Caps {
            // A strict endpoint counts the program's packets itself, and its handshakes must not take their room.
            send_wr: self.tx.size.min(most.tx.size) * if is_rdm && self.aws.is_strict { 2 } else { 1 },
            recv_wr: self.rx.size.min(most.rx.size),
            send_sge: profile.max_send_sge,
            recv_sge: profile.max_recv_sge,
        };
        let mut qp = Qp::create(
            pd,
            config,
            if is_rdm { caps } else { caps.of_verbs(profile)? },
            self.notifiers.clone(),
        )?;
        qp.hold_sends(self.strict.is_none());
        let rnr_retry = self.options.rnr_retry as u8;
        // AWS's provider refuses it too, and then crashes as the endpoint closes.
        survives!(
            rnr_retry <= RNR_FOREVER || config.kind == QpType::Ud,
            libc::EINVAL,
            "FI_OPT_EFA_RNR_RETRY is 0 to 7"
        );
        // The real provider follows the device's retries with endless ones of its own.
        let rnr_retry = if is_rdm && self.manages_resources { RNR_FOREVER } else { rnr_retry };
        qp.start(
            if config.kind == QpType::Ud { DGRAM_QKEY } else { (sys::random() as u32 >> 1).max(1) },
            rnr_retry,
        )?;

        if !self.options.permits_shm {
            self.aws.drop_shm();
        }
        self._own_ah = (is_rdm && self.aws.is_strict).then(|| pd.create_ah(pd.context.gid())).transpose()?;
        for cq in [tx_cq, rx_cq].into_iter().flatten().filter(|_| cntrs != [None; 6]) {
            objects.cqs[cq].bypass = None;
        }
        let is_watched = objects.tracker.is_some() || self.strict.is_some() || objects.has_device_memory;
        self.is_plain = is_rdm && self.prefix == 0 && !is_watched && !tsan::is_on();
        self.bindings.watched |= if is_watched { !0 } else { 0 };
        self.bindings.qpn = qp.addr().qpn;
        let rdm = is_rdm.then(|| {
            Box::new(Rdm::new(pd.clone(), Pings::new(self.options.features(&self.aws), self.aws.is_strict)))
        });
        self.enabled = Some(Enabled { qp, pending: Pending::default(), rdm });
        Ok(())
    }

    /// Takes it off the fast path, which knows only host memory.
    pub fn expect_device_memory(&mut self) {
        (self.is_plain, self.bindings.watched) = (false, !0);
    }

    /// Call when an address leaves an AV.
    pub fn forget(&mut self, fi_addr: u64) {
        if let Some(Enabled { rdm: Some(rdm), .. }) = &mut self.enabled {
            rdm.sender.forget(fi_addr);
        }
    }

    pub fn addr(&self) -> Option<Addr> {
        self.enabled.as_ref().map(|enabled| enabled.qp.addr())
    }

    /// Work that is still pending gets no completion.
    pub fn close(self) {
        let Some(mut enabled) = self.enabled else { return };
        self.history.review(&mut enabled.qp, &self.options, &self.aws);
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
        self.handovers_left = if is_full { 0 } else { HANDOVERS };
        !is_full
    }

    /// A post takes the queue pair back from the service thread, which would leave it be for a tick or two. So a thread
    /// that is blocked on it is woken to poll, and for one that waits on a descriptor, it is handed over again.
    #[inline(always)]
    pub fn after_post(&mut self) {
        #[cold]
        fn keep_running(endpoint: &mut Endpoint) {
            let left = endpoint.handovers_left - 1;
            endpoint.handovers_left =
                if !endpoint.notifiers.interrupt() && endpoint.park() { left } else { 0 };
        }
        if self.handovers_left > 0 {
            keep_running(self);
        }
    }
}
