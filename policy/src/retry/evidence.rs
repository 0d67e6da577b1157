//! Whether one kind of message, or one whole queue, is in an outage, and when to try it again.
//!
//! ```text
//! working ── three messages fail ─▶ in an outage ── a success ─▶ recovering ── ten successes ─▶ working
//!                                        ▲──────────── three messages fail ──────────┘
//! ```
//!
//! The three must be different messages, with no success between them. So if A, B and C fail in a row, an outage
//! begins. If A fails five times, or if something succeeds between B and C, none does.
//!
//! The state is not stored, but follows from times: there is an outage while the last failure in it is later than the
//! last success. That is because news comes out of order. A requeue is judged only after its grace, and a copy from the
//! wait queue tells what another sidecar saw a while ago.

use std::ops::Range;
use std::time::Duration;

use crate::Time;

/// Two bad messages in a row are common. More than three would let an outage spend more last attempts before it shows.
const FAILURES_FOR_AN_OUTAGE: usize = 3;
/// A dependency that is down may still let a few calls through, but hardly this many.
const SUCCESSES_FOR_A_RECOVERY: usize = 10;
/// While recovering, a last attempt waits at least this long for the outcome of the retry before it. That is time for
/// a retry to pass through the broker and a quick app.
const SHORTEST_WAIT_FOR_OUTCOME: Duration = Duration::from_secs(1);
/// An outage's age at least doubles from one probe to the next, so that a long one costs few of them.
const LEAST_PROBE_GROWTH: f64 = 2.0;

/// One failed delivery.
#[derive(Clone, Copy)]
pub struct Failed {
    pub at: Time,
    pub first_failed_at: Time,
    /// The message's failed deliveries, with this one.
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
    successes: RecentSuccesses,
    run: FailureRun,
    /// When the last outage began.
    outage_began_at: Time,
    /// When it was last known to go on.
    outage_seen_at: Time,
    probed_at: Time,
    /// Something else has recovered, so the next probe need not wait.
    is_probe_due: bool,
    /// The last outcome that this sidecar saw itself.
    heard_at: Time,
}

impl Evidence {
    pub fn last_success(&self) -> Time {
        self.successes.newest()
    }

    pub fn last_failure(&self) -> Time {
        self.run.last_at.max(self.outage_seen_at)
    }

    #[inline]
    pub fn in_outage(&self) -> bool {
        self.outage_seen_at > self.last_success()
    }

    /// Whether it is in an outage, or recovering from one.
    pub fn is_in_doubt(&self) -> bool {
        !self.successes.show_recovery_since(self.outage_seen_at)
    }

    /// From the beginning of the last outage until it was last known to go on.
    pub fn outage(&self) -> Range<Time> {
        self.outage_began_at..self.outage_seen_at
    }

    pub fn heard_at(&self) -> Time {
        self.heard_at
    }

    /// Returns whether that ends an outage.
    #[inline]
    pub fn succeeded(&mut self, at: Time) -> bool {
        self.heard_at = at;
        self.succeeded_elsewhere(at)
    }

    /// A copy tells of a success that another sidecar saw. Returns whether that ends an outage.
    #[inline]
    pub fn succeeded_elsewhere(&mut self, at: Time) -> bool {
        let was_in_outage = self.in_outage();
        self.successes.add(at);
        was_in_outage && !self.in_outage()
    }

    /// Returns whether the message failed in an outage, which it may have begun.
    pub fn failed(&mut self, failure: Failed, may_begin_outage: bool) -> bool {
        let at = failure.at;
        self.heard_at = self.heard_at.max(at);
        if self.is_outdated(at) {
            return false;
        }
        if !self.had_outage_at(at) {
            if self.successes.any_between(self.run.last_at, at) {
                self.run.clear();
            }
            self.run.last_at = self.run.last_at.max(at);
            if !may_begin_outage || !self.speaks_for_others(failure) {
                return false;
            }
            self.run.add(failure);
            if !self.run.shows_outage() {
                return false;
            }
            self.outage_began_at = at;
        }
        self.outage_seen_at = self.outage_seen_at.max(at);
        let was_probe = failure.attempts > 1;
        if was_probe {
            self.probed_at = self.probed_at.max(at);
        }
        true
    }

    /// Whether a failure is reported too late to matter: a recovery has followed it, or a success and newer failures.
    fn is_outdated(&self, failed_at: Time) -> bool {
        self.successes.show_recovery_since(failed_at) || self.successes.any_between(failed_at, self.last_failure())
    }

    /// Whether an outage had been seen, and no success had ended it by that time.
    fn had_outage_at(&self, time: Time) -> bool {
        self.outage_seen_at != Time::EPOCH && !self.successes.any_between(self.outage_seen_at, time)
    }

    /// A message that has failed while others succeeded is likely to be poison, and says nothing more about them.
    fn speaks_for_others(&self, failure: Failed) -> bool {
        let is_first_failure = failure.attempts == 1;
        let awaits_recovery = failure.has_waited && !self.successes.show_recovery_since(failure.first_failed_at);
        let has_looped_in_outage = failure.came_round && self.last_success() < failure.first_failed_at;
        is_first_failure || awaits_recovery || has_looped_in_outage
    }

    /// A copy says that there was an outage at that time. It goes on unless a success has come since.
    pub fn was_in_outage(&mut self, at: Time, first_failed_at: Time, was_probe: bool) {
        if at > self.last_success() {
            let began_at = first_failed_at.max(self.last_success());
            self.outage_began_at = if self.in_outage() { self.outage_began_at.min(began_at) } else { began_at };
        }
        self.outage_seen_at = self.outage_seen_at.max(at);
        if was_probe {
            self.probed_at = self.probed_at.max(at);
        }
    }

    /// An outage that no success has ended counts from now.
    pub fn restart(&mut self, now: Time) {
        if self.in_outage() {
            self.outage_began_at = now;
        }
    }

    pub fn probe_soon(&mut self) {
        self.is_probe_due = self.in_outage();
    }

    pub fn probed(&mut self, now: Time) {
        self.probed_at = now;
        self.is_probe_due = false;
    }

    pub fn probed_at(&self) -> Time {
        self.probed_at
    }

    /// Each probe spends one of the `spare_attempts` that the waiting messages have, and those must last `until` then.
    ///
    /// With 30 attempts for an hour, probes go after 0.2, 0.4, 0.8 s and so on, until the gap is long enough for the
    /// rest to cover the hour evenly. With 3 attempts the gap must grow faster, and they go after about 5 s, 2 minutes
    /// and an hour. With 30,000 the gap stays at the shortest.
    pub fn next_probe_at(&self, spare_attempts: f64, until: Time, shortest_gap: Duration) -> Time {
        if self.is_probe_due {
            return self.probed_at + shortest_gap;
        }
        let last_probe_at = self.probed_at.max(self.outage_began_at);
        let age = (last_probe_at - self.outage_began_at).max(shortest_gap).as_secs_f64();
        let time_left = (until - last_probe_at).as_secs_f64();

        let growth_in_all = 1.0 + time_left / age;
        let growth_by_probe = growth_in_all.powf(1.0 / spare_attempts).max(LEAST_PROBE_GROWTH);
        let growing_gap = age * (growth_by_probe - 1.0);
        let even_gap = time_left / spare_attempts;

        let gap = Duration::try_from_secs_f64(growing_gap.min(even_gap)).unwrap_or_default();
        last_probe_at + gap.max(shortest_gap)
    }

    /// While recovering, last attempts go one at a time, so that a stray success costs few messages.
    pub fn next_last_attempt_at(&self, time_to_fail: Duration) -> Time {
        let has_succeeded_since_probe = self.last_success() > self.probed_at;
        if has_succeeded_since_probe {
            return Time::EPOCH;
        }
        let has_failed_since_probe = self.heard_at > self.probed_at;
        if has_failed_since_probe {
            return self.probed_at + SHORTEST_WAIT_FOR_OUTCOME;
        }
        self.probed_at + time_to_fail.max(SHORTEST_WAIT_FOR_OUTCOME)
    }
}

/// The times of the last ten successes, as a ring. An empty place holds `Time::EPOCH`.
#[derive(Default)]
struct RecentSuccesses {
    times: [Time; SUCCESSES_FOR_A_RECOVERY],
    oldest_index: usize,
}

impl RecentSuccesses {
    #[inline]
    fn newest(&self) -> Time {
        let newest_index = self.oldest_index.checked_sub(1).unwrap_or(SUCCESSES_FOR_A_RECOVERY - 1);
        self.times[newest_index]
    }

    /// A success that is older than the newest is dropped, which keeps the ring in order.
    #[inline]
    fn add(&mut self, at: Time) {
        if at > self.newest() {
            self.times[self.oldest_index] = at;
            self.oldest_index = (self.oldest_index + 1) % SUCCESSES_FOR_A_RECOVERY;
        }
    }

    /// Whether all ten have come since then.
    fn show_recovery_since(&self, time: Time) -> bool {
        self.times[self.oldest_index] >= time
    }

    fn any_between(&self, from: Time, to: Time) -> bool {
        self.times.iter().any(|success| (from..to).contains(success))
    }
}

/// The different messages that have failed with no success between them.
#[derive(Default)]
struct FailureRun {
    messages: [FailedMessage; FAILURES_FOR_AN_OUTAGE],
    len: usize,
    /// The last failure outside an outage, even if it did not count toward the run.
    last_at: Time,
}

/// Messages need have no id, so one is known by the time of its first failure, which its copy keeps to the millisecond.
#[derive(Clone, Copy, Default)]
struct FailedMessage {
    first_failed_millis: u64,
    attempts: u32,
}

impl FailedMessage {
    /// Two messages can first fail in the same millisecond, but only the same one comes back with a higher count.
    fn is_retry_of(self, earlier: Self) -> bool {
        self.first_failed_millis == earlier.first_failed_millis && self.attempts > earlier.attempts
    }
}

impl FailureRun {
    fn add(&mut self, failure: Failed) {
        let message =
            FailedMessage { first_failed_millis: failure.first_failed_at.as_millis(), attempts: failure.attempts };
        if let Some(known) = self.messages[..self.len].iter_mut().find(|known| message.is_retry_of(**known)) {
            *known = message;
        } else if self.len < FAILURES_FOR_AN_OUTAGE {
            self.messages[self.len] = message;
            self.len += 1;
        }
    }

    fn clear(&mut self) {
        self.len = 0;
    }

    fn shows_outage(&self) -> bool {
        self.len == FAILURES_FOR_AN_OUTAGE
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
