//! Who may use the console: whoever has its token, from its own page.

use std::net::IpAddr;

use hyper::http::uri::Authority;
use hyper::{HeaderMap, StatusCode, header};
use subtle::ConstantTimeEq;

use crate::actions::error::Result;

pub type Refusal = (StatusCode, &'static str);

pub struct Guard {
    token: String,
}

impl Guard {
    pub fn new() -> Result<Self> {
        secret().map(|token| Self { token })
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    /// Another site can make its own name lead to loopback, but cannot make a browser send loopback's. The port is
    /// free, since it may be forwarded.
    pub fn check_site(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        let is_loopback = |name: &str| {
            name == "localhost" || name.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        if !host.parse().is_ok_and(|host: Authority| is_loopback(host.host())) {
            return Err((StatusCode::FORBIDDEN, "the console answers only as localhost or 127.0.0.1; use its link"));
        }
        match headers.get(header::ORIGIN) {
            Some(origin) if *origin != format!("http://{host}") => {
                Err((StatusCode::FORBIDDEN, "another site may not use the console"))
            }
            _ => Ok(()),
        }
    }

    /// No cookie holds it, since a browser sends those to every port of a host.
    pub fn check_token(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let given = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        let is_right = given.is_some_and(|given| given.ct_eq(self.token.as_bytes()).into());
        is_right.then_some(()).ok_or((StatusCode::UNAUTHORIZED, "open the link that damper console printed"))
    }
}

pub fn secret() -> Result<String> {
    let half = || getrandom::u64().map_err(|error| format!("cannot get random bytes: {error}"));
    Ok(format!("{:016x}{:016x}", half()?, half()?))
}
