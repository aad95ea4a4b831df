//! Simulated hosts and queue pairs, for tests in one process.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use super::events::Events;
use super::qp::{Listener, Qp};
use crate::os::Span;
use crate::settings::{Secret, Settings};
use crate::sim::device::Device;
use crate::sim::host::{HostId, Profile};
use crate::sim::keys::{Pd, Region};
use crate::sim::work::{
    Access, Addr, Op, QpConfig, QpState, QpType, RNR_FOREVER, Remote, SendWr, Sgl, Status, Wc, WrFlags,
};

pub const QKEY: u32 = 0x51;
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Shm,
    ShmWithoutAttach,
    Udp,
}

/// One that no other test is using.
pub fn new_host() -> HostId {
    static MADE: AtomicU16 = AtomicU16::new(0);
    let mut id = HostId::current().unwrap();
    id.index =
        (std::process::id() % 0xffe + 1) << 12 | u32::from(MADE.fetch_add(1, Ordering::Relaxed) & 0xfff);
    id
}

/// A host that no other test shares, with one device.
pub struct Host(pub Arc<Device>);

impl Host {
    pub fn new(link: Link, profile: Profile) -> Arc<Self> {
        let (id, mut settings) =
            (new_host(), Settings { cma: link != Link::ShmWithoutAttach, ..Settings::default() });
        if link == Link::Udp {
            (settings.iface, settings.key) =
                (Some("lo".into()), Some(Secret("a secret for the tests".into())));
        }
        Arc::new(Self(Arc::new(Device::open(id, 0, Some(profile), &settings).unwrap())))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(format!("/dev/shm/{}", self.0.fabric.host.state_name(0)));
    }
}

struct LeavesEvents;

impl Listener for LeavesEvents {
    fn notify(&self, _: &mut Events) {}
}

pub struct Mr(pub Arc<Region>);

impl Mr {
    pub fn sgl(&self, offset: usize, len: usize) -> Sgl {
        Sgl::one(self.0.span.slice(offset, len), self.0.key)
    }

    pub fn at(&self, offset: usize) -> Remote {
        Remote { addr: self.0.iova + offset as u64, rkey: self.0.key }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.span.view().to_vec()
    }
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + 1) as u8).collect()
}

pub fn wr(wr_id: u64, op: Op, local: &Sgl, remote: Remote) -> SendWr<'_> {
    SendWr { remote, ..SendWr::new(wr_id, op, WrFlags::SIGNALED, local) }
}

pub struct End {
    pub qp: Qp,
    pub pd: Arc<Pd>,
    pub peer: Addr,
    /// Completions that have been polled and not yet looked at.
    pub wcs: Vec<Wc>,
    pub host: Arc<Host>,
}

impl End {
    pub fn new(host: Arc<Host>) -> Self {
        Self::with_listener(host, Arc::new(LeavesEvents))
    }

    pub fn with_listener(host: Arc<Host>, listener: Arc<dyn Listener>) -> Self {
        let (pd, config) = (
            Arc::new(host.0.new_pd()),
            QpConfig { kind: QpType::Srd, offloads: false, unsolicited_writes: false },
        );
        let mut qp = Qp::create(&host.0, &pd, config, listener).unwrap();
        qp.configure(QKEY, RNR_FOREVER, QpState::Rts);
        Self { qp, pd, peer: Addr::default(), wcs: Vec::new(), host }
    }

    /// Two queue pairs that can reach each other over this link.
    pub fn pair(link: Link) -> [Self; 2] {
        let first = Host::new(link, Profile::EFA1);
        let second = if link == Link::Udp { Host::new(link, Profile::EFA1) } else { first.clone() };
        let [mut a, mut b] = [first, second].map(Self::new);
        (a.peer, b.peer) = (b.qp.addr(), a.qp.addr());
        [a, b].map(|end| {
            end.pd.add_ah(end.peer.gid);
            end
        })
    }

    pub fn mr_with(&self, bytes: Vec<u8>, access: Access) -> Mr {
        let span = Span::from(bytes.leak());
        Mr(self.pd.register(span, span.addr(), access, false).unwrap())
    }

    pub fn mr(&self, bytes: Vec<u8>) -> Mr {
        self.mr_with(bytes, Access::all())
    }

    pub fn post(&mut self, wr: SendWr) {
        let mut posting = self.qp.posting();
        let route = posting.route(self.peer);
        posting.post(route, &wr);
    }

    pub fn poll_until(&mut self, is_done: impl Fn(&mut Self) -> bool) {
        let started = Instant::now();
        while !is_done(self) {
            assert!(started.elapsed() < TIMEOUT, "only {:?} have completed", self.wcs);
            if !self.qp.poll(&mut self.wcs) {
                std::thread::sleep(Duration::from_micros(20));
            }
        }
    }

    /// The next so many completions.
    pub fn take(&mut self, count: usize) -> Vec<Wc> {
        self.poll_until(|end| end.wcs.len() >= count);
        self.wcs.drain(..count).collect()
    }

    /// Posts a request and waits for it. The peer's program makes no call meanwhile.
    pub fn run(&mut self, wr: SendWr) -> Status {
        self.post(wr);
        let wc = self.take(1)[0];
        assert_eq!((wc.wr_id, wc.peer), (wr.wr_id, self.peer));
        wc.status
    }
}
