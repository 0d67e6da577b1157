//! Messages that wait for a retry, in a wait queue's window or held unacked, and which of them goes next.
//!
//! ```text
//!            ┌─▶ waits for its backoff ── due ──────────────────────┐
//!            │      │ an outage has        ▲ the outage is over,    ├─ the budget pays ─▶ `take`
//! `push` ────┤      ▼ begun meanwhile      │ or `damper retry`      │
//!            └─▶ waits for an outage ──── a probe, or its deadline ─┘
//! ```
//!
//! Say that three mails wait for the mail server, and an order has failed once. The order goes as soon as its backoff
//! is over. Of the mails, the one with most attempts left goes now and then as a probe, and the others stay until it
//! succeeds. Each outage has an `OutageLine`, which picks its probes.

use std::collections::BTreeMap;
use std::time::Duration;

use super::engine::RetryEngine;
use super::history::WaitingRetry;
use super::outage_line::{Entry, OutageLine, Probing, Rank};
use super::schedule::Schedule;
use super::tracked::Scope;
use crate::Time;

/// The success that ends an outage may come on any connection, and does not wake this line.
const LOOK_FOR_RECOVERY_EVERY: Duration = Duration::from_millis(250);
/// A burst of retries must not check every outage for each of them. This is well under the time between two looks.
const REVIEW_OUTAGES_AT_MOST_EVERY: Duration = Duration::from_millis(50);
/// A retry that is due keeps its claim on the budget for this long past the time when it will pay, since timers lag.
const BUDGET_RESERVED_FOR: Duration = Duration::from_millis(100);

pub struct RetryLine<T> {
    /// Those that wait only for their backoff and the budget.
    by_due: BTreeMap<DueKey, (WaitingRetry, T)>,
    /// None of these is empty.
    in_outages: BTreeMap<Scope, OutageLine<T>>,
    outages_reviewed_at: Time,
    /// The operator's last `damper retry` that this line has heeded.
    heeded_order_at: Option<Time>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DueKey {
    due_at: Time,
    serial: u64,
}

/// Where a message stands in the line.
#[derive(Clone, Copy)]
enum Place {
    ByDue(DueKey),
    InOutage(Scope, Rank),
}

impl Place {
    fn outage(self) -> Option<Scope> {
        match self {
            Self::ByDue(_) => None,
            Self::InOutage(scope, _) => Some(scope),
        }
    }
}

impl<T> Default for RetryLine<T> {
    fn default() -> Self {
        Self {
            by_due: BTreeMap::new(),
            in_outages: BTreeMap::new(),
            outages_reviewed_at: Time::EPOCH,
            heeded_order_at: None,
        }
    }
}

impl<T> RetryLine<T> {
    pub fn len(&self) -> usize {
        self.by_due.len() + self.waiting_for_outages()
    }

    pub fn is_empty(&self) -> bool {
        self.by_due.is_empty() && self.in_outages.is_empty()
    }

    pub fn waiting_for_outages(&self) -> usize {
        self.in_outages.values().map(OutageLine::len).sum()
    }

    pub fn items(&self) -> impl Iterator<Item = &T> {
        self.places().map(|(_, item)| item)
    }

    pub fn any(&self) -> Option<&T> {
        self.items().next()
    }

    fn places(&self) -> impl Iterator<Item = (Place, &T)> {
        let by_due = self.by_due.iter().map(|(key, (_, item))| (Place::ByDue(*key), item));
        let in_outages = self.in_outages.iter().flat_map(|(scope, line)| {
            line.entries().map(move |(rank, entry)| (Place::InOutage(*scope, *rank), &entry.item))
        });
        by_due.chain(in_outages)
    }

    /// When the first is due, of those that no outage holds back.
    pub fn next_due_at(&self) -> Time {
        self.by_due.keys().next().map_or(Time::NEVER, |key| key.due_at)
    }

    /// Whether this line already has messages that wait for the same outage as this one would.
    pub fn has_others_like(&self, retry: &WaitingRetry, engine: &RetryEngine) -> bool {
        engine.schedule().awaited_outage(retry).is_some_and(|scope| self.in_outages.contains_key(&scope))
    }

    /// Takes the outage that this sidecar has heard least of, and says when it last saw an outcome that could have
    /// ended it.
    pub fn outages_heard_at(&self, engine: &RetryEngine) -> Time {
        let awaited = self.in_outages.keys().filter_map(|scope| engine.outages().evidence(*scope));
        let ongoing = awaited.filter(|evidence| evidence.in_outage());
        ongoing.map(|evidence| evidence.heard_at()).min().unwrap_or(Time::NEVER)
    }

    pub fn push(&mut self, mut retry: WaitingRetry, item: T, engine: &mut RetryEngine, now: Time) {
        engine.outages_mut().learn_from(&retry, now);
        retry.due_at = retry.due_at.min(retry.expires_at);
        self.insert(retry, item, engine);
    }

    /// Puts a message where it belongs as things stand now.
    fn insert(&mut self, mut retry: WaitingRetry, item: T, engine: &mut RetryEngine) {
        if engine.schedule().is_made_due(&retry) {
            retry.due_at = retry.due_at.min(retry.waits_since);
        }
        if let Some(scope) = engine.schedule().awaited_outage(&retry)
            && let Some(tracked) = engine.outages_mut().tracked(scope)
        {
            let waiter = tracked.add_waiter();
            let schedule = engine.schedule();
            let deadline = outage_wait_ends_at(&retry, scope, schedule).min(retry.expires_at);
            let spare_attempts = schedule.spare_attempts(&retry);
            let line = self.in_outages.entry(scope).or_insert_with(OutageLine::new);
            line.insert(Entry { retry, item, spare_attempts, deadline, _waiter: waiter });
        } else {
            self.by_due.insert(DueKey { due_at: retry.due_at, serial: retry.serial }, (retry, item));
        }
    }

    /// Takes the next retry and pays for it, or says when to ask again. The whole backlog is `backlog_scale` times what
    /// is in this line.
    pub fn take(&mut self, engine: &mut RetryEngine, backlog_scale: f64, now: Time) -> Result<(WaitingRetry, T), Time> {
        self.heed_retry_order(engine);
        self.review_outages(engine, now);
        loop {
            let place = self.find_due(engine, backlog_scale, now)?;
            let mut retry = *self.get(place).ok_or(Time::NEVER)?;

            // One that has expired only goes to meet its queue's dead-lettering, and costs the app nothing.
            let has_expired = now >= retry.expires_at;
            if !has_expired {
                let is_misplaced = engine.schedule().awaited_outage(&retry) != place.outage();
                if is_misplaced {
                    let item = self.remove(place).ok_or(Time::NEVER)?;
                    self.insert(retry, item, engine);
                    continue;
                }
                pay(engine, place, now)?;
            }

            let item = self.remove(place).ok_or(Time::NEVER)?;
            retry.failures = engine.schedule().failures_at_release(&retry, now);
            return Ok((retry, item));
        }
    }

    /// A retry that waits for no outage comes before any that does.
    fn find_due(&self, engine: &mut RetryEngine, backlog_scale: f64, now: Time) -> Result<Place, Time> {
        if let Some(first) = self.by_due.keys().next()
            && now >= first.due_at
        {
            return Ok(Place::ByDue(*first));
        }
        let next_of_each = self.in_outages.iter().filter_map(|(&scope, line)| {
            let (at, rank) = next_in_outage(line, scope, engine, backlog_scale, now)?;
            Some((at, rank, scope))
        });
        let Some((at, rank, scope)) = next_of_each.min() else { return Err(self.next_due_at()) };
        if now < at {
            return Err(at.min(self.next_due_at()).min(now + LOOK_FOR_RECOVERY_EVERY));
        }
        Ok(Place::InOutage(scope, rank))
    }

    fn get(&self, place: Place) -> Option<&WaitingRetry> {
        match place {
            Place::ByDue(key) => self.by_due.get(&key).map(|(retry, _)| retry),
            Place::InOutage(scope, rank) => self.in_outages.get(&scope)?.get(rank).map(|entry| &entry.retry),
        }
    }

    fn remove(&mut self, place: Place) -> Option<T> {
        match place {
            Place::ByDue(key) => self.by_due.remove(&key).map(|(_, item)| item),
            Place::InOutage(scope, rank) => {
                let line = self.in_outages.get_mut(&scope)?;
                let entry = line.remove(rank)?;
                if line.len() == 0 {
                    self.in_outages.remove(&scope);
                }
                Some(entry.item)
            }
        }
    }

    /// After an operator's `damper retry`, every message is placed anew, which makes those due that waited by then.
    fn heed_retry_order(&mut self, engine: &mut RetryEngine) {
        let ordered_at = engine.schedule().retry_ordered_at;
        if self.heeded_order_at == ordered_at {
            return;
        }
        let before = std::mem::take(self);
        self.heeded_order_at = ordered_at;
        for (retry, item) in before.by_due.into_values() {
            self.insert(retry, item, engine);
        }
        self.insert_anew(before.in_outages.into_values(), engine);
    }

    /// Places anew the messages whose outage is over, or whose deadline has come closer.
    fn review_outages(&mut self, engine: &mut RetryEngine, now: Time) {
        if self.in_outages.is_empty() || now - self.outages_reviewed_at < REVIEW_OUTAGES_AT_MOST_EVERY {
            return;
        }
        self.outages_reviewed_at = now;
        let mut outdated = Vec::new();
        for (scope, line) in std::mem::take(&mut self.in_outages) {
            if is_outdated(&line, scope, engine.schedule()) {
                outdated.push(line);
            } else {
                self.in_outages.insert(scope, line);
            }
        }
        self.insert_anew(outdated, engine);
    }

    fn insert_anew(&mut self, lines: impl IntoIterator<Item = OutageLine<T>>, engine: &mut RetryEngine) {
        for entry in lines.into_iter().flat_map(OutageLine::into_entries) {
            self.insert(entry.retry, entry.item, engine);
        }
    }

    /// Takes out the last to be due, if that is after `time`.
    pub fn take_due_after(&mut self, time: Time) -> Option<T> {
        let last = *self.by_due.keys().next_back()?;
        if last.due_at <= time {
            return None;
        }
        self.remove(Place::ByDue(last))
    }

    /// Takes out the worst probe of the outage that has most messages here, if those are more than `keep`.
    pub fn take_from_largest_outage(&mut self, keep: usize) -> Option<T> {
        let (&scope, line) = self.in_outages.iter().max_by_key(|(_, line)| line.len())?;
        if line.len() <= keep {
            return None;
        }
        self.remove(Place::InOutage(scope, line.worst_rank()?))
    }

    /// Takes out those that `leaves` picks, whatever they wait for.
    pub fn take_if(&mut self, leaves: impl Fn(&T) -> bool) -> Vec<T> {
        let leaving: Vec<Place> = self.places().filter(|(_, item)| leaves(item)).map(|(place, _)| place).collect();
        leaving.into_iter().filter_map(|place| self.remove(place)).collect()
    }
}

/// A message waits out its backoff even if it has given up on the outage.
fn outage_wait_ends_at(retry: &WaitingRetry, scope: Scope, schedule: Schedule<'_>) -> Time {
    schedule.gives_up_at(retry, scope).max(retry.due_at)
}

/// The first message stands for its line. A deadline comes closer when `max_outage` is lowered, for example.
fn is_outdated<T>(line: &OutageLine<T>, scope: Scope, schedule: Schedule<'_>) -> bool {
    let Some(first) = line.best_probe() else { return true };
    let is_outage_over = schedule.awaited_outage(&first.retry) != Some(scope);
    let is_deadline_closer = outage_wait_ends_at(&first.retry, scope, schedule) < first.deadline;
    is_outage_over || is_deadline_closer
}

/// When the next message of one outage goes, and which. Also notes the outage's first deadline for the status.
fn next_in_outage<T>(
    line: &OutageLine<T>,
    scope: Scope,
    engine: &mut RetryEngine,
    backlog_scale: f64,
    now: Time,
) -> Option<(Time, Rank)> {
    // A probe that only hangs must not be taken for a batch that fills.
    let patience = engine.rules().crash_window.max(line.best_probe()?.retry.time_to_fail());
    let probing = Probing {
        shortest_gap: engine.rules().outage_gap(),
        backlog_scale,
        is_app_filling_a_batch: engine.batches().is_app_filling_one(patience, now),
    };
    let tracked = engine.outages_mut().tracked(scope)?;
    tracked.gives_up_at = line.first_deadline();
    line.next(&tracked.evidence, probing)
}

/// Pays for the retry at this place, or says when to ask again. One that waited for an outage counts as its probe.
fn pay(engine: &mut RetryEngine, place: Place, now: Time) -> Result<(), Time> {
    if let Err(again_at) = engine.pacer().pay_for_retry(now) {
        engine.pacer().reserve(again_at + BUDGET_RESERVED_FOR);
        return Err(again_at);
    }
    if let Some(scope) = place.outage()
        && let Some(tracked) = engine.outages_mut().tracked(scope)
    {
        tracked.evidence.probed(now);
    }
    Ok(())
}

#[cfg(test)]
mod tests {

    use std::rc::Rc;

    use super::*;
    use crate::{Attempt, Consumer, Event, Facts, Kind, OutageMark, Retry};

    const START: Time = Time::from_millis(1_000_000);
    const MAIL: Kind = Kind::new(1);

    fn second(count: u64) -> Time {
        START + Duration::from_secs(count)
    }

    /// Message `n` has failed `failures[n]` times, in an outage of its kind.
    fn in_outage(failures: &[u32]) -> (RetryLine<u64>, RetryEngine) {
        in_slow_outage(failures, Duration::ZERO)
    }

    fn in_slow_outage(failures: &[u32], handling: Duration) -> (RetryLine<u64>, RetryEngine) {
        let mut line = RetryLine::default();
        let mut engine = RetryEngine::new(&Retry::default(), START);
        let outage = Some(OutageMark { of_kind: true, of_queue: false, at: START, ended_at: None });
        for (serial, &failures) in (0..).zip(failures) {
            line.push(WaitingRetry { failures, outage, handling, ..waiting(serial, MAIL) }, serial, &mut engine, START);
        }
        (line, engine)
    }

    fn waiting(serial: u64, kind: Kind) -> WaitingRetry {
        let facts = Facts { kind, ..Facts::default() };
        let expires_at = Time::NEVER;
        WaitingRetry {
            serial,
            facts,
            failures: 1,
            first_failed_at: START,
            waits_since: START,
            was_made_due: false,
            due_at: START,
            expires_at,
            outage: None,
            handling: Duration::ZERO,
        }
    }

    fn tell(engine: &mut RetryEngine, event: Event<'_>, at: Time) {
        let mut attempt = Attempt { facts: Facts { kind: MAIL, ..Facts::default() }.into(), ..Attempt::default() };
        let consumer = Consumer { description: &Rc::default(), polls: false, is_cancelled: false, only_looks: false };
        let _ = engine.decide(&mut attempt, consumer, event, false, at, &mut fastrand::Rng::with_seed(1));
    }

    /// All that goes in these seconds.
    fn released(line: &mut RetryLine<u64>, engine: &mut RetryEngine, from: u64, to: u64) -> Vec<u64> {
        let mut now = second(from);
        let mut released = Vec::new();
        while now < second(to) {
            match line.take(engine, 1.0, now) {
                Ok((_, serial)) => released.push(serial),
                Err(again_at) => now = again_at,
            }
        }
        released
    }

    #[test]
    fn probes_have_spare_attempts_and_the_rest_wait_for_max_outage() {
        let (mut line, mut engine) = in_outage(&[4, 2, 1]);
        assert_eq!(released(&mut line, &mut engine, 0, 3599), [2, 1]);
        assert_eq!(engine.outages().present()[0].gives_up_at, second(3600));
        assert_eq!(released(&mut line, &mut engine, 3599, 3601), [0]);
    }

    #[test]
    fn an_operators_retry_frees_what_waited_by_then_and_spends_no_last_attempt_in_an_outage() {
        let (mut line, mut engine) = in_outage(&[4, 2]);
        let far = |serial| WaitingRetry { failures: 4, due_at: second(600), ..waiting(serial, Kind::new(2)) };
        line.push(far(2), 2, &mut engine, START);
        line.push(WaitingRetry { waits_since: second(2), ..far(3) }, 3, &mut engine, START);
        engine.retry_now(second(1));
        let taken = [2, 3, 4, 5].map(|at| line.take(&mut engine, 1.0, second(at)).ok().map(|it| (it.1, it.0.failures)));
        assert_eq!(taken, [Some((0, 3)), Some((1, 2)), Some((2, 4)), None]);
    }

    #[test]
    fn a_second_retry_by_an_operator_counts_however_soon_it_comes() {
        let mut line = RetryLine::default();
        let mut engine = RetryEngine::new(&Retry::default(), START);
        engine.retry_now(START);
        let failed_since = WaitingRetry { waits_since: second(1), due_at: second(600), ..waiting(0, MAIL) };
        line.push(failed_since, 0, &mut engine, second(1));
        assert_eq!(released(&mut line, &mut engine, 1, 2), []);
        engine.retry_now(second(2));
        assert_eq!(released(&mut line, &mut engine, 2, 3), [0]);
    }

    #[test]
    fn another_kind_and_a_message_that_expires_do_not_wait() {
        let (mut line, mut engine) = in_outage(&[4]);
        line.push(waiting(1, Kind::new(2)), 1, &mut engine, START);
        line.push(WaitingRetry { failures: 4, expires_at: second(5), ..waiting(2, MAIL) }, 2, &mut engine, START);
        assert_eq!([(0, 5), (5, 60)].map(|(from, to)| released(&mut line, &mut engine, from, to)), [[1], [2]]);
    }

    #[test]
    fn after_one_success_last_attempts_go_last_and_one_at_a_time() {
        let (mut line, mut engine) = in_outage(&[4, 4, 1]);
        tell(&mut engine, Event::Acked, second(1));
        assert_eq!([1, 2, 3].map(|from| released(&mut line, &mut engine, from, from + 1)), [[2], [0], [1]]);
    }

    #[test]
    fn a_last_attempt_waits_for_the_outcome_of_one_that_hangs() {
        let (mut line, mut engine) = in_slow_outage(&[4; 50], Duration::from_secs(30));
        tell(&mut engine, Event::Acked, second(1));
        assert_eq!(released(&mut line, &mut engine, 2, 32), [0]);
        tell(&mut engine, Event::Requeued, second(32));
        assert_eq!(released(&mut line, &mut engine, 33, 92), [1]);
        assert_eq!(released(&mut line, &mut engine, 92, 94), [2]);
    }

    #[test]
    fn a_probe_that_hangs_is_not_taken_for_a_batch_that_fills() {
        let probes = |handling| {
            let (mut line, mut engine) = in_slow_outage(&[1; 50], Duration::from_secs(handling));
            engine.batches().learn(50);
            engine.retry_arrived(START);
            released(&mut line, &mut engine, 0, 30).len()
        };
        assert!(probes(0) == 50 && probes(30) < 10);
    }

    #[test]
    fn in_hold_mode_an_outage_counts_from_its_beginning_unless_that_was_long_over() {
        for (quiet_seconds, gives_up_at) in [(30, 3600), (7200, 7200 + 3600)] {
            let mut engine = RetryEngine::new(&Retry { mode: crate::Mode::Hold, ..Retry::default() }, START);
            let now = second(quiet_seconds);
            [START, START, START, now].into_iter().for_each(|at| tell(&mut engine, Event::Requeued, at));
            let retry = WaitingRetry { first_failed_at: now, ..waiting(0, MAIL) };
            assert_eq!(engine.schedule().gives_up_at(&retry, Scope::Kind(MAIL)), second(gives_up_at));
        }
    }
}
