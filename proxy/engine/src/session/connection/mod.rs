//! The connection's own life from the handshake to its end, and what is finished first.
//!
//! ```text
//! Handshake ─▶ Open ─┬─ client's close ─▶ ClientClosing ─┬─ broker's close-ok ───────────▶ Finished
//!                    │                                   └─ broker stuck ─▶ Left ─ close-ok ─▶ ▲
//!                    ├─ broker's close ─▶ BrokerClosing ─── client's close-ok ─────────────────┤
//!                    ├─ shutdown ───────▶ Dismissed ─┐                                         │
//!                    └─ client lost ─────────────────┴─▶ Leaving ─ copies done ─▶ Left ────────┘
//! ```

mod awaited_closes;
mod channels;
mod departure;
mod handshake;

use std::time::Duration;

use amq_protocol::protocol::AMQPHardError;
use damper_broker::amqp::login::Login;
use damper_broker::amqp::refusal::is_brokers_failure;
use damper_codec::{Flow, Frame, Kind, Method, put};
use damper_policy::{Death, Listening, SLACK_BYTES, Time};

use self::channels::Channels;
use self::departure::{Departure, hand_over_buffered, put_goodbye};
use self::handshake::Handshake;
use super::channel::{COPIES_TIMEOUT, Channel, death};
use super::context::Context;
use super::fault::Fault;
use super::timers::Timer;
use crate::mover::request::{Reply, Request};

/// How long a dismissed client gets to send its last frames and its close-ok.
const DISMISSAL_LASTS: Duration = Duration::from_secs(1);
/// For what was on its way to a no-ack consumer when damper cancelled it.
const LAST_DELIVERIES_TIMEOUT: Duration = Duration::from_millis(500);
/// An app takes close-ok to mean that the broker has everything, so that gets this many times `shed.after`.
const CLOSE_PATIENCE: u32 = 5;

enum Stage {
    Handshake,
    Open {
        /// At a shutdown, when the client is to be told.
        dismiss_at: Option<Time>,
    },
    ClientClosing {
        since: Time,
    },
    BrokerClosing,
    Dismissed {
        /// Its time runs only while damper reads it, since its socket may hold publishes.
        until: Option<Time>,
    },
    /// The client has gone, and copies of what it rejected are still being made.
    Leaving,
    /// The client has gone, and the broker has yet to answer the close that follows all that it sent.
    Left(Box<Departure>),
    Finished,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ClientSocket {
    Up,
    /// A write has failed, though it may not have been read to the end.
    Unwritable,
    /// It has ended, though frames from it may still wait.
    Lost,
}

pub struct Connection {
    stage: Stage,
    client_socket: ClientSocket,
    handshake: Handshake,
    channels: Channels,
    new_secret: Option<Vec<u8>>,
}

impl Connection {
    pub fn new(seed: u64) -> Self {
        let (handshake, channels) = (Handshake::default(), Channels::new(seed));
        Self { stage: Stage::Handshake, client_socket: ClientSocket::Up, handshake, channels, new_secret: None }
    }

    pub fn login(&self) -> Option<&Login> {
        self.handshake.login()
    }

    pub fn channel(&mut self, number: u16) -> Option<&mut Channel> {
        self.channels.get_mut(number)
    }

    fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open { .. })
    }

    #[inline]
    pub fn is_done_with_client(&self) -> bool {
        matches!(self.stage, Stage::Leaving | Stage::Left(_) | Stage::Finished)
    }

    #[inline]
    pub fn is_finished(&self) -> bool {
        matches!(self.stage, Stage::Finished)
    }

    pub fn reads_client(&self, cx: &Context) -> bool {
        let takes_bytes = match self.stage {
            // Nothing is kept but its goodbye.
            Stage::BrokerClosing => true,
            // A stranger must not spend the buffer that publishers share.
            Stage::Handshake => is_within_slack(cx),
            _ => takes_client_bytes(cx) || self.reads_to_the_end(cx),
        };
        takes_bytes && self.client_socket != ClientSocket::Lost && !self.is_done_with_client()
    }

    /// A dead client's consumers end only with its socket, so that is worth overdrawing the buffer for.
    fn reads_to_the_end(&self, cx: &Context) -> bool {
        let buffer = &cx.info.shared.backlog;
        self.is_dead_consumer(cx) && buffer.used() < buffer.limit.saturating_mul(3)
    }

    fn is_dead_consumer(&self, cx: &Context) -> bool {
        // Nothing is written to a dismissed client, so only a loss shows that its consumer has outlived it.
        (self.client_socket == ClientSocket::Unwritable && cx.shedder.client_consumes())
            || (matches!(self.stage, Stage::Dismissed { .. }) && cx.wire.closing.lost_deliveries() > 0)
    }

    #[inline]
    pub fn listening(&self, cx: &Context) -> Listening {
        if !self.is_done_with_client() && cx.wire.client_lags() {
            return Listening::ClientLags;
        }
        let next_copy_bytes = cx.info.shared.bodies.is_spent().then(|| self.channels.next_copy_bytes(cx.now()));
        next_copy_bytes.flatten().map_or(Listening::Yes, Listening::CopiesFirst)
    }

    #[inline]
    pub fn on_client_frame(&mut self, frame: Frame<'_>, cx: &mut Context) -> Result<Flow, Fault> {
        if self.is_done_with_client() {
            return Ok(Flow::Continue);
        }
        let flow = match self.channels.on_client_frame(frame, cx)? {
            Some(flow) => flow,
            None => self.on_client_frame_outside_channels(frame, cx)?,
        };
        if flow == Flow::Continue {
            cx.timers.end_pause();
        }
        Ok(flow)
    }

    #[cold]
    fn on_client_frame_outside_channels(&mut self, frame: Frame<'_>, cx: &mut Context) -> Result<Flow, Fault> {
        let method = if frame.kind == Kind::Method { Some(Method::parse(frame.payload)?) } else { None };
        let is_goodbye = matches!(method, Some(Method::ConnectionClose(_) | Method::ConnectionCloseOk));
        match (frame.channel, method) {
            // The broker would discard it, and may have stopped reading.
            _ if matches!(self.stage, Stage::BrokerClosing) && !is_goodbye => {}
            (0, None) => cx.wire.to_broker.ahead_of_fences().extend_from_slice(frame.bytes),
            (0, Some(method)) => return Ok(self.on_client_method(method, frame, cx)),
            (number, Some(Method::ChannelOpen)) if self.is_open() && self.handshake.allows_channel(number) => {
                self.channels.open(frame, cx);
            }
            // The broker knows best what to say to it.
            _ => cx.wire.to_broker.tail().extend_from_slice(frame.bytes),
        }
        Ok(Flow::Continue)
    }

    fn on_client_method(&mut self, method: Method<'_>, frame: Frame<'_>, cx: &mut Context) -> Flow {
        match (&self.stage, method) {
            (_, Method::UpdateSecret { secret }) => self.new_secret = Some(secret.to_vec()),
            (Stage::Handshake, _) => self.handshake.on_client_method(method, &mut cx.info, &mut cx.wire),
            (Stage::Open { .. }, Method::ConnectionClose(close)) => {
                self.channels.release_consumers(cx);
                self.channels.abandon(&death::closed_by_app(close), cx);
                if !self.finish_copies(cx) {
                    return Flow::Pause;
                }
                self.stage = Stage::ClientClosing { since: cx.now() };
            }
            (Stage::Dismissed { .. }, Method::ConnectionClose(_) | Method::ConnectionCloseOk) => {
                if method != Method::ConnectionCloseOk {
                    put::close_ok(cx.wire.to_client.tail(), 0);
                }
                self.leave(&Death::ByDamper, cx);
                return Flow::Continue;
            }
            (Stage::BrokerClosing, Method::ConnectionClose(_)) if !is_within_slack(cx) => return Flow::Continue,
            (Stage::BrokerClosing, Method::ConnectionCloseOk) => {
                cx.wire.to_broker.ahead_of_fences().extend_from_slice(frame.bytes);
                self.finish(cx);
                return Flow::Continue;
            }
            _ => {}
        }
        cx.wire.to_broker.tail().extend_from_slice(frame.bytes);
        Flow::Continue
    }

    #[inline]
    pub fn on_broker_frame(&mut self, frame: Frame<'_>, cx: &mut Context) -> Result<Flow, Fault> {
        if self.is_finished() {
            return Ok(Flow::Continue);
        }
        if frame.channel != 0 {
            cx.shedder.health.answered();
        } else if frame.kind == Kind::Method {
            self.on_broker_method(Method::parse(frame.payload)?, frame, cx);
            return Ok(Flow::Continue);
        }
        let has_client = !self.is_done_with_client() && !matches!(self.stage, Stage::Dismissed { .. });
        self.channels.on_broker_frame(frame, has_client, cx).map(|()| Flow::Continue)
    }

    #[cold]
    fn on_broker_method(&mut self, method: Method<'_>, frame: Frame<'_>, cx: &mut Context) {
        let is_notice = matches!(method, Method::Blocked { .. } | Method::Unblocked);
        let is_withheld = is_notice && cx.info.client.hangs_when_blocked && cx.shedder.sheds_after().is_some();
        if !is_withheld && !self.is_done_with_client() {
            cx.wire.to_client.tail().extend_from_slice(frame.bytes);
        }
        if self.handshake.on_broker_method(method, &mut cx.info) && matches!(self.stage, Stage::Handshake) {
            self.stage = Stage::Open { dismiss_at: None };
        }
        if matches!(method, Method::ConnectionClose(close) if is_brokers_failure(close.code)) {
            self.save_buffered(cx);
        }
        match method {
            Method::Blocked { reason } => cx.shedder.on_blocked(reason, &mut cx.timers),
            Method::Unblocked => cx.shedder.on_unblocked(cx.timers.now()),
            Method::UpdateSecretOk => {
                self.new_secret.take().into_iter().for_each(|secret| cx.mover.request(Request::UpdateSecret(secret)))
            }
            Method::ConnectionClose(_) if self.is_done_with_client() => {
                put::close_ok(cx.wire.to_broker.ahead_of_fences(), 0);
                self.finish(cx);
            }
            Method::ConnectionClose(close) => {
                self.channels.abandon(&death::closed_by_broker(close, || Duration::MAX), cx);
                self.channels.end_all(cx);
                self.stage = Stage::BrokerClosing;
            }
            Method::ConnectionCloseOk => self.finish(cx),
            _ => {}
        }
    }

    #[cold]
    pub fn on_reply(&mut self, reply: Reply, cx: &mut Context) {
        let now = cx.now();
        let (Reply::Stored(ticket) | Reply::NotStored(ticket)) = reply else { return cx.shedder.probe_answered(now) };
        cx.shedder.health.copy_was_answered(now);
        self.channels.on_copied(ticket, reply == Reply::Stored(ticket), cx);
    }

    #[cold]
    pub fn tick(&mut self, cx: &mut Context) {
        if !self.is_finished() {
            cx.wire.send_heartbeats(cx.timers.now());
            cx.shedder.tick(&mut cx.wire.to_broker, &mut cx.timers);
            self.channels.tick(cx);
        }
    }

    /// Takes the steps that wait for a condition and not for a frame.
    #[inline]
    pub fn advance(&mut self, client_frames_wait: bool, cx: &mut Context) {
        if let Stage::Open { dismiss_at: Some(_) } = self.stage {
            self.dismiss(cx);
        }
        if self.is_dead_consumer(cx) && !self.reads_client(cx) {
            self.client_lost();
        }
        let (now, is_lost) = (cx.now(), self.client_socket == ClientSocket::Lost && !client_frames_wait);
        match &mut self.stage {
            Stage::Open { .. } if is_lost => self.leave(&Death::Crash(None), cx),
            Stage::Open { .. } => return self.channels.show_next(cx),
            Stage::Handshake | Stage::BrokerClosing if is_lost => self.finish(cx),
            Stage::ClientClosing { .. } if is_lost => self.stay_for_the_broker(cx),
            Stage::ClientClosing { since } => {
                let patience = cx.shedder.sheds_after().unwrap_or_default().saturating_mul(CLOSE_PATIENCE);
                if cx.shedder.gives_up_on(*since, patience, &mut cx.timers) {
                    put::close_ok(cx.wire.to_client.tail(), 0);
                    self.stay_for_the_broker(cx);
                }
            }
            Stage::Dismissed { until } if client_frames_wait || !(is_lost || takes_client_bytes(cx)) => {
                *until = None;
                cx.timers.set_in(Timer::Ending, DISMISSAL_LASTS);
            }
            Stage::Dismissed { until } => match *until.get_or_insert(now + DISMISSAL_LASTS) {
                until if is_lost || now >= until => self.leave(&Death::ByDamper, cx),
                until => cx.timers.set(Timer::Ending, until),
            },
            _ => {}
        }
        if matches!(self.stage, Stage::Leaving) && self.finish_copies(cx) {
            // The broker may drop what it has not read from a socket that just ends: a publish, or one of damper's acks.
            if !(cx.mover.has_copied() || cx.shedder.has_published() || cx.shedder.health.is_backed_up()) {
                return self.finish(cx);
            }
            put_goodbye(&mut cx.wire);
            self.stay_for_the_broker(cx);
        }
        let (info, mut publishing) = cx.info_and_publishing();
        if let Stage::Left(departure) = &mut self.stage
            && departure.must_cut(&mut publishing)
        {
            departure.cut(info, &mut publishing);
            self.finish(cx);
        }
    }

    fn stay_for_the_broker(&mut self, cx: &mut Context) {
        self.channels.end_all(cx);
        let (has_closed, (info, mut publishing)) =
            (matches!(self.stage, Stage::ClientClosing { .. }), cx.info_and_publishing());
        self.stage = Stage::Left(Box::new(Departure::begin(has_closed, &info.shared, &mut publishing)));
    }

    pub fn client_unwritable(&mut self, cx: &mut Context) {
        if self.client_socket == ClientSocket::Up {
            self.client_socket = ClientSocket::Unwritable;
            cx.timers.set(Timer::Ending, cx.timers.now());
        }
    }

    pub fn client_lost(&mut self) {
        self.client_socket = ClientSocket::Lost;
    }

    #[cold]
    pub fn client_faulted(&mut self, fault: &Fault, cx: &mut Context) {
        if let Some(suppressed) = cx.info.shared.connection_lines.admit(cx.now()) {
            let connection = &cx.info.client.connection_name;
            tracing::warn!(cause = %fault, connection, suppressed, "ended a client's connection");
        }
        metrics::counter!("damper_protocol_errors_total", "peer" => "client").increment(1);
        put::close(cx.wire.to_client.tail(), 0, fault.code(), &format!("damper: {fault}"));
        self.client_lost();
        if matches!(self.stage, Stage::Open { .. } | Stage::Dismissed { .. }) {
            self.leave(&Death::ByDamper, cx);
        }
    }

    #[cold]
    pub fn broker_faulted(&mut self, fault: &Fault, cx: &mut Context) {
        if let Some(suppressed) = cx.info.shared.connection_lines.admit(cx.now()) {
            let broker = &cx.info.node.address;
            tracing::warn!(cause = %fault, broker, suppressed, "ended a connection over what the broker sent");
        }
        metrics::counter!("damper_protocol_errors_total", "peer" => "broker").increment(1);
        if !self.is_done_with_client() {
            put::close(cx.wire.to_client.tail(), 0, fault.code(), &format!("damper: from the broker: {fault}"));
        }
        self.break_off(&Death::ByDamper, cx);
    }

    pub fn break_off(&mut self, death: &Death, cx: &mut Context) {
        self.save_buffered(cx);
        self.channels.abandon(death, cx);
        self.finish(cx);
    }

    #[cold]
    fn save_buffered(&mut self, cx: &mut Context) {
        if matches!(self.stage, Stage::Handshake | Stage::BrokerClosing | Stage::Finished) {
            return;
        }
        let (info, mut publishing) = cx.info_and_publishing();
        if let Some(request) = hand_over_buffered(info, &mut publishing) {
            cx.mover.request(request);
        }
    }

    pub fn dismiss(&mut self, cx: &mut Context) {
        let Stage::Open { dismiss_at } = &mut self.stage else {
            if matches!(self.stage, Stage::Handshake | Stage::BrokerClosing) {
                self.finish(cx);
            }
            return;
        };
        let dismiss_at = *dismiss_at.get_or_insert_with(|| {
            cx.now() + if self.channels.cancel_no_ack_consumers(cx) { LAST_DELIVERIES_TIMEOUT } else { Duration::ZERO }
        });
        if cx.now() < dismiss_at {
            return cx.timers.set(Timer::Ending, dismiss_at);
        }
        self.channels.release_consumers(cx);
        let code = AMQPHardError::CONNECTIONFORCED.get_id();
        put::close(cx.wire.to_client.tail(), 0, code, "CONNECTION_FORCED - damper is shutting down");
        self.stage = Stage::Dismissed { until: None };
    }

    #[cold]
    fn leave(&mut self, death: &Death, cx: &mut Context) {
        self.channels.release_consumers(cx);
        self.channels.abandon(death, cx);
        // The connection's close will wait for those.
        if self.channels.has_copies_to_finish() {
            self.channels.cancel_no_ack_consumers(cx);
        }
        cx.timers.end_pause();
        self.stage = Stage::Leaving;
    }

    /// True once the channels have no copy in flight, or it has taken too long.
    #[cold]
    fn finish_copies(&mut self, cx: &mut Context) -> bool {
        let hears_answers = self.is_open();
        let is_busy = self.channels.each().fold(false, |any, channel| channel.finish_copies(hears_answers, cx) | any);
        // Waiting spares a duplicate, which is not worth a message that a no-ack consumer takes meanwhile.
        let is_losing = matches!(self.stage, Stage::Leaving) && cx.wire.closing.lost_deliveries() > 0;
        let is_waiting = is_busy && !is_losing && cx.timers.pause_within(COPIES_TIMEOUT);
        if !is_waiting {
            self.channels.each().for_each(|channel| channel.give_back_failures(cx));
        }
        !is_waiting
    }

    #[cold]
    fn finish(&mut self, cx: &mut Context) {
        self.channels.end_all(cx);
        cx.shedder.on_connection_end();
        match std::mem::replace(&mut self.stage, Stage::Finished) {
            Stage::Finished => return,
            Stage::Left(departure) => {
                departure.into_request().into_iter().for_each(|request| cx.mover.request(request))
            }
            _ => {}
        }
        if cx.shedder.health.is_backed_up() && cx.shedder.has_published() {
            let (bytes, connection) = (cx.wire.to_broker.backlog(), &cx.info.client.connection_name);
            tracing::error!(
                bytes,
                connection,
                "the broker's connection ended with publishes still buffered; they are lost"
            );
            metrics::counter!("damper_buffer_lost_bytes_total").increment(bytes as u64);
        }
    }
}

fn is_within_slack(cx: &Context) -> bool {
    (cx.wire.to_broker.backlog() as u64) < SLACK_BYTES
}

fn takes_client_bytes(cx: &Context) -> bool {
    cx.wire.has_room_for_client_frames() && cx.shedder.takes_client_bytes(cx.wire.to_broker.backlog() as u64, cx.now())
}
