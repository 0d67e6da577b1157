//! One of the app's queues, as this sidecar knows it. Each part has a lock of its own.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use damper_broker::frameworks::facts::MessageHead;
use damper_broker::queue::{HoldReason, QueueFacts, QueueKind, QueueSettings, Unknown};
use damper_broker::stored::Names;
use damper_codec::Message;
use damper_policy::{
    Condition, Facts, Headroom, Kind, Mode, Outage, OutageNews, QueueRules, RetryEngine, Rules, Stall, Time,
    WallOffset, timestamp,
};
use parking_lot::{Mutex, MutexGuard, RwLock};

use super::announcer::Announcer;
use super::attempt_cache::AttemptCache;
use super::journal::Journal;
use super::labels::{Labels, QueueMetrics};
use super::profile::Profile;
use super::properties::{Declared, Knowledge, QueueProperties};
use super::trouble::{Trouble, Troubles, Warnings};

/// Each is a row of the status, and a set of labels.
const MAX_OUTAGES_SHOWN: usize = 10;
const PAUSE_KNOWN_FOR: Duration = Duration::from_secs(5);
const PAUSE_CHECK_TAKES: Duration = Duration::from_secs(1);

pub struct Queue {
    pub vhost: String,
    pub name: String,
    /// The wait queue has been counted.
    pub counted: Announcer,
    profile: Mutex<Profile>,
    retries: Mutex<RetryEngine>,
    attempt_cache: Mutex<AttemptCache>,
    depths: Mutex<Depths>,
    headroom: Mutex<Headroom>,
    stall: Mutex<Stall>,
    oldest_unsettled: Mutex<Option<Unsettled>>,
    troubles: Mutex<Troubles>,
    usage: Usage,
    metrics: OnceLock<QueueMetrics>,
    process: Process,
}

/// What all queues have in common.
#[derive(Clone)]
pub(super) struct Process {
    pub labels: Arc<Labels>,
    pub journal: Arc<Journal>,
    pub wall_offset: Arc<RwLock<WallOffset>>,
    pub warnings: Arc<Warnings>,
}

/// A message that the app holds, and that is no scheduled task.
#[derive(Clone)]
pub struct Unsettled {
    pub since: Time,
    /// Empty where the message has none, or its body was not kept.
    pub id: String,
    pub routing_key: String,
    pub consumer: Arc<String>,
    /// Its channel reports it again by then.
    pub known_until: Time,
}

/// What each delivery needs to know of its queue.
#[derive(Clone, Copy)]
pub struct Screening {
    pub is_braking: bool,
    pub caps_republishes: bool,
}

impl AsRef<Mutex<RetryEngine>> for Queue {
    fn as_ref(&self) -> &Mutex<RetryEngine> {
        &self.retries
    }
}

/// Stands for a message that damper has taken out of its queue's sight, and has in memory.
#[derive(Clone, Default)]
pub struct SetAside(Arc<()>);

/// What the broker last reported of damper's two queues.
#[derive(Clone, Copy, Default)]
pub struct Depths {
    /// With the entries that this sidecar has in its window.
    pub waiting: Option<u64>,
    /// How many of those. The broker counts no sidecar's window.
    pub in_window: u64,
    /// The sidecars that have a window.
    pub wait_consumers: u32,
    pub parked: Option<u64>,
    /// When the first message in the failed queue last failed. Looked up only where a retention is set.
    pub oldest_parked_at: Option<Time>,
    /// When the wait queue was last counted, and whether it had any. This outlasts the worker that asked.
    pub last_wait_count: (Time, bool),
}

#[derive(Default)]
struct Usage {
    /// Since the last `flush_counters`. The exporter's own counters are each three pointers away.
    deliveries: AtomicU64,
    acks: AtomicU64,
    /// Movers' workers. There can be one for each login and broker node.
    workers: AtomicU64,
    set_aside: SetAside,
    last_at: Mutex<Time>,
    is_idle: AtomicBool,
    has_warned_of_holding: AtomicBool,
    has_had_consumer: AtomicBool,
    pause_checked_at: Mutex<Time>,
    /// The app holds a message, scheduled or not.
    holds_until: Mutex<Time>,
}

impl Queue {
    pub(super) fn new(
        (vhost, name): (&str, &str),
        rules: &Rules,
        attempt_cache: AttemptCache,
        process: Process,
        now: Time,
    ) -> Self {
        let profile = Profile::new(name, rules);
        let mut retries = RetryEngine::new(&profile.rules.retry, now);
        retries.set_mode(profile.mode());
        Self {
            vhost: vhost.to_owned(),
            name: name.to_owned(),
            counted: Announcer::default(),
            profile: profile.into(),
            retries: retries.into(),
            attempt_cache: attempt_cache.into(),
            depths: Mutex::default(),
            headroom: Mutex::default(),
            stall: Mutex::default(),
            oldest_unsettled: Mutex::default(),
            troubles: Mutex::default(),
            usage: Usage { last_at: now.into(), ..Usage::default() },
            metrics: OnceLock::new(),
            process,
        }
    }

    /// While this is held, ask the queue nothing else.
    #[inline]
    pub fn retries(&self) -> MutexGuard<'_, RetryEngine> {
        self.retries.lock()
    }

    pub fn attempt_cache(&self) -> MutexGuard<'_, AttemptCache> {
        self.attempt_cache.lock()
    }

    pub fn depths(&self) -> MutexGuard<'_, Depths> {
        self.depths.lock()
    }

    pub fn rules(&self) -> Arc<QueueRules> {
        self.profile.lock().rules.clone()
    }

    /// `None` where the name leaves no room for damper's suffixes, or is reserved.
    pub fn names(&self) -> Option<Arc<Names>> {
        self.profile.lock().names.clone()
    }

    /// `None` for a queue that parks in the shared failed queue.
    pub fn own_names(&self) -> Option<Arc<Names>> {
        self.profile.lock().own_names().cloned()
    }

    pub fn properties(&self) -> QueueProperties {
        self.profile.lock().properties
    }

    /// What the broker has shown of it.
    pub fn known_facts(&self) -> QueueFacts {
        self.profile.lock().facts().clone()
    }

    /// Why, if they are.
    pub fn unknown_arguments(&self) -> Option<Unknown> {
        self.profile.lock().facts().arguments.as_ref().err().cloned()
    }

    /// Why, if damper has asked in vain.
    pub fn unknown_policies(&self) -> Option<String> {
        match &self.profile.lock().facts().policies {
            Err(Unknown::Unanswered(why)) => Some(why.clone()),
            Ok(_) | Err(Unknown::NotAsked) => None,
        }
    }

    pub fn kind(&self) -> Option<QueueKind> {
        self.profile.lock().facts().kind.as_ref().ok().copied()
    }

    /// `None` while its arguments are unknown. Policies count where they are known.
    pub fn settings(&self) -> Option<Arc<QueueSettings>> {
        self.profile.lock().settings().cloned()
    }

    pub fn message_ttl(&self) -> Option<Duration> {
        self.settings()?.message_ttl()
    }

    pub fn reason_to_hold(&self) -> Option<HoldReason> {
        self.profile.lock().reason_to_hold()
    }

    /// Whether failures are held for the sake of the queue's order, or may be.
    pub fn may_be_ordered(&self) -> bool {
        match self.reason_to_hold() {
            Some(
                HoldReason::ExclusiveConsumer | HoldReason::SingleActiveConsumer | HoldReason::UnknownArguments(_),
            ) => true,
            Some(_) => self.settings().is_some_and(|settings| settings.has_single_active_consumer()),
            None => self.mode() == Mode::Hold,
        }
    }

    /// How long damper may keep a delivery unacked without running into the broker's consumer timeout.
    pub fn longest_unacked(&self) -> Duration {
        self.profile.lock().longest_unacked()
    }

    /// A held message does not expire, and must not keep its place in the prefetch while those behind it do.
    pub fn longest_hold(&self) -> Duration {
        self.longest_unacked().min(self.message_ttl().unwrap_or(Duration::MAX))
    }

    /// While this is held, ask the queue nothing else.
    pub fn headroom(&self) -> MutexGuard<'_, Headroom> {
        self.headroom.lock()
    }

    /// Switches to holding, or back. `on_their_way` are the copies that the wait queue has not confirmed yet.
    pub fn review_length_limit(&self, on_their_way: u64) {
        let Depths { waiting, wait_consumers, .. } = *self.depths();
        // The broker counts no window, and each other sidecar is taken to have as many as this one.
        let waiting = (waiting.unwrap_or(0) + on_their_way).saturating_mul(wait_consumers.max(1).into());
        let is_near = self.headroom().is_near_limit(waiting);
        if is_near != self.profile.lock().is_near_length_limit {
            self.change_profile(|profile| profile.is_near_length_limit = is_near);
        }
    }

    /// The mode in force.
    #[inline]
    pub fn mode(&self) -> Mode {
        self.retries().rules().mode
    }

    #[inline]
    pub fn is_off(&self) -> bool {
        self.mode() == Mode::Off
    }

    /// `None` if the queue's traffic is not looked at. Each delivery asks, so this takes the lock once.
    #[inline]
    pub fn screening(&self) -> Option<Screening> {
        let engine = self.retries();
        (engine.rules().mode != Mode::Off)
            .then(|| Screening { is_braking: engine.is_braking(), caps_republishes: engine.rules().caps_republishes() })
    }

    pub fn head_of<'a>(&'a self, message: &'a Message) -> MessageHead<'a> {
        let header = message.header();
        // A policy, or the app's own loop, may have sent it back under another key.
        let routing_key = damper_broker::stored::first_routing_key(header.headers(), &self.name);
        MessageHead {
            queue: &self.name,
            routing_key: routing_key.unwrap_or_else(|| message.delivery().routing_key),
            header,
        }
    }

    pub fn facts(&self, head: &MessageHead<'_>, engine: &RetryEngine) -> Facts {
        head.facts(&engine.rules().kind, || *self.process.wall_offset.read())
    }

    pub fn name_kind(&self, kind: Kind, head: &MessageHead<'_>) {
        let mut engine = self.retries();
        if engine.outages().lacks_name(kind) {
            let name = head.kind_name(&engine.rules().kind);
            engine.outages_mut().name(kind, name);
        }
    }

    /// Those for which messages wait, with what is only in the wait queue shared out among them.
    pub fn outages(&self) -> Vec<Outage> {
        let (in_memory, mut outages) = (self.in_memory().max(1), self.retries().outages().present());
        let all = self.depths().waiting.unwrap_or(0).max(in_memory);
        outages.truncate(MAX_OUTAGES_SHOWN);
        outages.iter_mut().for_each(|outage| outage.waiting = outage.waiting.saturating_mul(all) / in_memory);
        outages
    }

    pub fn has_any_set_aside(&self) -> bool {
        self.in_memory() > 0
    }

    /// Ready messages reach a consumer that holds none by themselves.
    pub fn may_be_stuck(&self, now: Time) -> bool {
        let is_only_polled = !self.usage.has_had_consumer.load(Relaxed);
        is_only_polled
            || now < *self.usage.holds_until.lock()
            || self.has_any_set_aside()
            || self.retries().health().condition() == Condition::Stalled
    }

    pub fn note_holding(&self, until: Time) {
        *self.usage.holds_until.lock() = until;
    }

    pub fn in_memory(&self) -> u64 {
        Arc::strong_count(&self.usage.set_aside.0) as u64 - 1
    }

    pub fn is_paused(&self) -> bool {
        self.retries().is_paused()
    }

    pub fn learn(&self, change: impl FnOnce(&mut QueueProperties)) {
        self.change_profile(|profile| change(&mut profile.properties));
    }

    pub fn learn_facts(&self, change: impl FnOnce(&mut QueueFacts)) {
        self.change_profile(|profile| profile.learn_facts(change));
    }

    /// Returns what was known before, unless the declare is no news.
    pub fn learn_declare(&self, declared: Declared) -> Option<Knowledge> {
        self.change_profile(|profile| profile.learn_declare(declared))
    }

    pub fn restore(&self, before: Knowledge) {
        self.change_profile(|profile| profile.restore(before));
    }

    /// The app has deleted it.
    pub fn forget_what_it_is(&self) {
        self.change_profile(Profile::forget_queue);
    }

    pub fn set_wait_queue_would_delete(&self, would_delete: bool) {
        self.change_profile(|profile| profile.wait_queue_would_delete = would_delete);
    }

    pub fn mark_as_dampers(&self) {
        self.change_profile(|profile| profile.is_dampers = true);
    }

    pub fn add_exclusive_consumers(&self, count: i32) {
        self.change_profile(|profile| {
            profile.exclusive_consumers = profile.exclusive_consumers.saturating_add_signed(count)
        });
    }

    pub(super) fn apply(&self, rules: &Rules, now: Time) {
        self.change_profile(|profile| {
            if profile.apply(&self.name, rules) {
                self.retries().set_rules(&profile.rules.retry, now);
            }
        });
    }

    fn change_profile<T>(&self, change: impl FnOnce(&mut Profile) -> T) -> T {
        let mut profile = self.profile.lock();
        let result = change(&mut profile);
        self.retries().set_mode(profile.mode());
        self.headroom().set_limit(profile.settings().and_then(|settings| settings.length_limit()));
        result
    }

    pub fn set_paused(&self, paused: bool, now: Time) {
        if self.retries().set_paused(paused) {
            let text = if paused { "retries are paused" } else { "retries have resumed" };
            tracing::info!(vhost = self.vhost, queue = self.name, "{text}");
            self.process.journal.record(&self.name, text.to_owned(), now);
        }
    }

    pub fn retry_now(&self, now: Time) {
        if self.retries().retry_now(now) {
            let text = "an operator has made all retries due";
            tracing::info!(vhost = self.vhost, queue = self.name, "{text}");
            self.process.journal.record(&self.name, text.to_owned(), now);
        }
    }

    /// Nobody asks about a pause while nothing fails. Returns whether a worker must now, before the first retry.
    pub fn await_pause_check(&self, now: Time) -> bool {
        let mut checked_at = self.usage.pause_checked_at.lock();
        let is_stale = self.usage.workers.load(Relaxed) > 0 && now - *checked_at >= PAUSE_KNOWN_FOR;
        if is_stale {
            *checked_at = now;
            self.retries().set_pause_unknown_until(now + PAUSE_CHECK_TAKES);
        }
        is_stale
    }

    pub fn pause_was_checked(&self, now: Time) {
        *self.usage.pause_checked_at.lock() = now;
        self.retries().set_pause_unknown_until(Time::EPOCH);
    }

    pub fn set_aside(&self) -> SetAside {
        self.usage.set_aside.clone()
    }

    /// Whether messages wait for a retry, as far as this sidecar knows.
    pub fn has_waiting(&self) -> bool {
        self.in_memory() > 0 || self.depths().waiting > Some(0)
    }

    pub fn counted_waiting(&self, ready: Option<u64>, in_window: u64, asked_at: Time) {
        let (mut depths, waiting) = (self.depths(), ready.map(|ready| ready + in_window));
        (depths.waiting, depths.in_window, depths.last_wait_count) =
            (waiting, in_window, (asked_at, waiting > Some(0)));
        self.counted.announce();
    }

    /// `Some` where the queue itself has messages that only this sidecar's app could have taken since then.
    pub fn counted_ready(&self, since: Option<Time>, now: Time) {
        self.stall.lock().counted(since, now);
    }

    pub fn note_consumer(&self) {
        self.usage.has_had_consumer.store(true, Relaxed);
    }

    /// False where someone has only looked at it.
    pub fn has_had_app(&self) -> bool {
        self.usage.has_had_consumer.load(Relaxed) || self.retries().settled_at() > Time::EPOCH
    }

    pub fn note_unsettled(&self, since: Time, describe: impl FnOnce() -> Unsettled, known_until: Time, now: Time) {
        let mut oldest = self.oldest_unsettled.lock();
        match &mut *oldest {
            Some(oldest) if oldest.since == since => oldest.known_until = known_until,
            Some(oldest) if oldest.since < since && now < oldest.known_until => {}
            _ => *oldest = Some(describe()),
        }
    }

    pub fn oldest_unsettled(&self, now: Time) -> Option<Unsettled> {
        self.oldest_unsettled.lock().clone().filter(|oldest| now < oldest.known_until)
    }

    /// Its queues have been deleted.
    pub fn forget_figures(&self, now: Time) {
        *self.depths() = Depths::default();
        self.retries().set_paused(false);
        self.counted_ready(None, now);
    }

    pub fn worker_began(&self) {
        self.usage.workers.fetch_add(1, Relaxed);
    }

    /// The figures stay as they were last seen, for as long as the queue is listed.
    pub fn worker_ended(&self) {
        if self.usage.workers.fetch_sub(1, Relaxed) == 1 {
            self.troubles.lock().end_all();
            self.depths().in_window = 0;
        }
    }

    pub fn troubles(&self) -> Vec<Trouble> {
        self.troubles.lock().active().collect()
    }

    pub fn report(&self, trouble: Trouble, detail: &str, now: Time) {
        let Some(is_news) = self.troubles.lock().begin(trouble, now) else { return };
        if is_news && self.process.warnings.admit(trouble, now) {
            let (vhost, queue, cause) = (&self.vhost, &self.name, trouble.name());
            tracing::warn!(vhost, queue, cause, detail, "{}", trouble.advice());
            self.process.journal.record(queue, format!("trouble ({cause}): {detail}"), now);
        }
        self.metrics().counter_with("damper_troubles_total", "cause", trouble.name()).increment(1);
    }

    pub fn recovered(&self, trouble: Trouble) {
        self.troubles.lock().end(trouble);
    }

    /// The first call gives the queue its labels.
    pub fn metrics(&self) -> &QueueMetrics {
        self.metrics
            .get_or_init(|| self.process.labels.metrics_for(&self.vhost, &self.name, self.properties().temporary))
    }

    /// `None` for a queue that no app has consumed, or that is only remembered.
    pub fn metrics_if_used(&self) -> Option<&QueueMetrics> {
        self.metrics.get().filter(|_| !self.usage.is_idle.load(Relaxed))
    }

    #[inline]
    pub fn count_delivery(&self) {
        self.usage.deliveries.fetch_add(1, Relaxed);
    }

    #[inline]
    pub fn count_ack(&self) {
        self.usage.acks.fetch_add(1, Relaxed);
    }

    pub fn flush_counters(&self) {
        let (deliveries, acks) = (self.usage.deliveries.swap(0, Relaxed), self.usage.acks.swap(0, Relaxed));
        if deliveries + acks > 0 {
            self.metrics().deliveries.increment(deliveries);
            self.metrics().acks.increment(acks);
        }
    }

    /// Returns whether the queue is still worth tracking.
    pub(super) fn review(&self, in_use: bool, lasts: Duration, now: Time) -> bool {
        self.flush_counters();
        self.counted.forget_departed();
        self.attempt_cache().expire(now);
        let (held_since, settled_at) = (self.oldest_unsettled(now).map(|it| it.since), self.retries().settled_at());
        let is_stalled = self.stall.lock().review(held_since, settled_at, self.rules().retry.stalled_after, now);
        let (change, outages) = self.retries().review(is_stalled, now);
        outages.into_iter().for_each(|news| self.log_outage(news, now));
        change.into_iter().for_each(|condition| self.log_condition(condition, now));
        self.warn_of_needless_holding(now);
        let mut last_used_at = self.usage.last_at.lock();
        if in_use {
            *last_used_at = now;
        }
        let is_idle = now - *last_used_at >= lasts;
        self.usage.is_idle.store(is_idle, Relaxed);
        // What a declare showed of a lasting queue may not be learnt again until the app restarts.
        let must_hold = || self.settings().is_some_and(|settings| settings.reason_to_hold().is_some());
        !is_idle || (must_hold() && !self.properties().temporary)
    }

    /// For tests: counts the outcome of a message that has no history.
    pub fn pretend(&self, event: damper_policy::Event<'_>, now: Time) {
        let consumer = damper_policy::Consumer {
            description: &Arc::default(),
            polls: false,
            is_cancelled: false,
            only_looks: false,
        };
        let _ = self.retries().decide(
            &mut Default::default(),
            consumer,
            event,
            false,
            now,
            &mut fastrand::Rng::with_seed(0),
        );
    }

    /// Other reasons to hold lie in the queue's nature, but these an operator can remove.
    fn warn_of_needless_holding(&self, now: Time) {
        let can_be_removed =
            |reason: &HoldReason| matches!(reason, HoldReason::UnknownArguments(_) | HoldReason::WaitQueueWouldDelete);
        let reason = self.reason_to_hold().filter(can_be_removed);
        let has_warned = self.usage.has_warned_of_holding.swap(reason.is_some(), Relaxed);
        if let Some(reason) = reason.filter(|_| !has_warned) {
            let text = format!("failures are held, because {reason}");
            tracing::warn!(vhost = self.vhost, queue = self.name, "{text}");
            self.process.journal.record(&self.name, text, now);
        }
    }

    fn log_outage(&self, news: OutageNews, now: Time) {
        let (vhost, queue) = (&self.vhost, &self.name);
        let of = |kind: &Option<String>| kind.as_ref().map_or("the whole queue".to_owned(), |kind| format!("'{kind}'"));
        let text = match news {
            OutageNews::Began(Outage { kind, waiting, gives_up_at, .. }) => {
                let waiting = self.outages().iter().find(|it| it.kind == kind).map_or(waiting, |it| it.waiting);
                let parks_from = timestamp(self.process.wall_offset.read().to_wall(gives_up_at));
                let advice =
                    "failed messages wait for one like them to succeed, and are parked only after retry.max_outage";
                tracing::warn!(vhost, queue, kind, waiting, parks_from, "an outage began: {advice}");
                format!("outage of {}: {waiting} wait, and are parked from {parks_from}", of(&kind))
            }
            OutageNews::Ended(kind) => {
                tracing::info!(vhost, queue, kind, "a success ended the outage");
                format!("outage of {} ended", of(&kind))
            }
        };
        self.process.journal.record(queue, text, now);
    }

    fn log_condition(&self, condition: Condition, now: Time) {
        let (vhost, queue, state) = (&self.vhost, &self.name, condition.name());
        let reject_ratio = format!("{:.2}", self.retries().health().reject_ratio(now));
        match condition {
            Condition::Healthy => tracing::info!(vhost, queue, state, "the queue is healthy again"),
            Condition::Storm => tracing::warn!(vhost, queue, state, reject_ratio, "many messages are failing"),
            Condition::Stalled => {
                let oldest = self.oldest_unsettled(now);
                let (oldest_id, consumer) = oldest.as_ref().map(|it| (&it.id, it.consumer.as_str())).unzip();
                tracing::warn!(
                    vhost,
                    queue,
                    state,
                    oldest_id,
                    consumer,
                    "the queue has work, and its app settles nothing"
                )
            }
            Condition::Outage => tracing::warn!(vhost, queue, state, "nothing succeeds, so retries trickle"),
        }
        self.process.journal.record(queue, format!("state: {state}"), now);
    }
}
