//! What a connection does about the broker's health: how far the client may get ahead, and when it is refused.

use std::rc::Rc;
use std::time::Duration;

use damper_policy::{BrokerHealth, Destination, SLACK_BYTES, ShedReason, ShedWho, Time, Unconfirmed};

use super::timers::{Timer, Timers};
use super::wire::{BrokerOutbox, Fence};
use crate::shared::{Blocked, Lease, Node, Shared};

/// A read this large means that more is waiting behind it.
const BULK_READ_BYTES: usize = 64 << 10;
/// Each probe is a publish on damper's own connection, so a client's connection asks for one at most this often.
const PROBE_EVERY: Duration = Duration::from_millis(250);
/// What is known of an alarm goes stale this soon, since the broker announces one only after a publish.
const NEWS_LASTS: Duration = Duration::from_millis(250);
/// No event can announce that the broker is not reading. In an alarm that is known, and its end is announced.
const SAMPLE_BACKLOG_EVERY: Duration = Duration::from_millis(25);
const SAMPLE_BACKLOG_IN_ALARM_EVERY: Duration = Duration::from_secs(1);
/// Any connection may free the buffer that a client waits for.
const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_millis(100);
/// The publishes of one read together wait for slots for `shed.after` divided by this. The client goes unread meanwhile,
/// so the wait must be short.
const SLOT_WAIT_SHARE: u32 = 5;
/// A handler may ack and then publish, and its next delivery comes a round trip after the ack. So the deliveries that
/// follow a publish within `shed.after` divided by this count as its jobs too.
const NEXT_JOB_SHARE: u32 = 4;
/// Announcing each settlement would cost every healthy message.
const LOOK_AT_JOBS_EVERY: Duration = Duration::from_millis(50);
/// A stuck client is not read once the buffer is this many times its limit. The room past the limit is for what clients
/// send before they notice their refusals.
const OVERDRAFT: u64 = 2;
/// Undecided publishes may take the buffer further, or there would be no room left to find out who is a caller.
const UNDECIDED_PERCENT: u64 = 250;
/// New channels are refused until the buffer is emptier than this, so that one which opens is not closed again at once.
const REOPEN_BELOW_PERCENT: u64 = 75;
/// A publish waits for a probe for at most `shed.after` divided by this, which leaves most of that time to the broker.
const PROBE_WAIT_SHARE: u32 = 4;

pub struct Shedder {
    pub health: BrokerHealth,
    shared: Rc<Shared>,
    node: Rc<Node>,
    blocked: Option<Blocked>,
    /// It is held while the connection is stuck, and the status then shows that publishes wait.
    waiting: Option<Lease>,
    client: ClientHabits,
    refusals: Refusals,
    probe: Probe,
    last_read: LastRead,
}

#[derive(Default)]
struct ClientHabits {
    published_at: Option<Time>,
    /// It has had a consumer, polled with acks or named an exclusive queue: it can keep something from other clients.
    consumes: bool,
    /// It has published a framework's retry without confirms. A closed channel could cost the next one its job.
    carries_retries: bool,
}

#[derive(Default)]
struct Refusals {
    /// A channel was closed for want of buffer, and so is each that the client opens until there is room.
    of_new_channels: bool,
    awaited_close_oks: u32,
    /// The last publish found the buffer full, on a channel that must not be refused.
    is_spared: bool,
    /// A publish found the buffer full while the app had a job. The client has gone unread since, so there is no telling
    /// when it wrote the later ones, and they are spared too until there is room.
    has_spared_job: bool,
}

/// The side connection finds out whether there is an alarm.
#[derive(Default)]
struct Probe {
    is_wanted: bool,
    asked_at: Time,
    answered_at: Time,
}

/// The read that brought the client's frames which are now being handled.
#[derive(Default)]
struct LastRead {
    at: Time,
    is_bulk: bool,
    /// The publishes behind one that got no slot have waited just as long.
    has_waited_out: bool,
}

impl Shedder {
    pub fn new(shared: Rc<Shared>, node: Rc<Node>) -> Self {
        let health = BrokerHealth::new(node.health.clone(), shared.shed.after.unwrap_or_default());
        Self {
            health,
            shared,
            node,
            blocked: None,
            waiting: None,
            client: ClientHabits::default(),
            refusals: Refusals::default(),
            probe: Probe::default(),
            last_read: LastRead::default(),
        }
    }

    /// `shed.after`, also where damper only observes.
    #[inline]
    pub fn watches_for(&self) -> Option<Duration> {
        self.shared.shed.after
    }

    /// `shed.after`, if damper really sheds.
    #[inline]
    pub fn sheds_after(&self) -> Option<Duration> {
        if self.shared.observe { None } else { self.watches_for() }
    }

    #[inline]
    pub fn refuses_only_callers(&self) -> bool {
        self.shared.shed.who == ShedWho::Callers
    }

    fn after(&self) -> Duration {
        self.watches_for().unwrap_or_default()
    }

    /// Whether a job may still wait for the answer to a publish of that time.
    pub fn may_be_part_of_job(&self, published_at: Time) -> bool {
        self.refuses_only_callers() && self.shared.jobs.any_begun_by(published_at + self.after() / NEXT_JOB_SHARE)
    }

    /// A handler that waits for no answer may have acked already, and damper may have read its ack first.
    pub fn had_job_lately(&self, now: Time) -> bool {
        let jobs = &self.shared.jobs;
        let has_just_finished = now - jobs.last_finished_at() < self.after();
        self.refuses_only_callers() && (has_just_finished || jobs.any_begun_by(now))
    }

    /// How long it takes to learn which jobs a publish may be part of.
    pub fn time_to_find_jobs(&self, now: Time) -> Duration {
        if self.had_job_lately(now) { self.after() / NEXT_JOB_SHARE } else { Duration::ZERO }
    }

    /// Wakes the session when a publish that waits may be able to go, or its jobs may have ended.
    pub fn look_again(&self, timers: &mut Timers) {
        timers.set_in(Timer::Caller, LOOK_AT_JOBS_EVERY);
        if self.health.in_alarm() {
            timers.await_news(&self.node.alarm_ended);
        }
    }

    /// For an overdue publish that is not refused. The status shows it until the lease is dropped.
    pub fn begin_wait(&mut self, now: Time) -> Lease {
        // A client that did not ask for `connection.blocked` is blocked without a word.
        self.probe(now);
        self.node.begin_wait()
    }

    /// The buffer is full, and some of that is this connection's.
    pub fn has_filled_buffer(&self, now: Time) -> bool {
        self.shared.backlog.is_spent() && self.health.is_stuck(now)
    }

    pub fn has_room_for_undecided(&self, bytes: u64) -> bool {
        let buffer = &self.shared.backlog;
        buffer.used().saturating_add(bytes) <= percent_of(buffer.limit, UNDECIDED_PERCENT)
    }

    pub fn empty_share_of_buffer(&self) -> Lease {
        self.shared.backlog.lease(0)
    }

    pub fn has_published(&self) -> bool {
        self.client.published_at.is_some()
    }

    pub fn client_consumes(&self) -> bool {
        self.client.consumes
    }

    pub fn note_consumer(&mut self) {
        self.client.consumes = true;
    }

    pub fn note_retry_without_confirm(&mut self) {
        self.client.carries_retries = true;
    }

    #[inline]
    pub fn note_publish(&mut self, may_await_confirm: bool, now: Time) {
        self.client.published_at = Some(now);
        self.node.note_publish(now);
        if may_await_confirm {
            self.refusals.is_spared = false;
        } else {
            self.health.published_without_confirm(now);
        }
    }

    /// The last publish that a cut could lose. Only a connection that consumes is ever cut with publishes unread.
    #[inline]
    pub fn last_publish_at_risk(&self) -> Option<Time> {
        if !self.client.consumes || self.shared.observe {
            return None;
        }
        self.health.published_without_confirm_at()
    }

    pub fn destination(&self, key: &[u8]) -> Option<Destination> {
        self.node.health.destination(key)
    }

    /// Asks for a test of whether the broker is in an alarm.
    pub fn probe(&mut self, now: Time) {
        if now - self.probe.asked_at >= PROBE_EVERY {
            self.probe.asked_at = now;
            self.probe.is_wanted = true;
        }
    }

    pub fn take_probe(&mut self) -> bool {
        std::mem::take(&mut self.probe.is_wanted)
    }

    pub fn probe_answered(&mut self, now: Time) {
        self.probe.answered_at = now;
    }

    /// One publish in an alarm would get a consuming connection blocked, and its acks with it. So after a lull,
    /// it waits while the side connection tries first.
    #[inline]
    pub fn waits_for_probe(&mut self, timers: &mut Timers) -> bool {
        let now = timers.now();
        if !self.client.consumes || self.client.published_at.is_some_and(|at| now - at < NEWS_LASTS) {
            return false;
        }
        let Some(after) = self.sheds_after() else { return false };
        let last_news_at = self.node.health.clear_at().max(self.probe.answered_at);
        if self.health.in_alarm() || now - last_news_at < NEWS_LASTS {
            return false;
        }
        self.probe(now);
        timers.pause_within(after / PROBE_WAIT_SHARE)
    }

    pub fn may_wait_for_slot(&self, now: Time) -> bool {
        let Some(after) = self.sheds_after() else { return false };
        !self.last_read.has_waited_out && now < self.last_read.at + after / SLOT_WAIT_SHARE
    }

    pub fn stop_waiting_for_slots(&mut self) {
        self.last_read.has_waited_out = true;
    }

    /// Why a publish that has no confirm, or whose publisher waits for none, may not go now.
    #[inline]
    pub fn refusal_without_confirms(
        &mut self,
        is_transacted: bool,
        close_would_cost: impl FnOnce() -> bool,
        now: Time,
    ) -> Option<ShedReason> {
        let Some(reason) = self.reason_not_to_buffer(is_transacted, now) else {
            self.refusals.has_spared_job = false;
            self.refusals.is_spared = false;
            return None;
        };
        let may_be_job = self.refusals.has_spared_job || self.had_job_lately(now);
        self.refusals.has_spared_job = reason == ShedReason::BufferFull && may_be_job;
        self.refusals.is_spared = self.refusals.has_spared_job || !self.may_close_channels() || close_would_cost();
        if self.refusals.is_spared { None } else { Some(reason) }
    }

    #[inline]
    fn reason_not_to_buffer(&self, is_transacted: bool, now: Time) -> Option<ShedReason> {
        let in_alarm = self.health.in_alarm();
        let is_buffer_full = if self.shared.observe {
            // Nothing is buffered under `observe`, so an overdue backlog stands for a buffer that would have filled.
            self.health.is_backlog_overdue(now)
        } else if is_transacted && in_alarm {
            // Its commit would wait out the whole alarm.
            return Some(ShedReason::Alarm);
        } else {
            self.shared.backlog.is_spent() && (in_alarm || self.health.is_stuck(now))
        };
        if is_buffer_full { Some(ShedReason::BufferFull) } else { None }
    }

    /// Counts a refusal, and says whether to carry it out.
    pub fn refuse(&mut self, refusal: ShedReason, now: Time) -> bool {
        self.node.refused(refusal, self.shared.observe, now);
        if refusal != ShedReason::Alarm {
            self.probe(now);
        }
        !self.shared.observe
    }

    fn may_close_channels(&self) -> bool {
        self.shared.shed.unconfirmed == Unconfirmed::Close && !self.client.carries_retries
    }

    pub fn begin_refusing_channels(&mut self) {
        self.refusals.of_new_channels = true;
    }

    /// Whether a channel that opens now is closed at once. A worker is spared, since it may want the channel for a job.
    pub fn refuses_channels(&mut self, now: Time) -> bool {
        if !self.refusals.of_new_channels {
            return false;
        }
        let buffer = &self.shared.backlog;
        let lacks_room = buffer.used() >= percent_of(buffer.limit, REOPEN_BELOW_PERCENT) && self.health.is_stuck(now);
        self.refusals.of_new_channels = lacks_room && self.may_close_channels() && !self.may_be_worker(now);
        self.refusals.of_new_channels
    }

    fn may_be_worker(&self, now: Time) -> bool {
        if self.refuses_only_callers() { self.had_job_lately(now) } else { self.client.consumes }
    }

    pub fn closed_channel(&mut self) {
        self.refusals.awaited_close_oks += 1;
    }

    pub fn got_close_ok(&mut self) {
        self.refusals.awaited_close_oks -= 1;
    }

    /// Whether a call made at `asked_at` should stop waiting for the broker's answer, having had `patience`.
    pub fn gives_up_on(&mut self, asked_at: Time, patience: Duration, timers: &mut Timers) -> bool {
        if self.sheds_after().is_none() || !self.has_published() {
            return false;
        }
        let now = timers.now();
        let was_unresponsive = self.health.is_unresponsive();
        let verdict = self.health.gives_up_on(asked_at, patience, now);
        if self.health.is_unresponsive() && !was_unresponsive {
            // A client that did not ask for `connection.blocked` is blocked without a word.
            self.probe(now);
            // Other channels' calls need wait no longer either.
            timers.set(Timer::Call, now);
        }
        match verdict {
            Ok(()) => true,
            Err(again_at) => {
                timers.set(Timer::Call, again_at);
                false
            }
        }
    }

    /// Whether to read the client, while `backlog` of its bytes wait for the broker.
    pub fn takes_client_bytes(&self, backlog: u64, now: Time) -> bool {
        let buffer = &self.shared.backlog;
        let is_overdrawn = buffer.used() >= buffer.limit.saturating_mul(OVERDRAFT);
        if backlog > 0 && is_overdrawn && self.health.is_stuck(now) {
            return false;
        }
        if backlog < SLACK_BYTES {
            return true;
        }
        // A publisher that cannot be refused gains nothing from the buffer, and is held up as it would be with no proxy.
        let is_last_publish_unconfirmed = self.health.published_without_confirm_at() == self.client.published_at;
        let cannot_be_refused = is_last_publish_unconfirmed && !self.may_close_channels();
        if cannot_be_refused || self.sheds_after().is_none() {
            return false;
        }
        // Its close-ok is behind whatever it has sent since the refusal.
        if self.refusals.awaited_close_oks > 0 {
            return !is_overdrawn;
        }
        if buffer.is_spent() {
            // Reading on leads to the refusal. The room past the limit is for those who get one.
            return self.health.is_stuck(now) && !self.refusals.is_spared;
        }
        self.health.allows_backlog(backlog)
    }

    #[inline]
    pub fn on_client_read(&mut self, bytes: usize, now: Time) {
        // What was queued behind a bulk read has waited as long as that.
        let has_waited_out = self.last_read.has_waited_out && self.last_read.is_bulk;
        self.last_read = LastRead { at: now, is_bulk: bytes >= BULK_READ_BYTES, has_waited_out };
    }

    /// `written` bytes went to the broker's socket, and `backlog` bytes remain.
    #[inline]
    pub fn on_write(&mut self, written: u64, backlog: u64, timers: &mut Timers) {
        if self.watches_for().is_none() || (backlog == 0 && !self.health.is_backed_up()) {
            return;
        }
        let now = timers.now();
        let was_stuck = self.health.is_stuck(now);
        self.health.wrote(written, backlog, self.shared.backlog.limit, now);
        let is_stuck = self.health.is_stuck(now);
        if !is_stuck {
            self.waiting = None;
        } else if self.waiting.is_none() {
            self.waiting = Some(self.node.begin_wait());
        }
        // A call that came in the same read as the first fenced publish can be answered now.
        if is_stuck && !was_stuck {
            timers.set(Timer::Call, now);
        }
        if self.health.in_alarm() {
            timers.await_news(&self.node.alarm_ended);
            let every =
                if self.takes_client_bytes(backlog, now) { SAMPLE_BACKLOG_IN_ALARM_EVERY } else { LOOK_FOR_ROOM_EVERY };
            timers.set_in(Timer::Backlog, every);
        } else {
            timers.set_in(Timer::Backlog, SAMPLE_BACKLOG_EVERY);
        }
    }

    pub fn on_blocked(&mut self, reason: &[u8], timers: &mut Timers) {
        self.blocked = Some(self.node.blocked(reason, timers.now()));
        self.health.set_blocked(true);
        // The side connection keeps watch over the alarm, should this one end first.
        self.probe(timers.now());
        timers.set(Timer::Alarm, timers.now());
    }

    pub fn on_unblocked(&mut self, now: Time) {
        if let Some(blocked) = self.blocked.take() {
            blocked.unblocked(now);
        }
        self.health.set_blocked(false);
        self.start_afresh();
    }

    /// The wait so far was the alarm's doing.
    fn start_afresh(&mut self) {
        self.health.start_afresh();
        self.waiting = None;
    }

    /// The broker has closed the connection, or its socket has failed.
    pub fn on_broker_gone(&mut self, now: Time) {
        if let Some(blocked) = self.blocked.take() {
            blocked.cut_off(now);
        }
    }

    pub fn on_connection_end(&mut self) {
        self.blocked = None;
        self.waiting = None;
        self.health.set_blocked(false);
    }

    /// Lifts the fence once the alarm has ended, and probes where one may have begun or ended unannounced.
    pub fn tick(&mut self, to_broker: &mut BrokerOutbox, timers: &mut Timers) {
        if self.health.in_alarm() {
            if self.health.is_blocked() {
                self.probe(timers.now());
                timers.set_in(Timer::Alarm, PROBE_EVERY);
            }
        } else if to_broker.is_behind_alarm() {
            to_broker.lift(Fence::Alarm);
            self.start_afresh();
        } else if self.health.is_backlog_overdue(timers.now()) {
            self.probe(timers.now());
        }
    }
}

fn percent_of(bytes: u64, percent: u64) -> u64 {
    bytes.saturating_mul(percent) / 100
}
