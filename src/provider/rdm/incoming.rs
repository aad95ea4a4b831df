//! Acting on each kind of packet, once its turn has come.

use zerocopy::transmute;

use super::emulated::MAX_CHUNK;
use super::ordering::Handler;
use super::recv::{Body, Envelope, HELD_OVERHEAD, Receiving};
use super::wire::{
    AtomicHeader, COMPARES, Details, FETCHES, HAS_DATA, Header, PACED, RemoteBuffer, RmaHeader, TAGGED,
    WANTS_REPLY, kind,
};
use crate::efa::{Access, Message, Pd, Placement, Remote, Sgl, Status};
use crate::os::{Span, View};
use crate::provider::abi::constants::{FI_ATOMIC, FI_ATOMIC_READ, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_RMA};
use crate::provider::abi::structs::fi_cq_tagged_entry;
use crate::provider::atomic::{Atomic, Family, MAX_BYTES};
use crate::provider::aws;
use crate::provider::request::{UserOp, with_data};

pub struct Incoming<'a, 'r> {
    pub receiving: Receiving<'a, 'r>,
    /// The PD in which the keys of atomics are looked up.
    pub pd: &'a Pd,
    /// What the last access has read.
    pub fetched: &'a mut Vec<u8>,
}

impl Handler for Incoming<'_, '_> {
    fn execute(&mut self, header: Header, body: View, packet: &Message) -> bool {
        let (receiving, refusable) = (&mut self.receiving, packet.refusable);
        match header.kind {
            kind::EAGER => {
                return receiving.message_arrived(envelope(header, packet, body.len()), body, refusable);
            }
            kind::ATOMIC => return self.atomic(header, body, packet).is_some() || malformed(packet),
            kind::ABORTED => return receiving.arrived(envelope(header, packet, 0), Body::Aborted, refusable),
            _ => {}
        }
        let Some((details, body)) = body.split() else { return malformed(packet) };
        let envelope = detailed_envelope(header, packet, details);
        let executed = match header.kind {
            kind::AWAITED if envelope.len == body.len() => {
                Some(receiving.message_arrived(envelope, body, refusable))
            }
            kind::RENDEZVOUS => remote_buffers(body, details.len)
                .map(|buffers| receiving.arrived(envelope, Body::Remote(buffers), refusable)),
            _ => None,
        };
        executed.unwrap_or_else(|| malformed(packet))
    }

    fn has_room(&self, is_gap: bool) -> bool {
        !if is_gap { self.receiving.receiver.is_overfull() } else { self.receiving.receiver.is_full() }
    }

    fn hold(&mut self, len: usize) {
        self.receiving.hold(len + HELD_OVERHEAD);
    }

    fn release(&mut self, len: usize) {
        self.receiving.release(len + HELD_OVERHEAD);
    }
}

impl Incoming<'_, '_> {
    /// Matches a message of which only the start has come, in a send of `total` bytes.
    pub fn place(&mut self, header: Header, body: View, start: &Message, total: usize) -> Option<Placement> {
        let envelope = match header.kind {
            kind::EAGER => envelope(header, start, total - size_of::<Header>()),
            kind::AWAITED => Some(detailed_envelope(header, start, body.split()?.0))
                .filter(|envelope| envelope.len == total - size_of::<(Header, Details)>())?,
            _ => return None,
        };
        self.receiving.place(envelope, total - envelope.len)
    }

    /// Carries out an access on a peer's behalf, if the program has given it that right.
    fn access(
        &mut self,
        at: Remote,
        len: usize,
        needs: Access,
        access: impl FnOnce(Span, &mut Vec<u8>),
    ) -> Status {
        self.fetched.clear();
        let is_denied = needs.contains(Access::REMOTE_READ)
            && self.receiving.reporter.objects.send_buffers.contains(&at.rkey);
        let is_done = len == 0
            || (!is_denied
                && self.pd.access(at, len, needs, |target| access(target, self.fetched)).is_some());
        if is_done { Status::Ok } else { Status::BadAddress }
    }

    /// Executes a part of an emulated read or write. `None` if the packet is malformed.
    pub fn rma(&mut self, header: Header, body: View, packet: &Message) -> Option<()> {
        let (details, body) = body.split()?;
        let (RmaHeader { addr, rkey, start, total, .. }, bytes) = body.split()?;
        let (Envelope { src, data, len, reply, .. }, at) =
            (detailed_envelope(header, packet, details), Remote { addr, rkey });
        let status = match header.kind {
            kind::READ if len <= MAX_CHUNK => {
                self.access(at, len, Access::REMOTE_READ, |target, fetched| target.view().append_to(fetched))
            }
            kind::WRITE if len == bytes.len() => {
                self.access(at, len, Access::REMOTE_WRITE, |target, _| target.write(bytes))
            }
            _ => return None,
        };
        if !status.is_ok() {
            aws::crash(err!(libc::EINVAL, "a peer's emulated RMA, whose key, range or right is wrong"));
        } else if data.is_some() {
            let entry =
                UserOp { context: 0, kind: FI_RMA | FI_REMOTE_WRITE, wanted: true }.entry(total as usize);
            self.receiving.reporter.received(
                with_data(fi_cq_tagged_entry { buf: start, ..entry }, data),
                // AWS's provider treats it as a receive with no flags.
                self.receiving.reporter.bindings.strict.is_none()
                    || !self.receiving.reporter.bindings.is_rx_selective,
                Some(src),
                None,
            );
        }
        self.receiving.reply(src, reply, status, self.fetched);
        Some(())
    }

    /// Executes an atomic. `None` if the packet is malformed.
    fn atomic(&mut self, header: Header, body: View, packet: &Message) -> Option<()> {
        let (AtomicHeader { addr, rkey, len, op, datatype }, input) = body.split()?;
        let family = match header.flags & (FETCHES | COMPARES) {
            0 => Family::Plain,
            FETCHES => Family::Fetch,
            _ => Family::Compare,
        };
        let (atomic, len) = (Atomic::new(family, op.into(), datatype.into()).ok()?, usize::from(len));
        (len <= MAX_BYTES && len.is_multiple_of(atomic.size) && input.len() == atomic.input_len(len))
            .then_some(())?;

        let mut needs = Access::empty();
        needs.set(Access::REMOTE_READ, family != Family::Plain);
        needs.set(Access::REMOTE_WRITE, atomic.op != FI_ATOMIC_READ);
        let status = self.access(Remote { addr, rkey }, len, needs, |target, fetched| {
            atomic.apply(target, input, fetched)
        });
        if status.is_ok() {
            let kind = FI_ATOMIC | if family == Family::Plain { FI_REMOTE_WRITE } else { FI_REMOTE_READ };
            let entry =
                with_data(UserOp { context: 0, kind, wanted: false }.entry(len), packet.imm.map(u64::from));
            self.receiving.reporter.received(entry, packet.imm.is_some(), Some(packet.src), None);
        }
        let fetched = if family == Family::Plain { &[] } else { self.fetched.as_slice() };
        let op_id = (header.flags & WANTS_REPLY != 0).then_some(transmute!(header.tag));
        self.receiving.reply(packet.src, op_id, status, fetched);
        Some(())
    }
}

#[inline(always)]
pub fn envelope(header: Header, packet: &Message, len: usize) -> Envelope {
    Envelope {
        src: packet.src,
        tagged: header.flags & TAGGED != 0,
        tag: header.tag,
        data: packet.imm.map(u64::from),
        len,
        reply: None,
        is_paced: false,
    }
}

fn detailed_envelope(header: Header, packet: &Message, Details { len, op_id, data }: Details) -> Envelope {
    Envelope {
        data: (header.flags & HAS_DATA != 0).then_some(data),
        is_paced: header.flags & PACED != 0,
        reply: (header.flags & WANTS_REPLY != 0).then_some(op_id),
        ..envelope(header, packet, len as usize)
    }
}

fn remote_buffers(body: View, len: u64) -> Option<Vec<RemoteBuffer>> {
    let count = (body.len() / size_of::<RemoteBuffer>()).min(Sgl::MAX);
    let buffers =
        Vec::from_iter((0..count).map(|index| body.read::<RemoteBuffer>(index * size_of::<RemoteBuffer>())));
    (buffers.iter().try_fold(0u64, |sum, buffer| sum.checked_add(buffer.len))? == len).then_some(buffers)
}

/// Drops a malformed packet, since refusing it would only make the sender retry.
#[cold]
pub fn malformed(packet: &Message) -> bool {
    log::warn!("dropped a packet from {} that is not of the efa fabric's protocol", packet.src);
    true
}
