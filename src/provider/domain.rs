//! Fabrics and domains. A domain holds the state of all its objects, under one lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;

use super::abi::constants::{
    FI_HMEM, FI_READ, FI_RECV, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_SEND, FI_THREAD_DOMAIN, FI_WRITE,
};
use super::abi::structs::fi_domain_attr;
use super::aws::Aws;
use super::check::{self, Tracker};
use super::completion::Objects;
use super::cq::Reader;
use super::ep::Endpoint;
use super::info::{Attrs, Flavor, Info};
use super::wait::WaitObject;
use crate::efa::findings::{self, Watched};
use crate::efa::{Access, Devices, Misuse, Mr, Pd, Posted, Yielding};
use crate::error::Result;
use crate::os::biased::Lock;
use crate::os::{Span, clock, gpu, sys, tsan};

const WAITS_FOR_THREADS: u32 = 16;

pub struct Fabric {
    pub devices: Arc<Devices>,
    pub direct: bool,
    pub api_version: u32,
    /// Each object that keeps it from closing holds a reference.
    pub children: Arc<()>,
}

pub struct Domain {
    pub pd: Arc<Pd>,
    pub fabric: Arc<Fabric>,
    pub keeps_fabric: Mutex<Option<Arc<()>>>,
    pub aws: Aws,
    pub flavor: Flavor,
    pub has_hmem: bool,
    /// `FI_THREAD_DOMAIN`: the program makes one data transfer call at a time.
    pub serialized: bool,
    /// It is taken at its word, so those calls enter the biased lock as its owner, for free. Control calls may come
    /// from any thread, as its guests.
    pub is_trusted: bool,
    /// It is trusted, and no sanitizer has to be told of those calls.
    pub is_unwatched: bool,
    /// Otherwise, how many such calls are under way.
    calls: AtomicUsize,
    /// The thread that made the last one, and how often that has changed.
    caller: Mutex<(u64, u32)>,
    /// Its state has a `Tracker`, for the misuse checker or the trace.
    pub is_tracked: bool,
    pub state: Lock<State>,
}

#[derive(Default)]
pub struct State {
    pub eps: Slab<Endpoint>,
    pub objects: Objects,
    pub yielding: Yielding,
}

/// A CQ or a counter.
#[derive(Clone, Copy)]
pub enum Waitable {
    Cq(usize),
    Cntr(usize),
}

/// A data transfer call that the program has promised to make alone.
pub struct Alone<'a>(&'a AtomicUsize);

impl Drop for Alone<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Watched for Domain {
    fn pending(&self) -> Vec<(u16, Posted)> {
        self.state.enter().objects.tracker.as_ref().map(|tracker| tracker.pending()).unwrap_or_default()
    }
}

impl Domain {
    pub fn open(fabric: &Arc<Fabric>, info: &Info) -> Result<Arc<Self>> {
        let name =
            info.domain_name.as_deref().ok_or_else(|| err!(libc::EINVAL, "the info names no domain"))?;
        let flavors = Flavor::ALL.into_iter().filter(|flavor| (*flavor == Flavor::Direct) == fabric.direct);
        let mut entries =
            flavors.flat_map(|flavor| fabric.devices.contexts.iter().map(move |context| (flavor, context)));
        let (flavor, context) = entries
            .find(|(flavor, context)| flavor.domain(context).eq_ignore_ascii_case(name))
            .ok_or_else(|| err!(libc::ENODEV, "this fabric has no domain {name:?}"))?;
        let serialized = info.domain.is_some_and(|domain| domain.threading == FI_THREAD_DOMAIN);
        crate::os::fence::register();
        let aws = Aws::new(context, fabric.api_version)?.for_domain(flavor, info)?;
        // EFA gives each domain its own.
        let pd = if aws.is_strict { Pd::alloc(context) } else { Pd::shared(context) }?;
        let (mut state, is_tracked) = (State::default(), Tracker::is_needed(context));
        state.objects.tracker =
            is_tracked.then(|| Box::new(Tracker::new(context.clone(), flavor != Flavor::Rdm)));
        let is_trusted = serialized && !context.is_checking();
        let keeps_fabric = Mutex::new(Some(fabric.children.clone()));
        let domain = Arc::new(Self {
            pd,
            fabric: fabric.clone(),
            keeps_fabric,
            aws,
            flavor,
            has_hmem: info.caps & FI_HMEM != 0,
            serialized,
            is_trusted,
            is_unwatched: is_trusted && !tsan::is_on(),
            calls: 0.into(),
            caller: Mutex::default(),
            is_tracked,
            state: Lock::new(state),
        });
        findings::watch(Arc::downgrade(&domain) as _);
        Ok(domain)
    }

    /// Reports if another thread is in a data transfer call.
    #[cold]
    pub fn check_alone(&self) -> Alone<'_> {
        if self.calls.fetch_add(1, Ordering::Relaxed) > 0 {
            check::report_overlap(&self.pd.context);
        }
        // Threads that share a core seldom meet in a call, unless it waits for them.
        let (thread, changes) = &mut *self.caller.lock();
        if std::mem::replace(thread, sys::this_thread()) != sys::this_thread() {
            *changes = changes.saturating_add(1);
            (2..=WAITS_FOR_THREADS).contains(changes).then(|| clock::sleep(Duration::from_millis(2)));
        }
        Alone(&self.calls)
    }

    /// `as_device` is whether the program says that it is device memory.
    pub fn reg_mr(&self, span: Span<'static>, iova: u64, access: Access, as_device: bool) -> Result<Mr> {
        if gpu::view_of(span).is_none() {
            return self.pd.reg_mr(span, iova, access);
        }
        if !(as_device && self.has_hmem) {
            let error = err!(libc::EFAULT, "fi_mr_reg of {} bytes at {:#x}", span.len(), span.addr());
            self.pd.context.misuse(Misuse {
                operation: &error,
                qpn: None,
                posted: None,
                rule: "that is a device pointer, and it is being registered as host memory",
                remedy: "ask fi_getinfo for FI_HMEM, and give fi_mr_regattr the iface FI_HMEM_CUDA",
            });
            return Err(error);
        }
        let mr = self.pd.reg_device_mr(span.addr(), span.len(), iova, access)?;
        let State { eps, objects, .. } = &mut *self.state.enter();
        objects.has_device_memory = true;
        eps.iter_mut().for_each(|(_, ep)| ep.expect_device_memory());
        Ok(mr)
    }

    /// For control calls to tell the tracker, if there is one.
    pub fn tell(&self, news: impl FnOnce(&mut Tracker)) {
        if self.is_tracked {
            self.state.enter().objects.tracker.as_deref_mut().map(news);
        }
    }

    /// For a domain that is closed with objects open. It stays, and unless those are all MRs, so does its fabric.
    pub fn abandon(&self) {
        let State { eps, objects: Objects { avs, cqs, cntrs, tracker, .. }, .. } = &*self.state.enter();
        self.keeps_fabric.lock().take_if(|_| eps.len() + avs.len() + cqs.len() + cntrs.len() == 0);
        let mrs = tracker.as_ref().map_or(0, |tracker| tracker.open_regions());
        let counts = [
            (eps.len(), "endpoint"),
            (mrs, "MR"),
            (cqs.len(), "CQ"),
            (cntrs.len(), "counter"),
            (avs.len(), "AV"),
        ];
        let open = counts.into_iter().filter(|(count, _)| *count > 0);
        let open = open.map(|(count, name)| format!("{count} {name}{}", if count > 1 { "s" } else { "" }));
        check::report_leak(&self.pd.context, "a domain", &open.collect::<Vec<_>>().join(", "));
    }

    /// An endpoint's attributes: those of the info, checked, with defaults where it has zeros.
    pub fn attributes(&self, info: &Info) -> Result<Attrs> {
        let mut attrs = Attrs::new(&self.pd.context, self.flavor);
        // What the program has accepted of the domain was settled when that was opened.
        let domain = info.domain.map(|asked| fi_domain_attr {
            resource_mgmt: asked.resource_mgmt,
            mr_mode: !3,
            ..Default::default()
        });
        let hints = Info { domain, mode: info.mode | attrs.mode, ..info.clone() };
        let ours = attrs.fit(Some(&hints), self.fabric.api_version).map(|()| attrs);
        self.aws.endpoint(self.flavor, info, ours)
    }
}

/// EFA takes no rights, or any that it does not know, to mean sending and receiving.
pub fn known_access(access: u64) -> u64 {
    let known = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    if access == 0 || access & !known != 0 { FI_SEND | FI_RECV } else { access }
}

/// The adapter's rights for libfabric's.
pub fn mr_access(access: u64) -> Access {
    let mut rights = Access::empty();
    rights.set(Access::LOCAL_WRITE, access & (FI_RECV | FI_READ | FI_REMOTE_WRITE) != 0);
    rights.set(Access::REMOTE_WRITE, access & FI_REMOTE_WRITE != 0);
    rights.set(Access::REMOTE_READ, access & FI_REMOTE_READ != 0);
    rights
}

impl Objects {
    #[inline(always)]
    pub fn eps(&self, of: Waitable) -> &[usize] {
        match of {
            Waitable::Cq(cq) => &self.cqs[cq].eps,
            Waitable::Cntr(cntr) => &self.cntrs[cntr].eps,
        }
    }
}

impl State {
    /// Advances the endpoints of a CQ or counter, in both directions. True if anything happened.
    pub fn progress(&mut self, of: Waitable) -> bool {
        let (mut worked, mut next) = (false, 0);
        while let Some(ep) = self.objects.eps(of).get(next) {
            worked |= self.eps[*ep].progress(&mut self.objects);
            next += 1;
        }
        worked
    }

    /// The common case of `progress` and a read of a CQ. False if those have to follow.
    #[inline(always)]
    pub fn try_read(&mut self, index: usize, reader: &mut impl Reader) -> bool {
        // With no endpoint, none would decline for a tracker, which has to hear of the look.
        let Some(cq) = self.objects.cqs.get(index).filter(|cq| cq.queue.is_empty() && !cq.eps.is_empty())
        else {
            return false;
        };
        for ep in &cq.eps {
            let Some(ep) = self.eps.get_mut(*ep) else { return false };
            if !ep.try_progress(index, reader) {
                return false;
            }
        }
        true
    }

    /// Tells the tracker that the program is about to look at a CQ or counter, after progress.
    pub fn note_look(&mut self, at: Waitable) {
        let Some(tracker) = &mut self.objects.tracker else { return };
        tracker.polled().into_iter().for_each(|report| self.objects.deliver(report));
        let Objects { tracker: Some(tracker), cqs, .. } = &mut self.objects else { return };
        match at {
            Waitable::Cntr(cntr) => tracker.reading_cntr(cntr),
            Waitable::Cq(cq) => {
                let qpn = cqs[cq].eps.iter().find_map(|ep| Some(self.eps[*ep].addr()?.qpn));
                tracker.reading_cq(cq, &cqs[cq].queue, qpn);
            }
        }
    }

    /// Gets ready to sleep on a CQ or counter, and gives the count for `WaitObject::sleep`, unless there is
    /// something to see already. The service thread runs its endpoints from here, and fires the wait object.
    pub fn arm(
        &mut self,
        of: Waitable,
        wait: &WaitObject,
        is_ready: impl FnOnce(&Objects) -> bool,
    ) -> Option<u32> {
        self.progress(of);
        let Self { eps, objects, .. } = self;
        let seen = wait.arm();
        if is_ready(objects) || objects.tracker.as_ref().is_some_and(|tracker| tracker.forbids_sleep()) {
            return None;
        }
        (objects.eps(of).iter().all(|ep| eps[*ep].park()) && !wait.has_fired(seen)).then_some(seen)
    }

    /// Takes an endpoint out, to be closed once the lock is let go.
    pub fn remove_ep(&mut self, index: usize) -> Endpoint {
        let lists = self.objects.cqs.iter_mut().map(|(_, cq)| &mut cq.eps);
        lists
            .chain(self.objects.cntrs.iter_mut().flat_map(|(_, cntr)| [&mut cntr.eps, &mut cntr.late_eps]))
            .for_each(|eps| eps.retain(|ep| *ep != index));
        if let Some(addr) = self.eps[index].addr() {
            self.objects.records.retain(|_, record| record.qpn != addr.qpn);
            self.objects.tracker.iter_mut().for_each(|tracker| tracker.ep_closed(addr.qpn));
        }
        self.eps.remove(index)
    }
}
