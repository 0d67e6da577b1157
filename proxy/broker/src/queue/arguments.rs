//! A queue's type and arguments, in one form whether they come from the API, a declare or a refusal.

use amq_protocol::types::{AMQPValue, FieldTable};
use damper_codec::Table;
use damper_codec::put::short_string;
use damper_policy::QueueType;
use serde::Deserialize;
use serde_json::{Map, Value};

pub const TYPE: &str = "x-queue-type";

/// The arguments that decide what becomes of a message. The app's declare may have any number of others.
const NUMBERS: [&str; 6] =
    ["x-message-ttl", "x-max-length", "x-max-length-bytes", "x-expires", "x-delivery-limit", "x-consumer-timeout"];
const WORDS: [&str; 4] = [TYPE, "x-overflow", "x-dead-letter-exchange", "x-dead-letter-routing-key"];
const FLAGS: [&str; 1] = ["x-single-active-consumer"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueKind {
    Classic,
    Quorum,
    Stream,
}

impl QueueKind {
    /// By the name that `x-queue-type` and the API use.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "classic" => Some(Self::Classic),
            "quorum" => Some(Self::Quorum),
            "stream" => Some(Self::Stream),
            _ => None,
        }
    }
}

impl From<QueueType> for QueueKind {
    fn from(queue_type: QueueType) -> Self {
        match queue_type {
            QueueType::Classic => Self::Classic,
            QueueType::Quorum => Self::Quorum,
        }
    }
}

/// By their full names, such as `x-max-length`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Arguments(Map<String, Value>);

impl Arguments {
    /// Those of the app's own declare.
    pub fn of_declare(table: Table<'_>) -> Self {
        let mut arguments = Self::default();
        for key in NUMBERS {
            if let Some(number) = table.unsigned(key) {
                arguments.set(key, number.into());
            }
        }
        for key in WORDS {
            if let Some(word) = table.text(key) {
                // No name or key in AMQP is longer.
                arguments.set(key, format!("{:.255}", String::from_utf8_lossy(word)).into());
            }
        }
        for key in FLAGS {
            if let Some(flag) = table.get(key) {
                arguments.set(key, flag.is_true().into());
            }
        }
        arguments
    }

    /// Those of a declare of damper's own.
    pub fn of_field_table(table: &FieldTable) -> Self {
        let mut arguments = Self::default();
        for (key, value) in table {
            let value = match value {
                AMQPValue::LongLongInt(number) => Value::from(*number),
                AMQPValue::Boolean(flag) => Value::from(*flag),
                AMQPValue::LongString(word) => Value::from(word.to_string()),
                _ => continue,
            };
            arguments.set(key.as_str(), value);
        }
        arguments
    }

    pub fn to_field_table(&self) -> FieldTable {
        let mut table = FieldTable::default();
        for (key, value) in &self.0 {
            let value = match value {
                Value::Number(number) => AMQPValue::LongLongInt(number.as_i64().unwrap_or(i64::MAX)),
                Value::Bool(flag) => AMQPValue::Boolean(*flag),
                Value::String(word) => AMQPValue::LongString(word.as_str().into()),
                _ => continue,
            };
            table.insert(short_string(key), value);
        }
        table
    }

    /// `Null` where the queue has no such argument.
    pub fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    /// `Null` takes the argument away.
    pub fn set(&mut self, key: &str, value: Value) {
        if value.is_null() {
            self.0.remove(key);
        } else {
            self.0.insert(key.to_owned(), value);
        }
    }

    /// The type that `x-queue-type` names.
    pub fn kind(&self) -> Option<QueueKind> {
        self.get(TYPE).as_str().and_then(QueueKind::named)
    }
}
