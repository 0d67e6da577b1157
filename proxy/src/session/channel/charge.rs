//! Counting a failure against its message and its queue.

use std::sync::Arc;

use damper_policy::{Mode, Reason, Time, Verdict, judge};

use super::observe;
use crate::session::delivery::Delivery;
use crate::session::link::Link;
use crate::shared::{Failure, Pending};

#[cold]
pub fn count_reject(delivery: &Delivery, kind: &'static str) {
    if let Some(queue) = delivery.queue() {
        queue.metrics().counter_with("damper_rejects_total", "kind", kind).increment(1);
    }
}

/// Counts an attempt that failed `at` that time, and decides what must come before the next.
#[cold]
pub fn charge(delivery: &mut Delivery, reason: Reason, error: Option<Arc<String>>, at: Time, link: &mut Link) {
    let Some(queue) = delivery.queue().cloned() else { return };
    let (rules, mode) = {
        let mut state = queue.state();
        state.health.failed(at);
        state.has_had_retries = true;
        (state.rules.clone(), state.mode())
    };
    let history = delivery.history.get_or_insert_default();
    history.attempts = history.attempts.saturating_add(1);
    history.first_failed_at.get_or_insert(at);
    history.suspicion.take_if(|_| reason != Reason::CrashLoop);
    history.failure = Some(Failure {
        at,
        reason,
        handling_millis: (at - delivery.at).as_millis().try_into().unwrap_or(u32::MAX),
        consumer: delivery.source.description.clone(),
        error,
    });
    history.pending = Some(match judge(&rules.retry, history.attempts, &mut link.random) {
        Verdict::RetryAfter(delay) => Pending::Retry { due_at: at + delay },
        Verdict::Park => Pending::Park { show_at: Time::NEVER },
    });
    let kind = match reason {
        Reason::RequeueLoop => "requeue",
        Reason::DeadLetterLoop => "dead-letter",
        Reason::CrashLoop => "crash",
    };
    count_reject(delivery, kind);
    if mode == Mode::Observe {
        observe::failed(delivery, reason, link);
    }
}
