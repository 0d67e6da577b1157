//! Two sessions and their mover, between scripted clients and brokers.
//!
//! Nothing may panic or spin, all output is whole frames, damper never breaks into a message that its peers sent
//! in order, and whatever was leased or attended is given back in the end.
#![no_main]

mod broker;
mod client;
mod content;
mod pipe;
mod relay;
mod settings;
mod side;

use std::rc::Rc;
use std::time::Duration;

use arbitrary::Arbitrary;
use damper_engine::shared::Shared;
use damper_policy::Time;

use self::relay::Relay;
use self::settings::Settings;
use self::side::Side;

const START: Time = Time::from_millis(1_800_000_000_000);
const PAUSES_MILLIS: [u64; 8] = [1, 20, 60, 300, 1_100, 5_500, 70_000, 400_000];
/// Each answer may draw another call, so an exchange is cut off after this many.
const ROUNDS_A_STEP: usize = 24;

#[derive(Arbitrary, Debug)]
struct Script {
    settings: Settings,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Client(client::Act),
    Broker(broker::Act),
    Relay(relay::Act),
    SideBroker(broker::Act),
    Side(side::Act),
    Pause(u8),
    /// Later steps go to the other session. One that has finished connects again.
    Switch,
    Reload(Settings),
}

struct World {
    shared: Rc<Shared>,
    relays: [Relay; 2],
    side: Side,
    sessions: u64,
    now: Time,
}

impl World {
    fn take(&mut self, step: Step, settings: &Settings) {
        let relay = &mut self.relays[0];
        let now = self.now;
        match step {
            Step::Client(act) => relay.peers.client.act(act),
            Step::Broker(act) => relay.peers.broker.act(act, &self.side.broker.published),
            Step::Relay(act) => relay.act(act),
            Step::SideBroker(act) => {
                let published = std::mem::take(&mut self.side.broker.published);
                self.side.broker.act(act, &published);
                self.side.broker.published = published;
            }
            Step::Side(act) => self.side.act(act, now),
            Step::Pause(choice) => {
                self.now = now + Duration::from_millis(pick(&PAUSES_MILLIS, choice));
                self.shared.tidy(self.now);
            }
            Step::Switch => {
                self.relays.swap(0, 1);
                if self.relays[0].is_finished() {
                    self.sessions += 1;
                    let fresh = Relay::new(&self.shared, self.sessions, settings, now);
                    std::mem::replace(&mut self.relays[0], fresh).end(&mut self.side.mover, now);
                }
            }
            Step::Reload(settings) => self.shared.replace_rules(settings.config().rules, now),
        }
        self.settle();
    }

    fn settle(&mut self) {
        for _ in 0..ROUNDS_A_STEP {
            let mut has_worked = self.side.poll(&mut self.relays, self.now);
            for relay in &mut self.relays {
                has_worked |= relay.poll(&mut self.side.mover, self.now);
            }
            if !has_worked {
                return;
            }
        }
    }
}

fn pick<T: Copy>(choices: &[T], choice: u8) -> T {
    choices[usize::from(choice) % choices.len()]
}

libfuzzer_sys::fuzz_target!(|script: Script| {
    let Script { settings, steps } = script;
    let shared = Rc::new(Shared::new(&settings.config()));
    let relays = [0, 1].map(|id| Relay::new(&shared, id, &settings, START));
    let mut world = World { side: Side::new(&shared, START), shared, relays, sessions: 1, now: START };
    world.settle();
    steps.into_iter().for_each(|step| world.take(step, &settings));

    let World { shared, relays, mut side, now, .. } = world;
    relays.into_iter().for_each(|relay| relay.end(&mut side.mover, now));
    drop(side);
    assert_eq!([&shared.bodies, &shared.windows, &shared.backlog].map(|pool| pool.used()), [0; 3], "leases are left");
    assert!(!shared.nodes[0].in_alarm(), "an alarm has outlived its witnesses");
});
