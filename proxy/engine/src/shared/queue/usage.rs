//! Who in this sidecar uses one queue: consumers, movers' workers, and messages that damper has set aside.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use damper_policy::Time;
use parking_lot::Mutex;

/// Stands for a message that damper has taken out of its queue's sight, and has in memory. It counts until it is
/// dropped.
#[derive(Clone, Default)]
pub struct SetAside(Arc<()>);

#[derive(Default)]
pub(super) struct Usage {
    /// There can be one for each login and broker node.
    workers: AtomicU64,
    /// Each message holds a clone of this.
    set_aside: SetAside,
    has_had_consumer: AtomicBool,
    last_used_at: Mutex<Time>,
    is_idle: AtomicBool,
}

impl Usage {
    pub fn new(now: Time) -> Self {
        Self { last_used_at: now.into(), ..Self::default() }
    }

    pub fn worker_began(&self) {
        self.workers.fetch_add(1, Relaxed);
    }

    pub fn worker_ended(&self) {
        self.workers.fetch_sub(1, Relaxed);
    }

    pub fn has_worker(&self) -> bool {
        self.workers.load(Relaxed) > 0
    }

    pub fn set_aside(&self) -> SetAside {
        self.set_aside.clone()
    }

    pub fn count_set_aside(&self) -> u64 {
        let clones = Arc::strong_count(&self.set_aside.0) - 1;
        clones as u64
    }

    pub fn note_consumer(&self) {
        self.has_had_consumer.store(true, Relaxed);
    }

    pub fn has_had_consumer(&self) -> bool {
        self.has_had_consumer.load(Relaxed)
    }

    /// The queue becomes idle once nothing has used it for `idle_after`.
    pub fn review(&self, is_in_use: bool, idle_after: Duration, now: Time) {
        let mut last_used_at = self.last_used_at.lock();
        if is_in_use {
            *last_used_at = now;
        }
        self.is_idle.store(now - *last_used_at >= idle_after, Relaxed);
    }

    pub fn is_idle(&self) -> bool {
        self.is_idle.load(Relaxed)
    }
}
