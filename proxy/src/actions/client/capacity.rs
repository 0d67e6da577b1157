//! How much more a queue can take. One that drops its head when full confirms every publish, so damper must count.

use amq_protocol::types::{AMQPValue, FieldTable};
use damper_policy::QueueType;

use super::{Broker, Client};
use crate::actions::error::Result;
use crate::broker::QueueSettings;

pub struct Capacity {
    max_messages: u64,
    max_bytes: u64,
    /// Why the queue may drop, although it is declared to refuse.
    doubt: Option<String>,
    ready: u64,
    /// AMQP does not say how many bytes a queue holds, so all its messages are taken to be this large.
    largest_message: u64,
}

impl Capacity {
    /// `None` unless the queue has a limit that damper can see, and may drop at it.
    pub fn of(client: &mut Client, broker: &Broker, queue: &str) -> Result<Option<Self>> {
        let capacity = match broker.management.queue(&client.cluster_name, queue) {
            Ok(view) => Self::by_policy(&view),
            Err(problem) => Self::by_arguments(client, broker, queue, problem)?,
        };
        let Some(mut capacity) = capacity.filter(|capacity| capacity.max_messages.min(capacity.max_bytes) < u64::MAX)
        else {
            return Ok(None);
        };
        capacity.recount(client, queue).map(|()| Some(capacity))
    }

    fn by_policy(view: &QueueSettings) -> Option<Self> {
        let [max_messages, max_bytes] =
            ["max-length", "max-length-bytes"].map(|key| view.smallest(key).unwrap_or(u64::MAX));
        let [bytes, count] = ["message_bytes_ready", "messages_ready"].map(|name| view.statistic(name).unwrap_or(0));
        let largest_message = bytes.div_ceil(count.max(1)).max(1);
        view.drops_head().then_some(Self { max_messages, max_bytes, doubt: None, ready: 0, largest_message })
    }

    /// A policy beats a quorum queue's `x-overflow`, so only a classic queue's is believed.
    fn by_arguments(client: &mut Client, broker: &Broker, queue: &str, problem: String) -> Result<Option<Self>> {
        let arguments = client.arguments(queue, FieldTable::default())?.unwrap_or_default();
        let arguments = arguments.inner();
        let limit = |key| arguments.get(key).and_then(AMQPValue::as_long_long_int).map_or(u64::MAX, i64::unsigned_abs);
        let (max_messages, mut max_bytes) = (limit("x-max-length"), limit("x-max-length-bytes"));
        let overflow = arguments.get("x-overflow").and_then(AMQPValue::as_long_string).map(|it| it.as_bytes());
        let refuses = overflow.is_some_and(|overflow| overflow.starts_with(b"reject-publish"));
        if refuses && client.queue_type_by_declare(queue).unwrap_or(None) == Some(QueueType::Classic) {
            return Ok(None);
        }
        let doubt = (overflow == Some(b"reject-publish")).then_some(problem);
        if doubt.is_some() && broker.trusts_overflow {
            max_bytes = u64::MAX;
        }
        Ok(Some(Self { max_messages, max_bytes, doubt, ready: 0, largest_message: 1 }))
    }

    pub fn recount(&mut self, client: &mut Client, queue: &str) -> Result {
        self.ready = client.depth(queue)?.unwrap_or_default().ready;
        Ok(())
    }

    /// Counts a message in, if it fits.
    pub fn take(&mut self, size: u64, queue: &str) -> Result {
        self.largest_message = self.largest_message.max(size);
        if !self.is_full() {
            self.ready += 1;
            return Ok(());
        }
        Err(match &self.doubt {
            None => format!("'{queue}' is full, and would drop its oldest messages; try again once it has room"),
            Some(_) if self.ready >= self.max_messages => format!("'{queue}' is full; try again once it has room"),
            Some(problem) => format!(
                "'{queue}' is full if its messages are as large as these, and a policy may make it drop its oldest \
                 ({problem}); rule that out with --management, or add --force"
            ),
        })
    }

    pub fn is_full(&self) -> bool {
        self.ready >= self.max_messages.min(self.max_bytes / self.largest_message)
    }
}
