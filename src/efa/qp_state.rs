//! The one table of moves between a queue pair's states.

use crate::error::Result;
use crate::sim::{QpState, QpType};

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

bitflags::bitflags! {
    /// Which attributes a modification gives, beside the state.
    #[derive(Clone, Copy, Debug)]
    struct Given: u8 {
        const CUR_STATE = 1;
        const PKEY_INDEX = 1 << 1;
        const PORT = 1 << 2;
        const QKEY = 1 << 3;
        const SQ_PSN = 1 << 4;
        const RNR_RETRY = 1 << 5;
        const EN_SQD_ASYNC_NOTIFY = 1 << 6;
    }
}

impl QpState {
    /// The required and the optional attributes of each move that exists.
    fn moves_to(self, to: Self) -> Option<(Given, Given)> {
        use QpState::{Err, Init, Reset, Rtr, Rts, Sqd, Sqe};
        let (none, place) = (Given::empty(), Given::PKEY_INDEX | Given::PORT | Given::QKEY);
        Some(match (self, to) {
            (_, Reset | Err) => (none, none),
            (Reset, Init) => (place, none),
            (Init, Init) => (none, place),
            (Init, Rtr) | (Sqd, Sqd) => (none, Given::PKEY_INDEX | Given::QKEY),
            (Rtr, Rts) => (Given::SQ_PSN, Given::CUR_STATE | Given::QKEY | Given::RNR_RETRY),
            (Rts | Sqd | Sqe, Rts) => (none, Given::CUR_STATE | Given::QKEY),
            (Rts, Sqd) => (none, Given::EN_SQD_ASYNC_NOTIFY),
            _ => return None,
        })
    }

    /// Gives the state that a modification leads to.
    pub fn check(self, kind: QpType, attr: &QpAttr) -> Result<Self> {
        let to = attr.state.unwrap_or(self);
        let (required, mut optional) =
            self.moves_to(to).ok_or_else(|| err!(libc::EINVAL, "a QP cannot move from {self} to {to}"))?;
        if kind == QpType::Ud {
            optional -= Given::RNR_RETRY;
        }
        let present = [
            attr.cur_state.is_some(),
            attr.pkey_index.is_some(),
            attr.port.is_some(),
            attr.qkey.is_some(),
            attr.sq_psn.is_some(),
            attr.rnr_retry.is_some(),
            attr.notify_drained.is_some(),
        ];
        let given: Given =
            Given::all().iter().zip(present).filter_map(|(flag, is)| is.then_some(flag)).collect();
        if let Some((name, _)) = (required - given).iter_names().next() {
            return Err(err!(libc::EINVAL, "moving from {self} to {to} needs {name}"));
        }
        if let Some((name, _)) = (given - required - optional).iter_names().next() {
            return Err(err!(libc::EINVAL, "moving from {self} to {to} does not take {name}"));
        }
        ensure!(
            attr.cur_state.is_none_or(|said| said == self),
            libc::EINVAL,
            "CUR_STATE is wrong: the QP is in {self}"
        );
        ensure!(attr.port.is_none_or(|port| port == 1), libc::EOPNOTSUPP, "the only port is 1");
        ensure!(attr.pkey_index.is_none_or(|index| index == 0), libc::EOPNOTSUPP, "the only pkey index is 0");
        ensure!(attr.rnr_retry.is_none_or(|count| count <= 7), libc::EINVAL, "RNR_RETRY is 0 to 7");
        Ok(to)
    }
}
