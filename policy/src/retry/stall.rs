//! Whether a queue has work that its app does not get on with.
//!
//! ```text
//! working ── the app has held a message, or left ready ones lying, for `stalled_after` ─▶ stalled
//!    ▲──────────── the app settles a message, or a count finds the queue empty ─────────────┘
//! ```
//!
//! A consumer that dies is no recovery, so a stall outlasts it.

use std::time::Duration;

use crate::Time;

#[derive(Default)]
pub struct Stall {
    /// Since when each count has found ready messages that no other replica consumes.
    ready_since: Option<Time>,
    counted_at: Time,
    /// When the app was last known to hold a message.
    held_at: Time,
    stalled_at: Option<Time>,
}

impl Stall {
    /// The broker has counted the queue. If there are ready messages, nobody has taken any since `untouched_since`.
    pub fn counted(&mut self, untouched_since: Option<Time>, now: Time) {
        self.counted_at = now;
        match untouched_since {
            Some(since) => self.ready_since = Some(self.ready_since.unwrap_or(since)),
            None => self.ready_since = None,
        }
    }

    /// Returns whether the queue is stalled. The app has held its oldest message since `held_since`, and last settled
    /// one at `settled_at`.
    pub fn review(&mut self, held_since: Option<Time>, settled_at: Time, stalled_after: Duration, now: Time) -> bool {
        if held_since.is_some() {
            self.held_at = now;
        }
        let has_settled_since = self.stalled_at.is_some_and(|stalled_at| settled_at >= stalled_at);
        let was_found_empty = self.ready_since.is_none() && self.counted_at > self.held_at;
        if has_settled_since || was_found_empty {
            self.stalled_at = None;
        }

        let is_too_long = |since: Time, until: Time| until - since.max(settled_at) >= stalled_after;
        let has_held_too_long = held_since.is_some_and(|since| is_too_long(since, now));
        // Ready messages are known to have been there only until the last count.
        let has_left_too_long = self.ready_since.is_some_and(|since| is_too_long(since, self.counted_at));
        if has_held_too_long || has_left_too_long {
            self.stalled_at.get_or_insert(now);
        }
        self.stalled_at.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AFTER: Duration = Duration::from_secs(10);

    fn at(second: u64) -> Time {
        Time::from_millis(second * 1000)
    }

    #[test]
    fn a_stall_outlasts_its_consumer_and_ends_with_a_settlement() {
        let mut stall = Stall::default();
        assert_eq!([10, 11].map(|now| stall.review(Some(at(1)), at(0), AFTER, at(now))), [false, true]);
        assert!(stall.review(None, at(0), AFTER, at(12)));
        stall.counted(Some(at(13)), at(13));
        assert!(stall.review(None, at(0), AFTER, at(14)) && !stall.review(None, at(15), AFTER, at(15)));
    }

    #[test]
    fn ready_messages_stall_a_queue_only_while_counts_find_them() {
        let mut stall = Stall::default();
        let states = [(true, 100), (true, 109), (true, 110), (false, 111)].map(|(has_ready, second)| {
            stall.counted(has_ready.then(|| at(second)), at(second));
            stall.review(None, at(0), AFTER, at(second + 5))
        });
        assert_eq!(states, [false, false, true, false]);
    }
}
