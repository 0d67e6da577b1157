//! A connection with one open channel.

use damper_codec::{Deframer, Frame, Kind, Method, PROTOCOL_HEADER, Table, put};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::hop::Upstream;
use crate::wire::{self, FRAME_MAX, put_method};

pub const CHANNEL: u16 = 1;

pub trait Socket: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Socket for T {}

pub struct Client {
    pub socket: Box<dyn Socket>,
    pub frames: Deframer,
}

impl Client {
    pub async fn open(to: &Upstream) -> Self {
        let tcp = TcpStream::connect(("127.0.0.1", to.port)).await.expect("could not connect");
        tcp.set_nodelay(true).unwrap();
        let socket: Box<dyn Socket> = match &to.tls {
            Some(tls) => Box::new(tls.connect(tcp).await),
            None => Box::new(tcp),
        };
        let mut client = Self { socket, frames: Deframer::default() };
        client.call(|out| out.extend(PROTOCOL_HEADER)).await;
        client.call(|out| put::start_ok(out, Table::default(), b"PLAIN", b"\0guest\0guest")).await;
        let open = |out: &mut Vec<u8>| {
            put_method!(out, 0, Connection(connection::TuneOk { channel_max: CHANNEL, frame_max: FRAME_MAX }));
            put_method!(out, 0, Connection(connection::Open { virtual_host: put::short_string(&to.vhost) }));
        };
        client.call(open).await;
        client.call(|out| put_method!(out, CHANNEL, Channel(channel::Open {}))).await;
        client
    }

    /// Sends what `write` makes, and waits for one method in answer.
    pub async fn call(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let mut out = Vec::new();
        let mut is_answered = false;
        write(&mut out);
        send(&mut self.socket, &out).await;
        while !is_answered {
            let take = |frame: Frame<'_>| is_answered |= method_in(frame).is_some();
            assert!(wire::read(&mut self.socket, &mut self.frames, take).await, "a connection ended during a call");
        }
    }
}

pub async fn send(socket: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) {
    socket.write_all(bytes).await.expect("a connection ended");
    socket.flush().await.expect("a connection ended");
}

/// A close ends the benchmark, since the figures would be of something else.
pub fn method_in(frame: Frame<'_>) -> Option<Method<'_>> {
    let method = (frame.kind == Kind::Method).then(|| Method::parse(frame.payload).unwrap())?;
    if let Method::ChannelClose(close) | Method::ConnectionClose(close) = method {
        panic!("closed with {} {}", close.code, String::from_utf8_lossy(close.text));
    }
    Some(method)
}
