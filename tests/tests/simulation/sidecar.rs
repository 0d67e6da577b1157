//! One damper process. It drives the real sessions and mover as the server does, and wakes each only for
//! what would wake its task, so that a missed wake-up shows as a hang.

use std::sync::Arc;
use std::time::Duration;

use damper::config::Config;
use damper::mover::{Mover, SessionId};
use damper::request::{Reply, Request};
use damper::session::Session;
use damper::shared::Shared;
use damper_codec::{Frame, Header, Kind, PROTOCOL_HEADER};
use damper_policy::{Rules, Time};

use crate::broker::Broker;
use crate::env::Env;
use crate::net::{Network, Read, Socket};
use crate::scenario::Scenario;

const TIDY_EVERY: Duration = Duration::from_secs(1);
/// The largest message in any scenario, with its headers and overheads.
const MESSAGE_BYTES: u64 = 8 << 10;
/// What a connection may buffer before plain back-pressure sets in.
const SLACK_BYTES: u64 = 256 << 10;

pub struct Sidecar {
    pub number: usize,
    pub relays: Vec<Relay>,
    pub side: Option<Side>,
    pub is_stopping: bool,
    shared: Arc<Shared>,
    tidy_at: Time,
    last_id: SessionId,
    network: Network,
    forges_confirms: bool,
    pace: Pace,
}

pub struct Relay {
    id: SessionId,
    session: Session,
    pub client: Option<Socket>,
    pub broker: Socket,
    pub stream: crate::audit::Stream,
    mail: Vec<Reply>,
    /// Whether it was last waiting to read the client, and the broker.
    reads: (bool, bool),
    is_woken: bool,
    is_attached: bool,
}

pub struct Side {
    mover: Mover,
    pub socket: Option<Socket>,
    is_woken: bool,
    is_stopping: bool,
    /// How much of the mover's unsent output the pace has seen.
    paced: usize,
}

/// A token bucket that each retry must pass.
struct Pace {
    rate: f64,
    tokens: f64,
    at: Time,
}

impl Pace {
    fn check(&mut self, frames: &[u8], env: &mut Env) {
        for frame in Frame::all(frames).filter(|frame| frame.kind == Kind::Header) {
            if Header::parse(frame.payload).unwrap().headers().text("damper-route") == Some(b"back") {
                let earned = (env.now - std::mem::replace(&mut self.at, env.now)).as_secs_f64() * self.rate;
                self.tokens = (self.tokens + earned).min(self.rate / 20.0 + 1.5) - 1.0;
                env.audit.require(self.tokens >= 0.0, 0, "retries outran the rate");
            }
        }
    }
}

impl Sidecar {
    pub fn new(number: usize, scenario: &Scenario, now: Time) -> Self {
        let mut config = Config { service: format!("mover{number}"), shed: scenario.shed, ..Config::default() };
        config.rules = Rules { defaults: scenario.rules.clone(), queues: Vec::new() };
        config.limits.body_memory_bytes = scenario.body_memory_bytes;
        Self {
            number,
            relays: Vec::new(),
            side: None,
            is_stopping: false,
            shared: Arc::new(Shared::new(&config)),
            tidy_at: now + TIDY_EVERY,
            last_id: 0,
            network: scenario.network,
            forges_confirms: scenario.forges_confirms,
            pace: Pace { rate: scenario.rules.retry.rate, tokens: 0.0, at: Time::EPOCH },
        }
    }

    pub fn accept(&mut self, stream: crate::audit::Stream, broker: &mut Broker, env: &mut Env) -> Option<Socket> {
        let broker = if self.is_stopping { None } else { broker.dial() }?;
        broker.write_all(PROTOCOL_HEADER, env);
        let [client, theirs] = Socket::pair(self.network);
        self.last_id += 1;
        self.relays.push(Relay {
            id: self.last_id,
            session: Session::new(self.shared.clone(), 0, env.random.u64(..), env.now),
            client: Some(client),
            broker,
            stream,
            mail: Vec::new(),
            reads: (true, true),
            is_woken: true,
            is_attached: false,
        });
        Some(theirs)
    }

    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.relays.iter_mut().for_each(|relay| relay.is_woken = true);
    }

    pub fn is_idle(&self) -> bool {
        self.relays.is_empty() && self.side.is_none()
    }

    pub fn step(&mut self, broker: &mut Broker, env: &mut Env) {
        if env.is_due(self.tidy_at) {
            self.shared.tidy(env.now);
            (self.tidy_at, env.stirred) = (env.now + TIDY_EVERY, true);
        }
        for at in (0..self.relays.len()).rev() {
            if self.relays[at].is_ready(env) {
                self.drive_relay(at, env);
                self.check_bounds(env);
            }
        }
        self.drive_mover(broker, env);
    }

    fn drive_relay(&mut self, at: usize, env: &mut Env) {
        let (relay, now) = (&mut self.relays[at], env.now);
        env.stirred = true;
        relay.take_events(self.is_stopping, env);
        for request in relay.session.take_requests() {
            let (vhost, login) = relay.session.identity().unwrap();
            let side = self.side.get_or_insert_with(|| {
                let mover = Mover::new(self.shared.clone(), 0, vhost, login.clone(), now);
                Side { mover, socket: None, is_woken: true, is_stopping: false, paced: 0 }
            });
            if !std::mem::replace(&mut relay.is_attached, true) {
                relay.session.set_signer(side.mover.signer());
            }
            if let (Request::Copy(copy), true) = (&request, self.forges_confirms) {
                relay.mail.push(Reply::Stored(copy.ticket));
            }
            side.mover.on_request(relay.id, request, now);
            side.is_woken = true;
        }
        relay.write(env);
        if relay.session.is_finished() {
            relay.client.iter().for_each(|client| client.write_all(relay.session.for_client(), env));
            relay.broker.write(relay.session.for_broker(), env);
            self.relays.remove(at);
            self.side.iter_mut().for_each(|side| side.is_woken = true);
        }
    }

    fn drive_mover(&mut self, broker: &mut Broker, env: &mut Env) {
        let (Some(side), now) = (&mut self.side, env.now) else { return };
        if self.is_stopping && self.relays.is_empty() && !std::mem::replace(&mut side.is_stopping, true) {
            side.mover.shut_down(now);
            side.is_woken = true;
        }
        if !side.is_ready(env) {
            return;
        }
        env.stirred = true;
        if let Err(cause) = side.step(broker, &mut self.pace, env) {
            env.trace(format_args!("mover{} is disconnected: {cause}", self.number));
            side.socket.take().iter().for_each(|socket| _ = socket.write(side.mover.for_broker(), env));
            side.mover.on_disconnected(&cause, now);
            (side.is_woken, side.paced) = (true, 0);
        }
        for (id, reply) in side.mover.take_replies() {
            env.trace(format_args!("mover{} replies {reply:?}", self.number));
            self.relays.iter_mut().filter(|relay| relay.id == id).for_each(|relay| relay.mail.push(reply));
        }
        if side.mover.is_idle() && !self.relays.iter().any(|relay| relay.is_attached) {
            self.side = None;
        }
    }

    /// A budget may be overdrawn by one read for each connection.
    fn check_bounds(&self, env: &mut Env) {
        let (shared, relays) = (&self.shared, self.relays.len() as u64 + 1);
        let read = self.network.capacity_bytes as u64 + MESSAGE_BYTES;
        let bounds = [
            (&shared.bodies, shared.bodies.limit + relays * read * 2, "kept bodies are over their bound"),
            (&shared.windows, shared.windows.limit + MESSAGE_BYTES, "windows are over their bound"),
            (&shared.backlog, shared.backlog.limit * 2 + relays * (SLACK_BYTES + read), "the buffer is over its bound"),
        ];
        bounds.into_iter().for_each(|(pool, bound, violation)| env.audit.require(pool.used() <= bound, 0, violation));
    }

    pub fn check_leases(&self, env: &mut Env) {
        let shared = &self.shared;
        let used = [&shared.bodies, &shared.windows, &shared.backlog].map(|pool| pool.used());
        if used != [0; 3] || shared.nodes[0].in_alarm() {
            env.audit.fail(format!("an idle sidecar still has leases or an alarm: {used:?}"));
        }
    }
}

impl Relay {
    fn is_ready(&mut self, env: &mut Env) -> bool {
        let (session, client) = (&self.session, self.client.as_ref());
        std::mem::take(&mut self.is_woken)
            || !self.mail.is_empty()
            || env.is_due(session.wake_at())
            || (self.reads.0 && client.is_some_and(|client| client.is_readable(env)))
            || (self.reads.1 && self.broker.is_readable(env))
            || (!session.for_broker().is_empty() && self.broker.is_writable())
            || (!session.for_client().is_empty()
                && client.is_none_or(|client| client.is_writable() || client.is_closed()))
    }

    fn take_events(&mut self, is_stopping: bool, env: &mut Env) {
        let (session, now) = (&mut self.session, env.now);
        self.mail.drain(..).for_each(|reply| session.on_reply(reply, now));
        if now >= session.wake_at() {
            session.on_timer(now);
        }
        if is_stopping {
            session.shut_down(now);
        }
        let (client, reads_broker) = (self.client.as_ref().filter(|_| session.reads_client()), session.reads_broker());
        match client.map_or(Read::Nothing, |client| client.read(env)) {
            Read::Nothing => {}
            Read::Bytes(bytes) => session.on_client_bytes(&bytes, now),
            Read::Ended => session.on_client_lost(now),
        }
        match if reads_broker { self.broker.read(env) } else { Read::Nothing } {
            Read::Nothing => {}
            Read::Bytes(bytes) => session.on_broker_bytes(&bytes, now),
            Read::Ended => session.on_broker_lost(now),
        }
    }

    fn write(&mut self, env: &mut Env) {
        let session = &mut self.session;
        let to_broker = self.broker.write(session.for_broker(), env);
        let client = self.client.as_ref().filter(|client| !client.is_closed());
        let to_client = client.map_or(session.for_client().len(), |client| client.write(session.for_client(), env));
        session.sent(to_client, to_broker, env.now);
        self.client.take_if(|_| session.is_done_with_client() && session.for_client().is_empty());
        self.reads = (session.reads_client(), session.reads_broker());
    }
}

impl Side {
    fn is_ready(&mut self, env: &mut Env) -> bool {
        let has_output = !self.mover.for_broker().is_empty();
        std::mem::take(&mut self.is_woken)
            || env.is_due(self.mover.wake_at())
            || self
                .socket
                .as_ref()
                .is_some_and(|socket| socket.is_readable(env) || (has_output && socket.is_writable()))
    }

    fn step(&mut self, broker: &mut Broker, pace: &mut Pace, env: &mut Env) -> Result<(), String> {
        let (mover, now) = (&mut self.mover, env.now);
        if now >= mover.wake_at() {
            mover.on_timer(now)?;
        }
        let Some(socket) = &self.socket else {
            if mover.wants_to_dial(now) {
                self.socket = Some(broker.dial().ok_or("connection refused")?);
                mover.on_connected(0, now);
                self.paced = mover.for_broker().len();
            }
            return Ok(());
        };
        match socket.read(env) {
            Read::Nothing => {}
            Read::Bytes(bytes) => mover.on_bytes(&bytes, now)?,
            Read::Ended => return Err("the peer closed the socket".to_owned()),
        }
        pace.check(&mover.for_broker()[self.paced..], env);
        mover.sent(socket.write(mover.for_broker(), env), now);
        self.paced = mover.for_broker().len();
        Ok(())
    }
}
