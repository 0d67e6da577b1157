//! A model app that speaks real frames: one connection, which it opens again whenever it loses it.

mod consuming;
mod handover;
mod publishing;
mod settling;
mod worker;

use std::time::Duration;

use damper_codec::{Deframer, Error, Flow, Frame, Kind, Method, TableBuilder, put};
use damper_policy::Time;
use damper_tests::Args;

pub use self::handover::Handover;
use self::worker::{Context, Worker};
use crate::audit::Stream;
use crate::broker::FRAME_MAX;
use crate::env::{Env, seconds, text};
use crate::message::write_flood;
use crate::net::{Read, Socket};
use crate::scenario::{Act, Death, Scenario};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Down {
        dial_at: Time,
    },
    Handshake,
    Open,
    /// Its channels hand back what they have, and close.
    Draining,
    Closing,
    /// It has the broker's close, and first finishes what it is writing.
    Flooding,
    Frozen,
}

pub struct App {
    number: usize,
    phase: Phase,
    pub socket: Option<Socket>,
    pub stream: Stream,
    frames: Deframer,
    out: Vec<u8>,
    workers: Vec<Worker>,
    heartbeat: Duration,
    heard_at: Time,
    heartbeat_at: Time,
    flood_bytes: usize,
    is_retired: bool,
}

impl App {
    pub fn new(number: usize, scenario: &Scenario) -> Self {
        let plan = &scenario.apps[number];
        Self {
            number,
            phase: Phase::Down { dial_at: Time::EPOCH },
            socket: None,
            stream: 0,
            frames: Deframer::default(),
            out: Vec::new(),
            workers: (1..).zip(&plan.roles).map(|(channel, role)| Worker::new(channel, *role)).collect(),
            heartbeat: seconds(plan.heartbeat_seconds.into()),
            heard_at: Time::EPOCH,
            heartbeat_at: Time::EPOCH,
            flood_bytes: 0,
            is_retired: false,
        }
    }

    pub fn has_published_all(&self) -> bool {
        self.out.is_empty() && self.workers.iter().all(Worker::has_published_all)
    }

    pub fn is_gone(&self) -> bool {
        self.is_retired && self.socket.is_none()
    }

    pub fn retire(&mut self) {
        self.is_retired = true;
    }

    /// Does its part of an event.
    pub fn begin(&mut self, act: Act, scenario: &Scenario, env: &mut Env) {
        let is_open = self.phase == Phase::Open;
        let cx = &mut Context { scenario, env, out: &mut self.out, stream: self.stream, app: self.number };
        match act {
            Act::Recover | Act::Purge | Act::Hang => {
                self.workers.iter_mut().for_each(|worker| worker.errands.push(act))
            }
            Act::Deploy if is_open => self.phase = Phase::Draining,
            Act::CloseChannels if is_open => self.workers.iter_mut().for_each(|worker| worker.close_abruptly(cx)),
            Act::Quit if is_open => {
                self.workers.iter_mut().for_each(|worker| worker.give_up(cx.env));
                self.close(env);
            }
            Act::Exit if self.socket.is_some() => self.hang_up(env),
            Act::CrashApp if self.socket.is_some() => self.crash(env),
            Act::Freeze if is_open => {
                env.audit.sever(self.stream);
                self.phase = Phase::Frozen;
            }
            Act::ForceClose { flood_bytes } => self.flood_bytes = flood_bytes,
            _ => {}
        }
    }

    pub fn end_freeze(&mut self, env: &mut Env) {
        if self.phase == Phase::Frozen {
            self.crash(env);
        }
    }

    fn close(&mut self, env: &mut Env) {
        put::close(&mut self.out, 0, 200, "");
        env.audit.closes(self.stream);
        self.phase = Phase::Closing;
    }

    /// It may die in the middle of a frame.
    fn crash(&mut self, env: &mut Env) {
        if !self.out.is_empty() {
            self.out.truncate(env.random.usize(..=self.out.len()));
            env.audit.sever(self.stream);
        }
        self.hang_up(env);
    }

    fn hang_up(&mut self, env: &mut Env) {
        env.trace(format_args!("app{}.{} hangs up", self.number, self.stream));
        self.socket.take().iter().for_each(|socket| socket.write_all(&self.out, env));
        for worker in &mut self.workers {
            worker.give_up(env);
            worker.reset(Time::EPOCH, env);
        }
        env.audit.left(self.stream);
        (self.frames, self.out, env.stirred) = (Deframer::default(), Vec::new(), true);
        self.phase = Phase::Down { dial_at: env.after_millis(20..=300) };
    }

    pub fn step(&mut self, dial: impl FnOnce(Stream, &mut Env) -> Option<Socket>, scenario: &Scenario, env: &mut Env) {
        if self.workers.iter().any(Worker::may_have_job) {
            env.audit.may_have_job(self.number);
        }
        let phase = self.phase;
        match phase {
            Phase::Down { dial_at } if !self.is_retired && env.is_due(dial_at) => {
                self.stream = env.audit.open_stream(self.number);
                self.socket = dial(self.stream, env);
                let redial = Phase::Down { dial_at: env.after_millis(500..=2000) };
                (self.phase, env.stirred) = (if self.socket.is_some() { Phase::Handshake } else { redial }, true);
            }
            Phase::Down { .. } | Phase::Frozen => {}
            Phase::Flooding if self.out.is_empty() || self.socket.as_ref().unwrap().is_closed() => self.hang_up(env),
            Phase::Flooding => {}
            _ if self.read(scenario, env) => self.work(scenario, env),
            _ if self.flood_bytes > 0 => {
                write_flood(&mut self.out, 1, std::mem::take(&mut self.flood_bytes));
                put::close_ok(&mut self.out, 0);
                self.phase = Phase::Flooding;
            }
            _ => self.hang_up(env),
        }
        self.socket.iter().filter(|_| self.phase != Phase::Frozen).for_each(|socket| socket.flush(&mut self.out, env));
    }

    /// Returns whether the connection lives on.
    fn read(&mut self, scenario: &Scenario, env: &mut Env) -> bool {
        match self.socket.as_ref().unwrap().read(env) {
            Read::Nothing => true,
            Read::Ended => {
                env.audit.disconnected(self.stream);
                false
            }
            Read::Bytes(bytes) => {
                self.heard_at = env.now;
                let mut frames = std::mem::take(&mut self.frames);
                if let Err(error) = frames.feed(&bytes, FRAME_MAX, |frame| self.on_frame(frame, scenario, env)) {
                    env.audit.fail(format!("an app got bad frames: {error}"));
                }
                self.frames = frames;
                !self.frames.is_paused()
            }
        }
    }

    fn work(&mut self, scenario: &Scenario, env: &mut Env) {
        if self.phase != Phase::Handshake && !self.heartbeat.is_zero() {
            self.beat(env);
        }
        let farewell = if self.is_retired { Some(Act::Deploy) } else { self.workers[0].farewell() };
        farewell.inspect(|act| self.begin(*act, scenario, env));
        let is_draining = self.phase == Phase::Draining;
        if self.phase != Phase::Open && !is_draining {
            return;
        }
        let cx = &mut Context { scenario, env, out: &mut self.out, stream: self.stream, app: self.number };
        let death = self.workers.iter_mut().find_map(|worker| worker.step(is_draining, cx));
        death.inspect(|death| env.audit.inject_death(*death, self.workers.iter().any(Worker::is_transacted)));
        match death {
            Some(Death::LostSocket) => self.hang_up(env),
            Some(Death::CleanClose) => self.phase = Phase::Draining,
            _ if is_draining && self.workers.iter().all(Worker::is_closed) => {
                self.close(env);
            }
            _ => {}
        }
    }

    fn beat(&mut self, env: &mut Env) {
        if env.is_due(self.heartbeat_at) {
            self.heartbeat_at = env.now + self.heartbeat / 2;
            if self.out.is_empty() {
                put::heartbeat(&mut self.out);
            }
            let is_heard = env.now < self.heard_at + self.heartbeat * 2 || env.audit.is_severed(self.stream);
            env.audit.require(is_heard, 0, "an app missed the heartbeats of a live broker");
        }
    }

    /// Pauses at the end of the connection.
    fn on_frame(&mut self, frame: Frame<'_>, scenario: &Scenario, env: &mut Env) -> Result<Flow, Error> {
        if frame.channel > 0 && self.phase != Phase::Closing {
            let cx = &mut Context { scenario, env, out: &mut self.out, stream: self.stream, app: self.number };
            self.workers[usize::from(frame.channel) - 1].on_frame(frame, cx)?;
        }
        if frame.channel > 0 || frame.kind == Kind::Heartbeat {
            return Ok(Flow::Continue);
        }
        let method = Method::parse(frame.payload)?;
        let name = format!("app{}.{}", self.number, self.stream);
        env.trace_method(format_args!("{name}"), 0, method);
        match method {
            Method::Start { .. } => {
                let mut properties = TableBuilder::default();
                properties.text("connection_name", name).text("product", scenario.apps[self.number].product);
                put::start_ok(&mut self.out, properties.table(), b"PLAIN", b"\0app\0secret");
            }
            Method::Tune(tune) => {
                let tune_ok = Args::method(10, 31).u16(tune.channel_max).u32(tune.frame_max);
                self.out.extend(tune_ok.u16(self.heartbeat.as_secs() as u16).frame(0));
                self.out.extend(Args::method(10, 40).short("/").short("").u8(0).frame(0));
            }
            Method::OpenOk => self.phase = Phase::Open,
            Method::Blocked { .. } | Method::Unblocked => {}
            Method::ConnectionClose(close) if close.code == 320 => {
                env.audit.disconnected(self.stream);
                // The event may have come before the broker knew this connection.
                if !text(close.text).contains("broker forced") {
                    self.flood_bytes = 0;
                }
                if self.flood_bytes == 0 {
                    put::close_ok(&mut self.out, 0);
                }
                return Ok(Flow::Pause);
            }
            Method::ConnectionClose(close) => env.audit.fail(format!("an app was thrown out: {}", text(close.text))),
            Method::ConnectionCloseOk if self.phase == Phase::Closing => return Ok(Flow::Pause),
            other => env.audit.fail(format!("an app got an unexpected connection method: {other:?}")),
        }
        Ok(Flow::Continue)
    }
}
