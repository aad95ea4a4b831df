//! Telling a peer which packets have failed, so that those after them need not wait.
//!
//! A peer that refuses sends refuses these `GAP` packets too. Only a few are in flight, lest they fill the send
//! queue, and the rest wait here as ranges.

use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use super::wire::{Header, MAX_GAP, kind};
use crate::efa::{Op, Route, SendQueue, SendWr, Sgl, WrFlags};
use crate::provider::wr_id::WrId;

const MOST_IN_FLIGHT: usize = 64;

#[derive(Default)]
struct Owed {
    in_flight: usize,
    /// The first packet sequence number (PSN) and the count of each range that has failed.
    waiting: Vec<(u32, u32)>,
}

#[derive(Default)]
pub struct Gaps(FxHashMap<Route, Owed>);

impl Gaps {
    pub fn add(&mut self, route: Route, psn: u32) {
        let waiting = &mut self.0.entry(route).or_default().waiting;
        match waiting.last_mut() {
            Some((first, count)) if first.wrapping_add(*count) == psn && *count < MAX_GAP => *count += 1,
            _ => waiting.push((psn, 1)),
        }
    }

    /// A `GAP` has arrived, or failed with its route.
    pub fn ended(&mut self, route: Route) {
        self.0.entry(route).and_modify(|owed| owed.in_flight -= 1);
    }

    /// Posts the `GAP` packets that may go, or before closing `all` of them. Call after `add` and `ended`.
    pub fn post(&mut self, sq: &mut SendQueue, all: bool) {
        self.0.retain(|route, Owed { in_flight, waiting }| {
            if !sq.is_open(*route) {
                waiting.clear();
            }
            let room = if all { usize::MAX } else { MOST_IN_FLIGHT.saturating_sub(*in_flight) };
            for (psn, count) in waiting.drain(..room.min(waiting.len())) {
                let header = Header { tag: count.into(), psn, kind: kind::GAP, flags: 0 };
                let wr =
                    SendWr::new(WrId::Gap.pack(), Op::Send, WrFlags::CONTROL | WrFlags::SIGNALED, Sgl::NONE);
                sq.post_on(*route, &SendWr { head: header.as_bytes(), ..wr });
                *in_flight += 1;
            }
            *in_flight > 0
        });
    }
}
