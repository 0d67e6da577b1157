//! Setting a scene and inspecting it, with lapin.

use std::sync::Mutex;
use std::time::Instant;

use lapin::message::Delivery;
use lapin::options::{BasicGetOptions, QueueDeclareOptions};
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ErrorKind, ExchangeKind, Queue};
use serde_json::Value;

use crate::{Endpoint, block_on};

/// `prefix-0`, `prefix-1` and so on.
pub fn bodies(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}-{number}")).collect()
}

pub fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort();
    items
}

/// Arguments or headers from a JSON object.
pub fn table(object: &Value) -> FieldTable {
    fn field(value: &Value) -> AMQPValue {
        match value {
            Value::Null => AMQPValue::Void,
            Value::Bool(flag) => AMQPValue::Boolean(*flag),
            Value::Number(n) => {
                n.as_i64().map_or_else(|| AMQPValue::Double(n.as_f64().unwrap()), AMQPValue::LongLongInt)
            }
            Value::String(text) => AMQPValue::LongString(text.as_str().into()),
            Value::Array(items) => AMQPValue::FieldArray(items.iter().map(field).collect::<Vec<_>>().into()),
            Value::Object(_) => AMQPValue::FieldTable(table(value)),
        }
    }
    let mut table = FieldTable::default();
    for (key, value) in object.as_object().expect("a table is made from a JSON object") {
        table.insert(key.as_str().into(), field(value));
    }
    table
}

fn json(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Void => Value::Null,
        AMQPValue::Boolean(flag) => (*flag).into(),
        AMQPValue::ShortShortInt(number) => (*number).into(),
        AMQPValue::ShortInt(number) => (*number).into(),
        AMQPValue::LongInt(number) => (*number).into(),
        AMQPValue::LongLongInt(number) => (*number).into(),
        AMQPValue::Timestamp(number) => (*number).into(),
        AMQPValue::Double(number) => (*number).into(),
        AMQPValue::LongString(text) => text.to_string().into(),
        AMQPValue::FieldArray(items) => items.as_slice().iter().map(json).collect(),
        AMQPValue::FieldTable(table) => table.inner().iter().map(|(key, value)| (key.as_str(), json(value))).collect(),
        other => format!("{other:?}").into(),
    }
}

/// A message as a consumer saw it.
#[derive(Clone, Debug)]
pub struct Received {
    /// `data` as text.
    pub body: String,
    pub data: Vec<u8>,
    pub exchange: String,
    pub routing_key: String,
    pub redelivered: bool,
    pub properties: BasicProperties,
    /// As a JSON object, so that `headers["x-death"][0]["count"] == 2` works. `Null` if there are none.
    pub headers: Value,
    pub at: Instant,
    /// How often this `App` has seen this body, this time included.
    pub sighting: usize,
}

impl From<&Delivery> for Received {
    fn from(delivery: &Delivery) -> Self {
        let headers = delivery.properties.headers().clone();
        Self {
            body: String::from_utf8_lossy(&delivery.data).into_owned(),
            data: delivery.data.clone(),
            exchange: delivery.exchange.to_string(),
            routing_key: delivery.routing_key.to_string(),
            redelivered: delivery.redelivered,
            properties: delivery.properties.clone(),
            headers: headers.map_or(Value::Null, |table| json(&AMQPValue::FieldTable(table))),
            at: Instant::now(),
            sighting: 1,
        }
    }
}

/// Connects on first use, and again after a broker restart.
pub struct Client {
    endpoint: Endpoint,
    connection: Mutex<Option<Connection>>,
}

impl Client {
    pub fn new(endpoint: &Endpoint) -> Self {
        Self { endpoint: endpoint.clone(), connection: Mutex::default() }
    }

    /// A new channel, for whatever has no method here.
    pub fn channel(&self) -> Channel {
        let mut connection = self.connection.lock().unwrap();
        if let Some(Ok(channel)) = connection.as_ref().map(|connection| block_on(connection.create_channel())) {
            return channel;
        }
        block_on(connection.insert(self.endpoint.connect().expect("connecting")).create_channel()).unwrap()
    }

    /// A durable queue of the default type.
    pub fn declare(&self, queue: &str) {
        self.declare_with(queue, serde_json::json!({}));
    }

    /// A durable queue with arguments, such as `json!({"x-queue-type": "quorum"})`.
    pub fn declare_with(&self, queue: &str, arguments: Value) {
        block_on(self.channel().queue_declare(queue.into(), QueueDeclareOptions::durable(), table(&arguments)))
            .unwrap();
    }

    pub fn declare_exchange(&self, exchange: &str, kind: ExchangeKind) {
        let channel = self.channel();
        block_on(channel.exchange_declare(exchange.into(), kind, <_>::default(), <_>::default())).unwrap();
    }

    pub fn bind(&self, queue: &str, exchange: &str, key: &str) {
        let channel = self.channel();
        block_on(channel.queue_bind(queue.into(), exchange.into(), key.into(), <_>::default(), <_>::default()))
            .unwrap();
    }

    /// Publishes persistent messages to a queue, and waits for their confirms.
    pub fn publish(&self, queue: &str, bodies: impl IntoIterator<Item = impl AsRef<[u8]>>) {
        self.publish_with("", queue, &BasicProperties::default().with_delivery_mode(2), bodies);
    }

    pub fn publish_with(
        &self,
        exchange: &str,
        key: &str,
        properties: &BasicProperties,
        bodies: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) {
        let channel = self.channel();
        block_on(channel.confirm_select(<_>::default())).unwrap();
        let publish = |body: &[u8]| {
            block_on(channel.basic_publish(exchange.into(), key.into(), <_>::default(), body, properties.clone()))
        };
        let confirms: Vec<_> = bodies.into_iter().map(|body| publish(body.as_ref()).unwrap()).collect();
        for confirm in confirms {
            assert!(block_on(confirm).unwrap().is_ack(), "a publish to {key} was nacked");
        }
    }

    pub fn exists(&self, queue: &str) -> bool {
        self.inspect(queue).is_some()
    }

    /// Ready messages, without the unacked ones. 0 if there is no such queue.
    pub fn depth(&self, queue: &str) -> usize {
        self.inspect(queue).map_or(0, |queue| queue.message_count() as usize)
    }

    pub fn consumers(&self, queue: &str) -> usize {
        self.inspect(queue).map_or(0, |queue| queue.consumer_count() as usize)
    }

    /// Takes the messages that are ready now.
    pub fn drain(&self, queue: &str) -> Vec<Received> {
        let channel = self.channel();
        let get = |_| block_on(channel.basic_get(queue.into(), BasicGetOptions { no_ack: true })).unwrap();
        (0..self.depth(queue)).map_while(get).map(|got| Received::from(&got.delivery)).collect()
    }

    /// Waits for at least `count` messages, and takes all that there are.
    #[track_caller]
    pub fn take(&self, queue: &str, count: usize) -> Vec<Received> {
        let mut taken = Vec::new();
        crate::eventually_eq(&format!("messages in {queue}"), count, || {
            taken.extend(self.drain(queue));
            taken.len().min(count)
        });
        taken
    }

    pub fn delete(&self, queue: &str) {
        block_on(self.channel().queue_delete(queue.into(), <_>::default())).unwrap();
    }

    fn inspect(&self, queue: &str) -> Option<Queue> {
        let passive = QueueDeclareOptions::default().passive();
        let missing = |kind: &ErrorKind| matches!(kind, ErrorKind::ProtocolError(error) if *error.kind() == AMQPErrorKind::Soft(AMQPSoftError::NOTFOUND));
        // Any other error, such as a connection that ends meanwhile, says nothing about the queue.
        let mut answer = None;
        crate::eventually(&format!("an answer about the queue {queue}"), || {
            match block_on(self.channel().queue_declare(queue.into(), passive, <_>::default())) {
                Ok(found) => answer = Some(found),
                Err(error) => return missing(error.kind()),
            }
            true
        });
        answer
    }
}
