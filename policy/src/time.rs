//! The time that callers pass in.

use std::ops::{Add, Sub};
use std::time::{Duration, UNIX_EPOCH};

/// The last instant that RFC 3339 can spell.
const LAST_PRINTABLE_MILLIS: u64 = 253_402_300_799_999;

/// Microseconds since the Unix epoch. Arithmetic saturates, since some times come from message headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    /// Earlier than any event.
    pub const EPOCH: Self = Self(0);
    /// Later than any event.
    pub const NEVER: Self = Self(u64::MAX);
    /// The least by which two times can differ.
    pub(crate) const STEP: Duration = Duration::from_micros(1);

    pub const fn from_millis(millis: u64) -> Self {
        Self(millis.saturating_mul(1000))
    }

    pub const fn as_millis(self) -> u64 {
        self.0 / 1000
    }

    pub(crate) const fn as_secs(self) -> u64 {
        self.0 / 1_000_000
    }

    /// The beginning of the second in which this lies.
    pub(crate) const fn whole_second(self) -> Self {
        Self(self.as_secs() * 1_000_000)
    }

    pub(crate) fn earlier_by(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(micros(span)))
    }
}

/// Spells a time as in RFC 3339, to the millisecond.
pub fn timestamp(time: Time) -> String {
    let since_epoch = Duration::from_millis(time.as_millis().min(LAST_PRINTABLE_MILLIS));
    humantime::format_rfc3339_millis(UNIX_EPOCH + since_epoch).to_string()
}

fn micros(span: Duration) -> u64 {
    u64::try_from(span.as_micros()).unwrap_or(u64::MAX)
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(micros(span)))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// This is zero if `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}
