//! A connection, with or without TLS.

use std::cell::RefCell;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsStream};

use super::tls;
use crate::config::Config;

/// Finds a peer that vanished, even with heartbeats off, and outlasts the idle timers of NATs and load balancers.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
const READ_BYTES: usize = 256 << 10;

thread_local! {
    /// Every connection reads here, so an idle one owns no buffer.
    static READ_BUFFER: RefCell<Box<[MaybeUninit<u8>]>> = RefCell::new(Box::new_uninit_slice(READ_BYTES));
}

/// With TLS, a write may leave bytes buffered: flush until ready before waiting for anything else.
#[derive(Debug)]
pub enum Stream {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

impl Stream {
    /// Reads what is there and lends it to `take`. An error says why the stream has ended.
    #[inline]
    pub fn read_now<T>(&mut self, cx: &mut Context<'_>, take: impl FnOnce(&[u8]) -> T) -> Poll<Result<T, String>> {
        READ_BUFFER.with_borrow_mut(|buffer| {
            let mut buffer = ReadBuf::uninit(buffer);
            Poll::Ready(match ready!(Pin::new(self).poll_read(cx, &mut buffer)) {
                Err(error) => Err(error.to_string()),
                Ok(()) if buffer.filled().is_empty() => Err("the peer closed the socket".to_owned()),
                Ok(()) => Ok(take(buffer.filled())),
            })
        })
    }

    /// Writes what the socket will take now.
    #[inline]
    pub fn write_now(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> io::Result<usize> {
        let mut written = 0;
        while written < bytes.len() {
            match Pin::new(&mut *self).poll_write(cx, &bytes[written..])? {
                Poll::Ready(0) => return Err(io::ErrorKind::WriteZero.into()),
                Poll::Ready(count) => written += count,
                Poll::Pending => break,
            }
        }
        // TLS may have kept some back.
        let _ = Pin::new(self).poll_flush(cx)?;
        Ok(written)
    }
}

macro_rules! delegate {
    ($stream:ident.$method:ident($($argument:expr),*)) => {
        match $stream.get_mut() {
            Stream::Plain(socket) => Pin::new(socket).$method($($argument),*),
            Stream::Tls(stream) => Pin::new(&mut **stream).$method($($argument),*),
        }
    };
}

impl AsyncRead for Stream {
    #[inline]
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        match delegate!(self.poll_read(cx, buffer)) {
            // Many peers skip TLS's close_notify. AMQP has its own framing and close, so that is a plain end.
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            outcome => outcome,
        }
    }
}

impl AsyncWrite for Stream {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        delegate!(self.poll_write(cx, bytes))
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        delegate!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        delegate!(self.poll_shutdown(cx))
    }
}

/// Turns an accepted socket into a `Stream`.
#[derive(Clone)]
pub struct Acceptor {
    tls: Option<TlsAcceptor>,
}

impl Acceptor {
    pub fn new(config: &Config) -> Result<Self, String> {
        Ok(Self { tls: tls::acceptor(&config.listen_tls)? })
    }

    /// A silent client keeps this waiting, so call it under the handshake's time limit.
    pub async fn accept(&self, socket: TcpStream) -> io::Result<Stream> {
        tune(&socket)?;
        let Some(tls) = &self.tls else { return Ok(Stream::Plain(socket)) };
        // Boxed, or every connection's task would be as large as a TLS handshake.
        Ok(Stream::Tls(Box::new(Box::pin(tls.accept(socket)).await?.into())))
    }
}

pub(super) fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    SockRef::from(socket).set_tcp_keepalive(&KEEPALIVE)
}
