//! Tells the sidecar's other channels since when the app may have been at work on one of this channel's deliveries.

use std::collections::VecDeque;

use damper_policy::Time;

use crate::session::delivery::Delivery;
use crate::session::info::ConnectionInfo;
use crate::shared::ChannelJobs;

/// A library that hands a channel's deliveries over one at a time can still feed a pool of threads. A pool of more than
/// this many does not finish every one of its jobs in order.
const MOST_JOBS_IN_ORDER: usize = 16;

#[derive(Default)]
pub struct JobWatch {
    /// The channel has one from its first delivery, or its first no-ack consumer.
    entry: Option<ChannelJobs>,
    /// No settlement marks the end of its jobs, so the app may always be at one.
    is_always_busy: bool,
    /// The broker's tag of the oldest delivery that the app has yet to settle.
    oldest_tag: Option<u64>,
    has_settled_out_of_order: bool,
    /// The times of the last settlements, while the app seems to take its jobs in turn.
    settled_at: VecDeque<Time>,
}

impl JobWatch {
    /// The channel's own publishes are a worker's, even one that comes after its ack.
    #[inline]
    pub fn takes_jobs(&self) -> bool {
        self.entry.is_some()
    }

    /// The app takes messages without acks, or acks them before it begins.
    #[cold]
    pub fn set_always_busy(&mut self, info: &ConnectionInfo) {
        self.is_always_busy = true;
        self.entry(info).set_busy_since(Time::EPOCH);
    }

    /// Call before `update`, with the oldest delivery that the settlement has left.
    #[inline]
    pub fn on_settlement(&mut self, oldest: Option<&Delivery>, info: &ConnectionInfo, now: Time) {
        if !info.client.hands_over_in_turn || self.has_settled_out_of_order {
            return;
        }
        let has_skipped_oldest = oldest.is_some_and(|oldest| Some(oldest.broker_tag) == self.oldest_tag);
        if has_skipped_oldest {
            self.has_settled_out_of_order = true;
            self.settled_at = VecDeque::new();
            return;
        }
        if self.settled_at.len() == MOST_JOBS_IN_ORDER {
            self.settled_at.pop_front();
        }
        self.settled_at.push_back(now);
    }

    /// `oldest` is the oldest delivery that the app has yet to finish.
    #[inline]
    pub fn update(&mut self, oldest: Option<&Delivery>, info: &ConnectionInfo, now: Time) {
        if self.is_always_busy {
            return;
        }
        self.oldest_tag = oldest.map(|oldest| oldest.broker_tag);
        if let Some(oldest) = oldest {
            let since = oldest.attempt.began_at.max(self.turn_came_after());
            self.entry(info).set_busy_since(since);
        } else if let Some(entry) = &self.entry {
            entry.set_idle(now);
        }
    }

    /// A time before which the app cannot have begun its oldest delivery.
    ///
    /// A prefetched delivery is no job until its turn comes. Spring prefetches 250, and a request thread must not wait
    /// for all of those.
    #[inline]
    fn turn_came_after(&self) -> Time {
        match self.settled_at.front() {
            Some(earliest) if self.settled_at.len() == MOST_JOBS_IN_ORDER => *earliest,
            _ => Time::EPOCH,
        }
    }

    #[inline]
    fn entry(&mut self, info: &ConnectionInfo) -> &ChannelJobs {
        self.entry.get_or_insert_with(|| info.shared.jobs.add_channel())
    }
}
