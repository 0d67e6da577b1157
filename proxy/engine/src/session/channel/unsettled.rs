//! Tells each queue, now and then, of the oldest message that the app holds on this channel.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use damper_policy::{Time, Withheld};

use crate::session::delivery::Delivery;
use crate::session::timers::{Timer, Timers};
use crate::shared::{Queue, Unsettled, message_id};

/// A worker may hold very many scheduled tasks.
const MOST_TO_LOOK_AT: usize = 10_000;

#[derive(Default)]
pub struct UnsettledWatch {
    look_at: Option<Time>,
}

fn interval(queue: &Queue) -> Duration {
    (queue.rules().retry.stalled_after / 10).clamp(Duration::from_millis(100), Duration::from_secs(10))
}

impl UnsettledWatch {
    #[inline]
    pub fn begin(&mut self, delivery: &Delivery, timers: &mut Timers) {
        if self.look_at.is_none()
            && let Some(queue) = delivery.queue()
        {
            timers.set(Timer::Unsettled, *self.look_at.insert(timers.now() + interval(queue)));
        }
    }

    /// `in_hand` has the oldest first.
    pub fn tick<'a>(&mut self, in_hand: impl Iterator<Item = &'a Delivery>, timers: &mut Timers) {
        let now = timers.now();
        if self.look_at.take_if(|at| now >= *at).is_some() {
            let mut told = BTreeSet::new();
            for (delivery, queue) in in_hand.take(MOST_TO_LOOK_AT).filter_map(|it| Some((it, it.queue()?))) {
                if told.contains(&Arc::as_ptr(queue)) {
                    continue;
                }
                let interval = interval(queue);
                self.look_at = Some(self.look_at.unwrap_or(Time::NEVER).min(now + interval));
                let known_until = now + interval + Duration::from_secs(1);
                queue.note_holding(known_until);
                if let Some(since) = delivery.ask(|_| delivery.attempt.running_since()).filter(|since| *since <= now) {
                    told.insert(Arc::as_ptr(queue));
                    queue.note_unsettled(since, || describe(delivery, since, known_until), known_until, now);
                }
            }
        }
        timers.set(Timer::Unsettled, self.look_at.unwrap_or(Time::NEVER));
    }
}

fn describe(delivery: &Delivery, since: Time, known_until: Time) -> Unsettled {
    let names = delivery.body().map(|body| {
        (message_id(&body.message.header()), String::from_utf8_lossy(body.message.delivery().routing_key).into_owned())
    });
    let ((id, routing_key), consumer) = (names.unwrap_or_default(), delivery.source.description.clone());
    Unsettled { since, id, routing_key, consumer, known_until }
}
