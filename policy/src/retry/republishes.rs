//! Which acks are no successes, because the app has published the message again.
//!
//! The publish may come before its ack or long after it, and on any connection. So they are not paired: each republish
//! cancels the next ack of its kind. However the two are ordered, a loop then has no successes.
//!
//! An app that acks first and publishes afterwards has each ack cancelled by the round before. When it at last
//! succeeds, that ack is cancelled too, and no republish follows. So such an ack is only in doubt, and becomes a
//! success if nothing is republished for a while.

use std::collections::BTreeMap;
use std::time::Duration;

use super::facts::Kind;
use crate::Time;

/// This bounds the memory where routing keys are all different. Acks of further kinds count as successes.
const MAX_KINDS: usize = 64;
/// This is more than an app runs at once. Without a bound, acks that went to another sidecar would pile up here.
const MOST_OWED_ACKS: u32 = 256;
/// This is longer than a framework's countdown, after which the message would have come back.
const OWED_FOR: Duration = Duration::from_secs(3600);
/// An ack this soon after a republish is that message's own, and is in no doubt.
const OWN_ACK_WITHIN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Republishes(BTreeMap<Kind, Owed>);

#[derive(Default)]
struct Owed {
    /// How many of the next acks are cancelled.
    acks: u32,
    republished_at: Time,
    /// When an ack was cancelled that is a success after all, if no republish follows it.
    doubtful_ack_at: Option<Time>,
}

impl Owed {
    fn has_proved_success(&self, patience: Duration, now: Time) -> bool {
        self.doubtful_ack_at.is_some_and(|at| now - at >= patience)
    }

    fn is_open(&self, now: Time) -> bool {
        let expects_ack = self.acks > 0 && now - self.republished_at < OWED_FOR;
        expects_ack || self.doubtful_ack_at.is_some()
    }
}

impl Republishes {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn republished(&mut self, kind: Kind, now: Time) {
        if self.0.len() >= MAX_KINDS && !self.0.contains_key(&kind) {
            return;
        }
        let owed = self.0.entry(kind).or_default();
        owed.acks = (owed.acks + 1).min(MOST_OWED_ACKS);
        owed.republished_at = now;
        owed.doubtful_ack_at = None;
    }

    /// The app has acked a message. Returns whether a republish cancels that, which uses the republish up.
    #[cold]
    pub fn cancels_ack(&mut self, kind: Kind, now: Time) -> bool {
        let Some(owed) = self.0.get_mut(&kind) else { return false };
        if owed.acks == 0 {
            return false;
        }
        owed.acks -= 1;
        if now - owed.republished_at > OWN_ACK_WITHIN {
            owed.doubtful_ack_at.get_or_insert(now);
        }
        true
    }

    /// Returns the kinds that have had a doubtful ack, and no republish for `patience` after it.
    pub fn take_successes(&mut self, patience: Duration, now: Time) -> Vec<Kind> {
        let mut successes = Vec::new();
        self.0.retain(|kind, owed| {
            if owed.has_proved_success(patience, now) {
                successes.push(*kind);
                return false;
            }
            owed.is_open(now)
        });
        successes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step takes two seconds: `a` is an ack, `p` a republish and `.` nothing.
    fn successes(steps: &str) -> usize {
        let mut republishes = Republishes::default();
        let kind = Kind::new(1);
        let mut successes = 0;
        for (number, step) in (1..).zip(steps.split(' ')) {
            let now = Time::from_millis(number * 2000);
            for act in step.chars() {
                match act {
                    'a' => successes += usize::from(!republishes.cancels_ack(kind, now)),
                    'p' => republishes.republished(kind, now),
                    _ => {}
                }
            }
            successes += republishes.take_successes(Duration::from_secs(5), now).len();
        }
        successes
    }

    #[test]
    fn a_loop_has_no_successes_in_either_order_and_its_end_has_one() {
        assert_eq!(["pa . . . pa . . .", "pa . a"].map(successes), [0, 1]);
        // The first ack came before anything was known.
        assert_eq!(["a p . . . a p . . .", "a p a . . ."].map(successes), [1, 2]);
    }
}
