//! The AMQP calls that damper makes as a client.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, channel, confirm, connection, exchange, queue, tx};
use amq_protocol::types::{AMQPValue, FieldTable};
use damper_codec::put::short_string;

/// A quorum queue that takes 250 ms to count its messages is reported as empty and unused.
pub const DOUBTFUL_COUNT_AFTER: Duration = Duration::from_millis(240);

pub fn open_channel() -> AMQPClass {
    AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {}))
}

pub fn select_confirms() -> AMQPClass {
    AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: false }))
}

pub fn declare_exchange(name: &str, kind: &str, arguments: FieldTable) -> AMQPClass {
    let exchange = short_string(name);
    let kind = short_string(kind);
    let declare = exchange::Declare { exchange, kind, durable: true, arguments, ..Default::default() };
    AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare))
}

/// A passive declare.
pub fn find_exchange(name: &str) -> AMQPClass {
    let declare = exchange::Declare { exchange: short_string(name), passive: true, ..Default::default() };
    AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare))
}

pub fn delete_exchange(name: &str, if_unused: bool) -> AMQPClass {
    let delete = exchange::Delete { exchange: short_string(name), if_unused, nowait: false };
    AMQPClass::Exchange(exchange::AMQPMethod::Delete(delete))
}

pub fn declare_queue(name: &str, arguments: FieldTable) -> AMQPClass {
    let declare = queue::Declare { queue: short_string(name), durable: true, arguments, ..Default::default() };
    AMQPClass::Queue(queue::AMQPMethod::Declare(declare))
}

pub fn declare_exclusive_queue(name: &str) -> AMQPClass {
    let declare = queue::Declare { queue: short_string(name), exclusive: true, ..Default::default() };
    AMQPClass::Queue(queue::AMQPMethod::Declare(declare))
}

/// A passive declare.
pub fn find_queue(name: &str) -> AMQPClass {
    let declare = queue::Declare { queue: short_string(name), passive: true, ..Default::default() };
    AMQPClass::Queue(queue::AMQPMethod::Declare(declare))
}

pub fn bind(queue: &str, exchange: &str, arguments: FieldTable) -> AMQPClass {
    let bind =
        queue::Bind { queue: short_string(queue), exchange: short_string(exchange), arguments, ..Default::default() };
    AMQPClass::Queue(queue::AMQPMethod::Bind(bind))
}

pub fn purge_queue(name: &str) -> AMQPClass {
    AMQPClass::Queue(queue::AMQPMethod::Purge(queue::Purge { queue: short_string(name), nowait: false }))
}

pub fn delete_queue(name: &str) -> AMQPClass {
    AMQPClass::Queue(queue::AMQPMethod::Delete(queue::Delete { queue: short_string(name), ..Default::default() }))
}

pub fn prefetch(prefetch_count: u16) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Qos(basic::Qos { prefetch_count, global: false }))
}

pub fn consume(queue: &str, tag: &str, arguments: FieldTable) -> AMQPClass {
    let queue = short_string(queue);
    let consumer_tag = short_string(tag);
    AMQPClass::Basic(basic::AMQPMethod::Consume(basic::Consume {
        queue,
        consumer_tag,
        arguments,
        ..Default::default()
    }))
}

/// An older RabbitMQ may accept `ask_queue_type`, and so start a consumer.
pub const FIRST_TO_REFUSE_TYPE_PROBE: (u32, u32) = (3, 10);

/// AMQP cannot ask a queue's type, but RabbitMQ names it when it refuses a stream's argument. On a stream, or on another
/// broker, this would start a consumer.
pub fn ask_queue_type(queue: &str) -> AMQPClass {
    let mut arguments = FieldTable::default();
    arguments.insert("x-stream-offset".into(), AMQPValue::LongString("next".into()));
    consume(queue, "damper asks the queue's type", arguments)
}

pub fn consume_without_acks(queue: &str) -> AMQPClass {
    let consume = basic::Consume { queue: short_string(queue), no_ack: true, ..Default::default() };
    AMQPClass::Basic(basic::AMQPMethod::Consume(consume))
}

pub fn cancel(tag: &str) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Cancel(basic::Cancel { consumer_tag: short_string(tag), nowait: false }))
}

pub fn get(queue: &str) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Get(basic::Get { queue: short_string(queue), no_ack: false }))
}

pub fn select_transactions() -> AMQPClass {
    AMQPClass::Tx(tx::AMQPMethod::Select(tx::Select {}))
}

pub fn commit() -> AMQPClass {
    AMQPClass::Tx(tx::AMQPMethod::Commit(tx::Commit {}))
}

pub fn roll_back() -> AMQPClass {
    AMQPClass::Tx(tx::AMQPMethod::Rollback(tx::Rollback {}))
}

pub fn recover(requeue: bool) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Recover(basic::Recover { requeue }))
}

pub fn update_secret(secret: &[u8]) -> AMQPClass {
    let update = connection::UpdateSecret { new_secret: secret.into(), reason: "the app updated its own".into() };
    AMQPClass::Connection(connection::AMQPMethod::UpdateSecret(update))
}

/// It goes with its last binding.
pub fn declare_temporary_fanout(name: &str) -> AMQPClass {
    let exchange = short_string(name);
    let kind = "fanout".into();
    AMQPClass::Exchange(exchange::AMQPMethod::Declare(exchange::Declare {
        exchange,
        kind,
        auto_delete: true,
        ..Default::default()
    }))
}
