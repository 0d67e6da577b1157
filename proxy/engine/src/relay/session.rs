//! One session, between its client, its broker and its mover.

use std::io;
use std::task::Poll;

use damper_broker::amqp::login::Login;
use damper_policy::Time;

use crate::mover::request::{Reply, Request, SharedUserId};
use crate::session::Session;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Client,
    Broker,
}

pub trait SessionTransport {
    /// Lends what has come to `take`. An error says why the stream has ended.
    fn read(&mut self, peer: Peer, take: impl FnOnce(&[u8])) -> Poll<Result<(), String>>;
    /// Returns how much the socket took.
    fn write(&mut self, peer: Peer, bytes: &[u8]) -> io::Result<usize>;
    /// The client is neither read nor written after this. The connection to the broker may go on.
    fn close_client(&mut self);
    /// Finds the mover for a login that the broker has accepted. Called once, before any `send_to_mover`.
    fn attach_mover(&mut self, vhost: &str, login: &Login) -> SharedUserId;
    fn send_to_mover(&mut self, requests: Vec<Request>, vhost: &str, login: &Login);
}

/// Is shown what the app sends and receives, and can change none of it.
pub trait Trace {
    /// Comes before the session gets these bytes, while it still has the deliveries that they settle.
    fn came_from_app(&mut self, bytes: &[u8], session: &mut Session, now: Time);
    fn sent_to_app(&mut self, bytes: &[u8], now: Time);
    /// Comes after `sent_to_app`.
    fn label_deliveries(&mut self, session: &mut Session);
    /// The connection is over.
    fn end(self: Box<Self>);
}

pub struct SessionDriver {
    pub session: Session,
    pub trace: Option<Box<dyn Trace>>,
    has_client: bool,
    has_mover: bool,
}

impl SessionDriver {
    pub fn new(session: Session) -> Self {
        Self { session, trace: None, has_client: true, has_mover: false }
    }

    /// Returns whether to step again without waiting.
    #[inline]
    #[must_use]
    pub fn step(&mut self, io: &mut impl SessionTransport, replies: Vec<Reply>, shuts_down: bool, now: Time) -> bool {
        for reply in replies {
            self.session.on_reply(reply, now);
        }
        if now >= self.session.wake_at() {
            self.session.on_timer(now);
        }
        if shuts_down {
            self.session.shut_down(now);
        }
        let reads_client = self.session.reads_client();
        let reads_broker = self.session.reads_broker();
        let has_read_client = reads_client && self.has_client && self.read_client(io, now);
        let has_read_broker = reads_broker && self.read_broker(io, now);
        self.pass_requests(io);
        self.write(io, now);
        // A socket that was not read has not been asked to wake the caller.
        let resumes_client = !reads_client && self.session.reads_client();
        let resumes_broker = !reads_broker && self.session.reads_broker();
        has_read_client || has_read_broker || resumes_client || resumes_broker
    }

    #[inline]
    fn read_client(&mut self, io: &mut impl SessionTransport, now: Time) -> bool {
        let read = io.read(Peer::Client, |bytes| {
            if let Some(trace) = &mut self.trace {
                trace.came_from_app(bytes, &mut self.session, now);
            }
            self.session.on_client_bytes(bytes, now);
        });
        if let Poll::Ready(Err(_)) = read {
            self.session.on_client_lost(now);
        }
        read.is_ready()
    }

    #[inline]
    fn read_broker(&mut self, io: &mut impl SessionTransport, now: Time) -> bool {
        let read = io.read(Peer::Broker, |bytes| self.session.on_broker_bytes(bytes, now));
        if let Poll::Ready(Err(_)) = read {
            self.session.on_broker_lost(now);
        }
        read.is_ready()
    }

    #[inline]
    pub fn pass_requests(&mut self, io: &mut impl SessionTransport) {
        // At once, since the first delivery may need its signer. It dials only when it has work.
        if !self.has_mover
            && let Some((vhost, login)) = self.session.identity()
        {
            let signer = io.attach_mover(vhost, login);
            self.session.set_signer(signer);
            self.has_mover = true;
        }
        let requests = self.session.take_requests();
        if !requests.is_empty()
            && let Some((vhost, login)) = self.session.identity()
        {
            io.send_to_mover(requests, vhost, login);
        }
    }

    /// After a failed write the socket is still read to its end, which may hold a close or the last acks.
    #[inline]
    fn write(&mut self, io: &mut impl SessionTransport, now: Time) {
        let to_broker = io.write(Peer::Broker, self.session.for_broker()).unwrap_or(0);
        let for_client = self.session.for_client();
        let to_client = if self.has_client { io.write(Peer::Client, for_client).ok() } else { None };
        let taken = to_client.unwrap_or(for_client.len());
        if let (Some(trace), Some(1..)) = (&mut self.trace, to_client) {
            trace.sent_to_app(&for_client[..taken], now);
            trace.label_deliveries(&mut self.session);
        }
        self.session.sent(taken, to_broker, now);
        if self.has_client && to_client.is_none() {
            self.session.on_client_unreachable();
        }
        if self.has_client && self.session.is_done_with_client() && self.session.for_client().is_empty() {
            self.has_client = false;
            io.close_client();
        }
    }
}
