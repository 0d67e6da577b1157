//! One session on two simulated sockets.

use std::io;
use std::rc::Rc;
use std::task::Poll;

use damper_broker::amqp::login::Login;
use damper_engine::mover::request::{Reply, Request, SharedUserId};
use damper_engine::mover::{Mover, SessionId};
use damper_engine::relay::{Peer, SessionDriver, SessionTransport};
use damper_engine::session::Session;
use damper_engine::shared::Shared;

use super::side::Side;
use crate::audit::{Stream, Transcript};
use crate::env::Env;
use crate::net::Socket;

pub struct Relay {
    pub driver: SessionDriver,
    pub peers: Peers,
    pub is_woken: bool,
}

pub struct Peers {
    pub id: SessionId,
    pub stream: Stream,
    pub broker: Socket,
    pub mail: Vec<Reply>,
    pub is_attached: bool,
    client: Option<Socket>,
    /// By `Peer`: its last read was pending, so its next bytes wake the task.
    awaited: [bool; 2],
    /// By the `Peer` that sent the bytes.
    transcripts: [Transcript; 2],
}

impl Relay {
    pub fn new(id: SessionId, session: Session, client: Socket, broker: Socket, stream: Stream) -> Self {
        let (client, (mail, is_attached, awaited, transcripts)) = (Some(client), Default::default());
        let peers = Peers { id, stream, broker, mail, is_attached, client, awaited, transcripts };
        Self { driver: SessionDriver::new(session), peers, is_woken: true }
    }

    pub fn is_ready(&mut self, env: &mut Env) -> bool {
        let (session, Peers { client, broker, mail, awaited, .. }) = (&self.driver.session, &self.peers);
        std::mem::take(&mut self.is_woken)
            || !mail.is_empty()
            || env.is_due(session.wake_at())
            || (awaited[Peer::Client as usize] && client.as_ref().is_some_and(|client| client.is_readable(env)))
            || (awaited[Peer::Broker as usize] && broker.is_readable(env))
            || (!session.for_broker().is_empty() && broker.is_writable())
            || (!session.for_client().is_empty()
                && client.as_ref().is_none_or(|client| client.is_writable() || client.is_closed()))
    }

    pub fn step(&mut self, process: Process<'_>, is_stopping: bool, env: &mut Env) {
        let (mail, now) = (std::mem::take(&mut self.peers.mail), env.now);
        self.peers.awaited = [false; 2];
        let io = &mut Transport { peers: &mut self.peers, process, env };
        self.is_woken = self.driver.step(io, mail, is_stopping, now);
    }

    pub fn say_last_words(self, env: &mut Env) {
        self.peers.client.iter().for_each(|client| client.write_all(self.driver.session.for_client(), env));
        self.peers.broker.write(self.driver.session.for_broker(), env);
        env.stirred = true;
    }
}

/// What a session reaches of its sidecar.
pub struct Process<'a> {
    pub side: &'a mut Option<Side>,
    pub shared: &'a Rc<Shared>,
    pub forges_confirms: bool,
}

struct Transport<'a, 'b> {
    peers: &'a mut Peers,
    process: Process<'b>,
    env: &'a mut Env,
}

impl SessionTransport for Transport<'_, '_> {
    fn read(&mut self, peer: Peer, take: impl FnOnce(&[u8])) -> Poll<Result<(), String>> {
        let Self { peers, env, .. } = self;
        let socket = if peer == Peer::Client { peers.client.as_ref().unwrap() } else { &peers.broker };
        let read = socket.poll_read(env);
        peers.awaited[peer as usize] = read.is_pending();
        read.map_ok(|bytes| {
            peers.transcripts[peer as usize].read(&bytes, &env.audit);
            take(&bytes);
        })
    }

    fn write(&mut self, peer: Peer, bytes: &[u8]) -> io::Result<usize> {
        let (socket, sender) = match peer {
            Peer::Client => (self.peers.client.as_ref().unwrap(), Peer::Broker),
            Peer::Broker => (&self.peers.broker, Peer::Client),
        };
        if socket.is_closed() && !bytes.is_empty() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let count = socket.write(bytes, self.env);
        self.peers.transcripts[sender as usize].wrote(&bytes[..count], &mut self.env.audit);
        Ok(count)
    }

    fn close_client(&mut self) {
        (self.peers.client, self.env.stirred) = (None, true);
    }

    fn attach_mover(&mut self, vhost: &str, login: &Login) -> SharedUserId {
        self.peers.is_attached = true;
        let start = || Side::new(Mover::new(self.process.shared.clone(), 0, vhost, login.clone(), self.env.now));
        self.process.side.get_or_insert_with(start).mover.signer()
    }

    fn send_to_mover(&mut self, requests: Vec<Request>, _: &str, _: &Login) {
        let side = self.process.side.as_mut().unwrap();
        for request in requests {
            if let (Request::Copy(copy), true) = (&request, self.process.forges_confirms) {
                self.peers.mail.push(Reply::Stored(copy.ticket));
            }
            side.mover.on_request(self.peers.id, request, self.env.now);
        }
        side.is_woken = true;
    }
}
