//! Queue pairs: their limits, their attributes, and what is posted to them.

use std::sync::Arc;

use super::abi::{
    EFADV_QP_FLAGS_INLINE_WRITE, EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV, IBV_QP_CAP, IBV_QP_CUR_STATE,
    IBV_QP_EN_SQD_ASYNC_NOTIFY, IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_QKEY, IBV_QP_RNR_RETRY, IBV_QP_SQ_PSN,
    IBV_QP_STATE, ibv_qp_attr, ibv_qp_cap, ibv_sge,
};
use super::cq::Cq;
use super::pd::{LONGEST_RECV_SGE, Pd};
use crate::efa::shared::{Request, SharedQp};
use crate::efa::{
    Access, Caps, Op, Owner, Posted, Profile, QpAttr, QpConfig, QpState, QpType, Status, UD_PREFIX,
};
use crate::error::Result;

/// The attributes that can be both set and queried.
const ATTRIBUTES: u32 =
    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY;

pub struct Qp {
    shared: Arc<SharedQp>,
    pub number: u16,
    /// What it was given, which is at least what was asked for.
    pub cap: ibv_qp_cap,
    pub writes_inline: bool,
    /// The bytes of a receive that come before its message.
    prefix: usize,
    pub pd: Arc<Pd>,
    _cqs: [Arc<Cq>; 2],
}

/// An inline write takes an entry of twice the size.
pub fn wqe_size(writes_inline: bool) -> usize {
    if writes_inline { 128 } else { 64 }
}

pub fn max_send_wr(profile: &Profile, writes_inline: bool) -> usize {
    profile.max_sq_wr * wqe_size(false) / wqe_size(writes_inline)
}

impl Qp {
    /// `flags` are `efadv`'s, and `cqs` are for sends and for receives.
    pub fn create(
        pd: &Arc<Pd>,
        kind: QpType,
        flags: u16,
        asked: ibv_qp_cap,
        cqs: [Arc<Cq>; 2],
        handle: usize,
    ) -> Result<Arc<Self>> {
        let (context, for_writes) =
            (&pd.device.context, EFADV_QP_FLAGS_INLINE_WRITE | EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV);
        let known = if context.rights().contains(Access::REMOTE_WRITE) { for_writes } else { 0 };
        ensure!(flags & !known == 0, libc::EOPNOTSUPP, "the device does not offer the QP flags {flags:#x}");
        let (profile, writes_inline) = (&context.profile, flags & EFADV_QP_FLAGS_INLINE_WRITE != 0);
        for (name, asked, most) in [
            ("max_inline_data", asked.max_inline_data, profile.max_inline),
            ("max_send_wr", asked.max_send_wr, max_send_wr(profile, writes_inline)),
        ] {
            ensure!(asked as usize <= most, libc::EINVAL, "{name} is {most} at most, not {asked}");
        }
        let [send_wr, recv_wr, send_sge, recv_sge] =
            [asked.max_send_wr, asked.max_recv_wr, asked.max_send_sge, asked.max_recv_sge]
                .map(|count| count as usize);
        let caps = Caps { send_wr, recv_wr, send_sge, recv_sge }.of_verbs(profile)?;

        let config = QpConfig {
            kind,
            offloads: false,
            unsolicited_writes: flags & EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV != 0,
        };
        let (shared_cqs, owner) =
            (cqs.each_ref().map(|cq| cq.shared.clone()), Owner { handle, user_data: 0 });
        let shared = SharedQp::create(&*pd.device.background()?, &pd.pd, config, caps, shared_cqs, owner)?;
        let cap = ibv_qp_cap { max_send_wr: caps.send_wr as u32, max_recv_wr: caps.recv_wr as u32, ..asked };
        let prefix = if kind == QpType::Ud { UD_PREFIX } else { 0 };
        Ok(Arc::new(Self {
            number: shared.number(),
            shared,
            cap,
            writes_inline,
            prefix,
            pd: pd.clone(),
            _cqs: cqs,
        }))
    }

    pub fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result<()> {
        let unknown = mask & !(ATTRIBUTES | IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY);
        ensure!(unknown == 0, libc::EOPNOTSUPP, "EFA's QPs lack the attributes {unknown:#x}");
        let has = |bit: u32| mask & bit != 0;
        let state = |number: u32| {
            QpState::ALL
                .get(number as usize)
                .copied()
                .ok_or_else(|| err!(libc::EINVAL, "there is no QP state {number}"))
        };
        let attr = QpAttr {
            state: has(IBV_QP_STATE).then(|| state(attr.qp_state)).transpose()?,
            cur_state: has(IBV_QP_CUR_STATE).then(|| state(attr.cur_qp_state)).transpose()?,
            pkey_index: has(IBV_QP_PKEY_INDEX).then_some(attr.pkey_index),
            port: has(IBV_QP_PORT).then_some(attr.port_num),
            qkey: has(IBV_QP_QKEY).then_some(attr.qkey),
            sq_psn: has(IBV_QP_SQ_PSN).then_some(attr.sq_psn),
            rnr_retry: has(IBV_QP_RNR_RETRY).then_some(attr.rnr_retry),
            notify_drained: has(IBV_QP_EN_SQD_ASYNC_NOTIFY).then_some(attr.en_sqd_async_notify != 0),
        };
        self.shared.modify(&attr)?;
        if attr.state == Some(QpState::Reset) {
            self.forget_work();
        }
        Ok(())
    }

    pub fn query(&self, mask: u32) -> Result<ibv_qp_attr> {
        let unknown = mask & !(ATTRIBUTES | IBV_QP_CAP);
        ensure!(unknown == 0, libc::EOPNOTSUPP, "EFA's QPs lack the attributes {unknown:#x}");
        let found = self.shared.query()?;
        Ok(ibv_qp_attr {
            qp_state: found.state as u32,
            cur_qp_state: found.state as u32,
            qkey: found.qkey,
            sq_psn: found.sq_psn,
            cap: self.cap,
            sq_draining: found.draining.into(),
            port_num: 1,
            rnr_retry: found.rnr_retry,
            ..Default::default()
        })
    }

    /// It lacks its destination and its bytes so far.
    pub fn request(&self, wr_id: u64, op: Op, imm: Option<u32>) -> Request {
        let in_order = op != Op::Read && self.pd.device.keeps_order();
        Request { in_order, refusal: Some(Status::InvalidAh), ..Request::new(wr_id, op, imm) }
    }

    /// All of them or none.
    pub fn post_send(&self, mut requests: Vec<Request>) -> Result<()> {
        let Some(tracker) = &self.pd.device.tracker else { return self.shared.post_send(requests, false) };
        let tickets =
            Vec::from_iter(requests.iter_mut().map(|request| tracker.posting_send(self.number, request)));
        self.shared.post_send(requests, false).inspect_err(|_| tracker.refused(&tickets))
    }

    pub fn post_recv(&self, wr_id: u64, sges: &[ibv_sge]) -> Result<()> {
        let most = self.shared.caps.recv_sge;
        ensure!(sges.len() <= most, libc::EINVAL, "a receive has {} SGEs, and may have {most}", sges.len());
        let sgl =
            self.pd.sgl(sges.iter().map(|sge| ibv_sge { length: sge.length.min(LONGEST_RECV_SGE), ..*sge }));
        let Some(tracker) = &self.pd.device.tracker else { return self.shared.post_recv(&[(wr_id, sgl)]) };
        let posted = Posted::work(None, &sgl, wr_id);
        let ticket = tracker.posting_recv(self.number, posted, &sgl, self.prefix);
        Posted::during(Some(posted), || self.shared.post_recv(&[(ticket, sgl)]))
            .inspect_err(|_| tracker.refused(&[ticket]))
    }

    fn forget_work(&self) {
        self.pd.device.tracker.iter().for_each(|tracker| tracker.forget(self.number));
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        // Before its number is free for another.
        self.forget_work();
        self.shared.destroy();
    }
}
