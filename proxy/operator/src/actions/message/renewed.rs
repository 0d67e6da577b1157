//! Reads a message that a look of an earlier release replaced by a copy, so that the commands still show the original.
//!
//! What such a copy could not keep is in one header. Nothing writes that header any more.

use damper_broker::stored::{USER_ID, is_transient};
use damper_codec::{Header, Message, Property, Table, TableBuilder};

const HEADER: &str = "x-damper-renewed";
const EXCHANGE: &str = "exchange";
const USER: &str = "user-id";
/// `x-damper-user-id` was not on the original.
const ADDED_USER: &str = "added-user-id";

/// The exchange that the original came through.
pub fn exchange(message: &Message) -> &[u8] {
    record(&message.header()).text(EXCHANGE).unwrap_or(message.delivery().exchange)
}

/// The original's properties.
pub fn properties<'a>(header: Header<'a>) -> Header<'a> {
    let user = header.get(Property::UserId).or(record(&header).text(USER).filter(|user| user.len() <= u8::MAX.into()));
    header.with(Property::UserId, user)
}

/// The original's headers, without those that only tell of its stay in a queue.
pub fn headers(header: &Header<'_>) -> TableBuilder {
    let added_user = record(header).get(ADDED_USER).is_some();
    let is_added = |key: &[u8]| key == HEADER.as_bytes() || (added_user && key == USER_ID.as_bytes());
    TableBuilder::keeping(header.headers(), |key| !is_transient(key) && !is_added(key))
}

fn record<'a>(header: &Header<'a>) -> Table<'a> {
    header.headers().get(HEADER).and_then(|value| value.table()).unwrap_or_default()
}
