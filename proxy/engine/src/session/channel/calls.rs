//! The client's calls that damper follows, and the broker's answers to them.

use std::collections::VecDeque;

use amq_protocol::protocol::{AMQPClass, channel, confirm};
use damper_codec::Method;
use damper_policy::Time;

use super::consumers::{Get, Subscription};
use crate::shared::Declared;

pub enum Call {
    Open,
    SelectConfirms,
    Close,
    /// `None` for a passive declare.
    Declare(Option<Box<Declared>>),
    Purge(String),
    Delete {
        queue: String,
        conditional: bool,
    },
    /// A declare that the broker will refuse, in place of a delete of this queue with `if-empty`.
    RefuseDelete(String),
    Consume(Subscription),
    /// Damper's own, of the consumer with this tag.
    Cancel(Vec<u8>),
    Get(Get),
    Recover,
    Commit,
    Rollback,
}

struct Asked {
    call: Call,
    at: Time,
    /// The client has had an answer from damper, or expects none.
    unwanted: bool,
}

#[derive(Default)]
pub struct Calls {
    asked: VecDeque<Asked>,
}

impl Calls {
    pub fn push(&mut self, call: Call, at: Time) {
        self.asked.push_back(Asked { call, at, unwanted: false });
    }

    /// For a call whose answer only damper wants.
    pub fn push_own(&mut self, call: Call, at: Time) {
        self.asked.push_back(Asked { call, at, unwanted: true });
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

    /// The call that this answers, if it is one that damper follows, and whether the client wants the answer.
    pub fn on_answer(&mut self, method: Method<'_>) -> (Option<Call>, bool) {
        self.take(|call| answers(method, call)).map_or((None, true), |asked| (Some(asked.call), !asked.unwanted))
    }

    fn take(&mut self, is_it: impl Fn(&Call) -> bool) -> Option<Asked> {
        self.asked.remove(self.asked.iter().position(|asked| is_it(&asked.call))?)
    }

    /// Opening, `confirm.select` and closing must not hang behind stuck publishes, and need nothing from the broker.
    /// Returns the answer to the next of them, if damper `gives_up` on a call of that time.
    pub fn answer_in_brokers_place(
        &mut self,
        is_closing: bool,
        gives_up: impl FnOnce(Time) -> bool,
    ) -> Option<AMQPClass> {
        // Answers keep the order of their calls, but for a close, which ends them all.
        let is_next = |asked: &&mut Asked| !asked.unwanted && (!is_closing || matches!(asked.call, Call::Close));
        let asked = self.asked.iter_mut().find(is_next)?;
        let answer = match asked.call {
            Call::Open => AMQPClass::Channel(channel::AMQPMethod::OpenOk(channel::OpenOk {})),
            Call::SelectConfirms => AMQPClass::Confirm(confirm::AMQPMethod::SelectOk(confirm::SelectOk {})),
            Call::Close if is_closing => AMQPClass::Channel(channel::AMQPMethod::CloseOk(channel::CloseOk {})),
            _ => return None,
        };
        asked.unwanted = gives_up(asked.at);
        asked.unwanted.then_some(answer)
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
        [Call::Open, Call::Recover, Call::SelectConfirms, Call::Close]
            .into_iter()
            .for_each(|call| calls.push(call, Time::EPOCH));
        assert!(calls.answer_in_brokers_place(false, |_| false).is_none());
        let answered =
            [false, false, true].map(|is_closing| calls.answer_in_brokers_place(is_closing, |_| true).is_some());
        assert_eq!(answered, [true, false, true]);
        assert!(matches!(calls.on_answer(Method::ChannelOpenOk), (Some(Call::Open), false)));
        assert!(matches!(calls.on_answer(Method::RecoverOk), (Some(Call::Recover), true)));
    }
}
