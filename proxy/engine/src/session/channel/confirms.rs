//! Publisher confirms, when damper answers some publishes and the broker the others.

use std::collections::VecDeque;
use std::time::Duration;

use damper_codec::{Frame, Outcome, Settle, put};
use damper_policy::{BrokerHealth, Destination, Habit, InFlight, Lateness, ShedReason, Time};

use super::undecided::Origin;
use crate::mover::request::DIRECT_REPLY_TO;
use crate::session::fault::Fault;
use crate::session::shedder::Shedder;
use crate::session::timers::{Timer, Timers};
use crate::shared::Lease;

const MAX_UNCONFIRMED: usize = 1_000_000;
/// Announcing each free slot would wake every connection that waits, for one of them to get it.
const SLOT_POLL: Duration = Duration::from_millis(5);
const SAMPLE_LATENCY_EVERY: Duration = Duration::from_millis(25);
/// Deadlines this close together are seen to in one wake.
const DEADLINE_SLACK: Duration = Duration::from_millis(25);

#[must_use]
pub enum Admitted {
    Now,
    Later,
    Never(ShedReason),
}

#[derive(Default)]
pub struct Confirms {
    pub habit: Habit,
    /// The client's number for its last publish.
    published: u64,
    /// And the broker's.
    accepted: u64,
    /// One that is done stays until it is the first, or they outnumber the rest.
    pending: VecDeque<Publish>,
    done: usize,
    /// How many of them the client has had no answer to.
    unanswered: usize,
    /// The broker's number for the last publish that can time out no more.
    judged_through: u64,
    /// And for the last that an alarm kept waiting, whose confirm says nothing of the broker's pace.
    in_alarm_through: u64,
    /// And for the last that is late and not refused, with the lease that tells the status of it.
    waiting: Option<(u64, Lease)>,
    /// The broker's number for the oldest publish that is overdue, and since when no older one has been confirmed.
    overdue: Option<(u64, Time)>,
    /// Damper has answered a publish, so the broker's answers can no longer go through as they are.
    has_answered: bool,
    destination: Option<Destination>,
    /// The vhost and a zero, the exchange and a zero, and for the default exchange the queue.
    destination_key: Vec<u8>,
    vhost_bytes: usize,
    sampled_at: Time,
}

struct Publish {
    number: u64,
    broker_number: u64,
    answer: Answer,
    /// `None` once it is done.
    in_flight: Option<InFlight>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Answer {
    Awaited,
    /// A framework's retry, which is never nacked for being late.
    AwaitedHoweverLong,
    /// It would have timed out, but may be part of a job, or nobody waits for it.
    Late,
    TimedOut,
    Done,
}

impl Confirms {
    pub fn new(vhost: &str) -> Self {
        Self { destination_key: [vhost.as_bytes(), b"\0"].concat(), vhost_bytes: vhost.len() + 1, ..Self::default() }
    }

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
        key: &[u8],
        origin: Origin,
        shedder: &mut Shedder,
        timers: &mut Timers,
    ) -> Admitted {
        self.aim(exchange, key, shedder);
        let refusal = shedder.health.refusal(self.destination.as_ref(), timers.now());
        // A nack would take no load off the broker, since this publish must be delivered all the same.
        if refusal == Some(ShedReason::Limit) && origin.may_overlook_nack(shedder, timers.now()) {
            return Admitted::Now;
        }
        if refusal == Some(ShedReason::Limit) && shedder.may_wait_for_slot(timers.now()) {
            timers.set_in(Timer::Slot, SLOT_POLL);
            return Admitted::Later;
        }
        refusal.map_or(Admitted::Now, Admitted::Never)
    }

    #[inline]
    fn aim(&mut self, exchange: &[u8], routing_key: &[u8], shedder: &Shedder) {
        let queue = match routing_key {
            _ if !exchange.is_empty() => b"",
            reply_to if reply_to.starts_with(DIRECT_REPLY_TO.as_bytes()) => DIRECT_REPLY_TO.as_bytes(),
            queue => queue,
        };
        let (vhost, last) = self.destination_key.split_at(self.vhost_bytes);
        if last.strip_prefix(exchange).and_then(|rest| rest.strip_prefix(b"\0")) != Some(queue) {
            self.destination_key = [vhost, exchange, b"\0", queue].concat();
            self.destination = shedder.destination(&self.destination_key);
        }
    }

    /// Returns the client's number for the publish.
    pub fn refuse(&mut self, now: Time) -> u64 {
        self.published += 1;
        self.has_answered = true;
        self.habit.refused(now);
        self.published
    }

    /// Nacks the publish that was last accepted, which still goes to the broker. Returns the client's number for it.
    pub fn time_out_last(&mut self, now: Time) -> u64 {
        if let Some(last) = self.pending.back_mut().filter(|last| last.is_awaited()) {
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
        let destination = self.destination.as_ref().filter(|_| !self.habit.does_not_wait());
        let in_flight = Some(health.begin_publish(destination, now));
        let answer = Answer::Awaited;
        self.pending.push_back(Publish { number: self.published, broker_number: self.accepted, answer, in_flight });
    }

    /// For the publish that was last accepted.
    pub fn wait_however_long(&mut self) {
        let last = self.pending.back_mut().filter(|publish| publish.in_flight.is_some());
        last.into_iter().for_each(|publish| publish.answer = Answer::AwaitedHoweverLong);
    }

    /// Its last byte has gone.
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
            self.overdue.take_if(|(oldest, _)| publish.broker_number <= *oldest);
            let may_have_waited =
                publish.answer == Answer::AwaitedHoweverLong || publish.broker_number <= self.in_alarm_through;
            health.confirmed(in_flight, may_have_waited, now);
            publish.answer = Answer::Done;
            self.done += 1;
        }
        self.waiting.take_if(|(last, _)| *last <= through);
        self.compact();
        if !self.has_answered {
            to_client.extend_from_slice(frame.bytes);
        }
    }

    /// Returns the nacks for the callers that have waited too long. A worker's channel has no caller.
    #[must_use]
    pub fn time_out(&mut self, is_workers: bool, shedder: &mut Shedder, timers: &mut Timers) -> Vec<Settle> {
        let now = timers.now();
        self.forget_lost(&mut shedder.health, now);
        if shedder.health.in_alarm() {
            self.in_alarm_through = self.accepted;
        }
        let has_no_caller = is_workers || self.habit.does_not_wait();
        let overdue_since = self.overdue.take().map_or(now, |(_, since)| since);
        let first = self.pending.partition_point(|publish| publish.broker_number <= self.judged_through);
        let mut nacks = Vec::new();
        for publish in self.pending.range_mut(first..) {
            let Some(in_flight) = &publish.in_flight else { continue };
            if publish.answer == Answer::Awaited {
                let lateness = shedder.health.check_confirm(in_flight, overdue_since, now);
                if let Lateness::Excused(_) = lateness {
                    self.overdue = Some((publish.broker_number, overdue_since));
                }
                if let Lateness::InTime(again_at) | Lateness::Excused(again_at) = lateness {
                    timers.set(Timer::Confirm, again_at.max(now + DEADLINE_SLACK));
                    break;
                }
                publish.answer = Answer::Late;
                self.waiting = Some((publish.broker_number, shedder.begin_wait(now)));
                // A stall ends the wait of other channels' calls.
                timers.set(Timer::Call, now);
            }
            if publish.answer == Answer::Late && !has_no_caller {
                if shedder.may_be_part_of_job(in_flight.sent_at()) {
                    shedder.look_again(timers);
                    break;
                }
                publish.answer = Answer::TimedOut;
                self.unanswered -= 1;
                self.waiting = None;
                self.habit.refused(now);
                if shedder.refuse(ShedReason::Timeout, now) {
                    nacks.push(Settle::one(publish.number, Outcome::Discard));
                }
            }
            self.judged_through = publish.broker_number;
        }
        self.has_answered |= !nacks.is_empty();
        nacks
    }

    pub fn release(self, health: &mut BrokerHealth) {
        self.pending.into_iter().filter_map(|publish| publish.in_flight).for_each(|publish| health.release(publish));
    }

    fn compact(&mut self) {
        const SMALL: usize = 1024;
        while self.pending.front().is_some_and(|publish| publish.answer == Answer::Done) {
            self.pending.pop_front();
            self.done -= 1;
        }
        if self.done > SMALL.max(self.pending.len() / 2) {
            self.pending.retain(|publish| publish.answer != Answer::Done);
            self.done = 0;
        }
    }

    fn forget_lost(&mut self, health: &mut BrokerHealth, now: Time) {
        for publish in self.pending.iter_mut().take_while(|it| !matches!(it.answer, Answer::Awaited | Answer::Late)) {
            let has_timed_out = publish.answer == Answer::TimedOut;
            if let Some(lost) = publish.in_flight.take_if(|in_flight| has_timed_out && health.is_lost(in_flight, now)) {
                health.release(lost);
                (publish.answer, self.done) = (Answer::Done, self.done + 1);
            }
        }
        self.compact();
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
        let (mut confirms, Context { mut shedder, timers, .. }) = (Confirms::new("/"), Context::default());
        confirms.accept(&mut shedder.health, timers.now());
        assert_eq!(confirms.refuse(timers.now()), 2);
        confirms.accept(&mut shedder.health, timers.now());
        let (answer, mut frame, mut out) =
            (Settle { tag: 2, multiple: true, outcome: Outcome::Ack }, Vec::new(), Vec::new());
        put::settle(&mut frame, 1, answer);
        confirms.on_confirm(answer, Frame::all(&frame).next().unwrap(), &mut out, &mut shedder.health, timers.now());
        let acks = [1, 3].map(|tag| Method::Settle(Settle::one(tag, Outcome::Ack)));
        assert!(Frame::all(&out).filter_map(Frame::method).eq(acks));
    }
}
