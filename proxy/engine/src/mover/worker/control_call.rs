//! The one call that a worker may have under way on a borrowed control channel.

use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use damper_broker::amqp::client::ChannelEvent;
use damper_codec::Method;
use damper_policy::Time;

use super::step::{Answered, Step};
use crate::mover::connection::SideConnection;
use crate::mover::deadline::Deadline;

/// A broker that has left one call unanswered is not asked the next at once.
const PAUSE_AFTER_NO_ANSWER: Duration = Duration::from_secs(1);

struct Pending {
    step: Step,
    channel: u16,
    deadline: Deadline,
    creates_queue: bool,
}

#[derive(Default)]
pub struct ControlCall {
    pending: Option<Pending>,
    not_before: Time,
}

impl ControlCall {
    pub fn step(&self) -> Option<Step> {
        self.pending.as_ref().map(|pending| pending.step)
    }

    pub fn may_begin(&self, now: Time) -> bool {
        self.pending.is_none() && now >= self.not_before
    }

    /// One that `creates_queue` uses the turn that the worker has been offered.
    pub fn begin(
        &mut self,
        step: Step,
        call: &AMQPClass,
        channel: u16,
        creates_queue: bool,
        connection: &mut SideConnection,
        now: Time,
    ) {
        if creates_queue {
            connection.declare_turns().begin_declare();
        }
        connection.client().call(channel, call);
        self.pending = Some(Pending { step, channel, deadline: Deadline::new(now, 0), creates_queue });
    }

    /// Gives the channel back once the event ends the call.
    pub fn on_event(&mut self, event: ChannelEvent, connection: &mut SideConnection, now: Time) -> Option<Answered> {
        let has_taken_message = matches!(event, ChannelEvent::Delivery(_));
        let result = match event {
            ChannelEvent::Answer(answer) if matches!(Method::parse(&answer), Ok(Method::ChannelOpenOk)) => return None,
            ChannelEvent::Answer(answer) => Ok(answer),
            ChannelEvent::Delivery(_) => Ok(Vec::new()),
            ChannelEvent::Refused(refusal) => Err(refusal),
            _ => return None,
        };
        let Pending { step, channel, deadline, creates_queue } = self.end(connection, now)?;
        match result {
            // Closing the channel hands a message back, and ends a consumer.
            Ok(_) => connection.return_control_channel(channel, !has_taken_message && step != Step::FindType),
            Err(_) => connection.free_channel(channel),
        }
        Some(Answered { step, asked_at: deadline.sent_at(), creates_queue, result })
    }

    #[must_use]
    pub fn abandon_if_unanswered(&mut self, connection: &mut SideConnection, now: Time) -> bool {
        let Some(pending) = &mut self.pending else { return false };
        // In an alarm the answer is sure to come, and nothing waits for it.
        if connection.in_alarm() || !connection.is_past(&mut pending.deadline, now) {
            return false;
        }
        connection.abandon_channel(pending.channel, false);
        self.end(connection, now);
        self.not_before = now + PAUSE_AFTER_NO_ANSWER;
        true
    }

    pub fn on_disconnected(&mut self, connection: &mut SideConnection, now: Time) {
        self.end(connection, now);
    }

    fn end(&mut self, connection: &mut SideConnection, now: Time) -> Option<Pending> {
        let pending = self.pending.take()?;
        if pending.creates_queue {
            connection.declare_turns().end_declare(now);
        }
        Some(pending)
    }
}

#[cfg(test)]
mod tests {
    use damper_broker::amqp::calls;

    use super::*;
    use crate::mover::channels::Owner;
    use crate::mover::fixtures::{answer, at, open_connection, refusal};

    fn calling(step: Step) -> (ControlCall, SideConnection) {
        let mut call = ControlCall::default();
        let mut connection = open_connection();
        let channel = connection.lend_control_channel("q", false, at(0)).unwrap();
        call.begin(step, &calls::find_queue("q"), channel, false, &mut connection, at(0));
        assert!(call.on_event(answer(20, 11), &mut connection, at(0)).is_none(), "that only opens the channel");
        (call, connection)
    }

    #[test]
    fn a_channel_is_used_again_unless_it_was_closed_or_has_a_consumer() {
        let endings = [
            (Step::FindQueue, answer(50, 11), Some(Owner::Nobody)),
            (Step::FindQueue, ChannelEvent::Refused(refusal(404, "")), None),
            (Step::FindType, answer(60, 21), Some(Owner::Closing)),
        ];
        for (step, event, owner) in endings {
            let (mut call, mut connection) = calling(step);
            assert_eq!(call.on_event(event, &mut connection, at(0)).map(|answered| answered.step), Some(step));
            assert_eq!(connection.owner_of(2), owner);
        }
    }

    #[test]
    fn an_unanswered_call_is_given_up_and_the_next_waits() {
        let (mut call, mut connection) = calling(Step::FindQueue);
        assert_eq!([9, 10].map(|second| call.abandon_if_unanswered(&mut connection, at(second))), [false, true]);
        assert_eq!([10, 11].map(|second| call.may_begin(at(second))), [false, true]);
        assert_eq!(connection.owner_of(2), Some(Owner::Abandoned));
    }
}
