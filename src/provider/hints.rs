//! Checking an `fi_info` entry against a program's hints, and trimming it to them.

use std::net::Ipv6Addr;

use zerocopy::{FromBytes, FromZeros};

use super::abi::constants::{
    FI_ADDR_EFA, FI_ATOMIC, FI_AV_TABLE, FI_COMPLETION, FI_DIRECTED_RECV, FI_LOCAL_MR, FI_MR_ALLOCATED,
    FI_MR_BASIC, FI_MR_LOCAL, FI_MR_SCALABLE, FI_MSG, FI_MSG_PREFIX, FI_MULTI_RECV, FI_ORDER_ATOMIC_RAW,
    FI_ORDER_ATOMIC_WAR, FI_ORDER_ATOMIC_WAW, FI_PROGRESS_AUTO, FI_RECV, FI_REMOTE_READ, FI_REMOTE_WRITE,
    FI_RM_ENABLED, FI_RMA, FI_RX_CQ_DATA, FI_SEND, FI_SOURCE, FI_TAGGED, FI_THREAD_DOMAIN, FI_THREAD_SAFE,
    FI_TRANSMIT_COMPLETE, version,
};
use super::abi::structs::fi_domain_attr;
use super::av::RawAddr;
use super::info::{Attrs, DOMAIN_CAPS, Flavor, Info, RDM_PREFIX_SIZE, RMA_DIRECTIONS, RX_CAPS, TX_CAPS};

/// The error names the hint that rules an entry out.
pub type Fit<T = ()> = Result<T, String>;

const PRIMARY: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV;
const MSG_DIRECTIONS: u64 = FI_SEND | FI_RECV;

/// Each `limit!` and `subset!` checks fields of the hints against the same fields of the entry.
macro_rules! limit {
    ($attr:literal, $asked:expr, $offered:expr; $($field:ident)+) => {$(
        if $asked.$field > $offered.$field {
            return Err(format!("{}->{} is {}, over the {} offered", $attr, stringify!($field), $asked.$field, $offered.$field));
        }
    )+};
}

macro_rules! subset {
    ($attr:literal, $asked:expr, $offered:expr; $($field:ident)+) => {$(
        lacking(concat!($attr, "->", stringify!($field), " asks for"), $asked.$field & !$offered.$field)?;
    )+};
}
pub(super) use {limit, subset};

pub fn lacking(what: &str, bits: u64) -> Fit {
    require(bits == 0, || format!("{what} {bits:#x}, which rules this entry out"))
}

pub fn require(holds: bool, why: impl FnOnce() -> String) -> Fit {
    if holds { Ok(()) } else { Err(why()) }
}

/// Zero means "any".
pub fn or<T: Default + PartialEq>(asked: T, offered: T) -> T {
    if asked == T::default() { offered } else { asked }
}

pub fn raw_addr(field: &str, bytes: &[u8]) -> Fit<RawAddr> {
    RawAddr::read_from_bytes(bytes)
        .map_err(|_| format!("{field} is {} bytes long, and an EFA address 32", bytes.len()))
}

impl Attrs {
    /// `node` is a GID in IPv6 form, and `service` a QP number.
    pub fn locate(&mut self, node: Option<&str>, service: Option<&str>, flags: u64) -> Fit {
        let gid = |node: &str| {
            node.trim()
                .parse()
                .map(|gid: Ipv6Addr| gid.octets())
                .map_err(|_| format!("node {node:?} is not a GID"))
        };
        if flags & FI_SOURCE != 0 {
            let elsewhere = node.map(gid).transpose()?.is_some_and(|gid| gid != self.src_addr.gid);
            return require(!elsewhere, || "node is another device's GID".into());
        }
        if node.is_some() || service.is_some() {
            let qpn = service.map_or(Ok(0), |text| {
                text.trim().parse().map_err(|_| format!("service {text:?} is not a QP number"))
            })?;
            self.dest_addr =
                Some(RawAddr { gid: gid(node.unwrap_or_default())?, qpn, ..RawAddr::new_zeroed() });
        }
        Ok(())
    }

    pub fn fit(&mut self, hints: Option<&Info>, api_version: u32) -> Fit {
        let Some(hints) = hints else {
            if self.flavor == Flavor::Direct {
                (self.mode, self.rx.mode) = (self.mode | FI_RX_CQ_DATA, self.rx.mode | FI_RX_CQ_DATA);
            }
            (self.tx.op_flags, self.rx.op_flags) =
                (self.tx.op_flags & (FI_COMPLETION | FI_TRANSMIT_COMPLETE), FI_COMPLETION);
            return self.fit_mr_mode(&Info { mode: !0, ..Info::default() }, api_version);
        };
        self.check_identity(hints)?;
        self.fit_caps(hints)?;
        self.fit_ep(hints)?;
        self.fit_queues(hints)?;
        self.fit_domain(hints)?;
        self.fit_mr_mode(hints, api_version)
    }

    pub fn check_bus(&self, hints: &Info) -> Fit {
        require(hints.pci_bus.is_none() || hints.pci_bus == self.pci_bus, || {
            "nic->bus_attr names another PCI bus".into()
        })
    }

    fn check_identity(&mut self, hints: &Info) -> Fit {
        let named = |field: &str, asked: &Option<String>, name: &str| {
            require(asked.as_ref().is_none_or(|asked| asked.eq_ignore_ascii_case(name)), || {
                format!("{field}->name is {:?}", asked.as_deref().unwrap_or_default())
            })
        };
        named("fabric_attr", &hints.fabric_name, &self.flavor.fabric().to_string_lossy())?;
        named("domain_attr", &hints.domain_name, &self.domain_name)?;
        require(or(hints.ep.r#type, self.ep.r#type) == self.ep.r#type, || "ep_attr->type differs".into())?;
        require(or(hints.addr_format, FI_ADDR_EFA) == FI_ADDR_EFA, || {
            "addr_format is not FI_ADDR_EFA".into()
        })?;
        self.check_bus(hints)?;
        if let Some(src_addr) = &hints.src_addr {
            require(raw_addr("src_addr", src_addr)?.gid == self.src_addr.gid, || {
                "src_addr is another device's".into()
            })?;
        }
        if let (Some(dest_addr), None) = (&hints.dest_addr, self.dest_addr) {
            self.dest_addr = Some(raw_addr("dest_addr", dest_addr)?);
        }
        Ok(())
    }

    fn fit_caps(&mut self, hints: &Info) -> Fit {
        subset!("fi_info", hints, self; caps);
        lacking("fi_info->mode lacks", self.mode & !hints.mode)?;
        self.caps = trim_caps(hints.caps, self.caps);
        // A program that may use a prefix or a receive for CQ data gets to, as on EFA.
        match self.flavor {
            Flavor::Rdm if hints.mode & FI_MSG_PREFIX != 0 => {
                (self.mode, self.ep.msg_prefix_size) = (FI_MSG_PREFIX, RDM_PREFIX_SIZE);
            }
            Flavor::Direct => self.mode |= hints.mode & FI_RX_CQ_DATA,
            _ => {}
        }
        Ok(())
    }

    fn fit_ep(&mut self, hints: &Info) -> Fit {
        let (asked, ep) = (hints.ep, &mut self.ep);
        if self.flavor == Flavor::Direct && self.caps & FI_RMA == 0 {
            ep.max_msg_size = self.profile.mtu;
        }
        require(or(asked.protocol, ep.protocol) == ep.protocol, || {
            "ep_attr->protocol is not FI_PROTO_EFA".into()
        })?;
        limit!("ep_attr", asked, ep; protocol_version max_msg_size tx_ctx_cnt rx_ctx_cnt auth_key_size);
        if hints.caps & (FI_RMA | FI_ATOMIC) != 0 {
            limit!("ep_attr", asked, ep; max_order_raw_size max_order_war_size max_order_waw_size);
        }
        Ok(())
    }

    fn fit_queues(&mut self, hints: &Info) -> Fit {
        let (tx, rx) = (&mut self.tx, &mut self.rx);
        let (asked_tx, asked_rx) = (hints.tx.unwrap_or_default(), hints.rx.unwrap_or_default());
        subset!("tx_attr", asked_tx, tx; op_flags msg_order comp_order);
        subset!("rx_attr", asked_rx, rx; op_flags msg_order comp_order);
        limit!("tx_attr", asked_tx, tx; inject_size size iov_limit rma_iov_limit);
        limit!("rx_attr", asked_rx, rx; size iov_limit);
        // Programs often copy the entry's caps here whole, the other side's included.
        lacking("tx_attr->caps asks for", asked_tx.caps & !self.caps & !(RX_CAPS & !TX_CAPS))?;
        lacking(
            "rx_attr->caps asks for",
            asked_rx.caps & !(self.caps | (rx.caps & FI_SOURCE)) & !(TX_CAPS & !RX_CAPS),
        )?;
        lacking("tx_attr->mode lacks", tx.mode & !or(asked_tx.mode, hints.mode))?;
        lacking("rx_attr->mode lacks", rx.mode & !or(asked_rx.mode, hints.mode))?;

        tx.caps = trim_caps(asked_tx.caps & TX_CAPS, self.caps) & TX_CAPS;
        rx.caps = trim_caps(or(asked_rx.caps & RX_CAPS, self.caps), self.caps | asked_rx.caps) & RX_CAPS;
        (tx.mode, rx.mode) = (self.mode & !FI_RX_CQ_DATA, self.mode);
        (tx.op_flags, tx.size, tx.tclass) = (asked_tx.op_flags, or(asked_tx.size, tx.size), asked_tx.tclass);
        (rx.op_flags, rx.size) = (asked_rx.op_flags, or(asked_rx.size, rx.size));
        self.keep_orders(hints);
        Ok(())
    }

    /// No order is promised that was not asked for.
    pub fn keep_orders(&mut self, hints: &Info) {
        let (tx, rx) = (&mut self.tx, &mut self.rx);
        tx.msg_order &= hints.tx.map_or(!0, |asked| asked.msg_order);
        rx.msg_order &= hints.rx.map_or(!0, |asked| asked.msg_order);
        for (order, size) in [
            (FI_ORDER_ATOMIC_RAW, &mut self.ep.max_order_raw_size),
            (FI_ORDER_ATOMIC_WAR, &mut self.ep.max_order_war_size),
            (FI_ORDER_ATOMIC_WAW, &mut self.ep.max_order_waw_size),
        ] {
            if tx.msg_order & order == 0 {
                *size = 0;
            }
        }
    }

    fn fit_domain(&mut self, hints: &Info) -> Fit {
        let (asked, domain) = (hints.domain.unwrap_or_default(), &mut self.domain);
        let threading = or(asked.threading, domain.threading);
        require(domain.threading == FI_THREAD_SAFE || threading == FI_THREAD_DOMAIN, || {
            "domain_attr->threading asks for more than FI_THREAD_DOMAIN".into()
        })?;
        require(asked.data_progress != FI_PROGRESS_AUTO || domain.data_progress == FI_PROGRESS_AUTO, || {
            "domain_attr->data_progress is FI_PROGRESS_AUTO".into()
        })?;
        require(asked.resource_mgmt != FI_RM_ENABLED || domain.resource_mgmt == FI_RM_ENABLED, || {
            "domain_attr->resource_mgmt is FI_RM_ENABLED".into()
        })?;
        require(asked.av_type <= FI_AV_TABLE, || "domain_attr->av_type is unknown".into())?;
        require(!hints.wants_auth_keys && !hints.wants_peer_groups, || {
            "domain_attr asks for authorization keys or peer groups".into()
        })?;
        subset!("domain_attr", asked, domain; caps);
        // Not mr_key_size: programs give the most that they can store, or the least that they need.
        limit!("domain_attr", asked, domain; cq_data_size cq_cnt ep_cnt tx_ctx_cnt rx_ctx_cnt max_ep_tx_ctx
            max_ep_rx_ctx cntr_cnt mr_iov_limit auth_key_size max_err_data mr_cnt);
        *domain = fi_domain_attr {
            threading,
            control_progress: or(asked.control_progress, domain.control_progress),
            data_progress: or(asked.data_progress, domain.data_progress),
            resource_mgmt: or(asked.resource_mgmt, domain.resource_mgmt),
            av_type: or(asked.av_type, domain.av_type),
            tclass: asked.tclass,
            ..*domain
        };
        Ok(())
    }

    fn fit_mr_mode(&mut self, hints: &Info, api_version: u32) -> Fit {
        let (asked, needed) = (hints.domain.map(|domain| domain.mr_mode), self.domain.mr_mode);
        let needs_local = needed & FI_MR_LOCAL != 0;
        if asked == Some(FI_MR_BASIC) || (api_version < version(1, 5) && asked.is_none_or(|mode| mode == 0)) {
            require(!needs_local || hints.mode & FI_LOCAL_MR != 0, || {
                "fi_info->mode lacks FI_LOCAL_MR".into()
            })?;
            self.domain.mr_mode = FI_MR_BASIC;
            self.mode |= if needs_local { FI_LOCAL_MR } else { 0 };
            return Ok(());
        }
        let Some(asked) = asked else { return Ok(()) };
        require(asked != FI_MR_SCALABLE, || "domain_attr->mr_mode is FI_MR_SCALABLE".into())?;
        // How peers name memory matters only to a target of RMA.
        let is_target = self.caps & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0;
        let missing = needed & !asked & if is_target || needs_local { !0 } else { FI_MR_LOCAL };
        let missing = missing & if is_target { !0 } else { FI_MR_LOCAL | FI_MR_ALLOCATED };
        if !needs_local && (hints.caps == 0 || asked == 0) && missing != 0 {
            // EFA keeps the entry, and takes away what the program could not use.
            let kept = !(FI_REMOTE_READ | FI_REMOTE_WRITE);
            (self.caps, self.rx.caps) = (self.caps & kept, self.rx.caps & kept);
            require(hints.caps & !kept == 0, || {
                "domain_attr->mr_mode does not allow for a target of RMA".into()
            })?;
        } else {
            lacking("domain_attr->mr_mode lacks", missing as u64)?;
        }
        self.domain.mr_mode = (needed | FI_MR_LOCAL) & asked;
        Ok(())
    }
}

/// The primary capabilities asked for, with their directions, and the secondary ones that are free.
fn trim_caps(asked: u64, offered: u64) -> u64 {
    if asked == 0 {
        return offered;
    }
    let mut caps = asked | (offered & (DOMAIN_CAPS | FI_MULTI_RECV));
    if asked & PRIMARY == 0 {
        caps |= offered & PRIMARY & !FI_DIRECTED_RECV;
    }
    if caps & (FI_MSG | FI_TAGGED) != 0 && asked & MSG_DIRECTIONS == 0 {
        caps |= offered & MSG_DIRECTIONS;
    }
    if caps & (FI_RMA | FI_ATOMIC) != 0 && asked & RMA_DIRECTIONS == 0 {
        caps |= offered & RMA_DIRECTIONS;
    }
    caps
}
