//! The list of faults, as people write it.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::settings::{self, duration, number};
use crate::sim::choice::Kinds;
use crate::sim::host::MAX_QPN;
use crate::sim::work::{Addr, Gid, Status};

bitflags::bitflags! {
    /// What real hardware may do, and a correct program must cope with. A flag's name, in lower case, is its
    /// word in a list.
    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    pub struct Chaos: u8 {
        /// Work requests overtake each other.
        const REORDER = 1;
        /// The fragments of one RDMA land in any order, at different times.
        const SPLIT = 1 << 1;
        /// Buffers are read and filled as late as the rules allow.
        const LATE = 1 << 2;
        /// Completions come in any order.
        const COMPLETIONS = 1 << 3;
        /// Posts are refused for a moment.
        const EAGAIN = 1 << 4;
        /// Sends get receiver-not-ready, and are tried again.
        const RNR = 1 << 5;
        /// Jitter, and the rare long delay.
        const STALL = 1 << 6;
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Victims {
    /// Counted from 1, on each queue pair.
    Nth(u64),
    Share(f64),
}

/// The peers that a fault applies to. `None` stands for any.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peers {
    gid: Option<Gid>,
    qpn: Option<u16>,
}

impl Peers {
    pub fn include(self, addr: Addr) -> bool {
        self.gid.is_none_or(|gid| gid == addr.gid) && self.qpn.is_none_or(|qpn| qpn == addr.qpn)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Faults {
    pub chaos: Chaos,
    pub explored: Kinds,
    /// Fabric `efa` uses RDMA even for an old API, as on the newer adapters. There is more to reorder then.
    pub device_rdma: bool,
    pub delay: Duration,
    pub jitter: Duration,
    /// In bits a second.
    pub rate: Option<f64>,
    /// The share of packets that are lost.
    pub drop: f64,
    pub fail: Option<Victims>,
    pub status: Option<Status>,
    pub unreachable: Option<Peers>,
    pub port_down: bool,
    pub fatal: bool,
    /// The process dies.
    pub kill: bool,
    /// When the four above begin, and how long the first two last.
    pub after: Duration,
    pub lasting: Option<Duration>,
    /// For one process on one device.
    pub max_mr: Option<usize>,
    pub max_qp: Option<usize>,
    pub max_ah: Option<usize>,
    pub no_write: bool,
    pub no_read: bool,
    /// Other simulated hosts that are slow, and so slow down our requests to them.
    pub slow_hosts: Vec<(u8, Faults)>,
}

enum Takes {
    Nothing(fn(&mut Faults)),
    /// What its value must be, in words, and how to apply it.
    Value(&'static str, fn(&mut Faults, &str) -> Option<()>),
}

const TIME: &str = "a time with its unit, up to 1h, such as 15us or 1.5ms";
const COUNT: &str = "a count, such as 0, 100 or 64k";

const WORDS: &[(&str, Takes)] = {
    use Takes::{Nothing, Value};
    &[
        ("none", Nothing(|f| *f = Faults::default())),
        ("chaos", Nothing(|f| f.chaos = Chaos::all())),
        ("explore", Nothing(|f| (f.explored, f.device_rdma) = (f.explored | Kinds::EXPLORE, true))),
        ("errors", Nothing(|f| f.explored |= Kinds::ERRORS)),
        (
            "efa-timing",
            Nothing(|f| {
                (f.delay, f.jitter, f.rate) =
                    (Duration::from_micros(15), Duration::from_micros(3), Some(100e9))
            }),
        ),
        ("delay", Value(TIME, |f, text| time(text).map(|time| f.delay = time))),
        ("jitter", Value(TIME, |f, text| time(text).map(|time| f.jitter = time))),
        (
            "rate",
            Value("a rate from 1kbps, such as 100Gbps or 500MB/s", |f, text| {
                rate(text).map(|rate| f.rate = Some(rate))
            }),
        ),
        (
            "drop",
            Value("a share from 0% to 90%", |f, text| {
                share(text).filter(|share| *share <= 0.9).map(|share| f.drop = share)
            }),
        ),
        (
            "fail",
            Value("an operation's number from 1, or a share from 0% to 100%", |f, text| {
                let nth = count(text).filter(|nth| *nth > 0).map(|nth| Victims::Nth(nth as u64));
                nth.or(share(text).map(Victims::Share)).map(|victims| f.fail = Some(victims))
            }),
        ),
        (
            "status",
            Value("one of EFA's error statuses: 1 to 15, or 18", |f, text| {
                let status = Status::from_number(text.parse().ok()?);
                status.filter(|status| !status.is_ok()).map(|status| f.status = Some(status))
            }),
        ),
        (
            "unreachable",
            Value("all, a QP number, a GID, or [GID]:QPN", |f, text| {
                peers(text).map(|peers| f.unreachable = Some(peers))
            }),
        ),
        (
            "port",
            Value("down or up", |f, text| {
                ["down", "up"].contains(&&*text.to_lowercase()).then(|| f.port_down = text.len() > 2)
            }),
        ),
        ("fatal", Nothing(|f| f.fatal = true)),
        ("kill", Nothing(|f| f.kill = true)),
        ("after", Value(TIME, |f, text| time(text).map(|time| f.after = time))),
        ("for", Value(TIME, |f, text| time(text).map(|time| f.lasting = Some(time)))),
        ("max-mr", Value(COUNT, |f, text| count(text).map(|most| f.max_mr = Some(most)))),
        ("max-qp", Value(COUNT, |f, text| count(text).map(|most| f.max_qp = Some(most)))),
        ("max-ah", Value(COUNT, |f, text| count(text).map(|most| f.max_ah = Some(most)))),
        ("device-rdma", Nothing(|f| f.device_rdma = true)),
        ("no-rdma-write", Nothing(|f| f.no_write = true)),
        ("no-rdma", Nothing(|f| (f.no_write, f.no_read) = (true, true))),
        // `Faults::scoped` acts on it.
        ("host", Value("all, or a host's number from 0 to 63", |_, text| scope(text).map(drop))),
    ]
};

impl Chaos {
    pub fn words(self) -> impl Iterator<Item = String> {
        self.iter_names().map(|(name, _)| name.to_lowercase())
    }
}

impl std::str::FromStr for Faults {
    type Err = String;

    /// Checks the list for every host, and gives the faults of all hosts together.
    fn from_str(list: &str) -> Result<Self, String> {
        let all = Self::of_items(Self::items(list))?;
        if Self::items(list).last().is_some_and(|item| scope_of(item).is_some()) {
            return Err("host= goes before the faults that are for that host".into());
        }
        let mut hosts = Self::hosts(list).into_iter().map(u32::from).chain([u32::MAX]);
        hosts.try_for_each(|host| Self::on_host(list, host).map(drop)).map(|()| all)
    }
}

impl Faults {
    /// The faults that a list gives a process on one simulated host.
    pub fn on_host(list: &str, host: u32) -> Result<Self, String> {
        if let Some(first) = Self::items(list).first().filter(|first| first.starts_with('-')) {
            return Err(format!(
                "{first:?} takes a kind out of a group, which comes first, as in explore,-eagain"
            ));
        }
        let mut faults = Self::scoped(list, |scope| scope.is_none_or(|only| u32::from(only) == host))?;
        for other in Self::hosts(list).into_iter().filter(|other| u32::from(*other) != host) {
            let Self { delay, jitter, rate, .. } = Self::scoped(list, |scope| scope == Some(other))?;
            let slowness = Self { delay, jitter, rate, ..Self::default() };
            faults.slow_hosts.extend((slowness != Self::default()).then_some((other, slowness)));
        }
        faults.check().map(|()| faults)
    }

    /// The hosts that a list names.
    pub fn hosts(list: &str) -> BTreeSet<u8> {
        Self::items(list).iter().filter_map(|item| scope_of(item)?).collect()
    }

    /// Of the items for which `counts` holds, given the last `host=` before them.
    fn scoped(list: &str, counts: impl Fn(Option<u8>) -> bool) -> Result<Self, String> {
        let mut scope = None;
        Self::of_items(Self::items(list).into_iter().filter(|item| {
            scope = scope_of(item).unwrap_or(scope);
            counts(scope)
        }))
    }

    /// Later items override earlier ones.
    fn of_items(items: impl IntoIterator<Item = String>) -> Result<Self, String> {
        let mut faults = Self::default();
        let chaos = |word: &str| Chaos::from_name(&word.to_uppercase()).unwrap_or_default();
        for item in items {
            let (word, value) =
                item.split_once('=').map_or((&*item, None), |(word, value)| (word, Some(value)));
            let word = word.to_lowercase().replace('_', "-");
            match (WORDS.iter().find(|(known, _)| *known == word), value) {
                (Some((_, Takes::Nothing(apply))), None) => apply(&mut faults),
                (Some((_, Takes::Value(takes, apply))), _) => value
                    .and_then(|value| apply(&mut faults, value))
                    .ok_or_else(|| format!("in {item:?}, {word} takes {takes}"))?,
                (None, None) if !chaos(&word).is_empty() => faults.chaos |= chaos(&word),
                (None, None) if is_kind(&word) => {
                    let kind = Kinds::from_word(&word).unwrap_or_default();
                    faults.explored |= kind;
                    faults.device_rdma |= kind == Kinds::TWICE;
                }
                (None, None) if word.strip_prefix('-').is_some_and(is_kind) => {
                    faults.chaos -= chaos(&word[1..]);
                    faults.explored -= Kinds::from_word(&word[1..]).unwrap_or_default();
                }
                (known, _) if known.is_some() || is_kind(&word) => {
                    return Err(format!("in {item:?}, {word} takes no value"));
                }
                _ => {
                    let words = WORDS.iter().map(|(word, takes)| match takes {
                        Takes::Nothing(_) => word.to_string(),
                        Takes::Value(..) => format!("{word}="),
                    });
                    let kinds = BTreeSet::from_iter(Chaos::all().words().chain((!Kinds::KILL).words()));
                    let choices = words.chain(kinds).collect::<Vec<_>>().join(", ");
                    return Err(format!("there is no fault {word:?}; the choices are {choices}"));
                }
            }
        }
        Ok(faults)
    }

    /// Commas separate the items. So do spaces, except around `=` and before a unit.
    pub fn items(list: &str) -> Vec<String> {
        let mut items = Vec::<String>::new();
        for run in list.split([',', ';']) {
            let first = items.len();
            for token in run.split_whitespace() {
                let word = token.split('=').next().unwrap_or_default().to_lowercase().replace('_', "-");
                let is_word =
                    WORDS.iter().any(|(known, _)| *known == word) || is_kind(word.trim_start_matches('-'));
                match items[first..].last_mut() {
                    Some(last) if token.starts_with('=') || (last.contains('=') && !is_word) => {
                        last.push_str(token)
                    }
                    _ => items.push(token.into()),
                }
            }
        }
        items
    }

    /// Refuses words that would do nothing.
    fn check(&self) -> Result<(), String> {
        let outage = self.port_down || self.unreachable.is_some();
        match () {
            () if self.status.is_some() && self.fail.is_none() => Err("status= goes with fail=".into()),
            () if !self.after.is_zero() && !outage && !self.fatal && !self.kill => {
                Err("after= goes with port=down, unreachable=, fatal or kill".into())
            }
            () if self.lasting.is_some() && !outage => Err("for= goes with port=down or unreachable=".into()),
            () => Ok(()),
        }
    }

    /// Whether the seed matters.
    pub fn is_random(&self) -> bool {
        !self.chaos.is_empty()
            || !self.explored.is_empty()
            || !self.jitter.is_zero()
            || self.drop > 0.0
            || self.slow_hosts.iter().any(|(_, faults)| faults.is_random())
            || matches!(self.fail, Some(Victims::Share(_)))
    }
}

fn is_kind(word: &str) -> bool {
    Chaos::from_name(&word.to_uppercase()).is_some() || Kinds::from_word(word).is_some()
}

/// `None` inside stands for all hosts.
fn scope(text: &str) -> Option<Option<u8>> {
    if text.eq_ignore_ascii_case("all") { Some(None) } else { settings::host(text).ok().map(Some) }
}

fn scope_of(item: &str) -> Option<Option<u8>> {
    scope(item.to_lowercase().strip_prefix("host=")?)
}

fn time(text: &str) -> Option<Duration> {
    duration(text).filter(|time| time.as_secs_f64() <= 3600.0)
}

fn share(text: &str) -> Option<f64> {
    number(text.strip_suffix('%')?, 0.0..=100.0).ok().map(|percent| percent / 100.0)
}

/// A number with an optional k, M, G or T, each `step` times the one before.
fn scaled(text: &str, step: f64) -> Option<f64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let power =
        ["", "k", "m", "g", "t"].iter().position(|unit| text[digits.len()..].eq_ignore_ascii_case(unit))?;
    Some(number(digits, 0.0..=1e15).ok()? * step.powi(power as i32))
}

fn count(text: &str) -> Option<usize> {
    scaled(text, 1024.0).filter(|count| count.fract() == 0.0).map(|count| count as usize)
}

/// Letter case decides one thing only: `B/s` is bytes, where `b/s` is bits.
fn rate(text: &str) -> Option<f64> {
    let (lower, bits) =
        (text.to_lowercase(), if text.ends_with("B/s") || text.ends_with("B/S") { 8.0 } else { 1.0 });
    let amount = ["bps", "bit/s", "b/s", "bit", ""].iter().find_map(|unit| lower.strip_suffix(unit))?;
    scaled(amount, 1000.0).map(|amount| amount * bits).filter(|rate| *rate >= 1e3)
}

fn peers(text: &str) -> Option<Peers> {
    let gid = |text: &str| Gid::from_bytes(text.parse::<std::net::Ipv6Addr>().ok()?.octets());
    let qpn = |text: &str| number(text, 0..=MAX_QPN as u16 - 1).ok();
    Some(match text.strip_prefix('[').and_then(|text| text.split_once("]:")) {
        Some((device, number)) => Peers { gid: Some(gid(device)?), qpn: Some(qpn(number)?) },
        None if text.eq_ignore_ascii_case("all") => Peers { gid: None, qpn: None },
        None if text.contains(':') => Peers { gid: Some(gid(text)?), qpn: None },
        None => Peers { gid: None, qpn: Some(qpn(text)?) },
    })
}

#[cfg(test)]
mod tests {
    use super::{Addr, Faults, Gid, Kinds, Victims};

    fn parse(list: &str) -> Faults {
        list.parse().unwrap()
    }

    #[test]
    fn lists_work_as_people_type_them() {
        let clean = parse("delay=15us,jitter=1500us,rate=100Gbps,drop=0.5%,max-mr=65536,reorder");
        assert_eq!((clean.delay.as_micros(), clean.jitter.as_micros()), (15, 1500));
        assert_eq!((clean.rate, clean.drop, clean.max_mr), (Some(100e9), 0.005, Some(65536)));
        for typed in [
            " DELAY = 15 µs , Jitter=1.5MS,rate=100 GBPS, drop=0.5 %, MAX_MR=64K,Reorder,\r\n",
            "delay=15μs jitter=1ms 500us rate=12.5GB/s drop=.5% max-mr=64k reorder",
            "chaos;none;reorder;delay=15usec;jitter=1500us;rate=100g;drop=0.5%;max-mr=64k",
        ] {
            assert_eq!(parse(typed), clean, "{typed}");
        }
        assert_eq!(parse("Explore -EAGAIN, -torn").explored, Kinds::EXPLORE - Kinds::EAGAIN - Kinds::TORN);
        assert_eq!(parse("errors,-kill,-pause"), parse("fail_before fail-after"));
        assert_eq!(parse("chaos,-late,-stall,-rnr,-eagain"), parse("reorder,split,completions"));
        assert_eq!(parse("fail=3").fail, Some(Victims::Nth(3)));
        assert_eq!(parse("fail=3%").fail, Some(Victims::Share(0.03)));
        assert!(parse("Port=DOWN").port_down && !parse("port=down,port=up").port_down);
    }

    #[test]
    fn a_mistake_is_refused_by_name() {
        for (typed, says) in [
            (
                "chaso",
                "there is no fault \"chaso\"; the choices are none, chaos, explore, errors, efa-timing, delay=",
            ),
            ("delay=15", "delay takes a time with its unit"),
            ("delay", "delay takes a time"),
            ("delay=2h", "up to 1h"),
            ("drop=101%", "drop takes a share from 0% to 90%"),
            ("drop=nan%", "drop takes"),
            ("rate=0", "rate takes"),
            ("fail=0", "fail takes"),
            ("fail=1,status=16", "status takes"),
            ("status=9", "status= goes with fail="),
            ("unreachable=256", "unreachable takes"),
            ("host=64,fatal", "host takes all, or"),
            ("port=down,host=2", "host= goes before"),
            ("after=1s,host=2,kill", "after= goes with"),
            ("split=1", "split takes no value"),
            (" -eagain,explore", "as in explore,-eagain"),
            ("\x1b[2J", "\"\\u{1b}[2j\""),
        ] {
            let error = typed.parse::<Faults>().unwrap_err();
            assert!(error.contains(says), "{typed}: {error}");
        }
    }

    #[test]
    fn items_after_a_host_are_for_it_alone() {
        let on = |host| {
            Faults::on_host("late, Host = 2, port=down delay=1ms, host=all, split, host=host3,none", host)
                .unwrap()
        };
        let slow_hosts = vec![(2, parse("delay=1ms"))];
        assert_eq!(on(2), parse("late,split,port=down,delay=1ms"));
        assert_eq!(on(0), Faults { slow_hosts: slow_hosts.clone(), ..parse("late,split") });
        assert_eq!(on(3), Faults { slow_hosts, ..parse("none") });
    }

    #[test]
    fn peers_are_named_by_number_gid_or_both() {
        let addr = Addr { gid: Gid::new(7, 1), qpn: 3, qkey: 0 };
        let named = |text: String| parse(&format!("unreachable={text}")).unreachable.unwrap().include(addr);
        assert!(named("all".into()) && named("3".into()) && !named("4".into()));
        assert!(named(addr.gid.to_string()) && !named(Gid::new(7, 0).to_string()));
        assert!(named(format!("[{}]:3", addr.gid)) && !named(format!("[{}]:2", addr.gid)));
    }
}
