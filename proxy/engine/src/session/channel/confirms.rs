//! Publisher confirms, when damper answers some publishes and the broker the others.
//!
//! The broker never sees a refused publish, so its numbers fall behind the client's, and each answer is translated.
//! This is the `Answer` of a publish that is forwarded. The broker's confirm makes it `Done` from any state.
//!
//! ```text
//! Awaited ─┬─ overdue ─▶ Late ─ it has a caller, and no job ─▶ TimedOut ─ its confirm seems lost ─▶ Done
//!          └─ it is a framework's retry ─▶ AwaitedHoweverLong
//! ```

use std::collections::VecDeque;
use std::time::Duration;

use damper_codec::{Frame, Outcome, Settle, put};
use damper_policy::{BrokerHealth, Destination, Habit, InFlight, Lateness, ShedReason, Time};

use super::origin::Origin;
use crate::mover::request::DIRECT_REPLY_TO;
use crate::session::fault::Fault;
use crate::session::shedder::Shedder;
use crate::session::timers::{Timer, Timers};
use crate::shared::Lease;

/// This bounds the memory for a client that never waits for its confirms.
const MAX_UNCONFIRMED: usize = 1_000_000;
/// Announcing each free slot would wake every connection that waits, for one of them to get it.
const SLOT_POLL: Duration = Duration::from_millis(5);
/// Recording the latency of every confirm would slow healthy traffic.
const SAMPLE_LATENCY_EVERY: Duration = Duration::from_millis(25);
/// Deadlines this close together are seen to in one wake.
const DEADLINE_SLACK: Duration = Duration::from_millis(25);
/// So few finished entries are not worth a pass over the list to remove them.
const MIN_DONE_TO_COMPACT: usize = 1024;

#[must_use]
pub enum Admitted {
    Now,
    /// It waits for a slot.
    Later,
    Never(ShedReason),
}

/// Each `_through` field is the broker's number for a publish.
#[derive(Default)]
pub struct Confirms {
    pub habit: Habit,
    /// The client's number for its last publish.
    published: u64,
    /// The broker's number for the last publish that was forwarded.
    accepted: u64,
    /// The forwarded publishes, in order. One that is done stays until it is the first, or they outnumber the rest.
    pending: VecDeque<Publish>,
    /// How many of them are done.
    done: usize,
    /// How many of them the client has had no answer to.
    unanswered: usize,
    /// The publishes up to this one can time out no more.
    judged_through: u64,
    /// An alarm kept the publishes up to this one waiting, so their confirms say nothing of the broker's pace.
    in_alarm_through: u64,
    waiting: Option<Waiting>,
    overdue: Option<Overdue>,
    /// Damper has answered a publish, so the broker's answers can no longer go through as they are.
    has_answered: bool,
    destination: Option<Destination>,
    /// The vhost and a zero, the exchange and a zero, and for the default exchange the queue.
    destination_key: Vec<u8>,
    /// The length of the first of those parts.
    vhost_bytes: usize,
    sampled_at: Time,
}

/// The newest publish that is late and not refused.
struct Waiting {
    broker_number: u64,
    /// The status shows that publishes wait while this is held.
    _lease: Lease,
}

/// The oldest publish that is overdue, while a busy broker excuses that.
struct Overdue {
    broker_number: u64,
    /// Since when the channel has had an overdue publish, and no older one confirmed.
    since: Time,
}

struct Publish {
    /// The client's number for it.
    number: u64,
    broker_number: u64,
    answer: Answer,
    /// It is `None` once the publish is done.
    in_flight: Option<InFlight>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Answer {
    Awaited,
    /// It is a framework's retry, which is never nacked for being late.
    AwaitedHoweverLong,
    /// It would have timed out, but may be part of a job, or nobody waits for it.
    Late,
    /// Damper has nacked it, and the broker has yet to answer.
    TimedOut,
    Done,
}

impl Confirms {
    pub fn new(vhost: &str) -> Self {
        Self { destination_key: [vhost.as_bytes(), b"\0"].concat(), vhost_bytes: vhost.len() + 1, ..Self::default() }
    }

    /// Whether damper has nacked every publish that the broker has yet to confirm.
    pub fn has_only_nacked(&self) -> bool {
        self.has_answered && !self.pending.is_empty() && !self.pending.iter().any(Publish::is_awaited)
    }

    #[inline]
    pub fn has_unanswered(&self) -> bool {
        self.unanswered > 0
    }

    /// Whether the broker has yet to confirm a publish, even one that damper has nacked.
    pub fn has_in_flight(&self) -> bool {
        self.pending.len() > self.done
    }

    #[inline]
    pub fn check_bound(&self) -> Result<(), Fault> {
        if self.pending.len() - self.done >= MAX_UNCONFIRMED {
            return Err(Fault::Limit("1,000,000 publishes on one channel are unconfirmed; wait for confirms"));
        }
        Ok(())
    }

    /// Where the publish that was last admitted goes.
    pub fn destination(&self) -> Option<&Destination> {
        self.destination.as_ref()
    }

    #[inline]
    pub fn admit(
        &mut self,
        exchange: &[u8],
        routing_key: &[u8],
        origin: Origin,
        shedder: &mut Shedder,
        timers: &mut Timers,
    ) -> Admitted {
        self.find_destination(exchange, routing_key, shedder);
        let now = timers.now();
        match shedder.health.refusal(self.destination.as_ref(), now) {
            None => Admitted::Now,
            // A nack would take no load off the broker, since this publish must be delivered all the same.
            Some(ShedReason::Limit) if origin.may_overlook_nack(shedder, now) => Admitted::Now,
            Some(ShedReason::Limit) if shedder.may_wait_for_slot(now) => {
                timers.set_in(Timer::Slot, SLOT_POLL);
                Admitted::Later
            }
            Some(reason) => Admitted::Never(reason),
        }
    }

    /// A channel mostly publishes to one destination, so that is looked up only when it changes.
    #[inline]
    fn find_destination(&mut self, exchange: &[u8], routing_key: &[u8], shedder: &Shedder) {
        let queue: &[u8] = if !exchange.is_empty() {
            b""
        } else if routing_key.starts_with(DIRECT_REPLY_TO.as_bytes()) {
            // Each client has a reply address of its own, and they all count as one.
            DIRECT_REPLY_TO.as_bytes()
        } else {
            routing_key
        };
        let (vhost, last_target) = self.destination_key.split_at(self.vhost_bytes);
        let last_queue = last_target.strip_prefix(exchange).and_then(|rest| rest.strip_prefix(b"\0"));
        if last_queue != Some(queue) {
            self.destination_key = [vhost, exchange, b"\0", queue].concat();
            self.destination = shedder.destination(&self.destination_key);
        }
    }

    /// The broker will never see this publish. Returns the client's number for it.
    pub fn refuse(&mut self, now: Time) -> u64 {
        self.published += 1;
        self.has_answered = true;
        self.habit.refused(now);
        self.published
    }

    /// Nacks the publish that was last accepted, which still goes to the broker. Returns the client's number for it.
    pub fn time_out_last(&mut self, now: Time) -> u64 {
        if let Some(last) = self.pending.back_mut()
            && last.is_awaited()
        {
            last.answer = Answer::TimedOut;
            self.unanswered -= 1;
        }
        self.has_answered = true;
        self.habit.refused(now);
        self.published
    }

    /// The publish that was last admitted goes to the broker.
    #[inline]
    pub fn accept(&mut self, health: &mut BrokerHealth, now: Time) {
        self.published += 1;
        self.accepted += 1;
        self.unanswered += 1;
        if health.in_alarm() {
            self.in_alarm_through = self.accepted;
        }
        // A publisher that does not wait is not admitted, so it takes no slot from those that are.
        let destination = if self.habit.does_not_wait() { None } else { self.destination.as_ref() };
        let in_flight = Some(health.begin_publish(destination, now));
        let answer = Answer::Awaited;
        self.pending.push_back(Publish { number: self.published, broker_number: self.accepted, answer, in_flight });
    }

    /// The publish that was last accepted will never be nacked for being late.
    pub fn wait_however_long(&mut self) {
        if let Some(last) = self.pending.back_mut()
            && last.in_flight.is_some()
        {
            last.answer = Answer::AwaitedHoweverLong;
        }
    }

    /// The publish that was last accepted is whole, so the wait for its confirm begins.
    #[inline]
    pub fn forwarded(&mut self, bytes: u64, after: Duration, timers: &mut Timers) {
        if let Some(in_flight) = self.pending.back_mut().and_then(|publish| publish.in_flight.as_mut()) {
            in_flight.sent(bytes, timers.now());
            timers.set_in(Timer::Confirm, after);
        }
    }

    #[inline]
    pub fn on_confirm(
        &mut self,
        answer: Settle,
        frame: Frame<'_>,
        to_client: &mut Vec<u8>,
        health: &mut BrokerHealth,
        now: Time,
    ) {
        // AMQP lets a tag of 0 stand for all publishes.
        let through = if answer.multiple && answer.tag == 0 { u64::MAX } else { answer.tag };
        let first =
            if answer.multiple { 0 } else { self.pending.partition_point(|publish| publish.broker_number < through) };
        for publish in self.pending.range_mut(first..).take_while(|publish| publish.broker_number <= through) {
            if publish.is_awaited() {
                self.unanswered -= 1;
                if self.has_answered {
                    put::settle(to_client, frame.channel, Settle::one(publish.number, answer.outcome));
                }
            }
            let Some(in_flight) = publish.in_flight.take() else { continue };
            if now - self.sampled_at >= SAMPLE_LATENCY_EVERY {
                self.sampled_at = now;
                metrics::histogram!("damper_confirm_latency_seconds").record(now - in_flight.sent_at());
            }
            if self.overdue.as_ref().is_some_and(|overdue| publish.broker_number <= overdue.broker_number) {
                self.overdue = None;
            }
            let may_have_waited =
                publish.answer == Answer::AwaitedHoweverLong || publish.broker_number <= self.in_alarm_through;
            health.confirmed(in_flight, may_have_waited, now);
            publish.answer = Answer::Done;
            self.done += 1;
        }
        if self.waiting.as_ref().is_some_and(|waiting| waiting.broker_number <= through) {
            self.waiting = None;
        }
        self.compact();
        if !self.has_answered {
            to_client.extend_from_slice(frame.bytes);
        }
    }

    /// Returns the nacks for the callers that have waited too long. A worker's channel has no caller.
    ///
    /// Publishes are judged oldest first, up to the first that must be looked at again later.
    #[must_use]
    pub fn time_out(&mut self, is_worker: bool, shedder: &mut Shedder, timers: &mut Timers) -> Vec<Settle> {
        let now = timers.now();
        self.forget_lost(&mut shedder.health, now);
        if shedder.health.in_alarm() {
            self.in_alarm_through = self.accepted;
        }
        let may_have_caller = !is_worker && !self.habit.does_not_wait();
        let overdue_since = self.overdue.take().map_or(now, |overdue| overdue.since);
        let first = self.pending.partition_point(|publish| publish.broker_number <= self.judged_through);
        let mut nacks = Vec::new();
        for publish in self.pending.range_mut(first..) {
            let Some(in_flight) = &publish.in_flight else { continue };
            let broker_number = publish.broker_number;
            if publish.answer == Answer::Awaited {
                let lateness = shedder.health.check_confirm(in_flight, overdue_since, now);
                if let Lateness::Excused(_) = lateness {
                    self.overdue = Some(Overdue { broker_number, since: overdue_since });
                }
                if let Lateness::InTime(again_at) | Lateness::Excused(again_at) = lateness {
                    timers.set(Timer::Confirm, again_at.max(now + DEADLINE_SLACK));
                    break;
                }
                publish.answer = Answer::Late;
                self.waiting = Some(Waiting { broker_number, _lease: shedder.begin_wait(now) });
                // A stall ends the wait of other channels' calls.
                timers.set(Timer::Call, now);
            }
            if publish.answer == Answer::Late && may_have_caller {
                if shedder.may_be_part_of_job(in_flight.sent_at()) {
                    shedder.look_again(timers);
                    break;
                }
                publish.answer = Answer::TimedOut;
                self.unanswered -= 1;
                self.waiting = None;
                self.habit.refused(now);
                let is_carried_out = shedder.refuse(ShedReason::Timeout, now);
                if is_carried_out {
                    self.has_answered = true;
                    nacks.push(Settle::one(publish.number, Outcome::Discard));
                }
            }
            self.judged_through = broker_number;
        }
        nacks
    }

    /// The channel has ended, so its publishes give their slots back.
    pub fn release(self, health: &mut BrokerHealth) {
        for in_flight in self.pending.into_iter().filter_map(|publish| publish.in_flight) {
            health.release(in_flight);
        }
    }

    fn compact(&mut self) {
        while self.pending.front().is_some_and(|publish| publish.answer == Answer::Done) {
            self.pending.pop_front();
            self.done -= 1;
        }
        if self.done > MIN_DONE_TO_COMPACT && self.done > self.pending.len() / 2 {
            self.pending.retain(|publish| publish.answer != Answer::Done);
            self.done = 0;
        }
    }

    /// Frees the slots of nacked publishes whose confirms will never come.
    fn forget_lost(&mut self, health: &mut BrokerHealth, now: Time) {
        for publish in &mut self.pending {
            match publish.answer {
                Answer::Awaited | Answer::Late => break,
                Answer::AwaitedHoweverLong | Answer::Done => continue,
                Answer::TimedOut => {}
            }
            if let Some(lost) = publish.in_flight.take_if(|in_flight| health.is_lost(in_flight, now)) {
                health.release(lost);
                publish.answer = Answer::Done;
                self.done += 1;
            }
        }
        self.compact();
        // This gives back the memory of a burst, and leaves room to grow.
        self.pending.shrink_to(self.pending.len() * 4);
    }
}

impl Publish {
    fn is_awaited(&self) -> bool {
        matches!(self.answer, Answer::Awaited | Answer::AwaitedHoweverLong | Answer::Late)
    }
}

#[cfg(test)]
mod tests {
    use damper_codec::Method;

    use super::*;
    use crate::session::context::Context;

    #[test]
    fn after_a_refusal_the_brokers_numbers_are_translated() {
        let mut confirms = Confirms::new("/");
        let Context { mut shedder, timers, .. } = Context::default();
        confirms.accept(&mut shedder.health, timers.now());
        assert_eq!(confirms.refuse(timers.now()), 2);
        confirms.accept(&mut shedder.health, timers.now());
        let answer = Settle { tag: 2, multiple: true, outcome: Outcome::Ack };
        let mut frame = Vec::new();
        let mut out = Vec::new();
        put::settle(&mut frame, 1, answer);
        confirms.on_confirm(answer, Frame::all(&frame).next().unwrap(), &mut out, &mut shedder.health, timers.now());
        let acks = [1, 3].map(|tag| Method::Settle(Settle::one(tag, Outcome::Ack)));
        assert!(Frame::all(&out).filter_map(Frame::method).eq(acks));
    }
}
