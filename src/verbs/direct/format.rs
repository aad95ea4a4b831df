//! The entries of EFA's hardware queues. All numbers are in the host's order.

use static_assertions::const_assert_eq;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::efa::shared::{Completion, Opcode, Request};
use crate::efa::{Addr, Op, Remote, Status};
use crate::os::View;
use crate::verbs::abi::ibv_sge;
use crate::verbs::cq::NO_AH;
use crate::verbs::qp::Qp;

/// By the number that a send entry and a CQE give each.
const OPS: [Op; 3] = [Op::Send, Op::Read, Op::Write];

/// The start of an entry of the send queue. An RDMA's remote buffer follows, and then local buffers or inline bytes.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct SendHeader {
    req_id: u16,
    /// The operation in four bits, then `HAS_IMM` and `INLINE`.
    control: u8,
    _phase: u8,
    dest_qpn: u16,
    /// Of the inline bytes, or else of the list of buffers.
    length: u16,
    imm: u32,
    ahn: u16,
    _hints: u16,
    qkey: u32,
    _reserved: [u8; 12],
}

const HAS_IMM: u8 = 1 << 4;
const INLINE: u8 = 1 << 5;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct SendBuffer {
    length: u32,
    key: u32,
    addr: u64,
}

/// One SGE of a receive.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct RecvEntry {
    addr: u64,
    pub req_id: u16,
    length: u16,
    /// The lkey, with a bit at the top for a receive's last SGE.
    control: u32,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Cqe {
    req_id: u16,
    status: u8,
    /// From the bottom: the phase, the queue (2 bits), immediate data, the operation (3 bits), unsolicited.
    flags: u8,
    qpn: u16,
    length: u16,
    ahn: u16,
    src_qpn: u16,
    imm: u32,
    /// The upper half of a write's length, or the GID of a sender that has no AH.
    rest: [u8; 16],
}

const_assert_eq!(size_of::<SendHeader>(), 32);
const_assert_eq!(size_of::<RecvEntry>(), 16);
const_assert_eq!(size_of::<Cqe>(), 32);

/// An entry that makes no sense becomes a request that fails.
pub fn request(qp: &Qp, entry: View) -> Request {
    let (header, mut rest) = (entry.read::<SendHeader>(0), entry.skip(size_of::<SendHeader>()));
    let (op, len) = (OPS.get(usize::from(header.control & 15)).copied(), usize::from(header.length));
    let imm = (header.control & HAS_IMM != 0).then_some(header.imm);
    let mut request = qp.request(header.req_id.into(), op.unwrap_or(Op::Send), imm);
    if let Some(gid) = qp.pd.pd.gid_of(header.ahn) {
        (request.dest, request.refusal) = (Addr { gid, qpn: header.dest_qpn, qkey: header.qkey }, None);
    }
    let mut most = qp.pd.device.context.profile.max_send_sge;
    if request.op != Op::Send {
        let SendBuffer { key, addr, .. } = rest.read(0);
        (request.remote, rest, most) = (Remote { addr, rkey: key }, rest.skip(size_of::<SendBuffer>()), 1);
    }
    let may_be_inline = op == Some(Op::Send) || (op == Some(Op::Write) && qp.writes_inline);
    match header.control & INLINE != 0 {
        true if may_be_inline && len <= rest.len() => request.inline = rest.slice(0, len).to_vec(),
        false if op.is_some() && len <= most => {
            let buffers = (0..len).map(|nth| rest.read(nth * size_of::<SendBuffer>()));
            request.local = qp.pd.sgl(buffers.map(|SendBuffer { length, key, addr }| ibv_sge {
                addr,
                length,
                lkey: key,
            }));
        }
        _ => request.refusal = Some(Status::UnsupportedOp),
    }
    request
}

impl RecvEntry {
    pub fn sge(&self) -> ibv_sge {
        ibv_sge { addr: self.addr, length: self.length.into(), lkey: self.control }
    }

    pub fn is_last(&self) -> bool {
        self.control >> 31 != 0
    }
}

impl Cqe {
    /// The phase tells an entry from that of the lap before.
    pub fn new(
        Completion { wr_id, opcode, status, len, imm, qpn, source, .. }: &Completion,
        phase: bool,
    ) -> Self {
        let (queue, op, is_unsolicited) = match *opcode {
            Opcode::Sent(op) => (1, op, false),
            Opcode::Recv => (2, Op::Send, false),
            Opcode::Written { unsolicited } => (2, Op::Write, unsolicited),
        };
        let number = OPS.iter().position(|known| *known == op).unwrap_or(0) as u8;
        let flags = u8::from(phase)
            | queue << 1
            | u8::from(imm.is_some()) << 3
            | number << 4
            | u8::from(is_unsolicited) << 7;
        let mut cqe =
            Self { req_id: *wr_id as u16, status: *status as u8, flags, qpn: *qpn, ..Self::default() };
        if let Some((src, ahn)) = source {
            (cqe.length, cqe.ahn, cqe.src_qpn, cqe.imm) =
                (*len as u16, ahn.unwrap_or(NO_AH), src.qpn, imm.unwrap_or(0));
            match ahn {
                None if op == Op::Send => cqe.rest = src.gid.to_bytes(),
                _ => cqe.rest[..2].copy_from_slice(((len >> 16) as u16).as_bytes()),
            }
        }
        cqe
    }
}
