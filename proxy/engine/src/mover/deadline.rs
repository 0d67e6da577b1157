//! How long the broker gets to answer a request on a side connection.

use std::time::Duration;

use damper_policy::{Time, patience_for};

/// Longer than a quorum queue needs to elect a leader, and short enough that an app's deliveries are not held for long.
const PATIENCE: Duration = Duration::from_secs(10);
/// The answer is sure to come after the alarm, and giving up costs a duplicate.
const PATIENCE_IN_AN_ALARM: Duration = Duration::from_secs(30);

/// How far the broker has got with what the connection sent. A request that stands in line is not late.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// When the newest request that has been answered was sent.
    through: Time,
    /// When the last answer came.
    at: Time,
}

impl Progress {
    pub fn answered(&mut self, deadline: &Deadline, now: Time) {
        self.through = self.through.max(deadline.sent_at);
        self.at = now;
    }

    /// An alarm has ended, so the broker's time starts again.
    pub fn resumed(&mut self, now: Time) {
        self.at = now;
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Deadline {
    sent_at: Time,
    runs_from: Time,
    bytes: u64,
}

impl Deadline {
    pub fn new(now: Time, bytes: u64) -> Self {
        Self { sent_at: now, runs_from: now, bytes }
    }

    pub fn sent_at(&self) -> Time {
        self.sent_at
    }

    /// Call at least once a second.
    pub fn has_passed(&mut self, progress: Progress, in_alarm: bool, now: Time) -> bool {
        self.follow(progress);
        let patience = if in_alarm { PATIENCE_IN_AN_ALARM } else { PATIENCE };
        now - self.runs_from >= patience_for(self.bytes, patience)
    }

    /// Each answer to an earlier request starts this one's time again. An answer to a later request does not.
    pub fn follow(&mut self, progress: Progress) {
        if progress.through <= self.sent_at {
            self.runs_from = self.runs_from.max(progress.at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_answers_to_earlier_requests_put_a_deadline_off() {
        let at = |seconds: u64| Time::from_millis(seconds * 1000);
        let passes_at = |other_sent_at| {
            let mut deadline = Deadline::new(at(10), 0);
            let mut progress = Progress::default();
            progress.answered(&Deadline::new(at(other_sent_at), 0), at(15));
            (15..60).find(|second| deadline.has_passed(progress, false, at(*second)))
        };
        assert_eq!([passes_at(9), passes_at(11)], [Some(25), Some(20)]);
    }
}
