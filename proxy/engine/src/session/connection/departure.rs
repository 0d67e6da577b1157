//! A connection whose client has gone: it must let go of its consumers at once, and still deliver what was published.

use std::time::Duration;

use amq_protocol::protocol::constants;
use damper_codec::{Consume, Frame, Method, Outcome, Settle, put};
use damper_policy::Time;

use crate::mover::request::{BufferedPublishes, Request};
use crate::session::context::Publishing;
use crate::session::info::ConnectionInfo;
use crate::session::timers::Timer;
use crate::session::wire::Wire;
use crate::shared::{Lease, Pool, Shared};

/// A healthy broker answers a close well within this.
const ANSWERED_WITHIN: Duration = Duration::from_millis(250);
/// An answer that is this late suggests a blocked broker. Nothing announces that, so it is looked for this often.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Outside an alarm, a broker that has read nothing for this long is taken to be gone.
const GIVE_UP_AFTER: Duration = Duration::from_secs(600);
/// Publishes are handed to the mover until the shared buffer is this many times its limit.
const OVERDRAFT: u64 = 2;
/// A connection that keeps consumers or queues from other clients is allowed more, so that it can end. So is one that
/// the broker has ended.
const OVERDRAFT_TO_LET_GO: u64 = 3;

pub struct Departure {
    at: Time,
    /// The client closed cleanly. With no proxy it would have waited for the broker, and kept its publishes.
    has_closed: bool,
    /// They go to the mover once this connection has ended, so that they follow what it carried.
    parcels: Vec<BufferedPublishes>,
    /// These two are as they were at the last look.
    lost_deliveries: u64,
    backlog: usize,
    /// When the broker last read something, or had an alarm as its excuse.
    moved_at: Time,
    /// Its place among the connections that wait out an alarm for the sake of their acks.
    _place: Option<Lease>,
}

pub fn put_goodbye(wire: &mut Wire) {
    put::close(wire.to_broker.tail(), 0, constants::REPLY_SUCCESS, "damper: the client has gone");
}

/// The broker has gone, or has closed the connection through no fault of the client's. With no proxy the client would have
/// been held up before it sent all that is buffered, so that goes by another connection.
pub fn hand_over_buffered(info: &ConnectionInfo, cx: &mut Publishing<'_>) -> Option<Request> {
    let buffer = &info.shared.backlog;
    let has_buffered = cx.shedder.sheds_after().is_some() && cx.wire.to_broker.backlog() > 0;
    if !has_buffered || !is_within_overdraft(OVERDRAFT_TO_LET_GO, cx.wire, buffer) {
        return None;
    }
    let parcels = cx.wire.owed.pack(cx.wire.to_broker.take_unbegun(), buffer);
    cx.shedder.health.start_afresh();
    let publishes: u32 = parcels.iter().map(|parcel| parcel.publishes).sum();
    if publishes == 0 {
        return None;
    }
    if let Some(suppressed) = info.shared.connection_lines.admit(cx.timers.now()) {
        tracing::warn!(
            connection = info.client.connection_name,
            publishes,
            suppressed,
            "the broker's connection ended with publishes still buffered; they go by another one, and those that were \
             unread in its socket are lost"
        );
    }
    Some(Request::Publish(parcels))
}

impl Departure {
    /// Call once the connection's close is in its outbox.
    pub fn begin(has_closed: bool, shared: &Shared, cx: &mut Publishing<'_>) -> Self {
        let mut parcels = Vec::new();
        let mut place = None;
        // The close is behind an alarm's fence, though the broker would still read it. Unless the connection must stay for
        // its acks, the mover takes the publishes, and a new close goes ahead.
        if cx.wire.to_broker.is_behind_alarm() && !cx.shedder.health.is_blocked() {
            if has_only_acks_to_wait_for(cx.wire) {
                let places = &shared.departed_with_acks;
                place = places.lease_within(1, places.limit);
            }
            if place.is_none() && has_room_for_parcels(cx.wire, &shared.backlog) {
                parcels = cx.wire.owed.pack(cx.wire.to_broker.take_behind_alarm(), &shared.backlog);
                put_goodbye(cx.wire);
            }
        }
        let now = cx.timers.now();
        Self {
            at: now,
            has_closed,
            parcels,
            lost_deliveries: cx.wire.closing.lost_deliveries(),
            backlog: cx.wire.to_broker.backlog(),
            moved_at: now,
            _place: place,
        }
    }

    /// Whether to end the socket without waiting for the broker's answer, as the client's own end would have.
    #[must_use]
    pub fn must_cut(&mut self, cx: &mut Publishing<'_>) -> bool {
        let now = cx.timers.now();
        self.note_progress(cx);
        let is_overdue = now - self.at >= ANSWERED_WITHIN;
        cx.timers.set(Timer::Departure, if is_overdue { now + LOOK_EVERY } else { self.at + ANSWERED_WITHIN });
        if self.is_long_overdue(now) && !cx.shedder.health.in_alarm() && cx.shedder.sheds_after().is_some() {
            // A client that did not ask for `connection.blocked` is blocked without a word.
            cx.shedder.probe(now);
        }
        let is_blocked = self.seems_blocked(cx);

        // A cut can lose or repeat publishes without confirms, which a clean close never does with no proxy.
        let is_owed_patience = self.has_closed && cx.shedder.health.published_without_confirm_at().is_some();
        let keeps_others_waiting = is_blocked && cx.wire.closing.hold_anything() && !is_owed_patience;

        // A slow broker will get to the close, so that is waited for unless the wait itself loses messages.
        let has_lost_more = cx.wire.closing.lost_deliveries() > self.lost_deliveries;
        self.lost_deliveries = cx.wire.closing.lost_deliveries();
        let is_losing = is_overdue && has_lost_more && (is_blocked || !self.has_closed);

        let has_given_up = now - self.moved_at >= GIVE_UP_AFTER;
        keeps_others_waiting || is_losing || has_given_up
    }

    fn note_progress(&mut self, cx: &Publishing<'_>) {
        let now = cx.timers.now();
        let backlog = cx.wire.to_broker.backlog();
        if cx.shedder.health.in_alarm() {
            self.moved_at = now;
        } else if backlog != self.backlog {
            self.backlog = backlog;
            self.moved_at = now;
        }
    }

    fn is_long_overdue(&self, now: Time) -> bool {
        now - self.at >= LOOK_EVERY
    }

    /// Whether the broker has said that it does not read this connection, or its silence suggests so.
    fn seems_blocked(&self, cx: &Publishing<'_>) -> bool {
        let close_went_into_alarm = cx.shedder.health.in_alarm() && !cx.wire.to_broker.is_behind_alarm();
        // With shedding off there are no probes, so any long silence may be an alarm.
        let cannot_tell = cx.shedder.sheds_after().is_none();
        let is_silent = self.is_long_overdue(cx.timers.now());
        cx.shedder.health.is_blocked() || (is_silent && (close_went_into_alarm || cannot_tell))
    }

    /// What the socket may not have delivered goes by another connection.
    pub fn cut(&mut self, info: &ConnectionInfo, cx: &mut Publishing<'_>) {
        let shared = &info.shared;
        if shared.observe {
            return;
        }
        if cx.shedder.health.published_without_confirm_at().is_some()
            && let Some(suppressed) = shared.connection_lines.admit(cx.timers.now())
        {
            tracing::warn!(
                connection = info.client.connection_name,
                suppressed,
                "ended the connection of a consumer that has gone while the broker was not reading it; its last \
                 publishes without confirms may arrive twice, and older ones that were unread are lost"
            );
        }
        let segments = cx.wire.owed.take_in_doubt().chain(cx.wire.to_broker.take_all()).collect();
        // These were published before those that `begin` took.
        let mut parcels = cx.wire.owed.pack(segments, &shared.backlog);
        parcels.append(&mut self.parcels);
        self.parcels = parcels;
        cx.shedder.health.start_afresh();
    }

    pub fn into_request(self) -> Option<Request> {
        if self.parcels.is_empty() { None } else { Some(Request::Publish(self.parcels)) }
    }
}

/// Whether acks wait behind the fence, and staying for them keeps no message from other clients. Another connection could
/// not make those acks, so their messages would run again.
fn has_only_acks_to_wait_for(wire: &Wire) -> bool {
    let methods = || wire.to_broker.frames_behind_alarm().filter_map(Frame::method);
    let keeps_messages = |method| {
        matches!(
            method,
            Method::Settle(Settle { outcome: Outcome::Requeue, .. })
                | Method::Consume(Consume { no_ack: true, .. })
                | Method::Get { no_ack: true, .. }
                | Method::Recover { .. }
        )
    };
    wire.closing.are_released(&wire.to_broker)
        && methods().any(|method| matches!(method, Method::Settle(_)))
        && !methods().any(keeps_messages)
}

/// Past this a connection keeps its publishes, so that the limit on connections bounds them.
fn has_room_for_parcels(wire: &Wire, buffer: &Pool) -> bool {
    let overdraft = if wire.closing.hold_anything() { OVERDRAFT_TO_LET_GO } else { OVERDRAFT };
    is_within_overdraft(overdraft, wire, buffer)
}

fn is_within_overdraft(overdraft: u64, wire: &Wire, buffer: &Pool) -> bool {
    let own_share = wire.to_broker.backlog() as u64;
    buffer.used() < buffer.limit.saturating_mul(overdraft) + own_share
}
