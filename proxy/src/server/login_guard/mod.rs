//! Keeps a remote client from borrowing what the broker grants to damper itself.
//!
//! The broker sees damper's address and certificate, never the client's. So it would let a client on another host in as
//! `guest` if damper reaches it over loopback, and as the subject of damper's certificate with `EXTERNAL`. The guard
//! reads such a client's login before the broker gets it. A login that it cannot read is refused.

mod amqp_0_9_1;
mod amqp_1_0;
#[cfg(test)]
mod tests;

use std::io;
use std::net::IpAddr;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::amqp::login::Login;
use crate::config::ExternalFor;

/// The broker's default `loopback_users`. AMQP does not show that setting.
const GUEST: &[u8] = b"guest";
const EXTERNAL: &[u8] = b"EXTERNAL";
/// RabbitMQ takes at most 8 KiB before a login, unless that is raised for large tokens.
const MAX_FRAME_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoginGuard {
    refuses_guest: bool,
    refuses_external: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Guest,
    Anonymous,
    External,
    Unreadable,
}

/// Why a connection ends before the broker has its login.
#[derive(Debug, PartialEq, Eq)]
pub enum Stopped {
    Refused(Refusal),
    /// A peer has gone, or the broker has turned the client away itself.
    Ended,
}

/// What has been read while a login was checked.
pub struct Exchange {
    /// The client has been sent this.
    pub offer: Vec<u8>,
    /// The broker has yet to be sent this.
    pub login: Vec<u8>,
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

    /// Passes on the broker's offer of mechanisms, and reads the client's choice. `header` is the client's protocol
    /// header, which the broker has been sent. A client that is refused has been told so.
    pub async fn check_login(
        self,
        header: &[u8; 8],
        client: &mut (impl AsyncRead + AsyncWrite + Unpin),
        from_broker: &mut (impl AsyncRead + Unpin),
    ) -> Result<Exchange, Stopped> {
        if amqp_1_0::is_header(header) {
            amqp_1_0::check_login(self, header, client, from_broker).await
        } else {
            amqp_0_9_1::check_login(self, client, from_broker).await
        }
    }

    fn offers(self, mechanism: &[u8]) -> bool {
        !(self.refuses_external && mechanism == EXTERNAL)
    }

    fn judge(self, mechanism: &[u8], response: &[u8]) -> Result<(), Refusal> {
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

impl Exchange {
    /// For a connection that is relayed untouched: passes the login on, and what else belongs to it.
    pub async fn pass_login(
        self,
        header: &[u8; 8],
        from_client: &mut (impl AsyncRead + Unpin),
        to_broker: &mut (impl AsyncWrite + Unpin),
    ) -> Result<(), Stopped> {
        send(to_broker, &self.login).await?;
        if header == amqp_1_0::SASL_HEADER {
            amqp_1_0::follow_login(from_client, to_broker).await?;
        }
        Ok(())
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

impl From<io::Error> for Stopped {
    fn from(_: io::Error) -> Self {
        Self::Ended
    }
}

/// Reads until `frame` has `size` bytes, and no further. Memory is taken only as the bytes come.
async fn read_to_size(peer: &mut (impl AsyncRead + Unpin), frame: &mut Vec<u8>, size: usize) -> io::Result<()> {
    let missing = size.saturating_sub(frame.len());
    let count = peer.take(missing as u64).read_to_end(frame).await?;
    if count == missing { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// TLS may keep bytes back until a flush.
async fn send(peer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    peer.write_all(bytes).await?;
    peer.flush().await
}
