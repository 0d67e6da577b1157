//! Credentials, and what a broker says of itself at a login.

use std::fmt;

use damper_codec::{Table, put};

/// A SASL mechanism with its response, as in `connection.start-ok`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Login {
    mechanism: Vec<u8>,
    response: Vec<u8>,
}

impl Login {
    pub fn new(mechanism: &[u8], response: &[u8]) -> Self {
        Self { mechanism: mechanism.to_vec(), response: response.to_vec() }
    }

    pub fn plain(user: &[u8], password: &[u8]) -> Self {
        Self::new(b"PLAIN", &[b"\0", user, b"\0", password].concat())
    }

    /// The user that the credentials name. Empty for a mechanism that names none, such as EXTERNAL.
    pub fn user(&self) -> &[u8] {
        self.named_user().unwrap_or_default()
    }

    /// The user as RabbitMQ reads it. `None` for a mechanism that names none, and for a malformed response.
    pub fn named_user(&self) -> Option<&[u8]> {
        match self.mechanism.as_slice() {
            b"PLAIN" => match self.response.split(|byte| *byte == 0).collect::<Vec<_>>()[..] {
                [_acting_as, user, _password] => Some(user),
                _ => None,
            },
            b"AMQPLAIN" => Table::parse(&self.response).ok()?.text("LOGIN"),
            _ => None,
        }
    }

    /// `None` for a mechanism that has none.
    pub fn password(&self) -> Option<&[u8]> {
        match self.mechanism.as_slice() {
            b"PLAIN" => self.response.splitn(3, |byte| *byte == 0).nth(2),
            b"AMQPLAIN" => Table::parse(&self.response).ok().and_then(|fields| fields.text("PASSWORD")),
            _ => None,
        }
    }

    /// The same login after `connection.update-secret`.
    #[must_use]
    pub fn with_secret(&self, secret: &[u8]) -> Self {
        match self.mechanism.as_slice() {
            b"PLAIN" | b"AMQPLAIN" => Self::plain(self.user(), secret),
            _ => self.clone(),
        }
    }

    pub(super) fn put_start_ok(&self, properties: Table<'_>, out: &mut Vec<u8>) {
        put::start_ok(out, properties, &self.mechanism, &self.response);
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Login(hidden)")
    }
}

/// The major and minor version in `connection.start`, or zeros.
pub fn broker_version(server_properties: Table<'_>) -> (u32, u32) {
    let version = String::from_utf8_lossy(server_properties.text("version").unwrap_or_default());
    let mut parts = version.split('.').map(|part| part.parse().unwrap_or(0));
    (parts.next().unwrap_or(0), parts.next().unwrap_or(0))
}
