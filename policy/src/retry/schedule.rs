//! What a message that waits is waiting for: only its backoff, or the end of an outage too.

use super::backoff::cap;
use super::facts::Facts;
use super::history::WaitingRetry;
use super::outages::Outages;
use super::tracked::Scope;
use crate::{Mode, Retry, Time};

/// A view of one queue's engine, which answers questions and changes nothing.
#[derive(Clone, Copy)]
pub(crate) struct Schedule<'a> {
    pub(super) rules: &'a Retry,
    pub(super) outages: &'a Outages,
    /// When an operator last ran `damper retry`.
    pub(super) retry_ordered_at: Option<Time>,
}

impl Schedule<'_> {
    pub fn waits_for_outage(self, retry: &WaitingRetry) -> bool {
        self.awaited_outage(retry).is_some()
    }

    /// The outage that decides when this message is retried.
    pub(super) fn awaited_outage(self, retry: &WaitingRetry) -> Option<Scope> {
        if self.is_made_due(retry) {
            return None;
        }
        self.covering_outage(retry)
    }

    /// Whether an operator ran `damper retry` while this message waited.
    pub(super) fn is_made_due(self, retry: &WaitingRetry) -> bool {
        retry.was_made_due || self.retry_ordered_at.is_some_and(|ordered_at| ordered_at >= retry.waits_since)
    }

    /// The outage that this message waits for unless an operator makes it due.
    fn covering_outage(self, retry: &WaitingRetry) -> Option<Scope> {
        if !self.waits_out_outages(retry.facts) || self.is_left_to_framework(retry) {
            return None;
        }
        self.outages.scope_of(retry.facts.kind, retry.outage)
    }

    /// A message with a cap of one has no retry to wait with.
    pub(super) fn waits_out_outages(self, facts: Facts) -> bool {
        !self.rules.max_outage.is_zero() && cap(self.rules, facts) > 1
    }

    /// Its framework will act before damper's cap, and with no proxy it would have done so without waiting.
    fn is_left_to_framework(self, retry: &WaitingRetry) -> bool {
        let has_frameworks_cap = cap(self.rules, retry.facts) > self.rules.max_attempts;
        has_frameworks_cap && self.spare_attempts(retry) > 0
    }

    /// The attempts that it has left before its last. With a cap of five, one that has failed twice has two.
    pub(super) fn spare_attempts(self, retry: &WaitingRetry) -> u32 {
        let attempts_left = cap(self.rules, retry.facts).saturating_sub(retry.failures);
        attempts_left.saturating_sub(1)
    }

    /// When a message stops waiting for an outage to end.
    pub(super) fn gives_up_at(self, retry: &WaitingRetry, scope: Scope) -> Time {
        let mut counted_from = retry.first_failed_at;
        // Held messages may fill the prefetch, and each that took a place would stop the queue for as long again.
        if self.rules.mode == Mode::Hold
            && let Some(evidence) = self.outages.evidence(scope)
        {
            counted_from = counted_from.min(evidence.outage().start);
        }
        counted_from + self.rules.max_outage
    }

    /// The count with which a retry leaves. An operator who is wrong about the end of an outage must not spend a
    /// message's last attempt, so that one is free.
    pub(super) fn failures_at_release(self, retry: &WaitingRetry, now: Time) -> u32 {
        let is_last_attempt = self.spare_attempts(retry) == 0;
        let would_still_wait = self.covering_outage(retry).is_some_and(|scope| now < self.gives_up_at(retry, scope));
        if is_last_attempt && would_still_wait && self.is_made_due(retry) {
            return retry.failures.saturating_sub(1);
        }
        retry.failures
    }
}
