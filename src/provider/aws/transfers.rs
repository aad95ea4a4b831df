//! The protocol that AWS's provider would choose for a transfer, as far as a program can tell.

use super::Aws;
use crate::efa::{Access, Chaos, Op};
use crate::provider::abi::constants::{
    FI_ATOMIC, FI_COMPLETION, FI_DELIVERY_COMPLETE, FI_DIRECTED_RECV, FI_FENCE, FI_INJECT,
    FI_INJECT_COMPLETE, FI_LOCAL_MR, FI_MR_LOCAL, FI_MSG, FI_ORDER_SAS, FI_RX_CQ_DATA, FI_SEND, FI_TAGGED,
    FI_TRANSMIT_COMPLETE, version,
};
use crate::provider::info::{Attrs, Flavor, PACKET_PAYLOAD};
use crate::provider::request::{Form, QUIET, Tx};

/// So many operations may wait for handshakes. More get `-FI_EAGAIN`.
pub const MAX_BEFORE_HANDSHAKE: usize = 16;

bitflags::bitflags! {
    /// What an endpoint of fabric `efa` tells its peers in the handshake.
    #[derive(Clone, Copy, PartialEq)]
    pub struct Features: u8 {
        const READ = 1;
        const WRITE = 1 << 1;
        const UNSOLICITED_WRITES = 1 << 2;
    }
}

impl Aws {
    /// Until the program sets the option.
    pub fn uses_device_rdma(&self) -> bool {
        let (profile, faults) = (&self.context.profile, self.context.faults());
        // With no instance type, the faults that act on RDMA are for an adapter that uses it.
        let is_asked = faults.device_rdma || faults.chaos.contains(Chaos::SPLIT);
        let by_default = self.api_version >= version(1, 18)
            || profile.part_id > 0xefa1
            || (is_asked && profile.pci.is_none());
        !self.is_strict || self.env.use_device_rdma.unwrap_or(by_default)
    }

    pub fn features(&self, uses_rdma: bool, wants_unsolicited: bool) -> Features {
        let (rights, mut features) = (self.context.rights(), Features::empty());
        features.set(Features::READ, uses_rdma && rights.contains(Access::REMOTE_READ));
        features.set(Features::WRITE, uses_rdma && rights.contains(Access::REMOTE_WRITE));
        features.set(Features::UNSOLICITED_WRITES, wants_unsolicited && self.env.use_unsolicited_write_recv);
        features
    }

    /// On `efa-direct` the mode decides whether a write with data needs a receive, and the option does not.
    pub fn direct_unsolicited_writes(&self, mode: u64, option: bool) -> bool {
        if self.is_strict { mode & FI_RX_CQ_DATA == 0 && self.env.use_unsolicited_write_recv } else { option }
    }

    /// How many packets fabric `efa` may have posted, and how many of their completions one poll takes.
    pub fn packet_limits(&self, tx_size: usize) -> (usize, usize) {
        (
            tx_size.min(self.env.tx_queue_size.unwrap_or(usize::MAX)).min(self.context.profile.max_sq_wr),
            self.env.efa_cq_read_size,
        )
    }

    /// Whether an endpoint could have an older peer that takes messages with no header. If its messages are
    /// small too, even they wait for the handshake.
    pub fn may_meet_bare_messages(&self, attrs: &Attrs) -> bool {
        let is_local = attrs.domain.mr_mode & FI_MR_LOCAL != 0 || attrs.mode & FI_LOCAL_MR != 0;
        let is_ordered = (attrs.tx.msg_order | attrs.rx.msg_order) & FI_ORDER_SAS != 0;
        self.env.use_zcpy_rx
            && attrs.caps & (FI_DIRECTED_RECV | FI_TAGGED | FI_ATOMIC) == 0
            && !is_ordered
            && is_local
    }

    /// Whether a message waits at its sender for a receive. If so: whether it then needs its sender to poll, as it
    /// does unless the receiver reads it.
    pub fn rendezvous(&self, len: usize, both: Option<Features>) -> Option<bool> {
        if len >= self.env.inter_min_read_message_size
            && both.is_some_and(|both| both.contains(Features::READ))
        {
            return Some(false);
        }
        (len > self.env.inter_max_medium_message_size.max(PACKET_PAYLOAD)).then_some(true)
    }

    pub fn never_polled(&self) {
        let rule = "it was the target of RMA and never polled, so on EFA that RMA would wait for ever for its handshake";
        self.warns(
            "fi_close of an endpoint",
            rule,
            "have the target read its CQ until it has heard from each peer",
        );
    }

    pub fn lacked_receives(&self, count: isize) {
        let call = format_args!("fi_close of an endpoint that posted {count} too few receives");
        let rule = "under FI_RX_CQ_DATA each write with data uses a receive, and on EFA waits for one";
        self.warns(call, rule, "post a receive for each, or leave FI_RX_CQ_DATA out of the mode");
    }

    /// Has the checker report what AWS's provider takes with no error, and does not honour.
    pub fn check_transmit(&self, tx: &Tx, flags: u64, inject_size: usize) {
        if matches!(tx.form, Form::Msg(given) if given & FI_FENCE != 0) {
            self.warns(
                "a call with FI_FENCE",
                "EFA ignores that flag",
                "wait for the earlier operations' completions",
            );
        }
        let len = tx.sgl.len();
        if flags & FI_INJECT != 0 && len > inject_size {
            let rule = "EFA does not check inject_size, and may read the buffer after the call";
            self.warns(format_args!("an inject of {len} bytes"), rule, "keep to tx_attr->inject_size");
        }
    }
}

/// The flags in effect on fabric `efa`. Every call gets the defaults, but only a plain send gets their `FI_COMPLETION`.
pub fn form(flavor: Flavor, tx: &Tx, op_flags: u64) -> Form {
    let (is_send, always) = (tx.kind & FI_SEND != 0, op_flags & !FI_COMPLETION);
    let flags = match tx.form {
        form if flavor != Flavor::Rdm => return form,
        Form::Inject => always | FI_INJECT | QUIET,
        Form::Defaults if is_send => op_flags,
        Form::Defaults => always,
        Form::Msg(given) => given | always,
    };
    match flags {
        _ if flags & QUIET != 0 => Form::Inject,
        _ if is_send && flags & FI_INJECT != 0 => Form::Msg(flags & !FI_DELIVERY_COMPLETE),
        _ => Form::Msg(flags),
    }
}

/// Whether RMA goes as packets that its target's provider carries out. Data that is to follow several requests cannot be
/// immediate data, nor can any between endpoints that disagree on whether it uses a receive.
pub fn is_emulated(op: Op, tx: &Tx, ours: Features, theirs: Features) -> bool {
    let needed = if op == Op::Read { Features::READ } else { Features::WRITE };
    let is_one_request = tx.sgl.count() <= 1 && tx.ranges.as_ref().is_none_or(|ranges| ranges.len() <= 1);
    let is_unfit =
        tx.data.is_some() && (!is_one_request || (ours ^ theirs).contains(Features::UNSOLICITED_WRITES));
    !(ours & theirs).contains(needed) || is_unfit
}

/// Whether the device sees the descriptors of what goes as packets. It does not if they are copied, or fit inline.
pub fn uses_descriptors(tx: &Tx, flags: u64, has_handshake: bool, max_inline: usize) -> bool {
    let words = [tx.kind & FI_TAGGED != 0, tx.data.is_some(), flags & FI_DELIVERY_COMPLETE != 0];
    let (len, header) = (tx.sgl.len(), 12 + 8 * words.iter().filter(|has| **has).count());
    let is_inline = has_handshake && tx.kind & (FI_MSG | FI_TAGGED) != 0 && header + len <= max_inline;
    flags & FI_INJECT == 0 && !is_inline && (tx.sgl.entries().count() == 1 || len > PACKET_PAYLOAD)
}

/// On fabric `efa`, a receive that names any level of completion gets an entry.
pub fn receive_form(form: Form) -> Form {
    match form {
        Form::Msg(flags)
            if flags & (FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) != 0 =>
        {
            Form::Msg(flags | FI_COMPLETION)
        }
        form => form,
    }
}
