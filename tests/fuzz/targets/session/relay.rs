//! One session, between a scripted client and a scripted broker.

use std::io;
use std::rc::Rc;
use std::task::Poll;

use arbitrary::Arbitrary;
use damper_broker::amqp::login::Login;
use damper_engine::mover::Mover;
use damper_engine::mover::request::{Reply, Request, SharedUserId};
use damper_engine::relay::{Peer, SessionDriver, SessionTransport};
use damper_engine::session::Session;
use damper_engine::shared::Shared;
use damper_policy::Time;

use crate::broker::Broker;
use crate::client::Client;
use crate::settings::Settings;

#[derive(Arbitrary, Debug)]
pub enum Act {
    LoseClient,
    LoseBroker,
    ShutDown,
    DelayReplies(bool),
}

pub struct Relay {
    pub peers: Peers,
    pub replies: Vec<Reply>,
    driver: SessionDriver,
    delays_replies: bool,
    shuts_down: bool,
}

pub struct Peers {
    pub id: u64,
    pub client: Client,
    pub broker: Broker,
    /// By `Peer`.
    is_gone: [bool; 2],
    is_open: bool,
    attended: i64,
}

impl Relay {
    pub fn new(shared: &Rc<Shared>, id: u64, settings: &Settings, now: Time) -> Self {
        let client = Client::new(settings);
        let broker = Broker::new(0);
        let peers = Peers { id, client, broker, is_gone: [false; 2], is_open: false, attended: 0 };
        let driver = SessionDriver::new(Session::new(shared.clone(), 0, id, now));
        Self { peers, replies: Vec::new(), driver, delays_replies: false, shuts_down: false }
    }

    pub fn is_finished(&self) -> bool {
        self.driver.session.is_finished()
    }

    pub fn act(&mut self, act: Act) {
        match act {
            Act::LoseClient => self.peers.is_gone[Peer::Client as usize] = true,
            Act::LoseBroker => self.peers.is_gone[Peer::Broker as usize] = true,
            Act::ShutDown => self.shuts_down = true,
            Act::DelayReplies(delays) => self.delays_replies = delays,
        }
    }

    /// Whether anything happened.
    pub fn poll(&mut self, mover: &mut Mover, now: Time) -> bool {
        let mut io = Transport { peers: &mut self.peers, mover, now, has_written: false };
        let mut steps = 0;
        let mut has_more = false;
        while !self.driver.session.is_finished() && (steps == 0 || now > self.driver.session.wake_at()) {
            let replies = if self.delays_replies { Vec::new() } else { std::mem::take(&mut self.replies) };
            has_more |= self.driver.step(&mut io, replies, self.shuts_down, now);
            steps += 1;
            assert!(steps < 100, "the session keeps asking to be woken in the past");
        }
        has_more || io.has_written
    }

    pub fn end(mut self, mover: &mut Mover, now: Time) {
        if !self.is_finished() {
            self.driver.session.on_broker_lost(now);
            self.driver.pass_requests(&mut Transport { peers: &mut self.peers, mover, now, has_written: false });
        }
        assert!(self.is_finished(), "the session has outlived its broker");
        assert_eq!(self.peers.attended, 0, "queues are still attended");
    }
}

struct Transport<'a> {
    peers: &'a mut Peers,
    mover: &'a mut Mover,
    now: Time,
    has_written: bool,
}

impl SessionTransport for Transport<'_> {
    fn read(&mut self, peer: Peer, take: impl FnOnce(&[u8])) -> Poll<Result<(), String>> {
        let Peers { client, broker, is_gone, .. } = self.peers;
        match if peer == Peer::Client { client.pipe.read() } else { broker.pipe.read() } {
            Some(bytes) => take(&bytes),
            None if is_gone[peer as usize] => return Poll::Ready(Err("the peer closed the socket".to_owned())),
            None => return Poll::Pending,
        }
        Poll::Ready(Ok(()))
    }

    fn write(&mut self, peer: Peer, bytes: &[u8]) -> io::Result<usize> {
        let Peers { client, broker, is_gone, is_open, .. } = self.peers;
        if peer == Peer::Client && is_gone[peer as usize] && !bytes.is_empty() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let is_orderly = !client.pipe.is_wild && !broker.pipe.is_wild && *is_open;
        let pipe = if peer == Peer::Client { &mut client.pipe } else { &mut broker.pipe };
        let (count, frames) = pipe.write(bytes, is_orderly);
        if peer == Peer::Client {
            client.hear(&frames)
        } else {
            broker.hear(&frames)
        };
        self.has_written |= count > 0;
        Ok(count)
    }

    fn close_client(&mut self) {}

    fn attach_mover(&mut self, _: &str, _: &Login) -> SharedUserId {
        self.peers.is_open = true;
        self.mover.signer()
    }

    fn send_to_mover(&mut self, requests: Vec<Request>, _: &str, _: &Login) {
        for request in requests {
            match request {
                Request::ConsumerBegan(_) => self.peers.attended += 1,
                Request::ConsumerEnded(_) => self.peers.attended -= 1,
                _ => {}
            }
            assert!(self.peers.attended >= 0, "a queue was left that was not attended");
            self.mover.on_request(self.peers.id, request, self.now);
        }
    }
}
