//! The one place that reads the clock.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use damper_policy::Time;
use tokio::time::Instant;

/// Wall time is read once, so that a step of the system clock cannot fire or stall timers.
static START: LazyLock<(Instant, Time)> =
    LazyLock::new(|| (Instant::now(), Time::EPOCH + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()));

const FARTHEST_TIMER: Duration = Duration::from_secs(24 * 3600);

pub fn now() -> Time {
    START.1 + START.0.elapsed()
}

/// When to wake for `time`. A far one wakes early, which does no harm.
pub fn instant(time: Time) -> Instant {
    (START.0 + (time - START.1)).min(Instant::now() + FARTHEST_TIMER)
}
