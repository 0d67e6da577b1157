//! How much more a queue can take. One that drops its head when full confirms every publish, so damper must count.

use amq_protocol::types::{AMQPValue, FieldTable};

use super::Client;
use crate::commands::Result;

pub struct Room {
    max_messages: u64,
    max_bytes: u64,
    ready: u64,
    /// The broker does not say how many bytes a queue holds, so all its messages are taken to be this large.
    largest_body: u64,
}

impl Room {
    /// `None` unless the queue's own arguments give it a limit that drops.
    pub fn of(client: &mut Client, queue: &str) -> Result<Option<Self>> {
        let arguments = client.arguments(queue, FieldTable::default())?.unwrap_or_default();
        let arguments = arguments.inner();
        let limit = |key| arguments.get(key).and_then(AMQPValue::as_long_long_int).map_or(u64::MAX, i64::unsigned_abs);
        let (max_messages, max_bytes) = (limit("x-max-length"), limit("x-max-length-bytes"));
        let overflow = arguments.get("x-overflow").and_then(AMQPValue::as_long_string);
        let refuses = overflow.is_some_and(|overflow| overflow.as_bytes().starts_with(b"reject-publish"));
        if refuses || max_messages.min(max_bytes) == u64::MAX {
            return Ok(None);
        }
        let mut room = Self { max_messages, max_bytes, ready: 0, largest_body: 1 };
        room.recount(client, queue).map(|()| Some(room))
    }

    pub fn recount(&mut self, client: &mut Client, queue: &str) -> Result {
        self.ready = client.depth(queue)?.unwrap_or_default().ready;
        Ok(())
    }

    /// Returns whether the message fits.
    pub fn take(&mut self, body_size: u64) -> bool {
        self.largest_body = self.largest_body.max(body_size);
        let fits = !self.is_full();
        self.ready += u64::from(fits);
        fits
    }

    pub fn is_full(&self) -> bool {
        self.ready >= self.max_messages.min(self.max_bytes / self.largest_body)
    }
}
