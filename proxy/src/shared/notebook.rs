//! Histories of messages that went back to the broker unchanged, found again by fingerprint.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use damper_policy::Time;

use super::{History, Lease, Pool};

/// A requeued message returns at once unless another replica took it, or the app is down.
const NOTES_LAST: Duration = Duration::from_secs(3600);
const NOTES_LAST_WHEN_FULL: Duration = Duration::from_secs(30);
const SWEEP_EVERY: Duration = Duration::from_secs(10);

/// Equal messages have a note each, so that they are counted apart.
pub struct Notebook {
    /// By fingerprint and serial number.
    notes: BTreeMap<(u64, u64), (Time, Box<History>)>,
    serial: u64,
    pool: Arc<Pool>,
    lease: Lease,
    swept_at: Time,
}

impl Notebook {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { notes: BTreeMap::new(), serial: 0, pool: pool.clone(), lease: pool.lease(0), swept_at: Time::EPOCH }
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
        self.serial += 1;
        self.notes.insert((fingerprint, self.serial), (now, history));
        self.lease.resize(self.notes.len() as u64);
    }

    pub fn take(&mut self, fingerprint: u64) -> Option<Box<History>> {
        let key = *self.notes.range((fingerprint, 0)..=(fingerprint, u64::MAX)).next()?.0;
        let (_, history) = self.notes.remove(&key)?;
        self.lease.resize(self.notes.len() as u64);
        Some(history)
    }

    pub fn expire(&mut self, now: Time) {
        if now - self.swept_at >= SWEEP_EVERY {
            let lasts = if self.is_full() { NOTES_LAST_WHEN_FULL } else { NOTES_LAST };
            self.notes.retain(|_, (written_at, _)| now - *written_at < lasts);
            self.lease.resize(self.notes.len() as u64);
            self.swept_at = now;
        }
    }
}
