//! Every delivery that the broker counts unacked on one channel, as it passes from the app's hands, through its
//! transaction, into damper's.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use damper_broker::amqp::calls;
use damper_broker::queue::QueueKind;
use damper_codec::{Frame, NackMethod, Outcome, Settle, put};
use damper_policy::{Attempt, Death, Event, Mode, Next, Scene, Settlement, Strokes, Time, Withheld, timed_out};

use super::calls::{Call, Calls};
use super::failures::{MASS, OwnSettle, PendingFailures};
use super::output::Output;
use super::republishes;
use super::tags::TagMap;
use super::transaction::{Settled, Transaction};
use super::unsettled::UnsettledWatch;
use crate::session::context::{Consuming, Gate};
use crate::session::delivered_message::{DeliveredMessage, write_unedited};
use crate::session::delivery::{Content, Delivery, Fingerprinter, Source};
use crate::session::timers::Timer;
use crate::session::wire::Wire;
use crate::shared::{Body, Trouble};

/// How long a close, commit or recover waits for copies in flight. Past it they may become duplicates.
pub const COPIES_TIMEOUT: Duration = Duration::from_secs(3);
/// A worker may hold very many scheduled tasks, and each turn of the gate looks behind them for work.
const MOST_SCHEDULED_TO_PASS: usize = 1000;
/// A consumer that is cancelled sooner than this after a delivery has not timed out.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(900);
/// No broker has issued it, so the app gets the error that its own unknown tag would have drawn.
const UNKNOWN_TAG: u64 = i64::MAX as u64;

pub struct Deliveries {
    channel: u16,
    /// Those that the app has.
    pub tags: TagMap<Delivery>,
    /// Those that damper has. Call `flush` after anything that may settle one.
    pub failures: PendingFailures,
    transaction: Option<Box<Transaction<Delivery>>>,
    /// Reused by each settlement.
    settling: Vec<(u64, Delivery)>,
    /// When the newest delivery that the app has settled was delivered.
    settled_through: Time,
    /// When the app last settled the oldest that it held.
    free_since: Time,
    /// The consumer timeout that the broker's last cancel showed.
    last_timeout: Option<Duration>,
    strokes: Strokes,
    unsettled: UnsettledWatch,
}

impl Deliveries {
    pub fn new(channel: u16, seed: u64, now: Time) -> Self {
        let (tags, failures) = (TagMap::default(), PendingFailures::new(channel, seed));
        Self {
            channel,
            tags,
            failures,
            transaction: None,
            settling: Vec::new(),
            settled_through: now,
            free_since: now,
            last_timeout: None,
            strokes: Strokes::default(),
            unsettled: UnsettledWatch::default(),
        }
    }

    /// Without those that wait their turn.
    #[inline]
    pub fn len(&self, gate: &Gate) -> usize {
        let uncommitted = self.transaction.as_ref().map_or(0, |transaction| transaction.uncommitted());
        self.tags.len() + self.failures.len() + gate.held(self.channel) + uncommitted
    }

    /// The oldest that the app has yet to settle. What it has settled in a transaction is unfinished until the commit.
    #[inline]
    pub fn oldest_unfinished(&self) -> Option<&Delivery> {
        let uncommitted = self.transaction.as_ref().and_then(|transaction| transaction.deliveries().next());
        uncommitted.or_else(|| self.tags.iter().next())
    }

    /// Decides what becomes of a message that was taken whole. Returns whether the app is to see it.
    #[cold]
    pub fn arrive(
        &mut self,
        source: Arc<Source>,
        body: Body,
        is_void: bool,
        to_client: &mut Vec<u8>,
        cx: &mut Consuming<'_>,
    ) -> bool {
        let (body, now, Some(queue)) = (Arc::new(body), cx.timers.now(), source.queue.clone()) else { return true };
        let message = DeliveredMessage::new(&body.message, &queue, cx.info);
        let (announced, is_settled_by_app) = (body.message.delivery(), !source.no_ack && !is_void);
        let may_be_remembered = is_settled_by_app && announced.redelivered && !queue.attempt_cache().is_empty();
        let fingerprint = may_be_remembered.then(|| Fingerprinter::of(&body.message));
        let remembered = fingerprint.and_then(|fingerprint| queue.attempt_cache().take(fingerprint));
        let mut delivery = Delivery::new(announced.tag, source, Content::Whole(body.clone()), now);
        let is_remembered = remembered.is_some();
        if is_remembered && queue.properties().cancelled_after.is_some() {
            queue.learn(|known| known.consumer_timeout = known.cancelled_after.take());
        }
        let history = delivery.attempt.history.insert(remembered.unwrap_or_else(|| Box::new(message.history())));
        if !is_settled_by_app || !queue.mode().intervenes() {
            self.show(delivery, is_void, to_client, cx);
            return true;
        }
        let has_expired = message.has_expired(now);
        if !is_remembered
            && !has_expired
            && let Some(reason) = message.uncounted_failure(history, now)
        {
            self.failures.decide(&mut delivery, Event::CameBack(reason), true, now, cx);
        }
        let is_pending = !has_expired && {
            let (arrival, mut engine) = (message.arrival(), queue.retries());
            delivery.read_facts(&engine);
            engine.batches().learn(message.batch().unwrap_or(0));
            engine.review_arrival(&mut delivery.attempt, arrival, now).is_some()
        };
        if message.left_waiting_early() {
            queue.report(Trouble::Policy, "a copy was dead-lettered out of the wait queue", now);
        } else if message.is_retry() {
            queue.retries().retry_arrived(now);
            queue.recovered(Trouble::Policy);
        }
        let polls = delivery.source.polls;
        if has_expired {
            queue.metrics().counter("damper_expired_total").increment(1);
            if message.expires_if_requeued() {
                self.failures.requeue(Delivery { attempt: Attempt::default(), ..delivery }, now);
            } else {
                self.failures.discard(delivery.broker_tag);
            }
        } else if is_pending {
            self.failures.set_aside(delivery, cx);
        } else if let Some(line) = cx.gate.line_for(&delivery, polls).filter(|_| !delivery.source.is_cancelled()) {
            let has_room = polls || !cx.info.shared.bodies.is_spent();
            cx.timers.set(Timer::Hold, cx.gate.wait_its_turn(self.channel, delivery, line, has_room, now));
        } else {
            self.show(delivery, is_void, to_client, cx);
            return true;
        }
        self.tags.renumber();
        !has_expired && !is_pending
    }

    /// Sends the app a message that was taken whole.
    #[cold]
    pub fn show(&mut self, mut delivery: Delivery, is_void: bool, to_client: &mut Vec<u8>, cx: &mut Consuming<'_>) {
        let (Some(body), Some(queue)) = (delivery.body(), delivery.queue()) else { return };
        let tag = self.tags.next_tag(delivery.broker_tag);
        if queue.mode() == Mode::Observe {
            write_unedited(&body.message, to_client, self.channel, tag);
        } else {
            let (failures, is_remembered) = (delivery.attempt.failures(), delivery.attempt.last_failure().is_some());
            let message = DeliveredMessage::new(&body.message, queue, cx.info);
            message.write(to_client, self.channel, tag, failures, is_remembered, cx.info.frame_max);
        }
        if delivery.source.no_ack || is_void {
            return;
        }
        queue.count_delivery();
        republishes::note(&mut delivery, cx.info, cx.timers.now());
        if cx.info.shared.bodies.is_spent() {
            delivery.forget_body();
        }
        self.unsettled.begin(&delivery, cx.timers);
        self.tags.insert(tag, delivery);
    }

    /// The app has had all of a message that streamed through.
    #[inline]
    pub fn add(&mut self, tag: u64, mut delivery: Delivery, cx: &mut Consuming<'_>) {
        republishes::note(&mut delivery, cx.info, cx.timers.now());
        self.unsettled.begin(&delivery, cx.timers);
        self.tags.insert(tag, delivery);
    }

    pub fn tick(&mut self, is_open: bool, cx: &mut Consuming<'_>) {
        self.failures.tick(is_open, cx);
        self.unsettled.tick(self.tags.iter(), cx.timers);
    }

    /// The app's ack or reject. `may_take_over` says whether damper has had to, on any of the channel's queues.
    #[inline]
    pub fn on_settle(
        &mut self,
        (settle, frame): (Settle, Frame<'_>),
        may_take_over: impl FnOnce() -> bool,
        to_broker: &mut Vec<u8>,
        cx: &mut Consuming<'_>,
    ) {
        // The broker would apply `multiple`, or a second settlement, to what damper has taken over.
        let owns_tags = self.failures.len() + cx.gate.held(self.channel) + cx.gate.waiting_their_turn() > 0
            || self.transaction.as_ref().is_some_and(|transaction| transaction.withholds());
        let (is_in_order, outcome) = (self.tags.is_in_brokers_order(), settle.outcome);
        self.touch_transaction();
        if !self.tags.take(settle.tag, settle.multiple, &mut self.settling) {
            let tag = if owns_tags || self.tags.is_renumbered() { UNKNOWN_TAG } else { settle.tag };
            return put::retagged(to_broker, frame, tag);
        }
        self.follow_strokes(outcome, cx.timers.now());
        let takes_any =
            outcome != Outcome::Ack && self.settling.iter().any(|(_, delivery)| takes_over(delivery, outcome));
        let as_one = !takes_any && !(settle.multiple && (owns_tags || !is_in_order));
        // Tag 0 also covers deliveries that are still on their way, which damper might then settle a second time.
        let needs_own_tag = self.tags.is_renumbered() || (settle.tag == 0 && may_take_over());
        if as_one && !needs_own_tag {
            to_broker.extend_from_slice(frame.bytes);
        } else if let Some((_, last)) = self.settling.last().filter(|_| as_one) {
            put::retagged(to_broker, frame, last.broker_tag);
        }
        for (tag, mut delivery) in self.settling.drain(..) {
            let is_taken_over = takes_any && takes_over(&delivery, outcome);
            if is_taken_over && outcome == Outcome::Requeue {
                delivery.requeue_with = frame.nack_method();
            }
            if !as_one && !is_taken_over {
                put::settle(to_broker, self.channel, Settle::one(delivery.broker_tag, outcome));
            }
            self.settled_through = self.settled_through.max(delivery.attempt.began_at);
            delivery.noted.iter().for_each(|noted| noted.settled(cx.timers.now()));
            if delivery.queue().is_some() {
                cx.gate.settled(&delivery.attempt, delivery.source.polls, cx.timers.now());
                delivery.source.only_looks.store(false, Relaxed);
            }
            let event = event_of(&delivery, outcome);
            match &mut self.transaction {
                Some(transaction) => transaction.record(Settled { tag, delivery, outcome, is_taken_over }),
                None => self.failures.on_settled(delivery, event, is_taken_over, cx),
            }
        }
        self.settling.shrink_to(64);
    }

    /// Tells the engine whether the app seems to settle in batches.
    #[inline]
    fn follow_strokes(&mut self, outcome: Outcome, now: Time) {
        let Some((_, last)) = self.settling.last() else { return };
        let next = self.tags.iter().next();
        if next.is_none_or(|next| next.broker_tag > last.broker_tag) {
            self.free_since = now;
        }
        let settlement = Settlement {
            is_failure: outcome != Outcome::Ack && !last.source.is_cancelled(),
            count: self.settling.len() as u32,
            delivered_at: last.attempt.began_at,
            next_delivered_at: next
                .filter(|next| Arc::ptr_eq(&next.source, &last.source))
                .map(|next| next.attempt.began_at),
        };
        if let Some(stroke) = self.strokes.settled(settlement, now) {
            // A batch may hold messages of several queues.
            let runs = self.settling.chunk_by(|(_, one), (_, next)| one.is_of_same_queue(next));
            runs.filter_map(|run| run[0].1.queue()).for_each(|queue| queue.retries().batches().saw(stroke));
        }
    }

    /// Sends damper's own settlements. In a transaction they go in a commit of their own, once that is safe.
    #[inline]
    pub fn flush(&mut self, calls: &mut Calls, output: &mut Output, wire: &mut Wire, gate: &Gate, now: Time) {
        if let Some(mut settlements) = self.failures.take_settlements() {
            if settlements.own.len() > MASS && !self.is_transacted() {
                let unacked = self.tags.iter().chain(self.failures.deliveries()).chain(gate.withheld(self.channel));
                join_requeues(&mut settlements.own, unacked.map(|it| it.broker_tag).min().unwrap_or(u64::MAX));
            }
            for (tag, method) in settlements.given_back {
                wire.closing.give_back(self.channel, tag, method, &mut wire.to_broker);
            }
            match &mut self.transaction {
                Some(transaction) => transaction.record_own(settlements.own.into_iter()),
                None => settlements.own.into_iter().for_each(|own| own.put(output.broker(wire), self.channel)),
            }
        }
        if self.may_commit_own() && !calls.awaits(|call| matches!(call, Call::Commit | Call::Close)) {
            self.put_own_in_transaction(wire.to_broker.tail());
            put::method(wire.to_broker.tail(), self.channel, &calls::commit());
            calls.push_own(Call::Commit, now);
        }
    }

    pub fn has_copies_to_finish(&self) -> bool {
        self.failures.len() > 0 || self.may_commit_own()
    }

    /// A consumer has ended, so those of its deliveries that wait their turn never get it.
    pub fn requeue_waiting(&mut self, source: &Arc<Source>, cx: &mut Consuming<'_>) {
        let waiting = cx.gate.withdraw(self.channel, |delivery| Arc::ptr_eq(&delivery.source, source));
        waiting.into_iter().for_each(|delivery| self.failures.requeue(delivery, cx.timers.now()));
    }

    pub fn give_back_waiting(&mut self, cx: &mut Consuming<'_>) {
        let waiting = cx.gate.withdraw(self.channel, |_| true);
        waiting.into_iter().for_each(|delivery| self.failures.give_back(delivery, cx.timers.now()));
    }

    pub fn give_back_failures(&mut self, cx: &mut Consuming<'_>) {
        self.failures.take_all(cx).into_iter().for_each(|delivery| self.failures.give_back(delivery, cx.timers.now()));
    }

    /// The client is cancelling this consumer.
    pub fn hand_back(&mut self, source: &Arc<Source>, cx: &mut Consuming<'_>) {
        let oldest = self.tags.iter().find(|it| Arc::ptr_eq(&it.source, source)).map(|it| it.broker_tag);
        self.failures.hand_back(source, oldest, cx);
        self.requeue_waiting(source, cx);
    }

    /// `basic.recover` hands everything back. A culprit is only remembered, since an ack now would free a prefetch slot
    /// for a delivery that the app does not expect.
    pub fn recover(&mut self, cx: &mut Consuming<'_>) {
        let now = cx.timers.now();
        let scene = Scene { is_alone: self.suspects_in_hand(&Death::Recover, now) == 1, ..Scene::default() };
        for mut delivery in self.tags.take_all() {
            self.failures.decide(&mut delivery, Event::Abandoned(&Death::Recover, scene), false, now, cx);
            delivery.remember(now);
        }
        let uncommitted = self.transaction.iter_mut().flat_map(|transaction| transaction.recover());
        let others = cx.gate.withdraw(self.channel, |_| true).into_iter().chain(self.failures.take_all(cx));
        others.chain(uncommitted).for_each(|delivery| delivery.remember(now));
    }

    /// Of those that the app or damper holds.
    pub fn oldest_age(&self, gate: &Gate, now: Time) -> Duration {
        let in_hand = self.tags.iter().next().map(|oldest| oldest.attempt.began_at);
        now - in_hand.into_iter().chain(gate.held_since(self.channel)).min().unwrap_or(now)
    }

    /// The broker has cancelled a consumer. From RabbitMQ 4.3 that is how a quorum queue times deliveries out. It has
    /// then requeued them, and the consumer resumes once their tags are settled. Returns whether it is sure to be that.
    pub fn on_cancelled_by_broker(&mut self, source: &Arc<Source>, cx: &mut Consuming<'_>) -> bool {
        let now = cx.timers.now();
        let Some(queue) = &source.queue else { return false };
        let is_its = |delivery: &&Delivery| Arc::ptr_eq(&delivery.source, source);
        let is_certain = cx.info.broker_counts_acquisitions && queue.kind() != Some(QueueKind::Classic);
        let is_still_stuck = self.tags.iter().filter(is_its).any(|delivery| delivery.queue().is_none());
        if let Some(timeout) = self.last_timeout.filter(|_| is_still_stuck) {
            // These only waited behind the one that timed out first, which the app has yet to settle.
            self.let_go_of_timed_out(source, timeout, None, cx);
            return is_certain;
        }
        let unacked = self.tags.iter().chain(self.failures.deliveries()).chain(cx.gate.withheld(self.channel));
        let after = now - unacked.filter(is_its).map(|delivery| delivery.attempt.began_at).min().unwrap_or(now);
        if after < SHORTEST_TIMEOUT {
            return false;
        }
        self.last_timeout = Some(after);
        queue.learn(|known| known.cancelled_after = Some(after));
        let death = Death::ConsumerTimeout { after, is_certain };
        let culprit = self.timed_out(self.tags.iter().filter(is_its), after, now);
        self.let_go_of_timed_out(source, after, culprit.map(|tag| (tag, &death)), cx);
        is_certain
    }

    /// The broker has requeued a consumer's old deliveries. The app may still settle their tags, which then pass through.
    /// Damper settles those that it holds, or else the consumer would never resume.
    fn let_go_of_timed_out(
        &mut self,
        source: &Arc<Source>,
        timeout: Duration,
        culprit: Option<(u64, &Death)>,
        cx: &mut Consuming<'_>,
    ) {
        let now = cx.timers.now();
        for delivery in self.tags.covered_mut(0, true).filter(|it| Arc::ptr_eq(&it.source, source)) {
            let death = culprit.filter(|(tag, _)| *tag == delivery.broker_tag).map(|(_, death)| death);
            // The broker's clock started a little before damper's. The younger ones are still the app's.
            let has_timed_out = now - delivery.attempt.began_at >= timeout / 10 * 9;
            if has_timed_out || death.is_some() {
                let bare_tag = Delivery::new(delivery.broker_tag, source.clone(), Content::Passive, now);
                let mut requeued = std::mem::replace(delivery, bare_tag);
                if let Some(death) = death {
                    self.failures.decide(&mut requeued, Event::Abandoned(death, Scene::default()), false, now, cx);
                }
                requeued.remember(now);
            }
        }
        self.failures.requeue_held(cx);
    }

    /// The broker's tag of the one among these that has run into a consumer timeout.
    fn timed_out<'a>(&self, in_hand: impl Iterator<Item = &'a Delivery>, timeout: Duration, now: Time) -> Option<u64> {
        let in_hand: Vec<_> = in_hand.take(MOST_SCHEDULED_TO_PASS).inspect(|it| _ = it.ask(|_| ())).collect();
        timed_out(in_hand.iter().map(|it| &it.attempt), timeout, self.free_since, now).map(|at| in_hand[at].broker_tag)
    }

    /// Whether the app has a message that would be a suspect if it died now.
    pub fn has_work_in_hand(&self, now: Time) -> bool {
        let is_due = |delivery: &Delivery| delivery.ask(|_| now >= delivery.attempt.facts().runs_at) == Some(true);
        let newest = self.tags.iter().rev().take(MOST_SCHEDULED_TO_PASS).find(|it| !it.attempt.is_late && is_due(it));
        newest.is_some_and(|delivery| delivery.is_suspect(&Death::Crash(None), now))
    }

    pub fn suspects_in_hand(&self, death: &Death, now: Time) -> usize {
        self.tags.iter().filter(|delivery| delivery.is_suspect(death, now)).count()
    }

    /// What the app has settled in an open transaction did not kill it, unless it has nothing else.
    pub fn suspects(&self, death: &Death, now: Time) -> usize {
        let uncommitted = self.transaction.iter().flat_map(|transaction| transaction.deliveries());
        match self.suspects_in_hand(death, now) {
            0 => uncommitted.filter(|delivery| delivery.is_suspect(death, now)).count(),
            in_hand => in_hand,
        }
    }

    /// The app will settle nothing more. Returns whether anything was unacked.
    pub fn abandon(&mut self, death: &Death, has_one_suspect: bool, can_ack: bool, cx: &mut Consuming<'_>) -> bool {
        let (now, can_ack) = (cx.timers.now(), can_ack && !self.is_transacted());
        let in_hand = self.tags.iter().find(|delivery| delivery.is_suspect(death, now)).map(|first| first.broker_tag);
        let timed_out = match death {
            Death::ConsumerTimeout { after, .. } => Some(self.timed_out(self.tags.iter(), *after, now)),
            _ => None,
        };
        self.restore_uncommitted();
        let had_any = self.tags.len() + self.failures.len() + cx.gate.held(self.channel) > 0;
        for mut delivery in self.tags.take_all() {
            let began_at = delivery.attempt.began_at;
            let is_alone = has_one_suspect
                && in_hand.is_none_or(|tag| tag == delivery.broker_tag)
                && !cx.gate.has_had_company_since(began_at);
            let (is_oldest, was_overtaken) = (in_hand == Some(delivery.broker_tag), self.settled_through > began_at);
            let is_bystander = timed_out.is_some_and(|culprit| culprit != Some(delivery.broker_tag));
            let death = if is_bystander { &Death::BrokerFailure } else { death };
            let event = Event::Abandoned(death, Scene { is_alone, is_oldest, was_overtaken });
            match self.failures.decide(&mut delivery, event, can_ack, now, cx) {
                Next::SetAside => self.failures.set_aside(delivery, cx),
                Next::Forget | Next::Remember => self.failures.give_back(delivery, now),
            }
        }
        self.give_back_waiting(cx);
        had_any
    }

    pub fn select_transactions(&mut self) {
        self.transaction.get_or_insert_default();
    }

    #[inline]
    pub fn is_transacted(&self) -> bool {
        self.transaction.is_some()
    }

    /// The app has done something that only its own commit may commit.
    #[inline]
    pub fn touch_transaction(&mut self) {
        self.transaction.iter_mut().for_each(|transaction| transaction.set_dirty(true));
    }

    /// Makes the copies that the app's rejects call for, so that their acks go in its commit. False until they are made.
    pub fn prepare_commit(&mut self, to_broker: &mut Vec<u8>, cx: &mut Consuming<'_>) -> bool {
        let Some(transaction) = &mut self.transaction else { return true };
        transaction.set_dirty(true);
        for Settled { delivery, outcome, is_taken_over, .. } in transaction.take_settled() {
            let event = event_of(&delivery, outcome);
            self.failures.on_settled(delivery, event, is_taken_over, cx);
        }
        self.failures.end_grace(cx);
        transaction.record_own(self.failures.take_settlements().into_iter().flat_map(|settlements| settlements.own));
        if self.failures.is_copying() && cx.timers.pause_within(COPIES_TIMEOUT) {
            return false;
        }
        transaction.set_dirty(false);
        self.put_own_in_transaction(to_broker);
        true
    }

    /// The app has only published in this transaction, so its commit has no copy to wait for.
    pub fn commit_without_settlements(&mut self) {
        self.transaction.iter_mut().for_each(|transaction| transaction.set_dirty(false));
    }

    pub fn roll_back(&mut self) {
        self.restore_uncommitted();
        self.transaction.iter_mut().for_each(|transaction| transaction.set_dirty(false));
    }

    /// Whether the app's open transaction keeps damper from committing the acks of what it copies.
    pub fn is_blocked_by_transaction(&self) -> bool {
        let is_copying = self.failures.is_copying();
        self.transaction
            .as_ref()
            .is_some_and(|transaction| transaction.is_dirty() && (is_copying || transaction.has_own()))
    }

    pub fn has_own_in_transaction(&self) -> bool {
        self.transaction.as_ref().is_some_and(|transaction| transaction.has_own())
    }

    #[inline]
    fn may_commit_own(&self) -> bool {
        self.transaction.as_ref().is_some_and(|transaction| transaction.may_commit_own())
    }

    fn put_own_in_transaction(&mut self, to_broker: &mut Vec<u8>) {
        let own = self.transaction.iter_mut().flat_map(|transaction| transaction.take_own());
        own.for_each(|own| own.put(to_broker, self.channel));
    }

    /// What the app settled since its last commit is outstanding again.
    fn restore_uncommitted(&mut self) {
        let mut settled = self.transaction.as_mut().map(|transaction| transaction.take_settled()).unwrap_or_default();
        // Newest first, so that each goes in at the map's front.
        settled.sort_by_key(|settled| std::cmp::Reverse(settled.tag));
        for Settled { tag, delivery, .. } in settled {
            self.tags.insert(tag, Delivery { requeue_with: NackMethod::Nack, ..delivery });
        }
    }
}

/// A queue sorts each requeue in by itself, but a `multiple` one at once. Nothing else is unacked below `first_unacked`.
#[cold]
fn join_requeues(settlements: &mut Vec<OwnSettle>, first_unacked: u64) {
    // Only a nack can be `multiple`.
    let joins = |OwnSettle { settle, method }: &mut OwnSettle| {
        settle.outcome == Outcome::Requeue && *method == NackMethod::Nack && settle.tag < first_unacked
    };
    if let Some(tag) = settlements.extract_if(.., joins).map(|own| own.settle.tag).max() {
        let settle = Settle { tag, multiple: true, outcome: Outcome::Requeue };
        settlements.push(OwnSettle { settle, method: NackMethod::Nack });
    }
}

#[inline]
fn event_of(delivery: &Delivery, outcome: Outcome) -> Event<'static> {
    match outcome {
        Outcome::Ack => Event::Acked,
        Outcome::Requeue if delivery.source.is_cancelled() => Event::HandedBack,
        Outcome::Requeue => Event::Requeued,
        Outcome::Discard => Event::Rejected,
    }
}

fn takes_over(delivery: &Delivery, outcome: Outcome) -> bool {
    delivery.ask(|engine| engine.takes_over(&delivery.attempt, event_of(delivery, outcome))) == Some(true)
}
