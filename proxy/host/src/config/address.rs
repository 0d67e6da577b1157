//! `HOST:PORT` texts, compared without asking DNS.

use std::net::{IpAddr, SocketAddr};

#[derive(Clone, Copy)]
pub struct Address<'a> {
    pub host: &'a str,
    pub port: u16,
}

pub fn check(text: &str) -> Result<(), &'static str> {
    Address::parse(text).map(drop).ok_or("HOST:PORT, such as \"127.0.0.1:5673\", \"0.0.0.0:5673\" or \"[::1]:5673\"")
}

impl<'a> Address<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        // Digits and dots alone are a mistyped IP address, not a name.
        let is_name = host.contains(|c: char| c.is_ascii_alphabetic())
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        let address = Self { host: host.trim_matches(['[', ']']), port: port.parse().ok()? };
        (is_name || text.parse::<SocketAddr>().is_ok()).then_some(address)
    }

    fn is_loopback(self) -> bool {
        self.is_localhost() || self.ip().is_some_and(|ip| ip.is_loopback())
    }

    /// Whether a listener here is sure to get what is sent to `other`. Port 0 is a new port each time.
    pub fn covers(self, other: Self) -> bool {
        let same_host = match (self.ip(), other.ip()) {
            (Some(own), Some(ip)) if own.is_unspecified() => other.is_local() && (own.is_ipv6() || ip.is_ipv4()),
            (Some(own), Some(ip)) => own == ip,
            _ if self.is_localhost() || other.is_localhost() => self.is_local() && other.is_local(),
            _ => self.host.eq_ignore_ascii_case(other.host),
        };
        same_host && self.port == other.port && self.port != 0
    }

    fn is_local(self) -> bool {
        self.is_loopback() || self.ip().is_some_and(|ip| ip.is_unspecified())
    }

    fn is_localhost(self) -> bool {
        self.host.eq_ignore_ascii_case("localhost")
    }

    fn ip(self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}
