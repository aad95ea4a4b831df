//! Endpoints: what the three flavors share, from binding to the checks on each call.

use std::sync::Arc;

use super::abi::*;
use super::check::{self, Post};
use super::direct::Direct;
use super::info::{Flavor, Offer};
use super::options::{self, Options};
use super::outlets::{Bindable, Bindings, COUNTED, Outlets};
use super::rdm::Rdm;
use super::request::{AtomicTx, Form, QUIET, Rx, Tx};
use super::wait::Wakes;
use crate::efa::{Addr, Pd, Qp, QpConfig, QpType, Sgl, limits};
use crate::error::Result;
use crate::os::sys;

const TX_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE
    | FI_REMOTE_CQ_DATA
    | FI_MORE
    | FI_EFA_WR_HIGH_PPS;
const RX_FLAGS: u64 = FI_COMPLETION | FI_MORE;
/// Programs pass these along with an operation's flags, and EFA pays them no heed.
const IDLE_FLAGS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV | FI_READ | FI_WRITE;

/// One direction of an endpoint.
pub struct Queue {
    pub op_flags: u64,
    /// `FI_COMPLETION`, unless the CQ is bound selectively.
    forced: u64,
    allowed: u64,
    pub size: usize,
    iov_limit: usize,
    /// Progress is manual, so room may come only from a poll.
    needs_polling: bool,
}

impl Queue {
    pub fn set_op_flags(&mut self, flags: u64) -> Result<()> {
        let unknown = flags & !(self.allowed & !(FI_PEEK | FI_CLAIM | FI_DISCARD));
        ensure!(unknown == 0, FI_EBADFLAGS, "{unknown:#x} cannot be default flags");
        self.op_flags = flags;
        Ok(())
    }

    #[inline(always)]
    fn flags(&self, form: Form, sgl: &Sgl) -> Result<u64> {
        ensure!(sgl.count() <= self.iov_limit, libc::EINVAL, "more than {} iovs", self.iov_limit);
        Ok(match form {
            Form::Plain => self.op_flags | self.forced,
            Form::Inject => FI_INJECT | QUIET,
            Form::Msg(flags) => {
                let unknown = flags & !(self.allowed | IDLE_FLAGS);
                ensure!(unknown == 0, FI_EBADFLAGS, "EFA does not support the flags {unknown:#x} here");
                flags | self.forced
            }
        })
    }
}

enum Protocol {
    Rdm(Box<Rdm>),
    Direct(Direct),
}

/// What an endpoint gains when it is enabled.
struct Live {
    qp: Qp,
    protocol: Protocol,
}

pub struct Endpoint {
    live: Option<Live>,
    pub flavor: Flavor,
    caps: u64,
    manages_resources: bool,
    /// Bytes at the start of every message buffer that are ours, under `FI_MSG_PREFIX`.
    prefix: usize,
    /// It has no prefix and no tracker, so messages may take the quick ways.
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
    pub fn new(offer: &Offer) -> Self {
        let Offer { flavor, tx, rx, .. } = *offer;
        let matching =
            if flavor == Flavor::Rdm { FI_MULTI_RECV | FI_PEEK | FI_CLAIM | FI_DISCARD } else { 0 };
        let caps = offer.caps | rx.caps;
        let needs_polling = offer.domain.data_progress == FI_PROGRESS_MANUAL;
        Self {
            live: None,
            flavor,
            caps,
            manages_resources: offer.domain.resource_mgmt == FI_RM_ENABLED,
            prefix: offer.ep.msg_prefix_size,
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
            options: Options::new(offer),
            bindings: Bindings { sources: caps & FI_SOURCE != 0, ..Bindings::default() },
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.live.is_some()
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
        self.bindings.heeded |= flags;
        Ok(())
    }

    pub fn enable(&mut self, pd: &Arc<Pd>, objects: &Bindable) -> Result<()> {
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

        let wakes = [tx_cq, rx_cq].into_iter().flatten().map(|cq| objects.cqs[cq].wake.clone());
        let wakes = wakes.chain(cntrs.into_iter().flatten().map(|cntr| objects.cntrs[cntr].wake.clone()));
        let is_rdm = self.flavor == Flavor::Rdm;
        let config = QpConfig {
            kind: if self.flavor == Flavor::Dgram { QpType::Ud } else { QpType::Srd },
            lends: is_rdm,
            unsolicited_writes: is_rdm || self.options.unsolicited_writes,
        };
        let mut qp = Qp::create(pd, config, Arc::new(Wakes(wakes.collect())))?;
        // The real provider follows the device's retries with endless ones of its own.
        let rnr_retry =
            if is_rdm && self.manages_resources { limits::RNR_FOREVER } else { self.options.rnr_retry };
        qp.start((sys::random() as u32 >> 1).max(1), rnr_retry)?;
        let protocol = match is_rdm {
            true => Protocol::Rdm(Box::new(Rdm::new(pd.clone()))),
            false => Protocol::Direct(Direct::default()),
        };
        self.is_plain = self.prefix == 0 && objects.tracker.is_none();
        self.bindings.heeded |= if objects.tracker.is_some() { !0 } else { 0 };
        self.bindings.qpn = qp.addr().qpn;
        self.live = Some(Live { qp, protocol });
        Ok(())
    }

    pub fn addr(&self) -> Result<Addr> {
        self.live.as_ref().map_or_else(not_enabled, |live| Ok(live.qp.addr()))
    }

    /// Work that is still pending gets no completion.
    pub fn close(self) {
        let Some(mut live) = self.live else { return };
        if let Protocol::Rdm(rdm) = &mut live.protocol {
            rdm.close(&mut live.qp);
        }
        live.qp.linger();
    }

    pub fn park(&mut self) {
        self.live.iter_mut().for_each(|live| live.qp.park());
    }

    #[inline(always)]
    pub fn progress(&mut self, objects: &mut Bindable) -> bool {
        let Some(Live { qp, protocol }) = &mut self.live else { return false };
        let outlets = Outlets { objects, bindings: &self.bindings };
        match protocol {
            Protocol::Rdm(rdm) => rdm.progress(qp, outlets, &self.options),
            Protocol::Direct(direct) => direct.progress(qp, outlets),
        }
    }

    fn check_cap(&self, cap: u64, name: &str) -> Result<()> {
        ensure!(self.caps & cap != 0, libc::EOPNOTSUPP, "the endpoint was opened without {name}");
        Ok(())
    }

    #[cold]
    fn strip_prefix(&self, sgl: &mut Sgl) -> Result<()> {
        let holds_it = sgl.first().len() >= self.prefix;
        ensure!(holds_it, libc::EINVAL, "the first buffer must start with the {}-byte prefix", self.prefix);
        *sgl = sgl.range(self.prefix, usize::MAX);
        Ok(())
    }

    /// The checks that all transmissions share. Gives the effective flags and the destination.
    #[inline(always)]
    fn admit(&self, objects: &Bindable, tx: &Tx, kind: usize) -> Result<(u64, Addr)> {
        let (Some(av), true) = (self.bindings.av, self.is_enabled()) else { return not_enabled() };
        let mut flags = self.tx.flags(tx.form, &tx.sgl)?;
        if kind == options::RMA && tx.kind & FI_READ != 0 {
            flags &= !FI_INJECT;
        }
        let (len, sizes) = (tx.sgl.len(), &self.options.sizes);
        let most = sizes.inject[kind];
        ensure!(
            flags & FI_INJECT == 0 || len <= most,
            libc::EMSGSIZE,
            "cannot inject {len} bytes: the limit is {most}"
        );
        // Past the device's own limits, efa-direct leaves the refusal to the device.
        let most = sizes.max[kind];
        ensure!(
            len <= most || self.flavor != Flavor::Rdm,
            libc::EMSGSIZE,
            "{len} bytes are over the limit of {most}"
        );
        Ok((flags, objects.avs[av].get(tx.dest)?))
    }

    /// Starts an inject if all is plain sailing. If not, `send` does it, or says what is wrong.
    #[inline(always)]
    pub fn try_inject(&mut self, objects: &mut Bindable, tx: &Tx) -> bool {
        let (Some(av), Some(Live { qp, protocol: Protocol::Rdm(_) }), true) =
            (self.bindings.av, &mut self.live, self.is_plain)
        else {
            return false;
        };
        let kind = if tx.kind & FI_TAGGED != 0 { options::TAGGED } else { options::MSG };
        let fits =
            tx.sgl.len() <= self.options.sizes.inject[kind] && tx.sgl.len() <= self.options.sizes.max[kind];
        let sent = fits
            && objects.avs[av].addr(tx.dest).is_some_and(
                #[inline(always)]
                |dest| {
                    qp.engine_at_hand().is_some_and(
                        #[inline(always)]
                        |mut engine| Rdm::try_inject(&mut engine, tx, dest),
                    )
                },
            );
        if sent {
            Outlets { objects, bindings: &self.bindings }.count(tx.kind);
        }
        sent
    }

    /// Queues a receive if all is plain sailing. If not, `recv` does it, or says what is wrong.
    #[inline(always)]
    pub fn try_recv(&mut self, objects: &mut Bindable, rx: &Rx) -> bool {
        let (Some(av), Some(Live { protocol: Protocol::Rdm(rdm), .. }), true) =
            (self.bindings.av, &mut self.live, self.is_plain)
        else {
            return false;
        };
        let flags = match rx.form {
            Form::Msg(flags) => flags,
            _ => self.rx.op_flags,
        };
        let directed = self.caps & FI_DIRECTED_RECV != 0 && rx.src != FI_ADDR_UNSPEC;
        let src = if directed { objects.avs[av].addr(rx.src) } else { None };
        flags & !RX_FLAGS == 0 && directed == src.is_some() && rdm.try_recv(rx, flags | self.rx.forced, src)
    }

    /// A call in either direction as the tracker sees it, if there is one and the call gets that far.
    #[inline(always)]
    fn describe(&self, objects: &Bindable, tx: &Tx) -> Option<Post> {
        objects.tracker.as_ref().filter(|_| self.is_enabled())?;
        let queue = if tx.kind & FI_RECV != 0 { &self.rx } else { &self.tx };
        let flags = queue.flags(tx.form, &tx.sgl).ok()?;
        Some(Post {
            qpn: self.bindings.qpn,
            kind: tx.kind,
            flags: if tx.kind == FI_RMA | FI_READ { flags & !FI_INJECT } else { flags },
            sgl: tx.sgl.clone(),
            context: tx.context,
            tag: tx.tag,
            data: tx.data,
            cq: if tx.kind & FI_RECV != 0 { self.bindings.rx_cq } else { self.bindings.tx_cq },
            cntr: self.bindings.cntr(tx.kind),
            is_direct: self.flavor != Flavor::Rdm,
        })
    }

    /// Makes a post under the tracker's eye. `start` is given the stamp for its completion flags.
    #[inline(always)]
    fn track(
        &mut self,
        objects: &mut Bindable,
        post: Option<Post>,
        start: impl FnOnce(&mut Self, &mut Bindable, u64) -> Result<()>,
    ) -> Result<()> {
        let ticket =
            post.as_ref().zip(objects.tracker.as_mut()).map_or(0, |(post, tracker)| tracker.posting(post));
        let result = start(self, objects, check::stamp(ticket));
        if let (Some(post), Some(tracker)) = (post, &mut objects.tracker) {
            tracker
                .posted(post, ticket, result.is_ok())
                .into_iter()
                .for_each(|ending| objects.deliver(ending));
        }
        result
    }

    /// A send, tagged or not.
    #[inline(never)]
    pub fn send(&mut self, objects: &mut Bindable, tx: &mut Tx) -> Result<()> {
        if self.is_plain { self.start_send(objects, tx) } else { self.send_with_care(objects, tx) }
    }

    #[cold]
    #[inline(never)]
    fn send_with_care(&mut self, objects: &mut Bindable, tx: &mut Tx) -> Result<()> {
        if self.prefix != 0 {
            self.strip_prefix(&mut tx.sgl)?;
        }
        self.track(objects, self.describe(objects, tx), |ep, objects, stamp| {
            tx.kind |= stamp;
            ep.start_send(objects, tx)
        })
    }

    #[inline(always)]
    fn start_send(&mut self, objects: &mut Bindable, tx: &mut Tx) -> Result<()> {
        let tagged = tx.kind & FI_TAGGED != 0;
        let (flags, dest) = self.admit(objects, tx, if tagged { options::TAGGED } else { options::MSG })?;
        let Some(Live { qp, protocol }) = &mut self.live else { return not_enabled() };
        let outlets = Outlets { objects, bindings: &self.bindings };
        match protocol {
            Protocol::Rdm(rdm) => rdm.send(&mut *room(qp, &self.tx)?, outlets, tx, flags, dest),
            Protocol::Direct(direct) => {
                direct.transmit(qp, outlets, &self.options, &self.tx, tx, flags, dest)?
            }
        }
        Ok(())
    }

    pub fn rma(&mut self, objects: &mut Bindable, tx: &mut Tx) -> Result<()> {
        self.check_cap(FI_RMA, "FI_RMA")?;
        if self.is_plain {
            return self.start_rma(objects, tx);
        }
        self.track(objects, self.describe(objects, tx), |ep, objects, stamp| {
            tx.kind |= stamp;
            ep.start_rma(objects, tx)
        })
    }

    fn start_rma(&mut self, objects: &mut Bindable, tx: &mut Tx) -> Result<()> {
        let (flags, dest) = self.admit(objects, tx, options::RMA)?;
        let Some(Live { qp, protocol }) = &mut self.live else { return not_enabled() };
        let outlets = Outlets { objects, bindings: &self.bindings };
        match protocol {
            Protocol::Rdm(rdm) => rdm.rma(&mut *room(qp, &self.tx)?, &self.options, tx, flags, dest),
            Protocol::Direct(direct) => {
                direct.transmit(qp, outlets, &self.options, &self.tx, tx, flags, dest)?
            }
        }
        Ok(())
    }

    pub fn check_atomics(&self) -> Result<()> {
        self.check_cap(FI_ATOMIC, "FI_ATOMIC")
    }

    pub fn atomic(&mut self, objects: &mut Bindable, request: &mut AtomicTx) -> Result<()> {
        self.check_atomics()?;
        self.track(objects, self.describe(objects, &request.tx), |ep, objects, stamp| {
            request.tx.kind |= stamp;
            ep.start_atomic(objects, request)
        })
    }

    fn start_atomic(&mut self, objects: &mut Bindable, request: &AtomicTx) -> Result<()> {
        let (flags, dest) = self.admit(objects, &request.tx, options::ATOMIC)?;
        let Some(Live { qp, protocol: Protocol::Rdm(rdm) }) = &mut self.live else { return not_enabled() };
        rdm.atomic(&mut *room(qp, &self.tx)?, request, flags, dest);
        Ok(())
    }

    #[inline(never)]
    pub fn recv(&mut self, objects: &mut Bindable, rx: &mut Rx) -> Result<()> {
        let flags = self.rx.flags(rx.form, &rx.sgl)?;
        if self.is_plain {
            return self.start_recv(objects, rx, flags);
        }
        if self.prefix != 0
            && self.flavor == Flavor::Rdm
            && flags & (FI_PEEK | FI_DISCARD | FI_MULTI_RECV) == 0
        {
            self.strip_prefix(&mut rx.sgl)?;
        }
        let call = Tx { tag: rx.tag, ..Tx::new(rx.kind, rx.form, rx.sgl.clone(), rx.src, rx.context) };
        self.track(objects, self.describe(objects, &call), |ep, objects, stamp| {
            rx.kind |= stamp;
            ep.start_recv(objects, rx, flags)
        })
    }

    #[inline(always)]
    fn start_recv(&mut self, objects: &mut Bindable, rx: &Rx, flags: u64) -> Result<()> {
        let (Some(av), Some(Live { qp, protocol })) = (self.bindings.av, &mut self.live) else {
            return not_enabled();
        };
        let directed = self.caps & FI_DIRECTED_RECV != 0 && rx.src != FI_ADDR_UNSPEC;
        let src = if directed { Some(objects.avs[av].get(rx.src)?) } else { None };
        match protocol {
            Protocol::Rdm(rdm) => {
                rdm.recv(qp, Outlets { objects, bindings: &self.bindings }, &self.options, rx, flags, src)
            }
            Protocol::Direct(direct) => direct.recv(qp, &self.rx, rx, flags, self.prefix),
        }
    }

    pub fn cancel(&mut self, objects: &mut Bindable, context: usize) -> Result<()> {
        ensure!(self.flavor == Flavor::Rdm, libc::ENOSYS, "the device cannot take a receive back");
        let Some(Live { protocol: Protocol::Rdm(rdm), .. }) = &mut self.live else { return not_enabled() };
        rdm.cancel(Outlets { objects, bindings: &self.bindings }, context);
        Ok(())
    }
}

/// The engine, if its send queue has room.
#[inline(always)]
pub fn room<'a>(qp: &'a mut Qp, queue: &Queue) -> Result<crate::os::biased::Guard<'a, crate::efa::Engine>> {
    let mut engine = qp.engine();
    ensure!(engine.outstanding() < queue.size, libc::EAGAIN, "the send queue is full");
    ensure!(!engine.feigns_full(queue.needs_polling), libc::EAGAIN, "the adapter is busy");
    Ok(engine)
}
