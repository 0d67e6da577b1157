//! Whether one kind of message, or one whole queue, is in an outage, and when to try it again.
//!
//! ```text
//! working ── three messages fail ─▶ in an outage ── a success ─▶ recovering ── ten successes ─▶ working
//!                                        ▲──────────── three messages fail ──────────┘
//! ```

use std::time::Duration;

use crate::Time;

const FAILURES_FOR_AN_OUTAGE: usize = 3;
const SUCCESSES_FOR_A_RECOVERY: usize = 10;
/// While recovering, a last attempt waits at least this long for the success of the retry before it.
const OUTCOME_TIMEOUT: Duration = Duration::from_secs(1);

/// One failed delivery.
#[derive(Clone, Copy)]
pub struct Failed {
    pub at: Time,
    pub first_failed_at: Time,
    /// With this one.
    pub attempts: u32,
    /// It has waited in an outage.
    pub has_waited: bool,
    /// It goes round the app's own loop, where it may have missed the mark of an outage.
    pub came_round: bool,
}

impl Failed {
    /// For a message of which only the count is known, so that this is taken for its first failure.
    pub fn without_history(attempts: u32, at: Time) -> Self {
        Self { at, first_failed_at: at, attempts, has_waited: false, came_round: false }
    }
}

#[derive(Default)]
pub struct Evidence {
    /// The last ten, as a ring.
    successes: [Time; SUCCESSES_FOR_A_RECOVERY],
    oldest_success: u8,
    /// The different messages that have failed with no success between them, and when the last one did.
    failed: [(u64, u32); FAILURES_FOR_AN_OUTAGE],
    failed_count: u8,
    failed_at: Time,
    /// When the last outage began, and when it was last known to go on.
    outage_from: Time,
    outage_at: Time,
    probed_at: Time,
    /// Something else has recovered, so the next probe need not wait.
    is_probe_due: bool,
    /// The last outcome that this sidecar saw itself.
    heard_at: Time,
}

impl Evidence {
    pub fn last_success(&self) -> Time {
        self.successes[(usize::from(self.oldest_success) + SUCCESSES_FOR_A_RECOVERY - 1) % SUCCESSES_FOR_A_RECOVERY]
    }

    fn has_had_ten_successes_since(&self, time: Time) -> bool {
        self.successes[usize::from(self.oldest_success)] >= time
    }

    fn has_success_between(&self, from: Time, to: Time) -> bool {
        self.successes.iter().any(|success| (from..to).contains(success))
    }

    #[inline]
    pub fn in_outage(&self) -> bool {
        self.outage_at > self.last_success()
    }

    /// In an outage, or recovering from one.
    pub fn is_in_doubt(&self) -> bool {
        !self.has_had_ten_successes_since(self.outage_at)
    }

    pub fn outage(&self) -> std::ops::Range<Time> {
        self.outage_from..self.outage_at
    }

    pub fn heard_at(&self) -> Time {
        self.heard_at
    }

    pub fn last_failure(&self) -> Time {
        self.failed_at.max(self.outage_at)
    }

    /// Returns whether that ends an outage.
    #[inline]
    pub fn succeeded(&mut self, at: Time) -> bool {
        self.heard_at = at;
        self.succeeded_elsewhere(at)
    }

    #[inline]
    pub fn succeeded_elsewhere(&mut self, at: Time) -> bool {
        let was_in_outage = self.in_outage();
        if at > self.last_success() {
            self.successes[usize::from(self.oldest_success)] = at;
            self.oldest_success = (self.oldest_success + 1) % SUCCESSES_FOR_A_RECOVERY as u8;
        }
        was_in_outage && !self.in_outage()
    }

    /// Returns whether it failed in an outage. A requeue is judged after its grace, so later successes may be known.
    pub fn failed(&mut self, failure: Failed, may_count: bool) -> bool {
        let at = failure.at;
        self.heard_at = self.heard_at.max(at);
        if self.has_had_ten_successes_since(at) || self.has_success_between(at, self.last_failure()) {
            return false;
        }
        if self.outage_at == Time::EPOCH || self.has_success_between(self.outage_at, at) {
            if self.has_success_between(self.failed_at, at) {
                self.failed_count = 0;
            }
            self.failed_at = self.failed_at.max(at);
            if !(may_count && self.is_news(failure) && self.count(failure)) {
                return false;
            }
            self.outage_from = at;
        }
        self.outage_at = self.outage_at.max(at);
        if failure.attempts > 1 {
            self.probed_at = self.probed_at.max(at);
        }
        true
    }

    /// A message that has failed while others succeeded says nothing more about them.
    fn is_news(&self, Failed { first_failed_at, attempts, has_waited, came_round, .. }: Failed) -> bool {
        attempts == 1
            || (has_waited && !self.has_had_ten_successes_since(first_failed_at))
            || (came_round && self.last_success() < first_failed_at)
    }

    /// Returns whether it is the third. A message is known by its first failure, and by a count that has risen.
    fn count(&mut self, failure: Failed) -> bool {
        let (count, message) =
            (usize::from(self.failed_count), (failure.first_failed_at.as_millis(), failure.attempts));
        match self.failed[..count].iter().position(|known| known.0 == message.0 && known.1 < message.1) {
            Some(same) => self.failed[same] = message,
            None if count < FAILURES_FOR_AN_OUTAGE => {
                (self.failed[count], self.failed_count) = (message, count as u8 + 1)
            }
            None => {}
        }
        usize::from(self.failed_count) == FAILURES_FOR_AN_OUTAGE
    }

    /// A copy says that there was an outage at that time. It goes on unless a success has come since.
    pub fn was_in_outage(&mut self, at: Time, first_failed_at: Time, was_probe: bool) {
        if at > self.last_success() {
            let from = first_failed_at.max(self.last_success());
            self.outage_from = if self.in_outage() { self.outage_from.min(from) } else { from };
        }
        self.outage_at = self.outage_at.max(at);
        if was_probe {
            self.probed_at = self.probed_at.max(at);
        }
    }

    /// An outage that no success has ended counts from now.
    pub fn restart(&mut self, now: Time) {
        if self.in_outage() {
            self.outage_from = now;
        }
    }

    pub fn probe_soon(&mut self) {
        self.is_probe_due = self.in_outage();
    }

    pub fn probed(&mut self, now: Time) {
        (self.probed_at, self.is_probe_due) = (now, false);
    }

    pub fn probed_at(&self) -> Time {
        self.probed_at
    }

    /// The gap doubles, but only as far as it takes to make `spare` attempts last `until` then. It grows faster where
    /// doubling would run out of them.
    pub fn next_probe_at(&self, spare: f64, until: Time, shortest_gap: Duration) -> Time {
        if self.is_probe_due {
            return self.probed_at + shortest_gap;
        }
        let last = self.probed_at.max(self.outage_from);
        let (age, left) = ((last - self.outage_from).max(shortest_gap).as_secs_f64(), (until - last).as_secs_f64());
        let growth = (1.0 + left / age).powf(1.0 / spare).max(2.0);
        let gap = (age * (growth - 1.0)).min(left / spare);
        last + Duration::try_from_secs_f64(gap).unwrap_or_default().max(shortest_gap)
    }

    /// While recovering they go one at a time, so that a stray success costs few messages.
    pub fn next_last_attempt_at(&self, time_to_fail: Duration) -> Time {
        let time_to_fail = if self.heard_at > self.probed_at { Duration::ZERO } else { time_to_fail };
        if self.last_success() > self.probed_at {
            Time::EPOCH
        } else {
            self.probed_at + time_to_fail.max(OUTCOME_TIMEOUT)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Time = Time::from_millis(3_600_000);

    fn at(millis: u64) -> Time {
        Time::from_millis(millis)
    }

    fn first(millis: u64) -> Failed {
        Failed { at: at(millis), first_failed_at: at(millis), attempts: 1, has_waited: false, came_round: false }
    }

    fn again(first_millis: u64, attempts: u32, millis: u64) -> Failed {
        Failed { at: at(millis), attempts, has_waited: true, ..first(first_millis) }
    }

    #[test]
    fn three_first_failures_in_a_row_begin_an_outage_and_a_success_ends_it() {
        let mut evidence = Evidence::default();
        assert_eq!([1, 2].map(|millis| evidence.failed(first(millis), true)), [false; 2]);
        evidence.succeeded(at(3));
        assert_eq!([4, 4, 6, 7].map(|millis| evidence.failed(first(millis), true)), [false, false, true, true]);
        assert!(evidence.in_outage() && evidence.succeeded(at(8)) && !evidence.in_outage() && evidence.is_in_doubt());
    }

    #[test]
    fn one_message_is_no_outage_however_often_it_fails() {
        let mut evidence = Evidence::default();
        assert!((1..10).all(|attempts| !evidence.failed(again(1, attempts, attempts.into()), true)));
    }

    #[test]
    fn those_that_waited_count_again_until_ten_have_succeeded() {
        for (successes, is_outage) in [(9, true), (10, false)] {
            let mut evidence = Evidence::default();
            (0..successes).for_each(|index| _ = evidence.succeeded(at(10 + index)));
            (1..=3).for_each(|message| _ = evidence.failed(again(message, 2, 100 + message), true));
            assert_eq!(evidence.in_outage(), is_outage);
        }
    }

    #[test]
    fn failures_that_are_judged_after_a_later_success_are_marked_but_begin_nothing() {
        let mut evidence = Evidence::default();
        evidence.succeeded(at(10));
        assert_eq!([1, 2, 3].map(|millis| evidence.failed(first(millis), true)), [false, false, true]);
        assert!(!evidence.in_outage() && !evidence.failed(first(11), true));
    }

    #[test]
    fn a_mark_holds_until_a_later_success() {
        let mut evidence = Evidence::default();
        evidence.succeeded(at(10));
        evidence.was_in_outage(at(9), at(1), false);
        assert!(!evidence.in_outage());
        evidence.was_in_outage(at(11), at(1), false);
        assert!(evidence.in_outage() && evidence.succeeded_elsewhere(at(12)));
    }

    /// When each of `spare` probes goes, in seconds.
    fn probes(spare: u32) -> Vec<f64> {
        let mut evidence = Evidence::default();
        evidence.was_in_outage(at(1), at(1), false);
        let probe = |spare: u32| {
            let at = evidence.next_probe_at(spare.into(), HOUR, Duration::from_millis(200));
            evidence.probed(at);
            (at - Time::EPOCH).as_secs_f64()
        };
        (1..=spare).rev().map(probe).collect()
    }

    #[test]
    fn probes_begin_quickly_and_last_until_the_end() {
        for spare in [3, 9, 30, 3000] {
            let times = probes(spare);
            assert!(times[0] < 6.0 && times[times.len() - 1] > 3590.0, "{spare}: {times:?}");
        }
        assert!(probes(30).windows(2).all(|pair| pair[1] <= pair[0] * 2.01));
        assert!(probes(30_000).windows(2).all(|pair| (pair[1] - pair[0] - 0.2).abs() < 0.001));
    }
}
