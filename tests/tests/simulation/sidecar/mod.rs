//! One damper process. It runs the real sessions and mover on the server's drivers, and wakes each only for
//! what would wake its task, so that a missed wake-up shows as a hang.

mod relay;
mod side;

use std::rc::Rc;
use std::time::Duration;

use damper_codec::PROTOCOL_HEADER;
use damper_engine::Settings;
use damper_engine::mover::SessionId;
use damper_engine::session::Session;
use damper_engine::shared::Shared;
use damper_policy::{Mode, Rules, Time};

use self::relay::{Process, Relay};
use self::side::Side;
use crate::audit::{Pace, Stream};
use crate::broker::Broker;
use crate::env::Env;
use crate::net::{Network, Socket};
use crate::scenario::{LOG, Proxy, Scenario};

/// The largest message in any scenario, with its headers and overheads.
const MESSAGE_BYTES: u64 = 8 << 10;
/// What a connection may buffer before plain back-pressure sets in.
const SLACK_BYTES: u64 = 256 << 10;

pub struct Sidecar {
    pub number: usize,
    pub is_stopping: bool,
    relays: Vec<Relay>,
    side: Option<Side>,
    shared: Rc<Shared>,
    last_id: SessionId,
    network: Network,
    forges_confirms: bool,
    pace: Pace,
}

impl Sidecar {
    pub fn new(number: usize, scenario: &Scenario) -> Self {
        let (service, observe) = (format!("mover{number}"), scenario.proxy == Proxy::Observing);
        let mut settings = Settings { service, observe, shed: scenario.shed, ..Settings::default() };
        let (mut defaults, mut off) = (scenario.rules.clone(), scenario.rules.clone());
        defaults.retry.mode = if observe { Mode::Observe } else { defaults.retry.mode };
        defaults.retry.max_outage *= u32::from(!scenario.gives_up_at_once);
        off.retry.mode = Mode::Off;
        settings.rules = Rules { defaults, queues: vec![(LOG.to_owned(), off)] };
        settings.body_memory_bytes = scenario.body_memory_bytes;
        Self {
            number,
            is_stopping: false,
            relays: Vec::new(),
            side: None,
            shared: Rc::new(Shared::new(&settings)),
            last_id: 0,
            network: scenario.network,
            forges_confirms: scenario.forges_confirms,
            pace: Pace::default(),
        }
    }

    pub fn accept(&mut self, stream: Stream, broker: &mut Broker, env: &mut Env) -> Option<Socket> {
        let broker = if self.is_stopping { None } else { broker.dial(env.now) }?;
        broker.write_all(PROTOCOL_HEADER, env);
        let [client, theirs] = Socket::pair(self.network);
        self.last_id += 1;
        let session = Session::new(self.shared.clone(), 0, env.random.u64(..), env.now);
        self.relays.push(Relay::new(self.last_id, session, client, broker, stream));
        Some(theirs)
    }

    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.relays.iter_mut().for_each(|relay| relay.is_woken = true);
    }

    pub fn cut_upstream(&self, stream: Stream) {
        self.relays.iter().filter(|relay| relay.peers.stream == stream).for_each(|relay| relay.peers.broker.cut());
    }

    pub fn cut_side(&self) {
        self.side.iter().flat_map(|side| &side.socket).for_each(Socket::cut);
    }

    pub fn has_sessions(&self) -> bool {
        !self.relays.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.relays.is_empty() && self.side.is_none()
    }

    pub fn tidy(&self, now: Time) {
        self.shared.tidy(now);
    }

    /// Returns whether it did anything.
    pub fn step(&mut self, broker: &mut Broker, env: &mut Env) -> bool {
        let mut has_worked = false;
        for at in (0..self.relays.len()).rev() {
            if self.relays[at].is_ready(env) {
                self.drive_relay(at, env);
                self.check_bounds(env);
                has_worked = true;
            }
        }
        self.drive_mover(broker, env) || has_worked
    }

    fn drive_relay(&mut self, at: usize, env: &mut Env) {
        let process = Process { side: &mut self.side, shared: &self.shared, forges_confirms: self.forges_confirms };
        self.relays[at].step(process, self.is_stopping, env);
        if self.relays[at].driver.session.is_finished() {
            self.relays.remove(at).say_last_words(env);
            self.side.iter_mut().for_each(|side| side.is_woken = true);
        }
    }

    fn drive_mover(&mut self, broker: &mut Broker, env: &mut Env) -> bool {
        let Some(side) = &mut self.side else { return false };
        if self.is_stopping && self.relays.is_empty() && !std::mem::replace(&mut side.is_stopping, true) {
            side.mover.shut_down(env.now);
            side.is_woken = true;
        }
        if !side.is_ready(env) {
            return false;
        }
        for (id, reply) in side.step(broker, &mut self.pace, env) {
            env.trace(format_args!("mover{} replies {reply:?}", self.number));
            self.relays.iter_mut().filter(|relay| relay.peers.id == id).for_each(|relay| relay.peers.mail.push(reply));
        }
        if side.mover.is_idle() && !self.relays.iter().any(|relay| relay.peers.is_attached) {
            (self.side, env.stirred) = (None, true);
        }
        true
    }

    /// A budget may be overdrawn by one read for each connection. What a session has to send is measured too, in case
    /// it does not book it.
    fn check_bounds(&self, env: &mut Env) {
        let (shared, relays) = (&self.shared, self.relays.len() as u64 + 1);
        let read = self.network.capacity_bytes as u64 + MESSAGE_BYTES;
        let buffer = |connections: u64| shared.backlog.limit * 2 + connections * (SLACK_BYTES + read);
        let unsent = self.relays.iter().map(|relay| relay.driver.session.for_broker().len() as u64).max().unwrap_or(0);
        let bounds = [
            (shared.bodies.used(), shared.bodies.limit + relays * read * 2, "kept bodies are over their bound"),
            (shared.windows.used(), shared.windows.limit + MESSAGE_BYTES, "windows are over their bound"),
            (shared.backlog.used(), buffer(relays), "the buffer is over its bound"),
            (unsent, buffer(1), "the buffer is over its bound"),
        ];
        bounds.into_iter().for_each(|(used, bound, violation)| env.audit.require(used <= bound, 0, violation));
    }

    pub fn check_leases(&self, env: &mut Env) {
        let shared = &self.shared;
        let used = [&shared.bodies, &shared.windows, &shared.backlog].map(|pool| pool.used());
        // An alarm outlasts a blocked connection that the broker has ended, and the run may be over before it lapses.
        shared.tidy(env.now + Duration::from_secs(3));
        if used != [0; 3] || shared.nodes[0].in_alarm() {
            env.audit.fail(format!("an idle sidecar still has leases or an alarm: {used:?}"));
        }
    }
}
