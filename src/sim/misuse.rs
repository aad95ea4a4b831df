//! Reports of misuse that hardware would answer with a hang or with corrupt data.

use std::fmt::Display;

use parking_lot::Mutex;

use super::findings::{self, Event};
use crate::os::fork::PerProcess;
use crate::os::stack::CallSite;
use crate::settings::Check;

/// A hunt is told of each rule from so many call sites.
const MAX_SITES: usize = 16;

/// The rules that have been reported, each with its call site.
static REPORTED: PerProcess<Mutex<Vec<(&'static str, u64)>>> = PerProcess::new();

pub struct Misuse<'a> {
    pub operation: &'a dyn Display,
    /// The endpoint's queue pair, if one is involved.
    pub qpn: Option<u16>,
    /// Where the operation was posted, if that was in another call.
    pub posted: Option<CallSite>,
    pub rule: &'static str,
    pub remedy: &'static str,
}

/// Reports the misuse of one device.
pub struct Checker {
    pub mode: Check,
    pub device_name: String,
}

impl Checker {
    pub fn is_on(&self) -> bool {
        self.mode != Check::Off
    }

    /// If checking is on: reports each rule once for each process, and aborts if that is the setting.
    #[cold]
    pub fn report(&self, misuse: Misuse) {
        if self.is_on() {
            self.insist(misuse);
        }
    }

    /// As `report`, even if checking is off.
    #[cold]
    pub fn insist(&self, Misuse { operation, qpn, posted, rule, remedy }: Misuse) {
        let (here, mut reported) = (CallSite::here(), REPORTED.get().lock());
        let (site, sites) =
            (posted.unwrap_or(here), reported.iter().filter(|(known, _)| *known == rule).count());
        if sites >= if findings::is_on() { MAX_SITES } else { 1 } || reported.contains(&(rule, site.id())) {
            return;
        }
        reported.push((rule, site.id()));
        let endpoint = qpn.map(|qpn| format!(" QP {qpn}")).unwrap_or_default();
        let (device, pid) = (&self.device_name, std::process::id());
        let text = format!("{operation}, on {device}{endpoint} of process {pid}: {rule}. Remedy: {remedy}.");
        let seen = if here.lines() == site.lines() { &[] } else { here.lines() };
        findings::write(Event::Misuse { rule: rule.into(), seen: seen.into() }, qpn, &text, Some(site));
        if sites == 0 {
            let lines =
                [findings::stack("called in", site.lines()), findings::stack("noticed in", seen)].concat();
            log::error!("misuse: {}", [vec![text], lines].concat().join("\nsoftefa: "));
        }
        if self.mode == Check::Abort {
            std::process::abort();
        }
    }
}
