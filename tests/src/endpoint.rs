//! Where a client connects, and as whom.

use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{Connection, ConnectionProperties};

use crate::block_on;

#[derive(Clone, PartialEq, Eq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
    pub vhost: String,
    pub user: String,
    pub password: String,
}

impl Endpoint {
    /// The broker in `TEST_AMQP_URL`.
    pub fn from_environment() -> Result<Self, &'static str> {
        let url = std::env::var("TEST_AMQP_URL").ok().filter(|url| !url.is_empty());
        let url =
            url.ok_or("this needs a RabbitMQ: use `tests/run`, which starts one, or name one in TEST_AMQP_URL")?;
        // The parser's own error would show the password.
        let uri = url.trim().parse::<AMQPUri>().ok().filter(|uri| uri.scheme == AMQPScheme::AMQP);
        let AMQPUri { authority, vhost, .. } =
            uri.ok_or("TEST_AMQP_URL must look like amqp://user:password@host:5672/vhost, without TLS")?;
        let user = authority.userinfo.username;
        let password = authority.userinfo.password;
        let vhost = if vhost.is_empty() { "/".to_owned() } else { vhost };
        Ok(Self { host: authority.host, port: authority.port, vhost, user, password })
    }

    /// The same login through another port on loopback: damper's, or a relay's.
    #[must_use]
    pub fn via(&self, port: u16) -> Self {
        Self { host: "127.0.0.1".to_owned(), port, ..self.clone() }
    }

    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// With the login and the vhost.
    pub fn url(&self) -> String {
        format!("amqp://{}@{}/{}", self.userinfo(), self.address(), escaped(&self.vhost))
    }

    /// What `--upstream` takes.
    pub fn upstream(&self) -> String {
        format!("amqp://{}", self.address())
    }

    pub fn connect(&self) -> lapin::Result<Connection> {
        block_on(Connection::connect(&self.url(), ConnectionProperties::default()))
    }

    fn userinfo(&self) -> String {
        format!("{}:{}", escaped(&self.user), escaped(&self.password))
    }
}

pub(crate) fn escaped(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, const { &percent_encoding::NON_ALPHANUMERIC.remove(b'-') }).to_string()
}
