//! The messages that wait for one outage, and which of them goes next.
//!
//! | While the outage | A message with spare attempts | A message with only its last attempt |
//! | --- | --- | --- |
//! | Lasts | Goes as a probe, one now and then | Waits |
//! | Is being recovered from | Goes at once | Goes when the retry before it has had its outcome |
//!
//! Those with most spare attempts go first, and none goes before its backoff is over. Whatever the outage does, a
//! message goes once its deadline has come.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::evidence::Evidence;
use super::history::WaitingRetry;
use super::tracked::Waiter;
use crate::Time;

/// The lowest rank makes the best probe.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    spare_attempts: Reverse<u32>,
    due_at: Time,
    serial: u64,
}

pub(super) struct Entry<T> {
    pub retry: WaitingRetry,
    pub item: T,
    pub spare_attempts: u32,
    /// When it stops waiting for the outage, or expires.
    pub deadline: Time,
    pub _waiter: Waiter,
}

/// What spaces an outage's probes, apart from its evidence.
#[derive(Clone, Copy)]
pub(super) struct Probing {
    pub shortest_gap: Duration,
    /// The whole backlog is this many times what this sidecar has in memory.
    pub backlog_scale: f64,
    /// An app that waits for a full batch would never run a single probe.
    pub is_app_filling_a_batch: bool,
}

pub(super) struct OutageLine<T> {
    by_rank: BTreeMap<Rank, Entry<T>>,
    /// By deadline and serial number.
    by_deadline: BTreeMap<(Time, u64), Rank>,
    /// Of all entries together.
    spare_attempts: u64,
}

impl<T> OutageLine<T> {
    pub fn new() -> Self {
        Self { by_rank: BTreeMap::new(), by_deadline: BTreeMap::new(), spare_attempts: 0 }
    }

    pub fn len(&self) -> usize {
        self.by_rank.len()
    }

    pub fn insert(&mut self, entry: Entry<T>) {
        let WaitingRetry { due_at, serial, .. } = entry.retry;
        let rank = Rank { spare_attempts: Reverse(entry.spare_attempts), due_at, serial };
        self.spare_attempts += u64::from(entry.spare_attempts);
        self.by_deadline.insert((entry.deadline, serial), rank);
        self.by_rank.insert(rank, entry);
    }

    pub fn remove(&mut self, rank: Rank) -> Option<Entry<T>> {
        let entry = self.by_rank.remove(&rank)?;
        self.by_deadline.remove(&(entry.deadline, rank.serial));
        self.spare_attempts -= u64::from(entry.spare_attempts);
        Some(entry)
    }

    pub fn get(&self, rank: Rank) -> Option<&Entry<T>> {
        self.by_rank.get(&rank)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&Rank, &Entry<T>)> {
        self.by_rank.iter()
    }

    pub fn into_entries(self) -> impl Iterator<Item = Entry<T>> {
        self.by_rank.into_values()
    }

    pub fn best_probe(&self) -> Option<&Entry<T>> {
        self.by_rank.values().next()
    }

    pub fn worst_rank(&self) -> Option<Rank> {
        self.by_rank.keys().next_back().copied()
    }

    pub fn first_deadline(&self) -> Time {
        self.by_deadline.keys().next().map_or(Time::NEVER, |(deadline, _)| *deadline)
    }

    fn last_deadline(&self) -> Time {
        self.by_deadline.keys().next_back().map_or(Time::NEVER, |(deadline, _)| *deadline)
    }

    /// When the next message goes, and which it is: the best probe, or the first to reach its deadline.
    pub fn next(&self, evidence: &Evidence, probing: Probing) -> Option<(Time, Rank)> {
        let (&best_rank, best) = self.by_rank.first_key_value()?;
        let best_at = self.best_may_go_at(best, evidence, probing).max(best.retry.due_at);

        let (_, &overdue_rank) = self.by_deadline.first_key_value()?;
        let overdue_at = overdue_may_go_at(self.get(overdue_rank)?, evidence, probing);

        if overdue_at <= best_at { Some((overdue_at, overdue_rank)) } else { Some((best_at, best_rank)) }
    }

    fn best_may_go_at(&self, best: &Entry<T>, evidence: &Evidence, probing: Probing) -> Time {
        let is_recovering = !evidence.in_outage();
        let is_last_attempt = best.spare_attempts == 0;
        if is_recovering {
            return if is_last_attempt {
                evidence.next_last_attempt_at(best.retry.time_to_fail())
            } else {
                Time::EPOCH
            };
        }
        if is_last_attempt {
            return Time::NEVER;
        }
        if probing.is_app_filling_a_batch {
            return evidence.probed_at() + probing.shortest_gap;
        }
        let backlogs_spare_attempts = self.spare_attempts as f64 * probing.backlog_scale;
        evidence.next_probe_at(backlogs_spare_attempts, self.last_deadline(), probing.shortest_gap)
    }
}

/// Those that give up on an outage trickle to the app. One that expires never reaches it, and need not wait its turn.
fn overdue_may_go_at<T>(entry: &Entry<T>, evidence: &Evidence, probing: Probing) -> Time {
    let expires = entry.retry.expires_at <= entry.deadline;
    if expires { entry.deadline } else { entry.deadline.max(evidence.probed_at() + probing.shortest_gap) }
}
