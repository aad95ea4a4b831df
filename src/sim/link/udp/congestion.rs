//! A flow's congestion window, and its estimate of the round-trip time.

use std::time::Duration;

/// The congestion window. It doubles each round trip at first, then grows by a packet, and shrinks once for
/// each round trip with loss.
pub struct Window {
    pub size: usize,
    threshold: usize,
    packet: usize,
    /// The upper limit, from the size of the socket buffers at both ends.
    most: usize,
    /// Packets up to this number were sent before the window last shrank, so their loss does not shrink it
    /// again.
    recovery: u64,
    acked: usize,
}

impl Window {
    const INITIAL: usize = 128 << 10;
    /// Enough for 100 Gb/s over a round trip of 300 µs.
    const MOST: usize = 4 << 20;
    /// Four of the largest packets. With fewer small ones, most losses would need a timeout.
    const LEAST: usize = 36 << 10;

    /// The largest window between sockets whose buffers hold `capacity` bytes.
    pub fn most(capacity: usize) -> usize {
        capacity.clamp(Self::LEAST, Self::MOST)
    }

    pub fn new(packet: usize, capacity: usize) -> Self {
        let most = Self::most(capacity);
        Self { size: Self::INITIAL.min(most), threshold: most, packet, most, recovery: 0, acked: 0 }
    }

    /// `in_flight` is from before this acknowledgement: a window that is not in use does not grow.
    pub fn on_acked(&mut self, bytes: usize, in_flight: usize) {
        if 2 * in_flight < self.size {
            return;
        }
        if self.size < self.threshold {
            self.size += bytes;
        } else {
            self.acked += bytes;
            if self.acked >= self.size {
                (self.size, self.acked) = (self.size + self.packet, 0);
            }
        }
        self.size = self.size.min(self.most);
    }

    pub fn on_lost(&mut self, pn: u64, newest_pn: u64) {
        if pn > self.recovery {
            self.recovery = newest_pn;
            self.size = (self.size * 3 / 4).max(Self::LEAST);
            self.threshold = self.size;
        }
    }

    /// After a long silence the network path may have changed, so start low.
    pub fn on_silence(&mut self) {
        self.size = Self::LEAST;
    }
}

/// The round trip, smoothed as in RFC 6298.
#[derive(Default)]
pub struct Rtt(Option<(Duration, Duration)>);

impl Rtt {
    const GUESS: Duration = Duration::from_millis(2);
    /// A shorter timeout would fire on the scheduler's delays alone.
    const SHORTEST_WAIT: Duration = Duration::from_micros(100);

    pub fn sample(&mut self, took: Duration) {
        self.0 = Some(self.0.map_or((took, took / 2), |(mean, spread)| {
            ((mean * 7 + took) / 8, (spread * 3 + mean.abs_diff(took)) / 4)
        }));
    }

    /// How long to wait for an ack before probing the peer.
    pub fn timeout(&self) -> Duration {
        self.0.map_or(Self::GUESS, |(mean, spread)| (mean + spread * 4).max(Self::SHORTEST_WAIT))
    }

    /// How long a packet that was overtaken may still be on its way.
    pub fn reordering(&self) -> Duration {
        self.0.map_or(Self::GUESS, |(mean, _)| mean / 4)
    }
}
