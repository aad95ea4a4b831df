//! Receives on the timeline. The adapter traces all else, as work requests.

use super::flight::Flight;
use super::{Ticket, Tracker};

impl Tracker {
    /// Writes a receive's post, unless that has been done, and then its end if `end` gives the
    /// JSON members for one.
    pub(super) fn trace(&mut self, ticket: Ticket, end: Option<std::fmt::Arguments>) {
        let (Some(timeline), Some(Flight { post, is_traced, has_ended: false, .. })) =
            (&self.device.timeline, self.flights.all.get_mut(&ticket))
        else {
            return;
        };
        if !post.is_receive() {
            return;
        }
        let (name, id) =
            (if post.is_tagged() { "trecv" } else { "recv" }, format!("{}.recv{ticket}", post.qpn));
        if !std::mem::replace(is_traced, true) {
            let tag = if post.is_tagged() { format!(r#","tag":"{:#x}""#, post.tag) } else { String::new() };
            timeline.event('b', "op", name, post.qpn, &id, &format!(r#""bytes":{}{tag}"#, post.sgl.len()));
        }
        if let Some(args) = end {
            timeline.event('e', "op", name, post.qpn, &id, &args.to_string());
        }
    }
}
