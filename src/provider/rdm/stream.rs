//! Each sender's packets: put back in order, and acted on.

use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use super::Call;
use super::recv::{Body, Envelope, HELD_OVERHEAD};
use super::wire::*;
use crate::efa::*;
use crate::os::View;
use crate::provider::abi::*;
use crate::provider::atomic::{Atomic, Family, MAX_BYTES};
use crate::provider::request::{Receipt, with_data};

#[derive(Default)]
struct Incoming {
    next_psn: u32,
    /// So many packets from `next_psn` on have failed, and are not waited for.
    skipped: u32,
    /// Packets that overtook others, with their immediate data.
    early: FxHashMap<u32, (Option<u32>, Vec<u8>)>,
}

#[derive(Default)]
pub struct Streams(Vec<Incoming>);

impl Streams {
    #[inline(always)]
    fn get(&mut self, stream: Stream) -> &mut Incoming {
        if stream >= self.0.len() {
            self.0.resize_with(stream + 1, Incoming::default);
        }
        &mut self.0[stream]
    }
}

impl Call<'_> {
    /// False refuses the packet, which then comes again.
    #[inline(always)]
    pub(super) fn packet_arrived(&mut self, packet: Message) -> bool {
        // Most are whole messages, in their turn, for the oldest receive.
        if let Some((header, body)) = packet.data.split::<Header>()
            && let Some(Incoming { next_psn, early, .. }) = self.rdm.streams.0.get(packet.stream)
            && (header.kind, header.psn, early.len()) == (kind::EAGER, *next_psn, 0)
            && self.try_oldest_receive(envelope(header, &packet, body.len(), None), body)
        {
            self.rdm.streams.0[packet.stream].next_psn = header.psn.wrapping_add(1);
            return true;
        }
        let Message { stream, src: Addr { gid, qpn, qkey }, imm, data, refusable } = packet;
        // Built anew, so that the common case need not keep it in memory.
        self.other_packet_arrived(&Message { stream, src: Addr { gid, qpn, qkey }, imm, data, refusable })
    }

    #[inline(never)]
    fn other_packet_arrived(&mut self, packet: &Message) -> bool {
        let Some((header, body)) = packet.data.split::<Header>() else { return malformed(packet) };
        if header.kind == kind::REPLY {
            return body.split().map(|(reply, data)| self.reply_arrived(packet.src, reply, data)).is_some()
                || malformed(packet);
        }
        if header.kind == kind::SKIP {
            return self.skip_arrived(header, packet);
        }
        let incoming = self.rdm.streams.get(packet.stream);
        match header.psn.wrapping_sub(incoming.next_psn) as i32 {
            0 => {}
            // A skip has taken its turn.
            ..0 => return true,
            _ if incoming.early.contains_key(&header.psn) => return true,
            _ if packet.refusable && self.rdm.receiver.is_sated() => return false,
            _ => {
                self.keep_early(header.psn, packet);
                return true;
            }
        }
        let taken = self.execute(header, body, packet);
        if taken {
            self.move_on(packet);
        }
        taken
    }

    fn keep_early(&mut self, psn: u32, packet: &Message) {
        self.rdm.streams.get(packet.stream).early.insert(psn, (packet.imm, packet.data.to_vec()));
        self.hold(packet.data.len() + HELD_OVERHEAD);
    }

    /// The sender may have given up on packets that did arrive. Those stand.
    fn skip_arrived(&mut self, header: Header, packet: &Message) -> bool {
        let (Incoming { next_psn, early, .. }, count) =
            (self.rdm.streams.get(packet.stream), header.tag.min(MAX_SKIPPED.into()) as u32);
        let is_missing = |psn: &u32| psn.wrapping_sub(*next_psn) as i32 >= 0 && !early.contains_key(psn);
        let Some(psn) = (0..count).map(|nth| header.psn.wrapping_add(nth)).find(is_missing) else {
            return true;
        };
        let (is_next, left) = (psn == *next_psn, count - psn.wrapping_sub(header.psn));
        if !is_next && packet.refusable && !self.rdm.receiver.has_room_for_skips() {
            return false;
        }
        let rest = Header { psn, tag: left.into(), ..header };
        if is_next {
            self.execute(rest, [].as_slice().into(), packet);
            self.move_on(packet);
        } else {
            self.keep_early(psn, &Message { data: rest.as_bytes().into(), ..*packet });
        }
        true
    }

    /// Lets what follows a message go on, and fails the receive that it meets.
    pub(super) fn message_broke(&mut self, start: &Message) {
        let stand_in = match start.data.split::<Header>() {
            Some((header @ Header { kind: kind::EAGER | kind::AWAITED, .. }, _)) => {
                Header { kind: kind::BROKEN, ..header }
            }
            Some((header @ Header { kind: kind::ATOMIC, .. }, _)) => {
                Header { kind: kind::SKIP, tag: 1, ..header }
            }
            _ => return,
        };
        self.other_packet_arrived(&Message { data: stand_in.as_bytes().into(), ..*start });
    }

    /// Goes on from the packet whose turn it was to those that had overtaken it.
    fn move_on(&mut self, packet: &Message) {
        loop {
            let incoming = self.rdm.streams.get(packet.stream);
            incoming.next_psn = incoming.next_psn.wrapping_add(1);
            incoming.skipped = incoming.skipped.saturating_sub(1);
            let (imm, bytes) = match incoming.early.remove(&incoming.next_psn) {
                Some(packet) => packet,
                None if incoming.skipped > 0 => continue,
                None => return,
            };
            self.release(bytes.len() + HELD_OVERHEAD);
            let next = Message { imm, data: bytes.as_slice().into(), refusable: false, ..*packet };
            next.data.split().map(|(header, body)| self.execute(header, body, &next));
        }
    }

    /// Acts on the packet whose turn it is. False refuses it.
    fn execute(&mut self, header: Header, body: View, packet: &Message) -> bool {
        match header.kind {
            kind::SKIP => {
                let skipped = &mut self.rdm.streams.get(packet.stream).skipped;
                *skipped = (*skipped).max(header.tag as u32);
                return true;
            }
            kind::BROKEN => {
                return self.arrived(envelope(header, packet, 0, None), Body::Lost, packet.refusable);
            }
            kind::EAGER => {
                return self.message_arrived(
                    envelope(header, packet, body.len(), None),
                    body,
                    packet.refusable,
                );
            }
            _ => {}
        }
        let Some((intro, body)) = body.split() else { return malformed(packet) };
        let envelope = introduced(header, packet, intro);
        let executed = match header.kind {
            kind::AWAITED if envelope.len == body.len() => {
                Some(self.message_arrived(envelope, body, packet.refusable))
            }
            kind::OFFER => windows(body, intro.len)
                .map(|windows| self.arrived(envelope, Body::Windows(windows), packet.refusable)),
            kind::ATOMIC => self.atomic_arrived(envelope, body).map(|()| true),
            _ => None,
        };
        executed.unwrap_or_else(|| malformed(packet))
    }

    /// Matches a message as it starts to arrive, if its turn has come.
    pub(super) fn message_begun(&mut self, start: &Message, total: usize) -> Option<Landing> {
        let (header, body) = start.data.split::<Header>()?;
        let envelope = match header.kind {
            _ if header.psn != self.rdm.streams.get(start.stream).next_psn => return None,
            kind::EAGER => envelope(header, start, total - size_of::<Header>(), None),
            kind::AWAITED => Some(introduced(header, start, body.split()?.0))
                .filter(|envelope| envelope.len == total - size_of::<(Header, Intro)>())?,
            _ => return None,
        };
        let landing = self.land(envelope, total - envelope.len)?;
        self.move_on(start);
        Some(landing)
    }

    pub(super) fn stream_closed(&mut self, stream: Stream) {
        for (_, bytes) in std::mem::take(self.rdm.streams.get(stream)).early.into_values() {
            self.release(bytes.len() + HELD_OVERHEAD);
        }
    }

    fn atomic_arrived(&mut self, envelope: Envelope, body: View) -> Option<()> {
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
            _ => self
                .rdm
                .pd
                .open(Remote { addr, rkey }, len, needs)
                .map(|(target, _pin)| atomic.apply(target, input)),
        };
        if fetched.is_some() {
            let kind = FI_ATOMIC | if family == Family::Plain { FI_REMOTE_WRITE } else { FI_REMOTE_READ };
            let entry = with_data(Receipt { context: 0, kind, wanted: false }.entry(len), envelope.data);
            self.outlets.received(entry, envelope.data.is_some(), Some(envelope.src), None);
        }
        let status = if fetched.is_some() { Status::Ok } else { Status::BadAddress };
        self.reply(
            envelope.src,
            envelope.reply,
            status,
            fetched.filter(|_| family != Family::Plain).unwrap_or_default(),
        );
        Some(())
    }
}

#[inline(always)]
fn envelope(header: Header, packet: &Message, len: usize, reply: Option<Token>) -> Envelope {
    Envelope {
        src: packet.src,
        tagged: header.flags & TAGGED != 0,
        tag: header.tag,
        data: packet.imm,
        len,
        reply,
    }
}

fn introduced(header: Header, packet: &Message, Intro { len, token }: Intro) -> Envelope {
    envelope(header, packet, len as usize, (header.flags & WANTS_REPLY != 0).then_some(token))
}

fn windows(body: View, len: u64) -> Option<Vec<Window>> {
    let count = body.len() / size_of::<Window>();
    let windows: Vec<Window> =
        (0..count.min(Sgl::MAX)).map(|index| body.read(index * size_of::<Window>())).collect();
    (windows.iter().try_fold(0u64, |sum, window| sum.checked_add(window.len))? == len).then_some(windows)
}

/// Drops it: refusing would only bring it back.
#[cold]
fn malformed(packet: &Message) -> bool {
    log::warn!("dropped a packet from {} that is not of the efa fabric's protocol", packet.src);
    true
}
