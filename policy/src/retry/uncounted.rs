//! Failures that no sidecar could count when they happened, and that show only when the message comes back.

use std::time::Duration;

use crate::{History, Reason, Time};

/// What a message that has just arrived shows of its last attempt.
#[derive(Clone, Copy)]
pub enum Comeback {
    /// The app has published it again so many times, on a queue that caps republishes.
    Republished { times: u32, first_at: Option<Time> },
    /// It is a retry that the broker has delivered before. The fields tell of the failure for which it was copied.
    RedeliveredRetry { reason: Reason, passes: u8, failed_at: Time, handling: Duration },
}

impl Comeback {
    /// The failure that nobody has counted yet, if there is one. `history` is left with the failures before it.
    pub fn uncounted_failure(self, history: &mut History, now: Time) -> Option<Reason> {
        match self {
            Self::Republished { times, first_at } => {
                if times <= history.attempts {
                    return None;
                }
                history.attempts = times - 1;
                history.first_failed_at = first_at.map(|at| at.min(now));
                Some(Reason::RepublishLoop)
            }
            Self::RedeliveredRetry { reason, passes, failed_at, handling } => {
                // A tenth is allowed for, since no two runs take just the same time.
                let had_time_to_fail_again = now - failed_at >= handling / 10 * 9;
                (cannot_be_copied(reason, passes) && had_time_to_fail_again).then_some(reason)
            }
        }
    }
}

/// A consumer timeout and a `basic.recover` take the message away from its sidecar, which can then write no new count
/// into it. A loop of recovers is told from other requeues by the one recover that was let pass.
fn cannot_be_copied(reason: Reason, passes: u8) -> bool {
    let is_recover = reason == Reason::RequeueLoop && passes == 1;
    reason == Reason::TimeoutLoop || is_recover
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Time = Time::from_millis(100_000);

    #[test]
    fn a_republish_is_a_failure_only_if_it_raises_the_count() {
        let mut history = History { attempts: 1, ..History::default() };
        let republished = |times| Comeback::Republished { times, first_at: Some(Time::NEVER) };
        assert_eq!(republished(1).uncounted_failure(&mut history, NOW), None);
        assert_eq!(republished(3).uncounted_failure(&mut history, NOW), Some(Reason::RepublishLoop));
        assert_eq!(history.attempts, 2);
        assert_eq!(history.first_failed_at, Some(NOW));
    }

    #[test]
    fn a_redelivery_is_a_failure_only_in_a_loop_of_timeouts_or_recovers_and_after_as_long_again() {
        let failure = |reason, passes, handling_seconds| {
            let handling = Duration::from_secs(handling_seconds);
            let comeback = Comeback::RedeliveredRetry { reason, passes, failed_at: Time::EPOCH, handling };
            comeback.uncounted_failure(&mut History::default(), NOW)
        };
        assert_eq!(failure(Reason::TimeoutLoop, 0, 110), Some(Reason::TimeoutLoop));
        assert_eq!(failure(Reason::TimeoutLoop, 0, 120), None);
        assert_eq!(failure(Reason::RequeueLoop, 1, 1), Some(Reason::RequeueLoop));
        assert_eq!(failure(Reason::RequeueLoop, 0, 1), None);
        assert_eq!(failure(Reason::CrashLoop, 0, 1), None);
    }
}
