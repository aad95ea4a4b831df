//! How a lane is best used, which depends on how the processor's cores hand cache lines to each other.

use std::sync::LazyLock;

pub const LARGEST_RING: usize = 2 << 20;

pub struct Tuning {
    /// The most of its ring that a lane uses.
    pub ring: usize,
    /// A lane that keeps carrying records this long grows even if it is never full. Their lines have then left the
    /// cores' own caches before they are used again.
    pub grows_from: usize,
    /// A lone send this long, and of several lines, is followed by a gap. Otherwise the consumer's hardware prefetcher runs on into the
    /// next record, whose lines the producer then has to take back.
    pub spaces_from: usize,
    /// The same in a stream of sends, where the consumer is close behind the producer.
    pub spaces_in_stream_from: usize,
    /// After a lone send this long, the producer takes the lines for the next while it waits.
    pub prefetches_from: usize,
    /// The same if the consumer is far. Such a send then does not go through memory.
    pub prefetches_far_from: usize,
    /// The consumer asks for all lines of a reply this long at once. In a stream, that would hold up the producer.
    pub consumer_prefetches_from: usize,
    /// The line for a short reply is taken as a message starts to be read, and not once it has been. Taken too soon, it
    /// goes back to the consumer that polls it.
    pub takes_line_early: bool,
    /// How many lines ahead a burst of short sends prefetches. With more, a consumer that keeps up takes them back first.
    pub burst_ahead: usize,
    /// In a stream of sends this long, the producer takes the first lines of the next as it writes one.
    pub prefetches_in_stream_from: usize,
    /// Records this long are used to find out whether the consumer is far.
    pub samples_from: usize,
    /// A record this long goes through memory, if the consumer is far.
    pub non_temporal_from: usize,
    /// A lone send this long goes by cross-memory attach, and not by two copies.
    pub attaches_from: usize,
    /// The same in a stream of sends, where the two copies overlap.
    pub attaches_in_stream_from: usize,
    /// A lone send goes in steps of this length, so that its two copies overlap.
    pub step: usize,
}

const NEVER: usize = usize::MAX;

/// For Zen 4 and before. The sizes for short records were measured on Zen 3, and the rest on Zen 4.
const ZEN_3: Tuning = Tuning {
    ring: LARGEST_RING,
    grows_from: 2 << 10,
    spaces_from: 512,
    spaces_in_stream_from: NEVER,
    prefetches_from: 2 << 10,
    prefetches_far_from: NEVER,
    consumer_prefetches_from: 0,
    takes_line_early: false,
    burst_ahead: 3,
    prefetches_in_stream_from: NEVER,
    samples_from: 2 << 10,
    non_temporal_from: 2 << 10,
    attaches_from: 48 << 10,
    attaches_in_stream_from: NEVER,
    step: 8 << 10,
};

/// Measured on Zen 5. There, between cores that share a cache, the producer's prefetches delay the reply by more than they save.
const ZEN_5: Tuning = Tuning {
    spaces_in_stream_from: 256,
    prefetches_from: NEVER,
    prefetches_far_from: 2 << 10,
    consumer_prefetches_from: 1 << 10,
    takes_line_early: true,
    burst_ahead: 2,
    prefetches_in_stream_from: 2 << 10,
    non_temporal_from: 6 << 10,
    ..ZEN_3
};

/// Measured on Xeon.
const OTHERS: Tuning = Tuning {
    ring: 512 << 10,
    grows_from: NEVER,
    spaces_from: NEVER,
    spaces_in_stream_from: NEVER,
    prefetches_from: 256,
    prefetches_far_from: NEVER,
    consumer_prefetches_from: NEVER,
    takes_line_early: false,
    burst_ahead: 3,
    prefetches_in_stream_from: NEVER,
    samples_from: NEVER,
    non_temporal_from: NEVER,
    attaches_from: 2 << 10,
    attaches_in_stream_from: 32 << 10,
    step: 32 << 10,
};

pub static TUNING: LazyLock<Tuning> = LazyLock::new(|| match amd_family() {
    None => OTHERS,
    Some(..0x1a) => ZEN_3,
    Some(_) => ZEN_5,
});

fn amd_family() -> Option<u32> {
    #[cfg(target_arch = "x86_64")]
    {
        let [maker, model] = [0, 1].map(std::arch::x86_64::__cpuid);
        (maker.ebx == u32::from_le_bytes(*b"Auth"))
            .then_some((model.eax >> 8 & 0xf) + (model.eax >> 20 & 0xff))
    }
    #[cfg(not(target_arch = "x86_64"))]
    None
}
