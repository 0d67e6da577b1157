//! The one place that reads the clock.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use damper_policy::{Time, WallOffset};
use tokio::time::Instant;

static START: LazyLock<(Instant, Time)> = LazyLock::new(|| (Instant::now(), wall()));

const FARTHEST_TIMER: Duration = Duration::from_secs(24 * 3600);

/// Steady time, which begins at the wall's. A step of the system clock cannot fire or stall its timers.
pub fn now() -> Time {
    START.1 + START.0.elapsed()
}

pub fn wall() -> Time {
    Time::EPOCH + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// The wall's reading of a steady time, for people.
pub fn on_wall(time: Time) -> Time {
    WallOffset::default().updated(now(), wall()).to_wall(time)
}

/// When to wake for `time`. A far one wakes early, which does no harm.
pub fn instant(time: Time) -> Instant {
    (START.0 + (time - START.1)).min(Instant::now() + FARTHEST_TIMER)
}
