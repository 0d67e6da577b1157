//! Histories of messages that went back to the broker unchanged, found again by fingerprint.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use damper_policy::{History, Time};

use super::announcer::Announcer;
use super::pool::{Lease, Pool};

/// A requeued message returns at once unless another replica took it, or the app is down.
const KEPT_FOR: Duration = Duration::from_secs(3600);
/// A message that hangs its consumer may go round so many other replicas first.
const KEPT_FOR_RUNS: u32 = 16;
const KEPT_WHEN_FULL_FOR: Duration = Duration::from_secs(120);
const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// Past this many notes, messages that failed together share one history, and so one due time.
const SHARE_PAST: usize = 1000;
/// What a note takes, and a history of its own.
const NOTE_BYTES: u64 = 64;
const HISTORY_BYTES: u64 = 176;

/// Equal messages have a note each, so that they are counted apart.
pub struct AttemptCache {
    /// By fingerprint and serial number.
    notes: BTreeMap<(u64, u64), (Time, Arc<History>)>,
    serial: u64,
    last: Weak<History>,
    pool: Arc<Pool>,
    lease: Lease,
    has_room: Arc<Announcer>,
    swept_at: Time,
}

impl AttemptCache {
    pub fn new(pool: &Arc<Pool>, has_room: &Arc<Announcer>) -> Self {
        let (notes, last, lease) = (BTreeMap::new(), Weak::new(), pool.lease(0));
        Self { notes, serial: 0, last, pool: pool.clone(), lease, has_room: has_room.clone(), swept_at: Time::EPOCH }
    }

    pub fn is_empty(&self) -> bool {
        self.notes.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.pool.is_spent()
    }

    /// When it is full the note is dropped, and the message starts from the count in its headers.
    pub fn write(&mut self, fingerprint: u64, history: Box<History>, now: Time) {
        if self.is_full() {
            return metrics::counter!("damper_limit_reached_total", "limit" => "notes").increment(1);
        }
        let shared = self.last.upgrade().filter(|last| self.notes.len() > SHARE_PAST && last.is_like(&history));
        let history = shared.unwrap_or_else(|| history.into());
        self.lease.resize(self.lease.amount() + cost(&history));
        (self.serial, self.last) = (self.serial + 1, Arc::downgrade(&history));
        self.notes.insert((fingerprint, self.serial), (now, history));
    }

    pub fn take(&mut self, fingerprint: u64) -> Option<Box<History>> {
        let key = *self.notes.range((fingerprint, 0)..=(fingerprint, u64::MAX)).next()?.0;
        self.remove(key).map(|history| Box::new(Arc::unwrap_or_clone(history)))
    }

    pub fn expire(&mut self, now: Time) {
        if now - self.swept_at >= SWEEP_EVERY {
            let lasts = |history: &History| {
                let run = Duration::from_millis(history.suspicion.map_or(0, |it| it.held_millis).into());
                if self.is_full() { KEPT_WHEN_FULL_FOR } else { KEPT_FOR.max(run * KEPT_FOR_RUNS) }
            };
            let old = self.notes.iter().filter(|(_, (written_at, history))| now - *written_at >= lasts(history));
            old.map(|(key, _)| *key).collect::<Vec<_>>().into_iter().for_each(|key| drop(self.remove(key)));
            self.swept_at = now;
        }
    }

    fn remove(&mut self, key: (u64, u64)) -> Option<Arc<History>> {
        let (_, history) = self.notes.remove(&key)?;
        self.lease.resize(self.lease.amount() - cost(&history));
        if !self.is_full() {
            self.has_room.announce();
        }
        Some(history)
    }
}

/// The first note to have a history pays for it, and the last to give it up is repaid.
fn cost(history: &Arc<History>) -> u64 {
    NOTE_BYTES + if Arc::strong_count(history) == 1 { HISTORY_BYTES } else { 0 }
}
