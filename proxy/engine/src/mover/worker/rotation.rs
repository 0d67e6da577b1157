//! The pace at which entries that block a full window are copied to the tail of the wait queue.

use std::time::Duration;

use damper_policy::Time;

use crate::mover::timers::{Timer, Wake};

/// It is work for the broker: at most 500 entries or 10 MB a second, and 2,000 entries to get past an outage.
const ENTRIES: u64 = 50;
const ENTRIES_OF_AN_OUTAGE: u64 = 200;
const BYTES: u64 = 1 << 20;
const EVERY: Duration = Duration::from_millis(100);
/// After a whole round, what is left is all far from due, and another round at once would find the same.
const BETWEEN_ROUNDS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Rotation {
    next_batch_at: Time,
    /// The entries that have gone to the tail in this round.
    rotated: u64,
    /// How many more entries must be fetched before all that may not be waiting for an outage have been seen.
    /// `None` stands for the whole wait queue.
    to_pass: Option<u64>,
    /// How many outages had ended at the last look.
    recoveries: u64,
}

pub struct Batch {
    most: u64,
    entries: u64,
    bytes: u64,
}

impl Batch {
    pub fn has_room(&self) -> bool {
        self.entries < self.most && self.bytes < BYTES
    }

    pub fn add(&mut self, bytes: u64) {
        self.entries += 1;
        self.bytes += bytes;
    }
}

impl Rotation {
    /// Something that need not wait for an outage has gone to the tail of the wait queue.
    pub fn must_reach_the_tail(&mut self) {
        self.to_pass = None;
    }

    pub fn on_entry(&mut self) {
        self.to_pass = self.to_pass.map(|count| count.saturating_sub(1));
    }

    /// Whether something other than the present outages may be among the entries `beyond` the window.
    pub fn must_pass_outages(&mut self, beyond: Option<u64>, recoveries: u64) -> bool {
        // The entries of an outage that has ended may be anywhere.
        if recoveries != self.recoveries {
            self.recoveries = recoveries;
            self.must_reach_the_tail();
        }
        if let Some(beyond) = beyond {
            self.to_pass = Some(self.to_pass.map_or(beyond, |to_pass| to_pass.min(beyond)));
        }
        self.to_pass > Some(0)
    }

    /// If it is too soon, sets the timer.
    pub fn begin_batch(&self, is_of_outage: bool, wake: &mut Wake, now: Time) -> Option<Batch> {
        if now < self.next_batch_at {
            wake.set(Timer::Rotation, self.next_batch_at);
            return None;
        }
        Some(Batch { most: if is_of_outage { ENTRIES_OF_AN_OUTAGE } else { ENTRIES }, entries: 0, bytes: 0 })
    }

    pub fn end_batch(&mut self, batch: Batch, waiting: Option<u64>, wake: &mut Wake, now: Time) {
        self.rotated += batch.entries;
        // One large entry can overshoot the bytes of a batch, and the pause then grows with it.
        let overshoot = (batch.bytes as f64 / BYTES as f64).max(1.0);
        self.next_batch_at = now + EVERY.mul_f64(overshoot);
        if waiting.is_some_and(|waiting| self.rotated >= waiting) {
            self.rotated = 0;
            self.next_batch_at = self.next_batch_at + BETWEEN_ROUNDS;
        }
        wake.set(Timer::Rotation, self.next_batch_at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_is_passed_once_for_each_reason() {
        let mut rotation = Rotation::default();
        let mut pass = |recoveries, is_stored| {
            if is_stored {
                rotation.must_reach_the_tail();
            }
            let mut passed = 0;
            while passed < 10 && rotation.must_pass_outages(Some(3), recoveries) {
                rotation.on_entry();
                passed += 1;
            }
            passed
        };
        assert_eq!([pass(0, false), pass(0, false), pass(0, true), pass(1, false), pass(1, false)], [3, 0, 3, 3, 0]);
    }
}
