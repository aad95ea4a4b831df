//! RMA as packets that the target's provider carries out, as AWS's provider has it where it cannot use RDMA.
//!
//! The first packet is no longer than the device's. Each but a write's last waits for a reply, so a write completes before
//! its end lands, and nothing longer than a packet completes unless its target polls.

use zerocopy::IntoBytes;

use super::wire::{Details, HAS_DATA, Header, OpId, RmaHeader, WANTS_REPLY, kind};
use crate::efa::Sgl;
use crate::provider::abi::constants::{FI_DELIVERY_COMPLETE, FI_INJECT, FI_READ};
use crate::provider::abi::structs::fi_rma_iov;
use crate::provider::info::PACKET_PAYLOAD;
use crate::provider::request::Tx;

pub const MAX_CHUNK: usize = 32 << 10;

pub struct Transfer {
    pub is_read: bool,
    local: Sgl,
    /// The bytes of an inject, whose buffer is the program's again before the later packets go.
    copy: Option<Vec<u8>>,
    /// They hold as many bytes as `local`.
    ranges: Vec<fi_rma_iov>,
    data: Option<u64>,
    confirms_delivery: bool,
    /// How many bytes have been asked for or sent.
    offset: usize,
}

/// One packet of a transfer.
pub struct Chunk {
    pub head: Vec<u8>,
    pub local: Sgl,
    pub awaits_reply: bool,
}

impl Transfer {
    pub fn new(tx: &Tx, flags: u64, ranges: Vec<fi_rma_iov>) -> Self {
        let (is_read, confirms_delivery) = (tx.kind & FI_READ != 0, flags & FI_DELIVERY_COMPLETE != 0);
        let copy = (flags & FI_INJECT != 0).then(|| {
            let mut bytes = Vec::new();
            tx.sgl.append_to(&mut bytes);
            bytes
        });
        Self { is_read, local: tx.sgl.clone(), copy, ranges, data: tx.data, confirms_delivery, offset: 0 }
    }

    pub fn is_over(&self) -> bool {
        self.offset == self.local.len()
    }

    pub fn next(&mut self, op_id: OpId) -> Chunk {
        let (mut within, total) = (self.offset, self.local.len());
        let mut is_spent =
            |range: &fi_rma_iov| within.checked_sub(range.len).inspect(|rest| within = *rest).is_some();
        let range = self.ranges.iter().find(|range| !is_spent(range)).copied().unwrap_or_default();
        let most = if self.offset == 0 && !self.is_read { PACKET_PAYLOAD } else { MAX_CHUNK };
        let local = self.local.range(self.offset, (range.len - within).min(most));
        self.offset += local.len();

        let (data, awaits_reply) =
            (self.data.filter(|_| self.is_over()), self.is_read || self.confirms_delivery || !self.is_over());
        let flags = if awaits_reply { WANTS_REPLY } else { 0 } | if data.is_some() { HAS_DATA } else { 0 };
        let header =
            Header { tag: 0, psn: 0, kind: if self.is_read { kind::READ } else { kind::WRITE }, flags };
        let details = Details { len: local.len() as u64, op_id, data: data.unwrap_or(0) };
        let (start, addr) =
            (self.ranges.first().map_or(0, |first| first.addr), range.addr.wrapping_add(within as u64));
        let target = RmaHeader { addr, rkey: range.key as u32, pad: 0, start, total: total as u64 };
        let (copied, local) = match &self.copy {
            Some(bytes) => (&bytes[self.offset - local.len()..self.offset], Sgl::EMPTY),
            None => (&[][..], local),
        };
        Chunk {
            head: [header.as_bytes(), details.as_bytes(), target.as_bytes(), copied].concat(),
            local,
            awaits_reply,
        }
    }
}
