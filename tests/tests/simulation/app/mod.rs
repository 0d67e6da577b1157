//! A model app that speaks real frames: one connection, which it opens again whenever it loses it.

mod consuming;
mod publishing;
mod worker;

use damper_codec::{Deframer, Error, Flow, Frame, Kind, Method, TableBuilder, put};
use damper_policy::Time;
use damper_tests::Args;

pub use self::publishing::write_message;
use self::worker::{Context, Worker};
use crate::audit::Stream;
use crate::broker::{Broker, FRAME_MAX};
use crate::env::{Env, text};
use crate::net::{Read, Socket};
use crate::scenario::{Death, Scenario};
use crate::sidecar::Sidecar;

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
}

pub struct App {
    number: usize,
    pub sidecar: usize,
    phase: Phase,
    socket: Option<Socket>,
    stream: Stream,
    frames: Deframer,
    out: Vec<u8>,
    workers: Vec<Worker>,
    is_retired: bool,
}

impl App {
    pub fn new(number: usize, scenario: &Scenario) -> Self {
        Self {
            number,
            sidecar: number % scenario.sidecars,
            phase: Phase::Down { dial_at: Time::EPOCH },
            socket: None,
            stream: 0,
            frames: Deframer::default(),
            out: Vec::new(),
            workers: (1..).zip(&scenario.apps[number]).map(|(channel, role)| Worker::new(channel, *role)).collect(),
            is_retired: false,
        }
    }

    pub fn has_published_all(&self) -> bool {
        self.out.is_empty() && self.workers.iter().all(Worker::has_published_all)
    }

    pub fn is_gone(&self) -> bool {
        self.is_retired && self.socket.is_none()
    }

    pub fn deploy(&mut self) {
        if self.phase == Phase::Open {
            self.phase = Phase::Draining;
        }
    }

    pub fn retire(&mut self) {
        self.is_retired = true;
    }

    pub fn recover(&mut self) {
        self.workers.iter_mut().for_each(|worker| worker.wants_recover = true);
    }

    /// It may die in the middle of a frame.
    pub fn crash(&mut self, env: &mut Env) {
        self.out.truncate(env.random.usize(..=self.out.len()));
        env.audit.sever(self.stream);
        self.hang_up(env);
    }

    fn hang_up(&mut self, env: &mut Env) {
        env.trace(format_args!("app{}.{} hangs up", self.number, self.stream));
        self.socket.take().iter().for_each(|socket| socket.write_all(&self.out, env));
        self.workers.iter_mut().for_each(|worker| worker.reset(Time::EPOCH));
        (self.frames, self.out, env.stirred) = (Deframer::default(), Vec::new(), true);
        self.phase = Phase::Down { dial_at: env.after_millis(20..=300) };
    }

    pub fn step(&mut self, sidecar: &mut Sidecar, broker: &mut Broker, scenario: &Scenario, env: &mut Env) {
        if let Phase::Down { dial_at } = self.phase {
            if !self.is_retired && env.is_due(dial_at) {
                self.stream = env.audit.open_stream();
                self.socket = sidecar.accept(self.stream, broker, env);
                let redial = Phase::Down { dial_at: env.after_millis(500..=2000) };
                (self.phase, env.stirred) = (if self.socket.is_some() { Phase::Handshake } else { redial }, true);
            }
            return;
        }
        match self.socket.as_ref().unwrap().read(env) {
            Read::Nothing => {}
            Read::Ended => {
                env.audit.require(env.audit.faults.any > 0, 0, "an app lost its connection without a fault");
                return self.hang_up(env);
            }
            Read::Bytes(bytes) => {
                let mut frames = std::mem::take(&mut self.frames);
                if let Err(error) = frames.feed(&bytes, FRAME_MAX, |frame| self.on_frame(frame, scenario, env)) {
                    env.audit.fail(format!("an app got bad frames: {error}"));
                }
                if frames.is_paused() {
                    return self.hang_up(env);
                }
                self.frames = frames;
            }
        }
        if self.is_retired {
            self.deploy();
        }
        self.work(scenario, env);
        self.socket.iter().for_each(|socket| socket.flush(&mut self.out, env));
    }

    fn work(&mut self, scenario: &Scenario, env: &mut Env) {
        let is_draining = self.phase == Phase::Draining;
        if self.phase != Phase::Open && !is_draining {
            return;
        }
        let cx = &mut Context { scenario, env, out: &mut self.out, stream: self.stream, sidecar: self.sidecar };
        match self.workers.iter_mut().find_map(|worker| worker.step(is_draining, cx)) {
            Some(Death::LostSocket) => {
                env.audit.faults.deaths_in_transactions += u32::from(self.workers.iter().any(Worker::is_transacted));
                self.hang_up(env);
            }
            Some(Death::CleanClose) => self.phase = Phase::Draining,
            _ if is_draining && self.workers.iter().all(Worker::is_closed) => {
                put::close(&mut self.out, 0, 200, "");
                self.phase = Phase::Closing;
            }
            _ => {}
        }
    }

    /// Pauses at the end of the connection.
    fn on_frame(&mut self, frame: Frame<'_>, scenario: &Scenario, env: &mut Env) -> Result<Flow, Error> {
        if frame.channel > 0 {
            let cx = &mut Context { scenario, env, out: &mut self.out, stream: self.stream, sidecar: self.sidecar };
            self.workers[usize::from(frame.channel) - 1].on_frame(frame, self.number, cx)?;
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
                put::start_ok(
                    &mut self.out,
                    properties.text("connection_name", name).table(),
                    b"PLAIN",
                    b"\0app\0secret",
                );
            }
            Method::Tune(tune) => {
                self.out.extend(Args::method(10, 31).u16(tune.channel_max).u32(tune.frame_max).u16(0).frame(0));
                self.out.extend(Args::method(10, 40).short("/").short("").u8(0).frame(0));
            }
            Method::OpenOk => self.phase = Phase::Open,
            Method::Blocked { .. } | Method::Unblocked => {}
            Method::ConnectionClose(close) if close.code == 320 => {
                put::close_ok(&mut self.out, 0);
                return Ok(Flow::Pause);
            }
            Method::ConnectionClose(close) => env.audit.fail(format!("an app was thrown out: {}", text(close.text))),
            Method::ConnectionCloseOk if self.phase == Phase::Closing => return Ok(Flow::Pause),
            other => env.audit.fail(format!("an app got an unexpected connection method: {other:?}")),
        }
        Ok(Flow::Continue)
    }
}
