//! The wait queue or the failed queue: its declare, and what it is where it exists with other arguments.
//!
//! ```text
//! Idle ─▶ Declaring ─┬─ accepted ─▶ Idle, with the arguments of the declare
//!                    └─ other arguments ─▶ Searching ─▶ Idle, with the queue's arguments if they could be found
//! ```

use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, queue};
use damper_broker::amqp::refusal::{self, PRECONDITION_FAILED, Refusal};
use damper_broker::queue::{
    ArgumentSearch, Arguments, Known, Policies, QueueFacts, QueueReport, QueueSettings, SearchStep,
};

enum Stage {
    Idle,
    Declaring(Arguments),
    Searching(ArgumentSearch),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Declared {
    DeclareAgain,
    AsAsked,
    /// It exists with other arguments, which may be unknown.
    Otherwise,
    /// For another reason than its arguments.
    Refused,
}

pub struct OwnQueue {
    stage: Stage,
    facts: QueueFacts,
    /// What the facts come to, kept because matching policies is slow.
    settings: Option<QueueSettings>,
    may_expire_after: Option<Duration>,
}

impl OwnQueue {
    pub fn new(name: &str) -> Self {
        Self { stage: Stage::Idle, facts: QueueFacts::unknown(name), settings: None, may_expire_after: None }
    }

    /// As it was last seen. `None` while its arguments are unknown. Policies count where they are known.
    pub fn settings(&self) -> Option<&QueueSettings> {
        self.settings.as_ref()
    }

    pub fn may_expire_after(&self) -> Option<Duration> {
        self.may_expire_after
    }

    pub fn knows_policies(&self) -> bool {
        self.facts.policies.is_ok()
    }

    /// `own` is the declare that damper's settings call for.
    pub fn declare(&mut self, own: AMQPClass) -> AMQPClass {
        if let Stage::Searching(search) = &self.stage {
            return search.declare();
        }
        if let AMQPClass::Queue(queue::AMQPMethod::Declare(declare)) = &own {
            self.stage = Stage::Declaring(Arguments::of_field_table(&declare.arguments));
        }
        own
    }

    /// Only RabbitMQ `may_be_searched`.
    pub fn on_answer(&mut self, answer: Result<(), &Refusal>, may_be_searched: bool) -> Declared {
        let differs = |it: &Refusal| it.code == PRECONDITION_FAILED && refusal::is_about_arguments(&it.text);
        match (std::mem::replace(&mut self.stage, Stage::Idle), answer) {
            (Stage::Idle, _) => Declared::DeclareAgain,
            (Stage::Declaring(arguments), Ok(())) => {
                self.found(Ok(arguments));
                Declared::AsAsked
            }
            (Stage::Declaring(arguments), Err(refusal)) if differs(refusal) && may_be_searched => {
                self.search_on(ArgumentSearch::from_guess(&self.facts.name, arguments), answer)
            }
            (Stage::Declaring(_), Err(refusal)) if differs(refusal) => Declared::Otherwise,
            (Stage::Declaring(_), Err(_)) => Declared::Refused,
            (Stage::Searching(search), _) => self.search_on(search, answer),
        }
    }

    fn search_on(&mut self, mut search: ArgumentSearch, answer: Result<(), &Refusal>) -> Declared {
        match search.on_answer(answer) {
            SearchStep::DeclareAgain => {
                self.stage = Stage::Searching(search);
                Declared::DeclareAgain
            }
            SearchStep::Interrupted => Declared::Refused,
            SearchStep::Done(found) => {
                self.found(found);
                Declared::Otherwise
            }
        }
    }

    fn found(&mut self, arguments: Known<Arguments>) {
        self.learn(|facts| facts.learn_search(arguments));
    }

    pub fn learn_from_api(&mut self, policies: &Arc<Policies>, reports: &[(String, QueueReport)]) {
        self.learn(|facts| facts.learn_from_api(policies, reports));
    }

    fn learn(&mut self, change: impl FnOnce(&mut QueueFacts)) {
        change(&mut self.facts);
        self.settings = self.facts.settings_without_unknown_policies().ok();
        self.may_expire_after = self.facts.may_expire_after();
    }
}

#[cfg(test)]
mod tests {
    use damper_broker::stored::Names;
    use damper_policy::QueueRules;

    use super::*;
    use crate::mover::fixtures::refusal;

    #[test]
    fn a_policy_that_would_expire_it_counts_before_its_arguments_are_known() {
        let definition = serde_json::json!({ "expires": 9000 });
        let policy = serde_json::json!({ "name": "p", "pattern": "", "apply-to": "all", "priority": 0, "definition": definition });
        let mut failed = OwnQueue::new("q.failed");
        failed.learn_from_api(&Arc::new(Policies(vec![serde_json::from_value(policy).unwrap()])), &[]);
        assert_eq!(failed.may_expire_after(), Some(Duration::from_secs(9)));
    }

    #[test]
    fn a_queue_with_another_bound_is_known_only_once_the_broker_accepts_it() {
        let own = || Names::shared().declare_failed(&QueueRules::default());
        let mut failed = OwnQueue::new("damper.failed");
        failed.declare(own());
        let other_bound = refusal(406, "inequivalent arg 'x-max-length' for it but current is '7'");
        assert_eq!(failed.on_answer(Err(&other_bound), true), Declared::DeclareAgain);
        assert!(failed.settings().is_none());
        failed.declare(own());
        assert_eq!(failed.on_answer(Ok(()), true), Declared::Otherwise);
        assert_eq!(failed.settings().and_then(QueueSettings::length_limit).map(|limit| limit.messages), Some(7));
    }
}
