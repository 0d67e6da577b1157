//! Which logins a remote client may use.

use std::net::IpAddr;

use damper_broker::amqp::login::Login;
use damper_host::config::ExternalFor;

/// The broker's default `loopback_users`. AMQP does not show that setting.
const GUEST: &[u8] = b"guest";
const EXTERNAL: &[u8] = b"EXTERNAL";
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoginGuard {
    pub(super) refuses_guest: bool,
    refuses_external: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Guest,
    Anonymous,
    External,
    Unreadable,
}

impl LoginGuard {
    /// `None` for a client that may log in as it likes. `seen_by_broker` is damper's end of its connection to the broker.
    pub fn for_client(client: IpAddr, seen_by_broker: IpAddr, external_for: ExternalFor) -> Option<Self> {
        let is_loopback = |address: IpAddr| address.to_canonical().is_loopback();
        if is_loopback(client) {
            return None;
        }
        let refuses_guest = is_loopback(seen_by_broker);
        let refuses_external = external_for == ExternalFor::Loopback;
        (refuses_guest || refuses_external).then_some(Self { refuses_guest, refuses_external })
    }

    pub(super) fn offers(self, mechanism: &[u8]) -> bool {
        !(self.refuses_external && mechanism == EXTERNAL)
    }

    pub(super) fn judge(self, mechanism: &[u8], response: &[u8]) -> Result<(), Refusal> {
        if !self.offers(mechanism) {
            return Err(Refusal::External);
        }
        if !self.refuses_guest {
            return Ok(());
        }
        let login = Login::new(mechanism, response);
        let user = match mechanism {
            b"PLAIN" | b"AMQPLAIN" => login.named_user().ok_or(Refusal::Unreadable)?,
            // The password follows in a second step.
            b"RABBIT-CR-DEMO" => response,
            b"ANONYMOUS" => return Err(Refusal::Anonymous),
            _ => return Ok(()),
        };
        if user == GUEST { Err(Refusal::Guest) } else { Ok(()) }
    }
}

impl Refusal {
    pub fn text(self) -> &'static str {
        match self {
            Self::Guest => {
                "user 'guest' can only connect via localhost, and this client is on another host; \
                 log in as another user"
            }
            Self::Anonymous => {
                "an anonymous login is user 'guest', who can only connect via localhost, and this client is on \
                 another host; log in with the name and password of another user"
            }
            Self::External => {
                "EXTERNAL would log this client in with damper's certificate, and it is on another host; \
                 log in with a password, or set upstream_tls.external_for = \"everyone\""
            }
            Self::Unreadable => {
                "this client is on another host, and its login is malformed; log in with PLAIN, a name and a password"
            }
        }
    }
}
