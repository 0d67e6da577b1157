//! One connection of the model broker, and the ways in which the broker stops reading it.

use std::collections::BTreeMap;
use std::time::Duration;

use damper_codec::{Assembler, Deframer, Error, Flow, Frame, Kind, Message, Method, PROTOCOL_HEADER, put};
use damper_policy::Time;
use damper_tests::Args;

use super::channel::{Channel, Context};
use super::store::Store;
use super::topology::Refusal;
use super::{FRAME_MAX, Load};
use crate::audit::{Leftover, SIDE, Stream};
use crate::env::{Env, seconds, text};
use crate::net::{Read, Socket};
use crate::scenario::Act;

const FORCED: &str = "CONNECTION_FORCED - broker forced connection closure";
const CLOSE_OK_TIMEOUT: Duration = seconds(3);

pub struct Connection {
    socket: Socket,
    frames: Deframer,
    out: Vec<u8>,
    greeting_missing: usize,
    heard_at: Time,
    peer: Peer,
}

#[derive(Default)]
struct Peer {
    number: u32,
    stream: Stream,
    name: String,
    channels: BTreeMap<u16, Channel>,
    is_blocked: bool,
    /// Out of credit until then.
    reads_at: Time,
    /// The agreed timeout, and when the next is sent.
    heartbeat: Option<(Duration, Time)>,
    /// The broker has sent its close, and drops the socket then.
    gives_up_at: Option<Time>,
    is_over: bool,
}

impl Connection {
    pub fn new(number: u32, socket: Socket, now: Time) -> Self {
        let (frames, out) = Default::default();
        let peer = Peer { number, ..Peer::default() };
        Self { socket, frames, out, greeting_missing: PROTOCOL_HEADER.len(), heard_at: now, peer }
    }

    pub fn stream(&self) -> Stream {
        self.peer.stream
    }

    pub fn unblock(&mut self) {
        if std::mem::take(&mut self.peer.is_blocked) && self.peer.gives_up_at.is_none() {
            self.out.extend(Args::method(10, 61).frame(0));
        }
    }

    pub fn catch_up_by(&mut self, at: Time) {
        self.peer.reads_at = self.peer.reads_at.min(at);
        self.peer.channels.values_mut().for_each(|channel| channel.confirms.catch_up_by(at));
    }

    /// The broker stops, with a goodbye or without.
    pub fn die(mut self, store: &mut Store, load: &mut Load, env: &mut Env) {
        if env.one_in(2) && self.peer.gives_up_at.is_none() {
            put::close(&mut self.out, 0, 320, FORCED);
            self.socket.write_all(&self.out, env);
        }
        self.peer.channels.values_mut().for_each(|channel| channel.confirms.forget());
        self.end_channels(store, load, env);
    }

    pub fn force_close(&mut self, store: &mut Store, load: &mut Load, env: &mut Env) {
        if self.peer.gives_up_at.is_none() {
            env.audit.sever(self.peer.stream);
            put::close(&mut self.out, 0, 320, FORCED);
            (self.peer.gives_up_at, self.peer.heartbeat) = (Some(env.now + CLOSE_OK_TIMEOUT), None);
            self.end_channels(store, load, env);
        }
    }

    pub fn inspect(&mut self, store: &mut Store, load: &mut Load, env: &mut Env) {
        let Self { peer, out, .. } = self;
        if env.audit.has_left(peer.stream) {
            env.audit.check_leftover(&Leftover {
                stream: peer.stream,
                is_blocked: peer.is_blocked,
                has_consumers: peer.channels.values().any(Channel::has_consumers),
                unacked: peer.channels.values().flat_map(Channel::unacked_ids).collect(),
            });
        }
        let Some(timeout) = store.policies.consumer_timeout else { return };
        let cx = &mut Context { store, env, out, load, stream: peer.stream, connection: peer.number };
        let late = peer.channels.values().filter(|channel| channel.has_held_for(timeout, cx.env.now));
        for number in late.map(|channel| channel.number).collect::<Vec<_>>() {
            let text = format!(
                "PRECONDITION_FAILED - delivery acknowledgement on channel {number} timed out. Timeout value used: {} ms. \
                 This timeout value can be configured, see consumers doc guide to learn more",
                timeout.as_millis()
            );
            cx.env.audit.consumer_timed_out(peer.stream, timeout);
            peer.close_on(Err((406, text)), number, cx);
        }
    }

    /// Returns whether the connection lives on.
    pub fn read(&mut self, store: &mut Store, load: &mut Load, env: &mut Env) -> bool {
        if let Some(at) = self.peer.gives_up_at {
            self.peer.is_over = env.is_due(at) || self.socket.is_closed();
        } else if self.peer.is_blocked || !env.is_due(self.peer.reads_at) {
            self.heard_at = Time::NEVER;
            if self.socket.is_closed() {
                // What a client that has gone left unread is lost.
                env.audit.ended_unread(self.peer.stream, self.peer.is_blocked);
                self.peer.is_over = true;
            }
        } else {
            self.take_bytes(store, load, env);
            self.watch_heartbeats(env);
        }
        if self.peer.is_over {
            env.trace(format_args!("broker drops {}", self.peer.name));
            self.socket.write_all(&self.out, env);
            self.end_channels(store, load, env);
        }
        !self.peer.is_over
    }

    /// Returns whether a consumer got a message.
    pub fn serve(&mut self, store: &mut Store, load: &mut Load, env: &mut Env) -> bool {
        let Self { peer, out, .. } = self;
        let cx = &mut Context { store, env, out, load, stream: peer.stream, connection: peer.number };
        peer.channels.values_mut().fold(false, |has_fed, channel| channel.serve(peer.is_blocked, cx) | has_fed)
    }

    pub fn write(&mut self, env: &mut Env) {
        if let Some((timeout, at)) = self.peer.heartbeat.as_mut().filter(|(_, at)| env.is_due(*at)) {
            put::heartbeat(&mut self.out);
            *at = env.now + *timeout / 2;
        }
        self.socket.flush(&mut self.out, env);
    }

    fn take_bytes(&mut self, store: &mut Store, load: &mut Load, env: &mut Env) {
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
        (self.heard_at, env.stirred) = (env.now, true);
        let (stream, connection) = (self.peer.stream, self.peer.number);
        let cx = &mut Context { store, env, out: &mut self.out, load, stream, connection };
        if let Err(error) = self.frames.feed(&bytes, FRAME_MAX, |frame| self.peer.on_frame(frame, cx)) {
            cx.env.audit.fail(format!("the broker got bad frames: {error}"));
        }
    }

    /// Silence counts only while the broker reads.
    fn watch_heartbeats(&mut self, env: &mut Env) {
        self.heard_at = self.heard_at.min(env.now);
        if self.peer.heartbeat.is_some_and(|(timeout, _)| env.now >= self.heard_at + timeout * 2) {
            let is_explained = self.peer.stream != SIDE && env.audit.is_severed(self.peer.stream);
            env.audit.require(is_explained, 0, "the broker missed the heartbeats of a live connection");
            self.peer.is_over = true;
        }
    }

    fn end_channels(&mut self, store: &mut Store, load: &mut Load, env: &mut Env) {
        env.stirred = true;
        let (stream, connection) = (self.peer.stream, self.peer.number);
        let cx = &mut Context { store, env, out: &mut self.out, load, stream, connection };
        std::mem::take(&mut self.peer.channels).values_mut().for_each(|channel| channel.end(cx));
        store.delete_queues_of(connection, env);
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
                self.stream = name.rsplit_once('.').map_or(SIDE, |(_, stream)| stream.parse().unwrap());
                cx.stream = self.stream;
                cx.out.extend(Args::method(10, 30).u16(2047).u32(FRAME_MAX as u32).u16(60).frame(0));
            }
            Method::TuneOk(tune) => {
                let timeout = seconds(tune.heartbeat_seconds.into());
                self.heartbeat = (!timeout.is_zero()).then(|| (timeout, cx.env.now + timeout / 2));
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
            (Method::QueueDeclare(_), _)
                if self.stream == SIDE && cx.load.strike(|act| *act == Act::IgnoreCall, cx.env).is_some() => {}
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

    fn close_on(&mut self, outcome: Result<(), Refusal>, number: u16, cx: &mut Context<'_>) {
        let (Err((code, text)), Some(channel)) = (outcome, self.channels.get_mut(&number)) else { return };
        cx.env.trace(format_args!("broker closes {}/{number}: {text}", self.name));
        put::close(cx.out, number, code, &text);
        channel.end(cx);
        // What follows on the channel is discarded, with damper or without.
        cx.env.audit.sever(self.stream);
    }
}
