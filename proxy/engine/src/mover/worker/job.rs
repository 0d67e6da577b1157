//! A message that a worker is to copy, and where its original is.

use std::sync::{Arc, Weak};

use damper_broker::stored::{DELIVERY_COUNT, Envelope, Route};
use damper_codec::Message;
use damper_policy::{Diagnosis, Mode, Time, WaitingRetry};

use crate::mover::request::{SessionId, Ticket};
use crate::shared::{Body, Offender, Queue, SetAside, Shared, message_id};

#[derive(Clone)]
pub enum Origin {
    /// The session awaits the copy for as long as the last part can be upgraded.
    Session(SessionId, Ticket, Weak<()>),
    /// Unacked on the worker's channel under this tag.
    Window(u64, #[expect(dead_code, reason = "it counts by existing")] SetAside),
    /// A parked message that gets its automatic round.
    Replay(u64),
    /// A parked message that stays, as a fresh copy.
    Renewal(u64),
}

pub struct Job {
    pub origin: Origin,
    pub queue: Arc<Queue>,
    pub body: Arc<Body>,
    pub envelope: Envelope,
    pub tries: u32,
}

/// What has come of a job. Whoever has its original must be told.
#[must_use]
pub enum JobResult {
    /// The copy is confirmed and not returned, so the original can go.
    Stored(Job, Route),
    Repeat(Job),
    /// A retry from the window found the app's queue full.
    Refused(Job),
    /// The original stays.
    GiveUp(Job),
}

impl Job {
    /// Of an original that is unacked on the worker's channel.
    pub fn tag(&self) -> Option<u64> {
        match self.origin {
            Origin::Session(..) => None,
            Origin::Window(tag, _) | Origin::Replay(tag) | Origin::Renewal(tag) => Some(tag),
        }
    }

    pub fn to_retry(&self) -> WaitingRetry {
        let Self { queue, envelope, .. } = self;
        // After a failed move it waits anew. Neither a hurry nor its expiry may cut that short, or it would spin.
        let (has_failed_to_move, expires_at) = (self.has_failed_to_move(), envelope.expires_at());
        WaitingRetry {
            serial: self.tag().unwrap_or(0),
            facts: queue.facts(&queue.head_of(&self.body.message), &queue.retries()),
            failures: envelope.attempts,
            first_failed_at: envelope.first_failed_at,
            waits_since: if has_failed_to_move { Time::NEVER } else { envelope.last_failed_at },
            was_made_due: envelope.is_hurried && !has_failed_to_move,
            due_at: envelope.due_at,
            expires_at: if has_failed_to_move { expires_at.max(envelope.due_at) } else { expires_at },
            outage: envelope.outage,
            handling: envelope.handling,
        }
    }

    /// One failure does not count: it is often a binding that is mended at once.
    pub fn has_failed_to_move(&self) -> bool {
        self.tries > 1
    }

    pub fn is_from_session(&self) -> bool {
        matches!(self.origin, Origin::Session(..))
    }

    pub fn is_renewal(&self) -> bool {
        matches!(self.origin, Origin::Renewal(_))
    }

    pub fn is_to_park(&self) -> bool {
        self.envelope.diagnosis.is_some() && !self.is_from_failed_queue()
    }

    pub fn is_from_failed_queue(&self) -> bool {
        matches!(self.origin, Origin::Replay(_) | Origin::Renewal(_))
    }

    /// Not if its original has gone back to the broker, or its queue has turned out to be another's failed queue, or
    /// one whose retries must be held.
    pub fn is_wanted(&self) -> bool {
        let Origin::Session(.., awaited) = &self.origin else { return true };
        awaited.strong_count() > 0
            && if self.is_to_park() { !self.queue.is_off() } else { self.queue.mode() == Mode::Wait }
    }

    /// Counts and logs a copy that the broker has stored.
    pub fn record_stored(&self, route: Route, shared: &Shared, now: Time) {
        let metrics = self.queue.metrics();
        match (route, &self.origin) {
            (_, Origin::Replay(_)) => metrics.counter("damper_auto_replayed_total").increment(1),
            (_, Origin::Renewal(_)) | (Route::Wait, _) => {}
            (Route::Back, _) => metrics.counter("damper_retries_total").increment(1),
            (Route::Failed, _) => self.record_parked(shared, now),
        }
        // The depths are polled; these keep them close in between.
        let mut depths = self.queue.depths();
        let adjust = |depth: &mut Option<u64>, enters: bool, leaves: bool| {
            *depth = depth.map(|depth| (depth + u64::from(enters)).saturating_sub(leaves.into()));
        };
        adjust(&mut depths.waiting, route == Route::Wait, matches!(self.origin, Origin::Window(..)));
        adjust(&mut depths.parked, route == Route::Failed, self.is_from_failed_queue());
    }

    fn record_parked(&self, shared: &Shared, at: Time) {
        let (envelope, metrics) = (&self.envelope, self.queue.metrics());
        let (attempts, reason) = (envelope.attempts, envelope.reason.name());
        metrics.counter_with("damper_parked_total", "reason", reason).increment(1);
        metrics.record_attempts(attempts);
        let (vhost, queue, id) =
            (self.queue.vhost.clone(), self.queue.name.clone(), message_id(&self.body.message.header()));
        let routing_key = String::from_utf8_lossy(&envelope.routing_key).into_owned();
        let diagnosis = envelope.diagnosis.map(Diagnosis::name);
        if let Some(suppressed) = shared.message_lines.admit(at) {
            tracing::warn!(vhost, queue, id, routing_key, attempts, reason, diagnosis, suppressed, "parked a message");
        }
        let (path, fate, body_hash) = (String::new(), "parked", None);
        shared.journal.record_offender(Offender {
            at,
            vhost,
            queue,
            id,
            routing_key,
            attempts,
            reason,
            path,
            fate,
            diagnosis,
            body_hash,
        });
    }
}

/// A quorum queue has had it back before. A policy's delivery limit may be as low as 1, and AMQP does not show it, so
/// handing it back again could delete it.
pub fn was_requeued_before(message: &Message) -> bool {
    message.delivery().redelivered && message.header().headers().unsigned(DELIVERY_COUNT) > Some(0)
}
