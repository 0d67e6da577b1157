//! What all of a sidecar's connections know together. No I/O and no clock.

mod announcer;
mod attempt_cache;
mod jobs;
mod journal;
mod labels;
mod log_limit;
mod node;
mod pool;
mod queue;
pub mod recent_bodies;
mod trouble;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub use announcer::{Announcer, Listener};
use damper_broker::stored::Names;
use damper_policy::{DeclarePace, Mode, QueueRules, Rules, Shed, Time, WallOffset};
use dashmap::DashMap;
pub use jobs::{ChannelJobs, Jobs};
pub use journal::{Event, Journal, Offender, message_id};
pub use labels::QueueMetrics;
pub use log_limit::LogLimit;
pub use node::{Blocked, Node};
use parking_lot::{Mutex, RwLock};
pub use pool::{Body, Lease, Pool};
pub use queue::{Depths, Queue, Screening, SetAside, Unsettled};
pub use trouble::Trouble;

use self::attempt_cache::AttemptCache;
use self::queue::Process;
use self::recent_bodies::RecentBodies;
use crate::settings::Settings;

/// Past this, a queue that is not yet tracked passes through unprotected.
pub const MAX_QUEUES: usize = 10_000;
/// Messages that went back to the broker with something to remember, over all queues.
const ATTEMPT_CACHE_BYTES: u64 = 32 << 20;
/// Wait queue entries in memory, over all queues.
const WINDOW_BYTES: u64 = 16 << 20;
/// Each such connection costs the broker memory, which is what it lacks in an alarm.
const MAX_DEPARTED_WITH_ACKS: u64 = 32;
/// How long a queue that nothing uses stays in the status and the gauges.
const IDLE_QUEUE_LASTS: Duration = Duration::from_secs(3600);
/// Long enough for a crashed app to come back to the notes that it left.
const IDLE_QUEUE_LASTS_WHEN_CROWDED: Duration = Duration::from_secs(10);
/// Temporary queues have a new name for each connection, so this many are a crowd already.
const CROWD_OF_TEMPORARY_QUEUES: usize = 100;

pub struct Shared {
    pub service: String,
    /// Nothing is changed, declared or shed.
    pub observe: bool,
    pub shed: Shed,
    /// One for each upstream, in their order.
    pub nodes: Vec<Arc<Node>>,
    /// Deliveries kept for copying.
    pub bodies: Arc<Pool>,
    pub windows: Arc<Pool>,
    /// Bytes from clients that the broker has not taken yet.
    pub backlog: Arc<Pool>,
    /// Connections that outlive their client until an alarm ends, to make its acks.
    pub departed_with_acks: Arc<Pool>,
    pub recent_bodies: RecentBodies,
    pub jobs: Arc<Jobs>,
    pub journal: Arc<Journal>,
    pub message_lines: LogLimit,
    pub connection_lines: LogLimit,
    pub connections: AtomicU64,
    /// An attempt cache has room again.
    pub cache_has_room: Arc<Announcer>,
    pub declare_pace: Mutex<DeclarePace>,
    attempt_caches: Arc<Pool>,
    process: Process,
    rules: RwLock<Rules>,
    queues: DashMap<(String, String), Arc<Queue>>,
    /// The map holds `MAX_QUEUES`, and that has been logged.
    full: AtomicBool,
}

impl Shared {
    pub fn new(settings: &Settings) -> Self {
        let journal = Arc::<Journal>::default();
        let node = |upstream: &String| Arc::new(Node::new(upstream.clone(), journal.clone()));
        let recent_bodies = RecentBodies::default();
        recent_bodies.set_notes_all(settings.rules.all().any(|rules| rules.retry.caps_republishes()));
        Self {
            recent_bodies,
            jobs: Arc::default(),
            service: settings.service.clone(),
            observe: settings.observe,
            shed: settings.shed,
            nodes: settings.upstreams.iter().map(node).collect(),
            bodies: Pool::new(settings.body_memory_bytes),
            windows: Pool::new(WINDOW_BYTES),
            backlog: Pool::new(settings.shed.buffer_bytes),
            departed_with_acks: Pool::new(MAX_DEPARTED_WITH_ACKS),
            process: Process {
                labels: Arc::default(),
                journal: journal.clone(),
                wall_offset: Arc::default(),
                warnings: Arc::default(),
            },
            journal,
            message_lines: LogLimit::default(),
            connection_lines: LogLimit::default(),
            connections: AtomicU64::new(0),
            cache_has_room: Arc::default(),
            declare_pace: Mutex::default(),
            attempt_caches: Pool::new(ATTEMPT_CACHE_BYTES),
            rules: RwLock::new(settings.rules.clone()),
            queues: DashMap::with_shard_amount(4),
            full: AtomicBool::new(false),
        }
    }

    /// Starts tracking the queue if need be. `None` past `MAX_QUEUES`.
    pub fn queue(&self, vhost: &str, name: &str, now: Time) -> Option<Arc<Queue>> {
        if let Some(queue) = self.known_queue(vhost, name) {
            return Some(queue);
        }
        if self.queues.len() >= MAX_QUEUES && !self.full.load(Relaxed) {
            self.queues.retain(|_, queue| Arc::strong_count(queue) > 1);
        }
        if self.queues.len() >= MAX_QUEUES {
            metrics::counter!("damper_limit_reached_total", "limit" => "queues").increment(1);
            if !self.full.swap(true, Relaxed) {
                tracing::warn!(
                    vhost,
                    queue = name,
                    "{MAX_QUEUES} queues are in use, so further ones pass unprotected; spread them over more sidecars"
                );
            }
            return None;
        }
        let cache = AttemptCache::new(&self.attempt_caches, &self.cache_has_room);
        let queue = || Arc::new(Queue::new((vhost, name), &self.rules.read(), cache, self.process.clone(), now));
        Some(self.queues.entry((vhost.to_owned(), name.to_owned())).or_insert_with(queue).clone())
    }

    pub fn known_queue(&self, vhost: &str, name: &str) -> Option<Arc<Queue>> {
        self.queues.get(&(vhost.to_owned(), name.to_owned())).map(|queue| queue.clone())
    }

    pub fn default_rules(&self) -> QueueRules {
        self.rules.read().defaults.clone()
    }

    /// The names of the queue whose failed queue this would be, by any rule.
    pub fn possible_owner_of(&self, name: &str) -> Option<Names> {
        self.rules.read().all().find_map(|rules| Names::of_possible_owner(name, &rules.failed))
    }

    /// The mode that the settings give a queue of this name.
    pub fn mode_of(&self, name: &str) -> Mode {
        self.rules.read().for_queue(name).retry.mode
    }

    /// Sorted by vhost and name.
    pub fn queues(&self) -> Vec<Arc<Queue>> {
        let mut queues: Vec<_> = self.queues.iter().map(|queue| queue.clone()).collect();
        queues.sort_by(|a, b| (&a.vhost, &a.name).cmp(&(&b.vhost, &b.name)));
        queues
    }

    pub fn replace_rules(&self, rules: Rules, now: Time) {
        self.recent_bodies.set_notes_all(rules.all().any(|rules| rules.retry.caps_republishes()));
        *self.rules.write() = rules;
        for queue in self.queues() {
            queue.apply(&self.rules.read(), now);
        }
    }

    pub fn wall_offset(&self) -> WallOffset {
        *self.process.wall_offset.read()
    }

    pub fn follow_wall_clock(&self, now: Time, wall: Time) {
        let mut offset = self.process.wall_offset.write();
        *offset = offset.updated(now, wall);
    }

    /// A dial that tried `preferred` first has reached a node, or none.
    pub fn dialled(&self, preferred: Option<usize>, reached: Result<usize, &String>, now: Time) {
        let mut has_changed = false;
        for (index, node) in self.nodes.iter().enumerate() {
            let is_reached = reached == Ok(index);
            // A dial that fails has tried every node.
            let was_tried = is_reached || reached.is_err() || preferred == Some(index);
            if was_tried {
                has_changed |= node.set_reachable(is_reached, now);
            }
        }
        if let Err(cause) = reached
            && has_changed
            && self.is_new_loss_of_broker(now)
        {
            tracing::warn!(cause, "clients are turned away until an upstream answers");
        }
    }

    /// A broker that restarts takes every connection and fails every dial, and that is worth one warning.
    pub fn is_new_loss_of_broker(&self, now: Time) -> bool {
        self.process.warnings.admit(Trouble::SideConnection, now)
    }

    /// Lists a message in the status, and logs it if that is news.
    pub fn name_offender(&self, offender: Offender, is_news: bool) {
        let is_new = self.journal.record_offender(offender.clone());
        if (is_news || is_new)
            && let Some(suppressed) = self.message_lines.admit(offender.at)
        {
            let Offender { vhost, queue, id, routing_key, attempts, path, reason, fate, .. } = offender;
            tracing::warn!(vhost, queue, id, routing_key, attempts, reason, path, suppressed, "a message {fate}");
        }
    }

    /// Forgets the queues that nothing has used for a while, and lets the other parts expire what is old. Call once a second.
    pub fn tidy(&self, now: Time) {
        let crowded = self.queues.len() > MAX_QUEUES / 2;
        let is_temporary = |queue: &Queue| queue.properties().temporary;
        let many_temporary = self.queues.iter().filter(|queue| is_temporary(queue)).count() > CROWD_OF_TEMPORARY_QUEUES;
        let lasts = |queue: &Queue| {
            if crowded || (many_temporary && is_temporary(queue)) {
                IDLE_QUEUE_LASTS_WHEN_CROWDED
            } else {
                IDLE_QUEUE_LASTS
            }
        };
        self.recent_bodies.tidy(now);
        self.full.fetch_and(self.queues.len() >= MAX_QUEUES, Relaxed);
        self.queues.retain(|_, queue| queue.review(Arc::strong_count(queue) > 1, lasts(queue), now));
        for node in &self.nodes {
            node.review(now);
        }
        // A queue that is dropped frees its cache without a word.
        self.cache_has_room.announce();
    }
}
