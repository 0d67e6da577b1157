//! What a client says of itself in the handshake, and the habits of its library.

use damper_codec::Table;

const MAX_NAME_BYTES: usize = 128;

#[derive(Default)]
pub struct Client {
    pub connection_name: String,
    /// It stops sending when told that the connection is blocked, so it would hang where damper could refuse.
    pub hangs_when_blocked: bool,
    /// It drops the whole connection if `channel.open` is answered with a close.
    pub needs_open_ok: bool,
}

impl Client {
    pub fn from_properties(properties: Table<'_>) -> Self {
        let name = properties.text("connection_name").unwrap_or_default();
        let product = properties.text("product").unwrap_or_default();
        Self {
            connection_name: String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).into_owned(),
            hangs_when_blocked: matches!(product, b"aiormq" | b"lapin" | b"rabbitmq-client"),
            needs_open_ok: matches!(product, b"amqplib" | b"lapin"),
        }
    }
}
