//! One run: the clock's loop, the events, and the checks at the end.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use damper_policy::Time;

use crate::app::{App, write_message};
use crate::audit::{Audit, Totals};
use crate::broker::Broker;
use crate::env::{Env, START};
use crate::scenario::{Event, JOBS, Scenario};
use crate::sidecar::Sidecar;

/// No honest exchange takes this many rounds without the clock moving.
const MAX_ROUNDS_AN_INSTANT: u32 = 20_000;
/// The wait queue is served for a minute after the last app.
const WINDS_DOWN_WITHIN: Duration = Duration::from_secs(120);

pub struct World<'a> {
    scenario: &'a Scenario,
    env: Env,
    broker: Broker,
    sidecars: Vec<Sidecar>,
    apps: Vec<App>,
}

/// The totals, or the first promise that was broken.
pub fn run(scenario: &Scenario, tracing: bool) -> Result<Totals, String> {
    catch_unwind(AssertUnwindSafe(|| World::new(scenario, tracing).run())).unwrap_or_else(|_| Err("a panic".to_owned()))
}

impl<'a> World<'a> {
    fn new(scenario: &'a Scenario, tracing: bool) -> Self {
        let (random, audit) = (fastrand::Rng::with_seed(scenario.seed), Audit::new(scenario));
        let mut env = Env { now: START, next: START, stirred: false, random, tracing, audit };
        let mut broker = Broker::new(scenario);
        for _ in 0..scenario.backlog {
            let mut publish = Vec::new();
            write_message(&mut publish, 1, JOBS, scenario.largest_body_bytes, scenario, &mut env);
            broker.preload(&publish, &mut env);
        }
        let sidecars = (0..scenario.sidecars).map(|number| Sidecar::new(number, scenario, START)).collect();
        let apps = (0..scenario.apps.len()).map(|number| App::new(number, scenario)).collect();
        Self { scenario, env, broker, sidecars, apps }
    }

    fn run(mut self) -> Result<Totals, String> {
        for (after, event) in &self.scenario.events {
            self.run_until(START + *after, |_| false)?;
            self.apply(*event);
        }
        let is_done = |world: &Self| world.broker.store.is_drained() && world.apps.iter().all(App::has_published_all);
        self.finish(self.scenario.patience, "the work never finished", |world| {
            is_done(world) && !world.sidecars.iter().any(|sidecar| sidecar.is_stopping)
        })?;
        self.apps.iter_mut().for_each(App::retire);
        self.finish(WINDS_DOWN_WITHIN, "an app or a session never finished closing", |world| {
            world.apps.iter().all(App::is_gone) && world.sidecars.iter().all(|sidecar| sidecar.relays.is_empty())
        })?;
        if !self.env.one_in(8) {
            self.sidecars.iter_mut().for_each(Sidecar::stop);
        }
        self.finish(WINDS_DOWN_WITHIN, "a mover never went idle", |world| {
            world.sidecars.iter().all(Sidecar::is_idle) && world.broker.connections.is_empty()
        })?;
        self.sidecars.iter().for_each(|sidecar| sidecar.check_leases(&mut self.env));
        self.env.audit.close_books();
        self.env.audit.violation.map_or(Ok(self.env.audit.totals), Err)
    }

    fn finish(&mut self, within: Duration, violation: &str, is_done: impl Fn(&Self) -> bool) -> Result<(), String> {
        self.run_until(self.env.now + within, is_done)?.then_some(()).ok_or_else(|| violation.to_owned())
    }

    /// Returns whether `is_done` came before the deadline.
    fn run_until(&mut self, deadline: Time, is_done: impl Fn(&Self) -> bool) -> Result<bool, String> {
        loop {
            self.settle_instant()?;
            if is_done(self) {
                return Ok(true);
            }
            if self.env.now >= deadline {
                return Ok(false);
            }
            self.env.now = self.env.next.min(deadline);
        }
    }

    fn settle_instant(&mut self) -> Result<(), String> {
        let Self { scenario, env, broker, sidecars, apps } = self;
        for _ in 0..MAX_ROUNDS_AN_INSTANT {
            (env.next, env.stirred) = (Time::NEVER, false);
            apps.iter_mut().for_each(|app| app.step(&mut sidecars[app.sidecar], broker, scenario, env));
            for sidecar in sidecars.iter_mut() {
                sidecar.step(broker, env);
                if sidecar.is_stopping && sidecar.is_idle() {
                    sidecar.check_leases(env);
                    (*sidecar, env.stirred) = (Sidecar::new(sidecar.number, scenario, env.now), true);
                }
            }
            broker.step(env);
            if let Some(violation) = env.audit.violation.take() {
                return Err(violation);
            }
            if !env.stirred {
                return Ok(());
            }
        }
        Err("a timer is always due, or frames go round without end".to_owned())
    }

    fn apply(&mut self, event: Event) {
        let Self { scenario, env, broker, sidecars, apps } = self;
        let app = env.random.usize(..apps.len());
        let sidecar = &mut sidecars[apps[app].sidecar];
        env.trace(format_args!("EVENT {event:?} (app{app}, mover{})", sidecar.number));
        let (relay, faults) = (env.random.choice(&sidecar.relays), &mut env.audit.faults);
        faults.any += u32::from(!matches!(event, Event::Deploy | Event::Recover));
        faults.app_deaths += u32::from(matches!(event, Event::CrashApp | Event::CutClient));
        faults.sidecar_restarts += u32::from(matches!(event, Event::KillSidecar | Event::StopSidecar));
        match event {
            Event::Deploy => apps[app].deploy(),
            Event::Recover => apps[app].recover(),
            Event::CrashApp => apps[app].crash(env),
            Event::KillSidecar => {
                sidecar.relays.iter().for_each(|relay| env.audit.sever(relay.stream));
                *sidecar = Sidecar::new(sidecar.number, scenario, env.now);
            }
            Event::StopSidecar => sidecar.stop(),
            Event::CutClient | Event::CutUpstream => {
                let Some(relay) = relay else { return };
                env.audit.sever(relay.stream);
                let socket = if event == Event::CutClient { relay.client.as_ref() } else { Some(&relay.broker) };
                socket.inspect(|socket| socket.cut());
            }
            Event::CutSide => sidecar.side.iter().flat_map(|side| &side.socket).for_each(|socket| socket.cut()),
            Event::BrokerDown(is_down) => broker.set_down(is_down, env),
            Event::Alarm(in_alarm) => broker.set_alarm(in_alarm),
            Event::Stall(takes) => broker.set_publish_time(takes, env.now),
            Event::Bound(queue, bound) => drop(broker.store.bounds.insert(queue, bound)),
            Event::DeleteQueue(queue) => broker.delete_queue(queue, env),
            Event::DeleteExchange => broker.store.exchanges.clear(),
            Event::Unbind(queue) => broker.store.unbind(queue),
        }
    }
}
