//! Receives that the explorer has complete late, and perhaps fill late.
//!
//! The message is taken as usual, and its completion then waits here. If it is to be torn, part of it lands in a buffer
//! of ours, and waits as long.

use std::time::Instant;

use super::Tracker;
use super::flight::{Flight, Post};
use super::late::Hold;
use super::ticket::ticket_of;
use crate::efa::{Kinds, Sgl};
use crate::provider::cq::Report;
use crate::provider::info::PACKET_PAYLOAD;

impl Post {
    /// What EFA may do to it, as a receive of so many bytes. Fabric `efa` completes messages of one packet in order.
    pub fn allowed(&self, len: usize) -> Kinds {
        match () {
            () if !self.fills_once() || !(self.is_direct || len > PACKET_PAYLOAD) => Kinds::empty(),
            () if self.is_direct || self.sgl.count() + 2 > Sgl::MAX => Kinds::RECEIVES,
            () => Kinds::RECEIVES | Kinds::TORN,
        }
    }
}

impl Flight {
    fn end_hold(&mut self, len: usize) {
        self.post.hold.take().inspect(|hold| hold.end(&self.post.sgl, len));
    }
}

impl Tracker {
    /// Whether the report has been kept back.
    pub(super) fn hold(&mut self, report: &Report) -> bool {
        let entry = &report.completion.entry;
        let Some(flight) = self.flights.all.get_mut(&ticket_of(entry.flags)) else { return false };
        let is_allowed = report.failure.is_none() && !flight.post.allowed(entry.len).is_empty();
        match flight.post.hold.filter(|_| is_allowed) {
            Some(Hold { time, .. }) => self.held.push((Instant::now() + time, *report)),
            None => flight.end_hold(entry.len),
        }
        flight.post.hold.is_some()
    }

    /// The reports whose time has come. Those of an endpoint that has closed are dropped.
    pub(super) fn release(&mut self) -> Vec<Report> {
        let due = self.held.extract_if(.., |(until, _)| *until <= Instant::now());
        due.filter_map(|(_, report)| {
            let entry = &report.completion.entry;
            self.flights.all.get_mut(&ticket_of(entry.flags))?.end_hold(entry.len);
            Some(report)
        })
        .collect()
    }
}
