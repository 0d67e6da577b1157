//! The calls that declare, find and bind, with RabbitMQ's own refusals.

use amq_protocol::protocol::{AMQPClass, exchange, queue};
use amq_protocol::types::AMQPValue;
use damper_codec::{Consume, Method, decode_method};
use damper_tests::Args;

use super::store::Store;
use crate::env::text;

/// The code and text of a channel error.
pub type Refusal = (u16, String);

pub fn not_found(kind: &str, name: &str) -> Refusal {
    (404, format!("NOT_FOUND - no {kind} '{name}' in vhost '/'"))
}

pub fn existing(queue: &str, store: &Store) -> Result<usize, Refusal> {
    store.find(queue).ok_or_else(|| not_found("queue", queue))
}

pub fn consumable(consume: &Consume<'_>, store: &Store) -> Result<usize, Refusal> {
    let queue = existing(text(consume.queue), store)?;
    if consume.arguments.get("x-stream-offset").is_some() {
        let kind = if store.queues[queue].is_quorum { "quorum" } else { "classic" };
        return Err((
            406,
            format!("PRECONDITION_FAILED - invalid arg 'x-stream-offset' of queue type rabbit_{kind}_queue"),
        ));
    }
    Ok(queue)
}

pub fn call(method: Method<'_>, payload: &[u8], store: &mut Store) -> Result<Args, Refusal> {
    if let Method::QueueDeclare(declare) = method {
        let name = text(declare.queue);
        let queue = match existing(name, store) {
            Err(_) if !declare.passive => store.declare(name, declare.arguments),
            found => found?,
        };
        if !declare.passive && store.queues[queue].arguments != declare.arguments.bytes() {
            return Err((406, format!("PRECONDITION_FAILED - inequivalent arg for queue '{name}'")));
        }
        return Ok(Args::method(50, 11).short(name).u32(store.queues[queue].ready.len() as u32).u32(0));
    }
    match decode_method(payload).unwrap() {
        AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare)) => {
            if declare.passive && !store.exchanges.contains_key(declare.exchange.as_str()) {
                return Err(not_found("exchange", declare.exchange.as_str()));
            }
            store.exchanges.entry(declare.exchange.to_string()).or_default();
            Ok(Args::method(40, 11))
        }
        AMQPClass::Exchange(exchange::AMQPMethod::Delete(delete)) => {
            store.exchanges.remove(delete.exchange.as_str());
            Ok(Args::method(40, 21))
        }
        AMQPClass::Queue(queue::AMQPMethod::Bind(bind)) => {
            let (queue, exchange) = (existing(bind.queue.as_str(), store)?, bind.exchange.as_str());
            let bindings = store.exchanges.get_mut(exchange).ok_or_else(|| not_found("exchange", exchange))?;
            // A headers exchange ignores keys that start with `x-`.
            match bind.arguments.inner().iter().find(|(key, _)| !key.as_str().starts_with("x-")) {
                Some((key, AMQPValue::LongString(value))) => {
                    bindings.insert((key.to_string(), value.to_string(), queue))
                }
                _ => panic!("a binding matches every message: {bind:?}"),
            };
            Ok(Args::method(50, 21))
        }
        other => panic!("the model broker does not know {other:?}"),
    }
}
