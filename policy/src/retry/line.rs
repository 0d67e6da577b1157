//! Messages that wait for a retry, in a wait queue's window or held unacked, and which of them goes next.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::engine::RetryEngine;
use super::history::WaitingRetry;
use super::outages::Scope;
use crate::Time;

/// The success that ends an outage may come on any connection.
const LOOK_FOR_RECOVERY_EVERY: Duration = Duration::from_millis(250);
/// For this long past the time when the budget will pay, a retry that is due keeps its place.
const BUDGET_RESERVED_FOR: Duration = Duration::from_millis(100);

/// Most spare attempts first, then by the time that each is due, and its serial number.
type Rank = (Reverse<u32>, Time, u64);

pub struct RetryLine<T> {
    /// Those that wait only for their backoff and the budget.
    by_due: BTreeMap<(Time, u64), (WaitingRetry, T)>,
    in_outages: BTreeMap<Scope, OutageLine<T>>,
    reviewed_at: Time,
    /// The operator's last `retry` that this line has heeded.
    hurried_at: Option<Time>,
}

struct OutageLine<T> {
    by_rank: BTreeMap<Rank, InOutage<T>>,
    by_deadline: BTreeMap<(Time, u64), Rank>,
    spare: u64,
}

struct InOutage<T> {
    retry: WaitingRetry,
    item: T,
    deadline: Time,
    _counted: Arc<()>,
}

impl<T> OutageLine<T> {
    fn insert(&mut self, retry: WaitingRetry, item: T, spare: u32, deadline: Time, counted: Arc<()>) {
        let rank = (Reverse(spare), retry.due_at, retry.serial);
        self.by_deadline.insert((deadline, retry.serial), rank);
        self.by_rank.insert(rank, InOutage { retry, item, deadline, _counted: counted });
        self.spare += u64::from(spare);
    }

    fn remove(&mut self, rank: Rank) -> Option<(WaitingRetry, T)> {
        let InOutage { retry, item, deadline, .. } = self.by_rank.remove(&rank)?;
        self.by_deadline.remove(&(deadline, retry.serial));
        self.spare -= u64::from(rank.0.0);
        Some((retry, item))
    }

    /// The one that goes next, and when. The whole backlog is `scale` times what is here.
    fn next(&self, scope: Scope, engine: &mut RetryEngine, scale: f64, now: Time) -> Option<(Time, Rank)> {
        let (&(deadline, _), &overdue) = self.by_deadline.first_key_value()?;
        let (&(last_deadline, _), &best) = (self.by_deadline.last_key_value()?.0, self.by_rank.first_key_value()?.0);
        let ((Reverse(spare), due_at, _), time_to_fail) = (best, self.by_rank.get(&best)?.retry.time_to_fail());
        let patience = engine.rules().crash_window.max(time_to_fail);
        let (gap, is_starving) = (engine.rules().outage_gap(), engine.batches().is_app_filling_one(patience, now));
        let tracked = engine.outages_mut().tracked(scope)?;
        tracked.gives_up_at = deadline;
        let evidence = &tracked.evidence;
        let best_at = match (evidence.in_outage(), spare) {
            (true, 0) => Time::NEVER,
            (true, _) if is_starving => evidence.probed_at() + gap,
            (true, _) => evidence.next_probe_at(self.spare as f64 * scale, last_deadline, gap),
            (false, 0) => evidence.next_last_attempt_at(time_to_fail),
            (false, _) => Time::EPOCH,
        };
        let expires = self.by_rank.get(&overdue)?.retry.expires_at <= deadline;
        let overdue_at = if expires { deadline } else { deadline.max(evidence.probed_at() + gap) };
        Some(if overdue_at <= best_at.max(due_at) { (overdue_at, overdue) } else { (best_at.max(due_at), best) })
    }
}

impl<T> Default for RetryLine<T> {
    fn default() -> Self {
        Self { by_due: BTreeMap::new(), in_outages: BTreeMap::new(), reviewed_at: Time::EPOCH, hurried_at: None }
    }
}

impl<T> RetryLine<T> {
    pub fn len(&self) -> usize {
        self.by_due.len() + self.waiting_for_outages()
    }

    pub fn is_empty(&self) -> bool {
        self.any().is_none()
    }

    pub fn waiting_for_outages(&self) -> usize {
        self.in_outages.values().map(|line| line.by_rank.len()).sum()
    }

    pub fn any(&self) -> Option<&T> {
        let in_outage = || self.in_outages.values().find_map(|line| line.by_rank.values().next()).map(|it| &it.item);
        self.by_due.values().next().map(|(_, item)| item).or_else(in_outage)
    }

    /// Of those that no outage holds back.
    pub fn next_due_at(&self) -> Time {
        self.by_due.first_key_value().map_or(Time::NEVER, |((due_at, _), _)| *due_at)
    }

    pub fn push(&mut self, mut retry: WaitingRetry, item: T, engine: &mut RetryEngine, now: Time) {
        engine.outages_mut().learn_from(&retry, now);
        retry.due_at = retry.due_at.min(retry.expires_at);
        self.place(retry, item, engine.schedule().awaited_outage(&retry), engine);
    }

    fn place(&mut self, mut retry: WaitingRetry, item: T, scope: Option<Scope>, engine: &mut RetryEngine) {
        if engine.schedule().is_made_due(&retry) {
            retry.due_at = retry.due_at.min(retry.waits_since);
        }
        let Some((scope, counted)) =
            scope.and_then(|scope| Some((scope, engine.outages_mut().tracked(scope)?.waiting.clone())))
        else {
            return drop(self.by_due.insert((retry.due_at, retry.serial), (retry, item)));
        };
        let deadline = engine.schedule().gives_up_at(&retry, scope).max(retry.due_at).min(retry.expires_at);
        let new = || OutageLine { by_rank: BTreeMap::new(), by_deadline: BTreeMap::new(), spare: 0 };
        self.in_outages.entry(scope).or_insert_with(new).insert(
            retry,
            item,
            engine.schedule().spare_attempts(&retry),
            deadline,
            counted,
        );
    }

    /// Takes the next retry and pays for it, or says when to ask again. The whole backlog is `scale` times this line.
    pub fn take(&mut self, engine: &mut RetryEngine, scale: f64, now: Time) -> Result<(WaitingRetry, T), Time> {
        self.heed_a_hurry(engine);
        self.end_past_outages(engine, now);
        loop {
            let (from, rank) = self.find_due(engine, scale, now)?;
            let retry = match from {
                None => self.by_due.get(&(rank.1, rank.2)).map(|(retry, _)| retry),
                Some(scope) => self.in_outages.get(&scope).and_then(|line| line.by_rank.get(&rank)).map(|it| &it.retry),
            };
            let retry = *retry.ok_or(Time::NEVER)?;
            // One that has expired only goes to meet its queue's dead-lettering, and costs the app nothing.
            let has_expired = now >= retry.expires_at;
            let scope = if has_expired { from } else { engine.schedule().awaited_outage(&retry) };
            if scope == from && !has_expired {
                engine
                    .pacer()
                    .pay_for_retry(now)
                    .inspect_err(|at| engine.pacer().reserve(*at + BUDGET_RESERVED_FOR))?;
                let probed = scope.and_then(|scope| engine.outages_mut().tracked(scope));
                probed.into_iter().for_each(|tracked| tracked.evidence.probed(now));
            }
            let (_, item) = self.remove(from, rank).ok_or(Time::NEVER)?;
            if scope == from {
                return Ok((
                    WaitingRetry { failures: engine.schedule().failures_at_release(&retry, now), ..retry },
                    item,
                ));
            }
            self.place(retry, item, scope, engine);
        }
    }

    fn find_due(&self, engine: &mut RetryEngine, scale: f64, now: Time) -> Result<(Option<Scope>, Rank), Time> {
        if let Some((&(due_at, serial), _)) = self.by_due.first_key_value().filter(|_| now >= self.next_due_at()) {
            return Ok((None, (Reverse(0), due_at, serial)));
        }
        let each = self.in_outages.iter();
        match each.filter_map(|(scope, line)| Some((line.next(*scope, engine, scale, now)?, *scope))).min() {
            Some(((at, rank), scope)) if now >= at => Ok((Some(scope), rank)),
            Some(((at, _), _)) => Err(at.min(self.next_due_at()).min(now + LOOK_FOR_RECOVERY_EVERY)),
            None => Err(self.next_due_at()),
        }
    }

    fn remove(&mut self, from: Option<Scope>, rank: Rank) -> Option<(WaitingRetry, T)> {
        let Some(scope) = from else { return self.by_due.remove(&(rank.1, rank.2)) };
        let line = self.in_outages.get_mut(&scope)?;
        let removed = line.remove(rank);
        if line.by_rank.is_empty() {
            self.in_outages.remove(&scope);
        }
        removed
    }

    fn heed_a_hurry(&mut self, engine: &mut RetryEngine) {
        if self.hurried_at == engine.schedule().retry_ordered_at {
            return;
        }
        let Self { by_due, in_outages, .. } = std::mem::take(self);
        self.hurried_at = engine.schedule().retry_ordered_at;
        let in_outages = in_outages.into_values().flat_map(|line| line.by_rank.into_values());
        for (retry, item) in by_due.into_values().chain(in_outages.map(|it| (it.retry, it.item))) {
            self.place(retry, item, engine.schedule().awaited_outage(&retry), engine);
        }
    }

    /// Also where the settings have changed.
    fn end_past_outages(&mut self, engine: &mut RetryEngine, now: Time) {
        if self.in_outages.is_empty() || now - self.reviewed_at < LOOK_FOR_RECOVERY_EVERY / 5 {
            return;
        }
        self.reviewed_at = now;
        let is_past = |line: &OutageLine<T>, scope: Scope| {
            line.by_rank.values().next().is_none_or(|first| {
                engine.schedule().awaited_outage(&first.retry) != Some(scope)
                    || engine.schedule().gives_up_at(&first.retry, scope).max(first.retry.due_at) < first.deadline
            })
        };
        let past: Vec<_> =
            self.in_outages.iter().filter(|(scope, line)| is_past(line, **scope)).map(|it| *it.0).collect();
        for line in past.iter().filter_map(|scope| self.in_outages.remove(scope)).collect::<Vec<_>>() {
            for InOutage { retry, item, .. } in line.by_rank.into_values() {
                self.place(retry, item, engine.schedule().awaited_outage(&retry), engine);
            }
        }
    }

    /// Whether this line already has messages that wait for the same outage as this one would.
    pub fn has_others_like(&self, retry: &WaitingRetry, engine: &RetryEngine) -> bool {
        engine.schedule().awaited_outage(retry).is_some_and(|scope| self.in_outages.contains_key(&scope))
    }

    /// When this sidecar last saw an outcome that could have ended one of these outages, for the one longest ago.
    pub fn outages_heard_at(&self, engine: &RetryEngine) -> Time {
        let evidence = self.in_outages.keys().filter_map(|scope| engine.outages().evidence(*scope));
        evidence.filter(|it| it.in_outage()).map(|it| it.heard_at()).min().unwrap_or(Time::NEVER)
    }

    /// The last to be due, if that is after `time`.
    pub fn take_due_after(&mut self, time: Time) -> Option<T> {
        self.by_due.last_entry().filter(|last| last.key().0 > time).map(|last| last.remove().1)
    }

    /// The least use as a probe, from the outage that has most here, if that is more than `keep`.
    pub fn take_from_largest_outage(&mut self, keep: usize) -> Option<T> {
        let (scope, line) = self.in_outages.iter().max_by_key(|(_, line)| line.by_rank.len())?;
        let rank = *line.by_rank.last_key_value().filter(|_| line.by_rank.len() > keep)?.0;
        self.remove(Some(*scope), rank).map(|(_, item)| item)
    }

    /// Takes out those that `leaves` picks, whatever they wait for.
    pub fn take_if(&mut self, leaves: impl Fn(&T) -> bool) -> Vec<T> {
        let due = self.by_due.iter().map(|(&(at, serial), (_, item))| (None, (Reverse(0), at, serial), item));
        let in_outages = self
            .in_outages
            .iter()
            .flat_map(|(scope, line)| line.by_rank.iter().map(move |(rank, it)| (Some(*scope), *rank, &it.item)));
        let leaving: Vec<_> = due.chain(in_outages).filter(|it| leaves(it.2)).map(|it| (it.0, it.1)).collect();
        leaving.into_iter().filter_map(|(from, rank)| self.remove(from, rank)).map(|(_, item)| item).collect()
    }

    pub fn items(&self) -> impl Iterator<Item = &T> {
        let in_outages = self.in_outages.values().flat_map(|line| line.by_rank.values().map(|it| &it.item));
        self.by_due.values().map(|(_, item)| item).chain(in_outages)
    }
}

#[cfg(test)]
mod tests {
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
        let (mut line, mut engine) = (RetryLine::default(), RetryEngine::new(&Retry::default(), START));
        let outage = Some(OutageMark { of_kind: true, of_queue: false, at: START, ended_at: None });
        for (serial, &failures) in (0..).zip(failures) {
            line.push(WaitingRetry { failures, outage, handling, ..waiting(serial, MAIL) }, serial, &mut engine, START);
        }
        (line, engine)
    }

    fn waiting(serial: u64, kind: Kind) -> WaitingRetry {
        let (facts, expires_at) = (Facts { kind, ..Facts::default() }, Time::NEVER);
        WaitingRetry {
            serial,
            facts,
            failures: 1,
            first_failed_at: START,
            waits_since: START,
            is_hurried: false,
            due_at: START,
            expires_at,
            outage: None,
            handling: Duration::ZERO,
        }
    }

    fn tell(engine: &mut RetryEngine, event: Event<'_>, at: Time) {
        let mut attempt = Attempt { facts: Facts { kind: MAIL, ..Facts::default() }.into(), ..Attempt::default() };
        let consumer = Consumer { description: &Arc::default(), polls: false, is_cancelled: false, only_looks: false };
        let _ = engine.decide(&mut attempt, consumer, event, false, at, &mut fastrand::Rng::with_seed(1));
    }

    /// All that goes in these seconds.
    fn released(line: &mut RetryLine<u64>, engine: &mut RetryEngine, from: u64, to: u64) -> Vec<u64> {
        let (mut now, mut released) = (second(from), Vec::new());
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
