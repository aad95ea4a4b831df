//! Queue pairs.

use std::sync::Arc;

use super::*;
use crate::error::Result;
use crate::os::biased::Guard;
use crate::sim;

/// A modification: each field that is set is in the mask.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpAttr {
    pub state: Option<QpState>,
    pub cur_state: Option<QpState>,
    pub pkey_index: Option<u16>,
    pub port: Option<u8>,
    pub qkey: Option<u32>,
    pub sq_psn: Option<u32>,
    pub rnr_retry: Option<u8>,
    pub notify_drained: Option<bool>,
}

pub struct Qp {
    adapter: sim::Qp,
    pub kind: QpType,
    addr: Addr,
    state: QpState,
    rnr_retry: u8,
    pub pd: Arc<Pd>,
}

impl Qp {
    pub fn create(pd: &Arc<Pd>, config: QpConfig, listener: Arc<dyn Listener>) -> Result<Self> {
        let mut adapter = sim::Qp::create(&pd.context.device, &pd.keys, config, listener)?;
        let addr = adapter.engine().addr();
        log::info!("created {:?} QP {} on {}", config.kind, addr.qpn, pd.context.name());
        Ok(Self {
            adapter,
            kind: config.kind,
            addr,
            state: QpState::Reset,
            rnr_retry: limits::RNR_FOREVER,
            pd: pd.clone(),
        })
    }

    pub fn addr(&self) -> Addr {
        self.addr
    }

    pub fn state(&self) -> QpState {
        self.state
    }

    pub fn rnr_retry(&self) -> u8 {
        self.rnr_retry
    }

    /// Changes nothing on failure. RESET and ERR begin a flush, which `Engine::is_flushed` follows.
    pub fn modify(&mut self, attr: &QpAttr) -> Result<()> {
        let to = self.state.check(self.kind, attr)?;
        self.addr.qkey = attr.qkey.unwrap_or(self.addr.qkey);
        self.rnr_retry = attr.rnr_retry.unwrap_or(self.rnr_retry);
        self.force(to);
        Ok(())
    }

    /// Moves as the device does on an error, whatever the table of moves says.
    pub fn force(&mut self, state: QpState) {
        self.state = state;
        if state == QpState::Reset {
            (self.addr.qkey, self.rnr_retry) = (0, limits::RNR_FOREVER);
        }
        let mut engine = self.adapter.engine();
        engine.configure(self.addr.qkey, self.rnr_retry, self.state);
        if matches!(self.state, QpState::Reset | QpState::Err) {
            engine.flush();
        }
    }

    /// From RESET to RTS.
    pub fn start(&mut self, qkey: u32, rnr_retry: u8) -> Result<()> {
        let to = |state| QpAttr { state: Some(state), ..QpAttr::default() };
        self.modify(&QpAttr { pkey_index: Some(0), port: Some(1), qkey: Some(qkey), ..to(QpState::Init) })?;
        self.modify(&to(QpState::Rtr))?;
        self.modify(&QpAttr {
            sq_psn: Some(0),
            rnr_retry: (self.kind == QpType::Srd).then_some(rnr_retry),
            ..to(QpState::Rts)
        })
    }

    /// Posts as verbs does: a request past the device's size limit completes with an error.
    pub fn post_send(&mut self, dest: Addr, wr: &SendWr) {
        let mut engine = self.adapter.engine();
        let most = if wr.op == Op::Send { limits::MAX_SEND } else { limits::MAX_RDMA };
        if wr.local.len() > most {
            engine.reject(dest, wr, Status::LocalBadLength);
        } else {
            let route = engine.route(dest);
            engine.post(route, wr);
        }
    }

    /// For protocols that gather their own headers, and keep the limits themselves.
    #[inline(always)]
    pub fn engine(&mut self) -> Guard<'_, Engine> {
        self.adapter.engine()
    }

    /// As `engine`, unless that would mean waiting.
    #[inline(always)]
    pub fn engine_at_hand(&mut self) -> Option<Guard<'_, Engine>> {
        self.adapter.engine_at_hand()
    }

    /// True if anything happened.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.adapter.poll(sink)
    }

    /// Call before blocking: from here the listener hears of every event, waiting ones too.
    pub fn park(&mut self) {
        self.adapter.park();
    }

    /// Call before dropping, to give peers a bounded time to take what was posted.
    pub fn linger(&mut self) {
        self.adapter.linger();
    }
}
