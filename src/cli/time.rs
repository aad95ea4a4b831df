//! Times on the command line.

use std::time::Duration;

/// A bare number is seconds, as for sleep(1).
pub fn parse(text: &str) -> Result<Duration, &'static str> {
    let time = crate::settings::duration(text)
        .or_else(|| Duration::try_from_secs_f64(text.trim().parse().ok()?).ok());
    let allowed = Duration::from_millis(10)..=Duration::from_secs(24 * 3600);
    time.filter(|time| allowed.contains(time))
        .ok_or("takes a time from 10ms to 24h, such as 500ms, 30s or 2m")
}
