//! Receives in the trace. The adapter traces all else, as work requests.

use serde_json::{Value, json};

use super::Tracker;
use super::flight::Flight;
use super::ticket::Ticket;
use crate::efa::TraceEvent;

impl Tracker {
    /// Writes a receive's post, unless that has been done, and then its end if `end` gives the arguments for one.
    pub(super) fn trace(&mut self, ticket: Ticket, end: Option<Value>) {
        let Some(Flight { post, is_traced, has_ended: false, .. }) = self.flights.all.get_mut(&ticket) else {
            return;
        };
        if !post.is_receive() || !self.context.is_tracing() {
            return;
        }
        let (name, qpn) = (if post.is_tagged() { "trecv" } else { "recv" }, post.qpn);
        let write = |phase, args| {
            self.context.trace(TraceEvent {
                phase,
                category: "op",
                name,
                qpn,
                id: format!("{qpn}.recv{ticket}"),
                args,
            })
        };
        if !std::mem::replace(is_traced, true) {
            let mut args = json!({"bytes": post.sgl.len()});
            if post.is_tagged() {
                args["tag"] = format!("{:#x}", post.tag).into();
            }
            write('b', args);
        }
        end.into_iter().for_each(|args| write('e', args));
    }
}
