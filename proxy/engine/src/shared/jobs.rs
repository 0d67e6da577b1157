//! Whether the app is at work on a delivery, on any of its connections. A publish may be part of such a job, and a
//! refusal would then cost the job.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use damper_policy::Time;

/// Times are in milliseconds. Each channel writes only its own entry, so a healthy delivery needs no lookup.
#[derive(Default)]
pub struct Jobs {
    /// For each open channel that has had a delivery: since when the app may have been at work on one of them.
    /// The key is the entry's own address.
    channels: RefCell<BTreeMap<usize, Rc<Cell<u64>>>>,
    /// When a channel last had no job left.
    finished_at: Cell<u64>,
}

const NO_JOB: u64 = u64::MAX;

impl Jobs {
    pub fn add_channel(self: &Rc<Self>) -> ChannelJobs {
        let since = Rc::new(Cell::new(NO_JOB));
        self.channels.borrow_mut().insert(Rc::as_ptr(&since).addr(), since.clone());
        ChannelJobs { jobs: self.clone(), since }
    }

    /// Whether a job that may have begun by that time is still unfinished.
    pub fn any_begun_by(&self, time: Time) -> bool {
        self.channels.borrow_mut().values().any(|since| since.get() <= time.as_millis())
    }

    pub fn last_finished_at(&self) -> Time {
        Time::from_millis(self.finished_at.get())
    }
}

/// One channel's entry, which goes when this is dropped.
pub struct ChannelJobs {
    jobs: Rc<Jobs>,
    since: Rc<Cell<u64>>,
}

impl ChannelJobs {
    #[inline]
    pub fn set_busy_since(&self, time: Time) {
        self.since.set(time.as_millis());
    }

    #[inline]
    pub fn set_idle(&self, now: Time) {
        if self.since.get() != NO_JOB {
            self.since.set(NO_JOB);
            self.jobs.finished_at.set(now.as_millis());
        }
    }
}

impl Drop for ChannelJobs {
    fn drop(&mut self) {
        self.jobs.channels.borrow_mut().remove(&Rc::as_ptr(&self.since).addr());
    }
}
