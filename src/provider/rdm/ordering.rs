//! Putting each sender's packets back in the order of their packet sequence numbers (PSNs).
//!
//! SRD keeps no order, and a send may fail while later ones arrive. Its sender then says so in a `GAP`.

use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use super::wire::{Header, MAX_GAP, kind};
use crate::efa::{Addr, Message, Stream};
use crate::os::View;

/// Executes packets in order, and accounts for the memory of those that wait.
pub trait Handler {
    /// False refuses the packet, which then comes again.
    fn execute(&mut self, header: Header, body: View, packet: &Message) -> bool;
    /// Whether a packet may be kept. Gaps have room beyond that of others, since only they can unblock a stream.
    fn has_room(&self, is_gap: bool) -> bool;
    fn hold(&mut self, len: usize);
    fn release(&mut self, len: usize);
}

#[derive(Default)]
struct Sequence {
    next_psn: u32,
    /// So many packets from `next_psn` on have failed, and are not waited for.
    failed: u32,
    /// Packets that overtook others, with their immediate data.
    early: FxHashMap<u32, (Option<u32>, Vec<u8>)>,
    /// Whose they are.
    src: Addr,
}

/// The state of each sender, by its `Stream`.
#[derive(Default)]
pub struct Ordering(Vec<Sequence>);

impl Ordering {
    #[inline(always)]
    fn get(&mut self, stream: Stream) -> &mut Sequence {
        if stream >= self.0.len() {
            self.0.resize_with(stream + 1, Sequence::default);
        }
        &mut self.0[stream]
    }

    /// The common case by itself: if it is this packet's turn, none is waiting and `take` takes it, moves on.
    #[inline(always)]
    pub fn try_next<T>(&mut self, stream: Stream, psn: u32, take: impl FnOnce() -> Option<T>) -> Option<T> {
        let Sequence { next_psn, failed: 0, early, .. } = self.0.get_mut(stream)? else { return None };
        (psn == *next_psn && early.is_empty()).then_some(())?;
        take().inspect(|_| *next_psn = psn.wrapping_add(1))
    }

    pub fn is_next(&mut self, stream: Stream, psn: u32) -> bool {
        self.get(stream).next_psn == psn
    }

    /// `packet` is `header` and `body`. False refuses it.
    pub fn arrived(
        &mut self,
        header: Header,
        body: View,
        packet: &Message,
        handler: &mut impl Handler,
    ) -> bool {
        if header.kind == kind::GAP {
            return self.gap_arrived(header, packet, handler);
        }
        let sequence = self.get(packet.stream);
        match header.psn.wrapping_sub(sequence.next_psn) as i32 {
            0 => {
                let is_taken = handler.execute(header, body, packet);
                if is_taken {
                    self.move_on(packet, handler);
                }
                is_taken
            }
            // A `GAP` has already skipped this packet.
            ..0 => true,
            _ if sequence.early.contains_key(&header.psn) => true,
            _ => self.keep(header.psn, packet, handler, false),
        }
    }

    fn keep(&mut self, psn: u32, packet: &Message, handler: &mut impl Handler, is_gap: bool) -> bool {
        let has_room = !packet.refusable || handler.has_room(is_gap);
        if has_room {
            let sequence = self.get(packet.stream);
            sequence.src = packet.src;
            sequence.early.insert(psn, (packet.imm, packet.data.to_vec()));
            handler.hold(packet.data.len());
        }
        has_room
    }

    /// A `GAP` may name packets that did arrive. Those are still executed.
    fn gap_arrived(&mut self, header: Header, packet: &Message, handler: &mut impl Handler) -> bool {
        let (Sequence { next_psn, failed, early, .. }, count) =
            (self.get(packet.stream), header.tag.min(MAX_GAP.into()) as u32);
        let is_missing = |psn: &u32| psn.wrapping_sub(*next_psn) as i32 >= 0 && !early.contains_key(psn);
        let Some(psn) = (0..count).map(|nth| header.psn.wrapping_add(nth)).find(is_missing) else {
            return true;
        };
        let left = count - psn.wrapping_sub(header.psn);
        if psn != *next_psn {
            let rest = Header { psn, tag: left.into(), ..header };
            return self.keep(psn, &Message { data: rest.as_bytes().into(), ..*packet }, handler, true);
        }
        *failed = left.max(*failed);
        self.move_on(packet, handler);
        true
    }

    /// Goes on from the packet whose turn it was to those that had overtaken it.
    pub fn move_on(&mut self, packet: &Message, handler: &mut impl Handler) {
        let sequence = self.get(packet.stream);
        loop {
            sequence.next_psn = sequence.next_psn.wrapping_add(1);
            sequence.failed = sequence.failed.saturating_sub(1);
            // Nearly always none has, and `remove` would still hash the key.
            let early =
                if sequence.early.is_empty() { None } else { sequence.early.remove(&sequence.next_psn) };
            let (imm, bytes) = match early {
                Some(packet) => packet,
                None if sequence.failed > 0 => continue,
                None => return,
            };
            handler.release(bytes.len());
            let next = Message { imm, data: bytes.as_slice().into(), refusable: false, ..*packet };
            match next.data.split::<Header>() {
                Some((Header { kind: kind::GAP, tag, .. }, _)) => {
                    sequence.failed = sequence.failed.max(tag as u32)
                }
                Some((header, body)) => drop(handler.execute(header, body, &next)),
                None => {}
            }
        }
    }

    /// What is missing will never come. The packets that waited for it may have completed at their sender, so they
    /// take their turns now. A long message has not, and can no longer be read.
    pub fn close(&mut self, stream: Stream, handler: &mut impl Handler) {
        let Sequence { next_psn, early, src, .. } = std::mem::take(self.get(stream));
        let mut early = Vec::from_iter(early);
        early.sort_unstable_by_key(|(psn, _)| psn.wrapping_sub(next_psn));
        for (_, (imm, bytes)) in early {
            handler.release(bytes.len());
            let packet = Message { stream, src, imm, data: bytes.as_slice().into(), refusable: false };
            match packet.data.split::<Header>() {
                None | Some((Header { kind: kind::GAP | kind::RENDEZVOUS, .. }, _)) => {}
                Some((header, body)) => drop(handler.execute(header, body, &packet)),
            }
        }
    }
}
