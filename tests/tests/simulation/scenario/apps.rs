//! The habits of an app.

use fastrand::Rng;

use super::seeds::pick;
use super::{Act, JOBS, LOG, MAIL, RESULTS};

pub const AMQPLIB: &str = "amqplib";
pub const PIKA: &str = "Pika Python Client Library";

#[derive(Clone, Debug)]
pub struct AppPlan {
    /// What its library calls itself.
    pub product: &'static str,
    /// One for each channel.
    pub roles: Vec<Role>,
    pub heartbeat_seconds: u16,
}

/// What an app does on one channel.
#[derive(Clone, Copy, Debug)]
pub struct Role {
    pub assurance: Assurance,
    pub habit: Habit,
    pub consuming: Option<Consuming>,
    pub publishing: Option<Publishing>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Assurance {
    #[default]
    None,
    Confirms,
    Transactions,
}

/// What a channel does about the answers to its publishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Habit {
    /// It does not wait for them. A publisher notes a nack when it comes, and a worker has acked its job by then.
    GoesOn,
    /// It is a request thread, which passes a nack on.
    WaitsForConfirms,
    NeverLooks,
    /// Its handler waits while another connection publishes the result, and acks the job even after a nack.
    HandsResultsOver,
    /// It is that other connection.
    PublishesForOthers,
}

#[derive(Clone, Copy, Debug)]
pub struct Consuming {
    pub queue: &'static str,
    /// Consumed on the same channel.
    pub second_queue: Option<&'static str>,
    pub polls: bool,
    pub no_ack: bool,
    pub prefetch: u16,
    pub on_failure: OnFailure,
    /// Above 1 it settles with `multiple`.
    pub batch: usize,
    /// One message that fails takes its batch with it.
    pub fails_whole_batch: bool,
    pub handling_millis: u64,
    /// How long it keeps a batch or a transaction open for more deliveries.
    pub linger_millis: u64,
    pub publishes_results: bool,
    pub death: Death,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFailure {
    Requeue,
    DeadLetter,
    /// As Celery does: publishes a retry, and acks whatever becomes of that.
    Republish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    LostSocket,
    ChannelError,
    /// As pika does: hands back what it had prefetched, cancels and closes.
    CleanClose,
}

#[derive(Clone, Copy, Debug)]
pub struct Publishing {
    pub queue: &'static str,
    pub count: u32,
    pub bytes: usize,
    pub burst: u32,
    pub pause_millis: u64,
    /// How it ends its connection after each burst, as a web request does.
    pub then: Option<Act>,
}

impl AppPlan {
    pub(super) fn draw(random: &mut Rng, roles: Vec<Role>) -> Self {
        Self { product: "model", roles, heartbeat_seconds: pick(random, &[0, 0, 2, 60]) }
    }

    pub fn queues(&self) -> impl Iterator<Item = &'static str> {
        self.roles.iter().filter_map(|role| role.consuming).flat_map(Consuming::queues)
    }

    pub(super) fn polls_in_company(&self) -> bool {
        let mut consumers = self.roles.iter().filter_map(|role| role.consuming);
        consumers.clone().count() > 1 && consumers.any(|consuming| consuming.polls)
    }
}

impl Consuming {
    pub(super) fn plain(queue: &'static str) -> Self {
        Self {
            queue,
            second_queue: None,
            polls: false,
            no_ack: false,
            prefetch: 250,
            on_failure: OnFailure::Requeue,
            batch: 1,
            fails_whole_batch: false,
            handling_millis: 0,
            linger_millis: 0,
            publishes_results: false,
            death: Death::LostSocket,
        }
    }

    pub fn queues(self) -> impl Iterator<Item = &'static str> {
        [self.queue].into_iter().chain(self.second_queue)
    }
}

impl Role {
    pub fn publishes(&self) -> bool {
        let publishes_in_jobs = |it: Consuming| it.publishes_results || it.on_failure == OnFailure::Republish;
        self.publishing.is_some() || self.consuming.is_some_and(publishes_in_jobs)
    }

    pub(super) fn consumer(random: &mut Rng, manners: &[OnFailure]) -> Self {
        let (queue, style) = (pick(random, &[JOBS, JOBS, JOBS, JOBS, MAIL]), random.u8(..16));
        let (polls, no_ack) = (style < 2, style == 2);
        let second_queue = pick(random, &[MAIL, LOG]);
        let consuming = Consuming {
            queue,
            second_queue: (style >= 14 && second_queue != queue).then_some(second_queue),
            polls,
            no_ack,
            prefetch: pick(random, &[0, 1, 3, 10]),
            on_failure: pick(random, manners),
            batch: pick(random, &[1, 1, 4]),
            fails_whole_batch: false,
            handling_millis: pick(random, &[0, 5, 60]),
            linger_millis: pick(random, &[0, 0, 100]),
            publishes_results: random.u8(..4) == 0,
            death: pick(random, &[Death::LostSocket, Death::ChannelError, Death::CleanClose]),
        };
        let assurance = match random.u8(..5) {
            0 if !no_ack && consuming.on_failure != OnFailure::Republish => Assurance::Transactions,
            0 | 1 => Assurance::Confirms,
            _ => Assurance::None,
        };
        Self { assurance, habit: Habit::GoesOn, consuming: Some(consuming), publishing: None }
    }

    /// It has long transactions over two queues, and settles with `multiple`.
    pub(super) fn batching_consumer(random: &mut Rng) -> Self {
        let consuming = Consuming {
            second_queue: Some(LOG),
            prefetch: pick(random, &[1, 3, 10]),
            batch: pick(random, &[4, 16]),
            handling_millis: pick(random, &[5, 60]),
            linger_millis: 100,
            ..Consuming::plain(JOBS)
        };
        Self { assurance: Assurance::Transactions, habit: Habit::GoesOn, consuming: Some(consuming), publishing: None }
    }

    /// One that `floods` fills `RESULTS`. Another gives the consumers of `queue` a little work.
    pub(super) fn publisher(random: &mut Rng, floods: bool, queue: &'static str) -> Self {
        let (queue, count, bytes) =
            if floods { (RESULTS, random.u32(10..60), pick(random, &[16, 1000, 6000])) } else { (queue, 8, 16) };
        let (burst, pause_millis) = (random.u32(1..5), pick(random, &[20, 100, 400]));
        let publishing = Publishing { queue, count, bytes, burst, pause_millis, then: None };
        let assurances =
            [Assurance::None, Assurance::None, Assurance::Confirms, Assurance::Confirms, Assurance::Transactions];
        let assurance = pick(random, &assurances);
        let habit =
            if assurance == Assurance::Confirms && burst <= 2 { Habit::WaitsForConfirms } else { Habit::GoesOn };
        Self { assurance, habit, consuming: None, publishing: Some(publishing) }
    }
}
