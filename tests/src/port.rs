//! Loopback ports that no parallel test can take.

use std::net::{Ipv4Addr, UdpSocket};
use std::ops::Range;

use tokio::net::TcpSocket;

/// Below the ephemeral ports, so that no outgoing connection takes one while its server is down.
const RANGE: Range<u16> = 20_000..25_000;

/// A free TCP port, reserved until this is dropped.
#[derive(Debug)]
pub struct Port {
    pub number: u16,
    /// The UDP port of the same number is a lock that other test processes see, and that leaves TCP free.
    _claim: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        RANGE.into_iter().find_map(|_| Self::claim(fastrand::u16(RANGE)).ok()).expect("no free port on loopback")
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.number)
    }

    fn claim(number: u16) -> std::io::Result<Self> {
        let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number))?;
        // The probe never listens: a child that is being spawned would keep a listener alive for a moment.
        let probe = TcpSocket::new_v4()?;
        probe.set_reuseaddr(true)?;
        probe.bind((Ipv4Addr::LOCALHOST, number).into())?;
        Ok(Self { number, _claim: claim })
    }
}
