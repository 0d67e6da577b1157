//! One kind of message, or one whole queue, whose outages are followed: who waits for it, and what was reported.

use std::rc::Rc;
use std::time::Duration;

use super::evidence::Evidence;
use super::facts::Kind;
use crate::Time;

/// Failures that are further apart than this are taken for separate incidents. It is longer than the default backoffs,
/// so that one message's retries stay within one incident.
pub(super) const QUIET_AFTER: Duration = Duration::from_secs(60);
/// Three failures in a row are common where most messages succeed. So an outage for which no message waits is shown
/// only once it has lasted this long.
pub(super) const EVIDENT_AFTER: Duration = Duration::from_secs(3);

/// What an outage covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Queue,
    Kind(Kind),
}

/// An outage as an operator sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outage {
    /// `None` for the whole queue.
    pub kind: Option<String>,
    pub since: Time,
    /// How many messages wait for it, of those that this sidecar has in memory.
    pub waiting: u64,
    /// When the first of them gets its last attempt.
    pub gives_up_at: Time,
}

#[derive(Debug, PartialEq, Eq)]
pub enum OutageNews {
    Began(Outage),
    /// A success has ended the outage of this kind, or of the whole queue.
    Ended(Option<String>),
}

/// A message that waits for an outage holds one of these, and is counted until it drops it.
#[derive(Clone, Default)]
pub(super) struct Waiter(Rc<()>);

#[derive(Default)]
pub(super) struct Tracked {
    pub evidence: Evidence,
    pub gives_up_at: Time,
    pub name: Option<String>,
    /// The app retries it. A kind that it only discards may be one that it does not want.
    pub is_retried: bool,
    pub used_at: Time,
    waiters: Waiter,
    /// The log has said that its outage began.
    is_reported: bool,
    /// At the last review, its outage had gone on for a while, and failures were still coming.
    is_lasting: bool,
}

impl Tracked {
    pub fn add_waiter(&self) -> Waiter {
        self.waiters.clone()
    }

    pub fn waiting(&self) -> u64 {
        let clones = Rc::strong_count(&self.waiters.0) - 1;
        clones as u64
    }

    /// Once an outage is reported it counts as awaited, since its only message may be out as a probe.
    fn is_awaited(&self) -> bool {
        self.waiting() > 0 || self.is_reported
    }

    /// Whether its outage decides the queue's condition.
    pub fn is_evidently_out(&self) -> bool {
        self.evidence.in_outage() && (self.waiting() > 0 || self.is_lasting)
    }

    /// Whether its next success could change anything.
    pub fn is_failing(&self, now: Time) -> bool {
        self.evidence.is_in_doubt() || !self.is_quiet(now)
    }

    pub fn is_quiet(&self, now: Time) -> bool {
        now - self.evidence.last_failure() >= QUIET_AFTER
    }

    pub fn can_be_forgotten(&self) -> bool {
        !self.evidence.in_outage() && self.waiting() == 0
    }

    /// Its outage, if the status should show one.
    pub fn outage(&self, scope: Scope) -> Option<Outage> {
        let is_worth_showing = self.is_awaited() || self.is_lasting;
        if !self.evidence.in_outage() || !is_worth_showing {
            return None;
        }
        Some(Outage {
            kind: self.shown_name(scope),
            since: self.evidence.outage().start,
            waiting: self.waiting(),
            gives_up_at: self.gives_up_at,
        })
    }

    fn shown_name(&self, scope: Scope) -> Option<String> {
        match scope {
            Scope::Queue => None,
            Scope::Kind(_) => Some(self.name.as_deref().unwrap_or("(unnamed)").to_owned()),
        }
    }

    pub fn review_lasting(&mut self, now: Time) {
        let outage = self.evidence.outage();
        let has_lasted = now - outage.start >= EVIDENT_AFTER;
        let still_fails = now - outage.end < QUIET_AFTER;
        self.is_lasting = self.is_retried && has_lasted && still_fails;
    }

    /// What the log has not been told yet.
    pub fn take_news(&mut self, scope: Scope, now: Time) -> Option<OutageNews> {
        // Its messages are then parked, or another sidecar has them.
        let has_none_left = self.waiting() == 0 && now - self.evidence.probed_at() >= QUIET_AFTER;
        let was_reported = self.is_reported;
        self.is_reported = self.evidence.in_outage() && self.is_awaited() && !has_none_left;

        if self.is_reported && !was_reported {
            return self.outage(scope).map(OutageNews::Began);
        }
        if was_reported && !self.evidence.in_outage() {
            return Some(OutageNews::Ended(self.shown_name(scope)));
        }
        None
    }
}
