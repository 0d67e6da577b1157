//! Promise 2: a failing message reaches the app at most `max_attempts` times, and is parked only then.

use damper_policy::Time;

use super::{Audit, Id};
use crate::scenario::{MAX_SIDECARS, Nature};

#[derive(Default)]
pub struct Attempts {
    pub failures: u32,
    /// Those of the failures that the manual does not count: just before a cancel, or never committed.
    pub uncounted: u32,
    pub first_failed_at: Option<Time>,
    /// The last failure behind each sidecar.
    pub failed_at: [Time; MAX_SIDECARS],
}

impl Audit {
    /// An app calls its handler.
    pub fn handled(&mut self, id: Id, app: usize) {
        self.totals.calls += 1;
        self.progressed(id, app);
        if self.scenario.intervenes() {
            let cap = self.allowances.cap(self.spec(id).nature, &self.scenario);
            let attempts = &self.record(id).attempts;
            let counted = attempts.failures - attempts.uncounted;
            self.require(counted < cap, id, "delivered past the cap");
            self.check_backoff(id, app % self.scenario.sidecars);
        }
    }

    pub fn failures(&self, id: Id) -> u32 {
        self.records[id as usize].attempts.failures
    }

    /// A killer is also charged for one death that it shared with others.
    pub(super) fn chargeable(&self, id: Id) -> u32 {
        self.failures(id) + self.allowances.blameless_charges() + u32::from(self.spec(id).nature == Nature::Killer)
    }

    pub fn failed(&mut self, id: Id, app: usize) {
        let (now, sidecar) = (self.now, app % self.scenario.sidecars);
        self.totals.failures += 1;
        self.is_calm = false;
        let attempts = &mut self.record(id).attempts;
        attempts.failures += 1;
        attempts.first_failed_at.get_or_insert(now);
        attempts.failed_at[sidecar] = now;
    }

    pub fn uncount_failure(&mut self, id: Id) {
        let attempts = &mut self.record(id).attempts;
        attempts.uncounted = attempts.failures.min(attempts.uncounted + 1);
    }

    /// The broker takes a copy from damper.
    pub fn copied(&mut self, id: Id) {
        self.totals.copies += 1;
        self.withdraw_from_line(id);
        self.require(self.failures(id) + self.allowances.blameless_deaths > 0, id, "copied though it had never failed");
    }

    /// A copy has reached a failed queue.
    pub fn parked(&mut self, id: Id) {
        self.totals.parked += 1;
        self.check_innocence(id);
        self.require(
            self.chargeable(id) >= self.scenario.rules.retry.max_attempts,
            id,
            "parked before it had used its attempts",
        );
        self.require(self.scenario.intervenes(), id, "parked while damper only observes");
    }
}
