//! The object behind an `ibv_qp`.

use std::sync::Arc;

use parking_lot::Mutex;

use super::object::{Body, Session};
use crate::efa::shared::Request;
use crate::error::Error;
use crate::verbs::abi::{efadv_qp, ibv_qp_ex};
use crate::verbs::direct::Watched;
use crate::verbs::qp::Qp;

#[repr(C)]
pub struct QpStructs {
    pub ex: ibv_qp_ex,
    pub dv: efadv_qp,
}

/// The requests between `ibv_wr_start` and `ibv_wr_complete`.
#[derive(Default)]
pub struct Batch {
    pub requests: Vec<Request>,
    /// The first mistake in them, which fails them all.
    pub error: Option<Error>,
}

pub struct QpHandle {
    pub watched: Mutex<Option<Watched>>,
    pub qp: Arc<Qp>,
    pub signals_all: bool,
    /// It has the `ibv_wr_*` calls.
    pub is_extended: bool,
    pub posting: Session,
    pub batch: Mutex<Batch>,
}

impl Body for QpHandle {
    type C = QpStructs;
}
