//! Delivers what clients that have gone had published in an alarm, so that they need no connections of their own.
//!
//! Each parcel gets a fresh channel, as its client had: a publish that the broker refuses then costs no other
//! client's, and the answer to the channel's close says that the broker has all the rest.

use std::collections::VecDeque;
use std::time::Duration;

use damper_broker::amqp::calls;
use damper_broker::amqp::client::ChannelEvent;
use damper_broker::amqp::refusal::{self, Refusal};
use damper_codec::{Frame, put};
use damper_policy::Time;

use super::connection::{Owner, SideConnection, State};
use super::deadline::Deadline;
use super::request::{BufferedPublishes, DIRECT_REPLY_TO};
use super::timers::{Timer, Wake};
use crate::shared::Shared;

/// The end of an alarm is announced only to the connections that it blocked, so the node's state is polled.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A token may have expired, or a user been deleted, since the client left.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(3600);
/// A frame that the broker takes for an error of the whole connection must not end it again and again.
const MAX_CONNECTION_ERRORS: u32 = 2;

#[derive(Default)]
pub struct DepartedPublisher {
    parcels: VecDeque<BufferedPublishes>,
    /// The first parcel's channel.
    sent: Option<(u16, Deadline)>,
    /// The first parcel is on this connection already, and only the proof that the broker has read it is missing.
    needs_only_proof: bool,
    connection_errors: u32,
    down_since: Option<Time>,
}

impl DepartedPublisher {
    pub fn is_empty(&self) -> bool {
        self.parcels.is_empty()
    }

    pub fn add(&mut self, parcels: Vec<BufferedPublishes>) {
        self.parcels.extend(parcels);
    }

    /// It does not dial into an alarm, since connections cost a broker memory.
    pub fn needs_broker(&self, connection: &SideConnection) -> bool {
        !self.is_empty() && (connection.is_open() || !connection.in_alarm())
    }

    pub fn advance(&mut self, connection: &mut SideConnection, wake: &mut Wake, now: Time) {
        if self.is_empty() {
            return;
        }
        wake.set(Timer::AlarmEnd, now + LOOK_EVERY);
        self.give_up_on_dead_login(connection, now);
        if connection.in_alarm() || !connection.is_open() {
            return;
        }
        if let Some((number, _)) = self.sent.take_if(|(_, deadline)| connection.is_past(deadline, now)) {
            connection.abandon_channel(number, true);
            self.needs_only_proof = true;
        }
        if self.sent.is_none() {
            self.send(connection, now);
        }
    }

    fn give_up_on_dead_login(&mut self, connection: &SideConnection, now: Time) {
        let cannot_connect = matches!(connection.state(), State::Down(_)) && !connection.in_alarm();
        if !cannot_connect {
            self.down_since = None;
            return;
        }
        let down_since = *self.down_since.get_or_insert(now);
        if now - down_since >= LOGIN_TIMEOUT {
            for parcel in self.parcels.drain(..) {
                lose(&parcel, "its login has not connected for an hour", connection.shared(), now);
            }
        }
    }

    /// Opens a channel, writes the first parcel to it, and closes it, all without waiting for an answer.
    fn send(&mut self, connection: &mut SideConnection, now: Time) {
        let Some(parcel) = self.parcels.front() else { return };
        let Some(number) = connection.take_channel(Owner::DepartedPublisher) else { return };
        let client = connection.client();
        client.call(number, &calls::open_channel());
        if !self.needs_only_proof {
            if parcel.wants_replies {
                client.call(number, &calls::consume_without_acks(DIRECT_REPLY_TO));
            }
            for frame in Frame::all(&parcel.frames) {
                put::frame(client.out(), frame.kind, number, |out| out.extend_from_slice(frame.payload));
            }
        }
        client.close(number, "");
        self.sent = Some((number, Deadline::new(now, parcel.frames.len() as u64)));
    }

    pub fn on_event(&mut self, event: ChannelEvent, connection: &mut SideConnection, now: Time) {
        // If the two closes crossed, the answer to damper's is still to come.
        if let ChannelEvent::Refused(refusal) = event {
            self.report_first_as_lost(&refusal, connection.shared(), now);
        } else if event == ChannelEvent::Closed
            && let Some((number, deadline)) = self.sent.take()
        {
            connection.free_channel(number);
            connection.progress().answered(&deadline, now);
            self.finish_first();
        }
    }

    /// The broker is closing the connection.
    pub fn on_connection_error(&mut self, refusal: &Refusal, shared: &Shared, now: Time) {
        let parcel_may_be_the_cause = self.sent.is_some() && !refusal::is_brokers_failure(refusal.code);
        if parcel_may_be_the_cause {
            self.connection_errors += 1;
        }
        if self.connection_errors >= MAX_CONNECTION_ERRORS {
            self.report_first_as_lost(refusal, shared, now);
            self.finish_first();
        }
    }

    pub fn on_disconnected(&mut self) {
        self.sent = None;
        self.needs_only_proof = false;
    }

    fn report_first_as_lost(&self, refusal: &Refusal, shared: &Shared, now: Time) {
        if let Some(parcel) = self.parcels.front() {
            lose(parcel, &refusal.to_string(), shared, now);
        }
    }

    fn finish_first(&mut self) {
        self.parcels.pop_front();
        // A long alarm can leave many thousands, whose room must not be kept for good.
        self.parcels.shrink_to(self.parcels.len() * 4);
        self.needs_only_proof = false;
        self.connection_errors = 0;
    }
}

fn lose(parcel: &BufferedPublishes, cause: &str, shared: &Shared, now: Time) {
    if parcel.publishes == 0 {
        return;
    }
    metrics::counter!("damper_buffer_lost_bytes_total").increment(parcel.frames.len() as u64);
    if let Some(suppressed) = shared.connection_lines.admit(now) {
        let at_most = parcel.publishes;
        tracing::error!(cause, at_most, suppressed, "the broker did not take the publishes of a client that had gone");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mover::fixtures::{at, open_connection, refusal, sent};

    fn with_a_parcel() -> (DepartedPublisher, SideConnection) {
        let mut departed = DepartedPublisher::default();
        let connection = open_connection();
        let mut frames = Vec::new();
        let publish = put::Publish { exchange: b"", routing_key: b"q", mandatory: false, header: Default::default() };
        put::publish(&mut frames, 9, &publish, [], 4096);
        departed.add(vec![BufferedPublishes {
            frames,
            publishes: 1,
            wants_replies: false,
            lease: connection.shared().bodies.lease(0),
        }]);
        (departed, connection)
    }

    fn advance(departed: &mut DepartedPublisher, connection: &mut SideConnection, now: Time) -> Vec<String> {
        departed.advance(connection, &mut { Wake::NEVER }, now);
        sent(connection)
    }

    #[test]
    fn a_parcel_goes_once_after_the_alarm_and_is_kept_until_a_close_is_answered() {
        let (mut departed, mut connection) = with_a_parcel();
        let alarm = connection.node().blocked(b"disk", at(0));
        assert!(advance(&mut departed, &mut connection, at(0)).is_empty());
        alarm.unblocked(at(0));
        assert_eq!(advance(&mut departed, &mut connection, at(1)), ["channel.open", "basic.publish", "channel.close"]);
        assert_eq!(advance(&mut departed, &mut connection, at(12)), ["channel.open", "channel.close"]);
        assert!(!departed.is_empty());
        departed.on_event(ChannelEvent::Closed, &mut connection, at(13));
        assert!(departed.is_empty());
    }

    #[test]
    fn a_parcel_is_dropped_only_for_connection_errors_of_its_own() {
        let (mut departed, mut connection) = with_a_parcel();
        let is_dropped = [320, 320, 505, 505].map(|code| {
            advance(&mut departed, &mut connection, at(0));
            departed.on_connection_error(&refusal(code, ""), connection.shared(), at(0));
            departed.on_disconnected();
            departed.is_empty()
        });
        assert_eq!(is_dropped, [false, false, false, true]);
    }
}
