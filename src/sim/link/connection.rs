//! A queue pair's connection to one peer, over whichever link leads there.

use std::time::Instant;

use super::fabric::Fabric;
use super::fragment::{Fragment, Outcome, Payload, Request, Token, WqeRange};
use super::interface::{Buffers, Moment};
use super::ports::{News, Ports};
use super::shm::{NextSend, OneSided, Producer};
use crate::error::Result;
use crate::os::{Span, Stores};
use crate::sim::keys::KeyCache;
use crate::sim::work::{Addr, Route, Status, Taken, WrFlags};

#[allow(clippy::large_enum_variant)]
pub enum Link {
    /// No link yet, or none any more. It accepts no work.
    Unconnected,
    /// Sends go through a lane. RDMA is copied by this process, or goes through the lane if it cannot be.
    Shm { producer: Producer, rdma: Box<OneSided> },
    /// A flow of the queue pair's UDP port.
    Udp(usize),
}

/// How much of a fragment `start` took.
pub struct Started {
    pub len: usize,
    /// How many `Outcome::Ended` will tell of it.
    pub outcomes: u32,
}

/// What follows a send that `try_send` took.
pub struct Sent {
    /// Polls have to look at the link.
    pub has_work: bool,
    pub next_send: NextSend,
}

impl Link {
    pub fn connect(fabric: &Fabric, ports: &mut Ports, route: Route, dest: Addr) -> Result<Self> {
        if fabric.shares_memory_with(dest.gid) {
            let producer = Producer::connect(&ports.shm.local, route.index as usize, dest)?;
            return Ok(Self::Shm { producer, rdma: Box::default() });
        }
        fabric.network_to(dest.gid)?;
        Ok(Self::Udp(udp(ports).connect(dest)))
    }

    /// Takes a whole send of one packet, which `fill` writes in place, if the link has room and can keep it until it
    /// has an outcome. If `request` is `WrFlags::FORGETTABLE`, success has none. False if it was not taken.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        request: Request,
        send: Fragment,
        is_in_burst: bool,
        fill: impl FnOnce(Span, Stores, Sent),
    ) -> bool {
        let Self::Shm { producer, .. } = self else { return false };
        let token = (!request.flags.contains(WrFlags::FORGETTABLE)).then_some(Token::Whole(request));
        let has_work = token.is_some() || producer.awaits_poll(send.len);
        producer.send(
            send,
            token,
            is_in_burst,
            #[inline(always)]
            |into, stores, next_send| fill(into, stores, Sent { has_work, next_send }),
        )
    }

    /// Call before `try_send`, which by itself takes only what fits in room that was found before. False if that is sure to fail.
    #[inline(always)]
    pub fn make_room(&mut self, len: usize) -> bool {
        let Self::Shm { producer, .. } = self else { return false };
        producer.make_room(len);
        true
    }

    /// Whether all RDMA that this process carries out by itself has landed.
    #[inline(always)]
    pub fn has_landed_all(&self) -> bool {
        !matches!(self, Self::Shm { rdma, .. } if !rdma.is_idle())
    }

    /// Starts a whole send of one packet before its WQE, number `wqe`, has been made, if the link gains by that.
    #[inline]
    pub fn start_early(
        &mut self,
        ports: &mut Ports,
        send: Fragment,
        wqe: usize,
        payload: Payload,
        awaited: bool,
    ) -> bool {
        matches!(self, Self::Udp(flow) if udp(ports).send_at_once(*flow, send, wqe, awaited, |into| payload.gather(0, into)))
    }

    /// Takes a whole read or write, if the link can carry that out by itself. `local` has its key.
    #[inline(always)]
    pub fn try_rdma(
        &mut self,
        ports: &mut Ports,
        keys: &mut KeyCache,
        request: Request,
        fragment: Fragment,
        local: (Span<'static>, u32),
        may_be_done: bool,
    ) -> Taken {
        let Self::Shm { producer, rdma } = self else { return Taken::No };
        if fragment.len > OneSided::LONGEST || !rdma.takes(producer, &ports.shm.local, &fragment) {
            return Taken::No;
        }
        rdma.post(producer, &mut ports.shm.local, keys, (request, fragment), local, may_be_done)
    }

    /// Whether `start` would take a fragment whatever the peer is doing, so that it need not queue behind sends.
    pub fn is_one_sided(&mut self, ports: &Ports, fragment: &Fragment) -> bool {
        let Self::Shm { producer, rdma } = self else { return false };
        rdma.takes(producer, &ports.shm.local, fragment)
    }

    /// Starts as much of a fragment of WQE number `wqe` as suits the link. `None` if it is full.
    pub fn start(
        &mut self,
        ports: &mut Ports,
        keys: &mut KeyCache,
        fragment: &Fragment,
        wqe: usize,
        payload: Payload,
        awaited: bool,
    ) -> Option<Started> {
        match self {
            Self::Shm { producer, rdma } => {
                let port = &mut ports.shm.local;
                let len = if rdma.takes(producer, port, fragment) {
                    rdma.start(producer, port, keys, fragment, wqe, payload)
                } else {
                    rdma.progress(producer, port, Moment::Post);
                    rdma.is_idle().then(|| producer.start(fragment, wqe, payload))??
                };
                Some(Started { len, outcomes: 1 })
            }
            Self::Udp(flow) => {
                let (len, outcomes) = udp(ports).transport.outflows[*flow].start(fragment, wqe, awaited);
                (outcomes > 0).then_some(Started { len, outcomes })
            }
            Self::Unconnected => None,
        }
    }

    /// Call when `start` has found the link full. True if it has made room.
    pub fn grow(&mut self, ports: &mut Ports) -> bool {
        let Self::Shm { producer, rdma } = self else { return false };
        rdma.is_idle() && producer.grow(&mut ports.shm.local.growth_budget)
    }

    /// Goes on with what has been started. True if that did something, which may have an outcome.
    #[inline(always)]
    pub fn progress(&mut self, ports: &mut Ports, buffers: &mut impl Buffers, moment: Moment) -> bool {
        match self {
            Self::Shm { .. } if moment == Moment::Post => false,
            Self::Shm { producer, rdma } => {
                rdma.progress(producer, &mut ports.shm.local, moment)
                    | producer.progress(&mut ports.shm.local)
            }
            Self::Udp(flow) => udp(ports).pump(*flow, buffers, moment),
            Self::Unconnected => false,
        }
    }

    /// Gives each outcome that is known to `take`, with how many more of that WQE have succeeded alike. Then
    /// gives why the link has failed, if it has.
    #[inline(always)]
    pub fn take_outcomes(&mut self, ports: &mut Ports, mut take: impl FnMut(Outcome, u32)) -> Option<Status> {
        match self {
            Self::Shm { producer, rdma } => {
                producer.take_outcomes(
                    #[inline(always)]
                    |outcome| take(outcome, 0),
                );
                rdma.take_outcomes(
                    #[inline(always)]
                    |outcome| take(outcome, 0),
                );
                producer.failure()
            }
            Self::Udp(flow) => {
                let outflow = &mut udp(ports).transport.outflows[*flow];
                for settled in outflow.outcomes.drain(..) {
                    let (range, status): (WqeRange, _) = (settled.range, Some(settled.status));
                    take(Outcome::Ended { range, status, data: None }, settled.others);
                }
                outflow.failure
            }
            Self::Unconnected => None,
        }
    }

    /// Whether polls need to look at it.
    #[inline(always)]
    pub fn has_work(&self, ports: &Ports) -> bool {
        match self {
            Self::Shm { producer, rdma } => producer.has_work() || rdma.has_work(),
            _ => !self.is_delivered(ports),
        }
    }

    /// The common case of `take_outcomes` and `progress`: whole requests that have succeeded, while `take` takes them.
    /// Gives `None` if those two have to follow, and otherwise what `has_work` would.
    #[inline(always)]
    pub fn try_poll(&mut self, mut take: impl FnMut(Request) -> Option<bool>) -> Option<bool> {
        let Self::Shm { producer, rdma } = self else { return None };
        (producer.try_poll(
            #[inline(always)]
            |request| take(request).is_some(),
        ) && rdma.try_poll(take))
        .then(|| producer.has_work() || rdma.has_work())
    }

    /// Whether the peer may have forgotten it, so that new work needs a new link.
    #[inline(always)]
    pub fn has_lapsed(&self, ports: &Ports) -> bool {
        matches!((self, &ports.udp), (Self::Udp(flow), Some(port)) if port.has_lapsed(*flow))
    }

    /// Whether the peer has taken all that was started.
    pub fn is_delivered(&self, ports: &Ports) -> bool {
        match (self, &ports.udp) {
            (Self::Shm { producer, rdma }, _) => producer.is_delivered() && !rdma.has_work(),
            (Self::Udp(flow), Some(port)) => port.transport.outflows[*flow].is_idle(),
            _ => true,
        }
    }

    /// Asks the peer to take our last sends even if it is full.
    pub fn announce_closing(&self, ports: &mut Ports) {
        match self {
            Self::Shm { producer, .. } => producer.announce_closing(),
            Self::Udp(flow) => udp(ports).transport.outflows[*flow].is_closing = true,
            Self::Unconnected => {}
        }
    }

    /// Whether all that was started would reach the peer even if the link were dropped now.
    pub fn has_sent_all(&self, ports: &Ports) -> bool {
        match self {
            Self::Shm { rdma, .. } => rdma.is_idle(),
            _ => self.is_delivered(ports),
        }
    }

    /// Sorts what is started now after all that was started before.
    pub fn position(&self) -> u64 {
        if let Self::Shm { producer, .. } = self { producer.position() } else { 0 }
    }

    /// Call after `Ports::serve_sockets`. True if it finds that the peer has hung up.
    pub fn take_news(&mut self, ports: &Ports, route: Route, news: &News) -> bool {
        let Self::Shm { producer: Producer { lane, .. }, .. } = self else { return false };
        let had_hung_up = lane.hung_up;
        if news.routes.contains(&(route.index as usize)) {
            lane.socket_ready(&ports.shm.local.poller);
        }
        lane.look_for_hang_up(news.has_exit);
        lane.hung_up && !had_hung_up
    }

    /// Asks the peer to wake us when it has an outcome, or to stop doing so. True if that is news.
    pub fn request_wakeups(&self, wanted: bool) -> bool {
        matches!(self, Self::Shm { producer, .. } if producer.request_wakeups(wanted))
    }

    /// When `progress` has to be called, should nothing wake us before.
    pub fn deadline(&self) -> Option<Instant> {
        if let Self::Shm { rdma, .. } = self { rdma.deadline() } else { None }
    }

    /// Ends the link, and gives back the whole requests that it holds. False while the peer is in the middle of a
    /// copy to or from our buffers: try again.
    pub fn try_close(&mut self, ports: &mut Ports, status: Status, mut take: impl FnMut(Outcome)) -> bool {
        match self {
            Self::Shm { producer, rdma } => {
                let port = &mut ports.shm.local;
                if !(producer.withdraw(port) & rdma.withdraw(producer, port)) {
                    return false;
                }
                producer.close(port, status, &mut take);
                rdma.close(status, take);
            }
            Self::Udp(flow) => udp(ports).transport.close(*flow),
            Self::Unconnected => {}
        }
        *self = Self::Unconnected;
        true
    }
}

#[inline(always)]
fn udp(ports: &mut Ports) -> &mut super::udp::Port {
    ports.udp.as_deref_mut().expect("a queue pair with a network has a UDP port")
}
