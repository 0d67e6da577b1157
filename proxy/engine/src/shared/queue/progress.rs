//! What the app holds of one queue's messages, and whether it gets on with them.
//!
//! Each channel reports what it holds from time to time, and says until when its report is good. So a channel that
//! closes has nothing to take back.

use std::rc::Rc;
use std::time::Duration;

use damper_policy::{Stall, Time};

/// A message that the app holds, and that is no scheduled task.
#[derive(Clone)]
pub struct Unsettled {
    pub since: Time,
    /// Empty where the message has none, or its body was not kept.
    pub id: String,
    pub routing_key: String,
    pub consumer: Rc<String>,
    /// Its channel reports it again by then.
    pub known_until: Time,
}

#[derive(Default)]
pub(super) struct Progress {
    stall: Stall,
    oldest_unsettled: Option<Unsettled>,
    /// Until then the app is known to hold a message, which may be a scheduled task.
    holds_until: Time,
}

impl Progress {
    pub fn note_holding(&mut self, until: Time) {
        self.holds_until = until;
    }

    pub fn is_holding(&self, now: Time) -> bool {
        now < self.holds_until
    }

    /// A channel has held its oldest message `since` then. It is described only if no channel has an older one.
    pub fn note_unsettled(&mut self, since: Time, describe: impl FnOnce() -> Unsettled, known_until: Time, now: Time) {
        if let Some(oldest) = &mut self.oldest_unsettled {
            let is_same_message = oldest.since == since;
            if is_same_message {
                oldest.known_until = known_until;
                return;
            }
            let is_still_oldest = oldest.since < since && now < oldest.known_until;
            if is_still_oldest {
                return;
            }
        }
        self.oldest_unsettled = Some(describe());
    }

    pub fn oldest_unsettled(&self, now: Time) -> Option<&Unsettled> {
        self.oldest_unsettled.as_ref().filter(|oldest| now < oldest.known_until)
    }

    pub fn counted_ready(&mut self, untouched_since: Option<Time>, now: Time) {
        self.stall.counted(untouched_since, now);
    }

    /// Returns whether the queue is stalled.
    pub fn review(&mut self, settled_at: Time, stalled_after: Duration, now: Time) -> bool {
        let held_since = self.oldest_unsettled(now).map(|oldest| oldest.since);
        self.stall.review(held_since, settled_at, stalled_after, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: u64) -> Time {
        Time::from_millis(second * 1000)
    }

    /// Each report is good for five seconds.
    fn report(progress: &mut Progress, since: Time, now: Time) {
        let known_until = now + Duration::from_secs(5);
        let describe =
            || Unsettled { since, id: String::new(), routing_key: String::new(), consumer: Rc::default(), known_until };
        progress.note_unsettled(since, describe, known_until, now);
    }

    #[test]
    fn the_oldest_message_is_shown_for_as_long_as_its_channel_reports_it() {
        let oldest = |progress: &Progress, now| progress.oldest_unsettled(now).map(|oldest| oldest.since);
        let mut progress = Progress::default();
        report(&mut progress, at(1), at(10));
        report(&mut progress, at(2), at(11));
        report(&mut progress, at(1), at(14));
        assert_eq!(oldest(&progress, at(18)), Some(at(1)));
        assert_eq!(oldest(&progress, at(19)), None);
        report(&mut progress, at(2), at(19));
        assert_eq!(oldest(&progress, at(19)), Some(at(2)));
    }
}
