//! What the kernel says of the pages behind a range: their size, and whether they have been mapped anew.
//!
//! A mapping has no identity that a process can read. So each one that is looked at is marked with `MADV_RANDOM`,
//! which changes only read-ahead, and one that lacks the mark is new.

use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fork::PerProcess;
use super::memory::{Span, overlap};
use super::sys::uncancellable;

/// Looking takes up to milliseconds, so it gets this long, and a share of the time from then on.
const ALLOWANCE: Duration = Duration::from_millis(100);
const SHARE: u32 = 25;

#[derive(Default)]
struct Mapping {
    range: Range<u64>,
    is_marked: bool,
    is_huge: bool,
}

/// Those that overlap the range.
fn mappings(range: &Range<u64>) -> Option<Vec<Mapping>> {
    uncancellable(|| {
        let (mut found, mut mapping) = (Vec::new(), Mapping::default());
        for line in BufReader::new(std::fs::File::open("/proc/self/smaps").ok()?).split(b'\n') {
            let line = line.ok()?;
            let line = String::from_utf8_lossy(&line);
            let (first, rest) = line.split_once(' ')?;
            match first {
                "AnonHugePages:" | "ShmemPmdMapped:" => mapping.is_huge |= rest.trim() != "0 kB",
                // The last line of a mapping.
                "VmFlags:" if overlap(&mapping.range, range) => {
                    let has = |flag: &str| rest.split(' ').any(|word| word == flag);
                    found.push(Mapping {
                        // The program's own `MADV_SEQUENTIAL` takes the mark's place.
                        is_marked: has("rr") || has("sr"),
                        is_huge: mapping.is_huge || has("ht"),
                        range: mapping.range.clone(),
                    });
                }
                _ if first.ends_with(':') => {}
                _ => {
                    let ((start, end), hex) =
                        (first.split_once('-')?, |text| u64::from_str_radix(text, 16).ok());
                    mapping = Mapping { range: hex(start)?..hex(end)?, ..Mapping::default() };
                    if mapping.range.start >= range.end {
                        break;
                    }
                }
            }
        }
        Some(found)
    })
}

/// Whether any of it may lie in huge pages.
pub fn may_be_huge(span: Span) -> bool {
    mappings(&span.addresses()).is_none_or(|mappings| mappings.iter().any(|mapping| mapping.is_huge))
}

#[derive(Default)]
struct Marks {
    /// In the order of marking.
    ranges: Vec<Range<u64>>,
    since: Option<Instant>,
    spent: Duration,
}

impl Marks {
    fn newest(&mut self, range: &Range<u64>) -> Option<usize> {
        for Mapping { range, .. } in mappings(range)?.into_iter().filter(|mapping| !mapping.is_marked) {
            // All of it, since `mremap` refuses a mapping that has been split.
            // SAFETY: the advice changes no byte.
            unsafe {
                libc::syscall(libc::SYS_madvise, range.start, range.end - range.start, libc::MADV_RANDOM)
            };
            // Not every kernel shows the mark, and not every mapping takes it.
            mappings(&range)?.iter().all(|mapping| mapping.is_marked).then(|| self.ranges.push(range))?;
        }
        self.ranges.iter().rposition(|marked| overlap(marked, range))
    }
}

/// A number that rises when any of the span is mapped anew. `None` if there is no time to look, or no telling.
pub fn generation(span: Span) -> Option<usize> {
    static MARKS: PerProcess<Mutex<Marks>> = PerProcess::new();
    let (mut marks, now) = (MARKS.get().lock(), Instant::now());
    let since = *marks.since.get_or_insert(now);
    if marks.spent > ALLOWANCE + (now - since) / SHARE {
        return None;
    }
    let newest = marks.newest(&span.addresses());
    marks.spent += now.elapsed();
    newest
}
