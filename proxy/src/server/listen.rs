//! The listeners, and the first line of the log, which names them.

use std::fs::File;
use std::rc::Rc;
use std::time::Duration;

use damper_host::config::Config;
use damper_policy::Mode;
use tokio::net::{TcpListener, TcpSocket, lookup_host};
use tokio::time::sleep;

use super::greeting;
use super::state::Server;

const ACCEPT_BACKLOG: u32 = 4096;
const AFTER_A_FAILED_ACCEPT: Duration = Duration::from_millis(20);

pub async fn bind(address: &str, setting: &str) -> Result<TcpListener, String> {
    let bound = async {
        let address = lookup_host(address).await?.next().ok_or(std::io::ErrorKind::AddrNotAvailable)?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(ACCEPT_BACKLOG)
    };
    bound.await.map_err(|error| format!("cannot listen on {address}: {error}; choose another address with --{setting}"))
}

/// The first line says whether this process takes part in retries, at any log level.
pub fn announce(config: &Config, listener: &TcpListener, admin: &TcpListener) {
    let address = |listener: &TcpListener| listener.local_addr().map(|address| address.to_string()).unwrap_or_default();
    let upstream = config.upstreams.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let text = match config.rules.defaults.retry.mode {
        _ if config.observe => "observe mode: damper changes no byte, declares nothing and sheds nothing",
        Mode::Auto => "active: damper retries and parks this broker's messages (--observe only looks)",
        Mode::Wait => "active, in wait mode: damper retries and parks this broker's messages (--observe only looks)",
        Mode::Hold => "active, in hold mode: damper retries and parks this broker's messages (--observe only looks)",
        Mode::Observe => "active, with retries only observed by default: rules and shedding still apply",
        Mode::Off => "active, with retries off by default: rules and shedding still apply",
    };
    let listen = address(listener);
    let admin = address(admin);
    let version = env!("CARGO_PKG_VERSION");
    match config.log.level {
        tracing::Level::ERROR => tracing::error!(listen, upstream, admin, version, "{text}"),
        tracing::Level::WARN => tracing::warn!(listen, upstream, admin, version, "{text}"),
        _ => tracing::info!(listen, upstream, admin, version, "{text}"),
    }
    config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
}

pub async fn accept(listener: TcpListener, server: Rc<Server>) {
    // Given up when descriptors run out, so that a client is turned away and not left to hang.
    let mut spare = File::open("/dev/null").ok();
    loop {
        match listener.accept().await {
            Ok((socket, _)) => greeting::begin(socket, &server),
            Err(error) => {
                drop(spare.take());
                if let Ok(Ok((socket, _))) = tokio::time::timeout(AFTER_A_FAILED_ACCEPT, listener.accept()).await {
                    greeting::turn_away(socket, "descriptors", &format!("{error}; raise `ulimit -n`"), &server);
                } else {
                    sleep(AFTER_A_FAILED_ACCEPT).await;
                }
                spare = File::open("/dev/null").ok();
            }
        }
    }
}
