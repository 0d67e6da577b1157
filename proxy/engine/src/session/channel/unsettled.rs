//! Tells each queue, now and then, of the oldest message that the app holds on this channel.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use damper_policy::Time;

use crate::session::delivery::Delivery;
use crate::session::timers::{Timer, Timers};
use crate::shared::{Queue, Unsettled};

/// A worker may hold very many scheduled tasks, and a look must not keep the other connections waiting.
const MOST_TO_LOOK_AT: usize = 10_000;
/// With so many looks in the time that `stalled_after` sets, a stall is found at most a tenth late.
const LOOKS_IN_A_STALL: u32 = 10;
/// These keep the looks cheap and the status fresh, whatever the setting.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// What a look has found outlasts the next by this much, in case that is late.
const OVERLAP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct UnsettledWatch {
    /// It is `None` while the app holds nothing, so that an idle channel needs no timer.
    look_at: Option<Time>,
}

impl UnsettledWatch {
    /// The app has got a delivery.
    #[inline]
    pub fn begin(&mut self, delivery: &Delivery, timers: &mut Timers) {
        if self.look_at.is_none()
            && let Some(queue) = delivery.queue()
        {
            let look_at = timers.now() + interval(queue);
            self.look_at = Some(look_at);
            timers.set(Timer::Unsettled, look_at);
        }
    }

    /// `in_hand` has the oldest first.
    pub fn tick<'a>(&mut self, in_hand: impl Iterator<Item = &'a Delivery>, timers: &mut Timers) {
        let now = timers.now();
        if self.look_at.is_some_and(|look_at| now >= look_at) {
            self.look_at = look(in_hand, now);
        }
        if let Some(look_at) = self.look_at {
            timers.set(Timer::Unsettled, look_at);
        }
    }
}

/// Tells each queue of its oldest delivery that is due to run. Returns when to look again.
fn look<'a>(in_hand: impl Iterator<Item = &'a Delivery>, now: Time) -> Option<Time> {
    let mut look_again_at: Option<Time> = None;
    let mut told = BTreeSet::new();
    for delivery in in_hand.take(MOST_TO_LOOK_AT) {
        let Some(queue) = delivery.queue() else { continue };
        if told.contains(&Rc::as_ptr(queue)) {
            continue;
        }
        let next_look_at = now + interval(queue);
        look_again_at = Some(look_again_at.map_or(next_look_at, |other| other.min(next_look_at)));
        let known_until = next_look_at + OVERLAP;
        queue.note_holding(known_until);

        delivery.load_facts();
        let since = delivery.attempt.running_since();
        if since <= now {
            told.insert(Rc::as_ptr(queue));
            queue.note_unsettled(since, || describe(delivery, since, known_until), known_until, now);
        }
    }
    look_again_at
}

fn interval(queue: &Queue) -> Duration {
    (queue.rules().retry.stalled_after / LOOKS_IN_A_STALL).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
}

fn describe(delivery: &Delivery, since: Time, known_until: Time) -> Unsettled {
    Unsettled {
        since,
        id: delivery.message_id(),
        routing_key: delivery.routing_key(),
        consumer: delivery.source.description.clone(),
        known_until,
    }
}
