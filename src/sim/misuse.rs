//! Reports of misuse that hardware would answer with a hang or with corrupt data.

use std::fmt::Display;

use parking_lot::Mutex;

use crate::os::fork::PerProcess;
use crate::settings::Check;

/// The rules that have been reported.
static REPORTED: PerProcess<Mutex<Vec<&'static str>>> = PerProcess::new();

pub struct Misuse<'a> {
    pub operation: &'a dyn Display,
    /// The endpoint's queue pair, if one is involved.
    pub qpn: Option<u16>,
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
    pub fn insist(&self, Misuse { operation, qpn, rule, remedy }: Misuse) {
        let mut reported = REPORTED.get().lock();
        if reported.contains(&rule) {
            return;
        }
        reported.push(rule);
        let endpoint = qpn.map(|qpn| format!(" QP {qpn}")).unwrap_or_default();
        log::error!(
            "misuse: {operation}, on {}{endpoint} of process {}: {rule}. Remedy: {remedy}.",
            self.device_name,
            std::process::id()
        );
        if self.mode == Check::Abort {
            std::process::abort();
        }
    }
}
