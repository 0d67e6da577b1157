//! What a seed stands for: the settings, the apps, the messages and the events.

use std::ops::Range;
use std::time::Duration;

use damper_codec::Outcome;
use damper_policy::{Mode, QueueRules, QueueType, Retry, Shed, Unconfirmed};
use fastrand::Rng;

use crate::env::millis;
use crate::net::Network;

pub const MAX_SIDECARS: usize = 3;
pub const LARGE_BODY_BUDGET: u64 = 32 << 20;

pub const JOBS: &str = "jobs";
/// The app's own dead-letter queue, which expires into `JOBS`.
pub const DELAY: &str = "jobs.delay";
pub const WAIT: &str = "jobs.damper-wait";
pub const FAILED: &str = "jobs.failed";
/// Nobody consumes it.
pub const RESULTS: &str = "results";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Nature {
    #[default]
    Healthy,
    /// Fails this many times.
    Failing(u32),
    /// Kills its consumer.
    Killer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    LostSocket,
    ChannelError,
    /// As pika does: hands back what it had prefetched, cancels and closes.
    CleanClose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assurance {
    None,
    Confirms,
    Transactions,
}

#[derive(Clone, Copy, Debug)]
pub struct Consuming {
    pub polls: bool,
    pub prefetch: u16,
    pub on_failure: Outcome,
    /// Above 1 it settles with `multiple`.
    pub batch: usize,
    pub handling_millis: u64,
    pub publishes_results: bool,
    pub death: Death,
}

#[derive(Clone, Copy, Debug)]
pub struct Publishing {
    pub queue: &'static str,
    pub count: u32,
    pub bytes: usize,
    pub burst: u32,
    pub pause_millis: u64,
}

/// What an app does on one channel.
#[derive(Clone, Copy, Debug)]
pub struct Role {
    pub assurance: Assurance,
    pub consuming: Option<Consuming>,
    pub publishing: Option<Publishing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// An app hands back what it has, and restarts. Like `Recover`, it is no fault.
    Deploy,
    Recover,
    CrashApp,
    KillSidecar,
    StopSidecar,
    CutClient,
    CutUpstream,
    CutSide,
    BrokerDown(bool),
    Alarm(bool),
    /// The broker takes this long over each publish.
    Stall(Duration),
    Bound(&'static str, usize),
    DeleteQueue(&'static str),
    DeleteExchange,
    Unbind(&'static str),
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub sidecars: usize,
    pub rules: QueueRules,
    pub shed: Shed,
    pub body_memory_bytes: u64,
    pub network: Network,
    pub is_version_4: bool,
    pub is_quorum: bool,
    pub confirm_millis: u64,
    /// Each app's channels. App `n` is behind sidecar `n % sidecars`.
    pub apps: Vec<Vec<Role>>,
    pub backlog: u32,
    pub largest_body_bytes: usize,
    /// Each message draws one.
    pub natures: Vec<Nature>,
    /// Every handler fails during it.
    pub outage: Range<Duration>,
    /// In order of time.
    pub events: Vec<(Duration, Event)>,
    /// How long the work may take after the last event.
    pub patience: Duration,
    /// The driver tells each session that its copy is stored as soon as it asks.
    pub forges_confirms: bool,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Scenario {
    pub fn short(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let (sidecars, sheds) = (pick(random, &[1, 1, 2, MAX_SIDECARS]), random.u8(..5) == 0);
        let (requeue, discard) = (Outcome::Requeue, Outcome::Discard);
        let manners = pick(random, &[[requeue; 2], [requeue; 2], [requeue; 2], [discard; 2], [requeue, discard]]);
        let mut apps: Vec<Vec<Role>> = (0..sidecars + usize::from(random.u8(..4) == 0))
            .map(|_| (0..pick(random, &[1, 1, 1, 2])).map(|_| consumer(random, &manners)).collect())
            .collect();
        for _ in 0..u8::from(sheds) + u8::from(random.u8(..3) == 0) {
            let (role, app) = (publisher(random, sheds), random.usize(..apps.len() * 2));
            match apps.get_mut(app) {
                Some(roles) => roles.push(role),
                None => apps.push(vec![role]),
            }
        }
        let mut natures = vec![Nature::Healthy; random.usize(1..6)];
        natures.extend([Nature::Failing(random.u32(1..4)), Nature::Failing(u32::MAX)]);
        // Only a polled suspect is isolated, so a poller beside a consumer can keep a killer from being alone.
        let can_name_killer = !apps.iter().any(|roles| polls_in_company(roles));
        natures.extend((random.u8(..4) == 0 && can_name_killer).then_some(Nature::Killer));
        let retry = Retry {
            mode: pick(random, &[Mode::Wait, Mode::Wait, Mode::Wait, Mode::Hold]),
            max_attempts: pick(random, &[1, 2, 3, 3, 5]),
            backoff: millis(pick(random, &[10, 200, 1000])),
            max_backoff: millis(pick(random, &[2000, 20_000])),
            rate: pick(random, &[20.0, 100.0]),
            outage_rate: pick(random, &[5.0, 20.0]),
            queue_type: pick(random, &[QueueType::Quorum, QueueType::Classic]),
            ..Retry::default()
        };
        let outage_from = millis(random.u64(..1000));
        Self {
            seed,
            sidecars,
            rules: QueueRules { retry, ..QueueRules::default() },
            shed: Shed {
                after: Some(millis(1000)).filter(|_| random.u8(..16) > 0),
                buffer_bytes: pick(random, &[4 << 10, 32 << 10, 16 << 20]),
                unconfirmed: pick(random, &[Unconfirmed::Close, Unconfirmed::Close, Unconfirmed::Block]),
            },
            body_memory_bytes: pick(random, &[1500, 8000, LARGE_BODY_BUDGET, LARGE_BODY_BUDGET, LARGE_BODY_BUDGET]),
            network: Network {
                latency_millis: pick(random, &[0, 1, 3, 12]),
                capacity_bytes: pick(random, &[2 << 10, 16 << 10, 64 << 10]),
                splits: true,
            },
            is_version_4: random.bool(),
            is_quorum: random.bool(),
            confirm_millis: pick(random, &[1, 10, 80]),
            apps,
            backlog: if random.u8(..100) == 0 { 150 } else { random.u32(1..16) },
            largest_body_bytes: pick(random, &[16, 16, 300, 6000]),
            natures,
            outage: outage_from..outage_from + millis(pick(random, &[0, 0, 0, 2000])),
            events: events(random, sheds),
            patience: Duration::from_secs(900),
            forges_confirms: false,
        }
    }

    /// With the default settings, a dependency is down while `count` messages arrive in 20 minutes.
    pub fn outage(count: u32) -> Self {
        let lasts = Duration::from_secs(20 * 60);
        let consuming = Consuming {
            polls: false,
            prefetch: 250,
            on_failure: Outcome::Requeue,
            batch: 1,
            handling_millis: 0,
            publishes_results: false,
            death: Death::LostSocket,
        };
        let burst = count.div_ceil(lasts.as_secs() as u32);
        let publishing = Publishing { queue: JOBS, count, bytes: 16, burst, pause_millis: 1000 };
        Self {
            seed: 0,
            sidecars: 1,
            rules: QueueRules::default(),
            shed: Shed::default(),
            body_memory_bytes: LARGE_BODY_BUDGET,
            network: Network { latency_millis: 0, capacity_bytes: 256 << 10, splits: false },
            is_version_4: true,
            is_quorum: true,
            confirm_millis: 1,
            apps: vec![
                vec![Role { assurance: Assurance::None, consuming: Some(consuming), publishing: None }],
                vec![Role { assurance: Assurance::None, consuming: None, publishing: Some(publishing) }],
            ],
            backlog: 0,
            largest_body_bytes: 16,
            natures: vec![Nature::Healthy],
            outage: Duration::ZERO..lasts,
            events: Vec::new(),
            patience: lasts * 4,
            forges_confirms: false,
        }
    }

    pub fn has_small_body_budget(&self) -> bool {
        self.body_memory_bytes < LARGE_BODY_BUDGET
    }

    /// Whether every publish with confirms must get a prompt answer. At twice a small buffer, damper stops reading.
    pub fn never_blocks(&self) -> bool {
        self.shed.after.is_some() && self.shed.unconfirmed == Unconfirmed::Close && self.shed.buffer_bytes > 1 << 20
    }

    pub fn dead_letters(&self) -> bool {
        self.fails_by(Outcome::Discard)
    }

    pub fn requeues(&self) -> bool {
        self.fails_by(Outcome::Requeue)
    }

    pub fn consumers(&self) -> impl Iterator<Item = Consuming> {
        self.apps.iter().flatten().filter_map(|role| role.consuming)
    }

    fn fails_by(&self, outcome: Outcome) -> bool {
        self.consumers().any(|consuming| consuming.on_failure == outcome)
    }
}

fn polls_in_company(roles: &[Role]) -> bool {
    let mut consumers = roles.iter().filter_map(|role| role.consuming);
    consumers.clone().count() > 1 && consumers.any(|consuming| consuming.polls)
}

fn consumer(random: &mut Rng, manners: &[Outcome]) -> Role {
    let consuming = Consuming {
        polls: random.u8(..8) == 0,
        prefetch: pick(random, &[0, 1, 3, 10]),
        on_failure: pick(random, manners),
        batch: pick(random, &[1, 1, 4]),
        handling_millis: pick(random, &[0, 5, 60]),
        publishes_results: random.u8(..4) == 0,
        death: pick(random, &[Death::LostSocket, Death::ChannelError, Death::CleanClose]),
    };
    let assurances = [Assurance::None, Assurance::None, Assurance::None, Assurance::Confirms, Assurance::Transactions];
    Role { assurance: pick(random, &assurances), consuming: Some(consuming), publishing: None }
}

fn publisher(random: &mut Rng, floods: bool) -> Role {
    let (queue, count, bytes) =
        if floods { (RESULTS, random.u32(10..60), pick(random, &[16, 1000, 6000])) } else { (JOBS, 8, 16) };
    let publishing =
        Publishing { queue, count, bytes, burst: random.u32(1..5), pause_millis: pick(random, &[20, 100, 400]) };
    let assurances =
        [Assurance::None, Assurance::None, Assurance::Confirms, Assurance::Confirms, Assurance::Transactions];
    Role { assurance: pick(random, &assurances), consuming: None, publishing: Some(publishing) }
}

fn events(random: &mut Rng, sheds: bool) -> Vec<(Duration, Event)> {
    let when = |random: &mut Rng| {
        let horizon = pick(random, &[200, 1000, 4000]);
        millis(random.u64(..horizon))
    };
    let mut events: Vec<_> = (0..pick(random, &[0, 0, 1, 3]))
        .map(|_| (when(random), pick(random, &[Event::Deploy, Event::Recover])))
        .collect();
    for number in 0..pick(random, &[0, 0, 1, 2, 4]) + u8::from(sheds) {
        let (at, queue) = (when(random), pick(random, &[JOBS, WAIT, FAILED]));
        let (fault, mend) = match random.u8(..if sheds && number == 0 { 2 } else { 15 }) {
            0 => (Event::Alarm(true), Some(Event::Alarm(false))),
            1 => (Event::Stall(millis(pick(random, &[100, 700, 60_000]))), Some(Event::Stall(Duration::ZERO))),
            2 => (Event::BrokerDown(true), Some(Event::BrokerDown(false))),
            3..=5 => (Event::Bound(queue, random.usize(..3)), Some(Event::Bound(queue, usize::MAX))),
            6 => (Event::DeleteQueue(pick(random, &[WAIT, FAILED])), None),
            7 => (Event::DeleteExchange, None),
            8 => (Event::Unbind(queue), None),
            9 => (Event::CrashApp, None),
            10 => (Event::KillSidecar, None),
            11 => (Event::StopSidecar, None),
            12 => (Event::CutClient, None),
            13 => (Event::CutUpstream, None),
            _ => (Event::CutSide, None),
        };
        events.push((at, fault));
        events.extend(mend.map(|mend| (at + millis(pick(random, &[100, 1500, 1500, 4000, 4000, 8000, 35_000])), mend)));
    }
    events.sort_by_key(|(at, _)| *at);
    events
}
