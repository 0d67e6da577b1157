//! Asks a running damper's admin port, for `damper ready` and `damper status`.

use std::error::Error;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use damper_host::net::http::exchange;
use hyper::{Request, StatusCode, header};
use tokio::net::TcpStream;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn get(admin: &str, path: &str) -> Result<(StatusCode, Bytes), String> {
    let address = dialable(admin);
    let cause = match tokio::time::timeout(ANSWER_TIMEOUT, ask(&address, path)).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer within {}", humantime::format_duration(ANSWER_TIMEOUT)),
    };
    Err(format!("cannot ask damper at {address}: {cause}; check that it runs, and name its admin port with --admin"))
}

pub fn is_not_damper(admin: &str) -> String {
    format!("what answers at {admin} is not damper's admin port; name that with --admin")
}

/// A listener on every address is also on loopback.
fn dialable(admin: &str) -> String {
    match admin.parse() {
        Ok(SocketAddr::V4(any)) if any.ip().is_unspecified() => format!("{}:{}", Ipv4Addr::LOCALHOST, any.port()),
        Ok(SocketAddr::V6(any)) if any.ip().is_unspecified() => format!("[{}]:{}", Ipv6Addr::LOCALHOST, any.port()),
        _ => admin.to_owned(),
    }
}

async fn ask(address: &str, path: &str) -> Result<(StatusCode, Bytes), Box<dyn Error + Send + Sync>> {
    let request = Request::get(path).header(header::HOST, address).body(String::new())?;
    exchange(TcpStream::connect(address).await?, request).await
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_wildcard_address_means_loopback() {
        let dialled = ["0.0.0.0:1", "[::]:2", "sidecar:3"].map(super::dialable);
        assert_eq!(dialled, ["127.0.0.1:1", "[::1]:2", "sidecar:3"]);
    }
}
