//! A client that sends exactly the frames that a test asks for, and nothing of its own accord.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use damper_codec::{
    Assembler, Frame, Header, Kind, Message, Method, Outcome, PROTOCOL_HEADER, Settle, TableBuilder, put,
};

use crate::{Args, Endpoint, Incoming, PATIENCE};

const FRAME_MAX: u32 = 131_072;

/// Dropping it closes the socket without a goodbye.
pub struct Raw {
    pub socket: TcpStream,
    /// The channel that the methods below send on.
    pub channel: u16,
    /// How many it has read.
    pub heartbeats: usize,
    input: Vec<u8>,
    inbox: VecDeque<Incoming>,
    content: std::collections::HashMap<u16, Assembler>,
    ended: bool,
}

impl Raw {
    /// Logs in without heartbeats, advertises the usual capabilities, and opens channel 1.
    pub fn connect(endpoint: &Endpoint) -> Self {
        Self::connect_with(
            endpoint,
            0,
            &["authentication_failure_close", "connection.blocked", "consumer_cancel_notify"],
        )
    }

    pub fn connect_with(endpoint: &Endpoint, heartbeat_seconds: u16, capabilities: &[&str]) -> Self {
        let mut raw = Self::dial(endpoint);
        let tune = raw.log_in(endpoint, capabilities);
        assert!(matches!(tune.method(), Method::Tune(_)), "{tune:?}");
        let opened = raw.open_vhost(&endpoint.vhost, heartbeat_seconds);
        assert_eq!(opened.method(), Method::OpenOk, "{opened:?}");
        raw.open_channel(1);
        raw
    }

    /// Only the socket.
    pub fn dial(endpoint: &Endpoint) -> Self {
        Self::over(TcpStream::connect(endpoint.address()).unwrap())
    }

    /// Also for playing a broker, once the protocol header has been read.
    pub fn over(socket: TcpStream) -> Self {
        socket.set_nodelay(true).and_then(|()| socket.set_write_timeout(Some(PATIENCE))).unwrap();
        let (input, inbox, content) = <_>::default();
        Self { socket, channel: 0, heartbeats: 0, input, inbox, content, ended: false }
    }

    /// The handshake up to `start-ok`. Returns its answer.
    pub fn log_in(&mut self, login: &Endpoint, capabilities: &[&str]) -> Incoming {
        self.send_bytes(PROTOCOL_HEADER);
        let start = self.receive();
        assert!(matches!(start.method(), Method::Start { .. }), "{start:?}");
        let (mut flags, mut properties) = <(TableBuilder, TableBuilder)>::default();
        capabilities.iter().for_each(|name| _ = flags.flag(name, true));
        properties.text("connection_name", "raw").nested("capabilities", flags.table());
        let response = format!("\0{}\0{}", login.user, login.password);
        self.call(Args::method(10, 11).long(properties.table().bytes()).short("PLAIN").long(response).short("en_US"))
    }

    /// The rest of the handshake. Returns the answer to `connection.open`.
    pub fn open_vhost(&mut self, vhost: &str, heartbeat_seconds: u16) -> Incoming {
        self.send(Args::method(10, 31).u16(2047).u32(FRAME_MAX).u16(heartbeat_seconds));
        self.call(Args::method(10, 40).short(vhost).short("").u8(0))
    }

    /// Opens it, and sends on it from now on.
    #[track_caller]
    pub fn open_channel(&mut self, channel: u16) {
        self.channel = channel;
        self.expect(Args::method(20, 10).short(""));
    }

    #[track_caller]
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    pub fn send(&mut self, method: Args) {
        self.send_bytes(&method.frame(self.channel));
    }

    /// Sends a method and returns its answer or a close. Deliveries, confirms and notices stay for `receive`.
    #[track_caller]
    pub fn call(&mut self, method: Args) -> Incoming {
        self.send(method);
        self.receive_where(|incoming| match incoming.method() {
            Method::Delivery(delivery) => matches!(delivery.via, damper_codec::Via::Get { .. }),
            Method::Settle(_) | Method::Return { .. } | Method::Cancel { .. } => false,
            other => !matches!(other, Method::Blocked { .. } | Method::Unblocked),
        })
    }

    /// A `call` that must not be answered with a close.
    #[track_caller]
    pub fn expect(&mut self, method: Args) -> Incoming {
        let answer = self.call(method);
        assert_eq!(answer.close(), None);
        answer
    }

    /// Also a round trip, which shows that the broker accepted all that came before it on this channel.
    #[track_caller]
    pub fn qos(&mut self, prefetch: u16) {
        self.expect(Args::method(60, 10).u32(0).u16(prefetch).u8(0));
    }

    /// The consumer's tag is the queue's name.
    #[track_caller]
    pub fn consume(&mut self, queue: &str) {
        self.expect(Args::consume(queue, queue, false));
    }

    #[track_caller]
    pub fn get(&mut self, queue: &str) -> Option<Incoming> {
        Some(self.expect(Args::method(60, 70).u16(0).short(queue).u8(0))).filter(|got| got.method() != Method::GetEmpty)
    }

    #[track_caller]
    pub fn confirm_select(&mut self) {
        self.expect(Args::method(85, 10).u8(0));
    }

    /// `basic.ack` or `basic.nack`.
    pub fn settle(&mut self, tag: u64, multiple: bool, outcome: Outcome) {
        let mut out = Vec::new();
        put::settle(&mut out, self.channel, Settle { tag, multiple, outcome });
        self.send_bytes(&out);
    }

    pub fn ack(&mut self, tag: u64) {
        self.settle(tag, false, Outcome::Ack);
    }

    pub fn requeue(&mut self, tag: u64) {
        self.settle(tag, false, Outcome::Requeue);
    }

    /// To a queue, with no properties.
    pub fn publish(&mut self, queue: &str, body: impl AsRef<[u8]>) {
        let publish =
            put::Publish { exchange: b"", routing_key: queue.as_bytes(), mandatory: false, header: Header::default() };
        self.publish_with(publish, body.as_ref());
    }

    /// Sets the header's body size.
    pub fn publish_with(&mut self, mut publish: put::Publish<'_>, body: &[u8]) {
        publish.header.body_size = body.len() as u64;
        let mut out = Vec::new();
        put::publish(&mut out, self.channel, &publish, [body], FRAME_MAX as usize);
        self.send_bytes(&out);
    }

    #[track_caller]
    pub fn close_channel(&mut self) {
        self.expect(Args::method(20, 40).u16(200).short("done").u32(0));
    }

    #[track_caller]
    pub fn close(mut self) {
        self.channel = 0;
        self.expect(Args::method(10, 50).u16(200).short("done").u32(0));
    }

    #[track_caller]
    pub fn receive(&mut self) -> Incoming {
        self.receive_where(|_| true)
    }

    /// The next method, which must be a delivery.
    #[track_caller]
    pub fn delivery(&mut self) -> Incoming {
        let incoming = self.receive();
        assert!(matches!(incoming.method(), Method::Delivery(_)), "expected a delivery, got {incoming:?}");
        incoming
    }

    /// The first method that is `wanted`. The others stay.
    #[track_caller]
    pub fn receive_where(&mut self, wanted: impl Fn(&Incoming) -> bool) -> Incoming {
        let Some(incoming) = self.take(PATIENCE, wanted) else {
            panic!("{}; unread: {:?}", if self.ended { "the peer closed the socket" } else { "no answer" }, self.inbox);
        };
        incoming
    }

    pub fn try_receive(&mut self, limit: Duration) -> Option<Incoming> {
        self.take(limit, |_| true)
    }

    /// Waits for the peer to close the socket, and returns all that was unread.
    #[track_caller]
    pub fn until_end(&mut self) -> Vec<Incoming> {
        self.take(PATIENCE, |_| false);
        assert!(self.ended, "the socket stayed open; unread: {:?}", self.inbox);
        self.inbox.drain(..).collect()
    }

    fn take(&mut self, limit: Duration, wanted: impl Fn(&Incoming) -> bool) -> Option<Incoming> {
        let deadline = Instant::now() + limit;
        loop {
            if let Some(index) = self.inbox.iter().position(&wanted) {
                return self.inbox.remove(index);
            }
            let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero() && !self.ended)?;
            self.read(left);
        }
    }

    fn read(&mut self, limit: Duration) {
        let mut buffer = [0; 64 << 10];
        match self.socket.set_read_timeout(Some(limit)).and_then(|()| self.socket.read(&mut buffer)) {
            Ok(size @ 1..) => self.input.extend(&buffer[..size]),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => self.ended = true,
        }
        let mut input = std::mem::take(&mut self.input);
        let mut taken = 0;
        while let Some(frame) = Frame::parse(&input[taken..], usize::MAX).expect("the peer sent a bad frame") {
            taken += frame.bytes.len();
            self.accept(frame);
        }
        input.drain(..taken);
        self.input = input;
    }

    fn accept(&mut self, frame: Frame<'_>) {
        let channel = frame.channel;
        let content = self.content.entry(frame.channel).or_default();
        let has_content = || {
            matches!(
                Method::parse(frame.payload),
                Ok(Method::Delivery(_) | Method::Return { .. } | Method::Publish { .. })
            )
        };
        if frame.kind == Kind::Heartbeat {
            self.heartbeats += 1;
        } else if matches!(content, Assembler::Idle) && frame.kind == Kind::Method && !has_content() {
            self.inbox.push_back(Incoming { channel, payload: frame.payload.to_vec(), message: Message::default() });
        } else if let Some(message) = content.push(frame).expect("the peer broke into a message's frames") {
            let payload = Frame::all(message.frames()).next().unwrap().payload.to_vec();
            self.inbox.push_back(Incoming { channel, payload, message });
        }
    }
}
