//! The ceiling on retries for `rate = "auto"`. It is reviewed once a second:
//!
//! | In that second | The ceiling |
//! | --- | --- |
//! | More than one retry in ten failed | Falls back to the lowest |
//! | The successes used half of it or more | Doubles |
//! | They used a quarter or more | Stays |
//! | They used less | Halves |
//!
//! So it stays near what the app really takes, and a relapse meets no flood.

use std::time::Duration;

use crate::{Retry, Time};

/// A dependency that has just come back can take this many calls a second.
const LOWEST_RATE: f64 = 100.0;
/// Ten doublings reach this, which is more than one queue delivers.
const HIGHEST_RATE: f64 = 102_400.0;
/// A backlog that holds a few bad messages should still speed up.
const LEAST_SUCCESSES_FOR_EACH_FAILURE: f64 = 9.0;
/// The app needs this long to show how it takes a new rate.
const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// Only retries cause a review. After so long without any, the next are a new backlog.
const RATE_LASTS: Duration = Duration::from_secs(5);

pub(super) struct AutoRate {
    lowest: f64,
    rate: f64,
    counted_from: Time,
    successes: u32,
    failures: u32,
}

impl AutoRate {
    /// Where the ceiling starts. It is never under the trickle.
    pub fn lowest(retry: &Retry) -> f64 {
        LOWEST_RATE.max(retry.outage_rate)
    }

    pub fn new(lowest: f64, now: Time) -> Self {
        Self { lowest, rate: lowest, counted_from: now, successes: 0, failures: 0 }
    }

    /// Counts the outcome of a retry.
    pub fn count(&mut self, has_succeeded: bool) {
        if has_succeeded {
            self.successes = self.successes.saturating_add(1);
        } else {
            self.failures = self.failures.saturating_add(1);
        }
    }

    /// Returns the rate if it has changed.
    pub fn review(&mut self, now: Time) -> Option<f64> {
        let counted_for = now - self.counted_from;
        if counted_for < REVIEW_EVERY {
            return None;
        }
        let before = self.rate;
        self.rate = self.next_rate(counted_for).max(self.lowest);
        self.counted_from = now;
        self.successes = 0;
        self.failures = 0;
        (self.rate != before).then_some(self.rate)
    }

    fn next_rate(&self, counted_for: Duration) -> f64 {
        let successes = f64::from(self.successes);
        let have_many_failed = successes < f64::from(self.failures) * LEAST_SUCCESSES_FOR_EACH_FAILURE;
        if have_many_failed || counted_for > RATE_LASTS {
            return self.lowest;
        }
        let share_used = successes / counted_for.as_secs_f64() / self.rate;
        match share_used {
            0.5.. => (self.rate * 2.0).min(HIGHEST_RATE),
            0.25.. => self.rate,
            _ => self.rate / 2.0,
        }
    }
}
