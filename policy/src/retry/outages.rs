//! Which of one queue's kinds of message are in an outage.
//!
//! A failure is evidence against a message only while others like it succeed. Say that a queue carries mails and
//! orders, and the mail server goes down. Three mails fail in a row, so the kind "mail" is in an outage, and mails wait
//! for one of them to succeed. Orders go on as usual, and an order that keeps failing is parked as poison.
//!
//! The whole queue is followed as if it were one more kind. That covers routing keys that are all different, where no
//! single kind ever fails three times.
//!
//! Sidecars tell each other through the messages: one that fails in an outage carries an `OutageMark` in its copy.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::evidence::{Evidence, Failed};
use super::facts::Kind;
use super::history::{OutageMark, WaitingRetry};
use super::tracked::{Outage, OutageNews, Scope, Tracked};
use crate::Time;

/// This bounds the memory where routing keys are all different. Past it, a kind has only the whole queue to go by.
const MAX_KINDS: usize = 1024;
/// Kinds that have not failed are followed too, in case another sidecar's copy says that they have. They are few, so
/// that a healthy queue stays small.
const MAX_WORKING_KINDS: usize = 16;
/// A thousand kinds can fail together. The rest are reported at later reviews, so that they do not flood the log.
const MAX_NEWS_IN_A_REVIEW: usize = 3;

#[derive(Default)]
pub struct Outages {
    queue: Tracked,
    kinds: BTreeMap<Kind, Tracked>,
    /// Some kind has failed lately, so the kind of every success matters.
    is_watching: bool,
    /// When the kind of a success was last looked at.
    sampled_at: Time,
    /// No room could be made for a kind, and none is looked for until the next review.
    is_full: bool,
    last_moment: Time,
    recoveries: u64,
}

/// What the app's outcomes show.
impl Outages {
    /// The outcomes of one read have one time, and their order matters. This gives each a time of its own.
    #[inline]
    pub(super) fn next_moment(&mut self, now: Time) -> Time {
        self.last_moment = now.max(self.last_moment + Time::STEP);
        self.last_moment
    }

    /// Whether the kind of a message that succeeds now is worth finding out. While nothing fails, one in each read is.
    #[inline]
    pub(super) fn wants_kind(&self, now: Time) -> bool {
        self.is_watching || now != self.sampled_at
    }

    #[inline]
    pub(super) fn succeeded(&mut self, kind: Option<Kind>, now: Time) {
        let at = self.next_moment(now);
        let has_queue_recovered = self.queue.evidence.succeeded(at);
        if has_queue_recovered {
            self.on_queue_recovered();
        }

        let Some(kind) = kind else { return };
        self.sampled_at = now;
        let tracked = if self.kinds.len() < MAX_WORKING_KINDS {
            Some(self.kinds.entry(kind).or_default())
        } else {
            self.kinds.get_mut(&kind)
        };
        let Some(tracked) = tracked else { return };
        tracked.used_at = now;
        let has_kind_recovered = tracked.evidence.succeeded(at);
        if has_kind_recovered {
            self.recoveries += 1;
        }
    }

    /// What ended the queue's outage has most likely ended its kinds' too.
    #[cold]
    fn on_queue_recovered(&mut self) {
        self.recoveries += 1;
        for tracked in self.kinds.values_mut() {
            tracked.evidence.probe_soon();
        }
    }

    /// Returns a mark for the message if it failed in an outage.
    pub(super) fn failed(&mut self, kind: Kind, failure: Failed) -> Option<OutageMark> {
        let mut was_kind_out = false;
        let mut of_kind = false;
        if let Some(tracked) = self.watch(kind, failure.at) {
            was_kind_out = tracked.evidence.in_outage();
            of_kind = tracked.evidence.failed(failure, true);
        }
        // The kind's own outage explains this failure, which then says nothing about the rest of the queue.
        let of_queue = self.queue.evidence.failed(failure, !was_kind_out);
        if !of_kind && !of_queue {
            return None;
        }
        Some(OutageMark { of_kind, of_queue, at: failure.at, ended_at: None })
    }

    pub(super) fn note_retried(&mut self, kind: Kind) {
        if let Some(tracked) = self.kinds.get_mut(&kind) {
            tracked.is_retried = true;
        }
    }

    /// Three bad messages of a rare kind leave an outage that nothing ends. That says little about a message that fails
    /// much later, so the outage then counts from that failure.
    pub(super) fn restart_if_idle(&mut self, kind: Kind, now: Time) {
        for scope in [Scope::Kind(kind), Scope::Queue] {
            let Some(tracked) = self.tracked(scope) else { continue };
            if tracked.waiting() == 0 && tracked.is_quiet(now) {
                tracked.evidence.restart(now);
            }
        }
    }
}

/// What sidecars tell each other.
impl Outages {
    /// Takes in the mark on a message that waits or arrives.
    pub(super) fn learn_from(&mut self, retry: &WaitingRetry, now: Time) {
        if let Some(mark) = retry.outage {
            let was_probe = retry.failures > 1;
            self.learn(retry.facts.kind, mark, retry.first_failed_at, was_probe, now);
        }
    }

    /// A mark says what another sidecar has seen, or this one before it restarted.
    fn learn(&mut self, kind: Kind, mark: OutageMark, first_failed_at: Time, was_probe: bool, now: Time) {
        // Another sidecar's clock may be ahead, and a time in the future would outweigh what is seen here.
        let learn_outage = |evidence: &mut Evidence| {
            let latest_possible = now.max(evidence.outage().end);
            evidence.was_in_outage(mark.at.min(latest_possible), first_failed_at, was_probe);
        };
        let learn_end = |evidence: &mut Evidence| match mark.ended_at {
            Some(ended_at) => evidence.succeeded_elsewhere(ended_at.min(now)),
            None => false,
        };

        if mark.of_kind
            && let Some(tracked) = self.watch(kind, now)
        {
            learn_outage(&mut tracked.evidence);
            let has_kind_recovered = learn_end(&mut tracked.evidence);
            if has_kind_recovered {
                self.recoveries += 1;
            }
        }
        if mark.of_queue {
            learn_outage(&mut self.queue.evidence);
        }
        // The success of any kind is a success of the queue.
        let has_queue_recovered = learn_end(&mut self.queue.evidence);
        if has_queue_recovered {
            self.on_queue_recovered();
        }
    }

    /// The mark for a message that is set aside in an outage without having failed again.
    pub(super) fn present_mark(&self, kind: Kind) -> Option<OutageMark> {
        let kind_seen_at = self.ongoing_outage_seen_at(Scope::Kind(kind));
        let queue_seen_at = self.ongoing_outage_seen_at(Scope::Queue);
        // The mark has one time for both, and must claim no more than was seen of either.
        let at = [kind_seen_at, queue_seen_at].into_iter().flatten().min()?;
        Some(OutageMark { of_kind: kind_seen_at.is_some(), of_queue: queue_seen_at.is_some(), at, ended_at: None })
    }

    fn ongoing_outage_seen_at(&self, scope: Scope) -> Option<Time> {
        let evidence = self.evidence(scope)?;
        evidence.in_outage().then_some(evidence.outage().end)
    }

    /// The mark for a retry that leaves now. It tells the sidecar that gets it of any success since it was marked.
    pub fn updated(&self, kind: Kind, mark: OutageMark) -> OutageMark {
        let scope = if mark.of_kind { Scope::Kind(kind) } else { Scope::Queue };
        let last_success = self.evidence(scope).map(Evidence::last_success);
        OutageMark { ended_at: last_success.filter(|success| *success > mark.at), ..mark }
    }
}

/// What is known now.
impl Outages {
    #[inline]
    pub fn is_queue_out(&self) -> bool {
        self.queue.evidence.in_outage()
    }

    /// The queue's last success, here or in a sidecar that has told of it.
    pub(super) fn last_success(&self) -> Time {
        self.queue.evidence.last_success()
    }

    /// Whether messages wait for an outage, or one lasts without any.
    pub(super) fn is_evident(&self) -> bool {
        self.queue.is_evidently_out() || self.kinds.values().any(Tracked::is_evidently_out)
    }

    /// How many outages have ended.
    pub fn recoveries(&self) -> u64 {
        self.recoveries
    }

    /// The outage that decides when a message is retried. Its kind's comes before the whole queue's. A message that is
    /// marked with an outage also waits out the recovery from it.
    pub(super) fn scope_of(&self, kind: Kind, mark: Option<OutageMark>) -> Option<Scope> {
        let own_kind = Scope::Kind(kind);
        let is_out = |scope| self.evidence(scope).is_some_and(Evidence::in_outage);
        if is_out(own_kind) {
            return Some(own_kind);
        }
        if is_out(Scope::Queue) {
            return Some(Scope::Queue);
        }

        let mark = mark?;
        let is_recovering = |scope| self.evidence(scope).is_some_and(Evidence::is_in_doubt);
        if mark.of_kind && is_recovering(own_kind) {
            return Some(own_kind);
        }
        if mark.of_queue && is_recovering(Scope::Queue) {
            return Some(Scope::Queue);
        }
        None
    }

    pub(super) fn evidence(&self, scope: Scope) -> Option<&Evidence> {
        match scope {
            Scope::Queue => Some(&self.queue.evidence),
            Scope::Kind(kind) => self.kinds.get(&kind).map(|tracked| &tracked.evidence),
        }
    }

    pub(super) fn tracked(&mut self, scope: Scope) -> Option<&mut Tracked> {
        match scope {
            Scope::Queue => Some(&mut self.queue),
            Scope::Kind(kind) => self.kinds.get_mut(&kind),
        }
    }

    /// The outages to show. Those with most messages waiting come first.
    pub fn present(&self) -> Vec<Outage> {
        let mut outages = Vec::new();
        for (kind, tracked) in &self.kinds {
            outages.extend(tracked.outage(Scope::Kind(*kind)));
        }
        outages.extend(self.queue.outage(Scope::Queue));
        outages.sort_by_key(|outage| Reverse(outage.waiting));
        outages
    }
}

/// Which kinds are followed.
impl Outages {
    /// Follows a kind from now on, if there is room.
    pub(super) fn watch(&mut self, kind: Kind, now: Time) -> Option<&mut Tracked> {
        self.is_watching = true;
        let needs_room = self.kinds.len() >= MAX_KINDS && !self.kinds.contains_key(&kind);
        if needs_room && !self.make_room() {
            return None;
        }
        let tracked = self.kinds.entry(kind).or_default();
        tracked.used_at = now;
        Some(tracked)
    }

    /// Forgets the less recently used half of the kinds that can be spared, so that a stream of new kinds costs little
    /// for each. Returns whether there were any.
    fn make_room(&mut self) -> bool {
        if self.is_full {
            return false;
        }
        let forgettable = self.kinds.iter().filter(|(_, tracked)| tracked.can_be_forgotten());
        let mut by_last_use: Vec<_> = forgettable.map(|(kind, tracked)| (tracked.used_at, *kind)).collect();
        by_last_use.sort_unstable();
        let half = by_last_use.len().div_ceil(2);
        for (_, kind) in &by_last_use[..half] {
            self.kinds.remove(kind);
        }
        self.is_full = by_last_use.is_empty();
        !self.is_full
    }

    pub fn lacks_name(&self, kind: Kind) -> bool {
        self.kinds.get(&kind).is_some_and(|tracked| tracked.name.is_none())
    }

    pub fn name(&mut self, kind: Kind, name: String) {
        if let Some(tracked) = self.kinds.get_mut(&kind) {
            tracked.name = Some(name);
        }
    }

    /// Forgets the kinds that have been idle for `kept_for`, and returns what is worth a line in the log.
    pub(super) fn review(&mut self, kept_for: Duration, now: Time) -> Vec<OutageNews> {
        self.kinds.retain(|_, tracked| tracked.waiting() > 0 || now - tracked.used_at < kept_for);
        self.is_full = false;
        self.is_watching = self.kinds.values().any(|tracked| tracked.is_failing(now));

        // An app may discard one kind on purpose, but not everything.
        self.queue.is_retried = true;
        self.queue.review_lasting(now);
        let mut news = Vec::from_iter(self.queue.take_news(Scope::Queue, now));
        for (kind, tracked) in &mut self.kinds {
            tracked.review_lasting(now);
            if news.len() < MAX_NEWS_IN_A_REVIEW {
                news.extend(tracked.take_news(Scope::Kind(*kind), now));
            }
        }
        news
    }
}

#[cfg(test)]
mod tests {
    use super::super::tracked::{EVIDENT_AFTER, QUIET_AFTER};
    use super::*;

    const MAIL: Kind = Kind::new(1);
    const ORDER: Kind = Kind::new(2);
    const NOW: Time = Time::from_millis(1000);

    fn fail(outages: &mut Outages, kind: Kind) -> Option<(bool, bool)> {
        let at = outages.next_moment(NOW);
        let failure = Failed { at, first_failed_at: at, attempts: 1, has_waited: false, came_round: false };
        outages.failed(kind, failure).map(|mark| (mark.of_kind, mark.of_queue))
    }

    fn begin_mail_outage(outages: &mut Outages) {
        for _ in 0..3 {
            fail(outages, MAIL);
        }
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
            begin_mail_outage(&mut outages);
            if is_retried {
                outages.note_retried(MAIL);
            }
            outages.succeeded(Some(ORDER), NOW);
            outages.review(QUIET_AFTER, NOW + EVIDENT_AFTER * 2);
            assert_eq!((outages.is_evident(), outages.present().len()), (is_retried, is_retried.into()));
        }
    }

    #[test]
    fn a_million_kinds_are_covered_by_the_queue_in_bounded_memory() {
        let mut outages = Outages::default();
        begin_mail_outage(&mut outages);
        for hash in 10..1_000_010 {
            assert_eq!(fail(&mut outages, Kind::new(hash)), Some((false, true)));
        }
        assert!(outages.kinds.len() <= MAX_KINDS);
        assert_eq!(outages.scope_of(MAIL, None), Some(Scope::Kind(MAIL)));
        assert_eq!(outages.scope_of(Kind::new(10), None), Some(Scope::Queue));
    }

    #[test]
    fn a_mark_carries_an_outage_and_its_end_to_another_sidecar() {
        let mut here = Outages::default();
        let mut there = Outages::default();
        begin_mail_outage(&mut here);
        let mark = here.present_mark(MAIL).unwrap();
        let later = Time::from_millis(2000);
        there.learn(MAIL, mark, NOW, false, later);
        assert_eq!(there.present_mark(MAIL), Some(mark));
        here.succeeded(Some(MAIL), later);
        there.learn(MAIL, here.updated(MAIL, mark), NOW, false, later);
        assert_eq!(there.present_mark(MAIL), None);
    }
}
