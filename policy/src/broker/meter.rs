//! Whether the broker is taking publishes fast enough to count as healthy.

use std::time::Duration;

use crate::Time;

/// A broker that reaches either rate is working, and its publishers only need to be slowed.
const HEALTHY_MESSAGES_A_SECOND: f64 = 1000.0;
const HEALTHY_BYTES_A_SECOND: f64 = 2e6;
/// A rate is judged anew this many times in each window.
pub const SLICES: u64 = 8;
/// What a broker takes beyond this, it may have to stop and write out.
const WRITTEN_BYTES_A_SECOND: f64 = 20e6;

/// How long a healthy broker may be silent about a message of this size.
pub fn patience_for(bytes: u64, after: Duration) -> Duration {
    after.saturating_add(Duration::from_secs_f64(bytes as f64 / HEALTHY_BYTES_A_SECOND))
}

/// Progress over the last `window`, which each call passes in so that an idle meter stays small.
#[derive(Clone, Debug, Default)]
pub struct Meter {
    /// It is a ring, indexed by the slice's number.
    slices: [Slice; SLICES as usize],
    last_progress: Time,
}

/// What the broker took in one part of the window.
#[derive(Clone, Copy, Debug, Default)]
struct Slice {
    messages: u32,
    bytes: u32,
}

impl Meter {
    pub fn record(&mut self, messages: u32, bytes: u64, now: Time, window: Duration) {
        let now = now.max(self.last_progress);
        let last = slice_of(self.last_progress, window);
        let current = slice_of(now, window);
        for skipped in (last + 1..=current).take(SLICES as usize) {
            self.slices[(skipped % SLICES) as usize] = Slice::default();
        }
        let slice = &mut self.slices[(current % SLICES) as usize];
        slice.messages = slice.messages.saturating_add(messages);
        slice.bytes = slice.bytes.saturating_add(u32::try_from(bytes).unwrap_or(u32::MAX));
        self.last_progress = now;
    }

    pub fn last_progress(&self) -> Time {
        self.last_progress
    }

    pub fn is_healthy(&self, now: Time, window: Duration) -> bool {
        let oldest = slice_of(now, window).saturating_sub(SLICES - 1);
        let newest = slice_of(self.last_progress, window);
        let mut messages = 0.0;
        let mut bytes = 0.0;
        for number in (oldest..=newest).take(SLICES as usize) {
            let slice = self.slices[(number % SLICES) as usize];
            messages += f64::from(slice.messages);
            bytes += f64::from(slice.bytes);
        }
        let seconds = window.as_secs_f64();
        messages > HEALTHY_MESSAGES_A_SECOND * seconds || bytes > HEALTHY_BYTES_A_SECOND * seconds
    }
}

/// The pause that a broker has earned by taking a bulk load faster than its disk can.
#[derive(Clone, Copy, Debug, Default)]
pub struct WritePause {
    began: Time,
    until: Time,
}

impl WritePause {
    pub fn record(&mut self, bytes: u64, now: Time, longest: Duration) {
        let earned = Duration::from_secs_f64(bytes as f64 / WRITTEN_BYTES_A_SECOND);
        let extended = self.until.max(now) + earned;
        self.began = now;
        self.until = extended.min(now + longest);
    }

    /// Any progress earns a moment, which must not make a slow broker look healthy. So the pause must exceed `shortest`.
    pub fn excuses_silence(self, now: Time, shortest: Duration) -> bool {
        now < self.until && self.until - self.began > shortest
    }
}

/// The number of the slice that a time falls in.
fn slice_of(time: Time, window: Duration) -> u64 {
    let slice_millis = (window.as_millis() as u64 / SLICES).max(1);
    time.as_millis() / slice_millis
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_secs(1);

    fn after_two_seconds_of(messages: u32, bytes: u64) -> Meter {
        let mut meter = Meter::default();
        (0..200).for_each(|tick| meter.record(messages / 100, bytes / 100, Time::from_millis(tick * 10), WINDOW));
        meter
    }

    #[test]
    fn either_rate_makes_a_broker_healthy() {
        let healthy =
            |messages, bytes| after_two_seconds_of(messages, bytes).is_healthy(Time::from_millis(1999), WINDOW);
        assert_eq!([healthy(1200, 0), healthy(100, 3_000_000), healthy(900, 1_500_000)], [true, true, false]);
    }

    #[test]
    fn only_a_bulk_load_earns_a_pause_and_only_a_bounded_one() {
        let excuses = |bytes_a_second: u64, millis: u64| {
            let mut pause = WritePause::default();
            (0..=200).for_each(|tick| pause.record(bytes_a_second / 100, Time::from_millis(tick * 10), WINDOW * 5));
            pause.excuses_silence(Time::from_millis(2000 + millis), WINDOW)
        };
        assert_eq!(
            [excuses(15_000_000, 0), excuses(300_000_000, 4900), excuses(300_000_000, 5000)],
            [false, true, false]
        );
    }

    #[test]
    fn health_ends_a_window_after_the_last_progress() {
        let meter = after_two_seconds_of(50_000, 0);
        assert!(meter.is_healthy(Time::from_millis(2800), WINDOW));
        assert!(!meter.is_healthy(Time::from_millis(3000), WINDOW));
    }
}
