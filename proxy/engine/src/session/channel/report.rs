//! The metrics of each outcome. Under `observe`, also what damper would have done, for a team that is choosing its cap.

use damper_policy::{Counted, Mode, Reason, Time};

use crate::session::delivered_message::DeliveredMessage;
use crate::session::delivery::Delivery;
use crate::session::info::ConnectionInfo;
use crate::shared::{Offender, Queue, message_id};

#[inline]
pub fn outcome(counted: Counted, delivery: &Delivery, queue: &Queue, info: &ConnectionInfo, now: Time) {
    if matches!(counted, Counted::Success | Counted::EmptyAck) {
        queue.count_ack();
    }
    if counted != Counted::Success || delivery.attempt.failures() > 0 {
        rare_outcome(counted, delivery, queue, info, now);
    }
}

#[cold]
fn rare_outcome(counted: Counted, delivery: &Delivery, queue: &Queue, info: &ConnectionInfo, now: Time) {
    let (metrics, failures) = (queue.metrics(), delivery.attempt.failures());
    let reject = |kind| metrics.counter_with("damper_rejects_total", "kind", kind).increment(1);
    match counted {
        Counted::Nothing | Counted::Suspect | Counted::EmptyAck => return,
        Counted::HandedBack => return reject("handed-back"),
        Counted::Discard => return reject("discard"),
        Counted::Success => metrics.record_attempts(failures.saturating_add(1)),
        Counted::Failure(reason) => reject(reason.failure_name()),
    }
    let cap = queue.retries().cap(delivery.attempt.facts());
    if queue.mode() != Mode::Observe || failures < cap {
        return;
    }
    let reason = delivery.attempt.last_failure().map_or(Reason::DeadLetterLoop, |failure| failure.reason).name();
    let (counter, attempts, fate) = match counted {
        Counted::Success => {
            (metrics.counter("damper_successes_past_cap_total"), failures.saturating_add(1), "succeeded after the cap")
        }
        _ if failures == cap => {
            (metrics.counter_with("damper_would_park_total", "reason", reason), failures, "would be parked")
        }
        _ => (metrics.counter("damper_failures_past_cap_total"), failures, "would be parked"),
    };
    counter.increment(1);
    // A loop that nothing stops is reported at the cap, and then at each doubling.
    let is_news = failures < attempts || attempts == cap || attempts.is_power_of_two();
    let message = delivery.body().map(|body| &body.message);
    let offender = Offender {
        at: now,
        vhost: queue.vhost.clone(),
        queue: queue.name.clone(),
        id: message.map(|message| message_id(&message.header())).unwrap_or_default(),
        routing_key: String::from_utf8_lossy(message.map_or(b"", |message| message.delivery().routing_key))
            .into_owned(),
        attempts,
        reason,
        path: message.map(|message| DeliveredMessage::new(message, queue, info).path()).unwrap_or_default(),
        fate,
        diagnosis: None,
        body_hash: Some(delivery.fingerprint_of_body()),
    };
    info.shared.name_offender(offender, is_news);
}
