//! Asks the broker for the arguments of the app's queue, whoever declared it, and asks again where it got no answer.

use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use damper_broker::amqp::refusal::Refusal;
use damper_broker::queue::{ArgumentSearch, Arguments, Known, SearchStep, Unknown};
use damper_policy::Time;

use crate::shared::Queue;

/// The queue was out of reach, as while its leader moves.
const AFTER_AN_INTERRUPTION: Duration = Duration::from_secs(5);
/// Only a new grant can help, and each refusal is an error in the broker's log.
const AFTER_A_REFUSAL: Duration = Duration::from_secs(30);

/// The default one has not asked yet.
#[derive(Default)]
pub struct AppInquiry {
    search: Option<ArgumentSearch>,
    due_at: Time,
}

impl AppInquiry {
    pub fn is_due(&self, queue: &Queue, now: Time) -> bool {
        now >= self.due_at || queue.unknown_arguments() == Some(Unknown::NotAsked)
    }

    pub fn declare(&mut self, queue: &Queue) -> AMQPClass {
        let begin = || ArgumentSearch::starting_from(&queue.name, queue.known_facts().arguments.unwrap_or_default());
        self.search.get_or_insert_with(begin).declare()
    }

    /// Returns whether the inquiry is over for now.
    pub fn on_answer(&mut self, answer: Result<(), &Refusal>, queue: &Queue, now: Time) -> bool {
        let Some(search) = &mut self.search else { return false };
        match search.on_answer(answer) {
            SearchStep::DeclareAgain => return false,
            SearchStep::Interrupted => {
                self.end(Err(Unknown::Unanswered("it was out of reach".to_owned())), queue, now + AFTER_AN_INTERRUPTION)
            }
            SearchStep::Done(Ok(arguments)) => self.end(Ok(arguments), queue, Time::NEVER),
            SearchStep::Done(unknown) => self.end(unknown, queue, now + AFTER_A_REFUSAL),
        }
        true
    }

    /// For a broker that is not RabbitMQ.
    pub fn give_up(&mut self, queue: &Queue) {
        self.end(Err(Unknown::Unanswered("this broker does not give them away".to_owned())), queue, Time::NEVER);
    }

    fn end(&mut self, found: Known<Arguments>, queue: &Queue, again_at: Time) {
        queue.learn_facts(|facts| facts.learn_search(found));
        self.search = None;
        self.due_at = again_at;
    }
}

#[cfg(test)]
mod tests {
    use damper_policy::Mode;

    use super::*;
    use crate::mover::fixtures::{at, refusal};
    use crate::mover::worker::fixtures::Bench;

    #[test]
    fn a_passing_404_holds_failures_only_until_the_next_search() {
        let mut inquiry = AppInquiry::default();
        let queue = Bench::new().plan.queue;
        inquiry.declare(&queue);
        assert!(inquiry.on_answer(Err(&refusal(404, "NOT_FOUND - home node is down")), &queue, at(0)));
        assert_eq!(queue.mode(), Mode::Hold);
        assert_eq!([4, 5].map(|second| inquiry.is_due(&queue, at(second))), [false, true]);
        inquiry.declare(&queue);
        assert!(inquiry.on_answer(Ok(()), &queue, at(5)) && !inquiry.is_due(&queue, at(100_000)));
        assert_eq!(queue.mode(), Mode::Wait);
    }
}
