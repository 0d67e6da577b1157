//! Reaching a broker, with failover.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use super::stream::{Stream, tune};
use super::tls;
use crate::config::{Config, Upstream};

/// With little queued in the kernel, progress in writing shows what the broker really takes.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 256 << 10;

/// Clones share what they learn.
#[derive(Clone)]
pub struct Dialer {
    upstreams: Arc<[Upstream]>,
    timeout: Duration,
    tls: Option<TlsConnector>,
    /// The upstream and address that last answered. They go first, so that a dead one does not delay every client.
    last_good: Arc<Mutex<Option<(usize, SocketAddr)>>>,
}

impl Dialer {
    pub fn new(config: &Config) -> Result<Self, String> {
        Self::among(&config.upstreams, config)
    }

    /// Dials only `upstream`, with the timeout and certificates of `config`.
    pub fn only(upstream: &Upstream, config: &Config) -> Result<Self, String> {
        Self::among(std::slice::from_ref(upstream), config)
    }

    fn among(upstreams: &[Upstream], config: &Config) -> Result<Self, String> {
        let tls = tls::connector(&config.upstream_tls, upstreams.iter().any(|upstream| upstream.tls))?;
        Ok(Self { upstreams: upstreams.into(), timeout: config.connect_timeout, tls, last_good: Arc::default() })
    }

    /// Tries `preferred`, then the last good upstream, then the rest in order. Returns the index of the one reached.
    pub async fn dial(&self, preferred: Option<usize>) -> Result<(Stream, usize), String> {
        self.dial_and_greet(preferred, &[]).await.map(|(stream, index, _)| (stream, index))
    }

    /// As `dial`, but an upstream counts only once it answers `greeting`, unless that is empty: a frozen node still
    /// accepts, and so does a balancer with nothing behind it. Also returns the first byte of the answer.
    pub async fn dial_and_greet(
        &self,
        preferred: Option<usize>,
        greeting: &[u8],
    ) -> Result<(Stream, usize, Option<u8>), String> {
        let (good_index, good_address) = self.last_good.lock().unzip();
        let mut order: Vec<_> = self.upstreams.iter().enumerate().collect();
        order.sort_by_key(|(index, _)| (Some(*index) != preferred, Some(*index) != good_index));
        let mut failures = Vec::new();
        for (index, upstream) in order {
            // Boxed, or every connection's task would be as large as a TLS handshake.
            if let Some((stream, address, answer)) =
                Box::pin(self.reach(upstream, greeting, good_address, &mut failures)).await
            {
                if Some(index) != preferred {
                    *self.last_good.lock() = Some((index, address));
                }
                if !failures.is_empty() {
                    tracing::debug!(%upstream, failures = failures.join("; "), "failed over");
                }
                return Ok((stream, index, answer));
            }
        }
        Err(format!("cannot reach the broker: {}", failures.join("; ")))
    }

    /// For a server that is no broker: the first upstream alone, and an error that does not name it.
    pub async fn open(&self) -> io::Result<Stream> {
        let upstream = self.upstreams.first().ok_or(io::ErrorKind::NotFound)?;
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for address in lookup_host((upstream.host.as_str(), upstream.port)).await? {
            outcome = self.connect(upstream, address).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn reach(
        &self,
        upstream: &Upstream,
        greeting: &[u8],
        first: Option<SocketAddr>,
        failures: &mut Vec<String>,
    ) -> Option<(Stream, SocketAddr, Option<u8>)> {
        let mut addresses: Vec<_> = match self.in_time(lookup_host((upstream.host.as_str(), upstream.port))).await {
            Ok(addresses) => addresses.collect(),
            Err(error) => {
                failures.push(format!("{upstream}: cannot resolve the name: {error}"));
                return None;
            }
        };
        addresses.sort_by_key(|address| Some(*address) != first);
        for address in addresses {
            match self.in_time(async { greet(self.connect(upstream, address).await?, greeting).await }).await {
                Ok((stream, answer)) => return Some((stream, address, answer)),
                Err(error) if upstream.host.parse() == Ok(address.ip()) => {
                    failures.push(format!("{upstream}: {error}"))
                }
                Err(error) => failures.push(format!("{upstream} at {address}: {error}")),
            }
        }
        None
    }

    async fn connect(&self, upstream: &Upstream, address: SocketAddr) -> io::Result<Stream> {
        let socket = TcpStream::connect(address).await?;
        tune(&socket)?;
        // Only a refinement, and some sandboxes lack it.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES);
        let Some(connector) = self.tls.as_ref().filter(|_| upstream.tls) else { return Ok(Stream::Plain(socket)) };
        let name = ServerName::try_from(upstream.host.clone()).map_err(io::Error::other)?;
        let stream = connector.connect(name, socket).await.map_err(tls::explain)?;
        Ok(Stream::Tls(Box::new(stream.into())))
    }

    async fn in_time<T>(&self, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        tokio::time::timeout(self.timeout, step).await.unwrap_or_else(|_| {
            let limit = humantime::format_duration(self.timeout);
            Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {limit} (connect_timeout)")))
        })
    }
}

async fn greet(mut stream: Stream, greeting: &[u8]) -> io::Result<(Stream, Option<u8>)> {
    if greeting.is_empty() {
        return Ok((stream, None));
    }
    stream.write_all(greeting).await?;
    stream.flush().await?;
    let answer = stream.read_u8().await;
    let answer =
        answer.map_err(|error| io::Error::new(error.kind(), format!("it hung up without an answer: {error}")))?;
    Ok((stream, Some(answer)))
}
