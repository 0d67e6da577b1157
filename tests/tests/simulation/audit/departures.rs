//! A client that has gone consumes nothing more, and keeps neither messages nor its connection through an alarm.

use std::collections::BTreeSet;
use std::time::Duration;

use damper_policy::Time;

use super::{Audit, Id, Stream};
use crate::env::millis;
use crate::scenario::Proxy;

/// Names one consumer. The broker reads it from the consumer's tag.
pub type Subscription = u32;

/// For the news to reach the broker.
const CONSUMER_ENDS_WITHIN: Duration = millis(500);

pub struct Departures {
    streams: Vec<Connection>,
    consumers: Vec<Consumer>,
}

impl Default for Departures {
    fn default() -> Self {
        Self { streams: vec![Connection::default()], consumers: Vec::new() }
    }
}

#[derive(Default)]
struct Connection {
    sidecar: usize,
    /// Its sidecar is stopping, and may end it.
    is_dismissed: bool,
    has_closed: bool,
    left_at: Option<Time>,
    /// What is in its sockets and in damper's buffer may be lost.
    is_severed: bool,
    has_consumed: bool,
    has_no_ack_consumer: bool,
    has_settled: bool,
    /// It left while damper may not have been reading it, for want of room in the buffer.
    has_left_unread: bool,
    /// The open channels on which the app has had a delivery.
    channels_at_work: BTreeSet<u16>,
}

#[derive(Default)]
struct Consumer {
    stream: Stream,
    no_ack: bool,
    /// The app closed its channel or its connection without a cancel, and so gave up what was on its way.
    is_given_up: bool,
    ended_at: Option<Time>,
    /// Deliveries since then, counting those that come close together as one.
    late_bursts: u32,
    last_burst_at: Time,
}

/// What the broker has of one app's connection.
pub struct Leftover {
    pub stream: Stream,
    pub is_blocked: bool,
    pub has_consumers: bool,
    pub unacked: Vec<Id>,
}

impl Audit {
    pub fn open_stream(&mut self, app: usize) -> Stream {
        self.departures.streams.push(Connection { sidecar: app % self.scenario.sidecars, ..Connection::default() });
        self.departures.streams.len() as Stream - 1
    }

    pub fn subscribe(&mut self, stream: Stream, no_ack: bool) -> Subscription {
        let connection = self.connection(stream);
        connection.has_consumed = true;
        connection.has_no_ack_consumer |= no_ack;
        self.departures.consumers.push(Consumer { stream, no_ack, ..Consumer::default() });
        self.departures.consumers.len() as Subscription - 1
    }

    pub fn polls_on(&mut self, stream: Stream) {
        self.connection(stream).has_consumed = true;
    }

    pub fn settles_on(&mut self, stream: Stream) {
        self.connection(stream).has_settled = true;
    }

    pub fn received_on(&mut self, stream: Stream, channel: u16) {
        self.connection(stream).channels_at_work.insert(channel);
    }

    pub fn opens(&mut self, stream: Stream, channel: u16) {
        self.connection(stream).channels_at_work.remove(&channel);
    }

    /// Whether damper may be keeping from the app all that the channel has had so far.
    pub fn may_withhold_all_on(&self, stream: Stream, channel: u16) -> bool {
        !self.is_calm && !self.departures.streams[stream as usize].channels_at_work.contains(&channel)
    }

    /// Such an app may have a job for as long as it is there.
    pub fn seems_to_ack_first(&mut self, stream: Stream) {
        if !self.has_left(stream) {
            let sidecar = self.connection(stream).sidecar;
            self.had_job_at[sidecar] = self.now;
        }
    }

    /// A fault has struck the connection.
    pub fn sever(&mut self, stream: Stream) {
        self.connection(stream).is_severed = true;
    }

    /// A fault has struck all that a sidecar has of its clients, past and present.
    pub fn sever_behind(&mut self, sidecar: usize) {
        self.departures.streams.iter_mut().for_each(|stream| stream.is_severed |= stream.sidecar == sidecar);
    }

    pub fn dismiss_behind(&mut self, sidecar: usize) {
        self.departures.streams.iter_mut().for_each(|stream| stream.is_dismissed |= stream.sidecar == sidecar);
    }

    /// An app's connection has ended without its asking.
    pub fn disconnected(&mut self, stream: Stream) {
        let Connection { is_severed, is_dismissed, .. } = *self.connection(stream);
        self.require(is_severed || is_dismissed, 0, "an app lost its connection without a fault");
    }

    pub fn give_up(&mut self, subscription: Subscription) {
        self.departures.consumers[subscription as usize].is_given_up = true;
    }

    /// For the app, the consumer's channel is closed.
    pub fn unsubscribe(&mut self, subscription: Subscription) {
        self.departures.consumers[subscription as usize].ended_at = Some(self.now);
    }

    pub fn closes(&mut self, stream: Stream) {
        self.connection(stream).has_closed = true;
    }

    pub fn left(&mut self, stream: Stream) {
        // To end its consumers, damper gives up what it has not read at three times its buffer.
        let may_be_unread = self.now <= self.allowances.slow_until && self.scenario.has_small_buffer();
        let (now, connection) = (self.now, self.connection(stream));
        connection.left_at = Some(now);
        connection.has_left_unread = may_be_unread;
        connection.is_severed |= may_be_unread && connection.has_consumed;
    }

    /// A socket has ended while the broker was not reading it. Damper may end one so only to end its consumers.
    pub fn ended_unread(&mut self, stream: Stream, is_blocked: bool) {
        // It sends again only what an alarm, and not a stall, can have left unread.
        let may_lose = !self.scenario.intervenes() || self.allowances.stalled_until > Time::EPOCH;
        let (is_direct, sheds) = (self.scenario.proxy == Proxy::None, self.scenario.sheds());
        let connection = self.connection(stream);
        // Where it does not shed, it cannot tell a stall from an alarm.
        let seems_blocked = is_blocked || (!sheds && !connection.has_closed);
        let has_cause =
            (connection.has_no_ack_consumer && !connection.has_closed) || (seems_blocked && connection.has_consumed);
        connection.is_severed |= is_direct || (may_lose && has_cause);
    }

    /// The broker sends a message to a consumer.
    pub fn delivered_to(&mut self, subscription: Subscription, id: Id, is_blocked: bool) {
        let (now, allowances) = (self.now, &self.allowances);
        let consumer = &mut self.departures.consumers[subscription as usize];
        // Nothing but its end gets through on a connection that the broker does not read, with damper or without.
        let is_unread = is_blocked || now <= allowances.stalled_until;
        let connection = &self.departures.streams[consumer.stream as usize];
        // Damper ends it only if the client has gone. After a clean close it waits out a stall, and an alarm too if
        // publishes could be lost.
        let is_kept = connection.left_at.is_none()
            || (connection.has_closed && (!is_blocked || self.scenario.has_unawaited_publishes()));
        if is_unread && is_kept && (consumer.is_given_up || !consumer.no_ack) {
            return;
        }
        // Damper learns of such a client's end from a write to it, and a delivery that it withholds is none.
        if connection.has_left_unread && !consumer.no_ack && now <= allowances.slow_until {
            return;
        }
        let Some(ended_at) = consumer.ended_at.filter(|_| self.scenario.proxy != Proxy::None) else { return };
        if now > ended_at.max(consumer.last_burst_at) + CONSUMER_ENDS_WITHIN {
            (consumer.late_bursts, consumer.last_burst_at) = (consumer.late_bursts + 1, now);
        }
        let is_in_time = consumer.late_bursts <= allowances.late_bursts(now)
            || (!consumer.no_ack && now <= allowances.connection_ends_by(ended_at));
        self.require(is_in_time, id, "a client that had gone still consumed");
    }

    /// Call regularly for each connection that the broker has of a client that has left.
    pub fn check_leftover(&mut self, leftover: &Leftover) {
        let connection = &self.departures.streams[leftover.stream as usize];
        let Some(left_at) = connection.left_at.filter(|_| self.scenario.never_blocks()) else { return };
        if self.now > self.allowances.connection_ends_by(left_at) {
            // Its acks, and damper's for a copy, must follow its publishes. What a blocked one left unread would die with it.
            let has_acks = connection.has_settled || leftover.unacked.iter().any(|id| self.has_spare_copy(*id));
            let is_needed = has_acks || leftover.is_blocked;
            let is_awaited = connection.has_closed && leftover.is_blocked && self.scenario.has_unawaited_publishes();
            self.require(is_needed, 0, "a client that had gone kept its connection");
            self.require(!leftover.has_consumers || is_awaited, 0, "a client that had gone kept its consumers");
            let stranded = leftover.unacked.iter().find(|id| self.is_untried(**id) && !leftover.is_blocked);
            self.require(stranded.is_none(), *stranded.unwrap_or(&0), "a client that had gone kept a message");
        }
    }

    pub fn is_severed(&self, stream: Stream) -> bool {
        self.departures.streams[stream as usize].is_severed
    }

    pub(super) fn is_leaving(&self, stream: Stream) -> bool {
        self.departures.streams[stream as usize].has_closed || self.has_left(stream)
    }

    pub fn has_left(&self, stream: Stream) -> bool {
        self.departures.streams[stream as usize].left_at.is_some()
    }

    pub(super) fn was_given_up(&self, subscription: Subscription) -> bool {
        let consumer = &self.departures.consumers[subscription as usize];
        consumer.is_given_up || self.is_severed(consumer.stream)
    }

    fn connection(&mut self, stream: Stream) -> &mut Connection {
        &mut self.departures.streams[stream as usize]
    }
}
