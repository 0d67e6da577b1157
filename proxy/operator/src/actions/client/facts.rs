//! How a command finds out what a queue is: from the management API, or else from the broker's refusals.

use damper_broker::amqp::calls;
use damper_broker::amqp::refusal::{self, ACCESS_REFUSED};
use damper_broker::queue::{ArgumentSearch, Arguments, Known, QueueFacts, QueueKind, SearchStep, Unknown};
use serde_json::Value;

use super::{Broker, CONTROL, Client};
use crate::actions::error::Result;
use crate::actions::management::QueueView;

impl Client {
    /// Of a queue that exists. Without the API, its policies stay unknown.
    pub fn learn_queue(&mut self, broker: &Broker, queue: &str) -> Result<QueueView> {
        let why_no_api = match broker.management.view(&self.cluster_name, queue) {
            Ok(view) => return Ok(view),
            Err(problem) => problem,
        };
        let mut facts = QueueFacts::unknown(queue);
        facts.policies = Err(Unknown::Unanswered(why_no_api));
        facts.learn_search(self.search_arguments(queue)?);
        Ok(QueueView { facts, statistics: Value::Null })
    }

    /// Of a queue that exists and that the login may read, which is all that RabbitMQ needs for an answer.
    pub fn queue_kind(&mut self, broker: &Broker, queue: &str) -> Result<Known<QueueKind>> {
        match self.kind_by_consume(queue)? {
            Some(kind) => Ok(Ok(kind)),
            None => Ok(self.learn_queue(broker, queue)?.facts.kind),
        }
    }

    /// Whether the broker deletes the queue when its last consumer leaves. `None` if that cannot be found out.
    pub fn is_auto_delete(&mut self, broker: &Broker, queue: &str) -> Result<Option<bool>> {
        if let Some(is_auto_delete) = self.auto_delete_by_declare(queue)? {
            return Ok(Some(is_auto_delete));
        }
        let view = broker.management.view(&self.cluster_name, queue);
        Ok(view.ok().and_then(|view| view.statistics["auto_delete"].as_bool()))
    }

    fn auto_delete_by_declare(&mut self, queue: &str) -> Result<Option<bool>> {
        if self.is_other_product {
            return Ok(None);
        }
        let mut search = ArgumentSearch::new(queue);
        loop {
            let answer = self.attempt(&search.declare())?;
            let step = search.on_answer(answer.as_ref().map(drop));
            if search.is_auto_delete().is_some() || step != SearchStep::DeclareAgain {
                return Ok(search.is_auto_delete());
            }
        }
    }

    fn kind_by_consume(&mut self, queue: &str) -> Result<Option<QueueKind>> {
        // An older broker may start the consumer, whose leaving would delete an auto-delete queue.
        if self.version < calls::FIRST_TO_REFUSE_TYPE_PROBE || self.is_other_product {
            return Ok(None);
        }
        let Err(refusal) = self.attempt(&calls::ask_queue_type(queue))? else {
            self.close_channel(CONTROL)?;
            self.discard_events();
            return Ok(None);
        };
        if refusal.code == ACCESS_REFUSED {
            return Err(refusal.into());
        }
        // Only a stream insists on a prefetch.
        if refusal.text.contains("prefetch count is not set") {
            return Ok(Some(QueueKind::Stream));
        }
        Ok(refusal::queue_type(&refusal.text).map(QueueKind::from))
    }

    fn search_arguments(&mut self, queue: &str) -> Result<Known<Arguments>> {
        let unknown = |why: &str| Ok(Err(Unknown::Unanswered(why.to_owned())));
        if self.is_other_product {
            return unknown("only RabbitMQ gives a queue's arguments away over AMQP");
        }
        let mut search = ArgumentSearch::new(queue);
        loop {
            let answer = self.attempt(&search.declare())?;
            match search.on_answer(answer.as_ref().map(drop)) {
                SearchStep::DeclareAgain => {}
                SearchStep::Interrupted => return unknown("the queue is out of reach, or is another connection's"),
                SearchStep::Done(found) => return Ok(found),
            }
        }
    }
}
