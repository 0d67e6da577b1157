//! What reading a login takes and gives, in either protocol.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::rules::Refusal;

/// RabbitMQ takes at most 8 KiB before a login, unless that is raised for large tokens.
pub const MAX_FRAME_BYTES: usize = 128 << 10;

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

impl From<io::Error> for Stopped {
    fn from(_: io::Error) -> Self {
        Self::Ended
    }
}

/// Reads until `frame` has `size` bytes, and no further. Memory is taken only as the bytes come.
pub async fn read_to_size(peer: &mut (impl AsyncRead + Unpin), frame: &mut Vec<u8>, size: usize) -> io::Result<()> {
    let missing = size.saturating_sub(frame.len());
    let count = peer.take(missing as u64).read_to_end(frame).await?;
    if count == missing { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// TLS may keep bytes back until a flush.
pub async fn send(peer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    peer.write_all(bytes).await?;
    peer.flush().await
}
