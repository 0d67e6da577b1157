//! What a publish's channel and library say about who may be waiting for its answer.

use damper_policy::Time;

use crate::session::shedder::Shedder;

/// Where a publish comes from.
#[derive(Clone, Copy)]
pub struct Origin {
    /// Its own channel takes jobs.
    pub is_worker: bool,
    /// Its library takes another channel where a publish has no confirm yet, so it never shows whether it waits.
    pub may_switch_channels: bool,
}

impl Origin {
    /// Whether the publisher may never look at a nack, though it has not been seen to go on without its confirm.
    /// A worker that publishes a result and acks its job without waiting looks like a caller beside a listener.
    pub fn may_overlook_nack(self, shedder: &Shedder, now: Time) -> bool {
        shedder.refuses_only_callers() && (self.may_switch_channels || self.is_worker || shedder.had_job_lately(now))
    }
}
