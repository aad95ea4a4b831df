//! Acting on each kind of packet, once its turn has come.

use super::emulated::MAX_CHUNK;
use super::ordering::Handler;
use super::recv::{Body, Envelope, HELD_OVERHEAD, Receiving};
use super::wire::{
    AtomicHeader, Details, HAS_DATA, Header, PACED, RemoteBuffer, RmaHeader, TAGGED, WANTS_REPLY, kind,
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
}

impl Handler for Incoming<'_, '_> {
    fn execute(&mut self, header: Header, body: View, packet: &Message) -> bool {
        let (receiving, refusable) = (&mut self.receiving, packet.refusable);
        match header.kind {
            kind::EAGER => {
                return receiving.message_arrived(envelope(header, packet, body.len()), body, refusable);
            }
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
            kind::ATOMIC => self.atomic(envelope, body).map(|()| true),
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
    fn access<T>(&self, at: Remote, len: usize, needs: Access, access: impl FnOnce(Span) -> T) -> Option<T> {
        let is_denied = needs.contains(Access::REMOTE_READ)
            && self.receiving.reporter.objects.send_buffers.contains(&at.rkey);
        if is_denied { None } else { self.pd.access(at, len, needs, access) }
    }

    /// Executes a part of an emulated read or write. `None` if the packet is malformed.
    pub fn rma(&mut self, header: Header, body: View, packet: &Message) -> Option<()> {
        let (details, body) = body.split()?;
        let (RmaHeader { addr, rkey, start, total, .. }, bytes) = body.split()?;
        let (Envelope { src, data, len, reply, .. }, at) =
            (detailed_envelope(header, packet, details), Remote { addr, rkey });
        let fetched = match header.kind {
            _ if len == 0 => Some(Vec::new()),
            kind::READ if len <= MAX_CHUNK => {
                self.access(at, len, Access::REMOTE_READ, |target| target.view().to_vec())
            }
            kind::WRITE if len == bytes.len() => {
                self.access(at, len, Access::REMOTE_WRITE, |target| target.write(bytes)).map(|()| Vec::new())
            }
            _ => return None,
        };
        if fetched.is_none() {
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
        let status = if fetched.is_some() { Status::Ok } else { Status::BadAddress };
        self.receiving.reply(src, reply, status, &fetched.unwrap_or_default());
        Some(())
    }

    /// Executes an atomic. `None` if the packet is malformed.
    fn atomic(&mut self, envelope: Envelope, body: View) -> Option<()> {
        let (AtomicHeader { addr, rkey, family, op, datatype, .. }, input) = body.split()?;
        let family = *[Family::Plain, Family::Fetch, Family::Compare].get(usize::from(family))?;
        let (atomic, len) = (Atomic::new(family, op.into(), datatype.into()).ok()?, envelope.len);
        (len <= MAX_BYTES && len.is_multiple_of(atomic.size) && input.len() == atomic.input_len(len))
            .then_some(())?;

        let mut needs = Access::empty();
        needs.set(Access::REMOTE_READ, family != Family::Plain);
        needs.set(Access::REMOTE_WRITE, atomic.op != FI_ATOMIC_READ);
        let fetched = match len {
            0 => Some(Vec::new()),
            _ => self.access(Remote { addr, rkey }, len, needs, |target| atomic.apply(target, input)),
        };
        if fetched.is_some() {
            let kind = FI_ATOMIC | if family == Family::Plain { FI_REMOTE_WRITE } else { FI_REMOTE_READ };
            let entry = with_data(UserOp { context: 0, kind, wanted: false }.entry(len), envelope.data);
            self.receiving.reporter.received(entry, envelope.data.is_some(), Some(envelope.src), None);
        }
        let status = if fetched.is_some() { Status::Ok } else { Status::BadAddress };
        self.receiving.reply(
            envelope.src,
            envelope.reply,
            status,
            &fetched.filter(|_| family != Family::Plain).unwrap_or_default(),
        );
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
