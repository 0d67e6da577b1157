//! Keeps a remote client from borrowing what the broker grants to damper itself.
//!
//! The broker sees damper's address and certificate, never the client's. So it would let a client on another host in as
//! `guest` if damper reaches it over loopback, and as the subject of damper's certificate with `EXTERNAL`. The guard
//! reads such a client's login before the broker gets it. A login that it cannot read is refused.

mod amqp_0_9_1;
mod amqp_1_0;
mod exchange;
mod rules;
#[cfg(test)]
mod tests;

use tokio::io::{AsyncRead, AsyncWrite};

use self::exchange::send;
pub use self::exchange::{Exchange, Stopped};
pub use self::rules::LoginGuard;

impl LoginGuard {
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
