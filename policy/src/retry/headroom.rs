//! Counts the messages that wait for a retry against their queue's length limit.
//!
//! With no proxy, a failing message stays in its queue and takes up room there. One that waits elsewhere frees that
//! room: a queue that refuses publishes then pushes back too late, and one that drops its head loses a message to
//! each retry that returns. So only a small part of the limit may wait, and a retry returns only where there is room.

use std::time::Duration;

use crate::Time;

/// One part in this many of the limit may wait. As much again is kept free, for publishes between two counts.
const SHARE: u64 = 10;
/// One burst can fill a queue that is smaller than this between any two counts.
const SMALLEST_ROOMY_LIMIT: u64 = 100;
/// Publishers can fill the queue at any moment, so a count shows room only for the retries that are due right then.
const COUNT_SHOWS_ROOM_FOR: Duration = Duration::from_millis(20);
/// Each count costs the broker a passive declare, and a full queue is in no hurry for more messages.
const COUNT_FULL_QUEUE_EVERY: Duration = Duration::from_millis(250);

/// `u64::MAX` stands for no bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LengthLimit {
    pub messages: u64,
    pub bytes: u64,
    /// The full queue makes room by deleting its oldest messages. Otherwise it refuses new ones.
    pub drops_head: bool,
}

impl LengthLimit {
    /// How many messages fit. AMQP does not say how many bytes a queue holds, so all are taken to have this size.
    pub fn in_messages_of(&self, bytes: u64) -> u64 {
        self.messages.min(self.bytes / bytes.max(1))
    }

    /// Whether it is near even while the queue is empty.
    pub fn is_always_near(&self) -> bool {
        self.in_messages_of(1) < SMALLEST_ROOMY_LIMIT
    }
}

/// The queue's ready messages.
#[derive(Clone, Copy, Default)]
enum Ready {
    #[default]
    NotCounted,
    /// The retries that have returned since the count are added to it.
    Counted { messages: u64, at: Time },
    /// The broker does not let this login count them.
    Forbidden,
}

#[derive(Default)]
pub struct Headroom {
    limit: Option<LengthLimit>,
    ready: Ready,
    largest_body: u64,
    bodies_seen: u64,
    bytes_seen: u64,
}

impl Headroom {
    pub fn limit(&self) -> Option<LengthLimit> {
        self.limit
    }

    pub fn set_limit(&mut self, limit: Option<LengthLimit>) {
        self.limit = limit;
    }

    /// A message with a body of this size has failed.
    pub fn saw_body(&mut self, bytes: u64) {
        self.largest_body = self.largest_body.max(bytes);
        self.bodies_seen += 1;
        self.bytes_seen = self.bytes_seen.saturating_add(bytes);
    }

    /// About how many bytes so many failed messages have.
    pub fn bytes_of(&self, messages: u64) -> u64 {
        let average_body = self.bytes_seen.div_ceil(self.bodies_seen.max(1));
        messages.saturating_mul(average_body)
    }

    pub fn counted(&mut self, messages: u64, now: Time) {
        self.ready = Ready::Counted { messages, at: now };
    }

    pub fn count_is_forbidden(&mut self) {
        self.ready = Ready::Forbidden;
    }

    pub fn retry_returned(&mut self) {
        if let Ready::Counted { messages, .. } = &mut self.ready {
            *messages += 1;
        }
    }

    /// Whether further failures must stay in the queue, now that this many wait outside it.
    ///
    /// With a limit of 1,000, that is so once 100 wait, or once the queue and its retries together reach 900.
    pub fn is_near_limit(&self, waiting: u64) -> bool {
        let Some(limit) = self.limit else { return false };
        let ready = match self.ready {
            Ready::NotCounted => 0,
            Ready::Counted { messages, .. } => messages,
            Ready::Forbidden => return true,
        };
        let capacity = limit.in_messages_of(self.largest_body);
        let is_small = capacity < SMALLEST_ROOMY_LIMIT;
        let do_many_wait = waiting >= capacity / SHARE;
        is_small || do_many_wait || is_nearly_full(ready.saturating_add(waiting), capacity)
    }

    /// Whether a retry can return without pushing another message out. If not, says when a new count is due.
    pub fn room_for_retry(&self, now: Time) -> Result<(), Time> {
        let Some(limit) = self.limit else { return Ok(()) };
        // Such a queue refuses the retry if it is full, and nothing is lost.
        if !limit.drops_head {
            return Ok(());
        }
        let (ready, counted_at) = match self.ready {
            Ready::NotCounted => return Err(now),
            Ready::Counted { messages, at } => (messages, at),
            // What waits already would otherwise never return.
            Ready::Forbidden => return Ok(()),
        };
        // An empty queue has nothing to lose, however small its limit seems.
        if ready > 0 && is_nearly_full(ready, limit.in_messages_of(self.largest_body)) {
            return Err(counted_at + COUNT_FULL_QUEUE_EVERY);
        }
        let is_count_fresh = now - counted_at < COUNT_SHOWS_ROOM_FOR;
        if is_count_fresh { Ok(()) } else { Err(now) }
    }
}

fn is_nearly_full(messages: u64, capacity: u64) -> bool {
    let kept_free = capacity / SHARE;
    messages >= capacity - kept_free
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Time = Time::from_millis(1000);

    fn limited_to(messages: u64, drops_head: bool) -> Headroom {
        let mut headroom = Headroom::default();
        headroom.set_limit(Some(LengthLimit { messages, bytes: 1 << 20, drops_head }));
        headroom
    }

    #[test]
    fn a_tenth_of_a_roomy_limit_may_wait() {
        let mut headroom = limited_to(1000, false);
        assert_eq!([99, 100].map(|waiting| headroom.is_near_limit(waiting)), [false, true]);
        headroom.counted(890, NOW);
        assert_eq!([9, 10].map(|waiting| headroom.is_near_limit(waiting)), [false, true]);
        assert!(limited_to(99, false).is_near_limit(0) && !Headroom::default().is_near_limit(u32::MAX.into()));
    }

    #[test]
    fn large_bodies_bring_a_limit_in_bytes_near() {
        let mut headroom = limited_to(u64::MAX, true);
        assert!(!headroom.is_near_limit(0));
        headroom.saw_body(64 << 10);
        assert!(headroom.is_near_limit(0));
    }

    #[test]
    fn a_retry_returns_to_a_dropping_queue_only_after_a_fresh_count_shows_room() {
        let mut headroom = limited_to(1000, true);
        assert_eq!(headroom.room_for_retry(NOW), Err(NOW));
        headroom.counted(899, NOW);
        assert_eq!(headroom.room_for_retry(NOW), Ok(()));
        assert_eq!(headroom.room_for_retry(NOW + COUNT_SHOWS_ROOM_FOR), Err(NOW + COUNT_SHOWS_ROOM_FOR));
        headroom.retry_returned();
        assert_eq!(headroom.room_for_retry(NOW), Err(NOW + COUNT_FULL_QUEUE_EVERY));
        assert_eq!(limited_to(1000, false).room_for_retry(NOW), Ok(()));
    }
}
