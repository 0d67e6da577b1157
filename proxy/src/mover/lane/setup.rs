//! The calls that a lane makes: which is needed next, and what each answer shows.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use amq_protocol::types::{AMQPValue, FieldTable};
use damper_codec::{Close, Method};
use damper_policy::{Mode, QueueType, Time};

use super::{Lane, WAIT_CONSUMER};
use crate::calls;
use crate::mover::side::Side;
use crate::shared::Trouble;
use crate::stored::{Names, Route};

pub const ACCESS_REFUSED: u16 = 403;
pub const NOT_FOUND: u16 = 404;
const RESOURCE_LOCKED: u16 = 405;
const PRECONDITION_FAILED: u16 = 406;

/// Each refusal is an error in the broker's log, so a lane with nothing to copy asks seldom.
const RETRY_WHEN_BUSY: Duration = Duration::from_secs(5);
const RETRY_WHEN_QUIET: Duration = Duration::from_secs(60);
const POLL_WHEN_BUSY: Duration = Duration::from_secs(2);
const DEPTHS_WHEN_QUIET: Duration = Duration::from_secs(10);
/// Quiet lanes share this many polls a second.
const QUIET_POLLS_A_SECOND: u32 = 10;
/// A trouble that mends at once still shows for a scrape.
const TROUBLE_SHOWS_FOR: Duration = Duration::from_secs(15);
const MOST_DECLARES_AT_ONCE: usize = 4;
const SETUP_TROUBLES: [Trouble; 4] = [Trouble::Permission, Trouble::Declare, Trouble::OtherArguments, Trouble::Deleted];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Purge,
    Delete,
    /// Whether the queue is the failed queue of another.
    FindOwner,
    FindQueue,
    FindType,
    Pause,
    Exchange,
    Wait,
    FindFailed,
    /// Where the failed queue exists already, success shows it to be as damper would declare it.
    DeclareFailed,
    Bind(Route),
    Prefetch,
    Consume,
    WaitDepth,
    FailedDepth,
    Get,
}

impl Step {
    /// A consumer timeout can close the channel in the middle of any call.
    pub fn may_draw(self, close: Close<'_>) -> bool {
        !String::from_utf8_lossy(close.text).contains("delivery acknowledgement")
    }

    fn is_heavy(self) -> bool {
        matches!(self, Self::Wait | Self::DeclareFailed)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fact {
    Done,
    /// The answer is no, and nothing is amiss.
    Absent,
    Failed,
}

/// Whether a series of steps has been taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Ready,
    Needs(Step),
    /// It stays so while the step is tried again, so that copies are refused and not left to wait.
    Broken(Step),
}

#[derive(Default)]
pub struct Setup {
    /// Calls that the app's own have made necessary.
    pub errands: BTreeSet<Step>,
    facts: BTreeMap<Step, (Fact, Time)>,
    /// The bound of a wait queue that was declared under other settings.
    wait_bound: Option<u64>,
    /// The login may not dead-letter through the default exchange.
    wait_is_plain: bool,
    /// What went missing. It is a trouble only if the app's queue is still there.
    missing: Option<String>,
    troubled_at: Time,
}

impl Setup {
    pub fn is_done(&self, step: Step) -> bool {
        self.fact(step) == Some(Fact::Done)
    }

    pub fn is_queue_gone(&self) -> bool {
        self.fact(Step::FindQueue) == Some(Fact::Failed)
    }

    pub fn expect_queue(&mut self) {
        if self.is_queue_gone() {
            self.forget_all();
        }
    }

    pub fn forget_all(&mut self) {
        self.facts.retain(|step, _| matches!(step, Step::FindOwner | Step::FindType | Step::Prefetch | Step::Consume));
        (self.wait_bound, self.wait_is_plain) = (None, false);
    }

    pub fn forget_consumer(&mut self) {
        self.facts.retain(|step, (fact, _)| !matches!(step, Step::Prefetch | Step::Consume) || *fact == Fact::Failed);
    }

    pub fn lost(&mut self, what: String) {
        self.forget_all();
        self.missing = Some(what);
    }

    fn fact(&self, step: Step) -> Option<Fact> {
        self.facts.get(&step).map(|(fact, _)| *fact)
    }

    fn is_older(&self, step: Step, age: Duration, now: Time) -> bool {
        self.facts.get(&step).is_none_or(|(_, at)| now - *at >= age)
    }

    fn status(&self, steps: &[Step]) -> Status {
        let status = |step: &Step| match self.fact(*step) {
            Some(Fact::Done) => None,
            Some(_) => Some(Status::Broken(*step)),
            None => Some(Status::Needs(*step)),
        };
        steps.iter().find_map(status).unwrap_or(Status::Ready)
    }
}

impl Lane {
    /// Whether a copy can take `route`.
    pub(super) fn status(&self, route: Route) -> Status {
        use Step::{Bind, Consume, DeclareFailed, Exchange, FindFailed, FindQueue, FindType, Prefetch, Wait};
        let setup = &self.setup;
        match route {
            Route::Back => setup.status(&[FindQueue, Exchange, Bind(Route::Back), FindType]),
            Route::Wait if self.is_shared || self.plan.mode == Mode::Off => Status::Broken(Step::Get),
            // What goes in must also be able to come out.
            Route::Wait => setup.status(&[
                FindQueue,
                Exchange,
                Bind(Route::Back),
                Wait,
                Bind(Route::Wait),
                FindType,
                Prefetch,
                Consume,
            ]),
            Route::Failed if setup.fact(FindFailed) == Some(Fact::Absent) => {
                setup.status(&[Exchange, DeclareFailed, Bind(route)])
            }
            Route::Failed => setup.status(&[Exchange, FindFailed, Bind(route)]),
        }
    }

    pub(super) fn next_step(&mut self, side: &Side) -> Option<Step> {
        if let Some(errand) = self.setup.errands.first() {
            return Some(*errand);
        }
        if self.queue.state().traits.queue_type.is_some() {
            self.setup.facts.entry(Step::FindType).or_insert((Fact::Done, side.now));
        }
        if self.declares_wait() && self.setup.fact(Step::Wait) == Some(Fact::Absent) {
            self.setup.facts.remove(&Step::Wait);
        }
        let now = side.now;
        let is_busy =
            !self.jobs.is_empty() || !self.window.is_empty() || self.queue.state().health.reject_ratio(now) > 0.0;
        let retry_after = if is_busy { RETRY_WHEN_BUSY } else { RETRY_WHEN_QUIET };
        let step = self.wanted().into_iter().find_map(|status| match status {
            Status::Needs(step) => Some(step),
            Status::Broken(step) if self.setup.fact(step) == Some(Fact::Failed) => {
                self.setup.is_older(step, retry_after, now).then_some(step)
            }
            _ => None,
        });
        let must_queue =
            |step: &Step| step.is_heavy() && self.jobs.is_empty() && side.declaring >= MOST_DECLARES_AT_ONCE;
        if step.as_ref().is_some_and(must_queue) {
            self.wake(now + Duration::from_millis(50));
            return None;
        }
        self.review_troubles(now);
        step.or_else(|| self.due_poll(is_busy, side)).or_else(|| self.sweep_step(now))
    }

    /// The series of steps that the lane's present work calls for, the most pressing first.
    fn wanted(&self) -> Vec<Status> {
        use Step::{Bind, Consume, Exchange, FindFailed, FindOwner, FindQueue, Pause, Prefetch, Wait};
        let (setup, mut wanted) = (&self.setup, Vec::new());
        let serves = self.is_serving() && !self.is_shared;
        if serves {
            if Names::of_possible_owner(&self.queue.name, &self.plan.rules.failed).is_some() {
                wanted.push(setup.status(&[FindOwner]));
            }
            wanted.extend([setup.status(&[FindQueue]), setup.status(&[Pause])]);
        }
        wanted.extend(self.routes_in_demand().map(|route| self.status(route)));
        if self.declares_ahead() {
            wanted.push(setup.status(&[Exchange, Bind(Route::Back), Wait, Bind(Route::Wait)]));
            wanted.push(self.status(Route::Failed));
        }
        if serves {
            // A wait queue that takes no new copies may still have old ones.
            let exists = setup.fact(Wait) == Some(Fact::Failed) && setup.is_done(Step::WaitDepth);
            if setup.fact(Wait) == Some(Fact::Failed) {
                wanted.push(setup.status(&[Step::WaitDepth]));
            }
            wanted.push(if exists {
                setup.status(&[Prefetch, Consume])
            } else {
                setup.status(&[Wait, Prefetch, Consume])
            });
            wanted.push(setup.status(&[FindFailed]));
        }
        wanted
    }

    /// Otherwise the lane only looks for a wait queue that is there already.
    fn declares_wait(&self) -> bool {
        self.plan.mode == Mode::Wait
            && self.setup.is_done(Step::FindQueue)
            && (self.attendants > 0 || !self.jobs.is_empty())
    }

    fn declares_ahead(&self) -> bool {
        self.is_serving() && self.declares_wait()
    }

    fn due_poll(&self, is_busy: bool, side: &Side) -> Option<Step> {
        let quiet = (Duration::from_secs(1) * side.lane_count as u32 / QUIET_POLLS_A_SECOND).max(POLL_WHEN_BUSY);
        let (pause, depths) =
            if is_busy { (POLL_WHEN_BUSY, POLL_WHEN_BUSY) } else { (quiet, quiet.max(DEPTHS_WHEN_QUIET)) };
        let setup = &self.setup;
        let polls = [
            (Step::Pause, pause, setup.is_done(Step::Pause)),
            (Step::WaitDepth, depths, setup.is_done(Step::Consume)),
            (Step::FailedDepth, depths, setup.is_done(Step::FindFailed) || setup.is_done(Step::DeclareFailed)),
        ];
        let is_due =
            |(step, every, applies): &(Step, Duration, bool)| *applies && setup.is_older(*step, *every, side.now);
        polls.into_iter().find(is_due).map(|(step, ..)| step).filter(|_| self.is_serving())
    }

    pub(super) fn ask(&mut self, step: Step, number: u16, side: &mut Side) {
        side.declaring += usize::from(step.is_heavy());
        side.call(number, &self.call_for(step));
        self.call = Some(step);
    }

    pub(super) fn take_call(&mut self, side: &mut Side) -> Option<Step> {
        self.call.take().inspect(|step| side.declaring -= usize::from(step.is_heavy()))
    }

    fn call_for(&mut self, step: Step) -> AMQPClass {
        let (names, rules) = (self.plan.names.clone(), self.plan.rules.clone());
        match step {
            Step::Purge => calls::purge_queue(&names.wait),
            Step::Delete => calls::delete_queue(&names.wait),
            Step::FindOwner => calls::find_exchange(
                &Names::of_possible_owner(&names.queue, &rules.failed).unwrap_or_else(Names::shared).exchange,
            ),
            Step::FindQueue => calls::find_queue(&names.queue),
            Step::FindType => {
                // AMQP cannot ask a queue's type, but the broker names it when it refuses a stream's argument.
                let mut arguments = FieldTable::default();
                arguments.insert("x-stream-offset".into(), AMQPValue::LongString("next".into()));
                calls::consume(&names.queue, "damper asks the queue's type", arguments)
            }
            // Either call is silent while nothing changes: deleting an absent exchange succeeds, and a pause is in use.
            Step::Pause if self.queue.state().paused => calls::find_exchange(&names.pause),
            Step::Pause => calls::delete_exchange(&names.pause, true),
            Step::Exchange => names.declare_exchange(),
            Step::Wait if self.declares_wait() => {
                let bound = self.setup.wait_bound.unwrap_or(rules.retry.max_waiting_bytes);
                names.declare_wait(rules.retry.queue_type, bound, !self.setup.wait_is_plain)
            }
            Step::Wait | Step::WaitDepth => calls::find_queue(&names.wait),
            Step::FindFailed | Step::FailedDepth => calls::find_queue(&names.failed),
            Step::DeclareFailed => names.declare_failed(&rules),
            Step::Bind(route) => names.bind(route),
            Step::Prefetch => calls::prefetch(self.window.begin(self.queue.state().paused)),
            Step::Consume => calls::consume(&names.wait, WAIT_CONSUMER, FieldTable::default()),
            Step::Get => calls::get(&names.failed),
        }
    }

    pub(super) fn on_answer(&mut self, answer: Result<Method<'_>, Close<'_>>, side: &mut Side) {
        let Some(step) = self.take_call(side) else { return };
        self.setup.errands.remove(&step);
        let fact = match answer {
            Ok(method) => self.on_success(step, method, side),
            Err(close) => self.on_refusal(step, close, side.now),
        };
        match fact {
            Some(fact) => self.setup.facts.insert(step, (fact, side.now)),
            None => self.setup.facts.remove(&step),
        };
    }

    /// `None` takes the step again.
    fn on_success(&mut self, step: Step, answer: Method<'_>, side: &mut Side) -> Option<Fact> {
        let depth = if let Method::QueueDeclareOk { messages, .. } = answer { u64::from(messages) } else { 0 };
        match step {
            Step::Purge => self.discard_window(side),
            Step::Delete => {
                self.setup.forget_all();
                self.window.start_afresh();
                self.setup.forget_consumer();
                self.serves_until = if self.attendants == 0 { Time::EPOCH } else { self.serves_until };
            }
            Step::FindOwner => self.queue.state().is_dampers = true,
            Step::FindQueue => {
                if self.setup.is_queue_gone() {
                    self.setup.forget_all();
                } else if let Some(what) = self.setup.missing.take() {
                    self.trouble(Trouble::Deleted, &what, side.now);
                }
            }
            // The consumer that it started must go.
            Step::FindType => self.window.start_afresh(),
            Step::Wait | Step::WaitDepth => self.queue.state().waiting = Some(depth + self.window.len() as u64),
            Step::FindFailed | Step::DeclareFailed | Step::FailedDepth => self.on_failed_depth(depth),
            Step::Get => self.end_sweep(side),
            _ => {}
        }
        Some(Fact::Done)
    }

    fn on_refusal(&mut self, step: Step, close: Close<'_>, now: Time) -> Option<Fact> {
        let text = String::from_utf8_lossy(close.text);
        let trouble = match (step, close.code) {
            (Step::FindOwner, _) | (Step::Purge | Step::FindFailed, NOT_FOUND) => return Some(Fact::Absent),
            (Step::FindQueue, NOT_FOUND) => {
                self.setup.missing = None;
                return Some(Fact::Failed);
            }
            (Step::FindQueue, RESOURCE_LOCKED) => {
                self.queue.state().traits.temporary = true;
                return Some(Fact::Absent);
            }
            // From RabbitMQ 4.2.6 even a look needs a permission. The binding will tell.
            (Step::FindQueue, ACCESS_REFUSED) => return Some(Fact::Done),
            (Step::FindType, _) => {
                let types = [("rabbit_quorum_queue", QueueType::Quorum), ("rabbit_classic_queue", QueueType::Classic)];
                self.queue.state().traits.queue_type =
                    types.into_iter().find(|(name, _)| text.ends_with(name)).map(|(_, kind)| kind);
                return Some(Fact::Done);
            }
            (Step::Pause, PRECONDITION_FAILED | NOT_FOUND) => {
                self.queue.set_paused(close.code == PRECONDITION_FAILED, now);
                return Some(Fact::Done);
            }
            (Step::Wait, NOT_FOUND) => return Some(Fact::Absent),
            (Step::WaitDepth, NOT_FOUND) if !self.setup.is_done(Step::Consume) => return Some(Fact::Absent),
            (Step::Bind(_) | Step::Consume | Step::WaitDepth | Step::FailedDepth | Step::Get, NOT_FOUND)
                if self.setup.missing.is_none() && now - self.setup.troubled_at >= Duration::from_secs(1) =>
            {
                self.setup.lost(text.into_owned());
                return None;
            }
            (Step::Wait, _) if self.adapt_wait_queue(&text) => return None,
            (Step::DeclareFailed, PRECONDITION_FAILED) if text.contains("inequivalent") => {
                // Somebody else's is used as it is.
                self.setup.facts.insert(Step::FindFailed, (Fact::Done, now));
                return Some(Fact::Absent);
            }
            (_, ACCESS_REFUSED) => Trouble::Permission,
            (_, PRECONDITION_FAILED) if text.contains("inequivalent") => Trouble::OtherArguments,
            _ => Trouble::Declare,
        };
        if step == Step::Wait {
            (self.setup.wait_bound, self.setup.wait_is_plain) = (None, false);
        }
        self.trouble(trouble, &text, now);
        Some(Fact::Failed)
    }

    /// A wait queue with another bound, or one that cannot dead-letter, is as safe to use. True if there is
    /// such a variant left to try.
    fn adapt_wait_queue(&mut self, refusal: &str) -> bool {
        let setup = &mut self.setup;
        if refusal.contains("inequivalent arg 'x-max-length-bytes'") && setup.wait_bound.is_none() {
            let current = refusal.rsplit_once("current is '").and_then(|(_, rest)| rest.strip_suffix('\''));
            setup.wait_bound = current.and_then(|bound| bound.parse().ok());
            if let Some(bound) = setup.wait_bound {
                let (vhost, queue) = (&self.queue.vhost, &self.queue.name);
                tracing::warn!(
                    vhost,
                    queue,
                    bound,
                    "the wait queue keeps its old max_waiting; use `damper release` to apply the new one"
                );
            }
            return setup.wait_bound.is_some();
        }
        let is_about_dead_lettering =
            refusal.contains("exchange 'amq.default'") || refusal.contains("arg 'x-dead-letter-");
        is_about_dead_lettering && !std::mem::replace(&mut setup.wait_is_plain, true)
    }

    /// The broker closed the channel over a publish. False if it is not clear why.
    pub(super) fn on_publish_error(&mut self, close: Close<'_>, side: &mut Side) -> bool {
        let text = String::from_utf8_lossy(close.text);
        match close.code {
            NOT_FOUND => self.setup.lost(text.into_owned()),
            ACCESS_REFUSED => {
                self.setup.facts.insert(Step::Exchange, (Fact::Failed, side.now));
                self.trouble(Trouble::Permission, &text, side.now);
            }
            _ => return side.learn_signer(close),
        }
        true
    }

    pub(super) fn on_wait_queue_gone(&mut self) {
        if self.setup.is_done(Step::Consume) {
            self.setup.lost(format!("the broker cancelled the consumer of {}", self.plan.names.wait));
            self.window.start_afresh();
        }
    }

    fn trouble(&mut self, trouble: Trouble, detail: &str, now: Time) {
        self.setup.troubled_at = now;
        self.queue.report(trouble, detail, now);
    }

    fn review_troubles(&mut self, now: Time) {
        let is_failing =
            self.setup.facts.iter().any(|(step, (fact, _))| *fact == Fact::Failed && *step != Step::FindQueue);
        if self.setup.troubled_at > Time::EPOCH && !is_failing && now - self.setup.troubled_at >= TROUBLE_SHOWS_FOR {
            self.setup.troubled_at = Time::EPOCH;
            self.recover_from(&SETUP_TROUBLES);
        }
    }

    /// Whether damper may search the failed queue: one with other arguments may have a delivery limit to spend.
    pub(super) fn failed_queue_is_own(&self) -> Status {
        self.setup.status(&[Step::DeclareFailed])
    }
}
