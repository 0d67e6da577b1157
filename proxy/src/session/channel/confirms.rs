//! Publisher confirms, when damper answers some publishes and the broker the others.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use damper_codec::{Frame, Outcome, Settle, put};
use damper_policy::{Admission, Time};

use super::{Channel, State};
use crate::session::fault::Fault;
use crate::session::link::{Link, POLL};
use crate::shared::{Destination, ShedReason};

const MAX_UNCONFIRMED: usize = 1_000_000;
/// Slots come free on other connections, which announce nothing.
const SLOT_POLL: Duration = Duration::from_millis(5);
/// All the publishes of one read wait for slots for this part of `shed.after` together, and the next read behind them.
const SLOT_WAIT_SHARE: u32 = 5;
const UNCONFIRMED_MAY_QUEUE_FOR: Duration = Duration::from_secs(30);
const REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";

pub enum Admitted {
    Now,
    Later,
    /// With the client's number for it.
    Never(u64),
}

#[derive(Default)]
pub struct Confirms {
    /// The client's number for its last publish.
    published: u64,
    /// The broker's number for the publish before the first in `pending`.
    retired: u64,
    pending: VecDeque<Publish>,
    /// Damper has answered a publish, so the broker's answers can no longer go through as they are.
    has_answered: bool,
    destination: Option<Destination>,
    /// The exchange, a zero, and for the default exchange the queue.
    destination_key: Vec<u8>,
    sampled_at: Time,
}

struct Publish {
    number: u64,
    /// `NEVER` until its last byte has gone.
    sent_at: Time,
    bytes: u64,
    answer: Answer,
    /// How many were in flight on the connection when it went.
    ahead: u32,
    /// Its slot at its destination, and how many were in flight there.
    slot: Option<(Destination, u32)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Answer {
    Awaited,
    TimedOut,
    FromBroker,
}

impl Confirms {
    pub fn has_only_nacked(&self) -> bool {
        self.has_answered
            && !self.pending.is_empty()
            && self.pending.iter().all(|publish| publish.answer != Answer::Awaited)
    }

    #[inline]
    pub fn admit(&mut self, exchange: &[u8], key: &[u8], after: Duration, link: &mut Link) -> Result<Admitted, Fault> {
        if self.pending.len() >= MAX_UNCONFIRMED {
            return Err(Fault::Limit("1,000,000 publishes on one channel are unconfirmed; wait for confirms"));
        }
        self.aim(exchange, key, link);
        let refusal = self.refusal(after, link);
        if refusal == Some(ShedReason::Limit)
            && !link.shared.observe
            && !link.publishing.waited_out
            && link.now < link.publishing.read_at + after / SLOT_WAIT_SHARE
        {
            link.wake(link.now + SLOT_POLL);
            return Ok(Admitted::Later);
        }
        self.published += 1;
        if refusal.is_some_and(|refusal| link.refuse(refusal)) {
            (self.has_answered, link.publishing.waited_out) = (true, true);
            return Ok(Admitted::Never(self.published));
        }
        // Behind publishes to another destination, its latency would say nothing about its own.
        let address = self.destination.as_ref().map(|destination| Arc::as_ptr(destination).addr());
        let publishing = &mut link.publishing;
        let is_sole = (publishing.limit.in_flight() == 0 || publishing.sole_destination == address)
            && publishing.unconfirmed_at.is_none_or(|at| link.now - at > UNCONFIRMED_MAY_QUEUE_FOR);
        publishing.sole_destination = address.filter(|_| is_sole);
        let slot = self
            .destination
            .as_ref()
            .filter(|_| is_sole)
            .map(|destination| (destination.clone(), destination.lock().sent()));
        let ahead = publishing.limit.sent();
        self.pending.push_back(Publish {
            number: self.published,
            sent_at: Time::NEVER,
            bytes: 0,
            answer: Answer::Awaited,
            ahead,
            slot,
        });
        Ok(Admitted::Now)
    }

    #[inline]
    fn aim(&mut self, exchange: &[u8], routing_key: &[u8], link: &Link) {
        let queue = match routing_key {
            _ if !exchange.is_empty() => b"",
            reply_to if reply_to.starts_with(REPLY_TO) => REPLY_TO,
            queue => queue,
        };
        if self.destination_key.strip_prefix(exchange).and_then(|rest| rest.strip_prefix(b"\0")) != Some(queue) {
            self.destination_key = [exchange, b"\0", queue].concat();
            self.destination = link.node.destination(&[link.vhost.as_bytes(), b"\0", &self.destination_key].concat());
        }
    }

    #[inline]
    fn refusal(&self, after: Duration, link: &mut Link) -> Option<ShedReason> {
        if link.node.in_alarm() {
            return Some(ShedReason::Alarm);
        }
        let (now, own) = (link.now, &mut link.publishing.limit);
        let mut destination = self.destination.as_ref().map(|destination| destination.lock());
        let shared =
            destination.as_mut().map_or(Admission::Open, |limit| limit.admit(own.in_flight() == 0, now, after));
        // What is stuck on this connection may be bound for another destination.
        let may_try = destination.as_ref().is_some_and(|limit| limit.in_flight() == 0) && link.blocked.is_none();
        let refusal = match own.admit(may_try, now, after).max(shared) {
            Admission::Open if !link.publishing.pressure.is_stuck(now) => return None,
            Admission::Open | Admission::Full => ShedReason::Limit,
            Admission::Stalled => ShedReason::Stall,
        };
        let is_healthy = destination.is_some_and(|limit| limit.is_healthy(now, after)) || link.is_flowing(after);
        (!is_healthy).then_some(refusal)
    }

    #[inline]
    pub fn forwarded(&mut self, bytes: u64, link: &mut Link) {
        if let (Some(publish), Some(after)) = (self.pending.back_mut(), link.shared.shed.after) {
            (publish.sent_at, publish.bytes) = (link.now, bytes);
            link.wake(link.now + after);
        }
    }

    pub fn release(self, link: &mut Link) {
        for publish in self.pending.into_iter().filter(|publish| publish.answer != Answer::FromBroker) {
            link.publishing.limit.release();
            publish.slot.inspect(|(destination, _)| destination.lock().release());
        }
    }
}

impl Publish {
    #[inline]
    fn learn_from(&mut self, after: Duration, link: &mut Link) {
        let (now, latency) = (link.now, link.hearing.listened_for(self.sent_at, link.now));
        let latency = latency.saturating_sub(link.publishing.pressure.patience(after) - after);
        link.publishing.limit.confirmed(self.ahead, self.bytes, latency, now, after);
        if let Some((destination, ahead)) = self.slot.take() {
            destination.lock().confirmed(ahead, self.bytes, latency, now, after);
        }
        link.publishing.pressure.confirmed(self.bytes, latency, &link.node, now, after);
        self.answer = Answer::FromBroker;
    }
}

impl Channel {
    #[inline]
    pub(super) fn on_confirm(&mut self, answer: Settle, frame: Frame<'_>, link: &mut Link) {
        let (Some(confirms), Some(after)) = (&mut self.confirms, link.shared.shed.after) else {
            return link.to_client.tail().extend_from_slice(frame.bytes);
        };
        let through = usize::try_from(answer.tag.saturating_sub(confirms.retired)).unwrap_or(usize::MAX);
        let through = if answer.multiple && answer.tag == 0 { usize::MAX } else { through };
        let first = if answer.multiple { 0 } else { through.saturating_sub(1) };
        let count = confirms.pending.len();
        for publish in confirms.pending.range_mut(first.min(count)..through.min(count)) {
            if publish.answer == Answer::Awaited && confirms.has_answered {
                put::settle(link.to_client.tail(), self.number, Settle::one(publish.number, answer.outcome));
            }
            if publish.answer == Answer::FromBroker {
                continue;
            }
            if link.now - confirms.sampled_at >= POLL {
                confirms.sampled_at = link.now;
                metrics::histogram!("damper_confirm_latency_seconds").record(link.now - publish.sent_at);
            }
            publish.learn_from(after, link);
        }
        while confirms.pending.front().is_some_and(|publish| publish.answer == Answer::FromBroker) {
            confirms.pending.pop_front();
            confirms.retired += 1;
        }
        if !confirms.has_answered {
            link.to_client.tail().extend_from_slice(frame.bytes);
        }
    }

    pub(super) fn time_out_publishes(&mut self, link: &mut Link) {
        let Some(after) = link.shared.shed.after.filter(|_| self.state == State::Open) else { return };
        let Some(mut confirms) = self.confirms.take() else { return };
        confirms.pending.shrink_to(confirms.pending.len() * 4);
        let (now, patience, is_flowing) = (link.now, link.publishing.pressure.patience(after), link.is_flowing(after));
        for publish in confirms.pending.iter_mut().filter(|publish| publish.answer == Answer::Awaited) {
            let deadline = link.hearing.blames_from(publish.sent_at, now, after) + patience;
            if now < deadline || is_flowing {
                // The deadline comes closer once a large copy is made.
                link.wake(deadline.min(now + patience).max(now + POLL));
                break;
            }
            if publish.slot.as_ref().is_some_and(|(destination, _)| destination.lock().is_healthy(now, after)) {
                link.wake(now + POLL);
                break;
            }
            publish.answer = Answer::TimedOut;
            if !link.hearing.are_copies_moving(patience, now) {
                link.publishing.limit.timed_out(now, after);
            }
            // Its confirm may be among what is unread, so other connections must learn nothing from that.
            let is_unanswered = link.hearing.listened_for(publish.sent_at, now) >= patience;
            if let Some((destination, _)) = publish.slot.as_ref().filter(|_| is_unanswered) {
                destination.lock().timed_out(now, after);
            }
            if link.refuse(ShedReason::Timeout) {
                confirms.has_answered = true;
                let number = self.number;
                put::settle(self.client_out(link), number, Settle::one(publish.number, Outcome::Discard));
            }
        }
        self.confirms = Some(confirms);
    }
}
