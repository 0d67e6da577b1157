//! Where the management API is, and the login for it.

use std::fmt;
use std::path::PathBuf;

use damper_broker::amqp::login::Login;
use percent_encoding::percent_decode_str;
use url::Url;

use super::upstream::Upstream;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Management {
    pub url: ManagementUrl,
    /// In place of the login for AMQP.
    pub login: Option<Login>,
    /// Where the password in `login` was read, if from a file.
    pub password_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ManagementUrl {
    /// The broker's own host.
    #[default]
    Auto,
    Off,
    At(ApiAddress),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ApiAddress {
    pub server: Upstream,
    /// The broker's `management.path_prefix`, with no slash at its end.
    pub prefix: String,
    /// The one in the URL.
    pub login: Option<Login>,
}

impl ManagementUrl {
    /// An error never quotes the URL.
    pub fn parse(url: &str) -> Result<Self, String> {
        match url.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "off" => Ok(Self::Off),
            _ => ApiAddress::parse(url.trim()).map(Self::At).map_err(|problem| {
                format!("{problem}; write http://HOST:PORT, https://USER:PASSWORD@HOST:PORT, auto or off")
            }),
        }
    }

    pub fn address(&self, broker: &Upstream) -> Option<ApiAddress> {
        match self {
            Self::Auto => {
                let server = Upstream { port: if broker.tls { 15671 } else { 15672 }, ..broker.clone() };
                Some(ApiAddress { server, prefix: String::new(), login: None })
            }
            Self::Off => None,
            Self::At(address) => Some(address.clone()),
        }
    }
}

/// Without the login.
impl fmt::Display for ManagementUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Off => f.write_str("off"),
            Self::At(address) => address.fmt(f),
        }
    }
}

impl ApiAddress {
    fn parse(url: &str) -> Result<Self, String> {
        let url = Url::parse(url).map_err(|error| format!("the URL cannot be read ({error})"))?;
        let ("http" | "https", Some(host), Some(port)) = (url.scheme(), url.host_str(), url.port_or_known_default())
        else {
            return Err("the URL's scheme is not http or https".to_owned());
        };
        if url[url::Position::AfterPort..].contains('@') {
            return Err("the URL is ambiguous; percent-encode any / ? # @ or % in a password".to_owned());
        }
        let user = Vec::from_iter(percent_decode_str(url.username()));
        let password = Vec::from_iter(percent_decode_str(url.password().unwrap_or_default()));
        let path = url.path().trim_end_matches('/');
        Ok(Self {
            server: Upstream { host: host.trim_matches(['[', ']']).to_owned(), port, tls: url.scheme() == "https" },
            prefix: path.strip_suffix("/api").unwrap_or(path).to_owned(),
            login: (!user.is_empty() || !password.is_empty()).then(|| Login::plain(&user, &password)),
        })
    }

    pub fn authority(&self) -> String {
        let Upstream { host, port, .. } = &self.server;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }
}

impl fmt::Display for ApiAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", if self.server.tls { "https" } else { "http" }, self.authority(), self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_as_private_as_the_brokers_url() {
        let beside = |url| ManagementUrl::Auto.address(&Upstream::parse(url).unwrap().0).unwrap().to_string();
        assert_eq!(["amqp://rabbit:1", "amqps://[::1]"].map(beside), ["http://rabbit:15672", "https://[::1]:15671"]);
    }

    #[test]
    fn a_url_may_have_a_prefix_and_a_login_of_its_own() {
        let address = ApiAddress::parse("https://ops:p%40ss@rabbit/mq/api/").unwrap();
        assert_eq!(address.to_string(), "https://rabbit:443/mq");
        assert_eq!(address.login, Some(Login::plain(b"ops", b"p@ss")));
        assert_eq!(ApiAddress::parse("http://rabbit:1").unwrap().login, None);
    }
}
