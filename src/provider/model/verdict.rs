//! What happened in one run of the model, and whether that keeps the promise.

use std::collections::BTreeMap;

use super::node::Kind;
use crate::efa::Status;
use crate::os::Span;
use crate::provider::cq::Entry;

/// Longer messages wait for their receive.
const LONGEST_EAGER: usize = 64 << 10;

pub struct Operation {
    pub kind: Kind,
    /// Endpoints, by the order of their opening. For a receive they are the same.
    pub from: usize,
    pub to: usize,
    pub local: Span<'static>,
    /// What an RMA or an atomic acts on.
    pub remote: Span<'static>,
    pub ends: Vec<Entry>,
    /// No trouble that outlasts the timeout can have touched it.
    pub is_undisturbed: bool,
}

#[derive(Default)]
pub struct History {
    /// Each is named by its index plus one.
    pub operations: Vec<Operation>,
    /// For each endpoint.
    pub is_closed: Vec<bool>,
}

/// What an operation's source holds.
pub fn pattern(id: usize, len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter((0..251).map(|at| (at + id) as u8 | 1)).repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

impl Operation {
    /// `None` if it has not ended.
    fn status(&self) -> Option<Status> {
        self.ends.first().map(|(_, failure)| failure.as_ref().map_or(Status::Ok, |failure| failure.status))
    }

    fn is_cancelled(&self) -> bool {
        matches!(self.ends.first(), Some((_, Some(failure))) if failure.err == libc::ECANCELED)
    }
}

pub fn check(seed: u64, History { operations, is_closed }: &History) {
    let all = || (1..).zip(operations);
    // For each message that met a receive: how that ended.
    let (mut received, mut newest) = (BTreeMap::new(), BTreeMap::new());
    for (_, receive) in all().filter(|(_, op)| op.kind == Kind::Receive && !op.is_cancelled()) {
        let Some(((completion, _), status)) = receive.ends.first().zip(receive.status()) else { continue };
        let id = completion.entry.tag as usize;
        let (send, which) =
            (&operations[id - 1], format!("seed {seed}: the receive of {id}, with {status:?},"));
        assert!(send.to == receive.to && received.insert(id, status).is_none(), "{which} is a duplicate");
        assert!(newest.insert((send.from, send.to), id) < Some(id), "{which} is out of order");
        if status.is_ok() {
            let bytes = receive.local.slice(0, completion.entry.len).view().to_vec();
            assert!(bytes == pattern(id, send.local.len()), "{which} has the wrong bytes");
        } else {
            assert!(is_closed[send.from] || !send.is_undisturbed, "{which} failed for no reason");
        }
    }

    for (id, op) in all() {
        let (Operation { kind, from, to, local, remote, .. }, status) = (op, op.status());
        let which = format!(
            "seed {seed}: {kind:?} {id} of {} bytes from {from} to {to}, with {status:?},",
            local.len()
        );
        assert!(op.ends.len() <= 1, "{which} ended twice");
        assert!(status.is_some() || is_closed[*from] || *kind == Kind::Inject, "{which} never ended");
        let has_effect = match kind {
            Kind::Receive => continue,
            Kind::Inject | Kind::Send | Kind::Deliver => received.get(&id) == Some(&Status::Ok),
            Kind::Write | Kind::Read => {
                [local, remote].iter().all(|span| span.view().to_vec() == pattern(id, span.len()))
            }
            Kind::Add | Kind::FetchAdd => {
                assert!(remote.view().read::<u64>(0) <= 1, "{which} was applied twice");
                remote.view().read::<u64>(0) == 1
            }
        };
        // What the target's adapter had taken, its program may still throw away by closing.
        let may_be_discarded = is_closed[*to] && !matches!(kind, Kind::Write | Kind::Read | Kind::FetchAdd);
        match status {
            Some(Status::Ok) => {
                assert!(has_effect || may_be_discarded, "{which} had no effect");
                assert!(
                    *kind != Kind::FetchAdd || local.view().read::<u64>(0) == 0,
                    "{which} fetched nothing"
                );
            }
            // A close waits for all that needs no receive.
            None if op.is_undisturbed && !is_closed[*to] => {
                let needs_receive =
                    *kind != Kind::Write && *kind != Kind::Read && local.len() > LONGEST_EAGER;
                assert!(has_effect || needs_receive, "{which} was lost");
            }
            None => {}
            Some(status) => {
                assert!(is_closed[*to] || !op.is_undisturbed, "{which} failed for no reason");
                assert!(
                    status != Status::BadDestQpn || is_closed[*to],
                    "{which} blames a close that never was"
                );
                assert!(status != Status::Unreachable || !has_effect, "{which} did arrive");
            }
        }
    }
}
