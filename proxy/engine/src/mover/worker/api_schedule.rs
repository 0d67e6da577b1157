//! When a worker asks the management API about its queue.

use std::time::Duration;

use damper_policy::Time;

const WHILE_FAILING: Duration = Duration::from_secs(60);
/// A queue that only has parked messages is asked about in case a policy would expire them.
const WHILE_PARKED: Duration = Duration::from_secs(600);
/// A retry could push a message out of a queue whose policy is not known yet, so retries wait for the first answer. A
/// slow API delays them by no more than this.
const RETRIES_WAIT_FOR: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default)]
pub enum ApiSchedule {
    #[default]
    NotAsked,
    Asking {
        since: Time,
        is_first: bool,
    },
    Answered {
        at: Time,
    },
    Failed {
        at: Time,
        again_at: Time,
    },
}

impl ApiSchedule {
    /// Returns whether to ask now. A queue with neither failures nor parked messages is never asked about.
    pub fn begin_if_due(&mut self, is_failing: bool, has_parked: bool, now: Time) -> bool {
        let every = if is_failing { WHILE_FAILING } else { WHILE_PARKED };
        let due_at = match *self {
            Self::NotAsked => Time::EPOCH,
            Self::Asking { .. } => Time::NEVER,
            Self::Answered { at } => at + every,
            Self::Failed { at, again_at } => again_at.min(at + every),
        };
        let is_due = (is_failing || has_parked) && now >= due_at;
        if is_due {
            *self = Self::Asking { since: now, is_first: matches!(self, Self::NotAsked) };
        }
        is_due
    }

    pub fn retries_wait_until(&self) -> Time {
        match *self {
            Self::Asking { since, is_first: true } => since + RETRIES_WAIT_FOR,
            _ => Time::EPOCH,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mover::fixtures::at;

    #[test]
    fn a_healthy_queue_is_not_asked_about_and_only_the_first_question_delays_retries() {
        let mut schedule = ApiSchedule::default();
        assert!(!schedule.begin_if_due(false, false, at(0)));
        assert!(schedule.begin_if_due(true, false, at(0)) && schedule.retries_wait_until() == at(2));
        schedule = ApiSchedule::Answered { at: at(0) };
        assert_eq!([59, 60].map(|second| schedule.begin_if_due(true, false, at(second))), [false, true]);
        assert_eq!(schedule.retries_wait_until(), Time::EPOCH);
    }

    #[test]
    fn a_question_that_failed_is_soon_asked_again_for_the_sake_of_parked_messages() {
        let mut schedule = ApiSchedule::Failed { at: at(0), again_at: at(1) };
        assert!(schedule.begin_if_due(false, true, at(1)));
    }
}
