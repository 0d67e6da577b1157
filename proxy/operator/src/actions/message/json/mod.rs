//! The export format: one JSON object for each message. `docs/formats.md` describes it.

mod fields;

use damper_codec::text::escape_controls;
use damper_codec::{Header, Message, Property, TableBuilder};
use serde_json::{Map, Value};

use self::fields::{bytes_from_json, bytes_to_json, integer_from_json, integer_to_json, short_from_json};
pub use self::fields::{table_from_json, table_to_json, value_like, value_to_json};
use super::parked::Parked;
use super::renewed;
use crate::actions::error::Result;

const VERSION: u64 = 1;

pub fn name(property: Property) -> &'static str {
    match property {
        Property::ContentType => "content_type",
        Property::ContentEncoding => "content_encoding",
        Property::Headers => "headers",
        Property::DeliveryMode => "delivery_mode",
        Property::Priority => "priority",
        Property::CorrelationId => "correlation_id",
        Property::ReplyTo => "reply_to",
        Property::Expiration => "expiration",
        Property::MessageId => "message_id",
        Property::Timestamp => "timestamp",
        Property::Type => "type",
        Property::UserId => "user_id",
        Property::AppId => "app_id",
        Property::ClusterId => "cluster_id",
    }
}

/// The size of a property that is an unsigned number.
fn number_size(property: Property) -> Option<usize> {
    match property {
        Property::DeliveryMode | Property::Priority => Some(1),
        Property::Timestamp => Some(8),
        _ => None,
    }
}

/// With its line break. JSON leaves DEL and the C1 controls bare, and their escapes mean the same in a string.
pub fn to_line(message: &Message) -> String {
    escape_controls(&to_json(&Parked::read(message, b"")).to_string()) + "\n"
}

fn to_json(parked: &Parked<'_>) -> Value {
    let header = renewed::properties(parked.message.header());
    let original = renewed::headers(&header);
    // A quorum queue sorts the headers of what it redelivers. Sorting here makes each export like the last.
    let mut kept: Vec<_> = original.table().fields().collect();
    kept.sort_by_key(|field| field.key);
    let mut headers = TableBuilder::default();
    for field in kept {
        headers.value(field.key, field.value);
    }
    let fields = [
        ("version", VERSION.into()),
        ("exchange", bytes_to_json(parked.exchange())),
        ("routing_key", bytes_to_json(parked.routing_key())),
        ("properties", properties_to_json(&header).into()),
        ("headers", table_to_json(headers.table(), 0)),
        ("body", bytes_to_json(parked.body())),
    ];
    Value::from_iter(fields)
}

/// All but the headers.
pub fn properties_to_json(header: &Header<'_>) -> Map<String, Value> {
    let properties = header.present().filter(|(property, _)| *property != Property::Headers);
    let value = |property, data| match number_size(property) {
        Some(_) => integer_to_json(data, false),
        None => bytes_to_json(data),
    };
    properties.map(|(property, data)| (name(property).to_owned(), value(property, data))).collect()
}

/// A message read from an export.
#[derive(Default)]
pub struct Record {
    pub routing_key: Vec<u8>,
    pub body: Vec<u8>,
    properties: Vec<(Property, Vec<u8>)>,
    headers: TableBuilder,
}

impl Record {
    /// `None` for a blank line.
    pub fn parse(line: &[u8]) -> Result<Option<Self>> {
        let line = str::from_utf8(line).map_err(|_| "this is not UTF-8; save the file as UTF-8")?;
        // On any line, since files get concatenated.
        let line = line.trim_start_matches('\u{feff}').trim_end();
        if line.is_empty() {
            return Ok(None);
        }
        let mut object: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
            let problem = error.to_string().replace("at line 1 column", "at column");
            format!("{problem}; each line must be one whole JSON object, as export and jq -c write it")
        })?;
        match object.shift_remove("version") {
            Some(version) if version == VERSION => {}
            Some(version) => return Err(format!("format version {version} is not {VERSION}, which this damper reads")),
            None => return Err("\"version\" is missing; is this a line from damper failed export?".to_owned()),
        }
        if !object.contains_key("body") {
            return Err("\"body\" is missing".to_owned());
        }
        let mut record = Self::default();
        for (key, value) in object {
            record.set(&key, value).map_err(|problem| format!("{key:?}: {problem}"))?;
        }
        Ok(Some(record))
    }

    fn set(&mut self, key: &str, value: Value) -> Result {
        match (key, value) {
            // For readers. A replay takes the exchange from damper's headers.
            ("exchange", _) | ("routing_key" | "headers" | "properties", Value::Null) => {}
            ("routing_key", value) => self.routing_key = short_from_json(value)?,
            ("body", value) => self.body = bytes_from_json(value)?,
            ("headers", value) => self.headers = table_from_json(value)?,
            ("properties", Value::Object(properties)) => {
                for (key, value) in properties.into_iter().filter(|(_, value)| !value.is_null()) {
                    self.set_property(&key, value).map_err(|problem| format!("{key:?}: {problem}"))?;
                }
            }
            ("properties", _) => return Err("expected an object".to_owned()),
            _ => return Err("unknown key; expected version, exchange, routing_key, properties, headers or body".into()),
        }
        Ok(())
    }

    fn set_property(&mut self, key: &str, value: Value) -> Result {
        let mut properties = Property::ALL.into_iter().filter(|property| *property != Property::Headers);
        let property = properties.find(|property| name(*property) == key).ok_or("AMQP has no such property")?;
        let data = match number_size(property) {
            Some(size) => integer_from_json(&value, size, false)?,
            None => short_from_json(value)?,
        };
        self.properties.push((property, data));
        Ok(())
    }

    pub fn header(&self) -> Header<'_> {
        let mut header = Header::default().with_headers(self.headers.table());
        header.body_size = self.body.len() as u64;
        self.properties.iter().fold(header, |header, (property, data)| header.with(*property, Some(data)))
    }
}
