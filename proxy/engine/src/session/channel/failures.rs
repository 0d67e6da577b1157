//! Deliveries that damper has taken over: the app is done with them, and the broker still counts them unacked.
//!
//! ```text
//! requeue ─▶ grace ─┬─ cancel ─▶ handed back
//!                   └─ time, or new work acked ─▶ copying ─┬─ confirmed ─▶ acked
//!                                                          └─ not stored ─▶ held ─▶ requeued, and remembered
//! ```

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use damper_codec::{NackMethod, Outcome, Settle, put};
use damper_policy::{Counted, Event, Next, Pending, Time, Withheld};

use super::own_acks::{OwnAcks, may_be_kept_back};
use super::report;
use crate::mover::request::{CopyOrder, LONGEST_COPY, Request};
use crate::session::context::Consuming;
use crate::session::delivered_message::DeliveredMessage;
use crate::session::delivery::{Delivery, Source};
use crate::session::timers::Timer;

/// pika rejects its prefetched messages just before it cancels.
const GRACE: Duration = Duration::from_millis(50);
/// Copies that leave together share one write to the broker's disk, which is most of what a copy costs it.
const BATCH_EVERY: Duration = Duration::from_millis(20);
/// The mover has deadlines of its own. After this the message is held, whatever has become of its copy.
const COPY_TIMEOUT: Duration = LONGEST_COPY.saturating_add(Duration::from_secs(30));
/// For this long a copy may keep the broker from being read, so that bodies stay within their budget.
const COPY_GOES_FIRST_FOR: Duration = Duration::from_secs(30);
/// Past this many requeues at once, their order and their number matter to the broker.
pub const MASS: usize = 1000;

pub struct PendingFailures {
    channel: u16,
    grace: VecDeque<Requeued>,
    next_batch_at: Time,
    /// By ticket.
    copying: BTreeMap<u64, Copying>,
    unsent: Settlements,
    pub own_acks: OwnAcks,
    random: fastrand::Rng,
}

/// By the app, which perhaps only handed it back.
struct Requeued {
    at: Time,
    /// The same time as the engine gave it, in order with the queue's other outcomes.
    moment: Time,
    delivery: Delivery,
}

struct Copying {
    delivery: Delivery,
    asked_at: Time,
    deadline: Time,
    _awaited: Arc<()>,
}

/// What the channel must tell the broker.
#[derive(Default)]
#[must_use]
pub struct Settlements {
    pub own: Vec<OwnSettle>,
    /// Tags of deliveries that go back to their queue with the channel's close.
    pub given_back: Vec<(u64, NackMethod)>,
}

/// A settlement that damper sends, for itself or in the place of the app's.
#[derive(Clone, Copy)]
pub struct OwnSettle {
    pub settle: Settle,
    pub method: NackMethod,
}

impl OwnSettle {
    pub fn one(broker_tag: u64, outcome: Outcome) -> Self {
        Self { settle: Settle::one(broker_tag, outcome), method: NackMethod::Nack }
    }

    pub fn put(self, to_broker: &mut Vec<u8>, channel: u16) {
        put::settle_with(to_broker, channel, self.settle, self.method);
    }
}

impl Settlements {
    fn requeue(&mut self, delivery: Delivery, now: Time) {
        let settle = Settle::one(delivery.broker_tag, Outcome::Requeue);
        self.own.push(OwnSettle { settle, method: delivery.requeue_with });
        delivery.remember(now);
    }
}

impl PendingFailures {
    pub fn new(channel: u16, seed: u64) -> Self {
        Self {
            channel,
            grace: VecDeque::new(),
            next_batch_at: Time::EPOCH,
            copying: BTreeMap::new(),
            unsent: Settlements::default(),
            own_acks: OwnAcks::default(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// Without those that the gate holds.
    #[inline]
    pub fn len(&self) -> usize {
        self.grace.len() + self.copying.len()
    }

    pub fn deliveries(&self) -> impl Iterator<Item = &Delivery> {
        self.grace.iter().map(|it| &it.delivery).chain(self.copying.values().map(|it| &it.delivery))
    }

    pub fn is_copying(&self) -> bool {
        !self.copying.is_empty()
    }

    /// Whether acks are still to come that this consumer's cancel should follow.
    pub fn has_acks_for_cancel(&self, source: &Arc<Source>) -> bool {
        may_be_kept_back(source) && self.copying.values().any(|it| Arc::ptr_eq(&it.delivery.source, source))
    }

    /// The size of the copy that will be made next, while that is worth not reading the broker for.
    pub fn next_copy_bytes(&self, now: Time) -> Option<u64> {
        self.copying.values().next_back().filter(|newest| now - newest.asked_at < COPY_GOES_FIRST_FOR)?;
        Some(self.copying.values().next()?.delivery.body()?.lease.amount())
    }

    #[inline]
    pub fn take_settlements(&mut self) -> Option<Settlements> {
        (self.unsent.own.len() + self.unsent.given_back.len() > 0).then(|| std::mem::take(&mut self.unsent))
    }

    /// Tells the queue's engine how an attempt ended.
    #[inline]
    pub fn decide(
        &mut self,
        delivery: &mut Delivery,
        event: Event<'_>,
        can_set_aside: bool,
        at: Time,
        cx: &mut Consuming<'_>,
    ) -> Next {
        let is_tracked = delivery.queue().is_some();
        let Some(queue) = delivery.source.queue.as_ref().filter(|_| is_tracked) else { return Next::Forget };
        let mut engine = queue.retries();
        if !matches!(event, Event::Acked) || engine.wants_kind(at) {
            delivery.read_facts(&engine);
        }
        let (attempt, consumer) = (&mut delivery.attempt, delivery.source.consumer());
        let decision = engine.decide(attempt, consumer, event, can_set_aside, at, &mut self.random);
        drop(engine);
        if matches!(event, Event::Abandoned(..)) && decision.counted != Counted::Nothing {
            cx.gate.found_suspect();
        }
        report::outcome(decision.counted, delivery, queue, cx.info, cx.timers.now());
        decision.next
    }

    /// The app's settlement takes effect. One that `is_taken_over` has not reached the broker.
    #[inline]
    pub fn on_settled(
        &mut self,
        mut delivery: Delivery,
        event: Event<'_>,
        is_taken_over: bool,
        cx: &mut Consuming<'_>,
    ) {
        let now = cx.timers.now();
        let at = match event {
            Event::Requeued => delivery.ask(|engine| engine.note_requeue(&delivery.attempt, now)).unwrap_or(now),
            _ => now,
        };
        match event {
            Event::Requeued | Event::HandedBack if is_taken_over => return self.begin_grace(at, delivery, cx),
            Event::Acked if !self.grace.is_empty() && delivery.queue().is_some() => {
                self.end_grace_before(&delivery, cx)
            }
            _ => {}
        }
        match self.decide(&mut delivery, event, is_taken_over, at, cx) {
            Next::Forget => {}
            Next::Remember => delivery.remember(now),
            Next::SetAside => self.set_aside(delivery, cx),
        }
    }

    #[cold]
    fn begin_grace(&mut self, at: Time, delivery: Delivery, cx: &mut Consuming<'_>) {
        if delivery.source.polls {
            return self.fail(at, delivery, cx);
        }
        self.grace.push_back(Requeued { at: cx.timers.now(), moment: at, delivery });
        cx.timers.set_in(Timer::Grace, GRACE);
    }

    /// A consumer that finishes work which it got after a requeue was not shutting down. Ending the grace early frees
    /// a prefetch slot, and spares the broker a walk past that message at every later ack.
    fn end_grace_before(&mut self, acked: &Delivery, cx: &mut Consuming<'_>) {
        if cx.timers.now() < self.next_batch_at {
            return;
        }
        // Those without a body wait for `tick`, which keeps a mass of them in order.
        while let Some(Requeued { at, delivery: next, .. }) = self.grace.front()
            && *at < acked.attempt.began_at
            && Arc::ptr_eq(&next.source, &acked.source)
            && next.has_body()
        {
            self.next_batch_at = cx.timers.now() + BATCH_EVERY;
            self.fail_oldest(cx);
        }
    }

    /// No cancel came, and none can now.
    pub fn end_grace(&mut self, cx: &mut Consuming<'_>) {
        std::mem::take(&mut self.grace).into_iter().for_each(|it| self.fail(it.moment, it.delivery, cx));
    }

    /// The client is cancelling this consumer, so what it has just handed back was no failure. Only the first may have
    /// been, unless the app still holds an older one, from `oldest_in_hand`, which is then what it stopped at.
    pub fn hand_back(&mut self, source: &Arc<Source>, oldest_in_hand: Option<u64>, cx: &mut Consuming<'_>) {
        let mut is_first = true;
        for Requeued { at, moment, mut delivery } in std::mem::take(&mut self.grace) {
            if Arc::ptr_eq(&delivery.source, source) {
                let may_count =
                    std::mem::take(&mut is_first) && oldest_in_hand.is_none_or(|tag| tag > delivery.broker_tag);
                let event = if may_count { Event::RequeuedAndLeft } else { Event::HandedBack };
                match self.decide(&mut delivery, event, true, moment, cx) {
                    Next::SetAside => self.set_aside(delivery, cx),
                    Next::Forget | Next::Remember => self.requeue(delivery, cx.timers.now()),
                }
            } else {
                // It may have waited, with no timer, behind those that are gone now.
                cx.timers.set(Timer::Grace, at + GRACE);
                self.grace.push_back(Requeued { at, moment, delivery });
            }
        }
    }

    #[cold]
    fn fail_oldest(&mut self, cx: &mut Consuming<'_>) {
        self.grace.pop_front().into_iter().for_each(|it| self.fail(it.moment, it.delivery, cx));
    }

    fn fail(&mut self, at: Time, mut delivery: Delivery, cx: &mut Consuming<'_>) {
        match self.decide(&mut delivery, Event::Requeued, true, at, cx) {
            Next::SetAside => self.set_aside(delivery, cx),
            Next::Forget | Next::Remember => self.requeue(delivery, cx.timers.now()),
        }
    }

    /// Sees to what is pending for a delivery.
    #[cold]
    pub fn set_aside(&mut self, mut delivery: Delivery, cx: &mut Consuming<'_>) {
        let now = cx.timers.now();
        let (Some(queue), Some(pending)) = (delivery.queue().cloned(), delivery.attempt.pending()) else {
            return self.requeue(delivery, now);
        };
        delivery.set_aside = Some(queue.set_aside());
        delivery
            .body()
            .into_iter()
            .for_each(|body| queue.name_kind(delivery.attempt.facts().kind, &queue.head_of(&body.message)));
        let is_copied = queue.retries().copies(pending);
        if !is_copied && queue.await_pause_check(now) {
            cx.mover.request(Request::Holding(queue.clone()));
        }
        match delivery.body().cloned() {
            _ if !is_copied => self.hold(delivery, pending, cx),
            // Its body was not kept, so it is caught when it comes back.
            None if delivery.can_be_remembered() => self.requeue(delivery, now),
            None => cx.timers.set(Timer::Hold, cx.gate.hold_until_remembered(self.channel, delivery, now)),
            Some(body) => {
                let message = DeliveredMessage::new(&body.message, &queue, cx.info);
                let envelope =
                    message.next_envelope(&delivery.attempt, &delivery.source.description, delivery.requeue_with, now);
                let (ticket, awaited) = (cx.mover.ticket(self.channel), Arc::new(()));
                let deadline = now + COPY_TIMEOUT.min(queue.longest_unacked());
                let order = CopyOrder { ticket, queue, body, envelope, awaited: Arc::downgrade(&awaited) };
                cx.mover.request(Request::Copy(Box::new(order)));
                self.copying.insert(ticket.serial, Copying { delivery, asked_at: now, deadline, _awaited: awaited });
                cx.timers.set(Timer::Copy, deadline.min(now + COPY_GOES_FIRST_FOR));
            }
        }
    }

    fn hold(&self, delivery: Delivery, pending: Pending, cx: &mut Consuming<'_>) {
        let (has_room, now) = (!cx.info.shared.bodies.is_spent(), cx.timers.now());
        cx.timers.set(Timer::Hold, cx.gate.hold(self.channel, delivery, pending, has_room, now));
    }

    pub fn on_copied(&mut self, serial: u64, is_stored: bool, cx: &mut Consuming<'_>) {
        if self.waits_for_copies() {
            cx.timers.set(Timer::Grace, cx.timers.now());
        }
        let Some(Copying { delivery, asked_at, .. }) = self.copying.remove(&serial) else { return };
        match (delivery.queue().filter(|queue| !queue.is_off()), delivery.attempt.pending()) {
            _ if is_stored => {
                self.own_acks.note(&delivery.source, cx.timers.now() - asked_at, cx.timers.now());
                self.unsent.own.push(OwnSettle::one(delivery.broker_tag, Outcome::Ack));
            }
            (Some(queue), Some(pending)) => {
                queue.metrics().counter("damper_hold_fallbacks_total").increment(1);
                self.hold(delivery, pending, cx);
            }
            _ => self.requeue(delivery, cx.timers.now()),
        }
    }

    /// For each settlement the broker walks past all lower tags that are unacked, so a mass of them goes in order.
    fn waits_for_copies(&self) -> bool {
        let next = self.grace.front().filter(|next| self.grace.len() > MASS && !next.delivery.has_body());
        next.zip(self.copying.values().next())
            .is_some_and(|(next, oldest)| oldest.delivery.broker_tag < next.delivery.broker_tag)
    }

    /// Holds end only while the channel `is_open`.
    pub fn tick(&mut self, is_open: bool, cx: &mut Consuming<'_>) {
        let now = cx.timers.now();
        while let Some((serial, oldest)) = self.copying.first_key_value() {
            if now < oldest.deadline {
                cx.timers.set(Timer::Copy, oldest.deadline.min(now + COPY_GOES_FIRST_FOR));
                break;
            }
            self.on_copied(*serial, false, cx);
        }
        while let Some(Requeued { at, .. }) = self.grace.front().filter(|_| !self.waits_for_copies()) {
            if now < *at + GRACE {
                cx.timers.set(Timer::Grace, *at + GRACE);
                break;
            }
            self.fail_oldest(cx);
        }
        self.grace.shrink_to(self.grace.len() * 4);
        if is_open {
            let (to_park, wait) = cx.gate.release_held(self.channel, |held| self.unsent.requeue(held, now), now);
            cx.timers.set(Timer::Hold, wait.until);
            if wait.needs_room {
                cx.timers.await_news(&cx.info.shared.cache_has_room);
            }
            to_park.into_iter().for_each(|delivery| self.set_aside(delivery, cx));
        }
    }

    pub fn requeue(&mut self, delivery: Delivery, now: Time) {
        self.unsent.requeue(delivery, now);
    }

    /// Ends every hold on the channel. What was pending for a message is taken up again when it comes back.
    pub fn requeue_held(&mut self, cx: &mut Consuming<'_>) {
        cx.gate.take_held(self.channel).for_each(|held| self.requeue(held, cx.timers.now()));
    }

    /// For a delivery that has expired.
    pub fn discard(&mut self, broker_tag: u64) {
        self.unsent.own.push(OwnSettle::one(broker_tag, Outcome::Discard));
    }

    /// For a delivery that goes back to its queue with the channel's close.
    pub fn give_back(&mut self, delivery: Delivery, now: Time) {
        self.unsent.given_back.push((delivery.broker_tag, delivery.requeue_with));
        delivery.remember(now);
    }

    /// The channel can ack no original any more. What the app requeued still counts as a failure.
    pub fn take_all(&mut self, cx: &mut Consuming<'_>) -> Vec<Delivery> {
        let mut all = Vec::new();
        for Requeued { moment, mut delivery, .. } in std::mem::take(&mut self.grace) {
            self.decide(&mut delivery, Event::Requeued, false, moment, cx);
            all.push(delivery);
        }
        all.extend(std::mem::take(&mut self.copying).into_values().map(|copying| copying.delivery));
        all.extend(cx.gate.take_held(self.channel));
        all
    }
}
