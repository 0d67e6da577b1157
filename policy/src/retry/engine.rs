//! One queue's retry decisions. The engine is told what happened to a message, and says what to do.

use std::time::Duration;

use super::backoff::{Verdict, judge};
use super::batches::Batches;
use super::budget::Budget;
use super::death::{Consumer, Death, Scene};
use super::evidence::Failed;
use super::facts::{Facts, Kind};
use super::health::{Condition, Diagnosis, Health, Signs};
use super::history::{Attempt, Failure, History, OutageMark, Pending, Reason, Suspicion, WaitingRetry};
use super::outages::{OutageNews, Outages, Scope};
use super::republishes::Republishes;
use crate::{Mode, Retry, Time};

/// The least time for which an idle kind is remembered.
const KINDS_KEPT_FOR: Duration = Duration::from_secs(3600);
/// A message may be requeued just before a cancel this often, as at a shutdown.
const SHUTDOWNS_TO_PASS: u8 = 2;
/// How long `damper retry` shows its signal to the sidecars that poll for it.
pub const RETRY_SIGNAL_LASTS: Duration = Duration::from_secs(3);
const PAUSE_RECHECK: Duration = Duration::from_millis(250);

/// How an attempt ended.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    Acked,
    Requeued,
    /// Requeued by a consumer that is shutting down.
    HandedBack,
    /// The app requeued it first of all that it held, and then cancelled.
    RequeuedAndLeft,
    /// Rejected without a requeue.
    Rejected,
    /// The consumer ended while it held the message.
    Abandoned(&'a Death, Scene),
    /// It has just arrived, and shows that its last attempt failed so where it could not be counted.
    CameBack(Reason),
}

/// Which other messages the app may have together with this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Company {
    Any,
    /// It failed in a batch, so it goes with at most this many retries.
    Group(u32),
    /// It failed in a batch, and this is its last attempt.
    AloneAfterBatch,
    /// It has seen one death, which was most likely the network's doing. It goes alone only if that is quick.
    AloneIfQuick,
    /// The app gets this long with it.
    AloneAfterDeath(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Decision {
    pub counted: Counted,
    pub next: Next,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counted {
    Nothing,
    Success,
    /// The ack of a message that was published again.
    EmptyAck,
    HandedBack,
    /// The app gave up on the message by itself.
    Discard,
    /// It may have killed its consumer, and is not charged with that.
    Suspect,
    Failure(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Forget,
    /// It goes back to its queue unchanged, so its history must be remembered.
    Remember,
    /// Keep it from its queue, and see to what its history has pending.
    SetAside,
}

/// How a message with a history has come to be delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// It is at the cap, and was pushed out of the wait queue before there was room to park it.
    Unparked,
    /// A policy pushed it out of the wait queue before its time.
    Early,
    /// Round the app's own dead-letter loop.
    DeadLettered {
        /// A first reject is always forwarded, so it may have been the message's last attempt.
        for_the_first_time: bool,
        /// A redelivery was paid for when it first came.
        is_unpaid: bool,
    },
    Otherwise,
}

impl Arrival {
    /// The message has had its last attempt, and only remains to be parked.
    fn is_spent(self, attempts: u32, cap: u32) -> bool {
        self == Self::Unparked
            || (matches!(self, Self::DeadLettered { for_the_first_time: true, .. }) && attempts >= cap)
    }
}

pub struct RetryEngine {
    /// With the mode in force, which need not be the setting.
    rules: Retry,
    health: Health,
    budget: Budget,
    outages: Outages,
    batches: Batches,
    republishes: Republishes,
    /// The last settlement that was no success.
    rejected_at: Time,
    /// Since when the app has had a retry, and has settled nothing.
    unsettled_since: Option<Time>,
    /// When the brake next lets a first delivery through.
    brake_opens_at: Time,
    is_paused: bool,
    /// Until then, or until the answer, retries wait to hear whether there is a pause.
    pause_unknown_until: Time,
    /// When an operator last made all that waits due.
    hurried_at: Option<Time>,
    has_had_retries: bool,
    /// Until then, retries are due and wait only for the budget.
    retries_due_until: Time,
}

impl RetryEngine {
    pub fn new(rules: &Retry, now: Time) -> Self {
        Self {
            rules: rules.clone(),
            health: Health::default(),
            budget: Budget::new(rules, now),
            outages: Outages::default(),
            batches: Batches::default(),
            republishes: Republishes::default(),
            rejected_at: Time::EPOCH,
            unsettled_since: None,
            brake_opens_at: Time::EPOCH,
            is_paused: false,
            pause_unknown_until: Time::EPOCH,
            hurried_at: None,
            has_had_retries: false,
            retries_due_until: Time::EPOCH,
        }
    }

    pub fn set_rules(&mut self, rules: &Retry, now: Time) {
        (self.rules, self.budget) = (rules.clone(), Budget::new(rules, now));
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.rules.mode = mode;
    }

    #[inline]
    pub fn rules(&self) -> &Retry {
        &self.rules
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    pub fn outages(&self) -> &Outages {
        &self.outages
    }

    pub fn outages_mut(&mut self) -> &mut Outages {
        &mut self.outages
    }

    pub fn batches(&mut self) -> &mut Batches {
        &mut self.batches
    }

    /// Returns the queue's condition if it has changed, and the outages that have begun or ended.
    pub fn review(&mut self, is_stalled: bool, now: Time) -> (Option<Condition>, Vec<OutageNews>) {
        for kind in self.republishes.take_successes(self.rules.crash_window, now) {
            self.succeeded(Some(kind), now);
        }
        let news = self.outages.review(self.rules.max_outage.saturating_mul(2).max(KINDS_KEPT_FOR), now);
        let (is_in_outage, last_success) = (self.outages.is_evident(), self.outages.last_success());
        (self.health.review(Signs { is_in_outage, is_stalled, last_success }, now), news)
    }

    /// When the app last settled a message, in any way.
    pub fn settled_at(&self) -> Time {
        self.rejected_at.max(self.health.last_success().unwrap_or_default())
    }

    /// Whether the kind of a message that is acked now is worth finding out.
    #[inline]
    pub fn wants_kind(&self, now: Time) -> bool {
        self.outages.wants_kind(now) || !self.republishes.is_empty()
    }

    /// The app has published a message again. Only a framework's count of its `failures` can show an outage, since an
    /// equal body may be meant.
    pub fn republished(&mut self, kind: Kind, failures: Option<u32>, now: Time) {
        self.republishes.republished(kind, now);
        let Some(attempts) = failures else { return self.health.count_failure(now) };
        self.health.failed(now);
        // Under the cap it is evidence when it comes back.
        if !self.rules.caps_republishes() {
            let at = self.outages.next_moment(now);
            self.outages
                .failed(kind, Failed { at, first_failed_at: at, attempts, has_waited: false, came_round: false });
            self.outages.is_retried(kind);
        }
    }

    #[inline]
    fn succeeded(&mut self, kind: Option<Kind>, at: Time) {
        self.health.succeeded(at);
        self.budget.earn(at);
        self.outages.succeeded(kind, at);
    }

    /// How many deliveries a message gets.
    pub fn cap(&self, facts: Facts) -> u32 {
        self.rules.max_attempts.max(if self.rules.defer_to_frameworks { facts.framework_cap.into() } else { 0 })
    }

    /// Whether damper must keep this from the broker, and settle the message itself.
    pub fn takes_over(&self, attempt: &Attempt, event: Event<'_>) -> bool {
        self.rules.mode.intervenes()
            && match event {
                Event::Requeued => true,
                Event::Rejected => {
                    came_round(attempt) && attempt.failures().saturating_add(1) >= self.cap(attempt.facts())
                }
                _ => false,
            }
    }

    /// Whether it has done so before, and still would.
    pub fn may_take_over(&self) -> bool {
        self.has_had_retries && self.rules.mode.intervenes()
    }

    pub fn suspects(&self, attempt: &Attempt, consumer: Consumer<'_>, death: &Death, now: Time) -> bool {
        death.suspects(attempt, consumer, self.rules.crash_window, now)
    }

    /// The app has requeued a message, which is judged only after a grace. Returns the time to give `decide` then.
    pub fn note_requeue(&mut self, attempt: &Attempt, now: Time) -> Time {
        self.outages.watch(attempt.facts().kind, now);
        self.outages.next_moment(now)
    }

    /// `can_set_aside` says that the broker still counts the message unacked, and that damper could ack it.
    #[inline]
    pub fn decide(
        &mut self,
        attempt: &mut Attempt,
        consumer: Consumer<'_>,
        event: Event<'_>,
        can_set_aside: bool,
        at: Time,
        random: &mut fastrand::Rng,
    ) -> Decision {
        if !matches!(event, Event::Acked) {
            return self.decide_failure(attempt, consumer, event, can_set_aside, at, random);
        }
        self.unsettled_since = None;
        if !self.republishes.is_empty() && self.republishes.cancels_ack(attempt.facts().kind, at) {
            self.rejected_at = at;
            return Decision { counted: Counted::EmptyAck, next: Next::Forget };
        }
        self.succeeded(attempt.facts.get().map(|facts| facts.kind), at);
        if attempt.failures() > 0 {
            self.budget.retry_ended(true, at);
            self.batches.retry_succeeded();
        }
        Decision { counted: Counted::Success, next: Next::Forget }
    }

    #[cold]
    fn decide_failure(
        &mut self,
        attempt: &mut Attempt,
        consumer: Consumer<'_>,
        event: Event<'_>,
        can_set_aside: bool,
        at: Time,
        random: &mut fastrand::Rng,
    ) -> Decision {
        let aside_or = |next| if can_set_aside { Next::SetAside } else { next };
        let not_charged = |counted| Decision { counted, next: Next::Remember };
        if matches!(event, Event::Requeued | Event::Rejected) {
            self.rejected_at = self.rejected_at.max(at);
        }
        let (mut owed, mut handling_millis) = (0, millis(at - attempt.running_since()));
        let ((reason, error), next) = match event {
            Event::Acked | Event::HandedBack => return not_charged(Counted::HandedBack),
            Event::RequeuedAndLeft if at < attempt.facts().runs_at || attempt.pass(SHUTDOWNS_TO_PASS) => {
                return not_charged(Counted::HandedBack);
            }
            Event::Requeued | Event::RequeuedAndLeft => ((Reason::RequeueLoop, None), aside_or(Next::Remember)),
            Event::Rejected if came_round(attempt) => ((Reason::DeadLetterLoop, None), aside_or(Next::Forget)),
            Event::Rejected => {
                // It may come round the app's own loop, and this is then its first failure.
                let (at, attempts) = (self.outages.next_moment(at), attempt.failures().saturating_add(1));
                let failed = Failed { at, first_failed_at: at, attempts, has_waited: false, came_round: false };
                self.health.failed(at);
                self.count_failure(attempt.facts(), failed);
                return Decision { counted: Counted::Discard, next: Next::Forget };
            }
            Event::CameBack(reason) => {
                handling_millis = attempt.suspicion().map_or(0, |suspicion| suspicion.held_millis);
                ((reason, None), aside_or(Next::Remember))
            }
            Event::Abandoned(death, _)
                if !self.suspects(attempt, consumer, death, at)
                    || (matches!(death, Death::Recover) && attempt.pass(1)) =>
            {
                return not_charged(Counted::Nothing);
            }
            Event::Abandoned(death, scene) => {
                let before = attempt.suspicion();
                let is_culprit = death.convicts(attempt, scene, self.rules.crash_window, at);
                let (deaths, was_charged) = before.map_or((0, false), |before| (before.deaths, before.is_charged));
                // Its first death got no thorough trial, so its second is charged now.
                owed = (is_culprit && deaths > 1 && !was_charged && self.can_spare_a_death(attempt)).into();
                let (deaths, is_charged) = (deaths.saturating_add(death.weight()), was_charged || is_culprit);
                attempt.history.get_or_insert_default().suspicion =
                    Some(Suspicion { deaths, held_millis: handling_millis, is_charged, of_poller: consumer.polls });
                if !is_culprit {
                    return not_charged(Counted::Suspect);
                }
                // What is only remembered would not follow it to another replica.
                let is_copied = before.is_some() && self.rules.mode.may_wait();
                (death.charge(), if is_copied { aside_or(Next::Remember) } else { Next::Remember })
            }
        };
        let at =
            if matches!(event, Event::Requeued | Event::RequeuedAndLeft) { at } else { self.outages.next_moment(at) };
        let (facts, history) = (attempt.facts(), attempt.history.get_or_insert_default());
        history.suspicion.take_if(|_| !matches!(event, Event::Abandoned(..)));
        // A shutdown that it once met is no part of this loop.
        if !matches!(event, Event::RequeuedAndLeft | Event::Abandoned(Death::Recover, _) | Event::CameBack(_)) {
            history.passes = 0;
        }
        let failure = Failure { at, reason, handling_millis, consumer: consumer.description.clone(), error };
        self.charge(history, facts, failure, owed, random);
        if reason == Reason::RepublishLoop {
            // It was counted as it was published.
            return Decision { counted: Counted::Nothing, next };
        }
        self.health.failed(at);
        Decision { counted: Counted::Failure(reason), next }
    }

    #[cold]
    fn charge(&mut self, history: &mut History, facts: Facts, failure: Failure, owed: u32, random: &mut fastrand::Rng) {
        self.has_had_retries = true;
        let failed = Failed {
            at: failure.at,
            first_failed_at: *history.first_failed_at.get_or_insert(failure.at),
            attempts: history.attempts.saturating_add(1),
            has_waited: history.outage.is_some(),
            came_round: history.came_round,
        };
        history.outage = self.count_failure(facts, failed).filter(|_| self.waits_out_outages(facts));
        self.outages.is_retried(facts.kind);
        history.attempts = failed.attempts.saturating_add(owed);
        history.pending = Some(match judge(&self.rules, history.attempts, self.cap(facts), random) {
            Verdict::RetryAfter(delay) => Pending::Retry { due_at: failure.at + delay },
            Verdict::Park => Pending::Park { show_at: Time::NEVER },
        });
        history.failure = Some(failure);
    }

    #[cold]
    fn count_failure(&mut self, facts: Facts, failed: Failed) -> Option<OutageMark> {
        self.unsettled_since = None;
        if failed.attempts > 1 {
            self.budget.retry_ended(false, failed.at);
        } else if self.rules.mode == Mode::Hold {
            // There `max_outage` counts from an outage's beginning.
            self.outages.restart_if_idle(facts.kind, failed.at);
        }
        self.outages.failed(facts.kind, failed)
    }

    /// For a message that is to be parked.
    pub fn diagnose(&self, first_failed_at: Time, failed_in_outage: bool) -> Diagnosis {
        if failed_in_outage { Diagnosis::Outage } else { self.health.diagnose(first_failed_at) }
    }

    pub fn company(&self, attempt: &Attempt) -> Company {
        let (failures, cap) = (attempt.failures(), self.cap(attempt.facts()));
        match attempt.suspicion() {
            Some(Suspicion { deaths: 1, is_charged: false, .. }) if self.can_spare_a_death(attempt) => {
                Company::AloneIfQuick
            }
            Some(suspicion) => Company::AloneAfterDeath(suspicion.patience(self.rules.crash_window)),
            None if !(1..cap).contains(&failures) => Company::Any,
            None => match self.batches.group_size(cap - failures - 1, cap) {
                Some(_) if failures + 1 == cap => Company::AloneAfterBatch,
                size => size.map_or(Company::Any, Company::Group),
            },
        }
    }

    /// Whether two deaths can be charged at once, and still leave it its last attempt.
    fn can_spare_a_death(&self, attempt: &Attempt) -> bool {
        attempt.failures().saturating_add(2) < self.cap(attempt.facts())
    }

    /// First deliveries must then pass `pay_for_first_delivery`.
    #[inline]
    pub fn is_braking(&self) -> bool {
        self.rules.brake && self.rules.mode.intervenes() && self.outages.is_queue_out()
    }

    pub fn pay_for_first_delivery(&mut self, now: Time) -> Result<(), Time> {
        if self.is_braking() {
            if now < self.brake_opens_at {
                return Err(self.brake_opens_at.min(now + PAUSE_RECHECK));
            }
            self.brake_opens_at = now + self.shortest_probe_gap();
        }
        Ok(())
    }

    fn waits_out_outages(&self, facts: Facts) -> bool {
        !self.rules.max_outage.is_zero() && self.cap(facts) > 1
    }

    /// Takes in the mark on a message that waits or arrives.
    pub fn learn_from(&mut self, retry: &WaitingRetry, now: Time) {
        if let Some(mark) = retry.outage {
            self.outages.learn(retry.facts.kind, mark, retry.first_failed_at, retry.failures > 1, now);
        }
    }

    pub fn waits_for_outage(&self, retry: &WaitingRetry) -> bool {
        self.outage_of(retry).is_some()
    }

    /// All that waits is due now, whether for its backoff or for an outage. The budget and a pause still apply.
    /// Returns false for what may be the same order again.
    pub fn retry_now(&mut self, now: Time) -> bool {
        let is_new = self.hurried_at.is_none_or(|at| now - at >= RETRY_SIGNAL_LASTS);
        self.hurried_at = is_new.then_some(now).or(self.hurried_at);
        is_new
    }

    pub(super) fn hurried_at(&self) -> Option<Time> {
        self.hurried_at
    }

    pub(super) fn is_hurried(&self, retry: &WaitingRetry) -> bool {
        retry.is_hurried || self.hurried_at >= Some(retry.waits_since)
    }

    /// The count with which a retry leaves. An operator who is wrong about the end of an outage must not spend a
    /// message's last attempt, so that one is free.
    pub(super) fn failures_at_release(&self, retry: &WaitingRetry, now: Time) -> u32 {
        let withheld = self.outage_for(retry).is_some_and(|scope| now < self.gives_up_at(retry, scope));
        let is_free = self.is_hurried(retry) && withheld && self.spare_attempts(retry) == 0;
        retry.failures.saturating_sub(is_free.into())
    }

    /// The outage that decides when this message is retried.
    pub(super) fn outage_of(&self, retry: &WaitingRetry) -> Option<Scope> {
        self.outage_for(retry).filter(|_| !self.is_hurried(retry))
    }

    fn outage_for(&self, retry: &WaitingRetry) -> Option<Scope> {
        // Its framework will act before the cap, and would have done so at once with no proxy.
        let is_frameworks = self.cap(retry.facts) > self.rules.max_attempts && self.spare_attempts(retry) > 0;
        let waits = self.waits_out_outages(retry.facts) && !is_frameworks;
        waits.then(|| self.outages.scope_of(retry.facts.kind, retry.outage))?
    }

    /// Those before its last.
    pub(super) fn spare_attempts(&self, retry: &WaitingRetry) -> u32 {
        self.cap(retry.facts).saturating_sub(retry.failures).saturating_sub(1)
    }

    /// When a message stops waiting for an outage to end.
    pub(super) fn gives_up_at(&self, retry: &WaitingRetry, scope: Scope) -> Time {
        // Held messages may fill the prefetch, and each that took a place would stop the queue for as long again.
        let began = self.outages.evidence(scope).filter(|_| self.rules.mode == Mode::Hold).map(|it| it.outage().start);
        retry.first_failed_at.min(began.unwrap_or(Time::NEVER)) + self.rules.max_outage
    }

    pub(super) fn shortest_probe_gap(&self) -> Duration {
        Duration::from_secs_f64(1.0 / self.rules.outage_rate)
    }

    /// An app that waits for a full batch would never run a single probe.
    pub(super) fn is_app_filling_a_batch(&self, time_to_fail: Duration, now: Time) -> bool {
        self.batches.size().is_some()
            && self.unsettled_since.is_some_and(|since| now - since >= self.rules.crash_window.max(time_to_fail))
    }

    /// Whether a message that is set aside waits as a copy in another queue. If not, it is held unacked.
    pub fn copies(&self, pending: Pending) -> bool {
        matches!(pending, Pending::Park { .. }) || self.rules.mode.may_wait()
    }

    /// What must still happen before the app sees a message that has just been delivered.
    pub fn review_arrival(&mut self, attempt: &mut Attempt, arrival: Arrival, now: Time) -> Option<Pending> {
        let retry = attempt.to_retry(0, now);
        self.learn_from(&retry, now);
        let outage = self.outage_of(&retry).filter(|scope| now < self.gives_up_at(&retry, *scope));
        let mark = outage.and_then(|_| self.outages.present_mark(retry.facts.kind));
        let history = attempt.history.as_mut()?;
        // A probe is let through. One that comes by itself is none, and nor may a probe be a last attempt.
        let is_unasked = matches!(arrival, Arrival::Early | Arrival::DeadLettered { is_unpaid: true, .. });
        let is_last = history.attempts.saturating_add(1) == self.cap(retry.facts);
        let is_spent = arrival.is_spent(history.attempts, self.cap(retry.facts));
        if mark.is_some() && history.pending.is_none() && !is_spent && (is_unasked || is_last) {
            (history.outage, history.pending) = (mark, Some(Pending::Retry { due_at: now }));
        }
        history.pending = self.pending_on_arrival(history, self.cap(retry.facts), arrival, now);
        history.pending
    }

    fn pending_on_arrival(&mut self, history: &History, cap: u32, arrival: Arrival, now: Time) -> Option<Pending> {
        match (history.pending, arrival) {
            (Some(Pending::Park { show_at }), _) if now >= show_at => None,
            (Some(pending), _) => Some(pending),
            (None, _) if arrival.is_spent(history.attempts, cap) => Some(Pending::Park { show_at: Time::NEVER }),
            // Those that have waited longer go first.
            (None, Arrival::DeadLettered { is_unpaid: true, .. }) => (now < self.retries_due_until
                || self.pay_for_retry(now).is_err())
            .then_some(Pending::Retry { due_at: now }),
            (None, _) => None,
        }
    }

    /// Pays for one retry, or says when to ask again.
    pub fn pay_for_retry(&mut self, now: Time) -> Result<(), Time> {
        if now < self.pause_unknown_until {
            return Err(now + PAUSE_RECHECK / 10);
        }
        if self.is_paused { Err(now + PAUSE_RECHECK) } else { self.budget.spend(now) }
    }

    /// Retries that are due have first call on the budget until then.
    pub fn reserve_budget(&mut self, until: Time) {
        self.retries_due_until = until;
    }

    /// A retry that was paid for has reached the app.
    pub fn retry_arrived(&mut self, now: Time) {
        self.budget.arrived(now);
        self.unsettled_since.get_or_insert(now);
    }

    pub fn time_to_gather_retries(&self, most: u32) -> Duration {
        self.budget.time_to_gather(most)
    }

    pub fn set_pause_unknown_until(&mut self, until: Time) {
        self.pause_unknown_until = until;
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Returns whether that is a change.
    pub fn set_paused(&mut self, is_paused: bool) -> bool {
        std::mem::replace(&mut self.is_paused, is_paused) != is_paused
    }
}

fn came_round(attempt: &Attempt) -> bool {
    attempt.history.as_ref().is_some_and(|history| history.came_round)
}

fn millis(duration: Duration) -> u32 {
    duration.as_millis().try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    const NOW: Time = Time::from_millis(1000);

    fn engine(mode: Mode) -> RetryEngine {
        RetryEngine::new(&Retry { mode, max_attempts: 2, ..Retry::default() }, NOW)
    }

    fn tell(engine: &mut RetryEngine, attempt: &mut Attempt, event: Event<'_>) -> (Counted, Next) {
        let consumer = Consumer { description: &Arc::default(), polls: false, is_cancelled: false, only_looks: false };
        let decision = engine.decide(attempt, consumer, event, true, NOW, &mut fastrand::Rng::with_seed(1));
        (decision.counted, decision.next)
    }

    #[test]
    fn a_requeue_waits_and_is_parked_at_the_cap() {
        let (mut engine, mut attempt) = (engine(Mode::Wait), Attempt::default());
        let failed = (Counted::Failure(Reason::RequeueLoop), Next::SetAside);
        assert_eq!(tell(&mut engine, &mut attempt, Event::Requeued), failed);
        assert!(matches!(attempt.pending(), Some(Pending::Retry { due_at }) if due_at > NOW));
        assert_eq!(tell(&mut engine, &mut attempt, Event::HandedBack), (Counted::HandedBack, Next::Remember));
        assert_eq!(tell(&mut engine, &mut attempt, Event::Requeued), failed);
        assert_eq!((attempt.failures(), attempt.pending()), (2, Some(Pending::Park { show_at: Time::NEVER })));
    }

    #[test]
    fn a_reject_is_the_apps_affair_until_it_loops_to_the_cap() {
        let looped = |attempts| Attempt {
            history: Some(Box::new(History { came_round: true, attempts, ..History::default() })),
            ..Attempt::default()
        };
        let takes_over = |mode, attempt| engine(mode).takes_over(&attempt, Event::Rejected);
        assert!(!takes_over(Mode::Wait, Attempt::default()) && !takes_over(Mode::Wait, looped(0)));
        assert!(takes_over(Mode::Hold, looped(1)) && !takes_over(Mode::Observe, looped(1)));
        let first = tell(&mut engine(Mode::Wait), &mut Attempt::default(), Event::Rejected);
        assert_eq!(first, (Counted::Discard, Next::Forget));
    }

    #[test]
    fn a_first_reject_that_was_the_last_attempt_gets_no_other_in_an_outage() {
        let mut engine = engine(Mode::Wait);
        (0..3).for_each(|_| _ = tell(&mut engine, &mut Attempt::default(), Event::Requeued));
        let history =
            Some(Box::new(History { came_round: true, attempts: 2, first_failed_at: Some(NOW), ..History::default() }));
        let arrival = Arrival::DeadLettered { for_the_first_time: true, is_unpaid: true };
        let pending = engine.review_arrival(&mut Attempt { history, ..Attempt::default() }, arrival, NOW);
        assert_eq!(pending, Some(Pending::Park { show_at: Time::NEVER }));
    }

    #[test]
    fn a_death_charges_only_a_lone_suspect() {
        let (mut engine, mut attempt) = (engine(Mode::Wait), Attempt::default());
        let mut die = |death, is_alone| {
            tell(&mut engine, &mut attempt, Event::Abandoned(&death, Scene { is_alone, ..Scene::default() }))
        };
        assert_eq!(die(Death::BrokerFailure, true), (Counted::Nothing, Next::Remember));
        assert_eq!(die(Death::Crash(None), false), (Counted::Suspect, Next::Remember));
        assert_eq!(die(Death::Crash(None), true), (Counted::Failure(Reason::CrashLoop), Next::SetAside));
        assert_eq!((attempt.failures(), attempt.suspicion().map(|suspicion| suspicion.deaths)), (1, Some(2)));
    }

    #[test]
    fn a_death_that_got_no_thorough_trial_is_charged_once_the_culprit_is_known() {
        let (mut engine, mut attempt) = (RetryEngine::new(&Retry::default(), NOW), Attempt::default());
        let steps = [false, false, true, true].map(|is_alone| {
            let death = &Death::Crash(None);
            tell(&mut engine, &mut attempt, Event::Abandoned(death, Scene { is_alone, ..Scene::default() }));
            (attempt.failures(), engine.company(&attempt) == Company::AloneIfQuick)
        });
        assert_eq!(steps, [(0, true), (0, false), (2, false), (3, false)]);
    }

    #[test]
    fn one_recover_and_two_shutdowns_are_let_pass() {
        let recover = Event::Abandoned(&Death::Recover, Scene { is_alone: true, ..Scene::default() });
        for (event, expected) in
            [(recover, [0, 1, 2]), (Event::RequeuedAndLeft, [0, 0, 1]), (Event::HandedBack, [0; 3])]
        {
            let (mut engine, mut attempt) = (engine(Mode::Wait), Attempt::default());
            assert_eq!([(); 3].map(|()| (tell(&mut engine, &mut attempt, event), attempt.failures()).1), expected);
        }
    }

    #[test]
    fn a_doubtful_timeout_or_a_silence_is_charged_with_the_second() {
        let cancel = Death::ConsumerTimeout { after: Duration::ZERO, is_certain: false };
        for death in [cancel, Death::Silence { since: NOW }] {
            let (mut engine, mut attempt) = (RetryEngine::new(&Retry::default(), NOW), Attempt::default());
            let event = Event::Abandoned(&death, Scene { is_oldest: true, ..Scene::default() });
            assert_eq!([(); 3].map(|()| (tell(&mut engine, &mut attempt, event), attempt.failures()).1), [0, 2, 3]);
        }
    }

    #[test]
    fn a_last_attempt_that_arrives_in_an_outage_goes_back_to_wait() {
        let mut engine = engine(Mode::Wait);
        let mut attempts = [(); 3].map(|()| Attempt::default());
        for attempt in &mut attempts {
            tell(&mut engine, attempt, Event::Requeued);
        }
        let mut arrive = |now| {
            attempts[0].history.as_mut().unwrap().pending = None;
            engine.review_arrival(&mut attempts[0], Arrival::Otherwise, now).is_some()
        };
        assert_eq!([0, 3599, 3600].map(|seconds| arrive(NOW + Duration::from_secs(seconds))), [true, true, false]);
    }

    #[test]
    fn a_framework_gets_its_deliveries_unless_the_cap_is_set() {
        let facts = Facts { framework_cap: 24, ..Facts::default() };
        let cap =
            |defer_to_frameworks| RetryEngine::new(&Retry { defer_to_frameworks, ..Retry::default() }, NOW).cap(facts);
        assert_eq!([true, false].map(cap), [24, 5]);
    }

    #[test]
    fn a_return_from_the_apps_loop_waits_behind_retries_that_are_due() {
        let (mut engine, history) = (engine(Mode::Wait), History::default());
        let arrival = Arrival::DeadLettered { for_the_first_time: true, is_unpaid: true };
        assert_eq!(engine.pending_on_arrival(&history, 2, arrival, NOW), None);
        let later = NOW + Duration::from_secs(5);
        engine.reserve_budget(Time::NEVER);
        assert_eq!(engine.pending_on_arrival(&history, 2, arrival, later), Some(Pending::Retry { due_at: later }));
    }
}
