//! Whether a publisher waits for its confirms. Only one that does can pass a refusal on.
//!
//! No frame says so. It shows in what the publisher does while it has no answer, so a publish that is due for a
//! refusal first gets some time.

use std::time::Duration;

use crate::Time;

/// A busy thread publishes again within `shed.after` divided by this. An unrelated publish seldom falls into so short a time.
const PROMPT_SHARE: u32 = 10;
/// A publisher that does not wait passes for a caller about one time in three. This many times in a row happens to one
/// in thousands.
const REFUSALS_TO_BE_SURE: u32 = 8;

/// What one channel's publisher has shown.
#[derive(Default)]
pub struct Habit {
    does_not_wait: bool,
    refused_at: Option<Time>,
    refusals: u32,
}

impl Habit {
    /// It has used the channel while a publish had no answer. That counts for good, since its next publish may be a
    /// lone one, which would show nothing.
    pub fn went_on_without_answer(&mut self) {
        self.does_not_wait = true;
    }

    #[inline]
    pub fn does_not_wait(&self) -> bool {
        self.does_not_wait
    }

    pub fn refused(&mut self, now: Time) {
        self.refused_at = Some(now);
        self.refusals = self.refusals.saturating_add(1);
    }

    /// How long a publish is kept before it is refused, in case another follows it.
    ///
    /// That is `after` at first. Then it is twice the pause since the last refusal. That costs a busy thread little,
    /// and a publisher that keeps a pace of its own is soon seen to go on.
    pub fn time_to_show(&self, now: Time, after: Duration) -> Duration {
        let Some(refused_at) = self.refused_at else { return after };
        let pause = now - refused_at;
        if self.refusals >= REFUSALS_TO_BE_SURE && pause <= after / PROMPT_SHARE {
            return Duration::ZERO;
        }
        pause.saturating_mul(2).min(after)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AFTER: Duration = Duration::from_secs(1);

    fn at(millis: u64) -> Time {
        Time::from_millis(100_000 + millis)
    }

    #[test]
    fn a_publish_is_kept_for_longer_after_a_longer_pause() {
        let mut habit = Habit::default();
        assert_eq!(habit.time_to_show(at(0), AFTER), AFTER);
        habit.refused(at(1000));
        let millis = [1000, 1005, 1300, 9000].map(|now| habit.time_to_show(at(now), AFTER).as_millis());
        assert_eq!(millis, [0, 10, 600, 1000]);
        (0..REFUSALS_TO_BE_SURE).for_each(|_| habit.refused(at(1000)));
        let millis = [1005, 1300].map(|now| habit.time_to_show(at(now), AFTER).as_millis());
        assert_eq!(millis, [0, 600]);
    }
}
