//! Promise 7: a message that would succeed on its own is parked only after `max_outage`, or within a stated limit.

use std::collections::{BTreeMap, BTreeSet};

use super::{Audit, Id};
use crate::env::{START, millis};
use crate::scenario::{Assurance, Nature, OnFailure, Role};

/// One or two failing messages are no outage.
const UNNOTICED: u32 = 2;
/// After a success it takes this many failures to show that the outage goes on.
const AFTER_A_STRAY_SUCCESS: u32 = 3;

/// For each queue, and whether the messages are tasks.
#[derive(Default)]
pub struct Innocents(BTreeMap<(&'static str, bool), Kind>);

#[derive(Default)]
struct Kind {
    /// A search of the failed queue may store one again.
    parked_early: BTreeSet<Id>,
    stray_successes: u32,
}

impl Audit {
    fn kind_of(&mut self, id: Id) -> &mut Kind {
        let spec = self.spec(id);
        self.innocents.0.entry((spec.queue, spec.is_task())).or_default()
    }

    pub fn note_success(&mut self, id: Id) {
        let (spec, since_start, ends) = (self.spec(id), self.now - START, START + self.scenario.outage.end);
        let is_stray = self.scenario.is_down_for(spec.queue, spec.is_task(), since_start);
        self.kind_of(id).stray_successes += u32::from(is_stray);
        if self.records[id as usize].created_at < ends {
            self.totals.recovery = self.totals.recovery.max(self.now - ends);
        }
    }

    pub(super) fn check_innocence(&mut self, id: Id) {
        let (scenario, retry, spec) = (&self.scenario, &self.scenario.rules.retry, self.spec(id));
        let is_outage = !scenario.outage.is_empty();
        // A rollback brings a message that was tried alone back into the next batch.
        let rolls_back = |role: &Role| {
            role.assurance == Assurance::Transactions && role.consuming.is_some_and(|it| it.fails_whole_batch)
        };
        let is_unprotected =
            retry.max_attempts == 1 || scenario.roles().any(rolls_back) || (is_outage && retry.max_outage.is_zero());
        let waits_from = match scenario.holds() {
            true => START + scenario.outage.start,
            false => self.records[id as usize].attempts.first_failed_at.unwrap_or(self.now),
        };
        // `x-death` has whole seconds.
        let slack = millis(if scenario.fails_by(OnFailure::DeadLetter) { 1000 } else { 1 });
        let has_waited = is_outage && self.now + slack >= waits_from + retry.max_outage;
        // With so few attempts, the deaths that a fault brings can take them all.
        let taken = self.allowances.blameless_charges() + self.allowances.restarts();
        let is_outnumbered = taken > 0 && taken + 1 >= retry.max_attempts;
        if spec.nature != Nature::Healthy || is_unprotected || has_waited || is_outnumbered {
            return;
        }
        let (lives, instances) = (scenario.sidecars as u32 + self.allowances.restarts(), self.allowances.instances());
        let kind = self.kind_of(id);
        kind.parked_early.insert(id);
        let limit = if is_outage { UNNOTICED * lives + AFTER_A_STRAY_SUCCESS * kind.stray_successes } else { 0 };
        let is_within_limit = kind.parked_early.len() as u32 <= limit.saturating_mul(instances);
        self.require(is_within_limit, id, "parked though it would succeed on its own");
    }
}
