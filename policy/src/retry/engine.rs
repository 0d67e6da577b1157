//! One queue's retry decisions. The engine is told what happened to a message, and says what to do.
//!
//! | It is told | By | And answers |
//! | --- | --- | --- |
//! | A message that has failed before is delivered | `review_arrival` | Whether it must wait or be parked first |
//! | A delivery has ended | `decide` | What that counts as, and what becomes of the message |
//! | The app has published a message again | `republished` | |
//! | A second has passed | `review` | Which outages began or ended, and the queue's condition |
//!
//! The rules lie in its parts, which it keeps up to date and lends out: `Health` has the recent outcomes, `Outages`
//! knows which kinds of message are down, `Batches` knows whether the app fails whole batches, and `Pacer` says
//! whether a retry may go now.

use std::time::Duration;

use super::arrival::Arrival;
use super::backoff::{Verdict, cap, judge};
use super::batches::Batches;
use super::budget::Budget;
use super::charge::{Charge, Finding, examine};
use super::death::{Consumer, Death};
use super::event::{Counted, Decision, Event, Next};
use super::evidence::Failed;
use super::facts::{Facts, Kind};
use super::health::{Condition, Diagnosis, Health, Signs};
use super::history::{Attempt, Failure, History, OutageMark, Pending, Reason, WaitingRetry};
use super::outages::Outages;
use super::pacer::Pacer;
use super::republishes::Republishes;
use super::schedule::Schedule;
use super::separation::Separation;
use super::tracked::OutageNews;
use crate::{Mode, Retry, Time};

/// An idle kind is remembered for twice `max_outage`, so that it outlasts the messages that wait for it. Where that
/// setting is short, this still covers a kind whose messages are rare.
const KINDS_KEPT_AT_LEAST: Duration = Duration::from_secs(3600);

pub struct RetryEngine {
    /// These have the mode in force, which need not be the setting.
    rules: Retry,
    health: Health,
    pacer: Pacer,
    outages: Outages,
    batches: Batches,
    republishes: Republishes,
    /// When the app last settled a message that was no success.
    rejected_at: Time,
    /// When an operator last ran `damper retry`.
    retry_ordered_at: Option<Time>,
    has_charged_any: bool,
}

/// The settings and the parts.
impl RetryEngine {
    pub fn new(rules: &Retry, now: Time) -> Self {
        Self {
            rules: rules.clone(),
            health: Health::default(),
            pacer: Pacer::new(rules, now),
            outages: Outages::default(),
            batches: Batches::default(),
            republishes: Republishes::default(),
            rejected_at: Time::EPOCH,
            retry_ordered_at: None,
            has_charged_any: false,
        }
    }

    pub fn set_rules(&mut self, rules: &Retry, now: Time) {
        self.rules = rules.clone();
        self.pacer.budget = Budget::new(rules, now);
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

    pub fn pacer(&mut self) -> &mut Pacer {
        &mut self.pacer
    }

    pub(crate) fn schedule(&self) -> Schedule<'_> {
        Schedule { rules: &self.rules, outages: &self.outages, retry_ordered_at: self.retry_ordered_at }
    }
}

/// Questions, which change nothing.
impl RetryEngine {
    /// How many deliveries a message gets.
    pub fn cap(&self, facts: Facts) -> u32 {
        cap(&self.rules, facts)
    }

    /// Whether damper must keep this nack or reject from the broker, and settle the message itself.
    pub fn takes_over(&self, attempt: &Attempt, event: Event<'_>) -> bool {
        if !self.rules.mode.intervenes() {
            return false;
        }
        match event {
            Event::Requeued => true,
            // The app's own dead-letter loop goes on until the message reaches the cap.
            Event::Rejected => attempt.came_round() && attempt.number() >= self.cap(attempt.facts()),
            _ => false,
        }
    }

    /// Whether damper has had to retry a message of this queue, and still would.
    pub fn may_take_over(&self) -> bool {
        self.has_charged_any && self.rules.mode.intervenes()
    }

    /// Whether a message that is set aside waits as a copy in another queue. If not, it is held unacked.
    pub fn copies(&self, pending: Pending) -> bool {
        match pending {
            Pending::Park { .. } => true,
            Pending::Retry { .. } => self.rules.mode.may_wait(),
        }
    }

    /// Whether a message that the consumer held may have caused its death.
    pub fn suspects(&self, attempt: &Attempt, consumer: Consumer<'_>, death: &Death, now: Time) -> bool {
        death.suspects(attempt, consumer, self.rules.crash_window, now)
    }

    pub(crate) fn separation(&self, attempt: &Attempt) -> Separation {
        Separation::of(attempt, &self.rules, &self.batches)
    }

    /// Why a message that is to be parked has failed.
    pub fn diagnose(&self, first_failed_at: Time, failed_in_outage: bool) -> Diagnosis {
        if failed_in_outage { Diagnosis::Outage } else { self.health.diagnose(first_failed_at) }
    }

    /// Whether first deliveries must trickle.
    #[inline]
    pub fn is_braking(&self) -> bool {
        self.rules.brake && self.rules.mode.intervenes() && self.outages.is_queue_out()
    }

    /// Whether the kind of a message that is acked now is worth reading its headers for.
    #[inline]
    pub fn wants_kind(&self, now: Time) -> bool {
        self.outages.wants_kind(now) || !self.republishes.is_empty()
    }

    /// When the app last settled a message, in any way.
    pub fn settled_at(&self) -> Time {
        let acked_at = self.health.last_success().unwrap_or(Time::EPOCH);
        acked_at.max(self.rejected_at)
    }
}

/// A message is delivered.
impl RetryEngine {
    /// Lets a first delivery through, or says when to ask again.
    pub(crate) fn pass_brake(&mut self, now: Time) -> Result<(), Time> {
        if !self.is_braking() {
            return Ok(());
        }
        self.pacer.pass_brake(self.rules.outage_gap(), now)
    }

    /// What must still happen before the app sees a message that has just been delivered.
    pub fn review_arrival(&mut self, attempt: &mut Attempt, arrival: Arrival, now: Time) -> Option<Pending> {
        let retry = attempt.to_retry(0, now);
        self.outages.learn_from(&retry, now);
        let cap = self.cap(retry.facts);
        let history = attempt.history.as_mut()?;

        // In an outage only a probe may reach the app. Damper chooses those, and none is a last attempt.
        let is_last_attempt = history.attempts.saturating_add(1) == cap;
        let is_no_probe = arrival.is_unasked() || is_last_attempt;
        let would_reach_app = history.pending.is_none() && !arrival.is_spent(history.attempts, cap);
        if is_no_probe
            && would_reach_app
            && let Some(mark) = self.outage_to_wait_for(&retry, now)
        {
            history.outage = Some(mark);
            history.pending = Some(Pending::Retry { due_at: now });
        }

        history.pending = self.pending_on_arrival(history, cap, arrival, now);
        history.pending
    }

    /// The outage that goes on now, unless this message has waited for it long enough.
    fn outage_to_wait_for(&self, retry: &WaitingRetry, now: Time) -> Option<OutageMark> {
        let scope = self.schedule().awaited_outage(retry)?;
        if now >= self.schedule().gives_up_at(retry, scope) {
            return None;
        }
        self.outages.present_mark(retry.facts.kind)
    }

    fn pending_on_arrival(&mut self, history: &History, cap: u32, arrival: Arrival, now: Time) -> Option<Pending> {
        match history.pending {
            // It could not be parked in time, so the app gets another try.
            Some(Pending::Park { show_at }) if now >= show_at => return None,
            Some(pending) => return Some(pending),
            None => {}
        }
        if arrival.is_spent(history.attempts, cap) {
            return Some(Pending::Park { show_at: Time::NEVER });
        }
        if arrival.is_unpaid() && !self.pacer.pay_for_dead_lettered(now) {
            return Some(Pending::Retry { due_at: now });
        }
        None
    }

    /// A retry that was paid for has reached the app.
    pub fn retry_arrived(&mut self, now: Time) {
        self.pacer.budget.arrived(now);
        self.batches.retry_arrived(now);
    }
}

/// A delivery ends.
impl RetryEngine {
    /// The app has requeued a message, which is judged only after a grace. Returns the time to give `decide` then, so
    /// that the failure keeps its place among the successes that come meanwhile.
    pub fn note_requeue(&mut self, attempt: &Attempt, now: Time) -> Time {
        self.outages.watch(attempt.facts().kind, now);
        self.outages.next_moment(now)
    }

    /// Counts the end of a delivery, and brings the message's history up to date.
    ///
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
        match event {
            Event::Acked => Decision { counted: self.count_ack(attempt, at), next: Next::Forget },
            _ => self.decide_failure(attempt, consumer, event, can_set_aside, at, random),
        }
    }

    #[inline]
    fn count_ack(&mut self, attempt: &Attempt, at: Time) -> Counted {
        self.batches.app_settled();
        if !self.republishes.is_empty() && self.republishes.cancels_ack(attempt.facts().kind, at) {
            self.rejected_at = at;
            return Counted::EmptyAck;
        }
        let kind_if_read = attempt.facts.get().map(|facts| facts.kind);
        self.count_success(kind_if_read, at);
        if attempt.failures() > 0 {
            self.pacer.budget.retry_ended(true, at);
            self.batches.retry_succeeded();
        }
        Counted::Success
    }

    #[inline]
    fn count_success(&mut self, kind: Option<Kind>, at: Time) {
        self.health.succeeded(at);
        self.pacer.budget.earn(at);
        self.outages.succeeded(kind, at);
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
        if matches!(event, Event::Requeued | Event::Rejected) {
            self.rejected_at = self.rejected_at.max(at);
        }
        let charge = match examine(attempt, consumer, event, &self.rules, at) {
            Finding::NotCharged(counted) => return Decision { counted, next: Next::Remember },
            Finding::Discarded => {
                self.count_discard(attempt, at);
                return Decision { counted: Counted::Discard, next: Next::Forget };
            }
            Finding::Charged(charge) => charge,
        };
        let next = match event {
            _ if can_set_aside && charge.may_set_aside => Next::SetAside,
            // The broker dead-letters it, and keeps the count in `x-death`.
            Event::Rejected => Next::Forget,
            _ => Next::Remember,
        };

        // `note_requeue` has given a requeue its moment already.
        let at = if event.is_judged_late() { at } else { self.outages.next_moment(at) };
        let reason = charge.reason;
        clear_what_is_disproved(attempt.history_mut(), event);
        self.charge(attempt, consumer, charge, at, random);
        if reason == Reason::RepublishLoop {
            // `republished` has counted it already.
            return Decision { counted: Counted::Nothing, next };
        }
        self.health.failed(at);
        Decision { counted: Counted::Failure(reason), next }
    }

    /// A discarded message may come round the app's own loop, and this is then its first failure.
    fn count_discard(&mut self, attempt: &Attempt, now: Time) {
        let at = self.outages.next_moment(now);
        self.health.failed(at);
        self.count_failure(attempt.facts(), Failed::without_history(attempt.number(), at));
    }

    /// Raises the message's count, and decides whether it is retried or parked.
    fn charge(
        &mut self,
        attempt: &mut Attempt,
        consumer: Consumer<'_>,
        charge: Charge,
        at: Time,
        random: &mut fastrand::Rng,
    ) {
        self.has_charged_any = true;
        let facts = attempt.facts();
        let attempts = attempt.number();
        let history = attempt.history_mut();
        let first_failed_at = *history.first_failed_at.get_or_insert(at);

        let has_waited = history.outage.is_some();
        let failed = Failed { at, first_failed_at, attempts, has_waited, came_round: history.came_round };
        let mark = self.count_failure(facts, failed);
        self.outages.note_retried(facts.kind);
        history.outage = if self.schedule().waits_out_outages(facts) { mark } else { None };

        history.attempts = attempts.saturating_add(charge.earlier_crashes);
        history.pending = Some(match judge(&self.rules, history.attempts, self.cap(facts), random) {
            Verdict::RetryAfter(delay) => Pending::Retry { due_at: at + delay },
            Verdict::Park => Pending::Park { show_at: Time::NEVER },
        });
        history.failure = Some(Failure {
            at,
            reason: charge.reason,
            handling_millis: charge.handling_millis,
            consumer: consumer.description.clone(),
            error: charge.error,
        });
    }

    /// Returns a mark for the message if it failed in an outage.
    fn count_failure(&mut self, facts: Facts, failed: Failed) -> Option<OutageMark> {
        self.batches.app_settled();
        let was_retry = failed.attempts > 1;
        if was_retry {
            self.pacer.budget.retry_ended(false, failed.at);
        } else if self.rules.mode == Mode::Hold {
            // In this mode `max_outage` counts from an outage's beginning, which may be long past.
            self.outages.restart_if_idle(facts.kind, failed.at);
        }
        self.outages.failed(facts.kind, failed)
    }
}

/// Other events.
impl RetryEngine {
    /// The app has published a message again. `failures` is its framework's count, if it has one.
    pub fn republished(&mut self, kind: Kind, failures: Option<u32>, now: Time) {
        self.republishes.republished(kind, now);
        let Some(attempts) = failures else {
            // The app may mean to send an equal body, so this alone never shows an outage.
            self.health.count_toward_storm(now);
            return;
        };
        self.health.failed(now);
        // Where republishes are capped, the message counts toward an outage when it comes back.
        if !self.rules.caps_republishes() {
            let at = self.outages.next_moment(now);
            self.outages.failed(kind, Failed::without_history(attempts, at));
            self.outages.note_retried(kind);
        }
    }

    /// Makes all that waits due now, whether it waits for its backoff or for an outage. The budget and a pause still
    /// apply.
    pub fn retry_now(&mut self, now: Time) {
        self.retry_ordered_at = Some(now);
    }

    /// Returns the queue's condition if it has changed, and the outages that have begun or ended.
    pub fn review(&mut self, is_stalled: bool, now: Time) -> (Option<Condition>, Vec<OutageNews>) {
        for kind in self.republishes.take_successes(self.rules.crash_window, now) {
            self.count_success(Some(kind), now);
        }
        let kinds_kept_for = self.rules.max_outage.saturating_mul(2).max(KINDS_KEPT_AT_LEAST);
        let news = self.outages.review(kinds_kept_for, now);
        let signs =
            Signs { is_in_outage: self.outages.is_evident(), is_stalled, last_success: self.outages.last_success() };
        (self.health.review(signs, now), news)
    }
}

/// A message that now fails in one way is cleared of the others that it was suspected of.
fn clear_what_is_disproved(history: &mut History, event: Event<'_>) {
    let has_killed_consumer = matches!(event, Event::Abandoned(..));
    if !has_killed_consumer {
        history.suspicion = None;
    }
    let is_loop_that_got_passes =
        matches!(event, Event::RequeuedAndLeft | Event::Abandoned(Death::Recover, _) | Event::CameBack(_));
    if !is_loop_that_got_passes {
        history.passes = 0;
    }
}

#[cfg(test)]
mod tests {

    use std::rc::Rc;

    use super::*;
    use crate::Circumstances;

    const NOW: Time = Time::from_millis(1000);

    fn engine(mode: Mode) -> RetryEngine {
        RetryEngine::new(&Retry { mode, max_attempts: 2, ..Retry::default() }, NOW)
    }

    fn tell(engine: &mut RetryEngine, attempt: &mut Attempt, event: Event<'_>) -> (Counted, Next) {
        let consumer = Consumer { description: &Rc::default(), polls: false, is_cancelled: false, only_looks: false };
        let decision = engine.decide(attempt, consumer, event, true, NOW, &mut fastrand::Rng::with_seed(1));
        (decision.counted, decision.next)
    }

    /// One message meets the same event three times.
    fn counts_after_each_of_three(engine: &mut RetryEngine, event: Event<'_>) -> [u32; 3] {
        let mut attempt = Attempt::default();
        [event; 3].map(|event| {
            tell(engine, &mut attempt, event);
            attempt.failures()
        })
    }

    #[test]
    fn a_requeue_waits_and_is_parked_at_the_cap() {
        let mut engine = engine(Mode::Wait);
        let mut attempt = Attempt::default();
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
        for _ in 0..3 {
            tell(&mut engine, &mut Attempt::default(), Event::Requeued);
        }
        let history =
            Some(Box::new(History { came_round: true, attempts: 2, first_failed_at: Some(NOW), ..History::default() }));
        let arrival = Arrival::DeadLettered { for_the_first_time: true, is_unpaid: true };
        let pending = engine.review_arrival(&mut Attempt { history, ..Attempt::default() }, arrival, NOW);
        assert_eq!(pending, Some(Pending::Park { show_at: Time::NEVER }));
    }

    #[test]
    fn a_death_charges_only_a_lone_suspect() {
        let mut engine = engine(Mode::Wait);
        let mut attempt = Attempt::default();
        let mut die = |death, is_alone| {
            tell(
                &mut engine,
                &mut attempt,
                Event::Abandoned(&death, Circumstances { is_alone, ..Circumstances::default() }),
            )
        };
        assert_eq!(die(Death::BrokerFailure, true), (Counted::Nothing, Next::Remember));
        assert_eq!(die(Death::Crash(None), false), (Counted::Suspect, Next::Remember));
        assert_eq!(die(Death::Crash(None), true), (Counted::Failure(Reason::CrashLoop), Next::SetAside));
        assert_eq!((attempt.failures(), attempt.suspicion().map(|suspicion| suspicion.deaths)), (1, Some(2)));
    }

    #[test]
    fn a_death_that_got_no_thorough_trial_is_charged_once_the_culprit_is_known() {
        let mut engine = RetryEngine::new(&Retry::default(), NOW);
        let mut attempt = Attempt::default();
        let steps = [false, false, true, true].map(|is_alone| {
            let death = &Death::Crash(None);
            tell(
                &mut engine,
                &mut attempt,
                Event::Abandoned(death, Circumstances { is_alone, ..Circumstances::default() }),
            );
            (attempt.failures(), engine.separation(&attempt) == Separation::AloneIfQuick)
        });
        assert_eq!(steps, [(0, true), (0, false), (2, false), (3, false)]);
    }

    #[test]
    fn one_recover_and_two_shutdowns_are_let_pass() {
        let recover = Event::Abandoned(&Death::Recover, Circumstances { is_alone: true, ..Circumstances::default() });
        for (event, expected) in
            [(recover, [0, 1, 2]), (Event::RequeuedAndLeft, [0, 0, 1]), (Event::HandedBack, [0; 3])]
        {
            let mut engine = engine(Mode::Wait);
            assert_eq!(counts_after_each_of_three(&mut engine, event), expected);
        }
    }

    #[test]
    fn a_doubtful_timeout_or_a_silence_is_charged_with_the_second() {
        let cancel = Death::ConsumerTimeout { after: Duration::ZERO, is_certain: false };
        for death in [cancel, Death::Silence { since: NOW }] {
            let mut engine = RetryEngine::new(&Retry::default(), NOW);
            let event = Event::Abandoned(&death, Circumstances { is_oldest: true, ..Circumstances::default() });
            assert_eq!(counts_after_each_of_three(&mut engine, event), [0, 2, 3]);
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
        let mut engine = engine(Mode::Wait);
        let history = History::default();
        let arrival = Arrival::DeadLettered { for_the_first_time: true, is_unpaid: true };
        assert_eq!(engine.pending_on_arrival(&history, 2, arrival, NOW), None);
        let later = NOW + Duration::from_secs(5);
        engine.pacer().reserve(Time::NEVER);
        assert_eq!(engine.pending_on_arrival(&history, 2, arrival, later), Some(Pending::Retry { due_at: later }));
    }
}
