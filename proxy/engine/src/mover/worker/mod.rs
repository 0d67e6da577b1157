//! The mover's work for one queue. The worker routes between its parts, and tells them what the broker has answered.
//!
//! It makes one call at a time. Copies and the window have a channel of their own, so that they go on meanwhile, and a
//! refused call costs them nothing.

mod api_schedule;
mod app;
mod app_inquiry;
mod capacity;
mod channel;
mod confirms;
mod control_call;
mod copier;
#[cfg(test)]
mod fixtures;
mod job;
mod lock;
mod own_queue;
mod plan;
mod replayer;
mod rotation;
mod step;
mod tidying;
mod topology;
mod wait_queue_fitness;
mod window;

use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use damper_broker::amqp::client::ChannelEvent;
use damper_broker::amqp::refusal::{self, ACCESS_REFUSED, RESOURCE_LOCKED, Refusal};
use damper_broker::queue::QueueKind;
use damper_broker::stored::{Notice, Route};
use damper_codec::{Message, Outcome, Via};
use damper_policy::{QueueType, Time};

use self::api_schedule::ApiSchedule;
use self::app::AppActivity;
use self::capacity::{Count, FailedCapacity};
use self::channel::WorkerChannel;
use self::control_call::ControlCall;
use self::copier::{Copier, PublishChannel};
use self::job::{Job, JobResult, Origin};
use self::lock::FailedQueueLock;
use self::plan::Plan;
pub use self::plan::key_of;
use self::replayer::{Conditions, Replayer, Search};
pub use self::step::Step;
use self::step::{Answered, QueueCount, Routes};
use self::tidying::{Chore, Counts, Tidying};
use self::topology::{Demand, Topology, WAIT_CONSUMER};
use self::window::WaitWindow;
use super::api_questions::{ApiAnswer, ApiFailure};
use super::channels::NoControlChannel;
use super::connection::{SideConnection, State};
use super::request::{CopyOrder, Reply, SessionId};
use super::timers::{Timer, Wake};
use crate::shared::{Queue, Trouble};

pub struct QueueWorker {
    plan: Plan,
    app: AppActivity,
    channel: WorkerChannel,
    control: ControlCall,
    topology: Topology,
    copier: Copier,
    window: WaitWindow,
    replayer: Replayer,
    lock: FailedQueueLock,
    tidying: Option<Tidying>,
    api: ApiSchedule,
    wake: Wake,
    is_over: bool,
}

impl QueueWorker {
    pub fn new(queue: Arc<Queue>, is_shared: bool) -> Self {
        if !is_shared {
            queue.worker_began();
        }
        let plan = Plan::of(queue, is_shared);
        Self {
            app: AppActivity::default(),
            channel: WorkerChannel::default(),
            control: ControlCall::default(),
            topology: Topology::new(&plan),
            copier: Copier::default(),
            window: WaitWindow::default(),
            replayer: Replayer::default(),
            lock: FailedQueueLock::default(),
            tidying: None,
            api: ApiSchedule::default(),
            wake: Wake::AT_ONCE,
            is_over: false,
            plan,
        }
    }

    pub fn attend(&mut self) {
        self.topology.expect_queue(!self.app.is_consuming());
        self.app.attend();
        self.tidying = self.tidying.take().and_then(Tidying::cancelled);
    }

    pub fn look_again(&mut self) {
        self.topology.look_again();
        self.make_due();
    }

    /// Returns the answer for the operator, if this worker serves the queue.
    pub fn retry_now(&mut self, now: Time) -> Option<Notice> {
        self.plan.queue.retry_now(now);
        self.make_due();
        self.is_serving().then(|| match self.topology.is_done(Step::Consume) {
            true => Notice::Retrying(self.window.len() as u64),
            false => Notice::Holding(self.plan.queue.in_memory()),
        })
    }

    /// The app has deleted its queue.
    pub fn tidy_up(&mut self, now: Time) {
        if !self.topology.has_nothing() {
            self.tidying.get_or_insert(Tidying::begin(now));
        }
    }

    pub fn leave(&mut self, now: Time) {
        self.app.leave(now);
        if !self.plan.queue.has_had_app() {
            self.app.stop_watching();
        }
    }

    /// Does to the wait queue what the app has done to its own.
    pub fn mirror(&mut self, step: Step, now: Time) {
        if step == Step::Purge {
            self.window.expect_purge(now);
        }
        self.app.add_call(step, now);
    }

    pub fn copy(&mut self, session: SessionId, order: CopyOrder, now: Time) {
        let CopyOrder { ticket, queue, body, envelope, awaited } = order;
        self.plan.queue = queue.clone();
        self.app.on_failure(now);
        queue.headroom().saw_body(body.message.header().body_size);
        let origin = Origin::Session(session, ticket, awaited);
        self.copier.add(Job { origin, queue, body, envelope, tries: 0 }, now);
    }

    pub fn wake(&self) -> Wake {
        self.wake
    }

    pub fn make_due(&mut self) {
        self.wake = Wake::AT_ONCE;
    }

    pub fn is_over(&self) -> bool {
        self.is_over
    }

    fn is_using_a_channel(&self) -> bool {
        self.channel.exists() || self.control.step().is_some()
    }

    pub fn needs_broker(&self) -> bool {
        self.is_serving()
            || self.app.next_call().is_some()
            || !self.copier.is_idle()
            || self.lock.is_held()
            || self.tidying.is_some()
    }

    /// To keep the figures fresh is no reason to dial.
    pub fn needs_connection(&self) -> bool {
        self.needs_broker() || self.is_watching() || self.is_using_a_channel()
    }

    fn is_watching(&self) -> bool {
        self.app.is_watched() && self.plan.mode.intervenes()
    }

    pub fn has_consumers(&self) -> bool {
        self.app.is_consuming() && self.is_serving()
    }

    pub fn writable_exchange(&self) -> Option<&str> {
        self.topology.is_done(Step::Exchange).then_some(&self.plan.names.exchange)
    }

    pub fn is_serving(&self) -> bool {
        self.app.is_active() && self.plan.mode.intervenes()
    }

    /// Does whatever can be done now. The connection has this many `workers`.
    pub fn advance(&mut self, workers: usize, is_stopping: bool, connection: &mut SideConnection, now: Time) {
        // On the whole second, so that all quiet workers share one wake.
        self.wake = Wake { at: Time::from_millis(now.as_millis() / 1000 * 1000 + 1000), timer: Timer::Review };
        self.app.expire(&self.plan.queue, is_stopping, now);
        self.tidying.take_if(|tidying| tidying.is_over(now) || is_stopping);
        if self.tidying.is_some() && !self.plan.queue.has_waiting() && self.copier.is_idle() {
            self.app.give_up_if_gone();
        }
        let awaits_new_plan = !self.follow_plan();
        self.keep_deadlines(connection, now);
        match connection.state() {
            // Its login may have expired with the app's connection, so this is nobody's trouble.
            State::Down(_) if !self.app.is_consuming() && self.copier.is_idle() => self.app.stop_watching(),
            State::Down(cause) if self.needs_broker() => {
                self.refuse_jobs(Trouble::SideConnection, &cause.clone(), connection, now)
            }
            _ if connection.in_alarm() && self.needs_broker() => {
                let reason = connection.node().health.alarm_reason();
                self.refuse_jobs(Trouble::Alarm, &reason, connection, now);
            }
            _ => {
                [Trouble::SideConnection, Trouble::Alarm].into_iter().for_each(|it| self.plan.queue.recovered(it));
                if connection.is_open() {
                    self.work(workers, awaits_new_plan, connection, now);
                }
            }
        }
        let is_stranded = is_stopping && !connection.is_open();
        self.is_over =
            !self.is_using_a_channel() && (is_stranded || !(self.needs_connection() || self.app.is_active()));
    }

    /// Takes up what has changed in the settings, or in what is known of the queue. Returns false while that must wait
    /// for copies and calls that were made under the old plan.
    fn follow_plan(&mut self) -> bool {
        self.copier.review_length_limit(&self.plan);
        let next = self.plan.successor();
        if self.plan.needs_other_topology(&next) {
            if self.is_calling() || !self.copier.confirms().are_settled() || self.lock.is_held() {
                // The work that the lock was taken for must go on, or it would never be released.
                return self.lock.is_held();
            }
            *self.copier.capacity() = FailedCapacity::default();
            self.topology.start_over(&next);
            self.window.start_afresh();
            self.api = ApiSchedule::default();
        } else if self.plan.message_ttl != next.message_ttl && !self.window.is_empty() {
            // Entries get their deadline as they arrive.
            self.window.start_afresh();
        }
        self.plan = next;
        true
    }

    fn is_calling(&self) -> bool {
        self.channel.is_calling() || self.control.step().is_some()
    }

    fn keep_deadlines(&mut self, connection: &mut SideConnection, now: Time) {
        let results = self.copier.review_confirms(&self.plan, connection, now);
        self.tell_origins(results, connection, now);
        if self.control.abandon_if_unanswered(connection, now) {
            self.tidying = self.tidying.take().and_then(Tidying::after_interruption);
            self.refuse_jobs(Trouble::NoAnswer, "a call was not answered", connection, now);
        } else if self.channel.abandon_if_unanswered(connection, now) {
            self.on_channel_gone(connection, now);
            self.refuse_jobs(Trouble::NoAnswer, "a call was not answered", connection, now);
        } else if !connection.in_alarm() && self.copier.has_stalled(now) {
            self.refuse_jobs(Trouble::NoAnswer, "no copy could be sent", connection, now);
        }
        self.copier.review_troubles(&self.plan, now);
    }

    /// Makes the next call, and moves what can be moved meanwhile.
    fn work(&mut self, workers: usize, awaits_new_plan: bool, connection: &mut SideConnection, now: Time) {
        let routes = self.routes(connection, now);
        let demand = self.demand(&routes, connection, now);
        self.consider_asking_api(demand, connection, now);
        if self.plan.is_shared && demand.is_serving && routes.failed_expires.is_some() {
            // The shared failed queue has no app whose consumer would keep this worker, and so the queue, alive.
            self.app.on_failure(now);
        }
        let may_call = !self.is_calling() && self.control.may_begin(now) && !awaits_new_plan;
        let step = may_call.then(|| self.next_step(demand, workers, connection, now)).flatten();
        let is_settled = self.copier.confirms().are_settled();
        let due = step.filter(|step| is_settled || !step.needs_quiet());
        if let Some(step) = due.filter(|step| !step.is_for_own_channel()) {
            self.call_on_control_channel(step, demand, connection, now);
        }

        let needs_channel = step.is_some_and(Step::is_for_own_channel) || self.has_use_for_channel(demand);
        if !self.channel.is_ready() {
            let is_away = self.window.is_away(now) && self.copier.is_idle();
            if needs_channel && !is_away && self.channel.may_open(&mut self.wake, now) {
                self.open_channel(connection, now);
            }
        } else if self.copier.has_parked_message_to_copy(&routes, &self.plan) {
            // Nothing may risk the channel while it holds a parked message that must not be handed back.
            self.publish(connection, now);
        } else if !needs_channel || self.needs_new_channel(now) {
            if is_settled {
                let consumer = self.topology.is_done(Step::Consume).then_some(WAIT_CONSUMER);
                self.channel.close(consumer, connection, now);
            }
        } else if let Some(step) = due.filter(|step| step.is_for_own_channel()) {
            let call = self.prepare_call(step, demand, connection);
            self.channel.call(step, &call, connection, now);
        } else if !awaits_new_plan && !step.or(self.control.step()).is_some_and(Step::needs_quiet) {
            self.publish(connection, now);
        }
    }

    /// A channel that is not used would only cost the broker memory.
    fn has_use_for_channel(&self, demand: Demand) -> bool {
        let may_park_soon = demand.is_busy && self.channel.exists();
        let serves = self.topology.is_done(Step::Prefetch) || self.replayer.is_running() || may_park_soon;
        !self.copier.is_idle() || (demand.is_serving && serves)
    }

    fn needs_new_channel(&mut self, now: Time) -> bool {
        self.window.needs_new_channel(self.topology.is_done(Step::Consume), &self.plan.queue, now)
            || self.copier.confirms().has_waited_too_long(now)
    }

    fn open_channel(&mut self, connection: &mut SideConnection, now: Time) {
        if self.channel.open(self.plan.key(), connection, now) {
            self.window.clear();
            self.plan.queue.recovered(Trouble::NoChannel);
        } else {
            self.refuse_jobs(Trouble::NoChannel, "all channels are in use", connection, now);
        }
    }

    fn routes(&self, connection: &SideConnection, now: Time) -> Routes {
        let routes = self.topology.routes(&self.plan, connection.broker(), now);
        Routes { retries_wait_until: self.api.retries_wait_until(), ..routes }
    }

    fn consider_asking_api(&mut self, demand: Demand, connection: &mut SideConnection, now: Time) {
        let has_parked = self.plan.queue.depths().parked > Some(0);
        if demand.is_serving && self.api.begin_if_due(demand.is_busy, has_parked, now) {
            connection.api_questions().add(self.plan.key());
        }
    }

    pub fn queues_to_ask_about(&self) -> Vec<String> {
        let apps = (!self.plan.is_shared).then_some(self.plan.queue.name.as_str());
        apps.into_iter().chain(self.topology.unknown_queue(&self.plan)).map(str::to_owned).collect()
    }

    pub fn on_api_answer(&mut self, answer: &ApiAnswer, now: Time) {
        self.api = ApiSchedule::Answered { at: now };
        self.plan.queue.learn_facts(|facts| facts.learn_from_api(&answer.policies, &answer.reports));
        self.topology.learn_from_api(answer, &self.plan);
    }

    pub fn on_api_failure(&mut self, failure: &ApiFailure, now: Time) {
        self.api = ApiSchedule::Failed { at: now, again_at: failure.stands_until };
        self.plan.queue.learn_facts(|facts| facts.learn_api_failure(&failure.error));
    }

    fn demand(&self, routes: &Routes, connection: &mut SideConnection, now: Time) -> Demand {
        let needs = |route| self.copier.needs(route, routes) || self.window.needs(route, routes.is_queue_gone);
        let [failed, wait, back] = [Route::Failed, Route::Wait, Route::Back].map(|route| needs(route).then_some(route));
        let next = self.copier.jobs().front();
        let replays = self.replayer.is_replaying() || next.is_some_and(|job| matches!(job.origin, Origin::Replay(_)));
        let is_failing = self.plan.queue.retries().health().reject_ratio(now) > 0.0;
        Demand {
            is_serving: self.is_serving(),
            is_in_use: self.app.is_consuming() || next.is_some(),
            hears_news: connection.hears_news() == Some(true),
            queue_type: connection.queue_type(self.plan.rules.retry.queue_type),
            may_ask_type: !connection.broker().is_other_product && connection.broker().version >= (3, 9),
            may_ask_arguments: !connection.broker().is_other_product,
            may_create: connection.declare_turns().is_offered_to(self.plan.key()),
            is_busy: next.is_some() || !self.window.is_empty() || is_failing || self.plan.queue.has_any_set_aside(),
            is_watching: self.is_watching(),
            // A count renews a queue's `expires`, so one that the app has left is first given the time to expire.
            counts_queue: self.plan.queue.has_had_app()
                && (!self.app.is_consuming() || self.plan.queue.may_be_stuck(now))
                && self.app.left_at().is_none_or(|at| now - at >= self.plan.rules.retry.stalled_after),
            has_retry_due: self.window.has_retry_due() || next.is_some_and(Job::is_from_failed_queue),
            routes: [failed, wait, replays.then(|| self.plan.replay_route()), back],
        }
    }

    fn found_stream(&self) {
        let has_offset = |job: &Job| job.body.message.header().headers().get("x-stream-offset").is_some();
        if self.copier.jobs().iter().any(has_offset) {
            self.plan.queue.learn_facts(|facts| facts.kind = Ok(QueueKind::Stream));
        }
    }

    fn next_step(
        &mut self,
        demand: Demand,
        workers: usize,
        connection: &mut SideConnection,
        now: Time,
    ) -> Option<Step> {
        if let Some(step) = self.app.next_call() {
            return Some(step);
        }
        let is_at_rest = !demand.is_serving && self.copier.is_idle();
        if let Some(tidying) = self.tidying.as_ref().filter(|tidying| is_at_rest || tidying.must_unlock()) {
            // This worker's own consumer would show the wait queue as in use.
            return tidying.next(now).filter(|_| tidying.must_unlock() || !self.channel.exists()).map(Step::Tidy);
        }
        // A look must follow the subscription to the news, or what is declared between the two would be missed.
        if demand.is_serving && !demand.is_busy && connection.hears_news().is_none() {
            return None;
        }
        let step = self.topology.next_step(demand, &self.plan, connection.shared(), now);
        if self.topology.awaits_turn_to_create() && !demand.may_create {
            connection.declare_turns().wait_for_turn(self.plan.key());
        }
        self.topology.review_troubles(&self.plan, now);
        if let Some(step) = step.or_else(|| self.topology.due_poll(demand, workers, &self.plan, now)) {
            return Some(step);
        }
        let channel = self.channel.number();
        let has_jobs = !self.copier.jobs().is_empty();
        let routes = self.routes(connection, now);
        let to_park = self.window.next_to_park();
        let mut out = PublishChannel { connection, channel, plan: &self.plan, routes, wake: &mut self.wake, now };
        let (needs_lock, awaits_confirms) = (self.lock.must_be_taken(), !self.copier.confirms().are_settled());
        if let Some(step) = self.copier.parking_step(to_park, needs_lock, &mut out) {
            return Some(step);
        }
        let conditions = Conditions { is_serving: demand.is_serving, needs_lock, has_jobs, awaits_confirms };
        match self.replayer.advance(conditions, &mut out) {
            Search::Calls(step) => return Some(step),
            Search::NotDue if self.lock.is_held() && !self.copier.is_parking(to_park, &routes, now) => {
                return Some(Step::Unlock);
            }
            Search::MustStop => self.window.start_afresh(),
            Search::NotDue | Search::Waits => {}
        }
        None
    }

    fn call_on_control_channel(&mut self, step: Step, demand: Demand, connection: &mut SideConnection, now: Time) {
        let creates_queue = self.topology.creates_queue(step);
        if creates_queue && !demand.may_create {
            return connection.declare_turns().wait_for_turn(self.plan.key());
        }
        match connection.lend_control_channel(self.plan.key(), creates_queue, now) {
            Ok(channel) => {
                let call = self.prepare_call(step, demand, connection);
                self.control.begin(step, &call, channel, creates_queue, connection, now);
            }
            Err(NoControlChannel::AllBusy) => {}
            Err(NoControlChannel::NoNumberLeft) => {
                self.refuse_jobs(Trouble::NoChannel, "all channels are in use", connection, now)
            }
        }
    }

    /// Tells the parts that the call is about to be made.
    fn prepare_call(&mut self, step: Step, demand: Demand, connection: &SideConnection) -> AMQPClass {
        let mut prefetch = 0;
        match step {
            Step::Lock => {
                self.lock.take();
                self.replayer.forget_edit_mark();
            }
            Step::Unlock => self.copier.capacity().lock_released(),
            Step::Prefetch => prefetch = self.window.begin(&self.plan.queue),
            _ if step.counts_failed_queue() => self.copier.failed_count_was_asked(),
            _ => {}
        }
        self.topology.call_for(step, demand, prefetch, &self.plan, connection.shared())
    }

    fn publish(&mut self, connection: &mut SideConnection, now: Time) {
        let channel = self.channel.number();
        let routes = self.routes(connection, now);
        let is_serving = self.is_serving();
        loop {
            let mut out = PublishChannel { connection, channel, plan: &self.plan, routes, wake: &mut self.wake, now };
            match self.copier.send_queued(self.window.next_to_park(), &mut out) {
                Some(unsendable) => self.tell_origins(vec![JobResult::GiveUp(unsendable)], connection, now),
                None if is_serving => return self.window.advance(&mut self.copier, &mut out),
                None => return,
            }
            // The next job may need a call, and no confirm will come to prompt it.
            self.wake.set(Timer::Continue, now + Duration::from_millis(1));
        }
    }

    fn refuse_jobs(&mut self, trouble: Trouble, detail: &str, connection: &mut SideConnection, now: Time) {
        // An alarm is the broker's news, and a trouble of this queue only once it holds something up.
        if trouble != Trouble::Alarm || !self.copier.is_idle() || !self.window.is_empty() {
            self.plan.queue.report(trouble, detail, now);
        }
        let results = self.copier.refuse_jobs(trouble, now);
        self.tell_origins(results, connection, now);
    }

    fn tell_origins(&mut self, results: Vec<JobResult>, connection: &mut SideConnection, now: Time) {
        for result in results {
            match result {
                JobResult::Stored(job, route) => {
                    match job.origin {
                        Origin::Session(session, ticket, _) => connection.reply(session, Reply::Stored(ticket)),
                        Origin::Window(..) => self.window.on_acked(&job),
                        Origin::Replay(_) | Origin::Renewal(_) => {}
                    }
                    self.channel.settle(job.tag(), Outcome::Ack, connection);
                    self.replayer.on_stored(&job, route, now);
                    if route == Route::Wait && !matches!(job.origin, Origin::Window(..)) {
                        self.window.on_copy_stored(&job);
                    }
                }
                JobResult::Refused(job) => self.window.put_back_refused(job),
                JobResult::Repeat(job) if matches!(job.origin, Origin::Window(..)) => self.window.put_back(job, now),
                JobResult::Repeat(job) => self.copier.add_first(Some(job), now),
                JobResult::GiveUp(job) => match job.origin {
                    Origin::Session(session, ticket, _) => connection.reply(session, Reply::NotStored(ticket)),
                    Origin::Window(..) => self.window.put_back_given_up(job, now),
                    Origin::Replay(tag) => self.copier.add_first(self.replayer.could_not_replay(tag, job), now),
                    Origin::Renewal(tag) => {
                        self.channel.settle(self.replayer.could_not_renew(tag), Outcome::Requeue, connection)
                    }
                },
            }
        }
    }

    /// On the control channel that it has borrowed.
    pub fn on_control_event(&mut self, event: ChannelEvent, connection: &mut SideConnection, now: Time) {
        if let Some(answered) = self.control.on_event(event, connection, now) {
            self.make_due();
            self.on_answered(&answered, connection, now);
        }
    }

    /// On its own channel.
    pub fn on_event(&mut self, event: ChannelEvent, connection: &mut SideConnection, now: Time) {
        self.make_due();
        match event {
            _ if !self.channel.passes_on(&event, connection, now) => {}
            ChannelEvent::Answer(answer) => {
                if let Some((step, asked_at)) = self.channel.take_call() {
                    self.on_answered(
                        &Answered { step, asked_at, creates_queue: false, result: Ok(answer) },
                        connection,
                        now,
                    );
                }
            }
            ChannelEvent::Delivery(message) => self.on_delivery(message, connection, now),
            ChannelEvent::Returned(message) => self.topology.lost(self.copier.on_return(&message, &self.plan)),
            ChannelEvent::Confirm(answer) => {
                let results = self.copier.on_confirm(answer, &self.plan, connection, now);
                self.tell_origins(results, connection, now);
            }
            // The answer to the delete follows.
            ChannelEvent::Cancelled if self.control.step() == Some(Step::Delete) => {}
            ChannelEvent::Cancelled if self.topology.is_done(Step::Consume) => {
                self.topology.on_cancelled(self.window.age(now), &self.plan);
                self.window.start_afresh();
            }
            ChannelEvent::Cancelled => {}
            ChannelEvent::Refused(refusal) => {
                let is_understood = self.on_own_channel_refused(refusal, connection, now);
                self.channel.on_gone(is_understood, connection, now);
                self.on_channel_gone(connection, now);
            }
            ChannelEvent::Closed => {
                self.channel.on_gone(true, connection, now);
                self.on_channel_gone(connection, now);
            }
        }
    }

    fn on_delivery(&mut self, message: Message, connection: &mut SideConnection, now: Time) {
        if message.delivery().via == Via::Consumer(WAIT_CONSUMER.as_bytes()) {
            let dead_letters = self.topology.dead_letters(&self.plan);
            let purged = self.window.on_entry(message, dead_letters, &self.plan, connection, now);
            self.channel.settle(purged, Outcome::Ack, connection);
        } else if let Via::Get { .. } = message.delivery().via {
            self.channel.take_call();
            self.copier.add_first(self.replayer.on_message(message, &self.plan, connection, now), now);
            if self.replayer.has_seen_enough() {
                self.channel.settle(self.replayer.end(), Outcome::Requeue, connection);
            }
        }
    }

    /// Returns whether it is clear why the broker has closed the channel.
    fn on_own_channel_refused(&mut self, refusal: Refusal, connection: &mut SideConnection, now: Time) -> bool {
        // A consumer timeout can close the channel in the middle of any call.
        let call = self.channel.take_call().filter(|_| !refusal::is_consumer_timeout(&refusal.text));
        let Some((step, asked_at)) = call else {
            return self.topology.on_publish_error(&refusal, &self.plan, now) || connection.learn_signer(&refusal);
        };
        self.on_answered(&Answered { step, asked_at, creates_queue: false, result: Err(refusal) }, connection, now);
        true
    }

    fn on_answered(&mut self, answered: &Answered, connection: &mut SideConnection, now: Time) {
        let Answered { step, asked_at, creates_queue, .. } = *answered;
        if let Step::Tidy(chore) = step {
            return self.tidy(chore, answered, connection, now);
        }
        self.app.on_answer(step, asked_at);
        if let Some(refusal) = answered.refusal() {
            let tries_other_type = creates_queue && connection.learn_queue_types(refusal);
            if tries_other_type || self.gives_up_on_departed_app(step, refusal, now) {
                return;
            }
        }
        let may_search = !connection.broker().is_other_product;
        self.topology.on_answer(step, answered.refusal().map_or(Ok(()), Err), may_search, &self.plan, now);
        match answered.refusal() {
            None => self.on_success(answered, connection, now),
            Some(refusal) => self.on_refusal(step, refusal, asked_at, now),
        }
    }

    /// Once the app has gone, its queues may have gone too, and its login may have expired. Neither is a trouble.
    fn gives_up_on_departed_app(&mut self, step: Step, refusal: &Refusal, now: Time) -> bool {
        let is_only_poll = self.is_watching() && !self.needs_broker() && step != Step::Pause;
        if is_only_poll && refusal.is_absence() {
            self.plan.queue.forget_figures(now);
        }
        // A login without configure is refused the arguments all along, and must still serve the wait queue.
        let has_lost_access = refusal.code == ACCESS_REFUSED && step != Step::FindArguments && self.copier.is_idle();
        (is_only_poll || has_lost_access) && self.app.give_up_if_gone()
    }

    fn on_success(&mut self, answered: &Answered, connection: &mut SideConnection, now: Time) {
        let queue = &self.plan.queue;
        let count = answered.count(now);
        let asked_at = answered.asked_at;
        if answered.creates_queue && !self.plan.is_shared {
            connection.announce(&queue.name, Notice::Look);
        }
        if answered.creates_queue && answered.step == Step::DeclareFailed {
            self.replayer.on_queue_created(now);
        }
        match answered.step {
            Step::Purge => {
                self.channel.settle(self.window.purge(), Outcome::Ack, connection);
                queue.counted_waiting(Some(0), 0, asked_at);
            }
            Step::Delete => {
                self.window.start_afresh();
                self.app.on_wait_queue_deleted();
                queue.counted_waiting(Some(0), 0, asked_at);
            }
            // Only a stream takes the consumer that asks.
            Step::FindType => self.found_stream(),
            Step::Pause => queue.pause_was_checked(now),
            Step::QueueDepth => {
                let since = self.app.take_left_at().unwrap_or(now);
                let is_stuck = count.ready > 0 && count.consumers <= self.app.consumers();
                queue.counted_ready(is_stuck.then_some(since), now)
            }
            Step::Headroom if self.topology.believes_count(count.is_doubtful) => {
                queue.headroom().counted(count.ready, now)
            }
            Step::Bind(_) => connection.shared().declare_pace.lock().saw_binding_take(now - asked_at),
            Step::FindWait | Step::DeclareWait | Step::WaitDepth | Step::CountWaiting => {
                queue.counted_waiting(Some(count.ready), self.window.len() as u64, asked_at);
                self.topology.review_wait_queue(&self.plan);
                queue.depths().wait_consumers = count.consumers;
                self.window.counted_consumers(count.consumers, self.topology.is_done(Step::Consume));
                // Once the failures stop, no copy comes to show that there is room again.
                if count.ready == 0 && !self.copier.is_full(Route::Wait, now) {
                    queue.recovered(Trouble::WaitQueueFull);
                }
            }
            Step::FindEditMark => self.replayer.on_edit_mark(&self.plan, now),
            Step::Get => self.channel.settle(self.replayer.end(), Outcome::Requeue, connection),
            Step::Unlock => self.on_lock_gone(),
            step if step.counts_failed_queue() => self.on_failed_count(count, now),
            _ => {}
        }
    }

    fn on_refusal(&mut self, step: Step, refusal: &Refusal, asked_at: Time, now: Time) {
        let queue = &self.plan.queue;
        match step {
            Step::Lock => {
                if let Some(again_at) = self.lock.on_refused(refusal.code == RESOURCE_LOCKED, now) {
                    self.replayer.postpone(now);
                    self.copier.close_until(Route::Failed, again_at);
                }
            }
            // A login that may not ask goes without, as it does without the lock.
            Step::FindEditMark => self.replayer.on_no_edit_mark(),
            Step::Unlock => self.on_lock_gone(),
            Step::Pause => queue.pause_was_checked(now),
            Step::FindWait if refusal.is_absence() => queue.counted_waiting(Some(0), 0, asked_at),
            Step::FindFailed if refusal.is_absence() && !self.plan.is_shared => queue.depths().parked = Some(0),
            // It has refused a consumer without a prefetch.
            Step::FindType if refusal.text.contains("stream queue") => self.found_stream(),
            Step::CountWaiting => {
                let known = queue.depths().waiting.filter(|_| !refusal.is_absence());
                queue.counted_waiting(known, 0, asked_at);
            }
            Step::QueueDepth => queue.counted_ready(None, now),
            Step::FailedDepth if refusal.code == ACCESS_REFUSED => self.on_failed_count(QueueCount::default(), now),
            _ => {}
        }
    }

    fn tidy(&mut self, chore: Chore, answered: &Answered, connection: &SideConnection, now: Time) {
        let count = answered.count(now);
        if chore == Chore::CountWait && count.ready > 0 {
            // They are parked as they come due.
            self.plan.queue.counted_waiting(Some(count.ready), 0, answered.asked_at);
            self.app.on_failure(now);
        }
        let answer = answered.refusal().map_or(Ok(answered.shows_unused_queue(now)), Err);
        let is_quorum = connection.queue_type(self.plan.rules.retry.queue_type) == QueueType::Quorum;
        let may_delay = connection.broker().version >= (4, 3);
        let counts = match is_quorum {
            true if may_delay => Counts::MayMissAny,
            true => Counts::ShowAll,
            false if may_delay && self.topology.wait_queue_kind() == Some(QueueKind::Quorum) => Counts::MayMissAny,
            false => Counts::MissPolled,
        };
        self.tidying = self.tidying.take().and_then(|it| it.after(chore, answer, counts, &self.plan, now));
        if chore == Chore::DeleteExchange {
            self.topology.forget();
            self.plan.queue.forget_figures(now);
        }
    }

    fn on_failed_count(&mut self, count: QueueCount, now: Time) {
        if self.topology.believes_count(count.is_doubtful) {
            let count = Count {
                messages: self.replayer.on_count(count.ready, &self.plan),
                has_consumers: count.consumers > 0,
                is_under_lock: !self.lock.must_be_taken(),
            };
            self.copier.capacity().counted(count, now);
        }
    }

    pub fn on_disconnected(&mut self, connection: &mut SideConnection, now: Time) {
        self.control.on_disconnected(connection, now);
        self.tidying = self.tidying.take().and_then(Tidying::after_interruption);
        self.channel.on_gone(true, connection, now);
        self.on_channel_gone(connection, now);
        self.on_lock_gone();
        // The broker that comes back may have lost anything.
        self.topology.forget();
    }

    /// All that was unacked on it is back in its queue.
    fn on_channel_gone(&mut self, connection: &mut SideConnection, now: Time) {
        self.topology.forget_consumer();
        self.window.clear();
        self.replayer.on_channel_gone();
        let results = self.copier.on_channel_gone(now);
        self.tell_origins(results, connection, now);
    }

    fn on_lock_gone(&mut self) {
        self.lock = FailedQueueLock::default();
        self.copier.capacity().lock_released();
    }
}

impl Drop for QueueWorker {
    fn drop(&mut self) {
        if !self.plan.is_shared {
            self.plan.queue.worker_ended();
        }
    }
}
