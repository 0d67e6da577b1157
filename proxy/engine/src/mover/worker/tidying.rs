//! Removes damper's exchange and empty queues once the app has deleted its own.
//!
//! A quorum queue has no `if-empty`. So the exchange goes first, which shuts the way in, and a queue is deleted only
//! straight after a count that found no message and no consumer, and a get that found none either: a quorum queue
//! without a leader is counted as empty. In any doubt it stays.

use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use damper_broker::amqp::calls;
use damper_broker::amqp::client::BrokerInfo;
use damper_broker::amqp::refusal::Refusal;
use damper_broker::queue::QueueKind;
use damper_broker::stored::lock_of;
use damper_policy::{QueueType, Time};

use super::plan::Plan;

/// Other sidecars serve the wait queue for a minute more.
const TRIED_FOR: Duration = Duration::from_secs(150);
/// As often as a busy worker polls.
const TRIED_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chore {
    FindExchange,
    /// It may have been declared again.
    FindQueue,
    CountWait,
    DeleteExchange,
    CountWaitAgain,
    GetFromWait,
    DeleteWait,
    CountFailed,
    /// A command or a search hides the messages that it holds.
    Lock,
    /// By a declare, which also shows that it is damper's own.
    CountFailedAgain,
    GetFromFailed,
    DeleteFailed,
    Unlock,
}

/// What a count of messages and consumers shows of damper's queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counts {
    ShowAll,
    /// A classic queue leaves out what was taken with `basic.get` and is unacked, as by a script that reads parked messages.
    MissPolled,
    /// From RabbitMQ 4.3, a `delayed-retry` policy can hide a quorum queue's messages.
    MayMissAny,
}

impl Counts {
    /// `own_type` is the type that damper declares today. The wait queue may be older, and of another `wait_kind`.
    pub fn on(broker: &BrokerInfo, own_type: QueueType, wait_kind: Option<QueueKind>) -> Self {
        let has_quorum_queue = own_type == QueueType::Quorum || wait_kind == Some(QueueKind::Quorum);
        if has_quorum_queue && broker.version >= (4, 3) {
            Self::MayMissAny
        } else if own_type == QueueType::Quorum {
            Self::ShowAll
        } else {
            Self::MissPolled
        }
    }
}

pub struct Tidying {
    next: Chore,
    not_before: Time,
    until: Time,
}

impl Tidying {
    pub fn begin(now: Time) -> Self {
        Self { next: Chore::FindExchange, not_before: now, until: now + TRIED_FOR }
    }

    pub fn is_over(&self, now: Time) -> bool {
        now >= self.until
    }

    pub fn next(&self, now: Time) -> Option<Chore> {
        (now >= self.not_before).then_some(self.next)
    }

    /// That must not wait, even if the queue is in use again.
    pub fn must_unlock(&self) -> bool {
        self.next == Chore::Unlock
    }

    pub fn call(chore: Chore, plan: &Plan, declare_failed: impl FnOnce() -> AMQPClass) -> AMQPClass {
        let names = &plan.names;
        match chore {
            Chore::FindExchange => calls::find_exchange(&names.exchange),
            Chore::FindQueue => calls::find_queue(&names.queue),
            Chore::CountWait | Chore::CountWaitAgain => calls::find_queue(&names.wait),
            Chore::DeleteExchange => calls::delete_exchange(&names.exchange, false),
            Chore::GetFromWait => calls::get(&names.wait),
            Chore::DeleteWait => calls::delete_queue(&names.wait),
            Chore::CountFailed => calls::find_queue(&names.failed),
            Chore::Lock => calls::declare_exclusive_queue(&lock_of(&names.failed)),
            Chore::CountFailedAgain => declare_failed(),
            Chore::GetFromFailed => calls::get(&names.failed),
            Chore::DeleteFailed => calls::delete_queue(&names.failed),
            Chore::Unlock => calls::delete_queue(&lock_of(&names.failed)),
        }
    }

    /// The answer says whether a queue is surely unused. Returns `None` when there is no more to do.
    #[must_use]
    pub fn after(
        mut self,
        chore: Chore,
        answer: Result<bool, &Refusal>,
        counts: Counts,
        plan: &Plan,
        now: Time,
    ) -> Option<Self> {
        use Chore::*;
        if chore != self.next {
            return Some(self);
        }
        let is_absent = answer.is_err_and(Refusal::is_absence);
        let has_own_failed_queue = plan.rules.failed.queue.contains("{queue}");
        let then_failed = (has_own_failed_queue && counts == Counts::ShowAll).then_some(CountFailed);
        self.next = match (chore, answer) {
            (FindExchange, Ok(_)) => FindQueue,
            (FindQueue, _) if is_absent => CountWait,
            (CountWait, Ok(false)) => {
                self.not_before = now + TRIED_EVERY;
                CountWait
            }
            (CountWait, _) if answer.is_ok() || is_absent => DeleteExchange,
            (DeleteExchange, Ok(_)) if counts != Counts::MayMissAny => CountWaitAgain,
            (CountWaitAgain, Ok(true)) => GetFromWait,
            (GetFromWait, Ok(true)) => DeleteWait,
            (CountWaitAgain, _) if is_absent => then_failed?,
            (DeleteWait, Ok(_)) => then_failed?,
            (CountFailed, Ok(true)) => Lock,
            (Lock, Ok(_)) => CountFailedAgain,
            (CountFailedAgain, Ok(true)) => GetFromFailed,
            (GetFromFailed, Ok(true)) => DeleteFailed,
            (CountFailedAgain | GetFromFailed | DeleteFailed, _) => Unlock,
            _ => return None,
        };
        Some(self)
    }

    /// A count is stale by the time of another channel. The lock may outlast this one.
    #[must_use]
    pub fn after_interruption(self) -> Option<Self> {
        match self.next {
            Chore::GetFromWait | Chore::DeleteWait => None,
            Chore::GetFromFailed | Chore::DeleteFailed => Some(Self { next: Chore::Unlock, ..self }),
            _ => Some(self),
        }
    }

    /// The app consumes the queue again.
    #[must_use]
    pub fn cancelled(self) -> Option<Self> {
        (self.next >= Chore::Lock).then_some(Self { next: Chore::Unlock, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::Chore::*;
    use super::*;
    use crate::mover::fixtures::{at, refusal};
    use crate::mover::worker::fixtures::Bench;

    /// What is deleted if all is empty but for this answer.
    fn deleted(counts: Counts, odd: (Chore, Result<bool, u16>)) -> Vec<Chore> {
        let plan = Bench::new().plan;
        let mut tidying = Some(Tidying::begin(at(0)));
        let mut done = Vec::new();
        while let Some(chore) = tidying.as_ref().and_then(|it| it.next(at(0))) {
            let answer = if chore == odd.0 {
                odd.1
            } else if chore == FindQueue {
                Err(404)
            } else {
                Ok(true)
            };
            let answer = answer.map_err(|code| refusal(code, ""));
            tidying = tidying.unwrap().after(chore, answer.as_ref().copied(), counts, &plan, at(0));
            done.extend([DeleteExchange, DeleteWait, DeleteFailed].contains(&chore).then_some(chore));
        }
        done
    }

    #[test]
    fn only_what_is_surely_empty_and_dampers_is_deleted() {
        assert_eq!(deleted(Counts::ShowAll, (Unlock, Ok(true))), [DeleteExchange, DeleteWait, DeleteFailed]);
        assert_eq!(deleted(Counts::MayMissAny, (Unlock, Ok(true))), [DeleteExchange]);
        assert_eq!(deleted(Counts::MissPolled, (Unlock, Ok(true))), [DeleteExchange, DeleteWait]);
        assert_eq!(deleted(Counts::ShowAll, (CountWaitAgain, Ok(false))), [DeleteExchange]);
        assert_eq!(deleted(Counts::ShowAll, (GetFromWait, Err(541))), [DeleteExchange]);
        assert_eq!(deleted(Counts::ShowAll, (GetFromFailed, Ok(false))), [DeleteExchange, DeleteWait]);
        for odd in [(FindQueue, Ok(true)), (CountWait, Ok(false))] {
            assert_eq!(deleted(Counts::ShowAll, odd), []);
        }
        for odd in
            [(CountFailed, Ok(false)), (Lock, Err(405)), (CountFailedAgain, Ok(false)), (CountFailedAgain, Err(406))]
        {
            assert_eq!(deleted(Counts::ShowAll, odd), [DeleteExchange, DeleteWait]);
        }
    }

    #[test]
    fn an_app_that_comes_back_leaves_only_the_unlocking() {
        let unlocks = |next| Tidying { next, ..Tidying::begin(at(0)) }.cancelled().map(|it| it.must_unlock());
        assert_eq!([CountFailed, Lock, DeleteFailed].map(unlocks), [None, Some(true), Some(true)]);
    }
}
