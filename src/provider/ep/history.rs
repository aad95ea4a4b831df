//! What an endpoint has done that EFA would hold against it later. Some of that is sure only once the endpoint closes.

use crate::efa::{Message, Qp, Sink, Wc};
use crate::provider::aws::Aws;
use crate::provider::options::Options;
use crate::provider::rdm;

#[derive(Default)]
pub struct History {
    pub has_polled: bool,
    /// On EFA that takes a datagram endpoint's queue pair to SQE.
    pub has_failed_send: bool,
    /// Receives posted to the device, less the messages and the writes with data that have come.
    pub spare_receives: isize,
}

/// Whether a poll has found a greeting.
struct Greeted(bool);

impl Sink for Greeted {
    fn done(&mut self, _: Wc) {}

    fn message(&mut self, message: Message) -> bool {
        self.0 |= rdm::is_greeting(&message);
        true
    }
}

impl History {
    /// Has the checker report what would have left a peer waiting for ever on EFA. A strict endpoint's peers did wait.
    pub fn review(&self, qp: &mut Qp, options: &Options, aws: &Aws) {
        if aws.is_strict || !qp.pd.context.is_checking() {
            return;
        }
        let mut greeted = Greeted(false);
        if !self.has_polled {
            qp.poll_thoroughly(&mut greeted);
        }
        if greeted.0 {
            aws.never_polled();
        }
        if self.spare_receives < 0 && options.asks_for_rx_cq_data() {
            aws.lacked_receives(-self.spare_receives);
        }
    }
}
