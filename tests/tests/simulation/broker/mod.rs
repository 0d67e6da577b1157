//! A model of RabbitMQ that speaks real frames: its connections, and the ways in which it stops reading them.

mod channel;
mod store;
mod topology;

use std::collections::BTreeMap;
use std::time::Duration;

use damper_codec::{Assembler, Deframer, Error, Flow, Frame, Kind, Message, Method, PROTOCOL_HEADER, put};
use damper_policy::Time;
use damper_tests::Args;

use self::channel::{Channel, Context};
use self::store::Routed;
pub use self::store::Store;
use crate::audit::Stream;
use crate::env::{Env, text};
use crate::net::{Network, Read, Socket};
use crate::scenario::Scenario;

/// Small, so that modest bodies take several frames.
pub const FRAME_MAX: usize = 4096;
const HEARTBEAT_EVERY: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
pub struct Load {
    pub confirm_millis: u64,
    pub publish_takes: Duration,
    pub in_alarm: bool,
}

pub struct Broker {
    pub store: Store,
    pub connections: Vec<Connection>,
    load: Load,
    network: Network,
    is_down: bool,
}

pub struct Connection {
    pub socket: Socket,
    frames: Deframer,
    out: Vec<u8>,
    greeting_missing: usize,
    pub peer: Peer,
}

#[derive(Default)]
pub struct Peer {
    /// 0 for a side connection.
    pub stream: Stream,
    name: String,
    channels: BTreeMap<u16, Channel>,
    is_blocked: bool,
    /// Out of credit until then.
    reads_at: Time,
    heartbeat_at: Option<Time>,
    is_over: bool,
}

impl Broker {
    pub fn new(scenario: &Scenario) -> Self {
        let load = Load { confirm_millis: scenario.confirm_millis, publish_takes: Duration::ZERO, in_alarm: false };
        Self { store: Store::new(scenario), connections: Vec::new(), load, network: scenario.network, is_down: false }
    }

    pub fn preload(&mut self, publish: &[u8], env: &mut Env) {
        let mut assembler = Assembler::default();
        let message = Frame::all(publish).find_map(|frame| assembler.push(frame).unwrap()).unwrap();
        let Routed::Queued { serial } = self.store.route(message, env, |_| {}) else { panic!("nowhere to preload") };
        self.store.sync(serial, env);
    }

    pub fn dial(&mut self) -> Option<Socket> {
        if self.is_down {
            return None;
        }
        let ([socket, theirs], greeting_missing) = (Socket::pair(self.network), PROTOCOL_HEADER.len());
        let (frames, out, peer) = Default::default();
        self.connections.push(Connection { socket, frames, out, greeting_missing, peer });
        Some(theirs)
    }

    pub fn set_down(&mut self, is_down: bool, env: &mut Env) {
        self.is_down = is_down;
        for mut connection in self.connections.extract_if(.., |_| is_down).collect::<Vec<_>>() {
            env.audit.sever(connection.peer.stream);
            if env.one_in(2) {
                put::close(&mut connection.out, 0, 320, "CONNECTION_FORCED - broker forced connection closure");
                connection.socket.write_all(&connection.out, env);
            }
            connection.peer.channels.values_mut().for_each(|channel| channel.unconfirmed.clear());
            connection.end(&mut self.store, self.load, env);
        }
        if is_down {
            self.store.lose_unsynced();
        }
    }

    pub fn set_alarm(&mut self, in_alarm: bool) {
        self.load.in_alarm = in_alarm;
        for connection in self.connections.iter_mut().filter(|connection| connection.peer.is_blocked && !in_alarm) {
            connection.peer.is_blocked = false;
            connection.out.extend(Args::method(10, 61).frame(0));
        }
    }

    pub fn set_publish_time(&mut self, takes: Duration, now: Time) {
        self.load.publish_takes = takes;
        for Connection { peer, .. } in &mut self.connections {
            peer.reads_at = peer.reads_at.min(now + takes);
            let confirms = peer.channels.values_mut().flat_map(|channel| &mut channel.unconfirmed);
            confirms.for_each(|confirm| confirm.at = confirm.at.min(now + takes));
        }
    }

    pub fn delete_queue(&mut self, name: &str, env: &mut Env) {
        let Some(queue) = self.store.find(name) else { return };
        self.store.unbind(name);
        self.store.queues[queue].is_deleted = true;
        std::mem::take(&mut self.store.queues[queue].ready).values().for_each(|entry| self.store.destroy(entry, env));
    }

    pub fn step(&mut self, env: &mut Env) {
        self.store.expire(env);
        let (store, load) = (&mut self.store, self.load);
        self.connections.retain_mut(|connection| {
            connection.read(store, load, env);
            if connection.peer.is_over {
                connection.socket.write_all(&connection.out, env);
                connection.end(store, load, env);
            }
            !connection.peer.is_over
        });
        let mut has_fed = !self.connections.is_empty();
        while std::mem::take(&mut has_fed) {
            // No consumer is always served first.
            let first = env.random.usize(..self.connections.len());
            let (later, sooner) = self.connections.split_at_mut(first);
            for Connection { peer, out, .. } in sooner.iter_mut().chain(later) {
                let cx = &mut Context { store, env, out, load, stream: peer.stream };
                for channel in peer.channels.values_mut() {
                    if !channel.unconfirmed.is_empty() {
                        channel.send_confirms(cx);
                    }
                    has_fed |= channel.feed_consumer(cx);
                }
            }
        }
        for Connection { peer, out, socket, .. } in &mut self.connections {
            if peer.heartbeat_at.is_some_and(|at| env.is_due(at)) {
                put::heartbeat(out);
                peer.heartbeat_at = Some(env.now + HEARTBEAT_EVERY);
            }
            socket.flush(out, env);
        }
    }
}

impl Connection {
    fn read(&mut self, store: &mut Store, load: Load, env: &mut Env) {
        if self.peer.is_blocked || !env.is_due(self.peer.reads_at) {
            // What a client that has gone left unread is lost.
            self.peer.is_over = self.socket.is_closed();
            return;
        }
        let mut bytes = match if self.frames.is_paused() { Read::Bytes(Vec::new()) } else { self.socket.read(env) } {
            Read::Nothing => return,
            Read::Ended => return self.peer.is_over = true,
            Read::Bytes(bytes) => bytes,
        };
        if self.greeting_missing > 0 {
            self.greeting_missing -= bytes.drain(..self.greeting_missing.min(bytes.len())).len();
            if self.greeting_missing == 0 {
                self.out.extend(Args::method(10, 10).u8(0).u8(9).long([]).long("PLAIN").long("en_US").frame(0));
            }
        }
        env.stirred = true;
        let cx = &mut Context { store, env, out: &mut self.out, load, stream: self.peer.stream };
        if let Err(error) = self.frames.feed(&bytes, FRAME_MAX, |frame| self.peer.on_frame(frame, cx)) {
            cx.env.audit.fail(format!("the broker got bad frames: {error}"));
        }
    }

    fn end(&mut self, store: &mut Store, load: Load, env: &mut Env) {
        env.trace(format_args!("broker drops {}", self.peer.name));
        env.stirred = true;
        let cx = &mut Context { store, env, out: &mut self.out, load, stream: self.peer.stream };
        self.peer.channels.values_mut().for_each(|channel| channel.end(cx));
    }
}

impl Peer {
    fn on_frame(&mut self, frame: Frame<'_>, cx: &mut Context<'_>) -> Result<Flow, Error> {
        if self.is_blocked || cx.env.now < self.reads_at {
            return Ok(Flow::Pause);
        }
        let method = (frame.kind == Kind::Method).then(|| Method::parse(frame.payload)).transpose()?;
        match method {
            _ if self.is_over || frame.kind == Kind::Heartbeat => {}
            None | Some(Method::Publish { .. }) => {
                let channel = self.channels.get_mut(&frame.channel).ok_or(Error::ContentOrder)?;
                if let Some(message) = channel.assembler.push(frame)? {
                    self.on_publish(message, frame.channel, cx);
                }
            }
            Some(method) => {
                cx.env.trace_method(format_args!("broker from {}", self.name), frame.channel, method);
                match frame.channel {
                    0 => self.on_connection_method(method, cx),
                    _ => self.on_channel_method(method, frame, cx),
                }
            }
        }
        Ok(Flow::Continue)
    }

    fn on_connection_method(&mut self, method: Method<'_>, cx: &mut Context<'_>) {
        match method {
            Method::StartOk { properties, .. } => {
                let name = text(properties.text("connection_name").unwrap());
                self.name = name.replace("damper side connection of ", "");
                self.stream = name.rsplit_once('.').map_or(0, |(_, stream)| stream.parse().unwrap());
                cx.stream = self.stream;
                cx.out.extend(Args::method(10, 30).u16(2047).u32(FRAME_MAX as u32).u16(60).frame(0));
            }
            Method::TuneOk(tune) => {
                self.heartbeat_at = (tune.heartbeat_seconds > 0).then(|| cx.env.now + HEARTBEAT_EVERY)
            }
            Method::Open { .. } => cx.out.extend(Args::method(10, 41).short("").frame(0)),
            Method::ConnectionClose(_) => {
                put::close_ok(cx.out, 0);
                self.is_over = true;
            }
            other => cx.env.audit.fail(format!("the broker got an unexpected connection method: {other:?}")),
        }
    }

    fn on_channel_method(&mut self, method: Method<'_>, frame: Frame<'_>, cx: &mut Context<'_>) {
        let number = frame.channel;
        let channel = self.channels.get_mut(&number);
        if channel.as_ref().is_some_and(|channel| !matches!(channel.assembler, Assembler::Idle)) {
            return cx.env.audit.fail(format!("a method cut into a publish: {method:?}"));
        }
        match (method, channel) {
            (Method::ChannelOpen, None) => {
                self.channels.insert(number, Channel::new(number));
                cx.out.extend(Args::method(20, 11).long([]).frame(number));
            }
            (Method::ChannelClose(_), Some(channel)) => {
                put::close_ok(cx.out, number);
                // After closes that crossed, the answer to its own is still to come.
                if !channel.is_closing {
                    channel.end(cx);
                    self.channels.remove(&number);
                }
            }
            (Method::ChannelCloseOk, Some(channel)) if channel.is_closing => drop(self.channels.remove(&number)),
            (Method::ChannelOpen | Method::ChannelCloseOk, _) | (_, None) => {
                cx.env.audit.fail(format!("the broker got a method that the channel's state forbids: {method:?}"));
            }
            (_, Some(channel)) if channel.is_closing => {}
            (_, Some(channel)) => {
                let outcome = channel.on_method(method, frame.payload, cx);
                self.close_on(outcome, number, cx);
            }
        }
    }

    fn on_publish(&mut self, message: Message, number: u16, cx: &mut Context<'_>) {
        cx.env.trace_message(format_args!("broker from {}", self.name), number, &message);
        if let Some(channel) = self.channels.get_mut(&number).filter(|channel| !channel.is_closing) {
            let outcome = channel.on_publish(message, cx);
            self.close_on(outcome, number, cx);
        }
        self.reads_at = cx.env.now + cx.load.publish_takes;
        if cx.load.in_alarm {
            self.is_blocked = true;
            cx.out.extend(Args::method(10, 60).short("low on memory").frame(0));
        }
    }

    fn close_on(&mut self, outcome: Result<(), topology::Refusal>, number: u16, cx: &mut Context<'_>) {
        let (Err((code, text)), Some(channel)) = (outcome, self.channels.get_mut(&number)) else { return };
        cx.env.trace(format_args!("broker closes {}/{number}: {text}", self.name));
        put::close(cx.out, number, code, &text);
        channel.end(cx);
        if self.stream > 0 {
            // What follows on the channel is discarded, with damper or without.
            cx.env.audit.sever(self.stream);
        }
    }
}
