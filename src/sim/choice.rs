//! One fault for one operation: what `explore` draws, and a replay file lists.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::settings::{duration, number};

/// Long enough to outlast the scheduler of a busy machine.
pub const LONG_HOLD: Duration = Duration::from_millis(300);

bitflags::bitflags! {
    /// The kinds of `explore` and `errors`. A flag's name, in lower case and with a hyphen, is its word.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
    pub struct Kinds: u16 {
        /// The request starts late, so that later ones overtake it.
        const REORDER = 1;
        /// The last bytes of an RDMA land first, then its first, and then the rest.
        const SPLIT = 1 << 1;
        /// Its completion comes late.
        const COMPLETIONS = 1 << 2;
        /// The post is refused for a moment.
        const EAGAIN = 1 << 3;
        /// The write lands, and later lands again.
        const TWICE = 1 << 4;
        /// The receive is posted late, so that a send with few retries may fail.
        const RNR = 1 << 5;
        /// The receive completes late.
        const RECEIVES = 1 << 6;
        /// The middle of a long message lands late.
        const TORN = 1 << 7;
        const FAIL_BEFORE = 1 << 8;
        /// The request has its effect, and then fails.
        const FAIL_AFTER = 1 << 9;
        /// The process stands still before the post.
        const PAUSE = 1 << 10;
        const KILL = 1 << 11;
    }
}

impl Kinds {
    pub const EXPLORE: Self = Self::from_bits_retain(Self::FAIL_BEFORE.bits() - 1);
    pub const ERRORS: Self = Self::all().difference(Self::EXPLORE);
    const OF_RECEIVES: Self = Self::RNR.union(Self::RECEIVES).union(Self::TORN);
    /// Those that take no time.
    const SUDDEN: Self = Self::ERRORS.difference(Self::PAUSE).union(Self::EAGAIN);

    pub fn from_word(word: &str) -> Option<Self> {
        Self::from_name(&word.to_uppercase().replace('-', "_"))
    }

    pub fn words(self) -> impl Iterator<Item = String> {
        self.iter_names().map(|(name, _)| name.to_lowercase().replace('_', "-"))
    }

    /// What its operations are counted as.
    fn noun(self) -> &'static str {
        if Self::OF_RECEIVES.contains(self) { "receive" } else { "request" }
    }
}

/// Written as `rank 0 endpoint 0 request 2: reorder for 300ms`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Choice {
    pub rank: String,
    /// The queue pair's place among those that its process made, from 0.
    pub endpoint: u64,
    /// The operation's place among that queue pair's requests, or its receives, from 1.
    pub n: u64,
    /// Just one.
    pub kind: Kinds,
    pub hold: Duration,
}

impl Choice {
    pub fn word(&self) -> String {
        self.kind.words().collect()
    }

    /// What is done to the operation, in words.
    pub fn effect(&self) -> &'static str {
        match self.kind {
            Kinds::REORDER => "was held, so that later operations overtook it",
            Kinds::SPLIT => "landed in pieces: its last bytes, its first, and then the rest",
            Kinds::COMPLETIONS | Kinds::RECEIVES => "completed late, after later operations",
            Kinds::EAGAIN => "was refused at first, with -FI_EAGAIN",
            Kinds::TWICE => "landed, and later landed again",
            Kinds::RNR => "was posted late, so that sends found no receive",
            Kinds::TORN => "was filled at both ends before its middle, and completed late",
            Kinds::FAIL_BEFORE => "failed, with no effect",
            Kinds::FAIL_AFTER => "had its effect, and then failed",
            Kinds::PAUSE => "was posted after a pause",
            _ => "was being posted when its process was killed",
        }
    }

    pub fn takes_time(&self) -> bool {
        !Kinds::SUDDEN.contains(self.kind)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rank, endpoint, n, kind, hold } = self;
        write!(f, "rank {rank} endpoint {endpoint} {} {n}: {}", kind.noun(), self.word())?;
        match hold.as_micros() {
            _ if !self.takes_time() => Ok(()),
            micros @ ..10_000 => write!(f, " for {micros}us"),
            micros => write!(f, " for {}ms", micros / 1000),
        }
    }
}

impl From<Choice> for String {
    fn from(choice: Choice) -> Self {
        choice.to_string()
    }
}

impl TryFrom<String> for Choice {
    type Error = String;

    fn try_from(line: String) -> Result<Self, String> {
        let line = line.to_lowercase().replace([':', ','], " ");
        let words = Vec::from_iter(line.split_whitespace());
        let ["rank", rank, "endpoint", endpoint, noun, n, word, ref rest @ ..] = words[..] else {
            return Err("a choice reads as in \"rank 0 endpoint 0 request 2: reorder for 300ms\"".into());
        };
        if rank != crate::os::rank::Rank::FIRST && !rank.split('.').all(|part| part.parse::<u32>().is_ok()) {
            return Err(format!("{rank:?} is no rank; one is main, a number, or numbers with dots between"));
        }
        let kinds = || Vec::from_iter(Kinds::all().words()).join(", ");
        let kind = Kinds::from_word(word)
            .ok_or_else(|| format!("there is no kind {word:?}; the choices are {}", kinds()))?;
        if noun != kind.noun() {
            return Err(format!("{word} is for a {}, not for {noun:?}", kind.noun()));
        }
        let hold = match rest {
            [] => Some(LONG_HOLD),
            ["for", time @ ..] => duration(&time.concat()).filter(|time| time.as_secs_f64() <= 60.0),
            _ => None,
        };
        Ok(Self {
            rank: rank.into(),
            endpoint: number(endpoint, 0..=u64::MAX).map_err(|takes| format!("endpoint {takes}"))?,
            n: number(n, 1..=u64::MAX).map_err(|takes| format!("{noun} {takes}"))?,
            kind,
            hold: hold.ok_or("after the kind comes a time with its unit, up to 1min, as in \"for 300ms\"")?,
        })
    }
}
