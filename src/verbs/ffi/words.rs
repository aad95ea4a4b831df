//! The calls that need no device: names for numbers, and link rates.

use std::ffi::{CStr, c_char, c_int};

use crate::verbs::abi::IBV_FORK_UNNEEDED;

fn name(names: &[&'static CStr], number: c_int) -> *const c_char {
    names.get(number as usize).copied().unwrap_or(c"unknown").as_ptr()
}

pub extern "C" fn ibv_wc_status_str(status: c_int) -> *const c_char {
    #[rustfmt::skip]
    const NAMES: &[&CStr] = &[
        c"success", c"local length error", c"local QP operation error", c"local EE context operation error",
        c"local protection error", c"work request flushed", c"memory window bind error", c"bad response error",
        c"local access error", c"remote invalid request error", c"remote access error", c"remote operation error",
        c"transport retries exceeded", c"RNR retries exceeded", c"local RDD violation", c"remote invalid RD request",
        c"remote abort", c"invalid EE context number", c"invalid EE context state", c"fatal error", c"response timeout",
        c"general error", c"tag matching error", c"tag matching rendezvous incomplete",
    ];
    name(NAMES, status)
}

pub extern "C" fn ibv_port_state_str(state: c_int) -> *const c_char {
    name(&[c"no change", c"down", c"init", c"armed", c"active", c"active defer"], state)
}

pub extern "C" fn ibv_node_type_str(kind: c_int) -> *const c_char {
    name(
        &[
            c"unknown",
            c"channel adapter",
            c"switch",
            c"router",
            c"iWARP NIC",
            c"usNIC",
            c"usNIC UDP",
            c"unspecified",
        ],
        kind,
    )
}

pub extern "C" fn ibv_event_type_str(event: c_int) -> *const c_char {
    #[rustfmt::skip]
    const NAMES: &[&CStr] = &[
        c"CQ error", c"QP fatal", c"QP request error", c"QP access error", c"communication established", c"SQ drained",
        c"path migrated", c"path migration error", c"device fatal", c"port active", c"port error", c"LID change",
        c"pkey change", c"SM change", c"SRQ error", c"SRQ limit reached", c"last WQE reached", c"client reregister",
        c"GID change", c"WQ fatal", c"speed change",
    ];
    name(NAMES, event)
}

/// Mb/s, by `enum ibv_rate` from 2 on.
#[rustfmt::skip]
const RATES: [c_int; 23] = [
    2500, 10_000, 30_000, 5000, 20_000, 40_000, 60_000, 80_000, 120_000, 14_062, 56_250, 112_500, 168_750, 25_781,
    103_125, 206_250, 309_375, 28_125, 53_125, 425_000, 637_500, 850_000, 1_275_000,
];
/// So many of those are whole multiples of the first.
const MULTIPLES: c_int = 9;

pub extern "C" fn ibv_rate_to_mbps(rate: c_int) -> c_int {
    RATES.get((rate as usize).wrapping_sub(2)).copied().unwrap_or(-1)
}

pub extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
    RATES.iter().position(|known| *known == mbps).map_or(0, |index| index as c_int + 2)
}

pub extern "C" fn ibv_rate_to_mult(rate: c_int) -> c_int {
    if (2..2 + MULTIPLES).contains(&rate) { ibv_rate_to_mbps(rate) / RATES[0] } else { -1 }
}

pub extern "C" fn mult_to_ibv_rate(multiple: c_int) -> c_int {
    mbps_to_ibv_rate(multiple.saturating_mul(RATES[0]))
}

/// Otherwise AWS's provider would abort a program that forks.
pub extern "C" fn ibv_is_fork_initialized() -> c_int {
    IBV_FORK_UNNEEDED
}
