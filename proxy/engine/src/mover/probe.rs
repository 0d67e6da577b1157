//! Finds out whether the broker is in an alarm, which it tells only a connection that publishes.
//!
//! The probe is an empty publish in a transaction that is rolled back, so no queue and no count of
//! unroutable messages ever sees it. The answer is either the rollback's, or `connection.blocked`.

use std::collections::BTreeSet;
use std::time::Duration;

use damper_broker::amqp::calls;
use damper_broker::amqp::client::ChannelEvent;
use damper_codec::{Header, Method, Property, put};
use damper_policy::Time;

use super::connection::{PROBE_CHANNEL, SideConnection, State};
use super::deadline::Deadline;
use super::request::{Reply, SessionId};

/// The connection stays up this long after the last probe.
const LINGER: Duration = Duration::from_secs(60);
/// While the app only consumes, so that the status can tell.
const WATCH_EVERY: Duration = Duration::from_secs(5);
/// Each refusal is an error in the broker's log.
const RETRY_REFUSED_AFTER: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Channel {
    #[default]
    Closed,
    Idle,
    Probing(Deadline),
}

#[derive(Default)]
pub struct AlarmProbe {
    /// The sessions that wait for the answer.
    askers: BTreeSet<SessionId>,
    wanted_until: Option<Time>,
    /// A probe is due or under way.
    is_asked: bool,
    watched_at: Time,
    channel: Channel,
    refused_until: Time,
    /// The login may not write to the default exchange.
    needs_own_exchange: bool,
    /// A certificate or a token does not say which user it stands for. A probe with a false `user_id` makes the broker tell.
    has_asked_for_user: bool,
}

impl AlarmProbe {
    pub fn ask(&mut self, session: SessionId, now: Time) {
        self.askers.insert(session);
        self.is_asked = true;
        self.wanted_until = Some(now + LINGER);
    }

    /// Asks for a probe now and then while the app consumes, and no publish would reveal an alarm.
    pub fn keep_watch(&mut self, has_consumers: impl FnOnce() -> bool, connection: &SideConnection, now: Time) {
        let last_chance_to_tell = self.watched_at.max(connection.node().published_at());
        if !connection.is_open() || now - last_chance_to_tell < WATCH_EVERY {
            return;
        }
        // The first call only starts the clock, so that a short-lived consumer costs no probe.
        let is_first_call = self.watched_at == Time::EPOCH;
        if !is_first_call && !connection.in_alarm() && has_consumers() {
            self.is_asked = true;
        }
        self.watched_at = now;
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted_until.is_some()
    }

    pub fn on_disconnected(&mut self, connection: &mut SideConnection, now: Time) {
        self.channel = Channel::Closed;
        self.answer(connection, now);
    }

    /// Sends a probe if one is asked for. `own_exchange` names an exchange of damper's that the login may write to.
    pub fn advance<'a>(
        &mut self,
        own_exchange: impl FnOnce() -> Option<&'a str>,
        connection: &mut SideConnection,
        now: Time,
    ) {
        self.wanted_until.take_if(|until| now >= *until);
        if connection.in_alarm() {
            self.release_askers(connection);
        } else if let Channel::Probing(deadline) = &mut self.channel
            && connection.is_past(deadline, now)
        {
            // A late answer is taken for the next probe's, which shows as much: the broker reads this connection.
            self.channel = Channel::Idle;
            self.answer(connection, now);
        }
        let asks_for_user = !self.has_asked_for_user && connection.is_open() && connection.signer().borrow().is_empty();
        let must_wait = matches!(self.channel, Channel::Probing(_)) || *connection.state() == State::Connecting;
        if must_wait || !(self.is_asked || asks_for_user) {
            return;
        }
        let exchange = if self.needs_own_exchange { own_exchange() } else { Some("") };
        match exchange {
            Some(exchange) if connection.is_open() && now >= self.refused_until => {
                self.send(exchange, asks_for_user, connection, now)
            }
            _ => self.answer(connection, now),
        }
    }

    fn send(&mut self, exchange: &str, asks_for_user: bool, connection: &mut SideConnection, now: Time) {
        let client = connection.client();
        if self.channel == Channel::Closed {
            client.call(PROBE_CHANNEL, &calls::open_channel());
            client.call(PROBE_CHANNEL, &calls::select_transactions());
        }
        let header = Header::default().with(Property::UserId, asks_for_user.then_some(b"damper asks who it is"));
        let probe =
            put::Publish { exchange: exchange.as_bytes(), routing_key: b"damper.probe", mandatory: false, header };
        client.publish(PROBE_CHANNEL, &probe, []);
        client.call(PROBE_CHANNEL, &calls::roll_back());
        self.channel = Channel::Probing(Deadline::new(now, 0));
        self.has_asked_for_user |= asks_for_user;
    }

    pub fn on_event(&mut self, event: ChannelEvent, connection: &mut SideConnection, now: Time) {
        match (event, self.channel) {
            (ChannelEvent::Answer(answer), Channel::Probing(deadline))
                if matches!(Method::parse(&answer), Ok(Method::TxRollbackOk)) =>
            {
                connection.node().took_probe(deadline.sent_at(), now);
                self.channel = Channel::Idle;
            }
            (ChannelEvent::Refused(refusal), _) => {
                self.channel = Channel::Closed;
                if !connection.learn_signer(&refusal) {
                    self.on_exchange_refused(now);
                }
            }
            _ => return,
        }
        // Even a refusal shows that the broker still reads publishes.
        self.answer(connection, now);
    }

    /// The first refusal moves the probe to damper's own exchange, and the second stops it for a while.
    fn on_exchange_refused(&mut self, now: Time) {
        self.has_asked_for_user = false;
        if self.needs_own_exchange {
            self.refused_until = now + RETRY_REFUSED_AFTER;
        }
        self.needs_own_exchange = true;
    }

    /// With no alarm found, or no way to look, publishers go ahead.
    fn answer(&mut self, connection: &mut SideConnection, now: Time) {
        if std::mem::take(&mut self.is_asked) {
            connection.node().health.found_clear(now);
        }
        self.release_askers(connection);
    }

    fn release_askers(&mut self, connection: &mut SideConnection) {
        for session in std::mem::take(&mut self.askers) {
            connection.reply(session, Reply::Probed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mover::fixtures::{answer, at, open_connection, refusal, sent};

    #[test]
    fn one_probe_answers_all_who_ask_meanwhile() {
        let mut probe = AlarmProbe::default();
        let mut connection = open_connection();
        for session in [1, 2] {
            probe.ask(session, at(0));
            probe.advance(|| None, &mut connection, at(0));
        }
        assert_eq!(sent(&mut connection), ["channel.open", "tx.select", "basic.publish", "tx.rollback"]);
        probe.on_event(answer(90, 11), &mut connection, at(1));
        assert_eq!(connection.take_replies(), []);
        probe.on_event(answer(90, 31), &mut connection, at(1));
        assert_eq!(connection.take_replies(), [(1, Reply::Probed), (2, Reply::Probed)]);
    }

    #[test]
    fn a_login_that_may_publish_nowhere_stops_probing_but_still_answers() {
        let mut probe = AlarmProbe::default();
        let mut connection = open_connection();
        let has_probed = [(); 3].map(|()| {
            probe.ask(1, at(0));
            probe.advance(|| Some("q.damper"), &mut connection, at(0));
            let has_probed = !sent(&mut connection).is_empty();
            if has_probed {
                probe.on_event(ChannelEvent::Refused(refusal(403, "")), &mut connection, at(0));
            }
            assert_eq!(connection.take_replies(), [(1, Reply::Probed)]);
            has_probed
        });
        assert_eq!(has_probed, [true, true, false]);
    }
}
