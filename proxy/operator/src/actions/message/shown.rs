//! A message as it was published, for people to read.

use damper_broker::frameworks::dead_letters::DeadLetter;
use damper_broker::stored::{Envelope, is_ours};
use damper_codec::Property;
use serde_json::{Map, Value};

use super::body::Body;
use super::parked::Parked;
use super::{json, renewed};

pub struct Shown {
    /// `None` if damper did not park it.
    pub envelope: Option<Envelope>,
    pub dead_letter: Option<DeadLetter>,
    pub exchange: String,
    pub routing_key: String,
    pub properties: Map<String, Value>,
    pub headers: Vec<(String, Value)>,
    pub body: Body,
}

impl From<Parked<'_>> for Shown {
    fn from(parked: Parked<'_>) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let header = renewed::properties(parked.message.header());
        let mut properties = json::properties_to_json(&header);
        if let Some(envelope) = &parked.envelope {
            // The message's own, which the envelope keeps for it.
            if let Some(user) = &envelope.user {
                properties.insert(json::name(Property::UserId).into(), text(&user.name).into());
            }
            if let Some(expiry) = &envelope.expiry {
                properties.insert(json::name(Property::Expiration).into(), expiry.lifetime_millis.to_string().into());
            }
        }
        let headers = renewed::headers(&header);
        let fields = headers.table().fields().filter(|field| parked.envelope.is_none() || !is_ours(field.key));
        let headers = fields.map(|field| (text(field.key), json::value_to_json(field.value))).collect();
        let exchange = text(parked.exchange());
        let routing_key = text(parked.routing_key());
        let body = parked.unpacked_body();
        Self {
            envelope: parked.envelope,
            dead_letter: parked.dead_letter,
            exchange,
            routing_key,
            properties,
            headers,
            body,
        }
    }
}
