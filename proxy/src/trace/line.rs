//! One line of the trace, as text or JSON.

use damper_codec::text::escape_controls;
use damper_host::clock;
use damper_policy::{Time, timestamp};
use serde_json::{Map, Value};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Direction {
    FromApp,
    ToApp,
}

pub struct Line {
    at: Time,
    /// The connection, the channel, the direction and the method's name. A note has none.
    place: Option<(u64, u16, &'static str, &'static str)>,
    fields: Vec<(&'static str, Value)>,
}

impl Line {
    pub fn method(connection: u64, channel: u16, direction: Direction, name: &'static str, at: Time) -> Self {
        let direction = if direction == Direction::FromApp { "from-app" } else { "to-app" };
        Self { at, place: Some((connection, channel, direction, name)), fields: Vec::new() }
    }

    pub fn note(text: &str, at: Time) -> Self {
        Self { at, place: None, fields: vec![("note", text.into())] }
    }

    pub fn value(&mut self, key: &'static str, value: impl Into<Value>) -> &mut Self {
        self.fields.push((key, value.into()));
        self
    }

    pub fn text(&mut self, key: &'static str, text: &[u8]) -> &mut Self {
        self.value(key, String::from_utf8_lossy(text))
    }

    pub fn text_if_any(&mut self, key: &'static str, text: &[u8]) -> &mut Self {
        if text.is_empty() { self } else { self.text(key, text) }
    }

    /// Shown only when it is set.
    pub fn flag(&mut self, key: &'static str, is_set: bool) -> &mut Self {
        if is_set { self.value(key, true) } else { self }
    }

    pub fn render(&self, json: bool) -> String {
        escape_controls(&if json { self.as_json() } else { self.as_text() }) + "\n"
    }

    fn as_json(&self) -> String {
        let place = self.place.into_iter().flat_map(|(connection, channel, direction, name)| {
            let values: [Value; 4] = [connection.into(), channel.into(), direction.into(), name.into()];
            ["connection", "channel", "direction", "method"].into_iter().zip(values)
        });
        let fields = [("time", timestamp(clock::on_wall(self.at)).into())]
            .into_iter()
            .chain(place)
            .chain(self.fields.iter().cloned());
        Value::Object(fields.map(|(key, value)| (key.to_owned(), value)).collect::<Map<_, _>>()).to_string()
    }

    /// Text that could pass for another field is quoted.
    fn as_text(&self) -> String {
        let is_word =
            |text: &str| !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "._-/:@".contains(c));
        let mut line = timestamp(clock::on_wall(self.at));
        if let Some((connection, channel, direction, name)) = self.place {
            line += &format!(" {connection}:{channel} {direction:8} {name}");
        }
        for (key, value) in &self.fields {
            line += &match value.as_str() {
                Some(word) if is_word(word) => format!(" {key}={word}"),
                _ => format!(" {key}={value}"),
            };
        }
        line
    }
}
