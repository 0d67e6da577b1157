//! Which of one queue's kinds are in an outage. A failure is evidence against a message only while others like it succeed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::evidence::{Evidence, Failed};
use super::facts::Kind;
use super::history::{OutageMark, WaitingRetry};
use crate::Time;

/// Past this, a kind has only the whole queue to go by.
pub const MAX_KINDS: usize = 1024;
/// Kinds that have not failed are followed too, in case another sidecar's copy says that they have.
const MAX_WORKING_KINDS: usize = 16;
/// For this long after a failure every success is looked at. Otherwise one in each read is.
const WATCH_FOR: Duration = Duration::from_secs(60);
/// Three failures in a row are common where most messages succeed.
pub(super) const EVIDENT_AFTER: Duration = Duration::from_secs(3);
const REPORTS_A_REVIEW: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Queue,
    Kind(Kind),
}

/// An outage for which messages wait.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outage {
    /// `None` for the whole queue.
    pub kind: Option<String>,
    pub since: Time,
    /// Of those that this sidecar has in memory.
    pub waiting: u64,
    /// When the first of them gets its last attempt.
    pub gives_up_at: Time,
}

#[derive(Debug, PartialEq, Eq)]
pub enum OutageNews {
    Began(Outage),
    /// By a success.
    Ended(Option<String>),
}

#[derive(Default)]
pub(super) struct Tracked {
    pub evidence: Evidence,
    /// Each message that waits holds a clone.
    pub waiting: Arc<()>,
    pub gives_up_at: Time,
    name: Option<String>,
    is_reported: bool,
    /// The app retries it. A kind that it only discards may be one that it does not want.
    is_retried: bool,
    /// At the last review, its outage had gone on for a while, and failures were still coming.
    is_lasting: bool,
    used_at: Time,
}

impl Tracked {
    fn waiting(&self) -> u64 {
        Arc::strong_count(&self.waiting) as u64 - 1
    }

    /// The last message may be out as a probe.
    fn is_awaited(&self) -> bool {
        self.waiting() > 0 || self.is_reported
    }

    fn outage(&self, scope: Scope) -> Option<Outage> {
        let (since, waiting, gives_up_at) = (self.evidence.outage().start, self.waiting(), self.gives_up_at);
        let shows = self.evidence.in_outage() && (self.is_awaited() || self.is_lasting);
        shows.then(|| Outage { kind: self.name(scope), since, waiting, gives_up_at })
    }

    fn name(&self, scope: Scope) -> Option<String> {
        (scope != Scope::Queue).then(|| self.name.clone().unwrap_or_else(|| "(unnamed)".to_owned()))
    }
}

#[derive(Default)]
pub struct Outages {
    queue: Tracked,
    kinds: BTreeMap<Kind, Tracked>,
    is_watching: bool,
    sampled_at: Time,
    /// No room could be made, and is not looked for again until the next review.
    is_full: bool,
    last_moment: Time,
    recoveries: u64,
}

impl Outages {
    /// The outcomes of one read have one time, and their order matters. This gives each a time of its own.
    #[inline]
    pub fn next_moment(&mut self, now: Time) -> Time {
        self.last_moment = now.max(self.last_moment + Duration::from_micros(1));
        self.last_moment
    }

    /// Whether the kind of a message that succeeds now is worth finding out.
    #[inline]
    pub fn wants_kind(&self, now: Time) -> bool {
        self.is_watching || now != self.sampled_at
    }

    #[inline]
    pub fn is_queue_out(&self) -> bool {
        self.queue.evidence.in_outage()
    }

    /// Here, or in a sidecar that has told of it.
    pub(super) fn last_success(&self) -> Time {
        self.queue.evidence.last_success()
    }

    /// Whether messages wait for an outage, or one lasts without.
    pub(super) fn is_evident(&self) -> bool {
        self.kinds
            .values()
            .chain([&self.queue])
            .any(|it| it.evidence.in_outage() && (it.waiting() > 0 || it.is_lasting))
    }

    pub(super) fn note_retried(&mut self, kind: Kind) {
        self.kinds.entry(kind).and_modify(|kind| kind.is_retried = true);
    }

    /// How many outages have ended.
    pub fn recoveries(&self) -> u64 {
        self.recoveries
    }

    #[inline]
    pub(super) fn succeeded(&mut self, kind: Option<Kind>, now: Time) {
        let at = self.next_moment(now);
        if self.queue.evidence.succeeded(at) {
            self.on_queue_recovered();
        }
        let Some(kind) = kind else { return };
        self.sampled_at = now;
        let tracked = match self.kinds.len() {
            0..MAX_WORKING_KINDS => Some(self.kinds.entry(kind).or_default()),
            _ => self.kinds.get_mut(&kind),
        };
        if let Some(tracked) = tracked {
            tracked.used_at = now;
            self.recoveries += u64::from(tracked.evidence.succeeded(at));
        }
    }

    #[cold]
    fn on_queue_recovered(&mut self) {
        self.recoveries += 1;
        self.kinds.values_mut().for_each(|kind| kind.evidence.probe_soon());
    }

    /// Follows a kind from now on, if there is room.
    pub(super) fn watch(&mut self, kind: Kind, now: Time) -> Option<&mut Tracked> {
        self.is_watching = true;
        if self.kinds.len() >= MAX_KINDS && !self.kinds.contains_key(&kind) {
            if !self.is_full {
                self.forget_least_used();
            }
            if self.is_full {
                return None;
            }
        }
        let tracked = self.kinds.entry(kind).or_default();
        tracked.used_at = now;
        Some(tracked)
    }

    /// Half of those that can be spared go at once, so that a stream of new kinds costs little for each.
    fn forget_least_used(&mut self) {
        let spared = self.kinds.iter().filter(|(_, kind)| !kind.evidence.in_outage() && kind.waiting() == 0);
        let mut spared: Vec<_> = spared.map(|(kind, tracked)| (tracked.used_at, *kind)).collect();
        spared.sort_unstable();
        spared.iter().take(spared.len().div_ceil(2)).for_each(|(_, kind)| _ = self.kinds.remove(kind));
        self.is_full = spared.is_empty();
    }

    pub(super) fn failed(&mut self, kind: Kind, failure: Failed) -> Option<OutageMark> {
        let kind = self.watch(kind, failure.at).map(|kind| &mut kind.evidence);
        let (was_out, of_kind) = kind.map_or((false, false), |kind| (kind.in_outage(), kind.failed(failure, true)));
        let of_queue = self.queue.evidence.failed(failure, !was_out);
        (of_kind || of_queue).then_some(OutageMark { of_kind, of_queue, at: failure.at, ended_at: None })
    }

    /// Three bad messages of a rare kind leave an outage that nothing ends. It says little about one that fails much later.
    pub(super) fn restart_if_idle(&mut self, kind: Kind, now: Time) {
        for tracked in self.kinds.get_mut(&kind).into_iter().chain([&mut self.queue]) {
            if tracked.waiting() == 0 && now - tracked.evidence.last_failure() >= WATCH_FOR {
                tracked.evidence.restart(now);
            }
        }
    }

    /// Takes in the mark on a message that waits or arrives.
    pub(super) fn learn_from(&mut self, retry: &WaitingRetry, now: Time) {
        if let Some(mark) = retry.outage {
            self.learn(retry.facts.kind, mark, retry.first_failed_at, retry.failures > 1, now);
        }
    }

    /// Takes in what a copy says that another sidecar has seen, or this one before it restarted.
    pub(super) fn learn(&mut self, kind: Kind, mark: OutageMark, first_failed_at: Time, was_probe: bool, now: Time) {
        // Another sidecar's clock may be ahead.
        let learn = |evidence: &mut Evidence, is_marked| {
            if is_marked {
                evidence.was_in_outage(mark.at.min(now.max(evidence.outage().end)), first_failed_at, was_probe);
            }
            mark.ended_at.is_some_and(|at| evidence.succeeded_elsewhere(at.min(now)))
        };
        if let Some(kind) = mark.of_kind.then(|| self.watch(kind, now)).flatten() {
            self.recoveries += u64::from(learn(&mut kind.evidence, true));
        }
        if learn(&mut self.queue.evidence, mark.of_queue) {
            self.on_queue_recovered();
        }
    }

    /// For a message that is set aside without having failed again.
    pub(super) fn present_mark(&self, kind: Kind) -> Option<OutageMark> {
        let going_on = |scope| self.evidence(scope).filter(|it| it.in_outage()).map(|it| it.outage().end);
        let (kind, queue) = (going_on(Scope::Kind(kind)), going_on(Scope::Queue));
        let at = kind.into_iter().chain(queue).min()?;
        Some(OutageMark { of_kind: kind.is_some(), of_queue: queue.is_some(), at, ended_at: None })
    }

    /// The mark for a retry that leaves now. It tells the sidecar that gets it of a success since.
    pub fn updated(&self, kind: Kind, mark: OutageMark) -> OutageMark {
        let evidence = self.evidence(if mark.of_kind { Scope::Kind(kind) } else { Scope::Queue });
        OutageMark { ended_at: evidence.map(Evidence::last_success).filter(|success| *success > mark.at), ..mark }
    }

    /// The outage that decides when a message is retried. One that is marked also waits out a recovery.
    pub(super) fn scope_of(&self, kind: Kind, mark: Option<OutageMark>) -> Option<Scope> {
        let scopes = [Scope::Kind(kind), Scope::Queue];
        let marked = mark.into_iter().flat_map(|mark| scopes.into_iter().zip([mark.of_kind, mark.of_queue]));
        let mut marked = marked.filter_map(|(scope, is_marked)| is_marked.then_some(scope));
        let going_on = scopes.into_iter().find(|scope| self.evidence(*scope).is_some_and(Evidence::in_outage));
        going_on.or_else(|| marked.find(|scope| self.evidence(*scope).is_some_and(Evidence::is_in_doubt)))
    }

    pub(super) fn evidence(&self, scope: Scope) -> Option<&Evidence> {
        match scope {
            Scope::Queue => Some(&self.queue.evidence),
            Scope::Kind(kind) => self.kinds.get(&kind).map(|kind| &kind.evidence),
        }
    }

    pub(super) fn tracked(&mut self, scope: Scope) -> Option<&mut Tracked> {
        match scope {
            Scope::Queue => Some(&mut self.queue),
            Scope::Kind(kind) => self.kinds.get_mut(&kind),
        }
    }

    pub fn lacks_name(&self, kind: Kind) -> bool {
        self.kinds.get(&kind).is_some_and(|kind| kind.name.is_none())
    }

    pub fn name(&mut self, kind: Kind, name: String) {
        self.kinds.entry(kind).and_modify(|kind| kind.name = Some(name));
    }

    /// Those with most messages waiting come first.
    pub fn present(&self) -> Vec<Outage> {
        let kinds = self.kinds.iter().map(|(kind, tracked)| tracked.outage(Scope::Kind(*kind)));
        let mut outages: Vec<_> = kinds.chain([self.queue.outage(Scope::Queue)]).flatten().collect();
        outages.sort_by_key(|outage| std::cmp::Reverse(outage.waiting));
        outages
    }

    /// Forgets kinds that have been idle for as long as they are `kept`, and returns what is worth a line in the log.
    pub(super) fn review(&mut self, kept: Duration, now: Time) -> Vec<OutageNews> {
        self.kinds.retain(|_, kind| kind.waiting() > 0 || now - kind.used_at < kept);
        let is_failing = |kind: &Tracked| kind.evidence.is_in_doubt() || now - kind.evidence.last_failure() < WATCH_FOR;
        (self.is_watching, self.is_full) = (self.kinds.values().any(is_failing), false);
        self.queue.is_retried = true;
        for tracked in self.kinds.values_mut().chain([&mut self.queue]) {
            let outage = tracked.evidence.outage();
            tracked.is_lasting =
                tracked.is_retried && now - outage.start >= EVIDENT_AFTER && now - outage.end < WATCH_FOR;
        }
        let kinds = self.kinds.iter_mut().map(|(kind, tracked)| (Scope::Kind(*kind), tracked));
        let news = [(Scope::Queue, &mut self.queue)].into_iter().chain(kinds).filter_map(|(scope, tracked)| {
            let was_reported = tracked.is_reported;
            // Its messages are parked, or another sidecar has them.
            let has_none_left = tracked.waiting() == 0 && now - tracked.evidence.probed_at() >= WATCH_FOR;
            let outage = tracked.outage(scope).filter(|_| tracked.is_awaited() && !has_none_left);
            tracked.is_reported = outage.is_some();
            match outage {
                Some(outage) => (!was_reported).then_some(OutageNews::Began(outage)),
                None => (was_reported && !tracked.evidence.in_outage()).then(|| OutageNews::Ended(tracked.name(scope))),
            }
        });
        news.take(REPORTS_A_REVIEW).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAIL: Kind = Kind::new(1);
    const ORDER: Kind = Kind::new(2);
    const NOW: Time = Time::from_millis(1000);

    fn fail(outages: &mut Outages, kind: Kind) -> Option<(bool, bool)> {
        let at = outages.next_moment(NOW);
        let failure = Failed { at, first_failed_at: at, attempts: 1, has_waited: false, came_round: false };
        outages.failed(kind, failure).map(|mark| (mark.of_kind, mark.of_queue))
    }

    #[test]
    fn a_kind_that_is_out_does_not_put_the_queue_out_again() {
        let mut outages = Outages::default();
        assert_eq!([MAIL; 3].map(|kind| fail(&mut outages, kind)), [None, None, Some((true, true))]);
        outages.succeeded(Some(ORDER), NOW);
        assert_eq!([MAIL; 3].map(|kind| fail(&mut outages, kind)), [Some((true, false)); 3]);
        assert_eq!(fail(&mut outages, ORDER), None);
        assert_eq!([MAIL, ORDER].map(|kind| outages.scope_of(kind, None)), [Some(Scope::Kind(MAIL)), None]);
    }

    #[test]
    fn a_kind_that_is_only_discarded_shows_no_outage_while_others_succeed() {
        for is_retried in [false, true] {
            let mut outages = Outages::default();
            (0..3).for_each(|_| _ = fail(&mut outages, MAIL));
            is_retried.then(|| outages.note_retried(MAIL));
            outages.succeeded(Some(ORDER), NOW);
            outages.review(WATCH_FOR, NOW + EVIDENT_AFTER * 2);
            assert_eq!((outages.is_evident(), outages.present().len()), (is_retried, is_retried.into()));
        }
    }

    #[test]
    fn a_million_kinds_are_covered_by_the_queue_in_bounded_memory() {
        let mut outages = Outages::default();
        (0..3).for_each(|_| _ = fail(&mut outages, MAIL));
        for hash in 10..1_000_010 {
            assert_eq!(fail(&mut outages, Kind::new(hash)), Some((false, true)));
        }
        assert!(outages.kinds.len() <= MAX_KINDS);
        assert_eq!(outages.scope_of(MAIL, None), Some(Scope::Kind(MAIL)));
        assert_eq!(outages.scope_of(Kind::new(10), None), Some(Scope::Queue));
    }

    #[test]
    fn a_mark_carries_an_outage_and_its_end_to_another_sidecar() {
        let (mut here, mut there) = (Outages::default(), Outages::default());
        (0..3).for_each(|_| _ = fail(&mut here, MAIL));
        let (mark, later) = (here.present_mark(MAIL).unwrap(), Time::from_millis(2000));
        there.learn(MAIL, mark, NOW, false, later);
        assert_eq!(there.present_mark(MAIL), Some(mark));
        here.succeeded(Some(MAIL), later);
        there.learn(MAIL, here.updated(MAIL, mark), NOW, false, later);
        assert_eq!(there.present_mark(MAIL), None);
    }
}
