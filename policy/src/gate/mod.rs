//! Which deliveries the app may have now. The gate keeps the others, and says when each may go on.

mod brake;
mod groups;
mod holds;
mod isolation;
mod withheld;

use std::collections::BTreeMap;
use std::time::Duration;

use brake::Brake;
use groups::Groups;
use holds::HoldLine;
pub use holds::Wait;
use isolation::Isolation;
pub use isolation::Work;
pub use withheld::{Turn, Withheld};

use crate::{Attempt, Pending, Separation, Time};

/// How often a message that could not be parked is offered to the mover again.
const PARK_AGAIN_AFTER: Duration = Duration::from_secs(2);

/// One for each connection, because a process that dies takes all of its consumers with it. Each delivery `T` has an
/// owner `K`, which is the one that can show or requeue it.
pub struct DeliveryGate<K, T> {
    isolation: Isolation<K, T>,
    groups: Groups<K, T>,
    brake: Brake<K, T>,
    /// With their count.
    holds: BTreeMap<K, (usize, Vec<HoldLine<T>>)>,
    /// When an owner last ended while the app had work from another. What it had by then was not alone.
    had_company_at: Time,
    has_seen_settlement: bool,
}

/// Why a delivery must wait its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Line {
    Isolation,
    Groups,
    Brake,
}

impl<K: Copy + Ord, T: Withheld> Default for DeliveryGate<K, T> {
    fn default() -> Self {
        let (isolation, groups, brake, holds) = (Isolation::new(), Groups::new(), Brake::new(), BTreeMap::new());
        Self { isolation, groups, brake, holds, had_company_at: Time::EPOCH, has_seen_settlement: false }
    }
}

impl<K: Copy + Ord, T: Withheld> DeliveryGate<K, T> {
    /// While this is false and its queue is not braking, a delivery with no history may pass without asking.
    #[inline]
    pub fn is_isolating(&self) -> bool {
        self.isolation.is_active()
    }

    /// Whether `next_turn` has anything to do.
    #[inline]
    pub fn has_turns(&self) -> bool {
        self.is_isolating() || self.waiting_their_turn() > 0
    }

    /// If not, the client may only be looking.
    pub fn has_seen_settlement(&self) -> bool {
        self.has_seen_settlement
    }

    /// The app has a suspect, and its time with it is not up.
    pub fn is_trying(&self, now: Time) -> bool {
        self.isolation.is_trying(now)
    }

    /// Of all owners.
    #[inline]
    pub fn waiting_their_turn(&self) -> usize {
        self.isolation.waiting() + self.groups.waiting() + self.brake.waiting()
    }

    #[inline]
    pub fn held(&self, owner: K) -> usize {
        self.holds.get(&owner).map_or(0, |(count, _)| *count)
    }

    /// All of an owner's that are held or wait their turn.
    pub fn withheld(&self, owner: K) -> impl Iterator<Item = &T> {
        let in_line = self.isolation.in_line().chain(self.groups.in_line()).chain(self.brake.in_line());
        let held = self.holds.get(&owner).into_iter().flat_map(|(_, lines)| lines).flat_map(HoldLine::deliveries);
        in_line.filter(move |(its, _)| *its == owner).map(|(_, delivery)| delivery).chain(held)
    }

    #[inline]
    pub fn settled(&mut self, attempt: &Attempt, is_polled: bool, now: Time) {
        self.has_seen_settlement = true;
        if !is_polled {
            self.isolation.progressed(now);
        }
        if attempt.failures() > 0 {
            self.groups.settled(attempt.began_at);
        }
    }

    /// A death with a suspect shows that they must go alone after all.
    pub fn found_suspect(&mut self) {
        self.isolation.resume();
    }

    pub fn had_company(&mut self, now: Time) {
        self.had_company_at = now;
    }

    pub fn has_had_company_since(&self, time: Time) -> bool {
        self.had_company_at >= time
    }

    /// `None` lets a delivery pass. One that the app polled for waits only if it may have killed the app, and
    /// the app is not just looking.
    pub fn line_for(&self, delivery: &T, is_polled: bool) -> Option<Line> {
        let attempt = delivery.attempt();
        match delivery.ask(|engine| (engine.separation(attempt), engine.is_braking()))? {
            _ if is_polled && !self.has_seen_settlement && !attempt.has_killed_a_poller() => None,
            (Separation::AloneIfQuick | Separation::AloneAfterDeath(_), _) => Some(Line::Isolation),
            _ if is_polled => None,
            (Separation::AloneAfterBatch, _) => Some(Line::Isolation),
            (Separation::Group(_), _) => Some(Line::Groups),
            (Separation::None, true) if attempt.failures() == 0 => Some(Line::Brake),
            (Separation::None, _) => self.is_isolating().then_some(Line::Isolation),
        }
    }

    /// With no room for its body it is held, and requeued once the isolation's line is empty. Not reading instead would
    /// keep the broker's answers from the app. The other lines let go. Returns when to call `release_held`.
    #[must_use]
    pub fn wait_its_turn(&mut self, owner: K, mut delivery: T, line: Line, has_room: bool, now: Time) -> Time {
        match line {
            _ if !has_room && self.isolation.waiting() > 0 => {
                delivery.forget_body();
                return self.push(owner, delivery, false, now, now);
            }
            Line::Isolation => self.isolation.withhold(owner, delivery, now),
            Line::Groups => self.groups.withhold(owner, delivery),
            Line::Brake => self.brake.withhold(owner, delivery),
        }
        Time::NEVER
    }

    pub fn next_turn(&mut self, work: Work, has_room: bool, can_take: impl Fn(K) -> bool, now: Time) -> Turn<K, T> {
        if !work.app_has_some {
            self.groups.end_group();
        }
        let turn = self.isolation.next_turn(work, &can_take, now);
        if matches!(turn, Turn::Show(..)) || self.isolation.waiting() > 0 {
            return turn;
        }
        if let Some(ends_at) = self.isolation.trial_ends_at().filter(|ends_at| now < *ends_at) {
            return Turn::Wait(ends_at);
        }
        match self.groups.next_turn(has_room, &can_take, now) {
            Turn::Wait(until) => match self.brake.next_turn(has_room, can_take, now) {
                Turn::Wait(other) => Turn::Wait(until.min(other)),
                show => show,
            },
            show => show,
        }
    }

    /// Takes those of an owner's deliveries that `leaves` picks out of the lines.
    pub fn withdraw(&mut self, owner: K, leaves: impl Fn(&T) -> bool) -> Vec<T> {
        let mut gone = self.isolation.withdraw(owner, &leaves);
        gone.extend(self.groups.withdraw(owner, &leaves).into_iter().chain(self.brake.withdraw(owner, leaves)));
        gone.sort_by_key(T::serial);
        gone
    }

    /// Keeps a delivery until what is pending for it may happen. Returns when to call `release_held`.
    #[must_use]
    pub fn hold(&mut self, owner: K, mut delivery: T, mut pending: Pending, has_room: bool, now: Time) -> Time {
        if let (Pending::Park { show_at: Time::NEVER }, Some(longest)) =
            (pending, delivery.ask(|engine| engine.rules().max_backoff))
        {
            pending = Pending::Park { show_at: now + longest };
            delivery.attempt_mut().history.get_or_insert_default().pending = Some(pending);
        }
        // One that could not be copied must not keep its place in the prefetch for a whole outage.
        let is_offered_again = match pending {
            Pending::Retry { due_at } => {
                let retry = |delivery: &T| delivery.attempt().to_retry(0, due_at);
                delivery.ask(|it| it.copies(pending) && it.schedule().waits_for_outage(&retry(&delivery))) == Some(true)
            }
            Pending::Park { .. } => true,
        };
        if !is_offered_again || !has_room {
            delivery.forget_body();
        }
        let (is_retry, until) = match pending {
            Pending::Retry { due_at } => (true, due_at),
            Pending::Park { show_at } if delivery.has_body() => (false, show_at.min(now + PARK_AGAIN_AFTER)),
            Pending::Park { show_at } => (false, show_at),
        };
        self.push(owner, delivery, is_retry, until, now)
    }

    /// Keeps a delivery only until there is room for its history. Returns when to call `release_held`.
    #[must_use]
    pub fn hold_until_remembered(&mut self, owner: K, delivery: T, now: Time) -> Time {
        self.push(owner, delivery, false, now, now)
    }

    fn push(&mut self, owner: K, delivery: T, is_retry: bool, until: Time, now: Time) -> Time {
        let (count, lines) = self.holds.entry(owner).or_default();
        let at = lines.iter().position(|line| line.is_for(&delivery)).unwrap_or_else(|| {
            lines.push(HoldLine::new());
            lines.len() - 1
        });
        let stale_at = delivery.attempt().began_at + delivery.longest_hold();
        lines[at].push(delivery, is_retry, until, now);
        *count += 1;
        until.min(stale_at)
    }

    /// Gives `requeue` the deliveries whose hold is over, and returns those to offer for copying again.
    pub fn release_held(&mut self, owner: K, mut requeue: impl FnMut(T), now: Time) -> (Vec<T>, Wait) {
        let (mut to_copy, mut wait) = (Vec::new(), Wait { until: Time::NEVER, needs_room: false });
        let Some((_, mut lines)) = self.holds.remove(&owner) else { return (to_copy, wait) };
        for line in &mut lines {
            line.take_stale(&mut wait, now).into_iter().for_each(&mut requeue);
            while let Some(delivery) = line.take_due(|| self.isolation.recall(now), &mut wait, now) {
                match delivery.attempt().pending() {
                    Some(Pending::Park { show_at }) if now < show_at && delivery.has_body() => to_copy.push(delivery),
                    _ => requeue(delivery),
                }
            }
            to_copy.extend(line.take_to_copy(now));
        }
        lines.retain(|line| line.len() > 0);
        if !lines.is_empty() {
            self.holds.insert(owner, (lines.iter().map(HoldLine::len).sum(), lines));
        }
        (to_copy, wait)
    }

    /// When the oldest of an owner's held deliveries came.
    pub fn held_since(&self, owner: K) -> Option<Time> {
        self.holds.get(&owner)?.1.iter().map(HoldLine::oldest_at).min()
    }

    pub fn take_held(&mut self, owner: K) -> impl Iterator<Item = T> + use<K, T> {
        self.holds.remove(&owner).into_iter().flat_map(|(_, lines)| lines).flat_map(HoldLine::into_deliveries)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use parking_lot::Mutex;

    use super::*;
    use crate::{Consumer, Event, History, Retry, RetryEngine, Stroke, Suspicion};

    const BUSY: Work = Work { app_has_some: true, has_copies_in_flight: false };

    type Engine = Arc<Box<Mutex<RetryEngine>>>;

    struct Message(u64, Attempt, Engine);

    impl Withheld for Message {
        type Queue = Box<Mutex<RetryEngine>>;

        fn attempt(&self) -> &Attempt {
            &self.1
        }
        fn attempt_mut(&mut self) -> &mut Attempt {
            &mut self.1
        }
        fn serial(&self) -> u64 {
            self.0
        }
        fn is_of_same_queue(&self, _: &Self) -> bool {
            true
        }
        fn shared_queue(&self) -> Option<Engine> {
            Some(self.2.clone())
        }
        fn ask<R>(&self, question: impl FnOnce(&mut RetryEngine) -> R) -> Option<R> {
            Some(question(&mut self.2.lock()))
        }
        fn longest_hold(&self) -> Duration {
            Duration::from_secs(60)
        }
        fn can_be_remembered(&self) -> bool {
            true
        }
        fn has_body(&self) -> bool {
            true
        }
        fn forget_body(&mut self) {}
    }

    fn engine() -> Engine {
        Arc::new(Box::new(RetryEngine::new(&Retry { brake: true, ..Retry::default() }, Time::EPOCH).into()))
    }

    /// `count` messages with this history have arrived, numbered from 1.
    fn gate_with(count: u64, history: History, engine: &Engine) -> DeliveryGate<(), Message> {
        let mut gate = DeliveryGate::default();
        for serial in 1..=count {
            let attempt = Attempt { history: Some(Box::new(history.clone())), ..Attempt::default() };
            let message = Message(serial, attempt, engine.clone());
            let line = gate.line_for(&message, false).unwrap();
            assert_eq!(gate.wait_its_turn((), message, line, true, Time::EPOCH), Time::NEVER);
        }
        gate
    }

    /// What the app gets at that time, and when to ask again.
    fn turn(gate: &mut DeliveryGate<(), Message>, mut work: Work, millis: u64) -> (Vec<u64>, Option<u64>) {
        let mut shown = Vec::new();
        loop {
            match gate.next_turn(work, true, |()| true, Time::from_millis(millis)) {
                Turn::Show((), message) => (work, ()) = (BUSY, shown.push(message.0)),
                Turn::Wait(until) => return (shown, (gate.waiting_their_turn() > 0).then(|| until.as_millis())),
            }
        }
    }

    fn suspects(is_charged: bool) -> DeliveryGate<(), Message> {
        let suspicion = Some(Suspicion { deaths: 1, held_millis: 0, is_charged, of_poller: false });
        gate_with(4, History { suspicion, ..History::default() }, &engine())
    }

    #[test]
    fn suspects_go_alone_until_the_app_proves_to_need_company() {
        let gate = &mut suspects(true);
        assert_eq!(turn(gate, Work::default(), 0), (vec![1], Some(5000)));
        assert_eq!(turn(gate, Work::default(), 10), (vec![2], Some(5010)));
        assert_eq!(turn(gate, BUSY, 5010), (vec![3, 4], None));
    }

    #[test]
    fn all_the_suspects_of_a_first_death_cost_a_quarter_of_a_second() {
        let gate = &mut suspects(false);
        assert_eq!(turn(gate, Work::default(), 0), (vec![1], Some(250)));
        assert_eq!(turn(gate, Work::default(), 200), (vec![2], Some(250)));
        assert_eq!(turn(gate, BUSY, 250), (vec![3, 4], None));
    }

    #[test]
    fn a_failed_batch_comes_back_in_groups_unless_the_app_waits_for_a_full_one() {
        let engine = engine();
        engine.lock().batches().saw(Stroke::Multiple(50));
        let gate = &mut gate_with(8, History { attempts: 3, ..History::default() }, &engine);
        assert_eq!(turn(gate, Work::default(), 0), (vec![1, 2, 3], Some(10_000)));
        assert_eq!(turn(gate, Work::default(), 1000), (vec![4, 5, 6], Some(11_000)));
        assert_eq!(turn(gate, BUSY, 11_000), (vec![7, 8], None));
        let gate = &mut gate_with(2, History { attempts: 4, ..History::default() }, &engine);
        assert_eq!(turn(gate, Work::default(), 0), (vec![1], Some(10_000)));
    }

    #[test]
    fn the_brake_trickles_until_a_success() {
        let engine = engine();
        let tell = |event| {
            let consumer =
                Consumer { description: &Arc::default(), polls: false, is_cancelled: false, only_looks: false };
            let random = &mut fastrand::Rng::with_seed(1);
            let _ = engine.lock().decide(&mut Attempt::default(), consumer, event, true, Time::EPOCH, random);
        };
        (0..3).for_each(|_| tell(Event::Rejected));
        let gate = &mut gate_with(4, History::default(), &engine);
        assert_eq!([0, 200].map(|millis| turn(gate, BUSY, millis)), [(vec![1], Some(200)), (vec![2], Some(400))]);
        tell(Event::Acked);
        assert_eq!(turn(gate, BUSY, 201), (vec![3, 4], None));
    }

    #[test]
    fn a_hold_ends_when_it_is_due_or_before_the_consumer_timeout() {
        let (mut gate, at, engine) = (DeliveryGate::default(), Time::from_millis, engine());
        for (serial, due_at, wake_at) in [(1, 500_000, 60_000), (2, 1000, 1000)] {
            let pending = Pending::Retry { due_at: at(due_at) };
            assert_eq!(
                gate.hold((), Message(serial, Attempt::default(), engine.clone()), pending, true, at(0)),
                at(wake_at)
            );
        }
        let mut release = |millis| {
            let mut requeued = Vec::new();
            let (_, wait) = gate.release_held((), |message| requeued.push(message.0), at(millis));
            (requeued, wait.until, gate.held(()))
        };
        assert_eq!(release(999), (vec![], at(1000), 2));
        assert_eq!(release(1000), (vec![2], at(2000), 1));
        assert_eq!(release(60_000), (vec![1], Time::NEVER, 0));
    }
}
