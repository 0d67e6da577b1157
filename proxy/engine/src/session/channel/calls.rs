//! The client's calls that damper follows, and the broker's answers to them.

use std::collections::VecDeque;

use amq_protocol::protocol::{AMQPClass, channel, confirm};
use damper_broker::queue::Declared;
use damper_codec::Method;
use damper_policy::Time;

use super::consumers::{Get, Subscription};

pub enum Call {
    Open,
    SelectConfirms,
    Close,
    /// It has `None` for a passive declare.
    Declare(Option<Box<Declared>>),
    Purge(String),
    Delete {
        queue: String,
        conditional: bool,
    },
    /// A declare that the broker will refuse, in place of a delete of this queue with `if-empty`.
    RefuseDelete(String),
    Consume(Subscription),
    /// Damper's own cancel of the consumer with this tag.
    Cancel(Vec<u8>),
    Get(Get),
    Recover,
    Commit,
    Rollback,
}

/// What becomes of the frame of a client's call, once a part has seen it.
#[must_use]
pub enum Passing {
    Forward,
    /// The part has sent it on, has sent something in its place, or has answered it.
    Done,
    /// It must wait, and is offered again after each event.
    Wait,
}

/// What a method from the broker turns out to answer.
pub struct Answered {
    /// It is `None` if the method answers no call that damper follows.
    pub call: Option<Call>,
    pub is_for_client: bool,
}

struct Asked {
    call: Call,
    at: Time,
    /// It is false if the client has had an answer from damper, or expects none.
    client_waits: bool,
}

#[derive(Default)]
pub struct Calls {
    /// The calls that the broker has yet to answer, oldest first.
    asked: VecDeque<Asked>,
}

impl Calls {
    pub fn push(&mut self, call: Call, at: Time) {
        self.asked.push_back(Asked { call, at, client_waits: true });
    }

    /// Adds a call whose answer only damper wants.
    pub fn push_own(&mut self, call: Call, at: Time) {
        self.asked.push_back(Asked { call, at, client_waits: false });
    }

    #[inline]
    pub fn awaits(&self, is_it: impl Fn(&Call) -> bool) -> bool {
        self.asked.iter().any(|asked| is_it(&asked.call))
    }

    pub fn take_get(&mut self) -> Option<Get> {
        match self.take(|call| matches!(call, Call::Get(_)))?.call {
            Call::Get(get) => Some(get),
            _ => None,
        }
    }

    pub fn on_answer(&mut self, method: Method<'_>) -> Answered {
        match self.take(|call| answers(method, call)) {
            Some(asked) => Answered { call: Some(asked.call), is_for_client: asked.client_waits },
            None => Answered { call: None, is_for_client: true },
        }
    }

    fn take(&mut self, is_it: impl Fn(&Call) -> bool) -> Option<Asked> {
        let index = self.asked.iter().position(|asked| is_it(&asked.call))?;
        self.asked.remove(index)
    }

    /// Opening, `confirm.select` and closing must not hang behind stuck publishes, and need nothing from the broker.
    /// Returns the answer to the next of them, if damper `gives_up` on a call of that time.
    pub fn answer_in_brokers_place(
        &mut self,
        is_closing: bool,
        gives_up: impl FnOnce(Time) -> bool,
    ) -> Option<AMQPClass> {
        // Answers keep the order of their calls, but for a close, which ends them all.
        let is_next = |asked: &&mut Asked| asked.client_waits && (!is_closing || matches!(asked.call, Call::Close));
        let asked = self.asked.iter_mut().find(is_next)?;
        let answer = match asked.call {
            Call::Open => AMQPClass::Channel(channel::AMQPMethod::OpenOk(channel::OpenOk {})),
            Call::SelectConfirms => AMQPClass::Confirm(confirm::AMQPMethod::SelectOk(confirm::SelectOk {})),
            Call::Close if is_closing => AMQPClass::Channel(channel::AMQPMethod::CloseOk(channel::CloseOk {})),
            _ => return None,
        };
        if !gives_up(asked.at) {
            return None;
        }
        asked.client_waits = false;
        Some(answer)
    }

    pub fn first(&self) -> Option<&Call> {
        self.asked.front().map(|asked| &asked.call)
    }

    pub fn len(&self) -> usize {
        self.asked.len()
    }

    pub fn is_idle(&self) -> bool {
        self.asked.is_empty()
    }
}

fn answers(method: Method<'_>, call: &Call) -> bool {
    if let (Method::CancelOk { tag }, Call::Cancel(asked)) = (method, call) {
        return tag == asked;
    }
    matches!(
        (method, call),
        (Method::ChannelOpenOk, Call::Open)
            | (Method::ConfirmSelectOk, Call::SelectConfirms)
            | (Method::QueueDeclareOk { .. }, Call::Declare(_))
            | (Method::QueuePurgeOk { .. }, Call::Purge(_))
            | (Method::QueueDeleteOk { .. }, Call::Delete { .. })
            | (Method::ConsumeOk { .. }, Call::Consume(_))
            | (Method::GetEmpty, Call::Get(_))
            | (Method::RecoverOk, Call::Recover)
            | (Method::TxCommitOk, Call::Commit)
            | (Method::TxRollbackOk, Call::Rollback)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damper_answers_in_order_and_the_brokers_late_answer_is_dropped() {
        let mut calls = Calls::default();
        for call in [Call::Open, Call::Recover, Call::SelectConfirms, Call::Close] {
            calls.push(call, Time::EPOCH);
        }
        assert!(calls.answer_in_brokers_place(false, |_| false).is_none());
        let answered =
            [false, false, true].map(|is_closing| calls.answer_in_brokers_place(is_closing, |_| true).is_some());
        assert_eq!(answered, [true, false, true]);
        assert!(matches!(
            calls.on_answer(Method::ChannelOpenOk),
            Answered { call: Some(Call::Open), is_for_client: false }
        ));
        assert!(matches!(
            calls.on_answer(Method::RecoverOk),
            Answered { call: Some(Call::Recover), is_for_client: true }
        ));
    }
}
