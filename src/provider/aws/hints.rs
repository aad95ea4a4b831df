//! Which hints AWS's provider accepts, and the entries that it makes of them.

use zerocopy::IntoBytes;

use super::transfers::Features;
use super::{Aws, Place};
use crate::error::Result;
use crate::provider::abi::constants::{
    FI_ADDR_EFA, FI_ATOMIC, FI_AV_TABLE, FI_COMPLETION, FI_CONTEXT2, FI_DIRECTED_RECV, FI_FENCE, FI_HMEM,
    FI_INJECT_COMPLETE, FI_LOCAL_COMM, FI_LOCAL_MR, FI_MR_BASIC, FI_MR_HMEM, FI_MR_LOCAL, FI_MR_PROV_KEY,
    FI_MR_SCALABLE, FI_MR_VIRT_ADDR, FI_MSG, FI_MSG_PREFIX, FI_MULTI_RECV, FI_MULTICAST, FI_NAMED_RX_CTX,
    FI_PROGRESS_AUTO, FI_READ, FI_RECV, FI_REMOTE_COMM, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_RM_ENABLED,
    FI_RMA, FI_RMA_EVENT, FI_RX_CQ_DATA, FI_SEND, FI_SOURCE, FI_SOURCE_ERR, FI_TAGGED, FI_THREAD_COMPLETION,
    FI_THREAD_DOMAIN, FI_THREAD_SAFE, FI_WRITE, version,
};
use crate::provider::hints::{Fit, lacking, limit, or, raw_addr, require, subset};
use crate::provider::info::{
    Attrs, DOMAIN_CAPS, Flavor, Info, PACKET_PAYLOAD, RDM_PREFIX_SIZE, RMA_DIRECTIONS,
};

const SECONDARY: u64 = FI_FENCE | FI_MULTI_RECV | FI_SOURCE | FI_RMA_EVENT | FI_SOURCE_ERR | DOMAIN_CAPS;
const TARGET: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;
/// What each side's caps may hold of the other's.
const IDLE_TX: u64 =
    TARGET | FI_RECV | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE | FI_RMA_EVENT | FI_SOURCE_ERR;
const IDLE_RX: u64 = FI_READ | FI_WRITE | FI_SEND | FI_FENCE | FI_MULTICAST | FI_NAMED_RX_CTX;
/// The MR modes from before 1.5, and those that matter only to a target of RMA.
const OLD_MODES: i32 = FI_MR_BASIC | FI_MR_SCALABLE;
const TARGET_MODES: i32 = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY;

impl Aws {
    fn offer(&self, flavor: Flavor) -> Attrs {
        let mut attrs = Attrs::new(&self.context, flavor);
        let Attrs { caps, tx, rx, domain, .. } = &mut attrs;
        if self.context.has_gpus() && flavor != Flavor::Dgram {
            (*caps, tx.caps, rx.caps) = (*caps | FI_HMEM, tx.caps | FI_HMEM, rx.caps | FI_HMEM);
            domain.mr_mode |= FI_MR_HMEM;
        }
        // What a program has from one of our own entries must not be held against it.
        let theirs = |ours: usize, theirs: usize| if self.is_strict { theirs } else { theirs.max(ours) };
        (domain.max_err_data, domain.av_type) = (theirs(domain.max_err_data, 0), 0);
        tx.op_flags &= !FI_INJECT_COMPLETE;
        match flavor {
            Flavor::Direct => {}
            Flavor::Dgram => (tx.op_flags, rx.op_flags) = (tx.op_flags & !FI_COMPLETION, 0),
            Flavor::Rdm => {
                tx.size = theirs(tx.size, self.env.tx_size.unwrap_or(tx.size));
                rx.size = theirs(rx.size, self.env.rx_size.unwrap_or(rx.size));
                tx.inject_size = if self.env.enable_shm_transfer { tx.inject_size } else { PACKET_PAYLOAD };
            }
        }
        attrs
    }

    pub fn entry(
        &self,
        flavor: Flavor,
        Place { node, service, flags }: Place,
        hints: Option<&Info>,
    ) -> Fit<Attrs> {
        require(self.env.selects(&self.context.name()), || "FI_EFA_IFACE leaves this device out".into())?;
        let mut attrs = self.offer(flavor);
        // As for `atoi`, a service that is no number is 0.
        attrs.locate(
            node,
            service.map(|text| if text.parse::<u16>().is_ok() { text } else { "0" }),
            flags,
        )?;
        if let Some(hints) = hints {
            self.check(&attrs, hints)?;
            let is_named =
                |asked: &Option<String>, name: &str| asked.as_ref().is_none_or(|asked| asked == name);
            require(is_named(&hints.fabric_name, &flavor.fabric().to_string_lossy()), || {
                "fabric_attr->name differs".into()
            })?;
            require(is_named(&hints.domain_name, &attrs.domain_name), || "domain_attr->name differs".into())?;
            attrs.check_bus(hints)?;
            let src_addr = hints.src_addr.as_ref().filter(|_| flags & FI_SOURCE == 0);
            require(src_addr.is_none_or(|addr| addr == attrs.src_addr.as_bytes()), || {
                "src_addr is not just the device's GID".into()
            })?;
            if let (Some(dest_addr), None) = (&hints.dest_addr, attrs.dest_addr) {
                attrs.dest_addr = Some(raw_addr("dest_addr", dest_addr)?);
            }
        }
        self.alter_hmem(&mut attrs, hints)?;
        match flavor {
            Flavor::Rdm => alter_rdm(&mut attrs, hints),
            Flavor::Direct => alter_direct(&mut attrs, hints)?,
            Flavor::Dgram => {}
        }
        self.alter(&mut attrs, hints);
        Ok(attrs)
    }

    /// Only a program that asks for `FI_HMEM` gets it.
    fn alter_hmem(&self, attrs: &mut Attrs, hints: Option<&Info>) -> Fit {
        let Some(hints) = hints.filter(|hints| hints.caps & FI_HMEM != 0) else {
            attrs.caps &= !FI_HMEM;
            return Ok(());
        };
        require(hints.domain.is_none_or(|domain| domain.mr_mode & FI_MR_HMEM != 0), || {
            "domain_attr->mr_mode lacks FI_MR_HMEM".into()
        })?;
        // AWS's provider may call CUDA only from that version on.
        if attrs.flavor == Flavor::Rdm && self.api_version < version(1, 18) {
            let reads = self.features(self.uses_device_rdma(), false).contains(Features::READ);
            require(reads && hints.caps & FI_ATOMIC == 0, || {
                "before API 1.18, FI_HMEM needs RDMA and has no atomics".into()
            })?;
            attrs.caps &= !FI_ATOMIC;
        }
        Ok(())
    }

    /// Call when only we have an entry for the hints. `why` is for AWS's entry of the same kind.
    pub fn has_no_entry(&self, why: &str) {
        self.warns(
            format_args!("fi_getinfo ({why})"),
            "EFA has no entry for these hints",
            "loosen that hint",
        );
    }

    /// An endpoint's info need only suit one entry, of any kind, and is then taken as it stands.
    pub fn endpoint(&self, flavor: Flavor, info: &Info, ours: Fit<Attrs>) -> Result<Attrs> {
        let theirs = Flavor::ALL.iter().fold(self.check(&self.offer(flavor), info), |fit, other| {
            fit.or_else(|why| self.check(&self.offer(*other), info).map_err(|_| why))
        });
        if flavor == Flavor::Rdm && info.mode & FI_RX_CQ_DATA != 0 {
            self.refuses(
                libc::EINVAL,
                "fi_endpoint",
                "fabric efa takes no FI_RX_CQ_DATA",
                "keep the mode that fi_getinfo gave",
            )?;
        }
        if let Some(mistake) =
            self.env.rdma_mistake(self.context.rights()).filter(|_| flavor == Flavor::Rdm && theirs.is_ok())
        {
            self.crashes(err!(libc::EINVAL, "{mistake}"))?;
        }
        match (theirs, ours) {
            (Err(why), Err(_)) => Err(err!(libc::ENODATA, "the info does not suit this domain: {why}")),
            (Err(why), Ok(ours)) => {
                let (call, rule) =
                    (format_args!("fi_endpoint ({why})"), "EFA has no entry that suits this info");
                self.refuses(libc::ENODATA, call, rule, "pass what fi_getinfo gave").map(|()| ours)
            }
            (Ok(()), Ok(ours)) if !self.is_strict => Ok(ours),
            (Ok(()), _) => {
                let most = self.offer(flavor);
                let (mut tx, mut rx) = (info.tx.unwrap_or(most.tx), info.rx.unwrap_or(most.rx));
                (tx.size, rx.size) = (or(tx.size, most.tx.size), or(rx.size, most.rx.size));
                let mode = info.mode & (FI_CONTEXT2 | FI_MSG_PREFIX | FI_RX_CQ_DATA | FI_LOCAL_MR);
                Ok(Attrs {
                    caps: info.caps,
                    mode,
                    tx,
                    rx,
                    ep: info.ep,
                    domain: info.domain.unwrap_or(most.domain),
                    ..most
                })
            }
        }
    }

    fn check(&self, offer: &Attrs, hints: &Info) -> Fit {
        let (asked, ep) = (hints.ep, offer.ep);
        require(or(asked.r#type, ep.r#type) == ep.r#type, || "ep_attr->type differs".into())?;
        subset!("fi_info", hints, offer; caps);
        let says_local = self.api_version >= version(1, 5)
            && hints.domain.is_none_or(|domain| domain.mr_mode & FI_MR_LOCAL != 0);
        let local = if offer.domain.mr_mode & FI_MR_LOCAL != 0 && !says_local { FI_LOCAL_MR } else { 0 };
        lacking("fi_info->mode lacks", (offer.mode | local) & !hints.mode)?;
        require(or(hints.addr_format, FI_ADDR_EFA) == FI_ADDR_EFA, || {
            "addr_format is not FI_ADDR_EFA".into()
        })?;
        self.check_domain(offer, hints)?;

        require(or(asked.protocol, ep.protocol) == ep.protocol, || {
            "ep_attr->protocol is not FI_PROTO_EFA".into()
        })?;
        limit!("ep_attr", asked, ep; protocol_version max_msg_size tx_ctx_cnt rx_ctx_cnt auth_key_size);
        if hints.caps & (FI_RMA | FI_ATOMIC) != 0 {
            limit!("ep_attr", asked, ep; max_order_raw_size max_order_war_size max_order_waw_size);
        }
        if let Some(tx) = hints.tx {
            lacking("tx_attr->caps asks for", tx.caps & !IDLE_TX & !offer.tx.caps)?;
            lacking("tx_attr->mode lacks", offer.tx.mode & !or(tx.mode, hints.mode))?;
            subset!("tx_attr", tx, offer.tx; op_flags msg_order comp_order);
            limit!("tx_attr", tx, offer.tx; inject_size size iov_limit rma_iov_limit);
        }
        if let Some(rx) = hints.rx {
            lacking("rx_attr->caps asks for", rx.caps & !IDLE_RX & !offer.rx.caps)?;
            lacking("rx_attr->mode lacks", offer.rx.mode & !or(rx.mode, hints.mode))?;
            subset!("rx_attr", rx, offer.rx; op_flags msg_order comp_order);
            limit!("rx_attr", rx, offer.rx; total_buffered_recv size iov_limit);
        }
        Ok(())
    }

    fn check_domain(&self, offer: &Attrs, hints: &Info) -> Fit {
        let (Some(asked), domain) = (hints.domain, offer.domain) else { return Ok(()) };
        let is_offered = match asked.threading {
            0 | FI_THREAD_DOMAIN => true,
            FI_THREAD_SAFE | FI_THREAD_COMPLETION => domain.threading == FI_THREAD_SAFE,
            _ => false,
        };
        require(is_offered, || "domain_attr->threading is not offered".into())?;
        require(asked.data_progress != FI_PROGRESS_AUTO || domain.data_progress == FI_PROGRESS_AUTO, || {
            "domain_attr->data_progress is FI_PROGRESS_AUTO".into()
        })?;
        require(asked.resource_mgmt != FI_RM_ENABLED || domain.resource_mgmt == FI_RM_ENABLED, || {
            "domain_attr->resource_mgmt is FI_RM_ENABLED".into()
        })?;
        limit!("domain_attr", asked, domain; cq_data_size);
        let is_old = self.api_version < version(1, 5);
        let suits = match asked.mr_mode {
            0 | FI_MR_BASIC => true,
            modes => {
                !is_old && modes & OLD_MODES == 0 && needed_modes(hints.caps, domain.mr_mode) & !modes == 0
            }
        };
        let lacks_local = domain.mr_mode & !asked.mr_mode & FI_MR_LOCAL != 0 && hints.mode & FI_LOCAL_MR == 0;
        require(suits && !lacks_local, || {
            format!("domain_attr->mr_mode {:#x} does not suit", asked.mr_mode)
        })?;
        if !is_old {
            subset!("domain_attr", asked, domain; caps);
            limit!("domain_attr", asked, domain; cntr_cnt mr_iov_limit max_err_data mr_cnt auth_key_size);
        }
        require(!hints.wants_auth_keys, || "domain_attr asks for authorization keys".into())
    }

    /// What libfabric's own helpers do to every provider's entry.
    fn alter(&self, attrs: &mut Attrs, hints: Option<&Info>) {
        let Attrs { caps, mode, tx, rx, ep, domain, .. } = attrs;
        let (is_old, asked) = (self.api_version < version(1, 5), hints.and_then(|hints| hints.domain));
        let modes = asked.map_or(0, |asked| asked.mr_mode);
        if let Some(hints) = hints {
            *caps = trim(*caps, hints.caps, *caps);
            let may_be_target = asked.is_some()
                && ((is_old && modes == 0) || modes == FI_MR_BASIC || modes & TARGET_MODES == TARGET_MODES);
            *caps &= if may_be_target || *caps & (FI_RMA | FI_ATOMIC) == 0 { !0 } else { !TARGET };
        }
        if domain.mr_mode & FI_MR_LOCAL != 0 && (is_old || modes & OLD_MODES != 0) {
            *mode |= FI_LOCAL_MR;
        }
        domain.mr_mode = match domain.mr_mode {
            _ if is_old || modes & OLD_MODES != 0 => FI_MR_BASIC,
            offered if asked.is_some() && offered & !modes != 0 => needed_modes(*caps, offered & modes),
            offered => offered,
        };
        let (asked_tx, asked_rx) = (hints.and_then(|hints| hints.tx), hints.and_then(|hints| hints.rx));
        tx.caps = trim(*caps, asked_tx.map_or(0, |tx| tx.caps), tx.caps);
        rx.caps = trim(*caps, asked_rx.map_or(0, |rx| rx.caps), rx.caps);

        macro_rules! take {
            ($into:ident, $asked:expr; $($field:ident)+) => { $($into.$field = or($asked.$field, $into.$field);)+ };
        }
        if let Some(asked) = asked {
            take!(domain, asked; threading data_progress av_type);
            domain.control_progress = or(asked.data_progress, domain.control_progress);
        }
        if let Some(hints) = hints.filter(|_| *caps & (FI_RMA | FI_ATOMIC) != 0) {
            take!(ep, hints.ep; max_order_raw_size max_order_war_size max_order_waw_size);
        }
        if let Some(asked) = asked_tx {
            take!(tx, asked; inject_size size iov_limit rma_iov_limit);
            tx.op_flags = asked.op_flags;
        }
        if let Some(asked) = asked_rx {
            take!(rx, asked; size iov_limit);
            rx.op_flags = asked.op_flags;
        }
    }
}

fn alter_rdm(attrs: &mut Attrs, hints: Option<&Info>) {
    attrs.domain.av_type = FI_AV_TABLE;
    let Some(hints) = hints else { return };
    attrs.keep_orders(hints);
    let asked = hints.domain.unwrap_or_default();
    attrs.domain.mr_mode |= asked.mr_mode & FI_MR_LOCAL;
    attrs.domain.resource_mgmt = or(asked.resource_mgmt, FI_RM_ENABLED);
    if hints.mode & FI_MSG_PREFIX != 0 {
        [attrs.mode, attrs.tx.mode, attrs.rx.mode] = [FI_MSG_PREFIX; 3];
        attrs.ep.msg_prefix_size = RDM_PREFIX_SIZE;
    }
    if hints.caps & DOMAIN_CAPS == FI_REMOTE_COMM {
        attrs.caps &= !FI_LOCAL_COMM;
    }
}

fn alter_direct(attrs: &mut Attrs, hints: Option<&Info>) -> Fit {
    let cq_data = hints.map_or(!0, |hints| hints.mode) & FI_RX_CQ_DATA;
    (attrs.mode, attrs.rx.mode, attrs.domain.av_type) =
        (attrs.mode | cq_data, attrs.rx.mode | cq_data, FI_AV_TABLE);
    let Some(hints) = hints.filter(|hints| hints.caps & FI_RMA == 0) else { return Ok(()) };
    attrs.ep.max_msg_size = attrs.profile.mtu;
    limit!("ep_attr", hints.ep, attrs.ep; max_msg_size);
    Ok(())
}

/// The caps of an info or of one side: what was asked for, or else what `whole` has, with all that is secondary.
fn trim(whole: u64, asked: u64, offered: u64) -> u64 {
    let mut caps = match asked {
        0 => offered & (whole | SECONDARY),
        _ => (asked & (!SECONDARY | FI_SOURCE)) | (offered & SECONDARY & !FI_SOURCE),
    };
    for (kinds, directions) in [(FI_MSG | FI_TAGGED, FI_SEND | FI_RECV), (FI_RMA | FI_ATOMIC, RMA_DIRECTIONS)]
    {
        if caps & kinds != 0 && caps & directions == 0 {
            caps |= offered & directions;
        }
    }
    caps
}

/// Those of the MR modes that matter to a program with these caps.
fn needed_modes(caps: u64, modes: i32) -> i32 {
    let modes = if caps & FI_HMEM == 0 { modes & !FI_MR_HMEM } else { modes };
    match caps & (FI_RMA | FI_ATOMIC) != 0 && (caps & TARGET != 0 || caps & RMA_DIRECTIONS == 0) {
        true => modes,
        false if modes & (FI_MR_LOCAL | FI_MR_HMEM) != 0 => modes & !TARGET_MODES,
        false => 0,
    }
}
