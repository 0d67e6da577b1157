//! The broker that `--url` names.

use std::sync::Arc;
use std::time::Instant;

use damper_broker::amqp::login::Login;
use damper_host::config::{Config, Upstream};
use damper_host::net::Dialer;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use url::Url;

use crate::actions::caller::Caller;
use crate::actions::error::Result;
use crate::actions::management::Management;

/// Its clones share what they learn of what does not answer.
#[derive(Clone)]
pub struct Broker {
    pub vhost: String,
    pub login: Login,
    pub address: Upstream,
    pub management: Management,
    /// The operator accepts that a limit, or a policy that cannot be ruled out, may delete messages.
    pub takes_risks: bool,
    /// Is told when the broker keeps an action waiting.
    pub caller: Option<Caller>,
    /// When a receipt last failed slowly, and why.
    pub stalled_receipt: Arc<Mutex<Option<(Instant, String)>>>,
    pub(super) dialer: Dialer,
}

impl Broker {
    /// An error never quotes the URL.
    pub fn new(url: &str, management: Option<&str>, config: &Config) -> Result<Self> {
        let (address, vhost, [user, password]) = parse(url.trim())
            .map_err(|problem| format!("--url: {problem} (percent-encode any / ? # @ or % in a password or vhost)"))?;
        let login = Login::plain(&user, &password);
        let management = Management::new(management, &address, &vhost, &login, config)?;
        let dialer = Dialer::only(&address, config)?;
        Ok(Self {
            vhost,
            login,
            address,
            management,
            takes_risks: false,
            caller: None,
            stalled_receipt: Arc::default(),
            dialer,
        })
    }
}

/// As in most clients, the login defaults to guest, and an empty path means the vhost `/`.
fn parse(url: &str) -> Result<(Upstream, String, [Vec<u8>; 2])> {
    let (address, _) = Upstream::parse(url)?;
    let url = Url::parse(url).map_err(|error| error.to_string())?;
    let decode = |part: &str| percent_decode_str(part).collect::<Vec<u8>>();
    let vhost = match url.path().strip_prefix('/').unwrap_or_default() {
        "" => "/".to_owned(),
        path => String::from_utf8(decode(path)).map_err(|_| "the vhost is not UTF-8")?,
    };
    let login = match (url.username(), url.password()) {
        ("", None) => ["guest"; 2].map(decode),
        (user, password) => [user, password.unwrap_or_default()].map(decode),
    };
    Ok((address, vhost, login))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_login_and_vhost_are_decoded() {
        let (_, vhost, login) = parse("amqps://o%70s:p%40ss@rabbit/a%2Fb?heartbeat=5").unwrap();
        assert_eq!((vhost.as_str(), login), ("a/b", ["ops", "p@ss"].map(Vec::from)));
    }

    #[test]
    fn the_default_vhost_has_many_spellings() {
        for url in ["amqp://rabbit", "amqp://rabbit/", "amqp://rabbit//", "amqp://rabbit/%2f"] {
            let (_, vhost, login) = parse(url).unwrap();
            assert_eq!((vhost.as_str(), &login[0][..]), ("/", &b"guest"[..]), "{url}");
        }
    }
}
