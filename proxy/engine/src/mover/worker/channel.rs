//! A worker's own channel, for its copies and its window, and the one call that it may have under way there.
//!
//! ```text
//! None ─▶ Opening ─▶ Open ─▶ Cancelling ─▶ Closing     and from each back to None
//!                    ▲  ▼
//!                  Calling
//! ```

use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use damper_broker::amqp::calls;
use damper_broker::amqp::client::ChannelEvent;
use damper_codec::{Method, Outcome};
use damper_policy::Time;

use super::step::Step;
use crate::mover::connection::{Owner, SideConnection};
use crate::mover::deadline::Deadline;
use crate::mover::timers::{Timer, Wake};

/// A close that keeps coming then costs the broker one channel and one line of its log each second.
const REOPEN_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    None,
    Opening(Deadline),
    Open,
    Calling(Step, Deadline),
    Cancelling(Deadline),
    Closing(Deadline),
}

#[derive(Default)]
pub struct WorkerChannel {
    number: u16,
    state: State,
    may_open_at: Time,
}

impl WorkerChannel {
    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn exists(&self) -> bool {
        !matches!(self.state, State::None)
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.state, State::Open)
    }

    pub fn is_calling(&self) -> bool {
        matches!(self.state, State::Calling(..))
    }

    /// If it is too soon, sets the timer.
    pub fn may_open(&self, wake: &mut Wake, now: Time) -> bool {
        if !self.exists() && now < self.may_open_at {
            wake.set(Timer::Reopen, self.may_open_at);
        }
        !self.exists() && now >= self.may_open_at
    }

    /// False if the connection has no channel left.
    #[must_use]
    pub fn open(&mut self, key: &str, connection: &mut SideConnection, now: Time) -> bool {
        let Some(number) = connection.take_channel(Owner::Worker(key.into())) else { return false };
        connection.client().call(number, &calls::open_channel());
        connection.client().call(number, &calls::select_confirms());
        self.number = number;
        self.state = State::Opening(Deadline::new(now, 0));
        true
    }

    pub fn call(&mut self, step: Step, call: &AMQPClass, connection: &mut SideConnection, now: Time) {
        connection.client().call(self.number, call);
        self.state = State::Calling(step, Deadline::new(now, 0));
    }

    /// Ends the call that is under way, and returns it with the time at which it was made.
    pub fn take_call(&mut self) -> Option<(Step, Time)> {
        let State::Calling(step, deadline) = self.state else { return None };
        self.state = State::Open;
        Some((step, deadline.sent_at()))
    }

    /// Does nothing on a channel that is closing, whose deliveries go back to their queue.
    pub fn settle(&self, tags: impl IntoIterator<Item = u64>, outcome: Outcome, connection: &mut SideConnection) {
        if let State::Open | State::Calling(..) = self.state {
            for tag in tags {
                connection.client().settle(self.number, tag, outcome);
            }
        }
    }

    /// While a quorum queue is behind, the broker's channel keeps acks back, and it drops them if it closes. Those
    /// entries would be retried twice. A cancel of their `consumer` is answered only once the queue has caught up.
    pub fn close(&mut self, consumer: Option<&str>, connection: &mut SideConnection, now: Time) {
        if let Some(tag) = consumer {
            connection.client().call(self.number, &calls::cancel(tag));
            self.state = State::Cancelling(Deadline::new(now, 0));
        } else {
            connection.client().close(self.number, "");
            self.state = State::Closing(Deadline::new(now, 0));
        }
    }

    /// Whether the event concerns the worker. While the channel opens or closes, only its end does.
    pub fn passes_on(&mut self, event: &ChannelEvent, connection: &mut SideConnection, now: Time) -> bool {
        match (self.state, event) {
            // If the two closes crossed, the answer to damper's is still to come.
            (State::Closing(_), _) => *event == ChannelEvent::Closed,
            (State::Opening(_), ChannelEvent::Answer(answer)) => {
                if let Ok(Method::ConfirmSelectOk) = Method::parse(answer) {
                    self.state = State::Open;
                }
                false
            }
            (State::Cancelling(_), ChannelEvent::Answer(_)) => {
                self.close(None, connection, now);
                false
            }
            (State::Opening(_) | State::Cancelling(_), _) => matches!(event, ChannelEvent::Refused(_)),
            _ => true,
        }
    }

    /// An end that is not understood may come again, so the next channel waits.
    pub fn on_gone(&mut self, is_understood: bool, connection: &mut SideConnection, now: Time) {
        if self.exists() {
            connection.free_channel(self.number);
        }
        self.state = State::None;
        self.may_open_at = if is_understood { now } else { now + REOPEN_AFTER };
    }

    /// Returns whether it has given the channel up, because the broker has left a request on it unanswered.
    #[must_use]
    pub fn abandon_if_unanswered(&mut self, connection: &mut SideConnection, now: Time) -> bool {
        let is_closing = matches!(self.state, State::Closing(_));
        let (State::Opening(deadline)
        | State::Calling(_, deadline)
        | State::Cancelling(deadline)
        | State::Closing(deadline)) = &mut self.state
        else {
            return false;
        };
        // In an alarm the answer is sure to come, and nothing waits for it.
        if connection.in_alarm() || !connection.is_past(deadline, now) {
            return false;
        }
        self.on_gone(false, connection, now);
        connection.abandon_channel(self.number, is_closing);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mover::fixtures::{answer, at, open_connection, refusal, sent};

    fn opened() -> (WorkerChannel, SideConnection) {
        let mut channel = WorkerChannel::default();
        let mut connection = open_connection();
        assert!(channel.open("q", &mut connection, at(0)) && !channel.is_ready());
        assert_eq!(sent(&mut connection), ["channel.open", "confirm.select"]);
        assert!(!channel.passes_on(&answer(85, 11), &mut connection, at(0)) && channel.is_ready());
        (channel, connection)
    }

    #[test]
    fn an_unanswered_call_costs_the_channel_except_in_an_alarm() {
        let (mut channel, mut connection) = opened();
        let mut wake = Wake::NEVER;
        channel.call(Step::Get, &calls::get("q"), &mut connection, at(0));
        assert!(!channel.abandon_if_unanswered(&mut connection, at(9)));
        let alarm = connection.node().blocked(b"disk", at(9));
        assert!(!channel.abandon_if_unanswered(&mut connection, at(60)));
        alarm.unblocked(at(60));
        assert!(channel.abandon_if_unanswered(&mut connection, at(60)) && !channel.may_open(&mut wake, at(60)));
        assert_eq!(sent(&mut connection), ["basic.get", "channel.close"]);
        assert_eq!((connection.owner_of(2), wake), (Some(Owner::Abandoned), Wake { at: at(61), timer: Timer::Reopen }));
    }

    #[test]
    fn a_consumer_is_cancelled_before_its_channel_closes() {
        let (mut channel, mut connection) = opened();
        channel.settle([1], Outcome::Ack, &mut connection);
        channel.close(Some("damper"), &mut connection, at(0));
        channel.settle([2], Outcome::Ack, &mut connection);
        assert_eq!(sent(&mut connection), ["Ack 1", "basic.cancel"]);
        assert!(!channel.passes_on(&answer(60, 31), &mut connection, at(0)));
        assert_eq!(sent(&mut connection), ["channel.close"]);
    }

    #[test]
    fn a_closing_channel_awaits_the_answer_to_its_own_close() {
        let (mut channel, mut connection) = opened();
        channel.close(None, &mut connection, at(0));
        assert!(!channel.passes_on(&ChannelEvent::Refused(refusal(404, "")), &mut connection, at(0)));
        assert!(channel.passes_on(&ChannelEvent::Closed, &mut connection, at(0)));
    }
}
