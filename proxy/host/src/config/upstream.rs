//! A broker's address.

use std::fmt;

use url::Url;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upstream {
    /// A name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
    pub tls: bool,
}

impl Default for Upstream {
    fn default() -> Self {
        Self { host: "127.0.0.1".to_owned(), port: 5672, tls: false }
    }
}

impl Upstream {
    /// Also says whether the URL held more than an address: credentials, a vhost or options.
    /// An error never quotes the URL, since any part of a malformed one may be a password.
    pub fn parse(url: &str) -> Result<(Self, bool), String> {
        let refuse = |problem: &str| format!("{problem}; write amqp://HOST:PORT or amqps://HOST:PORT");
        if !url.contains("://") {
            return Err(refuse("the URL has no scheme"));
        }
        let url = Url::parse(url).map_err(|error| refuse(&format!("the URL cannot be read ({error})")))?;
        let (tls, usual_port) = match url.scheme() {
            "amqp" => (false, 5672),
            "amqps" => (true, 5671),
            _ => return Err(refuse("the URL's scheme is not amqp or amqps")),
        };
        let after_address = &url[url::Position::AfterPort..];
        if after_address.contains('@') {
            return Err(refuse("the URL is ambiguous, with an @ after a /, ? or #"));
        }
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_ascii_lowercase();
        if host.is_empty() || !host.chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c)) {
            return Err(refuse("the URL does not name one host"));
        }
        let port = url.port().unwrap_or(usual_port);
        if port == 0 {
            return Err(refuse("port 0 cannot be dialled"));
        }
        let has_more = !url.username().is_empty() || url.password().is_some() || !matches!(after_address, "" | "/");
        Ok((Self { host, port, tls }, has_more))
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, tls } = self;
        let scheme = if *tls { "amqps" } else { "amqp" };
        if host.contains(':') { write!(f, "{scheme}://[{host}]:{port}") } else { write!(f, "{scheme}://{host}:{port}") }
    }
}
