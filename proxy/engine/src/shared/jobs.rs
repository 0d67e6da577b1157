//! Whether the app is at work on a delivery, on any of its connections. A publish may be part of such a job, and a
//! refusal would then cost the job.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use damper_policy::Time;
use parking_lot::Mutex;

/// Times are in milliseconds. Each channel writes only its own entry, so a healthy delivery takes no lock.
#[derive(Default)]
pub struct Jobs {
    /// For each open channel that has had a delivery: since when the app may have been at work on one of them.
    /// The key is the entry's own address.
    channels: Mutex<BTreeMap<usize, Arc<AtomicU64>>>,
    /// When a channel last had no job left.
    finished_at: AtomicU64,
}

const NO_JOB: u64 = u64::MAX;

impl Jobs {
    pub fn add_channel(self: &Arc<Self>) -> ChannelJobs {
        let since = Arc::new(AtomicU64::new(NO_JOB));
        self.channels.lock().insert(Arc::as_ptr(&since).addr(), since.clone());
        ChannelJobs { jobs: self.clone(), since }
    }

    /// Whether a job that may have begun by that time is still unfinished.
    pub fn any_begun_by(&self, time: Time) -> bool {
        self.channels.lock().values().any(|since| since.load(Relaxed) <= time.as_millis())
    }

    pub fn last_finished_at(&self) -> Time {
        Time::from_millis(self.finished_at.load(Relaxed))
    }
}

/// One channel's entry, which goes when this is dropped.
pub struct ChannelJobs {
    jobs: Arc<Jobs>,
    since: Arc<AtomicU64>,
}

impl ChannelJobs {
    #[inline]
    pub fn set_busy_since(&self, time: Time) {
        self.since.store(time.as_millis(), Relaxed);
    }

    #[inline]
    pub fn set_idle(&self, now: Time) {
        if self.since.load(Relaxed) != NO_JOB {
            self.since.store(NO_JOB, Relaxed);
            self.jobs.finished_at.store(now.as_millis(), Relaxed);
        }
    }
}

impl Drop for ChannelJobs {
    fn drop(&mut self) {
        self.jobs.channels.lock().remove(&Arc::as_ptr(&self.since).addr());
    }
}
